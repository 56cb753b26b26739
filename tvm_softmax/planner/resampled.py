"""The rule for rows whose elements are gathered at places that bend, as by a resize."""

from __future__ import annotations

from dataclasses import replace

from ..workload.sizes import ceil_div, ceil_power_of_two
from . import cells
from .plan import Plan
from .problem import BLOCK, RESIDENT_BLOCKS, SMALL_BLOCK, Problem
from .space import MOST_STEPS

# Instructions set the time here, and not memory. So a thread holds all that its registers allow.
_HELD_REGISTERS, _STEP_REGISTERS = 80, 40
# Counted in elements: what a thread's rows share, and what it costs to merge a step's results.
_SHARED_COST, _MERGING_COST = 3, 1.5
_FEWEST_WORTH_SHARING, _FEWEST_FOR_A_THREAD = 4, 16


def resampled(problem: Problem) -> Plan | None:
    workload, length = problem.workload, problem.length
    if problem.plain or not cells.is_resampling(workload):
        return None
    found = cells.cells_of(workload)
    longest = found.longest if found else 1
    # Each row of a thread has its own results, and its own gathered values.
    own = len(workload.outputs) + sum(
        n.op == "gather" and not n.varies for n in workload.graph.nodes
    )
    most = min(longest, cells.LONGEST_RUN, max(_STEP_REGISTERS // own, _FEWEST_WORTH_SHARING))

    def cost(repeat: int) -> float:
        return ceil_div(longest, repeat) * (repeat + _SHARED_COST)

    held = 0 if problem.unbounded else problem.elements_in(_HELD_REGISTERS) // max(length, 1)
    if held >= min(most, _FEWEST_WORTH_SHARING):
        repeat = min(range(1, min(most, held) + 1), key=cost)
        return Plan("cells", SMALL_BLOCK, 1, max(length, 1), repeat=repeat)
    repeat = min(range(1, most + 1), key=cost)
    plan = Plan("cells", SMALL_BLOCK, 1, _items(problem, repeat), repeat=repeat, streamed=True)
    filling = problem.parts_to_fill(plan, RESIDENT_BLOCKS // 2) * (not problem.is_symbolic)
    along = max(
        min(filling, ceil_power_of_two(length // _FEWEST_FOR_A_THREAD), BLOCK),
        ceil_power_of_two(ceil_div(length, plan.items * MOST_STEPS)),
    )
    return (
        replace(plan, threads=max(along, SMALL_BLOCK), axis_threads=along)
        if along <= BLOCK
        else None
    )


def _items(problem: Problem, repeat: int) -> int:
    """A step stays within the last reduced dimension, so that it finds the others' places once."""
    dims = problem.workload.reduced_dims
    run = problem.guess(problem.workload.extents[dims[-1]]) if len(dims) > 1 else problem.length
    most = min(max(problem.elements_in(_STEP_REGISTERS) // repeat, 1), max(run, 1), 10)
    fitting = [n for n in range(1, most + 1) if len(dims) == 1 or run % n == 0]
    return min(fitting, key=lambda n: ceil_div(run, n) * (n + _MERGING_COST))
