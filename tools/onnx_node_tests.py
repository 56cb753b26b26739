"""Runs ONNX's own node tests through the importer, and renews the manual's list of operators.

Each imported module is built for the CPU, or with --pipeline by our CUDA pipeline, for the GPU or
the emulator. The status is 1 if any test is wrong, or fails in other words than ours.
"""

from __future__ import annotations

import argparse
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
import tvm_ffi
from onnx.backend.test import runner
from tqdm import tqdm
from tvm import relax

import tvm_softmax as ts
from tvm_softmax.relax.legalizing.sums import safe_sums
from tvm_softmax.relax.onnx.refusals import is_ours
from tvm_softmax.relax.origins import bindings
from tvm_softmax.relax.scheduling.launch_guards import allocate_empty_constants
from tvm_softmax.support.onnx_nodes import evaluated, opsets_of

MANUAL = Path(__file__).parents[1] / "docs" / "onnx.md"
PASSES, WITH_CONSTANTS, REFUSED = "passes", "passes with constants", "refused"
OUT_OF_REACH, WRONG, FAILS = "out of reach", "wrong", "fails"
Runner = Callable[[tvm.IRModule, Sequence[np.ndarray]], Sequence[np.ndarray]]
# Many tests differ only in their data, or are another's expansion.
_built: dict[int, Any] = {}


def all_cases() -> list[Any]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(collect_testcases(None))


def on_cpu(module: tvm.IRModule, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Quick to build. A module that branches, or has a kernel for CUDA, needs our pipeline."""
    attributes = [each.attrs for each in module.functions.values()]
    has_kernel = any("tirx.is_scheduled" in a and "tirx.is_host_func" not in a for a in attributes)
    if has_kernel or any(isinstance(b.value, relax.If) for b in bindings(module["main"].body)):
        return through_pipeline(module, inputs)
    if (key := tvm_ffi.structural_hash(module)) not in _built:
        _built[key] = _for_cpu(module)
    results = _built[key](*map(tvm.runtime.tensor, inputs))
    return [each.numpy() for each in ([results] if hasattr(results, "numpy") else results)]


def _for_cpu(module: tvm.IRModule) -> Any:
    with tvm.target.Target({"kind": "llvm", "opt-level": 0}) as target:
        lowered = ts.relax.Legalize()(relax.backend.DispatchSortScan()(safe_sums(module)))
        lowered = allocate_empty_constants(lowered)
    return relax.VirtualMachine(tvm.compile(lowered, target), tvm.cpu())["main"]


def through_pipeline(module: tvm.IRModule, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = ts.relax.run(module, *inputs)
    return list(results) if isinstance(results, tuple | list) else [results]


def _array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def _imported(model: onnx.ModelProto, inputs: list[Any]) -> tuple[str, tvm.IRModule, list[Any]]:
    """Where an input such as `axes` must be known, all but the first become constants."""
    try:
        return PASSES, ts.relax.from_onnx(model), inputs
    except ValueError as error:
        is_plain = all(isinstance(each, np.ndarray) for each in inputs)
        if not is_plain or not is_ours(error.__cause__ or error):
            raise
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    for value, array in zip(fixed.graph.input[1:], inputs[1:], strict=True):
        fixed.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return WITH_CONSTANTS, ts.relax.from_onnx(fixed), inputs[:1]


def _miss(got: Sequence[Any], right: Sequence[Any], case: Any) -> str:
    """What ONNX's own runner says against `got`."""
    try:
        runner.Runner.assert_similar_outputs(right, got, case.rtol, case.atol)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(float) if "float" in array.dtype.name else array


def _best_by_node(model: onnx.ModelProto, inputs: Sequence[Any]) -> list[np.ndarray]:
    """The results if each node is computed in float64, and rounded once to its type."""
    known = {value.name: each for value, each in zip(model.graph.input, inputs, strict=True)}
    for node in model.graph.node:
        wide = {name: _widened(each) for name, each in known.items()}
        own, exact = (evaluated(node, opsets_of(model), each) for each in (known, wide))
        known |= {n: b.astype(a.dtype) for n, a, b in zip(node.output, own, exact, strict=True)}
    return [known[value.name] for value in model.graph.output]


def _ulps(result: np.ndarray, exact: np.ndarray) -> float:
    return float(np.max(abs(result - exact) / np.spacing(abs(exact).astype(result.dtype))))


def _is_out_of_reach(got: Sequence[Any], inputs: list[Any], right: list[Any], case: Any) -> bool:
    """Rounding alone fails the graph as it is written, and we give what that leaves. Or we are
    nearer to the exact result than `right` is."""
    with suppress(Exception):  # What cannot be evaluated is not excused.
        best = _best_by_node(case.model, inputs)
        for a, b in zip(best, right, strict=True):  # Nor is a fault of the evaluator's.
            np.testing.assert_allclose(a, b, *[np.finfo(b.dtype).eps] * 2)
        if _miss(best, right, case) and not _miss(got, best, case):
            return True
        wide = [_widened(each) for each in inputs]
        return all(
            (a.dtype, a.shape) == (b.dtype, b.shape) and _ulps(a, exact) < min(_ulps(b, exact), 1)
            for a, b, exact in zip(got, right, _best_by_node(case.model, wide), strict=True)
        )
    return False


def outcome(case: Any, run: Runner = on_cpu) -> tuple[str, str]:
    """One of the six outcomes, and the error's words."""
    inputs, expected = ([*map(_array, each)] for each in case.data_sets[0])
    try:
        passed, module, given = _imported(case.model, inputs)
    except Exception as error:
        return REFUSED if is_ours(error.__cause__ or error) else FAILS, str(error)
    try:
        # Our kernels have the last word, as some keep more digits than the quick build.
        for each in dict.fromkeys([run, through_pipeline]):
            if not (words := _miss(got := each(module, given), expected, case)):
                return passed, ""
    except Exception as error:
        return FAILS, " ".join(str(error).split())
    return OUT_OF_REACH if _is_out_of_reach(got, inputs, expected, case) else WRONG, words


def operator_of(case: Any) -> str:
    names = (node.op_type for node in case.model.graph.node)
    return next((name for name in names if name != "Constant"), "Constant")


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(sorted(names)) + ".", 100)


def summary(cases: Sequence[Any], outcomes: dict[str, tuple[str, str]]) -> str:
    """The manual's section. Tests of an operator's expansion count only in the totals."""
    by_operator: dict[str, Counter[bool]] = defaultdict(Counter)
    for case in (each for each in cases if "_expanded" not in each.name):
        by_operator[operator_of(case)][outcomes[case.name][0] not in (PASSES, WITH_CONSTANTS)] += 1
    totals = Counter(kind for kind, _ in outcomes.values())
    partly = {name: count for name, count in by_operator.items() if len(count) > 1}
    return "\n\n".join(
        [
            f"ONNX {onnx.__version__} has {len(cases):,} node tests.",
            "| Outcome | Tests |\n|---|---|\n"
            f"| Passes as it is | {totals[PASSES]:,} |\n"
            f"| Passes once its inputs after the first are constants | {totals[WITH_CONSTANTS]} |\n"
            f"| Refused by name | {totals[REFUSED]} |\n"
            f"| Out of reach | {totals[OUT_OF_REACH]} |\n"
            f"| Outside the test's tolerance | {totals[WRONG]} |\n"
            f"| Fails in another way | {totals[FAILS]} |",
            "All tests pass for these operators:",
            _listed(name for name, count in by_operator.items() if not count[True]),
            "For these, that many pass:",
            _listed(f"{name} {count[False]}/{count.total()}" for name, count in partly.items()),
            "For these, none does:",
            _listed(name for name, count in by_operator.items() if not count[False]),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--pipeline", action="store_true")
    parser.add_argument("--manual", action="store_true", help="write the list in docs/onnx.md")
    arguments = parser.parse_args()
    if arguments.manual and arguments.pattern:
        parser.error("the manual's list needs all the tests")
    cases = [case for case in all_cases() if re.search(arguments.pattern, case.name)]
    outcomes = {}
    for case in tqdm(cases, disable=None):
        outcomes[case.name] = outcome(case, through_pipeline if arguments.pipeline else on_cpu)
        tqdm.write(f"{case.name}: {': '.join(filter(None, outcomes[case.name]))[:300]}")
    totals = Counter(kind for kind, _ in outcomes.values())
    print(dict(totals))
    if arguments.manual:
        start, _, _ = MANUAL.read_text().partition(marker := "<!-- generated: node tests -->")
        MANUAL.write_text(f"{start}{marker}\n{summary(cases, outcomes)}\n<!-- end -->\n")
    return int(bool(totals[WRONG] or totals[FAILS]))


if __name__ == "__main__":
    sys.exit(main())
