"""An expression of a row graph as a CUDA device function.

As TensorIR it would meet TVM's simplifier, which treats floats as exact: it makes `x != x` false
and `(x + y) - y` just `x`. TVM also prints a float64 with 15 decimals, and branches on a select.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import te

from ..cuda.launch import WARP
from ..graph.expressions import Expression, apply, walk
from ..graph.interpreter import MATH
from ..graph.padding import EXISTS
from ..graph.rewrites import WRAPPING
from ..graph.row_graph import Reduction, sides
from ..ops.compat import Expr, Reducer, tirx
from ..support.dtypes import ITEMSIZE, is_float, register_dtype
from .intrinsics import C_TYPES, device_function, from_word

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
# {f} is the suffix of the math library's float32 functions.
_FLOAT = {
    "div": "{0} / {1}",
    "rounded_mul": "__{kind}mul_rn({0}, {1})",
    "rounded_add": "__{kind}add_rn({0}, {1})",
    "mod": "fmod{f}({0}, {1})",
    **dict.fromkeys(("max_number", "maximum"), "ts_max_nan({0}, {1})"),
    **dict.fromkeys(("min_number", "minimum"), "ts_min_nan({0}, {1})"),
    "ldexp": "ldexp{f}({0}, (int){1})",
    "sigmoid": "1 / (1 + exp{f}(-{0}))",
    "fast_exp": "ts_ex2({0} * 1.442695041f)",
    "fast_log": "ts_lg2({0}) * 0.693147181f",
    "fast_reciprocal": "ts_rcp({0})",
    # The steps of the assembler's own 1 / x, less its call for exponents that no count has.
    "inverse_count": "fminf(fmaf(ts_rcp({0}), -fmaf({0}, ts_rcp({0}), -1), ts_rcp({0})), "
    "__uint_as_float(0x7f800000))",
    "fast_rsqrt": "ts_rsqrt({0})",
    "fast_sigmoid": "ts_rcp(1 + ts_ex2({0} * -1.442695041f))",
}
# Both sides of a select are computed, and so are threads past the end. No divisor may trap.
_QUOTIENT = "({1} == 0 ? 0 : {1} + 1 == 0 && {1} < 0 ? -{0} : {0} / {1})"
_REMAINDER = "({1} == 0 || ({1} + 1 == 0 && {1} < 0) ? 0 : {0} % {1})"
_ROUNDED_UP = f"({_REMAINDER} != 0 && ({{0}} < 0) != ({{1}} < 0))"
_INTEGER = {
    **dict.fromkeys(("max_number", "maximum"), "{0} > {1} ? {0} : {1}"),
    **dict.fromkeys(("min_number", "minimum"), "{0} < {1} ? {0} : {1}"),
    "div": _QUOTIENT,
    "div_by_positive": "{0} / {1}",
    "mod": _REMAINDER,
    "floordiv": f"{_QUOTIENT} - {_ROUNDED_UP}",
    "floormod": f"{_REMAINDER} + {_ROUNDED_UP} * {{1}}",
    "fabs": "{0} < 0 ? 0 - ({unsigned}){0} : {0}",
    # C leaves a count beyond the type's width undefined, and the overflow of a signed type.
    "lshift": "(unsigned long long){1} < {bits} ? ({unsigned}){0} << {1} : 0",
    "rshift": "(unsigned long long){1} < {bits} ? {0} >> {1} : {0} < 0 ? -1 : 0",
    **{
        f"wrapping_{op}": f"({{unsigned}}){{0}} {_OPERATORS[op]} ({{unsigned}}){{1}}"
        for op in WRAPPING
    },
}
# With more, a copy for each of a thread's elements can take minutes to compile.
_MOST_ROUTINES = 2
_ROUNDED = {
    "float16": "__half2float(__float2half_rn({0}))",
    "bfloat16": "__bfloat162float(__float2bfloat16_rn({0}))",
}
_ANY_TYPE = {"select": "{0} ? {1} : {2}", "isnan": "{0} != {0}", "cast": "{0}"}


def _helper(name: str, parameters: str, instruction: str, since: int, exact: str) -> str:
    inputs = ', "f"(y)' * ("y" in parameters)
    return (
        f"__forceinline__ __device__ float {name}({parameters}) {{\n"
        f"#if defined(__CUDACC__) && __CUDA_ARCH__ >= {since}\n"
        f'  asm("{instruction}.f32 %0, %1{", %2" * bool(inputs)};" : "=f"(x) : "f"(x){inputs});\n'
        f"  return x;\n#else\n  return {exact};\n#endif\n}}\n"
    )


def _nan_wins(kind: str) -> str:
    name, exact = f"ts_{kind}_nan", f"x {'>' if kind == 'max' else '<'} y || x != x ? x : y"
    wide = f"__forceinline__ __device__ double {name}(double x, double y) {{ return {exact}; }}\n"
    return _helper(name, "float x, float y", f"{kind}.NaN", 800, exact) + wide


# Asking for single instructions here keeps fast math away from all other code.
_HELPERS = {f"ts_{kind}_nan": _nan_wins(kind) for kind in ("max", "min")} | {
    f"ts_{op}": _helper(f"ts_{op}", "float x", f"{op}.approx.ftz", 0, f"__flush_to_zero({exact})")
    for op, exact in (
        ("ex2", "exp2f(x)"),
        ("lg2", "log2f(x)"),
        ("rcp", "1.0f / x"),
        ("rsqrt", "rsqrtf(x)"),
    )
}


def c_literal(value: Any, dtype: str) -> str:
    if not is_float(dtype):
        return (
            f"({C_TYPES[dtype]}){value % (1 << 64)}ull" if abs(value) >> 31 else f"({int(value)})"
        )
    number = np.asarray(value, dtype)
    if math.isfinite(value):
        return f"({number[()]!s}{'f' * (dtype == 'float32')})"
    convert = "__uint_as_float" if dtype == "float32" else "__longlong_as_double"
    return f"{convert}({number.view(f'u{number.itemsize}').item():#x})"


def _is_finite(node: Expression) -> bool:
    """True of a constant, an integer, and a share of one, such as the weight of a resize."""
    if node.op in ("mul", "rounded_mul") and node.args[1].op == "constant":
        return abs(node.args[1].value) <= 1 and _is_finite(node.args[0])
    if node.op == "cast":
        return not is_float(node.args[0].dtype)
    return node.op == "constant" and math.isfinite(node.value)


def _lowest(dtype: str) -> float | None:
    return float(np.finfo(dtype).min) if is_float(dtype) else None


def c_formula(node: Expression, args: Sequence[str]) -> str:
    op, suffix = node.op, "f" * (node.dtype == "float32")
    if op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[op]} {args[1]}"
    if op == "extern" or (op in MATH and is_float(node.dtype)):
        return f"{node.value or op + suffix}({', '.join(args)})"
    if op == "max_number" and is_float(node.dtype) and all(map(_is_finite, node.args)):
        return f"fmax{suffix}({', '.join(args)})"  # Unlike our assembly, the compiler can fold it.
    if op == "max_number" and not node.varies and node.args[1].equals(_lowest(node.dtype)):
        # A softmax's shift. As assembly it is scheduled worse, which costs packed rows 3%.
        return "{0} < {1} ? {1} : {0}".format(*args)
    if op == "not":
        return ("!" if node.dtype == "bool" else "~") + args[0]
    if op == "popcount":
        return f"__popcll({args[0]} & {(1 << 8 * ITEMSIZE[node.dtype]) - 1}ull)"
    if op == "reinterpret":
        own = C_TYPES[node.args[0].dtype]
        return f"[]({own} x) {{ return *({C_TYPES[node.dtype]}*)&x; }}({args[0]})"
    if op == "narrow":
        return _ROUNDED[node.value].format(*args)
    if op == "gather":
        table, offset, inside = args
        is_half = is_float(node.value) and ITEMSIZE[node.value] == 2
        element = f"((const {C_TYPES['uint16' if is_half else node.value]}*){table})[{offset}]"
        outside = c_literal(math.nan if is_float(node.dtype) else 0, node.dtype)
        return (
            f"{inside} ? {from_word(node.value, element, '0') if is_half else element} : {outside}"
        )
    formulas = _ANY_TYPE | (_FLOAT if is_float(node.dtype) else _INTEGER)
    if op not in formulas:
        raise ValueError(f"{op} needs a floating-point value, not {node.dtype}")
    bits = 8 * ITEMSIZE[node.dtype]
    unsigned = C_TYPES[f"uint{max(bits, 32)}"]
    return formulas[op].format(*args, f=suffix, kind=suffix or "d", bits=bits, unsigned=unsigned)


def _statements(
    roots: Sequence[Expression], given: Mapping[Expression, str]
) -> tuple[str, list[str]]:
    """Lines that compute `roots`, and what each is called in them."""
    names, lines = dict(given), list[str]()
    for node in walk(roots, given.__contains__):
        if node.op == "constant":
            names[node] = c_literal(node.value, node.dtype)
        elif node not in names:
            names[node] = f"v{len(lines)}"
            formula = c_formula(node, [names[arg] for arg in node.args])
            lines.append(f"{C_TYPES[node.dtype]} {names[node]} = {formula};\n")
    return "".join(lines), [names[root] for root in roots]


def helpers_for(body: str) -> str:
    """The definitions that code made of these formulas needs."""
    used = ((name.upper(), source) for name, source in _HELPERS.items() if f"{name}(" in body)
    return "".join(f"#ifndef {name}\n#define {name}\n{source}#endif\n" for name, source in used)


def _function(
    label: str,
    dtype: str,
    given: Mapping[Expression, str],
    body: str,
    args: Iterable[Expr],
    inlined: bool = True,
) -> Expr:
    parameters = ", ".join(f"{C_TYPES[node.dtype]} {name}" for node, name in given.items())
    head = helpers_for(body)
    digest = hashlib.sha256(f"{dtype}{parameters}{body}".encode()).hexdigest()[:12]
    name = f"ts_{label}_{digest}"
    return device_function(
        register_dtype(dtype), name, parameters, body, *args, head=head, inlined=inlined
    )


def _is_routine(node: Expression) -> bool:
    """Whether it takes dozens of instructions, with branches."""
    if is_float(node.dtype):
        return node.op in ("sin", "cos", "tan", "pow", "mod", "fmod")
    return node.op in ("div", "mod", "floordiv", "floormod") and node.args[1].op != "constant"


def computed(
    value: Expression, leaf: Callable[[Expression], Expr], known: Container[Expression] = ()
) -> Expr:
    """`leaf` gives what has no arguments, and what is `known`."""
    if value in known:
        return leaf(value)
    nodes = walk([value], known.__contains__)
    leaves = [n for n in nodes if n in known or not (n.args or n.op in ("constant", "extern"))]
    given = {node: f"a{index}" for index, node in enumerate(leaves)}
    lines, (result,) = _statements([value], given)
    routines = sum(_is_routine(node) for node in nodes if node not in given)
    body, inlined = f"{lines}return {result};", routines <= _MOST_ROUTINES
    return _function(value.op, value.dtype, given, body, map(leaf, leaves), inlined)


def literal(value: Expression) -> Expr:
    return computed(value, lambda _: None)


def combined(
    reduction: Reduction, left: Sequence[Expr], right: Sequence[Expr], where: Expr = None
) -> tuple[Expr, ...]:
    """Unless `where` holds, just `left`."""

    def leaf(node: Expression) -> Expr:
        return where if node is EXISTS else (left if node.op == "left" else right)[node.value]

    made = list(reduction.combiners)
    if where is not None:
        made = [apply("select", EXISTS, c, sides(n, c.dtype)[0]) for n, c in enumerate(made)]
    return tuple(computed(combiner, leaf) for combiner in made)


def reducer(reduction: Reduction) -> Reducer:
    return te.comm_reducer(
        lambda left, right: combined(reduction, left, right),
        lambda *_: tuple(map(literal, reduction.identities)),
    )


def counting_reducer(reduction: Reduction) -> Reducer:
    """It takes one term more, an int32 that says whether the others count."""
    return te.comm_reducer(
        lambda left, right: (*combined(reduction, left, right, where=right[-1] > 0), left[-1]),
        lambda *_: (*map(literal, reduction.identities), tirx.const(0)),
    )


def across_lanes(
    reduction: Reduction, which: int, own: Sequence[Expr], stride: int, count: int
) -> Expr:
    """Reduces over `count` lanes of a warp that lie `stride` apart; all get result number `which`.

    TVM's own cross-thread reduction shuffles only neighbouring lanes, which spatial tiles lack.
    """
    if count == 1:
        return own[which]
    assert stride * count <= WARP
    pairs = [sides(n, result.dtype) for n, result in enumerate(reduction.results)]
    mine = {left: f"x{n}" for n, (left, _) in enumerate(pairs)}
    theirs = {right: f"y{n}" for n, (_, right) in enumerate(pairs)}
    lines, results = _statements(reduction.combiners, mine | theirs)
    shuffles = "".join(
        f"{C_TYPES[side.dtype]} y{n} = __shfl_xor_sync(0xffffffffu, +x{n}, distance);\n"
        for n, side in enumerate(theirs)
    )
    step = shuffles + lines + "".join(f"x{n} = {name};\n" for n, name in enumerate(results))
    loop = f"for (int distance = {stride}; distance < {stride * count}; distance *= 2)"
    body = f"#pragma unroll\n{loop} {{\n{step}}}\nreturn x{which};"
    return _function("lanes", reduction.results[which].dtype, mine, body, own)
