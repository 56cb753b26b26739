"""What every rule knows: the workload, the device, and the sizes that suit a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ..cuda.devices import Device
from ..graph.sizes import Size, Symbolic, ceil_div, evaluate, floor_power_of_two, product
from ..graph.workload import Workload
from . import addressing
from .plan import FAMILIES, Plan
from .registers import is_heavy, registers_per_element

# Blocks of this many threads, each with this much data, run three to a multiprocessor: one can load
# while the others compute and store.
BLOCK, DATA_REGISTERS = 256, 64
SMALL_BLOCK = 128
RESIDENT_BLOCKS = 8
SECTOR_BYTES, DRAM_BURST_BYTES, LINE_BYTES = 32, 64, 128
# What is assumed of a symbolic size other than the axis.
_TYPICAL_SIZE = 16
# A plan for any batch is made for this much. It fills the GPU a few times over, so the plan suits
# larger tensors too, and it is little enough for a lone long row to be shared among many blocks.
_USUAL_BYTES = 64 << 20


@dataclass(frozen=True)
class Problem:
    workload: Workload
    device: Device
    length: int
    # The axis may be longer than `length`.
    unbounded: bool = False
    # For schedules that can neither pack nor write flat.
    plain: bool = False
    # The plan must not depend on how many rows there are.
    any_batch: bool = False

    @cached_property
    def counted(self) -> Workload:
        """The workload whose rows the rules count."""
        workload = self.workload
        if not self.any_batch:
            return workload
        outer = workload.reduced_dims[0]
        others = product(workload.extents[dim] for dim in workload.kept_dims[outer:])
        batch = ceil_div(_USUAL_BYTES, max(self.guess(others) * self.length * self.itemsize, 1))
        return replace(workload, extents=(batch, *[1] * (outer - 1), *workload.extents[outer:]))

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(extent, Symbolic) for extent in self.counted.extents)

    def guess(self, size: Size) -> int:
        return evaluate(size, self.typical)

    @property
    def typical(self) -> dict[str, int]:
        return dict.fromkeys(self.workload.symbols, _TYPICAL_SIZE)

    @property
    def itemsize(self) -> int:
        return addressing.anchor(self.workload).itemsize

    @property
    def is_heavy(self) -> bool:
        return is_heavy(self.workload)

    @property
    def is_busy(self) -> bool:
        """Whether instructions rival bytes, as with a variance, or with an argmax of 16 bits."""
        compares = len(self.workload.graph.reductions) > 1 and not self.workload.keeps_elements
        return self.is_heavy or (compares and self.itemsize == 2)

    @property
    def is_narrow(self) -> bool:
        """Whether all the positions of a spatial workload make less than one burst of memory."""
        return self.guess(self.workload.inner) * self.itemsize < DRAM_BURST_BYTES

    @property
    def position_vector(self) -> int:
        """Each position in a thread costs its own totals and shuffles, so it takes few."""
        return min(addressing.widest_vector(self.workload), 4)

    def elements_in(self, registers: int) -> int:
        return max(registers // registers_per_element(self.workload), 1)

    def blocks(self, plan: Plan) -> int:
        return max(FAMILIES[plan.family](self.counted, plan).row_blocks(self.typical), 1)

    def parts_to_fill(self, plan: Plan, each: int) -> int:
        """Into how many parts rows can be cut before a multiprocessor has over `each` blocks."""
        return floor_power_of_two(each * self.device.multiprocessors // self.blocks(plan))

    def underfills(self, plan: Plan, each: float = 2) -> bool:
        """Whether a multiprocessor gets fewer than `each` blocks, so that latency sets the time."""
        return not self.is_symbolic and self.blocks(plan) < each * self.device.multiprocessors
