"""`Groups`: the problems of a long table, as a few batches of groups that have similar lengths."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from jaxrig._fitting.inputs import spec
from jaxrig._fitting.inputs.set_axes import SetAxes
from jaxrig._fitting.inputs.spec import Fields, Model
from jaxrig._fitting.inputs.table import Table
from jaxrig._fitting.models import freezing
from jaxrig._fitting.models.ragged import LengthNeededError
from jaxrig._fitting.options import MapOptions, in_subfolder, inherited
from jaxrig._fitting.problems.batch import Batch, take
from jaxrig._fitting.problems.problem import Problem
from jaxrig._inputs import arrays, key_order
from jaxrig._support.type_aliases import Array, PyTree

_BUCKET_COST = 2**21  # compiling for one more length costs as much as this many padded points
_MIN_LENGTH = 4  # the most that a trace assumes of a length; `np.gradient` needs 2, and few more


class Bucket(NamedTuple):
    """The groups that are padded to one length, by their numbers, and their batch."""

    groups: np.ndarray
    length: int
    batch: Batch


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """The fits of a table's groups, with the methods of a `Batch` that has one axis."""

    table: Table
    buckets: tuple[Bucket, ...]

    @classmethod
    def of(cls, model: Model, table: Table, about_x: Any, options: MapOptions) -> Self:
        """Build the problems. `about_x` is `spec.units_and_columns` of the user's own `x`."""
        if not len(lengths := table.lengths):
            raise ValueError("The table has no rows, so there is nothing to fit.")

        def bucket(low: int, high: int) -> Bucket:
            groups = np.flatnonzero((low < lengths) & (lengths <= high))
            length = high if (lengths[groups] == high).all() else _padded_length(high)
            own = in_subfolder(options, f"length-{length}")
            return Bucket(groups, length, _padded_batch(model, table, groups, length, about_x, own))

        def buckets(limits: list[int]) -> tuple[Bucket, ...]:
            return tuple(itertools.starmap(bucket, itertools.pairwise([0, *limits])))

        try:
            return cls(table, buckets(_bucket_limits(lengths)))
        except LengthNeededError:
            return cls(table, buckets(np.unique(lengths).tolist()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.lengths.shape

    @property
    def shared(self) -> Problem:
        """One bucket's shared problem, for its layout and model. It is a black box if any is."""
        return max((x.batch.shared for x in self.buckets), key=lambda problem: bool(problem.box))

    @property
    def own(self) -> Fields:
        """The groups' own bounds, if they have any, in no particular order."""
        bounds = [x.batch.own["bounds"] for x in self.buckets if "bounds" in x.batch.own]
        return {"bounds": jax.tree.map(lambda *x: np.concatenate(x), *bounds)} if bounds else {}

    def __getitem__(self, rows: Any) -> "Groups":
        if (chosen := np.arange(*self.shape)[rows]).ndim != 1:
            raise IndexError("Fits of groups have one axis. Index them with a slice or a list.")
        buckets = []
        for groups, length, batch in self.buckets:
            if len(new := np.flatnonzero(np.isin(chosen, groups))) or not len(chosen):
                buckets.append(Bucket(new, length, batch[np.searchsorted(groups, chosen[new])]))
        return Groups(self.table.of_groups(chosen), tuple(buckets))

    def problem_at(self, index: tuple[int, ...]) -> Problem:
        """Return the padded problem of one group."""
        groups, _, batch = next(x for x in self.buckets if index[0] in x.groups)
        return batch.problem_at((int(np.searchsorted(groups, index[0])),))

    def alone(self, group: int) -> Batch:
        """Return the problem of one group at its own length. This traces the model again."""
        mean, length = freezing.as_given(self.shared.function), int(self.table.lengths[group])
        return _padded_batch(mean.fn, self.table, np.array([group]), length, mean.about_x, {})[0]

    def with_options(self, change: Callable[[MapOptions], MapOptions] = inherited) -> "Groups":
        buckets = (x._replace(batch=x.batch.with_options(change)) for x in self.buckets)
        return Groups(self.table, tuple(buckets))

    def for_each_fit(self, fn: Callable[..., PyTree], *each: PyTree) -> PyTree:
        """Call `fn(batch, *each)` on every bucket. `each` and the result have a row per group."""
        found = [fn(batch, *take(each, groups)) for groups, _, batch in self.buckets]
        return _gathered(found, [x.groups for x in self.buckets])

    def for_each_point(self, fn: Callable[..., PyTree], *each: PyTree) -> PyTree:
        """Like `for_each_fit`, but return a result for each point, in the table's order of rows."""
        found, places = [], []
        for groups, length, batch in self.buckets:
            rows, is_real = self.table.rows(groups, length)
            found.append(take(fn(batch, *take(each, groups)), is_real))
            places.append(rows[is_real])
        return _gathered(found, places)


AnyBatch: TypeAlias = Batch | Groups
"""The problems of one call: a single fit, many sets of one shape, or the groups of a table."""


def _bucket_limits(lengths: np.ndarray) -> list[int]:
    """Return the greatest length in each bucket, by dynamic programming on the padding's cost."""
    distinct, counts = np.unique(lengths, return_counts=True)
    below = np.r_[0, np.cumsum(counts)]
    costs, firsts = np.zeros(len(below)), []
    for k, length in enumerate(distinct, 1):
        totals = costs[:k] + _BUCKET_COST + (below[k] - below[:k]) * length
        costs[k] = totals.min()
        firsts.append(int(totals.argmin()))
    limits, k = [], len(distinct)
    while k:
        limits.append(int(distinct[k - 1]))
        k = firsts[k - 1]
    return limits[::-1]


def _padded_length(length: int) -> int:
    """Round a length up, so that a similar table finds its program compiled.

    It becomes a multiple of 8, and a long one grows by at most an eighth.
    """
    step = max(8, 1 << max(0, length.bit_length() - 4))
    return -(-length // step) * step


def _padded_batch(
    model: Model, table: Table, groups: np.ndarray, length: int, about_x: Any, options: MapOptions
) -> Batch:
    """Return the batch of these groups, padded to one length."""
    rows, is_real = table.rows(groups, length)
    given, lengths = table.select(rows, groups), table.lengths[groups]
    given["x"] = key_order.map_leaves(lambda x: _broadcast_scalar(x, len(groups)), given["x"])
    if (shortest := int(lengths.min())) < length:
        given["x"], given["min_length"] = (given["x"], lengths), min(shortest, _MIN_LENGTH)
        given["mask"] = is_real if given["mask"] is None else is_real & given["mask"]
    columns = [name for name in ("sigma", "mask", "likelihood") if _has_columns(given[name])]
    per_set = "x", *columns, *table.arguments["per_set"]
    sets = spec.fit_many(model, SetAxes(groups.shape), per_set=per_set, about_x=about_x, **given)
    return Batch.of(sets, options)


def _broadcast_scalar(leaf: Any, count: int) -> Any:
    return np.full(count, leaf) if arrays.is_scalar(leaf) else leaf


def _has_columns(tree: PyTree) -> bool:
    return any(isinstance(x, np.ndarray) and x.ndim for x in jax.tree.leaves(tree))


def _gathered(parts: list[PyTree], places: list[np.ndarray]) -> PyTree:
    """Merge the parts into one result, in which each part's entries are at its places."""
    order = np.empty(sum(map(len, places)), int)
    order[np.concatenate(places)] = np.arange(len(order))

    def gather(*pieces: Array) -> np.ndarray:
        return np.concatenate(pieces)[order]

    return key_order.map_leaves(gather, *parts)
