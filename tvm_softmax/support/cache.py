"""The disk cache of generated source and compiled code.

An entry is a checksum followed by its content, written atomically. Processes that race write the
same bytes, so there are no locks. A damaged or unreadable entry is made again.
"""

from __future__ import annotations

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .files import atomic_path

_FORMAT = "v1"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# How many entries of each kind this process has had to make.
made: Counter[str] = Counter()


def folder() -> Path:
    if chosen := os.environ.get("TVM_SOFTMAX_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvm-softmax"


def fetch(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, whose repr must hold everything that changes the content."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    path = folder() / _FORMAT / kind / name

    def checksum(content: bytes) -> bytes:
        return hashlib.sha256(name.encode() + content).digest()

    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    if stored[:_CHECKSUM_BYTES] == checksum(stored[_CHECKSUM_BYTES:]):
        return stored[_CHECKSUM_BYTES:]
    content = make()
    made[kind] += 1
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as draft:
            draft.write_bytes(checksum(content) + content)
    except OSError as error:
        logging.getLogger(__name__).info("cannot write the kernel cache: %s", error)
    return content
