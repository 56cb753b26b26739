"""The first release's way to fuse an epilogue into an operator, as a row graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ..api.definitions import Operator
from ..api.operators import NAMED_OPS, OPERANDS, definition_of, describe, options_of
from ..cuda import gpu
from ..planner.plan import Plan
from ..runtime import calls, programs
from ..runtime.arrays import placed, probe
from ..workload.workload import Workload


class Form(NamedTuple):
    op: str
    epilogues: tuple[Callable[..., Any], ...] = ()

    def then(self, epilogue: Callable[..., Any]) -> Form:
        return Form(self.op, (*self.epilogues, epilogue))


class _Binding(NamedTuple):
    plan: Plan
    form: Any


def __getattr__(op: str) -> Callable[..., Form]:
    if op not in NAMED_OPS:
        raise AttributeError(op)
    return lambda m, names: Form(op)


def bind(workload: Workload, plan: Plan, arch: str, form: Any = None) -> Any:
    return _Binding(plan, form) if form else programs.bind(workload, plan, arch)


def _own(op: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {n: x for n, x in inputs.items() if n in (*definition_of(op).own, *OPERANDS)}


@lru_cache(maxsize=256)
def _definition(maker: Any, names: tuple[str, ...]) -> Operator:
    def function(inputs: Mapping[str, Any], **options: Any) -> Any:
        from .. import ops

        form = maker(None, names)

        def after(result: Any, *values: Any) -> Any:
            for epilogue in form.epilogues:
                result = epilogue(result, dict(zip(names, values, strict=True)))
            return result

        own = getattr(ops, form.op)(**_own(form.op, inputs), **options)
        return ops.elementwise(after, own, *(x.astype(own.dtype) for x in inputs.values()))

    return Operator("form", function)


def call(
    op: str,
    inputs: Mapping[str, Any],
    axis: Any = None,
    keepdims: bool = False,
    out_dtype: str | None = None,
    out: Any = None,
    binder: Any = calls.planned,
) -> Any:
    given = {"axis": axis, "keepdims": keepdims, "out_dtype": out_dtype}
    options: Any = {name: value for name, value in given.items() if name in options_of(op)}
    layouts = {name: placed(probe(x, name)[1], name)[0] for name, x in _own(op, inputs).items()}
    bound = binder(describe(op, layouts, **options)[0], gpu.default_device())
    if not isinstance(bound, _Binding):
        return calls.call(definition_of(op), _own(op, inputs), out, binder, **options)
    return calls.call(_definition(bound.form, tuple(inputs)), inputs, out, **options)
