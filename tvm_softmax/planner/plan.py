"""How a workload is spread over threads and blocks, and what follows from that.

The arithmetic here takes `values` for the symbolic sizes: integers when a kernel is launched, TVM
expressions when it is generated. Both therefore agree on the grid.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..support.dtypes import ITEMSIZE, register_dtype
from ..workload.layouts import VECTOR_BYTES
from ..workload.merging import partial_results, rounds
from ..workload.sizes import Size, Symbolic, ceil_div, common_divisor, evaluate, product, symbol
from ..workload.workload import Operand, Workload
from . import cells, slices
from .interleaved import COMBINING_THREADS, as_positions

FAMILIES = ("spatial", "short-rows", "rows", "long-rows", "split", "map", "cells")
WARP = 32
# The name of the split family's partial results.
WORKSPACE = "partials"
LARGEST_BLOCK = 1024
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_INT32_OFFSET = 3 << 29


@dataclass(frozen=True)
class Plan:
    """A block is `groups` x `axis_threads` x `position_threads` threads, the last fastest.

    A thread holds `repeat` x `items` vectors: `items` along the reduced axis, for each of `repeat`
    rows or positions. Vectors lie along the innermost dimension, reduced or not.
    """

    family: str
    threads: int
    vector: int
    items: int
    axis_threads: int = 1
    position_threads: int = 1
    repeat: int = 1
    # Blocks that share a row: a cluster, or in the split family ordinary blocks.
    parts: int = 1
    # The row does not fit in registers: loop over it, and read it again to normalise.
    streamed: bool = False
    # 16-bit values stay two to a register, for a second exponential of each.
    packed: bool = False
    # A spatial split writes its results in a third kernel, as runs of aligned vectors.
    flat: bool = False
    # A split whose tiles lie over the elements of many rows' short runs, as over positions.
    interleaved: bool = False

    @property
    def groups(self) -> int:
        return self.threads // (self.axis_threads * self.position_threads)

    @property
    def elements(self) -> int:
        """How many a thread holds of each input."""
        return self.repeat * self.items * (1 if self.family == "short-rows" else self.vector)

    @property
    def cluster(self) -> int:
        return 1 if self.family == "split" else self.parts

    def __str__(self) -> str:
        words = [f"{self.threads} threads"]
        if self.family != "map":
            words.append(f"{self.axis_threads} along the axis")
        if self.position_threads > 1:
            words.append(f"{self.position_threads} over positions")
        if self.family == "short-rows":
            words.append(f"{self.repeat} x {self.items} elements each")
        else:
            words.append(f"{self.repeat * self.items} x {self.vector} elements each")
        if self.parts > 1:
            words.append(f"{self.parts} blocks a row" + (" as a cluster" * (self.cluster > 1)))
        words += [word for word in ("streamed", "packed", "interleaved") if getattr(self, word)]
        if self.flat:
            words.append("written flat")
        return f"{self.family}: {', '.join(words)}"

    def _repr_markdown_(self) -> str:
        return "**{}**:{}".format(*str(self).split(":"))


class Case(NamedTuple):
    """The plan for reductions of at most `limit` elements; None stands for any length."""

    plan: Plan
    limit: int | None = None
    # Unless 0, it also needs offsets that fit 32 bits, and that this divides the `vector_sides`.
    multiple: int = 0

    def conditions(self, workload: Workload, values: Mapping[str, Any]) -> list[Any]:
        tests = [] if self.limit is None else [evaluate(workload.length, values) <= self.limit]
        if self.multiple:
            tests += [evaluate(n, values) <= _LARGEST_INT32_OFFSET for n in reaches(workload)]
        if self.multiple > 1:
            sides = (workload.extents[dim] for dim in vector_sides(workload).values())
            tests += [evaluate(side, values) % self.multiple < 1 for side in sides]
        return tests

    def __str__(self) -> str:
        words = [f"axis up to {self.limit}"] * (self.limit is not None)
        words += [f"inner sizes a multiple of {self.multiple}"] * (self.multiple > 1)
        words += ["32-bit offsets"] * bool(self.multiple)
        return str(self.plan) + f" ({', '.join(words)})" * bool(words)


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: int = 1
    dynamic_shared_bytes: int = 0

    @classmethod
    def from_tags(cls, extents: Mapping[str, int]) -> Launch:
        """From TVM's launch parameters, such as "blockIdx.x"."""
        grid, block = (
            (extents.get(f"{tag}.x", 1), extents.get(f"{tag}.y", 1), extents.get(f"{tag}.z", 1))
            for tag in ("blockIdx", "threadIdx")
        )
        shared = next((n for tag, n in extents.items() if tag.endswith("use_dyn_shared_memory")), 0)
        return cls(grid, block, extents.get("clusterCtaIdx.x", 1), shared)

    def as_dict(self) -> dict[str, list[int]]:
        cluster = {"cluster": [self.cluster, 1, 1]} if self.cluster > 1 else {}
        return {"grid": list(self.grid), "block": list(self.block), **cluster}

    def __str__(self) -> str:
        blocks = math.prod(self.grid)
        text = f"{blocks:,} block{'s' * (blocks != 1)} of {math.prod(self.block)} threads"
        return text + (f", in clusters of {self.cluster}" if self.cluster > 1 else "")

    def check(self) -> None:
        """Refuses what CUDA would."""
        if any(not 0 < n <= most for n, most in zip(self.grid, _LARGEST_GRID, strict=True)):
            raise ValueError(f"a grid of {self.grid} blocks is outside CUDA's limits")
        if not 0 < math.prod(self.block) <= LARGEST_BLOCK:
            raise ValueError(f"a block of {self.block} threads is outside CUDA's limits")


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


def aligned_vector(workload: Workload, vector: int) -> int:
    """The most of `vector` that divides the innermost runs, and the places where they start."""
    array = anchor(workload)
    return common_divisor(vector, workload.extents[-1], array.offset, *array.strides[:-1])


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


def transposed_dim(workload: Workload) -> int | None:
    """The dimension that a map's output runs along, where its input runs along the last."""
    *strides, last = anchor(workload).strides
    is_turned = workload.kind == "map" and last != 1 and workload.lead.strides[-1] == 1
    return strides.index(1) if is_turned and 1 in strides else None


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


def anchor(workload: Workload) -> Operand:
    """The operand whose 16-byte boundaries the vectors follow."""
    return workload.stored[0] if workload.stored else workload.lead


def can_peel(workload: Workload) -> bool:
    """Whether the ends of a row can go element by element, which leaves aligned vectors between."""
    if workload.kind == "map":
        return len(workload.extents) == 1
    return workload.reduced_dims == [len(workload.extents) - 1]


def is_peeled(workload: Workload, plan: Plan) -> bool:
    sizes = [workload.extents[-1]]
    if anchor(workload).strides[-1] == 1:
        sizes += [anchor(workload).offset, *anchor(workload).strides[:-1]]
    return can_peel(workload) and common_divisor(plan.vector, *sizes) < plan.vector


def straddles(workload: Workload, unit: int) -> bool:
    """Whether the tiles of a spatial output may start inside a `unit` of that many bytes."""
    if workload.kind != "normalize" or not workload.is_spatial:
        return False
    output = anchor(workload)
    whole = unit // output.itemsize
    return common_divisor(whole, output.offset, *output.strides[:-1]) < whole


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


def reaches(workload: Workload) -> list[Size]:
    """Symbolic sizes of which no offset exceeds the largest, where all arrays are dense."""
    spans = (
        n * s for o in workload.operands for n, s in zip(workload.extents, o.strides, strict=True)
    )
    sizes = [workload.rows * workload.length, *spans, *(each.size for each in workload.inputs)]
    return [size for size in dict.fromkeys(sizes) if isinstance(size, Symbolic)]


def vector_sides(workload: Workload) -> dict[str, int]:
    """The dimensions of unknown size that vectors lie along, each by a new symbol."""
    dims = {"multiples": -1, "multiples_across": transposed_dim(workload)}
    sides = {name: dim for name, dim in dims.items() if dim is not None}
    return {name: dim for name, dim in sides.items() if isinstance(workload.extents[dim], Symbolic)}


def in_multiples(workload: Workload, multiple: int) -> Workload:
    """With each of its `vector_sides` as that symbol times `multiple`."""
    for name, dim in vector_sides(workload).items() if multiple > 1 else ():
        workload = workload.with_extent(symbol(name, multiple), dim)
    return workload


def index_dtype(workload: Workload) -> str:
    """32 bits wherever every offset fits, with room for the threads that overhang the end."""
    if workload.symbols:
        return "int64"
    extents = [evaluate(extent, {}) for extent in workload.extents]
    reach = [evaluate(workload.rows, {}) * max(evaluate(workload.length, {}), 1)]
    for array in workload.operands:
        strides = (abs(evaluate(stride, {})) for stride in array.strides)
        reach.append(sum((extent - 1) * s for extent, s in zip(extents, strides, strict=True)))
    return "int32" if max(reach) <= _LARGEST_INT32_OFFSET else "int64"
