"""`tvm-softmax tune --tuner autotvm|ansor`: spends each workload's budget, and keeps the log."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tqdm import tqdm

from ..errors import DeviceError, MissingPartError, import_optional
from ..files import write_text
from ..tuning.job import Job, Outcome
from ..workload import Workload
from . import plans
from .ansor import relay_module
from .graph import Declined, Problem, read
from .schedules import log, with_plan
from .searches import Ansor, AutoTvm, Search, Trial
from .stations import Local, Remote, Station

_SEARCHES: dict[str, Callable[[Problem, Any], Search]] = {"autotvm": AutoTvm, "ansor": Ansor}


def _problem(workload: Workload) -> Problem:
    problem = Problem.of(workload)
    if len(workload.inputs) > 1 or problem.workload != workload:
        raise Declined("Relay's operators take one dense array, and keep its type")
    if workload.origin:
        # Ansor's key is the whole computation, with its axes as the model has them.
        problem = Problem(problem.op, *workload.origin, problem.dtype)
    relay_module(problem)
    problem.check()
    return problem


def _untuned(problem: Problem, target: Any) -> tuple[Any, Any]:
    x = tvm.te.placeholder(problem.shape, problem.dtype, "x")
    out, plan = problem.define(x), plans.choose(problem, plans.device_of(target))
    return with_plan(read([out], problem.op), plan), [x, out]


def _measure(station: Station, lower: Callable[[], tuple[Any, Any]]) -> float | None:
    try:
        schedule, tensors = lower()
        return station.seconds(tvm.build(schedule, tensors, station.target), tensors)
    except DeviceError:
        raise
    except (RuntimeError, ValueError) as error:  # TVM's errors, and its compiler's.
        log.info("a candidate failed: %s", str(error).strip().splitlines()[-1:])
        return None


def _earlier_trials(path: Path, search: Search) -> list[Trial]:
    """Also leaves the file as TVM's own readers need it, with every line that it had."""
    if not path.exists():
        return []
    lines, trials = path.read_text("utf-8-sig", "replace").split("\n"), []
    for number, line in enumerate(lines, 1):
        try:
            trials += [search.decode(line)] if line.strip() and not line.startswith("#") else []
        except (ValueError, LookupError, TypeError, RuntimeError):
            if number < len(lines) or not line.startswith("{"):
                raise ValueError(f"line {number} of {path} is not a record of this tuner") from None
            lines[-1] = f"# cut off: {line}"
    text = "".join(f"{line.strip()}\n" for line in lines if line.strip())
    if text.encode() != path.read_bytes():
        write_text(path, text)
    return [trial for trial in trials if trial]


def _tune(job: Job, name: str, problem: Problem, station: Station) -> Outcome:
    search, path = _SEARCHES[job.tuner](problem, station.target), job.logs / f"{job.tuner}.json"
    trials = _earlier_trials(path, search)
    started = time.monotonic() - sum(trial.cost for trial in trials)
    default = _measure(station, lambda: _untuned(problem, station.target))

    def spent() -> bool:
        elapsed = time.monotonic() - started
        return len(trials) >= (job.trials or math.inf) or elapsed >= (job.seconds or math.inf)

    learnt = 0
    with tqdm(None, name, job.trials, False, initial=len(trials), disable=not job.progress) as bar:
        while not spent():
            if trials:
                search.learn(trials[learnt:])
                learnt = len(trials)
            for candidate in search.propose():
                before = time.monotonic()
                seconds = _measure(station, lambda: search.lower(candidate))  # noqa: B023
                if seconds and seconds > job.timeout:
                    seconds = None
                trials.append(Trial(candidate, seconds, time.monotonic() - before))
                with path.open("a", encoding="utf-8") as file:
                    file.write(search.encode(trials[-1]) + "\n")
                bar.update()
                if spent():
                    break
            if len(trials) == learnt:
                break

    timed = [trial for trial in trials if trial.seconds]
    counts = len(trials), len(trials) - len(timed)
    if not timed:
        reason = "every candidate failed" if trials else "the budget ended before the first trial"
        return Outcome(name, default and default * 1e6, None, "", *counts, reason)
    best = min(timed, key=lambda trial: trial.seconds or math.inf)
    tuned = best.seconds and best.seconds * 1e6
    return Outcome(name, default and default * 1e6, tuned, search.describe(best.candidate), *counts)


def _station(job: Job) -> Station:
    if job.emulate:
        raise ValueError(f"--emulate is for metaschedule: {job.tuner} times on a GPU only")
    if tvm.get_global_func("target.build.cuda", allow_missing=True) is None:
        raise MissingPartError("Tuning needs a TVM 0.19 that was built with USE_CUDA.")
    return Remote(job.tracker, job.timeout).connect() if job.tracker else Local()


def run(job: Job, station: Station | None = None) -> list[Outcome]:
    station = station or _station(job)
    import_optional("xgboost", "tune", "Tuning")
    outcomes = []
    for name, workload in job.workloads.items():
        try:
            outcomes.append(_tune(job, name, _problem(workload), station))
        except Declined as reason:
            outcomes.append(Outcome(name, reason=str(reason)))
    return outcomes
