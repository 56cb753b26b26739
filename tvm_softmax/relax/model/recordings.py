"""One call of a model as a CUDA graph, and how its results reach the caller."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import tvm
import tvm_ffi

from ...cuda import gpu
from ...cuda.gpu import checked
from ...cuda.graphs import captured
from ...runtime.arrays import HOST
from ..legalizing.indexing import WAITS_FOR_A_TEST
from .call_log import CallLog
from .gpu_vm import PROCEED, SKIP, GpuVm, Turns, pool_turns
from .operands import Placed, Results, for_each_tensor, result_like

# A recording has a graph for each of so many places where its large results came to lie twice.
_MOST_PLACES = 4
_LIBRARIES_ALIGNMENT = 256


def copy_bytes(to: int, source: int, size: int, stream: int) -> None:
    """Either side may be the host's."""
    if size:
        checked(gpu.driver().cuMemcpyAsync(to, source, size, stream))


def deliver(
    results: Results, first: Placed, stream: int, written: Mapping[int, Placed] | None = None
) -> Results:
    """Copies in the first input's kind, which no later call can overwrite. Those at the addresses
    of `written` are there already."""

    def delivered(tensor: tvm.runtime.Tensor) -> Any:
        if not (made := written and written.get(tensor.data_ptr())):
            made = result_like(first, tensor)
            copy_bytes(made.pointer, tensor.data_ptr(), made.size, stream)
        if first.device == HOST or not first.kind.has_streams:
            checked(gpu.driver().cuStreamSynchronize(stream))
        return first.kind.finish(first.array, made.array)

    return for_each_tensor(results, delivered)


@contextmanager
def _own_stream(device: int) -> Iterator[int]:
    with gpu.get(device).current() as cuda:
        # To capture any other kind would break other threads' work on the default stream.
        stream = int(checked(cuda.cuStreamCreate(int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))))
        try:
            yield stream
        finally:
            cuda.cuStreamDestroy(stream)


class Recording:
    """One call as a CUDA graph, with all the memory that it reads and writes."""

    def __init__(self, machine: GpuVm, inputs: Sequence[Placed], stream: int) -> None:
        self._turns, self._memory = Turns(machine.device.index), list[object]()
        self._inputs = [
            tvm.runtime.empty(each.layout.shape, each.layout.dtype, machine.device)
            for each in inputs
        ]
        self._fill(inputs, stream)
        checked(gpu.driver().cuStreamSynchronize(stream))
        # A kernel's workspace comes from its thread's own pool. So the graph needs a thread that
        # lives as long as it does, and runs nothing else.
        thread, owned = ThreadPoolExecutor(1, "tvm_softmax graph"), ExitStack()
        for release in (self._memory.clear, thread.shutdown):
            owned.callback(release)
        self._close = weakref.finalize(self, owned.close)
        self._close.atexit = False
        self._thread, self._device, self._log = thread, machine.device, CallLog()
        self._graph, self._nodes, self._results = thread.submit(self._record, machine).result()
        self._memory += [self._inputs, self._results, self._log]
        self._movable = self._log.movable(self._results)
        self._places: dict[tuple[int, ...], Any] = {}
        self._seen = deque[tuple[int, ...]](maxlen=_MOST_PLACES)
        self._graphs = owned.enter_context(ExitStack())
        self._graphs.callback(gpu.driver().cuGraphExecDestroy, self._graph)
        owned.callback(self._turns.finish)

    def _record(self, machine: GpuVm) -> tuple[Any, int, Results]:
        memory, log = self._memory, self._log

        def instrument(function: Any, name: str, before: bool, result: Any, *given: Any) -> int:
            # Those depend on the shapes alone, and have just passed.
            if name.startswith(WAITS_FOR_A_TEST):
                return SKIP
            if not before:
                log.note(function, name, result, *given)
                if name == "vm.builtin.alloc_storage":
                    memory.append(result)
            return PROCEED

        with _own_stream(machine.device.index) as stream:
            try:
                machine.run_in_order(self._inputs, stream)
            finally:
                checked(gpu.driver().cuStreamSynchronize(stream))
            return captured(stream, partial(machine.run, self._inputs, stream, instrument))

    def _record_into(self, instead: Mapping[int, tvm.runtime.Tensor]) -> Any:
        with _own_stream(self._device.index) as own, tvm_ffi.use_raw_stream(self._device, own):
            graph, nodes, _ = captured(own, partial(self._log.play, instead))
        self._graphs.callback(gpu.driver().cuGraphExecDestroy, graph)
        return graph if nodes == self._nodes else None

    def _graph_into(self, made: Mapping[int, Placed], stream: int) -> Any:
        """One that writes these new arrays itself, if any. A framework's pool repeats addresses."""
        place = tuple(each.pointer for each in made.values())
        if place not in self._places and len(self._places) < _MOST_PLACES:
            if place in self._seen and not any(each % _LIBRARIES_ALIGNMENT for each in place):
                self._places[place] = None
                with suppress(RuntimeError), pool_turns(self._device.index).on(stream):
                    instead = {at: tvm.runtime.from_dlpack(x.array) for at, x in made.items()}
                    self._places[place] = self._thread.submit(self._record_into, instead).result()
            self._seen.append(place)
        return self._places.get(place)

    def _fill(self, inputs: Sequence[Placed], stream: int) -> None:
        for own, given in zip(self._inputs, inputs, strict=True):
            copy_bytes(own.data_ptr(), given.pointer, given.size, stream)

    def __call__(self, inputs: Sequence[Placed], first: Placed, stream: int) -> Results:
        with self._turns.on(stream) as cuda:
            self._fill(inputs, stream)
            movable = self._movable if first.device != HOST and first.kind.has_streams else ()
            made = {each.data_ptr(): result_like(first, each) for each in movable}
            graph = self._graph_into(made, stream) if made else None
            checked(cuda.cuGraphLaunch(self._graph if graph is None else graph, stream))
            if graph is None:
                for at, each in made.items():
                    copy_bytes(each.pointer, at, each.size, stream)
            return deliver(self._results, first, stream, made)
