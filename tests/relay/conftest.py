"""These tests need TVM 0.19, and are not collected under any other."""

import importlib.util
import sys
from pathlib import Path

import pytest

if Path(importlib.util.find_spec("tvm").origin).with_name("relay").is_dir():
    sys.path.insert(0, str(Path(__file__).parents[2] / "tools"))
    import relay_aid

    def pytest_configure(config):
        relay_aid.install(on_gpu=config.getoption("--gpu"))

else:
    collect_ignore_glob = ["*"]


@pytest.fixture
def overridden():
    from tvm_softmax import relay

    with relay.override():
        yield
