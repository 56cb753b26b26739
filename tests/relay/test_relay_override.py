"""Registering and undoing the override, and what it leaves to stock TVM."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from relay_support import TARGET, assert_right, check_op, logged, random, run_model
from tvm import relay

import tvm_softmax as ts
from tvm_softmax.bench.cases import REFERENCE
from tvm_softmax.cuda import toolkit
from tvm_softmax.relay.ansor import relay_module
from tvm_softmax.relay.calls import DenseCall


def launches_of(name):
    case = REFERENCE[name]
    model = relay_module(DenseCall(case.op, case.shape, case.axis, case.dtype))
    return run_model(model, {}, execute=False).calls


def test_segmentation_is_one_kernel_and_four_again_afterwards():
    stock = launches_of("segmentation")
    ts.relay.register()
    ts.relay.register()
    try:
        ran = check_op("softmax", random((1, 15, 336, 448)), (1,))
    finally:
        ts.relay.unregister()
    assert (len(stock), len(ran.calls), ran.families) == (4, 1, ["spatial"])
    again = launches_of("segmentation")
    assert [call[:3] for call in again] == [call[:3] for call in stock]


def test_undoing_puts_back_the_very_same_strategies():
    def attributes():
        ops = [tvm.ir.Op.get(name) for name in tvm.ir.Op.list_op_names()]
        return {(op.name, "strategy"): op.get_attr("FTVMStrategy") for op in ops} | {
            ("log", "legalize"): tvm.ir.Op.get("log").get_attr("FTVMLegalize")
        }

    def address(value):
        return value and value.handle.value

    def changed():
        return {key[0] for key, now in attributes().items() if address(now) != address(before[key])}

    before = attributes()
    with ts.relay.override():
        with ts.relay.override():
            pass
        assert {"nn.softmax", "nn.fast_softmax", "sum", "argmax", "tanh", "add"} <= changed()
        assert "nn.conv2d" not in changed()
    assert not changed()
    ts.relay.unregister()
    with pytest.raises(KeyError), ts.relay.override():
        raise KeyError
    assert not changed()


def test_other_targets_are_untouched():
    x = relay.var("x", shape=(2, 15, 64))
    model = tvm.IRModule.from_expr(relay.sum(relay.log(relay.nn.softmax(x, 1)), 2))

    def source():
        with tvm.transform.PassContext(3):
            return re.sub(r"0x\w+", "", relay.build(model, "llvm").lib.get_source())

    stock = source()
    with ts.relay.override(), logged() as records:
        assert source() == stock
    assert not records


@pytest.mark.usefixtures("overridden")
def test_dynamic_shapes_go_to_stock_with_a_reason():
    x = relay.var("x", shape=(relay.Any(), 3, 40))
    model = tvm.IRModule.from_expr(relay.tanh(relay.sigmoid(relay.nn.softmax(x, 1)) + x))
    with logged() as records, tvm.transform.PassContext(3):
        executable = relay.vm.compile(model, TARGET)
    messages = [record.getMessage() for record in records]
    assert "nn.softmax is left to stock TVM: its shape is dynamic" in messages
    values = random((5, 3, 40))
    result = tvm.runtime.vm.VirtualMachine(executable, tvm.cuda()).run(values).numpy()
    softmax = np.exp(values) / np.exp(values).sum(1, keepdims=True)
    np.testing.assert_allclose(result, np.tanh(1 / (1 + np.exp(-softmax)) + values), atol=1e-6)


@pytest.mark.usefixtures("overridden")
def test_integers_go_to_stock_with_a_reason():
    x, values = relay.var("x", shape=(6, 50), dtype="int32"), np.arange(300, dtype="int32")
    ran = run_model(relay.Tuple([relay.sum(x, 1), x * x]), {"x": values.reshape(6, 50)})
    assert not ran.plans
    for name in ("sum", "multiply"):
        assert f"{name} is left to stock TVM: int32 is not a floating-point type" in ran.messages
    np.testing.assert_array_equal(ran.outputs[0], values.reshape(6, 50).sum(1))
    np.testing.assert_array_equal(ran.outputs[1].ravel(), values * values)


@pytest.mark.usefixtures("overridden")
@pytest.mark.parametrize(
    ("shape", "families"), [((4, 20), ["map"]), ((4, 21), []), ((3, 21), ["map"])]
)
def test_a_float16_map_goes_to_stock_only_if_its_vectors_are_wider(shape, families):
    assert check_op("sigmoid", random(shape, "float16"), ()).families == families


@pytest.mark.usefixtures("overridden")
def test_an_axis_of_one_element_goes_to_stock():
    assert "its axis has one element" in check_op("softmax", random((2, 1, 70)), (1,)).messages


@pytest.mark.usefixtures("overridden")
def test_the_sum_of_a_scalar_goes_to_stock():
    ran = run_model(relay.sum(relay.var("x", shape=())), {"x": np.array(2, "float32")})
    assert (ran.output, "at most one element" in ran.messages) == (2, True)


@pytest.mark.usefixtures("overridden")
def test_an_empty_list_of_axes_means_all():
    model = relay.op._make.max(relay.var("x", shape=(3, 40)), [], False, False)
    ran = run_model(model, {"x": (values := random((3, 40)))})
    assert (ran.output, len(ran.plans)) == (values.max(), 1)


@pytest.mark.usefixtures("overridden")
@pytest.mark.parametrize(
    "options", [{}, {"axis": -1, "keepdims": True}, {"axis": 1, "exclude": True}]
)
def test_the_attributes_of_mean(options):
    x, values = relay.var("x", shape=(5, 6, 16)), random((5, 6, 16))
    ran = run_model(relay.mean(x, **options), {"x": values})
    axes = (0, 2) if "exclude" in options else options.get("axis")
    assert ran.output.shape == values.mean(axes, keepdims="keepdims" in options).shape
    assert len(ran.plans) == 1
    assert_right("reduce_mean", values, ran.output, axes)


@pytest.mark.usefixtures("overridden")
@pytest.mark.parametrize(
    ("name", "vector"),
    [
        ("segmentation-batch", "float4"),
        ("cityscapes", "half4"),
        ("attention-512", "uint4"),
        ("sum-columns", "uint4"),
        ("sigmoid-half", "uint4"),
    ],
)
def test_nvrtc_keeps_everything_in_registers_and_loads_are_vectors(name, vector):
    source = launches_of(name)[0].source
    used = toolkit.resources(source, "sm_90")
    assert {each.stack_bytes for each in used.values()} == {0}
    assert re.search(rf"= \*\({vector}\*\)\(p0 \+", source)
    assert "p0[" not in source


def test_importing_and_explaining_register_nothing():
    program = (
        "import tvm_softmax.relay as r; from tvm_softmax.cli import main;"
        "assert not r.strategy._stock;"
        "main(['explain', '--shape', '1x15x336x448', '--axis', '1', '--json'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(done.stdout)["family"] == "spatial"
