"""Rows too short for aligned vectors: a block moves a run of whole rows through shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ...cuda.devices import Device
from ...cuda.launch import WARP
from ...graph.layouts import VECTOR_BYTES
from ...graph.sizes import (
    Count,
    Counts,
    ceil_div,
    common_divisor,
    evaluate,
    floor_power_of_two,
)
from ...graph.workload import Operand, Workload
from ...support.dtypes import ITEMSIZE, register_dtype
from .. import addressing
from ..addressing import pads_freely, widest_vector
from ..plan import Plan
from ..problem import SMALL_BLOCK, Problem
from ..registers import registers_per_element
from .base import Family, powers

# Up to this many elements, shared memory costs less than idle lanes and partial sectors do.
LONGEST_SHORT_ROW = 128
# A short row takes twice the threads each time that its length passes this many registers' worth.
_ROW_REGISTERS, _PADDED_REGISTERS = 24, 16
# Of positions, by the elements of one load.
_SHORTEST_DIRECT_AXIS = {1: 10, 2: 4, 4: 2}


class ShortRowFamily(Family):
    name = "short-rows"
    sentence = (
        "Rows are too short for aligned vectors, so a block moves a run of whole rows through "
        "shared memory."
    )
    takes_sizes = True

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        """Whether a run of whole rows is a run of memory."""
        if workload.kind == "map" or workload.lead not in staging_rooms(workload):
            return False
        dims = workload.reduced_dims
        sizes_known = all(isinstance(size, int) and size for size in workload.extents[dims[0] :])
        return sizes_known and dims[-1] - dims[0] < len(dims)

    @classmethod
    def choose(cls, problem: Problem) -> Plan | None:
        if not _gains(problem):
            return None
        workload, length = problem.workload, problem.length
        vector = widest_vector(workload, through_shared=True)
        along = 1
        while length > along * _most_items(workload, along):
            along *= 2
        items = ceil_div(length, along)
        repeat = floor_power_of_two(problem.elements_in(_ROW_REGISTERS) // items)
        plan = Plan(cls.name, SMALL_BLOCK, vector, items, along, repeat=repeat)
        if problem.underfills(plan):
            plan = replace(plan, repeat=1)
        return plan if along <= WARP and cls(workload, plan).slices else None

    @classmethod
    def candidates(cls, workload: Workload, device: Device) -> Iterator[Plan]:
        length, vector = evaluate(workload.length, {}), widest_vector(workload, through_shared=True)
        layouts = itertools.product(powers(64, 256), powers(1, 32), powers(1, 16))
        for threads, along, repeat in layouts:
            items = ceil_div(length, along)
            if along <= length and 4 <= items * repeat <= 64:
                yield Plan(cls.name, threads, vector, items, along, repeat=repeat)

    @staticmethod
    def holding(plan: Plan) -> tuple[int, int]:
        """Its vectors only move between global and shared memory."""
        return plan.repeat, plan.items

    @property
    def chunk(self) -> int:
        return self.plan.axis_threads * self.plan.items

    @property
    def inner(self) -> int:
        return evaluate(self.workload.inner, {})

    @property
    def slices(self) -> int:
        """How many (axis x inner) slices a block takes: they must make whole vectors."""
        vector = self.plan.vector
        multiple = vector // common_divisor(vector, self.workload.length * self.inner)
        return self.plan.groups * self.plan.repeat // self.inner // multiple * multiple

    @property
    def longest_row(self) -> int:
        return self.workload.length if isinstance(self.workload.length, int) else self.chunk

    @property
    def staged_elements(self) -> int:
        """Shared memory for one operand, with a row for the block's idle threads too."""
        return ceil_div(self.rows_in_block, self.inner) * self.inner * self.longest_row

    def steps(self, values: Counts) -> Count:
        return ceil_div(evaluate(self.workload.length, values), self.chunk)

    def row_blocks(self, values: Counts) -> Count:
        return ceil_div(evaluate(self.workload.rows, values), self.slices * self.inner)

    @property
    def shared_bytes(self) -> int:
        rooms = set(staging_rooms(self.workload).values())
        each = sum(ITEMSIZE[register_dtype(room.dtype)] for room in rooms)
        return super().shared_bytes + self.staged_elements * each

    @property
    def widest_vector(self) -> int:
        return widest_vector(self.workload, through_shared=True)

    def _row_refusal(self) -> str | None:
        if self.steps({}) <= 1 and not self.slices:
            return "its block holds no run of whole vectors"
        return super()._row_refusal()

    def padded(self) -> Plan | None:
        items = _most_items(self.workload, self.plan.axis_threads)
        padded = replace(self.plan, threads=128, items=items, repeat=1)
        return padded if padded.groups >= padded.vector else None

    def stays_fixed(self, dim: int) -> bool:
        return dim >= self.workload.reduced_dims[0] and self.plan != self.for_any_length()

    def divisor_to_keep(self, dim: int) -> int:
        return 1


def _most_items(workload: Workload, along: int) -> int:
    """Fewer where small tensors pad them, unless 16-bit rows would then need another kernel."""
    is_padded = pads_freely(workload) and (along == 1 or workload.lead.itemsize > 2)
    registers = _PADDED_REGISTERS if is_padded else _ROW_REGISTERS
    return max(registers // registers_per_element(workload), 1)


def staging_rooms(workload: Workload) -> dict[Operand, Operand]:
    """What a block moves through shared memory, and whose room there each takes."""
    rooms = {
        operand: operand
        for operand in workload.early
        if workload.is_dense(operand) and (operand == workload.lead or operand.dtype != "bool")
    }
    free = list(rooms)
    for output in filter(workload.is_dense, workload.stored):
        # Each thread overwrites only elements that it has itself read.
        alike = (o for o in free if register_dtype(o.dtype) == register_dtype(output.dtype))
        rooms[output] = next(alike, output)
        free = [each for each in free if each != rooms[output]]
    return rooms


def _gains(problem: Problem) -> bool:
    workload, length = problem.workload, problem.length
    if workload.is_spatial:
        inner = problem.guess(workload.inner)
        odd = addressing.straddles(workload, VECTOR_BYTES) and inner <= 2 * WARP
        is_short = length < _SHORTEST_DIRECT_AXIS[problem.position_vector]
        return is_short and (problem.is_narrow or odd)
    longest = LONGEST_SHORT_ROW // (1 if workload.stored else 2)
    if problem.itemsize == 2:  # They have half the time. A heavy row's loose ends take more still.
        longest = 16 if not workload.stored else _ROW_REGISTERS * (4 if problem.is_heavy else 2)
    vector = widest_vector(workload, through_shared=True)
    return length <= longest and not (widest_vector(workload) == vector and length % vector == 0)
