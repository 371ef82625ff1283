"""The progress bar."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from jaxrig._config import state

_LONG_SECONDS = 2.0


@contextlib.contextmanager
def report(total: int, asked: bool | str | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that any thread may call with a number of finished items."""
    choice = state.current("progress") if asked is None else asked
    is_auto = asked is None and choice == "auto"
    if not choice or (is_auto and not _is_watched()):
        yield lambda count: None
        return

    lock, started, done = threading.Lock(), time.monotonic(), 0
    bar: Any = None

    def advance(count: int) -> None:
        nonlocal bar, done
        with lock:
            done += count
            if bar is not None:
                bar.update(count)
            elif not is_auto or (done < total and time.monotonic() - started > _LONG_SECONDS):
                # The text bar works in Jupyter too, with no widgets to install.
                from tqdm import tqdm

                label = asked if isinstance(asked, str) else None
                bar = tqdm(total=total, initial=done, desc=label, leave=not is_auto)

    try:
        advance(0)
        yield advance
    finally:
        if bar is not None:
            bar.close()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
