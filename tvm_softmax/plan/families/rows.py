"""Rows that are runs of memory: a block reduces each, or a cluster or a loop takes a longer one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...cuda.devices import PORTABLE_CLUSTER, Device
from ...cuda.launch import WARP
from ...graph.sizes import ceil_div, ceil_power_of_two, common_divisor, floor_power_of_two
from ...graph.workload import Workload
from ..addressing import can_peel, pads_freely, widest_vector
from ..geometry import drifts, is_peeled
from ..plan import Plan
from ..problem import BLOCK, DATA_REGISTERS, RESIDENT_BLOCKS, SMALL_BLOCK, Problem
from ..registers import data_registers, has_odd_weights
from .base import MOST_STEPS, USUAL_SPARE
from .direct import LONG_ROWS, ROWS, SPLIT, Direct, direct_family, items_for
from .sharing import can_pack_here, most_elements, streamed
from .short_rows import LONGEST_SHORT_ROW

# A thread's data in a cluster; and its elements in narrow vectors, usually and at most.
_CLUSTER_REGISTERS, _NARROW_ELEMENTS, _MOST_NARROW_ELEMENTS = 80, 24, 56
# Eight vectors side by side make a cache line, and four loads in flight keep memory busy.
_LINE, _ITEMS = 8, 4
# So many blocks of an argmax fit a multiprocessor.
_RESIDENT_BUSY = 5


class RowFamily(Direct):
    name = ROWS
    sentence = (
        "A row is a run of memory that one block can reduce, so neighbouring threads take "
        "neighbouring vectors of it."
    )

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return super().applies(workload) and not workload.is_spatial

    @classmethod
    def choose(cls, problem: Problem) -> Plan:
        """The first rule that holds the row, or else a loop over it."""
        plan, rules = _in_one_block(problem), (_in_narrow_vectors, _alone, _in_a_cluster)
        held = (rule(problem, plan) for rule in rules if not problem.unbounded)
        return next(filter(None, held), None) or _streamed_rows(problem, plan)

    def padded(self) -> Plan | None:
        plan = self.plan
        is_tiny = plan.items == 1 and plan.axis_threads < _LINE
        is_tiny &= not is_peeled(self.workload, plan)
        along = _LINE if is_tiny else plan.axis_threads
        return Plan(ROWS, SMALL_BLOCK, plan.vector, _ITEMS, along) if along <= _LINE else None


class LongRowFamily(Direct):
    """Its plans and candidates are those of `RowFamily` that outgrow a block."""

    name = LONG_ROWS
    sentence = "Rows are too long for one block's registers, or too few to fill the GPU."

    @classmethod
    def candidates(cls, workload: Workload, device: Device) -> Iterable[Plan]:
        return ()

    def crowding(self, in_model: bool) -> tuple[bool, int]:
        """A model's build gives up one of a full cluster's four blocks, which costs 12%."""
        is_full = data_registers(self.workload, self.plan) > DATA_REGISTERS
        return in_model and is_full and not self.plan.streamed, USUAL_SPARE


def _of_threads(vector: int, items: int, along: int) -> Plan:
    """A row that needs barriers has a block to itself, so that they hold up no other row."""
    threads = along if along > WARP else SMALL_BLOCK
    return Plan(ROWS, threads, vector, items, along, repeat=2 if items == 1 else 1)


def _in_one_block(problem: Problem) -> Plan:
    workload, vector = problem.workload, widest_vector(problem.workload)
    vectors = items_for(workload, problem.length, vector, 1)
    layout = _fitted if problem.is_busy or workload.late else _in_octaves
    return _of_threads(vector, *layout(problem, vector, vectors))


def _is_odd(problem: Problem, vector: int) -> bool:
    """Whether rows have loose ends, which cost each of their threads about as much as an item."""
    return is_peeled(problem.workload, Plan(ROWS, BLOCK, vector, 1))


def _in_octaves(problem: Problem, vector: int, vectors: int) -> tuple[int, int]:
    """Items and threads for lengths that may change with each call, and so must share kernels."""
    if vectors * vector == LONGEST_SHORT_ROW < problem.length and vector <= 4:
        vectors += 1  # These few lengths are not worth a kernel of their own.
    wanted = max(min(problem.elements_in(DATA_REGISTERS), max(_ITEMS * vector, 16)) // vector, 1)
    # Odd 16-bit rows have no time to spare for idle threads or, in a warp or two, for idle items.
    is_tight = problem.itemsize == 2 and _is_odd(problem, vector)
    fewest = _LINE // 2 if is_tight and vectors < 3 * _ITEMS else _LINE
    along = min(ceil_power_of_two(max(ceil_div(vectors, wanted), min(vectors, fewest))), BLOCK)
    items = ceil_div(vectors, along)
    pads = along > _LINE and pads_freely(problem.workload) and not problem.plain
    keeps_three = not pads or (is_tight and WARP <= along <= 2 * WARP)
    return _ITEMS if items == 3 and not keeps_three else items, along


def _fitted(problem: Problem, vector: int, vectors: int) -> tuple[int, int]:
    """The most threads that the row keeps at work: an idle lane costs all its instructions."""
    workload, is_odd = problem.workload, _is_odd(problem, vector)
    full = (7 / 8 if problem.itemsize == 2 else 4 / 5) if problem.is_busy else 2 / 3
    fewest = max(3 if is_odd or len(workload.reduced_dims) > 1 else 2, 8 // vector)
    most = min(problem.elements_in(DATA_REGISTERS) // vector, 2 * max(fewest, _ITEMS))
    # Stores should fill half a line. Only the shortest rows make do with a sector.
    is_shortest = not is_odd and vectors <= (6 if problem.is_busy else 2)
    narrowest = (2 if is_shortest else _LINE // 2) if workload.stored else 1
    along = min(ceil_power_of_two(vectors), BLOCK)
    while along > narrowest and ceil_div(vectors, along // 2) <= most:
        # With no stores to hide behind, many shuffles need an item more.
        items, shuffles_show = ceil_div(vectors, along), along > _LINE and not workload.stored
        if items >= fewest + shuffles_show and vectors >= full * along * items:
            break
        along //= 2
    return ceil_div(vectors, along), along


def _in_narrow_vectors(problem: Problem, widest: Plan) -> Plan | None:
    """An odd 16-bit row costs a layer norm twice the instructions, for its weights and its order of
    summation. Vectors that divide its length need none of those, even if they hold one element."""
    workload, length = problem.workload, problem.length
    vector = common_divisor(widest.vector, length)
    is_odd = vector < widest.vector and has_odd_weights(workload, widest)
    if not is_odd or workload.length != length or length * vector <= LONGEST_SHORT_ROW:
        return None
    along = min(ceil_power_of_two(max(ceil_div(length, _NARROW_ELEMENTS), 16 // vector)), BLOCK)
    plan = _of_threads(vector, ceil_div(length // vector, along), along)
    return plan if plan.elements <= problem.elements_in(_MOST_NARROW_ELEMENTS) else None


def _alone(problem: Problem, plan: Plan) -> Plan | None:
    """Weights and variances make a cluster dear, so such rows fill a block's registers first."""
    workload, room = problem.workload, problem.elements_in(DATA_REGISTERS)
    if not (workload.keeps_elements and (problem.is_heavy or workload.late)):
        is_roomy = plan.threads < BLOCK or plan.elements <= max(room // 2, plan.vector)
        return plan if is_roomy else None
    packs = can_pack_here(problem, plan) and not (workload.late and drifts(workload, plan))
    if plan.elements > max(room * (2 if packs and can_peel(workload) else 1), plan.vector):
        return None
    return replace(plan, packed=packs and plan.threads == BLOCK and plan.elements >= room * 3 // 4)


def _in_a_cluster(problem: Problem, plan: Plan) -> Plan | None:
    """As few and as small blocks as hold the row. A busy row is quicker in a loop than in large
    blocks, and if it need not be held, than in a large cluster."""
    workload, largest = problem.workload, problem.device.largest_cluster
    if problem.is_heavy and (not workload.keeps_elements or has_odd_weights(workload, plan)):
        return None
    vectors = items_for(workload, problem.length, plan.vector, 1)
    room = problem.elements_in(_CLUSTER_REGISTERS)
    wanted = max(min(room, max(DATA_REGISTERS, 16 * plan.vector)) // plan.vector, 1)
    if problem.itemsize == 2 and _is_odd(problem, plan.vector):
        wanted += wanted // 3  # Fewer threads then pay for the loose ends.
    # Where rows are few, more blocks help for as long as each has a few loads.
    filling = min(problem.parts_to_fill(plan, 1), floor_power_of_two(vectors // (2 * BLOCK)))
    if problem.is_busy and not workload.keeps_elements:
        largest = min(largest, max(filling, PORTABLE_CLUSTER // 2))
    parts = min(max(ceil_power_of_two(ceil_div(vectors, SMALL_BLOCK * wanted)), filling), largest)
    for threads in (SMALL_BLOCK, BLOCK, 2 * BLOCK)[: 1 if problem.is_busy else 3]:
        items, family = ceil_div(vectors, threads * parts), direct_family(workload, parts, False)
        held = Plan(family, threads, plan.vector, items, threads, parts=parts)
        # Weights that change inside a vector need the registers that packing saves.
        crosses = any(each.repeats > 1 for each in workload.loaded)
        is_roomy = items <= wanted and threads <= BLOCK
        packs = crosses or not is_roomy or (held.elements > room and not workload.late)
        if is_roomy or (threads >= BLOCK and held.elements <= most_elements(problem, held)):
            return replace(held, packed=packs and can_pack_here(problem, held))
    return None


def _streamed_rows(problem: Problem, plan: Plan) -> Plan:
    """A heavy row takes many short blocks, so that the last wave does not run on alone."""
    workload = problem.workload
    # Inputs that are only summed are not widened all at once, and take half the registers.
    is_lean = problem.itemsize == 2 and len(workload.early) > 1 and not workload.keeps_elements
    only_compares = problem.is_busy and not (is_lean or workload.stored)
    resident = _RESIDENT_BUSY if only_compares else RESIDENT_BLOCKS
    usual = streamed(problem, plan, DATA_REGISTERS // (1 if is_lean else 2), resident)
    if problem.plain or problem.is_symbolic or not problem.is_heavy:
        return usual
    items = max(problem.elements_in(DATA_REGISTERS) // plan.vector, 1)
    steps = ceil_div(plan.items * plan.axis_threads, SMALL_BLOCK * items)
    most = min(problem.device.largest_cluster, PORTABLE_CLUSTER)
    is_split = bool(workload.stored) and steps > _ITEMS * most
    parts = floor_power_of_two(min(steps, BLOCK) if is_split else min(steps // _ITEMS, most))
    is_few = problem.underfills(usual, RESIDENT_BLOCKS / steps if workload.stored else 1)
    if is_few or steps > MOST_STEPS * parts:
        return usual
    family = SPLIT if is_split else direct_family(workload, parts, streamed=True)
    return Plan(family, SMALL_BLOCK, plan.vector, items, SMALL_BLOCK, parts=parts, streamed=True)
