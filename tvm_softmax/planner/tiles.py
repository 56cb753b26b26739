"""The tile of positions that the rules for a spatial axis start from."""

from __future__ import annotations

from ..workload.layouts import VECTOR_BYTES
from ..workload.sizes import ceil_div, ceil_power_of_two
from . import addressing
from .plan import WARP, Plan
from .problem import BLOCK, SECTOR_BYTES, SMALL_BLOCK, Problem

TILE_BYTES = (512, 256, 128)


def tile_of(problem: Problem, vector: int, width: int, held: int | None = None) -> Plan:
    """One block over at most `width` bytes of positions, with the whole axis as its items.

    It has only as many threads along the axis as it takes for each to have `held` elements.
    """
    inner, size = problem.workload.extents[-1], vector * problem.itemsize
    vectors = min(
        ceil_power_of_two(inner // vector) if isinstance(inner, int) else width, width // size
    )
    across = min(WARP, vectors)
    repeat = min(max(8 // size, 1), vectors // across)
    along = BLOCK // across
    if held:
        needed = ceil_power_of_two(ceil_div(problem.length, max(held // (vector * repeat), 1)))
        # With few positions, lanes along the axis make up the sector that a load must cover.
        least = min(SECTOR_BYTES // (across * size), ceil_power_of_two(problem.length))
        along = max(min(needed, along), least)
    # The warps of one block write their common sectors together.
    smallest = BLOCK if addressing.straddles(problem.workload, VECTOR_BYTES) else SMALL_BLOCK
    items = max(ceil_div(problem.length, along), 1)
    return Plan("spatial", max(along * across, smallest), vector, items, along, across, repeat)
