"""Picks a plan from the shape and the device's limits, with no tuning."""

from __future__ import annotations

from ..workload.layouts import VECTOR_BYTES
from ..workload.sizes import evaluate
from ..workload.workload import Workload
from .axis import rows, short_rows
from .devices import Device
from .long_positions import interleaved
from .plan import WARP, Case, Plan, transposed_dim
from .positions import spatial
from .problem import BLOCK, DRAM_BURST_BYTES, SECTOR_BYTES, Problem
from .resampled import resampled
from .space import widest_sides, widest_vector

# A symbolic axis gets one plan for each of these lengths, and one for anything longer.
_AXIS_LIMITS = (32, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536)
_SPATIAL_AXIS_LIMITS = (8, 32, 128, 512)
_LONGER_AXIS = 1 << 22


def choose(workload: Workload, device: Device, plain: bool = False) -> Plan:
    """The plan for a workload whose axis has a known length."""
    return _choose(Problem(workload, device, evaluate(workload.length, {}), plain=plain))


def choose_cases(workload: Workload, device: Device) -> tuple[Case, ...]:
    """Plans that together cover every length that the axis may have."""
    if isinstance(workload.length, int):
        return (Case(choose(workload, device)),)
    limits: tuple[int, ...] = _SPATIAL_AXIS_LIMITS if workload.is_spatial else _AXIS_LIMITS
    if workload.kind == "reduce":
        limits = limits[::3]
    # TVM would drop the kernel of a case that no length reaches, and renumber the others.
    limits = tuple(limit for limit in limits if limit >= workload.length.factor)
    bounded = [Case(_choose(Problem(workload, device, limit)), limit) for limit in limits]
    return (*bounded, Case(_choose(Problem(workload, device, _LONGER_AXIS, unbounded=True))))


def _choose(problem: Problem) -> Plan:
    if problem.workload.kind == "map":
        return _map(problem)
    return (
        resampled(problem)
        or interleaved(problem)
        or short_rows(problem)
        or (spatial if problem.workload.is_spatial else rows)(problem)
    )


def _map(problem: Problem) -> Plan:
    workload = problem.workload
    if transposed_dim(workload) is not None:
        return _transposing(problem)
    vector = widest_vector(workload)
    elements = VECTOR_BYTES // problem.itemsize
    # With 16-bit values a thread computes for twice as long, so it should have twice the loads.
    # A second input already gives it those.
    if problem.itemsize == 2 and sum(each.dtype != "bool" for each in workload.early) <= 1:
        elements *= 2
    return Plan("map", BLOCK, vector, min(max(elements // vector, 1), 8), BLOCK)


def _transposing(problem: Problem) -> Plan:
    """A warp writes whole bursts. It may read less at a time, as the L1 cache keeps the rest."""
    (repeat, vector), size = widest_sides(problem.workload), problem.itemsize
    across = WARP // min(max(DRAM_BURST_BYTES // (repeat * size), 4), 16)
    items = min(max(SECTOR_BYTES // (across * vector * size), 4 // (repeat * vector), 1), 8)
    return Plan("map", BLOCK, vector, items, BLOCK // across, across, repeat)
