"""The Relay override beside stock TVM 0.19, on the reference workloads."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tvm import relay

from ..measure.machines import Launches
from ..measure.timing import REPLAYS, Timer
from ..relay import ansor, calls, launches, override, plans
from .buffers import Buffers
from .cases import REFERENCE, BenchCase
from .results import Results
from .run import measure_case, versions


def program_of(case: BenchCase, arch: str, overridden: bool) -> Any:
    problem = calls.DenseCall(case.op, case.shape, case.axis, case.dtype)
    model, target = ansor.relay_module(problem), f"cuda -arch={arch}"
    with override() if overridden else nullcontext():
        built = launches.launches_of(lambda: relay.build(model, target).get_lib())
    return Launches(**built, plan=plans.choose(problem.traced()[0], plans.device_of(arch)))


def _time_stock(timer: Timer, buffers: Buffers) -> float:
    program = program_of(buffers.case, buffers.machine.device.arch, False)
    return 1e6 * buffers.machine.seconds(program, buffers.values, buffers.sets, REPLAYS)


def main(timer: Timer, folder: Path) -> None:
    results = Results(timer.gpu.name, versions() | {"tvm": "0.19"}, [])
    for case in REFERENCE.values():
        program = program_of(case, timer.gpu.device.arch, True)
        results.rows.append(measure_case(timer, case, program, {"tvm_0.19": _time_stock}, False))
        results.save(folder / "relay.json")
    print(results)
