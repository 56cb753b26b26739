"""Layer, RMS and group norms."""

import numpy as np
import pytest
import reference
from support import WAYS, random, run_checked, run_planned, shifted

import tvm_softmax as ts
from tvm_softmax.support.dtypes import FLOATS


def assert_norm(result, *arguments, times=1, **options):
    assert reference.error_ratio(result, *reference.norm(*arguments, **options)) <= times


def grouped(x, groups, weight, bias, axis=1):
    x = np.moveaxis(x, axis, 1)
    shape = (len(x), groups, x.shape[1] // groups, -1)
    parts = reference.norm(
        x.reshape(shape), (2, 3), weight.reshape(shape[1:]), bias.reshape(shape[1:])
    )
    return [np.moveaxis(each.reshape(x.shape), 1, axis) for each in parts]


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("way", WAYS)
def test_every_family(way, op):
    family, shape, axis = WAYS[way]
    assert run_checked(op, {"x": 10 + random(shape, spread=1.1)}, axis).family == family


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [1, -1, (1, 2)])
@pytest.mark.in_turn("axis", "dtype")
def test_weights_have_the_shape_of_the_axes(axis, dtype):
    x = random((3, 24, 40), dtype)
    axes = tuple(np.atleast_1d(axis) % 3)
    weight, bias = (random([x.shape[a] for a in axes], seed=seed) for seed in (1, 2))
    spread = [
        np.expand_dims(each, [a for a in range(3) if a not in axes]) for each in (weight, bias)
    ]
    result = ts.layer_norm(x, axis, weight=weight, bias=bias, eps=0.1)
    assert result.dtype == x.dtype
    assert_norm(result, x, axes, *spread, eps=0.1)
    assert_norm(ts.rms_norm(x, axis, weight=weight), x, axes, spread[0], centred=False)


@pytest.mark.parametrize("way", WAYS)
def test_a_large_mean_does_not_cancel_the_variance(way):
    _, shape, axis = WAYS[way]
    x = 1000 + random(shape, spread=1)
    assert_norm(ts.layer_norm(x, axis), x, axis, times=100)


@pytest.mark.parametrize("value", [5, 0.1, 1000.1])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.in_turn("way", "value", always=0.1)
def test_a_constant_row_gives_the_bias(way, value):
    _, shape, axis = WAYS[way]
    bias = random(shape[axis])
    result = ts.layer_norm(np.full(shape, value, "float32"), axis, bias=bias)
    np.testing.assert_allclose(
        np.moveaxis(result, axis, -1) - bias, 0, atol=0 if value == 5 else 2e-6
    )


def test_squares_beyond_float16():
    assert (ts.rms_norm(np.full((2, 4096), 300, "float16")) == 1).all()


def test_nan_and_infinity_spoil_their_own_row_only():
    x = random((3, 40001))
    x[0, 7], x[1, -1] = np.nan, np.inf
    result = ts.layer_norm(x)
    assert np.isnan(result[:2]).all()
    assert_norm(result[2], x[2], 0)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 12, 5, 7), 3), ((2, 20, 16, 16), 2), ((3, 6), 2), ((1, 4, 300, 301), 1), ((2, 6, 33), 6)],
)
@pytest.mark.parametrize("layout", ["first", "last in memory", "last"])
@pytest.mark.in_turn("shape", "layout")
def test_group_norm(shape, groups, layout):
    x, weight, bias, axis = (
        3 + random(shape, "float16"),
        random(shape[1]),
        random(shape[1], seed=1),
        1,
    )
    if layout != "first":
        x, axis = np.moveaxis(x, 1, -1).copy(), -1
    if layout == "last in memory":
        x, axis = np.moveaxis(x, -1, 1), 1
    result = ts.group_norm(x, groups, axis, weight=weight, bias=bias)
    assert result.strides == x.strides or 1 in shape
    assert reference.error_ratio(result, *grouped(x, groups, weight, bias, axis)) <= 1


def test_in_place_and_built_with_symbolic_sizes():
    x, weight, bias = random((2, 8, 5, 9)), random(8, seed=1), random(8, seed=2)
    kernel = ts.build("group_norm", ("n", 8, "h", "w"), groups=2, weight=(8,), bias=(8,))
    expected = grouped(x, 2, weight, bias)
    assert kernel(x, weight, bias, out=x) is x
    assert reference.error_ratio(x, *expected) <= 1
    assert ts.layer_norm(np.zeros((3, 0), "float32")).shape == (3, 0)
    assert (ts.layer_norm(random((3, 1)), bias=np.float32([2])) == 2).all()


def test_group_norm_of_no_channels():
    assert ts.group_norm(np.zeros((2, 0, 5), "float32"), 2).shape == (2, 0, 5)


X = np.ones((2, 30, 4), "float32")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ts.group_norm(X, 4), ValueError, "30 channels do not divide into 4 groups"),
        (lambda: ts.group_norm(X, 0), ValueError, "0 groups"),
        (lambda: ts.group_norm(X, 2.0), TypeError, "groups must be an integer"),
        (lambda: ts.group_norm(X, 2, 0), ValueError, "channel axis"),
        (lambda: ts.group_norm(X, 2, weight=X[0, 0]), ValueError, r"weight has shape \(4,\)"),
        (lambda: ts.layer_norm(X, 1, weight=X[0, 0]), ValueError, r"weight has shape \(4,\)"),
        (lambda: ts.layer_norm(X, (0, 2)), ValueError, "adjacent"),
        (lambda: ts.layer_norm(X, eps=-1), ValueError, "eps"),
        (lambda: ts.rms_norm(X, eps="1e-5"), TypeError, "eps"),
        (lambda: ts.build("group_norm", X.shape), TypeError, "needs groups"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(("run", "is_joined"), [(7, False), (9, True), (12, False), (1001, True)])
def test_vectors_cross_from_one_odd_channel_to_the_next(run, is_joined):
    x, weight, bias = (
        shifted(random((3, 10, run)), is_joined),
        random(10, seed=1),
        random(10, seed=2),
    )
    norm = ts.rowwise(lambda x, w, b: ts.ops.group_norm(x, 2, weight=w, bias=b))
    result, plan = run_planned(norm, x, weight, bias)
    assert reference.error_ratio(result, *grouped(x, 2, weight, bias)) <= 1
    assert plan.vector == (1 if run == 7 else 4) or plan.family == "short-rows"
    np.testing.assert_array_equal(
        ts.elementwise(lambda x, b: x + b)(x, bias[:, None]), x + bias[:, None]
    )
