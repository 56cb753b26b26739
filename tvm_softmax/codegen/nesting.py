"""A kernel's stages as loops on TVM 0.19, whose `merge` fails on more than two.

These are the loops that `Stages.schedule` makes on TVM 0.27.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import tvm
from tvm import te

from ..ops.compat import (
    Buffer,
    Expr,
    IterVar,
    Statement,
    Tensor,
    TvmNode,
    Var,
    allocating,
    replaced,
    tir,
)
from ..support.dtypes import ITEMSIZE
from .intrinsics import C_TYPES, SOURCES, device_function
from .stages import StageLoops, Stages, callee, replace_marker

# TVM 0.19 cannot declare a kernel's cluster or its resident blocks. A call of this asks for them,
# and does not compile unless the callback has replaced it.
DECLARE = "ts_declared_by_tvm_callback_cuda_postproc"


def _loops(axes: Sequence[IterVar], body: Statement, vectorized: bool = False) -> Statement:
    for depth, axis in enumerate(reversed(axes)):
        kind = tir.ForKind.VECTORIZED if vectorized and not depth else tir.ForKind.UNROLLED
        # Variables are each loop's own, as TVM's passes expect.
        var = tir.Var(axis.var.name, axis.var.dtype) if axis.dom.extent.value > 1 else None
        body = tir.stmt_functor.substitute(body, {axis.var: 0 if var is None else var})
        body = body if var is None else tir.For(var, 0, axis.dom.extent, kind, body)
    return body


def _with_hidden_comparisons(body: Statement, axes: Sequence[IterVar]) -> Statement:
    """TVM 0.19's simplifier takes `8 * i - n < 0` for `i < 0` wherever `n` is below 8. So it sees
    no comparison, and only those are dropped that the ranges of the axes decide."""
    ranges = tvm.arith.Analyzer()
    for axis in axes:
        ranges.bind(axis.var, axis.dom)

    def hidden(node: TvmNode) -> Expr:
        low, high = (node.a, node.b) if isinstance(node, tir.LT | tir.LE) else (node.b, node.a)
        least, sign = (1, "<") if isinstance(node, tir.LT | tir.GT) else (0, "<=")
        gap = ranges.const_int_bound(ranges.canonical_simplify(high - low))
        if gap.min_value >= least or gap.max_value < least:
            return tir.const(gap.min_value >= least, "bool")
        name, parameters = (
            f"ts_ahead_{least}_{low.dtype}",
            "{0} a, {0} b".format(C_TYPES[low.dtype]),
        )
        return device_function("bool", name, parameters, f"return a {sign} b;", low, high)

    kinds = ["tir.LT", "tir.LE", "tir.GT", "tir.GE"]
    return tir.stmt_functor.ir_transform(body, None, hidden, kinds)


class _Loops:
    def __init__(self, stages: Stages, memory: Mapping[str, Buffer]) -> None:
        self.block, self.thread = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
        self.registers: list[Buffer] = []
        # By pointer, the call that gives each shared array.
        self.shared: dict[Var, Expr] = {}
        # Each tensor's buffer, and how many of its indices the buffer has no use for.
        self._homes: dict[Tensor, tuple[Buffer, int]] = {}
        for (name, dtype), view in stages.views.items():
            data = None if name in stages.in_shared else memory[name].data
            self._homes[view] = (buffer := tir.decl_buffer(view.shape, dtype, name, data)), 0
            if name in stages.in_shared:  # TVM's own would not be aligned for vectors.
                size = int(view.shape[0]) * ITEMSIZE[dtype]
                body = f"__shared__ __align__(16) char bytes[{size}];\nreturn bytes;"
                self.shared[buffer.data] = device_function("void*", f"ts_{name}_{size}", "", body)

    def _allocate(self, tensor: te.Tensor, outer: int) -> None:
        size = math.prod(map(int, tensor.shape[outer:]))
        self.registers.append(tir.decl_buffer((size,), tensor.dtype, tensor.op.name, scope="local"))
        self._homes[tensor] = self.registers[-1], outer

    def _place(self, tensor: te.Tensor, indices: Sequence[Expr]) -> tuple[Buffer, list[Expr]]:
        buffer, outer = self._homes[tensor]
        offset, *rest = [*indices[outer:]] or [0]
        for index, extent in zip(rest, tensor.shape[outer + 1 :], strict=True):
            offset = offset * extent + index
        return buffer, [offset]

    def _stores(self, record: StageLoops, values: Sequence[Expr]) -> Statement:
        """All results of a reducer are computed before any is stored."""
        names = [tir.Var("next", each.dtype) for each in values] if len(values) > 1 else []
        stores = []
        for tensor, value in zip(record.tensors, names or values, strict=True):
            buffer, index = self._place(tensor, [axis.var for axis in tensor.op.axis])
            stores.append(tir.BufferStore(buffer, value, index))
        body = tir.stmt_seq(*stores)
        for name, value in zip(names, values, strict=False):
            body = tir.LetStmt(name, value, body)
        body = replaced(body, tir.ProducerLoad, self._load)
        body = _with_hidden_comparisons(body, [*tensor.op.axis, *tensor.op.reduce_axis])
        return replaced(body, tir.BufferStore, replace_marker)

    def _load(self, load: TvmNode) -> Expr:
        return tir.BufferLoad(*self._place(load.producer, load.indices))

    def nest(self, records: Sequence[StageLoops]) -> list[Statement]:
        """One stage, or all those of one loop over steps."""
        before, within, step = list[Statement](), list[Statement](), tir.Var("step", "int32")
        for record in records:
            for tensor in record.tensors:
                self._allocate(tensor, record.outer)
            op = record.tensors[0].op
            outer, own, reduced = op.axis[: record.outer], op.axis[record.outer :], op.reduce_axis
            accumulates = record.loop is not None and record.outer == 2
            if accumulates:
                outer, reduced = [*outer, *reduced], []
            values, starts = list(op.body), []
            if op.reduce_axis:
                reducer, terms = values[0].combiner, values[0].source
                so_far = (tensor(*op.axis) for tensor in record.tensors)
                sides = dict(zip([*reducer.lhs, *reducer.rhs], [*so_far, *terms], strict=True))
                values = [tir.stmt_functor.substitute(each, sides) for each in reducer.result]
                starts = [_loops(own, self._stores(record, reducer.identity_element))]
            body = _loops([*own, *reduced], self._stores(record, values), record.vectorized)
            common = self.block.var, self.thread.var, step
            given = {axis.var: var for axis, var in zip(outer, common, strict=False)}
            (before if accumulates else within).extend(starts)
            within.append(tir.stmt_functor.substitute(body, given))
        if records[0].loop is None:
            return within
        steps = outer[2].dom.extent
        return [*before, tir.For(step, 0, steps, tir.ForKind.SERIAL, tir.stmt_seq(*within))]


def kernel(stages: Stages, memory: Mapping[str, Buffer]) -> Statement:
    made, live, needed = _Loops(stages, memory), [], set()
    for record in reversed(stages.records):
        if record.is_sink or record.tensors[0].op in needed:
            live.append(record)
            needed |= {each.op for each in record.tensors[0].op.input_tensors}
    nests = itertools.groupby(reversed(live), lambda record: record.loop or record.name)
    statements = [each for _, records in nests for each in made.nest(list(records))]
    if stages.cluster > 1 or stages.resident:
        statements.insert(0, tir.call_extern("int32", DECLARE, stages.cluster, stages.resident))
    body, nodes = tir.stmt_seq(*statements), list[TvmNode]()
    for pointer, call in made.shared.items():
        body = tir.LetStmt(pointer, call, body)
    tir.stmt_functor.post_order_visit(body, nodes.append)
    called = dict.fromkeys(filter(SOURCES.__contains__, map(callee, nodes)))
    # The kernels of a module share one source file.
    source = "".join(f"#ifndef HAS_{n}\n#define HAS_{n}{SOURCES[n]}#endif\n" for n in called)
    body = tir.AttrStmt(0, "extern_scope", 0, tir.AttrStmt(0, "hand_threaded", 0, body))
    body = tir.AttrStmt(
        0, "pragma_import_c", tir.StringImm(source), allocating(made.registers, body)
    )
    body = tir.AttrStmt(0, "pragma_unroll_explicit", 0, body)
    body = tir.AttrStmt(made.thread, "thread_extent", stages.threads, body)
    return tir.AttrStmt(made.block, "thread_extent", stages.blocks, body)
