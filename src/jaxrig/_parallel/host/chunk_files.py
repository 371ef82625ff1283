"""The files of finished results in a checkpoint's folder. docs/long-runs.md gives the format."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from jaxrig import _peers
from jaxrig._errors import CheckpointError
from jaxrig._parallel.host.buffers import HostResults

MANIFEST = "jaxrig-checkpoint.json"
PARTIAL = "jaxrig-checkpoint.tmp"

_CHUNK = re.compile(r"chunk-(\d+)-(\d+)-[0-9a-f]{8}\.npz")
_FLUSH_SECONDS = 0.7


class ChunkFiles:
    """The saved results of one run, which every process of a cluster reads and adds to."""

    def __init__(self, folder: Path, run: str, types: Sequence[Any]) -> None:
        self.run, self._folder, self._types = run, folder, types
        self._chunks: dict[Path, range] = {}
        self._unsaved: list[range] = []
        self._flushed = time.monotonic()

    def follow(self) -> Self:
        """In the processes other than 0, which has checked the folder and holds its lock."""
        with self._file_errors():
            if MANIFEST not in self._list():
                mend = "Put it on a file system that they share, so"
                raise self._refusal("is not the same folder in every process", mend)
        return self

    def restore(self, room: HostResults) -> list[range]:
        """Fill in the results that are saved, and return the spans that are not."""
        restored = []
        for path, extent in list(self._chunks.items()):
            if _overlap(extent, room.span):
                for span, results in self._read(path):
                    if part := _overlap(span, room.span):
                        room.put(part, [y[part.start - span.start :] for y in results])
                        restored.append(part)
        edges = [room.span.start]
        for span in merge(restored):
            edges += [span.start, span.stop]
        gaps = map(range, edges[::2], [*edges[1::2], room.span.stop])
        return [gap for gap in gaps if gap]

    def add(self, room: HostResults, finished: list[range]) -> None:
        self._unsaved += finished
        if time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self.flush(room)

    def flush(self, room: HostResults) -> None:
        self._flushed = time.monotonic()
        if not (spans := merge(self._unsaved)):
            return
        arrays: dict[str, Any] = {
            f"{s}_{i}": y.reshape(-1).view(np.uint8)  # as bytes, for the types that NumPy lacks
            for s, span in enumerate(spans)
            for i, y in enumerate(room.view(span))
        }
        arrays |= {"run": self.run, "spans": [(s.start, s.stop) for s in spans]}
        name = f"chunk-{spans[0].start}-{spans[-1].stop}-{uuid.uuid4().hex[:8]}.npz"
        with self._file_errors():
            self._write(name, lambda file: np.savez(file, **arrays))
        self._unsaved = []

    def _list(self) -> list[str]:
        names = sorted(p.name for p in self._folder.iterdir()) if self._folder.exists() else []
        matches = filter(None, map(_CHUNK.fullmatch, names))
        self._chunks = {self._folder / m[0]: range(int(m[1]), int(m[2])) for m in matches}
        return names

    def _read(self, path: Path) -> list[tuple[range, list[np.ndarray]]]:
        """Nothing, if the file is damaged: the archive has a checksum for every member."""
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                if str(archive["run"]) != self.run:
                    return []
                return [
                    (
                        span,
                        [
                            archive[f"{s}_{i}"].view(y.dtype).reshape(len(span), *y.shape)
                            for i, y in enumerate(self._types)
                        ],
                    )
                    for s, span in enumerate(range(*pair) for pair in archive["spans"])
                ]
        except Exception:  # damage can make the readers of zip and npy raise almost anything
            return []

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        partial = self._folder / (f"{PARTIAL}.{_peers.rank}" if _peers.rank else PARTIAL)
        try:
            with partial.open("wb") as file:
                write(file)
                if name == MANIFEST:  # a chunk that a power cut damages is merely redone
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"checkpoint={str(self._folder)!r} cannot be used: {error}. What it holds is safe. "
                "Mend that and run again, to go on from there."
            ) from error

    def _refusal(self, fault: str, mend: str = "Delete it to start again, or") -> CheckpointError:
        return CheckpointError(
            f"checkpoint={str(self._folder)!r} {fault}, and was left untouched. "
            f"{mend} name another folder."
        )


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def merge(spans: list[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged
