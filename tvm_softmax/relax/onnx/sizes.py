"""Keeps the arithmetic that exporters write for symbolic sizes known when the model is compiled."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax, tirx

from ...workload.layouts import LARGEST_TENSOR
from .values import numbers


def _is_size(value: Any) -> bool:
    return bool(tvm.ir.is_prim_expr(value)) and str(value.ty) == "int64"


def as_shape(size: Any, shape: Any) -> Any:
    """A Reshape of one size into a list of one, which TVM refuses. None for any other."""
    if not _is_size(size) or numbers("shape", shape) not in ([-1], [1]):
        return None
    return relax.ShapeExpr([size])


def rounded_down(value: Any) -> Any:
    """ONNX's Div rounds towards zero, and a convolution's size rounds down. TVM cannot tell that
    the two sizes are equal unless they are written alike."""
    if not _is_size(value) or not isinstance(value, tirx.Div):
        return value
    analyzer = tvm.sym.Analyzer()
    for size in tirx.analysis.undefined_vars(value):
        analyzer.bind(size, tvm.ir.Range(*(tirx.const(n, "int64") for n in (1, LARGEST_TENSOR))))
    is_positive = analyzer.can_prove(value.a >= 0) and analyzer.can_prove(value.b > 0)
    return tirx.floordiv(value.a, value.b) if is_positive else value
