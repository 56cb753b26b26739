"""A group norm whose one group is the whole of 1x32x2048x2048 float16."""

import pytest
import torch

import tvm_softmax as ts

pytestmark = pytest.mark.gpu
SHAPE = (1, 32, 2048, 2048)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("mean", "promised"), [(0, 2e-5), (9, 2e-5), (900, 2e-3)])
def test_it_is_within_the_promise(mean, promised, layout):
    torch.manual_seed(0)
    x = (mean + torch.randn(SHAPE, device="cuda")).half().contiguous(memory_format=layout)
    weight, bias = (torch.randn(32, device="cuda").half() for _ in range(2))
    result = ts.group_norm(x, 1, weight=weight, bias=bias)
    assert torch.equal(result, ts.group_norm(x, 1, weight=weight, bias=bias))
    deviation = x.double() - x.double().mean()
    standard = deviation / (deviation.square().mean() + 1e-5).sqrt()
    weight, bias = (each.double().view(32, 1, 1) for each in (weight, bias))
    exact = standard * weight + bias
    rounding = 2**-11 * exact.abs().clamp(min=2**-14)
    allowed = promised * (weight.abs() * standard.abs().clamp(min=1) + bias.abs()) + rounding
    assert ((result - exact).abs() / allowed).max().item() <= 1


def test_it_runs_on_many_blocks():
    kernel = ts.build("group_norm", SHAPE, dtype="float16", groups=1, weight=(32,), bias=(32,))
    blocks = [torch.tensor(launch["grid"]).prod().item() for launch in kernel.launches]
    filled = torch.cuda.get_device_properties(0).multi_processor_count
    # The first kernel reads the tensor, and the last writes it.
    assert min(blocks[0], blocks[-1]) >= filled
