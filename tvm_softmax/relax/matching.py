"""Finds a softmax, a sum or a map in a PrimFunc, and states it as a workload and a form."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import tirx

from ..ops.forms import FORMS, Arithmetic, Expr, Form, Inputs
from ..planner import plan as geometry
from ..planner.plan import Plan
from ..planner.space import widest_vector
from ..support.dtypes import accumulator
from ..workload.sizes import Symbolic, evaluate
from ..workload.workload import VECTOR_BYTES, Layout, Workload, describe
from . import terms
from .reading import NotOursError, Reading, read, require
from .terms import Apply, Axis, Load, Number, Term, Total


class Core(NamedTuple):
    """The operator inside a fused function."""

    op: str
    # Its result; what surrounds that is the epilogue.
    result: Term
    # What it is applied to.
    argument: Term
    reduced: tuple[Axis, ...]


@dataclass(frozen=True)
class Match:
    workload: Workload
    reading: Reading
    core: Core | None
    names: Mapping[Load, str]

    def form(self, m: Arithmetic, sizes: Mapping[str, Expr]) -> Form:
        def evaluated(term: Term, inputs: Inputs, result: Expr = None) -> Expr:
            def given(part: Term) -> Expr:
                if isinstance(part, Load):
                    return inputs[self.names[part]]
                if isinstance(part, Number) and isinstance(part.value, Symbolic):
                    return evaluate(part.value, sizes).astype(part.dtype)
                return result if self.core and part == self.core.result else None

            return terms.expression(term, m.dtype, given)

        value, core = self.reading.value, self.core
        if isinstance(value, Apply) and value.op == "Cast" and "float" in value.args[0].dtype:
            value = value.args[0]  # The store rounds it.
        if core is None:
            return Form(store=lambda _, __, inputs: evaluated(value, inputs))
        plain = FORMS[core.op](m, ["x"])

        def load(inputs: Inputs) -> Any:
            x = evaluated(core.argument, inputs)
            if core.op != "reduce_sum" and not isinstance(core.argument, Load):
                # Rounds the logit, so that the maximum and the exponential see the same number.
                x = m.fma(x, m.number(1), m.number(0))
            return plain.load({"x": x})

        return replace(plain, load=load).then(lambda y, inputs: evaluated(value, inputs, y))


def match(function: tirx.PrimFunc) -> Match | None:
    """None for a function that stock TVM should schedule."""
    try:
        reading = read(function)
        has_total = any(isinstance(part, Total) for part in terms.parts(reading.value))
        return _reduction(reading) if has_total else _map(reading)
    except NotOursError:
        return None


def is_foldable(function: tirx.PrimFunc) -> bool:
    """Whether it is a map that a softmax can compute as it loads, and still read in order."""
    try:
        reading = read(function)
    except NotOursError:
        return False
    if any(isinstance(part, Total) for part in terms.parts(reading.value)):
        return False
    in_order = (load.strides == reading.output.strides for load in terms.loads(reading.value))
    return any(in_order) and not isinstance(reading.value, Load)


def _map(reading: Reading) -> Match:
    # TVM turns a plain copy into a view, as long as it can still see that it is one.
    require(not isinstance(reading.value, Load), "it only moves data")
    loads = sorted(terms.loads(reading.value), key=lambda load: -len(load.axes))
    require(any(load.axes == set(reading.axes) for load in loads), "it only broadcasts")
    workload, names = _describe("elementwise", reading, loads, reading.axes, ())
    require(_moves_whole_vectors(workload), "stock's kernel is as fast")
    return Match(workload, reading, None, names)


def _moves_whole_vectors(workload: Workload) -> bool:
    """Wide, coalesced accesses are all that a map of ours has over stock's."""
    moving = [array for array in workload.arrays if array.strides[-1] != 0]
    plan = Plan("map", geometry.WARP, widest_vector(workload), 1)
    dtypes = {array.dtype for array in workload.arrays} - {"bool"}
    return (
        plan.vector * max(array.itemsize for array in moving) == VECTOR_BYTES
        and all(geometry.access_width(workload, plan, array) == plan.vector for array in moving)
        and (workload.compute_dtype == "float32" or dtypes == {"float64"})
    )


def _reduction(reading: Reading) -> Match:
    cores = (_softmax(part, reading.axes) or _sum(part) for part in terms.parts(reading.value))
    core = next(filter(None, cores), None)
    if core is None:
        raise NotOursError("it has neither a softmax nor a plain sum")
    around = [*terms.parts(reading.value, core.result), *terms.parts(core.argument)]
    require(not any(isinstance(part, Total) for part in around), "it has further reductions")
    axes = tuple(dict.fromkeys((*reading.axes, *core.reduced)))
    before = terms.loads(core.argument)
    whole = [load for load in before if load.axes == set(axes) and load.dtype != "bool"]
    require(whole, "its result is broadcast")
    loads = list(dict.fromkeys([whole[0], *before, *terms.loads(reading.value, core.result)]))
    # `describe` sorts known strides by itself, but not symbolic ones.
    strides = dict(whole[0].strides)
    guess = dict.fromkeys(reading.sizes, 2)
    axes = tuple(sorted(axes, key=lambda axis: evaluate(strides[axis], guess), reverse=True))
    workload, names = _describe(core.op, reading, loads, axes, core.reduced)
    return Match(workload, reading, core, names)


def _sum(term: Term) -> Core | None:
    if isinstance(term, Total) and term.kind == "sum" and term.plain:
        return Core("reduce_sum", term, term.term, term.axes)
    return None


def _softmax(term: Term, axes: Collection[Axis]) -> Core | None:
    match term:
        case Apply(_, "Div", (Apply(_, "tirx.exp", (shifted,)), Total() as total)):
            op = "softmax"
        case Apply(_, "Sub", (shifted, Apply(_, "tirx.log", (Total() as total,)))):
            op = "log_softmax"
        case _:
            return None
    match shifted:
        case Apply(_, "Sub", (logit, Total(kind="max") as peak)) if total.kind == "sum":
            pass
        case _:
            return None
    summand = Apply(total.dtype, "tirx.exp", (shifted,))
    # An axis of length 1 is no axis here.
    for reduced in [(), *((axis,) for axis in axes)]:
        if _runs_along(peak, logit, reduced) and _runs_along(total, summand, reduced):
            return Core(op, term, logit, reduced)
    return None


def _runs_along(total: Total, term: Term, axes: tuple[Axis, ...]) -> bool:
    if [axis.extent for axis in axes] != [axis.extent for axis in total.axes]:
        return False
    return total.term == terms.renamed(term, dict(zip(axes, total.axes, strict=True)))


def _describe(
    op: str, reading: Reading, loads: list[Load], axes: tuple[Axis, ...], reduced: Collection[Axis]
) -> tuple[Workload, dict[Load, str]]:
    require(reading.output.dtype != "bool", "its result is boolean")
    # A leading axis of length 1 stands in where nothing else is reduced.
    unit = Axis(-1, 1)
    axes, reduced = (unit, *axes), reduced or (unit,)

    def layout(load: Load, collapsed: Collection[Axis] = ()) -> Layout:
        shape = tuple(1 if axis in collapsed else axis.extent for axis in axes)
        strides = tuple(dict(load.strides).get(axis, 0) for axis in axes)
        # `describe` takes one boolean input only, so these get their type back below.
        return Layout(shape, strides, load.dtype.replace("bool", "float16"))

    names = _names(op, loads)
    workload, _ = describe(
        op,
        {f"{name}_" if name == "mask" else name: layout(load) for load, name in names.items()},
        tuple(index for index, axis in enumerate(axes) if axis in reduced),
        keepdims=True,
        out=layout(reading.output, reduced if op == "reduce_sum" else ()),
    )
    pairs = zip(workload.inputs, names.items(), strict=True)
    inputs = tuple(replace(each, name=name, dtype=load.dtype) for each, (load, name) in pairs)
    compute_dtype = accumulator({part.dtype for part in terms.parts(reading.value)})
    return replace(workload, inputs=inputs, compute_dtype=compute_dtype), names


def _names(op: str, loads: list[Load]) -> dict[Load, str]:
    """The eager functions' names where they fit, so that both share their tuning records."""
    spare = {False: "bias", True: "mask"} if "softmax" in op else {}
    names = {loads[0]: "x"}
    for load in loads[1:]:
        names[load] = spare.pop(load.dtype == "bool", f"x{len(names)}")
    return names
