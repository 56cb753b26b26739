"""Rows that are short runs between those of their neighbours, as channels-last groups are.

A block that took one such row would use a sliver of each sector. An interleaved plan takes the
elements of a run as positions instead, and has a second kernel combine those that share a row.
"""

from __future__ import annotations

from functools import lru_cache

from ..workload.merging import rounds
from ..workload.workload import Workload

COMBINING_THREADS = 64


def can_interleave(workload: Workload) -> bool:
    if workload.reduced[-3:] != (True, False, True) or len(rounds(workload.graph)) > 1:
        return False
    run = workload.extents[-1]
    even = all(
        (o.strides[-2], o.repeats) == (o.strides[-1] * run, 1)
        for o in (*workload.inputs, *workload.stored)
    )
    return even and all(isinstance(extent, int) and extent for extent in workload.extents[-2:])


@lru_cache(maxsize=256)
def as_positions(workload: Workload) -> Workload:
    return workload.with_strides(
        lambda operand: operand.strides[:-2] + operand.strides[-1:],
        extents=(*workload.extents[:-2], workload.extents[-2] * workload.extents[-1]),
        reduced=workload.reduced[:-1],
    )
