"""What a converter must know of a node's inputs as the model is built. Errors name the input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from ...ops.stages import Expr


def shape_of(x: Any) -> list[Expr]:
    if not isinstance(x.ty.shape, relax.ShapeExpr):
        raise ValueError("the shape of its input depends on data")
    return list(x.ty.shape.values)


def numbers(name: str, value: Any, count: int | None = None) -> list[Any]:
    """An attribute's or an input's numbers and symbolic sizes. An empty one counts as left out."""
    if value is None or isinstance(value, tuple):
        found = list(value or ())
    elif isinstance(value, tvm.ir.GenericConst):
        found = value.value.numpy().ravel().tolist()
    elif isinstance(value, relax.ShapeExpr):
        found = [n.value if isinstance(n, tirx.IntImm) else n for n in value.values]
    elif isinstance(value.ty, relax.TensorType) and any(n == 0 for n in shape_of(value)):
        found = []
    else:
        raise ValueError(f"{name} must be known when the model is compiled, not only as it runs")
    if found and count not in (None, len(found)):
        raise ValueError(f"{name} must have {count} values, not {len(found)}")
    return found


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis % rank for axis in axes if -rank <= axis < rank]
    if len(set(found)) != len(axes):
        raise ValueError(f"axes {list(axes)} are repeated or out of range for a rank of {rank}")
    return found
