"""What the pipeline takes, fuses and leaves."""

import re

import ml_dtypes
import numpy as np
import pytest
import reference
import tvm
from hypothesis import given
from hypothesis import strategies as st
from relax_support import Built, module_of, normal, target
from support import cuda_source, examples, ptx
from tvm import relax
from tvm.relax import op
from tvm.relax.backend.cuda import pipeline as stock
from tvm.s_tir import dlight

import tvm_softmax as ts
from tvm_softmax.api.operators import Call
from tvm_softmax.codegen.machine_code import EXACT_MATH
from tvm_softmax.cuda import gpu
from tvm_softmax.plan import choose
from tvm_softmax.plan.logs import key_of
from tvm_softmax.relax.scheduling.ieee import with_ieee_floats
from tvm_softmax.relax.scheduling.rule import SCHEDULE
from tvm_softmax.relax.workloads import workloads_of

F32 = "float32"
OPS = {
    "softmax": op.nn.softmax,
    "log_softmax": op.nn.log_softmax,
    "reduce_sum": op.sum,
    "reduce_mean": op.mean,
}


def softmax(x, axis=-1):
    powers = np.exp(x.astype("float64") - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def of_arrays(function, *arrays):
    return Built(module_of(function, *((each.shape, str(each.dtype)) for each in arrays)))


@examples(16)
@given(
    name=st.sampled_from(sorted(OPS)),
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 21, 33]), min_size=1, max_size=3),
    dtype=st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16, np.float64]),
    data=st.data(),
)
def test_any_shape_axis_and_type_keeps_the_promised_accuracy(name, shape, dtype, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = normal(*shape, dtype=dtype)
    built = of_arrays(lambda x: OPS[name](x, axis), x)
    assert (len(built.ours), built.stock) == (1, []) or shape[axis] == 1
    result = built(x)
    kept = np.expand_dims(result, axis) if "reduce" in name else result
    assert reference.check(name, {"x": x}, kept, axis) <= 1


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (op.nn.softmax, np.zeros((1, 4096), "float16"), np.full((1, 4096), 1 / 4096)),
        (op.sum, np.ones(4096, ml_dtypes.bfloat16), 4096),
        (op.mean, np.full(70000, 3, "float16"), 3),
        (op.nn.softmax, np.zeros((0, 2), F32), np.zeros((0, 2))),
        (lambda x: op.sum(x, 1), np.zeros((5, 0), F32), np.zeros(5)),
    ],
)
def test_long_16_bit_rows_and_empty_tensors(function, x, expected):
    expected = np.asarray(expected).astype(x.dtype)
    np.testing.assert_array_equal(of_arrays(function, x)(x), expected, strict=True)


def test_a_symbolic_16_bit_mean_counts_past_the_largest_float16():
    built = Built(module_of(op.mean, (("n",), "float16")))
    assert built(np.full(70000, 3, "float16")) == 3


@pytest.mark.parametrize("length", [70000, "n"])
@pytest.mark.parametrize(("function", "expected"), [(op.variance, np.var), (op.std, np.std)])
@pytest.mark.in_turn("function", "length")
def test_a_16_bit_variance_counts_and_sums_past_the_largest_float16(function, expected, length):
    x = normal(2, 70000, dtype="float16") + 50
    built = Built(module_of(lambda x: function(x, 1), ((2, length), "float16")))
    np.testing.assert_allclose(built(x), expected(x.astype("float64"), 1), 1e-3)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: op.max(x, 1), lambda x: x.max(1)),
        (op.permute_dims, np.transpose),
        (lambda x: op.matmul(x, relax.const(normal(8, 8))), lambda x: x @ normal(8, 8)),
        (lambda x: op.matmul(op.permute_dims(x), x), lambda x: x.T @ x),
        (lambda x: op.prod(x, 0), lambda x: x.prod(0)),
        (lambda x: op.sum(x, 0), lambda x: x.sum(0)),
    ],
)
def test_a_size_may_be_zero_in_stocks_kernels_too(function, expected):
    built = Built(module_of(function, (("n", 8), F32)))
    for x in normal(3, 8), normal(0, 8):
        np.testing.assert_allclose(built(x), expected(x), 1e-5, 1e-5, strict=True)
    np.testing.assert_array_equal(of_arrays(function, x)(x), expected(x), strict=True)


@pytest.mark.parametrize(("rows", "dtype"), [(3, "int64"), ("n", F32)])
def test_a_comparison_after_a_product_compiles(rows, dtype, tmp_path):
    x, weights, mask = normal(3, 16), normal(16, 16), np.array([1, 0, 1], dtype)

    def masked_fill(x, mask):
        is_padding = op.equal(op.expand_dims(mask, -1), relax.const(0, dtype))
        return op.where(is_padding, relax.const(0, F32), op.matmul(x, relax.const(weights)))

    module = module_of(masked_fill, ((rows, 16), F32), ((rows,), dtype))
    # The emulator's compiler takes what NVRTC does not.
    ts.compile(module, target=target(), products="tvm").save(tmp_path / "model.tar")
    np.testing.assert_allclose(Built(module)(x, mask), x @ weights * mask[:, None], 1e-4)


def test_one_build_serves_every_length_of_the_axis():
    built = Built(module_of(op.nn.softmax, (("n", "k"), F32)))
    for shape in [(7, 1001), (1, 1), (0, 5), (3, 33), (1, 70001)]:
        x = normal(*shape)
        np.testing.assert_allclose(built(x), softmax(x), 2e-5)


def test_a_size_may_be_any_expression_of_the_symbolic_ones():
    def joined(x, y):
        return op.nn.softmax(op.concat([x, y], 0), 1)

    built = Built(module_of(joined, (("n", 5), F32), (("m", 5), F32)))
    x, y = normal(3, 5), normal(4, 5)
    assert built.ops == ["softmax"]
    np.testing.assert_allclose(built(x, y), softmax(np.concatenate([x, y])), 2e-5)


@pytest.mark.parametrize("batch", [2, "n"])
@pytest.mark.parametrize(("length", "axis"), [(24, -1), (21, -1), (24, 1)])
@pytest.mark.in_turn("batch", "length", "axis")
def test_scale_bias_mask_and_epilogue_make_one_kernel(batch, length, axis):
    def block(x, bias, keep, gain):
        logits = op.where(keep, x / relax.const(8, F32) + bias, relax.const(-np.inf, F32))
        return op.astype(op.nn.softmax(logits, axis) * gain, "float16")

    shapes = [(batch, 3, length), (3, length), (batch, 1, length), (3, 1)]
    built = Built(module_of(block, *zip(shapes, [F32, F32, "bool", F32], strict=True)))
    assert (built.ops, built.stock) == (["softmax"], [])
    x, bias, keep, gain = (
        normal(2, 3, length),
        normal(3, length),
        normal(2, 1, length),
        normal(3, 1),
    )
    with np.errstate(invalid="ignore"):
        expected = softmax(np.where(keep > -1, x / 8 + bias, -np.inf), axis) * gain
    np.testing.assert_allclose(built(x, bias, keep > -1, gain), expected, 1e-3, 1e-7)


def test_logits_that_are_also_a_result_are_stored_by_the_softmax():
    def both(x):
        logits = x * relax.const(3, F32)
        return relax.Tuple([logits, op.nn.softmax(logits)])

    x = normal(4, 16)
    built = of_arrays(both, x)
    assert (built.ops, built.stock) == (["softmax"], [])
    np.testing.assert_allclose(built(x), [3 * x, softmax(3 * x)], 2e-5)


def test_an_epilogue_that_we_cannot_take_does_not_cost_the_softmax_its_kernel():
    x, counts = np.zeros((2, 4096), "float16"), np.full((2, 4096), 2, "int32")
    built = of_arrays(lambda x, n: op.nn.softmax(x) * op.astype(n, "float16"), x, counts)
    assert built.ops == ["softmax"]
    assert (built(x, counts) == 2 / 4096).all()


def test_a_mask_and_a_bias_after_a_product_both_reach_the_softmax():
    def block(x, keep, bias):
        return op.nn.softmax(op.where(keep, op.matmul(x, x), relax.const(-1e9, F32)) + bias)

    x, keep, bias = normal(64, 64) / 8, normal(1, 64) > 0, normal(64)
    built = of_arrays(block, x, keep, bias)
    assert (built.ops, built.stock) == (["softmax"], ["matmul"])
    np.testing.assert_allclose(
        built(x, keep, bias), softmax(np.where(keep, x @ x, -1e9) + bias), 1e-4
    )


def test_a_16_bit_mean_that_is_broadcast_back_is_right():
    x = np.full((2, 4096), 3, "float16")
    assert (of_arrays(lambda x: x - op.mean(x, 1, keepdims=True), x)(x) == 0).all()


def test_a_sum_takes_the_product_before_it():
    x, weights = normal(6, 5, 40), normal(5, 1)
    built = of_arrays(lambda x, w: op.sum(x * x * w, [0, 2]), x, weights)
    assert (built.ops, built.stock) == (["reduce_sum"], [])
    np.testing.assert_allclose(built(x, weights), (x * x * weights).sum((0, 2)), 2e-5)


def test_a_cast_to_16_bits_inside_a_map_still_rounds():
    x = normal(64)
    built = of_arrays(lambda x: op.astype(op.astype(x, "float16"), F32) - x, x)
    assert built.ops == ["elementwise"]
    np.testing.assert_array_equal(built(x), x.astype("float16").astype(F32) - x)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (op.matmul, [((1, 64), F32), ((64, 32), F32)]),
        (lambda x: op.nn.avg_pool2d(x, (12, 12), (2, 2)), [((1, 2, 16, 16), F32)]),
        (lambda x: op.exp(op.permute_dims(x)), [((63, 15), F32)]),
        (lambda x: op.reshape(x, (64,)), [((8, 8), F32)]),
        (op.add, [((64, 7), F32), ((7,), F32)]),
        (lambda x, w: op.nn.conv2d(x, w, groups=2), [((1, 32, 8, 8), F32), ((4, 16, 3, 3), F32)]),
    ],
)
def test_everything_else_is_scheduled_as_stock_does(function, inputs):
    ours = ts.relax.pipeline(target(), products="tvm")(module_of(function, *inputs))
    stocks = relax.get_default_pipeline(target())(module_of(function, *inputs))
    tvm.ir.assert_structural_equal(ours, with_ieee_floats(stocks).with_attr(EXACT_MATH, True))


def test_the_parts_work_in_a_pipeline_of_ones_own():
    passes = [
        ts.relax.Legalize(),
        relax.transform.AnnotateTIROpPattern(),
        ts.relax.Fuse(),
        dlight.ApplyDefaultSchedule(ts.relax.Rule(records=False), dlight.gpu.Fallback()),
        *stock.dataflow_lower_passes(target()),
        *stock.finalize_passes(target()),
    ]
    x = normal(3, 10)
    with target():
        module = module_of(lambda x: op.nn.softmax(x + x), (x.shape, F32))
        built = Built(module, tvm.transform.Sequential(passes))
    assert (built.ops, built.stock) == (["softmax"], [])
    np.testing.assert_allclose(built(x), softmax(2 * x), 2e-5)


def test_a_model_gets_the_workload_and_the_plan_of_the_eager_function():
    shape = (1, 15, 336, 448)
    module = module_of(lambda x: op.nn.softmax(x, 1), (shape, F32))
    (workload,) = workloads_of(module)
    assert key_of(workload) == key_of(Call.of("softmax", shape, F32, axis=1).workload)
    words = ts.relax.pipeline(target())(module)["softmax"].attrs[SCHEDULE]
    assert words.partition(": ")[2] in repr(ts.build("softmax", shape, axis=1))


def test_a_static_tile_with_repeats_is_right_and_keeps_a_test_around_its_stores():
    x = normal(8, 9, 70_001)
    module = module_of(lambda x: op.nn.softmax(x, 1), (x.shape, F32))
    assert choose(*workloads_of(module), gpu.default_device()).repeat > 1
    library = tvm.compile(module, target(), relax_pipeline=ts.relax.pipeline(target())).mod
    assert re.search(r"has_row.* = .*ts_true_at_run_time\(\)", cuda_source(library))
    assert reference.check("softmax", {"x": x}, Built(module)(x), 1) <= 1


def test_a_bad_target_or_folder_of_records_is_refused(tmp_path):
    with pytest.raises(ValueError, match="CUDA target, not llvm"):
        ts.relax.pipeline("llvm")
    with pytest.raises(ValueError, match="records must name a folder"):
        ts.relax.pipeline(target(), records=tmp_path / "absent")


def test_a_symbolic_transpose_moves_rectangles_where_its_sizes_allow():
    built = Built(module_of(lambda x: op.permute_dims(x, [0, 2, 1]), ((2, "a", "b"), F32)))
    quick, general = built.ours[0].split("; ")
    assert "4 x 4 elements each (inner sizes a multiple of 4" in quick
    assert "x 1 elements each" in general
    for sizes in ((36, 20), (36, 21), (35, 20)):
        x = normal(2, *sizes)
        np.testing.assert_array_equal(built(x), x.transpose(0, 2, 1))


def test_a_packed_tile_in_a_model_is_right_and_does_not_take_the_read_only_path():
    x = normal(1, 130, 121, dtype="float16")
    module = module_of(lambda x: op.nn.softmax(x, 1), (x.shape, "float16"))
    library = tvm.compile(module, target(), relax_pipeline=ts.relax.pipeline(target())).mod
    assert "ld.global.v2" in ptx(cuda_source(library))
    assert "ld.global.nc" not in ptx(cuda_source(library))
    assert reference.check("softmax", {"x": x}, Built(module)(x), 1) <= 1


@pytest.mark.parametrize(("rows", "asks"), [(1 << 13, True), ((1 << 13) + 1, False), ("n", True)])
def test_a_norm_of_one_wave_asks_for_its_weights_first(rows, asks):
    inputs = ((rows, 128), F32), ((128,), F32), ((128,), F32)
    module = module_of(lambda *each: op.nn.layer_norm(*each, -1), *inputs)
    assert ("ts_prefetch" in str(ts.relax.pipeline(target())(module))) == asks
    if rows == "n":
        x, weight = normal(9, 128), normal(128)
        exact = reference.norm(x, 1, weight, weight)
        assert reference.error_ratio(Built(module)(x, weight, weight), *exact) <= 1


@pytest.mark.parametrize("batch", [2, "n"])
def test_a_transpose_that_remains_is_tiled(batch):
    built = Built(module_of(lambda x: op.permute_dims(x, [0, 2, 1]), ((batch, 68, 16), F32)))
    x = normal(2, 68, 16)
    assert "over positions" in built.ours[0]
    np.testing.assert_array_equal(built(x), x.transpose(0, 2, 1))
