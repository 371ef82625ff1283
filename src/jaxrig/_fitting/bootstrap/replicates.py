"""`Bootstrap`: the replicates of a statistic, and the intervals that follow from them.

The intervals are those of Efron and Tibshirani's "An Introduction to the Bootstrap".
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.bootstrap import bca, user_statistic
from jaxrig._fitting.inference.levels import ONE_SIGMA, tails
from jaxrig._fitting.inputs.parameters import ParameterLayout, with_static
from jaxrig._fitting.options import MapOptions
from jaxrig._inputs import key_order
from jaxrig._parallel import api as parallel
from jaxrig._parallel.options import check_choice
from jaxrig._results import archive, histograms, pickling, reports, settings
from jaxrig._support import display
from jaxrig._support.errors import warn
from jaxrig._support.tracebacks import hide_frames
from jaxrig._support.type_aliases import AxesArray, PyTree

Method: TypeAlias = Literal["percentile", "basic", "bca"]

_SAVED = ("estimate", "replicates", "method", "p_value")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(reports.Report):
    """The result of `jaxrig.bootstrap` or `Fit.bootstrap`. It prints as a table.

    Attributes:
        estimate: the statistic of the data themselves.
        replicates: the statistic of each resample, along a leading axis. A failed one is NaN.
        method: "parametric", "pairs", "independent" for several samples, or "likelihood ratio".
        p_value: the p-value of the fit's deviance in a parametric bootstrap, or of a likelihood
            ratio. It is `None` for other methods, and where `sigma` was estimated or the likelihood
            is a distribution, whose deviance does not say how good a fit is.
    """

    estimate: PyTree
    replicates: PyTree
    method: str
    p_value: float | None
    _jackknives: Sequence[Callable[[], PyTree]]
    """A function that runs the jackknife of each independent sample. Empty if there can be none."""
    _name: str
    """The label of the statistic, if it is a bare array."""
    _options: MapOptions
    _provenance: dict[str, Any]
    _static: tuple[Any, ...] = ()
    """The leaves of a module of parameters that are not parameters themselves."""

    @functools.cached_property
    def _layout(self) -> ParameterLayout:
        return ParameterLayout.of(self.estimate, self._name)

    @functools.cached_property
    def ok(self) -> np.ndarray:
        """Which replicates succeeded. Errors and intervals come from those alone."""
        found: np.ndarray = np.isfinite(self._layout.ravel(self.replicates)).all(axis=1)
        return found

    @property
    def failed(self) -> int:
        """How many replicates failed."""
        return int(np.count_nonzero(~self.ok))

    @property
    def _ok_rows(self) -> np.ndarray:
        """The replicates that succeeded, as a matrix with a column for each quantity."""
        rows: np.ndarray = self._layout.ravel(self.replicates)[self.ok]
        return rows

    @property
    def stderr(self) -> PyTree:
        """The standard deviation of the replicates, shaped like `estimate`."""
        rows = self._ok_rows.astype(float)  # a float32's square may be out of its range
        spread = rows.std(axis=0, ddof=1) if len(rows) > 1 else np.full(rows.shape[1], np.nan)
        return self._like_estimate(spread)

    @hide_frames
    def interval(
        self, level: float = ONE_SIGMA, method: Method = "percentile"
    ) -> tuple[PyTree, PyTree]:
        """Find a confidence interval from the replicates.

        Args:
            level: the probability that it should cover. By default that is one sigma, or 68.3%.
            method: "percentile"; "basic", which reflects those about the estimate; or "bca", which
                corrects for bias and skew. The first use of "bca" runs a jackknife.

        Returns:
            The lower and the upper end, each shaped like `estimate`.

        Examples:
            >>> means = jaxrig.bootstrap(jnp.mean, jnp.arange(100.0), n=2000, key=0)
            >>> print("{:.0f} to {:.0f}".format(*means.interval(0.95)))
            44 to 55
        """
        method = method.lower() if isinstance(method, str) else method  # type: ignore[assignment]
        check_choice("method", method, Method)
        below, rows, estimate = tails(level), self._ok_rows, self._layout.ravel(self.estimate)
        if not len(rows):
            ends = np.full((2, len(estimate)), np.nan)
        elif method == "bca":
            ends = self._bca(rows, estimate, below)
        else:
            ends = np.quantile(rows, below, axis=0)
            ends = 2 * estimate - ends[::-1] if method == "basic" else ends
        return self._like_estimate(ends[0]), self._like_estimate(ends[1])

    def _bca(self, rows: np.ndarray, estimate: np.ndarray, below: np.ndarray) -> np.ndarray:
        if not self._jackknives:
            raise ValueError(
                "BCa needs a jackknife. There is none for correlated points or a likelihood ratio, "
                'or where it was not saved. Use method="percentile".'
            )
        jackknives = [
            x[np.isfinite(x).all(1)] for x in map(self._layout.ravel, self._jackknife_values)
        ]
        return bca.interval(rows, estimate, jackknives, below, self._layout.labels)

    @hide_frames
    def apply(self, fn: Callable[[PyTree], PyTree]) -> Bootstrap:
        """Turn this into the bootstrap of a derived quantity, without resampling again.

        Args:
            fn: takes one replicate and returns a number, an array or a dict of them. Write it with
                `jax.numpy`.

        Returns:
            A `Bootstrap` of what `fn` gives.

        Examples:
            >>> means = jaxrig.bootstrap(jnp.mean, jnp.arange(100.0), n=2000, key=0)
            >>> totals = means.apply(lambda mean: 100 * mean)
            >>> print(totals.estimate, f"+- {totals.stderr:.0e}")
            4950.0 +- 3e+02
        """
        with settings.original_precision(self._provenance):
            derive = user_statistic.freeze_statistic(
                functools.partial(_derive, fn, self._static), self.estimate, self.estimate
            )
            estimate = user_statistic.call(derive, self.estimate, self.estimate)
        return dataclasses.replace(
            self,
            estimate=estimate,
            replicates=self._map_rows(derive, self.replicates),
            _jackknives=[
                functools.partial(self._map_jackknife, derive, sample)
                for sample in range(len(self._jackknives))
            ],
            _name="value",
            _static=(),
        )

    def _map_rows(self, fn: Callable[..., PyTree], rows: PyTree) -> PyTree:
        """Return `fn(row, estimate)` for each replicate or jackknife value in `rows`."""
        with settings.allowing_nans(), settings.original_precision(self._provenance):
            return parallel.map_pytree(_on_row, rows, (fn, self.estimate), **self._options)

    def _map_jackknife(self, fn: Callable[..., PyTree], sample: int) -> PyTree:
        return self._map_rows(fn, self._jackknife_values[sample])

    @functools.cached_property
    def _jackknife_values(self) -> list[PyTree]:
        """The statistic with each group of points left out, for each independent sample."""
        with settings.allowing_nans(), settings.original_precision(self._provenance):
            return [jackknife() for jackknife in self._jackknives]

    def plot(self, axes: AxesArray | None = None) -> AxesArray:
        """Draw a histogram of each quantity, with the estimate marked. This needs matplotlib.

        Args:
            axes: matplotlib axes, one for each quantity. By default a new figure is made.

        Returns:
            The axes.

        Examples:
            >>> means = jaxrig.bootstrap(jnp.mean, jnp.arange(100.0), n=2000, key=0)
            >>> (histogram,) = means.plot()
        """
        layout = self._layout
        rows, estimate = self._ok_rows[:, layout.written], layout.columns(self.estimate)
        return histograms.draw(rows, layout.names, estimate, axes)

    def to_dict(self) -> dict[str, Any]:
        """Give the results as plain lists and numbers, ready for JSON.

        Returns:
            The fields by name, with the settings and versions that produced them.

        Examples:
            >>> means = jaxrig.bootstrap(jnp.mean, jnp.arange(100.0), n=2000, key=0)
            >>> record = means.to_dict()
            >>> record["estimate"], record["n"], record["failed"]
            (49.5, 2000, 0)
        """
        numbers = {name: getattr(self, name) for name in ("estimate", "stderr", "replicates")}
        counts = {"n": len(self.ok), "failed": self.failed, "p_value": self.p_value}
        results = {"method": self.method} | counts | reports.plain(numbers)
        return results | copy.deepcopy(self._provenance)

    @hide_frames
    def save(self, path: archive.File, *, jackknife: bool = True) -> None:
        """Write the estimate and the replicates to a file for `jaxrig.load`.

        Args:
            path: the file, usually named with ".npz". An earlier one is replaced.
            jackknife: whether to run the jackknife first, so that the file gives BCa intervals too.

        Examples:
            >>> means = jaxrig.bootstrap(jnp.mean, jnp.arange(100.0), n=2000, key=0)
            >>> means.save("means.npz")
            >>> jaxrig.load("means.npz").replicates.shape
            (2000,)
        """
        try:
            left_out = self._jackknife_values if jackknife else []
        except Exception as error:  # a statistic may need every row
            left_out = []
            warn(
                f"The jackknife failed with {error!r}, so the file gives no BCa interval. Pass "
                "jackknife=False to save without trying it."
            )
        result = {name: getattr(self, name) for name in _SAVED}
        result |= {"jackknives": left_out, "name": self._name, "provenance": self._provenance}
        archive.write(path, "Bootstrap", result, {})

    @classmethod
    def _restored(cls, result: dict[str, Any]) -> Self:
        """Rebuild a bootstrap from the `result` of its saved file."""
        jackknives = [functools.partial(copy.copy, rows) for rows in result["jackknives"]]
        public = {name: result[name] for name in _SAVED}
        return cls(
            **public,
            _jackknives=jackknives,
            _name=result["name"],
            _options={},
            _provenance=result["provenance"],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        jackknives = pickling.try_dumps(self._jackknives)
        # The jackknives hold the user's function, and the options may name this process's devices.
        rest = pickling.dumps(fields | {"_jackknives": [], "_options": {}})
        return _unpickled, (rest, jackknives)

    def __copy__(self) -> Self:
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copies = {name: copy.deepcopy(getattr(self, name), memo) for name in _SAVED}
        return dataclasses.replace(self, **copies)

    def _like_estimate(self, vector: np.ndarray) -> PyTree:
        return key_order.map_leaves(lambda x: x[()], self._layout.unravel(vector))

    def _report(self) -> tuple[display.Rows, list[str]]:
        columns = map(self._layout.columns, (self.estimate, self.stderr, *self.interval()))
        rows = [
            (
                label,
                *reports.with_error(value, error),
                # A few wild replicates can make the error far wider than the interval.
                *(reports.with_error(x, min(error, high - low))[0] for x in (low, high)),
            )
            for label, value, error, low, high in zip(self._layout.names, *columns, strict=True)
        ]
        notes = [f"{len(self.ok):,} replicates ({self.method}), of which {self.failed:,} failed."]
        if self.p_value is not None:
            subject = "Goodness of fit" if self.method == "parametric" else "Under the null"
            notes.append(f"{subject}: p = {self.p_value:.3g}.")
        return [("quantity", "estimate", "std. error", "16%", "84%"), *rows], notes


def _unpickled(fields: bytes, jackknives: bytes | None) -> Bootstrap:
    return Bootstrap(**pickle.loads(fields) | {"_jackknives": pickling.try_loads(jackknives) or []})


def _on_row(row: PyTree, fn: Callable[..., PyTree], estimate: PyTree) -> PyTree:
    return fn(row, estimate)


def _derive(
    fn: Callable[[PyTree], PyTree], static: tuple[Any, ...], row: PyTree, estimate: PyTree
) -> PyTree:
    """Apply `fn` to one replicate.

    The estimate stands in for a failed replicate, whose NaNs could make a loop in `fn` endless.
    """
    is_ok = jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(row)]))
    row = key_order.map_leaves(lambda a, b: jnp.where(is_ok, a, b), row, estimate)
    return user_statistic.floats_or_nans(fn(with_static(row, static)), is_ok)
