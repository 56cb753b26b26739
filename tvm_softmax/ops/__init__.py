"""TE definitions, for your own graphs: the eager functions' mathematics on `te.Tensor`s.

They work on TVM 0.27 and 0.19, and compute 16-bit inputs in float32.
"""

from . import compat  # noqa: F401  (loads CUDA's runtime ahead of TVM)
from .definitions import (
    elementwise,
    log_softmax,
    log_softmax_backward,
    logsumexp,
    reduce_mean,
    reduce_sum,
    sigmoid,
    sigmoid_backward,
    softmax,
    softmax_backward,
)

__all__ = [
    "elementwise",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "reduce_mean",
    "reduce_sum",
    "sigmoid",
    "sigmoid_backward",
    "softmax",
    "softmax_backward",
]
