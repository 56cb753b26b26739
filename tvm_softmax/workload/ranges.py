"""The values that integer expressions can take, which settles most tests around a gather."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .expressions import Expression, constant, rewrite
from .graph import RowGraph

Range = tuple[int, int]
_MONOTONE = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "min_number": min,
    "max_number": max,
}


def _range(node: Expression, args: list[Range]) -> Range:
    whole = int(np.iinfo(node.dtype).min), int(np.iinfo(node.dtype).max)
    ends: list[int] = [*whole]
    if node.op == "constant":
        ends = [node.value]
    elif node.op == "cast" and args:
        ends = [*args[0]]
    elif node.op in _MONOTONE:
        ends = [_MONOTONE[node.op](a, b) for a in args[0] for b in args[1]]  # type: ignore[operator]
    return (min(ends), max(ends)) if whole[0] <= min(ends) and max(ends) <= whole[1] else whole


def with_settled_tests(graph: RowGraph, given: Mapping[Expression, Range]) -> RowGraph:
    """Drops the comparisons that always hold, where `given` has the ranges of some indices."""
    ranges, true = dict(given), constant(True, "bool")

    def rule(node: Expression) -> Expression:
        args = [ranges[arg] for arg in node.args if arg in ranges]
        if "int" in node.dtype and node not in ranges:
            ranges[node] = _range(node, args)
        if node.op in ("lt", "ge") and len(args) == 2:
            (low, high), (least, most) = args
            return true if (high < least if node.op == "lt" else low >= most) else node
        if node.op == "and" and true in node.args:
            return node.args[node.args[0] is true]
        return node

    return RowGraph(tuple(rewrite(graph.outputs, rule)), graph.per_row)
