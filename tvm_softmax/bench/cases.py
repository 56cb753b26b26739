"""The benchmark's workloads."""

from __future__ import annotations

from dataclasses import replace

from .case import BenchCase
from .graphs import AddRmsNorm, Entropy, GroupNormSilu, L2Norm, Quantize, SoftCap
from .norms import Argmax, GroupNorm, LayerNorm, RmsNorm
from .softmaxes import (
    LogSoftmax,
    LogSoftmaxBackward,
    MaskedSoftmax,
    Sigmoid,
    SigmoidBackward,
    Softmax,
    SoftmaxBackward,
    Sum,
)

__all__ = ["REFERENCE", "ROWWISE", "WORKLOADS", "BenchCase"]

_FORWARD = [
    Softmax.on("segmentation", (1, 15, 336, 448), (1,), "float32"),
    Softmax.on("segmentation-batch", (16, 15, 336, 448), (1,), "float32"),
    Softmax.on("cityscapes", (8, 19, 512, 1024), (1,), "float16"),
    Softmax.on("ade20k", (4, 150, 256, 256), (1,), "float32"),
    Softmax.on("ssd-channels-first", (32, 81, 8732), (1,), "float32"),
    Softmax.on("ssd", (1, 8732, 21), (2,), "float32"),
    Softmax.on("ssd-batch", (64, 8732, 21), (2,), "float32"),
    Softmax.on("attention-512", (32, 12, 512, 512), (3,), "float16"),
    Softmax.on("attention-197", (64, 12, 197, 197), (3,), "float16"),
    Softmax.on("rows-4096", (8192, 4096), (1,), "float32"),
    Softmax.on("rows-32768", (4096, 32768), (1,), "bfloat16"),
    Softmax.on("vocabulary-gpt2", (2048, 50257), (1,), "float32"),
    Softmax.on("vocabulary-llama", (1024, 128256), (1,), "bfloat16"),
    Softmax.on("decode", (1, 128256), (1,), "float32"),
    Softmax.on("columns", (8192, 4096), (0,), "float32"),
    LogSoftmax.on("cityscapes-log", (8, 19, 512, 1024), (1,), "float32"),
    Sum.on("sum-all", (1 << 26,), (0,), "float16"),
    Sum.on("sum-columns", (16384, 4096), (0,), "float16"),
    Sum.on("sum-channels", (32, 256, 56, 56), (0, 2, 3), "float16"),
    Sigmoid.on("sigmoid", (1 << 26,), (), "float32"),
    Sigmoid.on("sigmoid-half", (1 << 26,), (), "float16"),
]
# The reference workloads: the tuning logs and the schedule gallery cover these.
REFERENCE = {case.name: case for case in _FORWARD}

_ODD = ((1 << 26) - 3,)
_FURTHER = [
    *(
        operator.on(f"{case.name}-{word}", case.shape, case.axis, case.dtype)
        for case in map(
            REFERENCE.__getitem__, ("segmentation-batch", "attention-512", "rows-32768")
        )
        for word, operator in (("grad", SoftmaxBackward), ("log-grad", LogSoftmaxBackward))
    ),
    MaskedSoftmax.on(
        "attention-masked", (32, 12, 512, 512), (3,), "float16", scale=0.125, mask=(32, 1, 1, 512)
    ),
    replace(REFERENCE["sigmoid"], name="sigmoid-odd", shape=_ODD),
    SigmoidBackward.on("sigmoid-grad", (1 << 26,), (), "float32", in_place=True),
    SigmoidBackward.on("sigmoid-grad-odd", _ODD, (), "float32", in_place=True),
]
WORKLOADS = REFERENCE | {case.name: case for case in _FURTHER}

_UNET = GroupNormSilu.on("group-norm-unet", (16, 320, 64, 64), (1,), "float16", groups=32)
_ROWWISE = [
    LayerNorm.on("layer-norm-768", (65536, 768), (1,), "float16"),
    LayerNorm.on("layer-norm-96", (401408, 96), (1,), "float16"),
    RmsNorm.on("rms-norm-4096", (16384, 4096), (1,), "bfloat16"),
    AddRmsNorm.on("add-rms-norm", (8192, 8192), (1,), "bfloat16"),
    LayerNorm.on("channel-norm", (64, 96, 56, 56), (1,), "float32"),
    L2Norm.on("l2-channels", (16, 256, 120, 160), (1,), "float16"),
    _UNET,
    replace(_UNET, name="group-norm-vae", shape=(1, 128, 512, 512)),
    replace(_UNET, name="group-norm-last", channels_last=True),
    GroupNorm.on("instance-norm", (8, 64, 256, 256), (1,), "float32", groups=64),
    Argmax.on("argmax-classes", (8, 19, 512, 1024), (1,), "float16"),
    Argmax.on("argmax-decode", (1, 128256), (1,), "float32"),
    Argmax.on("argmax-batch", (256, 151936), (1,), "bfloat16"),
    Entropy.on("entropy", (2048, 151936), (1,), "bfloat16"),
    SoftCap.on("softcap", (16, 16, 512, 512), (3,), "float16"),
    Quantize.on("quantize-rows", (16384, 4096), (1,), "bfloat16"),
]
ROWWISE = {case.name: case for case in _ROWWISE}
