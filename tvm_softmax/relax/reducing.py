"""Reductions for the importers. TVM's overflow in 16 bits, and mishandle infinities."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op

from .onnx.values import axes_of, numbers, shape_of

# Of a tensor, its axes, and whether they are kept.
Reduction = Callable[[Any, Sequence[int], bool], Any]
_NORMALIZATION_AXES, _NORMALIZATION_EPSILON = (0, 2, 3), 1e-9


def _emit(value: Any) -> Any:
    return relax.BlockBuilder.current().normalize(value)


def _dtype(x: Any) -> str:
    return str(_emit(x).ty.dtype)


def _as(x: Any, dtype: str) -> Any:
    return _emit(x if _dtype(x) == dtype else op.astype(x, dtype))


def _reduced_shape(shape: Sequence[Any], axes: Sequence[int], keep: bool) -> list[Any]:
    return [1 if a in axes else n for a, n in enumerate(shape) if keep or a not in axes]


def _over(reduce: Reduction, of_nothing: float, x: Any, axes: Sequence[int], keep: bool) -> Any:
    x = _emit(x)
    shape = shape_of(x)
    if any(isinstance(shape[axis], tirx.IntImm) and shape[axis] == 0 for axis in axes):
        return op.broadcast_to(
            relax.const(of_nothing, _dtype(x)), _reduced_shape(shape, axes, keep)
        )
    return reduce(x, axes, keep) if axes else x


def extreme(name: str, x: Any, axes: Sequence[int], keep: bool) -> Any:
    """`name` is "max" or "min". TVM's own start from a finite number, which beats an infinity."""
    dtype = _dtype(x)
    if dtype == "bool":
        return _as(_over(getattr(op, name), name == "min", _as(x, "int32"), axes, keep), dtype)
    if dtype == "bfloat16":
        # TVM writes its infinity as invalid CUDA.
        return _as(extreme(name, _as(x, "float32"), axes, keep), dtype)
    if "float" not in dtype:
        limit = (tirx.min_value if name == "max" else tirx.max_value)(dtype)
        return _over(getattr(op, name), limit.value, x, axes, keep)
    start = -math.inf if name == "max" else math.inf
    reducer = te.comm_reducer(
        lambda a, b: getattr(tirx, name)(a, b), lambda t: tirx.const(start, t), name
    )

    def stage(x: te.Tensor, axes: Sequence[int], keep: bool) -> te.Tensor:
        along = {int(a): te.reduce_axis((0, x.shape[int(a)]), f"k{a}") for a in sorted(axes)}

        def element(*indices: Any) -> Any:
            others = (i for a, i in enumerate(indices) if not (keep and a in along))
            at = tuple(along[a] if a in along else next(others) for a in range(x.ndim))
            return reducer(x[at], axis=list(along.values()))

        return te.compute(_reduced_shape(x.shape, list(along), keep), element, name)

    emit = partial(relax.BlockBuilder.current().emit_te, stage, primfunc_name_hint=name)
    return _over(emit, start, x, axes, keep)


_sum, _mean = partial(_over, op.sum, 0), partial(_over, op.mean, math.nan)


def _log_sum_exp(x: Any, axes: Sequence[int], keep: bool) -> Any:
    peak = _emit(_over(op.max, 0, x, axes, True))
    is_infinite = op.equal(op.abs(peak), relax.const(math.inf, _dtype(x)))
    shift = _emit(op.where(is_infinite, relax.const(0, _dtype(x)), peak))
    total = _sum(op.exp(x - shift), axes, keep)
    return op.log(total) + (shift if keep or not axes else op.squeeze(shift, axes))


def _widened(reduce: Reduction, in_floats: bool = False) -> Reduction:
    def wide(x: Any, axes: Sequence[int], keep: bool) -> Any:
        dtype = _dtype(x)
        if "float" in dtype:
            inner = "float64" if dtype == "float64" else "float32"
        else:
            inner = "float64" if in_floats else dtype
        return _as(reduce(_as(x, inner), axes, keep), dtype)

    return wide


_whole_mean = _widened(_mean, in_floats=True)
# The pipeline's sums and means are in float32 already, up to the result.
REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda x, *how: (_mean if "float" in _dtype(x) else _whole_mean)(x, *how),
    "ReduceMax": partial(extreme, "max"),
    "ReduceMin": partial(extreme, "min"),
    "ReduceProd": _widened(partial(_over, op.prod, 1)),
    "ReduceL1": _widened(lambda x, *how: _sum(op.abs(x), *how)),
    "ReduceSumSquare": _widened(lambda x, *how: _sum(x * x, *how)),
    "ReduceL2": _widened(lambda x, *how: op.sqrt(_sum(x * x, *how)), in_floats=True),
    "ReduceLogSum": _widened(lambda x, *how: op.log(_sum(x, *how)), in_floats=True),
    "ReduceLogSumExp": _widened(_log_sum_exp, in_floats=True),
}


def reduce_node(name: str, inputs: Any, attrs: Mapping[str, Any]) -> Any:
    """Older opsets have the axes as an attribute, and newer ones as an input."""
    rank = len(shape_of(inputs[0]))
    axes = axes_of(numbers("axes", attrs.get("axes", inputs[1])), rank)
    if not axes and not attrs.get("noop_with_empty_axes"):
        axes = list(range(rank))
    return REDUCTIONS[name](inputs[0], axes, bool(attrs.get("keepdims", 1)))


def _normalized(epsilon: float, x: Any, axes: Sequence[int], keep: bool) -> Any:
    # The mean of a constant is rounded. That of its differences from one element is exactly 0.
    first = op.strided_slice(x, axes, [0] * len(axes), [1] * len(axes), assume_inbound=True)
    shifted = _emit(x - first)
    centred = _emit(shifted - _mean(shifted, axes, keep))
    deviation = op.sqrt(_mean(centred * centred, axes, keep))
    return centred / (deviation + relax.const(epsilon, _dtype(x)))


def mean_variance_normalization(x: Any, attrs: Mapping[str, Any]) -> Any:
    axes = axes_of(attrs.get("axes", _NORMALIZATION_AXES), len(shape_of(x)))
    epsilon = attrs.get("epsilon", _NORMALIZATION_EPSILON)
    return _widened(partial(_normalized, epsilon))(x, axes, True)
