"""What a computation does to one element, apart from any loop, index or buffer name.

Terms compare by value, so finding a pattern in them is a test for equality.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import tvm
from tvm import tirx

from ..codegen import intrinsics
from ..ops.compat import dtype_of
from ..ops.forms import Expr
from ..workload.sizes import Size

NARROW = ("float16", "bfloat16")


@dataclass(frozen=True)
class Axis:
    number: int
    extent: Size


@dataclass(frozen=True)
class Load:
    dtype: str
    # The buffer's place among the function's parameters.
    parameter: int
    # Axes that it does not move along are left out.
    strides: frozenset[tuple[Axis, Size]]

    @property
    def axes(self) -> set[Axis]:
        return {axis for axis, _ in self.strides}


@dataclass(frozen=True)
class Number:
    dtype: str
    value: float | Size


@dataclass(frozen=True)
class Apply:
    dtype: str
    # A node class of tirx ("Add", "Cast"), or an intrinsic ("tirx.exp").
    op: str
    args: tuple[Term, ...]


@dataclass(frozen=True)
class Total:
    dtype: str
    kind: str
    axes: tuple[Axis, ...]
    term: Term
    # It adds up one tensor as it stands, unlike a matrix product or a pooling window.
    plain: bool


Term = Load | Number | Apply | Total


def parts(term: Term, opaque: Term | None = None) -> Iterator[Term]:
    """`term` and all that it is made of, without `opaque` and what is inside that."""
    if term == opaque:
        return
    yield term
    if isinstance(term, Total):
        yield from parts(term.term, opaque)
    elif isinstance(term, Apply):
        for arg in term.args:
            yield from parts(arg, opaque)


def loads(term: Term, opaque: Term | None = None) -> list[Load]:
    return list(dict.fromkeys(part for part in parts(term, opaque) if isinstance(part, Load)))


def renamed(term: Term, names: Mapping[Axis, Axis]) -> Term:
    if isinstance(term, Load):
        return replace(term, strides=frozenset((names.get(a, a), s) for a, s in term.strides))
    if isinstance(term, Total):
        return replace(term, term=renamed(term.term, names))
    if isinstance(term, Apply):
        return replace(term, args=tuple(renamed(arg, names) for arg in term.args))
    return term


def expression(term: Term, dtype: str, given: Callable[[Term], Any]) -> Expr:
    """`term` with all its arithmetic in `dtype`. `given` supplies the loads, the totals and the
    symbolic sizes, and returns None for any other term that it does not know."""
    if (known := given(term)) is not None:
        return known
    result = dtype if "float" in term.dtype else term.dtype
    if isinstance(term, Number):
        return tirx.const(term.value, result)
    assert isinstance(term, Apply)
    args = [expression(arg, dtype, given) for arg in term.args]
    if term.op == "Cast":
        return _cast(args[0], term, result)
    if term.op == "tirx.sigmoid":
        m = intrinsics.arithmetic(dtype)
        return m.reciprocal(m.number(1) + m.exp(-args[0]))
    if term.op == "tirx.pow" and getattr(term.args[1], "value", None) in (2, 3, 4):
        # Under TVM's fast math, the power of a negative number is NaN. GELU has one.
        return reduce(operator.mul, [args[0]] * int(args[1].value))
    if "." in term.op:
        return tvm.ir.Call(term.op, args, ret_ty=result)
    return getattr(tirx, term.op)(*args)


def _cast(value: Expr, cast: Apply, dtype: str) -> Expr:
    # A model that narrows a value on purpose gets its rounding. A count must not: it may overflow.
    if "float" in dtype_of(value) and cast.dtype in NARROW:
        word = intrinsics.narrow(cast.dtype, value.astype("float32"), tirx.const(0, "float32"))
        value = intrinsics.widen(cast.dtype, word, 0)
    elif "float" in dtype_of(value):
        value = value.astype(cast.dtype)
    return value.astype(dtype)
