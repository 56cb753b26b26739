"""`elementwise`: a user's TE scalar function, run on the map family."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from ..planner.devices import Device
from ..runtime.calls import call, planned
from ..runtime.programs import BoundProgram
from ..workload.workload import Workload


@dataclass(frozen=True)
class TracedFunction:
    """A function's expression as a form maker. Its repr is the expression, not the Python code,
    so two closures over different values never share a cache entry."""

    serialized: str
    variables: tuple[Any, ...] = field(repr=False, compare=False)
    expression: Any = field(repr=False, compare=False)

    def __call__(self, arithmetic: Any, names: Collection[str]) -> Any:
        import tvm_ffi

        from ..codegen.intrinsics import as_written
        from ..ops.compat import tir
        from ..ops.forms import scalar_function

        expression = as_written(self.expression)

        def apply(*values: Any) -> Any:
            given = dict(zip(self.variables, values, strict=True))
            return tvm_ffi.structural_map(expression, (tir.Var, lambda v: given.get(v, v)))

        return scalar_function(apply, list(names))


def input_names(count: int) -> list[str]:
    return [f"input{index}" for index in range(count)]


class Elementwise:
    """What `elementwise` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"fn must be a function, not {type(function).__name__}")
        self._function = function
        self._traced: dict[tuple[int, str], TracedFunction] = {}
        self.__name__ = getattr(function, "__name__", "elementwise")
        self.__doc__ = function.__doc__

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        if not arrays:
            raise TypeError(f"{self.__name__} needs at least one array")
        inputs = dict(zip(input_names(len(arrays)), arrays, strict=True))
        return call("elementwise", inputs, out=out, binder=self._bind)

    def _bind(self, workload: Workload, device: Device) -> BoundProgram:
        return planned(workload, device, self._trace(len(workload.inputs), workload.compute_dtype))

    def _required_inputs(self) -> int:
        parameters = inspect.signature(self._function).parameters.values()
        positional = (p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return max(sum(p.default is p.empty for p in positional), 1)

    def _trace(self, count: int, dtype: str) -> TracedFunction:
        if (count, dtype) not in self._traced:
            from ..ops.compat import require_current, tir, tvm

            require_current("elementwise")
            variables = tuple(tir.Var(name, dtype) for name in input_names(count))
            result = self._function(*variables)
            if isinstance(result, int | float):
                result = tir.const(float(result), dtype)
            result = result.asobject() if hasattr(result, "asobject") else result
            if not tvm.ir.is_prim_expr(result):
                raise TypeError(f"fn must return one TE scalar, not {type(result).__name__}")
            result = result.astype(dtype)
            serialized = tvm.ir.save_json(tvm.runtime.convert([result, *variables]))
            self._traced[count, dtype] = TracedFunction(serialized, variables, result)
        return self._traced[count, dtype]


def elementwise(fn: Callable[..., Any]) -> Elementwise:
    """Turns a TE scalar function of n inputs into `callable(*arrays, out=None)`.

    Arrays broadcast and promote as in NumPy. Numbers are passed at run time, and `out` may be an
    input. `fn` sees float32, or float64 for float64, and is traced once for each.

    >>> axpy = elementwise(lambda a, x, y: a * x + y)
    >>> axpy(2.0, np.arange(3, dtype="float16"), np.ones(1, "float16")).tolist()
    [1.0, 3.0, 5.0]
    """
    return Elementwise(fn)
