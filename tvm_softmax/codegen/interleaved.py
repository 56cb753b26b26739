"""The kernels of an interleaved split: results for each position, then for each row, then outputs.

The workspace holds a row's partial results side by side, as the second kernel reads them.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ..ops.compat import tirx
from ..planner import geometry
from ..planner.interleaved import COMBINING_THREADS, as_positions
from ..planner.plan import WORKSPACE, Plan
from ..workload.expressions import Expression
from ..workload.merging import rounds, whole
from ..workload.sizes import evaluate
from . import core, flat, long_rows, split
from .intrinsics import Expr
from .rows import RowTile
from .spatial import SpatialTile
from .stages import Stage, Stages
from .tile import Context


def kernels(context: Context) -> list[Stages]:
    workload, plan = context.workload, context.plan
    (round,), run = rounds(workload.graph), evaluate(workload.extents[-1], {})
    positions = replace(context, workload=as_positions(workload))
    first = SpatialTile(positions, context.new_kernel(0), plan.parts)

    def access(index: int, own: Stage, repeat: Expr, lane: Expr) -> tuple[Expr, ...]:
        position = first.row_number(repeat) + lane
        row, within = tirx.truncdiv(position, run), tirx.truncmod(position, run)
        slot = ((row * len(round.results) + index) * plan.parts + first.part) * run + within
        place = first.in_workspace(round.results[index].dtype, slot)
        return place, own(repeat, lane), first.leads_row(repeat)

    partials = long_rows.stream_round(first, round, core.row_inputs(first))
    for index, result in enumerate(round.results):
        first.stages.store(WORKSPACE, first.results_shape, partial(access, index, partials[result]))

    combining = Plan("split", COMBINING_THREADS, 1, 1, COMBINING_THREADS, parts=plan.parts * run)
    second = RowTile(replace(context, plan=combining), context.new_kernel(1), parts=1)
    known = split.combined(second, [round])
    core.write_rows(second, known)
    if not workload.stored:
        return [first.stages, second.stages]
    results = whole(workload.graph).results
    for result in results:
        flat.store_result(context, second, result, known[result])

    parts = geometry.writing_parts(workload, plan)
    third = SpatialTile(
        replace(positions, plan=replace(plan, parts=parts)),
        context.new_kernel(2),
        parts,
        backwards=True,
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
    long_rows.stream_elements(third, known)
    return [first.stages, second.stages, third.stages]
