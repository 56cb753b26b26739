"""Compares the CUDA that two checkouts generate, for every benchmark workload, family and type.

    python tools/compare_cuda.py OTHER_CHECKOUT

A move or a rename must leave all of it the same. Where it differs, this shows the size of the
machine code and its registers, and those are the kernels to time. Needs NVRTC but no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
ARCH = "sm_90"
# One for each way that a row can be reduced. The axis is 1.
SHAPES = [(2, 7, 260), (2, 70, 67), (1, 3000, 40), (2, 9001, 35), (301, 21), (9, 512), (9, 1001)]
SHAPES += [(8, 40001), (1, 600_001)]


def generate(quick):
    """Runs in each checkout, so it uses only names that every release has."""
    import tvm_softmax as ts
    from tvm_softmax.bench.cases import WORKLOADS

    sources = {}
    for name, case in WORKLOADS.items():
        given = {"axis": case.axis, "scale": case.scale, "mask": case.mask}
        options = {option: value for option, value in given.items() if value}
        sources[name] = ts.build(case.op, case.shape, dtype=case.dtype, target=ARCH, **options)
    for shape in () if quick else SHAPES:
        for op in ("softmax", "reduce_sum"):
            for dtype in ("float16", "bfloat16", "float32", "float64"):
                name = f"{op} {'x'.join(map(str, shape))} {dtype}"
                sources[name] = ts.build(op, shape, dtype=dtype, target=ARCH, axis=1)
    return {name: kernel.source for name, kernel in sources.items()}


def sources_of(checkout, quick):
    settings = {"PYTHONPATH": str(checkout), "TVM_SOFTMAX_RECORDS": "off"}
    command = [sys.executable, __file__, "--write", str(checkout), *["--quick"] * quick]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def cost(source):
    from tvm_softmax.cuda import toolkit

    kernels = toolkit.resources(source, ARCH).values()
    return f"{len(toolkit.cubin(source, ARCH)):>7,} bytes, {' '.join(map(str, kernels))}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--quick", action="store_true", help="the benchmark's workloads only")
    parser.add_argument("--write", action="store_true", help="print the sources as JSON")
    arguments = parser.parse_args()
    if arguments.write:
        print(json.dumps(generate(arguments.quick)))
        return 0
    if not (arguments.checkout / "tvm_softmax").is_dir():
        parser.error(f"{arguments.checkout} is not a checkout of tvm-softmax")
    with ThreadPoolExecutor() as pool:
        theirs, ours = pool.map(sources_of, (arguments.checkout, HERE), [arguments.quick] * 2)
    common = [name for name in ours if name in theirs]
    changed = [name for name in common if theirs[name] != ours[name]]
    for name in changed:
        print(f"{name}\n  there {cost(theirs[name])}\n  here  {cost(ours[name])}")
    print(f"{len(common) - len(changed)} of {len(common)} are the same")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
