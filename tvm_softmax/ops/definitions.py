"""The forms as plain TE computations, for users' own graphs and for TVM's own schedulers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import te

from ..support.dtypes import FLOATS, accumulator, parse_dtype, promote
from ..workload.workload import OPS, check_axes
from .compat import count, tir
from .forms import FORMS, Arithmetic, Expr, FormMaker, Reduction, Totals, scalar_function

Tensor = Any
Axis = int | Sequence[int]


def _at(name: str, operand: Any, shape: Sequence[Expr], dtype: str) -> Callable[..., Expr]:
    """(*indices into `shape`) -> the operand there, broadcast and in the compute type."""
    if isinstance(operand, int | float) and name != "mask":
        return lambda *_: tir.const(float(operand), dtype)
    if not isinstance(operand, te.Tensor):
        return lambda *_: operand.astype(dtype)
    if str(operand.dtype) not in (("bool",) if name == "mask" else FLOATS):
        wanted = "boolean" if name == "mask" else "floating-point"
        raise TypeError(f"{name} must be {wanted}, not {operand.dtype}")
    own, whole = ([getattr(n, "value", None) for n in s] for s in (operand.shape, shape))
    pairs = zip(reversed(own), reversed(whole), strict=False)
    if len(own) > len(whole) or any(None not in (a, b) and a not in (1, b) for a, b in pairs):
        raise ValueError(f"{name} has shape {operand.shape}, which does not broadcast to {shape}")

    def value(*indices: Expr) -> Expr:
        trailing = zip(own, indices[len(whole) - len(own) :], strict=True)
        element = operand(*(0 if size == 1 else index for size, index in trailing))
        return element if name == "mask" else element.astype(dtype)

    return value


def _broadcast_shape(tensors: Sequence[Tensor]) -> list[Expr]:
    rank = max(len(tensor.shape) for tensor in tensors)
    one = tir.const(1, "int32")
    padded = ([one] * (rank - len(tensor.shape)) + list(tensor.shape) for tensor in tensors)
    return [
        next((n for n in sizes if getattr(n, "value", None) != 1), one)
        for sizes in zip(*padded, strict=True)
    ]


def define(
    op: str,
    inputs: Mapping[str, Any],
    axis: Any = None,
    *,
    keepdims: bool = False,
    out_dtype: Any = None,
    form: FormMaker | None = None,
) -> Tensor:
    """One stage for each of the form's totals, and one for the result."""
    own = [inputs[name] for name in OPS[op].inputs or inputs if isinstance(inputs[name], te.Tensor)]
    if not own:
        raise TypeError(f"the input of {op} must be a te.Tensor")
    shape = _broadcast_shape(own) if OPS[op].kind == "map" else list(own[0].shape)
    axes = check_axes(op, axis, len(shape))
    dtypes = [str(tensor.dtype) for tensor in own]
    out_dtype = promote(dtypes) if out_dtype is None else parse_dtype(out_dtype, "out_dtype")
    dtype = accumulator([*dtypes, out_dtype])
    hooks = (form or FORMS[op])(Arithmetic(dtype), list(inputs))
    readers = {name: _at(name, operand, shape, dtype) for name, operand in inputs.items()}
    kept = [dim for dim in range(len(shape)) if dim not in axes]
    totals: list[Tensor] = []

    def inputs_at(index: Mapping[int, Expr]) -> dict[str, Expr]:
        return {
            name: read(*(index[d] for d in range(len(shape)))) for name, read in readers.items()
        }

    def total(reduction: Reduction) -> Tensor:
        def of_row(*row: Expr) -> Expr:
            over = [te.reduce_axis((0, shape[dim]), f"k{dim}") for dim in axes]
            index = dict(zip([*kept, *axes], [*row, *(k.var for k in over)], strict=True))
            earlier = [each(*row) for each in totals]
            term = reduction.of_element(hooks.load(inputs_at(index)), earlier)
            return reduction.reducer()(term, axis=over) if over else term

        return te.compute([shape[dim] for dim in kept], of_row, name=f"{op}_{reduction.kind}")

    for reduction in hooks.reductions:
        totals.append(total(reduction))

    collapsed = axes if OPS[op].kind == "reduce" else ()
    shown = [dim for dim in range(len(shape)) if keepdims or dim not in collapsed]
    length = math.prod((count(shape[dim], dtype) for dim in axes), start=tir.const(1, dtype))

    def result(*indices: Expr) -> Expr:
        index = dict.fromkeys(collapsed, 0) | dict(zip(shown, indices, strict=True))
        row = [each(*(index[dim] for dim in kept)) for each in totals]
        values = inputs_at(index)
        finished = hooks.finish(Totals(row, row, length))
        return hooks.store(hooks.load(values), finished, values).astype(out_dtype)

    return te.compute([1 if dim in collapsed else shape[dim] for dim in shown], result, name=op)


def _logits(op: str, x: Tensor, axis: Axis, out_dtype: Any, **options: Any) -> Tensor:
    given = {name: value for name, value in options.items() if value is not None}
    return define(op, {"x": x, **given}, axis, out_dtype=out_dtype)


def softmax(
    x: Tensor,
    axis: Axis = -1,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Tensor | None = None,
    out_dtype: Any = None,
) -> Tensor:
    return _logits("softmax", x, axis, out_dtype, scale=scale, bias=bias, mask=mask)


def log_softmax(
    x: Tensor,
    axis: Axis = -1,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Tensor | None = None,
    out_dtype: Any = None,
) -> Tensor:
    return _logits("log_softmax", x, axis, out_dtype, scale=scale, bias=bias, mask=mask)


def logsumexp(x: Tensor, axis: Axis | None = -1, *, keepdims: bool = False) -> Tensor:
    return define("logsumexp", {"x": x}, axis, keepdims=keepdims)


def softmax_backward(y: Tensor, dy: Tensor, axis: Axis = -1) -> Tensor:
    return define("softmax_backward", {"y": y, "dy": dy}, axis)


def log_softmax_backward(y: Tensor, dy: Tensor, axis: Axis = -1) -> Tensor:
    return define("log_softmax_backward", {"y": y, "dy": dy}, axis)


def reduce_sum(
    x: Tensor, axis: Axis | None = None, *, keepdims: bool = False, out_dtype: Any = None
) -> Tensor:
    return define("reduce_sum", {"x": x}, axis, keepdims=keepdims, out_dtype=out_dtype)


def reduce_mean(
    x: Tensor, axis: Axis | None = None, *, keepdims: bool = False, out_dtype: Any = None
) -> Tensor:
    return define("reduce_mean", {"x": x}, axis, keepdims=keepdims, out_dtype=out_dtype)


def sigmoid(x: Tensor) -> Tensor:
    return define("sigmoid", {"x": x})


def sigmoid_backward(y: Tensor, dy: Tensor) -> Tensor:
    return define("sigmoid_backward", {"y": y, "dy": dy})


def elementwise(fn: Callable[..., Expr], *inputs: Any) -> Tensor:
    """`fn` of each element of `inputs`, which are tensors that broadcast, or scalars."""
    named = {f"input{index}": operand for index, operand in enumerate(inputs)}
    return define("elementwise", named, form=lambda _, names: scalar_function(fn, list(names)))
