"""Streams and CUDA graphs, for the arrays of each framework and for mixtures of them."""

import gc
import itertools
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from support import WAYS, assert_right, random

import tvm_softmax as ts
from tvm_softmax.cuda import gpu
from tvm_softmax.cuda.launch import Launch
from tvm_softmax.runtime import capture

pytestmark = pytest.mark.gpu
KINDS = "torch", "cupy", "tvm"
# Too long for a cluster, so its kernels share a workspace on every GPU.
LONG = WAYS["split"][1]
GATE = """
extern "C" __global__ void gate(volatile int* open) {
  for (long long start = clock64(); !*open && clock64() - start < 10000000000LL;) {}
}
"""


def on_gpu(array):
    tensor = torch.tensor(array, device="cuda")
    torch.cuda.synchronize()
    return tensor


def seen_by(kind, tensor):
    """The same memory, as an array of `kind`."""
    if kind == "cupy":
        return pytest.importorskip("cupy").from_dlpack(tensor)
    return tvm.runtime.from_dlpack(tensor) if kind == "tvm" else tensor


def read(array):
    torch.cuda.synchronize()
    if isinstance(array, torch.Tensor):
        return array.cpu().numpy()
    return array.numpy() if hasattr(array, "numpy") else array.get()


def using(kind, stream):
    """Makes torch's `stream` the current one of `kind` alone."""
    if kind == "cupy":
        return pytest.importorskip("cupy").cuda.ExternalStream(stream.cuda_stream)
    if kind == "tvm":
        return tvm_ffi.use_raw_stream(tvm.cuda(), stream.cuda_stream)
    return torch.cuda.stream(stream)


@contextmanager
def held_back(stream):
    """What is queued on `stream` within this block starts only after it."""
    flag = torch.zeros(1, dtype=torch.int32).pin_memory()
    start = gpu.get().launcher(GATE, "gate", Launch((1, 1, 1), (1, 1, 1)))
    start([flag.data_ptr()], stream.cuda_stream)
    try:
        yield
        time.sleep(0.02)  # Lets work that wrongly does not wait get ahead. Right work needs none.
    finally:
        flag.numpy()[0] = 1
        torch.cuda.synchronize()


def copy(target, source, stream):
    with torch.cuda.stream(stream):
        target.copy_(source)


@pytest.mark.parametrize("kind", KINDS)
def test_work_waits_for_the_callers_stream(kind):
    x, late, stream = (
        on_gpu(random((4, 128), seed=1)),
        on_gpu(random((4, 128))),
        torch.cuda.Stream(),
    )
    given = seen_by(kind, x)
    with using(kind, stream):
        ts.softmax(given)
        with held_back(stream):
            copy(x, late, stream)
            y = ts.softmax(given)
    assert_right("softmax", {"x": read(late)}, read(y))


@pytest.mark.parametrize("use", ["writes bias", "writes out", "reads out", "overwrites bias"])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(KINDS, 2)))
def test_a_launch_keeps_its_place_on_the_stream_of_every_array(first, second, use):
    inputs = {"x": random((4, 128)), "bias": random((4, 128), seed=1)}
    x, bias, right_bias = map(on_gpu, (inputs["x"], inputs["bias"], inputs["bias"]))
    out, landing, zeros = (on_gpu(np.zeros((4, 128), "float32")) for _ in range(3))
    ours, theirs = torch.cuda.Stream(), torch.cuda.Stream()
    arrays = {
        name: seen_by(second if name in use.split() else first, tensor)
        for name, tensor in {"x": x, "bias": bias, "out": out}.items()
    }

    def launch():
        with using(first, ours), using(second, theirs):
            ts.softmax(**arrays)

    launch()
    torch.cuda.synchronize()
    out.zero_()
    if use == "writes bias":
        bias.zero_()
    torch.cuda.synchronize()
    with held_back(theirs if use.startswith("writes") else ours):
        if use == "writes bias":
            copy(bias, right_bias, theirs)
        if use == "writes out":
            copy(out, zeros, theirs)
        launch()
        if use == "reads out":
            copy(landing, out, theirs)
        if use == "overwrites bias":
            copy(bias, zeros, theirs)
    assert_right("softmax", inputs, read(landing if use == "reads out" else out))


@contextmanager
def captured(kind, function):
    """Gives `function`'s result, and what replays it. The capture is of the strictest mode."""
    cuda, stream = gpu.driver(), torch.cuda.Stream()
    handle, mode = stream.cuda_stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    gc.collect()  # Earlier tests' arrays must not be freed under capture.
    with ExitStack() as stack:
        stack.enter_context(using(kind, stream))
        if kind == "torch":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                result = function()
            stack.callback(graph.reset)
            yield result, graph.replay
            return
        gpu.checked(cuda.cuStreamBeginCapture(handle, mode))
        try:
            result = function()
        finally:
            ended = cuda.cuStreamEndCapture(handle)
        runnable = gpu.checked(cuda.cuGraphInstantiate(gpu.checked(ended), 0))
        gpu.checked(cuda.cuGraphDestroy(ended[1]))
        stack.callback(cuda.cuGraphExecDestroy, runnable)
        yield result, lambda: gpu.checked(cuda.cuGraphLaunch(runnable, handle))


def bystanders(kind):
    """New arrays of sevens, of each size that a pool might have just taken back."""
    sizes = [size for size in (1, 64, 128, 256, 512, 1024, 4096, LONG[1]) for _ in range(8)]
    if kind == "tvm":
        return [tvm.runtime.tensor(np.full(size, 7, "float32"), tvm.cuda()) for size in sizes]
    if kind == "cupy":
        return [pytest.importorskip("cupy").full(size, 7, "float32") for size in sizes]
    return [torch.full((size,), 7.0, device="cuda") for size in sizes]


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_leaves_later_arrays_alone(kind):
    assert len(ts.build("softmax", LONG).launches) > 1
    x, late = on_gpu(random(LONG)), random(LONG, seed=1)
    given = seen_by(kind, x)

    def work():
        ts.softmax(given)  # Its result is dropped, but every replay writes it.
        return ts.softmax(given)

    work()
    with captured(kind, work) as (y, replay):
        others = bystanders(kind)
        x.copy_(on_gpu(late))
        torch.cuda.synchronize()
        replay()
        assert_right("softmax", {"x": late}, read(y))
        assert all((read(other) == 7).all() for other in others)


@pytest.mark.parametrize("shape", [(1, 128256), LONG])
def test_cupys_own_capture(shape):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(random(shape))
        out = ts.softmax(x)
        stream.begin_capture()
        ts.softmax(x, out=out)
        graph = stream.end_capture()
        others = bystanders("cupy")
        out.fill(0)
        graph.launch(stream)
    assert_right("softmax", {"x": random(shape)}, read(out))
    assert all((read(other) == 7).all() for other in others)


def test_a_first_call_can_be_captured_with_an_array_of_another_kind():
    inputs = {"x": random((3, 77)), "bias": random((77,), seed=1)}
    x, bias = on_gpu(inputs["x"]), seen_by("tvm", on_gpu(inputs["bias"]))
    with captured("torch", lambda: ts.log_softmax(x, bias=bias)) as (y, replay):
        replay()
        assert_right("log_softmax", inputs, read(y))


def test_a_capture_survives_an_array_that_is_freed_while_a_first_call_is_traced():
    garbage = [tvm.runtime.tensor(np.zeros(1 << 20, "float32"), tvm.cuda())]
    function = ts.rowwise(lambda x: (garbage.clear(), ts.ops.softmax(x))[1])
    x = on_gpu(random((3, 79)))
    with captured("torch", lambda: function(x)) as (y, replay):
        replay()
        assert_right("softmax", {"x": random((3, 79))}, read(y))
    assert not garbage


@pytest.mark.parametrize("kind", KINDS)
def test_a_capture_survives_the_memory_that_an_earlier_graph_left(kind):
    x = on_gpu(random(LONG))
    given = seen_by(kind, x)
    with captured(kind, lambda: ts.softmax(given)):
        flag = capture._owned[-1][0]
    deadline = time.monotonic() + 10
    while not flag.value and time.monotonic() < deadline:
        time.sleep(0.01)
    assert flag.value
    with captured("torch", lambda: ts.softmax(x)) as (y, replay):
        replay()
        assert_right("softmax", {"x": random(LONG)}, read(y))


@pytest.mark.parametrize("kind", KINDS)
def test_a_graphs_memory_is_kept_while_it_lives_and_no_longer(kind):
    x = seen_by(kind, on_gpu(random(LONG)))
    out = ts.softmax(x)
    with captured(kind, lambda: ts.softmax(x, out=out)):
        flag = capture._owned[-1][0]

        def is_kept_after_calls():
            for _ in range(len(capture._owned)):
                ts.softmax(x, out=out)
            torch.cuda.synchronize()
            return any(each is flag for each, _ in capture._owned)

        assert is_kept_after_calls()
    # The driver says so from a thread of its own. The count only keeps a failure from hanging.
    assert any(time.sleep(0.01) or not is_kept_after_calls() for _ in range(6000))
