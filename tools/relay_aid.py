"""Lets a TVM 0.19 built without CUDA compile for CUDA, and run the result on a GPU or the emulator.

This CUDA shim is for the project's tests and measurements; a CUDA build of TVM needs none of it.
`python tools/relay_aid.py MODULE ARGUMENT...` runs a module under it.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tvm_softmax.cuda import emulator, gpu
from tvm_softmax.cuda.emulator.compiler import compiler
from tvm_softmax.planner.plan import Launch
from tvm_softmax.support import cache as disk

# CUDA 12.8 and later define this function themselves.
_SECOND_HTANH = "CUDA_UNSUPPORTED_HALF_MATH_UNARY(htanh, tanhf)\n"


class Call(NamedTuple):
    """One kernel launch, as TVM's host code asked for it."""

    source: str
    kernel: str
    launch: Launch
    arguments: tuple[int, ...]
    # The size of each allocation among the arguments, by address.
    sizes: dict[int, int]


def _emulate(call: Call) -> None:
    memory = [(start, start + size) for start, size in call.sizes.items()]
    emulator.run(call.source, call.kernel, call.launch, call.arguments, memory)


def _on_gpu(call: Call) -> None:
    """The stand-in device's memory is the host's, so each launch copies it there and back."""
    device = gpu.get()
    with ExitStack() as owned:
        copies = {at: owned.enter_context(device.memory(size)) for at, size in call.sizes.items()}
        for at, size in call.sizes.items():
            device.upload(copies[at], at, size)
        start = device.launcher(call.source, call.kernel, call.launch)
        start([copies.get(value, value) for value in call.arguments], 0)
        for at, size in call.sizes.items():
            device.download(at, copies[at], size)


def _run(call: Call) -> None:
    (_on_gpu if gpu.count() else _emulate)(call)


_listeners: list[Callable[[Call], None]] = [_run]


@contextmanager
def recording(run: bool = True) -> Iterator[list[Call]]:
    """Collects the launches made within the block. Without `run`, they do nothing."""
    calls: list[Call] = []
    before = _listeners[:]
    _listeners[:] = [calls.append, *(before if run else ())]
    try:
        yield calls
    finally:
        _listeners[:] = before


def library() -> bytes:
    """The compiled relay_aid.cpp."""
    spec = importlib.util.find_spec("tvm")
    assert spec
    root, source = Path(str(spec.origin)).parent, Path(__file__).with_suffix(".cpp")

    def make() -> bytes:
        headers = ("include", "3rdparty/dlpack/include", "3rdparty/dmlc-core/include")
        flags = ["-std=c++17", "-shared", "-fPIC", "-w", *(f"-I{root / h}" for h in headers)]
        flags += ["-DDMLC_USE_LOGGING_LIBRARY=<tvm/runtime/logging.h>", f"-L{root}"]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "aid.so")
            command = [*compiler(), *flags, source, "-ltvm", f"-Wl,-rpath,{root}", "-o", output]
            subprocess.run(command, check=True)
            return output.read_bytes()

    return disk.fetch("relay-aid", (source.read_bytes(), root, compiler()), make)


def _kernel(source: str, name: str, count: int, tags: list[str]) -> Callable[..., None]:
    import tvm

    allocated_bytes = tvm.get_global_func("relay_aid.allocated_bytes")

    def launch(*values: Any) -> None:
        extents = dict(zip(tags, values[count:], strict=True))
        arguments = tuple(getattr(value, "value", value) for value in values[:count])
        sizes = {v.value: allocated_bytes(v) for v in values if isinstance(v, ctypes.c_void_p)}
        for listener in _listeners:
            listener(Call(source, name, Launch.from_tags(extents), arguments, sizes))

    return launch


def _build(module: Any, target: Any) -> Any:
    import tvm

    names, functions = zip(*sorted(module.functions.items(), key=lambda i: i[0].name_hint))  # noqa: B905
    source = str(tvm.get_global_func("relay_aid.generate")(names, functions))
    source = source.replace(_SECOND_HTANH, "")
    if postproc := tvm.get_global_func("tvm_callback_cuda_postproc", allow_missing=True):
        source = str(postproc(source, target))
    kernels = {}
    for function in functions:
        name = str(function.attrs["global_symbol"])
        tags = [str(tag) for tag in function.attrs["tir.kernel_launch_params"]]
        kernels[name] = _kernel(source, name, len(function.params), tags)
    return tvm.get_global_func("relay_aid.module")(source, lambda name: kernels.get(name))


@cache
def install() -> None:
    # Or AutoTVM would try to download tuning logs.
    os.environ["TOPHUB_LOCATION"] = "NONE"
    import tvm

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "aid.so")
        path.write_bytes(library())
        ctypes.CDLL(str(path))
    tvm.register_func("target.build.cuda", _build, override=True)


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
