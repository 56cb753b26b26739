"""`ts.ops`, built for the CPU by TVM itself."""

import numpy as np
import pytest
import tvm
from reference import OPS, error_ratio, norm
from support import assert_right, inputs_for, random
from tvm import te

import tvm_softmax as ts
from tvm_softmax.api.operators import NAMED_OPS


def evaluate(define, inputs):
    tensors = {name: te.placeholder(x.shape, x.dtype.name, name) for name, x in inputs.items()}
    result = define(**tensors)
    function = tvm.compile(te.create_prim_func([*tensors.values(), result]), "llvm")
    out = tvm.runtime.empty([int(n) for n in result.shape], str(result.dtype))
    function(*map(tvm.runtime.tensor, inputs.values()), out)
    return out.numpy()


@pytest.mark.parametrize("op", [op for op in NAMED_OPS if op != "group_norm"])
def test_every_definition(op):
    inputs = inputs_for(op, (3, 50, 4), "float16", 1)
    options = {} if OPS[op].kind == "map" else {"axis": 1}
    result = evaluate(lambda **tensors: getattr(ts.ops, op)(**tensors, **options), inputs)
    assert result.dtype == ("int64" if op.startswith("arg") else "float16")
    assert_right(op, inputs, result, 1)


def test_group_norm():
    x = random((3, 50, 4), "float16")
    result = evaluate(lambda x: ts.ops.group_norm(x, 5), {"x": x})
    assert result.dtype == "float16"
    assert error_ratio(result, *norm(x.reshape(3, 5, 40), 2)) <= 1


def test_options_and_several_axes():
    inputs = {"x": random((3, 5, 4)), "bias": random((4,)), "mask": random((3, 1, 1), seed=1) > 0}
    result = evaluate(lambda **tensors: ts.ops.softmax(**tensors, axis=(1, 2), scale=0.5), inputs)
    assert_right("softmax", inputs | {"scale": 0.5}, result, (1, 2))


def test_elementwise_broadcasts():
    inputs = {"a": random((3, 1)), "b": random((4,))}
    result = evaluate(lambda a, b: ts.ops.elementwise(lambda a, b, c: a * b + c, a, b, 2), inputs)
    np.testing.assert_allclose(result, inputs["a"] * inputs["b"] + 2, rtol=1e-6)


def test_integers_are_refused():
    with pytest.raises(TypeError, match="x must be floating-point"):
        ts.ops.softmax(te.placeholder((4,), "int32"))
