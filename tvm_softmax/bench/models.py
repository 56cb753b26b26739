"""Whole models with stock TVM's pipeline and with ours, and one softmax inside a model.

A model is a Relax module in NAME.json, with its inputs and then its right result in NAME.npz. One
named WORKLOAD.static or WORKLOAD.symbolic holds that workload's softmax, and needs no data.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from ..codegen.lowering import cuda_target, tvm, tvm_ffi
from ..measure.timing import Timer
from ..relax import pipeline
from ..relax.export import export
from ..runtime.calls import planned
from ..tuning.job import markdown_table
from . import peers
from .buffers import gpu_buffers
from .cases import REFERENCE
from .run import in_parallel, time_program


def build(model: Path, variant: str, arch: str) -> None:
    module, target = tvm.ir.load_json(model.read_text("utf-8-sig")), cuda_target(arch)
    passes = tvm.relax.get_default_pipeline if variant == "stock" else pipeline
    export(module, target, passes(target), model.with_suffix(f".{variant}.so"))


def _time_model(timer: Timer, data: Path) -> list[str]:
    *arrays, expected = np.load(data).values()
    inputs, times = [tvm.runtime.tensor(each, tvm.cuda()) for each in arrays], []
    for variant in ("stock", "ours"):
        library = tvm.runtime.load_module(str(data.with_suffix(f".{variant}.so")))
        call = partial(tvm.relax.VirtualMachine(library, tvm.cuda())["main"], *inputs)
        error = np.abs(call().numpy() - expected.astype("float64")).max() / np.abs(expected).max()
        with tvm_ffi.use_raw_stream(tvm.cuda(), timer.stream):
            timer.elapsed(call)
            times.append(timer.replayed(lambda _: call(), 4))  # noqa: B023
    cells = *(f"{time:,.1f}" for time in times), f"{times[0] / times[1]:.2f}", f"{error:.0e}"
    return [data.stem, "x".join(map(str, arrays[0].shape)), *cells]


def _time_inside(timer: Timer, folder: Path, name: str) -> list[str]:
    case = REFERENCE[name]
    with gpu_buffers(timer, case) as buffers:
        times = [time_program(buffers, planned(case.workload, timer.gpu.device))[0]]
        for batch in ("static", "symbolic"):
            library = (folder / f"{name}.{batch}.ours.so").read_bytes()
            buffers.poison_output()
            times.append(peers.time_library(timer, buffers, library, "softmax"))
            buffers.check(f"the {batch} model")
    return [f"{case.shape_text} {case.dtype}", *(f"{time:,.1f}" for time in times)]


def main(timer: Timer, folder: Path) -> None:
    whole, arch = sorted(folder.glob("*.npz")), timer.gpu.device.arch
    jobs = [(model, "ours", arch) for model in folder.glob("*.json")]
    in_parallel(build, jobs + [(each.with_suffix(".json"), "stock", arch) for each in whole], True)
    header = ["Model", "Input", "Stock", "Ours", "Speed-up", "Error"]
    print(markdown_table([header, *(_time_model(timer, data) for data in whole)]), "\n")
    inside = [name for name in REFERENCE if (folder / f"{name}.static.json").exists()]
    header = ["Softmax of", "Alone", "In a static model", "With a symbolic batch"]
    print(markdown_table([header, *(_time_inside(timer, folder, name) for name in inside)]))
