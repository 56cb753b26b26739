"""A row graph on arrays, with the fewest dimensions that describe them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from ..support.dtypes import ITEMSIZE, accumulator
from .expressions import walk
from .layouts import dense_strides
from .merging import rounds
from .row_graph import RowGraph
from .sizes import Size, evaluate, exact_quotient, names_in, product


@dataclass(frozen=True)
class Operand:
    """One walk through an argument, with a stride for each of the workload's dimensions."""

    # The argument. An input that is read in two ways is two operands.
    name: str
    dtype: str
    strides: tuple[Size, ...]
    # How many elements past the 16-byte boundary below the argument it starts.
    offset: int = 0
    # An "index" has no memory: its value is its offset. A "table" is gathered from. A "total"
    # is summed along the dimensions where its stride is 0.
    role: Literal["elements", "rows", "scalar", "index", "table", "total"] = "elements"
    # How much of the offset lies within the argument, as for a slice.
    skipped: int = 0
    # For a table, how many elements it has.
    size: Size = 0
    # Along the last dimension it takes a step only once in this many elements.
    repeats: int = 1

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Workload:
    """Dimensions run from outermost to innermost in memory. Unless it is a map, the first is kept
    and at least one is reduced, even if their extents are 1."""

    # For people only.
    name: str
    graph: RowGraph
    extents: tuple[Size, ...]
    reduced: tuple[bool, ...]
    # The graph calls each by its place here.
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    # Its rows are best taken last to first, for what the kernels around it leave in the L2 cache.
    backwards: bool = False
    # The call's own shape and axes, before merging. Only Ansor's records depend on them.
    origin: tuple[Any, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def kind(self) -> str:
        return self.graph.kind

    @property
    def keeps_elements(self) -> bool:
        """Whether an element is needed again once other parts of its row have been reduced."""
        return self.kind == "normalize" or len(rounds(self.graph)) > 1

    def steps_evenly(self, operand: Operand, dims: Sequence[int]) -> bool:
        """Whether the operand leaves no gap between these dimensions, as if they were one."""
        strides, extents = operand.strides, self.extents
        return all(strides[a] == strides[b] * extents[b] for a, b in pairwise(dims))

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def arguments(self) -> dict[str, Operand]:
        """What a kernel is passed, in order, each with an operand of it."""
        return {each.name: each for each in self.operands if each.role != "index"}

    @cached_property
    def loaded(self) -> list[Operand]:
        """The inputs that are loaded for each element."""
        return [each for each in self.inputs if each.role == "elements"]

    @cached_property
    def stored(self) -> list[Operand]:
        return [each for each in self.outputs if each.role == "elements"]

    @cached_property
    def early(self) -> list[Operand]:
        """Those of `loaded` that a thread asks for at once. The rest, such as a norm's weights, are
        needed only at the end and lie in the cache, so they wait and take no registers."""
        terms = (term for each in self.graph.reductions for term in each.terms)
        reduced = {self.inputs[node.value] for node in walk(terms) if node.op == "load"}
        moving = [dim for dim, stride in enumerate(self.lead.strides) if stride != 0]
        return [
            o
            for o in self.loaded
            if o in reduced or (o.repeats == 1 and all(o.strides[d] != 0 for d in moving))
        ]

    @cached_property
    def late(self) -> list[Operand]:
        """The rest of `loaded`."""
        return [each for each in self.loaded if each not in self.early]

    @cached_property
    def lead(self) -> Operand:
        """The input that moves along most dimensions. Where all are gathered, a stand-in."""
        stand_in = Operand("", "float32", dense_strides(self.extents))
        return min(
            self.loaded,
            key=lambda each: each.strides.count(0) + (each.repeats > 1),
            default=stand_in,
        )

    @cached_property
    def compute_dtype(self) -> str:
        return accumulator(node.dtype for node in self.graph.nodes)

    @property
    def kept_dims(self) -> list[int]:
        return [dim for dim, reduced in enumerate(self.reduced) if not reduced]

    @property
    def reduced_dims(self) -> list[int]:
        return [dim for dim, reduced in enumerate(self.reduced) if reduced]

    @property
    def rows(self) -> Size:
        """How many independent reductions there are; for a map, how many elements."""
        return product(self.extents[dim] for dim in self.kept_dims)

    @property
    def length(self) -> Size:
        """How many elements each reduction covers."""
        return product(self.extents[dim] for dim in self.reduced_dims)

    @property
    def inner(self) -> Size:
        """How many positions lie inside the last reduced dimension."""
        return product(self.extents[max(self.reduced_dims, default=-1) + 1 :])

    @property
    def is_spatial(self) -> bool:
        return self.kind != "map" and not self.reduced[-1]

    @cached_property
    def symbols(self) -> list[str]:
        in_graph = (node.value for node in self.graph.nodes if node.op == "size")
        return names_in([*self.extents, *in_graph, *(s for o in self.operands for s in o.strides)])

    def span(self, name: str) -> int:
        """How many elements of that argument lie up to the last one used. Sizes must be known."""

        extents: Any = self.extents

        def reach(operand: Any) -> int:
            *outer, last = extents
            pairs = zip((*outer, last // operand.repeats), operand.strides, strict=True)
            last = operand.skipped + sum(max((extent - 1) * step, 0) for extent, step in pairs)
            return max(last + 1, operand.size)

        return max(reach(each) for each in self.operands if each.name == name)

    def is_dense(self, operand: Operand) -> bool:
        dims = zip(self.extents, operand.strides, dense_strides(self.extents), strict=True)
        return operand.repeats == 1 and all(
            n == 1 or stride == wanted for n, stride, wanted in dims
        )

    def with_strides(self, change: Callable[[Operand], Iterable[Size]], **changes: Any) -> Workload:
        inputs, outputs = (
            tuple(replace(each, strides=tuple(change(each))) for each in operands)
            for operands in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs, **changes)

    def with_extent(self, extent: Size, dim: int = -1) -> Workload:
        """Another extent, which the strides that span that dimension follow."""
        extents, dim = [*self.extents], dim % len(self.extents)
        old, extents[dim] = extents[dim], extent

        def scaled(own: int, stride: Size) -> Size:
            spans = own != dim and exact_quotient(stride, old)
            return spans * extent if spans else stride

        return self.with_strides(
            lambda o: (scaled(*each) for each in enumerate(o.strides)), extents=tuple(extents)
        )

    def bind(self, values: Mapping[str, Size]) -> Workload:
        """The same workload with its symbolic extents and strides filled in."""
        extents = tuple(evaluate(extent, values) for extent in self.extents)
        return self.with_strides(
            lambda o: (evaluate(s, values) for s in o.strides), extents=extents
        )

    def __str__(self) -> str:
        dims = zip(self.extents, self.reduced, strict=True)
        shape = " x ".join(f"[{extent}]" if reduced else str(extent) for extent, reduced in dims)
        return f"{self.name} {shape} {self.lead.dtype}"
