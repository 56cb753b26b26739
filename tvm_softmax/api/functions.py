"""The eager functions. Arrays are torch, CuPy, JAX, TVM, NumPy, or anything else with DLPack."""

from __future__ import annotations

from typing import Any

from ..runtime.calls import call
from ..support.dtypes import parse_dtype

Array = Any
Axis = int | tuple[int, ...]


def _out_dtype(dtype: Any) -> str | None:
    return None if dtype is None else parse_dtype(dtype, "out_dtype")


def _logit_inputs(x: Array, scale: Any, bias: Any, mask: Any) -> dict[str, Any]:
    inputs = {"x": x}
    for name, value in ("scale", scale), ("bias", bias), ("mask", mask):
        if value is not None:
            inputs[name] = value
    return inputs


def softmax(
    x: Array,
    axis: Axis = -1,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    mask: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """The softmax of `x * scale + bias` over one axis, or over adjacent axes taken as one.

    `scale`, `bias` and `mask` broadcast to `x`. `mask` is True where an element takes part, and a
    row that it excludes wholly gives zeros. `out` may be `x`.

    >>> softmax(np.zeros((2, 2), "float32"), mask=np.array([[True, True], [True, False]])).tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    inputs = _logit_inputs(x, scale, bias, mask)
    return call("softmax", inputs, axis, out_dtype=_out_dtype(out_dtype), out=out)


def log_softmax(
    x: Array,
    axis: Axis = -1,
    *,
    scale: Array | float | None = None,
    bias: Array | float | None = None,
    mask: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """The logarithm of `softmax`, which keeps probabilities too small for softmax itself.

    >>> log_softmax(np.array([0, -200], "float32")).tolist()
    [0.0, -200.0]
    """
    inputs = _logit_inputs(x, scale, bias, mask)
    return call("log_softmax", inputs, axis, out_dtype=_out_dtype(out_dtype), out=out)


def logsumexp(x: Array, axis: Axis | None = -1, *, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) over any set of axes, without overflow."""
    return call("logsumexp", {"x": x}, axis, bool(keepdims))


def softmax_backward(y: Array, dy: Array, axis: Axis = -1, *, out: Array | None = None) -> Array:
    """The gradient of softmax's input, from its result `y` and that result's gradient `dy`."""
    return call("softmax_backward", {"y": y, "dy": dy}, axis, out=out)


def log_softmax_backward(
    y: Array, dy: Array, axis: Axis = -1, *, out: Array | None = None
) -> Array:
    """The gradient of log_softmax's input, from its result `y` and that result's gradient `dy`."""
    return call("log_softmax_backward", {"y": y, "dy": dy}, axis, out=out)


def reduce_sum(
    x: Array, axis: Axis | None = None, *, keepdims: bool = False, out_dtype: Any = None
) -> Array:
    """The sum over any set of axes, accumulated in float32 or wider, in a fixed order.

    >>> float(reduce_sum(np.ones(4096, "float16")))
    4096.0
    """
    return call("reduce_sum", {"x": x}, axis, bool(keepdims), _out_dtype(out_dtype))


def reduce_mean(
    x: Array, axis: Axis | None = None, *, keepdims: bool = False, out_dtype: Any = None
) -> Array:
    """As `reduce_sum`, divided by the number of elements before the result is rounded."""
    return call("reduce_mean", {"x": x}, axis, bool(keepdims), _out_dtype(out_dtype))


def sigmoid(x: Array, *, out: Array | None = None) -> Array:
    """1 / (1 + exp(-x))."""
    return call("sigmoid", {"x": x}, out=out)


def sigmoid_backward(y: Array, dy: Array, *, out: Array | None = None) -> Array:
    """(1 - y) * y * dy: the gradient of sigmoid's input, from its result `y`. `out` may be `y`."""
    return call("sigmoid_backward", {"y": y, "dy": dy}, out=out)
