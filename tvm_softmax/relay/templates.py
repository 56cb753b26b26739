"""The AutoTVM template: its one knob holds a plan, and its fallback is the planner's choice."""

from __future__ import annotations

import itertools
import math
from typing import Any

import tvm
from tvm import autotvm

from ..planner.plan import FAMILIES, Plan
from ..support.dtypes import FLOATS
from ..workload.workload import Workload
from . import plans
from .calls import DEFINITIONS, DenseCall
from .graph import Graph

# The version is that of the task's arguments and of the knob's fields.
NAME = "tvm_softmax_v1.cuda"
_KNOB = "plan"
_FIELDS = ("threads", "vector", "items", "axis_threads", "position_threads", "parts", "streamed")


def _numbers(plan: Plan) -> list[int]:
    return [FAMILIES.index(plan.family), *(int(getattr(plan, field)) for field in _FIELDS)]


def plan_of(config: Any) -> Plan:
    family, *numbers = config[_KNOB].size
    fields = dict(zip(_FIELDS, numbers, strict=True))
    return Plan(FAMILIES[family], streamed=bool(fields.pop("streamed")), **fields)


def _stored_name(workload: Workload) -> str:
    """The operator whose records serve a graph, whatever is fused around its reductions."""
    results = [reduction.results[0] for reduction in workload.graph.reductions]
    logged = any(n.op.endswith("log") and n.args[0] in results for n in workload.graph.nodes)
    return {
        ("map",): "sigmoid",
        ("reduce", "sum"): "reduce_sum",
        ("normalize", "max", "sum"): "log_softmax" if logged else "softmax",
    }.get((workload.kind, *(result.op for result in results)), workload.name)


def _task_arguments(workload: Workload) -> tuple[Any, ...]:
    """Those of the bare operator, whose neighbouring axes merge even if an epilogue's would not."""
    dims: Any = zip(workload.reduced, workload.extents, strict=True)
    runs = itertools.groupby(dims, lambda dim: int(dim[0]))
    # A flag for each axis: AutoTVM cannot take the empty tuple that a map's axes are.
    flags, shape = zip(*((flag, math.prod(n for _, n in run)) for flag, run in runs), strict=True)
    # Relay fuses casts before a map or a sum, and after a softmax.
    result = workload.outputs[0].dtype
    dtype = result if workload.kind != "normalize" and result in FLOATS else workload.lead.dtype
    return _stored_name(workload), shape, flags, dtype


@autotvm.template(NAME)
def _template(op: str, shape: tuple[int, ...], reduced: tuple[int, ...], dtype: str) -> Any:
    from .schedules import with_plan

    axes, config = tuple(axis for axis, flag in enumerate(reduced) if flag), autotvm.get_config()
    graph, tensors = DenseCall(op, shape, axes, dtype).traced()
    space = plans.candidates(graph, plans.device_of(tvm.target.Target.current()))
    # A split knob, because the cost model sees each of its numbers, and a record stores them.
    numbers = [_numbers(plan) for plan in space]
    options = {"policy": "candidate", "num_outputs": len(numbers[0]), "candidate": numbers}
    config.define_split(_KNOB, config.axis(1), **options)
    config.add_flop(math.prod(shape))
    return with_plan(graph, space[0] if config.is_fallback else plan_of(config)), tensors


def create_task(problem: DenseCall, target: Any) -> Any:
    return autotvm.task.create(NAME, _task_arguments(problem.workload), target)


def plan_for(graph: Graph, relay_op: Any = None) -> Plan:
    """The plan of the best record in force. While tasks are being extracted, adds this one."""
    target, arguments = tvm.target.Target.current(), _task_arguments(graph.workload)
    chosen = plans.choose(graph, plans.device_of(target))
    if arguments[0] not in DEFINITIONS.values() or arguments[-1] not in FLOATS:
        return chosen
    extraction = autotvm.task.TaskExtractEnv.current
    if extraction is not None and extraction.tracing:
        wanted = extraction.wanted_relay_ops
        if wanted is None or relay_op in wanted:
            extraction.add_task(NAME, arguments)
    # A workload with no record is no cause for AutoTVM's warning.
    before, autotvm.GLOBAL_SCOPE.silent = autotvm.GLOBAL_SCOPE.silent, True
    try:
        config = autotvm.DispatchContext.current.query(target, (NAME, *arguments))
    finally:
        autotvm.GLOBAL_SCOPE.silent = before
    return chosen if config.is_fallback else plan_of(config)
