"""What a measuring worker does: check each candidate, then time it cold. It never imports TVM."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from .. import __version__
from ..errors import DeviceError
from ..measure.arrays import Arrays
from ..measure.byte_kernels import SOURCE
from ..measure.machines import process_machine
from ..runtime.program import BoundProgram, Program, bind
from ..workload import Workload
from .logs import plan_from
from .wire import Json, workload_from

_QUICK_REPLAYS, _CAREFUL_REPLAYS = 3, 5
_current_arrays = ExitStack()


@dataclass(frozen=True)
class _Generated(Program):
    """A program whose source another process has made."""

    text: str = ""

    @property
    def source(self) -> str:
        return self.text


@lru_cache(maxsize=1)
def _arrays(workload: Workload, emulate: bool) -> Arrays:
    _arrays.cache_clear()
    _current_arrays.close()
    return Arrays(process_machine(emulate), workload, _current_arrays)


def describe(emulate: bool) -> Json:
    """Says what this machine is, once it has compiled and run a kernel."""
    machine = process_machine(emulate)
    machine.launch(SOURCE, "poison", 0, 0)
    facts = {"device": asdict(machine.device), "card": machine.card}
    return facts | {"emulated": emulate, "version": __version__}


def _program(workload: Workload, candidate: Json, arch: str) -> BoundProgram:
    program = bind(workload, plan_from(candidate["plan"]), arch)
    program.program = _Generated(**vars(program.program), text=candidate["source"])
    return program


def measure(request: Json, emulate: bool) -> Json:
    """Each candidate's "seconds" in each round, or the "failure" of one that CUDA will not start.

    Any exception means that the device's memory or context can no longer be trusted.
    """
    workload, machine = workload_from(request["workload"]), process_machine(emulate)
    arrays = _arrays(workload, emulate)
    programs = [_program(workload, each, machine.device.arch) for each in request["candidates"]]
    for program in programs:
        arrays.poison_output()
        try:
            machine.run(program, arrays.values(0))
        except DeviceError as error:
            # This raises if it was the kernel that failed, and not its launch.
            machine.wait()
            return {"failure": str(error)}
        if fault := arrays.fault():
            raise DeviceError(fault)
    replays = _CAREFUL_REPLAYS if request["rounds"] else _QUICK_REPLAYS
    seconds: list[Any] = [[] for _ in programs]
    for _ in range(request["rounds"] or 1):
        for program, times in zip(programs, seconds, strict=True):
            times.append(machine.seconds(program, arrays.values, arrays.sets, replays))
    return {"seconds": seconds}
