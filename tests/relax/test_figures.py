"""What tools/renew_figures.py does, short of timing."""

from contextlib import ExitStack

import model_cases as cases
import numpy as np
import onnx
import pytest
import tvm
from figures import model_kernels, models
from tvm import relax

import tvm_softmax as ts
from tvm_softmax.cuda import gpu
from tvm_softmax.measure.arrays import Arrays
from tvm_softmax.measure.machines import EmulatedMachine
from tvm_softmax.relax.model.gpu_vm import calls_of


def calls_on_cpu(machine, inputs):
    def run(instrument):
        machine.set_instrument(instrument)
        machine["main"](*inputs)

    return calls_of(run)


@pytest.mark.parametrize("variant", ["stock", "ours"])
def test_the_calls_of_a_run_can_be_made_again_and_products_are_told_apart(variant, tmp_path):
    model = cases.decoder(("n", 4, 3, 3), groups=2)
    onnx.save(model, tmp_path / "decoder.onnx")
    passes = [ts.relax.Legalize(), relax.transform.AnnotateTIROpPattern(), ts.relax.Fuse()]
    module = tvm.transform.Sequential(passes)(models._module(tmp_path / "decoder.onnx", variant))
    cpu = tvm.target.Target({"kind": "llvm", "opt-level": 0})
    machine = relax.VirtualMachine(tvm.compile(module, cpu), tvm.cpu())
    inputs = cases.random_inputs(model, n=2)
    calls = calls_on_cpu(machine, [tvm.runtime.tensor(inputs["x0"])])
    kinds = [bool(models._PRODUCT.search(name)) for name, _ in calls if "reshape" not in name[:7]]
    assert kinds == [False, True, False, True]
    result = calls[-1][1].args[-1]
    result.copyfrom(np.zeros(result.shape, "float32"))
    for _, call in calls:
        call()
    assert models.error_of(result.numpy(), cases.reference(model, inputs)) < 1e-5


def test_the_error_of_classes_is_the_share_that_differ():
    assert models.error_of(np.array([0, 1, 2, 18]), np.array([0, 1, 2, 3])) == 0.25


def test_a_models_kernel_is_called_again_on_a_benchmarks_arrays(tmp_path):
    modules = []
    for batch in (3, "n"):
        onnx.save(cases.language_head((batch, 8), vocabulary=40), tmp_path / "model.onnx")
        modules.append(ts.relax.from_onnx(tmp_path / "model.onnx"))
    static = model_kernels.survey(modules[0], tmp_path / "model.so", "sm_90")
    symbolic = model_kernels.survey(modules[1], tmp_path / "model-symbolic.so", "sm_90")
    assert (static.inputs, symbolic.inputs) == ([([3, 8], "float32")], [])
    with ExitStack() as owner:
        arrays = Arrays(EmulatedMachine(), static.kernels["log_softmax"].workload, owner)
        for module, built in zip(modules, (static, symbolic), strict=True):
            fused = tvm.transform.Sequential([ts.relax.Legalize(), ts.relax.Fuse()])(module)
            machine = relax.VirtualMachine(tvm.compile(fused, "llvm"), tvm.cpu())
            calls = dict(calls_on_cpu(machine, [tvm.runtime.tensor(np.zeros((3, 8), "f"))]))
            ((name, kernel),) = built.kernels.items()
            arrays.poison_output()
            assert arrays.fault()
            model_kernels.on_arrays(kernel, calls[name], arrays, 0, gpu=None)()
            assert arrays.fault() is None


def test_an_example_model_is_built_with_both_pipelines(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    import example_models

    head = example_models.cases.half_sum, (8, 64), ("n", None)
    monkeypatch.setattr(example_models, "HEADS", {"sum": head})
    example_models.write(tmp_path, example_models.heads())
    for variant in ("stock", "ours"):
        models.build(tmp_path / "sum-symbolic.json", variant, gpu.default_device().arch)
    stock, ours = (path.read_bytes() for path in sorted(tmp_path.glob("sum-symbolic.*.so")))
    assert stock[:4] == ours[:4] == b"\x7fELF"
    assert stock != ours
    x, total = np.load(tmp_path / "sum-symbolic.npz").values()
    assert total == pytest.approx(x.sum(dtype="float64"), rel=1e-3)


def test_a_heads_check_tells_right_from_wrong(monkeypatch):
    from figures.heads import Head

    device = "cuda" if gpu.count() else "cpu"
    ops = "softmax", "argmax", "cross_entropy"
    heads = [Head("", op, (2, 7, 5, 6), "float32", (20, 24)) for op in ops]
    assert all(head.error(*head.inputs(device)) <= 1 for head in heads)
    monkeypatch.setattr(Head, "ours", lambda head, x, *labels: head.theirs(x.flip(-1), *labels))
    assert all(head.error(*head.inputs(device)) > 1 for head in heads)
