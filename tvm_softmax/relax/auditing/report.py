"""Says why a model's kernels are slow, from their lowered code. Needs no GPU."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx.build import split_host_device_mods

from ...codegen.lowering import cuda_target
from ...cuda import gpu
from ...planner.devices import DEFAULT_ARCH, Device
from ...planner.plan import Launch
from .. import passes
from ..matching import why_not_ours
from ..rule import SCHEDULE
from .sampling import SECTOR_BYTES, Sample, sample

# Below these a kernel takes a few microseconds, whatever its schedule.
_BYTES_WORTH_MORE_BLOCKS = 256 << 10
_BYTES_WORTH_COALESCING = 256 << 10
_THREADS_WORTH_USING = 1 << 15
# One strided float32 load beside one coalesced store fetches 4.5 times what it uses.
_WASTEFUL_FETCH = 3


@dataclass(frozen=True)
class Finding:
    # few-blocks, idle-threads, strided-access, 16-bit-accumulation or grid-limit.
    cause: str
    detail: str
    # Whether the same work is free of it under our pipeline.
    cured: bool = False


@dataclass(frozen=True)
class KernelReport:
    kernel: str
    # None where it depends on the data.
    launch: Launch | None
    findings: tuple[Finding, ...]
    # Why our pipeline leaves it to stock TVM, if it does.
    not_ours: str = ""


def _findings(seen: Sample, device: Device) -> Iterator[Finding]:
    blocks, threads = math.prod(seen.launch.grid), math.prod(seen.launch.block)
    if 4 * blocks <= device.multiprocessors and seen.used_bytes >= _BYTES_WORTH_MORE_BLOCKS:
        yield Finding(
            "few-blocks",
            f"too few blocks for the work: {blocks} on {device.multiprocessors} multiprocessors, "
            f"each moving {seen.used_bytes >> 10:,} KiB",
        )
    if 0 < 4 * seen.busy_threads <= threads and blocks * threads >= _THREADS_WORTH_USING:
        yield Finding(
            "idle-threads",
            f"mostly idle threads: {seen.busy_threads} of a block's {threads} touch memory",
        )
    wasteful = seen.fetched_bytes >= _WASTEFUL_FETCH * seen.used_bytes
    # Threads in adjoining sectors share cache lines, and use the rest in their next steps.
    scattered = seen.worst_stride > SECTOR_BYTES
    if wasteful and scattered and blocks * seen.fetched_bytes >= _BYTES_WORTH_COALESCING:
        yield Finding(
            "strided-access",
            f"a warp's threads are {seen.worst_stride:,} bytes apart, so they use "
            f"{seen.used_bytes / seen.fetched_bytes:.0%} of what they fetch",
        )
    for dtype in sorted(seen.narrow_accumulators):
        yield Finding("16-bit-accumulation", f"it accumulates in {dtype}, so long sums go wrong")
    try:
        seen.launch.check()
    except ValueError as error:
        yield Finding("grid-limit", str(error))


def _functions(module: tvm.IRModule) -> dict[str, tirx.PrimFunc]:
    """Those that run on the GPU, in the order of their first call."""
    called: list[str] = []

    def note(node: Any) -> None:
        if isinstance(node, tvm.ir.GlobalVar):
            called.append(node.name_hint)

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, note)
    return {
        name: module[name]
        for name in called
        if isinstance(module[name], tirx.PrimFunc) and "tirx.is_host_func" not in module[name].attrs
    }


def _reports(name: str, function: tirx.PrimFunc, target: Any) -> list[KernelReport]:
    lower = tirx.get_tir_pipeline("default")[0]
    alone = tvm.IRModule({name: function.with_attr("global_symbol", name)})
    # Without this, TVM moves part of the index arithmetic to the host.
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        _, devices = split_host_device_mods(lower(tirx.transform.BindTarget(target)(alone)))
    kernels = {n.name_hint: k for each in devices.values() for n, k in each.functions_items()}
    reports = []
    for kernel in sorted(kernels, key=lambda text: (len(text), text)):
        seen = sample(kernels[kernel])
        findings = tuple(_findings(seen, gpu.device_for(target))) if seen else ()
        reports.append(KernelReport(kernel, seen.launch if seen else None, findings))
    return reports


def _with_sizes(module: tvm.IRModule, sizes: Mapping[str, int]) -> tvm.IRModule:
    functions = (f for f in module.functions.values() if isinstance(f, relax.Function))
    types = (parameter.ty for function in functions for parameter in function.params)
    names = {var.name for each in types for var in relax.analysis.tir_vars_in_type(each)}
    if names != set(sizes):
        known = ", ".join(sorted(names)) or "none"
        raise ValueError(f"sizes must give a value to each symbolic size, and to no other: {known}")
    return relax.transform.BindSymbolicVars(dict(sizes))(module) if sizes else module


def _words(name: str) -> set[str]:
    return set(re.sub(r"\d", "", name).split("_")) - {"fused"}


def _successors(name: str, ours: Mapping[str, Any], stock: Collection[str]) -> list[str]:
    """The functions of our build that do the work of one of stock's. Fusion joins their names."""
    if name in ours:
        return [name]
    new = (other for other in ours if other not in stock)
    return [n for n in new if _words(n) <= _words(name) or _words(name) <= _words(n)]


def audit(
    module: tvm.IRModule,
    target: Any = None,
    *,
    sizes: Mapping[str, int] | None = None,
    pipeline: str = "stock",
) -> list[KernelReport]:
    """A report for each kernel that `module` compiles to: its name, launch and findings.

    `sizes` gives each symbolic size a value. `pipeline` is "stock" or "ours".
    """
    if pipeline not in ("stock", "ours"):
        raise ValueError(f"pipeline must be 'stock' or 'ours', not {pipeline!r}")
    target = passes.checked_target(target or cuda_target(gpu.default_device().arch))
    target = target if target.host else target.with_host(cuda_target(DEFAULT_ARCH).host)
    module = _with_sizes(module, sizes or {})
    build = relax.get_default_pipeline if pipeline == "stock" else passes.pipeline
    functions = _functions(build(target)(module))
    reports = {name: _reports(name, function, target) for name, function in functions.items()}
    flagged = [name for name, each in reports.items() if any(r.findings for r in each)]
    if pipeline == "stock" and flagged:
        ours = _functions(passes.pipeline(target)(module))
        for name in flagged:
            successors = _successors(name, ours, functions)
            if any(SCHEDULE in ours[each].attrs for each in successors):
                after = (r for each in successors for r in _reports(each, ours[each], target))
                left = {finding.cause for report in after for finding in report.findings}
                reports[name] = [_with_cures(report, left) for report in reports[name]]
    with target:
        fused = tvm.transform.Sequential(passes.fusing_passes(target))(module)
    reasons = {name: why_not_ours(fused[name]) if name in fused else "" for name in reports}
    return [replace(one, not_ours=reasons[name]) for name, each in reports.items() for one in each]


def _with_cures(report: KernelReport, left: Collection[str]) -> KernelReport:
    findings = tuple(replace(each, cured=each.cause not in left) for each in report.findings)
    return replace(report, findings=findings)
