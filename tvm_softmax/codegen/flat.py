"""The last kernel of a spatial split, which writes each (axis x inner) slice as one run of vectors.

Tiles of positions start anywhere in a sector when the inner size is odd, and lie far apart when it
is large. A run has neither cost. A thread's vectors lie a multiple of the inner size apart, so it
needs the totals of only one vector's positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import te, tirx

from ..ops.forms import Expr
from ..planner import plan as geometry
from ..planner import slices
from ..planner.plan import WORKSPACE, Plan
from ..workload.sizes import evaluate
from . import core
from .access import Fragment
from .rows import RowTile
from .stages import Stage, Stages
from .tile import Context, Tile


class _SliceTile(RowTile):
    def __init__(self, context: Context) -> None:
        workload = context.workload
        self._period = slices.period(workload)
        self._per_slice = slices.blocks_for_each(workload, context.sizes)
        plan = Plan("split", slices.THREADS, slices.vector(workload), slices.ITEMS, slices.THREADS)
        rows = replace(context, workload=slices.as_rows(workload), plan=plan)
        super().__init__(rows, context.new_kernel(2), parts=1, backwards=True)
        self._first = self.stages.compute("first_vector", (), self._first_vector)

    def divide_blocks(self) -> tuple[Stage, Stage]:
        return self.divide_block_by(self._per_slice)

    def _first_vector(self) -> Expr:
        thread = self.part * self.plan.threads + self.stages.thread
        skipped = tirx.truncdiv(thread, self._period) * (self.plan.items - 1)
        return thread + skipped * self._period

    def along_axis(self, item: Expr) -> Expr:
        return self._first() + item.astype(self.context.index_dtype) * self._period


def _whole_total(context: Context, stages: Stages, index: int, row: Expr) -> Expr:
    start = geometry.partial_elements(context.workload, context.plan, context.sizes)
    view = stages.view(WORKSPACE, context.workload.compute_dtype)
    return view(start + index * context.size(context.workload.rows) + row)


def hand_over(tile: Tile, row: Sequence[Stage]) -> Stages:
    """Has `tile` store the totals of its rows, and gives the kernel that writes from them."""
    for index, total in enumerate(row):
        _store_total(tile, index, total)
    run = _SliceTile(tile.context)
    for loaded in core.load(run, [run.body(), *run.edges()]):
        run.totals_shape = 1, loaded.fragment.shape[2]
        whole = [
            _load_total(tile.context, run, loaded.fragment, index) for index in range(len(row))
        ]
        core.write(run, [loaded], core.finish(run, whole))
    return run.stages


def _store_total(tile: Tile, index: int, total: Stage) -> None:
    def access(repeat: Expr, lane: Expr) -> tuple[Expr, ...]:
        row = tile.context.size(0)
        for dim, coordinate in zip(tile.workload.kept_dims, tile.coordinates(repeat), strict=True):
            row = row * tile.context.size(tile.workload.extents[dim]) + coordinate
        wanted = te.all(tile.has_row(repeat), tile.axis_thread.equal(0))
        return (
            _whole_total(tile.context, tile.stages, index, row + lane),
            total(repeat, lane),
            wanted,
        )

    tile.stages.store(WORKSPACE, tile.totals_shape, access)


def _load_total(context: Context, run: _SliceTile, fragment: Fragment, index: int) -> Stage:
    inner = evaluate(context.workload.extents[-1], {})

    def first_position(repeat: Expr) -> Expr:
        start = fragment.place("out").start(repeat, context.size(0)) - run.row_starts["out"](repeat)
        return tirx.truncmod(start, inner).astype("int32")

    first = run.stages.compute("position", (1,), first_position)

    def total(repeat: Expr, lane: Expr) -> Expr:
        position = tirx.truncmod(first(repeat) + lane, inner)
        return _whole_total(context, run.stages, index, run.row_block * inner + position)

    return run.stages.compute("whole", run.totals_shape, total)
