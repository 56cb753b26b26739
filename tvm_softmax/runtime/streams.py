"""One launch on arrays of several frameworks, each of which has its own current stream."""

from __future__ import annotations

from collections.abc import Sequence

from ..cuda import gpu
from . import capture


def choose(device: int, streams: Sequence[int]) -> tuple[int, list[int]]:
    """The stream to launch on, and the others to keep in order with it."""
    distinct = list(dict.fromkeys(streams))
    if len(distinct) > 1:
        # Work outside a capture cannot be tied to work inside: that is for whoever replays it.
        distinct = [each for each in distinct if capture.is_active(device, each)] or distinct
    return distinct[0], distinct[1:]


def order(device: int, earlier: Sequence[int], later: Sequence[int]) -> None:
    """What is queued on `later` from now on waits for what `earlier` hold now."""
    with gpu.get(device).current() as cuda:
        event = gpu.checked(cuda.cuEventCreate(int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        try:
            for source in earlier:
                gpu.checked(cuda.cuEventRecord(event, source))
                for target in later:
                    gpu.checked(cuda.cuStreamWaitEvent(target, event, 0))
        finally:
            cuda.cuEventDestroy(event)
