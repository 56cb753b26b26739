"""A workload with sums across rows, in any family, as a sequence of kernels.

Where a row fits, one sweep does all but the adding up of its blocks' partial sums. Otherwise the
rows are reduced *apart*, as in any workload, and the sweep takes their results from the workspace.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from ...cuda.devices import Device
from ...cuda.launch import WARP, Launch
from ...graph.expressions import apply, cast, rewrite
from ...graph.layouts import VECTOR_BYTES, dense_strides
from ...graph.sizes import (
    Count,
    Counts,
    Size,
    ceil_div,
    ceil_power_of_two,
    common_divisor,
    evaluate,
    magnitude,
    product,
    symbol,
)
from ...graph.totals import (
    Across,
    computing,
    in_two_steps,
    load_of,
    outputs_of,
    summed_dims,
    sums_in,
    sums_of,
    without_rows,
)
from ...graph.workload import Operand, Workload
from ...support.dtypes import ITEMSIZE, is_float
from ..addressing import widest_vector
from ..geometry import workspace_dtype
from ..plan import FAMILIES, WORKSPACE, Plan, SummingPlan
from ..problem import BLOCK, RESIDENT_BLOCKS, Problem
from .base import Family
from .direct import SPATIAL
from .sweep import SHARES, Arithmetic, Sweep, holding, mapping, sweeps

_MOST_BLOCKS = 1 << 18
_INTEGERS = Arithmetic()
_MANY_COLUMNS, _LONGEST_FIXED = 1 << 14, 1024


class Parts(NamedTuple):
    rows: Workload | None
    sweep: Workload
    # The sweep's output for each sum.
    partials: dict[Across, Operand]


def _room(role: Any, number: int, dtype: str, strides: Iterable[Size]) -> Operand:
    """In the workspace, at a multiple of 16 bytes that is a run-time size."""
    start: Any = symbol(f"{role}{number}", VECTOR_BYTES // ITEMSIZE[dtype])
    return Operand(WORKSPACE, dtype, tuple(strides), start, role)


@lru_cache(maxsize=1024)
def _parts(workload: Workload, apart: bool) -> Parts:
    dims = range(len(workload.extents))
    partials = {
        each: _room("total", n, each.node.dtype, (int(d not in each.dims) for d in dims))
        for n, each in enumerate(sums_of(workload))
    }
    outputs = outputs_of(workload, "rows", "elements") | {o: s.node for s, o in partials.items()}
    if not workload.graph.reductions:
        return Parts(
            None, without_rows(workload, outputs, workload.inputs, workload.extents), partials
        )
    whole = computing(workload, outputs, workload.inputs)
    if not apart:
        return Parts(None, whole, partials)
    rows, sweep = in_two_steps(whole, partial(_room, "rows"))
    # A second read starts with what the first has left in the cache.
    return Parts(rows, replace(sweep, backwards=True), partials)


class Summing(Family):
    plan: SummingPlan
    sentence = (
        "Some results are sums across rows, so a block takes many tiles in turn and keeps its own "
        "sums. A small kernel then adds those in a fixed order."
    )

    @classmethod
    def chosen(cls, problem: Problem, choose: Callable[[Problem], Plan]) -> SummingPlan:
        """`choose` plans an ordinary workload."""
        workload, device = problem.workload, problem.device
        whole = _parts(workload, False).sweep
        if not workload.graph.reductions:
            return cls._filling(workload, device, mapping(whole))
        held = None if problem.unbounded else holding(whole, problem.length, device)
        if held and _gains(Sweep(whole, held)):
            return cls._filling(workload, device, _with_rows_for_all(Sweep(whole, held)))
        rows: Any = _parts(workload, True).rows
        return cls._filling(workload, device, choose(replace(problem, workload=rows)), apart=True)

    @classmethod
    def tried(
        cls, workload: Workload, device: Device, ordinary: Callable[..., Iterable[Plan]]
    ) -> Iterator[SummingPlan]:
        for plan in sweeps(_parts(workload, False).sweep, device):
            made = cls._filling(workload, device, plan)
            yield from (made, replace(made, blocks=4 * made.blocks))
        if workload.graph.reductions:
            plans = ordinary(_parts(workload, True).rows, device)
            yield from (cls._filling(workload, device, plan, apart=True) for plan in plans)

    @classmethod
    def _filling(
        cls, workload: Workload, device: Device, plan: Plan, apart: bool = False
    ) -> SummingPlan:
        made = SummingPlan(**vars(plan), apart=apart)
        sweep = cls(workload, made).sweep
        blocks = device.multiprocessors * min(sweep.resident_blocks(), RESIDENT_BLOCKS)
        if sweep.plan.parts > 1:
            # Clusters leave some multiprocessors unused, and a second wave would double the time.
            blocks = blocks * 7 // 8
        return replace(made, blocks=blocks)

    @cached_property
    def _own(self) -> Plan:
        return Plan(*[*vars(self.plan).values()][:-2])

    @cached_property
    def _rows(self) -> Family | None:
        rows = _parts(self.workload, self.plan.apart).rows
        return FAMILIES[self.plan.family](rows, self._own) if rows else None

    @cached_property
    def sweep(self) -> Sweep:
        workload = _parts(self.workload, self.plan.apart).sweep
        return Sweep(workload, mapping(workload) if self._rows else self._own)

    @cached_property
    def sequence(self) -> list[Family]:
        """Its steps in order, less those that are known to have nothing to do."""
        groups = {summed_dims(self.workload, o): 0 for o in outputs_of(self.workload, "total")}
        steps = (self._rows, self.sweep, *map(self._finishing, groups))
        return [step for step in steps if step and step.workload.rows != 0]

    def _finishing(self, summed: frozenset[int]) -> Family:
        """Adds up the partial results of the totals that cover these dimensions."""
        workload, partials = self.workload, _parts(self.workload, self.plan.apart).partials
        totals = outputs_of(workload, "total").items()
        outputs = {o: value for o, value in totals if summed_dims(workload, o) == summed}
        sums = {
            n: partials[Across(n, summed)] for value in outputs.values() for n in sums_in(value)
        }
        shape = self.sweep.partial_dims(next(iter(sums.values())))
        kept = [dim for dim in range(len(workload.extents)) if dim not in summed]
        reduced = [dim for dim, extent in shape.items() if dim not in kept and extent != 1]
        dims: list[Any] = [None, *reduced, *kept, *[None] * (not kept)]

        def along(operand: Operand, strides: Any = None, **changes: Any) -> Operand:
            own = strides or {dim: operand.strides[dim] for dim in kept}
            return replace(operand, strides=tuple(own.get(dim, 0) for dim in dims), **changes)

        inputs = list(map(along, workload.inputs))
        dense = dict(zip(shape, dense_strides([*shape.values()]), strict=True))
        given = {}
        for node, operand in sums.items():
            # Only the shares are sure to be few enough for a serial sum in float32.
            wide = "float64" if is_float(node.dtype) and reduced != [SHARES] else node.dtype
            term = cast(load_of(inputs, along(operand, dense, role="elements")), wide)
            given[node] = cast(apply("sum", term), node.dtype)
        values = rewrite(outputs.values(), given=given)
        extents = tuple(shape.get(dim, 1) for dim in dims)
        frame = replace(workload, extents=extents, reduced=tuple(dim in reduced for dim in dims))
        made = dict(zip((along(o, role="rows") for o in outputs), values, strict=True))
        across = min(ceil_power_of_two(magnitude(extents[-1])), WARP)
        plan = Plan(SPATIAL, 2 * BLOCK, 1, 8, 2 * BLOCK // min(across, 8), min(across, 8))
        if reduced == [SHARES] and isinstance(frame.rows, int) and frame.rows >= _MANY_COLUMNS:
            plan = Plan(SPATIAL, BLOCK, 1, 4, 2, across)  # Each then has few partial results.
        return FAMILIES[SPATIAL](computing(frame, made, inputs), replace(plan, streamed=True))

    def sizes(self, values: Counts, arithmetic: Arithmetic = _INTEGERS) -> dict[str, Count]:
        """With the sizes of its steps, and their places in the workspace."""
        made, rooms = self.sweep.sizes(values, self.plan.blocks, arithmetic), {}
        used: Count = 0
        if self._rows:
            own = self._rows.workspace_elements(values)
            used = ceil_div(own, VECTOR_BYTES // ITEMSIZE[workspace_dtype(self._rows.workload)])
            rooms = {
                o: self.workload.rows for o in self._rows.workload.outputs if o.name == WORKSPACE
            }
        rooms |= {o: product(self.sweep.partial_dims(o).values()) for o in self.sweep.foldings}
        for room, elements in rooms.items():
            start: Any = room.offset
            used = made[start.names[0]] = arithmetic.named(start.names[0], used)
            used = used + ceil_div(evaluate(elements, made), start.factor)
        each = VECTOR_BYTES // ITEMSIZE[workspace_dtype(self.workload)]
        return made | {WORKSPACE: arithmetic.most(used, 1) * each}

    def own_sizes(self, values: Counts) -> Counts:
        return {name: size for name, size in self.sizes(values).items() if name not in values}

    def workspace_elements(self, values: Counts) -> Count:
        return self.sizes(values)[WORKSPACE]

    def kernels(self, values: Counts) -> list[tuple[Count, int]]:
        values = self.sizes(values)
        return [kernel for step in self.sequence for kernel in step.kernels(values)]

    def launches(self, values: Counts) -> list[Launch]:
        values = self.sizes(values)
        return [launch for step in self.sequence for launch in step.launches(values)]

    @property
    def chunk(self) -> int:
        return (self._rows or self.sweep).chunk

    def steps(self, values: Counts) -> Count:
        return (self._rows or self.sweep).steps(values)

    def refusal(self, device: Device) -> str | None:
        if not isinstance(self.plan, SummingPlan) or not 0 < self.plan.blocks <= _MOST_BLOCKS:
            return "sums across rows need a number of blocks, of at most 262,144"
        if self.plan.family not in FAMILIES:
            return f"there is no family {self.plan.family!r}"
        return (self._rows or self.sweep).refusal(device)

    @property
    def takes_sizes(self) -> bool:  # type: ignore[override]
        return (self._rows or self.sweep).takes_sizes

    def stays_fixed(self, dim: int) -> bool:
        workload, extent = self.workload, evaluate(self.workload.extents[dim], {})
        if extent == 1 or (self._rows and self._rows.stays_fixed(dim)):
            return True
        if self.sweep.workload.graph.reductions:
            return workload.reduced[dim]
        # The sweep's tile follows the innermost sizes.
        is_inner = dim in self.sweep.position_dims or dim == len(workload.extents) - 1
        return is_inner and extent <= _LONGEST_FIXED

    def divisor_to_keep(self, dim: int) -> int:
        is_last = dim == len(self.workload.extents) - 1
        return common_divisor(self.widest_access, self.workload.extents[dim]) if is_last else 1

    @property
    def widest_access(self) -> int:
        return max(self._rows.widest_access if self._rows else 1, VECTOR_BYTES // 2)

    def why(self) -> str:
        return " ".join([*([self._rows.why()] if self._rows else []), self.sentence])


def _gains(sweep: Sweep) -> bool:
    """Whether holding the rows beats reducing them apart."""
    workload, plan = sweep.workload, sweep.plan
    if not workload.length or not isinstance(workload.length, int):
        return True
    if all(node.value for node in workload.graph.sums):
        # Apart, only a value for each row is read again, and every family's own tricks serve.
        is_whole = widest_vector(workload, through_shared=True) == sweep.widest_vector
        return is_whole and plan.parts == 1 and bool(workload.loaded)
    along = {dim for dim in workload.reduced_dims if workload.extents[dim] != 1}
    return all(
        fold.axis or fold.run >= 4 or along.isdisjoint(summed_dims(workload, total))
        for total, fold in sweep.foldings.items()
    )


def _with_rows_for_all(sweep: Sweep) -> Plan:
    """A block's groups add to the same sums, and there may be fewer tiles that do."""
    plan, looped = sweep.plan, sweep.digits(looped=True).values()
    groups = min(ceil_power_of_two(math.prod(map(magnitude, looped))), plan.groups)
    return replace(plan, threads=max(plan.threads // plan.groups * groups, WARP))
