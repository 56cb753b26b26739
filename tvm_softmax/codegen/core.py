"""The steps that every family is made of: load a fragment, reduce it, write its results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm import te, tirx

from ..ops.forms import Expr, Totals
from . import access, intrinsics, reducing
from .access import ElementInputs, Fragment, Held
from .stages import Stage
from .tile import Tile


class Loaded(NamedTuple):
    """A fragment in registers. Its stages are indexed by (repeat, item, lane)."""

    fragment: Fragment
    inputs: Mapping[str, Held]
    element: Sequence[Stage]


def load(tile: Tile, fragments: Sequence[Fragment]) -> list[Loaded]:
    absent, padded = _free_padding(tile)
    # All loads come before any use, so that they are in flight together.
    loaded = [(fragment, _load_inputs(tile, fragment, absent)) for fragment in fragments]
    return [Loaded(*each, _elements(tile, *each, padded)) for each in loaded]


def _free_padding(tile: Tile) -> tuple[dict[str, float], set[int]]:
    """Where a predicated load can itself give the form's padding, which saves a select for each
    element: what those inputs read as when absent, and which components that pads."""
    form, dtype = tile.context.form, tile.workload.compute_dtype
    probes = {
        operand.name: tirx.Var(operand.name, "bool" if operand.dtype == "bool" else dtype)
        for operand in tile.workload.inputs
    }
    absent, padded = {}, set()
    for index, (value, padding) in enumerate(zip(form.load(probes), form.padding, strict=True)):
        for name in tile.operands.keys() & probes.keys():
            if value.same_as(probes[name]):
                absent[name] = padding
                padded.add(index)
            masked = isinstance(value, tirx.Select) and value.condition.same_as(probes[name])
            if masked and getattr(value.false_value, "value", None) == padding:
                padded.add(index)
    return absent, padded


def _load_inputs(tile: Tile, fragment: Fragment, absent: Mapping[str, float]) -> dict[str, Held]:
    inputs = {}
    dtype = tile.workload.compute_dtype
    for operand in tile.workload.inputs:
        name = operand.name
        if operand.by_value:
            inputs[name] = Held(lambda *_, name=name: tile.context.scalars[name])
        else:
            filler = absent.get(name, 0)
            inputs[name] = access.load(tile.stages, fragment, name, dtype, filler, tile.plan.packed)
    return inputs


def _elements(
    tile: Tile, fragment: Fragment, inputs: Mapping[str, Stage], padded: set[int]
) -> list[Stage]:
    form = tile.context.form

    def component(index: int) -> Stage:
        def value(*indices: Expr) -> Expr:
            loaded = form.load(ElementInputs(inputs, indices))[index]
            if isinstance(loaded, tirx.Select):
                loaded = intrinsics.select(loaded.condition, loaded.true_value, loaded.false_value)
            if index in padded:
                return loaded
            padding = tirx.const(form.padding[index], tile.workload.compute_dtype)
            return intrinsics.select(fragment.exists(*indices[:2]), loaded, padding)

        return value if tile.plan.packed else tile.stages.compute("element", fragment.shape, value)

    return [component(index) for index in range(len(form.padding))]


def reduce(tile: Tile, loaded: Sequence[Loaded], reach: reducing.Reach) -> list[Stage]:
    sources = [
        reducing.of_elements(tile, each.fragment.shape, each.element)._replace(
            peaks=_peaks(tile, each)
        )
        for each in loaded
    ]
    return reducing.reduce_rows(tile, sources, reach)


def _peaks(tile: Tile, loaded: Loaded) -> reducing.Source | None:
    """The largest of each lane's items, where packed logits can be compared as they are.

    That halves the comparisons. It also leaves the assembler no widened values to keep for the
    sum, which it would spill.
    """
    if not tile.plan.packed or tile.context.form.padding != (-math.inf,):
        return None
    as_loaded, _ = _free_padding(tile)
    if "x" not in as_loaded:  # It is scaled or biased first.
        return None
    word, dtype = loaded.inputs["x"].word, tile.operands["x"].dtype
    if word is None:
        return None
    repeats, items, lanes = loaded.fragment.shape
    lowest = access.constant_unit(-math.inf, dtype, "uint32")
    larger = te.comm_reducer(
        lambda first, second: intrinsics.larger_halves(dtype, first, second), lambda _: lowest
    )
    pairs = tile.stages.reduce(
        "peak", (repeats, lanes // 2), (items,), larger, lambda r, n, item: word(r, item, 2 * n)
    )

    def peak(repeat: Expr, _: Expr, lane: Expr) -> Expr:
        value = intrinsics.widen(dtype, pairs(repeat, lane // 2), lane % 2)
        return value.astype(tile.workload.compute_dtype)

    return reducing.of_elements(tile, (repeats, 1, lanes), [peak])


def finish(tile: Tile, row: Sequence[Stage], part: Sequence[Stage] | None = None) -> list[Stage]:
    """What the form's `store` needs to know of each row."""
    dtype = tile.workload.compute_dtype

    def finished(of_row: Sequence[Expr], of_part: Sequence[Expr] | None) -> Sequence[Expr]:
        return tile.context.form.finish(
            Totals(of_row, of_part or of_row, tile.length.astype(dtype))
        )

    def component(index: int) -> Stage:
        def value(*i: Expr) -> Expr:
            return finished([total(*i) for total in row], [total(*i) for total in part or ()])[
                index
            ]

        return tile.stages.compute("row", tile.totals_shape, value)

    count = len(finished([tirx.Var("total", dtype) for _ in row], None))
    return [component(index) for index in range(count)]


def write(tile: Tile, loaded: Sequence[Loaded], row: Sequence[Stage]) -> None:
    """Writes the result of each loaded element, or for a sum the result of each row."""
    if tile.workload.kind == "reduce":
        fragment = tile.row_results()
        loaded = [Loaded(fragment, _load_inputs(tile, fragment, {}), ())]
    for each in loaded:

        def result(*indices: Expr, each: Loaded = each) -> Expr:
            repeat, _, lane = indices
            position = lane if tile.totals_shape[1] > 1 else 0
            return tile.context.form.store(
                [stage(*indices) for stage in each.element],
                [stage(repeat, position) for stage in row],
                ElementInputs(each.inputs, indices),
            )

        access.store(tile.stages, each.fragment, "out", result)
