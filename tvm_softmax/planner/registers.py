"""How many registers a plan's data takes."""

from __future__ import annotations

from functools import lru_cache

from ..support.dtypes import ITEMSIZE
from ..workload.expressions import Expression, is_reduction
from ..workload.sizes import ceil_div
from ..workload.workload import Workload
from .plan import LARGEST_BLOCK, Plan

REGISTERS_PER_BLOCK = 65536
_ROOMY, _SPARE = 64, 46


@lru_cache(maxsize=4096)
def registers_per_element(workload: Workload) -> int:
    """Enough for the loads that are in flight together, and for what outlives a reduction."""
    early = {n for n, operand in enumerate(workload.inputs) if operand in workload.early}
    loaded, waits, live = (set[Expression]() for _ in range(3))
    for node in workload.graph.nodes:
        if (node.op == "load" and node.value in early) or not loaded.isdisjoint(node.args):
            loaded.add(node)
        if is_reduction(node) or not waits.isdisjoint(node.args):
            waits.add(node)
        if node.varies and node in waits:
            live |= {arg for arg in node.args if arg.varies and arg in loaded and arg not in waits}
    kept = sum(ITEMSIZE[node.dtype] for node in live if node.dtype != "bool")
    return ceil_div(max(kept, _bytes_in_flight(workload), ITEMSIZE[workload.compute_dtype]), 4)


def _bytes_in_flight(workload: Workload) -> int:
    return sum(operand.itemsize for operand in workload.early if operand.dtype != "bool")


def data_registers(workload: Workload, plan: Plan) -> int:
    if plan.packed:
        return plan.elements * _bytes_in_flight(workload) // 4
    return plan.elements * registers_per_element(workload)


def resident_blocks(workload: Workload, plan: Plan, in_model: bool = False) -> int:
    """How many blocks of a crowded plan should fit a multiprocessor, or 0 for any other plan.

    Left alone, the compiler spends the registers that packing saves on unpacking early. With the
    options of a model's build, it gives up one of a full cluster's four blocks, which costs 12%.
    """
    is_full = plan.family == "long-rows" and data_registers(workload, plan) > _ROOMY
    if not (plan.packed or (in_model and is_full and not plan.streamed)):
        return 0
    threads = REGISTERS_PER_BLOCK // (data_registers(workload, plan) + _SPARE)
    return max(min(threads, LARGEST_BLOCK) // plan.threads, 1)
