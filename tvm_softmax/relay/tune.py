"""An AutoTVM or Ansor job, whose log is in the tuner's own format."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import auto_scheduler, autotvm
from tvm.auto_scheduler import measure_record

from ..planner.logs import FAILED_SECONDS, Trial, best_first
from ..support.errors import MissingPartError, import_optional
from ..support.files import write_text
from ..tuning import loop
from ..tuning.job import Job, Outcome
from ..tuning.pool import Runners
from ..tuning.runner import Json
from ..tuning.worker import CallError
from ..workload.workload import Workload
from . import ansor, plans, templates
from .calls import DEFINITIONS, DenseCall
from .graph import Declined
from .launches import launches_of
from .schedules import with_plan

# How many candidates are measured between two trainings of the cost model.
_ROUND = 8
_POPULATION = 64
# TVM 0.19 keeps the state of a build in globals.
_one_build = threading.Lock()


def _problem(workload: Workload) -> DenseCall:
    problem = DenseCall.of(workload)
    if problem.op in DEFINITIONS.values() and problem.workload != workload:
        raise Declined("Relay's operators take one dense array, and keep its type")
    # Ansor's key is the whole computation, with its axes as the model has them.
    return DenseCall(problem.op, *workload.origin, problem.dtype) if workload.origin else problem


def _earlier_trials(path: Path, decode: Callable[[str], Trial | None]) -> list[Trial]:
    """Also leaves the file as TVM's own readers need it, with every line that it had."""
    if not path.exists():
        return []
    lines, trials = path.read_text("utf-8-sig", "replace").split("\n"), []
    for number, line in enumerate(lines, 1):
        try:
            trials += [decode(line)] if line.strip() and not line.startswith("#") else []
        except (ValueError, LookupError, TypeError, RuntimeError):
            if number < len(lines) or not line.startswith("{"):
                raise ValueError(f"line {number} of {path} is not a record of this tuner") from None
            lines[-1] = f"# cut off: {line}"
    text = "".join(f"{line.strip()}\n" for line in lines if line.strip())
    if text.encode() != path.read_bytes():
        write_text(path, text)
    return [trial for trial in trials if trial]


class _Task:
    at_once = 1
    # Each tuner's own. `_pair` gives TVM's input and result of a trial, and `_learn` takes those.
    _start: Any
    _propose: Any
    _pair: Any
    _learn: Any
    _encode: Any
    _decode: Any

    def __init__(self, job: Job, runners: Runners, workload: Workload) -> None:
        arch = runners.device.arch
        self._target = tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")
        try:
            self._problem = _problem(workload)
            self._graph, self._tensors = self._problem.traced()
            self._start()
        except Declined as reason:
            raise loop.UntunableError(reason) from None
        # TVM would apply any record that it is given, so the emulator's have a file of their own.
        self._path = job.logs / f"{job.tuner}{'-emulator' * job.emulate}.json"
        self.default = plans.choose(self._graph, plans.device_of(self._target))
        self.earlier = [t for t in _earlier_trials(self._path, self._decode) if t.arch == arch]
        self._trials: list[Trial] = []
        self.observe = self._trials.append

    def __iter__(self) -> Iterator[Any]:
        learnt = 0
        while True:
            if self._trials:
                self._learn(*map(list, zip(*map(self._pair, self._trials[learnt:]), strict=True)))
            learnt = len(self._trials)
            yield from self._propose()
            if len(self._trials) == learnt:
                return

    def record(self, trial: Trial) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(self._encode(trial) + "\n")

    def _lower(self, candidate: Any) -> tuple[Any, Any]:
        return with_plan(self._graph, candidate), self._tensors

    def compile(self, candidate: Any) -> Json:
        try:
            with _one_build:
                schedule, tensors = self._lower(candidate)
                return launches_of(lambda: tvm.build(schedule, list(tensors), self._target))
        except (RuntimeError, ValueError) as error:  # TVM's errors, and its compiler's.
            raise CallError(f"compiling failed: {' '.join(str(error).split())[-300:]}") from None

    def conclude(self, remeasured: list[Trial]) -> Trial:
        """TVM applies the fastest in the log, whatever a later timing says."""
        return best_first([*self.earlier, *self._trials])[0]


def _result(trial: Trial) -> tuple[list[float], int]:
    """The costs and the error's number, which the two tuners share."""
    error = 0 if trial.seconds else autotvm.measure.MeasureErrorNo.RUNTIME_DEVICE
    return [trial.seconds or FAILED_SECONDS], error


class _Ranking(autotvm.tuner.model_based_tuner.ModelOptimizer):
    """The space is small enough to score whole, which annealing would only approximate."""

    def find_maximums(self, model: Any, num: int, exclusive: set[int]) -> list[int]:
        order = np.argsort(-model.predict(range(len(model.space))), kind="stable")
        return [int(index) for index in order if index not in exclusive][:num]


class _AutoTvm(_Task):
    """Its candidates are plans."""

    def _start(self) -> None:
        self._task = templates.create_task(self._problem, self._target)
        space = self._task.config_space
        self._configs = {templates.plan_of(c): c for c in map(space.get, range(len(space)))}
        options = {"feature_type": "knob", "num_threads": 1, "optimizer": _Ranking()}
        self._tuner = autotvm.tuner.XGBTuner(self._task, plan_size=_ROUND, **options)
        # The planner's choice comes first, so that the best record is never slower than it.
        self._tuner.trials = [0]
        self._learn = self._tuner.update

    def _propose(self) -> list[Any]:
        return list(map(templates.plan_of, self._tuner.next_batch(_ROUND)))

    def _pair(self, trial: Trial) -> tuple[Any, Any]:
        measured = autotvm.MeasureInput(self._task.target, self._task, self._configs[trial.plan])
        return measured, autotvm.MeasureResult(*_result(trial), 0, time.time())

    def _encode(self, trial: Trial) -> str:
        return str(autotvm.record.encode(*self._pair(trial)))

    def _decode(self, line: str) -> Trial | None:
        """None for a record of another task."""
        measured, result = autotvm.record.decode(line)
        ours = measured.task.workload == self._task.workload
        # By its plan, not its index: the space may have changed since it was written.
        if not ours or (plan := templates.plan_of(measured.config)) not in self._configs:
            return None
        return Trial(plan, None if result.error_no else result.costs[0], measured.target.arch)


@dataclass(frozen=True)
class _Steps:
    """One of Ansor's schedules, known by its steps as a log has them."""

    text: str
    state: Any = field(compare=False)

    def __str__(self) -> str:
        return f"an Ansor schedule of {len(self.state.transform_steps)} steps"


class _Ansor(_Task):
    def _start(self) -> None:
        self._task = ansor.task_for(self._problem, self._target)
        if self._task.compute_dag.tensors[-1].dtype != self._graph.output.dtype:
            raise Declined("Relay's operator gives another type")
        model = auto_scheduler.XGBModel(verbose_eval=0, num_warmup_sample=_ROUND - 1)
        model.xgb_params["nthread"] = 1
        params = {
            "evolutionary_search_population": _POPULATION,
            "evolutionary_search_num_iters": 2,
            "sample_init_min_population": _POPULATION // 2,
        }
        self._policy = auto_scheduler.SketchPolicy(
            self._task, model, params, verbose=0, init_search_callbacks=[ansor.sketch_rule()]
        )
        self._learn = model.update

    def _steps(self, state: Any) -> _Steps:
        line = self._encode(Trial(_Steps("", state), None, ""))
        return _Steps(str(json.loads(line)["i"][1]), state)

    def _propose(self) -> list[Any]:
        states = list(self._policy.sample_initial_population())
        if tried := {trial.plan for trial in self._trials}:
            states = [*self._policy.evolutionary_search(states, 4 * _ROUND), *states]
        return [s for s in dict.fromkeys(map(self._steps, states)) if s not in tried][:_ROUND]

    def _lower(self, candidate: Any) -> tuple[Any, Any]:
        if candidate == self.default:
            return super()._lower(candidate)
        return self._task.compute_dag.apply_steps_from_state(candidate.state)

    def _pair(self, trial: Trial) -> tuple[Any, Any]:
        result = auto_scheduler.MeasureResult(*_result(trial), "", 0, time.time())
        return auto_scheduler.MeasureInput(self._task, trial.plan.state), result

    def _encode(self, trial: Trial) -> str:
        return str(measure_record.dump_record_to_string(*self._pair(trial))).strip()

    def _decode(self, line: str) -> Trial | None:
        measured, result = measure_record.load_record_from_string(line)
        if measured.task.workload_key != self._task.workload_key:
            return None
        seconds = None if result.error_no else result.costs[0].value
        return Trial(self._steps(measured.state), seconds, measured.task.target.arch)


def run(job: Job) -> list[Outcome]:
    if tvm.get_global_func("target.build.cuda", allow_missing=True) is None:
        raise MissingPartError("Tuning needs a TVM 0.19 that was built with USE_CUDA.")
    with ExitStack() as owner:
        runners = Runners(job, owner)
        import_optional("xgboost", "xgboost", "Tuning")
        task = {"autotvm": _AutoTvm, "ansor": _Ansor}[job.tuner]
        return loop.run(job, runners, partial(task, job, runners))
