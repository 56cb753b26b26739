"""How a row is reduced in parts: by the blocks of a cluster, the steps of a loop, or two kernels.

A reduction that needs an earlier result waits for the next *round*, which is another exchange or
another read of the row. A few rewrites save that round. Nothing else is merged.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .expressions import (
    Expression,
    apply,
    results_in,
    rewrite,
)
from .merge_rules import (
    MERGE_RULES,
    Rewrite,
    exponential_in,
    in_part,
    of_part,
)
from .row_graph import Reduction, RowGraph, sides


class Round(NamedTuple):
    # Each after those that it uses. Over a part, they use the results of that part.
    reductions: tuple[Reduction, ...]
    # What a part adds to a result, where that is not just its own. "part" nodes hold its results.
    merges: Mapping[Expression, Expression]
    # The graph's own results, from those of the whole row.
    finals: Mapping[Expression, Expression]

    @property
    def results(self) -> list[Expression]:
        return [result for each in self.reductions for result in each.results]

    @property
    def identities(self) -> dict[Expression, Expression]:
        starts = (identity for each in self.reductions for identity in each.identities)
        return dict(zip(self.results, starts, strict=True))

    def merge(self, result: Expression) -> Expression:
        return self.merges.get(result) or of_part(result)


def whole(graph: RowGraph) -> Round:
    """For a row that one block holds: every reduction as written, one after another."""
    results = [result for each in graph.reductions for result in each.results]
    return Round(graph.reductions, {}, {result: result for result in results})


def _joins(found: Rewrite, needed: Sequence[Expression], number: Mapping[Expression, int]) -> bool:
    place, own = number[found.partner], (found.partner, found.beside)
    return all(number[n] == place if n in own else number[n] < place for n in needed)


@lru_cache(maxsize=1024)
def rounds(graph: RowGraph) -> tuple[Round, ...]:
    made: list[tuple[dict[Reduction, None], Any, Any]] = []
    number: dict[Expression, int] = {}
    for reduction in graph.reductions:
        first, needed = reduction.results[0], results_in(reduction.terms)
        place = max((number[each] + 1 for each in needed), default=0)
        rewrites = filter(None, (find(first) for find in MERGE_RULES))
        if found := next((each for each in rewrites if _joins(each, needed, number)), None):
            place = number[found.partner]
        if place == len(made):
            made.append(({}, {}, {}))
        reductions, merges, finals = made[place]
        if found:
            reductions |= dict.fromkeys(map(Reduction.of, found.merges))
            merges |= found.merges
            finals[first] = found.final
        else:
            reductions[reduction] = None
            finals |= {result: result for result in reduction.results}
        number |= dict.fromkeys(reduction.results, place)
    return tuple(Round(tuple(reductions), *rest) for reductions, *rest in made)


def partial_results(graph: RowGraph) -> list[Expression]:
    """What a part of a row leaves, over all rounds."""
    return [result for each in rounds(graph) for result in each.results]


def waves(round: Round) -> list[list[Reduction]]:
    """The round's reductions in groups, of which each needs only the groups before it."""
    depth: dict[Expression, int] = {}
    for each in round.reductions:
        needed = (depth[result] + 1 for result in results_in(each.terms) if result in depth)
        depth |= dict.fromkeys(each.results, max(needed, default=0))
    count = max(depth.values()) + 1
    return [
        [each for each in round.reductions if depth[each.results[0]] == n] for n in range(count)
    ]


def as_one(round: Round) -> Reduction:
    """The merging of two parts as one reducer over all the round's results."""
    results, merged = round.results, dict[Expression, Expression]()
    for reduction in round.reductions:
        given: dict[Expression, Expression] = {}
        for side in (0, 1):
            parts = {of_part(each): sides(n, each.dtype)[side] for n, each in enumerate(results)}
            terms = rewrite(map(round.merge, reduction.results), given=merged | parts)
            given |= {sides(n, term.dtype)[side]: term for n, term in enumerate(terms)}
        merged |= zip(reduction.results, rewrite(reduction.combiners, given=given), strict=True)
    return Reduction(tuple(results), (), tuple(round.identities.values()), tuple(merged.values()))


def with_kept_exponentials(graph: RowGraph, value: Expression) -> Expression:
    """Shifts by the part's own maximum and rescales by a factor for the row, so that a block can
    reuse the exponentials that it has summed."""
    summed = [exponential_in(each.terms[0]) for r in rounds(graph) for each in r.reductions]

    def rule(node: Expression) -> Expression:
        found = exponential_in(node) if node.op == "mul" else None
        if found is None or found not in summed or node.args[1].varies:
            return node
        own = in_part(found.shift)
        factor = apply("mul", node.args[1], apply(found.value.op, apply("sub", own, found.shift)))
        return apply("mul", apply(found.value.op, apply("sub", found.logit, own)), factor)

    return rewrite([value], rule, stop=lambda node: not node.varies)[0]
