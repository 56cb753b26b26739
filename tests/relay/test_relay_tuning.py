"""AutoTVM and Ansor: tasks, jobs, and records taking effect in `relay.build`."""

import io
import itertools
import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import relay_aid
import tvm
from relay_support import TARGET, assert_right, check_op, random, run_model, run_schedule
from tvm import auto_scheduler, autotvm, relay, te, topi
from tvm.rpc.tracker import Tracker as TrackerServer

import tvm_softmax as ts
from tvm_softmax.api.operators import describe
from tvm_softmax.bench.cases import REFERENCE
from tvm_softmax.cli import main
from tvm_softmax.cuda import gpu
from tvm_softmax.planner.devices import parse_device
from tvm_softmax.relay import plans, templates, tune
from tvm_softmax.relay.ansor import relay_module
from tvm_softmax.relay.calls import DenseCall
from tvm_softmax.relay.choices import Generated
from tvm_softmax.tuning import pool
from tvm_softmax.tuning.job import Job, Tracker
from tvm_softmax.workload.layouts import dense

LOGS = Path(__file__).parents[2] / "tuning_logs"
SMALL = DenseCall("softmax", (2, 5, 6, 16), (1,), "float32")
WITH_ANSOR = {"relay.backend.use_auto_scheduler": True}

pytestmark = pytest.mark.usefixtures("overridden")


def problem_of(name):
    case = REFERENCE[name]
    return DenseCall(case.op, case.shape, case.axis, case.dtype)


def launches(schedule, tensors):
    module = tvm.build(schedule, list(tensors), TARGET)
    arrays = [tvm.nd.empty([int(n) for n in t.shape], t.dtype, tvm.cuda()) for t in tensors]
    with relay_aid.recording(run=False) as calls:
        module(*arrays)
    return [call.launch for call in calls]


def best_of(records):
    """None if every one failed or was set aside."""
    right = [pair for pair in records if not pair[1].error_no]
    return min(right, key=lambda pair: float(pair[1].costs[0]))[0] if right else None


def autotvm_applies(path, problem):
    """Whether the log has a record for it. Either way, asserts what a build then launches."""
    task = templates.create_task(problem, TARGET)
    records = autotvm.record.load_from_file(str(path))
    best = best_of(pair for pair in records if pair[0].task.workload == task.workload)
    ran = rebuilt("autotvm", path, relay_module(problem))
    assert ran.plans == [templates.plan_of(best.config if best else task.config_space.get(0))]
    return best is not None


def ansor_applies(path, problem):
    task = ts.relay.search_task(*problem[:2], TARGET, axis=problem.axes, dtype=problem.dtype)
    records = auto_scheduler.load_records(str(path))
    best = best_of(pair for pair in records if pair[0].task.workload_key == task.workload_key)
    ran = rebuilt("ansor", path, relay_module(problem))
    assert len(ran.plans) == (best is None)
    if best:
        recorded = launches(*task.compute_dag.apply_steps_from_state(best.state))
        assert [call.launch for call in ran.calls] == recorded
    return best is not None


APPLIES = {"autotvm": autotvm_applies, "ansor": ansor_applies}


@pytest.mark.in_turn("tuner", "name", every=5, always="segmentation")
@pytest.mark.parametrize("tuner", APPLIES)
@pytest.mark.parametrize("name", REFERENCE)
def test_the_shipped_logs_apply(tuner, name):
    # An Ansor log has a record in force only where one beat the default.
    assert APPLIES[tuner](LOGS / f"{tuner}.json", problem_of(name)) or tuner == "ansor"


@pytest.mark.parametrize("tuner", APPLIES)
def test_the_shipped_logs_have_trials_of_every_workload(tuner):
    records = [*map(json.loads, records_in(LOGS / f"{tuner}.json"))]
    tasks = {str(each["input"][2] if tuner == "autotvm" else each["i"][0][0]) for each in records}
    assert len(tasks) == len(REFERENCE)


def head():
    x = relay.var("x", shape=SMALL.shape)
    total = relay.mean(relay.nn.softmax(x, 1), 3)
    return tvm.IRModule.from_expr(relay.Tuple([total, relay.tanh(x)]))


def test_autotvm_extracts_a_task_for_each_kernel():
    tasks = autotvm.task.extract_from_program(head(), {}, TARGET)
    assert sorted(task.args[0] for task in tasks) == ["reduce_sum", "sigmoid", "softmax"]
    only = [relay.op.get("nn.softmax")]
    (task,) = autotvm.task.extract_from_program(head(), {}, TARGET, ops=only)
    space = [templates.plan_of(task.config_space.get(n)) for n in range(len(task.config_space))]
    merged = SMALL._replace(shape=(2, 5, 96))
    by_primitives = plans.candidates(merged.traced()[0], plans.device_of(TARGET))
    assert tuple(space[: len(by_primitives)]) == by_primitives
    assert {type(plan) for plan in space[len(by_primitives) :]} == {Generated}


@pytest.mark.parametrize(
    ("define", "arguments"),
    [
        (lambda x, y: (relay.nn.softmax(x, 1) * y).astype("float16"), ("softmax", (2, 5, 96))),
        (lambda x, y: relay.nn.log_softmax(x, 1) + y, ("log_softmax", (2, 5, 96))),
        (lambda x, y: relay.log(relay.nn.softmax(x, 1) + y), ("softmax", (2, 5, 96))),
        (lambda x, y: relay.mean(x * y, 1), ("reduce_sum", (2, 5, 96))),
        (lambda x, y: relay.sum(relay.transpose(x, (0, 3, 1, 2)), 1), ("reduce_sum", (2, 16, 30))),
        (lambda x, y: relay.sum(relay.concatenate([x, x], 1), 1), ("reduce_sum", (2, 10, 96))),
        (lambda x, y: relay.tanh(x) + y, ("sigmoid", (960,))),
    ],
)
def test_a_fused_group_has_the_task_of_its_bare_operator(define, arguments):
    model = define(relay.var("x", shape=SMALL.shape), relay.var("y", shape=(16,)))
    (task,) = autotvm.task.extract_from_program(tvm.IRModule.from_expr(model), {}, TARGET)
    assert task.args == (*arguments, (0, 1, 0)[: len(arguments[1])], "float32")


def test_ansors_keys_are_the_first_releases():
    """A record is found by a hash of the definition's text."""
    stored = json.loads(Path(__file__).with_name("ansor_keys.json").read_text())
    for op, axes, dtype, keepdims, key in stored:
        x = tvm.te.placeholder((2, 15, 64), dtype, "x")
        out = DenseCall(op, (2, 15, 64), tuple(axes), dtype).define(x, keepdims)
        assert json.loads(auto_scheduler.ComputeDAG([x, out]).workload_key())[0] == key, (op, dtype)


def test_ansors_keys_of_the_extremes_are_stocks():
    x = relay.var("x", shape=SMALL.shape)
    model = tvm.IRModule.from_expr(relay.Tuple([relay.max(x, 1), relay.argmin(x, 1)]))

    def keys():
        tasks, _ = auto_scheduler.extract_tasks(model, {}, TARGET, hardware_params=params)
        return {task.workload_key for task in tasks}

    params = ts.relay.hardware_params()
    ours = keys()
    ts.relay.unregister()
    assert (len(ours), ours) == (2, keys())
    y = ts.ops.reduce_max(tvm.te.placeholder((4, 8)), 1)
    assert auto_scheduler.ComputeDAG([y]).workload_key() not in ours


def test_a_record_replaces_the_planners_choice(tmp_path):
    task, x = templates.create_task(SMALL, TARGET), random(SMALL.shape)
    (untuned,) = check_op("softmax", x, (1,)).plans
    assert untuned == plans.choose(SMALL.traced()[0], plans.device_of(TARGET))
    configs = map(task.config_space.get, range(len(task.config_space)))
    config = next(
        c for c in configs if templates.plan_of(c).axis_threads == 2 * untuned.axis_threads
    )
    record = autotvm.MeasureInput(task.target, task, config), autotvm.MeasureResult((1,), 0, 1, 0)
    (tmp_path / "log").write_text(autotvm.record.encode(*record) + "\n")
    with autotvm.apply_history_best(str(tmp_path / "log")):
        ran = check_op("softmax", x, (1,))
    assert ran.plans == [templates.plan_of(config)]
    assert ran.calls[0].launch.block[1] == 2 * untuned.axis_threads


def test_ansor_extracts_the_same_task_and_falls_back_on_the_planner():
    params = ts.relay.hardware_params()
    tasks, _ = auto_scheduler.extract_tasks(head(), {}, TARGET, hardware_params=params)
    ours = ts.relay.search_task("softmax", SMALL.shape, TARGET, axis=1)
    assert ts.relay.search_task("softmax", SMALL.shape, "8.6", axis=1).target.arch == "sm_86"
    assert len(tasks) == 2
    assert ours.workload_key in [task.workload_key for task in tasks]
    assert check_op("softmax", random(SMALL.shape), (1,), config=WITH_ANSOR).families == ["spatial"]
    with pytest.raises(ValueError, match="one element"):
        ts.relay.search_task("softmax", (4, 1), TARGET)


@pytest.mark.parametrize(
    "problem",
    [
        SMALL._replace(dtype="float16"),
        DenseCall("log_softmax", (200, 8), (0,), "float32"),
        DenseCall("reduce_mean", (3, 4, 5, 8), (0, 2), "float32"),
        DenseCall("reduce_max", (3, 5, 8), (1,), "float32"),
        DenseCall("sigmoid", (3, 100), (), "float32"),
    ],
)
def test_the_sketch_rule_binds_the_positions_in_one_kernel(problem, tmp_path):
    task = ts.relay.search_task(*problem[:2], TARGET, axis=problem.axes, dtype=problem.dtype)
    rules = [ts.relay.sketch_rule()]
    policy = auto_scheduler.SketchPolicy(task, verbose=0, init_search_callbacks=rules)
    ours = [sketch for sketch in policy.generate_sketches() if "vectorize" in str(sketch)]
    result = auto_scheduler.MeasureResult([1.0], 0, "", 1, 0)
    log = str(tmp_path / "log")
    auto_scheduler.save_records(log, [auto_scheduler.MeasureInput(task, ours[-1])], [result])
    with auto_scheduler.ApplyHistoryBest(log):
        x = random(problem.shape, problem.dtype)
        ran = check_op(problem.op, x, problem.axes, config=WITH_ANSOR)
    assert not ran.plans
    assert [call.launch.block for call in ran.calls] == [(256, 1, 1)]


class CountingRunner:
    """Needs no compiler: a candidate's time is the number of threads that it launches."""

    # What the default's time is multiplied by when the best are timed again.
    handicap = 1e6

    def __init__(self, emulate):
        self.worker = io.StringIO()

    def describe(self):
        facts = {"device": vars(parse_device(TARGET)), "card": "a card", "emulated": False}
        return facts | {"version": ts.__version__}

    def measure(self, request, timeout):
        def seconds(candidate):
            return 1e-6 * sum(math.prod(tags.values()) for _, tags, _ in candidate["launches"])

        times = [[seconds(each)] for each in request["candidates"]]
        times[0][0] *= self.handicap if request["rounds"] else 1
        return {"seconds": times}


@pytest.fixture
def counting(monkeypatch):
    monkeypatch.setattr(pool, "Runner", CountingRunner)
    monkeypatch.setattr(tune, "_POPULATION", 8)
    monkeypatch.setattr(tune, "_ROUND", 3)


@pytest.mark.parametrize("tuner", APPLIES)
def test_a_killed_job_resumes_and_its_records_apply(tuner, tmp_path, counting):
    job, log = Job({"small": SMALL.workload}, tmp_path, tuner, trials=2), tmp_path / f"{tuner}.json"
    (first,) = tune.run(job)
    earlier = records_in(log)
    log.write_text(log.read_text() + earlier[0][:40])
    # Past the first round, so that the cost model is trained and consulted.
    (second,) = tune.run(replace(job, trials=6))
    lines = records_in(log)
    assert (first.trials, second.trials, lines[:2]) == (2, 6, earlier)
    candidates = {json.dumps(r.get("config") or r["i"]) for r in map(json.loads, lines)}
    assert len(candidates) == len(lines) == 6
    assert second.tuned <= first.tuned
    assert APPLIES[tuner](log, SMALL)


def records_in(log):
    return re.findall(r"^(?:# not applied: )?(\{.*)", log.read_text(), re.M)


def norm():
    x, ones = relay.var("x", shape=(64, 32)), relay.const(np.ones(32, "float32"))
    return tvm.IRModule.from_expr(relay.nn.relu(relay.nn.layer_norm(x, ones, ones)))


def extracted(tuner, model):
    if tuner == "autotvm":
        return autotvm.task.extract_from_program(model, {}, TARGET)
    return auto_scheduler.extract_tasks(model, {}, TARGET, None, ts.relay.hardware_params())[0]


def rebuilt(tuner, log, model, inputs=None):
    applying = {"autotvm": autotvm.apply_history_best, "ansor": auto_scheduler.ApplyHistoryBest}
    with applying[tuner](str(log)):
        config = WITH_ANSOR if tuner == "ansor" else None
        return run_model(model, inputs or {}, config=config, execute=bool(inputs))


@pytest.mark.parametrize("tuner", ["autotvm", "ansor"])
def test_records_apply_only_while_they_beat_the_default(tuner, tmp_path, counting, monkeypatch):
    log, tasks = tmp_path / f"{tuner}.json", extracted(tuner, norm())
    default = run_model(norm(), {}, execute=False).plans
    for handicap in (1e6, 1e-6, 1e6):
        monkeypatch.setattr(CountingRunner, "handicap", handicap)
        (outcome,) = ts.relay.tune_tasks(tasks, tmp_path, trials=2)
        assert (outcome.tuned == outcome.default) == (handicap < 1)
        assert (rebuilt(tuner, log, norm()).plans == default) == (handicap < 1)
        assert len(records_in(log)) == 2


@auto_scheduler.register_workload
def l2_norm(*shape):
    x = te.placeholder(shape, name="x")
    return [x, x / topi.sqrt(topi.sum(x * x, 1, keepdims=True))]


@autotvm.template("tests/l2_norm")
def l2_template(*shape):
    x, y = l2_norm(*shape)
    return ts.relay.schedule(y), [x, y]


@pytest.mark.parametrize("tuner", ["autotvm", "ansor"])
def test_a_users_graph_is_tuned_and_rebuilt_from_its_log(tuner, tmp_path, counting):
    shape, log = (4, 9, 32), str(tmp_path / f"{tuner}.json")
    if tuner == "autotvm":
        task = autotvm.task.create("tests/l2_norm", shape, TARGET)
        (outcome,) = ts.relay.tune_tasks([task], tmp_path, trials=2)
        with autotvm.apply_history_best(log), tvm.target.Target(TARGET):
            schedule, (x, y) = l2_template(*shape)
    else:
        limits = ts.relay.hardware_params()
        task = auto_scheduler.SearchTask(l2_norm, shape, target=TARGET, hardware_params=limits)
        (outcome,) = ts.relay.tune_tasks([task], tmp_path, trials=2)
        schedule, (x, y) = task.apply_best(log)
    ran = run_schedule(lambda _: schedule, [(x, values := random(shape))], y)
    threads = sum(math.prod(call.launch.grid + call.launch.block) for call in ran.calls)
    assert threads == round(outcome.tuned) < outcome.default
    np.testing.assert_allclose(ran.output, values / np.linalg.norm(values, 2, 1, True), 1e-5)


def test_tasks_that_are_not_ours_are_refused(tmp_path):
    dense = relay.nn.dense(relay.var("x", shape=(4, 8)), relay.var("w", shape=(8, 8)))
    theirs = extracted("autotvm", tvm.IRModule.from_expr(dense))
    with pytest.raises(ValueError, match="no task is row-wise"):
        ts.relay.tune_tasks(theirs, tmp_path)
    with pytest.raises(TypeError, match="all AutoTVM's"):
        ts.relay.tune_tasks([*theirs, "softmax"], tmp_path)


SAVED_AS = {
    "no-last-newline": lambda content: content[:-1],
    "cr": lambda content: content.replace(b"\n", b"\r"),
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "bom": lambda content: b"\xef\xbb\xbf" + content,
    "blank-lines": lambda content: b"# a note\n\n" + content + b" \n",
    "cut-off": lambda content: content + b'{"i": [["[',
}
READERS = {"autotvm": autotvm.record.load_from_file, "ansor": auto_scheduler.load_records}


@pytest.mark.parametrize(
    ("tuner", "change"), [*(("autotvm", change) for change in SAVED_AS), ("ansor", "cut-off")]
)
def test_resuming_keeps_every_record_and_tvm_opens_the_log(tuner, change, tmp_path, counting):
    shipped, log = (LOGS / f"{tuner}.json").read_bytes(), tmp_path / f"{tuner}.json"
    log.write_bytes(SAVED_AS[change](shipped))
    tune.run(Job({"small": SMALL.workload}, tmp_path, tuner, trials=1))
    assert shipped in log.read_bytes()
    assert len(list(READERS[tuner](str(log)))) == len(re.findall(rb"^\{", shipped, re.M)) + 1


@pytest.mark.parametrize("tuner", READERS)
def test_the_command_tunes_a_model_and_rejects_a_wrong_but_fast_candidate(
    tuner, tmp_path, capsys, monkeypatch
):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 13]>
        graph (float[n,5,8] x) => (float[n,5,8] y) { y = Softmax<axis=1>(x) }"""
    )
    onnx.save(model, tmp_path / "m.onnx")
    honest, count = tune.launches_of, itertools.count()

    def planted(build):
        """The second candidate saves every exponential."""
        candidate, pattern = honest(build), r"\b(_*expf|ts_ex2)\((?!float)"
        source = re.sub(pattern, "fabsf(", candidate["source"])
        return candidate | {"source": source} if next(count) == 1 else candidate

    monkeypatch.setattr(tune, "launches_of", planted)
    monkeypatch.setattr(tune, "_POPULATION", 8)
    emulate, logs = not gpu.count(), tmp_path / "logs"
    words = ["tune", str(tmp_path / "m.onnx"), "--tuner", tuner, "--input-shape", "4x5x8"]
    assert not main([*words, "--trials", "2", "--logs", str(logs), *["--emulate"] * emulate])
    assert re.search(r"softmax 4 x \[5\] x 8 float32 .* 2 \| +1 \|", capsys.readouterr().out)
    (log,) = logs.iterdir()
    assert log.name == (f"{tuner}-emulator.json" if emulate else f"{tuner}.json")
    assert sum(result.error_no > 0 for _, result in READERS[tuner](str(log))) == 1
    module, _ = relay.frontend.from_onnx(model, {"x": (4, 5, 8)})
    assert_right("softmax", x := random((4, 5, 8)), rebuilt(tuner, log, module, {"x": x}).output, 1)


def test_what_cannot_be_tuned_says_why(tmp_path, counting):
    masked, _ = describe("softmax", {"x": dense((4, 8), "float32"), "mask": dense((8,), "bool")}, 1)
    workloads = {"masked": masked, "other": SMALL._replace(op="logsumexp").workload}
    job = Job(workloads, tmp_path, "autotvm", trials=1)
    first, second = tune.run(job)
    assert "one dense array" in first.reason
    assert "no logsumexp" in second.reason
    (tmp_path / "autotvm.json").write_text("name,shape\n")
    with pytest.raises(ValueError, match="line 1 of"):
        tune.run(replace(job, workloads={"small": SMALL.workload}))


@pytest.mark.emulator
def test_a_job_through_a_tracker(tmp_path):
    tracker = TrackerServer("127.0.0.1", 19190, 19290, silent=True)
    options = ["--rpc", f"127.0.0.1:{tracker.port}", "--key", "card", "--port", "19290"]
    command = [sys.executable, "-m", "tvm_softmax", "serve", *options, "--emulate"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "serving the emulator at 127.0.0.1:" in server.stdout.readline()
            where = Tracker("127.0.0.1", tracker.port, "card")
            job = Job({"small": SMALL.workload}, tmp_path, "autotvm", 1, None, where, emulate=True)
            (outcome,) = tune.run(job)
        finally:
            server.terminate()
            tracker.terminate()
    assert (outcome.trials, outcome.failed, outcome.reason) == (1, 0, "")
    assert outcome.tuned == outcome.default > 0
