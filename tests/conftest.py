"""The same tests run on the emulator, or with --gpu on the first GPU."""

import gc
import importlib.util
import os
import re
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

from tvm_softmax.cuda import emulator

# With torch and TVM loaded, each full collection takes half a second.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run kernels on the GPU, not the emulator")
    parser.addoption("--timing", action="store_true", help="also check speed, on an idle GPU")
    parser.addoption("--all", action="store_true", help="run every case and every example")


def _runs_all(config):
    return config.getoption("--all") or config.getoption("--gpu")


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        max_examples=100 if _runs_all(config) else 40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    # Tests see the planner's plans unless they ask for records.
    os.environ["TVM_SOFTMAX_RECORDS"] = "off"
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    from tvm_softmax.cuda import gpu

    if not gpu.count():
        raise pytest.UsageError("--gpu was given, but there is no GPU")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _out_of_turn(items):
    """A kernel takes half a second to make, so `in_turn` keeps only a diagonal of a product of
    arguments. Every value of each still runs, and so does every case with the value `always`."""
    places, marked = defaultdict(dict), []
    for item in items:
        if mark := item.get_closest_marker("in_turn"):
            values = [item.callspec.params[name] for name in mark.args]
            seen = [places[item.function, name] for name in mark.args]
            turn = sum(s.setdefault(repr(v), len(s)) for s, v in zip(seen, values, strict=True))
            marked.append((item, mark.kwargs, values, seen, turn))
    for item, options, values, seen, turn in marked:
        every = options.get("every", max(2, min(map(len, seen))) if len(seen) > 1 else 2)
        if turn % every and options.get("always", ...) not in values:
            yield item


@pytest.hookimpl(tryfirst=True)  # Before -k takes cases away, which would change the turns.
def pytest_collection_modifyitems(config, items):
    unwanted = ["emulator" if config.getoption("--gpu") else "gpu"]
    unwanted += [] if config.getoption("--timing") else ["timing"]
    unwanted += [] if _runs_all(config) else ["thorough"]
    left_out = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    if not _runs_all(config):
        left_out.update(_out_of_turn(items))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _skipped_if_a_module_is_missing(report, node):
    """A GPU host often has a fixed set of packages. Elsewhere a missing one is a failure."""
    if report.failed and node.config.getoption("--gpu"):
        pattern = r"^E .*(?:No module named '|No package metadata was found for )([\w-]+)"
        for name in re.findall(pattern, report.longreprtext, re.MULTILINE):
            if importlib.util.find_spec(name) is None:
                report.outcome = "skipped"
                report.longrepr = str(node.path), 0, f"Skipped: needs {name}, which is missing"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_a_module_is_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_a_module_is_missing((yield), item)


@pytest.fixture(autouse=True)
def _checked_emulator():
    emulator.settings.checked, emulator.settings.order = True, "shuffled"
