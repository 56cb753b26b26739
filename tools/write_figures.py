"""Writes the tables of docs/benchmarks.md and the README from the results in docs/results."""

from __future__ import annotations

import argparse
import gzip
import json
import math
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tools"), str(ROOT / "tools/networks")]

import tables as networks  # noqa: E402
from figures.heads import HEADS  # noqa: E402
from tables import table  # noqa: E402

from tvm_softmax.bench.results import ALONE, OURS, TUNED, Row  # noqa: E402
from tvm_softmax.support.files import write_text  # noqa: E402

RESULTS, PAGES = ROOT / "docs/results", (ROOT / "README.md", ROOT / "docs/benchmarks.md")
# For each file, its checksum and the commit that was measured, which a GPU host may not know.
_COMMITS = "commits.json"
_TITLES = {OURS: "Ours", ALONE: "Alone", "copy": "Copy", "add": "Add", "floor": "Floor"}
_TITLES |= {"tvm": "Stock TVM", "torch": "PyTorch", "torch_compile": "Compiled", "cudnn": "cuDNN"}
_TITLES |= {"liger": "Liger", "flaggems": "FlagGems"}
_RELAY = {OURS: "Override", "ours_0.27": "Ours on 0.27", "tvm_0.19": "Stock 0.19"}
_HEADLINES = {
    "segmentation": "Softmax over channels",
    "attention-512": "Softmax of attention",
    "vocabulary-gpt2": "Softmax over a vocabulary",
    "layer-norm-768": "Layer norm",
    "group-norm-unet": "Group norm and SiLU",
}
_LARGE = 16 << 20


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


class Stored:
    """One file of results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            self.data: dict[str, Any] = json.load(file)
        self.rows = [Row(**row) for row in self.data.get("rows", ())]

    @property
    def where(self) -> str:
        commits = json.loads(self.path.with_name(_COMMITS).read_text())
        checksum, commit = commits.get(self.path.name, (None, None))
        if checksum != _checksum(self.path):
            raise SystemExit(f"{self.path.name} is new: say which code it measured, with --commit")
        card = self.data.get("card") or self.data["gpu"]
        return f"{card.removeprefix('NVIDIA ')} at commit {commit}"

    @property
    def origin(self) -> str:
        versions = ", ".join(map(" ".join, self.data["versions"].items()))
        return f"[Measured](results/{self.path.name}) on an {self.where}, with {versions}."


def _shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def _time(row: Row, name: str) -> str:
    memory = f" ({row.memory[name]:,.0f} MiB)" if name in row.memory else ""
    return f"{row.times[name]:,.1f}{memory}" if name in row.times else "-"


def _tensor(row: Row) -> str:
    axis = f", axis {','.join(map(str, row.axis))}" * (row.axis != [1] and len(row.shape) > 1)
    size = next((head.size for head in HEADS if head.name == row.name), None)
    return f"{_shape(row.shape)} {row.dtype}{axis}" + (f" to {_shape(size)}" if size else "")


def _times(rows: Sequence[Row], without: Sequence[str] = ()) -> str:
    names = [n for n in _TITLES if n not in without and any(n in row.times for row in rows)]
    lines = ([row.name, _tensor(row), *(_time(row, name) for name in names)] for row in rows)
    return table(["Workload", "Tensor", *map(_TITLES.get, names)], lines, 2)


def _kernels(stored: Stored) -> Iterator[str]:
    gradients = [row for row in stored.rows if row.op.endswith("_backward")]
    plain = [r for r in stored.rows if r.op in ("softmax", "log_softmax", "reduce_sum", "sigmoid")]
    yield f"{stored.origin} Axis 1 is reduced, unless another is named."
    yield _times(plain, ["floor", "add"])
    yield _times(gradients, ["floor", "copy"])
    yield _times([row for row in stored.rows if row not in plain + gradients], ["copy"])


def _spread(ratios: Sequence[float]) -> str:
    return f"{geometric_mean(ratios):.2f} ({max(ratios):.2f})"


def _sweep(groups: dict[str, list[Row]], base: str) -> str:
    def line(name: str, rows: list[Row]) -> list[str]:
        ours = [row.times[OURS] / row.times[base] for row in rows]
        peers = [
            r.times.get(ALONE, r.times[OURS]) / r.times[r.best_peer] for r in rows if r.best_peer
        ]
        return [name, str(len(rows)), _spread(ours), _spread(peers) if peers else "-"]

    titles = "Shapes", "Count", f"Ours over the {base}", "Alone over the best peer"
    return table(titles, (line(*group) for group in groups.items() if group[1]))


def _sweeps(softmaxes: Stored, norms: Stored, widths: Stored) -> Iterator[str]:
    def kind(row: Row) -> str:
        if math.prod(row.shape) * int(row.dtype[-2:]) // 8 < _LARGE:
            return "Softmaxes under 16 MiB"
        where = "innermost" if row.shape[-1] == 1 else "another"
        return (
            "Larger, read twice" if "streamed" in row.plan else f"Larger, read once, {where} axis"
        )

    kinds = sorted({*map(kind, softmaxes.rows)}, key=lambda name: ("Larger" in name, name))
    yield f"{softmaxes.origin} A ratio is the geometric mean, with the worst in brackets."
    yield _sweep({k: [row for row in softmaxes.rows if kind(row) == k] for k in kinds}, "copy")
    for stored, name in (norms, "Norms, maxima and argmaxes"), (widths, "Widths of public models"):
        yield f"[Measured](results/{stored.path.name}) on an {stored.where}:"
        yield _sweep({name: stored.rows}, "floor")


def _beside_torch(
    title: str, rows: dict[str, dict[str, float]], shown: dict[str, str]
) -> list[str]:
    """A few rows, always with our worst one, and what all of them come to."""
    best = {n: min(t.get(k, math.inf) for k in ("torch", "torch_compile")) for n, t in rows.items()}
    gains = {n: best[n] / t[OURS] for n, t in rows.items() if OURS in t and best[n] < math.inf}
    if not gains:
        return [f"{title}: no stored row has both our time and PyTorch's."]
    worst, has_stock = min(gains, key=gains.__getitem__), any("tvm" in t for t in rows.values())
    labels = {name: label for name, label in shown.items() if name in gains}
    labels[worst] = f"{labels.get(worst, worst)} (our worst)"
    lines = []
    for name, label in labels.items():
        stock = [f"{rows[name]['tvm']:,.1f}" if "tvm" in rows[name] else "-"] * has_stock
        lines.append([label, f"{rows[name][OURS]:,.1f}", f"{best[name]:,.1f}", *stock])
    losses = sum(gain < 1 for gain in gains.values())
    failed = sum(OURS not in times for times in rows.values())
    return [
        table([title, "Ours", "PyTorch", *["Stock TVM"] * has_stock], lines),
        f"Over all {len(gains)} that we timed, PyTorch takes {geometric_mean(gains.values()):.2f} "
        f"times our time in the geometric mean. It is faster on {losses}."
        + f" We have no time for {failed} more."
        * bool(failed),
    ]


def _headline(kernels: Stored, models: Stored, steps: Stored) -> Iterator[str]:
    times = {row.name: row.times | {OURS: row.times[ALONE]} for row in kernels.rows}
    shown = {
        r.name: f"{_HEADLINES[r.name]}, {_shape(r.shape)}"
        for r in kernels.rows
        if r.name in _HEADLINES
    }
    yield from _beside_torch(f"Kernels, µs on an {kernels.where}", times, shown)
    times = {}
    for row in models.data["results"]:
        if row["precision"] == "mixed" and not row["network"].endswith(networks.OPEN):
            own = times.setdefault(row["network"], {})
            if "microseconds" in row:
                own[row["contender"].replace(".", "_")] = row["microseconds"]
    title = f"Whole networks in mixed precision, µs on an {models.where}"
    yield from _beside_torch(title, times, {n: n for n in ("deeplab", "resnet50", "bert")})
    times = {row.name.removeprefix("train-"): row.times for row in steps.rows}
    shown = {name: name for name in ("layer-norm-768", "group-norm-unet", "focal")}
    yield from _beside_torch(f"Training steps, µs on an {steps.where}", times, shown)


def _trained(stored: Stored) -> str:
    runs, lines = {(run["network"], run["way"]): run for run in stored.data["runs"]}, []
    for network in dict.fromkeys(network for network, _ in runs):
        own = [runs[network, way] for way in ("patched", "torch", "compiled")]
        times = (f"{run['milliseconds']:.1f} ms ({run['peak_gib']:.1f} GiB)" for run in own)
        losses = f"{own[0]['first_loss']:.2f} to {own[0]['last_loss']:.2f}"
        lines.append([network, *times, losses, f"{own[0]['gap']:.2%}"])
    return table(["Network", "Patched", "PyTorch", "Compiled", "Loss", "Gap"], lines)


def _tuning(kernels: Stored) -> str:
    gains = {r.name: r.times[OURS] / r.times[TUNED] for r in kernels.rows if TUNED in r.times}
    best, worst = (pick(gains, key=gains.__getitem__) for pick in (max, min))
    return (
        f"A shipped record serves {len(gains)} of the [kernels above](#kernels). Without it they "
        f"take {geometric_mean(gains.values()):.3f} times as long in the geometric mean, from "
        f"{gains[worst]:.2f} times for `{worst}` to {gains[best]:.2f} for `{best}`."
    )


def sections(folder: Path = RESULTS) -> dict[str, str]:
    names = "workloads", "heads", "relay", "networks", "training", "trained"
    kernels, heads, relay, models, steps, trained = (Stored(folder / f"{n}.json") for n in names)
    sweeps = (Stored(folder / f"{name}.json.gz") for name in ("sweep", "rowwise-sweep", "widths"))
    relay_rows = ([row.name, *(_time(row, name) for name in _RELAY)] for row in relay.rows)
    parts = {
        "headline": _headline(kernels, models, steps),
        "kernels": _kernels(kernels),
        "heads": [heads.origin, _times(heads.rows)],
        "sweeps": _sweeps(*sweeps),
        "networks": [models.origin, networks.markdown(models.data)],
        "training": [steps.origin, _times(steps.rows)],
        "trained": [trained.origin, _trained(trained)],
        "tuning": [_tuning(kernels)],
        "relay": [relay.origin, table(["Workload", *_RELAY.values()], relay_rows)],
    }
    return {name: "\n\n".join(each) for name, each in parts.items()}


def renewed(page: Path, texts: dict[str, str]) -> str:
    section = r"(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)"
    return re.sub(section, lambda m: f"{m[1]}{texts[m[2]]}\n", page.read_text(), flags=re.S)


def note_commit(commit: str, folder: Path = RESULTS) -> None:
    """Of each file that is new or has changed."""
    commits = json.loads((folder / _COMMITS).read_text())
    for path in sorted({*folder.glob("*.json*")} - {folder / _COMMITS}):
        if commits.get(path.name, [None])[0] != _checksum(path):
            commits[path.name] = [_checksum(path), commit]
    write_text(folder / _COMMITS, json.dumps(commits) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="the code that the new or changed results measured")
    if commit := parser.parse_args().commit:
        note_commit(commit)
    texts = sections()
    for page in PAGES:
        write_text(page, renewed(page, texts))
