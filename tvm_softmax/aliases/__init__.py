"""The module paths that the first release's docs and notebooks import, which work for good."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

_PACKAGE = __name__.rpartition(".")[0]
_MOVED = {
    "space": "planner.space",
    "toolkit": "cuda.toolkit",
    "runtime.gpu": "cuda.gpu",
    "tuning.logs": "planner.logs",
    "tuning.records": "planner.records",
    "ops.forms": "aliases.forms",
    "runtime.call": "aliases.forms",
    "runtime.program": "aliases.forms",
}


class _Aliases:
    def find_spec(self, name: str, *_: Any) -> Any:
        is_old = name.startswith(f"{_PACKAGE}.") and name.partition(".")[2] in _MOVED
        return importlib.util.spec_from_loader(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        moved = _MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{_PACKAGE}.{moved}")


sys.meta_path.append(_Aliases())
