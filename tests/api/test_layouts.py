"""Strides, alignment and `out=`."""

import numpy as np
import pytest
from support import WAYS, apply, assert_right, inputs_for, random, run_checked, shifted

import tvm_softmax as ts

VIEWS = {
    "sliced": lambda x: x[:, 1:, 3:-2],
    "stepped": lambda x: x[::2, :, ::3],
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
}


@pytest.mark.parametrize("axis", [1, 2, (0, 1)])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.in_turn("view", "axis")
def test_any_strides(view, axis):
    x = VIEWS[view](random((5, 12, 200)))
    assert_right("softmax", {"x": x}, ts.softmax(x, axis), axis)


@pytest.mark.parametrize(("axis", "family"), [(1, "short-rows"), (3, "spatial")])
def test_channels_last_runs_as_it_lies_and_keeps_its_order(axis, family):
    x = random((2, 9, 11, 67)).transpose(0, 3, 1, 2)
    assert run_checked("softmax", {"x": x}, axis).family == family
    assert ts.softmax(x, axis).strides == ts.sigmoid(x).strides == x.strides


@pytest.mark.parametrize("offsets", [(1, 6), (3, 3)])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.in_turn("way", "offsets")
def test_misaligned_input_and_output(way, offsets):
    _, shape, axis = WAYS[way]
    x = random(shape, "float16")
    out = shifted(np.full_like(x, np.nan), offsets[1])
    run_checked("softmax", {"x": shifted(x, offsets[0])}, axis, out=out)
    assert np.count_nonzero(out.base) == np.count_nonzero(out)


def test_elements_off_their_own_alignment():
    x = random((4, 33))
    unaligned = np.frombuffer(b"\0" + x.tobytes(), "float32", offset=1).reshape(x.shape)
    np.testing.assert_array_equal(ts.softmax(unaligned), ts.softmax(x))


@pytest.mark.parametrize(
    ("op", "name"), [("softmax", "x"), ("softmax_backward", "dy"), ("log_softmax_backward", "y")]
)
@pytest.mark.parametrize("way", ["spatial-cluster", "short-rows", "rows-odd", "split"])
@pytest.mark.in_turn("way", "op")
def test_out_may_be_an_input(way, op, name):
    _, shape, axis = WAYS[way]
    inputs = inputs_for(op, shape, axis=axis)
    expected = apply(op, inputs, axis)
    assert apply(op, inputs, axis, out=inputs[name]) is inputs[name]
    np.testing.assert_array_equal(inputs[name], expected)


@pytest.mark.parametrize("shape", [(40,), (1, 40)])
def test_out_may_be_an_input_that_no_reduction_reads_in_a_lone_row(shape):
    for function in ts.log_softmax_backward, ts.rowwise(lambda x, y: ts.ops.softmax(x) * y):
        for place in 0, 1:
            inputs = [random(shape), random(shape, seed=1)]
            expected = function(*inputs)
            np.testing.assert_array_equal(function(*inputs, out=inputs[place]), expected)


def test_out_between_the_inputs_elements():
    both = random((6, 40))
    x = both[:, :20].copy()
    ts.softmax(both[:, :20], out=both[:, 20:])
    np.testing.assert_array_equal(both[:, :20], x)
    assert_right("softmax", {"x": x}, both[:, 20:])


def test_out_in_another_order_and_type():
    x, out = random((40, 24), "float16"), np.empty((24, 40), "float32").T
    assert_right("softmax", {"x": x}, ts.softmax(x, out=out))


@pytest.mark.parametrize("axis", [0, 3, -1, (2, 3, 4)])
def test_rank_eight(axis):
    x = random((2, 3, 1, 4, 2, 3, 2, 5))
    assert_right("log_softmax", {"x": x}, ts.log_softmax(x, axis), axis)
