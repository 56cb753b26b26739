"""What a TVM 0.19 build launches, as data, so that a runner needs no TVM to time it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tir

from ..workload.sizes import ceil_div
from .graph import nodes_in

_ALIGNMENT = 256
# CUDA 12.8 and later define this function themselves.
_SECOND_HTANH = "CUDA_UNSUPPORTED_HALF_MATH_UNARY(htanh, tanhf)\n"


def launches_of(build: Callable[[], Any]) -> dict[str, Any]:
    """The arguments of `machines.Launches`. `build` gives a module of one function."""
    split: list[Any] = []

    @tvm.instrument.pass_instrument
    class Watcher:
        def run_before_pass(self, module: Any, info: Any) -> None:
            # Kernels have been split off, and the host still calls them plainly.
            if info.name == "tir.MakePackedAPI" and len(module.functions) > 1:
                split.append(module)

    with tvm.transform.PassContext(opt_level=3, instruments=[Watcher()]):
        source = build().imported_modules[0].get_source()
    functions = split[0].functions
    (host,) = (function for function in functions.values() if function.buffer_map)
    places = {host.buffer_map[each].data: [place, 0] for place, each in enumerate(host.params)}
    size, launches = 0, []
    for each in nodes_in(tir.Allocate, host.body):
        places[each.buffer_var] = [-1, size]
        bits = math.prod(map(int, each.extents)) * tvm.DataType(each.dtype).bits
        size += ceil_div(bits, 8 * _ALIGNMENT) * _ALIGNMENT
    for call in nodes_in(tir.Call, host.body):
        if call.op in functions:
            attributes = nodes_in(tir.AttrStmt, functions[call.op].body)
            bound = (each for each in attributes if each.attr_key == "thread_extent")
            extents = {each.node.thread_tag: int(each.value) for each in bound}
            launches.append([call.op.name_hint, extents, [places[each] for each in call.args]])
    source = source.replace(_SECOND_HTANH, "")
    return {"source": source, "launches": launches, "workspace_bytes": size}
