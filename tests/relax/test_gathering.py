"""Kernels for maps that gather, pools and depthwise convolutions, against float64."""

from functools import partial, reduce
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from relax_support import Built, module_of, normal, target
from torch.nn import functional
from tvm import relax
from tvm.relax import op

import tvm_softmax as ts
from tvm_softmax.relax.scheduling.gathering.polynomials import Polynomial, Variable
from tvm_softmax.relax.scheduling.rule import SCHEDULE

TOLERANCES = {"float32": 1e-5, "float16": 1e-3}


def doubles(*arrays):
    return [torch.tensor(each).double() for each in arrays]


def assert_close(result, right):
    tolerance = TOLERANCES[str(result.dtype)]
    np.testing.assert_allclose(result, right, tolerance, tolerance)


def depthwise(shape, kernel, dtype, **how):
    """Channels-last, with a bias and an activation."""
    channels = shape[-1]

    def layer(x, w, bias):
        layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO", "out_dtype": "float32"}
        y = op.nn.conv2d(x, w, groups=channels, **layouts, **how)
        return op.astype(op.nn.relu(y + op.astype(bias, "float32")), dtype)

    return module_of(layer, (shape, dtype), ((*kernel, 1, channels), dtype), ((channels,), dtype))


@pytest.mark.parametrize(
    ("declared", "shape", "kernel", "dtype", "stride", "padding", "dilation", "tile"),
    [
        (None, (2, 5, 6, 16), (3, 3), "float16", 1, 1, 1, "1 x 8"),
        (None, (1, 9, 7, 6), (5, 3), "float32", 2, 2, 1, "1 x 1"),
        (None, (1, 67, 60, 32), (7, 7), "float16", 1, 3, 1, "3 x 2"),
        (("n", "h", "w", 24), (2, 11, 5, 24), (3, 3), "float16", 1, 2, 2, "4 x 8"),
        (("n", "h", "w", 96), (1, 11, 5, 96), (3, 2), "float32", 2, 1, 1, "4 x 4"),
    ],
)
def test_depthwise_convolutions(declared, shape, kernel, dtype, stride, padding, dilation, tile):
    how = {"strides": stride, "padding": padding, "dilation": dilation}
    built, channels = Built(depthwise(declared or shape, kernel, dtype, **how)), shape[-1]
    assert built.ops == ["window"]
    assert f": {tile} " in built.ours[0]
    inputs = [normal(*each, dtype=dtype) for each in (shape, (*kernel, 1, channels), (channels,))]
    x, w, bias = doubles(*inputs)
    x, w = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)
    right = functional.conv2d(x, w, bias, stride, padding, dilation, channels).relu()
    assert_close(built(*inputs), right.permute(0, 2, 3, 1))


def planar(shape, weights, groups):
    def layer(x, w):
        return op.nn.relu(op.nn.conv2d(x, w, padding=weights[2] // 2, groups=groups))

    return module_of(layer, (shape, "float32"), (weights, "float32"))


def test_a_depthwise_convolution_with_channels_first_and_an_empty_batch():
    built = Built(planar(("n", 30, 21, 11), (60, 1, 3, 3), 30))
    assert built.ops == ["window"]
    x, w = normal(2, 30, 21, 11), normal(60, 1, 3, 3)
    assert_close(built(x, w), functional.conv2d(*doubles(x, w), padding=1, groups=30).relu())
    assert built(x[:0], w).shape == (0, 60, 21, 11)


@pytest.mark.parametrize(
    ("shape", "weights", "groups", "taken"),
    [
        ((1, 6, 20, 20), (6, 1, 11, 11), 6, True),
        ((1, 6, 20, 20), (6, 1, 13, 13), 6, False),
        ((1, 6, 20, 20), (8, 6, 3, 3), 1, False),
        ((1, 24, 1, 1), (8, 24, 1, 1), 1, False),
    ],
)
def test_long_windows_and_products_are_declined(shape, weights, groups, taken):
    lowered = ts.relax.pipeline(target())(planar(shape, weights, groups))
    words = [str(each.attrs.get(SCHEDULE, "")) for each in lowered.functions.values()]
    assert any(each.startswith("window") for each in words) == taken


def test_pools_keep_nan_and_infinity_and_sum_in_float32():
    def pools(x):
        how = {"pool_size": 3, "strides": 2, "padding": 1, "layout": "NHWC"}
        return op.concat([op.nn.max_pool2d(x, **how), op.nn.avg_pool2d(x, **how)], 3)

    x = normal(2, 7, 8, 8, dtype="float16")
    x[0, 0, 0, 0], x[0, :2, :2, 1], x[1, :, :, 2] = np.nan, -np.inf, 60_000
    built = Built(module_of(pools, (x.shape, "float16")))
    assert sorted(built.ops) == ["gather", "window", "window"]
    planes = doubles(x)[0].permute(0, 3, 1, 2)
    mean = functional.avg_pool2d(planes, 3, 2, 1, count_include_pad=False)
    right = torch.cat([functional.max_pool2d(planes, 3, 2, 1), mean], 1)
    assert_close(built(x), right.permute(0, 2, 3, 1))


def rotary(x, cos, join, cut):
    return x * cos + join([-cut(x, 16, 32), cut(x, 0, 16)], 3) * cos


def relax_cut(x, start, end):
    return op.strided_slice(x, [3], [start], [end])


MOVES = {
    "rotary": (
        lambda x, y: rotary(op.permute_dims(x, [0, 2, 1, 3]), y, op.concat, relax_cut),
        lambda x, y: rotary(
            x.transpose(0, 2, 1, 3), y, np.concatenate, lambda x, a, b: x[..., a:b]
        ),
    ),
    "uneven": (
        lambda x, y: op.concat([relax_cut(x, 3, 8), relax_cut(x, 10, 21)], 3),
        lambda x, y: np.concatenate([x[..., 3:8], x[..., 10:21]], 3),
    ),
    "pad": (
        lambda x, y: op.nn.pad(x, [0, 0, 1, 2, 0, 0, 8, 0], pad_value=2.0),
        lambda x, y: np.pad(x, [(0, 0), (1, 2), (0, 0), (8, 0)], constant_values=2),
    ),
    "reflect": (
        lambda x, y: reduce(
            partial(op.nn.pad, pad_mode="reflect"), [[0, 0, 1, 2, 2, 0, 0, 0]] * 3, x
        ),
        lambda x, y: reduce(
            partial(np.pad, mode="reflect"), [[(0, 0), (1, 2), (2, 0), (0, 0)]] * 3, x
        ),
    ),
    "repeat": (lambda x, y: op.repeat(x, 3, 1) * y, lambda x, y: x.repeat(3, 1) * y),
    "interleave": (lambda x, y: op.repeat(x, 3, 3), lambda x, y: x.repeat(3, 3)),
    "flip": (lambda x, y: op.flip(x, 3), lambda x, y: x[..., ::-1]),
}


@pytest.mark.parametrize(("batch", "dtype"), [(2, "float16"), ("n", "float32")])
def test_moves(batch, dtype):
    x, y = normal(2, 5, 3, 32, dtype=dtype), normal(32, dtype=dtype)
    for name, (move, right) in MOVES.items():
        built = Built(module_of(move, ((batch, 5, 3, 32), dtype), (y.shape, dtype)))
        assert (built.ops, built.stock) == (["gather"], []), name
        assert_close(built(x, y), right(x.astype(float), y.astype(float)))


@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(131, 8, "float16"), ("n", 4, "float32"), ("n", 16, "float64")]
)
def test_short_rows_are_written_by_the_whole_block(rows, width, dtype):
    built = Built(module_of(lambda x: op.repeat(x, 3, 1), ((rows, width), dtype)))
    assert f"1 x {3 * width} elements" in built.ours[0]
    x = normal(131, width, dtype=dtype)
    np.testing.assert_array_equal(built(x), x.repeat(3, 1))


def test_a_split_into_unequal_parts():
    x = normal(3, 40, dtype="float16")
    built = Built(module_of(lambda x: op.split(x, [8, 16, 35], 1), (x.shape, "float16")))
    assert built.ops == ["gather"]
    for result, right in zip(built(x), np.split(x, [8, 16, 35], 1), strict=True):
        np.testing.assert_array_equal(result, right)


def test_rows_of_a_table_are_nan_outside_it():
    table, rows = normal(5, 24), np.array([4, 0, 5, -1, 1 << 40])
    built = Built(module_of(lambda *x: op.take(*x, 0), ((5, 24), "float32"), ((5,), "int64")))
    assert built.ops == ["gather"]
    np.testing.assert_array_equal(built(table, rows), [*table[[4, 0]], *np.full((3, 24), np.nan)])


def random_move(random, x, array):
    """One more step, of a Relax tensor and of its value. The first axis may be symbolic."""
    axis = random.choice([*range(1, array.ndim), array.ndim - 1])
    size, step = array.shape[axis], random.choice([1, 2, 4, 8])
    kind = random.choice(
        ["slice", "pad", "concat", "permute", "regroup", "flip", "tile", "reflect"]
    )
    if kind == "slice":
        start, stride = min(step, size - 1), random.choice([1, 1, 2, 3])
        places = range(start, size, stride)
        return op.strided_slice(x, [axis], [start], [size], [stride]), array.take(places, axis)
    if kind in ("pad", "reflect"):
        mode, widths = "constant" if kind == "pad" else kind, np.zeros((array.ndim, 2), int)
        widths[axis] = np.minimum([step, random.choice([0, 3, 8])], size - 1)
        return op.nn.pad(x, widths.ravel().tolist(), mode), np.pad(array, widths, mode)
    if kind == "concat":
        return op.concat([x, op.negative(x)], axis), np.concatenate([array, -array], axis)
    if kind == "permute":
        order = [0, *random.sample(range(1, array.ndim), array.ndim - 1)]
        return op.permute_dims(x, order), array.transpose(order)
    if kind == "regroup":
        count = array[0].size
        last = random.choice([n for n in range(1, count + 1) if count % n == 0])
        shape = [count // last, last]
        return op.reshape(x, [x.ty.shape[0], *shape]), array.reshape(-1, *shape)
    if kind == "flip":
        return op.flip(x, axis), np.flip(array, axis)
    counts = [1 + (n == axis) for n in range(array.ndim)]
    return op.tile(x, counts), np.tile(array, counts)


@settings(max_examples=8)
@given(st.integers(0, 1 << 30), st.sampled_from([2, "n"]), st.sampled_from([*TOLERANCES]))
def test_random_chains_of_moves(seed, batch, dtype):
    random, x, expected = Random(seed), normal(2, 3, 4, 16, dtype=dtype), []

    def chains(given):
        results = []
        for _ in range(3):
            y, array = given, x
            for _ in range(4):
                y, array = random_move(random, y, array)
                y = relax.BlockBuilder.current().emit(y)
            results.append(y)
            expected.append(array)
        return relax.Tuple(results)

    results = Built(module_of(chains, ((batch, 3, 4, 16), dtype)))(x)
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, right, strict=True)


@settings(max_examples=300)
@given(*[st.integers(-24, 24)] * 3, st.integers(1, 8), st.integers(0, 16))
def test_a_coarse_index_has_the_same_sign_and_quotient(factor, step, start, lanes, divisor):
    x, lane = Variable("x", -9, 9), Variable("lane", 0, lanes - 1, True)
    index = Polynomial.of(x) * factor + Polynomial.of(lane) * (step % 3 - 1) + start
    coarse = index.coarsened(divisor)
    for place in np.ndindex(7, lanes):
        names = {"x": place[0] - 3, "lane": place[1]}
        exact, rough = (eval(each.text(lambda v: v.name), names) for each in (index, coarse))
        assert (exact < 0) == (rough < 0)
        assert not divisor or exact // divisor == rough // divisor
