"""A linear resize shares the kernel of the row-wise graph that it feeds."""

import model_cases as cases
import numpy as np
import pytest
import torch
from relax_support import Built, imported, module_of, normal
from tvm.relax import op

PIXELS = 'mode="linear", coordinate_transformation_mode="{}"'


def head(shape, last, coordinates="half_pixel", outputs="float[?,?,?,?] y", **given):
    given = {n: np.array(v, "int64" if n == "sizes" else "float32") for n, v in given.items()}
    arguments = ", , , sizes" if "sizes" in given else ", , scales"
    body = f"large = Resize<{PIXELS.format(coordinates)}>(x{arguments})\ny = {last}(large)"
    return cases.model(f"({cases.tensor(shape)} x) => ({outputs})", body, **given)


@pytest.mark.parametrize(
    ("shape", "coordinates", "given", "rows"),
    [
        ((2, 5, 6, 7), "pytorch_half_pixel", {"scales": [1, 1, 4, 4]}, 4),
        ((2, 5, 6, 7), "align_corners", {"sizes": [2, 5, 16, 30]}, 3),
        (("n", 5, 6, 7), "half_pixel", {"scales": [1, 1, 2, 3]}, 2),
        (("n", 5, "h", "w"), "half_pixel", {"scales": [1, 1, 2, 2]}, 2),
        ((2, 5, "h", "w"), "align_corners", {"sizes": [2, 5, 16, 30]}, 1),
        ((2, 5, 6, 7), "half_pixel", {"scales": [1, 1, 1.7, 0.6]}, 1),
    ],
)
def test_onnx_resize_and_softmax_are_one_kernel(shape, coordinates, given, rows):
    model = head(shape, "Softmax<axis=1>", coordinates, **given)
    built, x = Built(imported(model)), normal(2, 5, 6, 7)
    assert not built.stock
    assert f"cells: 128 threads, 1 along the axis, {5 * rows} x 1 elements" in built.ours[0]
    np.testing.assert_allclose(built(x), cases.reference(model, {"x": x}), 1e-4, 1e-6)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_relaxs_own_resize_and_argmax_are_one_kernel(layout):
    order, axis = ["NCHW".index(name) for name in layout], layout.index("C")
    x = normal(1, 7, 9, 5, dtype="float16")
    module = module_of(
        lambda x: op.argmax(op.image.resize2d(x, (36, 17), layout=layout), axis),
        (x.transpose(order).shape, "float16"),
    )
    built = Built(module)
    assert not built.stock
    assert "cells: 128 threads, 1 along the axis, 28 x 1" in built.ours[0]
    large = torch.nn.functional.interpolate(torch.tensor(x).double(), (36, 17), mode="bilinear")
    np.testing.assert_array_equal(built(x.transpose(order).copy()), large.argmax(1))


def test_a_resize_that_something_else_needs_is_still_stored():
    outputs = "float[?,?,?,?] y, float[?,?,?,?] large"
    model = head((1, 5, 6, 7), "Softmax<axis=1>", outputs=outputs, scales=[1, 1, 3, 3])
    x = normal(1, 5, 6, 7)
    large = torch.nn.functional.interpolate(torch.tensor(x).double(), (18, 21), mode="bilinear")
    for ours, right in zip(Built(imported(model))(x), (large.softmax(1), large), strict=True):
        np.testing.assert_allclose(ours, right, 1e-5, 1e-6)
