"""Compiles CUDA source for the CPU with the system's C++ compiler."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from ...support import cache as disk
from ...support.errors import DeviceError, MissingPartError
from ..signatures import signatures

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-w", f"-I{_HERE}")
# -O1 takes twice as long to compile, and most of a run goes to switching threads.
_KERNEL_FLAGS = ("-Og", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off")
# Instrumentation only: scheduler.cpp has the handlers, so no sanitizer runtime is loaded.
_CHECKS = ("-fsanitize=kernel-address,bounds",)
_POISON_LOCALS = "-ftrivial-auto-var-init=pattern"  # From GCC 12.
_QUICK_LINKER = "-fuse-ld=gold"
_LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc")
_STUBBED_HEADERS = ("cuda.h", "cuda_fp16.h", "cuda_bf16.h", "math_constants.h")
_DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:\w+\(\d+\) )?([\w ]+?) (\w+)\[\];")


@cache
def compiler() -> tuple[str, ...]:
    if platform.system() != "Linux":
        raise MissingPartError(f"The emulator needs Linux or WSL, not {platform.system()}.")
    for command in (os.environ.get("CXX", ""), "g++", "c++", "clang++"):
        words = shlex.split(command)
        if words and shutil.which(words[0]):
            return tuple(words)
    raise MissingPartError("The emulator needs a C++ compiler: install g++, or set CXX.")


def _run(*arguments: str | Path, text: str = "") -> str:
    done = subprocess.run([*compiler(), *arguments], input=text, capture_output=True, text=True)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line or "undef" in line]
        raise DeviceError(f"The emulator cannot compile the kernel: {(errors or [done.stderr])[0]}")
    return done.stdout


@cache
def _toolchain() -> tuple[object, ...]:
    sources = [path.read_bytes() for path in sorted(_HERE.iterdir()) if path.is_file()]
    return compiler(), _run("--version"), platform.machine(), platform.libc_ver(), sources


@cache
def _if_known(flag: str) -> tuple[str, ...]:
    try:
        _run(flag, "-Wl,--version", "-xc++", "-")
    except DeviceError:
        return ()
    return (flag,)


def _scheduler_object() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        _run(*_FLAGS, "-O2", "-c", _HERE / "scheduler.cpp", "-o", Path(folder, "scheduler.o"))
        return Path(folder, "scheduler.o").read_bytes()


def _link(source: str, checked: bool) -> bytes:
    # The one thing that no macro can express: an unsized extern array that must be a pointer.
    text = _DYNAMIC_SHARED.sub(r"\1* \2 = (\1*)emulator::dynamic_shared();", source)
    text += "".join(f"\nEMULATOR_ENTRY({name})" for name in signatures(source))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for header in _STUBBED_HEADERS:
            (folder / header).touch()
        scheduler, kernels, library = folder / "s.o", folder / "k.o", folder / "kernels.so"
        scheduler.write_bytes(disk.fetch("emulator", _toolchain(), _scheduler_object))
        flags = [*_FLAGS, *_KERNEL_FLAGS, f"-I{folder}"]
        flags += [*_CHECKS, *_if_known(_POISON_LOCALS)] if checked else []
        _run(*flags, "-include", "cuda_on_cpu.h", "-c", "-xc++", "-", "-o", kernels, text=text)
        _run("-shared", *_if_known(_QUICK_LINKER), kernels, scheduler, *_LIBRARIES, "-o", library)
        return library.read_bytes()


def shared_library(source: str, checked: bool) -> bytes:
    return disk.fetch("emulator", (source, checked, _toolchain()), lambda: _link(source, checked))
