"""The same tests run on the emulator, or with --gpu on the first GPU."""

import importlib.util
import os
import re

import pytest
from hypothesis import HealthCheck, settings

from tvm_softmax.cuda import emulator

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run kernels on the GPU, not the emulator")
    parser.addoption("--timing", action="store_true", help="also check speed, on an idle GPU")


def pytest_configure(config):
    # Tests see the planner's plans unless they ask for records.
    os.environ["TVM_SOFTMAX_RECORDS"] = "off"
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    from tvm_softmax.cuda import gpu

    if not gpu.count():
        raise pytest.UsageError("--gpu was given, but there is no GPU")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_collection_modifyitems(config, items):
    unwanted = ["emulator" if config.getoption("--gpu") else "gpu"]
    unwanted += [] if config.getoption("--timing") else ["timing"]
    left_out = [item for item in items if any(map(item.get_closest_marker, unwanted))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if not any(map(item.get_closest_marker, unwanted))]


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
