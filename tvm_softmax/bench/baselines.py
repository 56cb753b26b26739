"""What our times are judged against: a copy, an add, and a plain hand-written map."""

from __future__ import annotations

import math

from ..cuda.gpu import checked, driver
from ..measure.timing import Timer, Work
from ..planner.plan import Launch
from ..workload.sizes import ceil_div
from .buffers import Buffers, byte_size

_THREADS = 256
SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
typedef long long int64_t;
typedef float float32;
typedef half float16;
typedef nv_bfloat16 bfloat16;
#define INDEX (blockIdx.x * (int64_t)blockDim.x + threadIdx.x)
#define GRID_STRIDE for (int64_t i = INDEX; i < n; i += gridDim.x * (int64_t)blockDim.x)

extern "C" __global__ void copy(uint4* out, const uint4* x, int64_t n) {
  if (INDEX < n) out[INDEX] = x[INDEX];
}
extern "C" __global__ void add(uint4* out, const uint4* y, const uint4* dy, int64_t n) {
  if (INDEX >= n) return;
  uint4 a = y[INDEX], b = dy[INDEX];
  for (int k = 0; k < 16 / sizeof(T); ++k) ((T*)&a)[k] += ((T*)&b)[k];
  out[INDEX] = a;
}
extern "C" __global__ void sigmoid(T* out, const T* x, int64_t n) {
  GRID_STRIDE out[i] = 1.0f / (1.0f + __expf(-(float)x[i]));
}
extern "C" __global__ void sigmoid_backward(T* out, const T* y, const T* dy, int64_t n) {
  GRID_STRIDE out[i] = (1.0f - (float)y[i]) * (float)y[i] * (float)dy[i];
}
"""


def options(dtype: str) -> tuple[str, ...]:
    return "--use_fast_math", f"-DT={dtype}"


def _kernel(
    timer: Timer, buffers: Buffers, name: str, arrays: list[str], count: int, blocks: int
) -> Work:
    launch = Launch((blocks, 1, 1), (_THREADS, 1, 1))
    start = timer.gpu.launcher(SOURCE, name, launch, options(buffers.case.dtype))
    return lambda i: start([*(buffers.pointer(array, i) for array in arrays), count], timer.stream)


def time_baselines(timer: Timer, buffers: Buffers) -> dict[str, float]:
    case, first = buffers.case, buffers.first
    size = byte_size(buffers.layouts[first])
    vectors = ceil_div(size, 16)
    blocks = ceil_div(vectors, _THREADS)

    def memcpy(index: int) -> None:
        target, source = buffers.pointer("spare", index), buffers.pointer(first, index)
        checked(driver().cuMemcpyDtoDAsync(target, source, size, timer.stream))

    copy = _kernel(timer, buffers, "copy", ["spare", first], vectors, blocks)
    times = {"copy": min(timer.time(work, buffers.sets) for work in (memcpy, copy))}
    if case.op in ("softmax_backward", "log_softmax_backward"):
        add = _kernel(timer, buffers, "add", ["out", "y", "dy"], vectors, blocks)
        times["add"] = timer.time(add, buffers.sets)
    if case.workload.kind == "map":
        count = math.prod(case.shape)
        blocks = min(ceil_div(count, _THREADS), 16 * timer.gpu.device.multiprocessors)
        plain = _kernel(timer, buffers, case.op, ["out", *case.inputs], count, blocks)
        times["grid_stride"] = timer.time(plain, buffers.sets)
    return times
