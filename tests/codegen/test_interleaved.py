"""Rows that are short runs between their neighbours'."""

import numpy as np
import pytest
import reference
from support import random, run_checked, run_planned

import tvm_softmax as ts
from tvm_softmax.plan.plan import Plan

PLAN = Plan("split", 64, 4, 2, 8, 8, parts=4, streamed=True, interleaved=True)


@pytest.mark.parametrize("op", ["reduce_sum", "logsumexp"])
def test_one_result_for_each_row(op):
    x = np.round(random((2, 77, 12, 3)))
    run_checked(op, {"x": x}, (1, 3), PLAN)


@pytest.mark.parametrize("length", [127, 128, 129])
def test_rows_that_fill_their_blocks_and_rows_that_just_do_not(length):
    x = 5 + random((2, length, 12, 3))
    norm = ts.rowwise(lambda x: ts.ops.group_norm(x, 12, -1))
    result, _ = run_planned(norm, x.reshape(2, length, 36), pick=lambda *_: PLAN)
    assert reference.error_ratio(result, *reference.norm(x, (1, 3))) <= 1


def test_the_first_kernels_threads_do_not_limit_the_parts():
    plan = Plan("split", 32, 2, 2, 1, 32, parts=64, streamed=True, interleaved=True)
    run_checked("reduce_sum", {"x": np.round(random((2, 777, 12, 3)))}, (1, 3), plan)


@pytest.mark.parametrize(
    ("shape", "groups", "is_interleaved"),
    [
        ((2, 2200, 60), 6, True),
        ((1, 5, 60), 6, True),  # As in a large batch, to get the same bits.
        ((3, 50, 64), 32, True),  # Its results are written in whole vectors, with few to combine.
        ((1, 4300, 62), 2, True),
        ((1, 4300, 66), 2, False),
        ((1, 4300, 64), 8, False),
    ],
)
def test_channels_last_groups_on_both_sides_of_each_threshold(shape, groups, is_interleaved):
    x, weight = 5 + random(shape), random(shape[-1], seed=1)
    norm = ts.rowwise(lambda x, weight: ts.ops.group_norm(x, groups, -1, weight=weight))
    result, plan = run_planned(norm, x, weight)
    assert plan.interleaved == is_interleaved
    split = (*shape[:2], groups, -1)
    expected = reference.norm(x.reshape(split), (1, 3), weight.reshape(groups, -1))
    assert reference.error_ratio(result, *expected) <= 1
