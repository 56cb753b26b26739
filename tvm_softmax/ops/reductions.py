"""Operators with one result for each row."""

from __future__ import annotations

import math
from typing import Any

from ..workload.layouts import any_axes
from .stages import Axis, Rows, Tensor, known, tensor


def _rows(name: str, x: Tensor, axis: Axis | None, out_dtype: Any = None) -> Rows:
    return Rows(name, {"x": x}, any_axes(axis, len(tensor("x", x).shape)), out_dtype)


def reduce_sum(
    x: Tensor, axis: Axis | None = None, *, keepdims: bool = False, out_dtype: Any = None
) -> Tensor:
    rows = _rows("reduce_sum", x, axis, out_dtype)
    return rows.each_row(rows.sum(rows.at("x", x)), keepdims)


def reduce_mean(
    x: Tensor, axis: Axis | None = None, *, keepdims: bool = False, out_dtype: Any = None
) -> Tensor:
    rows = _rows("reduce_mean", x, axis, out_dtype)
    total = rows.sum(rows.at("x", x))
    if 0 in known(
        [rows.shape[dim] for dim in rows.axes]
    ):  # TVM refuses a constant division by zero.
        return rows.each_row(lambda i: total(i) * rows.number(math.nan), keepdims)
    return rows.each_row(lambda i: total(i) / rows.length, keepdims)
