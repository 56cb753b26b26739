"""What `python -m tvm_softmax.bench models` does, short of timing."""

import model_cases as cases
import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

import tvm_softmax as ts
from tvm_softmax.bench import models


@pytest.mark.parametrize("variant", ["stock", "ours"])
def test_the_calls_of_a_run_can_be_made_again_and_products_are_told_apart(variant, tmp_path):
    model = cases.decoder(("n", 4, 3, 3), groups=2)
    onnx.save(model, tmp_path / "decoder.onnx")
    passes = [ts.relax.Legalize(), relax.transform.AnnotateTIROpPattern(), ts.relax.Fuse()]
    module = tvm.transform.Sequential(passes)(models._module(tmp_path / "decoder.onnx", variant))
    cpu = tvm.target.Target({"kind": "llvm", "opt-level": 0})
    machine = relax.VirtualMachine(tvm.compile(module, cpu), tvm.cpu())
    inputs = cases.random_inputs(model, n=2)
    calls = models.calls_of(machine, [tvm.runtime.tensor(inputs["x0"])])
    kinds = [bool(models._PRODUCT.search(name)) for name, _ in calls if "reshape" not in name[:7]]
    assert kinds == [False, True, False, True]
    result = calls[-1][1].args[-1]
    result.copyfrom(np.zeros(result.shape, "float32"))
    for _, call in calls:
        call()
    assert models.error_of(result.numpy(), cases.reference(model, inputs)) < 1e-5


def test_the_error_of_classes_is_the_share_that_differ():
    assert models.error_of(np.array([0, 1, 2, 18]), np.array([0, 1, 2, 3])) == 0.25
