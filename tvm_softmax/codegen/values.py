"""The values of a row graph in a thread: for its rows, and for the elements that it has loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..graph.expressions import Expression, rewrite, walk
from ..graph.rewrites import as_computed, with_wrapping
from ..ops.compat import Expr
from . import intrinsics, scalars
from .access import Fragment, Held
from .stages import LocalStage
from .tile import Tile

# What a thread holds for its rows. The stages are indexed by (repeat, position lane).
Known = dict[Expression, LocalStage]


class Loaded(NamedTuple):
    """A fragment in registers, by each input's place. Its indices are (repeat, item, lane)."""

    fragment: Fragment
    inputs: Mapping[int, Held]
    # Values that have been computed already.
    shared: Mapping[Expression, LocalStage] = {}


def _uniform(tile: Tile, node: Expression) -> Expr:
    """What is the same in every thread."""
    context = tile.context
    if node.op in ("length", "size"):
        return context.size(context.length if node.op == "length" else node.value)
    operand = tile.workload.inputs[node.value]
    if node.op == "scalar":
        return context.scalars[operand.name]
    bits = (
        "uint8" if operand.itemsize == 1 else "uint16" if operand.itemsize == 2 else operand.dtype
    )
    return intrinsics.address_of(tile.stages.view(operand.name, bits)(operand.offset))


def _for_cuda(tile: Tile, value: Expression, known: Known) -> Expression:
    """Gives each gather its table as an argument, and the type that is stored there."""
    indices = [place for place, each in enumerate(tile.workload.inputs) if each.role == "index"]
    value = with_wrapping(value, indices, known)

    def rule(node: Expression) -> Expression:
        is_inverse = (node.op, node.dtype) == ("div", "float32") and node.args[0].equals(1)
        if is_inverse and node.args[1].op == "length" and not isinstance(tile.context.length, int):
            return Expression("inverse_count", node.dtype, node.args[1:])
        if node.op != "gather":
            return node
        table = Expression("table", "handle", (), node.value)
        stored = tile.workload.inputs[node.value].dtype
        return Expression(node.op, node.dtype, (table, *node.args), stored)

    return rewrite([value], rule, stop=known.__contains__)[0]


def of_row(tile: Tile, value: Expression, known: Known) -> LocalStage:
    """It is computed anew for each use."""
    value = _for_cuda(tile, value, known)
    return lambda *i: scalars.computed(
        value, lambda node: known[node](*i) if node in known else _uniform(tile, node), known
    )


def held_for_row(tile: Tile, value: Expression, known: Known) -> LocalStage:
    if value in known:
        return known[value]
    # What it is made from differs between a part of a row and the whole.
    sources = (known[node] for node in walk([value], known.__contains__) if node in known)
    key = value, tile.stages.open_loop, *sources
    if key not in tile.held:
        tile.held[key] = tile.stages.compute("row", tile.results_shape, of_row(tile, value, known))
    return tile.held[key]


def of_element(tile: Tile, loaded: Loaded, value: Expression, known: Known) -> LocalStage:
    """What depends on the row alone is computed first, once."""
    if tile.workload.kind != "map":
        value = as_computed(value)
    nodes = walk([value], lambda node: not node.varies or node in loaded.shared)
    rows = {n: held_for_row(tile, n, known) for n in nodes if not n.varies and n.op != "constant"}
    given = {**rows, **loaded.shared}
    value = _for_cuda(tile, value, given)
    has_positions = tile.results_shape[1] > 1

    def at(repeat: Expr, item: Expr, lane: Expr) -> Expr:
        def leaf(node: Expression) -> Expr:
            if node in rows:
                return rows[node](repeat, lane if has_positions else 0)
            if node in loaded.shared:
                return loaded.shared[node](repeat, item, lane)
            if node.op == "exists":
                return loaded.fragment.in_row(repeat, item)
            if node.op == "load":
                return loaded.inputs[node.value](repeat, item, lane)
            return _uniform(tile, node)

        return scalars.computed(value, leaf, given)

    return at
