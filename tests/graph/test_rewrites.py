"""Each rewrite gives what the graph as written gives, and saves the round that it is there for."""

import numpy as np
import pytest
from graphs import entropy, softmax
from support import assert_right, random, run_planned
from tvm import te, topi

import tvm_softmax as ts
from tvm_softmax.graph.merging import rounds
from tvm_softmax.ops.softmaxes import fine_log_softmax
from tvm_softmax.plan.plan import Plan

SPLIT = Plan("split", 32, 2, 2, 32, parts=4, streamed=True)


def powers(m, x):
    return m.exp(x - m.max(x, 1, keepdims=True))


def centred(m, x):
    return x - m.sum(x, 1, keepdims=True) / 1001


def plain_entropy(m, x):
    p = powers(m, x) / m.sum(powers(m, x), 1, keepdims=True)
    return m.sum(p * m.log(p), 1)


def entropy_from_logs(m, x):
    logs = x - m.max(x, 1, keepdims=True) - m.log(m.sum(powers(m, x), 1, keepdims=True))
    return m.sum(m.exp(logs) * logs * 2, 1)


def special_rows():
    x = random((7, 1001))
    x[1, :600], x[2], x[3, 5], x[4, 900], x[5] = -np.inf, -np.inf, np.inf, np.nan, x[5] + 50
    x[6, :600] -= 30
    return x


def run_split(function, x):
    seen = []
    result, _ = run_planned(ts.rowwise(function), x, pick=lambda w, _: seen.append(w) or SPLIT)
    return result, len(rounds(seen[0].graph))


@pytest.mark.parametrize(
    ("graph", "count"),
    [
        (lambda m, x: m.sum(powers(m, x), 1), 1),
        (lambda m, x: m.sum(powers(m, x) * m.tanh(x * x), 1), 1),
        (lambda m, x: m.sum(centred(m, x) * centred(m, x), 1), 1),
        (plain_entropy, 1),
        (entropy_from_logs, 1),
        # These only look like one of the above.
        (lambda m, x: m.sum(powers(m, x) * m.max(x, 1, keepdims=True), 1), 2),
        (lambda m, x: m.sum(m.exp(x - m.max(x * 0.5, 1, keepdims=True)), 1), 2),
        (lambda m, x: m.sum(centred(m, x) * centred(m, x) * centred(m, x) * centred(m, x), 1), 2),
        (lambda m, x: m.sum(powers(m, x) * powers(m, x) * m.log(powers(m, x)), 1), 2),
    ],
)
def test_parts_merge_to_what_was_written(graph, count):
    x = special_rows()
    result, taken = run_split(lambda x: graph(topi, x), x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, graph(np, x.astype(float)), 5e-5)
    assert taken == count


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-5), ("float64", 1e-10)])
def test_a_fine_log_softmax_keeps_digits_near_0(dtype, rtol):
    x = np.vstack([random((16, 1001), dtype), special_rows()])
    x[:16, -1], x[0, 0] = x[:16].max(1) + 2 * np.arange(16), x[0].max()
    y, taken = run_split(lambda x: fine_log_softmax(x, 1), x)
    assert_right("log_softmax", {"x": x}, y)
    rest = np.exp(x[:16, :-1].astype(float) - x[:16, -1:]).sum(1)
    np.testing.assert_allclose(y[:16, -1], -np.log1p(rest), rtol)
    assert taken == 1


def test_an_entropy_that_tests_its_probabilities():
    x = special_rows()
    result, taken = run_split(lambda x: entropy(x, 1), x)
    with np.errstate(all="ignore"):
        p = softmax(x.astype(float), 1)
        np.testing.assert_allclose(result, -np.where(p > 0, p * np.log(p), 0).sum(1), 2e-5)
    assert taken == 1


def test_a_product_is_rounded_before_its_maximum_is_taken_away():
    f = ts.rowwise(lambda x: topi.nn.softmax(te.compute(x.shape, lambda i, j: x[i, j] * 1e30)))
    assert "__fmul_rn" in ts.build(f, (4, 100)).source
    assert (f(random((4, 100))).sum(1) == 1).all()
