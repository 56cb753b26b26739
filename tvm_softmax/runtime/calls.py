"""One call of an operator on arrays: checked and planned once for each layout, then launched."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..cuda import gpu
from ..planner.devices import Device
from ..planner.records import Records, select
from ..support.dtypes import ITEMSIZE
from ..support.forking import unforked
from ..workload.workload import Layout, Workload, axis_tuple, dense, dense_strides, describe
from . import capture, host, streams
from .arrays import HOST, Kind, as_bits, byte_span, kind_of, placed, probe
from .programs import BoundProgram, bind

# Gives the kernels for a workload on a device.
Binder = Callable[[Workload, Device], BoundProgram]
# How hard NumPy may look for a common element of two strided arrays.
_OVERLAP_EFFORT: Any = 100_000


def planned(
    workload: Workload, device: Device, form: Any = None, records: Records = None
) -> BoundProgram:
    return bind(workload, select(workload, device, records)[0], device.arch, form)


@dataclass(frozen=True, slots=True)
class _Prepared:
    program: BoundProgram
    device: int
    # The first array among the inputs, whose kind the result has.
    first: int
    kind: Kind
    # Of the inputs, then the output.
    layouts: list[Layout]
    # (input, low, high): it meets `out` if its pointer less `out`'s lies between the two.
    hazards: list[tuple[int, int, int]]
    workspace: Layout | None
    # (place among the inputs and `out`, kind) of one array of each other framework, on a GPU.
    guests: list[tuple[int, Kind]]
    # Whether some array's framework cannot wait for a stream, so that the call itself must.
    blocks: bool


@lru_cache(maxsize=4096)
def _prepare(
    op: str,
    binder: Binder,
    axis: Any,
    keepdims: bool,
    out_dtype: str | None,
    names: tuple[str, ...],
    *fingerprints: tuple[Any, ...],
) -> _Prepared:
    """`fingerprints` are those of the inputs called `names`, and of `out` if it was given."""
    found = {n: placed(each, n) for n, each in zip((*names, "out"), fingerprints, strict=False)}
    inputs = {name: found[name][0] for name in names}

    def described(out: Layout | None) -> tuple[Workload, Layout]:
        return describe(op, inputs, axis, keepdims=keepdims, out_dtype=out_dtype, out=out)

    workload, result = described(found["out"][0] if "out" in found else None)
    first, kind = next((index, each[0]) for index, each in enumerate(fingerprints) if each[0])
    hazards = []
    if "out" in found:
        _check_no_repeats(result)
        start, end = byte_span(result)
        spans = enumerate(map(byte_span, inputs.values()))
        hazards = [(index, start - high, end - low) for index, (low, high) in spans if high and end]
    elif not kind.has_strides:
        workload, result = described(result._replace(strides=dense_strides(result.shape)))
    index = _common_device({name: at for name, (_, at) in found.items() if at is not None})
    with unforked:
        program = binder(workload, gpu.default_device() if index == HOST else gpu.get(index).device)
    floats = program.workspace_bytes // ITEMSIZE["float32"]
    workspace = dense((floats,), "float32") if floats else None
    kinds = {type(each[0]): (at, each[0]) for at, each in enumerate(fingerprints) if each[0]}
    guests = [pair for each, pair in kinds.items() if each is not type(kind) and index != HOST]
    blocks = not all(each.has_streams for _, each in kinds.values())
    layouts = [*inputs.values(), result]
    return _Prepared(program, index, first, kind, layouts, hazards, workspace, guests, blocks)


def _common_device(places: Mapping[str, int]) -> int:
    def where(index: int) -> str:
        return "the host" if index == HOST else f"GPU {index}"

    first, index = next(iter(places.items()))
    for name, other in places.items():
        if other != index:
            raise ValueError(f"{name} is on {where(other)}, but {first} is on {where(index)}")
    return index


def _check_no_repeats(out: Any) -> None:
    if 0 in out.shape:
        return
    reach = 0
    for stride, extent in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if extent > 1 and stride <= reach:
            raise ValueError("out has elements that may share memory, as a broadcast array does")
        reach += stride * (extent - 1)


def _check_overlap(name: str, source: Layout, pointer: int, out: Layout, out_pointer: int) -> None:
    """Called where their address ranges meet."""

    def walk(layout: Any) -> list[Any]:
        dims = enumerate(zip(layout.shape[::-1], layout.strides[::-1], strict=True))
        return [ITEMSIZE[layout.dtype], *(dim for dim in dims if dim[1][0] > 1)]

    if pointer == out_pointer and (source == out or walk(source) == walk(out)):
        return
    first, second = as_bits(source, pointer), as_bits(out, out_pointer)
    if np.may_share_memory(first, second, max_work=_OVERLAP_EFFORT):
        raise ValueError(
            f"out overlaps {name} in part: it must be the same array or a separate one"
        )


def call(
    op: str,
    inputs: Mapping[str, Any],
    axis: Any = None,
    keepdims: bool = False,
    out_dtype: str | None = None,
    out: Any = None,
    binder: Binder = planned,
) -> Any:
    """This runs on every launch, so what can be is decided in `_prepare`."""
    arrays, names = tuple(inputs.values()), tuple(inputs)
    probes = [*map(probe, arrays, names)]
    if out is not None:
        if out_kind := kind_of(out):
            out_kind.before_writing(out)
        probes.append(probe(out, "out"))
    pointers, fingerprints, _ = zip(*probes)  # noqa: B905  (a keyword would slow it)
    if type(axis) is not int and axis is not None:
        axis = axis_tuple(axis)
    prepared = _prepare(op, binder, axis, keepdims, out_dtype, names, *fingerprints)
    kind, like, layouts = prepared.kind, arrays[prepared.first], prepared.layouts
    device = prepared.device
    stream = 0 if device == HOST else kind.stream(like, device)
    others: Sequence[int] = ()
    if prepared.guests:
        theirs = [guest.stream((*arrays, out)[at], device) for at, guest in prepared.guests]
        stream, others = streams.choose(device, [stream, *theirs])

    result = out
    if out is None:
        result = capture.result(kind, like, layouts[-1], device, stream)
        pointers += (probe(result, "out")[0],)
    for index, low, high in prepared.hazards:
        if low < pointers[index] - pointers[-1] < high:
            _check_overlap(names[index], layouts[index], pointers[index], layouts[-1], pointers[-1])

    if prepared.program.launches and device == HOST:
        host.run(prepared.program, layouts, pointers, fresh_output=out is None)
    elif prepared.program.launches:
        room = prepared.workspace and capture.workspace(
            kind, like, prepared.workspace, device, stream
        )
        if others:
            streams.order(device, others, [stream])
        prepared.program.run_on_gpu(device, (*pointers, room[0] if room else 0), stream)
        if others:
            streams.order(device, [stream], others)
        if prepared.blocks and not capture.is_active(device, stream):
            gpu.get(device).synchronize(stream)
    return kind.finish(like, result) if out is None else result
