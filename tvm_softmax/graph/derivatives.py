"""The gradient of a reading, as readings: what its forward saves, and the steps of its backward."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import count
from typing import Any

from ..support.dtypes import accumulator, is_float
from .expressions import (
    Expression,
    across,
    apply,
    cast,
    constant,
    holds,
    is_reduction,
    rewrite,
    walk,
)
from .frames import Frame, Written, moving_axes, named_results, number, subscripts
from .gradients import NoGradientError, Seed, gradients
from .merge_rules import with_moments
from .merging import rounds
from .moments import distributed
from .reading.rows import READS, Access, Reading
from .row_graph import RowGraph
from .scattering import blends, scattered
from .sizes import magnitude

# A shorter row's results cost more to store and to load than to find again.
_LEAST_SAVED = 64
# Up to this, a tile over positions holds its rows. A map would load their results for each element.
_MOST_HELD = 4096


def _is_total(node: Expression) -> bool:
    return node.op == "across"


def _reads(values: Iterable[Expression], sources: Container[str]) -> bool:
    return any(node.op in READS and node.value.source in sources for node in walk(values))


def _rewritten(outputs: Sequence[Written], *how: Any, **more: Any) -> list[Written]:
    values = rewrite((each.value for each in outputs), *how, **more)
    return [each._replace(value=value) for each, value in zip(outputs, values, strict=True)]


def _rounds(outputs: Sequence[Written]) -> int:
    values = with_moments([each.value for each in outputs])
    return len(rounds(RowGraph(tuple(values), (True,) * len(values))))


def _quickest(outputs: Sequence[Written]) -> Sequence[Written]:
    return min(outputs, _rewritten(outputs, distributed), key=_rounds)


class Derivation:
    """Of the inputs named in `wanted`, which has the shape and type of each. The gradient of result
    `n` is the array "dy{n}", and that of input `x` is "d_x"."""

    def __init__(self, reading: Reading, wanted: Sequence[Access], saves: bool) -> None:
        self._reading, self._wanted, self._saves = reading, wanted, saves
        self._frame, self._results = Frame(reading.extents, reading.reduced), named_results(reading)
        self._dtype = accumulator(node.dtype for node in reading.graph.nodes)
        self.floating = tuple(n for n, each in enumerate(reading.outputs) if is_float(each.dtype))
        self._own = [*dict.fromkeys(each.source for each in reading.inputs if each.source)]
        self._given = [f"dy{n}" for n in self.floating]
        # What a backward cannot find from one row: slopes that hold sums across rows.
        self._saved: list[Written] = []
        self._seeds = {n: list(self._seeds_of(n)) for n in self.floating}
        self._loads: dict[Expression, Expression] = {}
        outputs, _ = self._gradients(self.floating)
        for node in self._worth_saving([each.value for each in outputs]) if saves else ():
            access = self._frame.dense("", node.dtype, self._frame.axes(False))
            self._loads[node] = self._save(access, node)

    @property
    def forward(self) -> Reading:
        """The reading's results, and then the arrays "saved0" and so on."""
        if not (self._saves and self._saved):
            return self._reading
        made = self._made(self._reading.name, _quickest([*self._results, *self._saved]))
        return made._replace(validity=self._reading.validity)

    def backward(self, given: Sequence[int]) -> list[Reading]:
        """The kernels to run, if only the results `given` have gradients."""
        outputs, later = self._gradients(given)
        outputs = _rewritten(outputs, given=self._loads)
        name = f"{self._reading.name}_gradient"
        first = [
            self._made(name, each) for each in ([] if self._saves else self._saved, outputs) if each
        ]
        steps = [*first, *later]
        if not self._saves:
            steps[0] = steps[0]._replace(validity=self._reading.validity)
        return steps

    def _made(self, name: str, results: Sequence[Written]) -> Reading:
        sources = [*self._own, *self._given, *(each.access.source for each in self._saved)]
        return self._frame.reading(name, results, sources)

    def _save(self, like: Access, value: Expression) -> Expression:
        access = like._replace(source=f"saved{len(self._saved)}", dtype=value.dtype)
        self._saved.append(Written(access, value, True))
        return self._frame.load(access)

    def _seeds_of(self, place: int) -> Iterator[Seed]:
        access, value, per_row = self._results[place]
        dy = self._frame.load(access._replace(source=f"dy{place}", dtype=self._dtype))
        inside = walk([value], _is_total)
        if not any(map(_is_total, inside)):
            yield Seed(value, dy, not per_row)
            return
        # Above its sums across rows it is a map, whose slopes are the same for all their terms.
        sources = {each.source for each in self._wanted}
        given = [node for node in inside if _is_total(node) or node.op in READS]
        leaves = [node for node in given if _reads([node], sources)]
        flat = {node: Expression("load", node.dtype, (), n) for n, node in enumerate(given)}
        seed = Seed(rewrite([value], given=flat)[0], constant(1, self._dtype), False)
        slopes = gradients([seed], [flat[leaf] for leaf in leaves], self._dtype)
        repeats = self._frame.size(set(self._frame.axes()) - moving_axes(access))
        for leaf in (each for each in leaves if flat[each] in slopes):
            (slope,) = rewrite([slopes[flat[leaf]]], given={b: a for a, b in flat.items()})
            if any(map(_is_total, walk([slope]))):
                slope = self._save(access, slope)
            gradient = apply("mul", dy, slope)
            if _is_total(leaf):
                yield Seed(leaf.args[0], gradient, not leaf.value)
            elif repeats == 0:
                raise NoGradientError("There is no gradient of an input beside an empty sum.")
            else:
                yield Seed(leaf, apply("div", gradient, number(repeats, self._dtype)), True)

    def _gradients(self, given: Sequence[int]) -> tuple[list[Written], list[Reading]]:
        """The results of the main kernel, and the kernels that put its pieces together."""
        seeds = [seed for n in given for seed in self._seeds[n]]
        nodes, sources = walk(s.value for s in seeds), [each.source for each in self._wanted]
        leaves = {n: n.value.source for n in nodes if n.op in READS} | blends(nodes)
        leaves = {node: source for node, source in leaves.items() if source in sources}
        found = gradients(seeds, leaves, self._dtype)
        frame, outputs, later = self._frame, list[Written](), list[Reading]()
        pieces, zero = (f"piece{n}" for n in count()), constant(0, self._dtype)
        for array in self._wanted:
            reads = [node for node, source in leaves.items() if source == array.source]
            own = {node: found[node] for node in reads if node in found}
            if whole := self._in_place(own or dict.fromkeys(reads, zero)):
                access = whole.access._replace(source=f"d_{array.source}", dtype=array.dtype)
                outputs.append(whole._replace(access=access))
                continue
            stored = {}
            for node, value in own.items():
                per_row = any(frame.reduced) and not node.varies
                axes = frame.axes(False if per_row else None)
                stored[node] = frame.dense(next(pieces), self._dtype, axes)
                outputs.append(Written(stored[node], value, per_row))
            later.append(scattered(frame, array, stored, self._dtype))
        return outputs, later

    def _in_place(self, own: Mapping[Expression, Expression]) -> Written | None:
        """An input's gradient where it is read: by one whole walk, and by labels in the row."""
        loads = [node for node in own if node.op in ("load", "row_load")]
        loads = loads or [self._row_around(node) for node in own if node.op == "gather"][:1]
        if len(loads) != 1 or not self._frame.is_whole(access := loads[0].value):
            return None
        (load,), frame = loads, self._frame
        value, axes = own.get(load, constant(0, self._dtype)), moving_axes(access)
        for node in (each for each in own if each is not load):
            if not axes.issuperset(frame.axes(True)) or not (test := self._is_picked(node, access)):
                return None
            value = apply("add", value, apply("select", test, own[node], constant(0, self._dtype)))
        per_row = load.op == "row_load"
        if axes != set(frame.axes(False if per_row else None)):
            return Written(access, across(value, per_row), True)
        return Written(access, value, per_row)

    def _row_around(self, gather: Expression) -> Expression:
        """A load of the rows that `gather` would pick from, if its other indices are labels."""
        frame, along = self._frame, self._frame.axes(True)
        row = tuple(frame.size([b for b in along if b > a]) * (a in along) for a in frame.axes())
        steps = (
            at.value.steps[0]
            if at.op in READS and not at.value.source
            else row
            if size != 1
            else (0,) * len(row)
            for at, size in zip(subscripts(gather), gather.value.shape, strict=True)
        )
        return frame.load(
            gather.value._replace(steps=tuple(steps), starts=(0,) * len(gather.value.shape))
        )

    def _is_picked(self, gather: Expression, access: Access) -> Expression | None:
        """Whether an element is the one that `gather` takes from its row."""
        if gather.op != "gather" or gather.varies:
            return None
        frame, tests = self._frame, []
        for at, steps, size in zip(
            subscripts(gather), access.steps or (), access.shape, strict=True
        ):
            if all(frame.reduced[axis] for axis, step in enumerate(steps) if step):
                dtype = "int32" if isinstance(size, int) and size < 1 << 31 else "int64"
                label = apply("select", gather.args[1], cast(at, dtype), constant(-1, dtype))
                tests += [holds("eq", frame.position(steps, dtype), label)] * any(steps)
            elif at is not frame.position(steps, at.dtype):
                return None
        return reduce(partial(holds, "and"), tests) if tests else None

    def _worth_saving(self, values: Sequence[Expression]) -> list[Expression]:
        """The reductions that take the forward no further round. Where a value of them can stand
        for them, as 1 / sqrt(squares) can, the backward need not compute that either."""
        frame, sources = self._frame, {*self._given, *(s.access.source for s in self._saved)}
        length, nodes = magnitude(frame.size(frame.axes(True))), walk(values)
        known = [n for n in nodes if not n.varies and not _is_total(n) and not _reads([n], sources)]
        most = self._rounds_with()
        kept = [n for n in known if is_reduction(n) and self._rounds_with(n) <= most]

        def needed(saved: Sequence[Expression]) -> list[Expression]:
            return [node for node in walk(values, saved.__contains__) if node in saved]

        is_map = not any(is_reduction(n) and n not in kept for n in walk(values, kept.__contains__))
        if not most or length < (_MOST_HELD if is_map and not frame.reduced[-1] else _LEAST_SAVED):
            return []
        for node in known:
            results = [n for n in walk([node], kept.__contains__) if is_reduction(n) or n in kept]
            is_ready = is_float(node.dtype) and results and all(n in kept for n in results)
            if is_ready and len(needed([*kept, node])) <= len(needed(kept)):
                kept.append(node)
        return needed(kept)

    def _rounds_with(self, *more: Expression) -> int:
        results = [*self._results, *(self._results[0]._replace(value=each) for each in more)]
        return _rounds(_quickest(results))
