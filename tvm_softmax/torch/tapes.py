"""Calls on tensors, noted down once for each layout and then repeated with no checks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.layouts import VECTOR_BYTES
from ..runtime.arrays import LOW_POINTER
from ..runtime.calls import Describer, Repeater, call

# Takes what `runtime.calls.call` does, with a list of new tensors for `out`.
Caller = Callable[..., None]
# Makes its calls on the tensors, and gives its results.
Work = Callable[[Sequence[Tensor], Caller], list[Tensor]]


class Room(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # How many bytes past a vector's boundary it starts.
    phase: int

    @classmethod
    def of(cls, x: Tensor) -> Room:
        return cls(tuple(x.shape), x.stride(), x.dtype, x.data_ptr() % VECTOR_BYTES)


def signature(tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
    """All that the calls depend on, or None if some tensor has no memory."""
    key: tuple[Any, ...] = ()
    try:
        for x in tensors:
            pointer = x.data_ptr()
            if pointer < LOW_POINTER and pointer <= x.storage_offset() * x.itemsize:
                return None
            key += x.shape, x.stride(), x.dtype, x.device, pointer % VECTOR_BYTES
    except RuntimeError:
        return None
    return key


class Tape:
    """A tensor is called by its place among `inputs` and then `made`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._seen = list(tensors)
        self.made: list[Room] = []
        # Each with its arguments: an int is a place, and a float itself.
        self.calls: list[tuple[Repeater, list[int | float]]] = []
        self.returned: list[int] = []
        self.inputs: list[Room] = []
        self.device = tensors[0].device
        self.repeats = 0
        # Those that `native` knows under each key, with which results had a gradient.
        self.backwards = defaultdict[Hashable, dict[Tape, tuple[int, ...]]](dict)

    @classmethod
    def record(cls, work: Work, tensors: Sequence[Tensor]) -> tuple[Tape, list[Tensor]]:
        tensors = [x.detach() for x in tensors]  # One that is passed twice gets two places.
        tape = cls(tensors)
        results = work(tensors, tape._call)
        tape.returned = [*map(tape._place, results)]
        tape.inputs, tape._seen = [*map(Room.of, tensors)], []
        return tape, results

    def _place(self, x: Tensor) -> int:
        if not any(x is each for each in self._seen):
            self._seen.append(x)
            self.made.append(Room.of(x))
        return [x is each for each in self._seen].index(True)

    def _call(
        self, what: Describer, inputs: Mapping[str, Any], outs: Sequence[Tensor], **options: Any
    ) -> None:
        call(what, inputs, tuple(outs), **options)
        given = *inputs.values(), *outs
        arguments = [self._place(x) if isinstance(x, Tensor) else float(x) for x in given]
        self.calls.append((Repeater(what, inputs, outs, **options), arguments))

    def repeat(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.repeats += 1
        every, device = list(tensors), self.device
        for shape, strides, dtype, _ in self.made:
            every.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        pointers = [x.data_ptr() for x in every]
        for repeater, arguments in self.calls:
            repeater(every[0], [pointers[n] if type(n) is int else n for n in arguments])
        return [every[n] for n in self.returned]
