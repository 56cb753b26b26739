"""Products and convolutions in cuBLAS and cuDNN. With no GPU, each call runs its definition, which
reads the strides that the library would be given."""

import math

import pytest
import torch
import torch.nn.functional as F
from relax_support import module_of
from tvm import relax
from tvm.relax import op
from vendor_support import HALF, SINGLE, assert_right, checked, compiled, normal, work

import tvm_softmax as ts

PRODUCT, CONVOLUTION = "cublas_product", "cudnn_convolution"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [HALF, SINGLE])
def test_a_layer_with_a_bias_a_residual_and_a_relu_is_one_call_that_keeps_nan(dtype):
    def layer(x, z, w, b):
        return torch.relu(F.linear(x, w, b) + z)

    x, z = normal(2, 9, 24, dtype=dtype), normal(2, 9, 16, dtype=dtype)
    x[0, 3, 5] = z[1, 2, 7] = math.nan
    constants = {"w": normal(16, 24, dtype=dtype), "b": normal(16, dtype=dtype)}
    assert checked(layer, x, z, **constants) == {PRODUCT: 1}


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a.mT @ b.mT * 0.5, [(3, 5, 7), (3, 4, 5)]),
        (lambda a, b: a[:, 1:, 2:7] @ b[1], [(3, 5, 8), (2, 5, 6)]),
        (lambda a, b: (a.transpose(0, 1) @ b).transpose(0, 1), [(4, 3, 5), (3, 5, 6)]),
        (lambda a, b: a @ b, [(5,), (3, 5, 2)]),
        (lambda a, b: a @ b, [(2, 3, 5), (5,)]),
    ],
)
def test_transposes_and_slices_are_not_copied(function, shapes):
    assert checked(function, *(normal(*each) for each in shapes)) == {PRODUCT: 1}


def test_a_batch_that_has_no_one_stride_is_copied():
    found = checked(torch.matmul, normal(2, 1, 3, 5), normal(1, 3, 5, 4))
    assert found == {PRODUCT: 1, "other": 2}


@pytest.mark.parametrize(("cube", "others"), [(0.044715, 0), (0.05, 1)])
def test_only_the_gelu_that_cublas_has_is_fused(cube, others):
    def layer(x, w):
        y = x @ w
        return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + cube * y**3)))

    w = normal(16, 8, dtype=HALF, scale=0.3)
    assert checked(layer, normal(5, 16, dtype=HALF), w=w)["other"] == others


def test_a_bias_for_each_row_is_not_taken_for_one_for_each_column():
    found = checked(lambda x, w, b: x @ w + b, normal(8, 8), w=normal(8, 8), b=normal(8, 1))
    assert found == {PRODUCT: 1, "other": 1}


def test_layers_that_share_an_input_are_one_product():
    def gated(x, v, w, b):
        return torch.sigmoid(F.linear(x, v, b)) * F.linear(x, w)

    constants = {"v": normal(8, 12), "w": normal(8, 12), "b": normal(8)}
    assert checked(gated, normal(2, 5, 12), **constants) == {PRODUCT: 1, "other": 1}


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_batch_norm_goes_into_the_weights(is_transposed):
    def block(x, w, mean, variance, scale, shift):
        y = (F.conv_transpose2d if is_transposed else F.conv2d)(x, w, padding=1, groups=2)
        return torch.relu(F.batch_norm(y, mean, variance, scale, shift))

    channels = {name: normal(4) for name in ("mean", "scale", "shift")}
    found = checked(
        block, normal(2, 4, 5, 6), w=normal(4, 2, 3, 3), variance=torch.rand(4), **channels
    )
    # The bias and the ReLU after a transposed convolution are a kernel of ours.
    assert sum(found.values()) == 1 + is_transposed


@pytest.mark.parametrize(("window", "stride"), [((2, 1, 3),) * 2, ((2, 2),) * 2, ((3, 2), 2)])
def test_windows_that_tile_the_result_are_a_product_and_a_shuffle(window, stride):
    def up(x, w, b, v):
        y = getattr(F, f"conv_transpose{len(window)}d")(x, w, b, stride)
        return getattr(F, f"conv{len(window)}d")(y, v)

    shapes = {"w": (8, 16, *window), "b": (16,), "v": (8, 16, *window)}
    constants = {name: normal(*each, dtype=HALF) for name, each in shapes.items()}
    found = checked(up, normal(2, 8, *range(3, 3 + len(window)), dtype=HALF), **constants)
    assert found[CONVOLUTION] == 1 + (window == stride)


@pytest.mark.parametrize(("bias", "kept"), [(3e4, 1), (1, 2)])
def test_a_bias_is_dropped_only_where_a_norm_would_take_it_away(bias, kept):
    x, w, b = normal(2, 8, 10, 6), normal(8, 8, 3, 3), torch.linspace(-bias, bias, 8).view(8, 1, 1)

    def block(x):
        y = op.nn.conv2d(x, relax.const(w.numpy())) + relax.const(b.numpy())
        return op.nn.instance_norm(
            y, *(relax.const([n] * 8) for n in (1.0, 0.0)), kept, [3 - kept, 3]
        )

    y = (F.conv2d(x.double(), w.double()) + b).transpose(1, kept)
    model = ts.compile(module_of(block, (x.shape, "float32")), products="vendor")
    assert_right(model, lambda _: F.instance_norm(y).transpose(1, kept), [x])


def test_a_scale_that_float16_weights_would_lose_stays_apart():
    def layer(x, w, scale):
        return (x @ w) * scale

    x, w = normal(4, 16, dtype=HALF, scale=3000), normal(16, 8, dtype=HALF, scale=1e-3)
    assert checked(layer, x, w=w, scale=normal(8, dtype=HALF, scale=1e-4))["other"] == 1


def test_a_residual_block_in_mixed_precision_has_kernels_only_at_its_ends():
    def block(x, v, w, b):
        y = torch.relu(F.conv2d(x, v, b, padding=1))
        return torch.relu(F.conv2d(y, w, b) + y)

    constants = {"v": normal(16, 16, 3, 3, scale=0.1), "w": normal(16, 16, 1, 1), "b": normal(16)}
    options = {"precision": "mixed"}
    found = checked(block, normal(1, 16, 6, 5), tolerance=3e-3, options=options, **constants)
    assert found == {CONVOLUTION: 2, "other": 2}


def test_open_sizes_and_an_empty_batch():
    def block(x, v, w, b):
        y = torch.relu(F.conv2d(x, v, b, stride=2, padding=1))
        return torch.relu(F.linear(y.flatten(2).mT, w, b))

    constants = {"v": normal(8, 4, 3, 3), "w": normal(8, 8), "b": normal(8)}
    sizes = [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)]
    model = compiled(block, [normal(2, 4, 9, 11)], constants, sizes)
    assert work(model).keys() >= {CONVOLUTION, PRODUCT}
    for shape in (3, 4, 7, 5), (1, 4, 12, 6), (0, 4, 6, 6):
        assert_right(model, block, [normal(*shape)], constants)


def test_relax_convolutions_with_channels_last_and_uneven_padding():
    options = {"strides": (2, 1), "padding": (0, 2, 1, 0), "data_layout": "NHWC"}
    module = module_of(
        lambda x, w: op.nn.conv2d(x, w, kernel_layout="HWIO", **options),
        ((2, 7, 6, 3), "float32"),
        ((3, 2, 3, 5), "float32"),
    )
    model = ts.compile(module, products="vendor")

    def convolve(x, w):
        padded = F.pad(x.movedim(-1, 1), (2, 0, 0, 1))
        return F.conv2d(padded, w.permute(3, 2, 0, 1), stride=(2, 1)).movedim(1, -1)

    assert work(model)[CONVOLUTION] == 1
    assert_right(model, convolve, [normal(2, 7, 6, 3), normal(3, 2, 3, 5)])


def test_a_view_does_not_reach_into_an_earlier_block():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([3, 4], "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            turned = builder.emit_output(op.permute_dims(builder.emit(op.exp(x))))
        between = builder.emit(op.negative(x))
        with builder.dataflow():
            y = builder.emit_output(op.matmul(turned, between))
        builder.emit_func_output(y)
    model = ts.compile(builder.get(), products="vendor")
    assert work(model)[PRODUCT] == 1
    assert_right(model, lambda x: x.exp().T @ -x, [normal(3, 4)])


def test_a_sum_of_no_terms_is_zero_and_the_module_prints():
    module = module_of(
        lambda x: op.nn.relu(op.matmul(op.permute_dims(x), x)), (("n", 8), "float32")
    )
    assert "cublas_product" in ts.relax.pipeline(products="vendor")(module).script()
    model = ts.compile(module, products="vendor")
    for rows in 3, 0:
        assert_right(model, lambda x: torch.relu(x.T @ x), [normal(rows, 8)])
