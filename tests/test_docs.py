"""Examples run, links lead somewhere, and generated pages are current."""

import doctest
import importlib
import json
import re
import runpy
import shutil

import manual
import numpy as np
import pytest
from tvm import topi

import tvm_softmax as ts
from tvm_softmax.plan.plan import FAMILIES

ROOT = manual.ROOT
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[st]*/README.md"))]
# Relay's needs TVM 0.19, and runs in tests/relay.
WITH_CODE = [page for page in PAGES if page.name != "relay.md" and manual.blocks(page)]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", WITH_CODE, ids=name_of)
def test_every_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.follow(page)


@pytest.mark.parametrize(
    "module", ["api.functions", "api.gradients", "api.kernels.building", "api.user_function"]
)
def test_docstrings(module):
    outcome = doctest.testmod(
        importlib.import_module(f"tvm_softmax.{module}"),
        extraglobs={"np": np, "topi": topi, "ts": ts},
    )
    assert (outcome.failed, outcome.attempted > 0) == (0, True)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.emulator  # Plans follow the card.
def test_the_gallery_is_current():
    pictures = runpy.run_path(str(ROOT / "tools/gallery.py"))["pictures"]()
    stored = {path.stem: path.read_text() for path in ROOT.glob("schedules/*.svg")}
    assert {*pictures} == {*FAMILIES}
    assert stored == pictures, "run: python tools/gallery.py"


def test_the_manual_is_short():
    generated = re.compile(r"<!-- generated.*?<!-- end -->", re.S)
    assert sum(len(generated.sub("", page.read_text()).split()) for page in PAGES) <= 14_000


@pytest.mark.parametrize("package", ["", ".ops", ".relax", ".torch"])
def test_the_manual_has_every_public_name(package):
    names = importlib.import_module(f"tvm_softmax{package}").__all__
    code = " ".join(re.findall(r"`[^`]+`", "".join(map(prose_of, PAGES))))
    assert {*names} - {*re.findall(r"\w+", code)} <= {"__version__"}


@pytest.fixture(scope="module")
def figures():
    return runpy.run_path(str(ROOT / "tools/write_figures.py"))


def test_the_figures_are_those_of_the_stored_results(figures):
    texts = figures["sections"]()
    pages = [page.read_text() for page in figures["PAGES"]]
    assert [figures["renewed"](page, texts) for page in figures["PAGES"]] == pages
    assert all(text in "".join(pages) for text in texts.values())


def test_new_results_get_their_commit_and_a_headline_with_the_losses(figures, tmp_path):
    folder = shutil.copytree(ROOT / "docs/results", tmp_path / "results")
    ours, peers = {"bert": 100, "vae": 800, "vit": None}, {"torch": 900, "torch.compile": 400}
    rows = [
        {"network": network, "contender": who, "precision": "mixed"}
        | ({"microseconds": time} if time else {"failure": "no"})
        for network, own in ours.items()
        for who, time in (peers | {"tvm_softmax": own}).items()
    ]
    head = {"gpu": "X1", "card": "X1", "versions": {}, "not_run": {}}
    (folder / "networks.json").write_text(json.dumps(head | {"results": rows}))
    step = {"name": "train-focal", "op": "focal", "shape": [8, 19], "axis": [1], "dtype": "float16"}
    step |= {
        "plan": "",
        "error": 0,
        "times": {"tvm_softmax": 2, "torch": 5},
        "memory": {"torch": 7},
    }
    (folder / "training.json").write_text(json.dumps(head | {"rows": [step]}))
    with pytest.raises(SystemExit, match="--commit"):
        figures["sections"](folder)
    figures["note_commit"]("abc1234", folder)
    texts = figures["sections"](folder)
    assert "abc1234" not in texts["kernels"]
    assert "X1 at commit abc1234" in texts["networks"]
    assert "| train-focal | 8x19 float16 | 2.0 | 5.0 (7 MiB) |" in texts["training"]
    for expected in (
        "| bert | 100.0 | 400.0 |\n| vae (our worst) | 800.0 | 400.0 |",
        "takes 1.41 times our time",
        "It is faster on 1. We have no time for 1 more.",
        "| focal (our worst) | 2.0 | 5.0 |",
    ):
        assert expected in texts["headline"]
