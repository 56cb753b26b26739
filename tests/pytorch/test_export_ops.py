"""Each converter against torch."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from exporting import POOLS_ANY_SIZE, check, normal, on_kernels

import tvm_softmax as ts
from tvm_softmax.relax.scheduling.rule import SCHEDULE

SPECIAL = [0, 1e-30, 1e-6, 0.1, 0.5, 1, 2.5, 3, 100, 1e30, math.inf]
VALUES = torch.tensor([*SPECIAL, *(-x for x in SPECIAL[1:]), math.nan])
FUNCTIONS = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor isfinite"
FUNCTIONS += " isinf isnan log log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sign sinh"
FUNCTIONS += " sqrt square tanh trunc"
ACTIVATIONS = "celu elu hardsigmoid hardswish hardtanh leaky_relu mish relu6 selu silu softplus"


def test_functions_of_special_values():
    def each(x):
        own = [getattr(torch, name)(x) for name in FUNCTIONS.split()]
        own += [getattr(F, name)(x) for name in ACTIVATIONS.split()]
        return torch.stack([*own, x**3, x**-0.5, x**2.5, 2**x, x.clamp(-1, 2), x * 0])

    check(each, VALUES, build=on_kernels, rtol=2e-6, atol=1e-37)


def test_divisions_of_special_values():
    def each(a, b):
        rounded = (torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc"))
        return torch.stack([*rounded, (a + b) // 2, a % b, a.fmod(b), a.maximum(b), a == b, a != b])

    modest = VALUES[VALUES.abs().log10().nan_to_num(0, 0, 0).abs() < 5]
    check(each, (modest[:, None].clone(), modest), build=on_kernels)


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def through_a_view(x):
    y = x * 2
    y.view(-1)[1::3] += 1
    y.transpose(0, 2)[1].zero_()
    return y


def indices(x, below):
    return (x.abs() * 100).long() % below


def attention(x):
    q, shared = x.unflatten(2, (2, -1)).transpose(1, 2), x[:, None, :, :3]
    hidden = put(torch.ones_like(x[0, :, :1]) > 0, 1, False).expand(-1, x.shape[1])
    attend = F.scaled_dot_product_attention
    return (
        attend(q, q, q, is_causal=True, scale=0.3),
        attend(q, shared, shared, hidden, enable_gqa=True),
        attend(q, q, q, torch.where(hidden, 0.5, -math.inf)),
    )


def pools(x):
    return (
        F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
        F.max_pool1d(x, 2, 1, dilation=2),
        F.avg_pool2d(x[None], 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_max_pool2d(x, (2, 4)),
    )


# Each takes a tensor of shape (batch, length, 6).
CASES = {
    "types": lambda x: (
        x.long() // -2,
        x.int() % -3 + 0.5,
        x.long() > 0.5,
        x.bool() ^ (x.long() * 256).bool(),
        (x > 0) + (x > 1),
        (x > 0) * x.double(),
        (x > 0).sum(1),
        x.half() * 1e-9 * 1e9,
        torch.add(x, x.long(), alpha=3),
    ),
    "sizes": lambda x: (
        x * x.shape[1] ** -0.5,
        x.repeat(2, x.shape[0], 1),
        F.pad(x, (1, -2, x.shape[1] // 2, x.shape[1] % 2), value=-math.inf),
        torch.arange(1, x.shape[1], 2),
        x.new_ones(x.shape[1], x.shape[1]).triu(1),
        x.shape[0] + 1,
    ),
    "slices": lambda x: (
        x[:, -3:-1],
        x[-1, 1::2],
        x[:, x.shape[1] // 2 :],
        x.flip(0, 2).roll(1, 1),
        *x.chunk(2, 2),
        x.unfold(1, 2, 2),
        x.diagonal(1, 2, 0),
        F.pad(x, (2, 1), "reflect"),
        torch.cat([x, x.long()], 1),
        through_a_view(x),
    ),
    "gathers": lambda x: (
        x[:, indices(x[0, 0], 4) - 2],
        x[indices(x[0], 2), :, indices(x[0, 0], 6) - 3],
        x[:, indices(x[0], 3), indices(x[0], 6)],
        x.gather(2, indices(x[:, 1:, :2], 6)),
        F.one_hot(indices(x, 4), 4),
    ),
    "scatters": lambda x: (
        put(x, x > 0, 7.0),
        put(x, (..., torch.tensor([4, -1])), x[..., :1]),
        x.scatter_add(2, indices(x[..., :4], 6), x),
        (x > 1).scatter_add(2, indices(x, 6), x > 0),
    ),
    "sorts": lambda x: (
        *x.round().sort(dim=1, descending=True, stable=True),
        *x.topk(2),
        x.cumsum(1),
    ),
    "reductions": lambda x: (
        *x.max(1),
        x.argmin(),
        x.var((0, 2)),
        x.std(1, correction=0),
        x.prod(2),
        (x > 1).any(1),
        (x > -1).all(2),
        x.norm(dim=1),
        x.logsumexp(1),
    ),
    "norms": lambda x: (
        F.layer_norm(x, (6,), None, x[0, 0]),
        F.rms_norm(x, (6,), x[0, 0]),
        F.group_norm(x.mT, 2, x[0, 0]),
        F.instance_norm(x),
        F.batch_norm(x.mT, x[0, 0], x[0, 1].exp()),
        F.normalize(x),
    ),
    "products": lambda x: (
        F.linear(x, x[0, :4], x[1, 0, :4]),
        torch.baddbmm(x[..., :1], x, x.mT, beta=2, alpha=0.5),
        torch.einsum("bij,bik->jk", x, x),
        F.conv1d(x.mT, x[0, :4].view(4, 3, 2), x[1, 0, :4], 2, 1, groups=2),
        F.conv_transpose1d(x.mT, x[0, :6].view(6, 2, 3), None, 2, 1, 1),
    ),
    "spelled out": lambda x: (
        x.masked_scatter(x > 0, x.flip(1)),
        torch.bucketize(x.round(), torch.arange(-1.0, 2), right=True),
        torch.searchsorted(x.round().sort().values, x[..., :2].round()),
        torch.isin(x.round(), x[0, 0].round()),
        torch.cdist(x, x[0, :2], 1),
        x.log().fmax(x.roll(1, 2).log()),
    ),
    "attention": attention,
    "pools": pools,
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
}
FEEDS = normal(3, 9, 6), normal(2, 15, 6)
NEAR = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("case", CASES)
def test_with_open_sizes(case):
    check(CASES[case], *FEEDS, open_axes=[0, 1], **NEAR)


@pytest.mark.thorough
@pytest.mark.parametrize("open_axes", [(), (0, 1)], ids=["fixed", "open"])
@pytest.mark.parametrize("case", CASES)
def test_through_the_pipeline(case, open_axes):
    check(CASES[case], FEEDS[0], open_axes=open_axes, build=on_kernels, **NEAR)


def test_what_stock_cannot_schedule_with_open_sizes():
    def each(x):
        smaller = F.interpolate(x[None], (4, 5), mode="bicubic", antialias=True)
        return F.avg_pool2d(x[None], 3, 2, 1), smaller, x.cumsum(1)

    check(each, *FEEDS, open_axes=[0, 1], build=on_kernels, **NEAR)


def test_a_kernel_that_takes_several_loose_sizes():
    """transformers reads its mask so."""

    def visible(tokens, mask, past):
        keys = torch.arange(tokens.shape[1] + past.shape[1])[None, None]
        return mask[torch.arange(tokens.shape[0])[:, None, None], keys], keys + 1

    feed = normal(2, 4), indices(normal(5, 8), 99), normal(6, 3)
    check(visible, feed, open_axes=[0, 1], build=on_kernels)


def test_a_quotient_of_integers_is_a_float():
    check(lambda x: x / 2, torch.arange(-3, 4))


@POOLS_ANY_SIZE
def test_rows_whose_length_is_a_formula_get_our_kernels():
    def rows(x):
        x = F.pad(F.avg_pool2d(x, 2).flatten(1), (1, 0))
        x = (x[:, :, None] * x[:, None]).expand(2, -1, -1, -1)
        return F.layer_norm(x.softmax(-1).transpose(0, 3), (2,))

    module = check(rows, normal(2, 8, 6), normal(3, 5, 9), open_axes=[0, 1, 2], **NEAR)
    kernels = ts.relax.pipeline()(module).functions.values()
    assert (
        sum(SCHEDULE in each.attrs and "map" not in each.attrs[SCHEDULE] for each in kernels) >= 2
    )


@pytest.mark.parametrize("open_axes", [(), (0, 2)], ids=["fixed", "open"])
def test_a_cut_after_a_grouped_convolution(open_axes):
    """As wav2vec2 embeds positions. Fused, stock keeps the whole result in shared memory."""

    def embedded(x, weight):
        return F.gelu(F.conv1d(x, weight, padding=65, groups=2)[..., :-1])

    feed, weight = normal(2, 16, 900), normal(16, 8, 130) / 30
    module = check(lambda x: embedded(x, weight), feed, open_axes=open_axes, **NEAR)
    shared = r"alloc_buffer\(.*T.int64\(16\), .*scope=.shared"
    assert not re.search(shared, ts.relax.pipeline()(module).script())


def test_nan_is_the_largest_in_a_sort_and_in_a_pool():
    def each(x):
        return (
            *x.sort(stable=True),
            *x.topk(3),
            F.adaptive_max_pool1d(x[None], 5),
            F.max_pool1d(x[None], 2),
        )

    check(each, VALUES, build=on_kernels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_sums_are_made_in_float32(dtype):
    def each(x):
        image = x[None, :, :, None]
        convolved = F.conv2d(image, image.expand(2, -1, -1, -1), x[:2, 0])
        return F.linear(x.T, x.T, x[0]), convolved, x.mean(0), F.layer_norm(x.T, (3000,))

    check(each, torch.ones(3000, 2, dtype=dtype), build=on_kernels)
