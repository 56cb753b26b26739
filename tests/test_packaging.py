"""The wheel works from a new environment, outside the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.emulator


def output_of(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def test_the_wheel(tmp_path):
    # With no flag, `build` makes the sdist and then the wheel from it.
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    for needed in ("py.typed", "emulator/cuda_on_cpu.h", "tuning_logs/README.md"):
        assert f"tvm_softmax/{needed}" in names

    new = tmp_path / "new"
    output_of(sys.executable, "-m", "venv", "--without-pip", new)
    python, command = new / "bin/python", new / "bin/tvm-softmax"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # Borrows the dependencies. Their folder's .pth files, such as the checkout's, are not read.
    (packages,) = new.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = os.environ | {"TVM_SOFTMAX_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ""}
    del environment["TVM_SOFTMAX_RECORDS"]
    options = {"cwd": tmp_path, "env": environment}
    assert str(new) in output_of(python, "-c", "import tvm_softmax; print(tvm_softmax)", **options)
    explained = output_of(command, "explain", "--shape", "1x15x336x448", "--axis", 1, **options)
    assert f"a record in {packages}" in explained

    def cached():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}

    assert "matches float64" in output_of(command, "demo", **options)
    first = cached()
    assert "matches float64" in output_of(command, "demo", **options)
    assert cached() == first
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    output_of(python, "-c", example, **options)

    def seconds_for_help():
        start = time.perf_counter()
        output_of(command, "--help", **options)
        return time.perf_counter() - start

    assert min(seconds_for_help() for _ in range(5)) < 0.5


def test_the_cuda_extra_needs_no_toolkit(tmp_path):
    program = """
import sys
sys.modules["torch"] = None
import tvm_softmax as ts
from tvm_softmax import toolkit
source = ts.build("softmax", (8, 512), dtype="float16", target="sm_80").source
assert toolkit.cubin(source, "sm_80").startswith(b"\\x7fELF")
loaded = [line.split()[-1] for line in open("/proc/self/maps") if "nvrtc.so" in line]
print(*toolkit.header_folders(), *loaded)
"""
    used = output_of(
        sys.executable, "-c", program, env={"PATH": "", "TVM_SOFTMAX_CACHE": str(tmp_path)}
    )
    assert len(used.split()) > 2
    assert all("site-packages" in path for path in used.split())
