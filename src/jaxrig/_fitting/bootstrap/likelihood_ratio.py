"""The likelihood-ratio test, with its distribution simulated by a parametric bootstrap of the null.

A parameter of the alternative may have no meaning under the null, like the energy of a line that
is not there. Simulated data then have a local minimum at each chance peak, and a refit that finds
only the nearest makes the p-value too small: the look-elsewhere effect. So such refits are
multistart fits, with as many starts as a pilot run shows that they need.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._fitting import multistart
from jaxrig._fitting.bootstrap import refits
from jaxrig._fitting.bootstrap.replicates import Bootstrap
from jaxrig._fitting.inputs.spec import Fields
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.options import MapOptions, in_subfolder, inherited
from jaxrig._fitting.problems.regression import Regression
from jaxrig._inputs.arrays import as_key
from jaxrig._parallel.inputs import Indices
from jaxrig._parallel.options import as_count
from jaxrig._results.settings import provenance
from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import Array

_TIE = 1e-6  # deviances that differ by less are equal
_PILOT_SETS = 64
_PILOT_STARTS = 8, 16, 32, 64, 128, 256, 512, 1024
_NOTABLE_FALL = 0.1  # in the deviance of one of the pilot's sets
_NOTABLE_SHARE = 0.03  # of the pilot's sets, in which more starts find such a fall


class Hypothesis(NamedTuple):
    """One of the two fits that are compared."""

    problem: Regression
    """The fit's problem, with its best values as the start."""
    deviance: Array
    p0: Array
    """The fit's own start, around which further starts are spread."""
    starts: int
    """The number of further starts that the fit itself had."""

    def further_starts(self, count: int) -> Array:
        return multistart.points(dataclasses.replace(self.problem, start=self.p0), count)


def run(
    null: Hypothesis, alternative: Hypothesis, n: int, key: Any, options: MapOptions
) -> Bootstrap:
    """Fit the null and the alternative to `n` data sets drawn from the null, and compare them."""
    n, simulation = as_count("n", n, least=1), _Simulation(null, as_key(key))
    if not _have_the_same_data(null.problem, alternative.problem):
        raise ValueError(
            "The two fits differ in their data, masks or kinds of likelihood, so their deviances "
            "cannot be compared. Let them differ only in the model and its parameters."
        )
    observed = simulation.fall(np.asarray(null.deviance), np.asarray(alternative.deviance))
    if observed < 0:
        warn("The alternative fits worse than the null. Call this on the simpler of the two fits.")
    worse = simulation.lowest(null, null.starts, n, options, "null")
    starts = max(alternative.starts, simulation.starts_needed(alternative, inherited(options)))
    falls = simulation.fall(
        worse, simulation.lowest(alternative, starts, n, options, "alternative")
    )
    refits.warn_of_failures(falls)
    return Bootstrap(
        estimate=observed,
        replicates=falls,
        method="likelihood ratio",
        p_value=refits.p_value(float(observed), falls),
        _jackknives=[],
        _name="fall in deviance",
        _options=inherited(options),
        _provenance=provenance(),
    )


class _Simulation(NamedTuple):
    """A sequence of data sets that are drawn from the null, and the fits to them."""

    null: Hypothesis
    key: jax.Array

    def fall(self, worse: np.ndarray, better: np.ndarray) -> Any:
        """Return the fall in deviance, which is exactly 0 for fits that end at one point.

        Half of the fits do so when the null hypothesis lies on a bound.
        """
        problem = self.null.problem
        count = problem.y.size if problem.weights is None else int(np.sum(problem.weights))
        unit = better / problem.y.size if problem.estimates_sigma else 1
        is_tie = abs(worse - better) < _TIE * unit + 64 * np.finfo(worse.dtype).eps * abs(worse)
        fall = count * np.log(worse / better) if problem.estimates_sigma else worse - better
        return np.where(is_tie, 0, fall)[()]

    def lowest(
        self, fit: Hypothesis, starts: int, n: int, options: MapOptions, name: str
    ) -> np.ndarray:
        """Return the lowest deviance of each of `n` sets, from the best values and more starts."""
        lowest = self._refit(fit, fit.problem.start, n, in_subfolder(options, name))
        for k, start in enumerate(fit.further_starts(starts), 1):
            found = self._refit(fit, start, n, in_subfolder(options, f"{name}-start-{k}"))
            lowest = np.fmin(lowest, found)
        return lowest

    def starts_needed(self, fit: Hypothesis, options: MapOptions) -> int:
        """Return a number of further starts whose doubling finds hardly any lower minima."""
        # It takes one more parameter to switch a component on, and another to move it.
        if len(fit.problem.layout.free) < len(self.null.problem.layout.free) + 2:
            return 0
        refit = functools.partial(
            self._refit, fit, n=_PILOT_SETS, options=options | {"progress": False}
        )
        lowest, count = refit(fit.problem.start), 0
        for doubled in _PILOT_STARTS:
            found = np.fmin.reduce(list(map(refit, fit.further_starts(doubled)[count:])))
            if np.mean(self.fall(lowest, found) > _NOTABLE_FALL) < _NOTABLE_SHARE:
                return count
            lowest, count = np.fmin(lowest, found), doubled
        warn(
            f"Fits to the simulated data still find lower minima after {count:,} starts, so the "
            "p-value may be too small. Narrow the alternative's bounds, or fit it with more starts."
        )
        return count

    def _refit(self, fit: Hypothesis, start: Array, n: int, options: MapOptions) -> np.ndarray:
        problem = dataclasses.replace(fit.problem, start=start)
        args = self.key, problem, (self.null.problem, self.null.deviance)
        return np.asarray(refits.refit(_from_null, Indices(n), args, options)[1])


def _from_null(i: jax.Array, key: jax.Array, problem: Regression, null: Any) -> Fields:
    return refits.parametric(i, key, *null)


def _have_the_same_data(a: Regression, b: Regression) -> bool:
    """Return whether two problems have the same data, masks and likelihoods, and so compare."""

    def data(problem: Regression) -> list[Any]:
        families = [x for x in families_of(problem.likelihood) if x.traits.has_information]
        counts = np.broadcast_to(True if problem.weights is None else problem.weights, a.y.shape)
        return [problem.y, counts, *jax.tree.leaves(families)]

    def kinds(problem: Regression) -> list[Any]:
        traits = (x.traits for x in families_of(problem.likelihood))
        return [problem.data_layout, *(x if x.has_information else None for x in traits)]

    same = functools.partial(np.array_equal, equal_nan=True)
    return kinds(a) == kinds(b) and all(map(same, data(a), data(b)))
