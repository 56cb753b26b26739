import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Relay's needs TVM 0.19, and runs in tests/relay.
NOTEBOOKS = sorted(path for path in ROOT.glob("notebooks/*.ipynb") if "relay" not in path.name)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("TVM_SOFTMAX_RECORDS")  # As for a user: the shipped records apply.
    notebook = runpy.run_path(str(ROOT / "tools/notebooks.py"))["execute"](path)
    assert "image/png" in str(notebook.cells)


def test_stored_outputs_are_small():
    assert 0 < sum(path.stat().st_size for path in ROOT.glob("notebooks/*.ipynb")) < 800 << 10
