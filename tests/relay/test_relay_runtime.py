"""Models on TVM 0.19's own CUDA runtime, compiled by nvcc as a CUDA build compiles them."""

import shutil

import pytest
import relay_aid
import tvm
from relay_support import assert_right, random
from tvm import relay
from tvm.contrib.graph_executor import GraphModule

from tvm_softmax.cuda import gpu


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.usefixtures("overridden")
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((1, 15, 336, 448), "float32", id="primitives"),
        pytest.param((8732, 21), "float32", id="shared memory"),
        pytest.param((256, 128256), "float16", id="clusters"),
        pytest.param((1, 1 << 21), "float32", id="workspace"),
    ],
)
def test_an_exported_model_runs(shape, dtype, tmp_path, monkeypatch):
    def by_nvcc(source, target):
        with target:
            return bytes(tvm.get_global_func("tvm_callback_cuda_compile")(source, target))

    monkeypatch.setattr(relay_aid, "machine_code", by_nvcc)
    model = tvm.IRModule.from_expr(relay.nn.softmax(relay.var("x", shape=shape, dtype=dtype), 1))
    relay.build(model, f"cuda -arch={gpu.get().device.arch}").export_library(f"{tmp_path}/m.so")
    executor = GraphModule(tvm.runtime.load_module(f"{tmp_path}/m.so")["default"](tvm.cuda()))
    with relay_aid.recording() as through_the_shim:
        executor.run(x=(x := random(shape, dtype)))
    assert not through_the_shim
    assert_right("softmax", x, executor.get_output(0).numpy(), 1)
