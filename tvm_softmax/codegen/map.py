"""No reduction: the whole tensor is one row, of which each block takes a chunk."""

from __future__ import annotations

from tvm import tirx

from . import core
from .intrinsics import Expr
from .rows import RowTile
from .stages import Stages
from .tile import Context


class MapTile(RowTile):
    def __init__(self, context: Context, stages: Stages) -> None:
        super().__init__(context, stages, parts=1)
        self.length = context.size(context.workload.rows)

    @property
    def axis_dims(self) -> list[int]:
        return self.workload.kept_dims

    @property
    def part(self) -> Expr:
        return self.block

    def coordinates(self, repeat: Expr) -> list[Expr]:
        return [0] * len(self.workload.extents)

    def has_row(self, repeat: Expr) -> Expr:
        return tirx.const(True, "bool")


def kernels(context: Context) -> list[Stages]:
    tile = MapTile(context, context.new_kernel())
    for fragment in [tile.body(), *tile.edges()]:
        core.write_elements(tile, core.load(tile, [fragment]), {})
    return [tile.stages]
