"""Reads a fused TE graph: which workload it is, and which inputs can be loaded as vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tvm import te, tir

from .. import ops
from ..api.operators import describe, options_of
from ..ops.stages import WIDENED_FROM
from ..planner.plan import index_dtype
from ..support.dtypes import FLOATS
from ..workload.layouts import dense
from ..workload.workload import Workload

Tensor = Any


class Declined(Exception):
    """The reason why something is left to another schedule."""


class DenseCall(NamedTuple):
    """One operator on one dense array. A chain of maps counts as a sigmoid."""

    op: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, workload: Workload) -> DenseCall:
        """The problem of lowest rank that has this workload."""
        shape: Any = workload.extents
        return cls(workload.name, shape, tuple(workload.reduced_dims), workload.lead.dtype)

    @property
    @lru_cache(maxsize=256)  # noqa: B019
    def workload(self) -> Workload:
        return describe(self.op, {"x": dense(self.shape, self.dtype)}, self.axes)[0]

    @property
    def last_extent(self) -> int:
        return next((extent for extent in reversed(self.shape) if extent > 1), 1)

    def define(self, x: Tensor, keepdims: bool = False) -> Tensor:
        """Where it matters, `x` is widened in a stage of its own, which registers then hold.

        TVM 0.19 converts the bits of a plain bfloat16 copy as an integer. And if each pass widened
        float16 for itself, the compiler would compute every exponential twice.
        """
        held = self.workload.is_spatial and self.workload.kind == "normalize"
        widen = self.dtype == "bfloat16" or (self.dtype == "float16" and held)
        given = {"axis": self.axes, "keepdims": keepdims}
        options = {name: value for name, value in given.items() if name in options_of(self.op)}
        return getattr(ops, self.op)(_widened(x) if widen else x, **options)

    def check(self) -> None:
        if self.dtype not in FLOATS:
            raise Declined(f"{self.dtype} is not a floating-point type")
        if math.prod(self.shape) <= 1:
            raise Declined("it has at most one element")
        if self.op != "sigmoid" and self.workload.length == 1:
            raise Declined("its axis has one element")
        if index_dtype(self.workload) != "int32":
            raise Declined("it needs 64-bit indices")


@dataclass(frozen=True)
class Graph:
    problem: DenseCall
    output: Tensor
    # The reductions, each after those that it reads.
    totals: list[Tensor]
    # Every other stage but the output.
    inlined: list[Tensor]


def static_shape(tensor: Tensor) -> tuple[int, ...]:
    if not all(isinstance(extent, tir.IntImm) for extent in tensor.shape):
        raise Declined("its shape is dynamic")
    return tuple(int(extent) for extent in tensor.shape)


def stages(outs: Sequence[Tensor]) -> list[Tensor]:
    """The computed tensors behind `outs`, each after those that it reads."""
    found: dict[Any, Tensor] = {}

    def visit(tensor: Tensor) -> None:
        if tensor.op not in found and not isinstance(tensor.op, te.PlaceholderOp):
            for each in tensor.op.input_tensors:
                visit(each)
            found[tensor.op] = tensor

    for out in outs:
        visit(out)
    return list(found.values())


def is_total(tensor: Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and len(tensor.op.reduce_axis) > 0


def _widened(x: Tensor) -> Tensor:
    return te.compute(
        x.shape, lambda *i: x(*i).astype("float32"), "widened", attrs={WIDENED_FROM: str(x.dtype)}
    )


def _is_widened(tensor: Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and WIDENED_FROM in tensor.op.attrs


def _loads(tensor: Tensor) -> list[Any]:
    nodes: list[Any] = []
    tir.stmt_functor.post_order_visit(tensor.op.body[0], nodes.append)
    return [node for node in nodes if isinstance(node, tir.ProducerLoad)]


def _moving(axes: Sequence[Any]) -> list[Any]:
    return [axis.var for axis in axes if int(axis.dom.extent) > 1]


def _indices(load: Any) -> list[Any]:
    pairs = zip(load.indices, static_shape(load.producer), strict=True)
    return [index for index, extent in pairs if extent > 1]


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(lambda a, b: a.same_as(b), first, second))


def _is_among(index: Any, variables: Sequence[Any]) -> bool:
    return any(index.same_as(variable) for variable in variables)


def _source(total: Tensor) -> tuple[Any, tuple[int, ...]]:
    """The load that a reduction runs over, and the axes of it that are reduced."""
    kept, reduced = _moving(total.op.axis), _moving(total.op.reduce_axis)
    for load in _loads(total):
        along = [index for index in _indices(load) if _is_among(index, reduced)]
        across = [index for index in _indices(load) if not _is_among(index, reduced)]
        if _same(along, reduced) and _same(across, kept):
            return load, tuple(n for n, i in enumerate(load.indices) if _is_among(i, reduced))
    raise Declined(f"{total.op.name} does not reduce whole axes of one array")


def _pointwise_inputs(tensor: Tensor) -> list[Tensor]:
    """The inputs that are read only at the element which the stage is working on."""
    own = _indices(_source(tensor)[0]) if is_total(tensor) else _moving(tensor.op.axis)
    loads = _loads(tensor)
    return [
        each
        for each in tensor.op.input_tensors
        if own and all(_same(_indices(load), own) for load in loads if load.producer.op == each.op)
    ]


def streams(root: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The (array, stage that reads it) pairs which `root` walks through element by element."""
    found = []
    for each in _pointwise_inputs(root):
        if _is_widened(each):
            found.append((each, root))
        elif isinstance(each.op, te.PlaceholderOp):
            found += [(each, root)] if each.dtype in FLOATS and each.dtype != "bfloat16" else []
        elif not is_total(each):
            found += streams(each)
    return list(dict.fromkeys(found))


def _check_rows_stay_apart(graph: Graph, normalizes: bool) -> None:
    """A total is kept by the threads of its row, so no other row may ask for it."""
    shape, axes = graph.problem.shape, graph.problem.axes
    dependent = {total.op for total in graph.totals}
    for tensor in stages([graph.output]):
        loads = [load for load in _loads(tensor) if load.producer.op in dependent]
        if not loads:
            continue
        dependent.add(tensor.op)
        own = row = _moving(tensor.op.axis)
        if normalizes and not is_total(tensor):
            if static_shape(tensor) != shape:
                raise Declined(f"{tensor.op.name} changes the shape after the reduction")
            row = _moving([axis for n, axis in enumerate(tensor.op.axis) if n not in axes])
        elif is_total(tensor):
            own = _indices(_source(tensor)[0])
        for load in loads:
            if not _same(_indices(load), row if is_total(load.producer) else own):
                raise Declined(f"{tensor.op.name} moves elements after the reduction")


def read(outs: Sequence[Tensor], op: str) -> Graph:
    """The graph behind `outs`, whose anchor is `op`."""
    if len(outs) != 1:
        raise Declined("it has several outputs")
    tensors = stages(outs)
    if not tensors or any(
        not isinstance(t.op, te.ComputeOp) or len(t.op.body) > 1 for t in tensors
    ):
        raise Declined("it is not made of plain te.compute stages")
    for tensor in tensors:
        for each in (tensor, *tensor.op.input_tensors):
            static_shape(each)
    output, totals = outs[0], [tensor for tensor in tensors if is_total(tensor)]
    if (op == "sigmoid") == bool(totals):
        raise Declined("it has a reduction" if totals else "it has no reduction")

    if totals:
        sources = [_source(total) for total in totals]
        if len({(static_shape(load.producer), axes) for load, axes in sources}) > 1:
            raise Declined("its reductions run over different axes")
        source, axes = sources[0][0].producer, sources[0][1]
    else:
        source, axes = output, ()
    dtype = str((source.op.input_tensors[0] if _is_widened(source) else source).dtype)
    problem = DenseCall(op, static_shape(source), axes, dtype)
    if op.endswith("softmax") and axes:
        between = range(axes[0], axes[-1] + 1)
        if any(problem.shape[axis] > 1 and axis not in axes for axis in between):
            raise Declined("its axes are not adjacent")
        problem = problem._replace(axes=tuple(between))
    problem.check()
    inlined = [tensor for tensor in tensors[:-1] if not is_total(tensor)]
    graph = Graph(problem, output, totals, inlined)
    _check_rows_stay_apart(graph, problem.workload.kind == "normalize")
    return graph
