"""The one autograd operator, as the ops `torch.ops.tvm_softmax.*.rows` and as a short cut for
plain tensors. A gradient is a call of it too, so it is traced and batched in the same way.

`torch.library.custom_op` would give zeros in forward mode and fail under `torch.func`. So the op
has an autograd kernel of its own, which like those of torch's ops sees one transform at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import native
from .dispatching import (
    SingleLevelFunction,
    are_plain,
    below_autograd,
    hidden_from_compiler,
    is_forward_mode,
    is_traced_for_onnx,
    is_under_jvp,
    one_transform_at_a_time,
    register_decomposition,
)
from .operations import How, Operation, Tensors, pulled_back, spread
from .tapes import Tape, signature

_LIBRARY = torch.library.Library("tvm_softmax", "FRAGMENT")
_SCHEMA = (
    "(Tensor[] tensors, str operation, SymInt[] integers, float[] numbers, ScalarType? dtype, "
    "int batches, int[] wanted, int[] given) -> Tensor[]"
)
_MOST_TAPES = 4096
# A traced graph has only the name of an operation, and may outlive whoever made it.
_traced: set[Operation] = set()


def repeated(operation: Operation, key: Hashable, tensors: Tensors) -> Tensors:
    """No results, unless `native` knows the call."""
    kind = operation.kinds.get(key)
    return native.replay(tensors, kind) if kind and torch.is_grad_enabled() else ()


def apply(operation: Operation, how: How, *tensors: Tensor, key: Hashable = None) -> Tensors:
    """A `key` names the call to `native` in place of `how`, which it and the tensors decide."""
    if not torch.compiler.is_compiling():
        key = key or how.key
        if results := repeated(operation, key, tensors):
            return results
    if are_plain(*tensors) and not is_forward_mode():
        wanted = _wanted(tensors)
        if not wanted:
            return _run(operation, how, tensors)[1]
        saving = how if how.given else How(*how[:4], wanted)
        node = _Node(operation, how, wanted, key)
        return _Rows.apply((node, partial(_run, operation, saving, tensors)), *tensors)
    if is_forward_mode():
        return operation.by_torch(how, tensors)
    # A wrapper such as DTensor has rules for torch's operators only.
    is_wrapped = any(hasattr(x, "__tensor_flatten__") for x in tensors)
    if is_wrapped or (not torch.compiler.is_compiling() and is_traced_for_onnx()):
        return _decomposed(operation, how, tensors)
    return operation.op(list(tensors), operation.name, *how)


def _wanted(tensors: Tensors) -> tuple[int, ...]:
    wanted = tuple([x.requires_grad for x in tensors]) if torch.is_grad_enabled() else ()
    return wanted if True in wanted else ()


def _run(operation: Operation, how: How, tensors: Tensors) -> tuple[Tape, list[Tensor]]:
    key = (layouts := signature(tensors)) and (how.key, layouts)
    if tape := operation.tapes.get(key):
        return tape, tape.repeat(tensors)
    tape, results = Tape.record(partial(operation.work, how), tensors)
    if key:
        if len(operation.tapes) >= _MOST_TAPES:
            operation.tapes.clear()
        operation.tapes[key] = tape
    return tape, results


class _Node(NamedTuple):
    """A call that autograd has recorded."""

    operation: Operation
    how: How
    wanted: tuple[int, ...]
    key: Hashable = None

    def pull_back(
        self, tape: Tape | None, dtype: torch.dtype, tensors: Tensors, given: tuple[int, ...]
    ) -> Tensors:
        """`tensors` are what the call kept, then the gradients that are `given`. `tape` is the
        call's own, and `dtype` that of its first input."""
        operation, how, wanted, key = self
        back = How(*how[:2], dtype if operation.saves_result else how.dtype, how[3], wanted, given)
        if how.given:
            inputs, _, dys = back.split(tensors)
            return pulled_back(partial(operation.by_torch, how), back, inputs, dys)
        if not tape or torch.is_grad_enabled() or is_forward_mode() or not are_plain(*tensors):
            return apply(operation, back, *tensors)
        backward, gradients = _run(operation, back, tensors)
        native.offer(operation, key, tape, backward, back, self.pull_back)
        return gradients


class _Rows(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[_Node, Callable[[], Any]], *tensors: Tensor) -> Any:
        node, compute = call
        operation, how = node[:2]
        tape, made = compute()
        count = len(made) if how.given or len(made) == 1 else operation.count(how, tensors)
        keeps_result = operation.saves_result and not how.given
        ctx.save_for_backward(*(made if keeps_result else (*tensors, *made[count:])))
        ctx.set_materialize_grads(False)
        ctx.pull_back = partial(node.pull_back, tape, tensors[0].dtype)
        ctx.wanted, ctx.count = node.wanted, count
        if not how.wanted:
            return tuple(made[:count])
        ctx.mark_non_differentiable(*made[count:])
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        dys = dys[: ctx.count]
        given = tuple([dy is not None for dy in dys])
        if True not in given:
            return (None,) * (1 + len(ctx.wanted))
        tensors = [*ctx.saved_tensors, *[dy for dy in dys if dy is not None]]
        return None, *spread(ctx.pull_back(tensors, given), ctx.wanted)


def _record(keys: Any, operation: Operation, how: How, tensors: Tensors) -> Tensors:
    def redispatch(how: How) -> list[Tensor]:
        return below_autograd(operation.op, keys, tensors, operation.name, *how)

    if is_forward_mode() or is_under_jvp():
        return operation.by_torch(how, tensors)
    if not (wanted := _wanted(tensors)):
        return redispatch(how)
    saves = not how.wanted and operation.can_save(tensors)

    def compute() -> tuple[None, list[Tensor]]:
        with torch.enable_grad():  # Enclosing transforms have yet to see this call.
            return None, redispatch(how._replace(wanted=wanted) if saves else how)

    with one_transform_at_a_time():
        return list(_Rows.apply((_Node(operation, how, wanted), compute), *tensors))


def _decomposed(operation: Operation, how: How, tensors: Tensors) -> list[Tensor]:
    results = (operation.by_torch if how.given or how.batches else operation.exported)(how, tensors)
    # What is saved is for our own gradient, which a graph of torch's operators does not have.
    return results + (operation.saved(how, tensors) if how.wanted and not how.given else [])


def _fake(operation: Operation, how: How, tensors: Tensors) -> list[Tensor]:
    _traced.add(operation)
    return operation.outs(how, tensors)


def _batched(batch: Any, dims: Any, operation: Operation, how: How, tensors: Tensors) -> Any:
    tensors = [
        x.expand(batch.batch_size, *x.shape) if at is None else x.movedim(at, 0)
        for x, at in zip(tensors, dims[0], strict=True)
    ]
    if not operation.takes_batches:
        members = zip(*(x.unbind() for x in tensors), strict=True)
        each = (operation.op(list(member), operation.name, *how) for member in members)
        return [*map(torch.stack, zip(*each, strict=True))], 0
    if how.given:  # A batch saves other things, so it finds them again.
        inputs, _, dys = how.split(tensors)
        tensors = [*inputs, *dys]
    return operation.op(tensors, operation.name, *how._replace(batches=how.batches + 1)), 0


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of (..., operation, how, tensors), as one of the op's arguments."""

    def kernel(*arguments: Any) -> Any:
        *first, tensors, name, integers, numbers, dtype, batches, wanted, given = arguments
        if not (operation := Operation.named.get(name)):
            raise ValueError(
                "this graph holds a function from ts.torch.rowwise or elementwise, "
                "which runs only in the process that traced it"
            )
        settings = tuple(map(int, integers)), tuple(map(float, numbers)), dtype, batches
        how = How(*settings, tuple(wanted), tuple(given))
        return function(*first, operation.latest if given else operation.today(), how, tensors)

    return kernel


@cache
def define(name: str) -> Any:
    """The op under one more name, which is what people see of it in a graph or a profile."""
    rows = f"{name}.rows"
    _LIBRARY.define(rows + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.tvm_softmax, name).rows
    launch = _kernel(lambda *call: _run(*call)[1])
    _LIBRARY.impl(rows, hidden_from_compiler(launch), "CompositeExplicitAutograd")
    _LIBRARY.impl(rows, hidden_from_compiler(_kernel(_record)), "Autograd", with_keyset=True)
    # The older vmap, which `is_grads_batched` uses.
    _LIBRARY.impl(rows, _kernel(_decomposed), "Batched")
    torch.library.register_fake(op, _kernel(_fake), lib=_LIBRARY)
    torch.library.register_vmap(op, _kernel(_batched), lib=_LIBRARY)
    register_decomposition(op)(_kernel(_decomposed))
    # Or else fake tensors with symbolic sizes would take their strides from the decomposition.
    register_decomposition(op, type="meta")(_kernel(_fake))
    return op


def define_alias(schema: str, function: Callable[..., Any]) -> None:
    """Programs that were exported with the first release hold an op of this form."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")
