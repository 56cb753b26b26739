"""`tvm-softmax compile --check`."""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from ..relax import checking
from ..support.errors import DeviceError
from ..support.onnx_files import first_line


def _from_onnx_runtime(arguments: argparse.Namespace, inputs: list[Any]) -> dict[str, Any] | str:
    """The outputs by name, or why there are none."""
    if arguments.softmax_axis == "single":
        return "ONNX Runtime reads a softmax's axis by its opset"
    if not importlib.util.find_spec("onnxruntime"):
        return "that needs `pip install onnxruntime`"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(
            str(Path(arguments.model).expanduser()), options, ["CPUExecutionProvider"]
        )
        names = [each.name for each in session.get_inputs()]
        values = session.run(None, dict(zip(names, inputs, strict=True)))
    except Exception as error:  # Its errors have no common type.
        return f"ONNX Runtime cannot run the model: {first_line(error)}"
    return {each.name: value for each, value in zip(session.get_outputs(), values, strict=True)}


def check(arguments: argparse.Namespace, module: Any, kernels: checking.Check) -> None:
    inputs = checking.random_inputs(module["main"])
    shapes = ", ".join("x".join(map(str, each.shape)) or "a scalar" for each in inputs)
    print(f"Checking on {kernels.model.place}, with random inputs: {shapes}.", flush=True)
    results = kernels.run(inputs)
    if kernels.first_fault:
        name, found = kernels.first_fault
        raise DeviceError(
            f"the first kernel that differs from float64 is {kernels.describe(name)}: {found.where}"
        )
    worst = max((found.error for _, found in kernels.calls), default=0)
    print(f"  All {len(kernels.calls)} kernel calls match float64. Largest error: {worst:.1e}.")
    if kernels.unchecked:
        print(f"  Not compared, as they have no form for the CPU: {', '.join(kernels.unchecked)}.")
    reference = _from_onnx_runtime(arguments, inputs)
    if isinstance(reference, str):
        print(f"  The whole model was not compared: {reference}.")
        return
    results = results if isinstance(results, tuple) and len(reference) > 1 else (results,)
    allowed = checking.ADDS_UP * kernels.tolerance
    for got, (name, right) in zip(results, reference.items(), strict=True):
        found = checking.difference(np.asarray(got), np.asarray(right), allowed)
        if found.is_fault:
            raise DeviceError(
                f"the output {name} differs from ONNX Runtime's: {found.where}. No kernel differs, "
                "so the cause is the import, a rewrite of the graph, or rounding that adds up."
            )
        print(f"  The output {name} matches ONNX Runtime. Error: {found.error:.1e}.")
