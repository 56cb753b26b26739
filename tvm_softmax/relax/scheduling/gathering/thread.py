"""What one thread computes: a tile of the result, with every stage inlined."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from ....codegen.intrinsics import C_TYPES
from ....codegen.scalars import c_formula, c_literal
from ....graph.expressions import Expression, NotRowWiseError, is_reduction, walk
from ....graph.layouts import VECTOR_BYTES
from ....graph.reading.inlining import TOO_LARGE, Stage
from ....graph.rewrites import WRAPPING
from ....graph.row_graph import Reduction
from ....graph.sizes import Size, Symbolic, exact_quotient, magnitude
from ....support.dtypes import ITEMSIZE
from .code import FALSE, TRUE, CExpr, Code, factors_of
from .polynomials import Polynomial, Variable

Element = CExpr | Polynomial
# One for each vector of the tile.
Elements = tuple[Element, ...]
_INDEX_TYPES = ("int32", "int64")
_MOST_LINES = 20_000
_SMALL = 1 << 30
_MOST_STAGED_BYTES = 192


class Share(NamedTuple):
    """`lanes` elements along the last axis, at `repeat` neighbouring places along `axis`."""

    lanes: int
    repeat: int = 1
    axis: int = 0


def _size(size: Size) -> Polynomial:
    if not isinstance(size, Symbolic):
        return Polynomial((), size)
    names = (Polynomial.of(Variable(name, 0)) for name in size.names)
    return math.prod(names, start=Polynomial((), size.factor))


def _offset(indices: Sequence[Polynomial], shape: Sequence[Size]) -> Polynomial:
    offset = Polynomial()
    for index, size in zip(indices, shape, strict=True):
        offset = offset * _size(size) + index
    return offset


class Thread:
    """Writes `outputs`, which have one shape. Its code reads `thread`, the sizes, and the arrays by
    their keys."""

    def __init__(self, stages: Mapping[str, Stage], outputs: Sequence[str], tile: Share) -> None:
        self._stages, self.tile, self.code = stages, tile, Code(tile.lanes)
        self._known: dict[tuple[str, tuple[Elements, ...]], Elements] = {}
        self.outputs, self.shape = outputs, (shape := stages[outputs[0]].shape)
        places = self._places(shape)
        indices = tuple(zip(*places, strict=True))
        results = [self._elements(key, indices) for key in outputs]
        length = shape[tile.axis]
        is_ragged = exact_quotient(length, tile.repeat) is None
        for key, elements in zip(outputs, results, strict=True):
            for place, element in zip(places, elements, strict=True):
                exists = self.code.is_within(place[tile.axis], _size(length)) if is_ragged else TRUE
                dtype = stages[key].dtype
                self.code.store(key, dtype, _offset(place, shape), self._value(element), exists)

    def __str__(self) -> str:
        shape, dtype = " x ".join(map(str, self.shape)), self._stages[self.outputs[0]].dtype
        return f"{shape} {dtype}: {self.tile.repeat} x {self.tile.lanes} elements for each thread"

    def _places(self, shape: Sequence[Size]) -> list[list[Polynomial]]:
        code, (lanes, repeat, along) = self.code, self.tile
        counts = [_size(size) for size in shape]
        counts[-1] = _size(exact_quotient(shape[-1], lanes) or 0)
        counts[along] = code.quotient(counts[along] + (repeat - 1), Polynomial((), repeat))
        whole = math.prod(counts, start=Polynomial((), 1))
        # Straight from its threads, a warp would write long rows in scattered parts of sectors.
        sizes = [lanes * ITEMSIZE[self._stages[key].dtype] for key in self.outputs]
        code.limit_threads(whole, max(sizes) > VECTOR_BYTES and sum(sizes) <= _MOST_STAGED_BYTES)
        rest, first = code.variable("thread", 0, whole.bounds[1] - 1), list[Polynomial]()
        for count in reversed(counts[1:]):
            rest, own = code.split(rest, count)
            first.insert(0, own)
        first.insert(0, rest)
        first[-1] = first[-1] * lanes + code.lane
        for axis, size in enumerate(shape):
            if axis != along or repeat == 1:
                code.assume_within(first[axis], _size(size))
        return [
            [*first[:along], first[along] * repeat + n, *first[along + 1 :]] for n in range(repeat)
        ]

    def _value(self, element: Element) -> CExpr:
        return element if isinstance(element, CExpr) else self.code.number(element)

    def _elements(self, key: str, indices: tuple[Elements, ...]) -> Elements:
        if (key, indices) not in self._known:
            stage = self._stages[key]
            if len(self.code.lines) > _MOST_LINES:
                raise NotRowWiseError(TOO_LARGE)
            if stage.value is None:
                vectors = range(self.tile.repeat)
                made = tuple(self._load(key, [each[n] for each in indices]) for n in vectors)
            elif is_reduction(stage.value):
                made = self._reduced(stage, Reduction.of(stage.value), indices)
            else:
                made = self._computed(stage.value, indices)
            self._known[key, indices] = made
        return self._known[key, indices]

    def _load(self, key: str, indices: Sequence[Element]) -> Element:
        """Both sides of a choice are computed, so each load tests its own bounds."""
        code, stage = self.code, self._stages[key]
        at = [
            each
            if isinstance(each, Polynomial)
            else code.variable(each.text, -math.inf, math.inf, each.varies)
            for each in indices
        ]
        inside = [code.is_within(i, _size(n)) for i, n in zip(at, stage.shape, strict=True)]
        return code.load(key, stage.dtype, _offset(at, stage.shape), inside)

    def _reduced(self, stage: Stage, how: Reduction, indices: tuple[Elements, ...]) -> Elements:
        """The window's first axis runs fastest: along it, the tile's vectors share their loads."""
        (term,), (combiner,) = how.terms, how.combiners
        total = self._computed(how.identities[0], ())
        for tap in product(*(range(magnitude(size)) for size in reversed(stage.reduced))):
            own = ((Polynomial((), n),) * self.tile.repeat for n in reversed(tap))
            terms = self._computed(term, (*indices, *own))
            total = tuple(self._apply(combiner, two) for two in zip(total, terms, strict=True))
        return total

    def _computed(self, root: Expression, indices: tuple[Elements, ...]) -> Elements:
        made: dict[Expression, Elements] = {}
        for node in walk([root]):
            args = tuple(made[each] for each in node.args)
            if node.op == "axis":
                made[node] = indices[node.value]
            elif node.op == "read":
                made[node] = self._elements(node.value, args)
            else:
                vectors = range(self.tile.repeat)
                made[node] = tuple(self._apply(node, [each[n] for each in args]) for n in vectors)
        return made[root]

    def _apply(self, node: Expression, args: Sequence[Element]) -> Element:
        is_integer = node.dtype in _INDEX_TYPES
        if node.op == "size" or (node.op == "constant" and is_integer and abs(node.value) < _SMALL):
            return _size(node.value)
        if node.op == "constant":
            truth = TRUE if node.value else FALSE
            return truth if node.dtype == "bool" else CExpr(c_literal(node.value, node.dtype))
        indices = [each for each in args if isinstance(each, Polynomial)]
        if len(indices) == len(args) and (found := self._of_indices(node, *indices)) is not None:
            return found
        values = [*map(self._value, args)]
        if (node.op, node.dtype) == ("and", "bool"):
            return self.code.all_of(values)
        if node.op == "select" and values[0] in (TRUE, FALSE):
            return args[1 if values[0] == TRUE else 2]
        is_padded = node.op == "select" and values[2].text == c_literal(0, node.dtype)
        if is_padded and factors_of(values[0]) <= values[1].guards:
            return values[1]
        if node.op in WRAPPING and "int" in node.dtype:
            node = Expression(f"wrapping_{node.op}", node.dtype, node.args)
        texts = [
            f"(({C_TYPES[own.dtype]}){value.text})" if isinstance(arg, Polynomial) else value.text
            for own, arg, value in zip(node.args, args, values, strict=True)
        ]
        varies = any(each.varies for each in values)
        return self.code.value(C_TYPES[node.dtype], c_formula(node, texts), varies)

    def _of_indices(self, node: Expression, *args: Polynomial) -> Element | None:
        code, op = self.code, node.op
        if op == "cast" and node.dtype in _INDEX_TYPES:
            return args[0]
        if len(args) != 2:
            return None
        a, b = args
        if op in ("add", "sub", "mul"):
            return a + b if op == "add" else a - b if op == "sub" else a * b
        if op in ("lt", "le", "gt", "ge"):
            return code.is_negative((a - b if op[0] == "l" else b - a) - (op[1] == "e"))
        if op in ("min_number", "max_number"):
            return code.extreme(a, b, op == "max_number")
        is_floor = op.startswith("floor") or a.bounds[0] >= 0
        if op in ("floordiv", "floormod", "div", "mod") and is_floor and code.can_divide_by(b):
            quotient = code.quotient(a, b)
            return quotient if op.endswith("div") else code.assume_within(a - quotient * b, b)
        return None
