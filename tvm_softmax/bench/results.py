"""Benchmark results, their table, and their file format."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..support.files import PathLike, write_text
from ..tuning.job import markdown_table

FORMAT, VERSION = "tvm-softmax-bench", 1
OURS, TUNED = "tvm_softmax", "tuned"
PEERS = ("tvm", "torch", "torch_compile", "cudnn")


@dataclass
class Row:
    name: str
    op: str
    shape: list[int]
    axis: list[int]
    dtype: str
    plan: str
    # Our worst error as a share of the promised bound.
    error: float
    # Microseconds, by contender.
    times: dict[str, float]
    # Why a peer has no time.
    failures: dict[str, str] = field(default_factory=dict)

    def over_copy(self, contender: str = OURS) -> float:
        return self.times[contender] / self.times["copy"]

    @property
    def best_peer(self) -> str | None:
        return min((p for p in PEERS if p in self.times), key=self.times.__getitem__, default=None)


@dataclass(repr=False)
class Results:
    card: str
    versions: dict[str, str]
    rows: list[Row]

    def save(self, path: PathLike) -> None:
        head = json.dumps(
            {"format": FORMAT, "version": VERSION, "card": self.card, "versions": self.versions}
        )
        rows = ",\n".join(json.dumps(asdict(row)) for row in self.rows)
        write_text(path, f'{head[:-1]}, "rows": [\n{rows}\n]}}\n')

    @classmethod
    def load(cls, path: PathLike) -> Results:
        stored = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} does not hold benchmark results")
        if stored["version"] > VERSION:
            raise ValueError(f"{path} has format version {stored['version']}: upgrade tvm-softmax")
        return cls(stored["card"], stored["versions"], [Row(**row) for row in stored["rows"]])

    def __repr__(self) -> str:
        others = dict.fromkeys(name for row in self.rows for name in row.times if name != OURS)
        table = [["workload", "ours", "over copy", *others]]
        for row in self.rows:
            times = [f"{row.times[name]:.1f}" if name in row.times else "-" for name in others]
            table.append([row.name, f"{row.times[OURS]:.1f}", f"{row.over_copy():.2f}", *times])
        return f"Microseconds on {self.card}\n\n{markdown_table(table)}"

    _repr_markdown_ = __repr__
