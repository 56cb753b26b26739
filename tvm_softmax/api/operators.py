"""The built-in operators by name. Their functions' signatures say what each one takes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ..workload.layouts import NUMBER, Layout, any_axes, axis_tuple, dense
from ..workload.sizes import Size
from ..workload.workload import Workload
from . import functions
from .definitions import BuiltIn

NAMED_OPS = tuple(functions.DEFINITIONS)
# The options that are arrays, or numbers that a kernel gets at run time.
OPERANDS = ("scale", "bias", "mask")


def definition_of(op: str) -> BuiltIn:
    return functions.DEFINITIONS[op]


@cache
def options_of(op: str) -> Mapping[str, Any]:
    """With their defaults."""
    parameters = inspect.signature(getattr(functions, op)).parameters.values()
    return {p.name: p.default for p in parameters if p.name not in ("out", *definition_of(op).own)}


def inputs_of(op: str, shape: tuple[Size, ...], dtype: str, **operands: Any) -> dict[str, Layout]:
    """Dense inputs. Each of `operands` is a shape, `NUMBER`, or None to leave it out."""
    inputs = {name: dense(shape, dtype) for name in definition_of(op).own}
    for name in OPERANDS:
        if (given := operands.get(name)) is None:
            continue
        if name not in options_of(op):
            raise ValueError(f"{op} has no {name}")
        inputs[name] = (
            given if given is NUMBER else dense(given, "bool" if name == "mask" else dtype)
        )
    return inputs


def describe(
    op: str,
    inputs: Mapping[str, Layout],
    axis: Any = None,
    out: Layout | None = None,
    **options: Any,
) -> tuple[Workload, Layout]:
    """The workload of a call, and the layout of its result. A map ignores `axis`."""
    options = {name: value for name, value in options.items() if value}
    if unknown := options.keys() - options_of(op).keys():
        raise ValueError(f"{op} has no {min(unknown)}")
    if "axis" in options_of(op):
        options["axis"] = None if axis is None else axis_tuple(axis)
    workload, (result,), _ = definition_of(op).describe(
        inputs, tuple(options.items()), [out] if out else []
    )
    shape = next(iter(inputs.values())).shape
    return replace(workload, origin=(shape, any_axes(options.get("axis", ()), len(shape)))), result
