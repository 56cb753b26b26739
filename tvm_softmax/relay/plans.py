"""The planner's plans, narrowed to what a `te.Schedule` can say.

Primitives have no clusters, and cannot peel the ends off a row. Bound inference needs every
vector to lie within the innermost axis, and gives a thread one vector across the positions.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

from .. import planner
from ..planner import space
from ..planner.devices import DEFAULT_ARCH, PORTABLE_CLUSTER, Device, parse_device
from ..planner.plan import LARGEST_BLOCK, WARP, Plan
from ..planner.registers import registers_per_element
from ..support.dtypes import ITEMSIZE
from ..workload.sizes import ceil_div, ceil_power_of_two, evaluate, floor_power_of_two
from .graph import Graph

_LAST_WITHOUT_CLUSTERS = 89
_STAGED_BYTES = 32 << 10
# What a thread may hold of its rows, counted in 32-bit registers.
_ROOMY_REGISTERS, _MOST_REGISTERS = 80, 160
# With fewer threads than this for each multiprocessor, the axis needs threads as well.
_BUSY_THREADS = 256
_MOST_UNROLLED = 32


def with_clusters(target: Any) -> Device:
    """The GPU that `target` names. TVM 0.19's runtime cannot ask for the largest clusters."""
    try:
        return replace(parse_device(target), cluster_room=PORTABLE_CLUSTER)
    except ValueError:  # Plain "cuda" means sm_50. These plans suit any card.
        return device_of(DEFAULT_ARCH)


def device_of(target: Any) -> Device:
    """The same GPU, as one without clusters."""
    device = with_clusters(target)
    return replace(device, capability=min(device.capability, _LAST_WITHOUT_CLUSTERS))


def fit(graph: Graph, plan: Plan) -> Plan:
    """The nearest plan that can be scheduled. One that can is given back as it is."""
    workload = graph.workload
    vector = math.gcd(plan.vector, graph.last_extent)
    lost = plan.vector // vector
    if plan.family == "map":
        return replace(plan, vector=vector, items=min(plan.items * lost, 8))
    length = evaluate(workload.length, {})
    if plan.family == "short-rows":
        rows = floor_power_of_two(_STAGED_BYTES // (length * ITEMSIZE[workload.compute_dtype]))
        if rows >= WARP:
            return Plan(plan.family, min(plan.threads, rows), 1, length)
        return fit(graph, Plan("", 128, 1, 8, WARP, streamed=True))

    along = plan.axis_threads
    if not workload.is_spatial:
        # More threads side by side keep a run of narrower loads as long as it was.
        along = max(along, min(along * lost, WARP))
    items, streamed = plan.items, plan.streamed
    if not streamed:
        items = space.items_for(workload, length, vector, along)
        if items > _MOST_UNROLLED and not workload.is_spatial:
            items, streamed = 8, True
    family = "split" if plan.parts > 1 else space.family_of(workload, 1, streamed)
    # The positions of a block lie side by side, so it has one group.
    across = plan.threads // along if workload.is_spatial else 1
    return Plan(family, plan.threads, vector, items, along, across, 1, plan.parts, streamed)


def _axis_in_one_thread(graph: Graph, device: Device) -> Plan | None:
    """Sharing an axis costs barriers here, not shuffles, so a thread keeps more of it."""
    workload = graph.workload
    length, rows = evaluate(workload.length, {}), evaluate(workload.rows, {})
    registers = length * registers_per_element(workload)
    widest = math.gcd(space.widest_vector(workload), graph.last_extent)
    vector = min(widest, floor_power_of_two(_ROOMY_REGISTERS // registers))
    busy = _BUSY_THREADS * device.multiprocessors
    while vector * workload.lead.itemsize > 4 and rows // vector < 2 * busy and vector > 1:
        vector //= 2
    if registers > _MOST_REGISTERS or (length > WARP and rows // vector < busy):
        return None
    return Plan("spatial", 128, vector, length, position_threads=128)


def choose(graph: Graph, device: Device) -> Plan:
    workload = graph.workload
    plan = fit(graph, planner.choose(workload, device, plain=True))
    if plan.family == "spatial":
        return _axis_in_one_thread(graph, device) or plan
    if plan.family == "long-rows":
        # Few rows at a time, so that the second and third reads find them in the L2 cache.
        vectors = space.items_for(workload, evaluate(workload.length, {}), plan.vector, 1)
        threads = min(ceil_power_of_two(ceil_div(vectors, plan.items)), LARGEST_BLOCK)
        if threads > plan.threads:
            return replace(plan, threads=threads, axis_threads=threads)
    return plan


@lru_cache(maxsize=256)
def candidates(graph: Graph, device: Device) -> tuple[Plan, ...]:
    """The tuners' space, with the untuned choice first."""
    fitted = (fit(graph, plan) for plan in space.candidates(graph.workload, device))
    return tuple(dict.fromkeys([choose(graph, device), *fitted]))
