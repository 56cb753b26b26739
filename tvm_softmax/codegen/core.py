"""The steps that every family is made of: load a fragment, reduce it, write its results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tvm import te

from ..graph.expressions import Expression, apply, cast
from ..graph.merging import Round, with_kept_exponentials
from ..graph.padding import EXISTS
from ..graph.row_graph import Reduction
from ..graph.workload import Operand
from ..ops.compat import Expr, tirx
from ..support.dtypes import widened
from . import access, intrinsics, reducing, scalars, values
from .access import Fragment, Held
from .columns import summed_in_columns
from .stages import LocalStage
from .tile import Reach, Tile
from .values import Known, Loaded

# About what a large GPU runs at once.
_ONE_WAVE_THREADS = 1 << 17


def row_inputs(tile: Tile) -> Known:
    """Loads the inputs that have one value for each row."""
    fragment = tile.row_values(written=False)

    def loaded(node: Expression) -> LocalStage:
        held = access.load(tile.stages, fragment, tile.workload.inputs[node.value])
        return lambda repeat, lane: held(repeat, 0, lane if fragment.shape[2] > 1 else 0)

    nodes = [node for node in tile.workload.graph.nodes if node.op == "row_load"]
    tile.held |= {node: loaded(node) for node in nodes if node not in tile.held}
    return {node: tile.held[node] for node in nodes}


def _load(tile: Tile, fragment: Fragment, operands: Sequence[Operand]) -> dict[int, Held]:
    fillers = {load.value: each.value for load, each in tile.context.padding.fillers.items()}
    return {
        place: access.load(tile.stages, fragment, operand, fillers.get(place, 0), tile.plan.packed)
        for place, operand in enumerate(tile.workload.inputs)
        if operand in operands or operand.role == "index"
    }


def load(tile: Tile, fragments: Sequence[Fragment]) -> list[Loaded]:
    # All loads come before any use, so that they are in flight together.
    loaded = [Loaded(each, _load(tile, each, tile.workload.early)) for each in fragments]
    return [_with_shared(tile, each) for each in loaded] if tile.common else loaded


def prefetch_late(tile: Tile, fragment: Fragment) -> None:
    """A model's build loads weights only once a row is reduced. Where all blocks start together,
    none has brought them into the cache, and that second wait can add 60%. Only the first block
    asks: the requests of all would queue for the same lines."""
    threads = tirx.const(1, "int64") * tile.stages.blocks * tile.plan.threads
    is_one_wave = threads <= _ONE_WAVE_THREADS
    if isinstance(is_one_wave, tirx.IntImm) and not is_one_wave.value:
        return
    for operand in tile.workload.late:
        access.prefetch(
            tile.stages, fragment, operand, lambda: te.all(is_one_wave, tile.row_block < 1)
        )


def _with_shared(tile: Tile, loaded: Loaded) -> Loaded:
    """Computes for a thread's first row what all its rows have in common."""
    shared: Known = {}
    known = row_inputs(tile)
    for node in tile.common:
        value = values.of_element(tile, loaded._replace(shared=shared), node, known)
        once = tile.stages.compute("shared", loaded.fragment.shape[1:], partial(value, 0))
        shared[node] = partial(lambda stage, _, *i: stage(*i), once)
    return loaded._replace(shared=shared)


def reduce(tile: Tile, loaded: Sequence[Loaded], round: Round, known: Known, reach: Reach) -> Known:
    sources = [partial(_terms, tile, each) for each in loaded]
    return reducing.reduce_rows(tile, round, sources, known, reach)


def _terms(tile: Tile, loaded: Loaded, reduction: Reduction, known: Known) -> reducing.Terms:
    (_, items, lanes), padding = loaded.fragment.shape, tile.context.padding
    along = lanes // tile.results_shape[1]
    if peak := _packed_peak(tile, loaded, reduction):
        items, elements = 1, [peak]
    else:
        elements = [
            values.of_element(tile, loaded, padding.padded(t), known) for t in reduction.terms
        ]
    if (columns := loaded.fragment.columns) and reduction.results[0].op not in ("max", "min"):
        return reducing.Terms((), summed_in_columns(tile, columns, reduction, elements))

    def term(element: LocalStage, repeat: Expr, position: Expr, item: Expr, lane: Expr) -> Expr:
        return element(repeat, item, position + lane)

    terms: list[LocalStage] = [partial(term, element) for element in elements]
    if not padding.needs_mask(reduction):
        return reducing.Terms((items, along), terms)
    # A vector lies in the row or outside it, so one mask serves all its lanes.
    shape, reducer = (*tile.results_shape, items), scalars.reducer(reduction)
    vectors: Sequence[LocalStage] = [partial(each, lane=0) for each in terms]
    if along > 1:
        vectors = tile.stages.reduce("vector", shape, (along,), reducer, terms)

    def masked(
        vector: LocalStage, identity: Expression, repeat: Expr, position: Expr, item: Expr
    ) -> Expr:
        own = Expression("left", identity.dtype, (), 0)
        given = {EXISTS: loaded.fragment.in_row(repeat, item), own: vector(repeat, position, item)}
        return scalars.computed(apply("select", EXISTS, own, identity), given.__getitem__)

    pairs = zip(vectors, reduction.identities, strict=True)
    return reducing.Terms((items,), [partial(masked, *pair) for pair in pairs])


def _packed_peak(tile: Tile, loaded: Loaded, reduction: Reduction) -> LocalStage | None:
    """The largest of each lane's items, where packed values can be compared as they are.

    That halves the comparisons. It also leaves the assembler no widened values to keep for the
    next reduction, which it would spill.
    """
    term, filler = reduction.terms[0], tile.context.padding.fillers.get(reduction.terms[0])
    if not tile.plan.packed or reduction.results[0].op != "max" or term.dtype != "float32":
        return None
    if filler is not reduction.identities[0] or not (word := loaded.inputs[term.value].word):
        return None
    (repeats, items, lanes), dtype = loaded.fragment.shape, tile.workload.inputs[term.value].dtype
    larger = te.comm_reducer(
        lambda first, second: (intrinsics.larger_halves(dtype, *first, *second),),
        lambda _: (access.constant_unit(filler.value, dtype, "uint32"),),
    )
    words = [lambda repeat, pair, item: word(repeat, item, 2 * pair)]
    (pairs,) = tile.stages.reduce("peak", (repeats, lanes // 2), (items,), larger, words)
    return lambda repeat, _, lane: intrinsics.widen(dtype, pairs(repeat, lane // 2), lane % 2)


def finish(tile: Tile, round: Round, results: Known, known: Known) -> Known:
    """The graph's own results, from the round's results for whole rows."""
    given = known | results
    return {own: values.held_for_row(tile, final, given) for own, final in round.finals.items()}


def write(tile: Tile, loaded: Loaded, known: Known, role: str, kept: bool = False) -> None:
    graph = tile.workload.graph
    for operand, value in zip(tile.workload.outputs, graph.outputs, strict=True):
        if operand.role == role:
            value = tile.context.padding.padded(
                with_kept_exponentials(graph, value) if kept else value
            )
            stage = values.of_element(tile, loaded, cast(value, widened(operand.dtype)), known)
            access.store(tile.stages, loaded.fragment, operand, stage, tile.writes_in_turn)


def write_rows(tile: Tile, known: Known) -> None:
    write(tile, Loaded(tile.row_values(written=True), {}), known, "rows")


def write_elements(tile: Tile, loaded: Sequence[Loaded], known: Known, kept: bool = False) -> None:
    """`kept` says that `known` also holds the results of the block's own part of each row."""
    for each in loaded:
        write(tile, with_late(tile, each), known, "elements", kept)


def with_late(tile: Tile, loaded: Loaded) -> Loaded:
    late = _load(tile, loaded.fragment, tile.workload.late)
    return loaded._replace(inputs={**loaded.inputs, **late})
