"""Measures the Relay override on a GPU, and makes the AutoTVM and Ansor records.

    python tools/relay_gpu.py FOLDER [--seconds 90] [--only bench|autotvm|ansor]

It writes relay.json and relay.md (override, stock TVM 0.19 and a copy, timed cold), autotvm.json
and ansor.json. TVM 0.19 needs no CUDA runtime: its host code runs on stand-in arrays, and the
launches that it asks for are replayed through the CUDA driver.
"""

from __future__ import annotations

import argparse
import fcntl
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import relay_aid

from tvm_softmax import toolkit
from tvm_softmax.bench.baselines import time_baselines
from tvm_softmax.bench.buffers import Buffers, gpu_buffers
from tvm_softmax.bench.cases import REFERENCE, BenchCase
from tvm_softmax.bench.results import OURS, Results, Row
from tvm_softmax.files import write_text
from tvm_softmax.measure.timing import Timer
from tvm_softmax.runtime import gpu
from tvm_softmax.tuning.job import Job, Outcome, table

STOCK = "tvm_0.19"
TUNED = {
    "autotvm": ("segmentation", "cityscapes", "ade20k", "attention-512"),
    "ansor": ("segmentation", "segmentation-batch", "cityscapes", "ssd-channels-first"),
}
_TRIALS = 24


class Trace(NamedTuple):
    """The launches of one call, and the addresses that its input and output had."""

    calls: list[relay_aid.Call]
    x: int
    out: int
    plan: str = ""

    def compile(self, arch: str) -> Trace:
        for source in {call.source for call in self.calls}:
            toolkit.cubin(source, arch)
        return self


def _address(array: Any) -> int:
    return int(array.handle.contents.data)


def trace_of_model(case: BenchCase, arch: str, overridden: bool) -> Trace:
    relay_aid.install()
    import tvm
    from tvm.contrib.graph_executor import GraphModule

    from tvm_softmax.relay import ansor, graph, override, plans

    problem = graph.Problem(case.op, case.shape, case.axis, case.dtype)
    with override() if overridden else nullcontext(), tvm.transform.PassContext(opt_level=3):
        library = tvm.relay.build(ansor.relay_module(problem), f"cuda -arch={arch}")
    model = GraphModule(library["default"](tvm.cuda()))
    with relay_aid.recording(run=False) as calls:
        model.run()
    plan = str(plans.choose(problem, plans.device_of(arch)))
    return Trace(calls, _address(model.get_input(0)), _address(model.get_output(0)), plan)


def _compiled(case: BenchCase, arch: str, overridden: bool) -> Trace:
    try:
        return trace_of_model(case, arch, overridden).compile(arch)
    except Exception as error:  # TVM's own exceptions do not survive pickling.
        raise RuntimeError(_last_line(error)) from None


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [repr(error)])[-1][-200:]


@contextmanager
def _alone(lock: str) -> Iterator[None]:
    """Keeps the other processes off the GPU."""
    with open(lock, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def _replay(timer: Timer, buffers: Buffers, trace: Trace) -> Iterator[Callable[[int], None]]:
    sizes = {address: size for call in trace.calls for address, size in call.sizes.items()}
    starts = [timer.gpu.launcher(call.source, call.kernel, call.launch) for call in trace.calls]
    with ExitStack() as owned:
        workspaces = {
            address: owned.enter_context(timer.gpu.memory(size))
            for address, size in sizes.items()
            if address not in (trace.x, trace.out)
        }

        def work(index: int) -> None:
            arrays = {
                trace.x: buffers.pointer("x", index),
                trace.out: buffers.pointer("out", index),
            }
            places = workspaces | arrays
            for start, call in zip(starts, trace.calls, strict=True):
                start([places.get(value, value) for value in call.arguments], timer.stream)

        yield work


def _error(timer: Timer, buffers: Buffers, work: Callable[[int], None]) -> float:
    buffers.poison_output()
    timer.elapsed(lambda: work(0))
    return buffers.error()


def _measure(case: BenchCase, trace: Trace, ours: bool, lock: str) -> dict[str, float]:
    with (
        _alone(lock),
        Timer(gpu.get()) as timer,
        gpu_buffers(timer, case) as buffers,
        _replay(timer, buffers, trace) as work,
    ):
        if not ours:
            return {STOCK: timer.time(work, buffers.sets)}
        error, taken = _error(timer, buffers, work), timer.time(work, buffers.sets)
        return {OURS: taken, "copy": time_baselines(timer, buffers)["copy"], "error": error}


class _ColdStation:
    """Times candidates as the benchmark does, and refuses a new best one that is wrong."""

    def __init__(self, timer: Timer, buffers: Buffers, lock: str) -> None:
        import tvm

        self.target = tvm.target.Target(f"cuda -arch={timer.gpu.device.arch}", host="llvm")
        self._timer, self._buffers, self._lock = timer, buffers, lock
        self._best, self._untuned = math.inf, True

    def seconds(self, module: Any, tensors: Sequence[Any]) -> float:
        import tvm

        arrays = [tvm.nd.empty([int(n) for n in t.shape], t.dtype, tvm.cuda()) for t in tensors]
        with relay_aid.recording(run=False) as calls:
            module(*arrays)
        try:
            trace = Trace(calls, *map(_address, arrays)).compile(self.target.arch)
        except gpu.DeviceError as error:
            raise RuntimeError(str(error)) from None
        with _alone(self._lock), _replay(self._timer, self._buffers, trace) as work:
            taken = self._timer.time(work, self._buffers.sets, replays=5)
            # The first schedule timed is the untuned one, which leaves no record.
            if not self._untuned and taken < self._best:
                if not _error(self._timer, self._buffers, work) <= 1:
                    raise RuntimeError("its result is wrong")
                self._best = taken
        self._untuned = False
        return taken / 1e6


def _tune(tuner: str, case: BenchCase, folder: Path, seconds: float, lock: str) -> Outcome:
    relay_aid.install()
    from tvm_softmax.relay import tune

    with ExitStack() as owned:
        with _alone(lock):
            timer = owned.enter_context(Timer(gpu.get()))
            buffers = owned.enter_context(gpu_buffers(timer, case))
        job = Job({f"{tuner} {case.name}": case.workload}, folder, tuner, _TRIALS, seconds)
        try:
            return tune.run(job, _ColdStation(timer, buffers, lock))[0]
        except Exception as error:
            raise RuntimeError(_last_line(error)) from None


def _pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def _bench(results: Results, lock: str, deadline: float, save: Callable[[], None]) -> None:
    arch, builders, measurer = gpu.get().device.arch, _pool(6), _pool(1)
    traces = {
        (case.name, ours): builders.submit(_compiled, case, arch, ours)
        for case in REFERENCE.values()
        for ours in (True, False)
    }
    for case in REFERENCE.values():
        row = Row(case.name, case.op, list(case.shape), list(case.axis), case.dtype, "", 0, {})
        for ours in (True, False):
            measuring = None
            try:
                trace = traces[case.name, ours].result(deadline - time.monotonic())
                measuring = measurer.submit(_measure, case, trace, ours, lock)
                times = measuring.result(deadline - time.monotonic())
            except Exception as error:
                row.failures[OURS if ours else STOCK] = _last_line(error)
                if measuring and measuring.done():  # A failed launch spoils its process.
                    measurer.shutdown(wait=False)
                    measurer = _pool(1)
                continue
            row.plan, row.error = trace.plan, round(times.pop("error", row.error), 3)
            row.times |= {name: round(value, 3) for name, value in times.items()}
        print(row.name, row.times, f"error {row.error}", row.failures or "", flush=True)
        if OURS in row.times:
            results.rows.append(row)
            save()
        if time.monotonic() > deadline:
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=90, help="when to stop, done or not")
    parser.add_argument("--only", choices=["bench", *TUNED], action="append")
    arguments = parser.parse_args()
    deadline, folder = time.monotonic() + arguments.seconds, arguments.folder
    parts = arguments.only or ["bench", *TUNED]
    folder.mkdir(parents=True, exist_ok=True)
    # The processes already fill the cores.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TVM_NUM_THREADS="1")
    relay_aid.library()
    versions = {"tvm": "0.19", "nvrtc": "{}.{}".format(*toolkit.nvrtc_version())}
    results = Results(gpu.get().name, versions, [])
    outcomes: list[Outcome] = []

    def save() -> None:
        results.save(folder / "relay.json")
        write_text(folder / "relay.md", f"{results!r}\n\n{table(outcomes)}\n")

    with tempfile.NamedTemporaryFile() as lock:
        jobs = [(t, REFERENCE[name]) for t in TUNED if t in parts for name in TUNED[t]]
        tuners, seconds = _pool(max(len(jobs), 1)), 0.6 * arguments.seconds
        tuning: list[Future[Outcome]] = [
            tuners.submit(_tune, *job, folder, seconds, lock.name) for job in jobs
        ]
        if "bench" in parts:
            _bench(results, lock.name, deadline, save)
        finished, unfinished = wait(tuning, max(deadline - time.monotonic(), 0))
        for future in as_completed(finished):
            if future.exception():
                print("tuning failed:", jobs[tuning.index(future)][0], future.exception())
            else:
                outcomes.append(future.result())
        outcomes.sort(key=lambda outcome: outcome.name)
        save()
    print((folder / "relay.md").read_text(), flush=True)
    complete = len(outcomes) == len(jobs) and not unfinished
    complete &= "bench" not in parts or len(results.rows) == len(REFERENCE)
    return 0 if complete and all(row.error <= 1 for row in results.rows) else 1


if __name__ == "__main__":
    status = main()
    # Workers that are past the deadline would hold up an ordinary exit.
    for worker in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            worker.kill()
    sys.stdout.flush()
    os._exit(status)
