"""Options that say how to read an ONNX model, for the subcommands that take one."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..api.parsing import parse_shape


def add_input_shape_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-shape",
        action="append",
        metavar="NAME=SHAPE",
        help="fix an input's open sizes, as image=1x3x224x224; once for each input",
    )


def parse_input_shapes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    """From NAME=SHAPE or NAME:SHAPE. A bare shape, for a model's only input, gets the name ""."""
    shapes = {}
    for text in texts or ():
        # The last separator: TensorFlow's names end in ":0".
        *named, shape = re.split(r"[=:](?=[^=:]*$)", text)
        name = "".join(named).strip().strip("\"'")
        if name in shapes:
            raise ValueError(f"--input-shape is given twice for {name or 'the same input'}")
        shapes[name] = parse_shape(shape)
    return shapes


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx")
    add_input_shape_option(parser)
    parser.add_argument(
        "--softmax-axis",
        type=str.lower,
        choices=("opset", "single"),
        help="below opset 13: all axes from `axis` on (the default, with a warning), or it alone",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("model", "mixed"),
        default="model",
        help="the model's own types (default), or float16 where the lists allow",
    )
    parser.add_argument("--mixlist", metavar="FILE", help="changes to those lists, as JSON")


def module_from(arguments: argparse.Namespace, static: bool = False) -> tuple[Any, list[Path]]:
    """The Relax module, and the files that it was read from. `static` leaves no size open."""
    if arguments.mixlist is not None and arguments.precision != "mixed":
        raise ValueError("--mixlist needs --precision mixed")
    given = parse_input_shapes(arguments.input_shape)

    from ..relax import mixed_precision
    from ..relax.onnx import importing as onnx_import

    mixed = arguments.precision == "mixed" and mixed_precision(arguments.mixlist)
    model, files = onnx_import.load(arguments.model)
    shapes = onnx_import.input_sizes(model, given)
    if static:
        shapes = onnx_import.with_batch_of_one(shapes)
    module = onnx_import.convert(model, shapes, arguments.softmax_axis)
    if arguments.mixlist is not None:
        files.append(Path(arguments.mixlist).expanduser())
    return mixed(module) if mixed else module, files
