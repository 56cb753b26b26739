"""The norms of `torch.nn.functional`. A call that our kernels do not take goes to torch's own
function, which computes it or says what is wrong with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..api.definitions import BuiltIn
from .autograd import apply, define, repeated
from .dispatching import is_widened_by_autocast
from .operations import Arguments, How, Operation, Tensors, chosen, spread

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_WIDENS_RMS_NORM = is_widened_by_autocast("rms_norm")
_HAS_WIDE_EPS = torch.__version__ >= "2.7"


def _key_and_tensors(
    x: Tensor, asked: Hashable, weight: Any, bias: Any, eps: float
) -> tuple[Hashable, list[Tensor]]:
    key = asked, weight is None, bias is None, eps, torch.is_autocast_enabled("cuda")
    return key, [each for each in (x, weight, bias) if each is not None]


class _Norm(Operation):
    """`How` has whether there are a weight and a bias, then the axes or the groups; and eps."""

    def __init__(self, name: str) -> None:
        super().__init__(name, BuiltIn(f"norms.{name}", ["x"]), define(name))

    def of(
        self,
        x: Tensor,
        asked: Hashable,
        setting: Sequence[int],
        weight: Any,
        bias: Any,
        eps: float,
        widens: bool,
    ) -> Tensor:
        """`setting`, `widens` and the caller's checks follow from the tensors and from `asked`."""
        # As torch's own do under CUDA's autocast, except that the kernel does the widening.
        widens = (
            widens and x.dtype.itemsize == 2 and x.is_cuda and torch.is_autocast_enabled("cuda")
        )
        has = int(weight is not None), int(bias is not None)
        how = How((*has, *setting), (float(eps),), torch.float32 if widens else x.dtype)
        key, tensors = _key_and_tensors(x, asked, weight, bias, eps)
        # A fake tensor's sizes, which may have been asked for, cannot be in a key.
        return apply(self, how, *tensors, key=key if type(x) is Tensor else None)[0]

    def again(self, x: Any, asked: Hashable, weight: Any, bias: Any, eps: Any) -> Tensor | None:
        """What `of` gave for such tensors, if `native` can repeat it. Between a model's other
        layers the host's caches are cold, and the checks would outlast torch's whole norm."""
        if type(x) is not Tensor or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return None
        key, tensors = _key_and_tensors(x, asked, weight, bias, eps)
        results = not has_torch_function(tensors) and repeated(self, key, tensors)
        return results[0] if results else None

    def arguments(self, how: How, tensors: Tensors) -> Arguments:
        names, setting = ["x", *chosen(["weight", "bias"], how.integers)], how.integers[2:]
        options: Any = {"groups": setting[0]} if self is GROUP else {"axis": setting}
        return dict(zip(names, tensors, strict=True)), options | {"eps": how.numbers[0]}

    def results(self, how: How, tensors: Tensors) -> list[Tensor]:
        return [torch.empty_like(tensors[0], dtype=how.dtype)]

    def formula(self, how: How, tensors: Tensors) -> list[Tensor]:
        """Spelled out: some second derivatives of torch's own layer norm are wrong."""
        x, axes, (eps,) = tensors[0], how.integers[2:], how.numbers
        y, dims = x.to(torch.promote_types(x.dtype, torch.float32)), axes
        if self is UNIT:
            return [F.normalize(y, 2, axes, eps).to(how.dtype)]
        if self is GROUP:
            y, axes, dims = y.reshape(x.shape[0], axes[0], -1), (2,), (1,)
        y = y if self is RMS else y - y.mean(axes, True)
        y = (y * torch.rsqrt((y * y).mean(axes, True) + eps)).reshape(x.shape)
        shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
        for join, each in zip(
            chosen([torch.mul, torch.add], how.integers), tensors[1:], strict=True
        ):
            y = join(y, each.reshape(shape))
        return [y.to(how.dtype)]

    def exported(self, how: How, tensors: Tensors) -> list[Tensor]:
        if self in (RMS, UNIT) or any(x.dtype != how.dtype for x in tensors):
            return self.formula(how, tensors)
        rest = *spread(tensors[1:], how.integers[:2]), *how.numbers
        if self is GROUP:
            return [torch.group_norm(tensors[0].contiguous(), how.integers[2], *rest)]
        return [_moved(F.layer_norm, tensors[0], how.integers[2:], *rest)]


def _moved(norm: Callable[..., Tensor], x: Tensor, axes: Sequence[int], *rest: Any) -> Tensor:
    last = tuple(range(x.dim() - len(axes), x.dim()))
    if tuple(axes) == last:
        return norm(x, x.shape[last[0] :], *rest)
    return _moved(norm, x.movedim(axes, last), last, *rest).movedim(last, axes)


LAYER, RMS, GROUP, UNIT = map(_Norm, ("layer_norm", "rms_norm", "group_norm", "normalize"))


def _overridable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """By a subclass, a mode or torch.fx."""

    @functools.wraps(function)
    def public(*arguments: Any, **keywords: Any) -> Tensor:
        every = (*arguments, *keywords.values())
        if not torch.compiler.is_compiling() and has_torch_function(every):
            return handle_torch_function(public, every, *arguments, **keywords)
        return function(*arguments, **keywords)

    return public


def is_dense(x: Any) -> bool:
    is_float = isinstance(x, Tensor) and x.dtype in _FLOATS
    return is_float and x.layout == torch.strided and not x.is_nested


def _takes(x: Any, least_rank: int, eps: Any) -> bool:
    is_here = is_dense(x) and (x.is_cuda or x.is_cpu) and x.dim() >= least_rank and x.numel() > 0
    return is_here and isinstance(eps, (float, int)) and eps >= 0


def _fit(x: Tensor, shape: Sequence[int], *parameters: Any) -> bool:
    for each in parameters:
        if each is not None and not (
            is_dense(each) and each.shape == shape and each.device == x.device
        ):
            return False
    return True


def _along(
    norm: _Norm, x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any, dim: int | None
) -> Tensor | None:
    """None if our kernels do not take it."""
    if not isinstance(shape, (tuple, list)) or not shape or not _takes(x, len(shape), eps):
        return None
    rank, shape = x.dim(), tuple(shape)
    first = rank - len(shape) if dim is None else dim + rank if dim < 0 else dim
    if x.shape[first : first + len(shape)] != shape or not _fit(x, shape, weight, bias):
        return None
    x = x.contiguous() if dim is None else x  # As torch's result is.
    widens = norm is LAYER or _WIDENS_RMS_NORM
    return norm.of(x, (shape, dim), range(first, first + len(shape)), weight, bias, eps, widens)


def _by_torch(norm: Any, x: Tensor, shape: Any, dim: int | None, *rest: Any) -> Tensor:
    if dim is None:
        return norm(x, shape, *rest)
    axes = range(x.dim())[dim:][: len(shape)]
    if dim < -x.dim() or [x.shape[axis] for axis in axes] != list(shape):
        raise ValueError(f"input has shape {tuple(x.shape)}, not {tuple(shape)} from dim {dim} on")
    return _moved(norm, x, tuple(axes), *rest)


@_overridable
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
) -> Tensor:
    """As `F.layer_norm`. `dim` is the first of the normalised axes, if they are not the last ones,
    and the result then keeps the input's order in memory."""
    y = _along(LAYER, input, normalized_shape, weight, bias, eps, dim)
    if y is None:
        return _by_torch(F.layer_norm, input, normalized_shape, dim, weight, bias, eps)
    return y


def rms_eps(x: Any, eps: float | None) -> float | None:
    if eps is not None or not is_dense(x):
        return eps
    return torch.finfo(torch.float32 if _HAS_WIDE_EPS and x.dtype.itemsize == 2 else x.dtype).eps


@_overridable
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """As `F.rms_norm`, with the `dim` of `layer_norm`."""
    eps = rms_eps(input, eps)
    y = _along(RMS, input, normalized_shape, weight, None, eps, dim)
    return _by_torch(F.rms_norm, input, normalized_shape, dim, weight, eps) if y is None else y


def _channels_first_or_last(x: Tensor) -> Tensor:
    # By its strides, since `vmap` answers for no other format than the contiguous one.
    is_last = x.dim() in (4, 5) and x.stride(1) == 1 and x.movedim(1, -1).is_contiguous()
    return x if is_last else x.contiguous()


@_overridable
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `F.group_norm`. It keeps channels-last, so flatten such a result with `reshape`."""
    if (
        _takes(input, 2, eps)
        and type(num_groups) is int
        and 0 < num_groups < input.numel()
        and input.shape[1] % num_groups == 0
        and _fit(input, input.shape[1:2], weight, bias)
    ):
        return GROUP.of(
            _channels_first_or_last(input), num_groups, [num_groups], weight, bias, eps, True
        )
    return F.group_norm(input, num_groups, weight, bias, eps)


@_overridable
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `F.instance_norm`, which runs if there are running statistics. It keeps channels-last."""
    if (
        use_input_stats
        and running_mean is None
        and running_var is None
        and _takes(input, 3, eps)
        and input.numel() > input.shape[0] * input.shape[1]
        and _fit(input, input.shape[1:2], weight, bias)
    ):
        groups = [int(input.shape[1])]
        return GROUP.of(_channels_first_or_last(input), None, groups, weight, bias, eps, False)
    running = running_mean, running_var
    return F.instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)


@_overridable
def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    """As `F.normalize`, which runs for any `p` but 2, and for `out`."""
    dims: Any = dim if isinstance(dim, (tuple, list)) else [dim]
    if p == 2 and out is None and dims and _takes(input, 1, eps):
        rank = input.dim()
        axes = [axis for axis in range(rank) if axis in dims or axis - rank in dims]
        if len(axes) == len(dims):
            return UNIT.of(input, tuple(axes), axes, None, None, eps, True)
    return F.normalize(input, p, dim, eps, out)
