"""Seeded softmax shapes that cover every family and both sides of the planner's thresholds."""

from __future__ import annotations

import random

from ..support.dtypes import ITEMSIZE
from .cases import BenchCase

_DTYPES = ("float32", "float16", "bfloat16")
_SMALLEST, _LARGEST = 20, 31  # log2 of a tensor's bytes
_RANDOM_SHAPES = 100


def _case(rng: random.Random, length: int, inner: int) -> BenchCase:
    dtype = rng.choice(_DTYPES)
    slice = length * inner * ITEMSIZE[dtype]
    wanted = 2 ** rng.uniform(_SMALLEST, _LARGEST)
    outer = max(int(wanted // slice), -(-(2**_SMALLEST) // slice))
    return BenchCase(
        f"{outer}x{length}x{inner}-{dtype}", "softmax", (outer, length, inner), (1,), dtype
    )


def _size(rng: random.Random, lowest: int, highest: float) -> int:
    """Log-uniform. Half are rounded to a multiple of 8, as most sizes in real models are."""
    size = round(2 ** rng.uniform(lowest, highest))
    return size // 8 * 8 if size >= 8 and rng.random() < 0.5 else size


def sweep_cases(seed: int = 0) -> list[BenchCase]:
    rng = random.Random(seed)
    # The planner's thresholds on the axis all lie at powers of two.
    shapes = [(2**power + past, 1) for power in range(1, 20) for past in (0, 1)]
    shapes += [(2**power + past, 1024) for power in range(3, 16, 2) for past in (0, 1)]
    shapes += [(2**20, 1), (2, 2**20), (21, 2**20), (2**20, 8)]
    for index in range(_RANDOM_SHAPES):
        length = _size(rng, 1, 20)
        room = min(20, _LARGEST - 2 - length.bit_length())
        shapes.append((length, 1 if index % 4 == 0 else _size(rng, 1, room)))
    cases = [_case(rng, length, inner) for length, inner in shapes]
    largest = BenchCase("32768x32768x1-float16", "softmax", (32768, 32768, 1), (1,), "float16")
    return list({case.name: case for case in [*cases, largest]}.values())
