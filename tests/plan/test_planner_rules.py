"""Results are right on both sides of each of the planner's thresholds, wherever it now lies."""

import bisect
import re
from pathlib import Path

import numpy as np
import pytest
import reference
from support import assert_right, python, random, run_planned
from tvm import topi

import tvm_softmax as ts
from tvm_softmax.cuda.devices import Device
from tvm_softmax.graph.layouts import dense
from tvm_softmax.plan import choose

# Small tensors fill the first; the second has clusters of 16.
TINY, LARGE = Device(90, 2), Device(90, 100)
F16, F32 = "float16", "float32"
N = None


# Each of these gives a function over axis 1, its inputs, and a check of its result.
def built_in(op, dtype):
    def case(shape):
        function = _USERS[op]
        return function, [(shape, dtype)], lambda result, x: assert_right(op, {"x": x}, result, 1)

    return case


def norm(shape):
    def check(result, x, weight):
        spread = weight.reshape(-1, *[1] * (x.ndim - 2))
        assert reference.error_ratio(result, *reference.norm(x, 1, spread)) <= 1

    return _USERS["norm"], [(shape, F16), (shape[1:2], F16)], check


def below_peak(shape):
    def check(result, x):
        np.testing.assert_array_equal(result, x - x.max(1, keepdims=True))

    return _USERS["below_peak"], [(shape, F16)], check


def loss(shape):
    def check(result, x, labels):
        wide = x.astype("float64")
        right = np.log(np.exp(wide).sum(1)) - np.take_along_axis(wide, labels[:, None], 1)[:, 0]
        np.testing.assert_allclose(result, right, rtol=2e-5)

    return _USERS["loss"], [(shape, F32), (shape[::2], "int64")], check


def scaled(shape):
    def check(result, x, scale):
        exponentials = np.exp(x.astype("float64"))
        right = exponentials / exponentials.sum(1, keepdims=True) * scale
        np.testing.assert_allclose(result, right, rtol=1e-3, atol=1e-7)

    return _USERS["scaled"], [(shape, F16), ((shape[0], 1, shape[2]), F16)], check


_USERS = {
    "softmax": ts.rowwise(lambda x: ts.ops.softmax(x, 1)),
    "argmax": ts.rowwise(lambda x: ts.ops.argmax(x, 1)),
    "reduce_sum": ts.rowwise(lambda x: ts.ops.reduce_sum(x, 1)),
    "norm": ts.rowwise(lambda x, w: ts.ops.layer_norm(x, 1, weight=w)),
    "below_peak": ts.rowwise(lambda x: x - topi.max(x, 1, keepdims=True)),
    "loss": ts.rowwise(lambda x, labels: ts.ops.cross_entropy(x, labels, 1)),
    "scaled": ts.rowwise(lambda x, scale: ts.ops.softmax(x, 1) * scale),
}
HALF, SINGLE, SUM = built_in("softmax", F16), built_in("softmax", F32), built_in("reduce_sum", F16)
# (case, device, shape, the sizes to try for its N, the field of the plan that changes among them)
RULES = {
    "odd-slice": (HALF, TINY, (99, N, 5), range(3, 30), "family"),
    "even-slice": (HALF, TINY, (99, N, 6), range(2, 30), "family"),
    "slice-of-vectors": (SINGLE, TINY, (99, 3, N), (2, 4), "family"),
    "short-row-in-a-thread": (HALF, TINY, (99, N), range(9, 32, 2), "axis_threads"),
    "lone-thread": (SINGLE, LARGE, (1, N, 272), range(20, 60), "vector"),
    "odd-tile-of-two-warps": (SINGLE, LARGE, (1, N, 273), range(15, 30), "axis_threads"),
    "largest-cluster-of-pairs": (HALF, LARGE, (1, N, 130), range(3000, 5000), "streamed"),
    "odd-norm-read-again": (norm, LARGE, (1, N, 131), range(400, 600), "streamed"),
    "odd-norm-in-a-cluster": (norm, LARGE, (1, N, 67), range(900, 1200), "streamed"),
    "short-row": (HALF, TINY, (99, N), range(33, 64, 2), "family"),
    "short-sum": (SUM, TINY, (99, N), range(9, 30, 2), "family"),
    "short-norm": (norm, TINY, (99, N), range(65, 128, 2), "family"),
    "slice-in-a-warp": (HALF, TINY, (99, N, 6), range(60, 150), "axis_threads"),
    "crowded-block": (HALF, TINY, (9, N, 20), range(230, 280), "packed"),
    "one-run": (HALF, LARGE, (2, 70_000, N), (4, 6), "position_threads"),
    "full-tile": (SINGLE, LARGE, (1, N, 64), range(20_000, 30_000), "streamed"),
    "odd-row-in-four-threads": (HALF, LARGE, (9, N), range(65, 128, 2), "axis_threads"),
    "odd-row-of-three-items": (HALF, LARGE, (9, N), (600, 601), "items"),
    "odd-cluster": (HALF, LARGE, (2, N), (24_000, 24_001), "parts"),
    "largest-cluster": (SINGLE, LARGE, (1, N), range(40_000, 90_000, 4), "parts"),
    "large-blocks": (SINGLE, LARGE, (1, N), range(100_000, 150_000, 4), "threads"),
    "argmax-in-a-loop": (built_in("argmax", F16), TINY, (5, N), range(9000, 50_000, 8), "streamed"),
    "column-sums": (SUM, TINY, (1, 9000, N), (67, 72), "vector"),
    "skewed": (SINGLE, LARGE, (1, N, 245), range(40, 100), "vector"),
    "too-long-to-skew": (HALF, LARGE, (1, N, 245), range(1200, 2000), "vector"),
    "few-clusters": (below_peak, LARGE, (N, 4700, 48), range(8, 20), "parts"),
    "norm-with-idle-lanes": (norm, LARGE, (60, N), range(800, 1000, 8), "axis_threads"),
    "crowded-norm": (norm, LARGE, (20, N), range(10_000, 15_000, 8), "packed"),
    "norm-in-a-cluster": (norm, LARGE, (5, N), range(30_000, 35_000, 8), "family"),
    "streamed-norm": (norm, LARGE, (17, N), range(140_000, 200_000, 8), "streamed"),
    "split-norm": (norm, LARGE, (2, N), range(200_000, 300_000, 8), "family"),
    "odd-norm-singly": (norm, LARGE, (9, N), range(99, 150, 2), "vector"),
    "even-norm-in-pairs": (norm, LARGE, (9, N), (688, 690), "vector"),
    "long-odd-norm": (norm, LARGE, (3, N), range(14_001, 15_000, 2), "vector"),
    "norm-of-many-channels": (norm, LARGE, (2, N, 128), range(200, 300), "packed"),
    "norm-in-a-tile": (norm, LARGE, (1, N, 128), range(500, 600), "parts"),
    "loss-of-many-classes": (loss, LARGE, (1, N, 264), range(50, 150), "streamed"),
    "input-for-each-row": (scaled, LARGE, (1, N, 272), range(40, 100), "vector"),
}


@pytest.mark.parametrize("rule", RULES)
def test_both_sides(rule):
    case, device, shape, sizes, field = RULES[rule]

    def at(size):
        return case(tuple(size if n is N else n for n in shape))

    def planned(size):
        function, inputs, _ = at(size)
        layouts = {f"input{n}": dense(*each) for n, each in enumerate(inputs)}
        return getattr(choose(function._definition.describe(layouts).workload, device), field)

    first = planned(sizes[0])
    place = bisect.bisect(sizes, False, key=lambda size: planned(size) != first)
    assert place < len(sizes), "the rule has moved out of these sizes, or is gone"
    plans = []
    for size in sizes[place - 1 : place + 1]:
        function, inputs, check = at(size)
        arrays = [
            np.random.default_rng(0).integers(0, size, own)
            if dtype == "int64"
            else random(own, dtype, n)
            for n, (own, dtype) in enumerate(inputs)
        ]
        result, plan = run_planned(function, *arrays, pick=lambda w, _: choose(w, device))
        check(result, *arrays)
        plans.append(plan)
    assert getattr(plans[0], field) != getattr(plans[1], field)


def test_the_positions_of_a_thread_share_one_load_of_a_weight():
    kernel = ts.build("layer_norm", (12, 45, 9559), axis=1, dtype=F16, weight=(45,))
    assert (kernel.plan.repeat, kernel.plan.items) == (4, 12)
    assert re.findall(r"ushort (x|weight)_\w+\[(\d+)\];", kernel.source) == [
        ("x", "48"),
        ("weight", "12"),
    ]


def test_the_tool_finds_the_shapes_that_a_rule_decides():
    tool = Path(__file__).parents[2] / "tools" / "planner_rules.py"
    program = f"import runpy; runpy.run_path({str(tool)!r}, run_name='__main__')"
    listed = python(program, "--seeds", 0, "--modules", "rows", CUDA_VISIBLE_DEVICES="").stdout
    assert re.search(r"\d shapes: rows.py:\d+ items == 1\n", listed)
