"""Reduces rows: within a thread, across a warp, across a block. The order is always the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from tvm import te

from ..graph.expressions import Expression
from ..graph.merge_rules import of_part
from ..graph.merging import Round, waves
from ..graph.row_graph import Reduction
from ..ops.compat import Expr
from ..support.dtypes import register_dtype
from . import scalars, values
from .stages import LocalStage
from .tile import Reach, Tile
from .values import Known

Shape = tuple[int, int]


class Terms(NamedTuple):
    """What a thread adds to a reduction."""

    extents: tuple[int, ...]
    # For each result: (repeat, position lane, *indices within `extents`) -> term.
    stages: Sequence[LocalStage]


Source = Callable[[Reduction, Known], Terms]


def of_parts(tile: Tile, round: Round, part: Known, count: int | None = None) -> Source:
    """`part` holds the results of one part of the row, or along a last index those of `count`."""

    def terms(reduction: Reduction, known: Known) -> Terms:
        given: Known = {node: lambda *i, s=stage: s(*i[:2]) for node, stage in known.items()}
        given |= {of_part(result): stage for result, stage in part.items()}
        stages = [values.of_row(tile, round.merge(result), given) for result in reduction.results]
        return Terms(() if count is None else (count,), stages)

    return terms


def reduce_rows(
    tile: Tile,
    round: Round,
    sources: Sequence[Source],
    known: Known,
    reach: Reach,
    reached: Reach = "thread",
) -> Known:
    """The round's results over `sources`, which every thread within `reach` then holds. Those
    within `reached` have the same sources."""
    lanes = tile.lanes if reached == "thread" != reach else 1
    warps = tile.warps if reach == "block" else 1
    stride = tile.plan.position_threads
    return reduce_lanes(tile, round, sources, known, tile.results_shape, stride, lanes, warps)


def reduce_lanes(
    tile: Tile,
    round: Round,
    sources: Sequence[Source],
    known: Known,
    shape: Shape,
    stride: int,
    lanes: int,
    warps: int = 1,
) -> Known:
    """Results of `shape`, over `lanes` threads that lie `stride` apart in each of `warps`."""
    results: Known = {}
    # Reductions that do not need each other share a barrier.
    for wave in waves(round):
        for reduction in wave:
            terms = (source(reduction, known | results) for source in sources)
            own = [_in_thread(tile, reduction, shape, each) for each in terms]
            for which, result in enumerate(reduction.results):
                across = partial(_across_lanes, reduction, which, own, stride, lanes)
                results[result] = tile.stages.compute(f"warp_{result.op}", shape, across)
        if warps > 1:
            slots = [
                [publish(tile, r, results[r], tile.lanes)[1] for r in each.results] for each in wave
            ]
            tile.stages.barrier()
            for reduction, stages in zip(wave, slots, strict=True):
                made = _in_thread(tile, reduction, shape, Terms((warps,), stages))
                results |= zip(reduction.results, made, strict=True)
    return results


def _in_thread(
    tile: Tile, reduction: Reduction, shape: Shape, terms: Terms
) -> Sequence[LocalStage]:
    if not terms.extents:
        return terms.stages
    name, reducer = reduction.results[0].op, scalars.reducer(reduction)
    return tile.stages.reduce(name, shape, terms.extents, reducer, terms.stages)


def _across_lanes(
    reduction: Reduction,
    which: int,
    own: Sequence[Sequence[LocalStage]],
    stride: int,
    lanes: int,
    *i: Expr,
) -> Expr:
    sources = (tuple(stage(*i) for stage in source) for source in own)
    together = reduce(partial(scalars.combined, reduction), sources)
    return scalars.across_lanes(reduction, which, together, stride, lanes)


def rows_in_block(tile: Tile) -> int:
    repeat, lanes = tile.results_shape
    return tile.plan.groups * repeat * tile.plan.position_threads * lanes


def row_in_block(tile: Tile, repeat: Expr, lane: Expr) -> Expr:
    repeats, lanes = tile.results_shape
    position = (tile.group * repeats + repeat) * tile.plan.position_threads + tile.position_thread
    return position * lanes + lane


def shared_view(tile: Tile, name: str, result: Expression, elements: int) -> te.Tensor:
    dtype = register_dtype(result.dtype)
    return tile.stages.view(tile.stages.shared(name, elements, dtype), dtype)


def publish(
    tile: Tile, result: Expression, own: LocalStage, holders: int
) -> tuple[te.Tensor, LocalStage]:
    """Writes a result, which `holders` threads along the axis have in common, to shared memory.

    Gives that memory, and (repeat, position lane, which set of holders) -> its element there.
    """
    rows, sets = rows_in_block(tile), tile.plan.axis_threads // holders
    view = shared_view(tile, "results", result, rows * sets)

    def slot(repeat: Expr, lane: Expr, which: Expr) -> Expr:
        if tile.results_shape[1] * tile.plan.position_threads == 1:
            # Side by side, a row's results come back in a few vector loads.
            return view(row_in_block(tile, repeat, lane) * sets + which)
        return view(which * rows + row_in_block(tile, repeat, lane))

    def access(repeat: Expr, lane: Expr) -> tuple[Expr, ...]:
        return (
            slot(repeat, lane, tile.axis_thread // holders),
            own(repeat, lane),
            (tile.axis_thread % holders).equal(0),
        )

    tile.stages.store("publish", tile.results_shape, access)
    return view, slot
