"""Runs a model on a GPU. A shape that comes back is recorded as a CUDA graph, and replayed."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ...cuda import gpu
from ...cuda.gpu import checked
from ...measure.timing import Timer
from ...runtime import capture, streams
from ...runtime.arrays import HOST
from ...support.errors import MissingPartError
from ..legalizing.indexing import WAITS_FOR_A_TEST
from .operands import Placed, Results, for_each_tensor, result_like
from .tapes import Tape

# Each holds the memory of one call.
MOST_RECORDINGS = 8
_MOST_SHAPES_COUNTED = 256
# A shape is recorded at its second call, or at this one if another must make room for it.
_CALLS_TO_DISPLACE = 16
# TVM's pool reuses only a block of the very size, so it is emptied after so many new shapes.
_SHAPES_IN_POOL = 4
# A recording has a graph for each of so many places where its large results came to lie twice.
_MOST_PLACES = 4
_LIBRARIES_ALIGNMENT = 256
_PROCEED, _SKIP = relax.VMInstrumentReturnKind.NO_OP, relax.VMInstrumentReturnKind.SKIP_RUN

Shapes = tuple[tuple[Any, ...], ...]
Instrument = Callable[..., int]


class _Turns:
    """Keeps the users of some memory in order, whatever their threads and streams."""

    def __init__(self, device: int) -> None:
        self._lock, self._gpu = threading.RLock(), gpu.get(device)
        with self._gpu.current() as cuda:
            untimed = int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._done = checked(cuda.cuEventCreate(untimed))
        weakref.finalize(self, cuda.cuEventDestroy, self._done).atexit = False

    @contextmanager
    def on(self, stream: int) -> Iterator[Any]:
        with self._lock, self._gpu.current() as cuda:
            checked(cuda.cuStreamWaitEvent(stream, self._done, 0))
            try:
                yield cuda
            finally:
                cuda.cuEventRecord(self._done, stream)

    def finish(self) -> None:
        with self._lock, self._gpu.current() as cuda:
            checked(cuda.cuEventSynchronize(self._done))


# Every virtual machine on a device draws on one pool, which knows nothing of streams.
_pool_turns = cache(_Turns)


def _copy(to: int, source: int, size: int, stream: int) -> None:
    """Either side may be the host's."""
    if size:
        checked(gpu.driver().cuMemcpyAsync(to, source, size, stream))


def _delivered(
    results: Results, first: Placed, stream: int, written: Mapping[int, Placed] | None = None
) -> Results:
    """Copies in the first input's kind, which no later call can overwrite. Those at the addresses
    of `written` are there already."""

    def delivered(tensor: tvm.runtime.Tensor) -> Any:
        if not (made := written and written.get(tensor.data_ptr())):
            made = result_like(first, tensor)
            _copy(made.pointer, tensor.data_ptr(), made.size, stream)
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


def _captured(stream: int, run: Callable[[], Results]) -> tuple[Any, int, Results]:
    """An executable graph, how many nodes it has, and what `run` gave."""
    cuda = gpu.driver()
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    checked(cuda.cuStreamBeginCapture(stream, relaxed))
    try:
        results = run()
    finally:
        ended = cuda.cuStreamEndCapture(stream)
    graph = checked(ended)
    try:
        return checked(cuda.cuGraphInstantiate(graph, 0)), cuda.cuGraphGetNodes(graph)[-1], results
    finally:
        cuda.cuGraphDestroy(graph)


class _Recording:
    """One call as a CUDA graph, with all the memory that it reads and writes."""

    def __init__(self, machine: GpuVm, inputs: Sequence[Placed], stream: int) -> None:
        self._turns, self._memory = _Turns(machine.device.index), list[object]()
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
        self._thread, self._device, self._tape = thread, machine.device, Tape()
        self._graph, self._nodes, self._results = thread.submit(self._record, machine).result()
        self._memory += [self._inputs, self._results, self._tape]
        self._movable = self._tape.movable(self._results)
        self._places: dict[tuple[int, ...], Any] = {}
        self._seen = deque[tuple[int, ...]](maxlen=_MOST_PLACES)
        self._graphs = owned.enter_context(ExitStack())
        self._graphs.callback(gpu.driver().cuGraphExecDestroy, self._graph)
        owned.callback(self._turns.finish)

    def _record(self, machine: GpuVm) -> tuple[Any, int, Results]:
        memory, tape = self._memory, self._tape

        def instrument(function: Any, name: str, before: bool, result: Any, *given: Any) -> int:
            # Those depend on the shapes alone, and have just passed.
            if name.startswith(WAITS_FOR_A_TEST):
                return _SKIP
            if not before:
                tape.note(function, name, result, *given)
                if name == "vm.builtin.alloc_storage":
                    memory.append(result)
            return _PROCEED

        with _own_stream(machine.device.index) as stream:
            try:
                machine.run_in_order(self._inputs, stream)
            finally:
                checked(gpu.driver().cuStreamSynchronize(stream))
            return _captured(stream, partial(machine.run, self._inputs, stream, instrument))

    def _record_into(self, instead: Mapping[int, tvm.runtime.Tensor]) -> Any:
        with _own_stream(self._device.index) as own, tvm_ffi.use_raw_stream(self._device, own):
            graph, nodes, _ = _captured(own, partial(self._tape.play, instead))
        self._graphs.callback(gpu.driver().cuGraphExecDestroy, graph)
        return graph if nodes == self._nodes else None

    def _graph_into(self, made: Mapping[int, Placed], stream: int) -> Any:
        """One that writes these new arrays itself, if any. A framework's pool repeats addresses."""
        place = tuple(each.pointer for each in made.values())
        if place not in self._places and len(self._places) < _MOST_PLACES:
            if place in self._seen and not any(each % _LIBRARIES_ALIGNMENT for each in place):
                self._places[place] = None
                with suppress(RuntimeError), _pool_turns(self._device.index).on(stream):
                    instead = {at: tvm.runtime.from_dlpack(x.array) for at, x in made.items()}
                    self._places[place] = self._thread.submit(self._record_into, instead).result()
            self._seen.append(place)
        return self._places.get(place)

    def _fill(self, inputs: Sequence[Placed], stream: int) -> None:
        for own, given in zip(self._inputs, inputs, strict=True):
            _copy(own.data_ptr(), given.pointer, given.size, stream)

    def __call__(self, inputs: Sequence[Placed], first: Placed, stream: int) -> Results:
        with self._turns.on(stream) as cuda:
            self._fill(inputs, stream)
            movable = self._movable if first.device != HOST and first.kind.has_streams else ()
            made = {each.data_ptr(): result_like(first, each) for each in movable}
            graph = self._graph_into(made, stream) if made else None
            checked(cuda.cuGraphLaunch(self._graph if graph is None else graph, stream))
            if graph is None:
                for at, each in made.items():
                    _copy(each.pointer, at, each.size, stream)
            return _delivered(self._results, first, stream, made)


@contextmanager
def instrumented(machine: relax.VirtualMachine, instrument: Instrument | None) -> Iterator[None]:
    """An instrument cannot be taken away. It gives way to native code that takes any arguments."""
    if instrument:
        machine.set_instrument(instrument)
    try:
        yield
    finally:
        if instrument:
            machine.set_instrument(tvm_ffi.get_global_func("vm.builtin.make_tuple"))


class GpuVm:
    """TVM's virtual machine on one GPU."""

    def __init__(self, code: tvm.runtime.Module, device: int = 0) -> None:
        self.device = tvm.cuda(device)
        if not self.device.exist:
            raise MissingPartError("TVM itself cannot use the GPU: `tvm-softmax doctor` says why.")
        # The weights take their memory from the pool too.
        with _pool_turns(device).on(0) as cuda:
            checked(cuda.cuStreamSynchronize(0))
            self._machine = relax.VirtualMachine(code, self.device)
            checked(cuda.cuStreamSynchronize(0))
        self._main = self._machine["main"]

    def run(self, tensors: Sequence[Any], stream: int, instrument: Instrument | None = None) -> Any:
        with tvm_ffi.use_raw_stream(self.device, stream), instrumented(self._machine, instrument):
            return self._main(*tensors)

    def run_in_order(
        self, tensors: Sequence[Any], stream: int, instrument: Instrument | None = None
    ) -> Any:
        """On the default stream, in turn with `stream`. Where the host reads a tensor, such as a
        test of indices, TVM waits for no other."""
        if not stream:
            return self.run(tensors, 0, instrument)
        streams.order(self.device.index, [stream], [0])
        try:
            return self.run(tensors, 0, instrument)
        finally:
            streams.order(self.device.index, [0], [stream])

    def calls(self, tensors: Sequence[Any], stream: int) -> list[tuple[str, partial[object]]]:
        return calls_of(partial(self.run_in_order, tensors, stream))


def calls_of(run: Callable[[Instrument], object]) -> list[tuple[str, partial[object]]]:
    """Runs a model, and gives each call of a compiled function, which can be made again."""
    calls: list[tuple[str, partial[object]]] = []

    def note(function: Any, name: str, before: bool, _: Any, *arguments: Any) -> int:
        if before and not name.startswith(("vm.builtin.", "shape_func", *WAITS_FOR_A_TEST)):
            calls.append((name, partial(function, *arguments)))
        return _PROCEED

    run(note)
    return calls


class OnGpu:
    def __init__(self, code: tvm.runtime.Module, device: int, replayable: bool) -> None:
        self._machine, self._device, self._replayable = GpuVm(code, device), device, replayable
        self._recordings: OrderedDict[Shapes, _Recording] = OrderedDict()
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

    def _recording(self, inputs: Sequence[Placed], stream: int) -> _Recording | None:
        shapes = tuple(each.layout.shape for each in inputs)
        with self._lock:
            if shapes in self._recordings:
                self._recordings.move_to_end(shapes)
                return self._recordings[shapes]
            self._calls[shapes] = calls = self._calls.pop(shapes, 0) + 1
            if len(self._calls) > _MOST_SHAPES_COUNTED:
                self._calls.popitem(last=False)
            is_full = len(self._recordings) == MOST_RECORDINGS
            with _pool_turns(self._device).on(stream):
                self._make_room_in_pool(shapes)
                if not self._replayable or calls < (_CALLS_TO_DISPLACE if is_full else 2):
                    return None
                if is_full:
                    self._recordings.popitem(last=False)
                del self._calls[shapes]
                # Another thread can end a capture by waiting for the whole GPU. A fault of the
                # model's own comes again in the direct run.
                with suppress(RuntimeError):
                    self._recordings[shapes] = _Recording(self._machine, inputs, stream)
            return self._recordings.get(shapes)

    def _make_room_in_pool(self, shapes: Shapes) -> None:
        self._pooled.add(shapes)
        if len(self._pooled) > _SHAPES_IN_POOL:
            _pool_turns(self._device).finish()
            tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()
            self._pooled = {shapes}

    def _tensor(self, each: Placed, stream: int) -> tvm.runtime.Tensor:
        if each.device != HOST and each.size:
            # torch does not export a tensor that requires grad, even under `no_grad`.
            array = each.array.detach() if hasattr(each.array, "detach") else each.array
            return tvm.runtime.from_dlpack(array)
        tensor = tvm.runtime.empty(each.layout.shape, each.layout.dtype, self._machine.device)
        _copy(tensor.data_ptr(), each.pointer, each.size, stream)
        return tensor

    def _run(self, inputs: Sequence[Placed], first: Placed, stream: int) -> Results:
        with _pool_turns(self._device).on(stream):
            tensors = [self._tensor(each, stream) for each in inputs]
            return _delivered(self._machine.run_in_order(tensors, stream), first, stream)

    def times(self, inputs: Sequence[Placed]) -> list[tuple[str, float]]:
        """The microseconds of each call of a compiled function, in order."""
        with (
            Timer(gpu.get(self._device)) as timer,
            _pool_turns(self._device).on(timer.stream) as cuda,
        ):
            checked(cuda.cuCtxSynchronize())
            tensors = [self._tensor(each, timer.stream) for each in inputs]
            calls = self._machine.calls(tensors, timer.stream)
            with tvm_ffi.use_raw_stream(self._machine.device, timer.stream):
                times = timer.each([start for _, start in calls]) if calls else []
        return [(name, time) for (name, _), time in zip(calls, times, strict=True)]
