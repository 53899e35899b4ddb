"""Keeps Python's garbage collector out of work that makes many lasting objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Importing or compiling would set it going through all of JAX's objects, for 0.1 s a time."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        if not gc.get_freeze_count():  # The new objects join the old ones without being visited.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
