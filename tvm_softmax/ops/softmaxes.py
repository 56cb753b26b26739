"""Softmax, its relatives and their gradients.

Ansor keys its records by the text of these graphs, so reordering their arithmetic orphans records.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import te

from ..graph.layouts import Axes, adjacent_axes, any_axes
from ..support.dtypes import DType
from .compat import Expr, Tensor, fma, tir
from .resizing import NewSizes, resized_after
from .stages import Broadcast, Point, Rows, tensor


class Exponentials:
    """The maximum of `x * scale + bias`, then the sum of exp(logit - maximum)."""

    def __init__(self, rows: Rows, x: Tensor, finite: bool = False, **options: Any) -> None:
        self._rows, self._finite = rows, finite
        given = {"x": x} | {name: each for name, each in options.items() if each is not None}
        self._inputs = {name: rows.at(name, each) for name, each in given.items()}
        self._peak = rows.max(self._bound, may_skip_nan=True)  # The sum then finds it.
        self.total = rows.sum(lambda i: te.exp(self.shifted(i)))

    def _logit(self, i: Point) -> Expr:
        rows, inputs = self._rows, {name: value(i) for name, value in self._inputs.items()}
        if "scale" in inputs:
            bias = inputs.get("bias", rows.number(0))
            return fma(inputs["x"], inputs["scale"], bias, rows.dtype)
        return inputs["x"] + inputs["bias"] if "bias" in inputs else inputs["x"]

    def _masked(self, i: Point, value: Expr) -> Expr:
        if "mask" not in self._inputs:
            return value
        return tir.Select(self._inputs["mask"](i), value, self._rows.number(-math.inf))

    def _bound(self, i: Point) -> Expr:
        # The maximum is then -inf only where the mask excludes the whole row.
        logit = self._logit(i)
        return self._masked(
            i, te.max(logit, self._rows.largest(-1)) if "mask" in self._inputs else logit
        )

    def shift(self, i: Point) -> Expr:
        """The maximum, kept above -inf so that a stretch of -inf sums to 0 and not to NaN."""
        shift = te.max(self._peak(i), self._rows.largest(-1))
        return te.min(shift, self._rows.largest(1)) if self._finite else shift

    def shifted(self, i: Point) -> Expr:
        return self._masked(i, self._logit(i)) - self.shift(i)

    def unless_excluded(self, i: Point, value: Expr) -> Expr:
        if "mask" not in self._inputs:
            return value
        return tir.Select(self._peak(i) < self._rows.largest(-1), self._rows.number(0), value)


def _rows(name: str, axis: Axes, out_dtype: DType = None, **own: Tensor) -> Rows:
    rank = len(tensor(*next(iter(own.items()))).shape)
    return Rows(name, own, adjacent_axes(axis, rank), out_dtype)


def softmax(
    x: Tensor,
    axis: Axes = -1,
    *,
    scale: Broadcast = None,
    bias: Broadcast = None,
    mask: Tensor | None = None,
    size: NewSizes = None,
    align_corners: bool = False,
    out_dtype: DType = None,
) -> Tensor:
    """The softmax of `x * scale + bias`. This is `ts.softmax` for TE tensors."""
    x = resized_after(x, axis, size, align_corners)
    rows = _rows("softmax", axis, out_dtype, x=x)
    e = Exponentials(rows, x, scale=scale, bias=bias, mask=mask)
    return rows.each_element(
        lambda i: te.exp(e.shifted(i)) * e.unless_excluded(i, rows.number(1) / e.total(i))
    )


def log_softmax(
    x: Tensor,
    axis: Axes = -1,
    *,
    scale: Broadcast = None,
    bias: Broadcast = None,
    mask: Tensor | None = None,
    size: NewSizes = None,
    align_corners: bool = False,
    out_dtype: DType = None,
) -> Tensor:
    """The logarithm of `softmax`. This is `ts.log_softmax` for TE tensors."""
    x = resized_after(x, axis, size, align_corners)
    rows = _rows("log_softmax", axis, out_dtype, x=x)
    e = Exponentials(rows, x, scale=scale, bias=bias, mask=mask)
    # Two subtractions: a large maximum would swallow the logarithm in their sum.
    return rows.each_element(lambda i: e.shifted(i) - e.unless_excluded(i, te.log(e.total(i))))


def fine_log_softmax(x: Tensor, axis: int) -> Tensor:
    """Keeps a result near 0, which the maximum's own 1 swallows in a sum."""
    rows = _rows("log_softmax", axis, x=x)
    e, zero = Exponentials(rows, x), rows.number(0)
    rest = rows.sum(lambda i: tir.Select(e.shifted(i) < zero, te.exp(e.shifted(i)), zero))

    def value(i: Point) -> Expr:
        # There log1p's series needs three terms. A tie, NaN or 0 is not near 1.
        is_near = te.abs(e.total(i) - 1) < rows.number(np.finfo(rows.dtype).eps.item() ** 0.25)
        series = rest(i) * (1 + rest(i) * (rest(i) * rows.number(1 / 3) - 0.5))
        return e.shifted(i) - tir.Select(is_near, series, te.log(e.total(i)))

    return rows.each_element(value)


def logsumexp(x: Tensor, axis: Axes | None = -1, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. This is `ts.logsumexp` for TE tensors."""
    rows = Rows("logsumexp", {"x": x}, any_axes(axis, len(tensor("x", x).shape)))
    # With a finite shift, the sum of a row with +inf is +inf and not NaN.
    e = Exponentials(rows, x, finite=True)
    return rows.each_row(lambda i: e.shift(i) + te.log(e.total(i)), keepdims)


def softmax_backward(y: Tensor, dy: Tensor, axis: Axes = -1) -> Tensor:
    """y * (dy - sum(y * dy)). This is `ts.softmax_backward` for TE tensors."""
    rows = _rows("softmax_backward", axis, y=y, dy=dy)
    y, dy = rows.at("y", y), rows.at("dy", dy)
    total = rows.sum(lambda i: y(i) * dy(i))
    return rows.each_element(lambda i: y(i) * (dy(i) - total(i)))


def log_softmax_backward(y: Tensor, dy: Tensor, axis: Axes = -1) -> Tensor:
    """dy - exp(y) * sum(dy). This is `ts.log_softmax_backward` for TE tensors."""
    rows = _rows("log_softmax_backward", axis, y=y, dy=dy)
    y, dy = rows.at("y", y), rows.at("dy", dy)
    total = rows.sum(dy)

    def gradient(i: Point) -> Expr:
        # As a square: a probability that the fast exp flushes to 0 can still meet a large sum.
        root = te.exp(y(i) * rows.number(0.5))
        return dy(i) - root * total(i) * root

    return rows.each_element(gradient)
