"""`run`: a module's result as NumPy arrays, from the first GPU or else the emulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..cuda import gpu
from ..cuda.devices import parse_device
from ..runtime.targets import tvm_target
from ..support.errors import DeviceError, MissingPartError
from ..support.onnx_files import first_line
from .model.compiling import library_of
from .model.description import Description, ports
from .model.gpu_vm import GpuVm
from .model.model import Model
from .model.operands import Array, Results, for_each_tensor
from .passes import pipeline
from .progress import failing_in_one_line, showing_progress

# Is told of each call that the model makes: its name, whether it is yet to run, and its arguments.
Watcher = Callable[[str, bool, Sequence[Any]], None]


class Watched:
    """A module that has been through a CUDA pipeline, as a function of NumPy arrays. Unlike a
    `Model`, it makes every call itself, and emulates any architecture that is not at hand."""

    def __init__(self, lowered: tvm.IRModule, target: Any, watch: Watcher | None = None) -> None:
        def instrument(_: Any, name: str, before: bool, __: Any, *arguments: Any) -> int:
            if watch:
                watch(name, before, arguments)
            return relax.VMInstrumentReturnKind.NO_OP

        library = library_of(lowered, lowered, target)
        if gpu.count() and gpu.get().device.arch == parse_device(target).arch:
            self.place, self._device = gpu.get().name, tvm.cuda()
            self._run = partial(GpuVm(library.code).run, stream=0, instrument=instrument)
        else:
            self.place, self._device = "the emulator", tvm.cpu()
            self._run = partial(library.emulated.run, instrument=instrument)

    def __call__(self, *inputs: np.ndarray) -> Results:
        try:
            results = self._run([tvm.runtime.tensor(each, self._device) for each in inputs])
            return for_each_tensor(results, lambda tensor: tensor.numpy())
        except (DeviceError, MissingPartError):
            raise
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"the model failed on {self.place}: {first_line(error)}") from error


def _is_lowered(function: relax.Function) -> bool:
    names: set[str] = set()
    relax.analysis.post_order_visit(function, lambda n: names.add(getattr(n, "global_symbol", "")))
    return "vm.builtin.check_tensor_info" in names


@lru_cache(maxsize=2)
def _model(module: tvm.IRModule, *_functions: Any) -> Model:
    """A module can be changed in place, so its functions are part of the key."""
    target = tvm_target(None)
    with failing_in_one_line(), showing_progress("Scheduling kernels"):
        lowered = module if _is_lowered(module["main"]) else pipeline(target)(module)
    return Model(library_of(module, lowered, target))


def run(module: tvm.IRModule, *inputs: Array) -> Results:
    """What the module's `main` gives under our pipeline: a NumPy array, or a tuple of them.

    A module that has already been through a CUDA pipeline is run as it is. The latest two modules
    stay compiled.
    """
    if not isinstance(module, tvm.IRModule) or "main" not in module:
        raise TypeError("module must be an IRModule with a main function, as from_onnx gives")
    detached = [each.detach() if hasattr(each, "detach") else each for each in inputs]
    # Before the time goes into compiling.
    description = Description(ports(module["main"])[0])
    operands = description.operands(description.in_order(detached, {}))
    return _model(module, *module.functions.values())._run(operands, as_numpy=True)
