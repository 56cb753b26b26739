"""The `tvm-softmax` command.

Each subcommand is a module with `configure(parser)` and `run(arguments)`, whose docstring is its
help. Those import NumPy and TVM inside `run`, so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import importlib
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..support.errors import DeviceError, MissingPartError

COMMANDS = (
    "demo",
    "run",
    "explain",
    "bench",
    "compile",
    "audit",
    "tune",
    "serve",
    "doctor",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation would stop working when a later release adds a similar option.
        super().__init__(allow_abbrev=False, **kwargs)
        # Lets `--axis -2,-1` through, which argparse would take for an option.
        self._negative_number_matcher = re.compile(r"-\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tvm-softmax", description="Softmax, maps and sums for TVM on CUDA.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(handler=module.run)
    arguments = parser.parse_args(argv)
    try:
        arguments.handler(arguments)
    except (ValueError, TypeError, OSError, MemoryError, MissingPartError, DeviceError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"tvm-softmax {arguments.command}: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
