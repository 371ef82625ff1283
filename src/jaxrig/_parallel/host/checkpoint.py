"""A checkpoint's folder of finished results. docs/long-runs.md gives the format."""

import contextlib
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self

import filelock
import jax
import jax.numpy as jnp
import numpy as np

import jaxrig
from jaxrig import _peers
from jaxrig._config import state
from jaxrig._errors import CheckpointError
from jaxrig._jaxpr import digest
from jaxrig._jaxpr.traversal import equations
from jaxrig._parallel import frozen
from jaxrig._parallel.host.buffers import HostResults
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.traces import Trace

FORMAT = 1

REVISION_SCOPE = "jaxrig_revision_"
"""Begins the `jax.named_scope` of an iterative method of jaxrig's, whose revision follows."""

_MANIFEST = "jaxrig-checkpoint.json"
_PARTIAL = "jaxrig-checkpoint.tmp"

_CHUNK = re.compile(r"chunk-(\d+)-(\d+)-[0-9a-f]{8}\.npz")
_FLUSH_SECONDS = 0.7

_LOCK = "jaxrig-checkpoint.lock"
_PARTIALS = re.compile(rf"{_PARTIAL}(\.\d+)?")
# What file managers, Jupyter and NFS leave in any folder.
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|\.nfs\w+|\._.*")

_SPOT_CHECKS = 8
_LEAST_SHARE_AFTER_REVISION = 0.75  # where a method fails, its revisions stop at different points
_DIFFERENCES = {
    "xs": "other items (xs, or n)",
    "args": "other args or another key",
    "results": "results of another shape or precision",
}


class ChunkFiles:
    """The saved results of one run, which every process of a cluster reads and adds to."""

    def __init__(self, folder: Path, run: str, types: Sequence[Any]) -> None:
        self.run, self._folder, self._types = run, folder, types
        self._chunks: dict[Path, range] = {}
        self._unsaved: list[range] = []
        self._flushed = time.monotonic()

    def follow(self) -> Self:
        """In the processes other than 0, which has checked the folder and holds its lock."""
        with file_errors(self._folder):
            if _MANIFEST not in self._list():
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
        partial = self._folder / (f"{_PARTIAL}.{_peers.rank}" if _peers.rank else _PARTIAL)
        try:
            with partial.open("wb") as file:
                write(file)
                if name == _MANIFEST:  # a chunk that a power cut damages is merely redone
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def _refusal(self, fault: str, mend: str = "Delete it to start again, or") -> CheckpointError:
        return CheckpointError(
            f"checkpoint={str(self._folder)!r} {fault}, and was left untouched. "
            f"{mend} name another folder."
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


class Checkpoint(ChunkFiles):
    """A context manager that checks that the folder is this job's, and holds its lock.

    The system frees the lock of a process that dies.
    """

    def __init__(
        self, folder: Path, trace: Trace, job: Job, compute: Callable[[range], list[np.ndarray]]
    ) -> None:
        super().__init__(folder, uuid.uuid4().hex, trace.program.result_types)
        self._compute = compute
        cost = trace.program.cost_with_prologue
        self._has_callbacks = "pure_callback" in cost.primitives
        # What can change the traced program without changing what it computes.
        tracer: list[object] = [jax.__version__]
        if "jaxrig_loop" in cost.primitives:
            tracer += [jaxrig.__version__, len(cost.mesh_devices)]
            tracer += map(state.current, ("compiler_tuning", "deterministic"))
        if "jaxrig_kernel" in cost.primitives:
            tracer.append("kernels")
        if frozen.is_among(job.args(job.broadcast_args)):  # a second trace folds more constants
            tracer.append("frozen")
        self._revisions = _revisions(trace)
        tracer += self._revisions
        self._manifest: dict[str, Any] = {
            "format": FORMAT,
            "run": self.run,
            "items": job.length,
        }
        self._manifest |= {"traced_with": tracer, "digests": _digests(trace, job)}
        self._lock = filelock.FileLock(folder / _LOCK, timeout=0, thread_local=False)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, file_errors(self._folder):
            self._survey()  # before the lock too, whose file must not be left in a wrong folder
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(self._lock)
            except filelock.Timeout:
                raise self._refusal("is in use by another run", "Wait for it, or") from None
            if not self._survey():
                self._write(_MANIFEST, lambda file: file.write(json.dumps(self._manifest).encode()))
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _survey(self) -> bool:
        """Whether the folder holds this job already. Raises if it holds anything else."""
        names = self._list()
        ours = {_MANIFEST, _LOCK, *(path.name for path in self._chunks)}
        ours.update(filter(_PARTIALS.fullmatch, names))
        if others := [name for name in names if name not in ours and not _LITTER.fullmatch(name)]:
            raise self._refusal(f"holds other files, such as {others[0]!r}", "Move them, or")
        if _MANIFEST not in names and not self._chunks:
            return False
        try:
            saved = json.loads((self._folder / _MANIFEST).read_bytes())
            if saved["format"] > FORMAT:
                raise self._refusal(
                    f"has format {saved['format']}, of a later jaxrig", "Upgrade, or"
                )
            self._compare(saved)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise self._refusal(f"has lost its {_MANIFEST}, or that is damaged") from error
        return True

    def _compare(self, saved: dict[str, Any]) -> None:
        if saved["run"] == self.run:
            return
        theirs, ours = saved["digests"], self._manifest["digests"]
        is_revised = not set(self._revisions).issubset(saved["traced_with"])
        differences = [part for part in _DIFFERENCES if theirs[part] != ours[part]]
        self.run = saved["run"]
        # The revised method may have made args too, as a fit makes the start of its bootstrap.
        if is_revised and differences == ["args"] and self._share_that_agrees() == 1:
            return
        if differences:
            raise self._refusal(f"is from a run with {_DIFFERENCES[differences[0]]}")
        if theirs["fn"] == ours["fn"]:  # but a callback may read state that no digest sees
            is_same = not self._has_callbacks or all(self._spot_checks(1, _agree))
        elif is_revised:
            is_same = self._share_that_agrees() >= _LEAST_SHARE_AFTER_REVISION
        elif saved["traced_with"] != self._manifest["traced_with"]:
            is_same = set(self._spot_checks(_SPOT_CHECKS, _agree)) == {True}
        else:
            is_same = False
        if not is_same:
            raise self._refusal("is from another function, or one that captured other values")

    def _share_that_agrees(self) -> float:
        """A folder with nothing saved has nothing to contradict."""
        return float(
            np.mean(list(self._spot_checks(_SPOT_CHECKS, _agree_after_revision)) or [True])
        )

    def _spot_checks(self, rows_per_chunk: int, agree: Callable[..., bool]) -> Iterator[bool]:
        """Compute some saved items again, and say of each whether it agrees."""
        paths = list(self._chunks)[:: -(-len(self._chunks) // _SPOT_CHECKS) or 1]
        for span, results in (piece for path in paths for piece in self._read(path)[:1]):
            for row in np.unique(np.linspace(len(span) - 1, 0, rows_per_chunk).astype(int)):
                fresh = self._compute(span[row : row + 1])
                yield agree([(y[row], new[0]) for y, new in zip(results, fresh, strict=True)])


def _revisions(trace: Trace) -> list[str]:
    scopes = {str(eqn.source_info.name_stack) for eqn in equations(trace.program.source)}
    return sorted(set(re.findall(rf"{REVISION_SCOPE}\w+", " ".join(scopes))))


def _digests(trace: Trace, job: Job) -> dict[str, str]:
    """Of the parts of a job, in a form that holds from process to process.

    What a frozen function has captured is part of `fn`, as it would be if it were not frozen.
    """
    inputs = [f"item {i}" for i in range(len(job.items))]
    args: list[str] = []
    is_captured = [True] * len(trace.captured) + frozen.captured_flags(job.args(job.broadcast_args))
    for value, is_of_fn in zip(
        map(digest.of_array, trace.concrete_args(job)), is_captured, strict=True
    ):
        inputs.append(value if is_of_fn else f"arg {len(args)}")
        args += [] if is_of_fn else [value]
    dtypes = [aval.dtype for aval in job.item_types]
    return {
        "xs": digest.join(map(digest.of_array, job.items, dtypes)),
        "args": digest.join(args),
        "results": digest.join(map(digest.of_type, trace.program.result_types)),
        "fn": digest.of_jaxpr(trace.program.source, inputs),
    }


def _agree(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Whether each saved leaf is the fresh one, to rounding."""
    return all(_is_close(*pair, share_of_digits=1 / 2) for pair in pairs)


def _agree_after_revision(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """It stops within its tolerance of the same answer, perhaps after another count of steps."""
    inexact = [pair for pair in pairs if jnp.issubdtype(pair[0].dtype, jnp.inexact)]
    return all(_is_close(*pair, share_of_digits=1 / 3) for pair in inexact or pairs)


def _is_close(saved: np.ndarray, fresh: np.ndarray, share_of_digits: float) -> bool:
    if not jnp.issubdtype(saved.dtype, jnp.inexact):
        return np.array_equal(saved, fresh)
    tolerance = float(jnp.finfo(saved.dtype).eps) ** share_of_digits
    scale = float(np.abs(saved[np.isfinite(saved)]).max(initial=0))
    wide = saved.astype(complex), fresh.astype(complex)
    return np.allclose(*wide, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
