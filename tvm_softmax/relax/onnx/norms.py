"""ONNX's norms. TVM's converters lack LpNormalization, weights that broadcast, and statistics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tvm_ffi
from tvm import relax
from tvm.relax import op

from ..reducing import REDUCTIONS, as_type, emit, widened
from .values import axes_of, shape_of

_EPSILON = 1e-5


def _trailing_axes(x: Any, attrs: Mapping[str, Any]) -> list[int]:
    rank = len(shape_of(x))
    return list(range(axes_of([attrs.get("axis", -1)], rank)[0], rank))


def _weighted(norm: Callable[..., Any], x: Any, axes: list[int], *weights: Any) -> Any:
    """Relax's norms take a scale, and perhaps a bias, with exactly the shape of a row."""
    row, dtype = relax.ShapeExpr(shape_of(x)[axes[0] :]), x.ty.dtype
    own, after = [], list[tuple[Any, Any]]()
    for weight, neutral, apply in zip(
        weights, (op.ones, op.zeros), (op.multiply, op.add), strict=False
    ):
        fits = weight is not None and not after and weight.ty.dtype == dtype
        fits = fits and tvm_ffi.structural_equal(weight.ty.shape, row)
        own.append(weight if fits else neutral(row, dtype))
        after += [] if fits or weight is None else [(apply, weight)]
    y = norm(x, *own)
    for apply, weight in after:
        y = apply(as_type(y, str(weight.ty.dtype)), weight)
    return y


def _layer(inputs: Any, attrs: Mapping[str, Any]) -> Any:
    x, epsilon = inputs[0], attrs.get("epsilon", _EPSILON)
    axes = _trailing_axes(x, attrs)
    y = _weighted(lambda *a: op.nn.layer_norm(*a, axes, epsilon), x, axes, inputs[1], inputs[2])
    if attrs["tvm_custom"]["num_outputs"] == 1:
        return y
    wide = as_type(x, "float32")
    variance = op.variance(wide, axes, True) + relax.const(epsilon, "float32")
    return relax.Tuple([emit(each) for each in (y, op.mean(wide, axes, True), op.rsqrt(variance))])


def _rms(inputs: Any, attrs: Mapping[str, Any]) -> Any:
    axes, epsilon = _trailing_axes(inputs[0], attrs), attrs.get("epsilon", _EPSILON)
    return _weighted(lambda *a: op.nn.rms_norm(*a, axes, epsilon), inputs[0], axes, inputs[1])


def _instance(inputs: Any, attrs: Mapping[str, Any]) -> Any:
    axes = list(range(2, len(shape_of(inputs[0]))))
    return op.nn.instance_norm(*inputs[:3], 1, axes, attrs.get("epsilon", _EPSILON))


def _lp(inputs: Any, attrs: Mapping[str, Any]) -> Any:
    if (order := attrs.get("p", 2)) not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {order}")

    def normalized(x: Any, *how: Any) -> Any:
        norm, zero = emit(REDUCTIONS[f"ReduceL{order}"](x, *how)), relax.const(0, x.ty.dtype)
        return op.where(op.equal(norm, zero), zero, x / norm)

    axes = axes_of([attrs.get("axis", -1)], len(shape_of(inputs[0])))
    return widened(normalized)(inputs[0], axes, True)


NORMS = {
    "LayerNormalization": _layer,
    "RMSNormalization": _rms,
    "InstanceNormalization": _instance,
    "LpNormalization": _lp,
}
