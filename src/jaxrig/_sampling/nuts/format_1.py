"""Reads the checkpoints that jaxrig 0.2 wrote for its NUTS, in format 1.

Each segment is a checkpoint of `map`, whose items are the chains. It holds only the bytes of the
leaves of that release's state, so the order in which they are taken here is the format.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrig._parallel.host.checkpoints.chunks import MANIFEST
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts.density import Density
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.stored import NutsSegment, RunMismatchError
from jaxrig._sampling.nuts.trajectories import Draw, Point, State, Stats, StepSizeTuning
from jaxrig._sampling.stepper import Chain

_START = "start-whitened"
_SEGMENT = re.compile(r"steps-(\d+)-(\d+)")
_FIRST_WINDOW_END, _LAST_WINDOW_END = 4, 0.55  # as in that release, whatever `warmup` has
_MAX_STEADY_STEPS = 2  # in which a step size that is being tuned may round to the same float32


def exists_in(folder: Path) -> bool:
    return (folder / _START).exists()


class Reader:
    """The segments of format 1 in a folder, if any. `run` describes the call that expects them."""

    def __init__(self, folder: Path, density: Density, run: dict[str, Any], is_many: bool) -> None:
        self._folder, self._density, self._run, self._is_many = folder, density, run, is_many
        try:
            manifest = json.loads((folder / _START / MANIFEST).read_bytes())
        except (FileNotFoundError, ValueError):
            manifest = None
        if manifest and manifest["items"] != run["chains"]:
            raise RunMismatchError("chains")
        if manifest and manifest["digests"]["args"] != run["arguments"]:
            raise RunMismatchError("arguments")

    def load_start(self) -> NutsSegment | None:
        """Return the chains' starts, unless any is missing."""
        rows, leaves = _read_chunks(self._folder / _START)
        if len(rows) < self._run["chains"]:
            return None
        chains, kernel = self._take_chains(_Leaves(leaves)), self._run["kernel"]
        found = chains.state.tuning.target[0], np.exp(chains.state.tuning.log_step[0])
        if not np.allclose(found, (kernel["target"], kernel["step_size"])):
            raise RunMismatchError("kernel")
        return NutsSegment(range(0), chains)

    def load(self, first: int) -> NutsSegment | None:
        """Return the segment with the most draws that begins at this step. It may lack chains."""
        matches = filter(
            None, (_SEGMENT.fullmatch(x.name) for x in self._folder.glob(f"steps-{first}-*"))
        )
        found = [(range(first, int(x[2])), *_read_chunks(self._folder / x[0])) for x in matches]
        if not (found := [x for x in found if len(x[1])]):
            return None
        steps, rows, raw = max(found, key=lambda x: len(x[0]) * len(x[1]))
        chains = self._take_chains(leaves := _Leaves(raw))
        real, size = self._density.dtype, self._density.coordinates.size
        capacity = raw[-1].shape[1] // (size * real.itemsize)

        def take_draws(dtype: Any, *shape: int) -> np.ndarray:
            return leaves.take(dtype, capacity, *shape)[:, : len(steps)]

        samples = jax.tree.map(lambda x: take_draws(x.dtype, *x.shape), self._density.site_types)
        types = real, bool, real, jax.dtypes.canonicalize_dtype(int), real, real
        accept_prob, diverging, energy, num_steps, potential, step_size = map(take_draws, types)
        position, whitened = take_draws(real, size), take_draws(real, size)
        self._check_warmup(steps, step_size)
        if num_steps.max() >= 2 ** max(self._run["kernel"]["depths"]):
            raise RunMismatchError("kernel")
        point = Point(position, potential, _unwhiten(chains.state.metric, whitened))
        stats = Stats(diverging, accept_prob, num_steps.astype(np.int32), step_size, energy)
        return NutsSegment(steps, chains, Draw(point, stats), rows, samples)

    def _take_chains(self, leaves: "_Leaves") -> Chain:
        real, integer = self._density.dtype, jax.dtypes.canonicalize_dtype(int)
        coordinates, take = self._density.coordinates, leaves.take
        size, rank = coordinates.size, metrics.rank(coordinates.size)
        number, data_set = take(np.uint32), take(np.uint32) if self._is_many else None
        take(integer)  # the number of the step
        position = np.hstack([take(real, int(np.prod(shape))) for _, shape in coordinates.shapes])
        whitened, potential = take(real, size), take(real)
        for dtype in (real, integer, real, bool, real):  # the last draw's stats
            take(dtype)
        seed, tuning = take(np.uint32, 2), StepSizeTuning._make(take(real) for _ in range(4))
        metric = Metric(take(real, 1, size), take(real, size, rank), take(real, 1, rank))
        # The initial metric was stored with zeros for directions, but the loop needs a basis.
        metric.directions[~metric.directions.any(axis=(1, 2))] = np.eye(size, rank)
        point = Point(position, potential, _unwhiten(metric, whitened[:, None])[:, 0])
        time_limits = np.pad(take(real, 1), ((0, 0), (1, 0)))  # only the upper one was stored
        return Chain(number, data_set, State(point, tuning, metric, time_limits, seed))

    def _check_warmup(self, steps: range, step_size: np.ndarray) -> None:
        """Check that a segment fits this run's length of warm-up, which format 1 did not store.

        No window may end inside the segment, and the step size must change only during the warm-up.
        """
        warmup, changes = self._run["warmup"], np.diff(step_size).any(axis=0)
        ends = (int(_LAST_WINDOW_END * warmup) >> k for k in range(warmup.bit_length()))
        has_window_end = any(end >= _FIRST_WINDOW_END and end in steps[1:] for end in ends)
        max_steady = _MAX_STEADY_STEPS * (step_size.dtype == np.float32)
        is_warmup = np.array(steps[:-1]) < warmup
        if has_window_end or changes[~is_warmup].any() or np.sum(~changes[is_warmup]) > max_steady:
            raise RunMismatchError("warmup")


class _Leaves:
    """A cursor over the bytes of a segment's leaves, each with a row for each chain."""

    def __init__(self, leaves: list[np.ndarray]) -> None:
        self._leaves: Iterator[np.ndarray] = iter(leaves)

    def take(self, dtype: Any, *shape: int) -> np.ndarray:
        """Return the next leaf, as an array with this type and shape for each chain."""
        try:
            return np.reshape((x := next(self._leaves)).view(dtype), (len(x), *shape))
        except (StopIteration, ValueError):
            raise RunMismatchError("other sites, or another precision") from None


def _read_chunks(folder: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the indices of the items in a checkpoint of `map`, and the bytes of their leaves."""
    pieces = [piece for path in folder.glob("chunk-*.npz") for piece in _read_chunk(path)]
    rows, firsts = np.unique([row for span, _ in pieces for row in span], return_index=True)
    return rows, [
        np.concatenate(parts)[firsts] for parts in zip(*(x for _, x in pieces), strict=True)
    ]


def _read_chunk(path: Path) -> list[tuple[range, list[np.ndarray]]]:
    """Return each span of items in a file, with its leaves' bytes. A damaged file has none."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as members:
            spans = [range(*pair) for pair in members["spans"]]
            count = sum(name.startswith("0_") for name in members)
            return [
                (span, [members[f"{k}_{i}"].reshape(len(span), -1) for i in range(count)])
                for k, span in enumerate(spans)
            ]
    except Exception:  # damage can make the readers of zip and npy raise almost anything
        return []


@np.errstate(all="ignore")
def _unwhiten(metric: Metric, gradients: np.ndarray) -> np.ndarray:
    """Convert gradients from the whitened coordinates in which format 1 stored them."""
    return metric.unwhiten_gradients(gradients)  # type: ignore[no-any-return]
