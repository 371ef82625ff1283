"""A fit in words and tables."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxrig import _tables
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.inputs.set_axes import Labels
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._results import reports


@dataclasses.dataclass(frozen=True)
class About:
    """The static part of a `Fit`."""

    layout: ParameterLayout
    likelihood: str | tuple[str, ...] | None
    """Its name, or that of each named data set's. `None` for `minimize`."""
    estimates_sigma: bool
    provenance: dict[str, Any] = dataclasses.field(compare=False)
    labels: Labels | None = dataclasses.field(default=None, compare=False)
    point_dims: tuple[Hashable, ...] = ()


def messages(estimate: Estimate, about: About) -> Any:
    """A string, or an array of them."""
    layout, status = about.layout, np.asarray(estimate.status)
    flags = layout.columns(estimate.at_bound), np.isinf(layout.columns(estimate.stderr))
    cases = np.concatenate([status[..., None].astype(np.int8), *flags], axis=-1)
    distinct, which = np.unique(cases.reshape(-1, cases.shape[-1]), axis=0, return_inverse=True)
    texts = np.array([_message(case, np.array(layout.names)) for case in distinct], object)
    return texts[which.reshape(status.shape)]


def _message(case: np.ndarray, labels: np.ndarray) -> str:
    status, sentences = FitStatus(case[0]), []
    on_bound, undetermined = (", ".join(labels[flags > 0]) for flags in np.split(case[1:], 2))
    if on_bound:
        sentences.append(f"On a bound, where a standard error misleads: {on_bound}.")
    if undetermined:
        why = "" if status == FitStatus.SINGULAR else ", so the covariance is singular"
        sentences.append(f"Undetermined{why}: {undetermined}.")
    return " ".join([status.message, *sentences])


def report(
    estimate: Estimate, about: About, message: Callable[[Any], str]
) -> tuple[_tables.Rows, list[str]]:
    """`message` gives that of the fit at an index."""
    if not all(holds_numbers(leaf) for leaf in jax.tree.leaves(estimate)):
        return list(estimate._asdict().items()), []
    if np.ndim(estimate.status):
        return _of_many(estimate, about, message)
    rows, quality = _of_one(estimate, about)
    return rows, [quality, *_by_data_set(estimate, about), message(())]


def holds_numbers(leaf: Any) -> bool:
    """Under `jit` or `jax.tree.map`, a leaf can be anything."""
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and not isinstance(leaf, jax.core.Tracer)


def _of_one(estimate: Estimate, about: About) -> tuple[_tables.Rows, str]:
    layout = about.layout
    columns = map(layout.columns, (estimate.params, estimate.stderr, estimate.at_bound))
    rows = [("parameter", "estimate", "std. error", "")]
    for i, label, value, error, at_bound in zip(
        layout.written, layout.names, *columns, strict=True
    ):
        spread = "fixed" if i in layout.fixed else f"{error:.3g}"
        rows.append((label, reports.number(value, error), spread, "at bound" if at_bound else ""))
    deviance = float(estimate.deviance)
    if about.likelihood is None or estimate.dof is None:
        quality = f"Deviance (twice nll) {reports.number(deviance, 1)}."
    else:
        is_joint = isinstance(about.likelihood, tuple)
        name = "Joint deviance" if is_joint else _statistic(str(about.likelihood), about)
        quality = f"{name} {deviance:.6g} on {int(estimate.dof):,} degrees of freedom."
    if about.estimates_sigma:
        quality += " Errors take sigma from it."
    return rows, quality


def _statistic(likelihood: str, about: About) -> str:
    if likelihood == "gaussian":
        return "Sum of squares" if about.estimates_sigma else "Chi-squared"
    name = likelihood[0].upper() + likelihood[1:]
    return name if name.endswith("-stat") else f"{name} deviance"


def _by_data_set(estimate: Estimate, about: About) -> list[str]:
    if estimate.deviances is None:
        return []
    kinds = dict(zip(sorted(estimate.deviances), about.likelihood or (), strict=True))
    return [
        f"  {k}: {_statistic(kinds[k], about)} {float(x):.6g}"
        for k, x in estimate.deviances.items()
    ]


def _of_many(
    estimate: Estimate, about: About, message: Callable[[Any], str]
) -> tuple[_tables.Rows, list[str]]:
    layout, status = about.layout, np.asarray(estimate.status)
    is_good = status == FitStatus.CONVERGED
    values, errors, at_bound = (
        layout.ravel(x)[is_good].T for x in (estimate.params, estimate.stderr, estimate.at_bound)
    )
    rows = [("parameter", "median", "16%", "84%", "median error", "at bound")]
    for i in layout.written if is_good.any() else ():
        error, spread = np.median(errors[i]), np.quantile(values[i], [0.5, 0.16, 0.84])
        cells = [reports.number(value, error) for value in spread]
        cells += ["fixed" if i in layout.fixed else f"{error:.3g}", f"{at_bound[i].sum():,}"]
        rows.append((layout.labels[i], *cells))  # type: ignore[arg-type]
    notes = [f"{is_good.sum():,} of {status.size:,} fits converged."]
    if singular := np.isinf(errors).any(axis=0).sum():
        notes.append(f"In {singular:,} of those, the covariance is singular.")
    for code in map(FitStatus, np.unique(status[~is_good])):
        sets = np.argwhere(status == code)
        first = tuple(sets[0].tolist()) if status.ndim > 1 else int(sets[0, 0])
        why = message(first) if code == FitStatus.BAD_START else code.message
        notes.append(f"{len(sets):,} {code.name}, the first at index {first}: {why}")
    return rows, notes
