"""Stock TVM's CUDA pipeline, with three of its passes replaced and two added."""

from __future__ import annotations

from functools import partial
from typing import Any

import tvm
from tvm import relax, te, topi
from tvm.relax.backend.cuda import pipeline as stock
from tvm.s_tir import dlight

from .. import ops
from ..planner.devices import parse_device
from ..planner.records import Records
from ..support.dtypes import NARROW
from .fusion import Fuse
from .launch_guards import drop_empty_kernels, skip_empty_launches
from .rule import Rule
from .small_products import SmallProducts


def checked_target(target: Any) -> tvm.target.Target:
    target = tvm.target.Target(target)
    if target.kind.name != "cuda":
        raise ValueError(f"target must be a CUDA target, not {target.kind.name}")
    parse_device(target)
    return target


def _mean(x: te.Tensor, axis: Any, keepdims: bool) -> te.Tensor:
    count = topi.utils.prod([x.shape[int(dim)] for dim in axis or range(len(x.shape))])
    return topi.divide(topi.sum(x, axis, keepdims), count.astype(x.dtype))


def _variance(x: te.Tensor, axis: Any, keepdims: bool) -> te.Tensor:
    deviation = x - _mean(x, axis, True)
    return _mean(deviation * deviation, axis, keepdims)


_STATISTICS = {"mean": _mean, "variance": _variance, "std": lambda *a: topi.sqrt(_variance(*a))}


def _in_float32(builder: relax.BlockBuilder, call: Any) -> Any:
    if str(call.ty.dtype) not in NARROW or call.attrs.axis == []:
        return call.op.get_attr("FLegalize")(builder, call)
    name = call.op.name.removeprefix("relax.")

    def wide(x: te.Tensor) -> te.Tensor:
        result = _STATISTICS[name](topi.cast(x, "float32"), call.attrs.axis, call.attrs.keepdims)
        return topi.cast(result, x.dtype)

    return builder.call_te(wide, call.args[0], primfunc_name_hint=name)


def _ours(definition: Any, builder: relax.BlockBuilder, call: Any) -> Any:
    """The eager function's own graph, so that both share their tuning records."""
    hint = definition.__name__
    return builder.call_te(definition, call.args[0], int(call.attrs.axis), primfunc_name_hint=hint)


def Legalize() -> tvm.transform.Pass:
    """`LegalizeOps`, except that 16-bit means, variances and deviations are found in float32.

    float16 ends at 65,504, for a count as for a sum.
    """
    statistics = {f"relax.{name}": _in_float32 for name in _STATISTICS}
    ours = {
        f"relax.nn.{each.__name__}": partial(_ours, each) for each in (ops.softmax, ops.log_softmax)
    }
    return relax.transform.LegalizeOps(statistics | ours)


def fusing_passes(target: tvm.target.Target) -> list[Any]:
    """From Relax operators to one unscheduled PrimFunc for each kernel."""
    return [
        *stock.library_dispatch_passes(target),
        Legalize(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FoldConstant(),
        Fuse(),
    ]


def pipeline(target: Any, *, records: Records = None) -> tvm.transform.Pass:
    """The pass to give to `tvm.compile` as `relax_pipeline`.

    `records` is a folder of tuning logs to search before the shipped ones, or False for none.
    """
    target = checked_target(target)
    passes = [
        *fusing_passes(target),
        dlight.ApplyDefaultSchedule(Rule(records), SmallProducts()),
        drop_empty_kernels,
        stock.legalize_passes(target)[-1],
        *stock.dataflow_lower_passes(target),
        # After the lowering, which must still see that a function only reshapes.
        skip_empty_launches,
        *stock.finalize_passes(target),
    ]

    @tvm.transform.module_pass(opt_level=0, name="tvm_softmax.pipeline")
    def run(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        with target:
            return tvm.transform.Sequential(passes)(module)

    return run
