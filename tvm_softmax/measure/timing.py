"""Cold timing: CUDA-graph replays over rotating buffers, far larger together than the L2 cache."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from ..cuda.gpu import Gpu, checked
from ..cuda.graphs import captured

# Starts the work on one set of buffers.
Work = Callable[[int], object]
# (work, how many sets to run it on) -> a function that replays all that on the timer's stream.
Capture = Callable[[Work, int], Any]
REPLAYS = 7
_BUSY_REPLAYS = 4
_GRAPH_MICROSECONDS = 2000
_MOST_LAUNCHES = 1000
# Work that takes this long on all the sets is too slow for the cache to matter, so takes fewer.
_LONGEST_GRAPH_MICROSECONDS = 100_000
# Beyond this a launch is timed alone: neither launch gaps nor the cache matter.
_SLOW_MICROSECONDS = 3000


class Timer:
    """Owns a stream. Use it in a `with` block, within which its GPU is current."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def __enter__(self) -> Timer:
        self._owned = ExitStack()
        cuda = self._cuda = self._owned.enter_context(self.gpu.current())
        self.stream = int(checked(cuda.cuStreamCreate(0)))
        self._owned.callback(cuda.cuStreamDestroy, self.stream)
        self._events = [checked(cuda.cuEventCreate(0)) for _ in range(2)]
        for event in self._events:
            self._owned.callback(cuda.cuEventDestroy, event)
        return self

    def __exit__(self, *error: object) -> None:
        self._owned.close()

    def elapsed(self, start: Callable[[], object]) -> float:
        """Microseconds of device time for what `start` puts on the stream."""
        cuda, (before, after) = self._cuda, self._events
        checked(cuda.cuEventRecord(before, self.stream))
        start()
        checked(cuda.cuEventRecord(after, self.stream))
        checked(cuda.cuEventSynchronize(after))
        return 1000 * float(checked(cuda.cuEventElapsedTime(before, after)))

    def each(self, steps: Sequence[Callable[[], object]]) -> list[float]:
        """The median microseconds of each step, as they run in turn and leave the cache to the
        next. The event between two steps adds a microsecond or two."""
        cuda, runs = self._cuda, []
        events = [checked(cuda.cuEventCreate(0)) for _ in range(len(steps) + 1)]
        for event in events:
            self._owned.callback(cuda.cuEventDestroy, event)
        with self.capture(lambda index: steps[index](), len(steps)) as replay:
            for _ in range(REPLAYS):
                # The GPU is kept busy while the host queues the steps.
                for _ in range(_BUSY_REPLAYS):
                    replay()
                for event, step in zip(events, [*steps, lambda: None], strict=True):
                    checked(cuda.cuEventRecord(event, self.stream))
                    step()
                checked(cuda.cuEventSynchronize(events[-1]))
                runs.append([checked(cuda.cuEventElapsedTime(*two)) for two in pairwise(events)])
        return [1000 * float(statistics.median(times)) for times in zip(*runs, strict=True)]

    @contextmanager
    def capture(self, work: Work, count: int) -> Iterator[Callable[[], object]]:
        def run() -> None:
            for index in range(count):
                work(index)

        graph, _, _ = captured(self.stream, run)
        try:
            yield lambda: checked(self._cuda.cuGraphLaunch(graph, self.stream))
        finally:
            self._cuda.cuGraphExecDestroy(graph)

    def time(
        self, work: Work, sets: int, capture: Capture | None = None, replays: int = REPLAYS
    ) -> float:
        """The median microseconds of `work(set)`, which must run on `stream`."""
        self.elapsed(lambda: work(0))
        once = self.elapsed(lambda: work(1 % sets))
        if once > _SLOW_MICROSECONDS:
            # A pause on the host would pass for a slow launch.
            once = min(once, self.elapsed(lambda: work(2 % sets)))
        if once > _SLOW_MICROSECONDS:
            return once
        rounds = max(min(math.ceil(_GRAPH_MICROSECONDS / once / sets), _MOST_LAUNCHES // sets), 1)
        count = min(rounds * sets, math.ceil(_LONGEST_GRAPH_MICROSECONDS / once))
        return self.replayed(lambda index: work(index % sets), count, capture, replays)

    def replayed(
        self, work: Work, count: int, capture: Capture | None = None, replays: int = REPLAYS
    ) -> float:
        """The median microseconds of one of `count` calls, from a CUDA graph of them all."""
        with (capture or self.capture)(work, count) as replay:
            # Each is queued behind another replay, so that the host's launch time is not counted.
            times = [(replay(), self.elapsed(replay))[1] for _ in range(replays)]
        return statistics.median(times) / count
