"""Makes the shipped MetaSchedule records and the figures of docs/tuning.md, on the first GPU.

OUT gets metaschedule-ARCH/ (for tuning_logs/), convergence/ (for docs/results/), figures.md, and
details.txt with every trial and each part's output. They are saved as it goes, and a part that
fails does not stop the others.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import astuple, fields, replace
from pathlib import Path

from tvm_softmax.bench.cases import REFERENCE, BenchCase
from tvm_softmax.files import write_text
from tvm_softmax.plan import Plan
from tvm_softmax.planner import choose
from tvm_softmax.runtime import gpu
from tvm_softmax.runtime.program import bind
from tvm_softmax.tuning import logs, wire
from tvm_softmax.tuning.job import Outcome, table
from tvm_softmax.tuning.stations import Local
from tvm_softmax.tuning.worker import without_torch

COMMAND = "-m", "tvm_softmax"
AGAINST_STOCK = "segmentation", "ssd-batch", "decode"
# The tuning notebook plots this one's trials.
WHOLE_LOG = "ssd-channels-first"
KEPT = 3
# Of the whole time limit, what the main job may use before it is cut short.
JOB_SHARE = 0.72


class Campaign:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.started, self.arguments, self.scratch = time.monotonic(), arguments, scratch
        self.cases = [REFERENCE[name] for name in arguments.only or REFERENCE]
        self.emulate = ["--emulate"] * arguments.emulate
        if arguments.emulate:
            self.cases = [replace(c, shape=tuple(min(n, 21) for n in c.shape)) for c in self.cases]
        self.device = gpu.default_device()
        self.arch = logs.EMULATOR if arguments.emulate else self.device.arch
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.notes: list[str] = []
        self.rpc_result = "No job has run through RPC."
        self.saving = threading.Lock()
        (scratch / "gpu.lock").touch()

    def note(self, text: str) -> None:
        self.notes.append(f"{time.monotonic() - self.started:6.1f} s  {text}")
        print(self.notes[-1], flush=True)

    def left(self, share: float = 1) -> float:
        return max(self.started + share * self.arguments.limit - time.monotonic(), 0)

    def start(self, name: str, *words: object) -> subprocess.Popen[bytes]:
        with open(self.scratch / f"{name}.out", "w") as output:
            command = [sys.executable, *map(str, words)]
            self.processes[name] = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True
            )
        return self.processes[name]

    def stop(self, name: str) -> None:
        if process := self.processes.pop(name, None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def finish(self, name: str, seconds: float) -> int | None:
        """Its exit status, or None if it had to be stopped."""
        if (process := self.processes.get(name)) is None:  # The time limit has stopped it.
            return None
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        status = process.poll()
        self.stop(name)
        self.note(f"{name} ended with status {status}")
        return status

    @contextlib.contextmanager
    def gpu_to_itself(self) -> Iterator[None]:
        with open(self.scratch / "gpu.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def start_job(self, name: str, cases: list[BenchCase], *options: object) -> None:
        rows = [(c.name, c.op, c.shape_text, ",".join(map(str, c.axis)), c.dtype) for c in cases]
        path = self.scratch / f"{name}.tsv"
        path.write_text(
            "\n".join(map("\t".join, [("name", "op", "shape", "axis", "dtype"), *rows]))
        )
        common = "--logs", self.scratch / name, "--quiet", *self.emulate
        self.start(name, *COMMAND, "tune", path, *common, *options)

    def trials(self, case: BenchCase, job: str = "job") -> list[logs.Trial]:
        records = logs.read(self.scratch / job, logs.key_of(case.workload))
        return [record.content for record in records if isinstance(record.content, logs.Trial)]

    def tune(self) -> None:
        self.start_job("job", self.cases, "--seconds", self.arguments.seconds, "--timeout", 15)
        # These import, search and build meanwhile, then wait for the GPU.
        script = Path(__file__).with_name("tuning_stock.py")
        where = ["--batch", 4] if self.emulate else ["--arch", self.arch]
        for case in self.cases:
            if case.name in AGAINST_STOCK:
                shape = case.shape_text, *case.axis
                self.start(f"stock-{case.name}", script, self.scratch, case.name, *shape, *where)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        ports = "--port", self.port, "--port-end", self.port + 1
        self.start("tracker", "-m", "tvm.exec.rpc_tracker", "--host", "127.0.0.1", *ports)
        with without_torch():
            import tvm_softmax.tuning.task  # noqa: F401  (for `keep_best`, while there is time)
        self.finish("job", self.left(JOB_SHARE))

    def keep_best(self) -> None:
        from tvm_softmax.tuning.task import Log

        log = Log(self.scratch / f"metaschedule-{self.arch}")
        for case in self.cases:
            # Without a final, nothing shows that a plan is no worse than the default.
            for trial in logs.best_first(t for t in self.trials(case) if t.final)[:KEPT]:
                log.add(logs.key_of(case.workload), trial)
        shutil.copytree(log.folder, self.arguments.out / log.folder.name, dirs_exist_ok=True)

    def keep_one_whole_log(self) -> None:
        from tvm_softmax.tuning.task import Log

        log = Log(self.arguments.out / "convergence")
        for case in self.cases:
            for trial in self.trials(case) if case.name == WHOLE_LOG else ():
                log.add(logs.key_of(case.workload), trial)

    def compare(self) -> None:
        """Times default and tuned afresh, in another process than the one that chose."""
        station = Local(self.arguments.emulate)
        with contextlib.closing(station.worker):
            for case in self.cases:
                trials = self.trials(case)
                if not (ranked := logs.best_first(trials)):
                    self.note(f"{case.name} has no record")
                    continue
                plans = choose(case.workload, self.device), ranked[0].plan
                sources = {
                    p: bind(case.workload, p, self.device.arch).program.source for p in plans
                }
                answer = station.measure(wire.request(case.workload, sources, rounds=3), 15)
                if "failure" in answer:
                    self.note(f"{case.name} failed: {answer['failure']}")
                    continue
                times = [1e6 * statistics.median(each) for each in answer["seconds"]]
                counts = sum(not t.final for t in trials), sum(not t.seconds for t in trials)
                words = "the default" if len(sources) == 1 else str(plans[1])
                self.outcomes[case.name] = Outcome(case.name, times[0], times[-1], words, *counts)

    def through_rpc(self) -> None:
        case, where = self.cases[0], ("--rpc", f"127.0.0.1:{self.port}", "--key", "card")
        with self.gpu_to_itself():
            self.start("server", *COMMAND, "serve", *where, *self.emulate)
            self.start_job("rpc", [case], "--trials", 8, *where)
            status = self.finish("rpc", self.left(0.96))
            self.stop("server")
        trials = self.trials(case, "rpc")
        if status == 0:
            count = sum(bool(t.seconds) and not t.final for t in trials)
            self.rpc_result = (
                f"Through a tracker and a server on 127.0.0.1, {count} trials of {case.name}"
                f" reached {1e6 * logs.best_first(trials)[0].seconds:.2f} us."
            )

    def run(self) -> None:
        def attempt(*parts: object) -> None:
            for part in parts:
                try:
                    part()
                    self.save()
                except Exception:
                    self.note(traceback.format_exc())
                self.note(f"{part.__name__} is over")

        with self.gpu_to_itself():
            attempt(self.tune, self.keep_best, self.keep_one_whole_log, self.compare)
        if not self.outcomes:
            self.note((self.scratch / "job.out").read_text(errors="replace")[-2000:])
            return
        # Lets the stock searches time their first batches, and think about the next during RPC.
        time.sleep(min(8, self.left(0.75)))
        attempt(self.through_rpc)
        for name in [name for name in self.processes if name.startswith("stock")]:
            self.finish(name, self.left())

    def stock_table(self) -> list[str]:
        lines = ["| workload | tuned us | stock us | stock trials | stock seconds |"]
        lines.append("| --- | ---: | ---: | ---: | ---: |")
        for name in AGAINST_STOCK:
            path = self.scratch / f"stock-{name}.json"
            if path.exists():
                stock, ours = json.loads(path.read_text()), self.outcomes.get(name)
                cells = [name, f"{ours.tuned:.2f}" if ours else "-"]
                cells.append(f"{stock['us']:.2f}" + f" ({stock['fault']})" * bool(stock["fault"]))
                cells += [str(stock["trials"]), f"{stock['seconds']:.0f}"]
                lines.append(f"| {' | '.join(cells)} |")
        return lines

    def save(self) -> None:
        with self.saving:
            cards = {trial.card for case in self.cases for trial in self.trials(case)}
            title = f"On {', '.join(cards)}, with {self.arguments.seconds:g} s for each workload:"
            parts = title, table([*self.outcomes.values()]), "\n".join(self.stock_table())
            write_text(
                self.arguments.out / "figures.md", "\n\n".join([*parts, self.rpc_result, ""])
            )
            lines = [*self.notes]
            for path in sorted(self.scratch.glob("*.out")):
                lines += [f"\n== {path.stem}", path.read_text(errors="replace")[-5000:]]
            lines.append("us " + " ".join(field.name for field in fields(Plan)))
            for case in self.cases:
                lines.append(f"\n== {case}")
                default = choose(case.workload, self.device)
                for trial in sorted(self.trials(case), key=lambda t: (-t.final, t.seconds or 1)):
                    marks = ["default"] * (trial.plan == default) + ["final"] * bool(trial.final)
                    words = f"{1e6 * (trial.seconds or 0):.2f}", *astuple(trial.plan), *marks
                    lines.append(" ".join(map(str, [*words, trial.failure])).rstrip())
            write_text(self.arguments.out / "details.txt", "\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", metavar="OUT", type=Path)
    parser.add_argument("--seconds", type=float, default=10, help="of tuning for each workload")
    parser.add_argument("--limit", type=float, default=390, help="seconds for everything")
    parser.add_argument("--only", nargs="+", choices=REFERENCE, metavar="NAME")
    parser.add_argument("--emulate", action="store_true", help="rehearse on small shapes")
    arguments = parser.parse_args()
    if not (arguments.emulate or gpu.count()):
        parser.error("there is no GPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        campaign = Campaign(arguments, Path(scratch))
        work = threading.Thread(target=campaign.run, daemon=True)
        work.start()
        try:
            work.join(campaign.left())
        finally:
            campaign.save()
            for name in list(campaign.processes):
                campaign.stop(name)
    print((arguments.out / "figures.md").read_text(), flush=True)
    # The thread may be stuck in a call that cannot be interrupted.
    os._exit(len(campaign.outcomes) < len(campaign.cases))


if __name__ == "__main__":
    main()
