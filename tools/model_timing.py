"""The measurements of `model_bench.py`, made in a process of their own.

After a fault in a kernel, CUDA refuses all further work from the same process.
"""

from __future__ import annotations

import multiprocessing
import statistics
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from model_builds import BATCHES

from tvm_softmax.bench.buffers import gpu_buffers
from tvm_softmax.bench.cases import REFERENCE
from tvm_softmax.bench.run import time_program
from tvm_softmax.measure.timing import Timer
from tvm_softmax.runtime import gpu
from tvm_softmax.runtime.call import planned
from tvm_softmax.runtime.dlpack import Borrowed
from tvm_softmax.runtime.lowering import tvm, tvm_ffi

_ROUNDS = 3
# The largest difference that counts as a match, as a share of the largest right value.
_TOLERANCE = 2e-3
Row = dict[str, Any]


def _on_stream(timer: Timer) -> Any:
    return tvm_ffi.use_raw_stream(tvm.cuda(), timer.stream)


def time_model(timer: Timer, folder: Path, name: str) -> Row:
    data = dict(np.load(folder / f"{name}.npz"))
    expected = data.pop("expected").astype("float64")
    inputs = [tvm.runtime.tensor(each, tvm.cuda()) for each in data.values()]
    row: Row = {"input": "x".join(map(str, inputs[0].shape))}
    calls: dict[str, Any] = {}
    times: dict[str, list[float]] = {}
    for variant in ("ours", "stock"):
        library = tvm.runtime.load_module(str(folder / f"{name}.{variant}.so"))
        calls[variant] = partial(tvm.relax.VirtualMachine(library, tvm.cuda())["main"], *inputs)
        difference = np.abs(calls[variant]().numpy() - expected).max()
        row[f"{variant}_error"] = float(difference / np.abs(expected).max())
    row["matches"] = row["ours_error"] <= _TOLERANCE
    with _on_stream(timer):
        for variant in [*calls] * _ROUNDS:
            times.setdefault(variant, []).append(_replayed(timer, calls[variant]))
    return row | {f"{variant}_us": statistics.median(each) for variant, each in times.items()}


def _replayed(timer: Timer, call: Callable[[], Any], calls: int = 4) -> float:
    """Device time from a CUDA graph: the VM launches more slowly than small kernels run."""
    timer.elapsed(call)
    with timer.capture(lambda _: call(), calls) as replay:
        timer.elapsed(replay)
        # The first of each pair keeps the GPU busy while the second is launched.
        return statistics.median((replay(), timer.elapsed(replay))[1] for _ in range(5)) / calls


def time_inside(timer: Timer, folder: Path, name: str) -> Row:
    """The model's own softmax function and the eager one, cold, on the same buffers."""
    case = REFERENCE[name]
    row: Row = {"input": f"{case.shape_text} {case.dtype}"}
    with gpu_buffers(timer, case) as buffers:
        row["alone_us"], _ = time_program(buffers, planned(case.workload, timer.gpu.device))
        pointers = [[buffers.pointer(n, i) for n in ("x", "out")] for i in range(buffers.sets)]
        arrays = [
            [tvm_ffi.from_dlpack(Borrowed(pointer, case.shape, case.dtype)) for pointer in pair]
            for pair in pointers
        ]
        for batch in BATCHES:
            library = tvm.runtime.load_module(str(folder / f"{name}.{batch}.so"))
            softmax = library.get_function("softmax", query_imports=True)

            def work(index: int, softmax: Any = softmax) -> None:
                softmax(*arrays[index])

            buffers.poison_output()
            with _on_stream(timer):
                timer.elapsed(partial(work, 0))
                row[f"{batch}_share_of_bound"] = buffers.error()
                row[f"{batch}_us"] = timer.time(work, buffers.sets)
    return row


def _serve(connection: Any) -> None:
    # The other end closes when there is nothing left to measure.
    with Timer(gpu.get()) as timer, suppress(EOFError):
        while True:
            measurement, *arguments = connection.recv()
            try:
                connection.send(measurement(timer, *arguments))
            except Exception:
                connection.send(traceback.format_exc())


class Timing:
    """The process that measures. Any failure gets it replaced."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs], daemon=True)
        self._process.start()
        theirs.close()

    def measure(self, seconds: float, measurement: Callable[..., Row], *arguments: Any) -> Row:
        if seconds <= 0:
            raise TimeoutError("no time was left")
        try:
            self._connection.send((measurement, *arguments))
            answer = self._connection.recv() if self._connection.poll(seconds) else "timed out"
        except (EOFError, OSError):
            answer = "the measuring process died"
        if isinstance(answer, dict):
            return answer
        self._process.kill()
        self._start()
        raise RuntimeError(answer)
