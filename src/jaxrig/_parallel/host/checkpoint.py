"""Locks a checkpoint's folder, and checks that it is this job's."""

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import filelock
import jax
import jax.numpy as jnp
import numpy as np

import jaxrig
from jaxrig._config import state
from jaxrig._jaxpr import digest
from jaxrig._parallel.host.chunk_files import MANIFEST, PARTIAL, ChunkFiles
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.traces import Trace

FORMAT = 1

_LOCK = "jaxrig-checkpoint.lock"
_PARTIALS = re.compile(rf"{PARTIAL}(\.\d+)?")
# What file managers, Jupyter and NFS leave in any folder.
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|\.nfs\w+|\._.*")

_SPOT_CHECKS = 8
_DIFFERENCES = {
    "xs": "other items (xs, or n)",
    "args": "other args or another key",
    "results": "results of another shape or precision",
}


class Checkpoint(ChunkFiles):
    """A context manager that holds the folder's lock. The system frees a dead process's."""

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
        self._manifest: dict[str, Any] = {
            "format": FORMAT,
            "run": self.run,
            "items": job.length,
        }
        self._manifest |= {"traced_with": tracer, "digests": _digests(trace, job)}
        self._lock = filelock.FileLock(folder / _LOCK, timeout=0, thread_local=False)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, self._file_errors():
            self._survey()  # before the lock too, whose file must not be left in a wrong folder
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(self._lock)
            except filelock.Timeout:
                raise self._refusal("is in use by another run", "Wait for it, or") from None
            if not self._survey():
                self._write(MANIFEST, lambda file: file.write(json.dumps(self._manifest).encode()))
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _survey(self) -> bool:
        """Whether the folder holds this job already. Raises if it holds anything else."""
        names = self._list()
        ours = {MANIFEST, _LOCK, *(path.name for path in self._chunks)}
        ours.update(filter(_PARTIALS.fullmatch, names))
        if others := [name for name in names if name not in ours and not _LITTER.fullmatch(name)]:
            raise self._refusal(f"holds other files, such as {others[0]!r}", "Move them, or")
        if MANIFEST not in names and not self._chunks:
            return False
        try:
            saved = json.loads((self._folder / MANIFEST).read_bytes())
            if saved["format"] > FORMAT:
                raise self._refusal(
                    f"has format {saved['format']}, of a later jaxrig", "Upgrade, or"
                )
            self._compare(saved)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise self._refusal(f"has lost its {MANIFEST}, or that is damaged") from error
        return True

    def _compare(self, saved: dict[str, Any]) -> None:
        if saved["run"] == self.run:
            return
        theirs, ours = saved["digests"], self._manifest["digests"]
        for part, difference in _DIFFERENCES.items():
            if theirs[part] != ours[part]:
                raise self._refusal(f"is from a run with {difference}")
        self.run = saved["run"]
        if theirs["fn"] == ours["fn"]:  # but a callback may read state that no digest sees
            is_same = not self._has_callbacks or all(self._spot_checks(rows_per_chunk=1))
        elif saved["traced_with"] != self._manifest["traced_with"]:
            is_same = set(self._spot_checks(rows_per_chunk=_SPOT_CHECKS)) == {True}
        else:
            is_same = False
        if not is_same:
            raise self._refusal("is from another function, or one that captured other values")

    def _spot_checks(self, rows_per_chunk: int) -> Iterator[bool]:
        """Compute some saved items again, and say of each whether it agrees."""
        paths = list(self._chunks)[:: -(-len(self._chunks) // _SPOT_CHECKS) or 1]
        for span, results in (piece for path in paths for piece in self._read(path)[:1]):
            for row in np.unique(np.linspace(len(span) - 1, 0, rows_per_chunk).astype(int)):
                fresh = self._compute(span[row : row + 1])
                yield all(_agree(y[row], new[0]) for y, new in zip(results, fresh, strict=True))


def _digests(trace: Trace, job: Job) -> dict[str, str]:
    """Of the parts of a job, in a form that holds from process to process."""
    inputs = [f"item {i}" for i in range(len(job.items))]
    inputs += map(digest.of_array, trace.captured)
    inputs += [f"arg {i}" for i in range(len(job.broadcast_args))]
    dtypes = [aval.dtype for aval in job.item_types]
    return {
        "xs": digest.join(map(digest.of_array, job.items, dtypes)),
        "args": digest.join(map(digest.of_array, trace.concrete_args(job)[len(trace.captured) :])),
        "results": digest.join(map(digest.of_type, trace.program.result_types)),
        "fn": digest.of_jaxpr(trace.program.source, inputs),
    }


def _agree(saved: np.ndarray, fresh: np.ndarray) -> bool:
    if not jnp.issubdtype(saved.dtype, jnp.inexact):
        return np.array_equal(saved, fresh)
    tolerance = float(jnp.finfo(saved.dtype).eps) ** 0.5
    scale = float(np.abs(saved[np.isfinite(saved)]).max(initial=0))
    wide = saved.astype(complex), fresh.astype(complex)
    return np.allclose(*wide, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
