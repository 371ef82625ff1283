"""The files of a compile cache, in JAX's layout, read and written with no lock.

With a cap, JAX's own store takes one lock for each read and write, and each write lists the folder.
On a shared file system, or with thousands of entries, that costs more than compiling.
"""

import contextlib
import os
import random
import time
from pathlib import Path

from jaxrig._support import atomic

_ENTRY, _TIME = "-cache", "-atime"

# The folder is trimmed about once for each 1/64 of the cap that is written, by whichever process.
_TRIMS_PER_CAP = 64
_SHARE_KEPT = 7 / 8
_ABANDONED_SECONDS = 3600


class CacheFiles:
    """A folder of entries with least-recently-used eviction. A `max_bytes` of -1 means no cap."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._most_bytes = folder, max_bytes

    def read(self, key: str) -> bytes | None:
        path = self._folder / f"{key}{_ENTRY}"
        try:
            entry = path.read_bytes()
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by the modification time
        return entry

    def write(self, key: str, entry: bytes) -> None:
        """Write an entry atomically, unless it alone would fill the cache."""
        if 0 <= self._most_bytes <= len(entry):
            return
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        chance = _TRIMS_PER_CAP * len(entry) / self._most_bytes
        if random.SystemRandom().random() < chance:  # leaves the user's global generator alone
            self._trim(_SHARE_KEPT * self._most_bytes - len(entry))
        # A child that uses JAX's own store cannot evict an entry that lacks this file.
        (self._folder / f"{key}{_TIME}").write_bytes(time.time_ns().to_bytes(8, "little"))
        with atomic.replacing(self._folder / f"{key}{_ENTRY}") as file:
            file.write(entry)

    def remove(self, key: str) -> None:
        for suffix in (_ENTRY, _TIME):
            with contextlib.suppress(OSError):
                (self._folder / f"{key}{suffix}").unlink()

    def _trim(self, room: float) -> None:
        """Delete all but the most recently used `room` bytes, sparing writes under way."""
        files = []
        for path in (*self._folder.glob(f"*{_ENTRY}"), *self._folder.glob(atomic.DRAFTS)):
            with contextlib.suppress(FileNotFoundError):  # another process may be trimming too
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        for used, size, path in sorted(files, reverse=True):
            if (room := room - size) >= 0:
                continue
            if path.name.endswith(_ENTRY):
                self.remove(path.name.removesuffix(_ENTRY))
            elif time.time() - used > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
