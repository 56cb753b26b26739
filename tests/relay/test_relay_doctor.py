"""`doctor` on TVM 0.19, in a process without the tests' code generator."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tvm_softmax.cli import main
from tvm_softmax.support.errors import install_hint


def test_doctor_says_that_this_build_has_no_cuda():
    command = [sys.executable, "-m", "tvm_softmax", "doctor"]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    assert "Relay, AutoTVM, Ansor" in report
    assert "built without CUDA" in report
    assert ("pip install torch" in report) == (find_spec("torch") is None)
    assert ".[" not in report


def test_no_advice_brings_the_other_tvm():
    for extra in ("cuda", "cuda12", "onnx", "plot", "torch", "tune", "xgboost"):
        assert ".[" not in install_hint(extra)
        assert "tvm" not in install_hint(extra)


@pytest.mark.parametrize(
    "line", ["demo", "run x.npy -o y.npy", "compile m.onnx -o m.so", "audit m.onnx"]
)
def test_a_command_of_the_other_tvm_is_refused_before_any_work(line, capsys):
    assert main(line.split()) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "this command needs TVM 0.27" in err
