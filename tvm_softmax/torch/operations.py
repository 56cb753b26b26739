"""What the autograd operator runs: a definition, the tensors that it makes, and its gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..api.definitions import BuiltIn, Definition
from ..api.derivatives import derivative
from ..graph.layouts import NUMBER, Layout
from .batching import batched
from .dispatching import is_transformed
from .tapes import Caller, Tape

Tensors = Sequence[Tensor]
# A definition's inputs by name, tensors or numbers, and its options.
Arguments = tuple[dict[str, Any], dict[str, Any]]
_COPY = BuiltIn("maps.copy", ["x"])


class How(NamedTuple):
    """All of a call but its tensors, in types that an op of torch's can take."""

    integers: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()
    dtype: torch.dtype | None = None
    # How many leading axes `vmap` has added to every tensor.
    batches: int = 0
    # For each input, whether it needs a gradient. A forward call then also gives what it saves.
    wanted: tuple[int, ...] = ()
    # For each result, whether it has a gradient. With these it is a backward call, whose tensors
    # are the inputs, what was saved, and those gradients.
    given: tuple[int, ...] = ()

    def split(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        inputs, dys = len(self.wanted), len(tensors) - sum(self.given)
        return tensors[:inputs], tensors[inputs:dys], tensors[dys:]

    @property
    def key(self) -> Any:
        return (self, repr(self.numbers)) if 0 in self.numbers else self  # -0.0 equals 0.0

    @property
    def plain(self) -> How:
        return self._replace(wanted=(), given=())


def chosen(items: Sequence[Any], flags: Sequence[int]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=False) if flag]


def spread(items: Sequence[Any], flags: Sequence[int]) -> list[Any]:
    """The inverse of `chosen`, with None in the gaps."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layouts_of(inputs: Mapping[str, Any]) -> dict[str, Layout]:
    def layout(x: Tensor) -> Layout:
        return Layout(tuple(map(int, x.shape)), tuple(map(int, x.stride())), type_name(x.dtype))

    return {name: layout(x) if isinstance(x, Tensor) else NUMBER for name, x in inputs.items()}


def empty(like: Tensor, layout: Layout) -> Tensor:
    dtype = getattr(torch, layout.dtype)
    return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=like.device)


def pulled_back(
    function: Callable[[Tensors], Tensors], how: How, inputs: Tensors, dys: Tensors
) -> list[Tensor]:
    """The gradients that `how` wants, by torch's own operators, so that they have derivatives."""

    def of_wanted(*wanted: Tensor) -> list[Tensor]:
        pairs = zip(inputs, spread(wanted, how.wanted), strict=True)
        return chosen(function([x if new is None else new for x, new in pairs]), how.given)

    return list(torch.func.vjp(of_wanted, *chosen(inputs, how.wanted))[1](list(dys)))


class Operation(ABC):
    """A subclass says what `How` means to it. Unless it says more, its gradient is derived."""

    named: ClassVar[WeakValueDictionary[str, Operation]] = WeakValueDictionary()
    # Whether its gradient is found from its one result, which then stands for its one input.
    saves_result = False
    takes_batches = True

    def __init__(self, name: str, definition: Definition, op: Any) -> None:
        self.name, self._definition, self.op = name, definition, op
        self.latest: Operation = self
        self.tapes: dict[Any, Tape] = {}
        # The numbers by which `native` knows calls, for the key of each.
        self.kinds: dict[Any, int] = {}
        self.named.setdefault(name, self)

    @abstractmethod
    def arguments(self, how: How, tensors: Tensors) -> Arguments: ...

    @abstractmethod
    def results(self, how: How, tensors: Tensors) -> list[Tensor]:
        """Room for them. The tensors may be fake, with symbolic sizes."""

    @abstractmethod
    def formula(self, how: How, tensors: Tensors) -> list[Tensor]:
        """The results in torch's own operators."""

    def exported(self, how: How, tensors: Tensors) -> list[Tensor]:
        """The same in the operators that other tools know best."""
        return self.formula(how, tensors)

    def today(self) -> Operation:
        return self

    def count(self, how: How, tensors: Tensors) -> int:
        return 1

    def can_save(self, tensors: Tensors) -> bool:
        """What is saved depends on the sizes. If they are symbolic, or `vmap` may add to them, the
        backward call finds it again."""
        sizes = (size for x in tensors for size in (*x.shape, *x.stride()))
        return not is_transformed() and all(type(size) is int for size in sizes)

    def definition(self, how: How) -> Definition:
        return batched(self._definition, how.batches)

    def _derived(
        self, how: How, tensors: Tensors, saves: bool = True
    ) -> tuple[Any, dict[str, Any], Any]:
        inputs, options = self.arguments(how, tensors)
        names = [name for name, x in inputs.items() if isinstance(x, Tensor)]
        pair = derivative(self.definition(how), tuple(chosen(names, how.wanted)), saves)
        return pair, inputs, (layouts_of(inputs), tuple(options.items()))

    def saved(self, how: How, tensors: Tensors) -> list[Tensor]:
        """Room for what the gradient needs beside the inputs."""
        pair, _, described = self._derived(how, tensors)
        layouts = pair.describe(*described).results[pair.outputs(*described) :]
        return [empty(tensors[0], layout) for layout in layouts]

    def forward(self, how: How, tensors: Tensors, outs: Tensors, call: Caller) -> None:
        inputs, options = self.arguments(how, tensors)
        what = self._derived(how, tensors)[0] if how.wanted else self.definition(how)
        call(what, inputs, outs, **options)

    def backward(self, how: How, tensors: Tensors, outs: Tensors, call: Caller) -> None:
        own, saved, dys = how.split(tensors)
        pair, inputs, described = self._derived(how, own, bool(saved))
        given = chosen(range(len(how.given)), how.given)
        names = chosen([n for n, x in inputs.items() if isinstance(x, Tensor)], how.wanted)
        arrays = inputs | {f"saved{n}": x for n, x in enumerate(saved)}
        arrays |= {f"dy{n}": dy for n, dy in zip(given, dys, strict=True)}
        arrays |= {f"d_{name}": out for name, out in zip(names, outs, strict=True)}
        for step in pair.backward(*described, tuple(given)):
            read = {name: arrays[name] for name in step.inputs}
            rooms = step.definition.describe(layouts_of(read)).results
            for name, layout in zip(step.results, rooms, strict=True):
                if name not in arrays:
                    arrays[name] = empty(own[0], layout)
            call(step.definition, read, [arrays[name] for name in step.results])

    def gradient_formula(self, how: How, inputs: Tensors, dys: Tensors) -> list[Tensor]:
        return pulled_back(partial(self.formula, how.plain), how, inputs, dys)

    def outs(self, how: How, tensors: Tensors) -> list[Tensor]:
        """Room for all that a call gives, in either direction."""
        if how.given:
            dtype = how.dtype if self.saves_result else None
            return [torch.empty_like(x, dtype=dtype) for x in chosen(tensors, how.wanted)]
        return self.results(how, tensors) + (self.saved(how, tensors) if how.wanted else [])

    def work(self, how: How, tensors: Tensors, call: Caller) -> list[Tensor]:
        outs = self.outs(how, tensors)
        if not how.given:
            self.forward(how, tensors, outs, call)
            return outs
        inputs, saved, dys = how.split(tensors)
        dys = [_in_order_of(inputs[0], dy, call) for dy in dys]
        self.backward(how, [*inputs, *saved, *dys], outs, call)
        return outs

    def by_torch(self, how: How, tensors: Tensors) -> list[Tensor]:
        """Any call that saves nothing, in torch's own operators."""
        if how.batches:
            return torch.vmap(partial(self.by_torch, how._replace(batches=how.batches - 1)))(
                list(tensors)
            )
        if not how.given:
            return self.formula(how, tensors)
        inputs, _, dys = how.split(tensors)
        return self.gradient_formula(how, inputs, dys)


def _in_order_of(x: Tensor, dy: Tensor, call: Caller) -> Tensor:
    """A reduction is quick only if its inputs run the same way, so a transposed `dy` is copied."""
    if dy.shape != x.shape:
        return dy
    steps = [
        (a, b) for size, a, b in zip(x.shape, x.stride(), dy.stride(), strict=True) if size > 1
    ]
    if any(a == 1 < b for a, b in steps) and any(b == 1 for _, b in steps):
        call(_COPY, {"x": dy}, [dy := torch.empty_like(x, dtype=dy.dtype)])
    return dy
