"""Stock's fusion, with what it leaves undone before a softmax and overdoes after one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import relax, tirx

from ..support.dtypes import NARROW
from .matching import is_foldable, match

# TVM's operator patterns. Elementwise functions fuse into the reduction that reads them.
_ELEMENTWISE, _REDUCTION, _TAKES_EPILOGUES, _OPAQUE = 0, 3, 4, 8


@tvm.transform.module_pass(opt_level=0, name="tvm_softmax.Fuse")
class Fuse:
    """Takes the place of `FuseOps` and `FuseTIR`.

    It also folds into a softmax the elementwise kernel before it, and keeps a softmax or a 16-bit
    sum out of any group that `Rule` would decline, and a boolean mask out of a matrix product.
    """

    def transform_module(self, module: tvm.IRModule, _: Any) -> tvm.IRModule:
        return _fold_prologues(_fuse_around_ours(module))


def _calls(function: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
    """(result, PrimFunc's global name, arguments) for each `call_tir` in a dataflow block."""
    blocks = function.body.blocks if isinstance(function, relax.Function) else ()
    for block in blocks:
        for binding in block.bindings if isinstance(block, relax.DataflowBlock) else ():
            call = binding.value
            if isinstance(call, tvm.ir.Call) and getattr(call.op, "name", "") == "relax.call_tir":
                yield binding.var, call.args[0].name_hint, list(call.args[1].fields)


def _with_patterns(module: tvm.IRModule, patterns: dict[str, int]) -> tvm.IRModule:
    module = module.clone()
    for name, pattern in patterns.items():
        module[name] = module[name].with_attr("op_pattern", pattern)
    return module


def _fuse(module: tvm.IRModule) -> tuple[tvm.IRModule, dict[str, list[str]]]:
    """The fused module, and the members of each fused function that is not ours."""
    grouped = relax.transform.FuseOps()(module)
    fused = relax.transform.FuseTIR()(grouped)
    declined = {}
    for name, group in grouped.functions_items():
        is_group = isinstance(group, relax.Function) and "Primitive" in group.attrs
        if is_group and name.name_hint in fused and not match(fused[name.name_hint]):
            declined[name.name_hint] = [member for _, member, _ in _calls(group)]
    return fused, declined


def _needs_our_kernel(function: tirx.PrimFunc) -> bool:
    found = match(function)
    if found is None or found.workload.kind == "map":
        return False
    return found.workload.keeps_elements or found.workload.lead.dtype in NARROW


def _has_booleans(function: tirx.PrimFunc) -> bool:
    return any(str(getattr(each.ty, "dtype", "")) == "bool" for each in function.params)


def _to_keep_apart(members: Mapping[str, tirx.PrimFunc]) -> Iterator[str]:
    # Stock's matrix products vectorize their epilogues, and TVM gets vectors of booleans wrong: it
    # moves two bytes for each, and declares them as floats. That gives garbage or does not compile.
    is_product = any(each.attrs.get("op_pattern") == _TAKES_EPILOGUES for each in members.values())
    for name, member in members.items():
        if _needs_our_kernel(member) or (is_product and _has_booleans(member)):
            yield name


def _fuse_around_ours(module: tvm.IRModule) -> tvm.IRModule:
    apart: set[str] = set()
    while True:
        fused, declined = _fuse(_with_patterns(module, dict.fromkeys(apart, _OPAQUE)))
        found = {
            name
            for members in declined.values()
            for name in _to_keep_apart({each: module[each] for each in members})
        }
        if found <= apart:
            return fused
        apart |= found


def _prologues(module: tvm.IRModule) -> Iterator[tuple[str, str]]:
    """The names of each map and of the softmax that alone depends on it."""
    for function in module.functions.values():
        calls = {result: (name, arguments) for result, name, arguments in _calls(function)}
        readers = Counter(each for _, arguments in calls.values() for each in set(arguments))
        for name, arguments in calls.values():
            found = match(module[name])
            if found is None or found.workload.kind == "map" or not found.workload.loaded:
                continue
            lead = found.parameters[found.workload.lead.name]
            waiting = [
                a for a, p in zip(arguments, module[name].params, strict=False) if p.same_as(lead)
            ]
            while waiting:
                value = waiting.pop()
                if value in calls and readers[value] == 1 and is_foldable(module[calls[value][0]]):
                    yield calls[value][0], name
                    waiting += set(calls[value][1])


def _fold_prologues(module: tvm.IRModule) -> tvm.IRModule:
    pairs = list(_prologues(module))
    names = [n.name_hint for n, f in module.functions_items() if isinstance(f, tirx.PrimFunc)]
    while pairs:
        patterns = dict.fromkeys(names, _OPAQUE)
        for prologue, softmax in pairs:
            patterns |= {prologue: _ELEMENTWISE, softmax: _REDUCTION}
        fused, declined = _fuse(_with_patterns(module, patterns))
        lost = {member for members in declined.values() for member in members}
        kept = [pair for pair in pairs if lost.isdisjoint(pair)]
        if kept == pairs:
            return fused
        pairs = kept
    return module
