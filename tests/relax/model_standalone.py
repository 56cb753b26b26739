"""Runs an exported model in a process that cannot import tvm_softmax, and prints its error.

Usage: model_standalone.py MODEL.so DATA.npz [--no-compiler]
"""

import sys

import numpy as np
from cuda import pathfinder

sys.modules["tvm_softmax"] = None  # type: ignore[assignment]
# TVM finds libcudart only on the loader's path, and a wheel does not put it there.
pathfinder.load_nvidia_dynamic_lib("cudart")

import tvm  # noqa: E402
from tvm import relax  # noqa: E402
from tvm.support import nvcc  # noqa: E402, F401  (registers the compile callback)


def refuse(*_: object) -> None:
    raise RuntimeError("TVM asked for a CUDA compiler")


if "--no-compiler" in sys.argv:
    tvm.register_global_func("tvm_callback_cuda_compile", refuse, override=True)
data = dict(np.load(sys.argv[2]))
expected = data.pop("expected")
machine = relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cuda())
result = machine["main"](*(tvm.runtime.tensor(each, tvm.cuda()) for each in data.values()))
np.testing.assert_allclose(result.numpy(), expected, rtol=1e-3, atol=1e-6)
print(f"largest difference {np.abs(result.numpy() - expected).max():.2g}")
