"""TE definitions, which are all the mathematics that the package has. Use them in your own graphs.

They work on TVM 0.27 and 0.19, and compute 16-bit inputs in float32.
"""

from . import compat  # noqa: F401  (loads CUDA's runtime ahead of TVM)
from .maps import elementwise, sigmoid, sigmoid_backward
from .reductions import reduce_mean, reduce_sum
from .softmaxes import log_softmax, log_softmax_backward, logsumexp, softmax, softmax_backward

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
