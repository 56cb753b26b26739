"""What follows from a plan on a workload: its tiles, its grids and its workspace.

The arithmetic here takes `values` for the symbolic sizes: integers when a kernel is launched, TVM
expressions when it is generated. Both therefore agree on the grid.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..support.dtypes import ITEMSIZE, register_dtype
from ..workload.layouts import VECTOR_BYTES
from ..workload.merging import partial_results, rounds
from ..workload.sizes import Size, Symbolic, ceil_div, common_divisor, evaluate, product
from ..workload.workload import Operand, Workload
from . import cells, slices
from .addressing import aligned_vector, anchor, can_peel, transposed_dim
from .interleaved import COMBINING_THREADS, as_positions
from .plan import Launch, Plan


def position_lanes(workload: Workload, plan: Plan) -> int:
    """How many independent rows one vector crosses."""
    return plan.vector if workload.is_spatial and plan.family != "short-rows" else 1


def chunk(workload: Workload, plan: Plan) -> int:
    """How many elements of one row a block holds at a time."""
    along_axis = not workload.is_spatial and plan.family != "short-rows"
    return plan.axis_threads * plan.items * (plan.vector if along_axis else 1)


def steps(workload: Workload, plan: Plan, values: Mapping[str, Any]) -> Any:
    length = evaluate(workload.length, values)
    if plan.family != "short-rows" and can_peel(workload):
        # What is left of the last vector is peeled, and is in no chunk.
        length = length // plan.vector * plan.vector
    return ceil_div(length, chunk(workload, plan) * plan.parts)


def position_tiles(workload: Workload, plan: Plan, values: Mapping[str, Any]) -> Any:
    """Into how many pieces the innermost dimension of a spatial workload is cut."""
    return ceil_div(evaluate(workload.extents[-1], values), run_of(workload, plan) * plan.repeat)


def wraps(workload: Workload, plan: Plan) -> bool:
    """Whether tiles run on from one slice's positions into the next's, as they would otherwise be
    over an eighth idle. Only 16-bit elements are short of lanes, and blocks that wrote a part of a
    slice each would share sectors."""
    inner = workload.extents[-1]
    if plan.family != "spatial" or not isinstance(inner, int) or is_skewed(workload, plan):
        return False
    if workload.kind != "reduce" or workload.lead.itemsize != 2:
        return False
    padded = position_tiles(workload, plan, {}) * run_of(workload, plan) * plan.repeat
    return 8 * inner < 7 * padded


def run_of(workload: Workload, plan: Plan) -> int:
    """How many positions lie side by side in a tile's lanes. Skewed, they meet one more vector."""
    return (plan.position_threads - is_skewed(workload, plan)) * plan.vector


def is_skewed(workload: Workload, plan: Plan) -> bool:
    """Whether a tile's positions start inside a vector, at a place that changes along the axis."""
    is_tiled = workload.is_spatial and plan.family != "short-rows"
    return is_tiled and aligned_vector(workload, plan.vector) < plan.vector


def slices_per_block(workload: Workload, plan: Plan) -> int:
    """How many (axis x inner) slices a short-rows block takes: they must make whole vectors."""
    inner = evaluate(workload.inner, {})
    multiple = plan.vector // common_divisor(plan.vector, workload.length * inner)
    return plan.groups * plan.repeat // inner // multiple * multiple


def longest_staged(workload: Workload, plan: Plan) -> int:
    return workload.length if isinstance(workload.length, int) else chunk(workload, plan)


def staged_elements(workload: Workload, plan: Plan) -> int:
    """Shared memory for one operand of a short-rows block, with a row for its idle threads too."""
    inner = evaluate(workload.inner, {})
    return ceil_div(plan.groups * plan.repeat, inner) * inner * longest_staged(workload, plan)


def staging_rooms(workload: Workload) -> dict[Operand, Operand]:
    """What a short-rows block moves through shared memory, and whose room there each takes."""
    rooms = {
        operand: operand
        for operand in workload.early
        if workload.is_dense(operand) and (operand == workload.lead or operand.dtype != "bool")
    }
    free = list(rooms)
    for output in filter(workload.is_dense, workload.stored):
        # Each thread overwrites only elements that it has itself read.
        alike = (o for o in free if register_dtype(o.dtype) == register_dtype(output.dtype))
        rooms[output] = next(alike, output)
        free = [each for each in free if each != rooms[output]]
    return rooms


def map_tiles(workload: Workload, plan: Plan, values: Mapping[str, Any]) -> list[Any]:
    """How many blocks of a transposing map lie along each dimension."""
    counts, across = [evaluate(n, values) for n in workload.extents], transposed_dim(workload) or 0
    counts[across] = ceil_div(counts[across], plan.axis_threads * plan.repeat)
    counts[-1] = ceil_div(counts[-1], plan.position_threads * plan.items * plan.vector)
    return counts


def writing_parts(workload: Workload, plan: Plan) -> int:
    """Writing leaves nothing to combine, so an interleaved plan shares it among more blocks."""
    return 2 * plan.parts


def row_blocks(workload: Workload, plan: Plan, values: Mapping[str, Any]) -> Any:
    """How many blocks there are, counting those that share a row as one."""
    rows = evaluate(workload.rows, values)
    if plan.family == "map" and plan.position_threads > 1:
        return math.prod(map_tiles(workload, plan, values))
    if plan.family == "map":
        return ceil_div(rows, plan.threads * plan.items * plan.vector)
    if plan.family == "cells":
        return ceil_div(
            math.prod(cells.places(workload, plan.repeat, values).values()), plan.groups
        )
    if plan.family == "short-rows":
        return ceil_div(rows, slices_per_block(workload, plan) * evaluate(workload.inner, {}))
    if wraps(workload, plan):
        return ceil_div(rows, plan.groups * plan.repeat * run_of(workload, plan))
    if workload.is_spatial:
        outer = evaluate(product(workload.extents[d] for d in workload.kept_dims[:-1]), values)
        return ceil_div(outer * position_tiles(workload, plan, values), plan.groups)
    return ceil_div(rows, plan.groups * plan.repeat)


def grids(workload: Workload, plan: Plan, values: Mapping[str, Any]) -> list[Any]:
    """The number of blocks of each kernel."""
    if plan.interleaved:
        blocks = row_blocks(as_positions(workload), plan, values)
        writing = [blocks * writing_parts(workload, plan)] if workload.stored else []
        return [blocks * plan.parts, evaluate(workload.rows, values), *writing]
    blocks = row_blocks(workload, plan, values)
    if plan.family != "split":
        return [blocks * plan.parts]
    reducing = [blocks * plan.parts] * len(rounds(workload.graph))
    if plan.flat:
        count = evaluate(slices.as_rows(workload).rows, values)
        return [*reducing, blocks, count * slices.blocks_for_each(workload, values)]
    return [*reducing, blocks if workload.kind == "reduce" else blocks * plan.parts]


def block_sizes(workload: Workload, plan: Plan) -> list[int]:
    if plan.interleaved:
        return [plan.threads, COMBINING_THREADS, *[plan.threads] * bool(workload.stored)]
    kernels = len(rounds(workload.graph)) + 1 if plan.family == "split" else 1
    return [plan.threads] * kernels + [slices.THREADS] * plan.flat


def launches(workload: Workload, plan: Plan, values: Mapping[str, int]) -> list[Launch]:
    kernels = zip(grids(workload, plan, values), block_sizes(workload, plan), strict=True)
    return [Launch((blocks, 1, 1), (n, 1, 1), plan.cluster) for blocks, n in kernels if blocks]


def workspace_dtype(workload: Workload) -> str:
    is_wide = any(ITEMSIZE[result.dtype] == 8 for result in partial_results(workload.graph))
    return "float64" if is_wide else "float32"


def workspace_elements(workload: Workload, plan: Plan, values: Mapping[str, Any]) -> Any:
    """The split family's partial results, a slot for each. A flat plan's whole ones follow."""
    whole = (
        evaluate(workload.rows, values) * len(partial_results(workload.graph))
        if plan.flat or plan.interleaved
        else 0
    )
    return partial_elements(workload, plan, values) + whole


def partial_elements(workload: Workload, plan: Plan, values: Mapping[str, Any]) -> Any:
    if plan.family != "split":
        return 0
    if plan.interleaved:
        positions = evaluate(as_positions(workload).rows, values)
        return positions * plan.parts * len(partial_results(workload.graph))
    rows = plan.groups * plan.repeat * plan.position_threads * position_lanes(workload, plan)
    return row_blocks(workload, plan, values) * (
        plan.parts * rows * len(partial_results(workload.graph))
    )


def is_peeled(workload: Workload, plan: Plan) -> bool:
    sizes = [workload.extents[-1]]
    if anchor(workload).strides[-1] == 1:
        sizes += [anchor(workload).offset, *anchor(workload).strides[:-1]]
    return can_peel(workload) and common_divisor(plan.vector, *sizes) < plan.vector


def access_width(workload: Workload, plan: Plan, operand: Operand) -> int:
    """How many elements of `operand` one aligned load or store moves."""
    if operand.strides[-1] != 1 or operand.repeats > 1:
        return 1
    starts: list[Size] = [operand.offset, *operand.strides[:-1]]
    if is_peeled(workload, plan) and anchor(workload).strides[-1] == 1:
        anchored = [anchor(workload).offset, *anchor(workload).strides[:-1]]
        starts = [_gap(*pair) for pair in zip(starts, anchored, strict=True)]
    return common_divisor(plan.vector, VECTOR_BYTES // operand.itemsize, *starts)


def _gap(first: Size, second: Size) -> int:
    """A number that the difference of two sizes is a multiple of."""
    if isinstance(first, Symbolic) or isinstance(second, Symbolic):
        return 0 if first == second else common_divisor(first, second)
    return first - second
