"""The generated source is valid CUDA, and keeps its data in registers."""

import operator
import re
from functools import reduce

import pytest
from support import WAYS, ptx, random, run_planned, thorough
from tvm import topi

import tvm_softmax as ts
from tvm_softmax.api.operators import Call
from tvm_softmax.bench.cases import WORKLOADS
from tvm_softmax.codegen.lowering import source_in_model
from tvm_softmax.cuda import toolkit
from tvm_softmax.cuda.devices import parse_device
from tvm_softmax.graph.layouts import dense
from tvm_softmax.plan.plan import FAMILIES, Plan
from tvm_softmax.runtime.calls import planned
from tvm_softmax.runtime.programs import bind

SHAPES = [("softmax", shape, {"axis": axis}) for _, shape, axis in WAYS.values()]
SHAPES += [("softmax", (8, 40001), {}), ("softmax", (4096, 131072), {}), ("sigmoid", ("n",), {})]
SHAPES += [("softmax", (2, 5, 32, 32), {"axis": 1, "size": (128, 128)})]


def compiled_families(arch, dtype):
    kernels = [ts.build(op, shape, dtype=dtype, target=arch, **more) for op, shape, more in SHAPES]
    for kernel in kernels:
        assert toolkit.cubin(kernel.source, arch).startswith(b"\x7fELF")
    assert any("__cluster_" in kernel.source for kernel in kernels) == (arch != "sm_75")
    return {kernel._bound.plan.family for kernel in kernels}


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_75", "float16"),
        thorough("sm_75", "bfloat16"),
        ("sm_90", "bfloat16"),
        thorough("sm_90", "float64"),
        ("sm_120", "float32"),
    ],
)
def test_every_family_compiles(arch, dtype):
    assert compiled_families(arch, dtype) == set(FAMILIES)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "bfloat16"), ("sm_90", "float64")])
def test_the_other_types_compile(arch, dtype):
    source = ts.build("softmax", (8, 40001), dtype=dtype, target=arch).source
    assert toolkit.cubin(source, arch).startswith(b"\x7fELF")


def test_symbolic_sizes_split_no_vectors_store():
    kernel = ts.build("log_softmax", ("n", 50257), target="sm_90")
    assert ptx(kernel.source).count("st.global.v4") == kernel.plan.items


def test_resources_of_source_that_was_compiled_before():
    source = 'extern "C" __global__ void pick(int* x) { volatile int a[64]; a[*x] = 1; *x = a[0]; }'
    for _ in range(2):
        assert toolkit.resources(source, "sm_90")["pick"].stack_bytes == 256


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_full_packed_tile_does_not_spill(dtype):
    workload = Call.of("softmax", (477, 265, 552), dtype, axis=1).workload
    plan = Plan("spatial", 256, 4, 17, 8, 32, parts=2, packed=True)
    (kernel,) = toolkit.resources(bind(workload, plan, "sm_90").program.source, "sm_90").values()
    assert kernel.stack_bytes == 0
    alone = bind(workload, Plan("spatial", 256, 4, 17, 16, 16, packed=True), "sm_75")
    assert toolkit.cubin(alone.program.source, "sm_75")


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.in_turn("name", "arch", every=3, always="sm_90")
def test_benchmark_kernels_neither_spill_nor_go_scalar(name, arch):
    bound = planned(WORKLOADS[name].workload, parse_device(arch))
    resources = toolkit.resources(bound.program.source, arch)
    assert [each.stack_bytes for each in resources.values()] == [0] * len(bound.launches)
    workload = bound.program.workload
    for array in (*workload.loaded, *workload.stored):
        # Of the array itself: vectors in registers or shared memory prove nothing.
        assert re.search(
            rf"\*\((float|uint)[24]\*\)\(+(\w+\*\))?{array.name}_ptr\b", bound.program.source
        )
    assert (bound.workspace_bytes > 0) == (bound.plan.family == "split")


@pytest.mark.parametrize(
    ("op", "shape"),
    [("rms_norm", (70217, 896)), ("rms_norm", (5120, 12288)), ("layer_norm", (163840, 384))],
)
def test_a_plain_norm_is_as_lean_as_a_built_one(op, shape):
    def called(shape, **weight):
        workload = Call.of(op, shape, "bfloat16", **weight).workload
        return planned(workload, parse_device("sm_90")).program

    built = ts.build(op, shape, dtype="bfloat16", target="sm_90", weight=shape[1:]).source
    plain = called(shape, weight=shape[1:])
    assert plain == called((7, shape[1]), weight=shape[1:])
    assert len(toolkit.cubin(plain.source, "sm_90")) <= 1.06 * len(toolkit.cubin(built, "sm_90"))
    # With no weight, the length may be that of a recording. A true division would be a call.
    any_length = called((9, shape[1] - 8))
    assert any_length == called((9, shape[1] - 16))
    assert not re.search(r"(div|rcp)\.rn", ptx(any_length.source))


@pytest.mark.parametrize("divisions", [2, 3])
def test_many_long_routines_are_not_copied_for_each_element(divisions):
    """Those of ONNX's NonZero would keep the compiler busy for many minutes."""

    def quotients(divide, x, y):
        return reduce(lambda z, n: divide(z + 7, y + n), range(divisions), x)

    function = ts.rowwise(lambda x, y: topi.max(quotients(topi.floor_divide, x, y), 1))
    x, y = (random((3, 70), "int64", seed, spread) for seed, spread in enumerate((1e9, 99)))
    y = 2 * divisions * y + 1
    result, plan = run_planned(function, x, y)
    assert (result == quotients(operator.floordiv, x, y).max(1)).all()
    layouts = {f"input{n}": dense(x.shape, "int64") for n in range(2)}
    source = bind(function._definition.describe(layouts).workload, plan, "sm_90").program.source
    assert bool(re.search(r"call.*\s+_Z\d+ts_", ptx(source))) == (divisions == 3)


@pytest.mark.parametrize(
    ("op", "shape", "options", "is_in_turn"),
    [("layer_norm", (9, 768), {}, False), ("group_norm", (2, 64, 32, 32), {"groups": 8}, True)],
)
def test_a_model_writes_in_turn_only_under_shared_weights(op, shape, options, is_in_turn):
    workload = Call.of(op, shape, "float16", weight=shape[1:2], **options).workload
    bound = planned(workload, parse_device("sm_90"))
    assert "ts_own_branch" in bound.program.source
    assert ("ts_own_branch" in source_in_model(workload, bound.plan, "sm_90")) == is_in_turn


def test_only_a_group_norms_weights_need_a_division():
    workload = Call.of("group_norm", (4, 40, 30, 34), "float32", groups=4, weight=(40,)).workload
    source = planned(workload, parse_device("sm_90")).program.source
    divided = re.findall(r"(x|out|weight)\w*_ptr.*[/%] 1020\b", source)
    assert set(divided) == {"weight"}


@pytest.mark.parametrize("length", [1001, 3000, 50_257])
def test_a_length_gives_the_same_bits_as_an_argument_and_as_a_constant(length):
    x = random((3, length)) + 3
    assert (ts.layer_norm(x) == ts.build("layer_norm", x.shape)(x)).all()
