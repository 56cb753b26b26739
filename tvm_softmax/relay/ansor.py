"""Ansor's search tasks for these operators, and a sketch rule that binds the spatial axes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import auto_scheduler, relay
from tvm.auto_scheduler.loop_state import State

from ..api.operators import describe, inputs_of
from ..api.parsing import parse_op
from ..support.dtypes import ITEMSIZE, parse_dtype
from ..workload.layouts import VECTOR_BYTES
from .graph import Declined, DenseCall, Graph, is_total, read, stages
from .layout import readers_of
from .strategy import override

_RELAY_OPS = {
    "softmax": lambda x, axes: relay.nn.softmax(x, *axes),
    "log_softmax": lambda x, axes: relay.nn.log_softmax(x, *axes),
    "reduce_sum": lambda x, axes: relay.sum(x, list(axes)),
    "reduce_mean": lambda x, axes: relay.mean(x, list(axes)),
    "sigmoid": lambda x, _: relay.sigmoid(x),
}
_THREADS = (64, 128, 256)
_MOST_LANES = 4
_MOST_HELD = 160


def hardware_params() -> Any:
    """The limits that every CUDA card has, so that none need be present."""
    return auto_scheduler.HardwareParams(
        num_cores=-1,
        vector_unit_bytes=VECTOR_BYTES,
        cache_line_bytes=64,
        max_shared_memory_per_block=48 << 10,
        max_local_memory_per_block=2**31 - 1,
        max_threads_per_block=1024,
        max_vthread_extent=8,
        warp_size=32,
    )


def relay_module(problem: DenseCall) -> Any:
    """A Relay model of that one operator."""
    if problem.op not in _RELAY_OPS:
        raise Declined(f"Relay has no {problem.op} to override")
    if problem.op.endswith("softmax") and len(problem.axes) > 1:
        problem = DenseCall.of(problem.workload)
    x = relay.var("x", shape=problem.shape, dtype=problem.dtype)
    return tvm.IRModule.from_expr(_RELAY_OPS[problem.op](x, problem.axes))


def task_for(problem: DenseCall, target: Any) -> Any:
    """Extracted from a model, so that its key is the one that `relay.build` looks up."""
    problem.check()
    with override():
        options = {"hardware_params": hardware_params(), "include_simple_tasks": True}
        (task,), _ = auto_scheduler.extract_tasks(relay_module(problem), {}, target, **options)
    return task


def search_task(
    op: str, shape: tuple[int, ...], target: Any, *, axis: Any = -1, dtype: Any = "float32"
) -> Any:
    """The `SearchTask` of "softmax", "log_softmax", "reduce_sum", "reduce_mean" or "sigmoid"."""
    op = parse_op(op)
    dtype = parse_dtype(dtype)
    origin: Any = describe(op, inputs_of(op, tuple(shape), dtype), axis)[0].origin
    problem = DenseCall(op, origin[0], origin[1], dtype)
    try:
        return task_for(problem, target)
    except Declined as reason:
        raise ValueError(f"{op} of shape {problem.shape} has no task: {reason}") from None


def _spatial_graph(task: Any) -> Graph | None:
    outs = [task.compute_dag.ops[-1].output(0)]
    totals = sum(map(is_total, stages(outs)))
    try:
        graph = read(outs, {0: "sigmoid", 1: "reduce_sum"}.get(totals, "softmax"))
    except Declined:
        return None
    return graph if graph.problem.workload.is_spatial or not totals else None


def _moving(iterators: Any, shape: Any) -> list[Any]:
    return [each for each, extent in zip(iterators, shape, strict=False) if int(extent) > 1]


def _sketch(state: Any, graph: Graph, threads: int, vector: int) -> Any:
    """Each thread takes `vector` neighbouring positions, and the whole axis at each."""
    output, problem = graph.output, graph.problem
    normalizes, length = problem.workload.kind == "normalize", int(problem.workload.length)  # type: ignore[arg-type]
    holds = length * vector <= _MOST_HELD
    result = state.cache_write(output, "local")
    bodies: Mapping[Any, Any] = {**{total: total for total in graph.totals}, output: result}
    arrays = readers_of(bodies) if holds else {}
    loads = [(state.cache_read(array, "local", by), array) for array, by in arrays.items()]
    for tensor in graph.inlined:
        state.compute_inline(tensor)

    state.split(output, _moving(state[output].iters, output.shape)[-1], [vector])
    loops = list(state[output].iters)
    last = max(n for n, extent in enumerate(output.shape) if int(extent) > 1)
    lanes = loops.pop(last + 1)
    reduced = [n for n in problem.axes if normalizes and n < last]
    kept = [loop for n, loop in enumerate(loops) if n not in reduced]
    along = [loops[n] for n in reduced]
    state.reorder(output, [*kept, *along, lanes])
    fused = state.fuse(output, kept) if len(kept) > 1 else kept[0]
    block, thread = state.split(output, fused, [threads])
    state.bind(output, block, "blockIdx.x")
    thread = state.bind(output, thread, "threadIdx.x")
    if holds:
        along = [state.unroll(output, loop) for loop in along]
    state.vectorize(output, lanes)

    state.compute_at(result, output, [thread, *along][-1])
    for total in reversed([total for total in graph.totals if total is not output]):
        state.compute_at(total, output, thread)
    for load, array in loads:
        state.compute_at(load, output, thread)
        state.vectorize(load, _moving(state[load].iters, array.shape)[-1])
    for stage in (result, *(t for t in graph.totals if t is not output), *dict(loads)):
        for loop in list(state[stage].iters) if holds else ():
            if loop.annotation == 0:
                state.unroll(stage, loop)
    return state.state_object


def sketch_rule() -> Any:
    """A callback for `SketchPolicy(init_search_callbacks=...)`. Ansor's own rules stay as well."""
    rule = auto_scheduler.PreloadCustomSketchRule

    def applies(policy: Any, state: Any, stage: int) -> int:
        is_output = stage == len(state.stages) - 1 and not state.transform_steps
        return rule.APPLY if is_output and _spatial_graph(policy.search_task) else rule.PASS

    def sketches(policy: Any, state: Any, _: int) -> list[list[Any]]:
        graph, dag = _spatial_graph(policy.search_task), policy.search_task.compute_dag
        assert graph
        widest = min(_MOST_LANES, VECTOR_BYTES // ITEMSIZE[graph.problem.dtype])
        vectors = [n for n in (1, 2, 4) if n <= widest and graph.problem.last_extent % n == 0]
        choices = itertools.product(_THREADS, vectors)
        return [[_sketch(State(state, dag), graph, *choice), -1] for choice in choices]

    return rule(applies, sketches, "tvm_softmax.spatial")
