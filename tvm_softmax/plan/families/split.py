"""Rows that many blocks share: each reduces a part, and a later kernel combines the parts.

Some rows are short runs between those of their neighbours, as channels-last groups are. A block
that took one such row would use a sliver of each sector. An *interleaved* plan takes the elements
of a run as positions instead, and has a second kernel combine those that share a row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...cuda.devices import Device
from ...graph.layouts import VECTOR_BYTES
from ...graph.merging import partial_results, rounds
from ...graph.sizes import (
    Count,
    Counts,
    ceil_div,
    ceil_power_of_two,
    common_divisor,
    evaluate,
    floor_power_of_two,
)
from ...graph.workload import Workload
from ..addressing import widest_vector
from ..plan import Plan
from ..problem import (
    DATA_REGISTERS,
    LINE_BYTES,
    RESIDENT_BLOCKS,
    SECTOR_BYTES,
    SMALL_BLOCK,
    Problem,
)
from . import slices
from .base import MOST_PARTIALS_PER_THREAD, MOST_STEPS, TOO_MANY_PARTIALS
from .direct import SPLIT, Direct, direct_plans
from .sharing import tile_of

_COMBINING_THREADS = 64
_MOST_COMBINED = MOST_PARTIALS_PER_THREAD * _COMBINING_THREADS
_WORTH_INTERLEAVING = 1 << 20
_WRITTEN_ITEMS, _LINE_VECTORS = 8, LINE_BYTES // VECTOR_BYTES


class SplitFamily(Direct):
    """It makes the interleaved plans. The other direct families split their own longest rows."""

    name = SPLIT
    sentence = (
        "Rows are long and few, so many blocks each reduce a part, and a later kernel combines the "
        "parts."
    )
    has_workspace = True

    @classmethod
    def choose(cls, problem: Problem) -> Plan | None:
        """For runs that share their sectors with other rows, in a tensor worth three launches.
        Where the order of a sum shows, that is judged of a usual batch."""
        workload = problem.workload
        if problem.plain or problem.unbounded or not _can_interleave(workload):
            return None
        run = problem.guess(workload.extents[-1])
        size = problem.guess(problem.counted.rows) * problem.length * problem.itemsize
        fills_sectors = run * problem.itemsize % SECTOR_BYTES == 0
        if fills_sectors or run * problem.itemsize >= LINE_BYTES or size < _WORTH_INTERLEAVING:
            return None
        positions = replace(problem, workload=slices.joined(workload), length=problem.length // run)
        vector = min(positions.position_vector, 2 if problem.is_heavy else 4)
        across = tile_of(positions, vector, LINE_BYTES).position_threads
        along = SMALL_BLOCK // across
        tile = Plan(
            SPLIT, SMALL_BLOCK, vector, max(ceil_div(positions.length, along), 1), along, across
        )
        items = min(max(positions.elements_in(DATA_REGISTERS // 2) // vector, 1), tile.items)
        steps = ceil_div(tile.items, items)
        parts = min(positions.parts_to_fill(tile, RESIDENT_BLOCKS), floor_power_of_two(steps))
        parts = max(parts, ceil_power_of_two(ceil_div(steps, MOST_STEPS)))
        parts = min(parts, floor_power_of_two(_MOST_COMBINED // run))
        return replace(tile, items=items, parts=parts, streamed=True, interleaved=True)

    @classmethod
    def candidates(cls, workload: Workload, device: Device) -> Iterable[Plan]:
        plans = direct_plans(slices.joined(workload), device) if _can_interleave(workload) else ()
        return (replace(plan, interleaved=True) for plan in plans if plan.family == SPLIT)

    @property
    def writer(self) -> SplitFamily:
        """An interleaved plan's last kernel. With nothing to combine, it can have more blocks, and
        whole vectors where the positions make whole lines of them."""
        positions, plan = slices.joined(self.workload), replace(self.plan, items=_WRITTEN_ITEMS)
        vector = widest_vector(positions)
        across = common_divisor(2 * _LINE_VECTORS, evaluate(positions.extents[-1], {}) // vector)
        if across >= _LINE_VECTORS:
            along = plan.threads // across
            plan = Plan(SPLIT, plan.threads, vector, plan.items, along, across, streamed=True)
        parts = self.plan.parts * (4 if self.plan.parts > 2 else 2)
        return SplitFamily(positions, replace(plan, parts=parts))

    @property
    def combiner(self) -> Plan:
        """Its second kernel. A thread takes about four of a row's partial results."""
        parts = self.plan.parts * evaluate(self.workload.extents[-1], {})
        along = min(ceil_power_of_two(ceil_div(parts, 4)), _COMBINING_THREADS)
        return Plan(SPLIT, _COMBINING_THREADS, 1, 1, along, parts=parts, interleaved=True)

    def kernels(self, values: Counts) -> list[tuple[Count, int]]:
        workload, parts, threads = self.workload, self.plan.parts, self.plan.threads
        if self.plan.interleaved:
            blocks = replace(self, workload=slices.joined(workload)).row_blocks(values)
            combining = self._combining_blocks(values), _COMBINING_THREADS
            writing = Direct.kernels(self.writer, values) if workload.stored else []
            return [(blocks * parts, threads), combining, *writing]
        blocks = self.row_blocks(values)
        reducing = [(blocks * parts, threads)] * len(rounds(workload.graph))
        if self.plan.flat:
            count = evaluate(slices.joined(workload).rows, values)
            flat = count * slices.blocks_for_each(workload, values), slices.THREADS
            return [*reducing, (blocks, threads), flat]
        return [*reducing, (blocks if workload.kind == "reduce" else blocks * parts, threads)]

    def _combining_blocks(self, values: Counts) -> Count:
        return ceil_div(evaluate(self.workload.rows, values), self.combiner.groups)

    def partial_elements(self, values: Counts) -> Count:
        """A slot for each partial result."""
        parts, results = self.plan.parts, len(partial_results(self.workload.graph))
        if self.plan.interleaved:
            slots = self.combiner.groups * self.combiner.parts * results
            return self._combining_blocks(values) * slots
        return self.row_blocks(values) * (parts * self.rows_in_block * results)

    def workspace_elements(self, values: Counts) -> Count:
        """Where a kernel only writes, the rows' whole results follow the partial ones."""
        whole = 0
        if self.plan.flat or self.plan.interleaved:
            whole = evaluate(self.workload.rows, values) * len(slices.handed_over(self.workload))
        return self.partial_elements(values) + whole

    @property
    def fits(self) -> bool:
        return self.plan.streamed and self.plan.parts > 1

    @property
    def can_write_flat(self) -> bool:
        return slices.are_runs(self.workload)

    def refusal(self, device: Device) -> str | None:
        workload, plan = self.workload, self.plan
        if not plan.interleaved or plan.flat or not _can_interleave(workload):
            return super().refusal(device)
        if plan.parts * evaluate(workload.extents[-1], {}) > _MOST_COMBINED:
            return TOO_MANY_PARTIALS
        # The first kernel combines no parts, so it only needs them to be a power of two.
        parts = 2 if plan.parts > 0 and plan.parts.bit_count() == 1 else plan.parts
        of_positions = replace(plan, interleaved=False, parts=parts)
        return SplitFamily(slices.joined(workload), of_positions).refusal(device)

    def stays_fixed(self, dim: int) -> bool:
        return dim > 0 if self.plan.interleaved else super().stays_fixed(dim)


def _can_interleave(workload: Workload) -> bool:
    if workload.reduced[-3:] != (True, False, True) or len(rounds(workload.graph)) > 1:
        return False
    even = all(
        o.repeats == 1 and workload.steps_evenly(o, (-2, -1))
        for o in (*workload.inputs, *workload.stored)
        if o.role != "rows"
    )
    return even and all(isinstance(extent, int) and extent for extent in workload.extents[-2:])
