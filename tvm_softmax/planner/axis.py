"""Rules for rows that are runs of memory."""

from __future__ import annotations

from dataclasses import replace

from ..workload.layouts import VECTOR_BYTES
from ..workload.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from . import addressing, geometry
from .buckets import SHORT_ROW_REGISTERS, pads_freely
from .devices import PORTABLE_CLUSTER
from .order import drifts
from .plan import WARP, Plan
from .problem import BLOCK, DATA_REGISTERS, RESIDENT_BLOCKS, SMALL_BLOCK, Problem
from .registers import has_odd_weights
from .sharing import can_pack_here, doubled, spread, streamed
from .space import MOST_STEPS, can_stage, family_of, items_for, widest_vector

# Up to these, in elements, shared memory costs less than idle lanes and partial sectors do.
_LONGEST_SHORT_ROW, _LARGEST_SLICE = 128, 512
_STAGED_REGISTERS, _HEAVY_REGISTERS = 24, 80
# By the elements of one load.
_SHORTEST_DIRECT_16_BIT_AXIS = {1: 10, 2: 4, 4: 2}


def short_rows(problem: Problem) -> Plan | None:
    workload = problem.workload
    if not can_stage(workload):
        return None
    length, inner = problem.length, problem.guess(workload.inner)
    vector = widest_vector(workload, through_shared=True)
    if workload.is_spatial:
        narrow = problem.is_narrow and length * inner <= _LARGEST_SLICE
        odd = addressing.straddles(workload, VECTOR_BYTES) and inner <= 2 * WARP and length <= WARP
        if not (narrow or odd) or _is_better_direct(problem, inner):
            return None
    else:
        longest = _LONGEST_SHORT_ROW // (2 if problem.itemsize == 2 else 1)
        longest //= 2 if workload.kind == "reduce" else 1
        if length > longest or (widest_vector(workload) == vector and length % vector == 0):
            return None
    is_shared = pads_freely(workload) and not problem.plain

    def holding(elements: int) -> Plan | None:
        of_row = min(elements, problem.elements_in(SHORT_ROW_REGISTERS)) if is_shared else elements
        along = ceil_power_of_two(ceil_div(length, of_row))
        items = ceil_div(length, along)
        repeat = floor_power_of_two(elements // items)
        plan = Plan("short-rows", SMALL_BLOCK, vector, items, along, repeat=repeat)
        return plan if along <= WARP and geometry.slices_per_block(workload, plan) else None

    plan = holding(problem.elements_in(_STAGED_REGISTERS)) or holding(
        problem.elements_in(DATA_REGISTERS // 2)
    )
    if plan and problem.underfills(plan) and not is_shared:
        return holding(problem.elements_in(DATA_REGISTERS // 8)) or plan
    return plan


def _is_better_direct(problem: Problem, inner: int) -> bool:
    """Whether shared memory would give a slice bank conflicts, or too many two-byte accesses."""
    if problem.itemsize == 2:
        vector = problem.position_vector
        if vector == 1 and inner < 4 and problem.workload.kind == "reduce":
            return False
        return problem.length >= _SHORTEST_DIRECT_16_BIT_AXIS[vector]
    return inner == ceil_power_of_two(inner) and problem.length % 4 == 0


def rows(problem: Problem) -> Plan:
    workload = problem.workload
    vector = widest_vector(workload)
    vectors = items_for(workload, problem.length, vector, 1)
    if vectors * vector == _LONGEST_SHORT_ROW < problem.length and vector <= 4:
        vectors += 1  # These few lengths are not worth a kernel of their own.
    # Four loads in flight for each thread keep memory busy; narrow loads need more.
    wanted = max(min(problem.elements_in(DATA_REGISTERS) // vector, max(4, 16 // vector)), 1)
    # Combining a heavy row's results over more than two warps would cost more than that gains.
    is_wide = problem.is_heavy and vectors > 4 * WARP
    # So would twice the threads on an odd 16-bit row, as each pays for putting its sums in order.
    widest = Plan("rows", BLOCK, vector, 1, BLOCK)
    is_odd = problem.itemsize == 2 and drifts(workload, widest)
    is_odd &= problem.computes_long
    if problem.computes_long and not (is_wide or is_odd) and vector > 1:
        wanted = min(wanted, max(2, 16 // vector))
    along = min(ceil_power_of_two(ceil_div(vectors, wanted)), BLOCK)
    # Eight vectors side by side make a whole cache line, and give peeled ends enough threads.
    along = max(along, min(ceil_power_of_two(vectors), 8))
    if along > 2 * WARP and vectors <= 4 * along and has_odd_weights(workload, widest):
        along //= 2  # Ordering and combining its sums is then half of a thread's work.
    items = ceil_div(vectors, along)
    if items == 3 and along > 8 and pads_freely(workload) and not (problem.plain or is_odd):
        items = 4  # An item that holds nothing moves nothing, and halves the number of kernels.
    repeat = 2 if items == 1 else 1
    # A heavy row's barriers should hold up no other row.
    shared = SMALL_BLOCK if is_odd else BLOCK
    threads = (along if along > WARP else shared) if problem.is_heavy else max(along, SMALL_BLOCK)
    plan = Plan("rows", threads, vector, items, along, repeat=repeat)
    return (None if problem.unbounded else _held_rows(problem, plan)) or _streamed_rows(
        problem, plan
    )


def _held_rows(problem: Problem, plan: Plan) -> Plan | None:
    most = problem.elements_in(DATA_REGISTERS)
    if not problem.workload.keeps_elements:
        # A sum need not keep what it has read, so a cluster only serves to fill the GPU.
        return spread(problem, plan, most) if plan.elements <= most else None
    if problem.is_heavy and not problem.underfills(plan, 1 / PORTABLE_CLUSTER):
        if plan.elements > most:
            return _in_small_blocks(problem, plan)
        is_crowded = plan.elements > most * 3 // 4 and not has_odd_weights(problem.workload, plan)
        return replace(plan, packed=is_crowded and can_pack_here(problem, plan))
    wanted = min(DATA_REGISTERS // 2, most)
    held = spread(problem, plan, wanted) or spread(problem, doubled(plan), wanted)
    is_thin = held and held.parts > 1 and held.items <= 4 and problem.itemsize == 2
    if held and is_thin and drifts(problem.workload, held):
        # Each thread pays for putting an odd row's sums in order, so half as many should.
        items = ceil_div(plan.items * plan.axis_threads, SMALL_BLOCK * held.parts)
        held = replace(held, threads=SMALL_BLOCK, axis_threads=SMALL_BLOCK, items=items)
    # For a row or two, every multiprocessor reading twice beats one cluster reading once.
    lonely = held and held.items > 8 and problem.underfills(held, 1 / (4 * held.parts))
    return None if lonely and problem.device.largest_cluster > 1 else held


def _streamed_rows(problem: Problem, plan: Plan) -> Plan:
    usual, workload = streamed(problem, plan), problem.workload
    if problem.plain or problem.is_symbolic:
        return usual
    items = max(problem.elements_in(DATA_REGISTERS) // plan.vector, 1)
    steps = ceil_div(plan.items * plan.axis_threads, SMALL_BLOCK * items)
    merges = len(workload.graph.reductions) > 1 and not workload.keeps_elements
    rows_for_each = RESIDENT_BLOCKS / steps if workload.stored else 1 if problem.any_batch else 4
    is_busy = not problem.underfills(usual, rows_for_each)
    if (problem.is_heavy or merges) and is_busy:
        # Many short blocks, so that the last wave does not run on alone.
        most = min(problem.device.largest_cluster, PORTABLE_CLUSTER)
        parts = floor_power_of_two(
            min(steps, 2 * SMALL_BLOCK) if workload.stored else min(steps // 4, most)
        )
        family = (
            "split" if workload.stored and parts > 1 else family_of(workload, parts, streamed=True)
        )
        short = Plan(
            family, SMALL_BLOCK, plan.vector, items, SMALL_BLOCK, parts=parts, streamed=True
        )
        return short if steps <= MOST_STEPS * parts else usual
    if merges and (usual.parts, usual.threads) == (1, BLOCK):
        return replace(usual, threads=2 * BLOCK, axis_threads=2 * BLOCK)  # More loads in flight.
    return usual


def _in_small_blocks(problem: Problem, plan: Plan) -> Plan | None:
    """A cluster that holds the row. Where that takes larger blocks, a second read is quicker."""
    items = max(problem.elements_in(_HEAVY_REGISTERS) // plan.vector, 1)
    whole = ceil_div(plan.items * plan.axis_threads, SMALL_BLOCK)
    parts = ceil_power_of_two(ceil_div(whole, items))
    if parts > problem.device.largest_cluster:
        return None
    family, items = family_of(problem.workload, parts, streamed=False), ceil_div(whole, parts)
    held = Plan(family, SMALL_BLOCK, plan.vector, items, SMALL_BLOCK, parts=parts)
    # Weights that change inside a vector need the registers that packing saves.
    crosses = any(each.repeats > 1 for each in problem.workload.loaded)
    return replace(held, packed=crosses and can_pack_here(problem, held))
