"""`te.Schedule`s for whole fused graphs, called as TOPI's are."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te, topi

from ..ops.stages import known
from ..planner.plan import WARP, Plan
from ..support.dtypes import FLOATS
from . import maps, reductions, short_rows, templates
from .graph import Declined, Graph, Tensor, is_reduction, read, stages
from .plans import fit

log = logging.getLogger("tvm_softmax.relay")
# Stock TVM moves four float16 values at a time wherever their total count allows it.
_STOCK_LANES = 4


def with_plan(graph: Graph, plan: Plan) -> Any:
    plan = fit(graph, plan)
    log.info("%s: %s", graph.workload, plan, extra={"plan": plan})
    schedule = te.create_schedule(graph.output.op)
    family = {"map": maps, "short-rows": short_rows}.get(plan.family, reductions)
    family.apply(schedule, graph, plan)
    for tensor in graph.inlined:
        schedule[tensor].compute_inline()
    return schedule


def planned(outs: Sequence[Tensor], relay_op: Any = None) -> Any:
    """The schedule of the best record, or of the planner's choice. Raises `Declined`."""
    graph, dtype = read(outs), outs[0].dtype
    if graph.workload.kind == "map":
        if dtype not in FLOATS:
            raise Declined(f"{dtype} is not a floating-point type")
        whole: Any = graph.workload.rows
        if dtype == "float16" and whole % _STOCK_LANES == 0 and graph.last_extent % _STOCK_LANES:
            raise Declined("its last axis is not a whole number of vectors")
        if dtype == "bfloat16" and not graph.streams[graph.output.op]:
            raise Declined("its bfloat16 inputs cannot be loaded as vectors")
    return with_plan(graph, templates.plan_for(graph, relay_op))


def stage_by_stage(outs: Sequence[Tensor]) -> Any:
    """Stock TVM's kernel for each stage that cannot be inlined. An external one has its own."""
    schedule, tensors = te.create_schedule([out.op for out in outs]), stages(outs)
    external = [tensor for tensor in tensors if not isinstance(tensor.op, te.ComputeOp)]
    stored = {each.op for each in (*outs, *(x for t in external for x in t.op.input_tensors))}
    for tensor in (tensor for tensor in tensors if isinstance(tensor.op, te.ComputeOp)):
        op, sizes = tensor.op, known([axis.dom.extent for axis in tensor.op.reduce_axis])
        if op.num_outputs == 1 and None not in sizes and math.prod(sizes) > WARP:
            topi.cuda.reduction._schedule_reduce(op, schedule)
        elif op.num_outputs > 1 or is_reduction(tensor) or op in stored:
            topi.cuda.injective.schedule_injective_from_existing(schedule, tensor)
        else:
            schedule[tensor].compute_inline()
    return schedule


def schedule(outs: Tensor | Sequence[Tensor]) -> Any:
    """Schedules a TE graph for CUDA. One that no family holds goes stage by stage, and the logger
    `tvm_softmax.relay` says why."""
    outs = [outs] if isinstance(outs, te.Tensor) else list(outs)
    if not outs or not all(isinstance(out, te.Tensor) for out in outs):
        raise TypeError("outs must be a te.Tensor or a list of them")
    with tvm.target.Target.current() or tvm.target.Target("cuda"):
        try:
            return planned(outs)
        except Declined as reason:
            log.info("%s is scheduled stage by stage: %s", outs[0].op.name, reason)
            return stage_by_stage(outs)
