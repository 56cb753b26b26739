"""Moves a thread's elements between memory and registers, in the widest aligned accesses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tvm import te

from ..graph.workload import Operand
from ..ops.compat import Expr, tirx
from ..support.dtypes import ITEMSIZE, numpy_dtype
from . import intrinsics
from .stages import LocalStage, Stages


class Place(NamedTuple):
    """Where the vectors of a fragment lie in one array."""

    memory: str
    dtype: str
    # (repeat, item) -> the element offset of the vector's first lane.
    start: LocalStage
    # Elements that one access moves; `start` is a multiple of it.
    width: int = 1
    lane_stride: Expr = 1
    # A looser test than the fragment's, where memory has room for vectors that do not exist.
    exists: LocalStage | None = None
    # Where elements repeat: (repeat, item) -> how many lanes there are before the next one.
    lanes_left: LocalStage | None = None
    # Whether every repeat has the first one's elements, and exists only if that does.
    is_shared: bool = False
    # Where the last vector is cut short: repeat -> how many of its lanes exist.
    lanes: LocalStage | None = None
    # Where `start` is no multiple of `width`, these move the units instead. Units are indexed by
    # (item, repeat, access, unit), and `load` is given the one that stands for absent elements.
    load: Callable[[Expr], LocalStage] | None = None
    store: Callable[[LocalStage], None] | None = None


class Columns(NamedTuple):
    """For vectors that lie differently in each row. See `tiles.odd_rows`."""

    # (repeat, item, lane) -> whether a sum takes that element from here.
    counted: LocalStage
    # repeat -> how far the vectors lie past those of an aligned row.
    head: LocalStage


@dataclass(frozen=True)
class Fragment:
    """The elements that each thread takes, indexed by (repeat, item, lane)."""

    shape: tuple[int, int, int]
    # (repeat, item) -> whether that vector exists.
    exists: LocalStage
    place: Callable[[Operand], Place]
    # The same test for a row that is taken to exist. Often it always holds, and masks fall away.
    within: LocalStage | None = None
    columns: Columns | None = None

    def in_row(self, repeat: Expr, item: Expr) -> Expr:
        return (self.within or self.exists)(repeat, item)


@dataclass(frozen=True)
class Held:
    """An operand in registers: (repeat, item, lane) -> its value, at least 32 bits wide."""

    value: LocalStage
    # For 16-bit values that came two to a word: (repeat, item, lane) -> that lane's word.
    word: LocalStage | None = None

    def __call__(self, *indices: Expr) -> Expr:
        return self.value(*indices)


def unit_of_memory(place: Place) -> tuple[str, int]:
    """The type that accesses are made of, and how many elements it holds."""
    itemsize = ITEMSIZE[place.dtype]
    if itemsize >= 4:
        return place.dtype, 1
    size = min(4, itemsize * place.width)
    return f"uint{8 * size}", size // itemsize


def constant_unit(value: float, dtype: str, unit: str) -> Expr:
    """A `unit` whose elements of `dtype` are all `value`."""
    elements = np.full(np.dtype(unit).itemsize // ITEMSIZE[dtype], value, numpy_dtype(dtype))
    return tirx.const(elements.view(unit).item(), unit)


def _units(
    stages: Stages, fragment: Fragment, place: Place, is_stored: bool = False
) -> tuple[tuple[int, ...], LocalStage]:
    """The shape (item, repeat, access, unit), and the unit of memory at such an index.

    Repeats are neighbours in memory, so they go back to back: the two halves of a sector that are
    written far apart in time cost a fifth more.
    """
    dtype, per_unit = unit_of_memory(place)
    repeat, items, lanes = fragment.shape
    units = place.width // per_unit
    view = stages.view(place.memory, dtype)

    def number(item: Expr, repeat: Expr, access: Expr) -> Expr:
        return (place.start(repeat, item) + access * place.width * place.lane_stride) // place.width

    shape = items, repeat, lanes // place.width
    # The compiler splits a vector's store if it loses sight of the alignment, as it does in a long
    # sum. A stage keeps TVM from multiplying that sum out.
    is_hidden = is_stored and units > 1 and stages.has_long_offsets
    vector = stages.compute("number", shape, number) if is_hidden else number
    # Written as a multiple so that TVM sees the alignment and emits one vector access.
    return (*shape, units), lambda *i: view(vector(*i[:3]) * units + i[3])


def _exists(
    fragment: Fragment, place: Place, item: Expr, repeat: Expr, access: Expr, _: Expr
) -> Expr:
    exists = (place.exists or fragment.exists)(repeat, item)
    return te.all(exists, access < place.lanes(repeat)) if place.lanes else exists


def load(
    stages: Stages,
    fragment: Fragment,
    operand: Operand,
    absent: float = 0,
    packed: bool = False,
) -> Held:
    """Past its end the operand reads as `absent`. With `packed`, each use widens a value anew."""
    place = fragment.place(operand)
    if operand.role == "index":
        return Held(lambda repeat, item, lane: place.start(repeat, item) + lane * place.lane_stride)
    if fragment.shape[0] > 1 and place.is_shared:
        once = load(stages, replace(fragment, shape=(1, *fragment.shape[1:])), operand, absent)
        return Held(lambda _, item, lane: once(0, item, lane))
    if fragment.shape[2] > 1 and place.lanes_left:
        return _load_repeated(stages, fragment, operand, absent)
    if (
        fragment.shape[2] > 1
        and isinstance(place.lane_stride, tirx.IntImm)
        and place.lane_stride.value == 0
    ):
        one = load(stages, replace(fragment, shape=(*fragment.shape[:2], 1)), operand, absent)
        return Held(lambda repeat, item, _: one(repeat, item, 0))
    dtype, per_unit = unit_of_memory(place)
    shape, unit_at = _units(stages, fragment, place)
    filler = constant_unit(absent, place.dtype, dtype)

    def loaded(*i: Expr) -> Expr:
        return te.if_then_else(_exists(fragment, place, *i), unit_at(*i), filler)

    units = (
        place.load(filler)
        if place.load
        else stages.compute(operand.name, shape, loaded, vectorized=shape[-1] > 1)
    )

    def unit_of(repeat: Expr, item: Expr, lane: Expr) -> Expr:
        return units(item, repeat, lane // place.width, lane % place.width // per_unit)

    def value(repeat: Expr, item: Expr, lane: Expr) -> Expr:
        unit = unit_of(repeat, item, lane)
        if ITEMSIZE[place.dtype] >= 4:
            return unit
        return intrinsics.widen(place.dtype, unit, lane % per_unit, anew=packed)

    return Held(value, unit_of if ITEMSIZE[place.dtype] == per_unit == 2 else None)


def prefetch(
    stages: Stages, fragment: Fragment, operand: Operand, wanted: LocalStage, cache: str = "L1"
) -> None:
    """Asks the cache for the operand's vectors, which takes no registers."""
    place, memory = (
        fragment.place(operand),
        stages.view(operand.name, f"uint{8 * operand.itemsize}"),
    )

    def ask(repeat: Expr, item: Expr) -> Expr:
        exists = te.all(wanted(), fragment.exists(repeat, item))
        return intrinsics.prefetch(memory(place.start(repeat, item)), exists, cache)

    stages.effect("prefetch", ask, fragment.shape[:2])


def keep_writable(stages: Stages, operand: Operand) -> None:
    """In a model TVM marks inputs `__restrict__`, so they come through the read-only cache path.
    That costs 15% where packed tiles share sectors."""
    memory = stages.view(operand.name, f"uint{8 * operand.itemsize}")
    stages.effect("writable", lambda: intrinsics.escape(memory(0)))


def _load_repeated(stages: Stages, fragment: Fragment, operand: Operand, absent: float) -> Held:
    """A vector meets at most two of the operand's elements."""
    place, (*shape, lanes) = fragment.place(operand), fragment.shape
    assert place.lanes_left
    left = stages.compute("lanes_left", shape, place.lanes_left)

    def last(*i: Expr) -> Expr:
        return place.start(*i) + (left(*i) < lanes).astype("int32") * place.lane_stride

    single = replace(fragment, shape=(shape[0], shape[1], 1))
    first, second = (
        load(stages, each, operand, absent)
        for each in (single, replace(single, place=lambda _: place._replace(start=last)))
    )
    return Held(
        lambda r, item, lane: tirx.Select(
            lane < left(r, item), first(r, item, 0), second(r, item, 0)
        )
    )


def store(
    stages: Stages, fragment: Fragment, operand: Operand, value: LocalStage, in_turn: bool = False
) -> None:
    """Rounds `value(repeat, item, lane)` to the operand's type and writes it. Left alone, the
    assembler computes most items before it writes any. `in_turn` gives each a branch of its own."""
    place = fragment.place(operand)
    dtype, per_unit = unit_of_memory(place)
    shape, unit_at = _units(stages, fragment, place, is_stored=True)

    def rounded(item: Expr, repeat: Expr, access: Expr, unit: Expr) -> Expr:
        first = access * place.width + unit * per_unit
        values = [value(repeat, item, first + lane) for lane in range(per_unit)]
        if ITEMSIZE[place.dtype] >= 4:
            return values[0]
        return intrinsics.narrow(place.dtype, values).astype(dtype)

    if place.store:
        return place.store(stages.compute("rounded", shape, rounded))

    def whole(item: Expr, repeat: Expr, access: Expr) -> tuple[Expr, ...]:
        at = item, repeat, access
        wanted = te.all(intrinsics.own_branch(item), _exists(fragment, place, *at, 0))
        return unit_at(*at, 0), *(rounded(*at, unit) for unit in range(shape[-1])), wanted

    if in_turn and shape[0] > 1 < shape[-1]:
        return stages.store(operand.name, shape[:-1], whole)
    # A vector is gathered in registers first; a lone value is computed under its own predicate.
    vectorized = shape[-1] > 1
    units = stages.compute("rounded", shape, rounded) if vectorized else rounded

    def access(*i: Expr) -> tuple[Expr, ...]:
        return unit_at(*i), units(*i), _exists(fragment, place, *i)

    stages.store(operand.name, shape, access, vectorized)
