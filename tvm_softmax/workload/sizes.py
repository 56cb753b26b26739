"""Extents and strides that may be unknown until run time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Symbolic:
    """`factor` times the product of the named run-time sizes."""

    names: tuple[str, ...]
    factor: int = 1

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Symbolic):
            return Symbolic(tuple(sorted(self.names + other.names)), self.factor * other.factor)
        return Symbolic(self.names, self.factor * other) if other else 0

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "*".join(self.names if self.factor == 1 else (str(self.factor), *self.names))


Size = int | Symbolic


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def common_divisor(*sizes: Size) -> int:
    """The largest number known to divide every one of `sizes`."""
    return math.gcd(*(size.factor if isinstance(size, Symbolic) else size for size in sizes))


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """`size` with its names replaced by `values`, which are integers or TVM expressions."""
    if not isinstance(size, Symbolic):
        return size
    return math.prod((values[name] for name in size.names), start=size.factor)


def names_in(sizes: Iterable[Size]) -> list[str]:
    return sorted({name for size in sizes if isinstance(size, Symbolic) for name in size.names})


def ceil_div(total: Any, step: int) -> Any:
    return (total + (step - 1)) // step


def ceil_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def floor_power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
