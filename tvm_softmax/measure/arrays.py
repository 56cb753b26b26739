"""A workload's arrays on a machine, and a check of the result quick enough for every trial.

The reference is computed once, for a sample of rows. Only that sample comes back from the device,
with word of whether any element anywhere was left unwritten.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..graph.expressions import Expression
from ..graph.interpreter import Bounded, error_ratio, interpret, sums_across
from ..graph.merge_rules import with_plain_logarithms
from ..graph.row_graph import RowGraph
from ..graph.sizes import ceil_div, evaluate
from ..graph.totals import outputs_of, sums_in
from ..graph.workload import Operand, Workload
from ..runtime.programs import BoundProgram
from ..support.dtypes import is_float, numpy_dtype
from ..support.errors import DeviceError
from .machines import Machine
from .timing import REPLAYS

_MOST_SETS = 1000
# For all the sets, in units of a machine's `rotating_bytes`.
_MOST_ROOM = 8
_ALIGNMENT = 512
# Prime, so that the repeats line up with no shape.
_PERIOD = 262_139
# A reduction's result is small, so many more of its rows can be checked.
_SUMMED_ELEMENTS = 1 << 22
_BATCH_ELEMENTS = 1 << 17
_SCALAR = 0.5
# Buffers are filled and sampled in place, since whole ones are slow to move.
SOURCE = """
typedef unsigned char byte;
#define EACH(i, n) \\
  for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < n; \\
       i += gridDim.x * (long long)blockDim.x)
#ifdef __CUDACC_RTC__
typedef long long int64_t;
#endif

extern "C" __global__ void repeat(byte* out, int64_t n, const byte* pattern, int64_t period) {
  EACH(i, n) out[i] = pattern[i % period];
}
extern "C" __global__ void poison(byte* out, int64_t n) {
  EACH(i, n) out[i] = 255;
}
extern "C" __global__ void find_poison(byte* found, const byte* x, int64_t n, int width) {
  EACH(i, n) {
    int bits = 255;
    for (int k = 0; k < width; ++k) bits &= x[i * width + k];
    if (bits == 255) *found = 1;
  }
}
extern "C" __global__ void gather(byte* out, const byte* x, const int64_t* at, int64_t n) {
  EACH(i, n) out[i] = x[at[i]];
}
"""


def _pattern(workload: Any, name: str, count: int, positive: bool) -> np.ndarray:
    rng, dtype = np.random.default_rng(list(name.encode())), workload.arguments[name].dtype
    if not is_float(dtype):
        return (rng.random(count) < 0.9 if dtype == "bool" else rng.integers(0, 8, count)).astype(
            dtype
        )
    only_sums = all(each.results[0].op == "sum" for each in workload.graph.reductions)
    if positive or (workload.kind == "reduce" and only_sums):
        # Of one sign, so that a dropped part shows, and small enough for a float16 total.
        values = rng.random(count) * min(1, 2**14 / workload.length)
    else:
        values = rng.normal(0, 3, count)
    return values.astype(numpy_dtype(dtype))


def pitch_of(size: int) -> int:
    """The bytes from an array of `size` bytes to its twin in the next set."""
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def sets_of(machine: Machine, pitch: int) -> int:
    """So many that none is still in the cache when its turn comes again."""
    return min(ceil_div(machine.rotating_bytes, pitch), _MOST_SETS)


def uploaded(machine: Machine, array: np.ndarray, owner: ExitStack) -> int:
    pointer = machine.allocate(array.nbytes, owner)
    machine.upload(pointer, array)
    return pointer


def fill(machine: Machine, start: int, size: int, pattern: np.ndarray, owner: ExitStack) -> None:
    machine.launch(SOURCE, "repeat", start, size, uploaded(machine, pattern, owner), pattern.nbytes)


class _Sample(NamedTuple):
    """Some elements of an output: where their bytes are, room for them, and their right values."""

    places: int
    landing: int
    picked: np.ndarray
    exact: Bounded


class Arrays:
    """Rotating sets of inputs and outputs. They are freed with `owner`."""

    checked_elements = 1 << 15

    def __init__(
        self, machine: Machine, workload: Workload, owner: ExitStack, scalar: float | None = None
    ) -> None:
        self.machine, self.workload, self._owner = machine, workload, owner
        self._extents: Any = workload.extents
        self._scalar = _SCALAR if scalar is None else scalar
        arrays = {name: o for name, o in workload.arguments.items() if o.role != "scalar"}
        pitches = {name: pitch_of(workload.span(name) * o.itemsize) for name, o in arrays.items()}
        largest = pitches.get(workload.lead.name) or max(pitches.values())
        # A small lead, such as a table of labels, must not multiply a large output.
        largest = max(largest, sum(pitches.values()) // _MOST_ROOM)
        self.sets = sets_of(machine, largest)
        self._base: dict[str, int] = {}
        self._pitch: dict[str, int] = {}
        for name, pitch in pitches.items():
            self._allocate(name, pitch)
        self._rows = self._sample_rows()
        # A logarithm or a root of a negative number would make rows of NaN, which prove nothing.
        for positive in (False, True):
            self._positive = positive
            exact = self._fill_inputs()
            if not any(np.isnan(values).any() for values, _ in exact):
                break
        self._samples = list(map(self._sample, workload.outputs, exact))
        self._flag = self._on_machine(np.zeros(1, np.uint8))

    def _fill_inputs(self) -> list[Bounded]:
        """Gives the right results of the sampled rows."""
        workload = self.workload
        names = {each.name for each in workload.inputs if each.role not in ("scalar", "index")}
        patterns = {name: self._fill(name) for name in names}

        def load(rows: Any, place: int, gathered: Any = None) -> Any:
            operand = workload.inputs[place]
            if operand.role == "scalar":
                return self._scalar
            offsets = self._offsets(operand, rows) if gathered is None else gathered
            return (
                offsets
                if operand.role == "index"
                else patterns[operand.name].take(offsets % patterns[operand.name].size)
            )

        shape, sampled = (
            (len(self._rows[0]), evaluate(workload.length, {})),
            partial(load, self._rows),
        )
        if not workload.graph.sums:
            return interpret(with_plain_logarithms(workload.graph), shape, sampled)
        sums, pairs = self._sums(load), zip(workload.outputs, workload.graph.outputs, strict=True)
        return [
            interpret(RowGraph((v,), (True,)), shape, sampled, sums.get(o))[0] for o, v in pairs
        ]

    def _sums(self, load: Any) -> dict[Operand, dict[Expression, Bounded]]:
        """For each total, its sums at the sampled places. They take a pass over all rows."""
        workload: Any = self.workload
        pairs = [
            (o, n) for o, value in outputs_of(workload, "total").items() for n in sums_in(value)
        ]

        def batch(first: int) -> tuple[tuple[int, int], Any, Any]:
            rows = self._coordinates(np.arange(first, min(first + step, workload.rows)))
            places = [self._offsets(output, rows) for output, _ in pairs]
            return (len(rows[0]), workload.length), partial(load, rows), places

        step = ceil_div(_BATCH_ELEMENTS, workload.length)
        sizes = [(node, workload.span(output.name)) for output, node in pairs]
        sums = sums_across(sizes, map(batch, range(0, workload.rows, step)))
        found: dict[Operand, Any] = {output: {} for output, _ in pairs}
        for (output, node), both in zip(pairs, sums, strict=True):
            found[output][node] = tuple(each[self._offsets(output, self._rows)] for each in both)
        return found

    def _allocate(self, name: str, pitch: int) -> None:
        self._base[name] = self.machine.allocate(pitch * self.sets, self._owner)
        self._pitch[name] = pitch

    def _on_machine(self, array: np.ndarray) -> int:
        return uploaded(self.machine, array, self._owner)

    def _fill(self, name: str) -> np.ndarray:
        """Gives the pattern that its elements repeat."""
        pattern = _pattern(
            self.workload, name, min(self.workload.span(name), _PERIOD), self._positive
        )
        fill(self.machine, self._base[name], self._pitch[name] * self.sets, pattern, self._owner)
        return pattern

    def _sample_rows(self) -> tuple[Any, ...]:
        """The first row, the last, and some between, as an index for each kept dimension."""
        workload: Any = self.workload
        elements = _SUMMED_ELEMENTS if workload.kind == "reduce" else self.checked_elements
        count = min(max(elements // workload.length, 2), workload.rows, self.checked_elements)
        rows = np.random.default_rng(0).choice(workload.rows, count, replace=False)
        return self._coordinates(np.unique([0, *rows, workload.rows - 1]))

    def _coordinates(self, rows: np.ndarray) -> tuple[Any, ...]:
        return np.unravel_index(rows, [self._extents[dim] for dim in self.workload.kept_dims])

    def _offsets(self, operand: Any, rows: Any) -> Any:
        """Of those rows' elements, as (rows, length) or (rows, 1)."""

        def step(index: Any, dim: int) -> Any:
            is_last = dim == len(self._extents) - 1
            return index // (operand.repeats if is_last else 1) * operand.strides[dim]

        offsets = operand.skipped + sum(map(step, rows, self.workload.kept_dims))
        along = self.workload.reduced_dims
        for dim in along if any(operand.strides[dim] for dim in along) else ():
            offsets = offsets[..., None] + step(np.arange(self._extents[dim]), dim)
        return offsets.reshape(len(offsets), -1)

    def _sample(self, output: Operand, exact: Bounded) -> _Sample:
        offsets = self._offsets(output, self._rows)
        places = offsets.reshape(-1, 1) * output.itemsize + np.arange(output.itemsize)
        picked = np.zeros(offsets.shape, numpy_dtype(output.dtype))
        return _Sample(
            self._on_machine(places.astype(np.int64)), self._on_machine(picked), picked, exact
        )

    def pointer(self, name: str, index: int) -> int:
        return self._base[name] + index * self._pitch[name]

    def values(self, index: int) -> list[Any]:
        """What a `BoundProgram` takes for one set, except for the workspace."""
        return [
            self._scalar if each.role == "scalar" else self.pointer(name, index)
            for name, each in self.workload.arguments.items()
        ]

    def poison_output(self) -> None:
        for each in self.workload.outputs:
            self.machine.launch(SOURCE, "poison", self._base[each.name], self._pitch[each.name])

    def run(self, program: BoundProgram) -> str | None:
        """Once, on the first set, so that `fault` can judge it. Gives why it cannot be launched."""
        self.poison_output()
        try:
            self.machine.run(program, self.values(0))
        except DeviceError as error:
            self.machine.wait()  # This raises if it was the kernel that failed, and not its launch.
            return str(error)
        return None

    def seconds(self, program: BoundProgram, replays: int = REPLAYS) -> float:
        """Cold, on each set in turn."""
        return self.machine.seconds(program, self.values, self.sets, replays)

    def error(self) -> float:
        """How far the first set's sample is from float64, as a share of the promised bound."""
        ratios = []
        for output, (places, landing, picked, exact) in zip(
            self.workload.outputs, self._samples, strict=True
        ):
            self.machine.launch(
                SOURCE, "gather", landing, self._base[output.name], places, picked.nbytes
            )
            self.machine.download(picked, landing)
            ratios.append(error_ratio(picked, *exact))
        return max(ratios)

    def fault(self) -> str | None:
        """What is wrong with the first set's result, if anything."""
        machine, found = self.machine, np.zeros(1, np.uint8)
        machine.upload(self._flag, found)
        for each, sample in zip(self.workload.outputs, self._samples, strict=True):
            # As an integer the poison is -1 or the largest, which an index or a count never is.
            counts = each.role == "rows" and each.itemsize >= 4 and np.min(sample.exact[0]) >= 0
            if not (is_float(each.dtype) or each.dtype == "bool" or counts):
                continue
            out, count = self._base[each.name], self.workload.span(each.name)
            machine.launch(SOURCE, "find_poison", self._flag, out, count, each.itemsize)
        machine.download(found, self._flag)
        if found[0]:
            return "it left part of its result unwritten"
        error = self.error()
        return None if error <= 1 else f"its error is {error:.3g} times the promised bound"
