"""The mathematics of each operator, as hooks that every schedule family calls.

A form says what one element is (`load`), what is reduced along a row (`reductions`), what the row
then has in common (`finish`), and what is written (`store`). It knows nothing of threads.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from tvm import te

from .compat import largest, tir

Expr = Any
Values = Sequence[Expr]
Inputs = Mapping[str, Expr]

_LARGEST = {"float32": float.fromhex("0x1.fffffep127"), "float64": sys.float_info.max}


class Arithmetic:
    """Scalar functions in the compute type. Schedules substitute the GPU's fast ones."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def number(self, value: float) -> Expr:
        make = largest if abs(value) == _LARGEST[self.dtype] else tir.const
        return make(value, self.dtype)

    def exp(self, x: Expr) -> Expr:
        return te.exp(x)

    def log(self, x: Expr) -> Expr:
        return te.log(x)

    def reciprocal(self, x: Expr) -> Expr:
        return self.number(1) / x

    def fma(self, x: Expr, y: Expr, z: Expr) -> Expr:
        return tir.call_pure_extern(self.dtype, "fma" + "f" * (self.dtype == "float32"), x, y, z)


class Reduction(NamedTuple):
    """One total of a row. Both terms also get the totals that come before this one."""

    kind: Literal["max", "sum"]
    # What one element adds.
    of_element: Callable[[Values, Values], Expr]
    # What a part of the row adds, given the totals of that part alone.
    of_part: Callable[[Values, Values], Expr]

    @property
    def identity(self) -> float:
        return -math.inf if self.kind == "max" else 0.0

    def combine(self, first: Expr, second: Expr) -> Expr:
        return te.max(first, second) if self.kind == "max" else first + second

    def reducer(self) -> Any:
        """What `te.max` or `te.sum` is, except that a maximum starts from -inf."""
        return te.comm_reducer(
            lambda first, second: self.combine(first, second),
            lambda dtype: tir.const(self.identity, dtype),
            self.kind,
        )


class Totals(NamedTuple):
    row: Values
    # Those of the part that holds the element. `part is row` where the row was reduced in one go.
    part: Values
    length: Expr


@dataclass(frozen=True)
class Form:
    # (element, what `finish` gave, inputs) -> result. A map or a sum has an empty element.
    store: Callable[[Values, Values, Inputs], Expr]
    load: Callable[[Inputs], Values] = lambda inputs: ()
    # An element that changes no total.
    padding: tuple[float, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    finish: Callable[[Totals], Values] = lambda totals: totals.row

    def then(self, epilogue: Callable[[Expr, Inputs], Expr]) -> Form:
        """This form with `epilogue(result, inputs)` applied before the result is rounded."""
        return replace(
            self,
            store=lambda element, row, inputs: epilogue(self.store(element, row, inputs), inputs),
        )

    def merge(self, first: Values, second: Values) -> tuple[Expr, ...]:
        """The totals of two parts of a row taken together."""
        totals: list[Expr] = []
        for reduction in self.reductions:
            terms = reduction.of_part(first, totals), reduction.of_part(second, totals)
            totals.append(reduction.combine(*terms))
        return tuple(totals)

    def merger(self) -> Any:
        """`merge` as a TE reducer over tuples of totals."""
        return te.comm_reducer(
            lambda first, second: self.merge(first, second),
            lambda *dtypes: tuple(tir.const(r.identity, dtypes[0]) for r in self.reductions),
            "merge",
        )


# Makes a form from the arithmetic to use and the names of the inputs that are present.
FormMaker = Callable[[Arithmetic, Collection[str]], Form]


def _sum_of(term: Callable[[Values], Expr]) -> Reduction:
    return Reduction("sum", lambda element, _: term(element), lambda part, _: part[0])


def _logits(m: Arithmetic, inputs: Inputs) -> Values:
    """The logit, and under a mask also what it adds to the row's maximum."""
    logit = inputs["x"]
    if "scale" in inputs:
        # An explicit fma: a product that the compiler fuses into `logit - max` in one place and
        # not in another would let the largest logit exceed the maximum.
        logit = m.fma(logit, inputs["scale"], inputs.get("bias", m.number(0)))
    elif "bias" in inputs:
        logit = logit + inputs["bias"]
    if "mask" not in inputs:
        return (logit,)
    # The maximum is then -inf only where the mask excludes the whole row.
    taking_part = logit, te.max(logit, m.number(-_LARGEST[m.dtype]))
    return [tir.Select(inputs["mask"], value, m.number(-math.inf)) for value in taking_part]


def _shift(m: Arithmetic, totals: Values) -> Expr:
    """The maximum, kept above -inf so that a stretch of -inf sums to 0 and not to NaN."""
    return te.max(totals[0], m.number(-_LARGEST[m.dtype]))


def _exponential(
    m: Arithmetic, names: Collection[str], shift: Callable[[Values], Expr], **hooks: Any
) -> Form:
    """The core of softmax and its relatives: the maximum, then the sum of exp(logit - maximum)."""
    peak = Reduction("max", lambda element, _: element[-1], lambda part, _: part[0])
    total = Reduction(
        "sum",
        lambda element, totals: m.exp(element[0] - shift(totals)),
        lambda part, totals: part[1] * m.exp(shift(part) - shift(totals)),
    )
    padding = (-math.inf,) * (2 if "mask" in names else 1)
    return Form(load=lambda i: _logits(m, i), padding=padding, reductions=(peak, total), **hooks)


def _zero_if_excluded(m: Arithmetic, names: Collection[str], totals: Totals, value: Expr) -> Expr:
    if "mask" not in names:
        return value
    return tir.Select(totals.row[0] < m.number(-_LARGEST[m.dtype]), m.number(0), value)


def softmax(m: Arithmetic, names: Collection[str]) -> Form:
    def finish(totals: Totals) -> Values:
        # Shifting by the part's own maximum lets `store` reuse the exponentials of the sum.
        factor = m.reciprocal(totals.row[1])
        if totals.part is not totals.row:
            factor = factor * m.exp(_shift(m, totals.part) - _shift(m, totals.row))
        return _shift(m, totals.part), _zero_if_excluded(m, names, totals, factor)

    def store(element: Values, row: Values, _: Inputs) -> Expr:
        return m.exp(element[0] - row[0]) * row[1]

    return _exponential(m, names, lambda totals: _shift(m, totals), finish=finish, store=store)


def log_softmax(m: Arithmetic, names: Collection[str]) -> Form:
    def finish(totals: Totals) -> Values:
        return _shift(m, totals.row), _zero_if_excluded(m, names, totals, m.log(totals.row[1]))

    def store(element: Values, row: Values, _: Inputs) -> Expr:
        # Two subtractions: a large maximum would swallow the logarithm in their sum.
        return (element[0] - row[0]) - row[1]

    return _exponential(m, names, lambda totals: _shift(m, totals), finish=finish, store=store)


def logsumexp(m: Arithmetic, names: Collection[str]) -> Form:
    def shift(totals: Values) -> Expr:
        # Finite even for a row with +inf, whose sum is then +inf and not NaN.
        return te.min(_shift(m, totals), m.number(_LARGEST[m.dtype]))

    return _exponential(m, names, shift, store=lambda _, row, __: shift(row) + m.log(row[1]))


def softmax_backward(m: Arithmetic, names: Collection[str]) -> Form:
    return Form(
        load=lambda inputs: (inputs["y"], inputs["dy"]),
        padding=(0.0, 0.0),
        reductions=(_sum_of(lambda element: element[0] * element[1]),),
        store=lambda element, row, _: element[0] * (element[1] - row[0]),
    )


def log_softmax_backward(m: Arithmetic, names: Collection[str]) -> Form:
    def store(element: Values, row: Values, inputs: Inputs) -> Expr:
        # As a square: a probability that the fast exp flushes to 0 can still meet a large sum.
        root = m.exp(inputs["y"] * m.number(0.5))
        return element[0] - root * row[0] * root

    return Form(
        load=lambda inputs: (inputs["dy"],),
        padding=(0.0,),
        reductions=(_sum_of(lambda element: element[0]),),
        store=store,
    )


def reduce_sum(m: Arithmetic, names: Collection[str]) -> Form:
    return Form(
        load=lambda inputs: (inputs["x"],),
        padding=(0.0,),
        reductions=(_sum_of(lambda element: element[0]),),
        store=lambda _, row, __: row[0],
    )


def reduce_mean(m: Arithmetic, names: Collection[str]) -> Form:
    def finish(totals: Totals) -> Values:
        if getattr(totals.length, "value", None) == 0:  # TVM refuses a constant division by zero.
            return (m.number(math.nan),)
        return (totals.row[0] / totals.length,)

    return replace(reduce_sum(m, names), finish=finish)


def scalar_function(function: Callable[..., Expr], names: Sequence[str]) -> Form:
    """The map that applies `function` to the inputs called `names`."""
    return Form(store=lambda _, __, inputs: function(*(inputs[name] for name in names)))


def sigmoid(m: Arithmetic, names: Collection[str]) -> Form:
    return scalar_function(lambda x: m.reciprocal(m.number(1) + m.exp(-x)), ["x"])


def sigmoid_backward(m: Arithmetic, names: Collection[str]) -> Form:
    return scalar_function(lambda y, dy: (m.number(1) - y) * y * dy, ["y", "dy"])


FORMS: dict[str, FormMaker] = {
    maker.__name__: maker
    for maker in (
        softmax,
        log_softmax,
        logsumexp,
        softmax_backward,
        log_softmax_backward,
        reduce_sum,
        reduce_mean,
        sigmoid,
        sigmoid_backward,
    )
}
