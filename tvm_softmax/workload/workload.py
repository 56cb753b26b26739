"""What to compute: a checked call, reduced to the fewest dimensions that describe it."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ..support.dtypes import FLOATS, ITEMSIZE, accumulator, promote
from .sizes import Size, Symbolic, evaluate, names_in, product

VECTOR_BYTES = 16
LARGEST_TENSOR = 1 << 40


class Op(NamedTuple):
    """What the planner must know of an operator. Its mathematics is in `ops.forms`."""

    # "normalize" gives a result for each element of a row, "reduce" one for the row.
    kind: Literal["map", "normalize", "reduce"]
    inputs: tuple[str, ...]
    totals: int = 0
    options: tuple[str, ...] = ()


_LOGIT_OPTIONS = ("scale", "bias", "mask")
OPS = {
    "softmax": Op("normalize", ("x",), 2, _LOGIT_OPTIONS),
    "log_softmax": Op("normalize", ("x",), 2, _LOGIT_OPTIONS),
    "softmax_backward": Op("normalize", ("y", "dy"), 1),
    "log_softmax_backward": Op("normalize", ("y", "dy"), 1),
    "logsumexp": Op("reduce", ("x",), 2),
    "reduce_sum": Op("reduce", ("x",), 1),
    "reduce_mean": Op("reduce", ("x",), 1),
    "sigmoid": Op("map", ("x",)),
    "sigmoid_backward": Op("map", ("y", "dy")),
    "elementwise": Op("map", ()),
}


class Layout(NamedTuple):
    """An array without its contents."""

    shape: tuple[Size, ...]
    # In elements. None for a scalar that is passed by value.
    strides: tuple[Size, ...] | None
    # "" for a Python number, which takes the type of the arrays beside it.
    dtype: str
    # How many elements past a 16-byte boundary it starts.
    offset: int = 0


NUMBER = Layout((), None, "")


@dataclass(frozen=True)
class Operand:
    """An input or the output, with a stride for each of the workload's dimensions."""

    name: str
    dtype: str
    strides: tuple[Size, ...]
    offset: int = 0
    by_value: bool = False

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Workload:
    """Dimensions run from outermost to innermost in memory. Unless it is a map, the first is kept
    and at least one is reduced, even if their extents are 1."""

    op: str
    extents: tuple[Size, ...]
    reduced: tuple[bool, ...]
    inputs: tuple[Operand, ...]
    output: Operand
    compute_dtype: str
    # The call's own shape and axes, before merging. Only Ansor's records depend on them.
    origin: tuple[Any, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def kind(self) -> str:
        return OPS[self.op].kind

    @property
    def arrays(self) -> tuple[Operand, ...]:
        return (*(operand for operand in self.inputs if not operand.by_value), self.output)

    @property
    def kept_dims(self) -> list[int]:
        return [dim for dim, reduced in enumerate(self.reduced) if not reduced]

    @property
    def reduced_dims(self) -> list[int]:
        return [dim for dim, reduced in enumerate(self.reduced) if reduced]

    @property
    def rows(self) -> Size:
        """How many independent reductions there are; for a map, how many elements."""
        return product(self.extents[dim] for dim in self.kept_dims)

    @property
    def length(self) -> Size:
        """How many elements each reduction covers."""
        return product(self.extents[dim] for dim in self.reduced_dims)

    @property
    def inner(self) -> Size:
        """How many positions lie inside the last reduced dimension."""
        return product(self.extents[max(self.reduced_dims, default=-1) + 1 :])

    @property
    def is_spatial(self) -> bool:
        return self.kind != "map" and not self.reduced[-1]

    @property
    def symbols(self) -> list[str]:
        return names_in([*self.extents, *(s for array in self.arrays for s in array.strides)])

    def is_dense(self, operand: Operand) -> bool:
        dims = zip(self.extents, operand.strides, dense_strides(self.extents), strict=True)
        return all(extent == 1 or stride == wanted for extent, stride, wanted in dims)

    def bind(self, values: Mapping[str, Size]) -> Workload:
        """The same workload with its symbolic sizes filled in."""

        def bound(operand: Operand) -> Operand:
            return replace(operand, strides=tuple(evaluate(s, values) for s in operand.strides))

        return replace(
            self,
            extents=tuple(evaluate(extent, values) for extent in self.extents),
            inputs=tuple(map(bound, self.inputs)),
            output=bound(self.output),
        )

    def __str__(self) -> str:
        dims = zip(self.extents, self.reduced, strict=True)
        shape = " x ".join(f"[{extent}]" if reduced else str(extent) for extent, reduced in dims)
        return f"{self.op} {shape} {self.arrays[0].dtype}"


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides without gaps, with the axes in `order` from outermost to innermost."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * (shape[axis] or 1)
    return tuple(strides)


def dense(shape: Sequence[Size], dtype: str) -> Layout:
    return Layout(tuple(shape), dense_strides(shape), dtype)


def axis_tuple(axis: Any) -> tuple[int, ...]:
    items = axis if isinstance(axis, tuple | list) else (axis,)
    if any(isinstance(item, bool) or not hasattr(item, "__index__") for item in items):
        raise TypeError(f"axis must be an integer or a tuple of integers, not {axis!r}")
    return tuple(map(operator.index, items))


def check_axes(op: str, axis: Any, rank: int) -> tuple[int, ...]:
    """The reduced axes, sorted and counted from 0."""
    if OPS[op].kind == "map":
        return ()
    if axis is None and OPS[op].kind == "reduce":
        return tuple(range(rank))
    axes = []
    for item in axis_tuple(axis):
        if not -rank <= item < rank:
            raise ValueError(f"axis {item} is out of range for an array of rank {rank}")
        axes.append(item % rank)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice")
    if OPS[op].kind == "normalize" and (not axes or max(axes) - min(axes) >= len(axes)):
        raise ValueError(f"axis must be one axis or a tuple of adjacent axes, not {axis}")
    return tuple(sorted(axes))


def describe(
    op: str,
    inputs: Mapping[str, Layout],
    axis: Any = None,
    *,
    keepdims: bool = False,
    out_dtype: str | None = None,
    out: Layout | None = None,
) -> tuple[Workload, Layout]:
    """Checks a call, and gives its workload and the layout of its result.

    Inputs beyond the operator's own are options or an epilogue's operands, and broadcast.
    """
    own = OPS[op].inputs or tuple(inputs)
    _check_dtypes(inputs)
    shape = _common_shape(op, inputs, own)
    axes = check_axes(op, axis, len(shape))
    strides = {name: _broadcast_strides(name, layout, shape) for name, layout in inputs.items()}
    order = _memory_order(shape, [strides[name] for name in own])

    dtypes = [inputs[name].dtype for name in own if inputs[name].dtype]
    collapsed = axes if OPS[op].kind == "reduce" else ()
    kept_shape = tuple(1 if index in collapsed else size for index, size in enumerate(shape))
    shown = [index for index in range(len(shape)) if keepdims or index not in collapsed]
    kept_strides = dense_strides(kept_shape, order)
    result = Layout(
        tuple(kept_shape[index] for index in shown),
        tuple(kept_strides[index] for index in shown),
        out_dtype or promote(dtypes),
    )
    if out is not None:
        _check_out(out, result, out_dtype)
        result = out
    out_strides = dict(zip(shown, result.strides or (), strict=True))
    strides["out"] = tuple(0 if i in collapsed else out_strides[i] for i in range(len(shape)))

    compute_dtype = accumulator([*dtypes, result.dtype])
    dims = [_Dim(shape[i], i in axes, tuple(s[i] for s in strides.values())) for i in order]
    dims = _merge(dims, OPS[op].kind, len(strides))
    operands = []
    for column, (name, layout) in enumerate([*inputs.items(), ("out", result)]):
        by_value = layout.strides is None
        merged = tuple(dim.strides[column] for dim in dims)
        dtype = compute_dtype if by_value else layout.dtype
        operands.append(Operand(name, dtype, merged, layout.offset, by_value))
    extents, reduced, _ = zip(*dims, strict=True)
    *given, output = operands
    workload = Workload(op, extents, reduced, tuple(given), output, compute_dtype, (shape, axes))
    return workload, result


def _check_dtypes(inputs: Mapping[str, Layout]) -> None:
    for name, layout in inputs.items():
        if name == "mask":
            if layout.dtype != "bool" or layout.strides is None:
                given = "a scalar" if layout.strides is None else layout.dtype
                raise TypeError(f"mask must be a boolean array, not {given}")
        elif layout.dtype and layout.dtype not in FLOATS:
            raise TypeError(f"{name} must be floating-point, not {layout.dtype}")


def _common_shape(op: str, inputs: Mapping[str, Layout], own: Sequence[str]) -> tuple[Size, ...]:
    if all(inputs[name].strides is None for name in own):
        raise TypeError(f"{' or '.join(own)} must be an array, not a number")
    shapes = [inputs[name].shape for name in own]
    if OPS[op].kind != "map":
        return shapes[0]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((s for s in sizes if s != 1), 1) for sizes in zip(*padded, strict=True))


def _broadcast_strides(name: str, layout: Layout, shape: tuple[Size, ...]) -> tuple[Size, ...]:
    missing = len(shape) - len(layout.shape)
    pairs = zip(layout.shape, shape[max(missing, 0) :], strict=False)
    if missing < 0 or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name} has shape {layout.shape}, which does not broadcast to {shape}")
    own = zip(layout.shape, layout.strides or (), strict=True)
    return (0,) * missing + tuple(0 if size == 1 else stride for size, stride in own)


def _memory_order(shape: Sequence[Size], candidates: Sequence[Sequence[Size]]) -> list[int]:
    """The axes from outermost to innermost, in the first input that has a say on all of them."""
    order = list(range(len(shape)))
    moving = [axis for axis in order if shape[axis] != 1]
    for strides in candidates:
        steps = {axis: abs(s) for axis in moving if isinstance(s := strides[axis], int) and s}
        if len(steps) == len(moving) and 0 not in shape:
            ranked = sorted(moving, key=steps.__getitem__, reverse=True)
            for place, axis in zip(moving, ranked, strict=True):
                order[place] = axis
            break
    return order


def _check_out(out: Layout, result: Layout, out_dtype: str | None) -> None:
    if out.strides is None or out.dtype not in FLOATS:
        raise TypeError(f"out must be a floating-point array, not {out.dtype or 'a number'}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}, but out_dtype is {out_dtype}")


class _Dim(NamedTuple):
    extent: Size
    reduced: bool
    strides: tuple[Size, ...]


def _merge(dims: list[_Dim], kind: str, operands: int) -> list[_Dim]:
    still = (0,) * operands
    if any(dim.extent == 0 and dim.reduced for dim in dims):
        dims = [*(dim for dim in dims if not dim.reduced), _Dim(0, True, still)]
    merged: list[_Dim] = []
    for dim in dims:
        if dim.extent == 1:
            continue
        spans = tuple(stride * dim.extent for stride in dim.strides)
        if merged and merged[-1].reduced == dim.reduced and merged[-1].strides == spans:
            dim = dim._replace(extent=merged.pop().extent * dim.extent)
        merged.append(dim)
    if kind == "map":
        return merged or [_Dim(1, False, (1,) * operands)]
    if not any(dim.reduced for dim in merged):
        merged.insert(0, _Dim(1, True, still))
    if merged[0].reduced:
        # The strides that a batch would have, so that a batch of 1 shares its kernel.
        spans = tuple(_outer_stride(merged, column) for column in range(operands))
        merged.insert(0, _Dim(1, False, spans))
    return merged


def _outer_stride(dims: Sequence[_Dim], column: int) -> Size:
    moving = (dim.strides[column] * dim.extent for dim in dims if dim.strides[column] != 0)
    return next(moving, 1)


def symbol(name: str, factor: int = 1) -> Symbolic:
    return Symbolic((name,), factor)
