"""Each family's generated code against float64."""

import bisect
import itertools
import operator
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import reference
from reference import OPS
from support import WAYS, inputs_for, random, run_checked, run_planned, shifted
from tvm import topi

import tvm_softmax as ts
from tvm_softmax.api.operators import Call
from tvm_softmax.cuda import emulator, gpu
from tvm_softmax.cuda.devices import parse_device
from tvm_softmax.plan import choose
from tvm_softmax.plan.families import slices
from tvm_softmax.plan.plan import Plan
from tvm_softmax.runtime.programs import bind
from tvm_softmax.support.dtypes import FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.in_turn("way", "dtype", always="float32")
def test_softmax_in_every_family_and_type(way, dtype):
    family, shape, axis = WAYS[way]
    assert run_checked("softmax", {"x": random(shape, dtype)}, axis).family == family


OTHERS = ["log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward", "reduce_mean"]
# Plans that the planner keeps for larger tensors or older cards, on shapes quick to emulate.
FORCED = {
    "spatial": (Plan("spatial", 128, 4, 5, 1, 32, repeat=2), (3, 5, 300)),
    "spatial-warps": (Plan("spatial", 128, 2, 6, 8, 8), (3, 45, 38)),
    "spatial-cluster": (Plan("spatial", 64, 4, 3, 16, 4, parts=4), (2, 170, 20)),
    "spatial-cluster-no-lanes": (Plan("spatial", 64, 1, 9, 2, 32, parts=2), (2, 35, 37)),
    "spatial-streamed": (Plan("spatial", 64, 4, 2, 8, 8, streamed=True), (2, 77, 36)),
    "spatial-split": (Plan("split", 64, 4, 2, 4, 16, parts=8, streamed=True), (2, 150, 68)),
    "spatial-wide-cluster": (Plan("spatial", 64, 4, 5, 2, 32, parts=4), (2, 35, 132)),
    "flat": (Plan("split", 64, 4, 2, 4, 16, parts=8, streamed=True, flat=True), (2, 150, 68)),
    "flat-odd": (Plan("split", 64, 1, 4, 8, 8, parts=4, streamed=True, flat=True), (3, 1201, 7)),
    "flat-short": (Plan("split", 64, 1, 4, 2, 32, parts=2, streamed=True, flat=True), (2, 90, 33)),
    "flat-wide": (Plan("split", 64, 1, 2, 2, 32, 2, 2, streamed=True, flat=True), (2, 21, 301)),
    "short-rows": (Plan("short-rows", 64, 4, 7, 2, repeat=2), (131, 13, 1)),
    "short-slices": (Plan("short-rows", 64, 4, 5, 1, repeat=2), (57, 5, 3)),
    "rows": (Plan("rows", 64, 4, 3, 4, repeat=2), (37, 47, 1)),
    "cluster": (Plan("long-rows", 64, 4, 2, 64, parts=8), (3, 3333, 1)),
    "cluster-streamed": (Plan("long-rows", 64, 4, 2, 64, parts=2, streamed=True), (3, 3333, 1)),
    "split": (Plan("split", 32, 4, 1, 32, parts=64, streamed=True), (3, 9001, 1)),
}


@pytest.mark.parametrize("op", ["softmax", *OTHERS])
@pytest.mark.parametrize("name", FORCED)
@pytest.mark.in_turn("name", "op", always="softmax")
def test_every_operator_under_every_kind_of_plan(name, op):
    plan, shape = FORCED[name]
    plan = replace(plan, flat=plan.flat and OPS[op].kind == "normalize")
    inputs = inputs_for(op, shape, axis=1)
    for order in emulator.ORDERS:
        emulator.settings.order = order
        run_checked(op, inputs, 1, plan)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cluster", {"packed": True}),
        ("spatial-cluster", {"packed": True}),
        ("cluster", {"streamed": True}),
        ("flat", {"flat": False}),
        ("rows", {"repeat": 1}),
        ("rows", {"items": 4}),
        ("spatial", {"vector": 2}),
    ],
    ids=str,
)
def test_each_choice_in_a_plan_reaches_the_code(name, change):
    """Right numbers alone would not show that a forced plan was followed."""
    plan, shape = FORCED[name]
    workload = Call.of("softmax", shape, "float16", axis=1).workload
    one, other = (bind(workload, each, "sm_90").program for each in (plan, replace(plan, **change)))
    assert one.source != other.source


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", ["softmax", "log_softmax_backward"])
@pytest.mark.parametrize("name", ["spatial-cluster", "cluster", "flat-odd", "flat-short"])
@pytest.mark.in_turn("name", "op", "dtype")
def test_16_bit_values_packed_or_written_flat(name, op, dtype):
    plan, shape = FORCED[name]
    plan = replace(plan, packed=not plan.flat)
    run_checked(op, inputs_for(op, shape, dtype, axis=1), 1, plan)


@pytest.mark.parametrize("offsets", [(1, 1), (3, 0), (0, 5)])
@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
@pytest.mark.in_turn("offsets", "out_dtype")
def test_flat_results_with_offset_views_and_fused_inputs(offsets, out_dtype):
    plan, shape = FORCED["flat-odd"]
    inputs = {
        "x": shifted(random(shape, "float16"), offsets[0]),
        "scale": 0.5,
        "bias": random((shape[0], 1, 1), "float16", seed=1),
        "mask": random(shape[1:], seed=2) > -2,
    }
    out = shifted(random(shape, out_dtype), offsets[1])
    run_checked("softmax", inputs, 1, plan, out=out, out_dtype=out_dtype)


@pytest.mark.parametrize(("mask", "flat"), [((9001, 35), True), ((9001, 1), False), ((35,), False)])
def test_only_slices_that_are_runs_in_every_array_are_written_flat(mask, flat):
    inputs = {"x": random((2, 9001, 35)), "mask": random(mask, seed=1) > -2}
    plan = run_checked("softmax", inputs, 1, device=parse_device("sm_90"))
    assert (plan.family, plan.flat) == ("split", flat)


@pytest.mark.parametrize(("channels", "dtype"), [(32, "float16"), (35, "float32")])
def test_weights_for_each_position_are_handed_to_the_flat_kernel(channels, dtype):
    x, weight = 5 + random((2, 40001, channels), dtype), random(channels, dtype, seed=1)
    norm = ts.rowwise(lambda x, weight: ts.ops.group_norm(x, channels, -1, weight=weight))
    result, plan = run_planned(norm, x, weight)
    assert plan.flat
    assert reference.error_ratio(result, *reference.norm(x, (1,), weight)) <= 1


@pytest.mark.parametrize(("op", "is_finished"), [("mul", True), ("div", False)])
def test_a_flat_kernel_is_handed_finished_values_unless_they_are_more(op, is_finished):
    plan, shape = FORCED["flat"]
    join, x, handed = {"mul": operator.mul, "div": operator.truediv}[op], random(shape), []
    scaled = ts.rowwise(lambda x: join(x, topi.sqrt(topi.sum(x * x, 1, keepdims=True))))

    def pick(workload, _):
        handed.extend(node.op for node in slices.handed_over(workload))
        return plan

    expected = join(x, np.linalg.norm(x.astype("float64"), axis=1, keepdims=True))
    np.testing.assert_allclose(run_planned(scaled, x, pick=pick)[0], expected, rtol=2e-6)
    assert handed == ["sqrt" if is_finished else "sum"]


@pytest.mark.parametrize(
    ("plan", "shape", "groups", "is_in_turn"),
    [
        (Plan("rows", 64, 8, 4, 8), (9, 256), 0, True),
        (Plan("rows", 64, 8, 5, 8), (9, 264), 0, False),
        (Plan("rows", 64, 8, 4, 8), (9, 251), 0, False),
        (Plan("rows", 64, 8, 4, 8, packed=True), (9, 256), 0, False),
        (Plan("rows", 64, 8, 5, 8), (3, 6, 88), 2, True),
        (Plan("spatial", 64, 4, 4, 8, 8), (2, 30, 36), 0, False),
        (Plan("spatial", 64, 4, 2, 8, 8, streamed=True), (2, 30, 36), 0, True),
    ],
    ids=str,
)
def test_vectors_are_written_in_turn_if_their_weights_are_few(plan, shape, groups, is_in_turn):
    x, weight, sources = random(shape, "float16"), random(shape[1], "float16", seed=1), []

    def pick(workload, _):
        sources.append(bind(workload, plan, "sm_90").program.source)
        return plan

    own = (
        partial(ts.ops.group_norm, groups=groups) if groups else partial(ts.ops.layer_norm, axis=1)
    )
    result, _ = run_planned(ts.rowwise(lambda x, w: own(x, weight=w)), x, weight, pick=pick)
    rows = x.reshape(shape[0], groups or 1, shape[1] // (groups or 1), -1)
    expected = reference.norm(rows, (2, 3) if groups else (2,), weight.reshape(groups or 1, -1, 1))
    assert reference.error_ratio(result, *expected) <= 1
    assert ("ts_own_branch" in sources[0]) == is_in_turn


def _thresholds(shape_of, dtype, longest):
    """The last axis length before each change in the kind of plan."""

    def kind(length):
        workload = Call.of("softmax", shape_of(length), dtype, axis=1).workload
        plan = choose(workload, parse_device("sm_90"))
        lanes = plan.axis_threads * plan.position_threads
        means = plan.streamed, plan.packed, plan.flat, plan.cluster
        return plan.family, *means, plan.axis_threads > 1, lanes > 32

    def last_like(low, high):
        return low + bisect.bisect(range(low + 1, high), False, key=lambda n: kind(n) != kind(low))

    marks = sorted({(m << n) + 1 for m in (2, 3) for n in range(21) if m << n <= longest})
    pairs = itertools.pairwise(marks)
    return [last_like(low, high) for low, high in pairs if kind(low) != kind(high)], kind


@pytest.mark.parametrize(
    ("shape_of", "dtype", "longest", "families"),
    [
        (lambda n: (2, n), "float32", 1 << 20, {"short-rows", "rows", "long-rows", "split"}),
        (lambda n: (1, n, 32), "float32", 1 << 16, {"spatial", "split"}),
        (lambda n: (5, n, 3), "float32", 1 << 11, {"short-rows", "spatial"}),
        (lambda n: (1, n, 64), "float16", 1 << 16, {"spatial", "split"}),
        (lambda n: (1, n, 67), "bfloat16", 1 << 13, {"spatial", "split"}),
    ],
    ids=["innermost", "spatial", "few-positions", "packed", "odd-positions"],
)
def test_both_sides_of_every_threshold(shape_of, dtype, longest, families):
    thresholds, kind = _thresholds(shape_of, dtype, longest)
    seen = set()
    for length in (last + past for last in thresholds for past in (0, 1)):
        inputs = {"x": random(shape_of(length), dtype)}
        plan = run_checked("softmax", inputs, 1, device=parse_device("sm_90"))
        assert plan.family == kind(length)[0]
        seen.add(plan.family)
    assert seen == families


@pytest.mark.parametrize(
    ("shape", "family"), [((300, 5000), "rows"), ((2, 70001), "split"), ((1, 9000, 24), "split")]
)
def test_cards_without_clusters(shape, family):
    plan = run_checked("softmax", {"x": random(shape)}, 1, device=parse_device("sm_75"))
    assert (plan.family, plan.cluster) == (family, 1)


def test_one_block_streams_a_long_row():
    plan = Plan("long-rows", 128, 8, 2, 128, streamed=True)
    run_checked("softmax", {"x": random((3, 10_007), "bfloat16")}, 1, plan)


@pytest.mark.parametrize(
    ("op", "dtype"), list(itertools.product(["sigmoid", "sigmoid_backward"], FLOATS))
)
def test_maps_at_every_tail_length(op, dtype):
    for length in (*range(1, 18), 2047, 2048, 2049, 10_007):
        assert run_checked(op, inputs_for(op, (length,), dtype)).family == "map"


@pytest.mark.parametrize("way", ["spatial", "spatial-flat", "short-rows", "rows-odd", "split"])
def test_64_bit_indices(way, monkeypatch):
    monkeypatch.setattr("tvm_softmax.plan.addressing._LARGEST_INT32_OFFSET", 0)
    family, shape, axis = WAYS[way]
    assert run_checked("softmax", {"x": random(shape)}, axis).family == family
    workload = Call.of("softmax", shape, "float32", axis=axis).workload
    source = bind(workload, choose(workload, gpu.default_device()), "sm_90").program.source
    assert "(int64_t)((int)blockIdx.x)" in source


@pytest.mark.emulator
def test_the_emulator_stands_for_a_card_with_clusters():
    assert gpu.default_device().largest_cluster > 1


@pytest.mark.parametrize(("inner", "blocks"), [(36, 3), (108, 9), (112, 10)])
def test_a_16_bit_reductions_tiles_run_on_where_they_would_be_idle(inner, blocks):
    x, each_slice = random((5, 9, inner), "float16"), random((5, 9, 1), "float16", seed=1)
    function = ts.rowwise(lambda x, weight: ts.ops.reduce_max(x + weight, 1))
    plan, launches = Plan("spatial", 64, 4, 2, 8, 8, repeat=2), []

    def pick(workload, device):
        launches.extend(bind(workload, plan, device.arch).launches)
        return plan

    result, _ = run_planned(function, x, each_slice, pick=pick)
    np.testing.assert_array_equal(result, (x + each_slice).max(1))
    assert launches[0].grid[0] == blocks
