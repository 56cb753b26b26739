"""scale, bias, mask and out_dtype; sums; gradients."""

import numpy as np
import pytest
from support import WAYS, assert_right, random, run_checked

import tvm_softmax as ts
from tvm_softmax.support import cache


@pytest.mark.parametrize("way", WAYS)
def test_all_options_at_once(way):
    _, shape, axis = WAYS[way]
    inputs = {
        "x": random(shape, "float16"),
        "scale": -0.7,
        "bias": random(shape[-1:], "float32", seed=1),
        "mask": random((shape[0], *[1] * (len(shape) - 2), shape[-1]), seed=2) > -3,
    }
    run_checked("softmax", inputs, axis, out_dtype="float32")


@pytest.mark.parametrize("shape", [(3, 1, 1, 64), (10, 64), (3, 4, 10, 1), (1, 4, 1, 1), ()])
@pytest.mark.parametrize("axis", [1, 3, (2, 3)])
@pytest.mark.in_turn("shape", "axis")
def test_masks_of_any_broadcast_shape(shape, axis):
    mask = np.asarray(random(shape, seed=1) > -1)
    run_checked("log_softmax", {"x": random((3, 4, 10, 64)), "mask": mask}, axis)


def test_scale_as_an_array_and_bias_as_a_number():
    run_checked("softmax", {"x": random((6, 200)), "scale": random((6, 1), seed=1), "bias": 3})


def test_a_new_temperature_compiles_nothing():
    x = random((4, 256))
    ts.softmax(x, scale=1.0)
    made = cache.made.copy()
    for scale in (0.5, 2, 1e-3):
        assert_right("softmax", {"x": x, "scale": scale}, ts.softmax(x, scale=scale))
    assert cache.made == made


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("float32", "bfloat16"), ("float16", "float64"), ("float64", "float16")],
)
def test_out_dtype(dtype, out_dtype):
    x = random((5, 197), dtype)
    y = ts.softmax(x, out_dtype=out_dtype)
    assert y.dtype.name == out_dtype
    assert_right("softmax", {"x": x}, y)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2, 3), (1, 3), (0, 2), (1, 2), ()])
@pytest.mark.parametrize("shape", [(6, 5, 8, 16), (7, 3, 11, 13)])
@pytest.mark.in_turn("shape", "axis")
def test_sums_of_small_integers_are_exact(shape, axis):
    x = np.random.default_rng(0).integers(-4, 5, shape).astype("float16")
    for keepdims in (False, True):
        expected = x.sum(axis, "float32", keepdims=keepdims)
        result = ts.reduce_sum(x, axis, keepdims=keepdims, out_dtype="float32")
        np.testing.assert_array_equal(result, expected, strict=True)
    assert_right("reduce_mean", {"x": x}, ts.reduce_mean(x, axis), axis)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 21,), 0), ((50_001, 40), 0), ((64, 3, 100, 100), (0, 2, 3))]
)
def test_few_outputs_get_many_blocks(shape, axis):
    x = np.random.default_rng(0).integers(0, 4, shape).astype("float32")
    assert run_checked("reduce_sum", {"x": x}, axis).parts >= 8
    np.testing.assert_array_equal(ts.reduce_sum(x, axis), x.sum(axis, "float64"))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "sigmoid"])
@pytest.mark.parametrize("axis", [0, 1])
def test_gradients_match_finite_differences(name, axis):
    axes = () if name == "sigmoid" else (axis,)
    forward, backward = getattr(ts, name), getattr(ts, f"{name}_backward")
    x, dy, step = random((5, 7), "float64"), random((5, 7), "float64", seed=1), 1e-6
    numeric = np.empty_like(x)
    for index in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[index] = step
        numeric[index] = (
            ((forward(x + nudge, *axes) - forward(x - nudge, *axes)) * dy).sum() / 2 / step
        )
    np.testing.assert_allclose(backward(forward(x, *axes), dy, *axes), numeric, atol=1e-7)
