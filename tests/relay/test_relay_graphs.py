"""`ts.relay.schedule` on graphs that the package has no name for."""

import numpy as np
import pytest
import reference
import tvm
from relay_support import TARGET, random, run_schedule
from tvm import te, topi

import tvm_softmax as ts
from tvm_softmax.planner.plan import Plan
from tvm_softmax.relay.graph import Declined, read
from tvm_softmax.relay.schedules import with_plan

SPATIAL, ROWS, SHORT = (3, 19, 24), (6, 264), (40, 21)


def row_sums(x):
    return topi.sum(x, 1, keepdims=True)


def run(define, shape, schedule=ts.relay.schedule):
    x, values = te.placeholder(shape, name="x"), random(shape)
    outs = define(x)
    outs = [outs] if isinstance(outs, te.Tensor) else outs
    return run_schedule(schedule, [(x, values)], *outs), values.astype("float64")


def assert_close(ran, exact):
    for result, wanted in zip(
        ran.outputs, exact if isinstance(exact, tuple) else [exact], strict=True
    ):
        np.testing.assert_allclose(result, wanted, 2e-5, 2e-5)


def place_and_peak(x, order=1):
    """An `order` of -1 puts the peak first."""

    def combine(a, b):
        (i, u), (j, v) = a[::order], b[::order]
        wins = te.any(u > v, te.all(u == v, i < j))
        return te.if_then_else(wins, a[0], b[0]), te.if_then_else(wins, a[1], b[1])

    def combine_in_turn(a, b):
        return combine(a, b)[0], te.max(a[1], b[1])

    start = te.max_value("int32"), te.min_value("float32")
    first = te.comm_reducer(combine_in_turn if order == 1 else combine, lambda *_: start[::order])
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: first((k.var, x[i, k])[::order], axis=k))


def with_a_reversed_term(x):
    """Two passes read `doubled`, one of them at another thread's elements."""
    doubled = x * 2.0
    return topi.flip(doubled, 1) / row_sums(doubled * doubled)


HELD = {
    "rms norm": (ROWS, ts.ops.rms_norm, lambda x: reference.norm(x, 1, centred=False)[0]),
    "L2 norm over axes apart": (
        SPATIAL,
        lambda x: x / topi.sqrt(topi.sum(x * x, (0, 2), keepdims=True)),
        lambda x: x / np.sqrt((x * x).sum((0, 2), keepdims=True)),
    ),
    "range": (SHORT, lambda x: topi.max(x, 1) - topi.min(x, 1), lambda x: np.ptp(x, 1)),
    "TOPI's argmax": (SPATIAL, lambda x: topi.argmax(x, 1), lambda x: x.argmax(1)),
    "integers for each element": (
        SPATIAL,
        lambda x: topi.equal(x, topi.max(x, 1, keepdims=True)).astype("int8"),
        lambda x: x == x.max(1, keepdims=True),
    ),
    "two outputs of one stage": (ROWS, place_and_peak, lambda x: (x.argmax(1), x.max(1))),
    "transposed first": (SHORT, lambda x: topi.sum(topi.transpose(x), 1), lambda x: x.sum(0)),
    "reversed": (ROWS, with_a_reversed_term, lambda x: x[:, ::-1] / (2 * x * x).sum(1)[:, None]),
}


@pytest.mark.parametrize("name", HELD)
def test_a_row_wise_graph_is_one_planned_kernel(name):
    shape, define, exact = HELD[name]
    ran, x = run(define, shape)
    assert len(ran.plans) == len(ran.calls) == 1
    assert_close(ran, exact(x))


@pytest.mark.parametrize(
    ("shape", "plan", "kernels"),
    [
        (SPATIAL, Plan("spatial", 64, 4, 5, 4, 16), 1),
        (SHORT, Plan("short-rows", 64, 1, 21), 1),
        (ROWS, Plan("split", 32, 1, 2, 32, parts=4, streamed=True), 6),
    ],
)
def test_three_reductions_of_a_layer_norm(shape, plan, kernels):
    x, weight = te.placeholder(shape, name="x"), te.placeholder(shape[1:2], name="weight")
    values, weights = random(shape) + 20, random(shape[1], seed=1)
    out = ts.ops.layer_norm(x, 1, weight=weight)
    ran = run_schedule(
        lambda _: with_plan(read([out]), plan), [(x, values), (weight, weights)], out
    )
    assert (ran.plans, len(ran.calls)) == ([plan], kernels)
    exact = reference.norm(np.moveaxis(values, 1, -1).astype("float64"), -1, weight=weights)
    assert reference.error_ratio(np.moveaxis(ran.output, 1, -1), *exact) <= 1


def test_a_reducer_that_tvm_would_update_out_of_turn_is_not_shared():
    with pytest.raises(Declined, match="reads a result after updating it"):
        read(place_and_peak(te.placeholder(ROWS), -1))


def test_a_placeholder_has_an_empty_schedule():
    assert len(ts.relay.schedule(te.placeholder((4, 4))).stages) == 1


def two_outputs(x):
    sums = row_sums(x * x)
    return x / sums, sums


STAGED = {
    "The graph is not row-wise: stage 'T_matmul' uses an element in several rows": (
        lambda x: topi.matmul(x, x),
        lambda x: x @ x,
    ),
    "gives its result to another row": (
        lambda x: x - topi.max(x, 1),
        lambda x: x - x.max(1),
    ),
    "moves elements after the reduction": (
        lambda x: topi.transpose(x - topi.max(x, 1, keepdims=True)),
        lambda x: (x - x.max(1, keepdims=True)).T,
    ),
    "joins axes": (
        lambda x: ts.ops.group_norm(x, 4),
        lambda x: reference.norm(x.reshape(40, 4, 10), 2)[0].reshape(40, 40),
    ),
    "written by several stages": (
        two_outputs,
        lambda x: (x / (x * x).sum(1)[:, None], (x * x).sum(1)[:, None]),
    ),
    "an external function": (
        lambda x: topi.cuda.cumsum(topi.abs(x), 1) + 1.0,
        lambda x: abs(x).cumsum(1) + 1,
    ),
}


@pytest.mark.parametrize("reason", STAGED)
def test_any_other_graph_is_right_and_the_log_says_why(reason):
    define, exact = STAGED[reason]
    with tvm.target.Target(TARGET):
        ran, x = run(define, (40, 40))
    assert reason in ran.messages
    assert not ran.plans
    assert_close(ran, exact(x))
