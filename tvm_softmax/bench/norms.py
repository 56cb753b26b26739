"""Norms, maximum and argmax over axis 1, in each library's words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .case import Operator

EPS = 1e-5


class RowNorm(Operator):
    """The libraries normalise the last axis, so `torch` moves axis 1 there and back."""

    def spelling(self, library: str) -> Callable[..., Any] | None:
        is_last = len(self.case.shape) == 2
        return super().spelling(library) if is_last or library in ("torch", "relax") else None


class LayerNorm(RowNorm):
    name, parameters = "layer_norm", ("weight", "bias")

    def torch(self, torch: Any, x: Any, weight: Any, bias: Any) -> Any:
        y = torch.nn.functional.layer_norm(x.movedim(1, -1), weight.shape, weight, bias, EPS)
        return y.movedim(-1, 1).contiguous()

    def relax(self, op: Any, x: Any, weight: Any, bias: Any) -> Any:
        return op.nn.layer_norm(x, weight, bias, [1], EPS)

    def liger(self, ops: Any, x: Any, weight: Any, bias: Any) -> Any:
        return ops.LigerLayerNormFunction.apply(x, weight, bias, EPS)

    def flaggems(self, gems: Any, x: Any, weight: Any, bias: Any) -> Any:
        return gems.layer_norm(x, weight.shape, weight, bias, EPS)[0]


class RmsNorm(RowNorm):
    name, parameters = "rms_norm", ("weight",)

    def torch(self, torch: Any, x: Any, weight: Any) -> Any:
        y = torch.nn.functional.rms_norm(x.movedim(1, -1), weight.shape, weight, EPS)
        return y.movedim(-1, 1).contiguous()

    def relax(self, op: Any, x: Any, weight: Any) -> Any:
        return op.nn.rms_norm(x, weight, [1], EPS)

    def liger(self, ops: Any, x: Any, weight: Any) -> Any:
        return ops.LigerRMSNormFunction.apply(x, weight, EPS)

    def flaggems(self, gems: Any, x: Any, weight: Any) -> Any:
        return gems.rms_norm(x, weight.shape, weight, EPS)


class GroupNorm(Operator):
    """Liger's and FlagGems's are left out. They give 128 threads a tile of up to 65,536
    elements, or the whole group, and compiling that would hold up the run."""

    name, parameters = "group_norm", ("weight", "bias")

    def torch(self, torch: Any, x: Any, weight: Any, bias: Any) -> Any:
        return torch.nn.functional.group_norm(x, self.case.groups, weight, bias, EPS)

    def relax(self, op: Any, x: Any, weight: Any, bias: Any) -> Any:
        """Relax has no strides, so `x` has its axes in the order of memory."""
        others = list(range(1, len(self.case.shape)))
        channel = others.pop(-1 if self.case.channels_last else 0)
        return op.nn.group_norm(x, weight, bias, self.case.groups, channel, others, EPS)


class Max(Operator):
    name, takes_out = "reduce_max", True

    def torch(self, torch: Any, x: Any, **out: Any) -> Any:
        return torch.amax(x, 1, **out)

    def relax(self, op: Any, x: Any) -> Any:
        return op.max(x, 1)

    def flaggems(self, gems: Any, x: Any) -> Any:
        return gems.amax(x, [1])


class Argmax(Operator):
    name, takes_out = "argmax", True

    def torch(self, torch: Any, x: Any, **out: Any) -> Any:
        return torch.argmax(x, 1, **out)

    def relax(self, op: Any, x: Any) -> Any:
        return op.argmax(x, 1)

    def flaggems(self, gems: Any, x: Any) -> Any:
        return gems.argmax(x, 1)
