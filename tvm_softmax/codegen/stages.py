"""One kernel as a graph of TE stages, and the schedule that turns the graph into a kernel.

Every stage is a `te.compute` over (block, thread, *its own axes), so all have the same outer loops.
The schedule merges those loops, binds them, keeps each stage in registers, and unrolls or
vectorizes the rest. Because the loop shapes match, TVM never has to infer a thread's region.

TE can only write a tensor at the stage's own indices. A stage that writes elsewhere (a peeled row,
shared memory) or only has an effect (a barrier) computes a marker call, which `body` replaces.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import te

from ..ops.compat import (
    HAS_S_TIR,
    Buffer,
    Expr,
    Reducer,
    TvmNode,
    builtin,
    dtype_of,
    replaced,
    s_tir,
    tirx,
)
from .intrinsics import wait_for_earlier_kernels

# A stage as one thread reads it: its own indices -> a value.
LocalStage = Callable[..., Expr]
_STORE, _EFFECT = "store_if", "effect"


@dataclass
class StageLoops:
    name: str
    tensors: list[te.Tensor]
    # How many of its axes are the block, the thread and the step.
    outer: int
    # Which serial loop holds the stage, and where that loop is among the stage's own.
    loop: int | None
    loop_position: int = 2
    vectorized: bool = False
    is_sink: bool = False
    starts_early: bool = False


class Stages:
    """Collects the stages of one kernel in program order.

    While a stage's function runs, `block`, `thread` and `step` are that stage's own indices.
    """

    def __init__(
        self, blocks: Expr, threads: int, cluster: int, index_dtype: str, scalars: Sequence[Expr]
    ) -> None:
        # How many blocks must fit a multiprocessor, which caps the registers. 0 leaves it open.
        self.resident = 0
        self.blocks, self.threads, self.cluster = _as_int32(blocks), threads, cluster
        self.index_dtype = index_dtype
        self._variables = [scalar for scalar in scalars if isinstance(scalar, tirx.Var)]
        self.records: list[StageLoops] = []
        self.views: dict[tuple[str, str], te.Tensor] = {}
        self.in_shared: set[str] = set()
        self._indices: Sequence[Expr] = ()
        self._steps: Expr | None = None
        self._loops = 0

    @property
    def block(self) -> Expr:
        return self._indices[0].astype(self.index_dtype)

    @property
    def thread(self) -> Expr:
        return self._indices[1]

    @property
    def step(self) -> Expr:
        return self._indices[2].astype(self.index_dtype) if len(self._indices) > 2 else 0

    @property
    def has_long_offsets(self) -> bool:
        """Whether they are 64-bit, or are made from sizes that are."""
        return "int64" in (self.index_dtype, *map(dtype_of, self._variables))

    @property
    def open_loop(self) -> int | None:
        return None if self._steps is None else self._loops

    def view(self, name: str, dtype: str) -> te.Tensor:
        """The memory called `name`, as a flat array of `dtype`."""
        if (name, dtype) not in self.views:
            # Only the address matters: predicates, not this extent, keep accesses in bounds.
            extent = tirx.const(
                2**62 if self.index_dtype == "int64" else 2**31 - 1, self.index_dtype
            )
            self.views[name, dtype] = te.placeholder((extent,), dtype, f"{name}_{dtype}")
        return self.views[name, dtype]

    def shared(self, name: str, elements: int, dtype: str) -> str:
        """Allocates shared memory, and gives the name to `view` it by."""
        name = f"{name}_shared{len(self.in_shared)}"
        self.in_shared.add(name)
        self.views[name, dtype] = te.placeholder((elements,), dtype, name)
        return name

    @contextmanager
    def loop(self, steps: Expr) -> Iterator[None]:
        """Stages made inside run once for each step."""
        self._steps, self._loops = _as_int32(steps), self._loops + 1
        yield
        self._steps = None

    def compute(
        self, name: str, shape: Sequence[int], function: LocalStage, vectorized: bool = False
    ) -> LocalStage:
        return self._add(name, shape, function, vectorized=vectorized)[0]

    def reduce(
        self,
        name: str,
        shape: Sequence[int],
        over: Sequence[int],
        reducer: Reducer,
        terms: Sequence[LocalStage],
    ) -> list[LocalStage]:
        """Reduces `term(*indices, *reduced indices)` of each of `terms`, within each thread."""
        axes = [te.reduce_axis((0, extent), f"k{index}") for index, extent in enumerate(over)]
        reduced = [axis.var for axis in axes]
        return self._add(
            name, shape, lambda *i: reducer(tuple(term(*i, *reduced) for term in terms), axis=axes)
        )

    def accumulate(
        self,
        name: str,
        shape: Sequence[int],
        reducer: Reducer,
        terms: Sequence[LocalStage],
        starts_early: bool = False,
    ) -> list[LocalStage]:
        """Reduces `terms` over the steps of the enclosing loop. The first step sets the results to
        their identities, unless it `starts_early`: with many, that test costs."""
        step = te.reduce_axis((0, self._steps), "step")

        def over_steps(*indices: Expr) -> Expr:
            self._indices = (*self._indices, step.var)
            return reducer(tuple(term(*indices) for term in terms), axis=step)

        return self._add(
            name, shape, over_steps, loop_position=2 + len(shape), starts_early=starts_early
        )

    def store(
        self, name: str, shape: Sequence[int], access: LocalStage, vectorized: bool = False
    ) -> None:
        """`access(*indices)` gives (element of a view, value, whether to write it). In place of
        the value may stand all those of an aligned vector that starts there."""

        def marker(*indices: Expr) -> Expr:
            return tirx.call_extern("int32", _STORE, *access(*indices))

        self._add(name, shape, marker, vectorized=vectorized, is_sink=True)

    def effect(self, name: str, call: LocalStage, shape: Sequence[int] = ()) -> None:
        self._add(
            name, shape, lambda *i: tirx.call_extern("int32", _EFFECT, call(*i)), is_sink=True
        )

    def barrier(self) -> None:
        sync = tirx.call_intrin("int32", builtin("tvm_storage_sync"), "shared")
        self.effect("barrier", lambda: sync)

    def _add(
        self, name: str, shape: Sequence[int], function: LocalStage, **options: Any
    ) -> list[LocalStage]:
        outer = [self.blocks, self.threads]
        if self._steps is not None and "loop_position" not in options:
            outer.append(self._steps)

        def traced(*indices: Expr) -> Expr:
            self._indices = indices[: len(outer)]
            return function(*indices[len(outer) :])

        name = f"{name}_{len(self.records)}"
        names = [*("block", "thread", "step")[: len(outer)], *"ijkl"[: len(shape)]]
        made = te.compute((*outer, *shape), traced, name, varargs_names=names)
        tensors = list(made) if isinstance(made, tuple) else [made]
        self.records.append(StageLoops(name, tensors, len(outer), self.open_loop, **options))
        return [lambda *i, t=tensor: t(*self._indices[: len(outer)], *i) for tensor in tensors]

    def schedule(self) -> s_tir.Schedule:
        sinks = [record.tensors[0] for record in self.records if record.is_sink]
        arguments = [*self.views.values(), *self._variables, *sinks]
        schedule = s_tir.Schedule(te.create_prim_func(arguments))
        present = {
            schedule.get(block).name_hint: block
            for block in schedule.get_child_blocks(schedule.get_sblock("root"))
        }
        # A stage that nothing reads, such as the load of an unused input, has been dropped.
        stages = [(r, present[r.name]) for r in self.records if r.name in present]
        nests: dict[int | str, list[tuple[TvmNode, list[TvmNode]]]] = {}
        for record, block in stages:
            loops = schedule.get_loops(block)
            if record.loop is not None:
                loops.insert(2, loops.pop(record.loop_position))
                if record.loop_position != 2:
                    schedule.reorder(*loops[2:])
            nests.setdefault(record.loop or record.name, []).append((block, loops))
            for index in range(0 if record.is_sink else len(record.tensors)):
                schedule.set_scope(block, index, "local")
        thread_loops = []
        for nest in nests.values():
            if len(nest) > 1:
                schedule.merge(*(loops[2] for _, loops in nest))
            thread_loops.append(schedule.get_loops(nest[0][0])[1])
        if len(thread_loops) > 1:
            schedule.merge(*thread_loops)
        for record, block in stages:
            own = schedule.get_loops(block)[2 if record.loop is None else 3 :]
            if record.vectorized:
                schedule.vectorize(own.pop())
            for loop in own:
                schedule.unroll(loop)
        block_loop, thread_loop = schedule.get_loops(stages[0][1])[:2]
        schedule.bind(block_loop, "blockIdx.x")
        schedule.bind(thread_loop, "threadIdx.x")
        for block in (block for record, block in stages if record.starts_early):
            schedule.decompose_reduction(block, schedule.get_loops(block)[2])
        # The CUDA compiler unrolls far faster than TVM's simplifier does.
        schedule.annotate(block_loop, "pragma_unroll_explicit", 0)
        return schedule

    def body(self, schedule: s_tir.Schedule, memory: dict[str, Buffer]) -> tirx.Stmt:
        """The scheduled kernel as a statement over the buffers in `memory`."""
        function = _lower_blocks(schedule.mod)["main"]
        body = replaced(function.body, tirx.BufferStore, replace_marker)
        views, shared = [], []
        for (name, _), buffer in zip(self.views, function.params, strict=False):
            if name in self.in_shared:
                shared.append(buffer)
            else:
                views.append(tirx.DeclBuffer(buffer, data=memory[name].data))
        in_shared = {b: tirx.decl_buffer(b.shape, b.dtype, b.name, scope="shared") for b in shared}
        body = replaced(body, tirx.Var, lambda var: in_shared.get(var, var))
        prologue = [*views, *map(tirx.AllocBuffer, in_shared.values())]

        def enter_kernel(attr: tirx.AttrStmt) -> tirx.Stmt:
            if attr.attr_key != "thread_extent" or attr.node.thread_tag != "threadIdx.x":
                return attr
            # The stages place their own barriers: TVM must add none, and overlay no shared buffers.
            inner = tirx.stmt_seq(tirx.Evaluate(wait_for_earlier_kernels()), attr.body)
            inner = tirx.AttrStmt(0, "hand_threaded", 0, inner)
            inner = tirx.stmt_seq(*prologue, tirx.AttrStmt(0, "extern_scope", 0, inner))
            if self.resident:
                inner = tirx.AttrStmt(
                    0, "tirx.launch_bounds_min_blocks_per_sm", self.resident, inner
                )
            if self.cluster > 1:
                rank = te.thread_axis((0, self.cluster), "clusterCtaIdx.x")
                inner = tirx.AttrStmt(rank, "thread_extent", self.cluster, inner)
            return tirx.AttrStmt(attr.node, attr.attr_key, attr.value, inner)

        return replaced(body, tirx.AttrStmt, enter_kernel)


def _lower_blocks(module: tvm.IRModule) -> tvm.IRModule:
    passes = [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
    return tvm.transform.Sequential(passes)(module)


def _as_int32(extent: Expr) -> Expr:
    return (
        extent if isinstance(extent, int) or dtype_of(extent) == "int32" else extent.astype("int32")
    )


def callee(value: Expr) -> str:
    """The name of the C function that `value` calls, if it is such a call."""
    first: TvmNode = next(iter(getattr(value, "args", ())), None)
    return str(first.value) if type(first).__name__ == "StringImm" else ""


def replace_marker(store: tirx.BufferStore) -> tirx.Stmt:
    if callee(store.value) == _EFFECT:
        return tirx.Evaluate(store.value.args[1])
    if callee(store.value) == _STORE:
        _, place, value, *more, wanted = store.value.args
        array, (index,) = place.source if HAS_S_TIR else place.buffer, place.indices
        if more:
            lanes = 1 + len(more)
            value = tirx.Shuffle([value, *more], [*range(lanes)])
            index = tirx.Ramp(index, tirx.const(1, dtype_of(index)), lanes)
        return tirx.IfThenElse(wanted, tirx.BufferStore(array, value, [index]), None)
    return store
