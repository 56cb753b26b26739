"""A workload's arrays on a machine, and a check of the result quick enough for every trial.

The reference is computed once, for a sample of rows. Only that sample comes back from the device,
with word of whether any element anywhere was left unwritten.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..support.dtypes import numpy_dtype
from ..workload.sizes import ceil_div
from ..workload.workload import Operand, Workload
from . import reference
from .byte_kernels import SOURCE
from .machines import Machine

_MOST_SETS = 1000
_ALIGNMENT = 512
# Prime, so that the repeats line up with no shape.
_PERIOD = 262_139
# A reduction's result is small, so many more of its rows can be checked.
_SUMMED_ELEMENTS = 1 << 22
_SCALAR = 0.5


def _pattern(workload: Any, operand: Operand, count: int) -> Any:
    rng = np.random.default_rng(list(operand.name.encode()))
    if operand.dtype == "bool":
        return rng.random(count) < 0.9
    if workload.op in ("reduce_sum", "reduce_mean"):
        # Of one sign, so that a dropped part shows, and small enough for a float16 total.
        values = rng.random(count) * min(1, 2**14 / workload.length)
    elif operand.name == "y":
        values = rng.random(count) * (-20 if workload.op == "log_softmax_backward" else 1)
        values /= 1 if workload.op == "log_softmax_backward" else workload.length
    else:
        values = rng.normal(0, 3, count)
    return values.astype(numpy_dtype(operand.dtype))


class Arrays:
    """Rotating sets of inputs and outputs. They are freed with `owner`."""

    checked_elements = 1 << 15

    def __init__(
        self, machine: Machine, workload: Workload, owner: ExitStack, scalar: float | None = None
    ) -> None:
        self.machine, self.workload, self._owner = machine, workload, owner
        self._extents: Any = workload.extents
        self._scalar = _SCALAR if scalar is None else scalar
        pitches = [
            ceil_div(self._span(each) * each.itemsize, _ALIGNMENT) * _ALIGNMENT
            for each in workload.arrays
        ]
        self.sets = min(ceil_div(machine.rotating_bytes, pitches[0]), _MOST_SETS)
        self._base: dict[str, int] = {}
        self._pitch: dict[str, int] = {}
        for each, pitch in zip(workload.arrays, pitches, strict=True):
            self._allocate(each.name, pitch)
        self._rows = self._sample_rows()
        inputs = {
            each.name: self._scalar if each.by_value else self._sample(each, self._fill(each))
            for each in workload.inputs
        }
        axes = tuple(range(1, 1 + len(workload.reduced_dims)))
        self._exact = reference.expected(workload.op, inputs, axes, workload.compute_dtype)
        self._prepare_gather()

    def _span(self, operand: Operand) -> int:
        pairs = zip(self._extents, operand.strides, strict=True)
        return 1 + sum((extent - 1) * stride for extent, stride in pairs)

    def _allocate(self, name: str, pitch: int) -> None:
        self._base[name] = self.machine.allocate(pitch * self.sets, self._owner)
        self._pitch[name] = pitch

    def _on_machine(self, array: Any) -> int:
        pointer = self.machine.allocate(array.nbytes, self._owner)
        self.machine.upload(pointer, array)
        return pointer

    def _fill(self, operand: Operand) -> Any:
        """Gives the pattern that its elements repeat."""
        pattern = _pattern(self.workload, operand, min(self._span(operand), _PERIOD))
        base, size = self._base[operand.name], self._pitch[operand.name] * self.sets
        self.machine.launch(SOURCE, "repeat", base, size, self._on_machine(pattern), pattern.nbytes)
        return pattern

    def _sample_rows(self) -> tuple[Any, ...]:
        """The first row, the last, and some between, as an index for each kept dimension."""
        workload: Any = self.workload
        elements = _SUMMED_ELEMENTS if workload.kind == "reduce" else self.checked_elements
        count = min(max(elements // workload.length, 2), workload.rows, self.checked_elements)
        rows = np.random.default_rng(0).choice(workload.rows, count, replace=False)
        rows = np.unique([0, *rows, workload.rows - 1])
        return np.unravel_index(rows, [self._extents[dim] for dim in workload.kept_dims])

    def _sampled_offsets(self, operand: Operand) -> Any:
        workload = self.workload
        strides: Any = operand.strides
        pairs = zip(self._rows, workload.kept_dims, strict=True)
        offsets: Any = sum(index * strides[dim] for index, dim in pairs)
        one_for_each_row = workload.kind == "reduce" and operand == workload.output
        for dim in () if one_for_each_row else workload.reduced_dims:
            offsets = offsets[..., None] + np.arange(self._extents[dim]) * strides[dim]
        return offsets

    def _sample(self, operand: Operand, pattern: Any) -> Any:
        return pattern[self._sampled_offsets(operand) % pattern.size]

    def _prepare_gather(self) -> None:
        output = self.workload.output
        offsets = self._sampled_offsets(output)
        places = offsets.reshape(-1, 1) * output.itemsize + np.arange(output.itemsize)
        self._picked = np.zeros(offsets.size, numpy_dtype(output.dtype))
        self._places = self._on_machine(places.astype(np.int64))
        self._landing = self._on_machine(self._picked)
        self._flag = self._on_machine(np.zeros(1, np.uint8))

    def pointer(self, name: str, index: int) -> int:
        return self._base[name] + index * self._pitch[name]

    def values(self, index: int) -> list[Any]:
        """What a `BoundProgram` takes for one set, except for the workspace."""
        return [
            self._scalar if each.by_value else self.pointer(each.name, index)
            for each in (*self.workload.inputs, self.workload.output)
        ]

    def poison_output(self) -> None:
        name = self.workload.output.name
        self.machine.launch(SOURCE, "poison", self._base[name], self._pitch[name])

    def error(self) -> float:
        """How far the first set's sample is from float64, as a share of the promised bound."""
        out, picked = self._base[self.workload.output.name], self._picked
        self.machine.launch(SOURCE, "gather", self._landing, out, self._places, picked.nbytes)
        self.machine.download(picked, self._landing)
        return reference.error_ratio(picked, *self._exact)

    def fault(self) -> str | None:
        """What is wrong with the first set's result, if anything."""
        machine, workload = self.machine, self.workload
        out, found = self._base[workload.output.name], np.zeros(1, np.uint8)
        count: Any = workload.rows if workload.kind == "reduce" else math.prod(self._extents)
        machine.upload(self._flag, found)
        machine.launch(SOURCE, "find_poison", self._flag, out, count, workload.output.itemsize)
        machine.download(found, self._flag)
        if found[0]:
            return "it left part of its result unwritten"
        error = self.error()
        return None if error <= 1 else f"its error is {error:.3g} times the promised bound"
