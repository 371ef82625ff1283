"""The folder in which chains of NUTS are saved in segments. docs/formats.md gives the format.

A model is recognised by its log densities at the saved draws. So a folder outlives any change to
JAX, to NumPyro or to how the model is written, and is still refused for another posterior.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrig._jaxpr import digest
from jaxrig._parallel import frozen, options
from jaxrig._parallel.host.checkpoints.chunks import LOCK, file_errors, refusal
from jaxrig._parallel.host.checkpoints.locks import FolderLock
from jaxrig._results import archive
from jaxrig._sampling.arguments import SharedInputs
from jaxrig._sampling.nuts import format_1, stored
from jaxrig._sampling.nuts.executors import Executor
from jaxrig._sampling.nuts.stored import NutsSegment, RunMismatchError
from jaxrig._sampling.nuts.trajectories import Point
from jaxrig._sampling.stepper import Chain
from jaxrig._support import peers
from jaxrig._support.errors import LoadError
from jaxrig._support.type_aliases import PyTree

FORMAT = 2

_FILE = re.compile(r"chains-(\d+)-(\d+)\.npz")
_NO_STEPS = range(0)  # the segment that holds the starts
_DRAWS_CHECKED = 16  # of each chain, in each segment
_OTHER_MODEL = "is from another model or data set, with other log densities"
_MISMATCHES = {
    "chains": "another number of chains or sets",
    "warmup": "another warmup",
    "kernel": "other options of the kernel",
    "arguments": "other data, another key or another init",
    "strategy": "another init",
}


def exists_in(folder: Path) -> bool:
    """Return whether a folder holds a checkpoint of jaxrig's NUTS, in either format."""
    return bool(_saved_steps(folder) or format_1.exists_in(folder))


class Checkpoint:
    """A run's folder. All processes of a cluster read it, and process 0 writes it.

    The folder is locked at the first write, and not before.
    """

    def __init__(
        self,
        folder: Path,
        shared: SharedInputs,
        kernel_options: dict[str, Any],
        chains: int,
        executor: Executor,
    ) -> None:
        self._folder, self._executor = folder, executor
        self._saved, self._lock = _saved_steps(folder), FolderLock(folder / LOCK)
        strategy = getattr(shared.init, "value", None)
        self._run = {
            "chains": chains,
            "warmup": shared.settings.warmup,
            "kernel": kernel_options,
            "arguments": _digest(shared),
            "strategy": strategy and _describe(strategy),
        }
        is_many = shared.call.data is not None
        with self._explaining_errors():
            self._format_1 = format_1.Reader(folder, executor.density, self._run, is_many)

    def close(self) -> None:
        self._lock.release()

    def load_start(self) -> Chain | None:
        """Check that the folder is this run's, and return the chains' starts if it has them."""
        with self._explaining_errors():
            # The starts sort first. Without them, any other file shows whose folder this is.
            in_order = sorted(self._saved, key=lambda steps: steps.stop)
            segment = next(filter(None, map(self._read, in_order)), None)
            if self._saved and not segment:
                raise refusal(self._folder, "is damaged, or is from a later jaxrig", "Upgrade, or")
            if _NO_STEPS not in self._saved:
                segment = self._format_1.load_start()
        if not segment or segment.steps:
            return None
        if not self._executor.reproduces(segment.chains):
            raise refusal(self._folder, _OTHER_MODEL)
        return segment.chains

    def load(self, steps: range) -> NutsSegment | None:
        """Return the longest saved segment with which these steps begin, if there is one."""
        spans = [span for span in self._saved if span and span.start == steps.start]
        with self._explaining_errors():
            segments = map(self._read, sorted(spans, key=len, reverse=True))
            segment = next(filter(None, segments), None) or self._format_1.load(steps.start)
        if not segment:
            return None
        some = slice(None, None, -max(1, len(segment.steps) // _DRAWS_CHECKED))
        points = Point._make(x[:, some] for x in segment.draws.point)
        if not self._executor.reproduces(segment.chains, points):
            raise refusal(self._folder, _OTHER_MODEL)
        return segment.truncate(len(steps))

    def with_stored_samples(
        self, computed: dict[str, PyTree], segment: NutsSegment, steps: slice
    ) -> Any:
        """Replace the computed values of the sites by those in a segment of format 1.

        So its draws keep every digit. The two must agree, or the model has changed.
        """
        tolerance = np.finfo(self._executor.density.dtype).eps ** 0.3

        def merge(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            new, old = new.copy(), old[:, steps]
            size = np.nan_to_num(old, posinf=0, neginf=0).std() if old.size else 0
            if not np.allclose(new[segment.rows], old, tolerance, tolerance * size, equal_nan=True):
                raise refusal(self._folder, "is from a model with other deterministic sites")
            new[segment.rows] = old
            return new

        return jax.tree.map(merge, computed, {site: segment.samples[site] for site in computed})

    def save(self, segment: NutsSegment) -> None:
        devices = self._executor.devices
        with options.cluster_call(devices), file_errors(self._folder):
            if options.spans_cluster(devices) and peers.rank:
                return
            if not self._lock.is_held:
                self._folder.mkdir(parents=True, exist_ok=True)
                if not self._lock.acquire() or _saved_steps(self._folder) != self._saved:
                    raise refusal(self._folder, "is in use by another run", "Wait for it, or")
            content = {
                "format": FORMAT,
                "run": self._run,
                "chains": stored.encode_chains(segment.chains),
                "draws": segment.draws,
            }
            archive.write(self._path(segment.steps), "Chains", content, {})

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn an error of the file system, or a mismatch of runs, into a `CheckpointError`."""
        try:
            with file_errors(self._folder):
                yield
        except RunMismatchError as error:
            mismatch = _MISMATCHES.get(str(error), error)
            raise refusal(self._folder, f"is from a run with {mismatch}") from None

    def _path(self, steps: range) -> Path:
        return self._folder / f"chains-{steps.start}-{steps.stop}.npz"

    def _read(self, steps: range) -> NutsSegment | None:
        """Read a segment's file. Return `None` if it is damaged, so that the steps are redone."""
        try:
            content = archive.read(self._path(steps))[1]
        except LoadError:
            return None
        if content["format"] > FORMAT:
            raise refusal(self._folder, "is from a later jaxrig", "Upgrade, or")
        for name in _MISMATCHES:
            if content["run"][name] != self._run[name]:
                raise RunMismatchError(name)
        chains = stored.decode_chains(content["chains"])
        return NutsSegment(steps, chains, stored.decode_draws(content["draws"]))


def _saved_steps(folder: Path) -> set[range]:
    """Return the steps of each file of format 2 in a folder."""
    matches = filter(None, (_FILE.fullmatch(path.name) for path in folder.glob("chains-*")))
    return {range(int(match[1]), int(match[2])) for match in matches}


def _describe(strategy: Any) -> str:
    """Return an init strategy's name, and a digest of the numbers that it was given."""
    name = getattr(getattr(strategy, "func", strategy), "__name__", "")
    return f"{name} {_digest(getattr(strategy, 'keywords', None))}"


def _digest(tree: PyTree) -> str:
    """Return the digest of a tree's arrays and numbers. It must equal `map`'s of its `args`."""
    leaves = frozen.numeric_leaves(tree)
    arrays = (x if isinstance(x, jax.Array) else np.asarray(x, jax.typeof(x).dtype) for x in leaves)
    return digest.join(map(digest.of_array, arrays))
