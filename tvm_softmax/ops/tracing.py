"""Runs a user's function on TE values, with the traps of TE's operators taken out.

TE answers `if a == 0:` by whether two nodes are the same object, has no `%` or `//` for floats,
and makes a float32 of each Python number. It offers no hook for any of these, so while a function
is traced they are replaced, for this thread only.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from tvm import te, topi

from ..support.dtypes import NARROW
from ..support.forking import unforked
from ..workload.expressions import NotRowWiseError
from ..workload.inlining import MOST_NODES, TOO_LARGE
from ..workload.reading import Reading
from ..workload.sizes import evaluate, names_in
from .compat import HAS_S_TIR, dtype_of, tir, tvm
from .reader import read_tensors

_BRANCH = (
    "a Python if, and, or, not, min, max or `in` cannot depend on an element: "
    "use te.if_then_else(condition, a, b), te.all, te.any, te.min or te.max"
)
_BINARY = ("Add", "Sub", "Mul", "Div", "LT", "LE", "GT", "GE", "EQ", "NE", "Min", "Max")
# TVM walks an expression as a tree, which doubles with each value that is used twice.
_MOST_UNNAMED = 32


@dataclass
class Trace:
    # The results of `astype`, which leaves no node where it changes no type.
    casts: list[Any] = field(default_factory=list)
    # In a scalar function, a variable stands for each operator's result after the first few.
    bindings: list[tuple[Any, Any]] | None = None
    operations: int = 0

    def bound(self, result: Any) -> Any:
        for var, value in reversed(self.bindings or ()):
            result = tir.Let(var, value, result)
        return result


_current: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing(is_scalar: bool = False) -> Iterator[Trace]:
    with unforked:
        _install()
    token = _current.set(Trace(bindings=[] if is_scalar else None))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def _replace(owner: Any, name: str, traced: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    def either(*args: Any) -> Any:
        return stock(*args) if _current.get(None) is None else traced(stock, *args)

    setattr(owner, name, either)


@cache
def _install() -> None:
    for owner in (tir.expr.ExprOp, tir.expr.EqualOp, tir.expr.NotEqualOp):
        _replace(owner, "__nonzero__", _truth)
    if not HAS_S_TIR:
        return
    _replace(tvm.ir.expr.ExprOperand, "__nonzero__", _truth)
    operators = tvm.ir.prim._ffi_api
    _replace(operators, "_cast", _noted_cast)
    _replace(operators, "_OpFloorMod", partial(_divided, 1))
    _replace(operators, "_OpFloorDiv", partial(_divided, 0))
    for name in _BINARY:
        _replace(operators, f"_Op{name}", _operated)


def _truth(stock: Any, condition: Any) -> bool:
    sides = [getattr(condition, name, condition) for name in "ab"]
    if all(isinstance(side, int | float | tir.IntImm | tir.FloatImm | None) for side in sides):
        return bool(stock(condition))
    raise TypeError(_BRANCH)


def _noted_cast(stock: Any, *args: Any) -> Any:
    result = stock(*args)
    _current.get().casts.append(result)
    return result


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _operated(stock: Any, a: Any, b: Any, span: Any) -> Any:
    a, b = _plain(a), _plain(b)
    is_wide = any(not isinstance(v, int | float) and dtype_of(v) == "float64" for v in (a, b))
    a, b = (tir.const(v, "float64") if is_wide and isinstance(v, float) else v for v in (a, b))
    result, trace = stock(a, b, span), _current.get()
    trace.operations += 1
    is_constant = isinstance(result, tir.IntImm | tir.FloatImm)
    if trace.bindings is None or trace.operations <= _MOST_UNNAMED or is_constant:
        return result
    if len(trace.bindings) > MOST_NODES:
        raise NotRowWiseError(TOO_LARGE)
    trace.bindings.append((te.var("step", dtype_of(result)), result))
    return trace.bindings[-1][0]


def _divided(which: int, stock: Any, a: Any, b: Any, span: Any) -> Any:
    """NumPy's floor quotient or remainder."""
    a, b = _plain(a), _plain(b)
    dtypes = [dtype_of(each) for each in (a, b) if not isinstance(each, int | float)]
    dtype = next((each for each in dtypes if "float" in each), None)
    if dtype is None:
        return stock(a, b, span)
    a, b = (tir.const(v, dtype) if isinstance(v, int | float) else v.astype(dtype) for v in (a, b))
    rest = tir.fmod(a, b)
    is_opposite = te.any(te.all(rest < 0, b > 0), te.all(rest > 0, b < 0))
    if which:
        return te.if_then_else(is_opposite, rest + b, rest)
    whole = tir.nearbyint((a - rest) / b) - is_opposite.astype(dtype)
    return te.if_then_else(b.equal(0), a / b, whole)


def trace(
    function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any], compute: str
) -> tuple[Reading, tuple[bool, ...], bool]:
    """Reads what `function` makes of placeholders, and says which results end in a cast, and
    whether it returns a tuple. `arguments` are (name, shape or None for a scalar, type)."""
    names = names_in(size for _, shape, _ in arguments for size in shape or ())
    sizes = {name: te.var(name, "int32") for name in names}
    inputs = {
        name: te.var(name, dtype)
        if shape is None
        else te.placeholder([evaluate(size, sizes) for size in shape], dtype, name)
        for name, shape, dtype in arguments
    }
    seen = dict(inputs)
    for name, _, dtype in arguments:
        if (dtype, compute) == ("float32", "float64"):
            seen[name] = topi.cast(inputs[name], compute)
    with tracing() as traced:
        returned = function(seen, **options)
    outputs = list(returned) if isinstance(returned, Sequence) else [returned]
    if not outputs or not all(isinstance(each, te.Tensor) for each in outputs):
        raise TypeError(f"fn must return a te.Tensor or a tuple of them, not {returned!r:.60}")
    bodies = (each.op.body[0] if isinstance(each.op, te.ComputeOp) else None for each in outputs)
    is_cast = tuple(
        str(each.dtype) in NARROW or any(cast.same_as(body) for cast in traced.casts)
        for each, body in zip(outputs, bodies, strict=True)
    )
    reading, _ = read_tensors(inputs, outputs, sizes)
    return reading, is_cast, not isinstance(returned, te.Tensor)
