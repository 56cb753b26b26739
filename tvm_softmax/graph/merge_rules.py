"""The rewrites that let a reduction join the round of a result that it needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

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
from .row_graph import Reduction, RowGraph


class Exponential(NamedTuple):
    """`value` is exp(logit - shift), and `shift` is the maximum `peak`, perhaps kept finite."""

    value: Expression
    logit: Expression
    shift: Expression
    peak: Expression


class Rewrite(NamedTuple):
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


def in_part(value: Expression) -> Expression:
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


def _online_sum(total: Expression) -> Rewrite | None:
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
    factor = apply(found.value.op, apply("sub", in_part(shift), shift))
    merges = {result: apply("mul", of_part(result), factor)}
    if is_moment:  # Each x - max also grows by the distance between the two maxima.
        plain = apply("sum", apply(found.value.op, difference))
        moved = apply("fma", first_moment(factor, True), of_part(plain), merges[result])
        merges = {plain: apply("mul", of_part(plain), factor), result: moved}
    has_elements = holds("gt", Expression("length", dtype), zero)
    is_lost = apply("and", holds("eq", found.peak, extreme(dtype, -1)), has_elements)
    final = apply("select", is_lost, constant(np.nan, dtype), result) if is_bare else result
    return Rewrite(found.peak, merges, final)


def _below_peak(total: Expression) -> Rewrite | None:
    """sum(exp(x - max)) over x < max. A part with a lower maximum adds its whole sum."""
    term = total.args[0]
    found = (total.op, term.op) == ("sum", "select") and exponential_in(term.args[1])
    if not found or not is_clamped(found.shift):
        return None
    zero, plain = constant(0, total.dtype), apply("sum", found.value)
    own = _online_sum(plain)
    if not own or term.args != (holds("lt", found.value.args[0], zero), found.value, zero):
        return None
    is_lower = holds("lt", in_part(found.shift), found.shift)
    added = apply("select", is_lower, own.merges[plain], of_part(total))
    return Rewrite(found.peak, {**own.merges, total: added}, total)


@lru_cache(maxsize=1024)
def with_plain_logarithms(graph: RowGraph) -> RowGraph:
    """With log_softmax for fine_log_softmax. They share records and error bounds."""

    def rule(node: Expression) -> Expression:
        is_log = node.op == "select" and node.args[2].op.endswith("log")
        return node.args[2] if is_log and any(map(_below_peak, results_in([node]))) else node

    return RowGraph(tuple(rewrite(graph.outputs, rule)), graph.per_row)


def _cross_moment(total: Expression) -> Rewrite | None:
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
    moved = apply("fma", weight, apply("sub", in_part(shift), shift), own.merges[total])
    moved = apply("select", holds("eq", weight, zero), own.merges[total], moved)
    return Rewrite(own.partner, {**sums.merges, total: moved}, total, *results_in([shift]))


def with_moments(outputs: Sequence[Expression]) -> list[Expression]:
    def rule(node: Expression) -> Expression:
        inside = walk(node.args, is_reduction) if node.op == "sum" else []
        # A log_softmax has the exponential only in its sum.
        terms = [each.args[0] if each.op == "sum" else each for each in inside]
        found = next(filter(None, map(exponential_in, terms)), None)
        return (found and as_moments(node, found.value)) or node

    return rewrite(outputs, rule)


def _about_own_mean(total: Expression) -> Rewrite | None:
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
    return Rewrite(plain, moved(apply("sub", in_part(mean), mean), of_part), final)


def _where_extreme(result: Expression) -> Rewrite | None:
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
            return Rewrite(
                best, {result: apply("select", passes, of_part(result), identity)}, result
            )
    return None


def _uses(value: Expression, result: Expression, but_in: Expression) -> bool:
    return result in walk([value], lambda node: node is but_in or is_reduction(node))


MERGE_RULES = _online_sum, _below_peak, _cross_moment, _about_own_mean, _where_extreme
