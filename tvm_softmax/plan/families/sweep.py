"""A kernel whose blocks each take many tiles in turn, and keep their sums across rows in registers.

A tile is named by *digits*: an index along each outer kept dimension, which tile of the positions
it is, and which chunk of the axis. A block's loop runs over the digits that every sum covers, and
it has the others as its own. So a thread always adds to the same elements of each total.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product as combinations
from typing import Any, NamedTuple

from ...cuda.devices import PORTABLE_CLUSTER, Device
from ...cuda.launch import LARGEST_BLOCK, WARP
from ...graph.sizes import (
    Count,
    Counts,
    Size,
    ceil_div,
    ceil_power_of_two,
    common_divisor,
    evaluate,
    exact_quotient,
    magnitude,
    product,
    symbol,
)
from ...graph.totals import outputs_of, summed_dims
from ...graph.workload import Operand, Workload
from ...support.dtypes import ITEMSIZE, register_dtype
from ..addressing import aligned_vector, anchor, can_pack, widest_vector
from ..plan import Plan
from ..problem import BLOCK, DRAM_BURST_BYTES, SMALL_BLOCK
from ..registers import data_registers
from .base import MOST_STEPS, powers
from .direct import Direct, direct_family, items_for

# Run-time sizes of a sweep. Blocks with the same digits of their own each take a *share* of the
# others. The first two also name digits.
TILES, CHUNKS, SHARES, TURNS = "tiles", "chunks", "shares", "turns"
Digit = int | str
# For a thread's elements and sums; beside them; and in a multiprocessor.
_ROW_REGISTERS, _TILE_REGISTERS, _SPARE, _ALL_REGISTERS = 120, 100, 48, 65536


class Arithmetic(NamedTuple):
    """That of integers, unless the code generator gives TVM's. `named` sees each new size."""

    least: Any = min
    most: Any = max
    named: Any = lambda _, size: size


class Folding(NamedTuple):
    """What a block adds up of one sum, before it stores it."""

    axis: bool
    positions: bool
    # Short of the whole axis, this many neighbouring elements of it.
    run: int


class Sweep(Direct):
    """Its workload's totals are bare sums, whose partial results it leaves in the workspace."""

    is_skewed = False

    @property
    def position_dims(self) -> list[int]:
        return [dim for dim in self.workload.kept_dims if dim > self.workload.reduced_dims[-1]]

    @property
    def positions(self) -> Size:
        return product(self.workload.extents[dim] for dim in self.position_dims)

    @cached_property
    def foldings(self) -> dict[Operand, Folding]:
        workload, plan, found = self.workload, self.plan, {}
        for total in outputs_of(workload, "total"):
            dims = summed_dims(workload, total)
            has_runs = not workload.is_spatial and len(workload.extents) - 1 in dims
            most = min(plan.axis_threads, WARP) * plan.vector if has_runs else 1
            sides = (dims.issuperset(each) for each in (workload.reduced_dims, self.position_dims))
            found[total] = Folding(
                next(sides), next(sides), common_divisor(most, workload.extents[-1])
            )
        return found

    def digits(self, looped: bool) -> dict[Digit, Size]:
        """With how many values each has, from the slowest to the fastest."""
        workload, folds = self.workload, self.foldings.values()
        found: dict[Digit, Size] = {}
        for dim in workload.kept_dims[: len(workload.kept_dims) - len(self.position_dims)]:
            if looped == all(dim in summed_dims(workload, each) for each in self.foldings):
                found[dim] = workload.extents[dim]
        if looped == all(each.positions for each in folds):
            found[TILES] = symbol(TILES) if self.position_dims else 1
        if looped == (all(each.axis for each in folds) and not workload.graph.reductions):
            found[CHUNKS] = self.plan.parts if workload.graph.reductions else symbol(CHUNKS)
        return {digit: count for digit, count in found.items() if count != 1}

    def sizes(self, values: Counts, blocks: int, arithmetic: Arithmetic) -> dict[str, Count]:
        """`values` and the sweep's own sizes, for a GPU that runs so many `blocks` at once."""
        (least, most, named), made = arithmetic, dict(values)
        made[TILES] = named(TILES, ceil_div(evaluate(self.positions, values), self.run))
        chunks = ceil_div(evaluate(self.workload.length, values), self.chunk)
        made[CHUNKS] = named(CHUNKS, most(chunks, 1))
        own, looped = (evaluate(product(self.digits(n).values()), made) for n in (False, True))
        tiles = ceil_div(looped, self.plan.groups * self.plan.repeat)
        # With many digits of their own, one wave of blocks would be half empty or spill over.
        own = most(own, 1)
        at_once = most(blocks * least(1 + 8 * (own - 1) // blocks, 4) // own, 1)
        waves = ceil_div(ceil_div(tiles, MOST_STEPS), at_once)
        made[TURNS] = named(TURNS, most(ceil_div(tiles, most(at_once * waves, 1)), 1))
        made[SHARES] = named(SHARES, ceil_div(tiles, made[TURNS]))
        return made

    def kernels(self, values: Counts) -> list[tuple[Count, int]]:
        blocks = symbol(SHARES) * product(self.digits(looped=False).values())
        return [(evaluate(blocks, values), self.plan.threads)]

    def partial_dims(self, total: Operand) -> dict[Digit, Size]:
        """The dimensions of a sum's partial results, which are dense."""
        extents, fold, own = self.workload.extents, self.foldings[total], self.digits(looped=False)
        found: dict[Digit, Size] = {SHARES: symbol(SHARES)}
        found |= {digit: count for digit, count in own.items() if isinstance(digit, int)}
        sides = (
            (CHUNKS, self.workload.reduced_dims, fold.axis),
            (TILES, self.position_dims, fold.positions),
        )
        for digit, dims, is_folded in sides:
            found |= {digit: own.get(digit, 1)} if is_folded else {d: extents[d] for d in dims}
        if not fold.axis and fold.run > 1:
            found[len(extents) - 1] = exact_quotient(extents[-1], fold.run) or 0
        return found

    def sums_shape(self, total: Operand) -> tuple[int, int]:
        """The items and lanes that a thread keeps of a sum."""
        fold = self.foldings[total]
        folds_lanes = fold.positions if self.workload.is_spatial else fold.axis or fold.run > 1
        return 1 if fold.axis else self.plan.items, 1 if folds_lanes else self.plan.vector

    def folded_threads(self, total: Operand) -> int:
        """The bits of a thread's index along which a sum is added up."""
        plan, fold = self.plan, self.foldings[total]
        along = plan.axis_threads if fold.axis else max(fold.run // plan.vector, 1)
        bits = (plan.groups - 1) * plan.axis_threads + along - 1
        return bits * plan.position_threads + (plan.position_threads - 1) * fold.positions

    def _sum_bytes(self, total: Operand) -> int:
        return math.prod(self.sums_shape(total)) * ITEMSIZE[register_dtype(total.dtype)]

    @property
    def registers(self) -> int:
        sums = sum(map(self._sum_bytes, self.foldings))
        data = data_registers(self.workload, self.plan)
        # With no barrier to stop it, the compiler widens all of a tile's inputs at once.
        return data * (1 if self.workload.graph.reductions else 2) + sums // 4

    def resident_blocks(self, in_model: bool = False) -> int:
        threads = _ALL_REGISTERS // (self.registers + _SPARE)
        return max(min(threads, LARGEST_BLOCK) // self.plan.threads, 1)

    @property
    def shared_bytes(self) -> int:
        bits = {total: self.folded_threads(total) for total in self.foldings}
        return super().shared_bytes + sum(
            self._sum_bytes(total) * (self.plan.threads >> (folded % WARP).bit_count())
            for total, folded in bits.items()
            if folded >= WARP
        )

    @property
    def widest_vector(self) -> int:
        """Nothing is peeled, so that a thread meets the same columns in every row."""
        return aligned_vector(self.workload, widest_vector(self.workload))

    @property
    def most_position_threads(self) -> int:
        is_free = self.workload.is_spatial and not self.workload.graph.reductions
        return LARGEST_BLOCK if is_free else super().most_position_threads

    @property
    def fits(self) -> bool:
        plan, is_held = self.plan, bool(self.workload.graph.reductions)
        is_named = plan.family == direct_family(self.workload, plan.parts, streamed=False)
        return is_named and not plan.streamed and (is_held or plan.parts == 1)

    def steps(self, values: Counts) -> Count:
        return super().steps(values) if self.workload.graph.reductions else 1

    def _row_refusal(self) -> str | None:
        if self.registers + _SPARE // 2 > min(_ALL_REGISTERS // self.plan.threads, 255):
            return "its sums across rows leave too few registers"
        return super()._row_refusal()


def _plan(workload: Workload, threads: int, *fields: int, parts: int = 1) -> Plan:
    return Plan(direct_family(workload, parts, False), threads, *fields, parts=parts)  # type: ignore[arg-type,misc]


def _widest(workload: Workload) -> int:
    return Sweep(workload, _plan(workload, WARP, 1, 1)).widest_vector


def holding(workload: Workload, length: int, device: Device) -> Plan | None:
    """The fewest threads that can hold a row and its sums, if a block or a cluster has them."""
    vector, itemsize = _widest(workload), anchor(workload).itemsize
    # Eight vectors side by side make a cache line. Four may leave fewer threads idle.
    fewest = min(4 if length // vector % 8 else 8, ceil_power_of_two(length // vector))
    across, budget = 1, _ROW_REGISTERS
    if workload.is_spatial:
        vector = min(vector, 4 if length <= WARP or itemsize == 2 else 2)
        across = min(ceil_power_of_two(ceil_div(magnitude(workload.inner), vector)), WARP)
        fewest, budget = 1, _TILE_REGISTERS
    narrowest = min(across, max(DRAM_BURST_BYTES // (vector * itemsize), 1))
    for width in powers(fewest, BLOCK * PORTABLE_CLUSTER):
        along = width
        if width * narrowest > 2 * BLOCK:  # Several small blocks overlap their waits for a cluster.
            along = min(
                max(SMALL_BLOCK // narrowest, width // PORTABLE_CLUSTER), BLOCK // narrowest
            )
        side = max(min(across, SMALL_BLOCK // along), narrowest)
        items, threads = items_for(workload, length, vector, width), max(along * side, SMALL_BLOCK)
        plan = _plan(workload, threads, vector, items, along, side, parts=width // along)
        most = budget if threads == SMALL_BLOCK else _ALL_REGISTERS // (2 * BLOCK) - _SPARE
        has_room = plan.parts <= min(device.largest_cluster, PORTABLE_CLUSTER)
        if has_room and Sweep(workload, plan).registers <= most:
            is_wide = workload.is_spatial and length > WARP and device.capability >= 80
            return replace(plan, packed=is_wide and can_pack(workload, vector))
    return None


def mapping(workload: Workload) -> Plan:
    """For a workload with no reduction. It takes no device, and sizes that may be symbolic."""
    vector = _widest(workload)
    if workload.is_spatial:
        vector = min(vector, 4)
    vectors = ceil_div(
        magnitude(workload.inner if workload.is_spatial else workload.length), vector
    )
    items = 8 if workload.is_spatial else min(ceil_div(vectors, 8), max(16 // vector, 4)) or 1
    side = 1 if workload.is_spatial else items
    # The most threads side by side of which at most an eighth are idle.
    filled = (
        n
        for n in powers(8, SMALL_BLOCK)
        if 8 * vectors >= 7 * ceil_div(vectors, n * side) * n * side
    )
    width = max(filled, default=min(ceil_power_of_two(ceil_div(vectors, side)), WARP))
    threads = (SMALL_BLOCK // width, width) if workload.is_spatial else (width, 1)
    plan = _plan(workload, SMALL_BLOCK, vector, items, *threads)
    while plan.items > 1 and Sweep(workload, plan).registers > _TILE_REGISTERS:
        plan = replace(plan, items=plan.items // 2)
    return plan


def sweeps(workload: Workload, device: Device) -> Iterator[Plan]:
    """What the tuners try."""
    length, widest = evaluate(workload.length, {}), _widest(workload)
    sides = powers(4, WARP) if workload.is_spatial else [1]
    is_held = bool(workload.graph.reductions)
    clusters = powers(1, min(device.largest_cluster, PORTABLE_CLUSTER) if is_held else 1)
    layouts = combinations(
        powers(64, 2 * BLOCK), powers(max(widest // 4, 1), widest), sides, clusters
    )
    for threads, vector, across, parts in layouts:
        for along in powers(threads // across if parts > 1 else 1, threads // across):
            whole = items_for(workload, length, vector, along * parts)
            if along * parts >= 2 * items_for(workload, length, vector, 1):
                continue
            for items in [whole] if is_held else powers(1, min(whole, 8)):
                plan = _plan(workload, threads, vector, items, along, across, parts=parts)
                yield from (
                    plan,
                    replace(plan, repeat=2) if items <= 2 else replace(plan, packed=True),
                )
