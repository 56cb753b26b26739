"""Stock MetaSchedule on one softmax, for comparison. `tuning_gpu.py` starts and stops it.

The search space, strategy, cost model and database are TVM's defaults. Only the builder and runner
are replaced: to save starting processes for each batch, and to time cold, as our own job does.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from tvm_softmax import toolkit
from tvm_softmax.bench.cases import BenchCase
from tvm_softmax.files import write_text
from tvm_softmax.measure.arrays import Arrays
from tvm_softmax.measure.machines import process_machine
from tvm_softmax.parsing import parse_shape
from tvm_softmax.runtime.dlpack import Borrowed
from tvm_softmax.tuning.worker import without_torch

STARTED = time.monotonic()
with without_torch():
    from tvm_softmax.runtime.lowering import compiling_with, cuda_target

    # isort: split
    import tvm
    import tvm_ffi
    from tvm import te, topi
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
# A slow candidate gets fewer sets of buffers, which can only flatter it.
REPLAY_SECONDS = 0.005


@derived_object
class Builder(ms.builder.PyBuilder):
    def __init__(self, folder: Path, arch: str | None) -> None:
        self.folder, self.arch = folder, arch

    def build(self, inputs: list[Any]) -> list[Any]:
        return [self.build_one(each.mod) for each in inputs]

    def build_one(self, module: Any) -> Any:
        path = str(Path(tempfile.mkdtemp(dir=self.folder), "candidate.so"))
        target = cuda_target(self.arch) if self.arch else tvm.target.Target("llvm")
        try:
            with compiling_with(
                lambda source: toolkit.cubin(source, self.arch, toolkit.TVM_OPTIONS)
            ):
                tvm.tirx.build(module, target).export_library(path)
        except Exception as error:
            print("build failed:", str(error)[-200:], flush=True)
            return ms.builder.BuilderResult(None, str(error))
        return ms.builder.BuilderResult(path, None)


class Library:
    """A built candidate, with as much of `BoundProgram` as a machine uses."""

    workspace_bytes = 0

    def __init__(self, path: str, tensor: Any) -> None:
        self.module, self.tensor = tvm.runtime.load_module(path), tensor
        self.main = self.module["main"]

    def run_on_gpu(self, index: int, values: list[int], stream: int) -> None:
        with tvm_ffi.use_raw_stream(tvm.cuda(index), stream):
            self.main(*map(self.tensor, values[:2]))

    def run_on_emulator(self, values: list[int], memory: object) -> None:
        self.main(*map(self.tensor, values))


class Stopwatch:
    def __init__(self, case: BenchCase, folder: Path, emulate: bool) -> None:
        self.case, self.folder, self.emulate = case, folder, emulate
        self.owner, self.arrays, self.waited = ExitStack(), None, 0.0
        self.trials, self.best = 0, {}
        gpu = None if emulate else 0
        self.tensor = cache(
            lambda at: tvm_ffi.from_dlpack(Borrowed(at, case.shape, "float32", gpu))
        )

    @contextmanager
    def turn(self) -> Iterator[None]:
        with open(self.folder / "gpu.lock") as lock:
            asked = time.monotonic()
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.waited += time.monotonic() - asked
            yield

    def seconds(self, path: str) -> float:
        if self.arrays is None:
            self.arrays = Arrays(process_machine(self.emulate), self.case.workload, self.owner)
        arrays, machine = self.arrays, self.arrays.machine
        library = Library(path, self.tensor)
        seconds = machine.seconds(library, arrays.values, 1, 1)
        sets = min(max(int(REPLAY_SECONDS / seconds), 1), arrays.sets)
        seconds = machine.seconds(library, arrays.values, sets, 3)
        if 1e6 * seconds < self.best.get("us", float("inf")):
            arrays.poison_output()
            machine.run(library, arrays.values(0))
            fault = arrays.fault()
            cold = 1e6 * machine.seconds(library, arrays.values, arrays.sets, 5)
            if cold < self.best.get("us", float("inf")):
                self.best = {"us": cold, "fault": fault}
        self.trials += 1
        spent = {"trials": self.trials, "seconds": time.monotonic() - STARTED - self.waited}
        write_text(self.folder / f"stock-{self.case.name}.json", json.dumps(self.best | spent))
        return seconds


@derived_object
class Runner(ms.runner.PyRunner):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch

    def run(self, inputs: list[Any]) -> list[Any]:
        return [self.run_one(each.artifact_path) for each in inputs]

    def run_one(self, path: str) -> Any:
        from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

        try:
            with self.stopwatch.turn():
                return LocalRunnerFuture([self.stopwatch.seconds(str(path))])
        except Exception as error:
            print("run failed:", repr(error)[-200:], flush=True)
            return LocalRunnerFuture(None, repr(error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds gpu.lock, and gets stock-NAME.json")
    parser.add_argument("name")
    parser.add_argument("shape", type=parse_shape)
    parser.add_argument("axis", type=int)
    parser.add_argument("--arch", help="without it, the CPU stands in")
    parser.add_argument("--batch", type=int, default=32)
    arguments = parser.parse_args()
    arch, folder = arguments.arch, arguments.folder
    case = BenchCase(arguments.name, "softmax", arguments.shape, (arguments.axis,), "float32")
    x = te.placeholder(case.shape, case.dtype, "x")
    target = {"kind": "cuda", "arch": arch, **LIMITS} if arch else {"kind": "llvm", "num-cores": 1}
    ms.tune_tir(
        te.create_prim_func([x, topi.nn.softmax(x, arguments.axis)]),
        tvm.target.Target(target),
        tempfile.mkdtemp(dir=folder),
        max_trials_global=1024,
        num_trials_per_iter=arguments.batch,
        builder=Builder(folder, arch),
        runner=Runner(Stopwatch(case, folder, emulate=not arch)),
        num_tuning_cores=4,
        seed=0,
    )


if __name__ == "__main__":
    main()
