"""Follows a model's operators through passes, to the kernels that they end in.

TVM drops source spans. But a variable keeps its name until fusion, and fusion joins the names of
the functions that it joins, so the names carry the marks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import tvm
from tvm import relax

# The attribute of an imported module that lists its ONNX nodes.
_NODES = "tvm_softmax.nodes"
_MARK = re.compile(r"_at(\d+)at")


def _bindings(module: tvm.IRModule) -> Iterator[Any]:
    """In the order in which they run, with those of both branches of an `if`."""

    def within(body: Any) -> Iterator[Any]:
        for binding in (each for block in body.blocks for each in block.bindings):
            if isinstance(binding.value, relax.If):
                yield from within(binding.value.true_branch)
                yield from within(binding.value.false_branch)
            yield binding

    for _, function in sorted(module.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(function, relax.Function):
            yield from within(function.body)


def _op(value: Any) -> str:
    return getattr(getattr(value, "op", None), "name", "")


def _callee(value: Any) -> str | None:
    return value.args[0].name_hint if _op(value).startswith("relax.call_tir") else None


def operator_names(module: tvm.IRModule) -> list[str]:
    """An operator's number is its place here."""
    return [_op(each.value) for each in _bindings(module)]


def calls(module: tvm.IRModule) -> list[str]:
    """The name of the PrimFunc in each call of one."""
    return [name for each in _bindings(module) if (name := _callee(each.value))]


@relax.expr_functor.mutator
class _Marker(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, variables: Mapping[Any, int], callees: Any) -> None:
        super().__init__(module)
        self._variables, self._callees = variables, callees

    def visit_var_def_(self, var: Any) -> Any:
        mark = self._variables.get(var)
        return var if mark is None else type(var)(f"value_at{mark}at", var.ty)

    visit_dataflow_var_def_ = visit_var_def_

    def visit_call_(self, original: Any) -> Any:
        call = self.visit_expr_post_order(original)
        if (callee := self._callees.get(original)) is None:
            return call
        return relax.Call(call.op, [callee, *call.args[1:]], call.attrs, call.ty_args)


def _marked(module: tvm.IRModule, variables: Mapping[Any, int], callees: Any) -> tvm.IRModule:
    marker, module = _Marker(module, variables, callees), module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = marker.visit_expr(function)
    return module


def _marks(module: tvm.IRModule) -> dict[Any, int]:
    """A variable with no mark is a step towards the first that uses it, and takes that one's."""
    marks: dict[Any, int] = {}
    for binding in reversed([*_bindings(module)]):
        if own := _MARK.search(binding.var.name):
            marks[binding.var] = int(own[1])
        if binding.var in marks:
            marks |= dict.fromkeys(relax.analysis.free_vars(binding.value), marks[binding.var])
    return marks


def with_nodes(module: tvm.IRModule, graph: Any, values: Mapping[str, Any]) -> tvm.IRModule:
    """Marks what each node of an ONNX graph gives. `values` has the expression for each name."""
    # The first node that gives a value made it: later ones, such as Identity, pass it on.
    places = {
        values[name]: place
        for place, node in reversed([*enumerate(graph.node)])
        for name in node.output
        if isinstance(values.get(name), relax.Var | tvm.ir.Call)
    }
    found = ((b.var, places.get(b.var, places.get(b.value))) for b in _bindings(module))
    names = [node.name or f"{node.op_type}({node.output[0]})" for node in graph.node]
    marks = {var: place for var, place in found if place is not None}
    return _marked(module, marks, {}).with_attr(_NODES, names)


def nodes_of(module: tvm.IRModule) -> dict[int, str]:
    """The ONNX node behind each of the module's operators, by the operator's number."""
    names = module.attrs.get(_NODES, ()) if module.attrs else ()
    marks = _marks(module) if names else {}
    numbered = enumerate(_bindings(module))
    return {n: str(names[marks[each.var]]) for n, each in numbered if each.var in marks}


def _with_own_callees(module: tvm.IRModule) -> tvm.IRModule:
    """Gives each new call a name for its function that no other operator's call has."""
    builder, marks, callees = relax.BlockBuilder(module.clone()), _marks(module), {}
    for binding in _bindings(module):
        name = _callee(binding.value)
        if name and not _MARK.search(name) and binding.var in marks:
            marked = f"{name}_at{marks[binding.var]}at"
            # The attribute keeps the builder from giving back an equal function.
            own = module[name].without_attr("global_symbol").with_attr(_NODES, marked)
            callees[binding.value] = builder.add_func(own, marked)
    return _marked(builder.get(), {}, callees) if callees else module


def operators_in(module: tvm.IRModule, passes: Sequence[Any]) -> tuple[Any, dict[str, set[int]]]:
    """What `passes` make of the module, and the numbers of the operators in each function of it."""
    fused = tvm.transform.Sequential(passes)(module)
    marked = _marked(module, {each.var: n for n, each in enumerate(_bindings(module))}, {})
    for each in passes:
        marked = each(_with_own_callees(marked))
    # Marks keep equal functions apart, so the real names come from a run without them. That run may
    # fuse a shared function otherwise: there, each call is taken for all that it may stand for.
    names, twins = calls(fused), calls(_with_own_callees(marked))
    a, b = ([re.sub(rf"{_MARK.pattern}|[\d_]", "", n) for n in each] for each in (names, twins))
    operators: dict[str, set[int]] = {name: set() for name in names}
    for kind, start, end, first, last in SequenceMatcher(None, a, b, False).get_opcodes():
        for step, name in enumerate(names[start:end]):
            found = twins[first + step] if kind == "equal" else "".join(twins[first:last])
            operators[name].update(map(int, _MARK.findall(found)))
    return fused, operators
