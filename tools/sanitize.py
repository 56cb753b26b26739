"""Runs every family under compute-sanitizer's four tools. Needs a GPU and the CUDA toolkit."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tvm_softmax as ts
from tvm_softmax.api.operators import describe
from tvm_softmax.cuda import gpu
from tvm_softmax.planner.plan import FAMILIES
from tvm_softmax.runtime.calls import planned
from tvm_softmax.workload.layouts import dense

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# Odd sizes, so that threads overhang every edge. The axis is 1.
SHAPES = [(2, 7, 260), (2, 301, 67), (1, 3001, 40), (1, 70_001, 9), (301, 21), (57, 5, 3)]
SHAPES += [(16, 1024), (9, 197), (9, 5001), (8, 40_001), (1, 600_001), (1, 20_000, 8)]


def exercise():
    """Host arrays get a device allocation each, of their exact size, which memcheck then guards."""
    rng, families = np.random.default_rng(0), set()
    for shape in SHAPES:
        x = rng.normal(size=shape).astype("float32")
        half = x.astype("float16")
        ts.softmax_backward(ts.softmax(x, 1), x, 1)
        ts.log_softmax(half, 1, scale=0.5, mask=half[0] > -1)
        ts.reduce_sum(ts.softmax(half, 1), 1)
        ts.sigmoid(x.ravel()[1:])
        for op in ("softmax", "sigmoid"):
            workload, _ = describe(op, {"x": dense(shape, "float32")}, 1)
            families.add(planned(workload, gpu.get().device).plan.family)
    if families != set(FAMILIES):
        sys.exit(f"the shapes miss {set(FAMILIES) - families}")


def is_clean(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    done = subprocess.run(
        [*command, sys.executable, __file__, "--exercise"], capture_output=True, text=True
    )
    report = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
    print(f"{tool:<10} {report}", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    exercise()  # Unwatched first, which fills the kernel cache.
    if "--exercise" not in sys.argv:
        with ThreadPoolExecutor() as pool:
            sys.exit(not all(list(pool.map(is_clean, TOOLS))))
