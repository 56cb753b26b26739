"""Options that several subcommands share."""

from __future__ import annotations

import argparse

from ..planner.devices import Device, parse_device
from ..planner.records import VARIABLE, parse_records


def add_op_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", default="softmax", help="softmax (default), log_softmax, sum, ...")
    parser.add_argument("--axis", help="one or several, as 1 or 0,2,3; default -1, for sums all")
    parser.add_argument("--opset", type=int, help="read --axis as this ONNX opset does")


def add_arch_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="such as sm_80; default: the first GPU's, else sm_90")


def add_records_option(parser: argparse.ArgumentParser) -> None:
    text = f"tuning records to prefer to the shipped ones, or off; default: ${VARIABLE}"
    parser.add_argument("--records", metavar="FOLDER", type=parse_records, help=text)


def device_from(arguments: argparse.Namespace) -> Device:
    from ..cuda import gpu

    return parse_device(arguments.arch) if arguments.arch else gpu.default_device()
