"""Public architectures at a small width, with open sizes. tools/model_table.py runs them all."""

import pytest
import torch
from exporting import POOLS_ANY_SIZE, on_cpu, on_kernels
from public_models import example
from support import thorough
from torch.testing import assert_close

import tvm_softmax as ts


def assert_matches(made, build, tolerance):
    run = build(ts.relax.from_exported_program(made.exported(is_open=True)))
    for feed in made.feeds:
        with torch.no_grad():
            right = made.module(*feed.values())
        for got, own in zip(run(*feed.values()), right, strict=True):
            assert_close(got, own, rtol=0, atol=tolerance * float(own.abs().max()))


@pytest.mark.parametrize(
    ("name", "build"),
    [
        pytest.param("unet", on_kernels, marks=POOLS_ANY_SIZE),
        ("distilgpt2-cache", on_cpu),
        thorough("wav2vec2", on_cpu),
        thorough("t5", on_cpu),
        thorough("dinov2", on_kernels),
    ],
)
def test_it_matches_torch_at_other_sizes(name, build):
    assert_matches(example(name, tiny=True), build, 1e-4)


@pytest.mark.thorough
def test_a_language_model_in_bfloat16():
    made = example("smollm2", tiny=True)
    made.module.bfloat16()
    assert_matches(made, on_kernels, 2**-5)
