"""Rules for a spatial axis that one block should not hold alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...cuda.devices import PORTABLE_CLUSTER
from ...graph.layouts import VECTOR_BYTES
from ...graph.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from .. import addressing
from ..addressing import widest_vector
from ..plan import Plan
from ..problem import (
    DATA_REGISTERS,
    DRAM_BURST_BYTES,
    LINE_BYTES,
    RESIDENT_BLOCKS,
    SECTOR_BYTES,
    Problem,
)
from . import slices
from .base import MOST_PARTIALS_PER_THREAD
from .direct import SPLIT
from .sharing import TILE_BYTES, spread, streamed, tile_of


def shared(problem: Problem) -> Iterator[Plan | None]:
    """Tiles whose axis a cluster holds, best first. None stands for one that it is too long for."""
    vector, inner, is_half = problem.position_vector, problem.workload.inner, problem.itemsize == 2
    # A tile of all the positions, with no lane idle, is one run of memory.
    is_run = problem.is_narrow and isinstance(inner, int) and inner == ceil_power_of_two(inner)
    straddling = addressing.straddles(problem.workload, SECTOR_BYTES) and not is_run
    # Narrow loads cost registers of their own, and so do their weights.
    is_thin = vector == 1 or (is_half and vector == 2 and bool(problem.workload.late))
    wanted = problem.elements_in(DATA_REGISTERS // (2 if is_thin else 1))
    line, burst = (tile_of(problem, vector, n) for n in (LINE_BYTES, DRAM_BURST_BYTES))
    if problem.underfills(line, 1 / ceil_div(line.elements, wanted)):
        yield spread(problem, burst, wanted)
    if is_half and vector == 1:
        # Past this much, two-byte loads are slower than a second read.
        plans = (spread(problem, tile, wanted, PORTABLE_CLUSTER) for tile in (line, burst))
        yield from (plan for plan in plans if plan and plan.elements <= wanted)
        return
    tiles = [line] if straddling else [line, burst]
    if is_half and not problem.underfills(line, 1 / PORTABLE_CLUSTER):
        # Packed, they may fit a portable cluster, which is quicker to find room for.
        yield from (spread(problem, tile, wanted, PORTABLE_CLUSTER) for tile in tiles)
    # The largest clusters of pairs drift too far apart to write their common sectors together.
    blocks = PORTABLE_CLUSTER if straddling and is_half and vector == 2 else None
    yield from (spread(problem, tile, wanted, blocks) for tile in tiles)


def streamed_positions(problem: Problem) -> Plan:
    workload = problem.workload
    sums = workload.kind == "reduce"
    if problem.plain or not (sums or slices.are_runs(workload)):
        # A tile that also writes needs to be wide; one that only reads does not.
        width = LINE_BYTES if sums else TILE_BYTES[0]
        return streamed(problem, tile_of(problem, widest_vector(workload), width))
    vector = problem.position_vector
    is_full = vector * problem.itemsize == VECTOR_BYTES
    width = LINE_BYTES * (2 if sums and is_full else 1)
    # One block combines all the parts of a tile. With many results, it should have few of both.
    is_crowded = problem.is_heavy and not sums
    tile = tile_of(problem, vector, DRAM_BURST_BYTES if is_crowded else width)
    held, tile = DATA_REGISTERS // 2 // tile.repeat, replace(tile, repeat=1)
    if sums:
        # One wave of blocks, as a second would run part empty. Full vectors need fewer of them.
        return streamed(problem, tile, held, resident=4 if is_full else 6)
    plan = streamed(problem, tile, held)
    # The parts are combined only once, so there can be enough for several waves of blocks.
    filling = problem.parts_to_fill(plan, 3 * RESIDENT_BLOCKS)
    combined = min(DATA_REGISTERS // vector // (1 + is_crowded), MOST_PARTIALS_PER_THREAD)
    parts = min(filling, tile.items // (2 * plan.items), combined * plan.axis_threads)
    return replace(
        plan, family=SPLIT, flat=True, parts=max(floor_power_of_two(parts), plan.parts, 2)
    )
