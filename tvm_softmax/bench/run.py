"""Runs cases: compiles on all cores, then checks and times each in turn."""

from __future__ import annotations

import contextlib
import importlib.metadata
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tqdm import tqdm

from ..cuda import gpu, toolkit
from ..measure.timing import REPLAYS, Timer
from ..planner.devices import Device
from ..planner.records import PLANNER, Records, folders, select
from ..runtime.calls import planned
from ..runtime.programs import BoundProgram, bind
from ..support.errors import DeviceError
from . import peers as peer_timers
from . import stock
from .baselines import time_baselines
from .buffers import Buffers, gpu_buffers
from .cases import BenchCase
from .results import OURS, TUNED, Results, Row

# Below this, starting the workers takes longer than compiling.
_CASES_WORTH_WORKERS = 8


def _fill_caches(case: BenchCase, device: Device, peers: Sequence[str]) -> None:
    toolkit.cubin(planned(case.workload, device, records=False).program.source, device.arch)
    # A peer that fails here fails again when it is timed, and is reported then.
    with contextlib.suppress(Exception):
        if "tvm" in peers and stock.supports(case):
            stock.library(case, device.arch)
    with contextlib.suppress(Exception):
        if "torch_compile" in peers:
            import torch

            torch._inductor.config.compile_threads = 1
            arrays = [each for each in case.inputs.values() if each.dtype]
            inputs = [
                torch.ones(a.shape, dtype=getattr(torch, a.dtype), device="cuda") for a in arrays
            ]
            peer_timers.torch_compiled(case)(*inputs)


def in_parallel(function: Callable[..., None], jobs: Sequence[Any], progress: bool) -> None:
    workers = min(len(os.sched_getaffinity(0)), 16, len(jobs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        done = pool.map(function, *zip(*jobs, strict=True))
        list(tqdm(done, "compiling", len(jobs), disable=not progress, leave=False))


def time_program(buffers: Buffers, program: BoundProgram) -> tuple[float, float]:
    """The microseconds that `program` takes, and its error as a share of the promised bound."""
    buffers.poison_output()
    buffers.machine.run(program, buffers.values(0))
    buffers.check(program.plan)
    error = buffers.error()
    return 1e6 * buffers.machine.seconds(program, buffers.values, buffers.sets, REPLAYS), error


def measure_case(
    timer: Timer, case: BenchCase, program: BoundProgram, peers: Mapping[str, Any], records: Records
) -> Row:
    device, failures = timer.gpu.device, {}
    tuned, origin = select(case.workload, device, records)
    with gpu_buffers(timer, case) as buffers:
        ours, error = time_program(buffers, program)
        times = {OURS: ours}
        if not origin.startswith(PLANNER):
            times[TUNED], _ = time_program(buffers, bind(case.workload, tuned, device.arch))
        times |= time_baselines(timer, buffers)
        for peer, time_peer in peers.items():
            try:
                if time := time_peer(timer, buffers):
                    times[peer] = time
            except Exception as failure:  # One peer's limit must not end the run.
                failures[peer] = " ".join(str(failure).split())[-200:]
    times = {name: round(time, 3) for name, time in times.items()}
    shape, axis, plan = list(case.shape), list(case.axis), str(program.plan)
    return Row(case.name, case.op, shape, axis, case.dtype, plan, round(error, 3), times, failures)


def versions() -> dict[str, str]:
    found = {"nvrtc": "{}.{}".format(*toolkit.nvrtc_version())}
    for package in ("apache-tvm", "torch", "nvidia-cudnn-cu13"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def measure(
    cases: Sequence[BenchCase],
    peers: Sequence[str],
    progress: bool = False,
    records: Records = None,
) -> Results:
    """Times `cases` on the first GPU, beside those of `peers` that are installed."""
    folders(records)  # A folder that is missing is refused before any work.
    if not gpu.count():
        raise DeviceError("timing needs a GPU, and none was found")
    with Timer(gpu.get()) as timer:
        timers = {peer: peer_timers.TIMERS[peer] for peer in peers if peer_timers.installed(peer)}
        if len(cases) >= _CASES_WORTH_WORKERS:
            in_parallel(_fill_caches, [(c, timer.gpu.device, [*timers]) for c in cases], progress)
        rows = []
        for case in (bar := tqdm(cases, disable=not progress, leave=False)):
            bar.set_description(case.name)
            program = planned(case.workload, timer.gpu.device, records=False)
            rows.append(measure_case(timer, case, program, timers, records))
            for peer, reason in rows[-1].failures.items():
                bar.write(f"{peer} failed on {case.name}: {reason}", sys.stderr)
    return Results(timer.gpu.name, versions(), rows)
