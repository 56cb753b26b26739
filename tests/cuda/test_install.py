"""CUDA 12 and 13, drivers of each age, and parts that are missing."""

import ctypes
import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import NO_TORCH, nvrtc_12, python

import tvm_softmax as ts
from tvm_softmax.cli import main
from tvm_softmax.cuda import gpu, toolkit
from tvm_softmax.plan.plan import FAMILIES
from tvm_softmax.support.errors import DeviceError, MissingPartError

EVERY_FAMILY = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
from codegen import test_nvrtc
from tvm_softmax.cuda import toolkit
assert all("/cu13/" not in folder for folder in toolkit.header_folders())
families = test_nvrtc.compiled_families("sm_90", "bfloat16")
assert test_nvrtc.compiled_families("sm_75", "float16") == families
print(*toolkit.nvrtc_version(), *sorted(families))
"""


def test_every_family_compiles_in_a_process_that_has_loaded_nvrtc_12():
    major, minor, *families = python(NO_TORCH + EVERY_FAMILY, nvrtc_12()).stdout.split()
    assert importlib.metadata.version("nvidia-cuda-nvrtc-cu12").startswith(f"{major}.{minor}.")
    assert families == sorted(FAMILIES)


TENSOR_CORES = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
from tvm_softmax.cuda import toolkit
tile = "nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float>"
assert toolkit.cubin(f"#include <mma.h>\\n__global__ void k() {{ {tile} c; }}", "sm_80")
print(*toolkit.header_folders())
"""


def test_the_cuda12_extra_has_the_headers_of_tensor_cores():
    importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    wheels = nvrtc_12().parents[2]
    folders = python(NO_TORCH + TENSOR_CORES, nvrtc_12()).stdout.split()
    assert all(Path(folder).is_relative_to(wheels.resolve()) for folder in folders)


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    """Runs a program beside a driver for CUDA `version`."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "fake_driver.cpp"
    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{toolkit.header_folders()[0]}"
    subprocess.run(["g++", *flags, source, "-o", folder / "libcuda.so.1"], check=True)

    def run(program, *arguments, version=13000, cluster=16, writes=1):
        settings = {"FAKE_VERSION": version, "FAKE_CLUSTER": cluster, "FAKE_WRITES": writes}
        return python(program, *arguments, LD_LIBRARY_PATH=folder, **settings)

    return run


DOCTOR = """
from tvm_softmax.cli import main
print("status", main(["doctor"]))
"""


@pytest.mark.emulator
def test_doctor_tries_a_launch(with_driver):
    program = NO_TORCH + DOCTOR  # The next test has torch.
    well = with_driver(program).stdout
    assert "a kernel ran, on a driver for CUDA 13.0" in well
    assert "status 0" in well
    for settings, words in ({"version": 11080}, "CUDA 11.8, too old"), ({"writes": 0}, "nothing"):
        ill = with_driver(program, **settings)
        assert words in next(line for line in ill.stdout.splitlines() if "MISSING  launch" in line)
        assert "status 1" in ill.stdout


@pytest.mark.emulator
def test_a_driver_for_cuda_12_gets_nvrtc_12_although_13_is_installed(with_driver):
    nvrtc_12()
    report = with_driver(DOCTOR, version=12040).stdout
    assert "NVRTC       12." in report
    assert "status 0" in report
    # Unless the process has loaded 13 already.
    program = "from cuda.bindings import nvrtc; nvrtc.nvrtcVersion()"
    report = with_driver(NO_TORCH + program + DOCTOR, version=12040).stdout
    assert '[cuda12]"' in next(line for line in report.splitlines() if "MISSING  launch" in line)


@pytest.mark.emulator
@pytest.mark.parametrize(("room", "largest"), [(18, 16), (14, 8), (6, 4)])
def test_plans_have_clusters_that_the_device_can_place(with_driver, room, largest):
    program = """
from tvm_softmax.api.operators import Call
from tvm_softmax.cuda import gpu
from tvm_softmax.runtime import calls
device = gpu.default_device()
workload = Call.of("softmax", (1024, 262144), "float32").workload
print(device.largest_cluster, calls.planned(workload, device).plan.cluster)
"""
    found, planned = map(int, with_driver(NO_TORCH + program, cluster=room).stdout.split())
    assert found == largest
    assert planned == 16 if largest == 16 else planned <= largest


REPEATED = """
import torch, tvm_softmax as ts
from tvm_softmax.cuda import gpu
from tvm_softmax.runtime import arrays
# CPU tensors pose as the card's, whose launches are noted.
interpret, cuda, launches = arrays._Torch.interpret, gpu.driver(), []
arrays._Torch.interpret = lambda *arguments: (*interpret(*arguments)[:2], 0)
launcher, torch.cuda.is_available = gpu.Gpu.launcher, lambda: False
def noted(*arguments, **options):
    start = launcher(*arguments, **options)
    return lambda values, stream: (launches.append((stream, values)), start(values, stream))
gpu.Gpu.launcher = noted
torch._C._cuda_getCurrentRawStream = lambda device: stream
seen = []
for stream in 64, 128:
    x = torch.zeros(1, 1_100_002)[:, 1:]
    y = ts.torch.softmax(x)
    names = {x.data_ptr() - 4: "x", y.data_ptr(): "y"}
    assert {each for each, _ in launches} == {stream}
    seen.append([[names.get(n, "room" if n >> 32 else n) for n in each] for _, each in launches])
    launches.clear()
    arrays._Torch.interpret = None
print(seen[0] == seen[1], len(seen[1]), {"x", "y", "room"} <= {*seen[1][1]})
print(int(cuda.cuCtxGetCurrent()[1]))
"""


@pytest.mark.emulator
def test_a_repeated_torch_call_launches_as_the_first_on_its_own_stream(with_driver):
    assert with_driver(REPEATED).stdout.split() == ["True", "2", "True", "0"]


@pytest.mark.gpu
def test_a_whole_h100_has_room_for_clusters_of_16():
    card = gpu.get()
    card.try_launch()
    if (card.device.arch, card.device.multiprocessors) != ("sm_90", 132):
        pytest.skip("only a whole H100 or H200 is known to have it")
    assert card.device.largest_cluster == 16


@pytest.mark.gpu
def test_the_driver_can_be_asked_during_a_capture():
    program = """
import torch, tvm_softmax as ts
x, graph = torch.randn(64, 262144, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = ts.softmax(x)
graph.replay()
print(torch.allclose(y, x.softmax(-1), rtol=1e-4, atol=0))
"""
    assert python(program).stdout == "True\n"


@pytest.fixture
def no_nvrtc(monkeypatch):
    def clear():
        for function in toolkit._nvrtc, toolkit.nvrtc_version, toolkit.header_folders:
            function.cache_clear()

    gpu.default_device()  # Later tests would keep what it finds without a compiler.
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    clear()
    yield
    clear()


def test_a_missing_nvrtc_is_reported_before_the_build(no_nvrtc, tmp_path, capsys, monkeypatch):
    # Reading this model would be the first step of a build, and would fail.
    (tmp_path / "m.onnx").write_text("no model")
    assert main(["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.so")]) == 1
    assert "nvrtc: run pip install" in capsys.readouterr().err
    kernel = ts.build("softmax", (4, 40))
    monkeypatch.setattr("tvm_softmax.codegen.lowering.tvm_module", None)
    with pytest.raises(MissingPartError, match="nvrtc"):
        kernel.export(tmp_path / "k.so")
    assert os.listdir(tmp_path) == ["m.onnx"]


def test_an_architecture_or_a_header_that_the_compiler_lacks():
    with pytest.raises(DeviceError, match=r"NVRTC \d+\.\d+ cannot compile for sm_99"):
        toolkit.require("sm_99")
    with pytest.raises(MissingPartError, match=r"nv/absent was not found: run pip install"):
        toolkit.cubin("#include <nv/absent>", "sm_90")


def test_tuning_needs_no_xgboost():
    program = """
import sys
sys.modules["xgboost"] = None
from tvm_softmax.cuda.devices import parse_device
from tvm_softmax.plan import logs
from tvm_softmax.cli.workloads import workload_from
from tvm_softmax.tune import search
plans, tried = search.Search(workload_from({"shape": "64x300"}), parse_device("sm_90")), 0
for tried, plan in enumerate(plans):
    plans.observe(logs.Trial(plan, 1e-6 * plan.threads, "sm_90"))
print(tried)
"""
    assert int(python(NO_TORCH + program).stdout) > 24


def test_each_thread_has_its_own_parameters_for_a_launch():
    types = ctypes.c_bool, ctypes.c_void_p, ctypes.c_float, ctypes.c_double, ctypes.c_int
    parameters, values = gpu._Parameters(types), (True, 1 << 40, 0.5, 0.1, -3)
    parameters.fill(*values)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: parameters.fill(False, 0, 0, 0, 0)).result()
    pointers = (ctypes.c_void_p * len(types)).from_address(parameters.address)
    pairs = zip(types, pointers, strict=True)
    assert tuple(kind.from_address(pointer).value for kind, pointer in pairs) == values
