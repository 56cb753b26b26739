"""The one kernel of the spatial, rows and long-rows families: a block or a cluster holds its rows,
or a loop streams over them."""

from __future__ import annotations

from typing import cast

from tvm import te

from ...cuda.launch import WARP
from ...graph.expressions import Expression
from ...graph.layouts import VECTOR_BYTES
from ...graph.merge_rules import of_part
from ...graph.merging import Round, as_one, rounds, whole
from ...graph.sizes import ceil_div
from ...ops.compat import Expr
from ...plan import addressing
from ...plan.families import Direct
from ...plan.geometry import drifts
from .. import access, core, intrinsics, reducing, scalars
from ..stages import LocalStage, Stages
from ..tile import Context, Tile
from ..values import Known, Loaded
from .odd_rows import OddRowTile
from .rows import RowTile
from .skewed import SkewedTile
from .spatial import SpatialTile

_GATHERED_RUN = 8


def tile_type(context: Context) -> type[Tile]:
    if not context.workload.is_spatial:
        return OddRowTile if drifts(context.workload, context.plan) else RowTile
    return SkewedTile if cast(Direct, context.family).is_skewed else SpatialTile


def kernels(context: Context) -> list[Stages]:
    parts, backwards = context.plan.parts, context.workload.backwards
    tile = tile_type(context)(context, context.new_kernel(), parts, backwards)
    one_kernel(tile)
    return [tile.stages]


def stream_round(tile: Tile, round: Round, known: Known) -> Known:
    """The round's results over the block's share of each row, which it reads in a loop."""
    parts = []
    if edges := tile.edges():
        parts.append(core.reduce(tile, core.load(tile, edges), round, known, "thread"))
    with tile.stages.loop(tile.steps):
        chunk = core.reduce(tile, core.load(tile, tile.chunk()), round, known, tile.steps_reach)
        merger, terms = scalars.reducer(as_one(round)), [chunk[each] for each in round.results]
        running = tile.stages.accumulate("running", tile.results_shape, merger, terms)
    parts.append(dict(zip(round.results, running, strict=True)))
    sources = [reducing.of_parts(tile, round, part) for part in parts]
    return reducing.reduce_rows(tile, round, sources, known, "block", tile.steps_reach)


def stream_outputs(tile: Tile, known: Known) -> None:
    """Writes the outputs. For those of each element it reads the row again."""
    core.write_rows(tile, known)
    if tile.workload.stored:
        stream_elements(tile, known)


def stream_elements(tile: Tile, known: Known) -> None:
    with tile.loop_backwards():
        core.write_elements(tile, core.load(tile, tile.chunk()), known)
    core.write_elements(tile, core.load(tile, tile.edges()), known)


def across_cluster(tile: Tile, round: Round, of_block: Known) -> Known:
    """The round's results for whole rows.

    Reads of another block's shared memory are slow, so a block makes each just once: some threads
    gather and combine the parts of a row, and pass the result on to the others.
    """
    stages, rows = tile.stages, reducing.rows_in_block(tile)
    # Neighbouring lanes read a run of rows from one block; the next few read it from the next.
    run = min(rows, _GATHERED_RUN)
    ranks = min(tile.parts, WARP // run, max(tile.plan.threads // rows, 1))
    shape = ceil_div(rows, tile.plan.threads), 1
    own = {r: reducing.publish(tile, r, s, tile.plan.axis_threads)[0] for r, s in of_block.items()}
    stages.effect("cluster_sync", intrinsics.cluster_sync)

    def row_and_rank(turn: Expr) -> tuple[Expr, Expr]:
        slot = turn * tile.plan.threads + stages.thread
        return slot // (run * ranks) * run + slot % run, slot // run % ranks

    def gather(result: Expression, identity: Expression) -> LocalStage:
        def peer(turn: Expr, _: Expr, index: Expr) -> Expr:
            row, rank = row_and_rank(turn)
            value = intrinsics.cluster_read(own[result](row % rows), index * ranks + rank)
            return te.if_then_else(row < rows, value, scalars.literal(identity))

        return stages.compute("peer", (*shape, tile.parts // ranks), peer)

    def pass_on(result: Expression, merged: LocalStage) -> LocalStage:
        view = reducing.shared_view(tile, "whole", result, rows)

        def access(turn: Expr, lane: Expr) -> tuple[Expr, ...]:
            row, rank = row_and_rank(turn)
            return view(row), merged(turn, lane), te.all(row < rows, rank.equal(0))

        stages.store("whole", shape, access)
        return lambda *i: view(reducing.row_in_block(tile, *i))

    peers = {result: gather(result, identity) for result, identity in round.identities.items()}
    parts = reducing.of_parts(tile, round, peers, tile.parts // ranks)
    merged = reducing.reduce_lanes(tile, round, [parts], {}, shape, run, ranks)
    results = {result: pass_on(result, stage) for result, stage in merged.items()}
    stages.barrier()
    return results


def reduced(tile: Tile, loaded: list[Loaded], known: Known) -> Known:
    """Adds the results of whole rows to `known`. A cluster must later wait for its blocks."""
    graph, is_cluster = tile.workload.graph, tile.parts > 1
    for round in rounds(graph) if is_cluster or tile.plan.streamed else [whole(graph)]:
        own = (
            core.reduce(tile, loaded, round, known, "block")
            if loaded
            else stream_round(tile, round, known)
        )
        results = across_cluster(tile, round, own) if is_cluster else own
        known |= core.finish(tile, round, results, known)
        known |= {of_part(result): stage for result, stage in own.items()}
    # A block's shared memory must outlive its peers' reads.
    if is_cluster:
        tile.stages.effect("cluster_done", intrinsics.cluster_done_reading)
    return known


def one_kernel(tile: Tile) -> None:
    """Reduces and writes the tile's rows, by whichever means the plan asks for."""
    plan, is_cluster = tile.plan, tile.parts > 1
    tile.stages.resident = tile.family.resident_blocks(tile.context.in_model)
    if plan.packed and tile.context.in_model and tile.workload.is_spatial:
        access.keep_writable(tile.stages, tile.workload.lead)
    fragments = [] if plan.streamed else [*tile.chunk(), *tile.edges()]
    if fragments and tile.context.in_model and not tile.workload.is_spatial:
        core.prefetch_late(tile, fragments[0])
    loaded = core.load(tile, fragments)
    known = reduced(tile, loaded, core.row_inputs(tile))
    if not is_cluster and tile.warps == 1 and addressing.straddles(tile.workload, VECTOR_BYTES):
        tile.stages.barrier()  # Only for speed: warps that share a sector then write it together.
    if loaded:
        core.write_rows(tile, known)
        # Packing leaves no room to keep the exponentials.
        core.write_elements(tile, loaded, known, kept=is_cluster and not plan.packed)
    else:
        stream_outputs(tile, known)
    if is_cluster:
        tile.stages.effect("cluster_wait", intrinsics.cluster_wait)
