"""Reads an unscheduled PrimFunc as one term. Block names play no part."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ops.compat import dtype_of
from ..ops.forms import Expr
from ..support.dtypes import ITEMSIZE
from ..workload.sizes import Size, Symbolic, evaluate
from ..workload.workload import dense_strides, symbol
from .terms import Apply, Axis, Load, Number, Term, Total

_BINARY = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Min",
    "Max",
    "EQ",
    "NE",
    "LT",
    "LE",
    "GT",
    "GE",
    "And",
    "Or",
)
_FIELDS = dict.fromkeys(_BINARY, ("a", "b")) | {
    "Not": ("a",),
    "Cast": ("value",),
    "Select": ("condition", "true_value", "false_value"),
}
_MATH = (
    "exp exp2 log log2 log10 log1p sqrt rsqrt pow tanh sigmoid erf sin cos fabs floor ceil round"
)
_INTRINSICS = {*_MATH.split(), "nearbyint", "trunc", "isnan", "if_then_else"}
# A value that is used twice is read twice, so a chain of them grows without bound.
_MOST_NODES = 1000
_LOWEST_FLOAT16 = -65504


class NotOursError(Exception):
    """The function is left to stock TVM."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotOursError(reason)


class Reading(NamedTuple):
    value: Term
    # Where the value goes.
    output: Load
    # The output's, from outermost to innermost, without those of length 1.
    axes: tuple[Axis, ...]
    # The expression behind each symbolic size.
    sizes: Mapping[str, Expr]


def read(function: tirx.PrimFunc) -> Reading:
    return _Reader(function).reading()


def statements(function: tirx.PrimFunc) -> list[Any]:
    """The block of each loop nest."""
    require(isinstance(function.body, s_tir.SBlockRealize), "it is not made of blocks")
    body = function.body.block.body
    if isinstance(body, tirx.BufferStore):
        return [function.body.block]
    blocks = []
    for nest in body.seq if isinstance(body, tirx.SeqStmt) else [body]:
        while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL:
            nest = nest.body
        require(isinstance(nest, s_tir.SBlockRealize), "a loop holds more than a block")
        require(isinstance(nest.predicate, tirx.IntImm), "a block has a condition")
        require(isinstance(nest.block.body, tirx.BufferStore), "a block does more than store")
        blocks.append(nest.block)
    return blocks


class _Reader:
    def __init__(self, function: tirx.PrimFunc) -> None:
        blocks = statements(function)
        self._writer = {block.body.buffer: block for block in blocks}
        require(len(self._writer) == len(blocks), "a buffer is written twice")
        self._parameters = {parameter: index for index, parameter in enumerate(function.params)}
        self._sizes: dict[str, Expr] = {}
        self._axes: dict[tirx.Var, Axis] = {}
        self._analyzer = tvm.sym.Analyzer()
        self._open: set[Any] = set()
        self._nodes = 0

    def reading(self) -> Reading:
        outputs = [buffer for buffer in self._writer if buffer in self._parameters]
        require(len(outputs) == 1, "it has several results")
        indices = [self._index(tirx.Var("i", dtype_of(n)), n) for n in outputs[0].shape]
        axes = tuple(self._axes.values())
        value = self._element(outputs[0], indices)
        return Reading(value, self._load(outputs[0], indices), axes, self._sizes)

    def _size(self, extent: Expr) -> Size:
        if isinstance(extent, tirx.IntImm):
            return int(extent.value)
        if isinstance(extent, tirx.Mul):
            return self._size(extent.a) * self._size(extent.b)
        require(self._is_size(extent), "an extent depends on an index or on data")
        for name, known in self._sizes.items():
            if tvm_ffi.structural_equal(known, extent):
                return symbol(name)
        name = f"n{len(self._sizes)}"
        self._sizes[name] = extent
        return symbol(name)

    def _is_size(self, expression: Expr) -> bool:
        found: list[Any] = []
        tvm_ffi.structural_walk(expression, (tirx.Var, found.append))
        return all(
            isinstance(var.ty, tvm.ir.PrimType) and var not in self._axes for var in found
        ) and dtype_of(expression).startswith("int")

    def _index(self, var: tirx.Var, extent: Expr) -> Expr:
        """Makes `var` an axis."""
        size = self._size(extent)
        if size == 1:
            return tirx.const(0, dtype_of(var))
        if var not in self._axes:
            self._axes[var] = Axis(len(self._axes), size)
            if size != 0:
                self._analyzer.bind(var, tvm.ir.Range(tirx.const(0, dtype_of(extent)), extent))
        return var

    def _element(self, buffer: Any, indices: Sequence[Expr]) -> Term:
        block = self._writer[buffer]
        require(buffer not in self._open, "it works in place")
        spans = {each.var: each.dom for each in block.iter_vars}
        scope = {}
        for written, index, extent in zip(block.body.indices, indices, buffer.shape, strict=True):
            span = spans.pop(written, None)
            whole = span is not None and self._analyzer.can_prove_equal(span.extent, extent)
            require(whole or self._size(extent) == 1, "a block writes part of its buffer")
            scope[written] = index
        self._open.add(buffer)
        if block.init is None:
            scope |= {var: tirx.const(0, dtype_of(var)) for var in spans}
            require(all(self._size(s.extent) == 1 for s in spans.values()), "a block repeats")
            value = self._term(block.body.value, scope)
        else:
            value = self._total(block, spans, scope)
        self._open.remove(buffer)
        return value

    def _total(self, block: Any, spans: Mapping[Any, Any], scope: dict[Any, Expr]) -> Total:
        require(isinstance(block.init, tirx.BufferStore), "it starts several totals")
        update, start = block.body.value, block.init.value
        require(isinstance(start, tirx.FloatImm), "it reduces something other than floats")
        is_sum = isinstance(update, tirx.Add) and start.value == 0
        is_max = isinstance(update, tirx.Max) and start.value <= _LOWEST_FLOAT16
        require(is_sum or is_max, "it is neither a sum nor a maximum")
        so_far = tirx.BufferLoad(block.body.buffer, block.body.indices)
        require(tvm_ffi.structural_equal(update.a, so_far), "it is not a reduction")
        require(all(self._size(span.min) == 0 for span in spans.values()), "a range is shifted")
        for var, span in spans.items():
            scope[var] = self._index(var, self._substituted(span.extent, scope))
        plain = isinstance(update.b, tvm.ir.TensorLoad) and all(
            isinstance(self._substituted(index, scope), tirx.Var | tirx.IntImm)
            for index in update.b.indices
        )
        axes = tuple(self._axes[var] for var in spans if var in self._axes)
        kind = "sum" if is_sum else "max"
        return Total(dtype_of(update), kind, axes, self._term(update.b, scope), plain)

    def _substituted(self, index: Expr, scope: Mapping[Any, Expr]) -> Expr:
        def value(var: tirx.Var) -> Expr:
            return scope[var].astype(dtype_of(var)) if var in scope else var

        return self._analyzer.simplify(tvm_ffi.structural_map(index, (tirx.Var, value)))

    def _term(self, node: Expr, scope: Mapping[Any, Expr]) -> Term:
        self._nodes += 1
        require(self._nodes <= _MOST_NODES, "its expression is too large")
        dtype = dtype_of(node)
        # `where` tests its condition as an integer.
        widens_bool = isinstance(node, tirx.Cast) and dtype_of(node.value) == "bool"
        if dtype.startswith("int") and not widens_bool:
            return Number(dtype, self._size(self._substituted(node, scope)))
        require(dtype in ITEMSIZE or widens_bool, f"it computes in {dtype}")
        if isinstance(node, tirx.FloatImm | tirx.IntImm):
            require(not math.isnan(node.value), "NaN equals no term, not even itself")
            return Number(dtype, node.value)
        if isinstance(node, tvm.ir.TensorLoad):
            indices = [self._substituted(index, scope) for index in node.indices]
            fetch = self._element if node.source in self._writer else self._load
            return fetch(node.source, indices)
        if isinstance(node, tvm.ir.Call):
            op, args = getattr(node.op, "name", ""), node.args
            require(op.rpartition(".")[2] in _INTRINSICS, f"it calls {op}")
        else:
            op = type(node).__name__
            require(op in _FIELDS, f"it has a {op}")
            args = [getattr(node, field) for field in _FIELDS[op]]
        return Apply(dtype, op, tuple(self._term(arg, scope) for arg in args))

    def _load(self, buffer: Any, indices: Sequence[Expr]) -> Load:
        require(buffer in self._parameters and not buffer.strides, "a buffer is not a dense input")
        require(str(buffer.dtype) in ITEMSIZE, f"it has a tensor of {buffer.dtype}")
        steps = dense_strides([self._size(extent) for extent in buffer.shape])
        pairs = zip(indices, steps, strict=True)
        moving = [(i, s) for i, s in pairs if not (isinstance(i, tirx.IntImm) and i.value == 0)]
        strides = {self._axes[i]: step for i, step in moving if i in self._axes}
        if len(strides) < len(moving):
            strides = self._linear(moving)
        return Load(str(buffer.dtype), self._parameters[buffer], frozenset(strides.items()))

    def _linear(self, moving: Sequence[tuple[Expr, Size]]) -> dict[Axis, Size]:
        """The strides of an access through a reshape, whose divisions cancel in the offset."""
        offset = sum(index.astype("int64") * evaluate(s, self._sizes) for index, s in moving)
        found = tvm.sym.detect_linear_equation(self._analyzer.simplify(offset), list(self._axes))
        require(len(found), "an index is not linear")
        *strides, start = (self._size(self._analyzer.simplify(each)) for each in found)
        factors = [s.factor if isinstance(s, Symbolic) else s for s in strides]
        require(start == 0 and min(factors, default=0) >= 0, "an access is shifted or reversed")
        return {axis: s for axis, s in zip(self._axes.values(), strides, strict=True) if s != 0}
