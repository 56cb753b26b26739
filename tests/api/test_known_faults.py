"""Inputs that other softmax kernels have got wrong."""

import numpy as np
import pytest
from support import assert_right, inputs_for, random, run_checked, shifted

import tvm_softmax as ts
from tvm_softmax.support.dtypes import numpy_dtype

SSD_LOGITS = """
9.448281 -0.305943 -0.866351 -0.567637 -0.179759 0.209678 0.253052 -1.152503 0.246780 2.111533
-2.058532 -0.569763 -0.556518 -1.891119 -2.310432 2.466331 0.668827 -0.453421 -0.569193 -1.553695
0.450949 8.824076 -0.685308 -0.170986 -1.321945 -0.327469 1.080537 -1.752859 1.176885 0.182785
0.987870 -1.665360 -0.023708 -0.513034 -2.233975 -2.505888 2.199900 1.067560 -0.024934 -1.046106
-1.624071 0.364584
"""


@pytest.mark.parametrize(("shape", "axis"), [((15, 336, 448), 0), ((1, 15, 336, 448), 1)])
def test_segmentation_is_one_spatial_kernel(shape, axis):
    plan = run_checked("softmax", {"x": random(shape)}, axis)
    assert (plan.family, plan.parts) == ("spatial", 1)
    assert len(ts.build("softmax", shape, axis=axis).launches) == 1


def test_detection_rows():
    y = ts.softmax(np.array(SSD_LOGITS.split(), "float32").reshape(2, 21))
    assert (y[:, 0] > 0.99).all()
    np.testing.assert_allclose(y.sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((1, 4096), 1, "float16"),
        ((1, 65537), 1, "float32"),
        ((64, 2), 0, "float32"),
        ((1, 4, 32, 8192), 1, "float32"),
        ((2, 1, 68921), 1, "float32"),
    ],
)
def test_zeros_give_equal_shares(shape, axis, dtype):
    y = ts.softmax(np.zeros(shape, dtype), axis)
    assert (y.shape, y.dtype) == (shape, dtype)
    np.testing.assert_allclose(y, 1 / shape[axis], rtol=1e-6)


@pytest.mark.parametrize(("count", "dtype"), [(4096, "bfloat16"), (20_000_000, "float32")])
def test_sums_of_ones_are_exact(count, dtype):
    assert float(ts.reduce_sum(np.ones(count, numpy_dtype(dtype)))) == count


def test_a_long_masked_stretch():
    x = np.full((1, 128256), -np.inf, "float32")
    x[0, -2:] = 0
    np.testing.assert_array_equal(ts.softmax(x), np.where(x == 0, 0.5, 0))


def test_one_wide_row_gets_many_blocks():
    x = np.zeros((1, 131072), "float32")
    np.testing.assert_allclose(ts.log_softmax(x), -11.783502, rtol=1e-6)
    assert run_checked("log_softmax", {"x": x}).parts >= 8


@pytest.mark.parametrize("op", ["softmax_backward", "log_softmax_backward"])
def test_gradient_of_a_misaligned_or_broadcast_dy(op):
    y, dy = inputs_for(op, (1, 1999)).values()
    function = getattr(ts, op)
    np.testing.assert_array_equal(function(y, shifted(dy, 1)), function(y, dy))
    scalar = np.broadcast_to(np.float32(0.5), y.shape)
    np.testing.assert_array_equal(function(y, scalar), function(y, scalar.copy()))
    assert_right(op, {"y": y, "dy": scalar}, function(y, scalar))


@pytest.mark.parametrize("shape", [(0, 2), (5, 0), (0, 0), (3, 0, 4)])
@pytest.mark.parametrize("axis", [0, 1])
def test_empty_arrays(shape, axis):
    x = np.zeros(shape, "float32")
    for result in ts.softmax(x, axis), ts.log_softmax_backward(x, x, axis), ts.sigmoid(x):
        assert result.shape == shape
    np.testing.assert_array_equal(ts.reduce_sum(x, axis), x.sum(axis), strict=True)
    assert np.isnan(ts.reduce_mean(x, axis)).all()
    assert np.isneginf(ts.logsumexp(x, axis)).all()
