"""Row-wise graphs as users write them, each beside the same in NumPy."""

import numpy as np
from tvm import te, topi

import tvm_softmax as ts


def l2_norm(x, axis):
    return x / topi.sqrt(topi.sum(x * x, axis, keepdims=True))


def entropy(x, axis):
    p = ts.ops.softmax(x, axis)
    terms = te.compute(p.shape, lambda *i: te.if_then_else(p(*i) > 0, p(*i) * te.log(p(*i)), 0.0))
    return topi.cast(-1 * topi.sum(terms, axis), "float32")


def soft_capped(x, axis):
    return ts.ops.softmax(50 * topi.tanh(x / 50), axis)


def quantise(x, axis):
    scale = topi.max(topi.abs(x), axis, keepdims=True) / 127
    return topi.cast(topi.round(x / scale), "int8"), topi.cast(scale, "float32")


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _entropy(x, axis):
    p = softmax(x, axis)
    return -np.sum(p * np.log(np.where(p > 0, p, 1)), axis)


def _quantise(x, axis):
    x = x.astype("float32")
    scale = abs(x).max(axis, keepdims=True) / np.float32(127)
    return np.round(x / scale).astype("int8"), scale


# Each takes float64.
EXPECTED = {
    l2_norm: lambda x, axis: x / np.sqrt(np.sum(x * x, axis, keepdims=True)),
    entropy: _entropy,
    soft_capped: lambda x, axis: softmax(50 * np.tanh(x / 50), axis),
    quantise: _quantise,
}


def assert_as_numpy(graph, x, axis, results):
    expected = EXPECTED[graph](x.astype("float64"), axis)
    if graph is quantise:
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
        return
    assert results.dtype == ("float32" if graph is entropy else x.dtype)
    is_narrow = results.dtype.itemsize == 2
    np.testing.assert_allclose(results, expected, 1e-3 if is_narrow else 4e-5, 1e-7)
