"""The Relay override beside stock TVM 0.19, on the workloads that Relay has operators for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tvm
from tvm import autotvm, relay

from ..measure.machines import Launches
from ..measure.timing import REPLAYS, Timer
from ..relay import ansor, calls, launches, override, tasks
from .buffers import Buffers
from .cases import REFERENCE, ROWWISE, BenchCase
from .graphs import UsersGraph
from .norms import EPS
from .results import Results
from .run import measure_case, versions


def _rms_norm(case: BenchCase, x: Any, weight: Any) -> Any:
    x = x.astype("float32")
    scaled = x * relay.rsqrt(relay.mean(x * x, 1, keepdims=True) + relay.const(EPS))
    return (scaled * weight.astype("float32")).astype(case.dtype)


def _silu(x: Any) -> Any:
    return x * relay.sigmoid(x)


class _Resized(UsersGraph):
    """Each subclass is one row of `heads`, whose cases need PyTorch."""

    size: tuple[int, int]

    def definition(self, ops: Any, topi: Any, x: Any) -> Any:
        return getattr(ops, self.name.removeprefix("resized_"))(x, 1, size=self.size)


def _resized(name: str, op: str, shape: Any, dtype: str, size: Any) -> BenchCase:
    operator: Any = type(name, (_Resized,), {"name": f"resized_{op}", "size": size})
    return operator.on(name, shape, (1,), dtype)


def _larger(case: Any, x: Any) -> Any:
    return relay.image.resize2d(x, case.operator.size)


_MODELS: dict[str, Callable[..., Any]] = {
    "layer_norm": lambda _, *inputs: relay.nn.layer_norm(*inputs, 1, EPS),
    "rms_norm": _rms_norm,
    "l2_norm": lambda _, x: x / relay.sqrt(relay.sum(x * x, 1, keepdims=True)),
    "group_norm": lambda case, *inputs: relay.nn.group_norm(*inputs, case.groups, 1, EPS),
    "group_norm_silu": lambda *given: _silu(_MODELS["group_norm"](*given)),
    "argmax": lambda _, x: relay.argmax(x, 1).astype("int64"),
    "resized_argmax": lambda case, x: _MODELS["argmax"](case, _larger(case, x)),
    "resized_softmax": lambda case, x: relay.nn.softmax(_larger(case, x), 1),
}
_RESIZES = [
    _resized("resize-softmax", "softmax", (8, 15, 168, 224), "float32", (336, 448)),
    _resized("resize-argmax-cityscapes", "argmax", (1, 19, 128, 256), "float32", (1024, 2048)),
    _resized("resize-argmax-ade20k", "argmax", (4, 150, 128, 128), "float16", (512, 512)),
]
CASES = REFERENCE | {n: c for n, c in ROWWISE.items() if c.op in _MODELS and not c.channels_last}
CASES |= {case.name: case for case in _RESIZES}


def model_of(case: BenchCase) -> Any:
    if case.op not in _MODELS:
        return ansor.relay_module(calls.DenseCall(case.op, case.shape, case.axis, case.dtype))
    inputs = [relay.var(name, shape=x.shape, dtype=x.dtype) for name, x in case.arrays.items()]
    return tvm.IRModule.from_expr(_MODELS[case.op](case, *inputs))


def program_of(case: BenchCase, arch: str, overridden: bool) -> Any:
    model, target = model_of(case), f"cuda -arch={arch}"
    with override() if overridden else nullcontext():
        built = launches.launches_of(lambda: relay.build(model, target).get_lib())
    return Launches(**built)


def _plan(case: BenchCase, arch: str) -> Any:
    with override():
        (task,) = autotvm.task.extract_from_program(model_of(case), {}, f"cuda -arch={arch}")
    return tasks.retargeted(task, task.target)[1].default()


def _time_stock(timer: Timer, buffers: Buffers) -> float:
    program = program_of(buffers.case, buffers.machine.device.arch, False)
    return 1e6 * buffers.machine.seconds(program, buffers.values, buffers.sets, REPLAYS)


def main(timer: Timer, folder: Path) -> None:
    results = Results(timer.gpu.name, versions() | {"tvm": "0.19"}, [])
    for case in CASES.values():
        program = program_of(case, timer.gpu.device.arch, True)
        program.plan = _plan(case, timer.gpu.device.arch)
        results.rows.append(measure_case(timer, case, program, {"tvm_0.19": _time_stock}, False))
        results.save(folder / "relay.json")
    print(results)
