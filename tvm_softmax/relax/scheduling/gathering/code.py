"""The straight-line CUDA of one thread. Whatever is asked for twice is computed once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....codegen.intrinsics import C_TYPES, from_word
from ....graph.layouts import VECTOR_BYTES
from ....support.dtypes import ITEMSIZE, NARROW, widened
from .polynomials import Polynomial, Variable

THREADS = 128
VECTOR_TYPE = """\
#ifndef TS_VECTOR
#define TS_VECTOR
template <class T, int N> struct alignas(sizeof(T) * N) ts_vector { T at[N]; };
#endif
"""


class CExpr(NamedTuple):
    """In C. One that varies between the lanes is indexed by `lane`."""

    text: str
    varies: bool = False
    # A condition holds if all of these do.
    factors: frozenset[CExpr] | None = None
    # A load gives 0 unless all of these hold.
    guards: frozenset[CExpr] = frozenset()


TRUE, FALSE = CExpr("true", factors=frozenset()), CExpr("false")


def factors_of(condition: CExpr) -> frozenset[CExpr]:
    return frozenset([condition]) if condition.factors is None else condition.factors


def _memory_type(dtype: str) -> str:
    return C_TYPES["uint16" if dtype in NARROW else "uint8" if dtype == "bool" else dtype]


class Code:
    def __init__(self, lanes: int) -> None:
        self.lanes, self.lines = lanes, list[str]()
        self.lane = Polynomial.of(Variable("lane", 0, lanes - 1, True))
        # Whether each lane has a division of its own.
        self.divides_lanes = False
        self._made: dict[tuple[str, str], CExpr] = {}
        self._staged_rows = ""
        self._within: set[tuple[Polynomial, Polynomial]] = set()

    def limit_threads(self, count: Polynomial, is_staged: bool) -> None:
        """`is_staged` if each writes a row, through shared memory. All must then stay to help."""
        end = self.number(count).text
        if is_staged:
            self._staged_rows = end
            self.lines.append(f"unsigned own = thread % {THREADS}; long long first = thread - own;")
        self.lines.append(
            f"if (thread >= {end}) {f'thread = {end} - 1' if is_staged else 'return'};"
        )

    def _for_lanes(self, statement: str, step: int = 1) -> None:
        loop = f"for (int lane = 0; lane < {self.lanes}; lane += {step})"
        self.lines += ["#pragma unroll", f"{loop} {statement};"]

    def value(self, c_type: str, formula: str, varies: bool) -> CExpr:
        if (c_type, formula) not in self._made:
            name = f"v{len(self._made)}"
            self._made[c_type, formula] = CExpr(name + "[lane]" * varies, varies)
            if varies:
                self.lines.append(f"{c_type} {name}[{self.lanes}];")
                self._for_lanes(f"{name}[lane] = {formula}")
            else:
                self.lines.append(f"{c_type} {name} = {formula};")
        return self._made[c_type, formula]

    def variable(self, formula: str, low: float, high: float, varies: bool = False) -> Polynomial:
        c_type = Polynomial.of(Variable("", low, high)).c_type
        return Polynomial.of(Variable(self.value(c_type, formula, varies).text, low, high, varies))

    def number(self, index: Polynomial) -> CExpr:
        """Neighbouring indices share all but their starts, which instructions hold for free."""
        suffix = "" if index.c_type == "int" else "ll"
        if not index.terms:
            return CExpr(f"({index.start}{suffix})")
        terms = Polynomial(index.terms)
        made = self.value(terms.c_type, terms.text(lambda each: each.name), terms.varies)
        return made._replace(text=f"({made.text} + {index.start}{suffix})") if index.start else made

    def all_of(self, conditions: Iterable[CExpr]) -> CExpr:
        factors = frozenset().union(*map(factors_of, conditions))
        if not factors or FALSE in factors:
            return FALSE if factors else TRUE
        formula = " & ".join(sorted(each.text for each in factors))
        made = self.value("bool", formula, any(each.varies for each in factors))
        return made._replace(factors=factors)

    def is_negative(self, index: Polynomial) -> CExpr:
        low, high = index.bounds
        if high < 0 or low >= 0:
            return TRUE if high < 0 else FALSE
        index = index.coarsened()
        return self.value("bool", f"{self.number(index).text} < 0", index.varies)

    def is_within(self, index: Polynomial, size: Polynomial) -> CExpr:
        if (index, size) in self._within:
            return TRUE
        return self.all_of([self.is_negative(index * -1 - 1), self.is_negative(index - size)])

    def extreme(self, a: Polynomial, b: Polynomial, is_larger: bool) -> Polynomial:
        is_less = self.is_negative(a - b)
        if is_less in (TRUE, FALSE):
            return b if (is_less == TRUE) == is_larger else a
        first, second = (self.number(each).text for each in ((b, a) if is_larger else (a, b)))
        low, high = map(max if is_larger else min, a.bounds, b.bounds)
        formula = f"{is_less.text} ? {first} : {second}"
        return self.variable(formula, low, high, a.varies or b.varies)

    def assume_within(self, index: Polynomial, size: Polynomial) -> Polynomial:
        self._within.add((index, size))
        return index

    @staticmethod
    def can_divide_by(size: Polynomial) -> bool:
        """Whether it is a product of sizes."""
        is_single = len(size.terms) + bool(size.start) == 1
        return is_single and size.bounds[0] >= 0 and not size.varies

    def quotient(self, index: Polynomial, size: Polynomial) -> Polynomial:
        """Rounded down."""
        divisor = size.terms[0] if size.terms else ((), size.start)
        whole, rest = index.divided(divisor)
        if (rest, size) in self._within or (rest.bounds[0] >= 0 and (rest - size).bounds[1] < 0):
            return whole
        rest, least = rest.coarsened(divisor[1]), size.bounds[0]
        (low, high), top, bottom = rest.bounds, self.number(rest).text, self.number(size).text
        # A size of 0 must not trap.
        bottom = bottom if least else f"({bottom} ? {bottom} : 1)"
        formula = f"{top} / {bottom}" + f" - ({top} % {bottom} < 0)" * (low < 0)
        if low >= 0 and rest.c_type == size.c_type == "int":
            formula = f"(unsigned){formula}"
        low, high = (end if math.isinf(end) else end // max(least, 1) for end in (low, high))
        self.divides_lanes |= rest.varies
        return whole + self.variable(formula, min(low, 0), max(high, 0), rest.varies)

    def split(self, number: Polynomial, count: Polynomial) -> tuple[Polynomial, Polynomial]:
        """The quotient and the remainder as variables of their own. Neither is negative."""
        top, bottom = self.number(number).text, self.number(count).text
        top = f"(unsigned){top}" if number.c_type == "int" else top
        most, (fewest, largest) = number.bounds[1], count.bounds
        most = most if math.isinf(most) else most // max(fewest, 1)
        rest = self.variable(f"{top} % {bottom}", 0, largest - 1)
        return self.variable(f"{top} / {bottom}", 0, most), rest

    def _width(self, offset: Polynomial, dtype: str) -> int:
        """How many lanes one access can move."""
        shared, own = offset.by_lanes
        widest = VECTOR_BYTES // ITEMSIZE[dtype] if own == self.lane and own.terms else 1
        return math.gcd(widest, self.lanes, shared.common_factor, shared.start)

    def _vectors(self, dtype: str, width: int) -> str:
        """16-bit values travel two to a word."""
        if dtype in NARROW:
            return f"ts_vector<unsigned, {width // 2}>"
        return f"ts_vector<{_memory_type(dtype)}, {width}>"

    def load(self, array: str, dtype: str, offset: Polynomial, inside: Sequence[CExpr]) -> CExpr:
        guard, c_type = self.all_of(inside), C_TYPES[widened(dtype)]
        first = f"(const {_memory_type(dtype)}*){array}"
        if guard.varies or (width := self._width(offset, dtype)) == 1:
            element = f"({first})[{self.number(offset).text}]"
            varies = guard.varies or offset.varies
            read = self.value(_memory_type(dtype), f"{guard.text} ? {element} : 0", varies).text
            formula = from_word(dtype, read, "0") if dtype in NARROW else read
            return self.value(c_type, formula, varies)._replace(guards=factors_of(guard))
        kind, start = self._vectors(dtype, width), self.number(offset.by_lanes[0]).text
        read = f"((const {kind}*)({first} + {start}))[lane / {width}]"
        if (key := (guard.text, read)) not in self._made:
            self._made[key] = CExpr(name := f"v{len(self._made)}")
            self.lines.append(f"{kind} {name}[{self.lanes // width}] = {{}};")
            self._for_lanes(f"if ({guard.text}) {name}[lane / {width}] = {read}", width)
        formula = f"{self._made[key].text}[lane / {width}].at[lane % {width}]"
        if dtype in NARROW:
            formula = from_word(dtype, formula.removesuffix("]") + " / 2]", "lane % 2")
        return self.value(c_type, formula, True)._replace(guards=factors_of(guard))

    def store(self, array: str, dtype: str, offset: Polynomial, value: CExpr, guard: CExpr) -> None:
        """The lanes are neighbours in memory."""
        width, name = self._width(offset, dtype), f"v{len(self.lines)}_stored"
        held = f"{C_TYPES[widened(dtype)]} {name}[{self.lanes}];"
        self.lines.append(held)
        self._for_lanes(f"{name}[lane] = {value.text}")
        units = [f"{name}[lane + {n}]" for n in range(width)]
        if dtype in NARROW:
            pairs = zip(units[::2], units[1::2] or ["0"], strict=True)
            units = [f"ts_pair_of_{dtype}({low}, {high})" for low, high in pairs]
        place = f"({_memory_type(dtype)}*){array} + {self.number(offset.by_lanes[0]).text} + lane"
        kind = self._vectors(dtype, width) if width > 1 else _memory_type(dtype)
        whole = f"{kind}{{{{{', '.join(units)}}}}}" if width > 1 else units[0]
        if not self._staged_rows:
            self._for_lanes(f"if ({guard.text}) *({kind}*)({place}) = {whole}", width)
            return
        # An odd pitch spreads the rows over the banks.
        count, at = self.lanes // width, f"(lane / {width} * {THREADS} + own)"
        pitch, row = count | 1, f"{at} / {count}"
        self.lines.append(f"__shared__ {kind} {name}_rows[{THREADS * pitch}];")
        self._for_lanes(f"{name}_rows[own * {pitch} + lane / {width}] = {whole}", width)
        self.lines.append("__syncthreads();")
        self._for_lanes(
            f"if (first + {row} < {self._staged_rows}) (({kind}*){array})[first * {count} + {at}]"
            f" = {name}_rows[{row} * {pitch} + {at} % {count}]",
            width,
        )


def helpers_for(body: str) -> str:
    source = VECTOR_TYPE
    for dtype, pair in zip(NARROW, ("half2", "bfloat162"), strict=True):
        if (name := f"ts_pair_of_{dtype}") in body:
            header = "cuda_fp16.h" if dtype == "float16" else "cuda_bf16.h"
            source += (
                f"#ifndef {name.upper()}\n#define {name.upper()}\n#include <{header}>\n"
                f"__forceinline__ __device__ unsigned {name}(float low, float high) {{\n"
                f"  auto pair = __floats2{pair}_rn(low, high);\n  return *(unsigned*)&pair;\n"
                "}\n#endif\n"
            )
    return source
