"""ONNX files and their inputs' sizes, with one clear line for whatever is wrong with them."""

from __future__ import annotations

import logging
import numbers
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import import_optional
from .files import PathLike

Shapes = Mapping[str, Sequence[int | str] | int]
SUM_OF_NAMES = re.compile(r"\w+(\s*\+\s*\w+)+", re.ASCII)
# TVM's errors print every field of an op, which would fill the line before the cause.
_OP_DUMP = re.compile(r'ir\.Op\(.*?name="([\w.]+)".*?support_level=\d+\)')


def first_line(error: BaseException) -> str:
    text = next(filter(str.strip, str(error).splitlines()), type(error).__name__)
    return _OP_DUMP.sub(r"\1", text.strip())[:300]


def load(path: PathLike) -> tuple[Any, list[Path]]:
    """The model with its weights, and the files that it came from."""
    onnx = import_optional("onnx", "onnx", "Reading a model")
    from google.protobuf.message import DecodeError

    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(
            f"the model {path} " + ("is not a file" if path.exists() else "is missing")
        )
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(f"{path} is over 2 GiB, so it is not an ONNX model")
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is damaged, or is not an ONNX model") from error
    if not model.graph.output or not model.opset_import:
        raise ValueError(
            f"{path} is damaged, or is not an ONNX model: it lacks outputs or an opset"
        )
    helper = onnx.external_data_helper
    external = filter(helper.uses_external_data, helper._get_all_tensors(model))
    try:
        weights = {path.parent / helper.ExternalDataInfo(tensor).location for tensor in external}
        helper.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        raise ValueError(f"cannot read the weights of {path}: {first_line(error)}") from error
    return model, [path, *weights]


def inputs_of(model: Any) -> list[Any]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def _declared(value: Any) -> list[int | str] | None:
    """An input's sizes, with a name for each open one."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{value.name}[{index}]"
        for index, dim in enumerate(value.type.tensor_type.shape.dim)
    ]


def _given_shape(name: str, shape: Any) -> list[int | str]:
    def is_size(size: Any) -> bool:
        is_name = isinstance(size, str) and size.isidentifier()
        return is_name or (isinstance(size, numbers.Integral) and int(size) >= 0)

    sizes: Any = [shape] if isinstance(shape, numbers.Integral) else shape
    if isinstance(sizes, str) or not all(map(is_size, sizes)):
        raise ValueError(f"the shape of {name!r} must be whole numbers and names, not {shape!r}")
    return [size if isinstance(size, str) else int(size) for size in sizes]


def input_sizes(model: Any, given: Shapes | None) -> dict[str, list[int | str]]:
    """Every input's shape. Fixing a named size in one input, or by its name, fixes it in all."""
    declared = {value.name: _declared(value) for value in inputs_of(model)}
    names = dict.fromkeys(s for own in declared.values() for s in own or () if isinstance(s, str))
    renamed = [s for each in (given or {}).values() if isinstance(each, Sequence) for s in each]
    fixed: dict[int | str, int | str] = {}
    all_alike = len(set(map(str, declared.values()))) == 1
    for name, stated in (given or {}).items():
        name = next(iter(declared)) if name == "" and all_alike else name
        shape = _given_shape(name, stated)
        if name in declared:
            own = declared[name] = shape if declared[name] is None else declared[name]
        elif name in names or name in renamed:
            own = [name]
        else:
            problem = (
                f"the model has no input {name!r}" if name else "a shape needs its input's name"
            )
            others = f", and the open sizes {', '.join(map(repr, names))}" * bool(names)
            raise ValueError(f"{problem}; the inputs are {', '.join(map(repr, declared))}{others}")
        assert own is not None
        pairs = [*zip(own, shape, strict=False)]
        # A size that keeps its own name is left as it is.
        wanted = [
            s if isinstance(s, int) or s == new else fixed.setdefault(s, new) for s, new in pairs
        ]
        if len(own) != len(shape) or wanted != shape:
            clash, hint = "".join(f", where {s} is {fixed[s]}" for s in own if s in fixed), ""
            if len(own) < len(shape) and any(isinstance(size, str) for size in shape):
                hint = ": if a name has an x in it, put commas between the sizes"
            elif any(isinstance(size, int) and isinstance(new, str) for size, new in pairs):
                hint = ": only a size that was left open at export can be symbolic"
            raise ValueError(f"{name!r} has the shape {own}{clash}, not {shape}{hint}")
    shapes = {}
    for name, sizes in declared.items():
        if sizes is None:
            raise ValueError(f"the model does not say the rank of input {name!r}: give its shape")
        shapes[name] = [_resolved(size, fixed) for size in sizes]
    return shapes


def _resolved(size: int | str, fixed: Mapping[int | str, int | str]) -> int | str:
    """A new name may itself have been given a number, and a sum follows its terms."""
    if size in fixed:
        return fixed.get(fixed[size], fixed[size])
    if isinstance(size, int) or not SUM_OF_NAMES.fullmatch(size):
        return size
    terms = [str(_resolved(word.strip(), fixed)) for word in size.split("+")]
    return sum(map(int, terms)) if all(map(str.isdecimal, terms)) else " + ".join(terms)


def with_batch_of_one(shapes: Mapping[str, Sequence[int | str]]) -> dict[str, list[int | str]]:
    """Takes an open first size for 1. No other size can be guessed."""
    batches = {shape[0] for shape in shapes.values() if shape and isinstance(shape[0], str)}
    for name, shape in shapes.items():
        if left := [size for size in shape if isinstance(size, str) and size not in batches]:
            example = " ".join(f"--input-shape {size}=128" for size in dict.fromkeys(left))
            raise ValueError(f"input {name!r} has open sizes, {shape}: give {example}")
    for batch in sorted(batches):
        logging.getLogger("tvm_softmax").warning("Taking %s as 1; --input-shape sets it.", batch)
    return {name: [1 if s in batches else s for s in shape] for name, shape in shapes.items()}
