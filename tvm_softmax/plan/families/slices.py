"""A spatial workload's (axis x inner) slices as runs of memory, which a flat plan writes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from ...graph.expressions import Expression, walk
from ...graph.layouts import VECTOR_BYTES
from ...graph.merging import whole
from ...graph.rewrites import as_computed
from ...graph.sizes import Count, Counts, ceil_div, ceil_power_of_two, evaluate, product
from ...graph.totals import outputs_of
from ...graph.workload import Operand, Workload

THREADS, ITEMS = 256, 4


def _own_inputs(workload: Workload) -> list[Expression]:
    """Those that differ between a slice's rows, as an instance norm's weights do."""
    loads = (n for n in workload.graph.nodes if (n.op, n.dtype) == ("row_load", "float32"))
    return [node for node in loads if workload.inputs[node.value].strides[-1] != 0]


@lru_cache(maxsize=256)
def handed_over(workload: Workload) -> list[Expression]:
    """What a kernel that only writes finds in the workspace, for each row. If they take no more
    room, these are the values that its elements use, so that no lane has to finish a row."""
    sources = [*whole(workload.graph).results, *_own_inputs(workload)]
    outputs = outputs_of(workload, "elements").values()
    nodes = walk(map(as_computed, outputs), lambda node: not node.varies)
    used = [n for n in nodes if not n.varies and not set(sources).isdisjoint(walk([n]))]
    fit = len(used) <= len(sources) and {n.dtype for n in used} <= {n.dtype for n in sources}
    return used if fit else sources


def are_runs(workload: Workload) -> bool:
    """Whether every array either steps evenly through a slice, or is handed over for each row."""
    inner, last = workload.extents[-1], len(workload.extents) - 1
    if workload.kind != "normalize" or workload.reduced_dims != [last - 1]:
        return False
    handed = [workload.inputs[node.value] for node in _own_inputs(workload)]
    even = all(
        array in handed or workload.steps_evenly(array, (-2, -1))
        for array in (*workload.inputs, *workload.stored)
    )
    return even and isinstance(inner, int) and inner > 0 and workload.stored[0].strides[-1] == 1


@lru_cache(maxsize=256)
def joined(workload: Workload) -> Workload:
    """Its last two dimensions as one, which is reduced if the outer of them was."""

    def repeated(operand: Operand) -> Operand:
        *outer, step, last = operand.strides
        if operand.role != "rows" or last != 0 or step == 0 or not workload.reduced[-1]:
            return operand
        return replace(
            operand, strides=(*outer, 0, step), repeats=evaluate(workload.extents[-1], {})
        )

    return replace(workload, inputs=tuple(map(repeated, workload.inputs))).with_strides(
        lambda operand: operand.strides[:-2] + operand.strides[-1:],
        extents=(*workload.extents[:-2], product(workload.extents[-2:])),
        reduced=workload.reduced[:-1],
    )


def vector(workload: Workload) -> int:
    return VECTOR_BYTES // max(array.itemsize for array in (*workload.early, *workload.stored))


def period(workload: Workload) -> int:
    """How many vectors apart a thread's items are: its lanes then stay on the same positions."""
    inner: int = evaluate(workload.extents[-1], {})
    least = inner // math.gcd(inner, vector(workload))
    return least * ceil_power_of_two(ceil_div(THREADS, least))


def blocks_for_each(workload: Workload, values: Counts) -> Count:
    elements = evaluate(product(workload.extents[-2:]), values)
    bands = ceil_div(elements, vector(workload) * ITEMS * period(workload))
    return ceil_div(bands * period(workload), THREADS)
