"""What stock TVM 0.27 makes of a case, with its default Relax pipeline."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from ..cuda import toolkit
from ..planner.plan import Launch
from ..runtime.programs import generator_version
from ..support import cache as disk
from .cases import BenchCase


def supports(case: BenchCase) -> bool:
    return len(case.inputs) == 1 and case.op != "logsumexp"


def _scheduled(case: BenchCase, arch: str) -> Any:
    from ..codegen.lowering import cuda_target

    # isort: split
    import tvm
    from tvm import relax
    from tvm.relax.backend.cuda.pipeline import legalize_passes

    operators = {
        "softmax": lambda x: relax.op.nn.softmax(x, *case.axis),
        "log_softmax": lambda x: relax.op.nn.log_softmax(x, *case.axis),
        "reduce_sum": lambda x: relax.op.sum(x, list(case.axis)),
        "reduce_mean": lambda x: relax.op.mean(x, list(case.axis)),
        "sigmoid": relax.op.sigmoid,
    }
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(case.shape, case.dtype))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(operators[case.op](x))
        builder.emit_func_output(result)
    with cuda_target(arch) as target:
        module = tvm.transform.Sequential(legalize_passes(target))(builder.get())
    (function,) = (f for f in module.functions.values() if isinstance(f, tvm.tirx.PrimFunc))
    return function.with_attr("global_symbol", "main")


def launches(case: BenchCase, arch: str) -> list[Launch]:
    def find() -> bytes:
        from ..codegen.lowering import static_launches

        return json.dumps(static_launches(_scheduled(case, arch), arch)).encode()

    found = json.loads(disk.fetch("stock", ("launches", case, arch, generator_version()), find))
    return [Launch(tuple(grid), tuple(block)) for grid, block, *_ in found]


def compiled(function: Any, arch: str) -> bytes:
    """A shared library whose `main` takes the input and the output."""
    from ..codegen.lowering import compiling_with, cuda_target, tvm

    with compiling_with(lambda source: toolkit.cubin(source, arch, toolkit.TVM_OPTIONS)):
        module = tvm.tirx.build(function, cuda_target(arch))
    with tempfile.TemporaryDirectory() as folder:
        module.export_library(f"{folder}/stock.so")
        return Path(folder, "stock.so").read_bytes()


def library(case: BenchCase, arch: str) -> bytes:
    key = "library", case, arch, generator_version()
    return disk.fetch("stock", key, lambda: compiled(_scheduled(case, arch), arch))
