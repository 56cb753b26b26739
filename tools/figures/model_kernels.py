"""Each kernel of ours in a model, timed cold on the same buffers: as the eager functions run it, as
the model's library does, and as that of the model with symbolic sizes does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_softmax.codegen.lowering import tvm, tvm_ffi
from tvm_softmax.cuda import toolkit
from tvm_softmax.cuda.devices import parse_device
from tvm_softmax.graph.workload import Workload
from tvm_softmax.measure.arrays import Arrays
from tvm_softmax.measure.machines import GpuMachine
from tvm_softmax.measure.timing import Timer
from tvm_softmax.relax.model.gpu_vm import GpuVm
from tvm_softmax.relax.model.libraries import Stored
from tvm_softmax.relax.workloads import functions_of
from tvm_softmax.runtime.calls import planned
from tvm_softmax.runtime.dlpack import Borrowed
from tvm_softmax.support.errors import DeviceError
from tvm_softmax.tune.job import markdown_table

_SYMBOLIC = "-symbolic"


class Function(NamedTuple):
    workload: Workload
    # For each of its parameters, the workload's argument if it is one.
    arguments: list[str | None]


class Built(NamedTuple):
    library: Path
    # The shape and type of each input, or nothing if a size is symbolic.
    inputs: list[tuple[list[int], str]]
    kernels: dict[str, Function]


def survey(module: Any, library: Path, arch: str) -> Built:
    """Also compiles the eager kernels, into the cache."""
    kernels = {}
    for name, (function, found) in functions_of(module).items():
        names = {parameter: own for own, parameter in found.parameters.items()}
        kernels[name] = Function(found.workload, [names.get(each) for each in function.params])
        if not found.workload.symbols:
            toolkit.cubin(planned(found.workload, parse_device(arch)).program.source, arch)
    types = [] if _SYMBOLIC in library.name else [each.ty for each in module["main"].params]
    return Built(library, [([*map(int, t.shape)], str(t.dtype)) for t in types], kernels)


def vm_of(library: Path) -> GpuVm:
    return GpuVm(Stored(library).code)


def _own_calls(built: Built, inputs: Sequence[Any]) -> list[tuple[Function, partial[object]]]:
    calls = dict(vm_of(built.library).calls(inputs, 0))
    tvm.cuda().sync()
    return [(built.kernels[name], call) for name, call in calls.items() if name in built.kernels]


def on_arrays(
    kernel: Function, call: partial[object], arrays: Arrays, index: int, gpu: int | None = 0
) -> Callable[[], object]:
    """The same call on one set of `arrays`."""

    def replaced(name: str | None, own: Any) -> Any:
        if name is None or not hasattr(own, "shape"):
            return own
        pointer = arrays.pointer(name, index)
        return tvm_ffi.from_dlpack(Borrowed(pointer, tuple(own.shape), str(own.dtype), gpu))

    return partial(call.func, *map(replaced, kernel.arguments, call.args))


def _times(timer: Timer, forms: Sequence[tuple[Function, partial[object]]]) -> list[float]:
    workload, machine = forms[0][0].workload, GpuMachine(timer)
    with ExitStack() as owner:
        arrays = Arrays(machine, workload, owner)
        # A model's launches do not overlap.
        alone = planned(workload, machine.device).alone()
        times = [1e6 * arrays.seconds(alone)]
        owner.enter_context(tvm_ffi.use_raw_stream(tvm.cuda(), timer.stream))
        for form in forms:
            starts = [on_arrays(*form, arrays, index) for index in range(arrays.sets)]
            arrays.poison_output()
            times.append(timer.time(lambda n, own=starts: own[n](), arrays.sets))
            if fault := arrays.fault():
                raise DeviceError(f"{workload} is wrong in a model: {fault}")
    return times


def report(timer: Timer, models: Mapping[str, Built]) -> None:
    table = [["Model", "Kernel", "Alone", "In the model", "With symbolic sizes"]]
    for name, built in models.items():
        if name.endswith(_SYMBOLIC):
            continue
        inputs = [tvm.runtime.tensor(np.zeros(*each), tvm.cuda()) for each in built.inputs]
        builds = filter(None, (built, models.get(name + _SYMBOLIC)))
        for forms in zip(*(_own_calls(each, inputs) for each in builds), strict=True):
            times = [f"{time:,.2f}" for time in _times(timer, forms)]
            table.append([name, str(forms[0][0].workload), *times, "-"][: len(table[0])])
    print(markdown_table(table))
