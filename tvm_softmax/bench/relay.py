"""The Relay override beside stock TVM 0.19, on the workloads that Relay has operators for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tvm
from tvm import relay

from ..measure.machines import Launches
from ..measure.timing import REPLAYS, Timer
from ..relay import ansor, calls, launches, override
from .buffers import Buffers
from .cases import REFERENCE, ROWWISE, BenchCase
from .norms import EPS
from .results import Results
from .run import measure_case, versions


def _rms_norm(case: BenchCase, x: Any, weight: Any) -> Any:
    x = x.astype("float32")
    scaled = x * relay.rsqrt(relay.mean(x * x, 1, keepdims=True) + relay.const(EPS))
    return (scaled * weight.astype("float32")).astype(case.dtype)


def _silu(x: Any) -> Any:
    return x * relay.sigmoid(x)


_MODELS: dict[str, Callable[..., Any]] = {
    "layer_norm": lambda _, *inputs: relay.nn.layer_norm(*inputs, 1, EPS),
    "rms_norm": _rms_norm,
    "l2_norm": lambda _, x: x / relay.sqrt(relay.sum(x * x, 1, keepdims=True)),
    "group_norm": lambda case, *inputs: relay.nn.group_norm(*inputs, case.groups, 1, EPS),
    "group_norm_silu": lambda *given: _silu(_MODELS["group_norm"](*given)),
    "argmax": lambda _, x: relay.argmax(x, 1).astype("int64"),
}
CASES = REFERENCE | {n: c for n, c in ROWWISE.items() if c.op in _MODELS and not c.channels_last}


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


def _time_stock(timer: Timer, buffers: Buffers) -> float:
    program = program_of(buffers.case, buffers.machine.device.arch, False)
    return 1e6 * buffers.machine.seconds(program, buffers.values, buffers.sets, REPLAYS)


def main(timer: Timer, folder: Path) -> None:
    results = Results(timer.gpu.name, versions() | {"tvm": "0.19"}, [])
    for case in CASES.values():
        program = program_of(case, timer.gpu.device.arch, True)
        results.rows.append(measure_case(timer, case, program, {"tvm_0.19": _time_stock}, False))
        results.save(folder / "relay.json")
    print(results)
