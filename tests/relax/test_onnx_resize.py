"""Resize against ONNX Runtime."""

import model_cases as cases
import numpy as np
import pytest
from relax_support import Built, imported, normal, on_cpu, through_compile

from tvm_softmax.cuda import gpu
from tvm_softmax.relax.resizing import COORDINATES, CROP

NOTHING = np.zeros(0, "float32")


def resize(attributes, shape, opset=19, dtype="float", **given):
    given = {n: np.asarray(v, "int64" if n == "sizes" else "float32") for n, v in given.items()}
    names = ["scales"] if opset < 11 else ["roi", "scales", "sizes"]
    arguments = ", ".join(name * (name in given) for name in names).rstrip(", ")
    signature = f"({cases.tensor(shape, dtype)} x) => ({cases.tensor('?' * len(shape), dtype)} y)"
    op = "Upsample" if opset < 10 else "Resize"
    return cases.model(signature, f"y = {op}<{attributes}>(x, {arguments})", opset, **given)


def check(run, model, x):
    expected = cases.reference(model, {"x": x})
    np.testing.assert_allclose(run(x), expected, 1e-4, 1e-4, strict=True)


def test_a_scale_that_does_not_fill_the_output_places_the_samples():
    model = resize('mode="linear"', (1, 1, 3), scales=[1, 1, 1.5])
    result = Built(imported(model))(np.array([[[0, 4, 8]]], "float32"))
    np.testing.assert_allclose(result, [[[0, 2, 14 / 3, 22 / 3]]], 1e-6)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("by", ["scales", "sizes"])
def test_every_coordinate_mode_on_symbolic_sizes(coordinates, mode, by):
    given = {"scales": [1, 1, 0.7, 1.6], "sizes": [1, 2, 1, 15]}[by]
    roi = [0, 0, 0.1, -0.2, 1, 1, 0.8, 1.1] if coordinates == CROP else NOTHING
    attributes = f'mode="{mode}", coordinate_transformation_mode="{coordinates}"'
    model = resize(attributes, (1, 2, "h", "w"), roi=roi, **{by: given})
    run = on_cpu(imported(model))
    for size in (10, 10), (3, 7), (31, 45):
        check(run, model, normal(1, 2, *size))


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
def test_nearest_breaks_ties_as_onnxruntime_does(rounding, coordinates):
    attributes = f'nearest_mode="{rounding}", coordinate_transformation_mode="{coordinates}"'
    model = resize(attributes, (1, "n"), sizes=[1, 66])
    # A GPU's fast math rounds in its own way.
    run = (Built if gpu.count() else on_cpu)(imported(model))
    for length in range(1, 100):
        check(run, model, np.arange(length, dtype="float32")[None])


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(
    ("opset", "given"),
    [
        (9, {"scales": [1, 1, 2, 1.5]}),
        (10, {"scales": [1, 1, 0.6, 1.5]}),
        (11, {"roi": NOTHING, "scales": NOTHING, "sizes": [1, 5, 9, 4]}),
        (13, {"scales": [1, 2, 2, 1]}),
    ],
)
def test_each_opset_and_channels_last(mode, opset, given):
    model = resize(f'mode="{mode}"', (1, 5, 7, 3), opset, **given)
    check(on_cpu(imported(model)), model, normal(1, 5, 7, 3))


def test_antialias_changes_nothing_where_an_image_grows():
    model = resize('mode="linear", antialias=1', (1, 2, 4, 5), scales=[1, 1, 2, 1.5])
    check(on_cpu(imported(model)), model, normal(1, 2, 4, 5))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_a_symbolic_length_times_a_rounded_scale_reaches_the_softmax(monkeypatch, tmp_path, mode):
    model = cases.model(
        "(float[n,3,h,w] x) => (float[?,?,?,?] y)",
        f'small = Resize<mode="{mode}">(x, , scales) y = Softmax<axis=1>(small)',
        scales=np.array([1, 1, 0.7, 1.5], "float32"),
    )
    x = normal(2, 3, 10, 5)
    result, ours = through_compile(monkeypatch, tmp_path, model, [x])
    assert (result.shape, len(ours)) == ((2, 3, 7, 7), 1)
    np.testing.assert_allclose(result, cases.reference(model, {"x": x}), 1e-4)


@pytest.mark.parametrize("height", [8, 9])
def test_sizes_computed_from_the_inputs_as_torchs_new_exporter_writes_them(height):
    model = cases.model(
        "(float[1,2,3,4] x, float[1,2,h,4] image) => (float[?,?,?,?] y)",
        """hs = Shape<start=2, end=3>(image) h = Squeeze(hs)
        less = Add(minus, h) steps = Div(less, stride) rows = Add(one, steps)
        listed = Reshape(rows, flat) sizes = Concat<axis=0>(first, listed, last)
        large = Resize<mode="linear">(x, nothing, nothing, sizes)
        pooled = MaxPool<kernel_shape=[1,1], strides=[2,1]>(image) y = Add(large, pooled)""",
        18,
        **{"minus": np.int64(-1), "stride": np.int64(2), "one": np.int64(1), "flat": [-1]},
        **{"first": [1, 2], "last": [4], "nothing": NOTHING},
    )
    inputs = cases.random_inputs(model, h=height)
    result = Built(imported(model))(*inputs.values())
    np.testing.assert_allclose(result, cases.reference(model, inputs), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("opset", [11, 18])
def test_sizes_from_another_tensors_shape_as_torch_exports_them(opset):
    unsqueeze = "Unsqueeze<axes=[0]>({})" if opset < 13 else "Unsqueeze({}, zero)"
    model = cases.model(
        "(float[n,2,a,b] x, float[n,3,h,w] image) => (float[?,?,?,?] y)",
        f"""whole = Shape(image) h = Gather(whole, second) w = Gather(whole, third)
        hs = {unsqueeze.format("h")} ws = {unsqueeze.format("w")}
        joined = Concat<axis=0>(hs, ws) last = Cast<to=7>(joined)
        own = Shape(x) first = Slice(own, zero, two, zero)
        sizes = Concat<axis=0>(first, last)
        y = Resize<mode="linear">(x, nothing, nothing, sizes)""",
        opset,
        **{
            "second": np.int64(2),
            "third": np.int64(3),
            "zero": [0],
            "two": [2],
            "nothing": NOTHING,
        },
    )
    inputs = cases.random_inputs(model, n=2, a=4, b=5, h=13, w=17)
    result = Built(imported(model))(*inputs.values())
    np.testing.assert_allclose(result, cases.reference(model, inputs), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_narrow_types_are_blended_in_float32_and_rounded_once(dtype):
    x = np.random.default_rng(0).uniform(0, 255, (2, 3001)).astype(dtype)
    model, wide = (resize('mode="linear"', x.shape, 19, t, scales=[1, 4]) for t in (dtype, "float"))
    exact = cases.reference(wide, {"x": x.astype("float32")})
    expected = (exact.round() if dtype == "uint8" else exact).astype(dtype)
    np.testing.assert_array_equal(Built(imported(model))(x), expected, strict=True)


@pytest.mark.parametrize(
    ("attributes", "given", "message"),
    [
        ('mode="linear", antialias=1', {"scales": [1, 0.5]}, "antialias"),
        ('mode="linear", antialias=1', {"sizes": [4, 9]}, "antialias"),
        ('keep_aspect_ratio_policy="not_larger"', {"sizes": [4, 9]}, "keep_aspect_ratio_policy"),
        ('mode="area"', {"scales": [1, 2]}, "mode is 'area'"),
        ('nearest_mode="up"', {"scales": [1, 2]}, "nearest_mode is 'up'"),
        ("axes=[1, -1]", {"scales": [1, 2]}, "axes .* repeated"),
        ('mode="linear"', {"scales": [2]}, "scales must have 2 values"),
        ('mode="linear"', {"scales": [1, 0]}, "scales must be positive"),
        ('mode="linear"', {"sizes": [4, -1]}, "sizes cannot"),
        ('mode="linear"', {"scales": [1, 2], "sizes": [4, 9]}, "one of scales and sizes"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(attributes, given, message):
    with pytest.raises(ValueError, match=f"Resize node: .*{message}"):
        imported(resize(attributes, (4, "n"), **given))


def test_scales_that_arrive_as_the_model_runs_are_refused_by_name():
    model = cases.model("(float[2,3] x, float[2] s) => (float[?,?] y)", "y = Resize(x, , s)")
    with pytest.raises(ValueError, match="scales must be known when the model is compiled"):
        imported(model)


@pytest.mark.parametrize("scale", [8, 2.7])
def test_an_argmax_finds_the_largest_of_values_that_it_computes(scale):
    """On a GPU, the products of the resize must round alike for the maximum and for the search."""
    model = cases.model(
        "(float[1,19,12,16] x) => (int64[?,?,?] y)",
        'wide = Resize<mode="linear">(x, , scales) y = ArgMax<axis=1, keepdims=0>(wide)',
        scales=np.array([1, 1, scale, scale], "float32"),
    )
    x, built = normal(1, 19, 12, 16), Built(imported(model))
    assert (len(built.ours), built.stock) == (1, [])
    assert np.mean(built(x) != cases.reference(model, {"x": x})) < 1e-3
