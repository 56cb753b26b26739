"""The kernels that a CUDA source declares, as the GPU and the emulator both need them."""

from __future__ import annotations

import ctypes
import re
from typing import Any, NamedTuple

_KERNEL = re.compile(
    r"__global__ void (?:__launch_bounds__\([^)]*\) )?(?:__cluster_dims__\((\d+), 1, 1\) )?"
    r"(\w+)\(([^)]*)\)"
)
_SCALARS = {
    "int": ctypes.c_int,
    "uint": ctypes.c_uint,
    "int64_t": ctypes.c_longlong,
    "uint64_t": ctypes.c_ulonglong,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "bool": ctypes.c_bool,
}


class Signature(NamedTuple):
    names: tuple[str, ...]
    types: tuple[Any, ...]
    # Where the source fixes it, so that a launch need not.
    cluster: int = 1


def signatures(source: str) -> dict[str, Signature]:
    found = {}
    for cluster, kernel, parameters in _KERNEL.findall(source):
        declared = [text.split() for text in parameters.split(",") if text.strip()]
        types = [ctypes.c_void_p if "*" in "".join(d) else _SCALARS[d[0]] for d in declared]
        names = tuple(words[-1] for words in declared)
        found[kernel] = Signature(names, tuple(types), int(cluster or 1))
    return found
