"""Repeats a known call, in both directions, with no Python.

An autograd function in Python takes a third longer than torch's own, whatever it does. So once a
gradient is repeated, `replay.cpp` is compiled against its torch, in the background and once for
each installation. Until it is ready, or with no compiler, Python launches the same kernels.
"""

from __future__ import annotations

import atexit
import ctypes
import itertools
import logging
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..cuda import gpu, host_compiler
from ..cuda.launch import Launch, signatures
from ..runtime.programs import Program
from ..support import cache as disk
from ..support.errors import DeviceError, MissingPartError
from .dispatching import type_code, undispatched
from .operations import How, Operation
from .tapes import Room, Tape

_SOURCE, _TORCH = Path(__file__).with_name("replay.cpp"), Path(torch.__file__).parent
_MOST_CALLS, _MOST_BACKWARDS = 1 << 14, 4
_DRIVER = "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernelEx"
# For each handle, what C++ calls for a gradient that it cannot launch.
_pull_backs: dict[int, Callable[..., Any]] = {}
_kinds = itertools.count(1)
# Of (tensors, kind), once the library is loaded. A call that it does not know has no results.
replay: Any = None


class _Build:
    def __init__(self) -> None:
        self.library: ctypes.CDLL | None = None
        self._is_over = os.environ.get("TVM_SOFTMAX_NATIVE") == "off"
        self._compiler: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def advance(self, wait: bool = False) -> bool:
        """Takes the next step if one is due, and says whether the library is there."""
        if not self._is_over and (wait or not self._is_compiling()):
            with self._lock:
                try:
                    self._load(wait)
                except BlockingIOError:
                    return False
                except (OSError, DeviceError, MissingPartError) as error:
                    logging.getLogger(__name__).info("Python launches every kernel: %s", error)
                self._is_over = True
        return self.library is not None

    def _is_compiling(self) -> bool:
        return self._compiler is not None and self._compiler.poll() is None

    def _load(self, wait: bool) -> None:
        global replay
        if self._is_over:
            return
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
        flags = "-std=c++20", "-O1", "-shared", "-fPIC", "-w", abi, f"-I{_TORCH}/include"
        links = f"-L{_TORCH}/lib", "-ltorch_cpu", "-lc10"
        version = torch.__version__, torch.version.git_version, host_compiler.identity()
        command = [*host_compiler.compiler(), *flags, str(_SOURCE), *links, "-o", "replay.so"]
        key = _SOURCE.read_bytes(), flags, version
        content = disk.fetch("native", key, partial(self._compiled, command, wait))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "replay.so").write_bytes(content)
            library = ctypes.CDLL(f"{folder}/replay.so")
        library.learn.restype = ctypes.c_int64
        self._ops = torch.library.Library("tvm_softmax", "FRAGMENT")
        self._ops.define("pull_back(int handle, Tensor[] tensors, int[] given) -> Tensor[]")
        self._ops.impl("pull_back", lambda n, x, given: _pull_backs[n](x, tuple(given)), "CPU")
        replay, self.library = undispatched(torch.ops.tvm_softmax.replay.default), library

    def _compiled(self, command: list[str], wait: bool) -> bytes:
        if not self._compiler:
            self._folder, self._parent = tempfile.TemporaryDirectory(), os.getpid()
            name = self._folder.name
            with Path(name, "log").open("wb") as log:
                how: Any = {"cwd": name, "env": os.environ | {"TMPDIR": name}, "stdout": log}
                self._compiler = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stderr=log, start_new_session=True, **how
                )
            atexit.register(self._stop)
        if (self._compiler.wait() if wait else self._compiler.poll()) is None:
            raise BlockingIOError
        with self._folder as name:
            if self._compiler.returncode:
                raise DeviceError(Path(name, "log").read_text(errors="replace")[:1000])
            return Path(name, "replay.so").read_bytes()

    def _stop(self) -> None:
        if self._compiler and self._parent == os.getpid() and self._is_compiling():
            with suppress(OSError):
                os.killpg(self._compiler.pid, signal.SIGKILL)
            self._compiler.wait()
        if self._parent == os.getpid():
            self._folder.cleanup()


build = _Build()


class Driver(NamedTuple):
    # The context, the functions of `_DRIVER`, and torch's function that gives its stream.
    addresses: list[int]
    launch: Callable[[str, str, Launch, tuple[str, ...]], tuple[int, int]]


@cache
def driver_of(device: torch.device) -> Driver | None:
    if device.type != "cuda":
        return None
    try:
        functions = [getattr(ctypes.CDLL("libcuda.so.1"), name) for name in _DRIVER]
        functions += [ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream]
    except (OSError, AttributeError):
        return None
    card = gpu.get(device.index)
    with card.current() as cuda:
        context = int(gpu.checked(cuda.cuCtxGetCurrent()))
    addresses = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions]
    return Driver([context, *addresses], card.raw_launch)


class _Address(NamedTuple):
    place: int
    offset: int = 0

    def __sub__(self, size: int) -> _Address:
        return _Address(self.place, self.offset - size)


def _counted(items: Sequence[Sequence[int]]) -> list[int]:
    return [len(items), *(word for item in items for word in item)]


def _listed(words: Sequence[int]) -> list[int]:
    return [len(words), *words]


def _room(room: Room) -> list[int]:
    code = type_code(torch.empty(0, dtype=room.dtype, device="cpu"))
    return [code, room.phase, *_listed(room.shape), *_listed(room.strides)]


def _launch(driver: Driver, program: Program, name: str, launch: Launch, given: Any) -> list[int]:
    places, values = [], []
    for kind, x in zip(signatures(program.source)[name].types, given, strict=True):
        is_address = isinstance(x, _Address)
        places.append(x.place if is_address else -1)
        values.append(x.offset if is_address else int.from_bytes(kind(x), "little", signed=True))
    raw = driver.launch(program.source, name, launch, program.options)
    return [*raw, *_listed(places), *_listed(values)]


def _step(driver: Driver, tape: Tape, given: Sequence[int] = ()) -> list[int]:
    """In the order that `Step` reads."""
    made, launches = list(tape.made), []
    for repeater, arguments in tape.calls:
        bound, workspace = repeater.program, _Address(-1)
        if bound.workspace_bytes:
            workspace = _Address(len(tape.inputs) + len(made))
            made.append(Room((bound.workspace_bytes,), (1,), torch.uint8, 0))
        values = repeater.used([_Address(n) if type(n) is int else n for n in arguments])
        kernels = bound.spelled_out([*values, workspace])
        launches += [_launch(driver, bound.program, *each) for each in kernels]
    rooms = (_counted([*map(_room, each)]) for each in (tape.inputs, made))
    rest = *_counted(launches), *_listed(tape.returned), *_listed(given)
    index = tape.device.index if tape.device.type == "cuda" else -1
    return [index, *driver.addresses, *next(rooms), *next(rooms), *rest]


def offer(
    operation: Operation, key: Hashable, forward: Tape, backward: Tape, back: How, pull_back: Any
) -> None:
    """Teaches `replay` a call and this gradient of it, if it can repeat them."""
    driver = driver_of(forward.device)
    # Layouts that never come again are worth neither the compiler nor a handle.
    if not driver or not backward.repeats or backward in (known := forward.backwards[key]):
        return
    is_full = len(_pull_backs) >= _MOST_CALLS or len(known) >= _MOST_BACKWARDS
    if is_full or any(r.waits for r, _ in forward.calls + backward.calls) or not build.advance():
        return
    known[backward] = back.given
    kind = operation.kinds.get(key) or next(_kinds)
    steps = [_step(driver, *each) for each in list(known.items())]
    words = [kind, len(back.given), operation.saves_result, *_listed(back.wanted)]
    words += _step(driver, forward) + _counted(steps)
    assert build.library
    handle = build.library.learn((ctypes.c_int64 * len(words))(*words))
    _pull_backs[handle] = partial(pull_back, forward, forward.inputs[0].dtype)
    operation.kinds[key] = kind
