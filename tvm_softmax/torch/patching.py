"""`patch`: gives modules of one model a subclass whose forward runs our kernels.

A function stored on each module would not do: a copy that shares its dict, as `DataParallel` makes,
would run the first module's weights.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from . import functions, norms

# On any other, torch's kernels are far quicker than a copy to the GPU or than the emulator.
_DEVICES = ("cuda",)


def _takes(x: Any) -> bool:
    return norms.is_dense(x) and x.device.type in _DEVICES


def _layer_norm(self: Any, input: Tensor) -> Tensor:
    shape, rest = tuple(self.normalized_shape), (self.weight, self.bias, self.eps)
    if (y := norms.LAYER.again(input, (shape, None), *rest)) is not None:
        return y
    if not _takes(input):
        return nn.LayerNorm.forward(self, input)
    return norms.layer_norm(input, shape, *rest)


def _rms_norm(self: Any, x: Tensor) -> Tensor:
    shape, weight, eps = tuple(self.normalized_shape), self.weight, norms.rms_eps(x, self.eps)
    if (y := norms.RMS.again(x, (shape, None), weight, None, eps)) is not None:
        return y
    if not _takes(x):
        return nn.RMSNorm.forward(self, x)
    return norms.rms_norm(x, shape, weight, eps)


def _group_norm(self: Any, input: Tensor) -> Tensor:
    rest = self.num_groups, self.weight, self.bias, self.eps
    if (y := norms.GROUP.again(input, *rest)) is not None:
        return y
    if not _takes(input):
        return nn.GroupNorm.forward(self, input)
    return norms.group_norm(input, *rest)


def _instance_norm(self: Any, input: Tensor) -> Tensor:
    if self.track_running_stats or self.running_mean is not None or not _takes(input):
        return nn.InstanceNorm1d._apply_instance_norm(self, input)
    weight, bias = self.weight, self.bias
    if (y := norms.GROUP.again(input, None, weight, bias, self.eps)) is not None:
        return y
    return norms.instance_norm(input, weight=weight, bias=bias, eps=self.eps)


def _softmax(self: Any, input: Tensor) -> Tensor:
    if not _takes(input):
        return nn.Softmax.forward(self, input)
    return functions.softmax(input, self.dim)


def _log_softmax(self: Any, input: Tensor) -> Tensor:
    if not _takes(input):
        return nn.LogSoftmax.forward(self, input)
    return functions.log_softmax(input, self.dim)


def _cross_entropy(self: Any, input: Tensor, target: Tensor) -> Tensor:
    has_labels = isinstance(target, Tensor) and not target.is_floating_point()
    if not (_takes(input) and has_labels and self.reduction in ("none", "mean", "sum")):
        return nn.CrossEntropyLoss.forward(self, input, target)
    return functions.cross_entropy(
        input,
        target,
        self.weight,
        ignore_index=self.ignore_index,
        reduction=self.reduction,
        label_smoothing=self.label_smoothing,
    )


_INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_METHODS: dict[type, tuple[str, Callable[..., Tensor]]] = {
    nn.LayerNorm: ("forward", _layer_norm),
    nn.RMSNorm: ("forward", _rms_norm),
    nn.GroupNorm: ("forward", _group_norm),
    # Their forward checks the input, and gives it a batch if it has none.
    **dict.fromkeys(_INSTANCE_NORMS, ("_apply_instance_norm", _instance_norm)),
    nn.Softmax: ("forward", _softmax),
    nn.LogSoftmax: ("forward", _log_softmax),
    nn.CrossEntropyLoss: ("forward", _cross_entropy),
}


def new_module(original: type) -> nn.Module:
    """Saved models name this function, so it stays here."""
    return object.__new__(_patched(original) or original)


@cache
def _patched(original: type) -> type | None:
    base = next((each for each in _METHODS if issubclass(original, each)), None)
    if base is None:
        return None
    name, method = _METHODS[base]
    if any(getattr(original, own) is not getattr(base, own) for own in ("forward", name)):
        return None

    def reduced(self: nn.Module, _: int) -> tuple[Any, ...]:
        return new_module, (original,), self.__getstate__()

    # Under the same name, so that it prints as before and stays a leaf of torch.fx.
    body = {name: method, "__reduce_ex__": reduced, "__module__": original.__module__}
    return type(original)(original.__name__, (original,), body)


def patch(model: nn.Module) -> list[str]:
    """Makes this model's norms, softmaxes and cross-entropies run our kernels on CUDA tensors.

    It returns the names of the modules that it changed. One with a forward of its own, with running
    statistics or with a parametrization is left alone.

    Parameters, hooks and the `state_dict` stay as they were, and a copy stays patched. On the CPU
    torch's own functions run. `torch.jit.script` cannot compile a patched module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    names = []
    for name, module in model.named_modules():
        is_special = "forward" in vars(module) or nn.utils.parametrize.is_parametrized(module)
        patched = _patched(module.__class__)
        if patched and not is_special and not getattr(module, "track_running_stats", False):
            module.__class__ = patched
            names.append(name)
    return names
