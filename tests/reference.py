"""What each built-in operator should give, written apart from its definition, and how far off a
result may be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np


class Op(NamedTuple):
    kind: str
    inputs: tuple[str, ...] = ("x",)
    options: tuple[str, ...] = ()


OPS = {
    **dict.fromkeys(("softmax", "log_softmax"), Op("normalize", options=("scale", "bias", "mask"))),
    **dict.fromkeys(("softmax_backward", "log_softmax_backward"), Op("normalize", ("y", "dy"))),
    **dict.fromkeys(("logsumexp", "reduce_sum", "reduce_mean"), Op("reduce")),
    **dict.fromkeys(("reduce_max", "reduce_min", "argmax", "argmin"), Op("reduce")),
    **dict.fromkeys(("layer_norm", "rms_norm"), Op("normalize")),
    "sigmoid": Op("map"),
    "sigmoid_backward": Op("map", ("y", "dy")),
}
_RELATIVE_ERROR = {False: 2e-5, True: 1e-12}
_MAY_BE_ZERO = 1e-30


def _logits(inputs: Mapping[str, Any], compute_dtype: str) -> Any:
    scale, bias = (
        np.asarray(inputs.get(name, unset)) for name, unset in (("scale", 1), ("bias", 0))
    )
    if "scale" not in inputs and "bias" not in inputs:
        return np.asarray(inputs["x"], np.float64)
    # Wide enough that only the sum is rounded, as in an fma.
    wide: Any = np.longdouble if compute_dtype == "float64" else np.float64
    x, scale, bias = (a.astype(compute_dtype).astype(wide) for a in (inputs["x"], scale, bias))
    return (x * scale + bias).astype(compute_dtype).astype(np.float64)


def _softmax_family(op: str, x: Any, mask: Any, axis: Any) -> Any:
    if mask is not None:
        mask = np.broadcast_to(mask, x.shape)
        x = np.where(mask, x, -np.inf)
    peak = np.max(x, axis, keepdims=True, initial=-np.inf)
    if op == "logsumexp":
        peak = np.where(np.isfinite(peak), peak, 0)
        return peak + np.log(np.exp(x - peak).sum(axis, keepdims=True))
    weights = np.exp(x - peak)
    total = weights.sum(axis, keepdims=True)
    result = weights / total if op == "softmax" else x - peak - np.log(total)
    if mask is None:
        return result
    return np.where(mask.any(axis, keepdims=True), result, 0 if op == "softmax" else -np.inf)


def _one(axis: Any) -> Any:
    return axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis


def norm(
    x: Any, axis: Any, weight: Any = 1, bias: Any = 0, eps: float = 1e-5, centred: bool = True
):
    """The exact result, and the size that its error is relative to."""
    x, weight, bias = (np.asarray(each).astype(np.float64) for each in (x, weight, bias))
    deviation = x - x.mean(axis, keepdims=True) if centred else x
    standard = deviation / np.sqrt(np.mean(deviation**2, axis, keepdims=True) + eps)
    return standard * weight + bias, abs(weight) * np.maximum(1, abs(standard)) + abs(bias)


def expected(
    op: str, inputs: Mapping[str, Any], axis: Any = -1, compute_dtype: str = "float32"
) -> tuple[Any, Any]:
    """The exact result, with reduced axes kept, and the size that its error is relative to."""
    own = [np.asarray(inputs[name]).astype(np.float64) for name in OPS[op].inputs]
    with np.errstate(all="ignore"):
        if op in ("softmax", "log_softmax", "logsumexp"):
            result = _softmax_family(op, _logits(inputs, compute_dtype), inputs.get("mask"), axis)
            return result, abs(result) if op == "softmax" else np.maximum(1, abs(result))
        if op.endswith("norm"):
            return norm(own[0], axis, centred=op == "layer_norm")
        if op.endswith(("max", "min")):
            return getattr(np, op.removeprefix("reduce_"))(own[0], _one(axis), keepdims=True), 0
        if OPS[op].kind == "map":
            result = (
                1 / (1 + np.exp(-own[0])) if op == "sigmoid" else (1 - own[0]) * own[0] * own[1]
            )
            return result, abs(result)

        def total(values: Any) -> Any:
            return np.sum(values, axis, keepdims=True)

        if OPS[op].kind == "reduce":
            count = total(np.ones_like(own[0])) if op == "reduce_mean" else 1
            return total(own[0]) / count, total(abs(own[0])) / count
        y, dy = np.broadcast_arrays(*own)
        if op == "softmax_backward":
            return y * (dy - total(y * dy)), abs(y) * (abs(dy) + total(abs(y * dy)))
        return dy - np.exp(y) * total(dy), abs(dy) + np.exp(y) * total(abs(dy))


def error_ratio(result: Any, exact: Any, size: Any) -> float:
    """The worst element's error over what is promised: at most 1 if `result` is right."""
    if not np.any(size):
        is_same = np.array_equal(result.astype(float).ravel(), np.ravel(exact), equal_nan=True)
        return 0 if is_same else np.inf
    info = ml_dtypes.finfo(result.dtype)
    is_double = result.dtype == np.float64
    got = result.astype(np.float64)
    exact, size = np.reshape(exact, got.shape), np.reshape(size, got.shape)
    with np.errstate(all="ignore"):
        allowed = _RELATIVE_ERROR[is_double] * size
        if result.itemsize == 2:
            binade = np.exp2(np.floor(np.log2(np.maximum(abs(exact), float(info.tiny)))))
            allowed = allowed + binade * float(info.eps)
        allowed = allowed + np.where(exact == 0, 0, 2 * float(info.smallest_subnormal))
        right = (got == exact) | (np.isnan(got) & np.isnan(exact))
        right |= (
            np.isinf(got) & (np.sign(got) * exact + allowed >= float(info.max)) & np.isfinite(exact)
        )
        if not is_double:
            right |= (got == 0) & (abs(exact) < _MAY_BE_ZERO)
        ratios = np.where(right, 0, abs(got - exact) / allowed)
    return float(np.max(np.where(np.isnan(ratios), np.inf, ratios), initial=0))


def check(op: str, inputs: Mapping[str, Any], result: Any, axis: Any = -1) -> float:
    """`error_ratio` of `result` as the value of `op` on NumPy `inputs`."""
    dtypes = [result.dtype, *(np.asarray(inputs[name]).dtype for name in OPS[op].inputs)]
    compute_dtype = "float64" if np.dtype("float64") in dtypes else "float32"
    return error_ratio(result, *expected(op, inputs, axis, compute_dtype))
