"""The release's Relay examples, names and logs. tests/release has the rest."""

import shutil

import pytest
from relay_support import check_op, random
from release import released
from release.released import STORED
from tvm import auto_scheduler, autotvm

# Each operator that the logs have a record for, and the block of its AutoTVM record.
RECORDED = [
    ("softmax", (2, 5, 6, 16), (1,), "float16", (24, 8, 1)),
    ("log_softmax", (200, 8), (0,), "float32", (4, 256, 1)),
    ("reduce_mean", (3, 4, 5, 8), (0, 2), "float32", (8, 16, 1)),
    ("reduce_sum", (60, 128), (0,), "float16", (16, 64, 1)),
    ("sigmoid", (3, 100), (), "float32", (1024, 1, 1)),
]


@pytest.mark.parametrize("line", [line for line in released.NAMES if ".relay:" in line])
def test_its_names_take_the_same_calls(line):
    released.assert_takes_the_same_calls(line)


def test_its_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED, "records")
    assert len(released.run_examples("relay.md")["tasks"]) == 1


def test_its_notebook_is_todays_or_still_runs(tmp_path):
    name = "5-relay-override.ipynb"
    assert released.is_todays(name) or "registered: 1" in str(released.run_notebook(name, tmp_path))


@pytest.mark.usefixtures("overridden")
@pytest.mark.parametrize(("op", "shape", "axes", "dtype", "block"), RECORDED)
def test_its_logs_apply(op, shape, axes, dtype, block):
    x = random(shape, dtype)
    with autotvm.apply_history_best(str(STORED / "autotvm.json")):
        assert [call.launch.block for call in check_op(op, x, axes).calls] == [block]
    with auto_scheduler.ApplyHistoryBest(str(STORED / "ansor.json")):
        ran = check_op(op, x, axes, config={"relay.backend.use_auto_scheduler": True})
    assert (ran.plans, [call.launch.block for call in ran.calls]) == ([], [(256, 1, 1)])
