"""Which sizes share a kernel: the lengths of a growing sequence, and the sizes of images."""

from __future__ import annotations

from dataclasses import replace

from ..workload.padding import Padding
from ..workload.workload import Workload
from .geometry import chunk, is_peeled
from .plan import Plan
from .registers import registers_per_element

# A short row takes twice the threads each time that its length passes this many registers' worth.
SHORT_ROW_REGISTERS = 16
# One kernel serves every row of up to this many vectors: eight threads, with four each.
_THREADS, _ITEMS = 8, 4
# Computing this many padded elements takes about as long as a launch.
_FREE_PADDING = 1 << 23
# The axis of an image holds classes or channels, and each has more pixels than a tile is wide.
_MOST_CHANNELS = _WIDEST_TILE = 256


def pads_freely(workload: Workload) -> bool:
    """Whether rows are runs, and need no test for what lies past their end."""
    is_run = workload.reduced_dims == [len(workload.extents) - 1]
    return is_run and not any(map(Padding(workload).needs_mask, workload.graph.reductions))


def for_any_length(workload: Workload, plan: Plan) -> Plan | None:
    """A plan for all lengths near a short row's, where the tensor is too small for the padding to
    show. It sums in the order of `plan`, as the threads and items that it adds hold nothing."""
    if workload.symbols or plan.family not in ("short-rows", "rows") or plan.streamed:
        return None
    if plan.family == "short-rows":
        items = max(SHORT_ROW_REGISTERS // registers_per_element(workload), 1)
        shared = replace(plan, threads=128, items=items, repeat=1)
        fits = shared.groups >= plan.vector
    else:
        shared = Plan("rows", 128, plan.vector, _ITEMS, _THREADS)
        fits = plan.axis_threads == _THREADS or (
            plan.axis_threads < _THREADS and plan.items == 1 and not is_peeled(workload, plan)
        )
    padded = chunk(workload, shared) * int(workload.rows)  # type: ignore[arg-type]
    is_free = padded <= _FREE_PADDING and pads_freely(workload)
    return shared if fits and is_free and plan.items <= shared.items else None


def is_image(workload: Workload) -> bool:
    length, pixels = workload.length, workload.extents[-1]
    if not (workload.is_spatial and isinstance(length, int) and isinstance(pixels, int)):
        return False
    return length <= _MOST_CHANNELS and pixels > _WIDEST_TILE
