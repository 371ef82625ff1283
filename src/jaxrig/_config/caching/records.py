"""Small JSON records on disk, such as tuning results, which any number of processes may share."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrig._support import atomic

FORMAT = 1
FOLDER = "tuning"
"""The records' subfolder within a machine's cache folder."""


class StoredRecord:
    """The record for one key. Use it only inside `Store.record`, which holds its lock."""

    def __init__(self, key: dict[str, Any], path: Path | None) -> None:
        self._key, self._path = key, path

    def read(self) -> Any:
        """Return the stored value, or `None` if it is missing or damaged."""
        document = self._path and _load(self._path)
        return document["value"] if document and document["key"] == self._key else None

    def write(self, value: Any) -> None:
        """Store a value. A record only saves work, so a failure is logged and not raised."""
        if self._path is not None:
            text = json.dumps({"format": FORMAT, "key": self._key, "value": value})
            try:
                with atomic.replacing(self._path, draft=self._path.with_suffix(".tmp")) as file:
                    file.write(text.encode())
            except OSError as error:
                _report(self._path.parent, error)


@dataclasses.dataclass(frozen=True)
class Store:
    folder: Path | None
    """The folder of the records, or `None` to store nothing."""

    @contextlib.contextmanager
    def record(self, key: dict[str, Any]) -> Iterator[StoredRecord]:
        """Lock and yield a record, so that other processes wait for its value."""
        import filelock

        text, path = json.dumps([FORMAT, key], sort_keys=True), None
        with contextlib.ExitStack() as stack:
            if self.folder is not None:
                name = hashlib.sha256(text.encode()).hexdigest()[:32]
                try:
                    self.folder.mkdir(exist_ok=True)
                    stack.enter_context(filelock.FileLock(self.folder / f"{name}.lock"))
                    path = self.folder / f"{name}.json"
                except (OSError, NotImplementedError) as error:  # the latter if locks are missing
                    _report(self.folder, error)
            yield StoredRecord(json.loads(text)[1], path)

    def items(self) -> list[tuple[dict[str, Any], Any]]:
        """Return the key and the value of every undamaged record."""
        paths = sorted(self.folder.glob("*.json")) if self.folder else []
        return [(d["key"], d["value"]) for d in map(_load, paths) if d]


def _load(path: Path) -> dict[str, Any] | None:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    match document:
        case {"format": version, "key": dict(), "value": _} if version == FORMAT:
            return dict(document)
    return None


def _report(folder: Path, error: Exception) -> None:
    logging.getLogger("jaxrig").warning("Results cannot be kept in %s: %s.", folder, error)
