"""Examples run, links lead somewhere, and generated pages are current."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from tvm import topi

from tvm_softmax.planner.plan import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "schedules/README.md"]
# Its examples need TVM 0.19, and run in tests/relay.
EXAMPLES = {
    str(page.relative_to(ROOT)): blocks
    for page in PAGES
    if page.name != "relay.md"
    and (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES[page]))
    runpy.run_path("example.py")


@pytest.mark.parametrize("module", ["api.functions", "kernels.building", "api.user_function"])
def test_docstrings(module):
    outcome = doctest.testmod(
        importlib.import_module(f"tvm_softmax.{module}"), extraglobs={"np": np, "topi": topi}
    )
    assert (outcome.failed, outcome.attempted > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.emulator  # Plans follow the card.
def test_the_gallery_is_current():
    pictures = runpy.run_path(str(ROOT / "tools/gallery.py"))["pictures"]()
    stored = {path.stem: path.read_text() for path in ROOT.glob("schedules/*.svg")}
    assert {*pictures} == {*FAMILIES}
    assert stored == pictures, "run: python tools/gallery.py"
