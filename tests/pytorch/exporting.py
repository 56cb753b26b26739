"""Exports a function of tensors, imports it, and compares the module's results with torch's."""

import pytest
import torch
import tvm
from torch.utils._pytree import tree_leaves
from tvm import relax

import tvm_softmax as ts
from tvm_softmax.relax.torch.values import as_tvm

POOLS_ANY_SIZE = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="its export fixes whether a pooled size is even"
)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def exported(function, *inputs, open_axes=()):
    """`open_axes` are those of each input that has them."""
    sizes = [{a: torch.export.Dim.AUTO for a in open_axes if a < x.dim()} for x in inputs]
    shapes = (tuple(sizes),) if open_axes else None
    return torch.export.export(Wrapped(function), inputs, dynamic_shapes=shapes)


def on_cpu(module):
    """A function of torch's tensors. Quick to build, for tests of what a module means."""
    target = tvm.target.Target({"kind": "llvm", "opt-level": 0})
    main = relax.VirtualMachine(tvm.compile(ts.relax.Legalize()(module), target), tvm.cpu())["main"]
    return lambda *inputs: [torch.from_dlpack(y) for y in main(*map(as_tvm, inputs))]


def on_kernels(module):
    """Through the pipeline, on the GPU or the emulator."""

    def run(*inputs):
        results = ts.relax.run(module, *inputs)
        results = results if isinstance(results, tuple) else [results]
        return [torch.from_dlpack(tvm.runtime.tensor(y)) for y in results]

    return run


def check(function, *feeds, open_axes=(), build=on_cpu, **tolerances):
    """Each feed is a tensor or a tuple of them. The first is the one to export with."""
    feeds = [feed if isinstance(feed, tuple) else (feed,) for feed in feeds]
    module = ts.relax.from_exported_program(exported(function, *feeds[0], open_axes=open_axes))
    run = build(module)
    for feed in feeds:
        with torch.no_grad():
            right = [torch.as_tensor(y) for y in tree_leaves(function(*feed))]
        torch.testing.assert_close(run(*feed), right, equal_nan=True, **tolerances)
    return module
