"""How a row is reduced in parts: by the blocks of a cluster, the steps of a loop, or two kernels.

A reduction that needs an earlier result waits for the next *round*, which is another exchange or
another read of the row. A few rewrites save that round. Nothing else is merged.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .expressions import (
    Expression,
    apply,
    constant,
    extreme,
    holds,
    is_reduction,
    results_in,
    rewrite,
    walk,
)
from .moments import as_moments, first_moment
from .rewrites import approximate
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


class Exponential(NamedTuple):
    """`value` is exp(logit - shift), and `shift` is the maximum `peak`, perhaps kept finite."""

    value: Expression
    logit: Expression
    shift: Expression
    peak: Expression


class _Rewrite(NamedTuple):
    # The result whose round it joins.
    partner: Expression
    # What it reduces instead, each with what a part adds to it.
    merges: Mapping[Expression, Expression]
    final: Expression
    # Another result that must be of that round.
    beside: Expression | None = None


def of_part(result: Expression) -> Expression:
    # By identity, so that no walk enters the reduction.
    return Expression("part", result.dtype, (), id(result))


def _in_part(value: Expression) -> Expression:
    return rewrite([value], given={each: of_part(each) for each in results_in([value])})[0]


def _largest(dtype: str, sign: int) -> Expression:
    return constant(sign * np.finfo(dtype).max, dtype)


def is_clamped(shift: Expression) -> bool:
    """Whether it is a reduction's result that is kept above -inf, and is otherwise as it was."""
    if shift.op == "min_number" and shift.args[1] is _largest(shift.dtype, 1):
        shift = shift.args[0]
    lowest = shift.op == "max_number" and shift.args[1] is _largest(shift.dtype, -1)
    return lowest and is_reduction(shift.args[0])


def _bounds(term: Expression, logit: Expression) -> bool:
    """Whether the maximum of `term` is that of `logit`, but for -inf."""
    if term.op == logit.op == "select" and term.args[::2] == logit.args[::2]:
        term, logit = term.args[1], logit.args[1]
    return term is logit or term is apply("max_number", logit, _largest(logit.dtype, -1))


def exponential_in(value: Expression) -> Exponential | None:
    """The exponential that `value` is, or that it multiplies."""
    for each in value.args if value.op == "mul" else (value,):
        if each.op in ("exp", "fast_exp") and each.args[0].op == "sub":
            logit, shift = each.args[0].args
            if shift.op == "max" or is_clamped(shift):
                (peak,) = results_in([shift])
                if peak.op == "max" and _bounds(peak.args[0], logit):
                    return Exponential(each, logit, shift, peak)
    return None


def _online_sum(total: Expression) -> _Rewrite | None:
    """sum(exp(x - max)): a part's sum is rescaled from its own maximum to the row's."""
    term, dtype = total.args[0], total.dtype
    found = exponential_in(term.args[2] if term.op == "select" else term)
    if total.op != "sum" or found is None:
        return None
    is_moment = term in (first_moment(found.value, True), first_moment(found.value, False))
    # One factor rescales the sum only if the exponential is in each term once: not in e * e.
    others = [*term.args] if term.op == "mul" else [found.value]
    others.remove(found.value)
    if not is_moment and (term.op == "select" or found.peak in results_in(others)):
        return None
    # A part of nothing but -inf must sum to 0, not to NaN.
    is_bare, zero = found.shift is found.peak, constant(0, dtype)
    shift = apply("max_number", found.peak, _largest(dtype, -1)) if is_bare else found.shift
    difference = apply("sub", found.logit, shift)
    result = apply("sum", *rewrite([term], given={found.value.args[0]: difference}))
    factor = apply(found.value.op, apply("sub", _in_part(shift), shift))
    merges = {result: apply("mul", of_part(result), factor)}
    if is_moment:  # Each x - max also grows by the distance between the two maxima.
        plain = apply("sum", apply(found.value.op, difference))
        moved = apply("fma", first_moment(factor, True), of_part(plain), merges[result])
        merges = {plain: apply("mul", of_part(plain), factor), result: moved}
    has_elements = holds("gt", Expression("length", dtype), zero)
    is_lost = apply("and", holds("eq", found.peak, extreme(dtype, -1)), has_elements)
    final = apply("select", is_lost, constant(np.nan, dtype), result) if is_bare else result
    return _Rewrite(found.peak, merges, final)


def _below_peak(total: Expression) -> _Rewrite | None:
    """sum(exp(x - max)) over x < max. A part with a lower maximum adds its whole sum."""
    term = total.args[0]
    found = (total.op, term.op) == ("sum", "select") and exponential_in(term.args[1])
    if not found or not is_clamped(found.shift):
        return None
    zero, plain = constant(0, total.dtype), apply("sum", found.value)
    own = _online_sum(plain)
    if not own or term.args != (holds("lt", found.value.args[0], zero), found.value, zero):
        return None
    is_lower = holds("lt", _in_part(found.shift), found.shift)
    added = apply("select", is_lower, own.merges[plain], of_part(total))
    return _Rewrite(found.peak, {**own.merges, total: added}, total)


@lru_cache(maxsize=1024)
def with_plain_logarithms(graph: RowGraph) -> RowGraph:
    """With log_softmax for fine_log_softmax. They share records and error bounds."""

    def rule(node: Expression) -> Expression:
        is_log = node.op == "select" and node.args[2].op.endswith("log")
        return node.args[2] if is_log and any(map(_below_peak, results_in([node]))) else node

    return RowGraph(tuple(rewrite(graph.outputs, rule)), graph.per_row)


def _cross_moment(total: Expression) -> _Rewrite | None:
    """sum(e * d'), where d' is the x - max of another softmax, whose maximum moves as well."""
    term = total.args[0]
    other = term.args[1] if term.op == "mul" else term
    if other.op != "sub" or not is_clamped(shift := other.args[1]) or results_in(other.args[:1]):
        return None
    plain = apply("sum", term.args[0])
    own, sums = _online_sum(total), _online_sum(plain)
    if not own or not sums or total not in own.merges or plain not in sums.merges:
        return None
    weight, zero = sums.merges[plain], constant(0, total.dtype)
    moved = apply("fma", weight, apply("sub", _in_part(shift), shift), own.merges[total])
    moved = apply("select", holds("eq", weight, zero), own.merges[total], moved)
    return _Rewrite(own.partner, {**sums.merges, total: moved}, total, *results_in([shift]))


def with_moments(outputs: Sequence[Expression]) -> list[Expression]:
    def rule(node: Expression) -> Expression:
        inside = walk(node.args, is_reduction) if node.op == "sum" else []
        # A log_softmax has the exponential only in its sum.
        terms = [each.args[0] if each.op == "sum" else each for each in inside]
        found = next(filter(None, map(exponential_in, terms)), None)
        return (found and as_moments(node, found.value)) or node

    return rewrite(outputs, rule)


def _about_own_mean(total: Expression) -> _Rewrite | None:
    """sum(x - c) and sum((x - c) ** 2), where c comes from sum(x). Each part sums about its own
    mean, and its sums then move to the row's. One pass gives a variance, and nothing cancels."""
    term, dtype = total.args[0], total.dtype
    is_square = term.op == "mul" and term.args[0] is term.args[1]
    difference = term.args[0] if is_square else term
    if total.op != "sum" or difference.op != "sub" or not dtype.startswith("float"):
        return None
    x, centre = difference.args
    plain = apply("sum", x)
    if centre.varies or results_in([centre]) != [plain]:
        return None
    one = constant(1, dtype)
    count = apply("sum", one)
    # Rounded, as the deviations and the moves must be about the very same number.
    mean = apply(
        "rounded_mul", plain, approximate(apply("div", one, apply("max_number", count, one)))
    )
    deviation = apply("sub", x, mean)
    linear, squares = apply("sum", deviation), apply("sum", apply("mul", deviation, deviation))

    def moved(
        distance: Expression, of: Callable[[Expression], Expression] = lambda result: result
    ) -> dict[Expression, Expression]:
        shifted = apply("fma", of(count), distance, of(linear))
        square = apply("fma", apply("add", shifted, of(linear)), distance, of(squares))
        return {count: of(count), linear: shifted} | ({squares: square} if is_square else {})

    final = moved(apply("sub", mean, centre))[squares if is_square else linear]
    return _Rewrite(plain, moved(apply("sub", _in_part(mean), mean), of_part), final)


def _where_extreme(result: Expression) -> _Rewrite | None:
    """A reduction over only the elements that equal the maximum or are NaN, as in an argmax. A part
    counts if its own maximum passes the same test."""
    term, (identity, *_) = result.args[0], Reduction.of(result).identities
    if result.op == "reduce" or term.op != "select" or term.args[2] is not identity:
        return None
    for best in results_in(term.args[:1]):
        x = best.args[0]
        test = holds("or", holds("eq", x, best), holds("isnan", x))
        if (
            best.op in ("max", "min")
            and term.args[0] is test
            and not _uses(term, best, but_in=test)
        ):
            (passes,) = rewrite([test], given={x: of_part(best), best: best})
            return _Rewrite(
                best, {result: apply("select", passes, of_part(result), identity)}, result
            )
    return None


def _uses(value: Expression, result: Expression, but_in: Expression) -> bool:
    return result in walk([value], lambda node: node is but_in or is_reduction(node))


def whole(graph: RowGraph) -> Round:
    """For a row that one block holds: every reduction as written, one after another."""
    results = [result for each in graph.reductions for result in each.results]
    return Round(graph.reductions, {}, {result: result for result in results})


def _joins(found: _Rewrite, needed: Sequence[Expression], number: Mapping[Expression, int]) -> bool:
    place, own = number[found.partner], (found.partner, found.beside)
    return all(number[n] == place if n in own else number[n] < place for n in needed)


@lru_cache(maxsize=1024)
def rounds(graph: RowGraph) -> tuple[Round, ...]:
    made: list[tuple[dict[Reduction, None], Any, Any]] = []
    number: dict[Expression, int] = {}
    for reduction in graph.reductions:
        first, needed = reduction.results[0], results_in(reduction.terms)
        place = max((number[each] + 1 for each in needed), default=0)
        finders = _online_sum, _below_peak, _cross_moment, _about_own_mean, _where_extreme
        rewrites = filter(None, (find(first) for find in finders))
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
        own = _in_part(found.shift)
        factor = apply("mul", node.args[1], apply(found.value.op, apply("sub", own, found.shift)))
        return apply("mul", apply(found.value.op, apply("sub", found.logit, own)), factor)

    return rewrite([value], rule, stop=lambda node: not node.varies)[0]
