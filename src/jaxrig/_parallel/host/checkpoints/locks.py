"""The lock on a checkpoint's folder, which a later call can take from an abandoned `imap`.

A notebook keeps the traceback of a Ctrl-C, and with it the iterator of the interrupted loop. That
iterator would otherwise hold the lock for as long as the traceback lives.
"""

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import filelock

_held: "weakref.WeakSet[FolderLock]" = weakref.WeakSet()


class FolderLock:
    """A file lock on a checkpoint's folder. The system frees it if the process dies."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._lock = filelock.FileLock(path, timeout=0, thread_local=False)
        self._user: tuple[int, Callable[[], Any], int] | None = None
        """The thread, task and frame that last used the lock, in forms that keep none alive."""

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    def acquire(self) -> bool:
        """Take the lock and return true, unless a job that is still running holds it."""
        for other in list(_held):
            if other._path == self._path and other._is_abandoned():
                other.release()
        try:
            self._lock.acquire()
        except filelock.Timeout:
            return False
        _held.add(self)
        return True

    def release(self) -> None:
        _held.discard(self)
        self._lock.release()

    def note_use(self) -> None:
        """Record the calling thread, task and function, for `_is_abandoned`."""
        task = weakref.ref(now) if (now := _current_task()) else lambda: None
        self._user = threading.get_ident(), task, id(next(_callers(), None))

    def _is_abandoned(self) -> bool:
        """Return whether the lock was last used in this thread, by a function that has ended."""
        if self._user is None:
            return False
        thread, task, frame = self._user
        is_waiting = task() not in (None, _current_task()) and not task().done()
        is_running = is_waiting or frame in map(id, _callers())
        return thread == threading.get_ident() and not is_running


def _current_task() -> Any:
    if asyncio := sys.modules.get("asyncio"):
        with contextlib.suppress(RuntimeError):  # no loop is running
            return asyncio.current_task()
    return None


def _callers() -> Iterator[FrameType]:
    """Yield this thread's frames, except those of jaxrig and of generators such as tqdm's."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_ours = frame.f_globals.get("__name__", "").partition(".")[0] == "jaxrig"
        if not (is_ours or frame.f_code.co_flags & inspect.CO_GENERATOR):
            yield frame
        frame = frame.f_back
