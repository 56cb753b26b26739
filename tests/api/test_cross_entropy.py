"""`ts.cross_entropy`, against float64."""

import numpy as np
import pytest
from support import WAYS, random, run_planned

import tvm_softmax as ts


def losses(x, labels, axis):
    x = np.moveaxis(x.astype("float64"), axis, -1)
    shifted = x - x.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, labels[..., None].astype("int64"), -1)[..., 0]
    return np.log(np.exp(shifted).sum(-1)) - picked


def labels_for(shape, axis, dtype="int64"):
    kept = np.delete(shape, axis)
    labels = np.random.default_rng(0).integers(0, shape[axis], kept).astype(dtype)
    labels.flat[-1] = shape[axis] - 1
    return labels


@pytest.mark.parametrize("way", ["spatial-odd", "short-rows", "rows-odd", "split"])
def test_every_way_with_a_large_offset(way):
    family, shape, axis = WAYS[way]
    x, labels = random(shape) + 1000, labels_for(shape, axis)
    function = ts.rowwise(lambda x, labels: ts.ops.cross_entropy(x, labels, axis))
    ours, plan = run_planned(function, x, labels)
    assert plan.family == family
    np.testing.assert_allclose(ours, losses(x, labels, axis), 2e-5, 2e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "label_dtype", "tolerance"),
    [
        ((50, 2), "float64", "uint8", 1e-12),
        ((2, 262_144), "bfloat16", "int32", 2**-8),
        ((7,), "float16", "int64", 2**-10),
    ],
)
def test_types_and_extreme_counts_of_classes(shape, dtype, label_dtype, tolerance):
    x, labels = random(shape, dtype), labels_for(shape, -1, label_dtype)
    ours = ts.cross_entropy(x, labels)
    assert ours.dtype == x.dtype
    np.testing.assert_allclose(ours.astype(float), losses(x, labels, -1), tolerance, tolerance)


def test_bad_ignored_and_masked():
    x = random((8, 21))
    x[0, 5], x[1, 3], x[2] = -np.inf, -np.inf, np.nan
    labels = np.array([4, 3, 255, 21, -1, 1 << 32, -100, 20])
    ours = ts.cross_entropy(x, labels, ignore_index=255)
    np.testing.assert_array_equal(ours[1:7], [np.inf, 0, *[np.nan] * 4])
    np.testing.assert_allclose(ours[[0, 7]], losses(x[[0, 7]], labels[[0, 7]], 1), 2e-5)


@pytest.mark.parametrize(
    ("shape", "labels", "options", "error", "words"),
    [
        ((4, 5), np.zeros(5, int), {}, ValueError, r"labels has shape \(5,\).*need \(4,\)"),
        ((4, 5), np.zeros(1, int), {}, ValueError, "labels has shape"),
        ((1, 5), np.zeros(4, int), {}, ValueError, "labels has shape"),
        ((4, 5), np.zeros((4, 1), int), {}, ValueError, "labels has shape"),
        ((4, 5), np.zeros(4), {}, TypeError, "labels must be integers"),
        ((4, 5), np.zeros((), int), {"axis": (0, 1)}, ValueError, "one axis"),
        ((4, 5), np.zeros(4, int), {"ignore_index": None}, TypeError, "ignore_index"),
    ],
)
def test_calls_that_do_not_fit(shape, labels, options, error, words):
    with pytest.raises(error, match=words):
        ts.cross_entropy(np.zeros(shape, "float32"), labels, **options)
