"""The warnings that a fitting call gives about its data and its outcome."""

import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxrig._fitting.inputs.spec import Fields
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.groups import AnyBatch, Groups
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.result import Fit
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._support import jax_internals
from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import Array

_MAX_VALUES = 2**20  # the number of counts that are checked, among many sets
_SLICES = 4
_ROUNDING = 1e-6  # the relative error of a count that was stored in float32, or as a rate


def warn_of_failures(fit: Fit) -> None:
    """Give one warning for all the fits that have not converged."""
    if jax_internals.is_transforming():
        return
    status = np.asarray(fit._estimate.status)
    if not len(failures := status[status != FitStatus.CONVERGED]):
        return
    if not status.ndim:
        warn(f"The fit failed with the status {fit.status}. {fit.message}")
        return
    codes, counts = np.unique(failures, return_counts=True)
    listed = ", ".join(f"{n:,} {FitStatus(code)}" for code, n in zip(codes, counts, strict=True))
    warn(
        f"{len(failures):,} of {status.size:,} fits failed: {listed}. Their converged is false, "
        "and their message says why."
    )


def warn_of_fractional_counts(batch: AnyBatch) -> None:
    """Give one warning if a likelihood for counts has data that are not whole numbers."""
    if jax_internals.is_transforming() or not isinstance(batch.shared, Regression):
        return
    batches = [x.batch for x in batch.buckets] if isinstance(batch, Groups) else [batch]
    for name, counts, is_kept in itertools.chain.from_iterable(map(_count_arrays, batches)):
        if counts.dtype.kind == "f" and not np.array_equal(whole := np.rint(counts), counts):
            with np.errstate(invalid="ignore"):
                is_fraction = (np.abs(counts - whole) > _ROUNDING * np.abs(counts)) & is_kept
            if is_fraction.any():
                example = np.broadcast_to(counts, is_fraction.shape)[is_fraction][0]
                warn(
                    f"{name} holds counts that are not whole numbers, such as {example:.6g}. The "
                    "errors assume that each has a variance equal to its mean. That is right for "
                    "expected counts, but wrong for weighted events or rates. For those, fit the "
                    "raw counts and put the scale in the model, give sigma to a Gaussian fit, or "
                    'pass errors="sandwich".'
                )
                return


def _count_arrays(batch: Batch) -> Iterator[tuple[str, np.ndarray, Array]]:
    """Yield the name, the values and the mask of each array that should hold counts."""
    shared = batch.shared
    assert isinstance(shared, Regression)
    if not any(family.counted(None) for family in families_of(shared.likelihood)):
        return
    layout = shared.data_layout
    for own in _sample_of_sets(batch, math.prod(layout.shape)) if batch.shape else [{}]:
        y, weights = (own.get(name, getattr(shared, name)) for name in ("y", "weights"))
        families = families_of(shared.likelihood.updated(own.get("likelihood")))
        kept = [True] * len(families) if weights is None else layout.split(np.asarray(weights))
        for family, part, values, is_kept in zip(
            families, layout.parts, layout.split(y), kept, strict=True
        ):
            for name, counts in family.counted(values).items():
                counts = np.asarray(counts)
                if name != "y" and "likelihood" in own and counts.ndim:  # line up the sets' axis
                    counts = np.expand_dims(counts, tuple(range(1, 1 + values.ndim - counts.ndim)))
                yield name + part.path, counts, is_kept


def _sample_of_sets(batch: Batch, points: int) -> Iterator[Fields]:
    """Yield the data of all sets or, if that is too much, of a few evenly spaced slices."""
    own = {name: x for name, x in batch.own.items() if name in ("y", "weights", "likelihood")}
    count, rows = len(own["y"]), max(1, _MAX_VALUES // _SLICES // max(1, points))
    for start in np.unique(np.linspace(0, max(0, count - rows), _SLICES).astype(int)).tolist():
        yield jax.tree.map(lambda x: np.asarray(x[start : start + rows]), own)  # noqa: B023
