"""The axis is innermost: part of a warp, up to a block, takes each row in 16-byte vectors.

Where a row starts or ends off a vector boundary, those few elements are peeled off and go singly.
"""

from __future__ import annotations

from tvm import te

from ...graph.sizes import ceil_div
from ...graph.workload import Operand
from ...ops.compat import Expr
from ...plan import addressing, geometry
from ..access import Fragment, Place
from ..tile import Tile


class RowTile(Tile):
    def _row(self, repeat: Expr) -> Expr:
        return (self.row_block * self.plan.repeat + repeat) * self.plan.groups + self.group

    def coordinates(self, repeat: Expr) -> list[Expr]:
        return self.unravel(self._row(repeat), self.workload.kept_dims)

    def has_row(self, repeat: Expr) -> Expr:
        return self._row(repeat) < self.context.size(self.workload.rows)

    def _head(self, repeat: Expr) -> Expr:
        """How far the row's first whole vector is from its start."""
        anchor = addressing.anchor(self.workload)
        # Where every input is gathered, the anchor is a stand-in with no address.
        is_contiguous = anchor in self.row_starts and anchor.strides[-1] == 1
        if not geometry.is_peeled(self.workload, self.plan) or not is_contiguous:
            return self.context.size(0)
        return -self.row_starts[anchor](repeat) & (self.plan.vector - 1)

    def _vectors(self, repeat: Expr) -> Expr:
        return (self.length - self._head(repeat)) // self.plan.vector

    def whole_items(self) -> int:
        """How many items every thread is known to have."""
        plan, length = self.plan, self.workload.length
        if plan.streamed or self.parts > 1 or not isinstance(length, int):
            return 0
        vectors = length // plan.vector - geometry.is_peeled(self.workload, plan)
        return vectors // plan.axis_threads

    def body(self) -> Fragment:
        plan, whole = self.plan, self.whole_items()

        def within(repeat: Expr, item: Expr) -> Expr:
            inside = self.along_axis(item) < self._vectors(repeat)
            # The assembler does not know the largest thread index, and would test every item.
            return te.any(item < whole, inside) if 0 < whole < plan.items else inside

        def index(repeat: Expr, item: Expr) -> Expr:
            return self._head(repeat) + self.along_axis(item) * plan.vector

        def place(operand: Operand) -> Place:
            # A weight's loads differ only in their predicates, which the compiler does not merge.
            varies = any(operand.strides[dim] for dim in self.workload.kept_dims)
            is_shared = not (varies or geometry.is_peeled(self.workload, plan))
            return self.place(operand, index, plan.vector)._replace(is_shared=is_shared)

        return Fragment(
            (plan.repeat, plan.items, plan.vector),
            lambda repeat, item: te.all(self.has_row(repeat), within(repeat, item)),
            place,
            within,
        )

    def edges(self) -> list[Fragment]:
        if not geometry.is_peeled(self.workload, self.plan):
            return []
        vector = self.plan.vector

        def index(repeat: Expr, item: Expr) -> Expr:
            """The head's elements come first, then the tail's."""
            slot = item * self.plan.axis_threads + self.axis_thread
            body = te.max(self._vectors(repeat), 0) * vector
            return slot + te.if_then_else(slot < self._head(repeat), self.context.size(0), body)

        def exists(repeat: Expr, item: Expr) -> Expr:
            inside = index(repeat, item) < self.length
            return te.all(self.has_row(repeat), self.part.equal(0), inside)

        shape = self.plan.repeat, ceil_div(2 * (vector - 1), self.plan.axis_threads), 1
        return [Fragment(shape, exists, lambda operand: self.place(operand, index, 1))]
