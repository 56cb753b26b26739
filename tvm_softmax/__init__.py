"""Softmax, maps and any row-wise TE graph for TVM on CUDA, at the speed of a memory copy.

The names in `__all__` are the public ones, with those in the `__all__` of `ops`, `relax`, `relay`
and `torch`. Every other module is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Kernel",
    "argmax",
    "argmin",
    "build",
    "elementwise",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "rms_norm",
    "rowwise",
    "sigmoid",
    "sigmoid_backward",
    "softmax",
    "softmax_backward",
]
# The first release's module paths keep working.
importlib.import_module(".aliases", __name__)
_SUBPACKAGES = ("ops", "relax", "relay", "torch")
_MODULE_OF = {"Kernel": "kernel", "build": "building"}
_MODULE_OF |= dict.fromkeys(("elementwise", "rowwise"), "user_function")

if TYPE_CHECKING:
    from .api.building import build
    from .api.functions import (
        argmax,
        argmin,
        group_norm,
        layer_norm,
        log_softmax,
        log_softmax_backward,
        logsumexp,
        reduce_max,
        reduce_mean,
        reduce_min,
        reduce_sum,
        rms_norm,
        sigmoid,
        sigmoid_backward,
        softmax,
        softmax_backward,
    )
    from .api.kernel import Kernel
    from .api.user_function import elementwise, rowwise


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` waits for neither NumPy nor TVM.
    if name in _SUBPACKAGES:
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".api.{_MODULE_OF.get(name, 'functions')}", __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "ops", "__version__"]
