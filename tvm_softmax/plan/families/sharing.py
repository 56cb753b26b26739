"""The steps of the direct families' rules: one block takes a row, a cluster holds it, or a loop
reads it twice."""

from __future__ import annotations

from dataclasses import replace

from ...cuda.devices import PORTABLE_CLUSTER
from ...cuda.launch import WARP
from ...graph.layouts import VECTOR_BYTES
from ...graph.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from .. import addressing
from ..plan import FAMILIES, Plan
from ..problem import BLOCK, DATA_REGISTERS, RESIDENT_BLOCKS, SECTOR_BYTES, SMALL_BLOCK, Problem
from .base import MOST_PARTIALS_PER_THREAD, MOST_STEPS
from .direct import SPATIAL, SPLIT, direct_family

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
    shares = problem.itemsize > 2 and addressing.straddles(problem.workload, VECTOR_BYTES)
    items = max(ceil_div(problem.length, along), 1)
    threads = max(along * across, BLOCK if shares else SMALL_BLOCK)
    return Plan(SPATIAL, threads, vector, items, along, across, repeat)


def spread(problem: Problem, plan: Plan, wanted: int, blocks: int | None = None) -> Plan | None:
    """`plan` has one block hold a whole tile. This shares it in a cluster, with about `wanted`
    elements for each thread, or gives None if `blocks`, or the largest cluster, are too few."""
    largest, whole = problem.device.largest_cluster, plan.items
    # One item more costs less than twice the blocks, each half empty.
    items = max(wanted // (plan.vector * plan.repeat), 1) + can_pack_here(problem, plan)
    parts = ceil_power_of_two(ceil_div(whole, items))
    if plan.threads >= BLOCK and whole > 4:
        parts = max(parts, min(problem.parts_to_fill(plan, 1), floor_power_of_two(whole // 2)))
    parts = min(parts, largest, blocks or largest)
    plan = replace(plan, items=ceil_div(whole, parts), parts=parts)
    fits = plan.elements <= most_elements(problem, plan)
    return packed_if_crowded(problem, plan) if fits else None


def most_elements(problem: Problem, plan: Plan) -> int:
    """Past this many for a thread, a second read is quicker. Narrow loads take more registers."""
    is_full = (plan.vector, problem.itemsize) == (4, 4) and not problem.is_heavy
    halves = 4 if can_pack_here(problem, plan) else 3 if is_full else 2
    return max(problem.elements_in(DATA_REGISTERS * halves // 2), plan.vector)


def can_pack_here(problem: Problem, plan: Plan) -> bool:
    # Before sm_80, conversions take the registers that packing saves.
    is_able = problem.device.capability >= 80 and not problem.plain
    return is_able and addressing.can_pack(problem.workload, plan.vector)


def packed_if_crowded(problem: Problem, plan: Plan) -> Plan:
    """Tiles of positions need as many registers beside their data as for it."""
    is_crowded = plan.threads >= BLOCK and plan.elements > problem.elements_in(DATA_REGISTERS // 2)
    return replace(plan, packed=is_crowded and can_pack_here(problem, plan))


def streamed(
    problem: Problem, plan: Plan, held: int = DATA_REGISTERS // 2, resident: int = RESIDENT_BLOCKS
) -> Plan:
    """Each step fills `held` registers, and up to `resident` blocks share a multiprocessor."""
    workload, device = problem.workload, problem.device
    items = max(problem.elements_in(held) // (plan.vector * plan.repeat), 1)
    steps = ceil_div(plan.items, items)
    to_fill = problem.parts_to_fill(plan, resident)
    if problem.any_batch and not workload.is_spatial:
        # The row may come alone. Blocks of four steps cost a large batch little.
        to_fill = max(to_fill, min(floor_power_of_two(steps // 4), PORTABLE_CLUSTER))
    # Short blocks, so that the last wave does not run on alone.
    parts = min(max(to_fill, floor_power_of_two(steps // 16)), floor_power_of_two(steps))
    # In the second kernel every block combines all the parts. Too few blocks is the greater evil.
    positions = plan.repeat * FAMILIES[plan.family](workload, plan).position_lanes
    cheap = max((16 if workload.kind == "reduce" else 8) // positions, 1) * plan.axis_threads
    parts = min(
        parts, max(cheap, min(problem.parts_to_fill(plan, RESIDENT_BLOCKS // 2), 4 * cheap))
    )
    parts = max(parts, ceil_power_of_two(ceil_div(steps, MOST_STEPS)))
    parts = min(parts, MOST_PARTIALS_PER_THREAD * plan.axis_threads)
    # A cluster saves a sum its second launch.
    cluster = min(device.largest_cluster, PORTABLE_CLUSTER) if workload.kind == "reduce" else 1
    family = SPLIT if parts > cluster else direct_family(workload, parts, streamed=True)
    return replace(plan, family=family, items=items, parts=parts, streamed=True)
