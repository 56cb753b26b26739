"""`tvm-softmax explain`."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from ..api.operators import describe, inputs_of
from ..api.parsing import parse_axis, parse_op, parse_shape
from ..planner.records import select
from ..support.dtypes import parse_dtype
from ..workload.layouts import NUMBER
from .options import add_arch_option, add_op_options, add_records_option, device_from


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", required=True, nargs="+", help="such as 1x15x336x448")
    add_op_options(parser)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--out-dtype", help="the result's type, if it differs")
    parser.add_argument("--scale", action="store_true", help="with a scale given at run time")
    parser.add_argument("--bias", metavar="SHAPE", help="with a bias of this shape")
    parser.add_argument("--mask", metavar="SHAPE", help="with a mask of this shape")
    add_arch_option(parser)
    add_records_option(parser)
    parser.add_argument("--source", action="store_true", help="print the CUDA source too")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from ..runtime.programs import bind

    op, dtype = parse_op(arguments.op), parse_dtype(arguments.dtype)
    shape, device = parse_shape(" ".join(arguments.shape)), device_from(arguments)
    given = {"bias": arguments.bias, "mask": arguments.mask}
    operands = {name: parse_shape(text) for name, text in given.items() if text}
    inputs = inputs_of(op, shape, dtype, scale=NUMBER if arguments.scale else None, **operands)
    axis = parse_axis(arguments.axis, op, len(shape), arguments.opset)
    out_dtype = arguments.out_dtype and parse_dtype(arguments.out_dtype, "out-dtype")
    workload, _ = describe(op, inputs, axis, out_dtype=out_dtype)
    plan, origin = select(workload, device, arguments.records)
    bound = bind(workload, plan, device.arch)
    for launch in bound.launches:
        launch.check()
    source = {"source": bound.program.source} if arguments.source else {}
    if arguments.json:
        facts = {
            "workload": str(workload),
            "arch": device.arch,
            "family": bound.plan.family,
            "plan": asdict(bound.plan),
            "origin": origin,
            "launches": [launch.as_dict() for launch in bound.launches],
            "workspace_bytes": bound.workspace_bytes,
        }
        print(json.dumps(facts | source, indent=2))
        return
    print(f"workload   {workload}" + "  (reduced sizes in brackets)" * any(workload.reduced))
    print(f"device     {device.arch}, {device.multiprocessors} multiprocessors")
    print(f"plan       {bound.plan}")
    print("from      ", origin.replace("; passed", "\n           passed"))
    for launch in bound.launches:
        print(f"launch     {launch}")
    print(f"workspace  {bound.workspace_bytes:,} bytes", *source.values(), sep="\n")
