"""Puts a graph that was read and the layouts of its arguments together as a workload."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from .expressions import Expression, constant, rewrite, walk
from .layouts import VECTOR_BYTES, Layout, dense, dense_strides
from .merge_rules import with_moments
from .reading.rows import Access, Reading
from .row_graph import RowGraph
from .sizes import Size, evaluate, magnitude, product, total
from .totals import with_rows
from .workload import Operand, Workload


class _Dim(NamedTuple):
    extent: Size
    reduced: bool
    strides: tuple[Size, ...]


def with_sizes(reading: Reading, sizes: Mapping[str, Size]) -> Reading:
    """A reading of symbolic shapes, for the shapes that `sizes` make of them."""

    def filled(shape: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(evaluate(size, sizes) for size in shape)

    def access(each: Access) -> Access:
        steps = each.steps and tuple(map(filled, each.steps))
        return each._replace(steps=steps, shape=filled(each.shape))

    return reading._replace(
        graph=_with_numbers(reading.graph, "size", lambda size: evaluate(size, sizes)),
        extents=filled(reading.extents),
        inputs=tuple(map(access, reading.inputs)),
        outputs=tuple(map(access, reading.outputs)),
        validity=reading.validity and (with_sizes(reading.validity[0], sizes), reading.validity[1]),
    )


def _with_numbers(graph: RowGraph, op: str, size_of: Callable[..., Size]) -> RowGraph:
    def number(node: Expression) -> Expression:
        size = size_of(node.value)
        return (
            constant(size, node.dtype)
            if isinstance(size, int)
            else Expression("size", node.dtype, (), size)
        )

    given = {node: number(node) for node in graph.nodes if node.op == op}
    return RowGraph(tuple(rewrite(graph.outputs, given=given)), graph.per_row) if given else graph


def _strides(access: Access, layout: Layout, rank: int) -> tuple[Size, ...]:
    def stride(axis: int) -> Size:
        pairs = zip(access.steps or (), layout.strides or (), strict=False)
        return reduce(total, (steps[axis] * own for steps, own in pairs), 0)  # type: ignore[arg-type]

    strides = tuple(map(stride, range(rank)))
    if None in strides:
        raise ValueError(f"{access.source} is read along a diagonal, so its sizes must be known")
    return strides


def _memory_order(extents: Sequence[Size], candidates: Sequence[Sequence[Size]]) -> list[int]:
    """The axes from outermost to innermost, in the first input that has a say on all of them."""
    order = list(range(len(extents)))
    strides = next((each for each in candidates if 0 not in each), None)
    if strides is None or 0 in extents:
        return order
    return sorted(order, key=lambda axis: -abs(magnitude(strides[axis])))


def _result(access: Access, order: Sequence[int]) -> Layout:
    """Dense, with its dimensions in the order of the inputs' memory."""
    steps = access.steps or ()
    places = {
        dim: [n for n, axis in enumerate(order) if own[axis]] for dim, own in enumerate(steps)
    }
    moving = [dim for dim in places if places[dim]]
    ranked = iter(sorted(moving, key=places.__getitem__))
    dims = [next(ranked) if dim in moving else dim for dim in places]
    return Layout(access.shape, dense_strides(access.shape, dims), access.dtype)


def describe(
    reading: Reading, layouts: Mapping[str, Layout], outs: Sequence[Layout] | None = None
) -> tuple[Workload, list[Layout]]:
    """The workload and the layouts of its results, which are new arrays unless `outs` are given."""
    # Only now, since a gradient is derived from the sums as they were written.
    graph = RowGraph(tuple(with_moments(reading.graph.outputs)), reading.graph.per_row)
    rank = len(reading.extents)
    uses = {node.value: node for node in graph.nodes if node.op in _ROLES}

    def operand(access: Access, name: str, layout: Layout, role: Any) -> Operand:
        pairs: Any = zip(access.starts, layout.strides or (), strict=False)
        skipped = sum(start * stride for start, stride in pairs if start)
        strides, size = _strides(access, layout, rank), product(access.shape) * (role == "table")
        return Operand(name, layout.dtype, strides, layout.offset + skipped, role, skipped, size)

    inputs = []
    for place, access in enumerate(reading.inputs):
        role = _ROLES[uses[place].op] if access.source else "index"
        layout = layouts[access.source] if access.source else Layout((), (1,), "int64")
        if role == "scalar":
            layout = layout._replace(dtype=uses[place].dtype)
        inputs.append(operand(access, access.source or "index", layout, role))
    order = _memory_order(reading.extents, [o.strides for o in inputs if o.role == "elements"])
    results = list(outs or (_result(access, order) for access in reading.outputs))
    names = ["out"] if len(results) == 1 else [f"out{n}" for n in range(len(results))]
    kinds = zip(graph.totals, graph.per_row, strict=True)
    roles = ["total" if is_total else "rows" if once else "elements" for is_total, once in kinds]
    # An empty array may have strides of 0, which a total would be summed along.
    walked = [dense(r.shape, r.dtype) if graph.sums and 0 in r.shape else r for r in results]
    operands = [*inputs, *map(operand, reading.outputs, names, walked, roles)]

    columns = [each.strides for each in operands]
    dims = [
        _Dim(reading.extents[a], reading.reduced[a], tuple(c[a] for c in columns)) for a in order
    ]
    # Without a batch to show it, a later input that no reduction reads is taken for a weight.
    terms = walk(term for each in graph.reductions for term in each.terms)
    unread = {n for n, node in uses.items() if node.op == "load" and node not in terms}
    shared = {n for n in unread if n and not _has_batch(reading.inputs[n], reading.outputs)}
    shared |= {n for n, each in enumerate(inputs) if each.role == "index"}
    extents, reduced, strides = zip(*_merge(dims, graph, len(operands), shared), strict=True)
    merged = tuple(
        replace(each, strides=own)
        for each, own in zip(operands, zip(*strides, strict=True), strict=True)
    )

    def stride(value: tuple[int, int]) -> Size:
        return (layouts[reading.inputs[value[0]].source].strides or ())[value[1]]

    graph = _with_numbers(graph, "stride", stride)
    count = len(inputs)
    workload = Workload(reading.name, graph, extents, reduced, merged[:count], merged[count:])
    return (with_rows if graph.sums else _with_odd_runs_joined)(workload), results


_ROLES = {"load": "elements", "row_load": "rows", "scalar": "scalar", "gather": "table"}


def _with_odd_runs_joined(workload: Workload) -> Workload:
    """Merges the last two dimensions where only a value for each channel keeps them apart, and
    a channel holds no whole number of vectors. Vectors can then cross from one to the next."""
    *_, run = workload.extents
    widest = VECTOR_BYTES // max(workload.lead.itemsize, 2)
    is_pair = workload.reduced[-2:] == (workload.kind != "map",) * 2
    if not is_pair or not isinstance(run, int) or run < VECTOR_BYTES // 2 or run % widest == 0:
        return workload

    def joined(operand: Operand) -> Operand | None:
        *outer, channel, last = operand.strides
        if channel == last * run:
            return replace(operand, strides=(*outer, last))
        is_constant = last == 0 and operand in workload.loaded and operand != workload.lead
        return replace(operand, strides=(*outer, channel), repeats=run) if is_constant else None

    inputs, outputs = (tuple(map(joined, each)) for each in (workload.inputs, workload.outputs))
    if None in (*inputs, *outputs):
        return workload
    extents = (*workload.extents[:-2], workload.extents[-2] * run)
    changes: Any = {"inputs": inputs, "outputs": outputs, "reduced": workload.reduced[:-1]}
    return replace(workload, extents=extents, **changes)


def _has_batch(access: Access, outputs: Sequence[Access]) -> bool:
    return access.shape[:1] == (1,) and any(access.shape == each.shape for each in outputs)


def _merge(dims: list[_Dim], graph: RowGraph, operands: int, shared: set[int]) -> list[_Dim]:
    still = (0,) * operands
    if any(dim.extent == 0 and dim.reduced for dim in dims) and not graph.sums:
        dims = [*(dim for dim in dims if not dim.reduced), _Dim(0, True, still)]
    merged: list[_Dim] = []
    for dim in dims:
        if dim.extent == 1:
            continue
        spans = tuple(stride * dim.extent for stride in dim.strides)
        if merged and merged[-1].reduced == dim.reduced and merged[-1].strides == spans:
            dim = dim._replace(extent=merged.pop().extent * dim.extent)
        merged.append(dim)
    if graph.kind == "map":
        return merged or [_Dim(1, False, (1,) * operands)]
    if not any(dim.reduced for dim in merged):
        merged.insert(0, _Dim(1, True, still))
    if merged[0].reduced:
        # The strides that a batch would have, so that a batch of 1 shares its kernel.
        spans = tuple(0 if n in shared else _outer_stride(merged, n) for n in range(operands))
        merged.insert(0, _Dim(1, False, spans))
    return merged


def _outer_stride(dims: Sequence[_Dim], column: int) -> Size:
    moving = (dim.strides[column] * dim.extent for dim in dims if dim.strides[column] != 0)
    return next(moving, 1)
