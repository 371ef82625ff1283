"""The progress bar."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxrig._config import state
from jaxrig._support import peers

_LONG_SECONDS = 2.0


def is_forced(asked: bool | str | None) -> bool:
    """Return whether a bar is wanted however short the job is."""
    return state.current("progress") is True if asked is None else bool(asked)


@contextlib.contextmanager
def report(total: int, asked: bool | str | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each number of items that have finished."""
    choice = state.current("progress") if asked is None else asked
    if peers.rank:
        asked = choice = False
    is_auto = asked is None and choice == "auto"
    started, done = time.monotonic(), 0
    bar: Any = None

    def advance(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is not None:
            bar.update(count)
        elif _is_watched_and_long(done < total, started) if is_auto else choice:
            from tqdm import tqdm  # the text bar works in Jupyter too, with no widgets to install

            # Without this, tqdm leaves its monitor thread running.
            bar_class = type("Bar", (tqdm,), {"monitor_interval": 0})
            label = asked if isinstance(asked, str) else None
            file = sys.stdout if _is_in_notebook() else None  # Jupyter shows stderr as an error
            bar = bar_class(
                total=total, initial=done, desc=label, leave=not is_auto, miniters=0, file=file
            )

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def _is_watched_and_long(is_running: bool, started: float) -> bool:
    """Return whether an unfinished job has run long enough for a bar that someone can see."""
    if not is_running or time.monotonic() - started < _LONG_SECONDS:
        return False
    is_relayed = os.environ.get(peers.LAUNCHER_VARIABLE) == "terminal"
    return is_relayed or _is_in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


def _is_in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")
