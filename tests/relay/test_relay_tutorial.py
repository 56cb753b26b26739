"""AutoTVM as its tutorial uses it: TVM's own tuner and builder, and on a GPU its runner too."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import relay_aid
import tvm
from relay_support import TARGET, assert_right, random, run_model
from tvm import autotvm, relay, rpc
from tvm.rpc.tracker import Tracker

from tvm_softmax.cuda import gpu
from tvm_softmax.relay import templates


class LaterIsFaster(autotvm.measure.measure.Runner):
    def get_build_kwargs(self):
        return {"checks": {"gpu": {"max_shared_memory_per_block": 48 << 10}}}

    def run(self, inputs, built):
        assert all(isinstance(each, autotvm.measure.measure_methods.BuildResult) for each in built)
        return [autotvm.MeasureResult([1 / time.monotonic()], 0, 0, 0) for _ in built]


@pytest.fixture
def runner(tmp_path, monkeypatch):
    # TVM's workers are fresh processes, which need the shim too.
    shim = f"import relay_aid; relay_aid.install({gpu.count() > 0})"
    (tmp_path / "sitecustomize.py").write_text(shim)
    tools = Path(relay_aid.__file__).parent
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{tools}:{tools.parent}", prepend=os.pathsep)
    if not gpu.count():
        yield LaterIsFaster(n_parallel=1)
        return
    with ExitStack() as owner:
        owner.callback((tracker := Tracker("127.0.0.1", 19390, 19490, silent=True)).terminate)
        where = "127.0.0.1", tracker.port
        owner.callback(rpc.Server("127.0.0.1", 19490, 19590, tracker_addr=where, key="a").terminate)
        yield autotvm.RPCRunner("a", *where, timeout=60, n_parallel=1)


@pytest.mark.usefixtures("overridden")
@pytest.mark.parametrize("op", ["softmax", pytest.param("norm", marks=pytest.mark.thorough)])
def test_xgb_tuner_writes_a_log_that_applies(op, runner, tmp_path):
    x, log = relay.var("x", shape=(3, 8)), str(tmp_path / "log")
    y = relay.nn.softmax(x) if op == "softmax" else relay.nn.l2_normalize(x, 1e-12, [1])
    (task,) = autotvm.task.extract_from_program(model := tvm.IRModule.from_expr(y), {}, TARGET)
    # Two rounds, so that the cost model is trained and consulted.
    tuner = autotvm.tuner.XGBTuner(task, plan_size=2, num_threads=1)
    option = autotvm.measure_option(autotvm.LocalBuilder(timeout=60, n_parallel=1), runner)
    features = tuner.cost_model._get_feature(range(len(task.config_space)))
    assert len({*map(bytes, features)}) == len(task.config_space)
    tuner.tune(3, option, callbacks=[autotvm.callback.log_to_file(log)])
    assert [result.error_no for _, result in autotvm.record.load_from_file(log)] == [0, 0, 0]
    with autotvm.apply_history_best(log):
        ran = run_model(model, {"x": (values := random((3, 8)))})
    assert ran.plans == [templates.plan_of(tuner.best_config)]
    if op == "softmax":
        assert_right(op, values, ran.output, 1)
