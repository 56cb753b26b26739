"""ONNX's norms and argmax as our kernels, against ONNX Runtime."""

import model_cases as cases
import numpy as np
import pytest
from relax_support import Built, imported, normal, on_cpu

SCALE, BIAS = normal(6), normal(6) + 1


def model_of(body, sizes, dtype="float", result=None, opset=21, **weights):
    signature = f"({cases.tensor(sizes, dtype)} x) => ({result or dtype}[?,?,?] y)"
    return cases.model(signature, body, opset, **weights)


@pytest.mark.parametrize(
    ("body", "result", "weights"),
    [
        ("y = LayerNormalization<axis=1>(x, w, b)", None, {"w": normal(6, 1), "b": normal(6, 8)}),
        ("y = GroupNormalization<num_groups=2>(x, w, b)", None, {"w": SCALE, "b": BIAS}),
        ("y = LpNormalization<axis=1>(x)", None, {}),
        ("r = Round(x) y = ArgMax<axis=1, select_last_index=1>(r)", "int64", {}),
    ],
)
def test_a_node_is_one_kernel_of_ours(body, result, weights):
    model, x = model_of(body, ("n", 6, 8), result=result, **weights), normal(3, 6, 8)
    x[1] = 0
    built = Built(imported(model))
    assert len(built.ours) == 1
    assert [name for name in built.stock if name != "reshape"] == []
    np.testing.assert_allclose(built(x), cases.reference(model, {"x": x}), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(("op", "pick"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_the_last_index_of_a_symbolic_axis(op, pick):
    model = model_of(f"y = {op}<axis=2, select_last_index=1>(x)", (2, 3, "n"), result="int64")
    x = normal(2, 3, 9).clip(-1, 1)
    expected = 8 - pick(x[..., ::-1], 2, keepdims=True)
    np.testing.assert_array_equal(on_cpu(imported(model))(x), expected, strict=True)


def test_a_float16_instance_norm_of_a_large_constant_is_the_bias():
    weights = {"w": SCALE.astype("float16"), "b": BIAS.astype("float16")}
    model = model_of("y = InstanceNormalization(x, w, b)", (1, 6, 1001), "float16", **weights)
    result = Built(imported(model))(np.full((1, 6, 1001), 300, "float16"))
    assert (result == weights["b"][:, None]).all()


def test_an_order_that_onnx_does_not_have_is_refused():
    with pytest.raises(ValueError, match="p must be 1 or 2, not 3"):
        imported(model_of("y = LpNormalization<p=3>(x)", (2, 3, 4)))
