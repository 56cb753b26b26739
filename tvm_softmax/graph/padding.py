"""What the threads past a row's end add to its reductions: nothing.

Every term is masked to its identity, unless it can be shown to equal it there already. A load past
the end reads a filler for free, so fillers are chosen to show that as often as possible.
"""

from __future__ import annotations

import math

from .expressions import Expression, apply, constant, extreme, is_reduction, rewrite
from .merge_rules import exponential_in, is_clamped
from .rewrites import folded
from .row_graph import Reduction
from .workload import Workload

EXISTS = Expression("exists", "bool")


class Padding:
    def __init__(self, workload: Workload) -> None:
        graph, inputs = workload.graph, workload.inputs
        arrays = {place for place, operand in enumerate(inputs) if operand in workload.loaded}
        loads = (node for node in graph.nodes if node.op == "load" and node.value in arrays)
        self.fillers = {load: constant(0, load.dtype) for load in loads}
        # Values that a select pads once, for all the terms that are made from them.
        self._selected: dict[Expression, Expression] = {}
        for reduction in graph.reductions:
            result, term = reduction.results[0], reduction.terms[0]
            if result.op in ("max", "min"):
                self._pad(term, reduction.identities[0])
            elif found := exponential_in(term):
                self._pad(found.logit, extreme(term.dtype, -1))

    def _pad(self, value: Expression, wanted: Expression) -> None:
        if value.varies and value.dtype.startswith("float") and self._past_end(value) is not wanted:
            (self.fillers if value in self.fillers else self._selected)[value] = wanted

    def _past_end(self, value: Expression) -> Expression:
        def rule(node: Expression) -> Expression:
            is_lowest = node.op == "sub" and node.args[0].equals(-math.inf)
            return node.args[0] if is_lowest and is_clamped(node.args[1]) else folded(node)

        return rewrite([value], rule, self.fillers | self._selected, is_reduction)[0]

    def padded(self, value: Expression) -> Expression:
        """`value` as every use must compute it, for the compiler to share its work."""
        made: dict[Expression, Expression] = {}
        for node, filler in self._selected.items():
            made[node] = apply(
                "select", EXISTS, *rewrite([node], given=made, stop=is_reduction), filler
            )
        return rewrite([value], given=made, stop=is_reduction)[0]

    def needs_mask(self, reduction: Reduction) -> bool:
        return tuple(map(self._past_end, reduction.terms)) != reduction.identities
