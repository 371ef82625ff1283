"""Reads and writes the files of results in a checkpoint's folder."""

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

from jaxrig._parallel.host.buffers import HostResults
from jaxrig._parallel.host.checkpoints import revisions, spot_checks
from jaxrig._parallel.host.checkpoints.spot_checks import Saved
from jaxrig._parallel.traces import Trace
from jaxrig._support import atomic, peers
from jaxrig._support.errors import CheckpointError

MANIFEST = "jaxrig-checkpoint.json"
PARTIAL = "jaxrig-checkpoint.tmp"
LOCK = "jaxrig-checkpoint.lock"

_CHUNK = re.compile(r"chunk-(\d+)-(\d+)-[0-9a-f]{8}\.npz")
_FLUSH_SECONDS = 0.7

_CHUNKS_CHECKED = 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAX_ITEMS_AT_ONCE = 4096


class ChunkFiles:
    """The saved results of one run, which every process of a cluster reads and adds to."""

    def __init__(self, folder: Path, run: str, trace: Trace, length: int) -> None:
        self.run, self._folder, self._layout = run, folder, revisions.ResultLayout(trace)
        self._items = range(length)  # the folder may hold more, of a longer job
        self._chunks: dict[Path, range] = {}
        self._unsaved: list[range] = []
        self._flushed = time.monotonic()

    def follow(self) -> Self:
        """Open the folder in a process other than 0, which has validated it and holds its lock."""
        with file_errors(self._folder):
            if MANIFEST not in self._scan_folder():
                remedy = "Put it on a file system that they share, so"
                raise self._error("is not the same folder in every process", remedy)
        return self

    def restore(self, buffer: HostResults) -> list[range]:
        """Fill in the saved results of `buffer.span`, and return the spans that are missing."""
        restored = []
        for path, extent in list(self._chunks.items()):
            if _overlap(extent, buffer.span):
                for span, results in self._read(path):
                    if part := _overlap(span, buffer.span):
                        buffer.put(part, [y[part.start - span.start :] for y in results])
                        restored.append(part)
        edges = [buffer.span.start]
        for span in merge(restored):
            edges += [span.start, span.stop]
        gaps = map(range, edges[::2], [*edges[1::2], buffer.span.stop])
        return [gap for gap in gaps if gap]

    def add(self, buffer: HostResults, finished: list[range]) -> None:
        """Note that these spans have finished, and save them if a flush is due."""
        self._unsaved += finished
        if time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self.flush(buffer)

    def flush(self, buffer: HostResults) -> None:
        self._flushed = time.monotonic()
        if not (spans := merge(self._unsaved)):
            return
        arrays: dict[str, Any] = {
            f"{s}_{i}": y.reshape(-1).view(np.uint8)  # as bytes, for the types that NumPy lacks
            for s, span in enumerate(spans)
            for i, y in enumerate(buffer.view(span))
        }
        arrays |= {"run": self.run, "spans": [(s.start, s.stop) for s in spans]}
        name = f"chunk-{spans[0].start}-{spans[-1].stop}-{uuid.uuid4().hex[:8]}.npz"
        with file_errors(self._folder):
            self._write(name, lambda file: np.savez(file, **arrays))
        self._unsaved = []

    def _scan_folder(self) -> list[str]:
        """Refresh the table of chunk files, and return all the names in the folder."""
        names = sorted(p.name for p in self._folder.iterdir()) if self._folder.exists() else []
        matches = filter(None, map(_CHUNK.fullmatch, names))
        self._chunks = {self._folder / m[0]: range(int(m[1]), int(m[2])) for m in matches}
        return names

    def _read(self, path: Path) -> list[tuple[range, list[np.ndarray]]]:
        """Return a file's spans and results, or none if it is another run's or is damaged."""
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
        except Exception:  # zip checksums expose damage, but the error can be of any type
            return []

    def _leaves(self, archive: Any, piece: int, count: int) -> list[np.ndarray]:
        """Read the leaves of one span, and add any `covariance_root` that they lack."""
        types = self._layout.types
        is_earlier = bool(types) and f"{piece}_{len(types) - 1}" not in archive
        leaves = [
            archive[f"{piece}_{i}"].view(y.dtype).reshape(count, *y.shape)
            for i, y in enumerate(self._layout.without_roots(types) if is_earlier else types)
        ]
        return self._layout.with_roots(leaves) if is_earlier else leaves

    def _in_growing_batches(self, size: int) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """Yield all saved items and results: first a sample, then batches that double in size."""
        if sample := self._sample(size):
            yield list(sample), stacked(list(sample.values()))
        for path in self._chunks:
            for span, results in self._read(path):
                rows = np.flatnonzero(~np.isin(span, list(sample)))
                while len(rows):
                    part, rows, size = rows[:size], rows[size:], min(2 * size, _MAX_ITEMS_AT_ONCE)
                    yield (span.start + part).tolist(), [y[part] for y in results]

    def _sample(self, count: int) -> Saved:
        """Return up to `count` saved items, ordered so that any prefix is spread over the job."""
        paths = [path for path, extent in self._chunks.items() if _overlap(extent, self._items)]
        paths.sort(key=lambda path: self._chunks[path].start)
        indices = _spread_indices(len(paths), _CHUNKS_CHECKED)
        each = [self._sample_file(paths[index], -(-count // len(indices))) for index in indices]
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*each))
        return dict(itertools.islice(filter(None, interleaved), count))

    def _sample_file(self, path: Path, count: int) -> list[tuple[int, spot_checks.Row]]:
        """Return up to `count` items from all over one file, with their results."""
        pieces = self._read(path)
        starts = [0, *itertools.accumulate(len(span) for span, _ in pieces)]
        found = []
        for index in _spread_indices(starts[-1], count):
            piece = bisect.bisect(starts, index) - 1
            (span, results), row = pieces[piece], index - starts[piece]
            found.append((span[row], [y[row, ...].copy() for y in results]))
        return found

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        partial = self._folder / (f"{PARTIAL}.{peers.rank}" if peers.rank else PARTIAL)
        # Only the manifest is synced, since a chunk that a power cut damages is merely recomputed.
        with atomic.replacing(self._folder / name, draft=partial, sync=name == MANIFEST) as file:
            write(file)

    def _error(self, *words: str) -> CheckpointError:
        return refusal(self._folder, *words)


def refusal(
    folder: Path, problem: str, remedy: str = "Delete it to start again, or"
) -> CheckpointError:
    """Return the error for a folder that cannot be used. `remedy` must end in "or" or "so"."""
    return CheckpointError(
        f"checkpoint={str(folder)!r} {problem}, and was left untouched. "
        f"{remedy} name another folder."
    )


@contextlib.contextmanager
def file_errors(folder: Path) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError`."""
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
    """Return the union of the spans, as sorted spans that do not touch."""
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _spread_indices(length: int, count: int) -> list[int]:
    """Return up to `count` indices below `length`, by the golden-ratio low-discrepancy sequence."""
    indices = (int(length * (i * _GOLDEN_RATIO % 1)) for i in range(1, 4 * count + 1))
    return list(dict.fromkeys(indices))[: min(count, length)]


def stacked(rows: list[spot_checks.Row]) -> list[np.ndarray]:
    """Turn the results of single items into one array for each leaf."""
    return list(map(np.stack, zip(*rows, strict=True)))
