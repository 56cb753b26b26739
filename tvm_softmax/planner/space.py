"""Which plans are right for a workload, and the space of them that the tuners search."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ..support.dtypes import ITEMSIZE, NARROW, register_dtype
from ..workload.layouts import VECTOR_BYTES
from ..workload.merging import partial_results
from ..workload.sizes import ceil_div, ceil_power_of_two, common_divisor, evaluate
from ..workload.workload import Workload
from . import addressing, cells, geometry, slices
from .devices import Device
from .interleaved import COMBINING_THREADS, as_positions, can_interleave
from .plan import LARGEST_BLOCK, WARP, Plan
from .registers import REGISTERS_PER_BLOCK, data_registers

_REGISTERS_PER_THREAD = 255
# What a thread needs beside its data: addresses, predicates and totals.
_SPARE_REGISTERS = 32
_SHARED_BYTES = 48 << 10
# Longer serial sums could drift past the promised accuracy.
MOST_STEPS = 256
MOST_PARTIALS_PER_THREAD = 32
_WORTH_PACKING = 32
# One lane of a skewed tile holds no position, so it needs several.
SKEWED_VECTOR, _FEWEST_SKEWED_LANES = 4, 8


def widest_vector(workload: Workload, through_shared: bool = False) -> int:
    """The most elements that a thread can take as one vector."""
    anchor = addressing.anchor(workload)
    moving = [
        anchor,
        *(array for array in (*workload.early, *workload.stored) if array.strides[-1] == 1),
    ]
    vector = VECTOR_BYTES // max(2, *(array.itemsize for array in moving))
    if through_shared:
        return vector
    if anchor.strides[-1] != 1:
        return 1
    return vector if addressing.can_peel(workload) else addressing.aligned_vector(workload, vector)


def widest_skewed(workload: Workload) -> int:
    """The same for a tile whose lanes pass their vectors on, so that they need no alignment."""
    anchor = addressing.anchor(workload)
    is_run = workload.is_spatial and anchor.strides[-1] == 1 and anchor.itemsize > 1
    is_run &= len(workload.reduced_dims) == 1
    # A gather's table has nothing for the positions past the end.
    is_able = is_run and all(each.role != "table" and each.repeats == 1 for each in workload.inputs)
    return widest_vector(workload, through_shared=is_able)


def widest_sides(workload: Workload) -> tuple[int, int]:
    """The largest rectangle of a transposing map: along its output, and along its input."""
    across, sides = addressing.transposed_dim(workload) or 0, []
    for dim, array in ((across, addressing.anchor(workload)), (-1, workload.lead)):
        sides.append(common_divisor(VECTOR_BYTES // max(array.itemsize, 2), workload.extents[dim]))
    return sides[0], sides[1]


def can_pack(workload: Workload, vector: int) -> bool:
    """Whether it must hold its inputs, and they all arrive two to a register."""
    sixteen_bit = {array.dtype for array in workload.early} <= {*NARROW} and bool(workload.early)
    return workload.keeps_elements and sixteen_bit and vector > 1


def can_stage(workload: Workload) -> bool:
    """Whether a run of whole rows is a run of memory."""
    if workload.kind == "map" or workload.lead not in geometry.staging_rooms(workload):
        return False
    dims = workload.reduced_dims
    sizes_known = all(isinstance(size, int) and size for size in workload.extents[dims[0] :])
    return sizes_known and dims[-1] - dims[0] < len(dims)


def family_of(workload: Workload, parts: int, streamed: bool) -> str:
    """The family of a one-kernel plan that reads global memory directly."""
    if workload.is_spatial:
        return "spatial"
    return "long-rows" if parts > 1 or (streamed and workload.kind != "reduce") else "rows"


def verify(workload: Workload, device: Device, plan: Plan) -> str | None:
    """Why `plan` cannot run a workload of known sizes, or None if it can."""
    if plan.interleaved:
        if plan.family != "split" or plan.flat or not can_interleave(workload):
            return "its rows cannot be interleaved"
        if (
            plan.parts * evaluate(workload.extents[-1], {})
            > MOST_PARTIALS_PER_THREAD * COMBINING_THREADS
        ):
            return "it has too many partial results for a thread to combine"
        return verify(
            as_positions(workload),
            device,
            replace(plan, interleaved=False, parts=max(plan.parts, 2)),
        )
    powers = plan.threads, plan.vector, plan.axis_threads, plan.position_threads, plan.parts
    if min(plan.items, plan.repeat, *powers) < 1 or any(n & (n - 1) for n in powers):
        return "its thread counts, vector and parts must be powers of two"
    if not WARP <= plan.threads <= LARGEST_BLOCK or plan.groups < 1:
        return "its threads must be 32 to 1,024, and a multiple of axis_threads x position_threads"
    if plan.family not in (fitting := _families(workload, plan)):
        others = f": with its other fields, the family must be {' or '.join(fitting)}"
        return f"the {plan.family} family does not fit this workload" + others * bool(fitting)
    staged = plan.family == "short-rows"
    if plan.family == "map" and plan.position_threads > 1:
        sides = zip((plan.repeat, plan.vector), widest_sides(workload), strict=True)
        fits = all(widest % side == 0 for side, widest in sides) and plan.elements <= 128
        return None if fits else "its rectangles do not fit the arrays"
    may_skew = plan.family == "spatial" and plan.position_threads >= _FEWEST_SKEWED_LANES
    widest = widest_skewed(workload) if may_skew else widest_vector(workload, staged)
    if plan.vector > widest:
        return f"its vector is wider than the {widest} that the arrays' alignment allows"
    if plan.position_threads > (WARP if workload.is_spatial and not staged else 1):
        return "it has too many threads over positions"
    if plan.cluster > device.largest_cluster:
        return f"{device.arch} has no cluster of {plan.cluster} blocks"
    if plan.cluster > 1 and plan.repeat & (plan.repeat - 1):
        return "in a cluster, its repeat must be a power of two"
    if plan.packed and (staged or plan.streamed or not can_pack(workload, plan.vector)):
        return "it has nothing to pack"
    if plan.flat and not (plan.family == "split" and slices.are_runs(workload)):
        return "its results cannot be written flat"
    budget = min(_REGISTERS_PER_THREAD, REGISTERS_PER_BLOCK // plan.threads) - _SPARE_REGISTERS
    if (needed := data_registers(workload, plan)) > budget:
        return f"it needs too many registers: {needed} for a thread's data, which may have {budget}"
    if plan.family == "map":
        return None
    if not plan.streamed and geometry.steps(workload, plan, {}) > 1:
        held = geometry.chunk(workload, plan) * plan.parts
        return (
            f"it holds {held:,} of a row's {workload.length:,} elements: "
            "it needs more items, axis_threads or parts, or must be streamed"
        )
    if staged and not geometry.slices_per_block(workload, plan):
        return "its block holds no run of whole vectors"
    if plan.parts > MOST_PARTIALS_PER_THREAD * plan.axis_threads:
        return "it has too many partial results for a thread to combine"
    return (
        "it needs too much shared memory" if _shared_bytes(workload, plan) > _SHARED_BYTES else None
    )


def _families(workload: Workload, plan: Plan) -> list[str]:
    simple = plan.parts == 1 and not plan.streamed
    if workload.kind == "map":
        is_tiled = plan.position_threads > 1
        fits = addressing.transposed_dim(workload) is not None if is_tiled else plan.repeat == 1
        return ["map"] if simple and fits and plan.groups == 1 else []
    families = [family_of(workload, plan.parts, plan.streamed)]
    if plan.streamed and plan.parts > 1:
        families.append("split")
    if simple and can_stage(workload):
        families.append("short-rows")
    is_scalar = plan.parts == plan.vector == plan.position_threads == 1
    if is_scalar and cells.is_resampling(workload):
        families += ["cells"] * (plan.repeat == 1 or cells.cells_of(workload) is not None)
    return families


def _shared_bytes(workload: Workload, plan: Plan) -> int:
    rows = plan.groups * plan.repeat * plan.position_threads
    rows *= geometry.position_lanes(workload, plan)
    warps = plan.axis_threads * plan.position_threads // WARP
    elements = (
        rows * len(partial_results(workload.graph)) * (warps * (warps > 1) + 2 * (plan.cluster > 1))
    )
    size = elements * ITEMSIZE[geometry.workspace_dtype(workload)]
    for room in (
        set(geometry.staging_rooms(workload).values()) if plan.family == "short-rows" else ()
    ):
        size += geometry.staged_elements(workload, plan) * ITEMSIZE[register_dtype(room.dtype)]
    # With room for the alignment of each buffer.
    return size + 512


def items_for(workload: Workload, length: int, vector: int, axis_threads: int) -> int:
    """How many vectors each of `axis_threads` needs in order to hold `length` elements."""
    vectors = length if workload.is_spatial else length // vector
    return max(ceil_div(vectors, axis_threads), 1)


def _powers(lowest: int, highest: int) -> list[int]:
    return [1 << n for n in range(lowest.bit_length() - 1, highest.bit_length())]


def candidates(workload: Workload, device: Device) -> list[Plan]:
    """Every plan worth measuring for a workload of known sizes, across families."""
    if workload.kind == "map":
        vector = widest_vector(workload)
        sizes = itertools.product(_powers(64, LARGEST_BLOCK), (1, 2, 4, 8))
        plans: Iterator[Plan] = (Plan("map", threads, vector, n, threads) for threads, n in sizes)
        if addressing.transposed_dim(workload) is not None:
            repeat, vector = widest_sides(workload)
            shapes = itertools.product(_powers(64, 256), _powers(2, WARP), _powers(1, 8))
            plans = (
                Plan("map", t, vector, n, t // across, across, repeat) for t, across, n in shapes
            )
    else:
        plans = itertools.chain(
            _staged_plans(workload), _cell_plans(workload), _direct_plans(workload, device)
        )
        plans = (variant for plan in plans for variant in _variants(plan))
    if can_interleave(workload):
        splits = (p for p in _direct_plans(as_positions(workload), device) if p.family == "split")
        plans = itertools.chain(plans, (replace(each, interleaved=True) for each in splits))
    return [plan for plan in plans if verify(workload, device, plan) is None]


def _variants(plan: Plan) -> Iterator[Plan]:
    yield plan
    if plan.family == "split":
        yield replace(plan, flat=True)
    elif plan.elements > _WORTH_PACKING:
        yield replace(plan, packed=True)


def _staged_plans(workload: Workload) -> Iterator[Plan]:
    if not can_stage(workload):
        return
    length, vector = evaluate(workload.length, {}), widest_vector(workload, True)
    for threads, along, repeat in itertools.product(
        _powers(64, 256), _powers(1, 32), _powers(1, 16)
    ):
        items = ceil_div(length, along)
        if along <= length and 4 <= items * repeat <= 64:
            yield Plan("short-rows", threads, vector, items, along, repeat=repeat)


def _cell_plans(workload: Workload) -> Iterator[Plan]:
    if not cells.is_resampling(workload):
        return
    length, found = evaluate(workload.length, {}), cells.cells_of(workload)
    repeats = range(1, min(found.longest if found else 1, cells.LONGEST_RUN) + 1)
    for threads, along, repeat in itertools.product(_powers(64, 256), (1, 4, WARP), repeats):
        if along == 1 or length >= 8 * along:
            whole = max(ceil_div(length, along), 1)
            yield Plan("cells", threads, 1, whole, along, repeat=repeat)
            for items in (n for n in range(2, 11) if n < whole <= n * MOST_STEPS):
                yield Plan("cells", threads, 1, items, along, repeat=repeat, streamed=True)


def _direct_plans(workload: Workload, device: Device) -> Iterator[Plan]:
    length, widest = evaluate(workload.length, {}), widest_vector(workload)
    vectors, positions = [widest], [1]
    if workload.is_spatial:
        vectors = _powers(max(widest // 4, 1), widest)
        vectors += _powers(max(2 * widest, SKEWED_VECTOR), widest_skewed(workload))
        positions = _powers(1, WARP)
    layouts = itertools.product(_powers(64, LARGEST_BLOCK), vectors, positions, _powers(1, 4))
    for threads, vector, across, repeat in layouts:
        if workload.is_spatial and not _suits_positions(workload, vector, across, repeat):
            continue
        for along in _powers(1, threads // across):
            base = Plan("", threads, vector, 0, along, across, repeat)
            yield from _row_plans(workload, device, base, length)


def _suits_positions(workload: Workload, vector: int, across: int, repeat: int) -> bool:
    """Whether a tile reads whole sectors and is not mostly padding."""
    inner = ceil_power_of_two(evaluate(workload.extents[-1], {}))
    if vector > widest_vector(workload) and across < _FEWEST_SKEWED_LANES:
        return False
    itemsize = addressing.anchor(workload).itemsize
    whole_sectors = min(32 // itemsize, inner) <= across * vector
    return whole_sectors and across * vector * repeat <= inner and repeat * vector <= 8


def _row_plans(workload: Workload, device: Device, base: Plan, length: int) -> Iterator[Plan]:
    def made(items: int, parts: int, streamed: bool, family: str = "") -> Plan:
        family = family or family_of(workload, parts, streamed)
        return replace(base, family=family, items=items, parts=parts, streamed=streamed)

    whole = items_for(workload, length, base.vector, base.axis_threads)
    half_idle = base.axis_threads >= 2 * items_for(workload, length, base.vector, 1)
    alone = base.groups == 1
    if (
        not half_idle
        and (base.threads <= 256 or alone)
        and (base.repeat == 1 or workload.is_spatial or whole <= 2)
    ):
        yield made(whole, 1, False)
    if not alone or (base.repeat > 1 and not workload.is_spatial):
        return
    clusters = _powers(1, min(device.largest_cluster, whole))
    yield from (made(ceil_div(whole, parts), parts, False) for parts in clusters[1:])
    blocks = geometry.row_blocks(workload, base, {})
    for items in (4, 8):
        steps = whole // items
        for parts in _powers(1, steps):
            if steps > MOST_STEPS * parts or (
                parts > 1 and blocks * parts > 64 * device.multiprocessors
            ):
                continue
            if parts <= device.largest_cluster and steps > parts:
                yield made(items, parts, True)
            if parts > 1:
                yield made(items, parts, True, "split")
