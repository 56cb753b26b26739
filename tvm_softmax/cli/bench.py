"""`tvm-softmax bench`."""

from __future__ import annotations

import argparse

from ..support.files import check_output
from .options import add_records_option


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", metavar="NAME", nargs="+", help="these workloads only")
    parser.add_argument("--sweep", action="store_true", help="seeded softmax shapes instead")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep (default 0)")
    parser.add_argument("--peers", help="among tvm, torch, torch_compile and cudnn; or none")
    add_records_option(parser)
    parser.add_argument("--list", action="store_true", help="list the workloads, and time nothing")
    parser.add_argument("--json", metavar="FILE", help="save the results")
    parser.add_argument("--plot", metavar="FILE", help="save a chart; for a sweep, a heat map")


def _chosen(words: list[str], known: list[str], what: str) -> list[str]:
    names = " ".join(words).replace(",", " ").lower().split()
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no {what} {unknown[0]!r}; there are: {', '.join(known)}")
    return list(dict.fromkeys(names))


def run(arguments: argparse.Namespace) -> None:
    from ..bench import plots
    from ..bench.cases import WORKLOADS
    from ..bench.results import PEERS
    from ..bench.run import measure
    from ..bench.sweep import sweep_cases

    cases = {c.name: c for c in sweep_cases(arguments.seed)} if arguments.sweep else WORKLOADS
    names = _chosen(arguments.only, list(cases), "workload") if arguments.only else list(cases)
    # torch.compile would take seconds for each shape of a sweep.
    peers = [peer for peer in PEERS if not (arguments.sweep and peer == "torch_compile")]
    if arguments.peers:
        peers = [p for p in _chosen([arguments.peers], [*PEERS, "none"], "peer") if p != "none"]
    if arguments.list:
        print(*(cases[name] for name in names), sep="\n")
        return
    json_path = arguments.json and check_output(arguments.json)
    plot_path = arguments.plot and plots.check_path(arguments.plot)
    if json_path and plot_path and json_path.resolve() == plot_path.resolve():
        raise ValueError("--json and --plot name the same file")
    results = measure([cases[name] for name in names], peers, True, arguments.records)
    print(results)
    if json_path:
        results.save(json_path)
    if plot_path:
        plots.save((plots.heat_map if arguments.sweep else plots.bars)(results), plot_path)
