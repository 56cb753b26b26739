"""Rows beyond one block's registers: a cluster holds the row, or a loop streams over it.

Spatial tiles with a long axis use the same two means.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import te, tirx

from ..ops.forms import Expr
from ..planner import plan as geometry
from ..planner.plan import WARP
from ..planner.registers import resident_blocks
from ..workload.sizes import ceil_div
from ..workload.workload import VECTOR_BYTES
from . import core, intrinsics, reducing
from .stages import Stage
from .tile import Tile

_GATHERED_RUN = 8


def stream_totals(tile: Tile) -> list[Stage]:
    """The totals of the block's share of each row, with a running maximum and sum."""
    form, stages = tile.context.form, tile.stages
    sources = []
    if edges := tile.edges():
        sources.append(reducing.of_parts(core.reduce(tile, core.load(tile, edges), "thread")))

    with stages.loop(tile.steps):
        chunk = core.reduce(tile, core.load(tile, [tile.body()]), "thread")
        running = stages.accumulate(
            "running", tile.totals_shape, form.merger(), lambda *i: [total(*i) for total in chunk]
        )
    return reducing.reduce_rows(tile, [*sources, reducing.of_parts(running)], "block")


def stream_results(tile: Tile, row: Sequence[Stage]) -> None:
    """Writes the results, for which a softmax reads its row again."""
    if tile.workload.kind == "reduce":
        core.write(tile, (), row)
        return
    with tile.loop_backwards():
        core.write(tile, core.load(tile, [tile.body()]), row)
    core.write(tile, core.load(tile, tile.edges()), row)


def across_cluster(tile: Tile, block_totals: Sequence[Stage]) -> list[Stage]:
    """The totals of whole rows.

    Reads of another block's shared memory are slow, so a block makes each just once: some threads
    gather and combine the parts of a row, and pass the result on to the others.
    """
    stages, dtype, reductions = (
        tile.stages,
        tile.workload.compute_dtype,
        tile.context.form.reductions,
    )
    rows = reducing.rows_in_block(tile)
    # Neighbouring lanes read a run of rows from one block; the next few read it from the next.
    run = min(rows, _GATHERED_RUN)
    ranks = min(tile.parts, WARP // run, max(tile.plan.threads // rows, 1))
    shape = ceil_div(rows, tile.plan.threads), 1
    own = [reducing.publish(tile, total, tile.plan.axis_threads)[0] for total in block_totals]
    stages.effect("cluster_sync", intrinsics.cluster_sync())

    def row_and_rank(turn: Expr) -> tuple[Expr, Expr]:
        slot = turn * tile.plan.threads + stages.thread
        return slot // (run * ranks) * run + slot % run, slot // run % ranks

    def gather(view: te.Tensor, identity: float) -> Stage:
        def peer(turn: Expr, _: Expr, index: Expr) -> Expr:
            row, rank = row_and_rank(turn)
            value = intrinsics.cluster_read(view(row % rows), index * ranks + rank)
            return te.if_then_else(row < rows, value, tirx.const(identity, dtype))

        return stages.compute("peer", (*shape, tile.parts // ranks), peer)

    def pass_on(total: Stage) -> Stage:
        view = stages.view(stages.shared("whole", rows, dtype), dtype)

        def access(turn: Expr, lane: Expr) -> tuple[Expr, ...]:
            row, rank = row_and_rank(turn)
            return view(row), total(turn, lane), te.all(row < rows, rank.equal(0))

        stages.store("whole", shape, access)
        return lambda *i: view(reducing.row_in_block(tile, *i))

    peers = [gather(view, each.identity) for view, each in zip(own, reductions, strict=True)]
    parts = reducing.of_parts(peers, tile.parts // ranks)
    whole = [*map(pass_on, reducing.reduce_lanes(tile, [parts], shape, run, ranks))]
    stages.barrier()
    return whole


def one_kernel(tile: Tile) -> None:
    """Reduces and writes the tile's rows, by whichever of the two means the plan asks for."""
    tile.stages.resident = resident_blocks(tile.workload, tile.plan)
    loaded = [] if tile.plan.streamed else core.load(tile, [tile.body(), *tile.edges()])
    own = core.reduce(tile, loaded, "block") if loaded else stream_totals(tile)
    row = across_cluster(tile, own) if tile.parts > 1 else own
    # A block's shared memory must outlive its peers' reads.
    if tile.parts > 1:
        tile.stages.effect("cluster_done", intrinsics.cluster_done_reading())
    elif tile.warps == 1 and geometry.straddles(tile.workload, VECTOR_BYTES):
        tile.stages.barrier()  # Only for speed: warps that share a sector then write it together.
    if loaded:
        # The block's own totals let the sum's exponentials be kept, which packing has no room for.
        kept = own if tile.parts > 1 and not tile.plan.packed else None
        core.write(tile, loaded, core.finish(tile, row, kept))
    else:
        stream_results(tile, core.finish(tile, row))
    if tile.parts > 1:
        tile.stages.effect("cluster_wait", intrinsics.cluster_wait())
