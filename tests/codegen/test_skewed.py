"""Tiles that move whole vectors over an odd inner size, and weights that are loaded in pairs."""

import re

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_right,
    examples,
    inputs_for,
    random,
    run_checked,
    run_planned,
    shifted,
)

import tvm_softmax as ts
from tvm_softmax.api.operators import Call
from tvm_softmax.cuda import toolkit
from tvm_softmax.cuda.devices import parse_device
from tvm_softmax.graph.sizes import symbol
from tvm_softmax.plan import candidates, choose, verify
from tvm_softmax.plan.families import family_of
from tvm_softmax.plan.plan import Case, Plan
from tvm_softmax.runtime.programs import BoundProgram, Program, bind

H100 = parse_device("sm_90")


def is_skewed(workload, plan=None):
    return family_of(workload, plan or choose(workload, H100)).is_skewed


def workload_of(op, shape, dtype):
    operands = dict.fromkeys(("weight", "bias"), shape[1:2]) if op.endswith("norm") else {}
    return Call.of(op, shape, dtype, axis=1, **operands).workload


@examples(40)
@given(
    st.sampled_from(["softmax", "log_softmax", "softmax_backward", "logsumexp", "reduce_sum"]),
    st.sampled_from([("float16", 2), ("float16", 4), ("bfloat16", 8), ("float32", 4)]),
    st.sampled_from([3, 27, 29, 31, 57, 123, 125]),
    st.sampled_from([1, 2, 4]),
    st.data(),
)
def test_any_layout_under_any_skewed_plan(op, dtype_and_vector, inner, along, data):
    dtype, vector = dtype_and_vector
    inputs = inputs_for(op, (2, 11, inner), dtype, 1)
    for name, array in inputs.items():
        inputs[name] = shifted(array, data.draw(st.integers(0, 3)))
        if data.draw(st.booleans()):
            inputs[name] = inputs[name][::-1, ::-1]
    if op.endswith("softmax") and data.draw(st.booleans()):
        inputs["mask"] = random(data.draw(st.sampled_from([(11, 1), (inner,), (11, inner)]))) > -2
    repeat, parts, streamed = data.draw(
        st.sampled_from([(1, 1, 0), (2, 1, 0), (1, 2, 0), (1, 1, 1)])
    )
    items = 3 if streamed else -(-11 // (along * parts))
    plan = Plan("spatial", 64, vector, items, along, 8, repeat, parts, bool(streamed))
    run_checked(op, inputs, 1, plan)


def test_a_block_writes_only_its_own_positions():
    whole = random((2, 70, 250))
    x, beside = whole[..., 3:246], whole.copy()
    assert run_checked("softmax", {"x": x}, 1, out=x).vector == 4
    beside[..., 3:246] = x
    assert whole.tobytes() == beside.tobytes()


@pytest.mark.parametrize(("op", "dtype"), [("softmax", "float32"), ("layer_norm", "float16")])
def test_an_image_has_the_same_bits_wherever_it_stands(op, dtype):
    x = np.repeat(random((1, 259, 121), dtype), 4, 0)
    definition = getattr(ts.ops, op)
    function = ts.rowwise(lambda x: definition(x, 1))
    result, plan = run_planned(function, x)
    assert (plan.vector, plan.parts, plan.packed) == (4, *{4: (4, False), 2: (2, True)}[x.itemsize])
    assert (result == result[0]).all()
    if op == "softmax":
        assert_right(op, {"x": x}, result, 1)
    else:
        assert reference.error_ratio(result, *reference.norm(x, 1)) <= 1


def test_symbolic_sizes_reach_a_skewed_tile_with_any_number_of_positions():
    kernel = ts.build("softmax", (2, 64, "pixels"), axis=1)
    for pixels in (1, 2, 125):
        x = random((2, 64, pixels))
        assert_right("softmax", {"x": x}, kernel(x), 1)
        assert kernel.plan.vector == 4


def test_a_skewed_tile_reads_nothing_of_an_empty_axis():
    workload = workload_of("logsumexp", (2, symbol("n"), 121), "float32")
    plan = Plan("spatial", 64, 4, 2, 2, 32)
    bound = BoundProgram(Program(workload, (Case(plan),), "int64", "sm_90"), {"n": 0})
    result = np.zeros((2, 121), "float32")
    start = result.ctypes.data
    bound.run_on_emulator([start + (1 << 20), start], [(start, start + result.nbytes)])
    assert (result == -np.inf).all()


def test_tuners_try_skewed_tiles_where_the_planner_does_not_and_only_in_one_kernel():
    workload = workload_of("softmax_backward", (4, 300, 1001), "float32")
    assert not is_skewed(workload)
    assert {p.family for p in candidates(workload, H100) if is_skewed(workload, p)} == {"spatial"}
    assert "wider" in verify(workload, H100, Plan("spatial", 256, 4, 5, 64, 4))


@pytest.mark.parametrize(
    ("width", "items", "loads_pairs"), [(1499, 3, False), (1499, 4, True), (1498, 3, True)]
)
def test_weights_of_odd_rows(width, items, loads_pairs):
    x, weight = random((9, width), "float16"), shifted(random(width, "float16", 1), width % 2)
    function = ts.rowwise(lambda x, w: ts.ops.layer_norm(x, weight=w))
    plan = Plan("rows", 64, 8, items, 64)
    result, _ = run_planned(function, x, weight, pick=lambda *_: plan)
    assert reference.error_ratio(result, *reference.norm(x, 1, weight)) <= 1
    source = bind(workload_of("layer_norm", x.shape, "float16"), plan, "sm_90").program.source
    assert bool(re.search(r"\(uint\*\)weight_ptr", source)) == loads_pairs


@pytest.mark.parametrize(("width", "vector"), [(577, 1), (2050, 2), (4100, 4), (8201, 1)])
def test_an_odd_norm_takes_vectors_that_divide_it_and_spills_nothing(width, vector):
    workload = workload_of("layer_norm", (64, width), "bfloat16")
    plan = choose(workload, H100)
    assert plan.vector == vector
    (kernel,) = toolkit.resources(bind(workload, plan, "sm_90").program.source, "sm_90").values()
    assert kernel.registers <= 128
    assert not kernel.stack_bytes


def test_a_kernel_says_why_its_tile_is_skewed():
    for inner in (243, 244):
        workload = workload_of("softmax", (2, 70, inner), "float32")
        assert ("shuffle" in family_of(workload, choose(workload, H100)).why()) == (inner == 243)
