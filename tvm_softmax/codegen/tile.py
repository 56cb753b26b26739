"""A workload under a plan: which thread is where. Each family adds which elements it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from ..ops.forms import Expr, Form
from ..planner import plan as geometry
from ..planner.plan import WARP, Plan
from ..workload.sizes import Size, evaluate
from ..workload.workload import Workload
from .access import Fragment, Place
from .stages import Stage, Stages


@dataclass(frozen=True)
class Context:
    """Everything that a family needs to make its kernels."""

    workload: Workload
    plan: Plan
    form: Form
    # The symbolic sizes, and the inputs that are passed by value.
    sizes: Mapping[str, Expr]
    scalars: Mapping[str, Expr]
    index_dtype: str

    def size(self, size: Size) -> Expr:
        value = evaluate(size, self.sizes)
        return tirx.const(value, self.index_dtype) if isinstance(value, int) else value

    def new_kernel(self, index: int = 0) -> Stages:
        blocks = geometry.grids(self.workload, self.plan, self.sizes)[index]
        scalars = [*self.sizes.values(), *self.scalars.values()]
        threads = geometry.block_sizes(self.plan)[index]
        return Stages(blocks, threads, self.plan.cluster, self.index_dtype, scalars)


class Tile:
    """The rows that a block works on. `parts` blocks share them, and `backwards` takes the blocks
    in reverse, so that a second read starts with what the first left in the L2 cache."""

    def __init__(
        self, context: Context, stages: Stages, parts: int, backwards: bool = False
    ) -> None:
        self.context, self.stages, self.parts = context, stages, parts
        self.workload, self.plan = context.workload, context.plan
        self.operands = {operand.name: operand for operand in self.workload.arrays}
        self.length = context.size(self.workload.length)
        # A thread's totals are indexed by (repeat, position lane).
        self.totals_shape = self.plan.repeat, geometry.position_lanes(self.workload, self.plan)
        # How the threads along the axis divide into lanes of one warp, and warps.
        self.lanes = min(self.plan.axis_threads, max(WARP // self.plan.position_threads, 1))
        self.warps = self.plan.axis_threads // self.lanes
        self._block: Stage = lambda: stages.block
        self._step: Stage = lambda: stages.step
        if backwards:
            self._block = self._reversed("block", stages.blocks, self._block)
        self._row_block, self._part = self.divide_blocks()
        # Found once for each row: under a predicate, the divisions would be repeated for each load.
        self.row_starts = {name: self._row_start(name) for name in self.operands}

    def divide_blocks(self) -> tuple[Stage, Stage]:
        """Which rows a block takes, and which part of them."""
        return lambda: self.block // self.parts, lambda: self.block % self.parts

    def divide_block_by(self, divisor: Expr) -> tuple[Stage, Stage]:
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

    def body(self) -> Fragment:
        """The thread's share of the current chunk."""
        raise NotImplementedError

    def edges(self) -> list[Fragment]:
        """Elements that belong to no chunk."""
        return []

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
        # An empty row still takes one step, which starts its totals.
        return te.max(geometry.steps(self.workload, self.plan, self.context.sizes), 1)

    def _reversed(self, name: str, count: Expr, index: Stage) -> Stage:
        # A stage of its own: TVM's simplifier gets the quotient of a negated index wrong.
        return self.stages.compute(name, (), lambda: count - 1 - index())

    @contextmanager
    def loop_backwards(self) -> Iterator[None]:
        forwards = self._step
        with self.stages.loop(self.steps):
            self._step = self._reversed("step", self.steps, forwards)
            yield
        self._step = forwards

    def along_axis(self, item: Expr) -> Expr:
        """Which element or vector of the row `item` is. Blocks take chunks in turn."""
        chunk = self._step() * self.parts + self.part
        return (chunk * self.plan.items + item) * self.plan.axis_threads + self.axis_thread

    def unravel(self, index: Expr, dims: Sequence[int]) -> list[Expr]:
        coordinates = []
        for dim in reversed(dims[1:]):
            extent = self.context.size(self.workload.extents[dim])
            # Indices are never negative, and truncation spares the sign correction.
            coordinates.append(tirx.truncmod(index, extent))
            index = tirx.truncdiv(index, extent)
        return [index, *reversed(coordinates)] if dims else []

    def offset(self, name: str, dims: Sequence[int], coordinates: Sequence[Expr]) -> Expr:
        strides = (self.context.size(self.operands[name].strides[dim]) for dim in dims)
        return sum((c * s for c, s in zip(coordinates, strides, strict=True)), self.context.size(0))

    def _row_start(self, name: str) -> Stage:
        def start(repeat: Expr) -> Expr:
            offset = self.offset(name, self.workload.kept_dims, self.coordinates(repeat))
            return offset + self.operands[name].offset

        return self.stages.compute(f"{name}_start", (self.plan.repeat,), start)

    def place(
        self, name: str, index: Stage, lanes: int, dims: Sequence[int] | None = None
    ) -> Place:
        """Where the element `index(repeat, item)` of a row lies in global memory."""
        operand = self.operands[name]
        axis = self.workload.reduced_dims if dims is None else dims

        def start(repeat: Expr, item: Expr) -> Expr:
            within = self.offset(name, axis, self.unravel(index(repeat, item), axis))
            return self.row_starts[name](repeat) + within

        width = min(lanes, geometry.access_width(self.workload, self.plan, operand))
        return Place(name, operand.dtype, start, width, self.context.size(operand.strides[-1]))

    def row_results(self) -> Fragment:
        """One element for each row, which its first thread writes."""
        repeat, lanes = self.totals_shape

        def exists(repeat: Expr, _: Any) -> Expr:
            return te.all(self.has_row(repeat), self.axis_thread.equal(0), self.part.equal(0))

        def place(name: str) -> Place:
            whole = self.place(name, lambda *_: 0, lanes)
            return whole._replace(start=lambda repeat, _: self.row_starts[name](repeat))

        return Fragment((repeat, 1, lanes), exists, place)
