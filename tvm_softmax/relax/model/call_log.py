"""The calls of one run, to be made again with its large results written elsewhere."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tvm.runtime import Tensor

from ...support.dtypes import ITEMSIZE
from .operands import Results, for_each_tensor

# A smaller result is copied in about the time of a launch.
_FEWEST_BYTES = 4 << 20


def _span(tensor: Tensor) -> range:
    size = math.prod(tensor.shape) * ITEMSIZE.get(str(tensor.dtype), 8)
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


def _overlapping(span: range, others: Any) -> list[range]:
    spans = (_span(each) for each in others if isinstance(each, Tensor))
    return [each for each in spans if each.start < span.stop and span.start < each.stop]


class CallLog:
    def __init__(self) -> None:
        self._calls: list[tuple[Any, tuple[Any, ...]]] = []
        self._allocated: list[Tensor] = []
        self._is_whole = True

    def note(self, function: Any, name: str, result: Any, *arguments: Any) -> None:
        """After each call."""
        if name == "vm.builtin.alloc_tensor":
            self._allocated.append(result)
        elif not name.startswith(("vm.builtin.", "shape_func")):
            self._calls.append((function, arguments))
            # Others' functions may keep tensors where we cannot see them.
            is_plain = all(isinstance(each, Tensor | int | float) for each in arguments)
            self._is_whole &= is_plain and isinstance(result, int | None)

    def movable(self, results: Results) -> list[Tensor]:
        """Those that are large, and share their memory with nothing else."""
        tensors: list[Tensor] = []
        for_each_tensor(results, tensors.append)

        def is_alone(span: range) -> bool:
            uses = _overlapping(span, (x for _, arguments in self._calls for x in arguments))
            owners = (_overlapping(span, each) for each in (tensors, self._allocated))
            return set(uses) == {span} and all(each == [span] for each in owners)

        large = (each for each in tensors if len(_span(each)) >= _FEWEST_BYTES)
        return [each for each in large if self._is_whole and is_alone(_span(each))]

    def play(self, instead: Mapping[int, Tensor]) -> None:
        """`instead` has a tensor for the address of each one that is `movable`."""

        def moved(x: Any) -> Any:
            own = instead.get(x.data_ptr()) if isinstance(x, Tensor) else None
            return x if own is None else own._create_view(x.shape, x.dtype)

        for function, arguments in self._calls:
            function(*map(moved, arguments))
