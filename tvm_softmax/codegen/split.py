"""Too few rows to fill the GPU: a kernel for each round reduces parts of each row, and every later
kernel starts by combining them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import te

from ..planner.plan import WORKSPACE
from ..workload.expressions import Expression
from ..workload.merging import Round, partial_results, rounds
from ..workload.sizes import ceil_div
from . import core, flat, long_rows, reducing, scalars
from .intrinsics import Expr
from .stages import Stage, Stages
from .tile import Context, Tile
from .values import Known


def _slot(tile: Tile, result: Expression, part: Expr, repeat: Expr, lane: Expr) -> Expr:
    every = partial_results(tile.workload.graph)
    of_rows = (tile.row_block * len(every) + every.index(result)) * tile.plan.parts + part
    row = reducing.row_in_block(tile, repeat, lane)
    return tile.in_workspace(result.dtype, of_rows * reducing.rows_in_block(tile) + row)


def _write_partial(tile: Tile, result: Expression, own: Stage) -> None:
    def access(*i: Expr) -> tuple[Expr, ...]:
        return _slot(tile, result, tile.part, *i), own(*i), tile.axis_thread.equal(0)

    tile.stages.store(WORKSPACE, tile.results_shape, access)


def _read_partials(tile: Tile, result: Expression, identity: Expression, count: int) -> Stage:
    def partial(repeat: Expr, lane: Expr, item: Expr) -> Expr:
        part = item * tile.plan.axis_threads + tile.axis_thread
        stored = _slot(tile, result, part, repeat, lane)
        return te.if_then_else(part < tile.plan.parts, stored, scalars.literal(identity))

    return tile.stages.compute(WORKSPACE, (*tile.results_shape, count), partial)


def combined(tile: Tile, earlier: Sequence[Round]) -> Known:
    known, count = core.row_inputs(tile), ceil_div(tile.plan.parts, tile.plan.axis_threads)
    for round in earlier:
        parts = {r: _read_partials(tile, r, start, count) for r, start in round.identities.items()}
        source = reducing.of_parts(tile, round, parts, count)
        known |= core.finish(
            tile, round, reducing.reduce_rows(tile, round, [source], {}, "block"), known
        )
    return known


def kernels(context: Context, make_tile: Callable[..., Tile]) -> list[Stages]:
    plan, every, made = context.plan, rounds(context.workload.graph), []
    for number, round in enumerate(every):
        tile = make_tile(context, context.new_kernel(number), plan.parts)
        for result, own in long_rows.stream_round(
            tile, round, combined(tile, every[:number])
        ).items():
            _write_partial(tile, result, own)
        made.append(tile.stages)

    parts = 1 if context.workload.kind == "reduce" or plan.flat else plan.parts
    last = make_tile(context, context.new_kernel(len(every)), parts, backwards=True)
    known = combined(last, every)
    if plan.flat:
        core.write_rows(last, known)
        return [*made, last.stages, flat.hand_over(last, known)]
    long_rows.stream_outputs(last, known)
    return [*made, last.stages]
