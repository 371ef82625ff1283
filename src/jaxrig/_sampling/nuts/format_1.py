"""Reads a checkpoint of format 1, in which each segment of NUTS is a checkpoint of `map`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrig._parallel.host.chunks import MANIFEST
from jaxrig._sampling.chains import Chain
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts.density import Density
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.stored import OtherRunError, Part
from jaxrig._sampling.nuts.trajectories import Draw, Point, State, Stats, Tuning

_START = "start-whitened"
_SEGMENT = re.compile(r"steps-(\d+)-(\d+)")
_FIRST_END, _LAST_END = 4, 0.55  # of the windows, as format 1 had them
_MOST_STEADY_STEPS = 2  # in which a step size that is being tuned may round to the same float32


def has_begun_in(folder: Path) -> bool:
    return (folder / _START).exists()


class Folder:
    """It may hold nothing. `run` describes the call that should have begun it."""

    def __init__(self, folder: Path, density: Density, run: dict[str, Any], is_many: bool) -> None:
        self._folder, self._density, self._run, self._is_many = folder, density, run, is_many
        if manifest := _manifest(folder / _START):
            if manifest["items"] != run["chains"]:
                raise OtherRunError("chains")
            if manifest["digests"]["args"] != run["arguments"]:
                raise OtherRunError("arguments")

    def start(self) -> Part | None:
        rows, leaves = _read(self._folder / _START)
        if len(rows) < self._run["chains"]:
            return None
        chains, kernel = self._chains(_Leaves(leaves)), self._run["kernel"]
        found = chains.state.tuning.target[0], np.exp(chains.state.tuning.log_step[0])
        if not np.allclose(found, (kernel["target"], kernel["step_size"])):
            raise OtherRunError("kernel")
        return Part(range(0), chains)

    def part(self, first: int) -> Part | None:
        """Of the segments that begin at this step, the one with the most draws."""
        matches = filter(
            None, (_SEGMENT.fullmatch(x.name) for x in self._folder.glob(f"steps-{first}-*"))
        )
        found = [
            (range(first, int(match[2])), *_read(self._folder / match[0])) for match in matches
        ]
        if not (found := [x for x in found if len(x[1])]):
            return None
        steps, rows, raw = max(found, key=lambda x: len(x[0]) * len(x[1]))
        chains = self._chains(leaves := _Leaves(raw))

        def drawn(dtype: Any, *shape: int) -> np.ndarray:
            return leaves.take(dtype, room, *shape)[:, : len(steps)]

        real, whole, size = self._density.dtype, _integers(), self._density.coordinates.size
        room = raw[-1].shape[1] // (size * real.itemsize)
        samples = jax.tree.map(lambda x: drawn(x.dtype, *x.shape), self._density.site_types)
        types = real, bool, real, whole, real, real
        accept_prob, diverging, energy, num_steps, potential, step_size = map(drawn, types)
        position, whitened = drawn(real, size), drawn(real, size)
        self._check_warmup(steps, step_size)
        if num_steps.max() >= 2 ** max(self._run["kernel"]["depths"]):
            raise OtherRunError("kernel")
        point = Point(position, potential, _restored(chains.state.metric, whitened))
        stats = Stats(diverging, accept_prob, num_steps.astype(np.int32), step_size, energy)
        return Part(steps, chains, Draw(point, stats), rows, samples)

    def _chains(self, leaves: "_Leaves") -> Chain:
        real, whole, coordinates = self._density.dtype, _integers(), self._density.coordinates
        size, rank, take = coordinates.size, metrics.rank(coordinates.size), leaves.take
        number, data_set = take(np.uint32), take(np.uint32) if self._is_many else None
        take(whole)  # the number of the step
        position = np.hstack([take(real, int(np.prod(shape))) for _, shape in coordinates.shapes])
        whitened, potential = take(real, size), take(real)
        for dtype in (real, whole, real, bool, real):  # the last draw's stats
            take(dtype)
        seed, tuning = take(np.uint32, 2), Tuning._make(take(real) for _ in range(4))
        metric = Metric(take(real, 1, size), take(real, size, rank), take(real, 1, rank))
        metric.directions[~metric.directions.any(axis=(1, 2))] = np.eye(size, rank)
        point = Point(position, potential, _restored(metric, whitened[:, None])[:, 0])
        reach = np.pad(take(real, 1), ((0, 0), (1, 0)))
        return Chain(number, data_set, State(point, tuning, metric, reach, seed))

    def _check_warmup(self, steps: range, step_size: np.ndarray) -> None:
        """Its length was not stored. But its windows end segments, and the step size then stays."""
        warmup, changes = self._run["warmup"], np.diff(step_size).any(axis=0)
        ends = (int(_LAST_END * warmup) >> k for k in range(warmup.bit_length()))
        is_cut_otherwise = any(end >= _FIRST_END and end in steps[1:] for end in ends)
        steady = _MOST_STEADY_STEPS * (step_size.dtype == np.float32)
        is_warming = np.array(steps[:-1]) < warmup
        if is_cut_otherwise or changes[~is_warming].any() or np.sum(~changes[is_warming]) > steady:
            raise OtherRunError("warmup")


class _Leaves:
    """The bytes of each leaf, with a row for each chain, to be taken in order."""

    def __init__(self, leaves: list[np.ndarray]) -> None:
        self._leaves: Iterator[np.ndarray] = iter(leaves)

    def take(self, dtype: Any, *shape: int) -> np.ndarray:
        try:
            return np.reshape((x := next(self._leaves)).view(dtype), (len(x), *shape))
        except (StopIteration, ValueError):
            raise OtherRunError("other sites, or another precision") from None


def _manifest(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / MANIFEST).read_bytes())  # type: ignore[no-any-return]
    except (FileNotFoundError, ValueError):
        return None


def _read(folder: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    """The rows that a checkpoint of `map` holds, and the bytes of their leaves."""
    pieces = [piece for path in folder.glob("chunk-*.npz") for piece in _pieces(path)]
    rows, places = np.unique([row for span, _ in pieces for row in span], return_index=True)
    return rows, [
        np.concatenate(parts)[places] for parts in zip(*(x for _, x in pieces), strict=True)
    ]


def _pieces(path: Path) -> list[tuple[range, list[np.ndarray]]]:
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


def _restored(metric: Metric, whitened: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return metric.restore_gradients(whitened)  # type: ignore[no-any-return]


def _integers() -> np.dtype[Any]:
    return jax.dtypes.canonicalize_dtype(int)
