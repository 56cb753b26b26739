"""An axis that is not innermost: threads lie over positions, in as wide a tile as will fit."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

from ...cuda.devices import PORTABLE_CLUSTER
from ...cuda.launch import WARP
from ...graph.layouts import VECTOR_BYTES
from ...graph.sizes import ceil_div, ceil_power_of_two
from ...graph.workload import Workload
from .. import addressing
from ..addressing import widest_skewed, widest_vector
from ..plan import Plan
from ..problem import (
    BLOCK,
    DATA_REGISTERS,
    DRAM_BURST_BYTES,
    LINE_BYTES,
    SECTOR_BYTES,
    SMALL_BLOCK,
    Problem,
)
from ..registers import data_registers, registers_per_element
from .direct import FEWEST_SKEWED_LANES, SKEWED_VECTOR, SPATIAL, Direct
from .long_positions import shared, streamed_positions
from .sharing import TILE_BYTES, can_pack_here, packed_if_crowded, spread, tile_of

_DATA_REGISTERS_OF_A_NARROW_SLICE, _DATA_REGISTERS_OF_A_HEAVY_TILE = 12, 48
_DATA_REGISTERS_OF_A_LONE_THREAD, _DATA_REGISTERS_OF_NARROW_LOADS = 80, 40
_STREAMING_WARPS = SMALL_BLOCK // WARP
# Past this axis, the tiles of all resident blocks outgrow the L2 cache.
_LONGEST_CACHED = 1024
# Of a skewed tile.
_RUN, _WARPS = (WARP - 1) * SKEWED_VECTOR, BLOCK // WARP
_MOST_ITEMS = DATA_REGISTERS // SKEWED_VECTOR
# Packed, this many still fit the 128 registers of two blocks on a multiprocessor.
_MOST_PACKED_ITEMS = 26
_ROOMY_SKEWED, _SPARE_SKEWED = 48, 52


class SpatialFamily(Direct):
    name = SPATIAL
    sentence = (
        "The reduced axis is not innermost, so neighbouring threads take neighbouring positions, "
        "and each works down the axis."
    )

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return workload.is_spatial

    @classmethod
    def choose(cls, problem: Problem) -> Plan:
        """The widest tile of positions whose whole axis a block can hold, or else a cluster."""
        if problem.unbounded:
            return streamed_positions(problem)
        rules = _narrow_slice, _skewed, _heavy_tile, _in_one_block, _read_again
        alone = (rule(problem) for rule in rules)
        in_clusters = shared(problem) if problem.workload.keeps_elements else ()
        return next(filter(None, chain(alone, in_clusters)), None) or streamed_positions(problem)

    @property
    def wraps(self) -> bool:
        """Where tiles would otherwise be over an eighth idle. Only 16-bit elements are short of
        lanes, and blocks that wrote a part of a slice each would share sectors."""
        workload, inner = self.workload, self.workload.extents[-1]
        if workload.kind != "reduce" or workload.lead.itemsize != 2:
            return False
        if not isinstance(inner, int) or self.is_skewed:
            return False
        return 8 * inner < 7 * self.position_tiles({}) * self.run * self.plan.repeat

    def crowding(self, in_model: bool) -> tuple[bool, int]:
        if not self.is_skewed:
            return super().crowding(in_model)
        return data_registers(self.workload, self.plan) > _ROOMY_SKEWED, _SPARE_SKEWED

    @property
    def widest_vector(self) -> int:
        may_skew = self.plan.position_threads >= FEWEST_SKEWED_LANES
        return (widest_skewed if may_skew else widest_vector)(self.workload)

    def serves_image(self, image: Workload) -> bool:
        widest = (widest_skewed if self.is_skewed else widest_vector)(image)
        return self.plan.vector <= widest and not self.plan.streamed

    def _reasons(self) -> list[str]:
        skewing = "Positions start anywhere in a vector, so lanes shuffle aligned ones."
        return [self.sentence, *[skewing] * self.is_skewed]


def _read_again(problem: Problem) -> Plan | None:
    """A large cluster of two-byte loads spends its time on combining a heavy row's results. One
    block that reads the row twice, mostly from the cache, is a fifth quicker."""
    is_thin = (problem.itemsize, problem.position_vector) == (2, 1) and not problem.is_narrow
    is_slow = is_thin and problem.is_heavy and problem.workload.keeps_elements
    plan = Plan(SPATIAL, 2 * BLOCK, 1, 8, 2 * _WARPS, WARP, streamed=True)
    return plan if is_slow and _LONGEST_CACHED // 2 < problem.length <= _LONGEST_CACHED else None


def _narrow_slice(problem: Problem) -> Plan | None:
    """Neighbours along the axis are neighbours in memory too, so many lanes should take them."""
    if problem.is_symbolic or not problem.is_narrow:
        return None
    length, held = problem.length, problem.elements_in(_DATA_REGISTERS_OF_A_NARROW_SLICE)
    tile = tile_of(problem, problem.position_vector, LINE_BYTES)
    elements = length * tile.vector
    positions = max(problem.guess(problem.workload.inner), 1)
    to_cover = ceil_div(SECTOR_BYTES, positions * problem.itemsize)
    # A load should cover a sector, unless that leaves a thread more shuffles than elements.
    wanted = max(ceil_div(elements, held), min(to_cover, ceil_div(elements, ceil_div(2 * held, 3))))
    # One warp needs no barrier, so it takes up to twice as much first.
    in_a_warp = min(wanted, WARP // tile.position_threads)
    along = ceil_power_of_two(max(in_a_warp, ceil_div(elements * tile.repeat, 2 * held)))
    items = max(ceil_div(length, along), 1)
    plan = replace(tile, threads=SMALL_BLOCK, axis_threads=along, items=items)
    return plan if plan.groups else None


def _skewing_gains(problem: Problem) -> bool:
    """Passing vectors between lanes costs about seven instructions an element. That pays where a
    block could otherwise hold only a narrow tile, and where few lanes are idle."""
    workload, inner = problem.workload, problem.guess(problem.workload.extents[-1])
    if 4 * inner < 3 * ceil_div(inner, _RUN) * _RUN or registers_per_element(workload) > 1:
        return False
    if problem.itemsize == 4:
        return problem.length >= 64
    # 16-bit elements leave half the time for it, and in pairs they are quick enough already.
    return widest_vector(workload) == 1 and problem.length > (256 if problem.is_heavy else 128)


def _skewed(problem: Problem) -> Plan | None:
    """For an odd inner size, and an axis too long for wide tiles of single elements."""
    workload = problem.workload
    if problem.plain or workload.kind != "normalize":
        return None
    if not (
        widest_vector(workload) < SKEWED_VECTOR <= widest_skewed(workload)
        and _skewing_gains(problem)
    ):
        return None
    whole = ceil_div(problem.length, _WARPS)
    parts = ceil_power_of_two(ceil_div(whole, _MOST_ITEMS))
    packed = can_pack_here(problem, Plan(SPATIAL, BLOCK, SKEWED_VECTOR, 1))
    # Two well filled blocks on a multiprocessor beat three of a cluster that is twice as large.
    if packed and parts > 2 and 2 * whole <= parts * _MOST_PACKED_ITEMS:
        parts //= 2
    if parts > min(problem.device.largest_cluster, PORTABLE_CLUSTER):
        return None
    items = ceil_div(whole, parts)
    return Plan(SPATIAL, BLOCK, SKEWED_VECTOR, items, _WARPS, WARP, parts=parts, packed=packed)


def _has_row_input(workload: Workload) -> bool:
    return any(each.role == "rows" and each.strides[-1] for each in workload.inputs)


def _reads_for_each_row(problem: Problem) -> bool:
    """As a loss's gradient does with its label. In 16 bits, that work shows as a heavy row's."""
    workload = problem.workload
    is_wide = not addressing.straddles(workload, SECTOR_BYTES)
    return (
        _has_row_input(workload) and is_wide and problem.itemsize == 2 and problem.length > 2 * WARP
    )


def _heavy_tile(problem: Problem) -> Plan | None:
    """Each position in a thread takes registers for all its results, so a thread has just two, or
    the four that make eight bytes of a lone 16-bit input."""
    workload = problem.workload
    is_heavy = problem.is_heavy or _reads_for_each_row(problem)
    if not is_heavy or problem.guess(workload.inner) <= 2 * WARP or widest_vector(workload) == 1:
        return None
    is_norm = workload.keeps_elements and registers_per_element(workload) == 1
    is_norm &= not _has_row_input(workload)
    vector = min(problem.position_vector, 4 if is_norm and problem.itemsize == 2 else 2)
    held = problem.elements_in(DATA_REGISTERS if vector == 4 else _DATA_REGISTERS_OF_A_HEAVY_TILE)
    along = ceil_power_of_two(ceil_div(problem.length, max(held // vector, 1)))
    narrowest = max(DRAM_BURST_BYTES // (vector * problem.itemsize), 1)
    # Pairs of positions need a wider tile, for as long as a block has the threads.
    wanted = min(BLOCK // along, WARP // vector)
    across = min(max(SMALL_BLOCK // along, wanted, narrowest), WARP)
    if along * across > BLOCK:
        return None
    if along > _STREAMING_WARPS and not workload.keeps_elements:
        # Nothing need be held, so a thread can take more of the axis and fewer have to combine.
        steps = Plan(SPATIAL, SMALL_BLOCK, problem.position_vector, 8, _STREAMING_WARPS, WARP)
        if not problem.underfills(steps):
            return replace(steps, streamed=True)
    items = max(ceil_div(problem.length, along), 1)
    plan = Plan(SPATIAL, max(along * across, SMALL_BLOCK), vector, items, along, across)
    return packed_if_crowded(problem, plan) if vector == 4 else plan


def _in_one_block(problem: Problem) -> Plan | None:
    workload, length, itemsize = problem.workload, problem.length, problem.itemsize
    vector, held = problem.position_vector, problem.elements_in(DATA_REGISTERS)
    pair, alone = 8 // itemsize, problem.elements_in(_DATA_REGISTERS_OF_A_LONE_THREAD)
    if widest_vector(workload) > pair and held < 2 * length * pair <= 2 * alone:
        vector, held = pair, alone  # One thread then holds the axis, and needs no barrier.
    widest = max(each.itemsize for each in workload.outputs)
    if widest > itemsize and length * itemsize < 4 * widest and not workload.stored:
        vector = min(vector, VECTOR_BYTES // widest)  # The results are much of the traffic.
    most = max(held, vector)
    if itemsize > 2 and addressing.straddles(workload, VECTOR_BYTES) and not workload.late:
        # With more, the assembler of an exact shape finishes one repeat before it loads the next.
        held = problem.elements_in(_DATA_REGISTERS_OF_NARROW_LOADS)
    plans = (tile_of(problem, vector, width, held) for width in TILE_BYTES)
    plan = next((each for each in plans if each.elements <= most), None)
    if plan is None:
        return None
    if plan.axis_threads > 1 and problem.underfills(plan, 1):
        return spread(problem, tile_of(problem, vector, DRAM_BURST_BYTES, held), held)
    return packed_if_crowded(problem, plan)
