"""Row-wise graphs as users write them, each beside the same in NumPy."""

import numpy as np
from tvm import te, topi

import tvm_softmax as ts
from tvm_softmax.graph.interpreter import error_ratio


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


# By family, and whether its rows are reduced apart: a shape, its axis, and the axes of each sum.
TOTALS = {
    "rows": ((70, 96), 1, [0]),
    "rows, odd and in several warps": ((9, 2001), 1, [0, None]),
    "rows, in groups": ((3, 4, 5, 36), (2, 3), [(0, 3)]),
    "rows apart, in groups with no runs": ((3, 4, 5, 34), (2, 3), [(0, 3)]),
    "spatial": ((3, 14, 260), 1, [2]),
    "spatial, in several warps": ((3, 301, 67), 1, [(0, 2), 0]),
    "long-rows": ((3, 2, 10, 4096), (2, 3), [(0, 3)]),
    "long-rows, with columns": ((5, 20_000), 1, [0]),
    "long-rows apart": ((4, 70_001), 1, []),
    "short-rows apart": ((301, 21), 1, []),
    "split apart": ((2, 2, 600_000), (1, 2), [0, (0, 2)]),
    "split apart, interleaved": ((2, 4096, 8, 10), (1, 3), [(0, 1)]),
}


def with_totals(x, axis, sums, library=topi):
    """Scaled rows, some sums across them, and a map of the sum of a value of each row."""
    y = x / (library.sum(x * x, axis, keepdims=True) + 1)
    return y, *(library.sum(y * x, each) for each in sums), library.sum(library.max(x, axis)) / 3


def assert_totals(x, axis, sums, results):
    exact = with_totals(x.astype("float64"), axis, sums, np)
    # The largest values may cancel. No other term is negative.
    sizes = [*map(abs, exact[:-1]), abs(x.astype("float64").max(axis)).sum()]
    for result, right, size in zip(results, exact, sizes, strict=True):
        assert result.shape == right.shape
        assert error_ratio(result, right, 2e-5 * size) <= 1
