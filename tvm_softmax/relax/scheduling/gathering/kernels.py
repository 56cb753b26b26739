"""Which functions get such a kernel, and with what tile."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence

import tvm
from tvm import relax, tirx

from ....codegen import intrinsics, scalars
from ....codegen.stages import Stages
from ....cuda.devices import Device
from ....graph.expressions import Expression, NotRowWiseError, is_reduction, walk
from ....graph.layouts import VECTOR_BYTES
from ....graph.reading.inlining import Stage
from ....graph.sizes import Size, ceil_div, common_divisor, evaluate, magnitude, product
from ....support.dtypes import ITEMSIZE, is_float
from ...fusion.reading import StagedFunction
from .code import THREADS, helpers_for
from .thread import Share, Thread

# Each term is written out.
LARGEST_WINDOW = 128
_MOST_TERMS = 400
# For each multiprocessor. With fewer, a thread's latency sets the time.
_ENOUGH_THREADS = 512
_MOST_LANES = 48
_LONGEST_REPEAT = 8
# A float32 window over 16-bit vectors of 8 would take all the registers.
_LARGEST_WINDOW_OF_WIDE_VECTORS = 9


class Gather:
    """A function's kernels: one for each shape of result."""

    def __init__(self, program: StagedFunction, threads: Sequence[Thread]) -> None:
        self._program, self._threads, self.sizes = program, threads, program.translator.sizes

    def __str__(self) -> str:
        kind = "window" if _windows(self._program.stages) else "gather"
        return f"{kind} {'; '.join(map(str, self._threads))}"

    def launching(self, sizes: Mapping[str, tirx.Var]) -> tirx.Stmt:
        return tirx.stmt_seq(*(_kernel(self._program, each, sizes) for each in self._threads))


def gather_of(function: tirx.PrimFunc, device: Device) -> Gather | None:
    """None where stock's is no slower: for single elements, and copies that become views."""
    try:
        program = StagedFunction(function)
        if not _suits(program) or relax.analysis.has_reshape_pattern(function):
            return None
        threads = _threads(program, device)
    except NotRowWiseError:
        return None
    gains = _windows(program.stages) or any(thread.tile.lanes > 1 for thread in threads)
    return Gather(program, threads) if gains else None


def _windows(stages: Mapping[str, Stage]) -> list[Stage]:
    return [stage for stage in stages.values() if stage.value and is_reduction(stage.value)]


def _axes_in(*roots: Expression) -> set[int]:
    return {node.value for node in walk(roots) if node.op == "axis"}


def _reads(stage: Stage) -> list[Expression]:
    return [node for node in walk([stage.value] if stage.value else []) if node.op == "read"]


def _suits(program: StagedFunction) -> bool:
    stages = program.stages
    results = [stages[key] for key in program.outputs]
    if not all(is_float(each.dtype) and each.shape and 0 not in each.shape for each in results):
        return False
    if not all(hasattr(program.parameters[key].ty, "shape") for key in program.inputs):
        return False
    windows = _windows(stages)
    return not windows or (len(windows) == 1 and _is_window(windows[0]))


def _is_window(stage: Stage) -> bool:
    """A few terms, from an element's own neighbourhood. Those of a product serve many results."""
    assert stage.value
    terms = product(stage.reduced)
    if stage.value.op == "reduce" or not isinstance(terms, int) or terms > LARGEST_WINDOW:
        return False
    moving = {axis for axis, size in enumerate(stage.shape) if size != 1}
    return bool(_sliding_axes(stage)) and any(moving <= _axes_in(each) for each in _reads(stage))


def _sliding_axes(window: Stage) -> list[int]:
    rank = len(window.shape)
    taps = {rank + n for n, size in enumerate(window.reduced) if size != 1}
    indices = (_axes_in(index) for read in _reads(window) for index in read.args)
    return sorted(min(axes) for axes in indices if axes & taps and min(axes) < rank)


def _threads(program: StagedFunction, device: Device) -> list[Thread]:
    stages, alike = program.stages, dict[tuple[Size, ...], list[str]]()
    for key in program.outputs:
        alike.setdefault(stages[key].shape, []).append(key)
    threads = []
    for shape, keys in alike.items():
        thread = Thread(stages, keys, tile_for(stages, keys, device))
        # In a thread that takes a whole short axis, the compiler works the divisions out.
        if thread.code.divides_lanes and magnitude(shape[-1]) <= _MOST_LANES:
            thread = Thread(stages, keys, Share(magnitude(shape[-1])))
        threads.append(thread)
    return threads


def tile_for(stages: Mapping[str, Stage], outputs: Sequence[str], device: Device) -> Share:
    shape, itemsize = stages[outputs[0]].shape, max(ITEMSIZE[stages[key].dtype] for key in outputs)
    lanes = common_divisor(VECTOR_BYTES // itemsize, shape[-1])
    window = next((each for each in _windows(stages) if each.shape == shape), None)
    if window is None:
        return Share(lanes)
    last, sliding = len(shape) - 1, _sliding_axes(window)
    terms = magnitude(product(window.reduced))
    if last in sliding:
        lanes = 1
    elif terms > _LARGEST_WINDOW_OF_WIDE_VECTORS:
        lanes = math.gcd(lanes, 4)
    if sliding[0] == last:
        return Share(lanes)
    length, enough = shape[sliding[0]], _ENOUGH_THREADS * device.multiprocessors
    # Between a batch and the side of an image.
    count = evaluate(product(shape), dict.fromkeys(getattr(product(shape), "names", ()), 32))
    side = next(magnitude(size) for size in window.reduced if size != 1)
    longest = min(_LONGEST_REPEAT, _MOST_TERMS // terms, side + 1)
    while (
        lanes * itemsize > 4
        and terms > _LARGEST_WINDOW_OF_WIDE_VECTORS
        and count < enough * lanes * longest
    ):
        lanes //= 2
    longest = max(min(longest, 4 * count // (lanes * enough)), 1)
    repeat = ceil_div(length, ceil_div(length, longest)) if isinstance(length, int) else longest
    return Share(lanes, repeat, sliding[0])


def _kernel(program: StagedFunction, thread: Thread, sizes: Mapping[str, tirx.Var]) -> tirx.Stmt:
    lanes, repeat, along = thread.tile
    counts = [evaluate(size, sizes) for size in thread.shape]
    counts[-1] //= lanes
    counts[along] = ceil_div(counts[along], repeat)
    count = math.prod(counts)
    is_small = isinstance(count, int) and count < 1 << 30
    index_dtype = "int32" if is_small else "int64"
    stages = Stages(ceil_div(count, THREADS), THREADS, 1, index_dtype, [*sizes.values()])
    body = "\n".join(thread.code.lines)
    arrays = [*program.inputs, *thread.outputs]
    parameters = [f"{intrinsics.C_TYPES[index_dtype]} thread"]
    parameters += [*(f"const void* {key}" for key in arrays), *(f"long long {n}" for n in sizes)]
    name = f"ts_gather_{hashlib.sha256(f'{parameters}{body}'.encode()).hexdigest()[:12]}"
    head = scalars.helpers_for(body) + helpers_for(body)

    def call() -> tvm.ir.Expr:
        starts = (intrinsics.address_of(stages.view(key, "uint8")(0)) for key in arrays)
        arguments = stages.block * THREADS + stages.thread, *starts, *sizes.values()
        return intrinsics.device_function(
            "void", name, ", ".join(parameters), body, *arguments, head=head
        )

    stages.effect("gather", call)
    kernel = stages.body(stages.schedule(), dict(program.parameters))
    return kernel if isinstance(count, int) else tirx.IfThenElse(count > 0, kernel, None)
