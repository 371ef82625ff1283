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

from jaxrig import _peers
from jaxrig._errors import LoadError
from jaxrig._jaxpr import digest
from jaxrig._parallel import frozen as frozen_functions
from jaxrig._parallel import options
from jaxrig._parallel.host.chunks import LOCK, file_errors, refusal
from jaxrig._parallel.host.locks import FolderLock
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.options import Devices
from jaxrig._results import archive
from jaxrig._sampling.arguments import Sampler
from jaxrig._sampling.chains import Chain
from jaxrig._sampling.nuts import format_1, stored
from jaxrig._sampling.nuts.density import Density
from jaxrig._sampling.nuts.executors import Executor
from jaxrig._sampling.nuts.stored import Part
from jaxrig._sampling.nuts.trajectories import Point

FORMAT = 2

_FILE = re.compile(r"chains-(\d+)-(\d+)\.npz")
_DRAWS_CHECKED = 16  # of each chain, in each part
_OTHER_MODEL = "is from another model or data set, with other log densities"
_DIFFERENCES = {
    "chains": "another number of chains or sets",
    "warmup": "another warmup",
    "kernel": "other options of the kernel",
    "arguments": "other data, another key or another init",
    "strategy": "another init",
}


def has_begun_in(folder: Path) -> bool:
    return bool(_files(folder) or format_1.has_begun_in(folder))


class Checkpoint:
    """All processes of a cluster read it, and the first writes. The first write locks it."""

    def __init__(
        self,
        folder: Path,
        frozen: Sampler,
        kernel: dict[str, Any],
        chains: int,
        density: Density,
        devices: Devices,
    ) -> None:
        self._folder, self._density, self._devices = folder, density, devices
        self._files, self._lock = _files(folder), FolderLock(folder / LOCK)
        strategy = getattr(frozen.init, "value", None)
        self._run = {
            "chains": chains,
            "warmup": frozen.settings.warmup,
            "kernel": kernel,
            "arguments": _digest(frozen),
            "strategy": strategy and _describe(strategy),
        }
        with self._reading():
            self._earlier = format_1.Folder(
                folder, density, self._run, frozen.call.data is not None
            )
            if self._files and not any(map(self._read, self._files)):
                raise refusal(folder, "is damaged, or is from a later jaxrig", "Upgrade, or")

    def close(self) -> None:
        self._lock.release()

    def start(self, executor: Executor) -> Chain | None:
        """All chains as they started, if that is saved."""
        with self._reading():
            part = self._read(range(0)) if range(0) in self._files else self._earlier.start()
        if part and not stored.is_at_potentials(self._density, executor, part.chains):
            raise refusal(self._folder, _OTHER_MODEL)
        return part and part.chains

    def part(self, steps: range, executor: Executor) -> Part | None:
        """The longest saved part with which these steps begin."""
        spans = [span for span in self._files if span and span.start == steps.start]
        with self._reading():
            saved = map(self._read, sorted(spans, key=len, reverse=True))
            part = next(filter(None, saved), None) or self._earlier.part(steps.start)
        if part:
            self._check(part.chains, part.draws.point, executor)
        return part and part.cut(len(steps))

    def with_stored_samples(self, computed: dict[str, PyTree], part: Part, steps: slice) -> Any:
        """A part of format 1 has its sites' values too, which are kept to the last digit."""

        def merged(now: np.ndarray, then: np.ndarray) -> np.ndarray:
            now, then, tolerance = (
                now.copy(),
                then[:, steps],
                np.finfo(self._density.dtype).eps ** 0.3,
            )
            size = np.nan_to_num(then, posinf=0, neginf=0).std() if then.size else 0
            if not np.allclose(now[part.rows], then, tolerance, tolerance * size, equal_nan=True):
                raise refusal(self._folder, "is from a model with other deterministic sites")
            now[part.rows] = then
            return now

        return jax.tree.map(merged, computed, {site: part.samples[site] for site in computed})

    def add(self, part: Part) -> None:
        with options.cluster_call(self._devices), file_errors(self._folder):
            if options.spans_cluster(self._devices) and _peers.rank:
                return
            if not self._lock.is_held:
                self._folder.mkdir(parents=True, exist_ok=True)
                if not self._lock.acquire() or _files(self._folder) != self._files:
                    raise refusal(self._folder, "is in use by another run", "Wait for it, or")
            content = {
                "format": FORMAT,
                "run": self._run,
                "chains": part.chains,
                "draws": part.draws,
            }
            archive.write(self._path(part.steps), "Chains", content, {})

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with file_errors(self._folder):
                yield
        except stored.OtherRunError as error:
            raise refusal(
                self._folder, f"is from a run with {_DIFFERENCES.get(str(error), error)}"
            ) from None

    def _path(self, steps: range) -> Path:
        return self._folder / f"chains-{steps.start}-{steps.stop}.npz"

    def _read(self, steps: range) -> Part | None:
        """`None` if the file is damaged, so that its steps are taken again."""
        try:
            content = archive.read(self._path(steps))[1]
        except LoadError:
            return None
        if content["format"] > FORMAT:
            raise refusal(self._folder, "is from a later jaxrig", "Upgrade, or")
        for name in (name for name in _DIFFERENCES if content["run"][name] != self._run[name]):
            raise stored.OtherRunError(name)
        return Part(
            steps, stored.chains_from(content["chains"]), stored.draws_from(content["draws"])
        )

    def _check(self, chains: Chain, points: Point, executor: Executor) -> None:
        some = slice(None, None, -max(1, points.potential.shape[1] // _DRAWS_CHECKED))
        if not stored.has_potentials(
            self._density, executor, chains, Point._make(x[:, some] for x in points)
        ):
            raise refusal(self._folder, _OTHER_MODEL)


def _files(folder: Path) -> set[range]:
    matches = filter(None, (_FILE.fullmatch(path.name) for path in folder.glob("chains-*")))
    return {range(int(match[1]), int(match[2])) for match in matches}


def _describe(strategy: Any) -> str:
    """Its name, and a digest of the numbers that it was given."""
    name = getattr(getattr(strategy, "func", strategy), "__name__", "")
    return f"{name} {_digest(getattr(strategy, 'keywords', None))}"


def _digest(tree: PyTree) -> str:
    """Of its arrays and numbers, as `map` takes that of its `args`."""
    leaves = frozen_functions.numeric_leaves(tree)
    arrays = (x if isinstance(x, jax.Array) else np.asarray(x, jax.typeof(x).dtype) for x in leaves)
    return digest.join(map(digest.of_array, arrays))
