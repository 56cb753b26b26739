"""Too few rows to fill the GPU: a kernel for each round reduces parts of each row, and every later
kernel starts by combining them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tvm import te

from ...graph.expressions import Expression
from ...graph.merging import Round, partial_results, rounds
from ...graph.sizes import ceil_div, evaluate
from ...ops.compat import Expr, tirx
from ...plan.families import slices
from ...plan.families.split import SplitFamily
from ...plan.plan import WORKSPACE
from .. import core, reducing, scalars
from ..stages import LocalStage, Stages
from ..tile import Context, Tile
from ..values import Known
from . import direct, flat
from .rows import RowTile
from .spatial import SpatialTile


def _slot(tile: Tile, result: Expression, part: Expr, repeat: Expr, lane: Expr) -> Expr:
    every = partial_results(tile.workload.graph)
    of_rows = (tile.row_block * len(every) + every.index(result)) * tile.plan.parts + part
    row = reducing.row_in_block(tile, repeat, lane)
    return tile.in_workspace(result.dtype, of_rows * reducing.rows_in_block(tile) + row)


def _write_partial(tile: Tile, result: Expression, own: LocalStage) -> None:
    def access(*i: Expr) -> tuple[Expr, ...]:
        return _slot(tile, result, tile.part, *i), own(*i), tile.axis_thread.equal(0)

    tile.stages.store(WORKSPACE, tile.results_shape, access)


def _read_partials(tile: Tile, result: Expression, identity: Expression, count: int) -> LocalStage:
    def read(repeat: Expr, lane: Expr, item: Expr) -> Expr:
        part = item * tile.plan.axis_threads + tile.axis_thread
        stored = _slot(tile, result, part, repeat, lane)
        # An interleaved plan's first kernel leaves nothing for rows past the last.
        rows = [tile.has_row(repeat)] if tile.context.plan.interleaved else []
        is_written = te.all(part < tile.plan.parts, *rows)
        return te.if_then_else(is_written, stored, scalars.literal(identity))

    return tile.stages.compute(WORKSPACE, (*tile.results_shape, count), read)


def _combined(tile: Tile, earlier: Sequence[Round]) -> Known:
    known, count = core.row_inputs(tile), ceil_div(tile.plan.parts, tile.plan.axis_threads)
    for round in earlier:
        parts = {r: _read_partials(tile, r, start, count) for r, start in round.identities.items()}
        source = reducing.of_parts(tile, round, parts, count)
        known |= core.finish(
            tile, round, reducing.reduce_rows(tile, round, [source], {}, "block"), known
        )
    return known


def kernels(context: Context) -> list[Stages]:
    if context.plan.interleaved:
        return _interleaved(context)
    make_tile = direct.tile_type(context)
    plan, every, made = context.plan, rounds(context.workload.graph), []
    for number, round in enumerate(every):
        tile = make_tile(context, context.new_kernel(number), plan.parts)
        for result, own in direct.stream_round(
            tile, round, _combined(tile, every[:number])
        ).items():
            _write_partial(tile, result, own)
        made.append(tile.stages)

    parts = 1 if context.workload.kind == "reduce" or plan.flat else plan.parts
    last = make_tile(context, context.new_kernel(len(every)), parts, backwards=True)
    known = _combined(last, every)
    if plan.flat:
        core.write_rows(last, known)
        return [*made, last.stages, flat.hand_over(last, known)]
    direct.stream_outputs(last, known)
    return [*made, last.stages]


def _interleaved(context: Context) -> list[Stages]:
    """Results for each position, then for each row, then the outputs. The workspace holds a row's
    partial results side by side, as the second kernel reads them."""
    workload, plan = context.workload, context.plan
    (round,), run = rounds(workload.graph), evaluate(workload.extents[-1], {})
    positions = replace(context, workload=slices.joined(workload))
    combining = SplitFamily(workload, plan).combiner
    first = SpatialTile(positions, context.new_kernel(0), plan.parts)

    def access(index: int, own: LocalStage, repeat: Expr, lane: Expr) -> tuple[Expr, ...]:
        position = first.row_number(repeat) + lane
        row, within = tirx.truncdiv(position, run), tirx.truncmod(position, run)
        block, group = tirx.truncdiv(row, combining.groups), tirx.truncmod(row, combining.groups)
        slot = ((block * len(round.results) + index) * plan.parts + first.part) * run + within
        place = first.in_workspace(round.results[index].dtype, slot * combining.groups + group)
        return place, own(repeat, lane), first.leads_row(repeat)

    partials = direct.stream_round(first, round, core.row_inputs(first))
    for index, result in enumerate(round.results):
        first.stages.store(WORKSPACE, first.results_shape, partial(access, index, partials[result]))

    second = RowTile(replace(context, plan=combining), context.new_kernel(1), parts=1)
    known = _combined(second, [round])
    core.write_rows(second, known)
    if not workload.stored:
        return [first.stages, second.stages]
    results = flat.store_results(context, second, known)

    writing = SplitFamily(workload, plan).writer.plan
    third = SpatialTile(
        replace(positions, plan=writing), context.new_kernel(2), writing.parts, backwards=True
    )

    def loaded(result: Expression, repeat: Expr, lane: Expr) -> Expr:
        # Threads past the last position read the last row's.
        row = tirx.min(
            tirx.truncdiv(third.row_number(repeat) + lane, run), context.size(workload.rows) - 1
        )
        return flat.slot(context, third, result, row)

    known = core.row_inputs(third)
    known |= {
        r: third.stages.compute("whole", third.results_shape, partial(loaded, r)) for r in results
    }
    direct.stream_elements(third, known)
    return [first.stages, second.stages, third.stages]
