"""Both sides of the spatial rules that depend on more than the axis's length."""

import re

import numpy as np
import pytest
import reference
from support import inputs_for, random, run_checked, run_planned
from tvm import topi

import tvm_softmax as ts
from tvm_softmax.planner import choose
from tvm_softmax.planner.devices import Device

# Small tensors fill the first; the second has clusters of 16.
TINY, LARGE = Device(90, 2), Device(90, 100)
STAGED, DIRECT = {"family": "short-rows"}, {"family": "spatial"}
F16, F32 = "float16", "float32"
# rule: (op, dtype, device, (shape, what its plan has) on each side)
RULES = {
    "odd-slice": ("softmax", F16, TINY, ((99, 9, 5), STAGED), ((99, 10, 5), DIRECT)),
    "even-slice": ("softmax", F16, TINY, ((99, 3, 6), STAGED), ((99, 4, 6), DIRECT)),
    "bank-conflicts": ("softmax", F32, TINY, ((99, 9, 4), STAGED), ((99, 8, 4), DIRECT)),
    "summed-slice": ("reduce_sum", F16, TINY, ((99, 20, 3), STAGED), ((99, 20, 5), DIRECT)),
    "slice-in-a-warp": (
        *("softmax", F16, TINY),
        ((99, 96, 6), {"threads": 128, "axis_threads": 8}),
        ((99, 97, 6), {"threads": 256}),
    ),
    "crowded-block": (
        *("softmax", F16, TINY),
        ((9, 256, 20), {"packed": False, "parts": 1}),
        ((9, 257, 20), {"packed": True, "parts": 1}),
    ),
    "wide-pairs-positions": (
        *("softmax", F16, TINY),
        ((2, 200, 254), {"repeat": 1}),
        ((2, 200, 258), {"repeat": 2, "packed": True, "parts": 4}),
    ),
    "wide-pairs-length": (
        *("log_softmax", F16, TINY),
        ((2, 256, 402), {"repeat": 2, "packed": True}),
        ((2, 257, 402), {"repeat": 1}),
    ),
    "wide-largest-cluster": (
        *("softmax", F16, LARGE),
        ((7, 2049, 132), {"position_threads": 32, "parts": 16}),
        ((7, 2049, 136), {"position_threads": 16, "parts": 8}),
    ),
    "one-run": (
        *("softmax", F16, LARGE),
        ((2, 70_000, 4), {"family": "spatial", "parts": 16}),
        ((2, 70_000, 6), {"family": "split", "flat": True}),
    ),
    "odd-cluster": (
        *("softmax", F16, LARGE),
        ((2, 20_001), {"family": "long-rows", "threads": 128, "parts": 4}),
        ((2, 20_008), {"family": "long-rows", "threads": 256, "parts": 4}),
    ),
    "largest-cluster": (
        *("softmax", F32, LARGE),
        ((1, 65_536), {"family": "long-rows", "parts": 8}),
        ((1, 65_540), {"family": "long-rows", "parts": 16}),
    ),
    "column-sums": (
        *("reduce_sum", F16, TINY),
        ((1, 9000, 72), {"vector": 4, "streamed": True}),
        ((1, 9000, 67), {"vector": 1, "repeat": 1, "streamed": True}),
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_both_sides(rule):
    op, dtype, device, *sides = RULES[rule]
    for shape, wanted in sides:
        plan = run_checked(op, inputs_for(op, shape, dtype, axis=1), 1, device=device)
        assert {name: getattr(plan, name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("device", "few", "many", "field", "values"),
    [
        (TINY, (3, 96, 6), (99, 96, 6), "axis_threads", [16, 8]),
        (LARGE, (12, 4700, 48), (13, 4700, 48), "parts", [16, 8]),
    ],
    ids=["slices", "cluster"],
)
def test_without_a_sum_few_rows_get_more_threads(device, few, many, field, values):
    function = ts.rowwise(lambda x: x - topi.max(x, 1, keepdims=True))
    for shape, wanted in zip((few, many), values, strict=True):
        x = random(shape, F16)
        result, plan = run_planned(function, x, pick=lambda w, _: choose(w, device))
        assert (result == x - x.max(1, keepdims=True)).all()
        assert getattr(plan, field) == wanted


@pytest.mark.parametrize(
    ("shape", "last_like", "first_unlike"),
    [
        # Two vectors in a thread, up to two warps.
        (lambda n: (600, n), 1024, 1032),
        (lambda n: (20, n), 12288, 12296),
        (lambda n: (20, n), 16384, 16392),
        (lambda n: (17, n), 163_840, 163_848),
        (lambda n: (2, n, 128), 12, 13),
        (lambda n: (2, n, 128), 384, 385),
    ],
)
def test_a_norm_is_right_on_both_sides_of_its_own_thresholds(shape, last_like, first_unlike):
    kinds = []
    for length in (last_like, first_unlike):
        x, weight = random(shape(length), "float16"), random(length, "float16", seed=1)
        result, plan = run_planned(
            ts.rowwise(lambda x, w: ts.ops.layer_norm(x, 1, weight=w)), x, weight
        )
        spread = weight.reshape(-1, *[1] * (x.ndim - 2))
        assert reference.error_ratio(result, *reference.norm(x, 1, spread)) <= 1
        kinds.append(
            (plan.family, plan.threads, plan.packed, plan.repeat, plan.vector, plan.items > 2)
        )
    assert kinds[0] != kinds[1]


ODD_NORMS = {
    "pairs-of-positions": [
        ((1, 256, 131), {"repeat": 2, "parts": 1}),
        ((1, 257, 131), {"repeat": 1, "streamed": False}),
    ],
    "read-again": [
        ((1, 384, 131), {"threads": 256, "streamed": False}),
        ((1, 385, 131), {"threads": 512, "streamed": True, "parts": 1}),
    ],
    "too-long-to-read-again": [
        ((1, 1024, 43), {"threads": 256, "streamed": True, "parts": 1}),
        ((1, 1025, 67), {"streamed": False, "parts": 8}),
    ],
    "rows": [((9, 600), {"axis_threads": 64}), ((9, 601), {"axis_threads": 32, "threads": 128})],
}


@pytest.mark.parametrize("rule", ODD_NORMS)
def test_both_sides_for_a_norm_of_odd_16_bit_sizes(rule):
    function = ts.rowwise(lambda x, w: ts.ops.layer_norm(x, 1, weight=w))
    for shape, wanted in ODD_NORMS[rule]:
        x, weight = random(shape, F16), random(shape[1], F16, seed=1)
        result, plan = run_planned(function, x, weight)
        spread = weight.reshape(-1, *[1] * (x.ndim - 2))
        assert reference.error_ratio(result, *reference.norm(x, 1, spread)) <= 1
        assert {name: getattr(plan, name) for name in wanted} == wanted


def test_the_positions_of_a_thread_share_one_load_of_a_weight():
    kernel = ts.build("layer_norm", (12, 45, 9559), axis=1, dtype=F16, weight=(45,))
    assert (kernel.plan.repeat, kernel.plan.items) == (4, 12)
    assert re.findall(r"ushort (x|weight)_\w+\[(\d+)\];", kernel.source) == [
        ("x", "48"),
        ("weight", "12"),
    ]


@pytest.mark.parametrize(("classes", "streamed"), [(96, False), (97, True)])
def test_a_loss_streams_many_classes(classes, streamed):
    x = random((1, classes, 264))
    labels = np.random.default_rng(0).integers(0, classes, (1, 264))
    loss = ts.rowwise(lambda x, labels: ts.ops.cross_entropy(x, labels, 1))
    result, plan = run_planned(loss, x, labels)
    wide = x.astype("float64")
    right = np.log(np.exp(wide).sum(1)) - np.take_along_axis(wide, labels[:, None], 1)[:, 0]
    np.testing.assert_allclose(result, right, rtol=2e-5)
    assert (plan.family, plan.streamed) == ("spatial", streamed)


@pytest.mark.parametrize(("length", "vector"), [(64, 4), (65, 2)])
def test_rows_with_an_input_of_their_own_go_two_to_a_thread(length, vector):
    x, scale = random((1, length, 272), F16), random((1, 1, 272), F16, seed=1)
    function = ts.rowwise(lambda x, scale: ts.ops.softmax(x, 1) * scale)
    result, plan = run_planned(function, x, scale)
    exponentials = np.exp(x.astype("float64"))
    right = exponentials / exponentials.sum(1, keepdims=True) * scale
    np.testing.assert_allclose(result, right, rtol=1e-3, atol=1e-7)
    assert (plan.family, plan.vector) == ("spatial", vector)
