"""Takes the steps of all chains, with a progress bar, and keeps the draws that are asked for."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._hardware import memory
from jaxrig._inputs import key_order
from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._parallel import options
from jaxrig._parallel.host import progress as bars
from jaxrig._sampling.stepper import Chain, Segment, Stepper
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import PyTree


class Draws(NamedTuple):
    """The stored draws. Arrays are shaped (sets, chains, ...), or (chains, ...) for one set."""

    samples: dict[str, Any]
    stats: dict[str, np.ndarray]
    gradients: np.ndarray | None
    """The leapfrog steps of each set, if the kernel counts them."""


@dataclasses.dataclass(frozen=True)
class Run:
    """Chains that have started, and what to store of them. A saved posterior has these field names.

    Attributes:
        chains: the chains of the sets that are `ok`.
        axes: (chains,) or (sets, chains).
        ok: whether each set has started, even if there is only one.
        done: how many steps each chain has taken, warm-up included.
        keep: the sites to store, or `None` for all.
    """

    chains: Chain
    axes: tuple[int, ...]
    ok: np.ndarray
    warmup: int
    done: int
    keep: tuple[str, ...] | None
    thin: int

    def advance(
        self, stepper: Stepper, draws: int, progress: bool | str | None
    ) -> tuple[Self, Draws]:
        """Finish the warm-up, take `draws` stored draws, and return the new run with them."""
        chains, first = self.chains, max(self.done, self.warmup)
        steps = range(self.done, first + draws * self.thin)
        ok = self.ok.repeat(len(chains.number) // np.count_nonzero(self.ok))
        samples, stats = stepper.draw_types(chains)
        samples, stats = _allocate((self._sites_to_keep(samples), stats), ok, draws)
        gradients = np.zeros(len(ok), np.int64)
        with bars.report(len(steps), progress) as report:
            for segment in stepper.segments(chains, steps):
                self._store(segment, samples, stats, ok, first)
                if "num_steps" in stats:
                    gradients[ok] += segment.stats["num_steps"].sum(axis=1)
                chains = segment.chains
                report(len(segment.steps))

        def by_set(x: np.ndarray) -> np.ndarray:
            x = x.swapaxes(1, 2) if stepper.is_ensemble else x[:, None]
            return x.reshape(*self.axes, *x.shape[2:])

        totals = gradients.reshape(*self.axes[:-1], -1).sum(axis=-1)
        samples, stats = key_order.map_leaves(by_set, (samples, stats))
        found = Draws(samples, stats, totals if "num_steps" in stats else None)
        return dataclasses.replace(self, chains=chains, done=steps.stop), found

    def __getitem__(self, sets: np.ndarray) -> Self:
        """Return the run of one set or of several, which are numbered anew."""
        ok, items_per_set = (
            self.ok[sets.ravel()],
            len(self.chains.number) // np.count_nonzero(self.ok),
        )
        firsts = items_per_set * (np.cumsum(self.ok) - 1)[sets.ravel()][ok]
        rows = np.add.outer(firsts, np.arange(items_per_set)).ravel()
        chains = jax.tree.map(lambda x: np.asarray(x)[rows], self.chains)
        chains = chains._replace(
            data_set=np.flatnonzero(ok).astype(np.uint32).repeat(items_per_set)
        )
        return dataclasses.replace(self, chains=chains, axes=(*sets.shape, self.axes[-1]), ok=ok)

    def _sites_to_keep(self, samples: dict[str, PyTree]) -> dict[str, PyTree]:
        for site in set(self.keep or ()) - samples.keys():
            raise ValueError(
                f"keep names {site!r}, which is not a sampled or deterministic site."
                f"{did_you_mean(str(site), samples)} Choose from {', '.join(map(repr, samples))}."
            )
        kept = {site: x for site, x in samples.items() if self.keep is None or site in self.keep}
        if self.keep and not any(x.size for x in jax.tree.leaves(kept)):
            raise ValueError(f"keep={list(self.keep)!r} names no site that has a value. Add one.")
        return kept

    def _store(
        self, segment: Segment, samples: PyTree, stats: PyTree, ok: np.ndarray, first: int
    ) -> None:
        """Copy a segment into `samples` and `stats`, thinning the steps from `first` on.

        The last of every `thin` steps is stored, and counts as diverging if any of them diverged.
        """
        numbers = np.arange(segment.steps.start, segment.steps.stop) - first
        (rows,) = np.nonzero((numbers >= 0) & ((numbers + 1) % self.thin == 0))
        if len(rows):
            source = slice(rows[0], None, self.thin)
            target = slice(start := numbers[rows[0]] // self.thin, start + len(rows))
            kept = {name: x[:, source] for name, x in segment.stats.items() if name != "diverging"}
            wholes = samples, {name: stats[name] for name in kept}
            parts = segment.samples(source, tuple(samples)), kept
            for whole, part in zip(*map(jax.tree.leaves, (wholes, parts)), strict=True):
                whole[ok, target] = part
        if "diverging" in stats:
            items, rows = np.nonzero(segment.stats["diverging"] & (numbers >= 0))
            stats["diverging"][np.flatnonzero(ok)[items], numbers[rows] // self.thin] = True


def stored_draws(draws: Any, thin: int) -> int:
    """Check the user's `draws`, and return how many of them remain after thinning."""
    if options.as_count("draws", draws, least=1) < thin:
        raise ValueError(f"thin={thin} would keep none of draws={draws}. Take more, or thin less.")
    return int(draws // thin)


def check_memory(shapes: Iterable[tuple[int, ...]], draws: int) -> None:
    """Refuse more draws of sites with these shapes than can fit, before anything is compiled."""
    numbers = max(1, sum(map(math.prod, shapes)))
    _require_memory(draws, numbers * np.dtype(jax.dtypes.canonicalize_dtype(float)).itemsize)


def _require_memory(draws: int, draw_bytes: int) -> None:
    memory.require(
        draws * draw_bytes,
        f"The draws ({draws:,} of {memory.describe(draw_bytes)})",
        "Take fewer, thin them with thin=, or name the sites that you need in keep=.",
    )


def _allocate(types: PyTree, ok: np.ndarray, draws: int) -> PyTree:
    _require_memory(len(ok) * draws, sum(map(size_in_bytes, jax.tree.leaves(types))))
    return key_order.map_leaves(
        lambda x: empty_result((len(ok), draws, *x.shape), x.dtype, ok), types
    )


def empty_result(shape: tuple[int, ...], dtype: Any, ok: np.ndarray) -> np.ndarray:
    """Allocate a result for all sets. A failed set's rows are NaN, or 0 in a type without NaN."""
    array = np.zeros(shape, dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        array[~ok] = complex(np.nan, np.nan) if np.iscomplexobj(array) else np.nan
    return array
