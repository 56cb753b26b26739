"""`tvm-softmax audit`."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from .model_options import add_model_options, module_from
from .options import add_arch_option, device_from


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_arch_option(parser)
    parser.add_argument(
        "--pipeline",
        type=str.lower,
        choices=("stock", "ours"),
        default="stock",
        help="whose build to examine; default: stock TVM's",
    )
    parser.add_argument("--json", action="store_true", help="print a list of the findings")


def run(arguments: argparse.Namespace) -> None:
    from ..codegen.lowering import cuda_target
    from ..relax import audit
    from ..relax.export import failing_in_one_line

    target = cuda_target(device_from(arguments).arch)
    module, _ = module_from(arguments, static=True)
    with failing_in_one_line():
        reports = audit(module, target, pipeline=arguments.pipeline)
    findings = [
        {"kernel": report.kernel, **asdict(finding), **report.launch.as_dict()}
        for report in reports
        for finding in report.findings
        if report.launch
    ]
    if arguments.json:
        print(json.dumps(findings, indent=2))
        return
    for report in reports:
        print(f"{report.kernel}: {report.launch or 'not examined, as its size depends on data'}")
        if report.not_ours:
            print(f"  left to TVM: {report.not_ours}")
        for finding in report.findings:
            print(f"  {finding.cause}: {finding.detail}" + " [cured]" * finding.cured)
    summary = f"Kernels: {len(reports)}. Findings: {len(findings)}."
    cured = sum(finding["cured"] is True for finding in findings)
    print(summary + f" Cured by `tvm-softmax compile`: {cured}." * (arguments.pipeline == "stock"))
