"""The DLight rule for float16 matrix products that are too small for stock's tiles.

Its tensor-core schedule gives each block 128x128 results, so a 128x384 product gets 3 blocks, and
importing that schedule's intrinsics takes half a minute.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.dlight.gpu import matmul

from ..devices import parse_device

# The results of one block in stock's float32 schedule.
_STOCK_TILE = 32 * 64
# Stock decides on tensor cores by the architecture alone. Nothing else of this target is used.
_WITHOUT_TENSOR_CORES = {"kind": "cuda", "arch": "sm_61"}


class SmallProducts(matmul.Matmul):
    """Gives tiles of 16x32 to a product that would leave multiprocessors idle even in float32."""

    def get_configs(self, target: Any) -> Any:
        return replace(super().get_configs(target), micro_size_x=2, micro_size_y=2, micro_size_k=32)

    def apply(self, func: tirx.PrimFunc, target: Any, tunable: bool) -> s_tir.Schedule | None:
        schedule = s_tir.Schedule(func)
        blocks = schedule.get_child_blocks(matmul.get_root_block(schedule))
        if not (reductions := matmul.get_reduction_blocks(schedule, blocks)):
            return None
        product = schedule.get(reductions[0])
        sizes = [each.dom.extent for each in product.iter_vars if each.iter_type == each.DataPar]
        is_small = (
            all(isinstance(size, tirx.IntImm) for size in sizes)
            and math.prod(map(int, sizes)) <= _STOCK_TILE * parse_device(target).multiprocessors
        )
        if not is_small or matmul.get_in_out_dtypes(product)[0] != "float16":
            return None
        return super().apply(func, tvm.target.Target(_WITHOUT_TENSOR_CORES), tunable)
