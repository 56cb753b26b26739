"""The release's code, as both TVMs' tests run it."""

import ast
import inspect
import pkgutil
import runpy
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("stored")
NAMES = (STORED / "names.txt").read_text().splitlines()


def cells(name):
    return (STORED / f"code/{name}.txt").read_text().removesuffix("\n").split("\n# %%\n")


def run_examples(page):
    Path("example.py").write_text("\n".join(cells(page)))
    return runpy.run_path("example.py")


def is_todays(notebook):
    """Whether today's notebook of that name, which other tests run, has the same code."""
    path = ROOT / "notebooks" / notebook
    found = nbformat.read(path, as_version=4).cells if path.exists() else []
    return cells(notebook) == [cell.source for cell in found if cell.cell_type == "code"]


def run_here(code):
    """Runs cells in this process, which has already imported TVM, and counts their figures."""
    import matplotlib.pyplot as plt

    plt.close("all")
    names = {}
    for cell in code:
        *first, last = ast.parse(cell.replace("%matplotlib inline", "")).body
        is_shown = isinstance(last, ast.Expr)
        exec(ast.unparse(ast.Module(first + [last] * (not is_shown), [])), names)
        value = eval(ast.unparse(last), names) if is_shown else None
        getattr(value, "_repr_html_", str)()
    figures = len(plt.get_fignums())
    plt.close("all")
    return figures


def run_notebook(name, folder):
    for beside in "docs", "tools":
        (folder / beside).symlink_to(ROOT / beside)
    path = folder / "notebooks" / name
    path.parent.mkdir()
    path.with_name("timings.py").write_text(*cells("timings.py"))
    code = [nbformat.v4.new_code_cell(cell) for cell in cells(name)]
    nbformat.write(nbformat.v4.new_notebook(cells=code), path)
    return runpy.run_path(str(ROOT / "tools/notebooks.py"))["execute"](path)


def assert_takes_the_same_calls(line):
    """`line` is a name and its signature in the release. `...` stands for any default."""
    name, _, arguments = line.partition("(")
    found = pkgutil.resolve_name(name)
    if not arguments:
        return
    then = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters
    now = inspect.signature(found).parameters
    for place, old in enumerate(then.values()):
        new = now[old.name]
        assert new.kind == old.kind or new.kind == new.POSITIONAL_OR_KEYWORD
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now).index(old.name) == place
        assert old.default in (old.empty, ..., new.default)
    added = [new for new in now.values() if new.name not in then and new.kind != new.VAR_KEYWORD]
    assert [new.name for new in added if new.default is new.empty] == []
