"""How many registers a plan's data takes."""

from __future__ import annotations

from ..support.dtypes import ITEMSIZE
from ..workload.workload import Workload
from .plan import LARGEST_BLOCK, Plan

REGISTERS_PER_BLOCK = 65536
_SPARE_WHEN_PACKED = 46


def registers_per_element(workload: Workload) -> int:
    full = [o for o in workload.arrays[:-1] if o.dtype != "bool" and any(o.strides)]
    return max(len(full), 1) * ITEMSIZE[workload.compute_dtype] // 4


def data_registers(workload: Workload, plan: Plan) -> int:
    return plan.elements * registers_per_element(workload) // (2 if plan.packed else 1)


def resident_blocks(workload: Workload, plan: Plan) -> int:
    """How many blocks of a packed plan should fit a multiprocessor, or 0 for any other plan.

    Left alone, the compiler spends the registers that packing saves on unpacking early.
    """
    if not plan.packed:
        return 0
    threads = REGISTERS_PER_BLOCK // (data_registers(workload, plan) + _SPARE_WHEN_PACKED)
    return max(min(threads, LARGEST_BLOCK) // plan.threads, 1)
