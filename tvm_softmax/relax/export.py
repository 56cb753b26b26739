"""Builds a model into a library that TVM loads without this package."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm

from ..codegen.lowering import compiling_with
from ..cuda import toolkit
from ..support.errors import DeviceError, MissingPartError
from ..support.files import atomic_path
from ..support.onnx_files import first_line


@contextmanager
def failing_in_one_line() -> Iterator[None]:
    """TVM's passes raise errors of many types and many lines."""
    try:
        yield
    except (DeviceError, MissingPartError, OSError):
        raise
    except Exception as error:
        raise ValueError(f"TVM cannot compile the model: {first_line(error)}") from error


def cuda_source(library: Any) -> str:
    """That of all the modules which `library` imports."""
    own = library.inspect_source("cuda") if library.kind == "cuda" else ""
    return own + "".join(cuda_source(each) for each in library.imports)


def export(module: tvm.IRModule, target: Any, pipeline: Any, path: Path) -> bool:
    """Writes the library, and says whether it is free of source that TVM must compile at load."""
    compiled = []

    def compile_source(source: str) -> bytes:
        compiled.append(source)
        return toolkit.cubin(source, str(target.attrs["arch"]), toolkit.TVM_OPTIONS)

    with failing_in_one_line(), compiling_with(compile_source):
        executable = tvm.compile(module, target, relax_pipeline=pipeline)
    holds_source = not compiled and cuda_source(executable.mod)
    if holds_source:
        # Without a GPU, TVM embeds the source unchecked.
        compile_source(holds_source)
    with atomic_path(path) as draft, failing_in_one_line():
        executable.export_library(str(draft))
    return not holds_source
