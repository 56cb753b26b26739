"""The benchmark's workloads."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..api.operators import describe, inputs_of
from ..workload.layouts import NUMBER, Layout
from ..workload.workload import Workload


@dataclass(frozen=True)
class BenchCase:
    name: str
    op: str
    shape: tuple[int, ...]
    axis: tuple[int, ...]
    dtype: str
    scale: float | None = None
    mask: tuple[int, ...] | None = None
    # The result is written over the first input.
    in_place: bool = False

    @property
    def inputs(self) -> dict[str, Layout]:
        scale = None if self.scale is None else NUMBER
        return inputs_of(self.op, self.shape, self.dtype, scale=scale, mask=self.mask)

    @property
    def workload(self) -> Workload:
        return describe(self.op, self.inputs, self.axis)[0]

    @property
    def result(self) -> Layout:
        return describe(self.op, self.inputs, self.axis)[1]

    @property
    def shape_text(self) -> str:
        return "x".join(map(str, self.shape))

    def __str__(self) -> str:
        axis = f" over {','.join(map(str, self.axis))}" if self.axis else ""
        return f"{self.name:<30} {self.op} of {self.shape_text} {self.dtype}{axis}"


_FORWARD = [
    BenchCase("segmentation", "softmax", (1, 15, 336, 448), (1,), "float32"),
    BenchCase("segmentation-batch", "softmax", (16, 15, 336, 448), (1,), "float32"),
    BenchCase("cityscapes", "softmax", (8, 19, 512, 1024), (1,), "float16"),
    BenchCase("ade20k", "softmax", (4, 150, 256, 256), (1,), "float32"),
    BenchCase("ssd-channels-first", "softmax", (32, 81, 8732), (1,), "float32"),
    BenchCase("ssd", "softmax", (1, 8732, 21), (2,), "float32"),
    BenchCase("ssd-batch", "softmax", (64, 8732, 21), (2,), "float32"),
    BenchCase("attention-512", "softmax", (32, 12, 512, 512), (3,), "float16"),
    BenchCase("attention-197", "softmax", (64, 12, 197, 197), (3,), "float16"),
    BenchCase("rows-4096", "softmax", (8192, 4096), (1,), "float32"),
    BenchCase("rows-32768", "softmax", (4096, 32768), (1,), "bfloat16"),
    BenchCase("vocabulary-gpt2", "softmax", (2048, 50257), (1,), "float32"),
    BenchCase("vocabulary-llama", "softmax", (1024, 128256), (1,), "bfloat16"),
    BenchCase("decode", "softmax", (1, 128256), (1,), "float32"),
    BenchCase("columns", "softmax", (8192, 4096), (0,), "float32"),
    BenchCase("cityscapes-log", "log_softmax", (8, 19, 512, 1024), (1,), "float32"),
    BenchCase("sum-all", "reduce_sum", (1 << 26,), (0,), "float16"),
    BenchCase("sum-columns", "reduce_sum", (16384, 4096), (0,), "float16"),
    BenchCase("sum-channels", "reduce_sum", (32, 256, 56, 56), (0, 2, 3), "float16"),
    BenchCase("sigmoid", "sigmoid", (1 << 26,), (), "float32"),
    BenchCase("sigmoid-half", "sigmoid", (1 << 26,), (), "float16"),
]
# The reference workloads: the tuning logs and the schedule gallery cover these.
REFERENCE = {case.name: case for case in _FORWARD}

_ODD = ((1 << 26) - 3,)
_IN_PLACE = replace(REFERENCE["sigmoid"], op="sigmoid_backward", in_place=True)
_FURTHER = [
    *(
        replace(REFERENCE[name], name=f"{name}-{word}", op=op)
        for name in ("segmentation-batch", "attention-512", "rows-32768")
        for word, op in (("grad", "softmax_backward"), ("log-grad", "log_softmax_backward"))
    ),
    replace(REFERENCE["attention-512"], name="attention-masked", scale=0.125, mask=(32, 1, 1, 512)),
    replace(REFERENCE["sigmoid"], name="sigmoid-odd", shape=_ODD),
    replace(_IN_PLACE, name="sigmoid-grad"),
    replace(_IN_PLACE, name="sigmoid-grad-odd", shape=_ODD),
]
WORKLOADS = REFERENCE | {case.name: case for case in _FURTHER}
