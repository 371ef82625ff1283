"""Limits on the BLAS libraries' threads, which otherwise compete with XLA's for the same cores."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.Lock()
_holders = 0
_restore: Callable[[], None]
_budget: int | None = None
_lift_budget: Callable[[], None]


@functools.lru_cache(maxsize=1)
def _libraries(num_modules: int) -> list[Any]:
    """Find the loaded BLAS libraries. That takes milliseconds, so it is cached until an import."""
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _limit(threads: int) -> Callable[[], None]:
    """Limit the loaded libraries to `threads`, and return a function that undoes the limit."""
    counts = [(library, library.num_threads) for library in _libraries(len(sys.modules))]
    lowered = [(library, count) for library, count in counts if count > threads]
    for library, _ in lowered:
        library.set_num_threads(threads)

    def restore() -> None:
        for library, count in lowered:
            library.set_num_threads(count)

    return restore


def set_budget(threads: int | None) -> int | None:
    """Set a lasting limit on threads, or lift it for `None`, and return the previous limit."""
    global _budget, _lift_budget
    before, _budget = _budget, threads
    if before is not None:
        _lift_budget()
    if threads is not None:
        _lift_budget = _limit(threads)
    return before


@contextlib.contextmanager
def single_threaded(*, if_: bool) -> Iterator[None]:
    """Limit BLAS to one thread until the last of any overlapping blocks exits."""
    global _holders, _restore
    if not if_:
        yield
        return
    with _lock:
        if _holders == 0:
            _restore = _limit(1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _restore()
