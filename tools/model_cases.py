"""Small ONNX models around a softmax or a sum, for the tests and for `example_models.py`.

Each takes its input's sizes; a string among them is symbolic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser

Sizes = Sequence[int | str]


def model(signature: str, body: str, opset: int = 18, **weights: Any) -> onnx.ModelProto:
    """A model from ONNX's text syntax."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    made = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    for name, value in weights.items():
        made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return made


def tensor(sizes: Sizes, dtype: str = "float") -> str:
    return f"{dtype}[{','.join(map(str, sizes))}]" if sizes else dtype


def _weight(*shape: Any) -> Any:
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype("float32")


def segmentation_head(sizes: Sizes, classes: int = 15) -> onnx.ModelProto:
    """Features (batch, channels, height, width) to class probabilities at twice the resolution."""
    return model(
        f"({tensor(sizes)} x) => (float[?,?,?,?] y)",
        """scores = Conv(x, w, b)
        large = Resize<mode="linear">(scores, , scales)
        y = Softmax<axis=1>(large)""",
        w=_weight(classes, sizes[1], 1, 1),
        b=_weight(classes),
        scales=np.array([1, 1, 2, 2], "float32"),
    )


def ssd_head(sizes: Sizes, anchors: int = 4, classes: int = 21) -> onnx.ModelProto:
    """Features (batch, channels, height, width) to class probabilities for each box."""
    return model(
        f"({tensor(sizes)} x) => (float[?,?,?] y)",
        """scores = Conv<pads=[1,1,1,1]>(x, w)
        last = Transpose<perm=[0,2,3,1]>(scores)
        boxes = Reshape(last, shape)
        y = Softmax<axis=-1>(boxes)""",
        w=_weight(anchors * classes, sizes[1], 3, 3),
        shape=np.array([0, -1, classes], "int64"),
    )


def attention_block(sizes: Sizes, boolean: bool = False) -> onnx.ModelProto:
    """Self-attention on (batch, heads, sequence, width), with a boolean or an additive mask."""
    batch, _, sequence, width = sizes
    mask = tensor([batch, 1, 1, sequence], "bool" if boolean else "float")
    masked = "Where(mask, scaled, lowest)" if boolean else "Add(scaled, mask)"
    return model(
        f"({tensor(sizes)} x, {mask} mask) => (float[?,?,?,?] y)",
        f"""q = MatMul(x, wq)
        k = Transpose<perm=[0,1,3,2]>(x)
        scores = MatMul(q, k)
        scaled = Mul(scores, scale)
        masked = {masked}
        weights = Softmax<axis=-1>(masked)
        y = MatMul(weights, x)""",
        wq=_weight(width, width),
        scale=np.float32(int(width) ** -0.5),
        lowest=np.finfo("float32").min,
    )


def language_head(sizes: Sizes, vocabulary: int = 50257) -> onnx.ModelProto:
    """Hidden states (tokens, width) to log-probabilities."""
    return model(
        f"({tensor(sizes)} x) => (float[?,?] y)",
        "logits = MatMul(x, w) y = LogSoftmax<axis=-1>(logits)",
        w=_weight(sizes[1], vocabulary),
    )


def decoder(sizes: Sizes, groups: int = 32) -> onnx.ModelProto:
    """Two blocks of an image decoder: a group norm, SiLU and a 3x3 convolution."""
    channels = int(sizes[1])
    blocks = (
        f"""n{n} = GroupNormalization<num_groups={groups}>(x{n}, scale, bias)
        s{n} = Sigmoid(n{n})
        a{n} = Mul(n{n}, s{n})
        x{n + 1} = Conv<pads=[1,1,1,1]>(a{n}, w, bias)"""
        for n in range(2)
    )
    return model(
        f"({tensor(sizes)} x0) => (float[?,?,?,?] x2)",
        " ".join(blocks),
        21,
        scale=1 + _weight(1, channels)[0],
        bias=_weight(channels),
        w=_weight(channels, channels, 3, 3),
    )


def half_sum(sizes: Sizes) -> onnx.ModelProto:
    return model(f"({tensor(sizes, 'float16')} x) => (float16 y)", "y = ReduceSum<keepdims=0>(x)")


def random_inputs(made: onnx.ModelProto, **sizes: int) -> dict[str, Any]:
    rng, inputs = np.random.default_rng(0), {}
    for value in made.graph.input:
        declared = value.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in declared.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        numbers = rng.standard_normal(shape, "float32")
        inputs[value.name] = np.asarray(numbers > -1 if dtype.kind == "b" else numbers, dtype)
    return inputs


def reference(made: onnx.ModelProto, inputs: dict[str, Any], threads: int = 1) -> Any:
    """ONNX Runtime's first result. No `threads` means all cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(
        made.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, inputs)[0]
