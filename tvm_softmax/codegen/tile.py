"""A workload under a plan: which thread is where. Each family adds which elements it takes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from tvm import te

from ..cuda.launch import WARP
from ..graph.expressions import Expression
from ..graph.padding import Padding
from ..graph.sizes import Size, evaluate
from ..graph.workload import Operand, Workload
from ..ops.compat import Expr, tirx
from ..plan import geometry
from ..plan.families import Family, family_of
from ..plan.plan import WORKSPACE, Plan
from ..support.dtypes import ITEMSIZE, register_dtype
from .access import Fragment, Place
from .stages import LocalStage, Stages

Reach = Literal["thread", "warp", "block"]
_MOST_WEIGHTED_ITEMS = 4


def unraveled(index: Expr, divisors: Sequence[Expr]) -> list[Expr]:
    """The compiler cannot see that an index is never negative. So this rounds as the instruction
    does, with no correction: a shift floors, and a division truncates."""
    if not divisors:
        return [index]
    *outer, last = divisors
    if isinstance(last, tirx.IntImm) and last.value.bit_count() == 1:
        return [*unraveled(tirx.floordiv(index, last), outer), tirx.floormod(index, last)]
    return [*unraveled(tirx.truncdiv(index, last), outer), tirx.truncmod(index, last)]


@dataclass(frozen=True)
class Context:
    """Everything that a family needs to make its kernels."""

    workload: Workload
    plan: Plan
    # The symbolic sizes, and the inputs that are passed by value.
    sizes: Mapping[str, Expr]
    scalars: Mapping[str, Expr]
    index_dtype: str
    padding: Padding
    # Of a row of the graph, even in a kernel that takes whole slices as its rows.
    length: Size
    # What `sizes` are made from.
    variables: Sequence[Expr]
    # Whether TVM compiles it, with its own options and with every pointer `__restrict__`.
    in_model: bool = False

    @property
    def family(self) -> Family:
        return family_of(self.workload, self.plan)

    def size(self, size: Size) -> Expr:
        value = evaluate(size, self.sizes)
        return tirx.const(value, self.index_dtype) if isinstance(value, int) else value

    def new_kernel(self, index: int = 0) -> Stages:
        blocks, threads = self.family.kernels(self.sizes)[index]
        scalars = [*self.variables, *self.scalars.values()]
        return Stages(blocks, threads, self.plan.cluster, self.index_dtype, scalars)


class Tile:
    """The rows that a block works on. `parts` blocks share them, and `backwards` takes the blocks
    in reverse, so that a second read starts with what the first left in the L2 cache."""

    def __init__(
        self, context: Context, stages: Stages, parts: int, backwards: bool = False
    ) -> None:
        self.context, self.stages, self.parts = context, stages, parts
        self.workload, self.plan, self.family = context.workload, context.plan, context.family
        self.length = context.size(self.workload.length)
        # A thread's reduction results are indexed by (repeat, position lane).
        self.results_shape = self.plan.repeat, self.family.position_lanes
        # How the threads along the axis divide into lanes of one warp, and warps.
        self.lanes = min(self.plan.axis_threads, max(WARP // self.plan.position_threads, 1))
        self.warps = self.plan.axis_threads // self.lanes
        # The stages that hold values of rows, so that each is made once.
        self.held: dict[Hashable, LocalStage] = {}
        self._block: LocalStage = lambda: stages.block
        self._step: LocalStage = lambda: stages.step
        if backwards:
            self._block = self._reversed("block", stages.blocks, self._block)
        self._row_block, self._part = self.divide_blocks()
        # Found once for each row: under a predicate, the divisions would be repeated for each load.
        self.row_starts = {
            o: self._row_start(o)
            for o in self.workload.operands
            if o.role not in ("scalar", "table", "total")
        }

    # Values of elements that are the same in all of a thread's rows.
    common: Sequence[Expression] = ()
    # How far each step of a loop is reduced, before it joins the earlier steps.
    steps_reach: Reach = "thread"

    def divide_blocks(self) -> tuple[LocalStage, LocalStage]:
        """Which rows a block takes, and which part of them."""
        return lambda: self.block // self.parts, lambda: self.block % self.parts

    def divide_block_by(self, divisor: Expr) -> tuple[LocalStage, LocalStage]:
        """Quotient and remainder, as stages so that no load repeats the division."""
        divisor = self.context.size(0) + divisor
        return (
            self.stages.compute("quotient", (), lambda: tirx.truncdiv(self.block, divisor)),
            self.stages.compute("remainder", (), lambda: tirx.truncmod(self.block, divisor)),
        )

    def coordinates(self, repeat: Expr) -> list[Expr]:
        """The index of a row along each kept dimension."""
        raise NotImplementedError

    def has_row(self, repeat: Expr) -> Expr:
        raise NotImplementedError

    def leads_row(self, repeat: Expr) -> Expr:
        return te.all(self.has_row(repeat), self.axis_thread.equal(0))

    def row_number(self, repeat: Expr) -> Expr:
        row = self.context.size(0)
        for dim, coordinate in zip(self.workload.kept_dims, self.coordinates(repeat), strict=True):
            row = row * self.context.size(self.workload.extents[dim]) + coordinate
        return row

    def body(self) -> Fragment:
        """The thread's share of the current chunk."""
        raise NotImplementedError

    def chunk(self) -> list[Fragment]:
        return [self.body()]

    def edges(self) -> list[Fragment]:
        """Elements that belong to no chunk."""
        return []

    @property
    def axis_dims(self) -> list[int]:
        return self.workload.reduced_dims

    @property
    def is_filled(self) -> bool:
        """Whether a row is known to be whole chunks, as many for each of its blocks."""
        length = self.workload.length
        return isinstance(length, int) and 0 == length % (self.family.chunk * self.parts) < length

    @property
    def writes_in_turn(self) -> bool:
        """That gains where weights come in after a row's results, except in a held spatial tile.
        All of them are then loaded first, so they must take few registers."""
        workload, plan = self.workload, self.plan
        if workload.kind != "normalize" or not workload.late or plan.packed:
            return False
        are_shared = not any(each.strides[workload.reduced_dims[-1]] for each in workload.late)
        are_few = plan.items <= _MOST_WEIGHTED_ITEMS and not geometry.is_peeled(workload, plan)
        # A model's build sinks the last weights' loads into a branch, where they are a second wait.
        gains = are_shared or (are_few and not self.context.in_model)
        return gains and (plan.streamed or not workload.is_spatial)

    @property
    def block(self) -> Expr:
        return self._block()

    @property
    def row_block(self) -> Expr:
        return self._row_block()

    @property
    def part(self) -> Expr:
        return self._part()

    @property
    def group(self) -> Expr:
        return self.stages.thread // (self.plan.axis_threads * self.plan.position_threads)

    @property
    def axis_thread(self) -> Expr:
        return self.stages.thread // self.plan.position_threads % self.plan.axis_threads

    @property
    def position_thread(self) -> Expr:
        return self.stages.thread % self.plan.position_threads

    @property
    def steps(self) -> Expr:
        # An empty row still takes one step, which starts its reductions.
        return te.max(self.family.steps(self.context.sizes), 1)

    def _reversed(self, name: str, count: Expr, index: LocalStage) -> LocalStage:
        # A stage of its own: TVM's simplifier gets the quotient of a negated index wrong.
        return self.stages.compute(name, (), lambda: count - 1 - index())

    @contextmanager
    def loop_backwards(self) -> Iterator[None]:
        forwards = self._step
        with self.stages.loop(self.steps):
            self._step = self._reversed("step", self.steps, forwards)
            yield
        self._step = forwards

    @property
    def chunk_number(self) -> Expr:
        """Blocks take chunks in turn."""
        return self._step() * self.parts + self.part

    def along_axis(self, item: Expr) -> Expr:
        """Which element or vector of the row `item` is."""
        first = self.chunk_number * self.plan.items
        return (first + item) * self.plan.axis_threads + self.axis_thread

    def unravel(self, index: Expr, dims: Sequence[int]) -> list[Expr]:
        # TVM refuses to divide by 0, even where no thread would.
        extents = [self.context.size(self.workload.extents[dim]) for dim in dims[1:]]
        divisors = [n + 1 if isinstance(n, tirx.IntImm) and not n.value else n for n in extents]
        return unraveled(index, divisors) if dims else []

    def along_dims(self, index: LocalStage, dims: Sequence[int]) -> LocalStage:
        return lambda repeat, item: self.unravel(index(repeat, item), dims)

    def offset(self, operand: Operand, dims: Sequence[int], coordinates: Sequence[Expr]) -> Expr:
        strides = (self.context.size(operand.strides[dim]) for dim in dims)
        if operand.repeats > 1 and dims[-1] == len(operand.strides) - 1:
            coordinates = [
                *coordinates[:-1],
                tirx.truncdiv(self.context.size(0) + coordinates[-1], operand.repeats),
            ]
        return sum((c * s for c, s in zip(coordinates, strides, strict=True)), self.context.size(0))

    def _row_start(self, operand: Operand) -> LocalStage:
        def start(repeat: Expr) -> Expr:
            offset = self.offset(operand, self.workload.kept_dims, self.coordinates(repeat))
            return offset + evaluate(operand.offset, self.context.sizes)

        return self.stages.compute(f"{operand.name}_start", (self.plan.repeat,), start)

    def place(self, operand: Operand, index: LocalStage, lanes: int) -> Place:
        """Where the element `index(repeat, item)` of a row lies in global memory."""
        dims = self.axis_dims
        coordinates = self.along_dims(index, dims)
        is_even = operand.repeats == 1 and self.workload.steps_evenly(operand, dims)

        def start(repeat: Expr, item: Expr) -> Expr:
            # Where it has no gaps, its loads need not wait for the divisions.
            within = (
                self.offset(operand, dims[-1:], [index(repeat, item)])
                if is_even
                else self.offset(operand, dims, coordinates(repeat, item))
            )
            return self.row_starts[operand](repeat) + within

        def lanes_left(repeat: Expr, item: Expr) -> Expr:
            along = (
                self.coordinates(repeat) if operand.role == "rows" else coordinates(repeat, item)
            )[-1]
            return operand.repeats - tirx.truncmod(along, operand.repeats).astype("int32")

        width = min(lanes, geometry.access_width(self.workload, self.plan, operand))
        stride = self.context.size(operand.strides[-1])
        steps = lanes_left if operand.repeats > 1 else None
        return Place(operand.name, operand.dtype, start, width, stride, lanes_left=steps)

    def row_values(self, written: bool) -> Fragment:
        """One element for each row, which all its threads read and its first thread writes."""
        repeat, lanes = self.results_shape

        def exists(repeat: Expr, _: Expr) -> Expr:
            is_first = [self.axis_thread.equal(0), self.part.equal(0)] if written else []
            return te.all(self.has_row(repeat), *is_first)

        def place(operand: Operand) -> Place:
            whole = self.place(operand, lambda *_: 0, lanes)
            return whole._replace(start=lambda repeat, _: self.row_starts[operand](repeat))

        return Fragment((repeat, 1, lanes), exists, place)

    def in_workspace(self, dtype: str, slot: Expr) -> Expr:
        dtype = register_dtype(dtype)
        each = ITEMSIZE[geometry.workspace_dtype(self.workload)] // ITEMSIZE[dtype]
        return self.stages.view(WORKSPACE, dtype)(slot * each)
