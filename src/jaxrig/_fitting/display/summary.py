"""The printed summary of a fit, and the message that explains its status."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrig._fitting.metadata import Metadata
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._results import reports
from jaxrig._support import display
from jaxrig._support.type_aliases import Array

_STRONG_CORRELATION = 0.8
_MAX_CORRELATIONS = 5


def messages(estimate: Estimate, metadata: Metadata) -> Any:
    """Return each fit's message, as a string for one fit or an array of strings for many."""
    layout, status = metadata.layout, np.asarray(estimate.status)
    flags = layout.columns(estimate.at_bound), np.isinf(layout.columns(estimate.stderr))
    cases = np.concatenate([status[..., None].astype(np.int8), *flags], axis=-1)
    distinct, which = np.unique(cases.reshape(-1, cases.shape[-1]), axis=0, return_inverse=True)
    texts = np.array([_message(case, np.array(layout.names)) for case in distinct], object)
    return texts[which.reshape(status.shape)]


def _message(case: np.ndarray, labels: np.ndarray) -> str:
    """Return the message for a status followed by the at-bound and undetermined flags."""
    status, sentences = FitStatus(case[0]), []
    on_bound, undetermined = (", ".join(labels[flags > 0]) for flags in np.split(case[1:], 2))
    if on_bound:
        sentences.append(f"On a bound, where a standard error misleads: {on_bound}.")
    if undetermined:
        why = "" if status == FitStatus.SINGULAR else ", so the covariance is singular"
        sentences.append(f"Undetermined{why}: {undetermined}.")
    return " ".join([status.message, *sentences])


def report(
    estimate: Estimate,
    metadata: Metadata,
    message: Callable[[Any], str],
    p_value: Callable[[], Any],
) -> tuple[display.Rows, list[str]]:
    """Return the table and the notes that a fit prints. `message(index)` is one fit's message."""
    if not all(holds_numbers(leaf) for leaf in jax.tree.leaves(estimate)):
        return list(estimate._asdict().items()), []
    if np.ndim(estimate.status):
        rows, notes = _report_of_many(estimate, metadata, message)
        return rows, [*notes, *_method_notes(estimate, metadata)]
    notes = [_goodness_note(estimate, metadata, p_value()), *_data_set_notes(estimate, metadata)]
    notes += [
        *_correlation_notes(estimate, metadata),
        *_method_notes(estimate, metadata),
        message(()),
    ]
    return _table_of_one(estimate, metadata), notes


def holds_numbers(leaf: Any) -> bool:
    """Return whether a leaf is a concrete array. Under `jit` or `tree.map` it can be anything."""
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and not isinstance(leaf, jax.core.Tracer)


def _table_of_one(estimate: Estimate, metadata: Metadata) -> display.Rows:
    layout = metadata.layout
    columns = map(layout.columns, (estimate.params, estimate.stderr, estimate.at_bound))
    rows = [("parameter", "estimate", "std. error", "")]
    for i, label, value, error, at_bound in zip(
        layout.written, layout.names, *columns, strict=True
    ):
        shown, spread = reports.with_error(value, error)
        shown = reports.number(value, error) if at_bound else shown
        spread = "fixed" if i in layout.fixed else spread
        rows.append((label, shown, spread, "at bound" * bool(at_bound)))
    return rows


def _goodness_note(estimate: Estimate, metadata: Metadata, p_value: Any) -> str:
    deviance = float(estimate.deviance)
    if metadata.likelihood is None or estimate.dof is None:
        return f"Deviance (twice nll) {reports.number(deviance, 1)}."
    dof, is_joint = int(estimate.dof), isinstance(metadata.likelihood, tuple)
    name = "Joint deviance" if is_joint else _statistic_name(str(metadata.likelihood), metadata)
    text = f"{name} {deviance:.6g} on {dof:,} degrees of freedom"
    if not (dof > 0 and deviance >= 0) or (
        metadata.likelihoods != {"gaussian"} and p_value is None
    ):
        return f"{text}."
    if metadata.estimates_sigma:
        return f"{text}: reduced {deviance / dof:.3g}, so sigma is {(deviance / dof) ** 0.5:.3g}."
    chance = "" if p_value is None else f", p-value {float(p_value):.2g}"
    chance = ", p-value below 1e-300" if p_value == 0 else chance
    return f"{text}: reduced {deviance / dof:.3g}{chance}."


def correlation_of(covariance: Array) -> Array:
    """Return the correlation matrix: 0 for a fixed parameter, and NaN for an undetermined one."""
    xp = arrays.library(covariance)
    covariance = xp.asarray(covariance)
    spread = xp.sqrt(xp.diagonal(covariance, axis1=-2, axis2=-1))
    scale = xp.where(spread == 0, 1, xp.where(xp.isinf(spread), np.nan, spread))
    found = covariance / scale[..., None] / scale[..., None, :]
    return xp.where(xp.eye(spread.shape[-1], dtype=bool) & (scale > 0)[..., None], 1, found)


def _correlation_notes(estimate: Estimate, metadata: Metadata) -> list[str]:
    """Return a sentence that lists the strongest correlations, if any are strong."""
    layout = metadata.layout
    covariance = np.asarray(estimate.covariance)[np.ix_(layout.written, layout.written)]
    with np.errstate(all="ignore"):
        values = np.triu(np.nan_to_num(correlation_of(covariance)), 1)
    pairs = np.argwhere(np.abs(values) >= _STRONG_CORRELATION)
    pairs = pairs[np.argsort(-np.abs(values[tuple(pairs.T)]), kind="stable")]
    listed = [
        f"{layout.names[i]} and {layout.names[j]} {values[i, j]:+.3f}"
        for i, j in pairs[:_MAX_CORRELATIONS]
    ]
    listed += [f"{more:,} more"] if (more := len(pairs) - len(listed)) else []
    return [f"Strong correlations: {'; '.join(listed)}."] if listed else []


def _method_notes(estimate: Estimate, metadata: Metadata) -> list[str]:
    """Return a sentence for each of sandwich errors, several starts and a model not in JAX."""
    notes, subject = [], "nll" if metadata.likelihood is None else "The model"
    if metadata.errors == "sandwich":
        notes.append("Errors are Huber-White (sandwich) errors.")
    if estimate.starts_reached is not None and np.size(estimate.starts_reached):
        counts, total = np.asarray(estimate.starts_reached), metadata.starts + 1
        what = "the lowest minimum, in the median" if counts.ndim else "this minimum"
        notes.append(f"{int(np.median(counts)):,} of {total:,} starts reached {what}.")
    if metadata.model_kind == "numpy":
        notes.append(f"{subject} was traced through NumPy, so its derivatives are exact.")
    if metadata.model_kind == "black box":
        notes.append(
            f"{subject} is a black box, with finite differences. It could not be traced at "
            f"{metadata.untraced_line}"
        )
    return notes


def _statistic_name(likelihood: str, metadata: Metadata) -> str:
    if likelihood == "gaussian":
        return "Sum of squares" if metadata.estimates_sigma else "Chi-squared"
    name = likelihood[0].upper() + likelihood[1:]
    return name if name.endswith("-stat") else f"{name} deviance"


def _data_set_notes(estimate: Estimate, metadata: Metadata) -> list[str]:
    """Return a line with the deviance of each data set of a joint fit."""
    if estimate.deviances is None:
        return []
    kinds = dict(zip(sorted(estimate.deviances), metadata.likelihood or (), strict=True))
    return [
        f"  {k}: {_statistic_name(kinds[k], metadata)} {float(x):.6g}"
        for k, x in estimate.deviances.items()
    ]


def _report_of_many(
    estimate: Estimate, metadata: Metadata, message: Callable[[Any], str]
) -> tuple[display.Rows, list[str]]:
    """Return a table of the converged fits' quantiles, and notes that count the failures."""
    layout, status = metadata.layout, np.asarray(estimate.status)
    is_good = status == FitStatus.CONVERGED
    values, errors, at_bound = (
        layout.ravel(x)[is_good].T for x in (estimate.params, estimate.stderr, estimate.at_bound)
    )
    rows = [("parameter", "median", "16%", "84%", "median error", "at bound")]
    for i in layout.written if is_good.any() else ():
        error, spread = np.median(errors[i]), np.quantile(values[i], [0.5, 0.16, 0.84])
        cells, shown = zip(*(reports.with_error(value, error) for value in spread), strict=True)
        cells += "fixed" if i in layout.fixed else shown[0], f"{at_bound[i].sum():,}"
        rows.append((layout.labels[i], *cells))  # type: ignore[arg-type]
    notes = [f"{is_good.sum():,} of {status.size:,} fits converged."]
    if singular := np.isinf(errors).any(axis=0).sum():
        notes.append(f"In {singular:,} of those, the covariance is singular.")
    for code in map(FitStatus, np.unique(status[~is_good])):
        sets = np.argwhere(status == code)
        first = tuple(sets[0].tolist()) if status.ndim > 1 else int(sets[0, 0])
        why = message(first) if code == FitStatus.BAD_START else code.message
        where = _describe_set(first, status, metadata)
        notes.append(f"{len(sets):,} {code.name}, the first at {where}: {why}")
    return rows, notes


def _describe_set(index: Any, status: np.ndarray, metadata: Metadata) -> str:
    """Name a set by its label if the sets have one axis with text labels, or else by its index."""
    dims, coords = metadata.labels or ((), {})
    if len(dims) == status.ndim == 1 and dims[0] in coords:
        labels = coords[dims[0]][1]
        if labels.shape == status.shape and labels.dtype.kind in "OU":
            return repr(str(labels[index]))
    return f"index {index}"
