"""MetaSchedule's log files, read without TVM.

Each job writes a `JSONDatabase` in a folder of its own, so jobs never share a file. A record's
trace is one annotation, whose JSON holds the workload and the plan by value.
"""

from __future__ import annotations

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..graph.merge_rules import with_plain_logarithms
from ..graph.workload import Operand, Workload
from ..support.files import Json
from .plan import Plan, SummingPlan

VERSION = 3
ANNOTATION = "tvm_softmax.record"
RECORD_FILE = "database_tuning_record.json"
# In place of an architecture. Such a record's TVM target is not CUDA.
EMULATOR = "emulator"
# MetaSchedule's time for a trial that failed.
FAILED_SECONDS = 1e10
# The key of the lines that name no workload: cut off, garbled, or some other tuner's.
UNREADABLE = ""
_GRAPH = "; graph "


@dataclass(frozen=True)
class Trial:
    """One candidate's time on one workload."""

    # A `Plan`, or one of Ansor's schedules.
    plan: Any
    # None if it failed.
    seconds: float | None
    arch: str
    card: str = ""
    # The moment of its re-measurement, in nanoseconds since 1970; 0 for other trials.
    final: int = 0
    failure: str = ""
    # It also kept up with the planner at the other batches, and so may serve them all.
    any_batch: bool = False


@dataclass(frozen=True)
class Record:
    path: Path
    # A trial, or why this version cannot read it.
    content: Trial | str
    key: str
    # Of version 1 or 2, which were tuned for one shape with no thought of its batch.
    is_old: bool


def key_of(workload: Workload) -> str:
    """What a record was timed on. Part of the stored format."""

    def operand(each: Operand) -> str:
        strides = "value" if each.role == "scalar" else ",".join(map(str, each.strides))
        return (
            f"{each.dtype} {strides}"
            + f" +{each.offset}" * bool(each.offset)
            + f" /{each.repeats}" * (each.repeats > 1)
        )

    dims = zip(workload.extents, workload.reduced, strict=True)
    shape = "x".join(f"[{extent}]" if reduced else str(extent) for extent, reduced in dims)
    words = [
        f"{workload.name} {shape} in {workload.compute_dtype}",
        *map(operand, workload.operands),
    ]
    return "; ".join(words) + _GRAPH + with_plain_logarithms(workload.graph).digest[:16]


def row_of(key: str) -> str:
    """Without the batch: the dimensions outside the reduced ones, or a map's first."""
    arrays, _, digest = key.partition(_GRAPH)
    if not (batch := re.search(r" ((\d+x)+(?=\[)|\d+)", arrays)):
        return key
    strides = rf"(; \w+ )(-?\d+\b,?){{{batch[0].count('x') or 1}}}"
    return re.sub(strides, r"\1", arrays.replace(batch[0], " *", 1)) + _GRAPH + digest


def _first_key(key: str) -> str:
    """Version 1 had no digest: an operator's name stood for every graph made around it. It also
    named the operands, whose order was that of a call's arguments."""
    head, *operands = key.split("; ")
    return "; ".join([head, *sorted(operands[:-1]), *operands[-1:]])


def annotation(key: str, plan: Plan, **facts: object) -> str:
    stored = {"version": VERSION, "workload": key, "plan": vars(plan)}
    stored |= {name: value for name, value in facts.items() if value}
    return json.dumps(stored, separators=(",", ":"))


def plan_from(values: Json) -> Plan:
    """A field that is absent has its default, so that older records stay readable."""
    kind = SummingPlan if "blocks" in values else Plan
    if unknown := set(values) - {field.name for field in fields(kind)}:
        raise ValueError(f"its plan has the field {min(unknown)!r}, which this version lacks")
    plan = kind(**values)
    for field in fields(kind):
        if field.type in ("str", "int", "bool"):
            value = getattr(plan, field.name)
            if type(value).__name__ != field.type:
                raise ValueError(f"its plan has {value!r} for {field.name}")
    return plan


def _trial(stored: Json, times: list[float], target: Json) -> Trial:
    if stored["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"it has format version {stored['version']}, and this reads up to {VERSION}"
        )
    seconds = statistics.median(times)
    return Trial(
        plan_from(stored["plan"]),
        seconds if math.isfinite(seconds) and 0 < seconds < FAILED_SECONDS else None,
        str(target["arch"]) if target["kind"] == "cuda" else EMULATOR,
        str(stored.get("card", "")),
        int(stored.get("final", 0)),
        str(stored.get("failure", "")),
        stored.get("any_batch") is True,
    )


def _parsed(path: Path, line: str) -> Record | None:
    """None if it is cut off, or is some other tuner's."""
    try:
        _, ((instructions, _), times, target, _) = json.loads(line)
        (text,) = (inputs[1] for _, inputs, attrs, _ in instructions if attrs == [ANNOTATION])
        # TVM puts a trace's strings in quotes.
        stored = json.loads(text[1:-1])
        key = str(stored["workload"])
        if stored.get("version") == 1:
            key = _first_key(re.sub(r"; \w+ ", "; ", key))
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
    try:
        content: Trial | str = _trial(stored, times, target)
    except ValueError as error:
        content = str(error)
    except (TypeError, LookupError, OverflowError):
        content = "it is damaged"
    return Record(path, content, key, stored.get("version") in (1, 2))


@lru_cache(maxsize=1024)
def _read(path: Path, modified: int, size: int) -> Mapping[str, list[Record]]:
    found = defaultdict(list)
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").split("\n"), 1):
        if line.strip():
            unread = Record(path, f"line {number} cannot be read", UNREADABLE, True)
            record = _parsed(path, line) or unread
            found[record.key if record.is_old else row_of(record.key)].append(record)
    return dict(found)


def files_in(folder: Path) -> list[Path]:
    """The record files of one job's folder, or of a folder of jobs."""
    return [*folder.glob(RECORD_FILE), *sorted(folder.glob(f"*/{RECORD_FILE}"))]


def read(folder: Path, key: str) -> list[Record]:
    """The records of that workload, and those of its row at other batches."""
    records: list[Record] = []
    for path in files_in(folder):
        status = path.stat()
        found = _read(path, status.st_mtime_ns, status.st_size)
        for each in dict.fromkeys((key, row_of(key), _first_key(key.partition(_GRAPH)[0]))):
            records += found.get(each, ())
    return records


def rank(trial: Trial) -> tuple[int, float]:
    """The best first. Times from different moments, cards and batches compare badly, so the latest
    re-measurement comes before all else."""
    return -trial.final, trial.seconds or math.inf
