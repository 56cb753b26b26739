"""ONNX's own node tests for Resize, norms and reductions: each passes, or is refused by name."""

import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node
from relax_support import imported, on_cpu

from tvm_softmax.relax.onnx.norms import NORMS
from tvm_softmax.relax.reducing import REDUCTIONS

OPS = {*REDUCTIONS, *NORMS, "Resize", "Upsample", "ArgMax", "ArgMin"}
OPS |= {"GroupNormalization", "MeanVarianceNormalization"}
MANUAL = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
# The manual's table: a test's name, and the attribute that it is refused for.
REFUSED = dict(re.findall(r"^\| `(test_\w+)` \| `(\w+)` \|$", MANUAL, re.MULTILINE))


def node_cases():
    # Importing an op's module generates its cases; `collect_testcases` would make all ops'.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for file in Path(node.__file__).parent.glob("*.py"):
            if file.stem.replace("_", "") in map(str.lower, OPS):
                __import__(f"{node.__name__}.{file.stem}")
    plain = (case for case in node._NodeTestCases if "_expanded" not in case.name)
    return [case for case in plain if case.model.graph.node[0].op_type in OPS]


CASES = node_cases()


@cache
def built(serialized):
    """Many cases differ only in their data."""
    return on_cpu(imported(onnx.ModelProto.FromString(serialized)))


def test_every_op_has_cases_and_the_manual_lists_real_ones():
    assert {case.model.graph.node[0].op_type for case in CASES} == OPS
    assert REFUSED
    assert set(REFUSED) <= {case.name for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_node_test_passes_or_is_refused_by_name(case):
    if re.search("downsample_scales_.*_align_corners", case.name):
        pytest.importorskip("onnx", "1.24", "before 1.24, it disagrees with ONNX Runtime")
    (x, *settings), expected = case.data_sets[0]
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.graph.name = "node"
    for value, array in zip(model.graph.input[1:], settings, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    if case.name in REFUSED:
        with pytest.raises(ValueError, match=f"Resize node: {REFUSED[case.name]} "):
            imported(model)
    else:
        results = built(model.SerializeToString())(x)
        for pair in zip(results if len(expected) > 1 else [results], expected, strict=True):
            np.testing.assert_allclose(*pair, 1e-5, 1e-6, strict=True)
