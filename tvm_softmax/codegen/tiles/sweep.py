"""A block takes many tiles in turn, and keeps its sums across rows in registers until the end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from tvm import te

from ...cuda.launch import WARP
from ...graph.expressions import Expression, apply, results_in
from ...graph.merging import waves, whole
from ...graph.row_graph import Reduction
from ...graph.sizes import Size, product, symbol
from ...graph.totals import outputs_of
from ...graph.workload import Operand
from ...ops.compat import Expr, tirx
from ...plan.families.sweep import CHUNKS, SHARES, TILES, TURNS, Digit, Sweep
from ...support.dtypes import ITEMSIZE
from .. import access, core, intrinsics, scalars, values
from ..access import Fragment, Place
from ..stages import LocalStage, Stages
from ..tile import Context, Tile, unraveled
from ..values import Known, Loaded
from . import direct

Digits = dict[Digit, LocalStage]


def _unraveled(context: Context, index: Expr, counts: Sequence[Size]) -> list[Expr]:
    divisors = [te.max(context.size(count), 1) for count in counts[1:]]
    return unraveled(index, divisors) if counts else []


def _digits(
    context: Context, stages: Stages, counts: Mapping[Digit, Size], index: LocalStage, *shape: int
) -> Digits:
    def digit(place: int, *i: Expr) -> Expr:
        return _unraveled(context, index(*i), [*counts.values()])[place]

    return {d: stages.compute("digit", shape, partial(digit, n)) for n, d in enumerate(counts)}


def _in_order(
    context: Context, stages: Stages, count: Expr, index: LocalStage, *shape: int
) -> LocalStage:
    if not context.workload.backwards:
        return index
    return stages.compute("reversed", shape, lambda *i: te.max(count - 1 - index(*i), 0))


class SweepTile(Tile):
    """The tile that a block takes `ahead` turns from now. Its groups and repeats take neighbouring
    values of the looped digits."""

    family: Sweep

    def __init__(self, context: Context, stages: Stages, own: Digits, ahead: int = 0) -> None:
        sweep, plan = Sweep(context.workload, context.plan), context.plan
        self.context, self.stages, self.plan, self.own = context, stages, plan, own
        looped = sweep.digits(looped=True)

        def number(repeat: Expr) -> Expr:
            first = (stages.step + ahead) * context.size(symbol(SHARES)) + own[SHARES]()
            return (first * plan.repeat + repeat) * plan.groups + self.group

        self._number = stages.compute("number", (plan.repeat,), number)
        self._count = context.size(product(looped.values()))
        place = _in_order(context, stages, self._count, self._number, plan.repeat)
        self._looped = _digits(context, stages, looped, place, plan.repeat)
        super().__init__(context, stages, plan.parts)

    def divide_blocks(self) -> tuple[LocalStage, LocalStage]:
        return lambda: self.block, partial(self.digit, CHUNKS, 0)

    def digit(self, digit: Digit, repeat: Expr) -> Expr:
        if digit in self._looped:
            return self._looped[digit](repeat)
        return self.own[digit]() if digit in self.own else self.context.size(0)

    def unravel(self, index: Expr, dims: Sequence[int]) -> list[Expr]:
        return _unraveled(self.context, index, [self.workload.extents[dim] for dim in dims])

    def position(self, repeat: Expr) -> Expr:
        vector = self.digit(TILES, repeat) * self.plan.position_threads + self.position_thread
        return vector * self.family.position_lanes

    def element(self, repeat: Expr, item: Expr) -> Expr:
        first = (self.digit(CHUNKS, repeat) * self.plan.items + item) * self.plan.axis_threads
        return (first + self.axis_thread) * (self.plan.vector // self.family.position_lanes)

    def coordinates(self, repeat: Expr) -> list[Expr]:
        dims = self.family.position_dims
        outer = (self.digit(dim, repeat) for dim in self.workload.kept_dims if dim not in dims)
        return [*outer, *self.unravel(self.position(repeat), dims)]

    def has_position(self, repeat: Expr) -> Expr:
        return self.position(repeat) < self.context.size(self.family.positions)

    def has_row(self, repeat: Expr) -> Expr:
        return te.all(self._number(repeat) < self._count, self.has_position(repeat))

    def body(self) -> Fragment:
        plan = self.plan

        def within(repeat: Expr, item: Expr) -> Expr:
            if self.is_filled:
                return tirx.const(True, "bool")
            return self.element(repeat, item) < self.length

        return Fragment(
            (plan.repeat, plan.items, plan.vector),
            lambda repeat, item: te.all(self.has_row(repeat), within(repeat, item)),
            lambda operand: self.place(operand, self.element, plan.vector),
            within,
        )


def _accumulated(
    tile: SweepTile, total: Operand, node: Expression, loaded: Loaded, known: Known
) -> LocalStage:
    """(item, lane) -> what the thread has added to a sum over all its turns."""
    stages, reduction = tile.stages, Reduction.of(apply("sum", *node.args))
    if node.value:
        loaded = Loaded(tile.row_values(written=True), {})
    term = values.of_element(tile, loaded, tile.context.padding.padded(node.args[0]), known)
    shape, exists = tile.family.sums_shape(total), loaded.fragment.exists
    repeats, items, lanes = loaded.fragment.shape
    if lanes > shape[1]:
        adding = scalars.reducer(reduction)
        (vectors,) = stages.reduce("lanes", (repeats, items), (lanes,), adding, [term])
        term = lambda repeat, item, _: vectors(repeat, item)  # noqa: E731
    adding = scalars.counting_reducer(reduction)

    def terms(item: Expr, lane: Expr, repeat: Expr = 0, further: Expr = 0) -> list[Expr]:
        return [term(repeat, item + further, lane), exists(repeat, item + further).astype("int32")]

    both: list[LocalStage] = [lambda *i, n=n: terms(*i)[n] for n in (0, 1)]
    if repeats * items > shape[0]:
        both[0] = stages.reduce("tile", shape, (repeats, items // shape[0]), adding, both)[0]
    return stages.accumulate("sum", shape, adding, both, starts_early=True)[0]


def _runs_of(bits: int) -> list[tuple[int, int]]:
    """(stride, count) of each run of set bits, the highest first."""
    if not bits:
        return []
    lowest = bits & -bits
    return [*_runs_of(bits & (bits + lowest)), (lowest, ((bits + lowest) & ~bits) // lowest)]


def _over_threads(tile: SweepTile, total: Operand, node: Expression, own: LocalStage) -> LocalStage:
    """The block's sums, in the threads that have none of the folded bits."""
    stages, reduction = tile.stages, Reduction.of(apply("sum", *node.args))
    shape, folded = tile.family.sums_shape(total), tile.family.folded_threads(total)
    in_warp = _runs_of(folded % WARP)

    def shuffled(*i: Expr) -> Expr:
        value = own(*i)
        for stride, count in in_warp:
            value = scalars.across_lanes(reduction, 0, [value], stride, count)
        return value

    of_warp = stages.compute("warp", shape, shuffled)
    if folded < WARP:
        return of_warp
    holders = tile.plan.threads >> (folded % WARP).bit_count()
    memory = stages.view(
        stages.shared("sums", holders * shape[0] * shape[1], node.dtype), node.dtype
    )

    def slot(thread: Expr, item: Expr, lane: Expr) -> Expr:
        for stride, count in in_warp:
            thread = thread // (stride * count) * stride + thread % stride
        return memory((item * shape[1] + lane) * holders + thread)

    def published(*i: Expr) -> tuple[Expr, ...]:
        return slot(stages.thread, *i), of_warp(*i), (stages.thread & folded % WARP).equal(0)

    stages.store("publish", shape, published)
    stages.barrier()
    warps = _runs_of(folded & -WARP)

    def peer(item: Expr, lane: Expr, *which: Expr) -> Expr:
        steps = (index * stride for index, (stride, _) in zip(which, warps, strict=True))
        return slot(sum(steps, stages.thread & ~folded), item, lane)

    counts = [count for _, count in warps]
    return stages.reduce("block", shape, counts, scalars.reducer(reduction), [peer])[0]


def _store(tile: SweepTile, total: Operand, sums: LocalStage) -> None:
    sweep, size, fold = tile.family, tile.context.size, tile.family.foldings[total]
    items, lanes = sweep.sums_shape(total)

    def start(_: Expr, item: Expr) -> Expr:
        at = {digit: stage() for digit, stage in tile.own.items()}
        if not fold.axis:
            dims = tile.workload.reduced_dims
            at |= zip(dims, tile.unravel(tile.element(0, item), dims), strict=True)
            at[dims[-1]] //= fold.run
        if not fold.positions:
            dims = sweep.position_dims
            at |= zip(dims, tile.unravel(tile.position(0), dims), strict=True)
        index = size(0)
        for digit, count in sweep.partial_dims(total).items():
            index = index * size(count) + at.get(digit, 0)
        return size(total.offset) + index

    def exists(_: Expr, item: Expr) -> Expr:
        tests = [(tile.stages.thread & sweep.folded_threads(total)).equal(0)]
        tests += [] if fold.axis else [tile.element(0, item) < tile.length]
        return te.all(*tests, *([] if fold.positions else [tile.has_position(0)]))

    place = Place(total.name, total.dtype, start, min(lanes, 16 // ITEMSIZE[total.dtype]))
    fragment = Fragment((1, items, lanes), exists, lambda _: place)
    access.store(tile.stages, fragment, total, lambda _, *i: sums(*i))


def _prefetch(tile: SweepTile) -> None:
    """The sums leave registers for few warps, whose own loads would not keep the memory busy.
    Where a warp holds several rows, its requests are scattered, and cost more than they gain."""
    if tile.workload.graph.reductions and tile.lanes < WARP:
        return
    following = SweepTile(tile.context, tile.stages, tile.own, ahead=1)
    for operand in tile.workload.early:
        if operand.strides.count(0) <= tile.workload.lead.strides.count(0):
            access.prefetch(tile.stages, following.body(), operand, lambda: True, "L2")


def kernels(context: Context) -> list[Stages]:
    sweep, stages = Sweep(context.workload, context.plan), context.new_kernel()
    graph, totals = context.workload.graph, outputs_of(context.workload, "total")
    stages.resident = sweep.resident_blocks()
    counts = {SHARES: symbol(SHARES), **sweep.digits(looped=False)}
    own = _digits(context, stages, counts, lambda: stages.block)
    with stages.loop(context.size(symbol(TURNS))):
        tile = SweepTile(context, stages, own)
        loaded = core.load(tile, [tile.body()])
        known = core.row_inputs(tile)
        _prefetch(tile)
        # What needs no reduction comes first, so that fewer values are held across the others.
        first = {o: node for o, node in totals.items() if not results_in([node])}
        body = core.with_late(tile, loaded[0])
        sums = {o: _accumulated(tile, o, node, body, known) for o, node in first.items()}
        if graph.reductions:
            known, body = direct.reduced(tile, loaded, known), core.with_late(tile, loaded[0])
        for total in (each for each in totals if each not in first):
            sums[total] = _accumulated(tile, total, totals[total], body, known)
        core.write_rows(tile, known)
        core.write(tile, body, known, "elements")
        if tile.parts > 1:
            stages.effect("cluster_wait", intrinsics.cluster_wait)
        elif graph.reductions and tile.warps > 1 and len(waves(whole(graph))) == 1:
            stages.barrier()  # The next turn overwrites the warps' results.
    for total, node in totals.items():
        _store(tile, total, _over_threads(tile, total, node, sums[total]))
    return [stages]
