"""`te.Schedule`s for whole fused graphs, called as TOPI's are."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te, topi

from ..planner.plan import Plan
from . import maps, reductions, short_rows, templates
from .graph import Declined, Graph, Tensor, is_total, read, stages, streams
from .plans import fit

log = logging.getLogger("tvm_softmax.relay")
# Stock TVM moves four float16 values at a time wherever their total count allows it.
_STOCK_LANES = 4


def with_plan(graph: Graph, plan: Plan) -> Any:
    problem = graph.problem
    plan = fit(problem, plan)
    log.info("%s: %s", problem.workload, plan, extra={"plan": plan})
    schedule = te.create_schedule(graph.output.op)
    family = {"map": maps, "short-rows": short_rows}.get(plan.family, reductions)
    family.apply(schedule, graph, plan)
    for tensor in graph.inlined:
        schedule[tensor].compute_inline()
    return schedule


def planned(outs: Sequence[Tensor], op: str, relay_op: Any = None) -> Any:
    """The schedule of the best record, or of the planner's choice. Raises `Declined`."""
    graph = read(outs, op)
    problem = graph.problem
    if op == "sigmoid" and problem.dtype == "float16":
        whole, last = math.prod(problem.shape), problem.last_extent
        if whole % _STOCK_LANES == 0 and last % _STOCK_LANES:
            raise Declined("its last axis is not a whole number of vectors")
    if op == "sigmoid" and problem.dtype == "bfloat16" and not streams(graph.output):
        raise Declined("its bfloat16 inputs cannot be loaded as vectors")
    return with_plan(graph, templates.plan_for(problem, relay_op))


def stage_by_stage(outs: Sequence[Tensor]) -> Any:
    """Right for any graph of `te.compute`s: a kernel for each reduction and each output."""
    schedule = te.create_schedule([out.op for out in outs])
    for tensor in stages(outs):
        if is_total(tensor) or any(tensor.op == out.op for out in outs):
            topi.cuda.injective.schedule_injective_from_existing(schedule, tensor)
        else:
            schedule[tensor].compute_inline()
    return schedule


def _schedule(outs: Tensor | Sequence[Tensor], op: str) -> Any:
    outs = [outs] if isinstance(outs, te.Tensor) else list(outs)
    if not outs or not all(isinstance(out, te.Tensor) for out in outs):
        raise TypeError("outs must be a te.Tensor or a list of them")
    with tvm.target.Target.current() or tvm.target.Target("cuda"):
        try:
            return planned(outs, op)
        except Declined as reason:
            log.info("%s is scheduled stage by stage: %s", outs[0].op.name, reason)
            return stage_by_stage(outs)


def schedule_softmax(outs: Tensor | Sequence[Tensor]) -> Any:
    """Schedules a softmax from `tvm_softmax.ops` or `topi.nn`, with any elementwise epilogue."""
    return _schedule(outs, "softmax")


def schedule_log_softmax(outs: Tensor | Sequence[Tensor]) -> Any:
    """As `schedule_softmax`, with the tuning records of log_softmax."""
    return _schedule(outs, "log_softmax")


def schedule_reduce(outs: Tensor | Sequence[Tensor]) -> Any:
    """Schedules a sum or mean, with whatever is fused before and after it."""
    return _schedule(outs, "reduce_sum")


def schedule_elementwise(outs: Tensor | Sequence[Tensor]) -> Any:
    """Schedules a chain of elementwise and broadcast stages."""
    return _schedule(outs, "sigmoid")
