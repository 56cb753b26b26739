"""Rewrites that make a graph cheaper, and give one form to what people write in several."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import reduce

import numpy as np

from .expressions import Expression, apply, constant, holds, is_reduction, results_in, rewrite, walk
from .interpreter import FUNCTIONS, function_of
from .sizes import Size

# These use the GPU's approximate instructions: a few units in the last place off, and 0 for
# results below 1e-38. They exist in float32 only.
_APPROXIMATE = {"exp": "fast_exp", "log": "fast_log", "sigmoid": "fast_sigmoid"}
WRAPPING = ("add", "sub", "mul")
_PRODUCTS = ("mul", "rounded_mul")


def folded(node: Expression) -> Expression:
    if node.op == "select" and node.args[0].op == "constant":
        return node.args[1 if node.args[0].value else 2]
    if node.op in FUNCTIONS and all(arg.op == "constant" for arg in node.args):
        values = [np.asarray(arg.value, arg.dtype) for arg in node.args]
        return constant(function_of(node, values), node.dtype)
    return node


def approximate(node: Expression) -> Expression:
    if node.dtype != "float32":
        return node
    if node.op == "div" and node.args[0].equals(1):
        return apply("fast_reciprocal", node.args[1])
    return Expression(_APPROXIMATE.get(node.op, node.op), node.dtype, node.args, node.value)


def simplified(outputs: Sequence[Expression], length: Size) -> list[Expression]:
    """`length` is how many elements a row has."""

    def rule(node: Expression) -> Expression:
        args = node.args
        if node.op == "mul" and {arg.op for arg in args} <= {"size", "length"}:
            first, second = (length if arg.op == "length" else arg.value for arg in args)
            node = Expression("size", node.dtype, (), first * second)
        # As a length, it gives rows of every size the same graph.
        if node.op == "size" and node.value == length:
            return Expression("length", node.dtype)
        if node.op == "div" and args[0].op == "sum" and length and args[1].equals(length):
            return apply("div", args[0], Expression("length", node.dtype))
        if node.op == "pow" and args[1].op == "constant" and args[1].value in (2, 3, 4):
            return reduce(lambda a, b: apply("mul", a, b), [args[0]] * int(args[1].value))
        if node.op == "sigmoid" and length != 1:
            return approximate(node)
        if node.op in ("tanh", "erf") and args[0].op == "div" and length != 1:
            dividend, divisor = args[0].args
            # These flatten out, so a last bit of their argument is at most one of their result.
            if divisor.op == "constant" and 2**-100 < abs(divisor.value) < 2**100:
                return apply(
                    node.op, apply("mul", dividend, constant(1 / divisor.value, node.dtype))
                )
        if node.op == "exp" and args[0].op == "sub":
            logit, peak = args[0].args
            return approximate(node) if peak.op == "max" and peak.args == (logit,) else node
        return folded(node)

    outputs = rewrite(outputs, rule)
    # The compiler may fuse a product into a sum in one place and not in another. The largest logit
    # would then exceed the maximum, and an argmax find nothing that equals it.
    compared = walk((n.args[0] for n in walk(outputs) if n.op in ("max", "min")), is_reduction)
    products = {node for node in compared if node.op == "mul"}
    made: dict[Expression, Expression] = {}
    for node in walk(outputs):
        made[node] = node.with_args(made[arg] for arg in node.args)
        if node in products and node.dtype.startswith("float"):
            made[node] = apply("rounded_mul", *made[node].args)
    return [made[output] for output in outputs]


def with_row_divisions(value: Expression) -> Expression:
    """Divides by a row's value with one reciprocal for the row, and means share theirs.
    A correction step restores the
    rounding of a true division, so that `x / max(x)` is 1 and a quantiser rounds as NumPy does."""

    def rule(node: Expression) -> Expression:
        if (node.op, node.dtype) != ("div", "float32") or node.args[1].varies:
            return node
        if not node.varies and node.args[1].op != "length":
            return node
        one, small = constant(1, node.dtype), constant(2.0**-100, node.dtype)
        # The reciprocal of a tiny divisor would overflow.
        is_tiny = holds("lt", apply("fabs", node.args[1]), small)
        scale = apply("select", is_tiny, constant(2.0**64, node.dtype), one)
        is_count = node.args[1].op == "length"
        dividend, divisor = (arg if is_count else apply("mul", arg, scale) for arg in node.args)
        inverse = apply("div", one, divisor)
        guess = apply("mul", dividend, inverse)
        rest = apply("fma", guess, apply("mul", divisor, constant(-1, node.dtype)), dividend)
        better = apply("fma", rest, inverse, guess)
        # Infinities make it NaN, and zeros lose their sign.
        is_usable = holds("gt", apply("fabs", better), constant(0, node.dtype))
        return rewrite([apply("select", is_usable, better, guess)], folded, stop=is_reduction)[0]

    return rewrite([value], rule, stop=is_reduction)[0]


def with_checked_norms(value: Expression) -> Expression:
    """Makes NaN of a norm's factor, rsqrt(squares + eps), where the squares have overflowed or
    vanished. It would be 0 or infinite, and a row of zeros looks like an answer."""

    def is_squares(result: Expression) -> bool:
        term = result.args[0]
        return result.op == "sum" and term.op in _PRODUCTS and term.args[0] is term.args[1]

    def checked(factor: Expression) -> Expression:
        if factor.op != "rsqrt" or factor.varies or not any(map(is_squares, results_in([factor]))):
            return factor
        (total,) = factor.args
        least, most, nan = (
            constant(n, total.dtype) for n in (np.finfo(total.dtype).tiny, np.inf, np.nan)
        )
        is_usable = holds("and", holds("ge", total, least), holds("lt", total, most))
        # The test takes the place of the instructions that `rsqrt` spends on subnormal numbers.
        normal = apply("fast_rsqrt", total) if total.dtype == "float32" else factor
        return apply("select", is_usable, normal, nan)

    def rule(node: Expression) -> Expression:
        return node.with_args(map(checked, node.args)) if node.op in _PRODUCTS else node

    return rewrite([value], rule, stop=lambda node: not node.varies)[0]


def as_computed(value: Expression) -> Expression:
    """An element's value, as a kernel with reductions computes it."""
    return with_row_divisions(with_checked_norms(value))


def with_wrapping(
    value: Expression, indices: Container[int], known: Container[Expression]
) -> Expression:
    """Integers that come from data wrap around, as NumPy's do. A compiler may take it that they
    never overflow, and so finds `x + 1 > x` true. `indices` are the inputs that are no data."""

    def is_data(node: Expression) -> bool:
        return node.op in ("load", "row_load", "gather") and node.value not in indices

    from_data, made = set[Expression](), dict[Expression, Expression]()
    for node in walk([value]):
        if is_data(node) or not from_data.isdisjoint(node.args):
            from_data.add(node)
    for node in walk([value], known.__contains__):
        made[node] = node if node in known else node.with_args(made[arg] for arg in node.args)
        if node in from_data and node not in known and node.op in WRAPPING and "int" in node.dtype:
            made[node] = Expression(f"wrapping_{node.op}", node.dtype, made[node].args)
    return made[value]
