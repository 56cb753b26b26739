"""Sums of products of expressions, in a form where equal terms merge and opposite ones cancel.

A boolean factor is a *guard*. Where it is false its term is 0, even if another factor is NaN.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

from .expressions import Expression, apply, cast, constant, holds

# The power of each. Their order is kept, so products that begin alike share that work.
Factors = Mapping[Expression, int]


class Monomial(NamedTuple):
    number: Fraction
    factors: Factors

    def only(self, test: Callable[[Expression], bool]) -> Factors:
        return {node: power for node, power in self.factors.items() if test(node)}

    def without(self, others: Factors) -> Monomial:
        powers = {node: power - others.get(node, 0) for node, power in self.factors.items()}
        return Monomial(self.number, {node: power for node, power in powers.items() if power})


def is_guard(node: Expression) -> bool:
    return node.dtype == "bool"


def negated(guard: Expression) -> Expression:
    return guard.args[0] if guard.op == "not" else holds("not", guard)


class Combination:
    def __init__(self, terms: Iterable[Monomial] = ()) -> None:
        merged: dict[Hashable, Monomial] = {}
        for number, factors in terms:
            known = merged.setdefault(
                key := frozenset(factors.items()), Monomial(Fraction(0), factors)
            )
            merged[key] = Monomial(known.number + number, known.factors)
        self.terms = [term for term in merged.values() if term.number]

    @classmethod
    def of(cls, value: Combination | Expression | Factors | float | Fraction) -> Combination:
        if isinstance(value, Combination):
            return value
        if isinstance(value, Expression):
            is_number = value.op == "constant" and math.isfinite(value.value)
            return cls.of(value.value if is_number else {value: 1})
        if isinstance(value, Mapping):
            return cls([Monomial(Fraction(1), value)])
        return cls([Monomial(Fraction(value), {})])

    def __iter__(self) -> Iterator[Monomial]:
        return iter(self.terms)

    def __len__(self) -> int:
        return len(self.terms)

    def __add__(self, other: Combination | float) -> Combination:
        return Combination([*self, *Combination.of(other)])

    def __mul__(self, other: Combination | Expression | Factors | float | Fraction) -> Combination:
        products = (_product(a, b) for a in self for b in Combination.of(other))
        return Combination(filter(None, products))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Combination:
        return self * -1

    def __sub__(self, other: Combination | float) -> Combination:
        return self + -other

    def __rsub__(self, other: float) -> Combination:
        return -self + other

    def reciprocal(self) -> Combination | None:
        """Only one term with no guard has one."""
        if len(self) != 1 or self.terms[0].only(is_guard):
            return None
        ((number, factors),) = self
        return Combination(
            [Monomial(1 / number, {node: -power for node, power in factors.items()})]
        )

    def joined(self, dtype: str) -> Combination:
        """As one term: what all have in common, times the sum of the rest."""
        if len(self) < 2:
            return self
        first, *others = self
        common = first.only(lambda n: all(t.factors.get(n) == first.factors[n] for t in others))
        rests = [term.without(common) for term in self]
        guards = [[*term.only(is_guard)] for term in rests]
        made = Combination.of(_sum(rests, dtype)) * common
        if not all(guards) or any(_covers(a, b) for a in guards for b in guards):
            return made
        each = (reduce(partial(holds, "and"), own) for own in guards)
        return made * reduce(partial(holds, "or"), dict.fromkeys(each))

    def expression(self, dtype: str) -> Expression:
        return _sum(self.terms, dtype) if self else constant(0, dtype)


def _covers(first: Sequence[Expression], second: Sequence[Expression]) -> bool:
    """Whether one of the two always holds, as for the sides of a select or of a maximum."""
    if len(first) != 1 or len(second) != 1:
        return False
    a, b = negated(first[0]), negated(second[0])
    return a is second[0] or (a.op == b.op == "lt" and a.args == b.args[::-1])


def _product(first: Monomial, second: Monomial) -> Monomial | None:
    powers = dict(first.factors)
    for node, power in second.factors.items():
        if is_guard(node) and negated(node) in powers:
            return None
        powers[node] = 1 if is_guard(node) else powers.get(node, 0) + power
    return Monomial(
        first.number * second.number, {n: power for n, power in powers.items() if power}
    )


def _multiplied(factors: Factors, dtype: str) -> list[Expression]:
    """One at a time, since a cube could leave the range that the whole product lies in."""
    one = constant(1, dtype)
    return [
        cast(node, dtype) if power > 0 else apply("div", one, cast(node, dtype))
        for node, power in factors.items()
        for _ in range(abs(power))
    ]


def _single(term: Monomial, dtype: str) -> Expression:
    """What depends on the row alone is one factor."""
    times = partial(apply, "mul")
    rows = _multiplied(term.only(lambda node: not node.varies), dtype)
    elements = _multiplied(term.only(lambda node: node.varies), dtype)
    if term.number != 1 or not term.factors:
        rows.append(constant(float(term.number), dtype))
    return reduce(times, [*elements, *([reduce(times, rows)] if rows else [])])


def _is_element_product(terms: Sequence[Monomial]) -> bool:
    first, *others = terms
    return not others and not first.only(is_guard) and any(n.varies for n in first.factors)


def _sum(terms: Sequence[Monomial], dtype: str) -> Expression:
    """By Horner's rule. No factor moves out of a guard, which may hide its NaN."""
    zero = constant(0, dtype)
    guards = Counter(node for term in terms for node in term.only(is_guard))
    shared = Counter(
        (node, power > 0) for t in terms for node, power in t.factors.items() if node.varies
    )
    if guards:
        ((guard, _),) = guards.most_common(1)
        sides = [
            [term.without({side: 1}) for term in terms if side in term.factors]
            for side in (guard, negated(guard))
        ]
        rest = [t for t in terms if guard not in t.factors and negated(guard) not in t.factors]
        if rest and not sides[1] and not guard.varies and _is_element_product(sides[0]):
            # One predicated fma, where a product, a select and a sum would be.
            others = _sum(rest, dtype)
            return apply("select", guard, apply("add", _sum(sides[0], dtype), others), others)
        made = apply("select", guard, *(_sum(side, dtype) if side else zero for side in sides))
    elif shared and max(shared.values()) > 1:
        (((node, is_above), _),) = shared.most_common(1)
        factor = {node: 1 if is_above else -1}
        rest = [term for term in terms if term.factors.get(node, 0) * factor[node] <= 0]
        inside = [term.without(factor) for term in terms if term not in rest]
        made = apply("mul", _sum(inside, dtype), *_multiplied(factor, dtype))
    else:  # The row's own terms are added up first.
        *rest, last = sorted(terms, key=lambda term: any(node.varies for node in term.factors))
        if rest and last.number == -1:
            return apply(
                "sub", _sum(rest, dtype), _single(Monomial(Fraction(1), last.factors), dtype)
            )
        made = _single(last, dtype)
    return apply("add", made, _sum(rest, dtype)) if rest else made
