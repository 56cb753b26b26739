"""Stock TVM, PyTorch and cuDNN on a case's buffers. Each gives None where it has no such op."""

from __future__ import annotations

import ctypes
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ..measure.timing import Timer, Work
from ..runtime.dlpack import Borrowed
from . import stock
from .buffers import Buffers
from .cases import BenchCase


def installed(peer: str) -> bool:
    if peer == "cudnn":
        return _cudnn() is not None
    if peer == "tvm":
        from ..ops.compat import HAS_S_TIR, tvm

        return HAS_S_TIR and bool(tvm.cuda().exist)
    return bool(importlib.util.find_spec("torch") and __import__("torch").cuda.is_available())


def _wrapped(buffers: Buffers, names: list[str], wrap: Callable[[Borrowed], Any]) -> list[Any]:
    def one(name: str, index: int) -> Any:
        layout = buffers.layouts[name]
        return wrap(Borrowed(buffers.pointer(name, index), layout.shape, layout.dtype))

    return [[one(name, index) for name in names] for index in range(buffers.sets)]


def time_library(timer: Timer, buffers: Buffers, library: bytes, name: str = "main") -> float:
    """Times a TVM function of the input and the output."""
    import tvm
    import tvm_ffi

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "peer.so").write_bytes(library)
        module = tvm.runtime.load_module(f"{folder}/peer.so")
    function = module.get_function(name, query_imports=True)
    arrays = _wrapped(buffers, ["x", "out"], tvm_ffi.from_dlpack)
    with tvm_ffi.use_raw_stream(tvm.cuda(), timer.stream):
        return timer.time(lambda index: function(*arrays[index]), buffers.sets)


def _time_tvm(timer: Timer, buffers: Buffers) -> float | None:
    if not stock.supports(buffers.case):
        return None
    return time_library(timer, buffers, stock.library(buffers.case, timer.gpu.device.arch))


def torch_function(case: BenchCase) -> Callable[..., Any]:
    """The case as a function of its arrays, which takes `out=` where eager PyTorch can."""
    import torch

    aten, dtype = torch.ops.aten, getattr(torch, case.dtype)

    def masked(x: Any, mask: Any, **out: Any) -> Any:
        return torch.softmax(torch.where(mask, x * case.scale, -torch.inf), *case.axis, **out)

    def sigmoid_backward(y: Any, dy: Any, out: Any = None) -> Any:
        if out is None:
            return y.copy_(aten.sigmoid_backward(dy, y))
        return aten.sigmoid_backward(dy, y, grad_input=out)

    def softmax_backward(y: Any, dy: Any, out: Any = None) -> Any:
        target = {} if out is None else {"grad_input": out}
        return aten._softmax_backward_data(dy, y, *case.axis, dtype, **target)

    functions: dict[str, Callable[..., Any]] = {
        "softmax": masked if case.mask else lambda x, **out: torch.softmax(x, *case.axis, **out),
        "log_softmax": lambda x, **out: torch.log_softmax(x, *case.axis, **out),
        "reduce_sum": lambda x, **out: torch.sum(x, case.axis, **out),
        "sigmoid": lambda x, **out: torch.sigmoid(x, **out),
        "sigmoid_backward": sigmoid_backward,
        "softmax_backward": softmax_backward,
        "log_softmax_backward": lambda y, dy, **out: aten._log_softmax_backward_data(
            dy, y, *case.axis, dtype, **out
        ),
    }
    return functions[case.op]


def torch_compiled(case: BenchCase) -> Callable[..., Any]:
    import torch

    torch.compiler.reset()
    return torch.compile(torch_function(case), dynamic=False, fullgraph=True)


def _time_torch(timer: Timer, buffers: Buffers, compiled: bool = False) -> float:
    import torch

    stream = torch.cuda.ExternalStream(timer.stream)
    names = [name for name in buffers.case.inputs if name != "scale"]
    arrays = _wrapped(buffers, [*names, "out"], torch.from_dlpack)
    function = (torch_compiled if compiled else torch_function)(buffers.case)
    # Compiled code allocates its results. Holding on to them makes those rotate as well.
    results: dict[int, Any] = {}

    def work(index: int) -> None:
        *inputs, out = arrays[index]
        results[index] = function(*inputs) if compiled else function(*inputs, out=out)

    @contextmanager
    def capture(work: Work, count: int) -> Iterator[Callable[[], object]]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for index in range(count):
                work(index)
        finally:
            graph.capture_end()
        yield graph.replay

    with torch.cuda.stream(stream):
        microseconds = timer.time(work, buffers.sets, capture)
    results.clear()
    torch.cuda.empty_cache()
    return microseconds


@cache
def _cudnn() -> tuple[Any, ctypes.c_void_p] | None:
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    except (OSError, RuntimeError):
        return None
    handle = ctypes.c_void_p()
    return None if library.cudnnCreate(ctypes.byref(handle)) else (library, handle)


def _time_cudnn(timer: Timer, buffers: Buffers) -> float | None:
    case, found = buffers.case, _cudnn()
    if found is None or case.op not in ("softmax", "log_softmax") or len(case.inputs) > 1:
        return None
    library, handle = found
    workload: Any = case.workload
    sizes = workload.rows // workload.inner, workload.length, workload.inner, 1
    data_type = {"float32": 0, "float16": 2, "bfloat16": 9}[case.dtype]
    algorithm, channel_mode = {"softmax": 1, "log_softmax": 2}[case.op], 1
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
    tensor = ctypes.c_void_p()

    def succeed(status: int) -> None:
        if status:
            raise RuntimeError(f"cuDNN status {status}")

    def work(index: int) -> None:
        x, out = (ctypes.c_void_p(buffers.pointer(name, index)) for name in ("x", "out"))
        arguments = algorithm, channel_mode, one, tensor, x, zero, tensor, out
        succeed(library.cudnnSoftmaxForward(handle, *arguments))

    succeed(library.cudnnSetStream(handle, ctypes.c_void_p(timer.stream)))
    succeed(library.cudnnCreateTensorDescriptor(ctypes.byref(tensor)))
    try:
        succeed(library.cudnnSetTensor4dDescriptor(tensor, 0, data_type, *sizes))
        return timer.time(work, buffers.sets)
    finally:
        library.cudnnDestroyTensorDescriptor(tensor)


TIMERS: dict[str, Callable[[Timer, Buffers], float | None]] = {
    "tvm": _time_tvm,
    "torch": _time_torch,
    "torch_compile": lambda timer, buffers: _time_torch(timer, buffers, compiled=True),
    "cudnn": _time_cudnn,
}
