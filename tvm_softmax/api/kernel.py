"""`build`: an operator compiled ahead for one shape, some of whose sizes may be symbolic."""

from __future__ import annotations

import inspect
import logging
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..cuda import gpu, toolkit
from ..planner import choose_cases
from ..planner import plan as geometry
from ..planner.devices import Device
from ..planner.records import select
from ..runtime.arrays import placed, probe
from ..runtime.calls import Binder, call, planned
from ..runtime.programs import BoundProgram, Program
from ..support.dtypes import parse_dtype
from ..support.files import PathLike, atomic_path, check_output
from ..workload.sizes import Size, Symbolic, evaluate
from ..workload.workload import LARGEST_TENSOR, NUMBER, OPS, Workload, dense, describe, symbol
from . import functions
from .user_function import Elementwise, input_names


class Kernel:
    """What `build` returns. Call it with the inputs, and optionally `out=`."""

    def __init__(
        self, op: str | Elementwise, shape: Any, dtype: str, device: Device, options: dict[str, Any]
    ) -> None:
        self._function = op if isinstance(op, Elementwise) else None
        self._op = op if isinstance(op, str) else "elementwise"
        # The user's names never reach generated code: they map to n0, n1 and so on.
        self._symbols: dict[str, str] = {}
        options = _with_defaults(op, options)
        own = input_names(op._required_inputs()) if isinstance(op, Elementwise) else OPS[op].inputs
        self._inputs = {name: dense(self._sizes(shape, "shape"), dtype) for name in own}
        self._constants: dict[str, float] = {}
        for name in OPS[self._op].options:
            self._declare(name, options[name], dtype)
        out_dtype = options.get("out_dtype")
        self._options: dict[str, Any] = {
            "axis": options.get("axis"),
            "keepdims": bool(options.get("keepdims")),
            "out_dtype": None if out_dtype is None else parse_dtype(out_dtype, "out_dtype"),
        }
        workload, _ = describe(self._op, self._inputs, **self._options)
        form = self._function and self._function._trace(len(own), workload.compute_dtype)
        if workload.symbols:
            cases = choose_cases(workload, device)
        else:
            cases = (geometry.Case(select(workload, device)[0]),)
        self._program = Program(workload, cases, geometry.index_dtype(workload), device.arch, form)
        self._device = device
        self._latest_sizes = tuple((name, 1) for name in self._symbols.values())
        self._binder = lru_cache(maxsize=256)(self._make_binder)
        self.source: str = self._program.source
        """The CUDA source of all its kernels."""

    def _sizes(self, shape: Any, argument: str) -> tuple[Size, ...]:
        if isinstance(shape, numbers.Integral):
            shape = (shape,)
        if isinstance(shape, str) or not hasattr(shape, "__iter__"):
            raise TypeError(f"{argument} must be a tuple of sizes, not {shape!r}")
        sizes: list[Size] = []
        for size in shape:
            if isinstance(size, str) and size.strip().isdecimal():
                raise TypeError(f"{argument} has the text {size!r}: give a number, or a name")
            if isinstance(size, str):
                sizes.append(symbol(self._symbols.setdefault(size, f"n{len(self._symbols)}")))
            elif isinstance(size, bool) or not hasattr(size, "__index__"):
                raise TypeError(f"{argument} must hold integers and names, not {size!r}")
            elif operator.index(size) < 0:
                raise ValueError(f"{argument} has the negative size {size}; a name is symbolic")
            else:
                sizes.append(operator.index(size))
        if math.prod(size for size in sizes if isinstance(size, int)) > LARGEST_TENSOR:
            raise ValueError(f"{argument} has more than 2^40 elements")
        return tuple(sizes)

    def _declare(self, name: str, given: Any, dtype: str) -> None:
        if given is None:
            return
        if isinstance(given, numbers.Real) and name != "mask":
            self._inputs[name], self._constants[name] = NUMBER, float(given)
        elif name == "mask":
            self._inputs[name] = dense(self._sizes(given, name), "bool")
        else:
            shape = self._sizes(given, name)
            self._inputs[name] = dense(shape, dtype) if shape else NUMBER

    @property
    def launches(self) -> list[dict[str, list[int]]]:
        """The grid and block of each kernel; where sizes are symbolic, for the latest call's."""
        return [launch.as_dict() for launch in self._bound.launches]

    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        wanted = [name for name in self._inputs if name not in self._constants]
        given = dict(zip(wanted, inputs, strict=False))
        if len(inputs) > len(wanted) or sorted([*given, *named]) != sorted(wanted):
            raise TypeError(f"this kernel takes {', '.join(wanted)}, and out=")
        given |= named | self._constants
        ordered = {name: given[name] for name in self._inputs}
        sizes = tuple(self._match(ordered).items())
        result = call(self._op, ordered, out=out, binder=self._binder(sizes), **self._options)
        self._latest_sizes = sizes
        return result

    def _make_binder(self, sizes: tuple[tuple[str, int], ...]) -> Binder:
        """Calls that fit get this kernel's own code. The rest get the eager functions': strided or
        misaligned arrays, or a GPU of another architecture."""
        layouts = {
            name: dense(_filled(layout.shape, dict(sizes)), layout.dtype)
            if layout.dtype
            else layout
            for name, layout in self._inputs.items()
        }
        as_built, _ = describe(self._op, layouts, **self._options)

        def bind(workload: Workload, device: Device) -> BoundProgram:
            runs_here = not gpu.count() or (
                device.arch == self._device.arch
                and device.largest_cluster >= self._device.largest_cluster
            )
            if workload == as_built and runs_here:
                return BoundProgram(self._program, dict(sizes))
            if self._function:
                return self._function._bind(workload, device)
            return planned(workload, device)

        return bind

    def _match(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """Checks the inputs against what was built, and reads the symbolic sizes off them."""
        sizes: dict[str, int] = {}
        for name, value in inputs.items():
            built, given = self._inputs[name], placed(probe(value, name)[1], name)[0]
            if built.dtype and given.dtype != built.dtype:
                raise TypeError(
                    f"{name} is {given.dtype or 'a number'}, not {built.dtype} as built"
                )
            for size, actual in zip(built.shape, given.shape, strict=False):
                if isinstance(size, Symbolic):
                    sizes.setdefault(size.names[0], evaluate(actual, {}))
            if len(built.shape) != len(given.shape) or given.shape != _filled(built.shape, sizes):
                raise ValueError(f"{name} has shape {given.shape}, not {self._shown(built.shape)}")
        return sizes

    def _shown(self, shape: Sequence[Size]) -> tuple[int | str, ...]:
        names = {symbol(inner): name for name, inner in self._symbols.items()}
        return tuple(names[size] if isinstance(size, Symbolic) else size for size in shape)

    @property
    def _bound(self) -> BoundProgram:
        return BoundProgram(self._program, dict(self._latest_sizes))

    def export(self, path: PathLike) -> None:
        """Writes a TVM module whose `main` takes the inputs, then the output.

        It runs without this package. Made with no GPU, it holds source that TVM compiles at load.
        """
        from ..codegen.lowering import tvm_module

        path = check_output(path)
        if path.suffix not in (".so", ".tar"):
            raise ValueError(f"path must end in .so or .tar for TVM to load it, not {path.name!r}")
        toolkit.require(self._program.arch)
        compute = dense((), self._program.workload.compute_dtype)
        layouts = {
            name: compute if layout == NUMBER and name not in self._constants else layout
            for name, layout in self._inputs.items()
        }
        workload, result = describe(self._op, layouts, **self._options)
        tensors = {name: each for name, each in layouts.items() if each != NUMBER} | {"out": result}
        program = self._program
        module, holds_code = tvm_module(
            workload, program.cases, tensors, self._constants, program.arch, program.form
        )
        if not holds_code:
            toolkit.cubin(module.imports[0].inspect_source(), program.arch)
            logging.getLogger("tvm_softmax").warning(
                "%s holds CUDA source, checked for %s, which TVM compiles at load with fast math. "
                "Export where there is a GPU to get machine code.",
                path.name,
                program.arch,
            )
        with atomic_path(path) as draft:
            module.export_library(str(draft))

    def __repr__(self) -> str:
        first = next(iter(self._inputs.values()))
        name = self._function.__name__ if self._function else self._op
        lines = [
            f"Kernel: {name} of {self._shown(first.shape)} {first.dtype} on {self._device.arch}"
        ]
        for plan, limit in self._program.cases:
            lines.append(f"  {plan}" + (f" (axis up to {limit})" if limit else ""))
        if not self._symbols:
            lines += [f"  {launch}" for launch in self._bound.launches]
        return "\n".join(lines)


def _filled(shape: Sequence[Size], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def _with_defaults(op: str | Elementwise, options: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {}
    if isinstance(op, str):
        parameters = inspect.signature(getattr(functions, op)).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        defaults.pop("out", None)
    if unknown := [name for name in options if name not in defaults]:
        known = ", ".join(defaults) or "none"
        raise TypeError(f"{unknown[0]} is not an option of this op; its options are: {known}")
    return defaults | dict(options)


def _device_of(target: Any) -> Device:
    if target in (None, "cuda", {"kind": "cuda"}):
        target = gpu.default_device()
    elif isinstance(target, str) and "/" in target:  # A tag, such as nvidia/nvidia-h100.
        from ..ops.compat import tvm

        target = tvm.target.Target(target)
    return gpu.device_for(target)


def build(
    op: str | Elementwise,
    shape: Sequence[int | str],
    *,
    dtype: Any = "float32",
    target: Any = None,
    **options: Any,
) -> Kernel:
    """Compiles `op`, a function's name or the result of `elementwise`, for arrays of `shape`.

    A string in `shape` is a symbolic size. `options` are that function's own. For an operand that
    comes at run time give its shape, as in `mask=(32, 1, 1, 512)` or `scale=()`. `target` is an
    architecture such as "sm_90" or a TVM target; it defaults to the first GPU.

    >>> kernel = build("softmax", (1, 15, 336, 448), axis=1, target="sm_90")
    >>> len(kernel.launches)
    1
    """
    names = [name for name in OPS if name != "elementwise"]
    if not isinstance(op, Elementwise) and op not in names:
        raise ValueError(f"op must be from elementwise() or one of {', '.join(names)}, not {op!r}")
    return Kernel(op, shape, parse_dtype(dtype), _device_of(target), options)
