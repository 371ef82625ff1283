"""The files of finished results in a checkpoint's folder. docs/formats.md gives the format."""

import bisect
import contextlib
import itertools
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from jaxrig import _atomic, _peers
from jaxrig._errors import CheckpointError
from jaxrig._parallel.host import revisions, spot_checks
from jaxrig._parallel.host.buffers import HostResults
from jaxrig._parallel.host.spot_checks import Saved
from jaxrig._parallel.traces import Trace

MANIFEST = "jaxrig-checkpoint.json"
PARTIAL = "jaxrig-checkpoint.tmp"
LOCK = "jaxrig-checkpoint.lock"

_CHUNK = re.compile(r"chunk-(\d+)-(\d+)-[0-9a-f]{8}\.npz")
_FLUSH_SECONDS = 0.7

_CHUNKS_CHECKED = 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, however few are taken
_MOST_ITEMS_AT_ONCE = 4096


class ChunkFiles:
    """The saved results of one run, which every process of a cluster reads and adds to."""

    def __init__(self, folder: Path, run: str, trace: Trace, length: int) -> None:
        self.run, self._folder, self._layout = run, folder, revisions.ResultLayout(trace)
        self._items = range(length)  # the folder may hold more, of a longer job
        self._chunks: dict[Path, range] = {}
        self._unsaved: list[range] = []
        self._flushed = time.monotonic()

    def follow(self) -> Self:
        """In the processes other than 0, which has checked the folder and holds its lock."""
        with file_errors(self._folder):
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
        with file_errors(self._folder):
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
                spans = (range(*pair) for pair in archive["spans"])
                return [
                    (part, [y[: len(part)] for y in self._leaves(archive, s, len(span))])
                    for s, span in enumerate(spans)
                    if (part := _overlap(span, self._items))
                ]
        except Exception:  # damage can make the readers of zip and npy raise almost anything
            return []

    def _leaves(self, archive: Any, piece: int, count: int) -> list[np.ndarray]:
        types = self._layout.types
        is_earlier = bool(types) and f"{piece}_{len(types) - 1}" not in archive
        leaves = [
            archive[f"{piece}_{i}"].view(y.dtype).reshape(count, *y.shape)
            for i, y in enumerate(self._layout.without_roots(types) if is_earlier else types)
        ]
        return self._layout.with_roots(leaves) if is_earlier else leaves

    def _in_growing_parts(self, size: int) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """Some saved items from all over the job, and then the rest, with their results."""
        if spread := self._spread(size):
            yield list(spread), stacked(list(spread.values()))
        for path in self._chunks:
            for span, results in self._read(path):
                rows = np.flatnonzero(~np.isin(span, list(spread)))
                while len(rows):
                    part, rows, size = rows[:size], rows[size:], min(2 * size, _MOST_ITEMS_AT_ONCE)
                    yield (span.start + part).tolist(), [y[part] for y in results]

    def _spread(self, count: int) -> Saved:
        """Up to that many saved items, in an order in which the first few lie far apart too."""
        paths = [path for path, extent in self._chunks.items() if _overlap(extent, self._items)]
        paths.sort(key=lambda path: self._chunks[path].start)
        places = _scattered(len(paths), _CHUNKS_CHECKED)
        each = [self._some_of(paths[place], -(-count // len(places))) for place in places]
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*each))
        return dict(itertools.islice(filter(None, in_turn), count))

    def _some_of(self, path: Path, count: int) -> list[tuple[int, spot_checks.Row]]:
        pieces = self._read(path)
        starts = [0, *itertools.accumulate(len(span) for span, _ in pieces)]
        found = []
        for place in _scattered(starts[-1], count):
            piece = bisect.bisect(starts, place) - 1
            (span, results), row = pieces[piece], place - starts[piece]
            found.append((span[row], [y[row, ...].copy() for y in results]))
        return found

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        partial = self._folder / (f"{PARTIAL}.{_peers.rank}" if _peers.rank else PARTIAL)
        # A chunk that a power cut damages is merely redone.
        with _atomic.replacing(self._folder / name, draft=partial, sync=name == MANIFEST) as file:
            write(file)

    def _refusal(self, *words: str) -> CheckpointError:
        return refusal(self._folder, *words)


def refusal(
    folder: Path, fault: str, mend: str = "Delete it to start again, or"
) -> CheckpointError:
    return CheckpointError(
        f"checkpoint={str(folder)!r} {fault}, and was left untouched. {mend} name another folder."
    )


@contextlib.contextmanager
def file_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"checkpoint={str(folder)!r} cannot be used: {error}. What it holds is safe. "
            "Mend that and run again, to go on from there."
        ) from error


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


def _scattered(length: int, count: int) -> list[int]:
    """`count` places below `length`, or all of them."""
    places = (int(length * (i * _GOLDEN_RATIO % 1)) for i in range(1, 4 * count + 1))
    return list(dict.fromkeys(places))[: min(count, length)]


def stacked(rows: list[spot_checks.Row]) -> list[np.ndarray]:
    return list(map(np.stack, zip(*rows, strict=True)))
