"""A seeded sample of ONNX's own node tests. tools/onnx_node_tests.py runs them all."""

import importlib
import random
import re
import warnings
from pathlib import Path

import onnx_node_tests as tool
import pytest
from onnx.backend.test.case import node
from support import thorough

FILES = sorted(file.stem for file in Path(node.__file__).parent.glob("[a-z]*.py"))
# Those that were once silently wrong, and some of each kind.
ALWAYS = """attention averagepool batch_normalization bitshift cast convtranspose dropout
dynamicquantizelinear expand isinf maxpool mod non_max_suppression onehot pad pow reducelogsumexp
resize roi_align rotaryembedding slice spacetodepth""".replace("_", "").split()
PASSING = re.search(r"All tests pass for these operators:(.*?)\.", tool.MANUAL.read_text(), re.S)


def cases_in(file):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        before = len(node._NodeTestCases)
        importlib.import_module(f"{node.__name__}.{file}")
    return node._NodeTestCases[before:] or [
        case
        for case in node._NodeTestCases
        if case.model.graph.node[-1].op_type.lower() == file.replace("_", "")
    ]


def test_the_sample_names_real_files():
    assert set(ALWAYS) <= {file.replace("_", "") for file in FILES}


@pytest.mark.parametrize(
    "file", [file if file.replace("_", "") in ALWAYS else thorough(file) for file in FILES]
)
def test_each_passes_or_is_refused_in_our_words(file):
    cases = cases_in(file)
    for case in random.Random(file).sample(cases, min(len(cases), 3)):
        outcome, words = tool.outcome(case)
        allowed = {tool.PASSES, tool.WITH_CONSTANTS}
        if "_expanded" in case.name or tool.operator_of(case) not in re.findall(r"\w+", PASSING[1]):
            allowed |= {tool.REFUSED, tool.OUT_OF_REACH}
        assert outcome in allowed, f"{case.name}: {words}"


def test_only_what_no_rounding_of_the_graph_meets_is_out_of_reach():
    pytest.importorskip("onnx", minversion="1.24")
    cases_in("logsoftmax")
    plain, expanded = [c for c in node._NodeTestCases if "y_float32_axis_0" in c.name][:2]
    assert [tool.outcome(c)[0] for c in (plain, expanded)] == [tool.PASSES, tool.OUT_OF_REACH]
    inputs, right = expanded.data_sets[0]
    assert not tool._is_out_of_reach([inputs[0] + 1], inputs, right, expanded)


def test_only_a_result_nearer_to_float64_is_excused():
    cases_in("attention")
    (case,) = (c for c in node._NodeTestCases if c.name == "test_attention_4d_causal_fp16")
    assert tool.outcome(case)[0] == tool.OUT_OF_REACH
    inputs, right = case.data_sets[0]
    assert not tool._is_out_of_reach(right, inputs, right, case)
