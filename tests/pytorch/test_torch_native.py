"""The autograd node in C++. With no GPU, its launches go to the emulator."""

import copy
import ctypes
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_torch_ops import TRANSFORMS
from test_torch_training import CASES, DEVICE, SHAPE, leaves
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from tvm import topi

import tvm_softmax as ts
from tvm_softmax.cuda import emulator
from tvm_softmax.cuda.launch import signatures
from tvm_softmax.torch import native

KERNELS, CONFIG = [], ctypes.create_string_buffer(64)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
def emulated(_, number, parameters):
    source, name, launch, _ = KERNELS[number - 1]
    types = signatures(source)[name].types
    values = [kind.from_address(parameters[n]).value or 0 for n, kind in enumerate(types)]
    emulator.run(source, name, launch, values, [(0, 1 << 62)])
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int)
def succeed():
    return 0


def registered(*kernel):
    KERNELS.append(kernel)
    return len(KERNELS), ctypes.addressof(CONFIG)


@pytest.fixture(autouse=True)
def _native(monkeypatch):
    assert native.build.advance(wait=True)
    if DEVICE == "cpu":
        fine, launch = (ctypes.cast(f, ctypes.c_void_p).value for f in (succeed, emulated))
        driver = native.Driver([0, fine, fine, fine, launch, fine], registered)
        monkeypatch.setattr(native, "driver_of", lambda _: driver)
    for operation in ts.torch.operations.Operation.named.values():
        monkeypatch.setattr(operation.latest, "tapes", {})
        monkeypatch.setattr(operation.latest, "kinds", {})


def step(function, inputs, gradient=torch.cos, **options):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, gradient(y.detach()), **options)


def loss(x):
    labels = torch.arange(96, device=DEVICE).view(2, 6, 8) % 4
    weight = torch.ones(4, device=DEVICE)
    return ts.torch.cross_entropy(x, labels, weight, label_smoothing=0.1, resize=True)


SLICED = ts.torch.rowwise(lambda x, a: topi.strided_slice(x, [1], [8]) * a)
SEVERAL = ts.torch.rowwise(lambda x: (topi.max(x, 1), x * x, topi.cast(x > 0, "int8")))
CALLS = {
    "softmax": (lambda x: ts.torch.softmax(x.float(), 1), SHAPE),
    "norm": (CASES["group_norm"][0], SHAPE, 4),
    "long rows": (lambda x: ts.torch.layer_norm(x, x.shape), 300_001),
    "several kernels": (loss, SHAPE),
    "several results": (lambda x: SEVERAL(x)[1], (3, 5)),
    "an offset and a number": (lambda x: SLICED(x[1:], -1.5), 9),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_known_call_gives_the_same_bits_with_no_python(name, monkeypatch):
    function, *shapes = CALLS[name]
    inputs = leaves(*shapes)
    first = step(function, inputs)
    for _ in range(2):
        step(function, [(2 * x).detach().requires_grad_() for x in inputs])
    monkeypatch.setattr("tvm_softmax.torch.autograd._run", None)
    assert_close(step(function, inputs), first, rtol=0, atol=0)


def test_any_other_call_or_gradient_is_left_to_python():
    inputs, functions = leaves(SHAPE, 4), CASES["rowwise"]
    for _ in range(2):
        step(functions[0], inputs)
    assert "CppNode" in functions[0](*inputs).grad_fn.name()

    def transposed(y):
        return y.transpose(1, 3).contiguous().transpose(1, 3)

    def others(f):
        x, w = inputs
        for other in (
            torch._neg_view(x),
            transposed(x),
            x.detach(),
            x.flatten()[1:49].view(1, 4, 3, 4),
        ):
            yield step(lambda w, other=other: f(other, w), [w])
        for transform in "grad", "vmap", "dual", "inference":
            yield TRANSFORMS[transform](lambda x: f(x, w), x)
        dx = step(f, inputs, create_graph=True)[1]
        yield torch.autograd.grad(dx.square().sum(), inputs)
        yield step(lambda *x: checkpoint(f, *x, use_reentrant=False), inputs)
        yield step(f, inputs, lambda y: torch.stack([y, y.cos()]), is_grads_batched=True)
        for gradient in [torch._neg_view, transposed, lambda y: y[:1].expand_as(y)] * 3:
            yield step(f, inputs, gradient)

    assert_close(*([*others(f)] for f in functions))
    y = functions[0](x := inputs[0] * 1, inputs[1])
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.backward(y)


def patched(module, monkeypatch):
    """After enough steps for the node to know it."""
    monkeypatch.setattr("tvm_softmax.torch.patching._DEVICES", (DEVICE,))
    ts.torch.patch(module.to(DEVICE).double())
    for _ in range(2):
        step(module, leaves(SHAPE))
    return module


@pytest.mark.parametrize(
    "module",
    [
        nn.LayerNorm(SHAPE[2:]),
        nn.RMSNorm(SHAPE[3]),
        nn.GroupNorm(2, SHAPE[1], affine=False),
        nn.InstanceNorm2d(SHAPE[1], affine=True),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_patched_norm_skips_the_checks_of_a_known_call(module, monkeypatch):
    inputs, own = leaves(SHAPE), patched(copy.deepcopy(module), monkeypatch)
    monkeypatch.setattr("tvm_softmax.torch.norms._takes", None)
    assert_close(step(own, inputs), step(module.to(DEVICE).double(), inputs))


def test_a_patched_norm_skips_no_check_of_another_call(monkeypatch):
    (x,), norm = leaves(SHAPE), patched(nn.LayerNorm(4, elementwise_affine=False), monkeypatch)
    turned = x.transpose(1, 3)
    for _ in range(2):
        step(lambda x: ts.torch.layer_norm(x, (4,), dim=3), [turned])
    assert_close(norm(turned), F.layer_norm(turned, (4,)), check_stride=True)
    with FunctionMode() as mode:
        norm(x)
    assert ts.torch.layer_norm in mode.seen
    with torch.autocast(DEVICE):
        for _ in range(3):
            step(norm, [x.half()])
    assert norm(x.half()).dtype == torch.float16
    norm.eps = 0.5
    assert_close(norm(x), F.layer_norm(x, (4,), eps=0.5))
    norm.eps, norm.normalized_shape = 1e-5, (5,)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norm(x)


class FunctionMode(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def test_two_functions_that_make_the_same_call_are_both_learned(monkeypatch):
    for module in nn.GroupNorm(4, 4), nn.InstanceNorm2d(4, affine=True):
        assert "CppNode" in patched(module, monkeypatch)(*leaves(SHAPE)).grad_fn.name()


def test_symbolic_sizes_may_be_asked_for():
    traced = make_fx(lambda x: ts.torch.layer_norm(x, x.shape[1:]), tracing_mode="symbolic")
    (x,) = leaves((3, 5))
    assert_close(traced(x.detach())(x), F.layer_norm(x, (5,)))


def test_with_no_working_compiler_python_goes_on(monkeypatch, tmp_path):
    inputs, ours = leaves(SHAPE, 4), CASES["rowwise"][0]
    monkeypatch.setattr(native, "build", native._Build())
    monkeypatch.setattr(native, "_SOURCE", tmp_path / "broken.cpp")
    native._SOURCE.write_text("?")
    assert not native.build.advance(wait=True)
    assert all("_Rows" in repr(step(ours, inputs)[0].grad_fn) for _ in range(3))


def test_the_compiler_starts_when_a_gradient_is_repeated(monkeypatch, tmp_path):
    inputs, ours = leaves(SHAPE, 4), CASES["rowwise"][0]
    monkeypatch.setattr(native, "build", build := native._Build())
    monkeypatch.setattr(native, "_SOURCE", tmp_path / "broken.cpp")
    native._SOURCE.write_text("?")
    step(ours, inputs)
    assert not build._compiler
    step(ours, inputs)
    assert build._compiler.wait()
    step(ours, inputs)
    assert build._is_over
    assert not Path(build._folder.name).exists()
