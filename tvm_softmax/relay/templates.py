"""The AutoTVM template: its one knob holds a plan, and its fallback is the planner's choice."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import autotvm, te

from ..planner.plan import FAMILIES, Plan
from . import plans
from .graph import DenseCall, read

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


def _task_arguments(problem: DenseCall) -> tuple[Any, ...]:
    """Shapes that merge to the same workload share a task, and so do sum and mean."""
    op = "reduce_sum" if problem.op == "reduce_mean" else problem.op
    _, shape, axes, dtype = DenseCall.of(problem._replace(op=op).workload)
    # A flag for each axis: AutoTVM cannot take the empty tuple that a map's axes are.
    return op, shape, tuple(int(axis in axes) for axis in range(len(shape))), dtype


def problem_of(op: str, shape: tuple[int, ...], reduced: tuple[int, ...], dtype: str) -> DenseCall:
    return DenseCall(op, shape, tuple(axis for axis, flag in enumerate(reduced) if flag), dtype)


@autotvm.template(NAME)
def _template(*arguments: Any) -> tuple[Any, list[Any]]:
    from .schedules import with_plan

    problem, config = problem_of(*arguments), autotvm.get_config()
    x = te.placeholder(problem.shape, problem.dtype, "x")
    out = problem.define(x)
    space = plans.candidates(problem, plans.device_of(tvm.target.Target.current()))
    # A split knob, because the cost model sees each of its numbers, and a record stores them.
    numbers = [_numbers(plan) for plan in space]
    options = {"policy": "candidate", "num_outputs": len(numbers[0]), "candidate": numbers}
    config.define_split(_KNOB, config.axis(1), **options)
    config.add_flop(problem.workload.rows * problem.workload.length)
    plan = space[0] if config.is_fallback else plan_of(config)
    return with_plan(read([out], problem.op), plan), [x, out]


def create_task(problem: DenseCall, target: Any) -> Any:
    return autotvm.task.create(NAME, _task_arguments(problem), target)


def plan_for(problem: DenseCall, relay_op: Any = None) -> Plan:
    """The plan of the best record in force. While tasks are being extracted, adds this one."""
    target, arguments = tvm.target.Target.current(), _task_arguments(problem)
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
    return plans.choose(problem, plans.device_of(target)) if config.is_fallback else plan_of(config)
