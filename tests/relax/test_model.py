"""`ts.compile`, `ts.load` and `Model`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import model_cases as cases
import numpy as np
import onnx
import pytest
import torch
import tvm
from relax_support import module_of, normal, target
from tvm import relax

import tvm_softmax as ts
from tvm_softmax import cli
from tvm_softmax.cuda import gpu
from tvm_softmax.relax.model import call_log, gpu_vm, on_gpu
from tvm_softmax.support.errors import DeviceError

GAIN = normal(8)
DEVICE = "cuda" if gpu.count() else "cpu"


def network():
    signature = "(float[batch,8] x, float[batch,1] t) => (float[batch,8] p, int64[batch] c)"
    body = "a = Mul(x, t) b = Mul(a, g) p = Softmax(b) c = ArgMax<axis=1, keepdims=0>(x)"
    made = cases.model(signature, body, g=GAIN)
    made.graph.input[0].name = made.graph.node[0].input[0] = made.graph.node[3].input[0] = "in/x:0"
    return made


def assert_right(results, x, t):
    shares, classes = results
    x, t = torch.as_tensor(x).cpu(), torch.as_tensor(t).cpu()
    right = (x * t * torch.tensor(GAIN)).softmax(1)
    torch.testing.assert_close(torch.as_tensor(shares).cpu(), right, rtol=1e-4, atol=1e-30)
    assert classes.tolist() == x.argmax(1).tolist()


@pytest.fixture(scope="module")
def model():
    return ts.compile(network())


@pytest.fixture(scope="module")
def library(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("saved") / "model.so")
    return path


def test_inputs_and_outputs_have_the_models_own_names(model, library):
    for each in (model, ts.load(library)):
        assert each.inputs == (("in/x:0", ("batch", 8), "float32"), ("t", ("batch", 1), "float32"))
        assert each.outputs == (("p", ("batch", 8), "float32"), ("c", ("batch",), "int64"))
        assert "input in/x:0: float32[batch, 8]" in repr(each)


def test_a_call_by_position_or_by_name_at_any_batch(model):
    for batch in (3, 3, 3, 0, 0, 1):
        x, t = normal(batch, 8), normal(batch, 1)
        assert_right(model(x, t), x, t)
        assert_right(model(**{"t": t, "in/x:0": x}), x, t)


def test_results_are_of_the_first_inputs_kind_and_are_never_overwritten(model):
    x, t = torch.randn(4, 5, 8, device=DEVICE), normal(5, 1)
    results = [model(each, t) for each in x]
    for each, result in zip(x, results, strict=True):
        assert [type(r) for r in result] == [torch.Tensor] * 2
        assert result[0].device == x.device
        assert_right(result, each, t)
    assert isinstance(model(normal(5, 8), torch.tensor(t, device=DEVICE))[0], np.ndarray)
    with jax.enable_x64():
        assert isinstance(model(jax.numpy.ones((5, 8), "float32"), t)[0], jax.Array)
    assert isinstance(model(tvm.runtime.tensor(normal(5, 8)), t)[0], tvm.runtime.Tensor)


def test_slices_transposes_and_lists(model):
    whole = torch.randn(8, 9, device=DEVICE)
    for x in (
        whole.flatten()[1:25].view(3, 8),
        whole.T[:3],
        whole[:3, 1:],
        whole[0, :8].expand(3, 8),
    ):
        t = [[1.0], [2.0], [-3.0]]
        assert_right(model(x, t), x, t)
    module = module_of(lambda x: x + x, ((2,), "int64"))
    assert ts.relax.run(module, torch.arange(5, device=DEVICE)[1::2]).tolist() == [2, 6]


@pytest.mark.parametrize(
    ("given", "named", "message"),
    [
        ([], {"x": normal(3, 8), "t": normal(3, 1)}, "are in/x:0, t, and x is not one of them"),
        ([normal(3, 8)], {}, "but t was not given"),
        ([normal(3, 8)] * 2, {"t": normal(3, 1)}, "t was given twice"),
        ([normal(3, 8)] * 3, {}, "but 3 were given"),
        ([normal(3, 8), normal(3, 1, dtype=float)], {}, "t is float64, not float32"),
        ([normal(3, 8), normal(2, 1)], {}, r"t has shape \[2, 1\], not \[3, 1\]"),
        ([normal(8), normal(8, 1)], {}, r"in/x:0 has shape \[8\], not \[batch, 8\]"),
        ([normal(3, 8), None], {}, "t must be an array, not NoneType"),
    ],
)
def test_a_wrong_input_is_named_with_what_is_expected(model, given, named, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model(*given, **named)


def test_a_size_that_is_a_formula():
    signature = "(float[past] old, float[n] new, float[all] mask) => (float[?] y)"
    made = cases.model(signature, "both = Concat<axis=0>(old, new) y = Mul(both, mask)")
    made.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past + n"
    joined = ts.compile(made)
    assert joined.inputs[2].shape == joined.outputs[0].shape == ("past + n",)
    assert joined([], [1, 2], [3, 4]).tolist() == [3, 8]
    with pytest.raises(ValueError, match=r"mask has shape \[2\], not \[past \+ n\]"):
        joined([5], [1, 2], [3, 4])


IN_A_NEW_PROCESS = """
import sys
sys.modules["torch"] = sys.modules["onnx"] = None
import numpy as np, tvm_softmax as ts
np.savez("out.npz", *ts.load(sys.argv[1])(**np.load("in.npz")))
"""


def test_a_saved_model_runs_in_a_new_process(library, tmp_path):
    x, t = normal(2, 8), normal(2, 1)
    np.savez(tmp_path / "in.npz", **{"t": t, "in/x:0": x})
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, library], cwd=tmp_path, check=True)
    assert_right(np.load(tmp_path / "out.npz").values(), x, t)


@pytest.mark.parametrize("suffix", [".so", ".tar"])
def test_a_path_that_is_written_again_gives_the_new_model(suffix, tmp_path):
    path, loaded = tmp_path / f"my model{suffix}", []
    for gain in (2, 3):
        ts.compile(module_of(lambda x, g=gain: x * relax.const(g, "int64"), ((1,), "int64"))).save(
            path
        )
        loaded.append(ts.load(path))
    assert [each([1]).item() for each in loaded] == [2, 3]
    loaded[0].save(path)
    assert ts.load(path)([1]).item() == 2
    assert [*tmp_path.iterdir()] == [path]


def test_the_command_writes_what_load_opens(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    options = "-o", str(tmp_path / "m.so"), "--input-shape", "batch=2"
    assert cli.main(["compile", str(tmp_path / "m.onnx"), *options]) == 0
    assert ts.load(tmp_path / "m.so").inputs[1] == ("t", (2, 1), "float32")


def test_a_library_from_tvms_own_compile_loads(tmp_path):
    module = module_of(relax.op.nn.softmax, ((2, 4), "float32"))
    tvm.compile(module, target()).export_library(str(tmp_path / "plain.so"))
    plain = ts.load(tmp_path / "plain.so")
    assert [each.name for each in plain.inputs] == ["x0"]
    if gpu.count():
        np.testing.assert_allclose(plain(np.ones((2, 4), "float32")), 0.25)
    else:
        with pytest.raises(DeviceError, match="There is no GPU"):
            plain(np.ones((2, 4), "float32"))


def test_what_is_no_model_is_refused(library, tmp_path):
    (tmp_path / "cut.so").write_bytes(library.read_bytes()[:5000])
    (tmp_path / "text.so").write_text("hello")
    ts.build("softmax", (2, 4)).export(tmp_path / "kernel.so")
    for name, message in [
        ("cut", "cut short"),
        ("text", "cannot be loaded"),
        ("kernel", "no model"),
    ]:
        with pytest.raises(ValueError, match=message):
            ts.load(tmp_path / f"{name}.so")
    with pytest.raises(ValueError, match=r"give it to ts\.compile"):
        ts.load("model.onnx")
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        ts.compile(torch.nn.ReLU())
    with pytest.raises(ValueError, match="precision must be one of"):
        ts.compile(network(), precision="int8")


def test_shapes_fix_the_sizes_of_a_module_too():
    module = module_of(lambda x: x + x, (("n", "m"), "float32"))
    assert ts.compile(module, {"x0": (2, "m")}).outputs[0].shape == (2, "m")
    assert ts.compile(module, {"m": 3}).inputs[0].shape == ("n", 3)
    with pytest.raises(ValueError, match="k is none of the inputs and open sizes: x0, n, m"):
        ts.compile(module, {"k": 3})


def test_an_exported_program():
    layer, x = torch.nn.LayerNorm(8), torch.randn(3, 8)
    result = ts.compile(torch.export.export(layer, (x,)))(x)
    torch.testing.assert_close(result, layer(x).detach())


@pytest.mark.parametrize("from_data", [False, True])
def test_indices_are_tested_in_every_call_unless_only_sizes_decide_them(from_data):
    def pick(table, x):
        places = relax.op.arange(x.ty.shape.values[0], dtype="int64")
        return relax.op.take(table, x if from_data else places, 0)

    model = ts.compile(module_of(pick, ((3,), "int64"), (("n",), "int64")))
    assert model._description.replayable != from_data
    for _ in range(3):
        assert model([7, 8, 9], [0, 1]).tolist() == [7, 8]
        with pytest.raises(IndexError, match="out of range"):
            model([7, 8, 9], [0, 3] if from_data else [0] * 4)


@pytest.mark.gpu
def test_a_test_of_indices_waits_for_the_callers_stream():
    model = ts.compile(module_of(lambda *x: relax.op.take(*x, 0), ((3,), "int64"), ((2,), "int64")))
    with torch.cuda.stream(torch.cuda.Stream()):
        table, good, bad = (torch.tensor(x).cuda() for x in ([7, 8, 9], [0, 1], [0, 3]))
        for _ in range(3):
            torch.cuda._sleep(10**7)
            assert model(table, good).tolist() == [7, 8]
            torch.cuda._sleep(10**7)
            with pytest.raises(IndexError, match="out of range"):
                model(table, bad)


def test_a_machine_runs_on_once_its_instrument_is_gone():
    module = module_of(lambda x: x + x, (("n",), "float32"))
    machine, names = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu()), []
    x = tvm.runtime.tensor(np.float32([1, 2]))
    with gpu_vm.instrumented(machine, lambda _, name, *__: names.append(name)):
        machine["main"](x)
    seen = len(names)
    assert machine["main"](x).numpy().tolist() == [2, 4]
    assert "add" in names
    assert len(names) == seen


def large_results(x):
    y, twice = (relax.BlockBuilder.current().emit(each) for each in (x + x, x * x))
    return relax.Tuple([relax.op.reshape(y, (-1, 2)), -y, twice, twice, x, relax.op.sum(y)])


@pytest.mark.parametrize(("count", "moved"), [(1 << 20, 2), ((1 << 20) - 2, 0)])
def test_a_log_of_calls_moves_the_large_results_that_are_alone(count, moved):
    module, log = module_of(large_results, (("n",), "float32")), call_log.CallLog()
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    machine.set_instrument(lambda f, name, before, *rest: 0 if before else log.note(f, name, *rest))
    results = machine["main"](x := tvm.runtime.tensor(normal(count)))
    instead = {e.data_ptr(): tvm.runtime.empty(e.shape, e.dtype) for e in log.movable(results)}
    assert len(instead) == moved
    x.copyfrom(np.ones(count, "float32"))
    log.play(instead)
    assert [set(each.numpy().flat) for each in instead.values()] == [{2}, {-2}][:moved]


@pytest.mark.gpu
def test_large_results_are_written_in_place_and_never_overwritten():
    model, kept = ts.compile(module_of(large_results, (("n",), "float32"))), []
    for n in range(40):
        results = model(x := torch.full((1 << 20,), n + 0.0, device="cuda"))
        assert all(map(torch.equal, results, [(x + x).view(-1, 2), -x - x, x * x, x * x, x]))
        kept += [(n, results[1])] * (n % 9 == 8)
        del results
    assert all((each == -2 * n).all() for n, each in kept)
    (recording,) = model._on_gpus[0]._recordings.values()
    assert {each is None for each in recording._places.values()} == {False}


@pytest.mark.emulator
def test_times_need_a_gpu(model):
    with pytest.raises(DeviceError, match="Times need a GPU"):
        model.profile(normal(3, 8), normal(3, 1))


@pytest.mark.gpu
def test_a_profile_names_each_kernels_nodes_and_maker(library):
    profile = ts.load(library).profile(normal(4096, 8), normal(4096, 1))
    assert {"Softmax(p)", "ArgMax(c)"} <= {node for row in profile for node in row.nodes}
    assert all(0.5 < row.microseconds < 100 and row.maker == "tvm_softmax" for row in profile)
    assert "Softmax(p)" in str(profile)


@pytest.mark.gpu
def test_another_architectures_model_is_refused():
    with pytest.raises(DeviceError, match="compiled for sm_75"):
        ts.compile(network(), target="sm_75")(normal(3, 8), normal(3, 1))


@pytest.mark.gpu
def test_two_threads_on_two_streams_with_changing_shapes_take_no_more_memory(model):
    def work(seed):
        rng, pending = np.random.default_rng(seed), []
        with torch.cuda.stream(streams[seed % 2]):
            for _ in range(500):
                batch = int(
                    rng.integers(1, 13) * 4096 if rng.random() < 0.8 else rng.integers(50_000)
                )
                x, t = torch.randn(batch, 8, device="cuda"), torch.randn(batch, 1, device="cuda")
                shares, classes = model(x, t)
                right = (x * t * gain).softmax(1)
                pending += [
                    torch.isclose(shares, right, 1e-3).all(),
                    (classes == x.argmax(1)).all(),
                ]
            return bool(torch.stack(pending).all())

    def used_after(seeds):
        with ThreadPoolExecutor(2) as threads:
            assert all(threads.map(work, seeds))
        return used_by_this_process()

    def used_by_this_process():
        import pynvml

        torch.cuda.empty_cache()
        pynvml.nvmlInit()
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(
            pynvml.nvmlDeviceGetHandleByIndex(0)
        )
        return next(each.usedGpuMemory for each in processes if each.pid == os.getpid())

    streams, gain = [torch.cuda.Stream(), torch.cuda.Stream()], torch.tensor(GAIN, device="cuda")
    torch.cuda.synchronize()
    before = used_after([0, 1])
    assert len(model._on_gpus[0]._recordings) == on_gpu.MOST_RECORDINGS
    assert used_after([2, 3]) - before < 32 << 20


def test_a_model_with_an_empty_constant_loads(tmp_path):
    nothing = relax.const(np.zeros(0, "float32"))
    joined = module_of(lambda x: relax.op.concat([nothing + nothing, x]), ((2,), "float32"))
    ts.compile(joined).save(tmp_path / "m.so")
    assert ts.load(tmp_path / "m.so")([1, 2]).tolist() == [1, 2]
