"""Programs written against the release run unchanged. Relay's are in tests/relay."""

import argparse
import importlib
import json
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from release import released
from release.released import STORED
from support import NO_TORCH, python, random

import tvm_softmax as ts
from tvm_softmax.cli import COMMANDS

OPTIONS = json.loads((STORED / "options.json").read_text())


@pytest.mark.parametrize("line", [line for line in released.NAMES if ".relay:" not in line])
def test_its_names_take_the_same_calls(line):
    released.assert_takes_the_same_calls(line)


def test_its_module_paths_can_be_imported_in_every_way():
    program = """
import tvm_softmax.tuning.records, tvm_softmax.space as space
from tvm_softmax.runtime import gpu
from tvm_softmax.runtime.gpu import count
from tvm_softmax import cuda, planner
assert tvm_softmax.tuning.records is planner.records and space is planner.space
assert gpu is cuda.gpu and count is gpu.count
print(gpu.__name__)
"""
    assert python(NO_TORCH + program).stdout == "tvm_softmax.cuda.gpu\n"


@pytest.mark.parametrize("command", OPTIONS)
def test_its_commands_take_the_same_options(command):
    assert command in COMMANDS
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"tvm_softmax.cli.{command}").configure(parser)
    now = {name: each for each in parser._actions for name in each.option_strings or [each.dest]}
    then = {n: facts for names, facts in OPTIONS[command].items() for n in names.split("/")}
    for name, (nargs, default, _, choices) in then.items():
        assert now[name].nargs == nargs or (now[name].nargs == "?" and not nargs), name
        # With None, the command decides later.
        assert now[name].default in (default, None), name
        assert now[name].choices is None or set(choices or ()) <= set(now[name].choices), name
    assert all(name in then and then[name][2] for name in now if now[name].required)


@pytest.mark.parametrize("page", ["README.md", "api.md", "contributing.md", "models.md"])
def test_its_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released.run_examples(page)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_its_notebooks_still_run(number, monkeypatch):
    monkeypatch.delenv("TVM_SOFTMAX_RECORDS")
    monkeypatch.chdir(released.ROOT / "notebooks")
    helper = runpy.run_path(str(STORED / "code/timings.py.txt"))
    helper["show_times"].__globals__["STORED"] = STORED / "results.json"
    monkeypatch.setitem(sys.modules, "timings", SimpleNamespace(**helper))
    (name,) = (path.stem for path in STORED.glob(f"code/{number}-*"))
    # Stock's softmax at the stored size takes the emulator half a minute.
    cells = [cell.replace("(1, 15, 168, 224)", "(1, 15, 16, 32)") for cell in released.cells(name)]
    assert released.run_here(cells) > 0


@pytest.mark.emulator
def test_its_notebooks_helper_shows_its_stored_times(capsys):
    show_times = runpy.run_path(str(STORED / "code/timings.py.txt"))["show_times"]
    show_times.__globals__["STORED"] = STORED / "results.json"
    show_times("segmentation", "sum-all")
    assert "H100 80GB HBM3, stored results" in capsys.readouterr().out


def test_a_form_fuses_epilogues_into_any_operator():
    from tvm_softmax.ops import forms
    from tvm_softmax.planner import choose
    from tvm_softmax.runtime.call import call
    from tvm_softmax.runtime.program import bind

    def gated(m, names):
        form = forms.log_softmax(m, names).then(lambda y, inputs: y * inputs["gate"])
        return form.then(lambda y, _: y + 1)

    def binder(workload, device):
        return bind(workload, choose(workload, device), device.arch, gated)

    x, gate = random((5, 12)), random((5, 1), seed=1)
    plain = call("log_softmax", {"x": x}, 0)
    np.testing.assert_array_equal(plain, ts.log_softmax(x, 0))
    result = call("log_softmax", {"x": x, "gate": gate}, 0, binder=binder)
    np.testing.assert_allclose(result, plain * gate + 1, 1e-5, 1e-5)
