"""Runs a model on a GPU. A shape that comes back is recorded as a CUDA graph, and replayed."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi

from ...cuda import gpu
from ...cuda.gpu import checked
from ...measure.timing import Timer
from ...runtime import capture, streams
from ...runtime.arrays import HOST
from .gpu_vm import GpuVm, pool_turns
from .operands import Placed, Results
from .recordings import Recording, copy_bytes, deliver

# Each holds the memory of one call.
MOST_RECORDINGS = 8
_MOST_SHAPES_COUNTED = 256
# A shape is recorded at its second call, or at this one if another must make room for it.
_CALLS_TO_DISPLACE = 16
# TVM's pool reuses only a block of the very size, so it is emptied after so many new shapes.
_SHAPES_IN_POOL = 4

Shapes = tuple[tuple[Any, ...], ...]


class OnGpu:
    def __init__(self, code: tvm.runtime.Module, device: int, replayable: bool) -> None:
        self._machine, self._device, self._replayable = GpuVm(code, device), device, replayable
        self._recordings: OrderedDict[Shapes, Recording] = OrderedDict()
        self._calls: OrderedDict[Shapes, int] = OrderedDict()
        self._pooled: set[Shapes] = set()
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Placed], first: Placed) -> Results:
        """`inputs` are packed. The results are of the kind of `first`."""
        own = [e.kind.stream(e.array, self._device) for e in inputs if e.device != HOST] or [0]
        stream, others = streams.choose(self._device, own)
        if capture.is_active(self._device, stream):
            raise ValueError("a model replays CUDA graphs of its own, so it cannot be captured")
        if others:
            streams.order(self._device, others, [stream])
        run = self._recording(inputs, stream) or self._run
        results = run(inputs, first, stream)
        if others:
            streams.order(self._device, [stream], others)
        if not all(each.kind.has_streams and each.device != HOST for each in inputs):
            # Their owners may change or free them once the call returns.
            gpu.get(self._device).synchronize(stream)
        return results

    def _recording(self, inputs: Sequence[Placed], stream: int) -> Recording | None:
        shapes = tuple(each.layout.shape for each in inputs)
        with self._lock:
            if shapes in self._recordings:
                self._recordings.move_to_end(shapes)
                return self._recordings[shapes]
            self._calls[shapes] = calls = self._calls.pop(shapes, 0) + 1
            if len(self._calls) > _MOST_SHAPES_COUNTED:
                self._calls.popitem(last=False)
            is_full = len(self._recordings) == MOST_RECORDINGS
            with pool_turns(self._device).on(stream):
                self._make_room_in_pool(shapes)
                if not self._replayable or calls < (_CALLS_TO_DISPLACE if is_full else 2):
                    return None
                if is_full:
                    self._recordings.popitem(last=False)
                del self._calls[shapes]
                # Another thread can end a capture by waiting for the whole GPU. A fault of the
                # model's own comes again in the direct run.
                with suppress(RuntimeError):
                    self._recordings[shapes] = Recording(self._machine, inputs, stream)
            return self._recordings.get(shapes)

    def _make_room_in_pool(self, shapes: Shapes) -> None:
        self._pooled.add(shapes)
        if len(self._pooled) > _SHAPES_IN_POOL:
            pool_turns(self._device).finish()
            tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()
            self._pooled = {shapes}

    def _tensor(self, each: Placed, stream: int) -> tvm.runtime.Tensor:
        if each.device != HOST and each.size:
            # torch does not export a tensor that requires grad, even under `no_grad`.
            array = each.array.detach() if hasattr(each.array, "detach") else each.array
            return tvm.runtime.from_dlpack(array)
        tensor = tvm.runtime.empty(each.layout.shape, each.layout.dtype, self._machine.device)
        copy_bytes(tensor.data_ptr(), each.pointer, each.size, stream)
        return tensor

    def _run(self, inputs: Sequence[Placed], first: Placed, stream: int) -> Results:
        with pool_turns(self._device).on(stream):
            tensors = [self._tensor(each, stream) for each in inputs]
            return deliver(self._machine.run_in_order(tensors, stream), first, stream)

    def times(self, inputs: Sequence[Placed]) -> list[tuple[str, float]]:
        """The microseconds of each call of a compiled function, in order."""
        with (
            Timer(gpu.get(self._device)) as timer,
            pool_turns(self._device).on(timer.stream) as cuda,
        ):
            checked(cuda.cuCtxSynchronize())
            tensors = [self._tensor(each, timer.stream) for each in inputs]
            calls = self._machine.calls(tensors, timer.stream)
            with tvm_ffi.use_raw_stream(self._machine.device, timer.stream):
                times = timer.each([start for _, start in calls]) if calls else []
        return [(name, time) for (name, _), time in zip(calls, times, strict=True)]
