"""The axis is not innermost: threads and vectors lie over neighbouring positions."""

from __future__ import annotations

from tvm import te

from ...graph.sizes import evaluate, product
from ...graph.workload import Operand
from ...ops.compat import Expr, tirx
from ...plan.families import Direct
from .. import intrinsics
from ..access import Fragment, Place
from ..stages import LocalStage, Stages
from ..tile import Context, Tile


class SpatialTile(Tile):
    family: Direct

    def __init__(
        self, context: Context, stages: Stages, parts: int, backwards: bool = False
    ) -> None:
        super().__init__(context, stages, parts, backwards)
        self._has_row = stages.compute("has_row", (self.plan.repeat,), self._is_inside)

    def divide_blocks(self) -> tuple[LocalStage, LocalStage]:
        if self.parts == self.plan.cluster:
            return super().divide_blocks()
        # Blocks that start together take neighbouring positions, which share cache lines.
        row_blocks = self.family.row_blocks(self.context.sizes)
        part, row_block = self.divide_block_by(row_blocks)
        return row_block, part

    def outer_and_position(self, repeat: Expr) -> tuple[Expr, Expr]:
        plan = self.plan
        tiles = self.family.position_tiles(self.context.sizes)
        group = self.row_block * plan.groups + self.group
        if self.family.wraps:
            inner = self.context.size(evaluate(self.workload.extents[-1], {}) // plan.vector)
            vector = (group * plan.repeat + repeat) * plan.position_threads + self.position_thread
            return tirx.truncdiv(vector, inner), tirx.truncmod(vector, inner) * plan.vector
        run = tirx.truncmod(group, tiles) * plan.repeat + repeat
        vector = run * (self.family.run // plan.vector)
        return tirx.truncdiv(group, tiles), (vector + self.position_thread) * plan.vector

    def _is_inside(self, repeat: Expr) -> Expr:
        *outer, inner = (self.workload.extents[dim] for dim in self.workload.kept_dims)
        index, position = self.outer_and_position(repeat)
        inside = te.all(
            index < self.context.size(product(outer)), position < self.context.size(inner)
        )
        if self.plan.repeat > 1 and not self.workload.symbols:
            # With no test around the stores, the assembler finishes one repeat before it loads the
            # next. Neighbouring sectors then move far apart in time, which can add 60%.
            inside = te.all(inside, intrinsics.true_at_run_time())
        return inside.astype("int32")

    def coordinates(self, repeat: Expr) -> list[Expr]:
        outer, position = self.outer_and_position(repeat)
        return [*self.unravel(outer, self.workload.kept_dims[:-1]), position]

    def has_row(self, repeat: Expr) -> Expr:
        return self._has_row(repeat) > 0

    def _is_on_axis(self, _: Expr, item: Expr) -> Expr:
        inside, length = self.along_axis(item) < self.length, self.workload.length
        # Elsewhere a call takes the length as an argument, and would round otherwise than a build.
        if self.plan.interleaved and self.is_filled:
            return tirx.const(True, "bool")
        if self.plan.streamed or self.parts > 1 or not isinstance(length, int):
            return inside
        # Relieved of the tests, the assembler stores one repeat before it loads the other, which
        # costs a softmax up to 13%.
        if self.plan.repeat <= 2 and self.workload.stored and not self.workload.late:
            return inside
        # It does not know the largest thread index, and runs out of predicates to test every item.
        whole, rest = divmod(length, self.plan.axis_threads)
        return te.any(item < whole, inside) if rest else inside

    def body(self) -> Fragment:
        plan = self.plan

        def place(operand: Operand) -> Place:
            found = self.place(operand, lambda _, item: self.along_axis(item), plan.vector)
            # A weight's loads differ only in their predicates, which the compiler does not merge.
            dims = self.workload.kept_dims if self.family.wraps else [-1]
            return found._replace(is_shared=not any(operand.strides[dim] for dim in dims))

        return Fragment(
            (plan.repeat, plan.items, plan.vector),
            lambda repeat, item: te.all(self.has_row(repeat), self._is_on_axis(repeat, item)),
            place,
            self._is_on_axis,
        )
