"""TVM's virtual machine on a GPU, kept in order with the caller's streams."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ...cuda import gpu
from ...cuda.gpu import checked
from ...runtime import streams
from ...support.errors import MissingPartError
from ..legalizing.indexing import WAITS_FOR_A_TEST

PROCEED, SKIP = relax.VMInstrumentReturnKind.NO_OP, relax.VMInstrumentReturnKind.SKIP_RUN

Instrument = Callable[..., int]


class Turns:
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
pool_turns = cache(Turns)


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
        with pool_turns(device).on(0) as cuda:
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
        return PROCEED

    run(note)
    return calls
