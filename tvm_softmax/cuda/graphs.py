"""Captures a stream's work as a CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

from .gpu import Handle, checked, driver

_Result = TypeVar("_Result")


def captured(stream: int, run: Callable[[], _Result]) -> tuple[Handle, int, _Result]:
    """An executable graph, which the caller destroys; how many nodes it has; what `run` gave."""
    cuda = driver()
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    checked(cuda.cuStreamBeginCapture(stream, relaxed))
    try:
        result = run()
    finally:
        ended = cuda.cuStreamEndCapture(stream)
    graph = checked(ended)
    try:
        return checked(cuda.cuGraphInstantiate(graph, 0)), cuda.cuGraphGetNodes(graph)[-1], result
    finally:
        cuda.cuGraphDestroy(graph)
