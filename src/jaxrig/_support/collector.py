"""Pausing Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

_MAX_FROZEN_BY_PYTHON = 1000  # 3.12 starts with a few hundred immortal objects


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, for imports and compilations, which make little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector for imports, and then move every object to its oldest generation.

    Each younger generation's next collection would otherwise visit all that was imported, which for
    JAX takes as long as a first `map`. Freezing and unfreezing moves objects without visiting them.
    """
    with without_collecting():
        yield
        if gc.get_freeze_count() <= _MAX_FROZEN_BY_PYTHON:  # or the program has frozen its own
            gc.freeze()
            gc.unfreeze()
