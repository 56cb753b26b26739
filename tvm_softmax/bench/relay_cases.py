"""The cases of the Relay benchmark, on either TVM.

The two TVMs cannot share a process. So on TVM 0.27, `python -m tvm_softmax.bench.relay_cases
FOLDER` saves its untuned kernels there, for the benchmark to time beside Relay's.
"""

from __future__ import annotations

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cuda import gpu
from ..runtime.calls import planned
from ..support.files import write_text
from .cases import REFERENCE, ROWWISE, BenchCase
from .graphs import AddRmsNorm, UsersGraph

KERNELS_FILE = "kernels-0.27.json"


class _AddRmsNorm(AddRmsNorm):
    """In a model the norm reads the sum as it is stored."""

    def definition(self, ops: Any, topi: Any, x: Any, residual: Any, weight: Any) -> Any:
        total = topi.cast(x + residual, self.case.dtype)
        return ops.rms_norm(topi.cast(total, "float32"), weight=weight), total


class _Resized(UsersGraph):
    """Each subclass is one row of `heads`, whose cases need PyTorch."""

    size: tuple[int, int]

    def definition(self, ops: Any, topi: Any, x: Any) -> Any:
        return getattr(ops, self.name.removeprefix("resized_"))(x, 1, size=self.size)


def _resized(name: str, op: str, shape: Any, dtype: str, size: Any) -> BenchCase:
    operator: Any = type(name, (_Resized,), {"name": f"resized_{op}", "size": size})
    return operator.on(name, shape, (1,), dtype)


_RESIZES = [
    _resized("resize-softmax", "softmax", (8, 15, 168, 224), "float32", (336, 448)),
    _resized("resize-argmax-cityscapes", "argmax", (1, 19, 128, 256), "float32", (1024, 2048)),
    _resized("resize-argmax-ade20k", "argmax", (4, 150, 128, 128), "float16", (512, 512)),
]
CASES = REFERENCE | {n: c for n, c in ROWWISE.items() if "norm" in c.op or c.op == "argmax"}
CASES["add-rms-norm"] = replace(CASES["add-rms-norm"], operator=_AddRmsNorm)
CASES |= {case.name: case for case in _RESIZES}


def save_kernels(folder: Path) -> None:
    kernels = {}
    for name, case in CASES.items():
        bound = planned(case.workload, gpu.default_device(), records=False)
        kernels[name] = {"plan": vars(bound.plan), "source": bound.program.source}
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / KERNELS_FILE, json.dumps(kernels))


if __name__ == "__main__":
    save_kernels(Path(sys.argv[1]))
