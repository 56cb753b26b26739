"""Builds Relay models and TE schedules for CUDA, and runs them on the emulator."""

import logging
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import reference
import relay_aid
import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule

from tvm_softmax.relay.ansor import relay_module
from tvm_softmax.relay.calls import DenseCall
from tvm_softmax.relay.choices import log, with_plan
from tvm_softmax.support.dtypes import numpy_dtype

TARGET = "cuda -arch=sm_90"


class Ran(NamedTuple):
    outputs: list
    calls: list
    plans: list
    messages: str

    @property
    def output(self):
        (only,) = self.outputs
        return only

    @property
    def families(self):
        return [plan.family for plan in self.plans]


@contextmanager
def logged():
    records, level = [], log.level
    handler = logging.Handler()
    handler.emit = records.append
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield records
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def plans_in(records):
    return [record.plan for record in records if hasattr(record, "plan")]


def random(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(0, 3, shape).astype(numpy_dtype(dtype))


def _on_device(array):
    result = tvm.nd.empty(array.shape, array.dtype.name, tvm.cuda())
    return result.copyfrom(array.view("uint16") if array.dtype.name == "bfloat16" else array)


def _on_host(array):
    return array.numpy().view(numpy_dtype(str(array.dtype)))


def _ran(arrays, calls, records):
    messages = "\n".join(record.getMessage() for record in records)
    return Ran([*map(_on_host, arrays)], calls, plans_in(records), messages)


def run_model(model, inputs, opt_level=3, params=None, config=None, execute=True):
    model = model if isinstance(model, tvm.IRModule) else tvm.IRModule.from_expr(model)
    with logged() as records, tvm.transform.PassContext(opt_level, config=config):
        library = relay.build(model, TARGET, params=params)
    executor = GraphModule(library["default"](tvm.cuda()))
    for name, array in inputs.items():
        executor.set_input(name, _on_device(array))
    with relay_aid.recording(run=execute) as calls:
        executor.run()
    count = executor.get_num_outputs() if execute else 0
    return _ran(map(executor.get_output, range(count)), calls, records)


def run_schedule(make_schedule, inputs, *outs):
    """`inputs` is a list of (placeholder, array), or of (variable, number)."""
    with logged() as records, tvm.target.Target(TARGET):
        schedule = make_schedule(outs if outs[1:] else outs[0])
    module = tvm.build(schedule, [*(tensor for tensor, _ in inputs), *outs], TARGET)
    results = [tvm.nd.empty([int(n) for n in out.shape], out.dtype, tvm.cuda()) for out in outs]
    with relay_aid.recording() as calls:
        module(*(_on_device(x) if isinstance(x, np.ndarray) else x for _, x in inputs), *results)
    return _ran(results, calls, records)


def assert_right(op, x, result, axes):
    assert result.dtype.kind == "i" if op.startswith("arg") else result.dtype == x.dtype
    assert reference.check(op, {"x": x}, result, axes) <= 1


def check_op(op, x, axes, **options):
    """Runs a Relay model of one operator, and compares it with float64."""
    ran = run_model(relay_module(DenseCall(op, x.shape, axes, x.dtype.name)), {"x": x}, **options)
    assert_right(op, x, ran.output, axes)
    return ran


def check_plan(problem, plan, x=None):
    x = random(problem.shape, problem.dtype) if x is None else x
    graph, (tensor, out) = problem.traced()
    ran = run_schedule(lambda _: with_plan(graph, plan), [(tensor, x)], out)
    assert_right(problem.op, x, ran.output, problem.axes)
    return ran
