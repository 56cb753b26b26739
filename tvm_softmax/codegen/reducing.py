"""Reduces rows: within a thread, across a warp, across a block. The order is always the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Literal, NamedTuple

from tvm import te

from ..ops.forms import Expr, Reduction, Values
from . import intrinsics
from .stages import Stage
from .tile import Tile

Reach = Literal["thread", "block"]
Shape = tuple[int, int]


class Source(NamedTuple):
    """Terms of a thread's totals."""

    extents: tuple[int, ...]
    # (reduction, earlier totals, repeat, position lane, *indices within `extents`) -> term
    term: Callable[..., Expr]
    # Fewer terms that have the same maximum.
    peaks: Source | None = None


def of_elements(tile: Tile, shape: tuple[int, int, int], element: Sequence[Stage]) -> Source:
    _, items, lanes = shape
    position_lanes = tile.totals_shape[1]

    def term(reduction: Reduction, earlier: Values, *indices: Expr) -> Expr:
        repeat, position, item, lane = indices
        values = [stage(repeat, item, position + lane) for stage in element]
        return reduction.of_element(values, earlier)

    return Source((items, lanes // position_lanes), term)


def of_parts(part: Sequence[Stage], count: int | None = None) -> Source:
    """`part` holds the totals of one part of the row, or along a last index those of `count`."""

    def term(reduction: Reduction, earlier: Values, *indices: Expr) -> Expr:
        return reduction.of_part([stage(*indices) for stage in part], earlier)

    return Source(() if count is None else (count,), term)


def reduce_rows(tile: Tile, sources: Sequence[Source], reach: Reach) -> list[Stage]:
    """The form's totals over `sources`, which every thread within `reach` then holds."""
    lanes, warps = (1, 1) if reach == "thread" else (tile.lanes, tile.warps)
    return reduce_lanes(tile, sources, tile.totals_shape, tile.plan.position_threads, lanes, warps)


def reduce_lanes(
    tile: Tile, sources: Sequence[Source], shape: Shape, stride: int, lanes: int, warps: int = 1
) -> list[Stage]:
    """Totals of `shape`, over `lanes` threads that lie `stride` apart in each of `warps`."""
    totals: list[Stage] = []
    for reduction in tile.context.form.reductions:
        terms = [_in_thread(tile, reduction, shape, source, tuple(totals)) for source in sources]
        across = partial(_across_lanes, reduction, terms, stride, lanes)
        total = tile.stages.compute(f"warp_{reduction.kind}", shape, across)
        totals.append(_in_block(tile, reduction, total) if warps > 1 else total)
    return totals


def _in_thread(
    tile: Tile, reduction: Reduction, shape: Shape, source: Source, earlier: Sequence[Stage]
) -> Stage:
    if reduction.kind == "max":
        source = source.peaks or source

    def term(*indices: Expr) -> Expr:
        return source.term(reduction, [total(*indices[:2]) for total in earlier], *indices)

    if not source.extents:
        return term
    return tile.stages.reduce(reduction.kind, shape, source.extents, reduction.reducer(), term)


def _across_lanes(
    reduction: Reduction, terms: Sequence[Stage], stride: int, lanes: int, *indices: Expr
) -> Expr:
    own = reduce(reduction.combine, (term(*indices) for term in terms))
    return intrinsics.across_lanes(reduction, own, stride, lanes)


def _in_block(tile: Tile, reduction: Reduction, warp_total: Stage) -> Stage:
    _, slot = publish(tile, warp_total, tile.lanes)
    tile.stages.barrier()
    over = (tile.warps,)
    return tile.stages.reduce(reduction.kind, tile.totals_shape, over, reduction.reducer(), slot)


def rows_in_block(tile: Tile) -> int:
    repeat, lanes = tile.totals_shape
    return tile.plan.groups * repeat * tile.plan.position_threads * lanes


def row_in_block(tile: Tile, repeat: Expr, lane: Expr) -> Expr:
    repeats, lanes = tile.totals_shape
    position = (tile.group * repeats + repeat) * tile.plan.position_threads + tile.position_thread
    return position * lanes + lane


def publish(tile: Tile, total: Stage, holders: int) -> tuple[te.Tensor, Stage]:
    """Writes a total, which `holders` threads along the axis have in common, to shared memory.

    Gives that memory, and (repeat, position lane, which set of holders) -> its element there.
    """
    stages, dtype, rows = tile.stages, tile.workload.compute_dtype, rows_in_block(tile)
    sets = tile.plan.axis_threads // holders
    view = stages.view(stages.shared("totals", rows * sets, dtype), dtype)

    def slot(repeat: Expr, lane: Expr, which: Expr) -> Expr:
        if tile.totals_shape[1] * tile.plan.position_threads == 1:
            # Side by side, a row's totals come back in a few vector loads.
            return view(row_in_block(tile, repeat, lane) * sets + which)
        return view(which * rows + row_in_block(tile, repeat, lane))

    def access(repeat: Expr, lane: Expr) -> tuple[Expr, ...]:
        return (
            slot(repeat, lane, tile.axis_thread // holders),
            total(repeat, lane),
            (tile.axis_thread % holders).equal(0),
        )

    stages.store("publish", tile.totals_shape, access)
    return view, slot
