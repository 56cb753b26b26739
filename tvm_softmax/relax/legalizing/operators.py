"""Gives Relax's row-wise operators the definitions of `ts.ops`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, tirx, topi

from ... import ops
from ...codegen.machine_code import EXACT_MATH
from ...ops.compat import dtype_of
from ...ops.resizing import resize_axes
from ...ops.softmaxes import fine_log_softmax
from ...ops.stages import known
from ...support.dtypes import NARROW, accumulator, is_float
from .. import origins
from ..resizing import is_interpolation
from .indexing import GUARDED, TESTS_DATA, Guard

# Of a call's attributes and its tensors. A ValueError or a TypeError leaves the call to stock.
Definition = Callable[..., te.Tensor]


def _axes(axes: Sequence[Any] | None, x: te.Tensor) -> tuple[int, ...]:
    if axes is not None and not axes:
        raise ValueError("stock gives no axes a meaning of its own")
    return tuple(int(axis) % x.ndim for axis in (range(x.ndim) if axes is None else axes))


def _mean(x: te.Tensor, axis: Any, keepdims: bool) -> te.Tensor:
    count = topi.utils.prod([x.shape[dim] for dim in axis])
    return topi.divide(topi.sum(x, axis, keepdims), count.astype(x.dtype))


def _variance(x: te.Tensor, axis: Any, keepdims: bool) -> te.Tensor:
    deviation = x - _mean(x, axis, True)
    return _mean(deviation * deviation, axis, keepdims)


def _in_float32(statistic: Definition, attrs: Any, x: te.Tensor) -> te.Tensor:
    """float16 ends at 65,504, for a count as for a sum."""
    if str(x.dtype) not in NARROW:
        raise TypeError("stock's is right for this type")
    wide = statistic(topi.cast(x, "float32"), _axes(attrs.axis, x), attrs.keepdims)
    return topi.cast(wide, x.dtype)


def _log_softmax(attrs: Any, x: te.Tensor) -> te.Tensor:
    return (ops.log_softmax if str(x.dtype) in NARROW else fine_log_softmax)(x, int(attrs.axis))


def _affine(attrs: Any, weight: te.Tensor, bias: te.Tensor) -> dict[str, Any]:
    return {
        "weight": weight if attrs.scale else None,
        "bias": bias if attrs.center else None,
        "eps": attrs.epsilon,
    }


def _in_order(axes: Sequence[Any], x: te.Tensor) -> tuple[int, ...]:
    if (found := _axes(axes, x)) != tuple(sorted(found)):
        raise ValueError("the weights are transposed")
    return found


def _layer_norm(attrs: Any, x: te.Tensor, *affine: te.Tensor) -> te.Tensor:
    return ops.layer_norm(x, _in_order(attrs.axes, x), **_affine(attrs, *affine))


def _rms_norm(attrs: Any, x: te.Tensor, weight: te.Tensor) -> te.Tensor:
    return ops.rms_norm(x, _in_order(attrs.axes, x), weight=weight, eps=attrs.epsilon)


def _group_norm(attrs: Any, x: te.Tensor, *affine: te.Tensor) -> te.Tensor:
    """An instance norm has a group for each channel."""
    channel = attrs.channel_axis % x.ndim
    if sorted([channel, *(int(axis) % x.ndim for axis in attrs.axes)]) != list(range(1, x.ndim)):
        raise ValueError("it keeps other axes than the batch's")
    groups = attrs.num_groups if hasattr(attrs, "num_groups") else known(x.shape)[channel]
    return ops.group_norm(x, groups, channel, **_affine(attrs, *affine))


def _extreme(definition: Definition, attrs: Any, x: te.Tensor) -> te.Tensor:
    return definition(x, _axes(attrs.axis, x), keepdims=attrs.keepdims)


def _index(definition: Definition, attrs: Any, x: te.Tensor) -> te.Tensor:
    axis = None if attrs.axis is None else int(attrs.axis)
    return definition(x, axis, keepdims=attrs.keepdims)


def _resize(attrs: Any, x: te.Tensor, size: Sequence[Any]) -> te.Tensor:
    axes = [attrs.layout.index(name) for name in "DHW" if name in attrs.layout]
    sizes, mode = dict(zip(axes, size, strict=True)), attrs.coordinate_transformation_mode
    keeps_type = str(attrs.out_dtype or "") in ("", "void", str(x.dtype))
    if attrs.method != "linear" or not keeps_type or not is_interpolation(mode, sizes):
        raise ValueError("it is no linear resize")
    return resize_axes(x, sizes, mode == "align_corners")


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, tvm.ir.GenericConst) and value.ty.ndim == 0
    return is_scalar and is_float(str(value.ty.dtype))


def _with_zero(definition: Definition, builder: relax.BlockBuilder, call: Any) -> Any:
    """Stock writes a number into the function, where TVM folds `x * 0` and `0 / x` to 0."""
    if any(_is_number(each) and each.value.numpy() == 0 for each in call.args):
        return builder.call_te(definition, *call.args)
    return call.op.get_attr("FLegalize")(builder, call)


def _power(builder: relax.BlockBuilder, call: Any) -> Any:
    """Stock warns that a cube of a negative number goes wrong, which takes fast math."""
    x, exponent = call.args
    if not (_is_number(exponent) and is_float(str(x.ty.dtype))):
        return call.op.get_attr("FLegalize")(builder, call)
    number = tirx.const(float(exponent.value.numpy()), x.ty.dtype)

    def element(base: tvm.ir.Expr) -> tvm.ir.Expr:
        # As our kernels compute a cube. TVM would warn of it even in this form of `pow`.
        if number.value == 3 and str(x.ty.dtype) not in NARROW:
            return base * base * base
        return tirx.call_intrin(str(x.ty.dtype), "tirx.pow", base, number)

    def power(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *i: element(x(*i)))

    return builder.call_te(power, x)


def _max_pool(builder: relax.BlockBuilder, call: Any) -> Any:
    """Stock pads with, and starts from, a finite number, which beats an infinity."""
    made = call.op.get_attr("FLegalize")(builder, call)
    if _is(made, "relax.call_tir"):
        function = builder.get()[made.args[0]]
        lowest = tirx.FloatImm, lambda number: tirx.const(-math.inf, dtype_of(number))
        builder.update_func(
            made.args[0], function.with_body(tvm_ffi.structural_map(function.body, lowest))
        )
    return made


def _sign(_: Any, x: te.Tensor) -> te.Tensor:
    """Where it is neither positive nor negative, an element is 0 or NaN."""
    one = tirx.const(1, x.dtype)
    return te.compute(
        x.shape, lambda *i: tirx.Select(x(*i) > 0, one, tirx.Select(x(*i) < 0, one - 2, x(*i)))
    )


def _leaky_relu(attrs: Any, x: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda *i: tirx.Select(x(*i) < 0, x(*i) * attrs.alpha, x(*i)))


def _pad(attrs: Any, x: te.Tensor) -> te.Tensor:
    """Stock reflects along every axis with `abs`, and a chain of those stalls its simplifier."""
    if attrs.pad_mode != "reflect":
        raise ValueError("stock's will do")
    widths = [*map(int, attrs.pad_width)]
    axes = [*zip(x.shape, widths[::2], widths[1::2], strict=True)]

    def place(i: Any, size: Any, before: int, after: int) -> Any:
        i = tirx.max(i - before, before - i) if before else i
        return tirx.min(i, 2 * size - 2 - i) if before or after else i

    shape = [*map(sum, axes)]
    return te.compute(shape, lambda *at: x(*(place(i, *e) for i, e in zip(at, axes, strict=True))))


# These share the eager functions' tuning records.
_DEFINITIONS: dict[str, Definition] = {
    "nn.softmax": lambda attrs, x: ops.softmax(x, int(attrs.axis)),
    "nn.log_softmax": _log_softmax,
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _group_norm,
    "image.resize2d": _resize,
    "image.resize3d": _resize,
    "max": partial(_extreme, ops.reduce_max),
    "min": partial(_extreme, ops.reduce_min),
    "argmax": partial(_index, ops.argmax),
    "argmin": partial(_index, ops.argmin),
    "sign": _sign,
    "nn.pad": _pad,
    "nn.leakyrelu": _leaky_relu,
    "mean": partial(_in_float32, _mean),
    "variance": partial(_in_float32, _variance),
    "std": partial(_in_float32, lambda *how: topi.sqrt(_variance(*how))),
}


def _legalize(definition: Definition, builder: relax.BlockBuilder, call: Any) -> Any:
    hint = call.op.name.rpartition(".")[2]
    try:
        return builder.call_te(partial(definition, call.attrs), *call.args, primfunc_name_hint=hint)
    except (TypeError, ValueError):
        return call.op.get_attr("FLegalize")(builder, call)


_OURS: dict[str, Any] = {
    **{f"relax.{name}": partial(_legalize, each) for name, each in _DEFINITIONS.items()},
    **{f"relax.{op}": partial(_with_zero, getattr(topi, op)) for op in ("multiply", "divide")},
    **{f"relax.nn.max_pool{rank}d": _max_pool for rank in (1, 2, 3)},
    "relax.power": _power,
}


def legalized(builder: relax.BlockBuilder, call: tvm.ir.Call) -> relax.Expr:
    """One step of `Legalize`, for an operator that indexes by no data."""
    return (_OURS.get(call.op.name) or call.op.get_attr("FLegalize"))(builder, call)


def _batch_norm(attrs: Any, x: te.Tensor, *channels: te.Tensor) -> te.Tensor:
    wide = accumulator([str(x.dtype)])

    def element(*at: Any) -> Any:
        weight, bias, mean, variance = (each[at[attrs.axis]].astype(wide) for each in channels)
        y = (x[at].astype(wide) - mean) * te.rsqrt(variance + tirx.const(attrs.epsilon, wide))
        y = y * weight if attrs.scale else y
        return (y + bias if attrs.center else y).astype(x.dtype)

    return te.compute(x.shape, element, "batch_norm")


@relax.expr_functor.mutator
class _InContext(relax.PyExprMutator):
    """Legalizes what takes more than the call itself to know."""

    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module.clone())
        self._origins, self._node = origins.of_variables(module), ""
        # The values that follow from constants and sizes alone.
        self._fixed: set[relax.Var] = set()
        self.tests_data = False

    def visit_var_binding_(self, binding: Any) -> None:
        self._node = ", ".join(origins.names(self._origins.get(binding.var, ())))
        if self._is_fixed(binding.value):
            self._fixed.add(binding.var)
        super().visit_var_binding_(binding)

    def visit_call_(self, original: Any) -> Any:
        call = self.visit_expr_post_order(original)
        if not _is(call, *GUARDED):
            return call
        name = f"the node {self._node}" if self._node else call.op.name
        made = GUARDED[call.op.name](guard := Guard(self.builder_, call, name))
        self.tests_data |= guard.has_test and not self._is_fixed(original.args[1])
        return made

    def _is_fixed(self, value: Any) -> bool:
        used = relax.analysis.free_vars(value)
        return all(each in self._fixed or tvm.ir.is_prim_expr(each) for each in used)

    def visit_tuple_getitem_(self, item: Any) -> Any:
        """Stock's batch norm has three results, which keeps it out of the kernel before it."""
        item = self.visit_expr_post_order(item)
        is_in_this_block = isinstance(item.tuple_value, relax.DataflowVar)
        call: Any = is_in_this_block and self.lookup_binding(item.tuple_value)
        if item.index or not _is(call, "relax.nn.batch_norm") or call.attrs.training:
            return item
        definition = partial(_batch_norm, call.attrs)
        return self.builder_.call_te(definition, *call.args, primfunc_name_hint="batch_norm")


def Legalize() -> tvm.transform.Pass:
    """A pass to put in place of `LegalizeOps`.

    It has our softmaxes, norms, maxima, argmaxes and linear resizes, a batch norm that fuses, and
    16-bit means, variances and deviations that are found in float32. Gathers and scatters stay in
    bounds, and the module is marked to be compiled without fast math.
    """

    @tvm.transform.module_pass(opt_level=0, name="tvm_softmax.Legalize")
    def run(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        mutator = _InContext(module)
        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                used = relax.analysis.remove_all_unused(mutator.visit_expr(function))
                mutator.builder_.update_func(name, used)
        module = relax.transform.LegalizeOps(_OURS)(mutator.builder_.get())
        module = module.with_attr(EXACT_MATH, True)
        return module.with_attr(TESTS_DATA, True) if mutator.tests_data else module

    return run


def _is(value: Any, *names: str) -> bool:
    return isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "") in names


@relax.transform.dataflowblock_pass(opt_level=0, name="tvm_softmax.DropSoftmaxBeforeArgmax")
def drop_softmax_before_argmax(block: Any, _: tvm.IRModule, __: Any) -> Any:
    """A softmax keeps the order of a row, so an argmax that alone reads it can read its input."""
    softmaxes = {
        each.var: each.value
        for each in block.bindings
        if isinstance(each.var, relax.DataflowVar)
        and _is(each.value, "relax.nn.softmax", "relax.nn.log_softmax")
    }
    for each in block.bindings if softmaxes else ():
        for var in softmaxes.keys() & set(relax.analysis.free_vars(each.value)):
            axis = each.value.attrs.axis if _is(each.value, "relax.argmax") else None
            if axis is None or (int(axis) - int(softmaxes[var].attrs.axis)) % var.ty.ndim:
                del softmaxes[var]

    def direct(binding: Any) -> Any:
        call = binding.value
        if not _is(call, "relax.argmax") or call.args[0] not in softmaxes:
            return binding
        call = relax.Call(call.op, softmaxes[call.args[0]].args, call.attrs)
        return relax.VarBinding(binding.var, relax.BlockBuilder().normalize(call))

    return relax.DataflowBlock([direct(b) for b in block.bindings if b.var not in softmaxes])
