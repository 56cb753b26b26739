"""`os.fork` copies one thread, so a child would inherit another's locks, pipes and half imports."""

import logging  # noqa: F401  (first, so that a fork takes logging's lock only after ours)
import os
import threading

# Held around work that a fork must not cut in two. One lock, so that there is no order to keep.
unforked = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=unforked.acquire, after_in_parent=unforked.release, after_in_child=unforked.release
    )
