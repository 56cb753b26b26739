"""softmax, log_softmax, sigmoid and cross_entropy for PyTorch, which behave as its own do.

That covers both modes of autograd, `torch.func`, `torch.compile`, autocast and CUDA graphs.
"""

from .support.errors import import_optional

import_optional("torch", "torch", "tvm_softmax.torch")
import torch  # noqa: E402
from torch import Tensor  # noqa: E402
from torch.overrides import (  # noqa: E402
    handle_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

from .api import torch_loss  # noqa: E402
from .api.torch_ops import LOG_SOFTMAX, SIGMOID, SOFTMAX, Operator  # noqa: E402

__all__ = ["cross_entropy", "log_softmax", "sigmoid", "softmax"]


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")


def _is_overridden(x: Tensor) -> bool:
    """By a subclass, a mode or torch.fx. The compiler is left to find the op by itself."""
    if not torch.compiler.is_compiling() and has_torch_function_unary(x):
        return True
    _require_tensor("x", x)
    return False


def _along(operator: Operator, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        # As PyTorch's own do under CUDA autocast, except that the kernel does the widening.
        widen = x.dtype.itemsize == 2 and x.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.float32 if widen else x.dtype
    elif not x.is_floating_point() or dtype.itemsize <= x.dtype.itemsize:
        x = x.to(dtype)
    return operator.apply(x, dim, dtype)


def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.softmax`."""
    if _is_overridden(x):
        return handle_torch_function(softmax, (x,), x, dim, dtype)
    return _along(SOFTMAX, x, dim, dtype)


def log_softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.log_softmax`."""
    if _is_overridden(x):
        return handle_torch_function(log_softmax, (x,), x, dim, dtype)
    return _along(LOG_SOFTMAX, x, dim, dtype)


def sigmoid(x: Tensor) -> Tensor:
    """As `torch.sigmoid`."""
    if _is_overridden(x):
        return handle_torch_function(sigmoid, (x,), x)
    if not (x.is_floating_point() or x.is_complex()):
        x = x.to(torch.get_default_dtype())
    return SIGMOID.apply(x, None, x.dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    resize: bool = False,
    align_corners: bool = False,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`, with the same bits on every run.

    `resize` first resizes `input` linearly to the size of `target`, as `F.interpolate` does, and
    stores neither the result nor its gradient. A label that is no class gives NaN for its row.
    """
    if not torch.compiler.is_compiling() and has_torch_function_variadic(input, target, weight):
        given = (
            input,
            target,
            weight,
            size_average,
            ignore_index,
            reduce,
            reduction,
            label_smoothing,
        )
        return handle_torch_function(
            cross_entropy, given[:3], *given, resize=resize, align_corners=align_corners
        )
    _require_tensor("input", input)
    _require_tensor("target", target)
    if weight is not None:
        _require_tensor("weight", weight)
    if resize not in (True, False):
        raise TypeError(f"resize must be True or False, not {resize!r}: the size is the target's")
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    device = input.device.type
    widen = input.dtype.itemsize == 2 and device != "meta" and torch.is_autocast_enabled(device)
    options = torch_loss.Options(
        ignore_index,
        reduction,
        float(label_smoothing),
        bool(align_corners),
        torch.float32 if widen else input.dtype,
    )
    return torch_loss.cross_entropy(input, target, weight, resize, options)
