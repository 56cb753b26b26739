"""Turns sizes into run-time arguments, so that one compiled kernel serves many shapes."""

from __future__ import annotations

from ..workload.layouts import VECTOR_BYTES
from ..workload.padding import Padding
from ..workload.sizes import Size, common_divisor, evaluate, symbol
from ..workload.workload import Operand, Workload
from .addressing import anchor, can_peel, transposed_dim
from .buckets import for_any_length, is_image
from .geometry import chunk
from .plan import Plan

# Up to here an axis is a number of classes or channels, which seldom changes, and whose padding
# the compiler can drop. Beyond, it is often a sequence length that grows with each call.
LONGEST_FIXED_AXIS = 128


def generalize(workload: Workload, plan: Plan) -> tuple[Workload, dict[str, int]]:
    """A workload with symbolic sizes on which `plan` makes the same accesses, and their values."""
    values: dict[str, int] = {}
    if plan.family == "cells":
        return workload, values  # Its graph holds the sizes anyway.

    def unknown(size: Size, divisor: int) -> Size:
        """The symbol is never negative, so the factor shows a stride's direction."""
        name, number = f"n{len(values)}", evaluate(size, {})
        values[name] = abs(number) // divisor
        return symbol(name, -divisor if number < 0 else divisor)

    extents: list[Size] = []
    for dim, extent in enumerate(workload.extents):
        if _stays_fixed(workload, plan, dim):
            extents.append(extent)
        else:
            extents.append(unknown(extent, _divisor_to_keep(workload, plan, dim)))

    def general(operand: Operand) -> list[Size]:
        strides = list(operand.strides)
        # The stride that the next dimension has if it leaves no gap: as it is, and as a symbol.
        dense: Size = 1
        dense_symbol: Size = 1
        for dim in reversed(range(len(strides))):
            stride = operand.strides[dim]
            if stride == 0 or operand.repeats > 1:
                continue
            if stride == dense:
                strides[dim] = dense_symbol
            elif stride != 1:
                strides[dim] = unknown(
                    stride,
                    common_divisor(max(plan.vector, plan.repeat * (plan.family == "map")), stride),
                )
            dense, dense_symbol = stride * workload.extents[dim], strides[dim] * extents[dim]
        return strides

    return workload.with_strides(general, extents=tuple(extents)), values


def _stays_fixed(workload: Workload, plan: Plan, dim: int) -> bool:
    if plan.interleaved or (plan.family == "map" and plan.position_threads > 1):
        return dim > 0 or (plan.family == "map" and transposed_dim(workload) == 0)
    if plan == for_any_length(workload, plan):
        return False
    if plan.family == "short-rows":
        return dim >= workload.reduced_dims[0]
    if workload.is_spatial and dim == len(workload.extents) - 1:
        # A known stride puts each load's offset in the instruction. A long axis needs that.
        return not is_image(workload) or plan.streamed
    if workload.reduced[dim]:
        # Each load would divide by the extent of a reduced dimension other than the first.
        divides = dim != workload.reduced_dims[0]
        length = evaluate(workload.length, {})
        return (
            divides
            or is_image(workload)
            or length <= LONGEST_FIXED_AXIS
            or _spares_masks(workload, plan, length)
        )
    return False


def _spares_masks(workload: Workload, plan: Plan, length: int) -> bool:
    """A length that is known to fill its tiles has no tail."""
    is_full = length % (chunk(workload, plan) * plan.parts) == 0
    return is_full and any(map(Padding(workload).needs_mask, workload.graph.reductions))


def _divisor_to_keep(workload: Workload, plan: Plan, dim: int) -> int:
    """Only whether the innermost dimension holds whole vectors changes the code."""
    if dim < len(workload.extents) - 1 or (workload.kind == "map" and can_peel(workload)):
        return 1
    if plan.family == "short-rows":
        return 1
    # Wide tiles of positions also gain from knowing that they share no vector.
    size, is_written_in_tiles = (
        anchor(workload).itemsize,
        workload.is_spatial and bool(workload.stored),
    )
    widest = [VECTOR_BYTES // size] * (is_written_in_tiles and plan.vector * size > 4)
    extent = evaluate(workload.extents[dim], {})
    # The rows then start at whole words of their weights, which halves the loads of those.
    pairs = [2] * (size == 2 and can_peel(workload) and bool(workload.late) and plan.vector > 2)
    return next(n for n in (*widest, plan.vector, *pairs, 1) if extent % n == 0)
