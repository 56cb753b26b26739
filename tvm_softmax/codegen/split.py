"""Too few rows to fill the GPU: one kernel reduces parts of each row, a second combines them."""

from __future__ import annotations

from collections.abc import Callable

from tvm import te, tirx

from ..ops.forms import Expr
from ..planner.plan import WORKSPACE
from ..workload.sizes import ceil_div
from . import core, flat, long_rows, reducing
from .stages import Stage, Stages
from .tile import Context, Tile


def _slot(tile: Tile, total: int, part: Expr, repeat: Expr, lane: Expr) -> Expr:
    of_rows = (tile.row_block * len(tile.context.form.reductions) + total) * tile.plan.parts + part
    view = tile.stages.view(WORKSPACE, tile.workload.compute_dtype)
    return view(of_rows * reducing.rows_in_block(tile) + reducing.row_in_block(tile, repeat, lane))


def _write_partial(tile: Tile, index: int, total: Stage) -> None:
    def access(*i: Expr) -> tuple[Expr, ...]:
        return _slot(tile, index, tile.part, *i), total(*i), tile.axis_thread.equal(0)

    tile.stages.store(WORKSPACE, tile.totals_shape, access)


def _read_partials(tile: Tile, index: int, count: int) -> Stage:
    nothing = tirx.const(tile.context.form.reductions[index].identity, tile.workload.compute_dtype)

    def partial(repeat: Expr, lane: Expr, item: Expr) -> Expr:
        part = item * tile.plan.axis_threads + tile.axis_thread
        return te.if_then_else(
            part < tile.plan.parts, _slot(tile, index, part, repeat, lane), nothing
        )

    return tile.stages.compute(WORKSPACE, (*tile.totals_shape, count), partial)


def kernels(context: Context, make_tile: Callable[..., Tile]) -> list[Stages]:
    plan = context.plan
    first = make_tile(context, context.new_kernel(0), plan.parts)
    for index, total in enumerate(long_rows.stream_totals(first)):
        _write_partial(first, index, total)

    parts = 1 if context.workload.kind == "reduce" or plan.flat else plan.parts
    second = make_tile(context, context.new_kernel(1), parts, backwards=True)
    count = ceil_div(plan.parts, plan.axis_threads)
    partials = [
        _read_partials(second, index, count) for index in range(len(context.form.reductions))
    ]
    row = reducing.reduce_rows(second, [reducing.of_parts(partials, count)], "block")
    if plan.flat:
        return [first.stages, second.stages, flat.hand_over(second, row)]
    long_rows.stream_results(second, core.finish(second, row))
    return [first.stages, second.stages]
