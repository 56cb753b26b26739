"""From an ONNX file to a Relax module, with one clear line for whatever is wrong with it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from ...support.files import PathLike
from ...support.onnx_files import SUM_OF_NAMES, Shapes, input_sizes, load

_DEFAULT_DOMAINS = ("", "ai.onnx")


def identifier(prefix: str, name: str) -> str:
    """Names reach the CUDA source, where they must be neither code nor a keyword."""
    return f"{prefix}_" + re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_")[:40]


def _symbolic(shapes: Mapping[str, Sequence[int | str]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(s for shape in shapes.values() for s in shape if isinstance(s, str))
    variables = {name: tirx.Var(identifier("size", name), "int64") for name in names}

    def extent(size: int | str) -> Any:
        if isinstance(size, int):
            return size
        # As in "past + sequence", the length of a language model's mask.
        summands = [word.strip() for word in size.split("+")]
        if SUM_OF_NAMES.fullmatch(size) and all(w in names or w.isdecimal() for w in summands):
            return sum(variables[w] if w in names else int(w) for w in summands)
        return variables[size]

    return {name: [extent(size) for size in shape] for name, shape in shapes.items()}


def convert(
    model: Any, shapes: Mapping[str, Sequence[int | str]], softmax_axis: str | None = None
) -> tvm.IRModule:
    from .nodes import Importer

    if softmax_axis not in (None, "opset", "single"):
        raise ValueError(f"softmax_axis must be 'opset' or 'single', not {softmax_axis!r}")
    foreign = [node for node in model.graph.node if node.domain not in _DEFAULT_DOMAINS]
    opset = next((o.version for o in model.opset_import if o.domain in _DEFAULT_DOMAINS), 1)
    importer = Importer(_symbolic(shapes), softmax_axis)
    importer.check(model.graph, foreign)
    return importer.convert(model.graph, opset)


def from_onnx(
    path: PathLike, input_shapes: Shapes | None = None, *, softmax_axis: str | None = None
) -> tvm.IRModule:
    """The model in an ONNX file, with its weights as constants.

    `input_shapes` fixes sizes that the model leaves open: it gives an input's shape, in which a
    name stays symbolic, or a size by its ONNX name. The rest stay symbolic. Below opset 13 a
    softmax covers all axes from `axis` on: `softmax_axis="single"` reads it as that axis alone, and
    `"opset"` silences the warning that the two readings differ.
    """
    model, _ = load(path)
    return convert(model, input_sizes(model, input_shapes), softmax_axis)
