"""The last kernel of a spatial split, which writes each (axis x inner) slice as one run of vectors.

Tiles of positions start anywhere in a sector when the inner size is odd, and lie far apart when it
is large. A run has neither cost. A thread's vectors lie a multiple of the inner size apart, so it
needs the results of only one vector's positions.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...graph.expressions import Expression
from ...graph.sizes import evaluate
from ...ops.compat import Expr, tirx
from ...plan import addressing
from ...plan.families import slices
from ...plan.families.split import SplitFamily
from ...plan.plan import WORKSPACE, Plan
from .. import core, values
from ..access import Fragment
from ..stages import LocalStage, Stages
from ..tile import Context, Tile
from ..values import Known
from .rows import RowTile


class _SliceTile(RowTile):
    def __init__(self, context: Context) -> None:
        workload = context.workload
        self._period = slices.period(workload)
        self._per_slice = slices.blocks_for_each(workload, context.sizes)
        plan = Plan(
            context.plan.family,
            slices.THREADS,
            slices.vector(workload),
            slices.ITEMS,
            slices.THREADS,
        )
        rows = replace(context, workload=slices.joined(workload), plan=plan)
        super().__init__(rows, context.new_kernel(-1), parts=1, backwards=True)
        self._first = self.stages.compute("first_vector", (), self._first_vector)

    def divide_blocks(self) -> tuple[LocalStage, LocalStage]:
        return self.divide_block_by(self._per_slice)

    def _first_vector(self) -> Expr:
        thread = self.part * self.plan.threads + self.stages.thread
        skipped = tirx.truncdiv(thread, self._period) * (self.plan.items - 1)
        return thread + skipped * self._period

    def whole_items(self) -> int:
        return 0  # Its items lie a period apart, which may be more than a block.

    def along_axis(self, item: Expr) -> Expr:
        return self._first() + item.astype(self.context.index_dtype) * self._period


def slot(context: Context, tile: Tile, result: Expression, row: Expr) -> Expr:
    start = SplitFamily(context.workload, context.plan).partial_elements(context.sizes)
    index = slices.handed_over(context.workload).index(result)
    return tile.in_workspace(
        result.dtype, start + index * context.size(context.workload.rows) + row
    )


def hand_over(tile: Tile, known: Known) -> Stages:
    """Has `tile` store the results of its rows, and gives the kernel that writes from them."""
    results = store_results(tile.context, tile, known)
    run = _SliceTile(tile.context)
    inputs = core.row_inputs(run)
    for loaded in core.load(run, [run.body(), *run.edges()]):
        run.results_shape = 1, loaded.fragment.shape[2]
        own = {each: _load_result(tile.context, run, loaded.fragment, each) for each in results}
        core.write_elements(run, [loaded], inputs | own)
    return run.stages


def store_results(context: Context, tile: Tile, known: Known) -> list[Expression]:
    def access(result: Expression, own: LocalStage, repeat: Expr, lane: Expr) -> tuple[Expr, ...]:
        place = slot(context, tile, result, tile.row_number(repeat) + lane)
        return place, own(repeat, lane), tile.leads_row(repeat)

    results = slices.handed_over(context.workload)
    for result in results:
        own = values.held_for_row(tile, result, known)
        tile.stages.store(WORKSPACE, tile.results_shape, partial(access, result, own))
    return results


def _load_result(
    context: Context, run: _SliceTile, fragment: Fragment, result: Expression
) -> LocalStage:
    inner, anchor = evaluate(context.workload.extents[-1], {}), addressing.anchor(run.workload)

    def first_position(repeat: Expr) -> Expr:
        start = fragment.place(anchor).start(repeat, context.size(0))
        return tirx.truncmod(start - run.row_starts[anchor](repeat), inner).astype("int32")

    first = run.stages.compute("position", (1,), first_position)

    def value(repeat: Expr, lane: Expr) -> Expr:
        position = tirx.truncmod(first(repeat) + lane, inner)
        return slot(context, run, result, run.row_block * inner + position)

    return run.stages.compute("whole", run.results_shape, value)
