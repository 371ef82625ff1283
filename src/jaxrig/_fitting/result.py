"""`Fit`: the result of each fitting call, and what follows from it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import pickle
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

import jax
import numpy as np

from jaxrig._compile import routines
from jaxrig._fitting.bootstrap import likelihood_ratio, refits
from jaxrig._fitting.bootstrap.likelihood_ratio import Hypothesis
from jaxrig._fitting.bootstrap.replicates import Bootstrap
from jaxrig._fitting.display import exports, plots, summary
from jaxrig._fitting.inference import contours, goodness_of_fit, levels, predictions, profiles
from jaxrig._fitting.inference.levels import ONE_SIGMA, Optimum
from jaxrig._fitting.inference.predictions import Quantity
from jaxrig._fitting.inputs.set_axes import SetAxes
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.metadata import Metadata
from jaxrig._fitting.models import freezing
from jaxrig._fitting.options import MapOptions, SampleOptions, check_options
from jaxrig._fitting.problems import bad_starts
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.groups import AnyBatch, Groups
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.status import FitStatus, Statuses
from jaxrig._fitting.storage import saved_fits, signatures
from jaxrig._fitting.storage.stored_model import Loaded, OneGroup, StoredModel
from jaxrig._inputs import arrays, key_order, trees
from jaxrig._parallel import api as parallel
from jaxrig._parallel.meshes import on_device
from jaxrig._results import archive, histograms, pickling, reports, settings
from jaxrig._results.settings import provenance
from jaxrig._support import display, fork
from jaxrig._support.tracebacks import hide_frames
from jaxrig._support.type_aliases import Array, ArrayLike, AxesArray, PyTree, Text

if TYPE_CHECKING:
    import pandas
    import xarray
    from numpyro.distributions import Distribution

    from jaxrig._sampling.posterior import Posterior


Method = TypeVar("Method", bound=Callable[..., Any])


def _analysis(method: Method) -> Method:
    """Decorate a public method, so that it runs at the fit's precision and hides our frames."""

    @functools.wraps(method)
    def call(self: Fit, *args: Any, **kwargs: Any) -> Any:
        with self._precision():
            return method(self, *args, **kwargs)

    return cast(Method, hide_frames(call))


class _Field:
    """The descriptor of a field of `Fit`, which converts the solver's value as it is read.

    The stored values are the pytree's leaves, so they keep JAX's order and plain integer statuses.
    """

    def __init__(self, name: str, convert: Callable[[Fit, Any], Any] = lambda fit, x: x) -> None:
        self._name, self._convert = name, convert

    def __get__(self, fit: Fit | None, owner: type) -> Any:
        return self if fit is None else self._convert(fit, fit._field(self._name))

    def __set__(self, fit: Fit, value: Any) -> None:
        vars(fit)[self._name] = value


def _named_statuses(fit: Fit, status: Any) -> Any:
    """Return integer status codes as an array that prints their names."""
    is_codes = summary.holds_numbers(status) and status.dtype == np.int32
    return Statuses.of(status) if is_codes else status


def _in_order_of_names(fit: Fit, matrix: Any) -> Any:
    """Permute a matrix from the solver's order of parameters into the order of `Fit.names`."""
    layout = fit._metadata.layout
    if not layout.order or getattr(matrix, "shape", ())[-2:] != (len(layout.labels),) * 2:
        return matrix
    xp = arrays.library(matrix)
    reordered = xp.asarray(matrix)[..., layout.written[:, None], layout.written]
    with settings.allowing_nans():
        return jax.device_put(reordered) if isinstance(matrix, jax.Array) else reordered


@dataclasses.dataclass(frozen=True)
class _ByLabel:
    """The indexer that `Fit.loc` returns."""

    fits: Fit

    def __getitem__(self, label: Any) -> Fit:
        if not (labels := self.fits._metadata.labels) or not labels.dims:
            raise KeyError(
                "These fits have no labels. Select by index, as fits[i], or give fit_many groups, "
                "a table or a DataArray."
            )
        return self.fits[labels.find(label)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(reports.Report):
    """A fit, or many along leading axes, of which `fits[i]` is one. It prints as a table.

    It is a pytree. One that comes out of `jit`, `map` or `jax.tree.map` has its numbers but not its
    model and data, which `predict`, `profile`, `bootstrap` and the like need.

    Attributes:
        params: the best values, shaped like `p0`. After a failure they are the last point reached,
            or NaN.
        stderr: the standard errors, shaped like `p0`. A fixed parameter's is 0, and an
            undetermined one's is infinite.
        covariance: the covariance matrix, in the order of `names`.
        deviance: chi-squared for a Gaussian, and twice `nll` for `minimize`.
        dof: the points that count, less the free parameters. `None` for `minimize`.
        status: an integer of `FitStatus`, which prints as its name.
        at_bound: true for each parameter that ended on a bound, shaped like `p0`.
        steps: how many steps the solver tried.
        deviances: for a joint fit, a dict of each data set's share of `deviance`.
        covariance_root: a matrix `L` for which `L @ L.T` is `covariance`. Errors propagated with
            it keep their digits where parameters are almost collinear. An undetermined
            parameter's row is infinite.
        starts_reached: with `starts`, how many of them and `p0` reached this minimum. Else `None`.
    """

    params: PyTree
    stderr: PyTree
    covariance: jax.Array
    deviance: jax.Array
    dof: jax.Array | None
    status: Array
    at_bound: PyTree
    steps: jax.Array
    deviances: PyTree
    covariance_root: jax.Array
    starts_reached: jax.Array | None
    _metadata: Metadata
    _stored: StoredModel
    _on_host: set[str] = dataclasses.field(default_factory=set)
    """The fields that are still NumPy arrays. Converting them at once would slow a small fit."""

    @classmethod
    def _from_solver(
        cls, estimate: Estimate, batch: AnyBatch, axes: SetAxes | None = None, **more: Any
    ) -> Self:
        """Build the result of a fitting call. `more` holds further fields of `Metadata`."""
        problem, axes = batch.shared, axes or SetAxes(())
        likelihood: Any = None
        if isinstance(problem, Regression):
            names = tuple(family.traits.name for family in families_of(problem.likelihood))
            likelihood = names if problem.data_layout.is_joint else names[0]
            key_order.restore(estimate.deviances, problem.data_layout.order)
        facts = problem.layout, likelihood, problem.estimates_sigma, provenance()
        more["model_kind"], more["untraced_line"] = freezing.kind_of(problem.function)
        metadata = Metadata(*facts, axes.labels, axes.point_dims, **more)
        return cls(*estimate, metadata, StoredModel(batch), set(Estimate._fields))

    @classmethod
    def _made(
        cls, estimate: Estimate, metadata: Metadata, stored: AnyBatch | StoredModel | None
    ) -> Self:
        """Build a fit from parts that exist already, as in indexing, copying or loading."""
        model = stored if isinstance(stored, StoredModel) else StoredModel(stored)
        return cls(*estimate, metadata, model)

    @property
    def converged(self) -> Array:
        """Whether each fit reached a minimum. If not, `message` says why."""
        fork.refuse_if_forked()
        status = self._estimate.status
        if summary.holds_numbers(status) and isinstance(status := self._field("status"), jax.Array):
            return on_device(np.asarray(status) == FitStatus.CONVERGED)
        return status == FitStatus.CONVERGED.value

    @property
    def names(self) -> list[str]:
        """The name of every parameter, fixed or free, in the order of `p0` and `covariance`."""
        return self._metadata.layout.names

    @property
    def correlation(self) -> Array:
        """The correlation matrix, in the order of `names`.

        A fixed parameter's entries are 0, and an undetermined one's are NaN.
        """
        return summary.correlation_of(self.covariance)

    @functools.cached_property
    def p_value(self) -> Array | None:
        """The goodness of fit: the chance of a higher deviance, if the model is right.

        It is known where the deviance has a chi-squared distribution: for Gaussian data with a
        `sigma`, and for Poisson counts that are large enough. Otherwise it is `None`, or NaN for
        some of many fits. A parametric `bootstrap` has a `p_value` for the other likelihoods.
        """
        needs_model = goodness_of_fit.needs_model(self._metadata)
        if needs_model and isinstance(self._stored, Loaded):
            found = self._stored.p_value
            return None if found is None or (not np.ndim(found) and np.isnan(found)) else found
        batch = self._batch if needs_model else None
        with self._precision():
            return goodness_of_fit.p_value(self._estimate, self._metadata, batch)

    @property
    def model_kind(self) -> str:
        """How the model or `nll` was differentiated.

        "jax" and "numpy" were traced, and have exact derivatives. A "black box" could not be, and
        has finite differences.
        """
        return self._metadata.model_kind

    @property
    def untraced_line(self) -> str | None:
        """For a black box, the line of code that could not be traced. Otherwise `None`."""
        return self._metadata.untraced_line

    @property
    def loc(self) -> _ByLabel:
        """Selects from many fits by label, as pandas does: `fits.loc["A1"]` is one group's fit.

        The labels are those of `groups`, or of the rows of a table or a `DataArray`. A tuple gives
        one for each level or axis, and a list selects several fits.
        """
        return _ByLabel(self)

    @property
    def aic(self) -> Array:
        """Akaike's criterion: the deviance plus 2 for each free parameter.

        Only differences between fits to the same data matter. Where `sigma` was estimated from n
        points, n log(deviance / n) stands for the deviance, as in lmfit.
        """
        return goodness_of_fit.information_criterion("aic", self._estimate, self._metadata)

    @property
    def bic(self) -> Array | None:
        """The Bayesian information criterion: as `aic`, but with log(n) for each parameter.

        It is `None` after `minimize`, which does not know n.
        """
        return goodness_of_fit.information_criterion("bic", self._estimate, self._metadata)

    @property
    def residuals(self) -> PyTree:
        """`y` less the model, in standard deviations, with NaN at masked points.

        Without `sigma` they are in the unit of `y`. With a covariance they are whitened, and for a
        likelihood of your own they are deviance residuals.
        """
        batch = self._regression_batch("residuals")
        with self._precision():
            return on_device(batch.for_each_point(predictions.residuals, self._estimate))

    @functools.cached_property
    def message(self) -> Text:
        """The status in words, with any parameters on a bound or undetermined, for each fit.

        For one fit with bad data or a bad start, it names the point or the line that is at fault.
        """
        message = summary.messages(self._estimate, self._metadata)
        describe = not np.ndim(self.deviance) and bad_starts.DESCRIBERS.get(int(self.status))
        if describe and self._batch:
            with self._precision():
                return f"{message} {describe(self._batch.shared)}".rstrip()
        return message

    def __getitem__(self, rows: Any) -> Self:
        """Some of many fits, by the indices, slices or arrays that would index `deviance`."""
        if not np.ndim(self.deviance):
            raise TypeError("This is a single fit. Its parameters are in .params.")
        if isinstance(rows, str):
            raise TypeError(f"Fits are indexed by their places. For a label, use .loc[{rows!r}].")
        if not isinstance(rows, tuple) and np.ndim(rows) == 0 and hasattr(rows, "__index__"):
            rows = operator.index(rows)

        def choose(x: Array) -> Array:
            own_axes = (slice(None),) * (np.ndim(x) - np.ndim(self.deviance))
            index = (*rows, *own_axes) if isinstance(rows, tuple) else (rows, *own_axes)
            return arrays.library(x, rows).asarray(x)[index]

        estimate, metadata = key_order.map_leaves(choose, self._estimate), self._metadata
        metadata = dataclasses.replace(
            metadata, labels=metadata.labels and metadata.labels.select(rows)
        )
        if isinstance(self._stored, Loaded):
            return self._made(
                estimate, metadata, self._stored.of_sets(rows, np.shape(self.deviance))
            )
        if isinstance(self._batch, Groups) and not np.ndim(estimate.status):
            number = int(np.arange(*self._batch.shape)[rows])
            return self._made(estimate, metadata, OneGroup(self._batch, number))
        with self._precision():
            return self._made(estimate, metadata, self._batch and self._batch[rows])

    @_analysis
    def predict(self, x: PyTree = None) -> PyTree:
        """Evaluate the model at the best fit.

        Args:
            x: where to evaluate it. By default, at the data's own `x`.

        Returns:
            The model's values, with leading axes if there are many fits.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [1, 2, 3], [2.0, 4.0, 6.0], 1, sigma=0.1)
            >>> best.predict([10, 20]).round(6).tolist()
            [20.0, 40.0]
        """
        batch = self._regression_batch("predict")
        return on_device(predictions.curve(batch, self._estimate, self._aligned_x(x)))

    @_analysis
    def band(self, x: PyTree = None, level: float = ONE_SIGMA) -> tuple[PyTree, PyTree]:
        """Find the confidence band of the fitted curve, by propagating the covariance linearly.

        The band is for the true curve, point by point. It leaves out the scatter of new data.

        Args:
            x: where to evaluate it. By default, at the data's own `x`.
            level: the probability that it should cover. By default that is one sigma, or 68.3%.

        Returns:
            The lower and the upper edge, each shaped like `predict(x)`.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> print("{:.2f} to {:.2f}".format(*best.band(10.0, level=0.95)))
            18.04 to 21.96
        """
        batch = self._regression_batch("band")
        width = np.sqrt(levels.threshold(self._estimate, self._metadata, level))
        return on_device(predictions.band(batch, self._estimate, self._aligned_x(x), width))  # type: ignore[no-any-return]

    @_analysis
    def derive(self, fn: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
        """Compute a quantity from the parameters, with its error propagated from the covariance.

        Args:
            fn: takes the parameters and returns a number, an array or a dict of them.

        Returns:
            The value and its standard error, with leading axes if there are many fits.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> print("{:.2f} +- {:.2f}".format(*best.derive(lambda p: p**2)))
            4.00 +- 0.40
        """
        quantity = Quantity.of_params(fn, self._metadata.layout, self._best_values)
        return on_device(predictions.derived(quantity, self._estimate))  # type: ignore[no-any-return]

    @_analysis
    def profile(
        self, name: str | int | Callable[[PyTree], Array] | None = None, level: float = ONE_SIGMA
    ) -> tuple[PyTree, PyTree]:
        """Find a profile-likelihood interval, as MINOS does. It may be asymmetric.

        Args:
            name: a parameter's name or index, or a function from the parameters to one number. By
                default every parameter is profiled, and each end is shaped like `p0`.
            level: the probability that it should cover. By default that is one sigma, or 68.3%.

        Returns:
            The lower and the upper end, as arrays if there are many fits. An end is the bound, or
                infinite, if the deviance does not rise enough before that. It is NaN if the fit
                or its refits fail. Both ends of a fixed parameter are its value.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> print("{:.2f} to {:.2f}".format(*best.profile()))
            1.90 to 2.10
            >>> print("{:.2f} to {:.2f}".format(*best.profile(lambda p: p**2)))
            3.61 to 4.41
        """
        batch = self._stored_batch("profile")
        self._refuse_sandwich("profile")
        if not batch.shape:
            self._check_converged("profile")
        optimum = Optimum.of(self._estimate, self._metadata, level)
        return batch.for_each_fit(functools.partial(profiles.interval, target=name), optimum)  # type: ignore[no-any-return]

    @_analysis
    def scan(
        self, name: str | int, values: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the profile of one parameter: the least deviance at each of its values.

        Args:
            name: the parameter's name or index.
            values: where to hold it, within its bounds. By default, at 41 values that include the
                best and span its three-sigma interval, or at 21 if it is on a bound.

        Returns:
            The values, and for each how far the deviance lies above this fit's. That is NaN where
                the refit fails. If `sigma` was estimated, divide it by `deviance / dof` for a
                difference of chi-squared.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> values, rises = best.scan("p", [1.9, 2.0, 2.2])
            >>> rises.round(6).tolist()
            [1.0, 0.0, 4.0]
        """
        batch = self._single(self._stored_batch("scan"), "scan")
        self._check_converged("scan")
        self._refuse_sandwich("scan")
        optimum = Optimum.of(self._estimate, self._metadata, profiles.SCAN_LEVEL)
        return profiles.scan(batch, optimum, name, values)

    @_analysis
    def contour(
        self, a: str | int, b: str | int, level: float = ONE_SIGMA, points: int = 100
    ) -> np.ndarray:
        """Trace the edge of the confidence region of two parameters, with the rest profiled out.

        Args:
            a: the name or index of the first parameter.
            b: the name or index of the second parameter.
            level: the probability that the region holds both. By default it is 68.3%.
            points: how many points to find.

        Returns:
            An array with a row `(a, b)` for each point, anticlockwise. The last repeats the first.
                Where a bound cuts the region, the contour runs along it.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p, None, [1.0, 2.0], [0, 0], sigma=1)
            >>> best.contour(0, 1, level=0.95, points=5).round(2).tolist()
            [[-1.45, 2.0], [1.0, -0.45], [3.45, 2.0], [1.0, 4.45], [-1.45, 2.0]]
        """
        batch = self._single(self._stored_batch("contour"), "contour")
        self._refuse_sandwich("contour")
        self._check_converged("contour")
        optimum = Optimum.of(self._estimate, self._metadata, level, dimensions=2)
        return contours.contour(batch, optimum, (a, b), points)

    @_analysis
    def simulate(self, n: int, *, key: int | jax.Array, **options: Unpack[MapOptions]) -> PyTree:
        """Draw new data sets from the fitted model.

        They are the ones that a parametric `bootstrap` with the same key would fit.

        Args:
            n: how many data sets to draw.
            key: an int seed or a JAX key.
            **options: those of `jaxrig.map`, such as `progress` and `checkpoint`.

        Returns:
            Data shaped like `y`, with a leading axis of length `n`. Masked points are NaN.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> best.simulate(1000, key=0).mean(axis=0).round().tolist()
            [6.0, 8.0]
        """
        check_options(options)
        shared = self._problem_at_best("simulate"), self.deviance
        with routines.own_settings():
            return parallel.replicate(refits.simulate, n, key=key, args=shared, **options)

    @_analysis
    def bootstrap(
        self,
        n: int,
        *,
        key: int | jax.Array,
        method: refits.Method = "parametric",
        **options: Unpack[MapOptions],
    ) -> Bootstrap:
        """Fit the model again to `n` new data sets in parallel, to see how the parameters scatter.

        Args:
            n: how many data sets to fit.
            key: an int seed or a JAX key.
            method: "parametric" draws the data from the fitted model. "pairs" draws the observed
                points with replacement, and so does not rely on `sigma` being right.
            **options: those of `jaxrig.map`, such as `progress` and `checkpoint`.

        Returns:
            A `Bootstrap` of the parameters, which gives their errors and intervals.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> print(f"{best.stderr:.2f} and {best.bootstrap(2000, key=0).stderr:.2f}")
            0.10 and 0.10
        """
        check_options(options)
        problem = self._problem_at_best("bootstrap")
        if method == "parametric":
            self._refuse_sandwich("A parametric bootstrap")
        return refits.bootstrap(problem, self._estimate, n, key, method, options)

    @_analysis
    def likelihood_ratio(
        self, alternative: Fit, n: int, *, key: int | jax.Array, **options: Unpack[MapOptions]
    ) -> Bootstrap:
        """Test this fit against a richer one to the same data, by simulation.

        Both models are fitted again to data drawn from this one. So the test holds where Wilks's
        theorem does not, as for a line whose height cannot be negative. If the line's energy is
        free too, each refit tries as many starts as it takes to find the highest chance line.

        Args:
            alternative: the fit of the richer model.
            n: how many data sets to simulate.
            key: an int seed or a JAX key.
            **options: those of `jaxrig.map`, such as `progress` and `checkpoint`.

        Returns:
            A `Bootstrap`. Its `estimate` is the observed fall in deviance, its `replicates` are
                the simulated ones, and its `p_value` is the result of the test.

        Examples:
            >>> data = lambda p, x: p[0] + p[1] * x, [0, 0, 1], [3, 5, 30]
            >>> flat = jaxrig.fit(*data, [9, 0], likelihood="poisson", fixed=1)
            >>> step = jaxrig.fit(*data, [9, 0], likelihood="poisson", bounds=(0, None))
            >>> flat.likelihood_ratio(step, 99, key=0).p_value
            0.01
        """
        check_options(options)
        if not isinstance(alternative, Fit):
            raise TypeError("alternative must be a Fit. Fit the richer model to the same data.")
        return likelihood_ratio.run(self._hypothesis(), alternative._hypothesis(), n, key, options)

    @_analysis
    def sample(
        self,
        priors: Mapping[str | int, Distribution] | None = None,
        *,
        key: int | jax.Array,
        **options: Unpack[SampleOptions],
    ) -> Posterior:
        """Draw from the posterior of the free parameters, with this fit's likelihood and bounds.

        The chains start around the best fit, spread by its covariance. If `sigma` was estimated, it
        is sampled too, by default with a prior that is flat in its logarithm.

        Args:
            priors: a NumPyro distribution for each of some parameters, by name or index. The rest
                are flat. All are cut off at the fit's bounds.
            key: an int seed or a JAX key.
            **options: those of `jaxrig.sample`, such as `draws` and `ess`.

        Returns:
            A `Posterior`, whose sites are named as the parameters are.

        Examples:
            >>> import numpyro.distributions as dist
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> draws = best.sample({"p": dist.Normal(3, 0.1)}, key=0).samples["p"]
            >>> print(f"{draws.mean():.1f} +- {draws.std():.2f}")
            2.5 +- 0.07
        """
        from jaxrig._fitting.inference import posteriors  # which imports NumPyro

        check_options(options, SampleOptions)
        self._refuse_sandwich("sample")
        problem = self._single(self._stored_batch("sample"), "sample").shared
        if self.status != FitStatus.SINGULAR:  # a prior can determine what the data do not
            self._check_converged("sample")
        problem = dataclasses.replace(problem, start=self._best_values)
        return posteriors.sample(problem, self._estimate, priors, key, dict(options))

    @_analysis
    def plot(
        self, axes: AxesArray | None = None, *, x: PyTree = None, level: float = ONE_SIGMA
    ) -> AxesArray:
        """Draw the data, the model with its `band`, and the residuals. This needs matplotlib.

        A histogram's fit is drawn as steps. The axes are labelled with the names and units that
        the data had. Data with two axes are drawn as images. Many fits are drawn as a histogram of
        each parameter.

        Args:
            axes: two matplotlib axes, or one for each histogram. By default a new figure is made.
            x: the position of each point, or the edges of the bins, if the model's `x` is not that.
            level: the probability that the band should cover. By default it is 68.3%.

        Returns:
            The axes.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.4, 7.7], 1, sigma=0.5)
            >>> top, bottom = best.plot(level=0.95)
            >>> label = bottom.set_xlabel("time, s")
        """
        layout = self._metadata.layout
        if np.ndim(self.deviance):
            rows = layout.columns(self._estimate.params)[np.asarray(self.converged)]
            return histograms.draw(rows, layout.names, None, axes)
        problem = self._problem_at_best("plot", needs_minimum=False)
        width = np.sqrt(levels.threshold(self._estimate, self._metadata, level))
        return plots.draw(problem, self._estimate, self._metadata, width, x, axes)

    def to_pandas(self) -> pandas.DataFrame:
        """Give the results as a table with a row for each fit, which keeps the labels of the data.

        Returns:
            A `DataFrame`. Its columns are each of `names`, the same with "_stderr", and
                "deviance", "dof", "converged", "at_bound" and "status".

        Examples:
            >>> fits = jaxrig.fit_many(lambda p, x: p["mean"], None, [[1, 3], [4, 8]], {"mean": 0})
            >>> fits.to_pandas()[["mean", "mean_stderr"]].round(6).values.tolist()
            [[2.0, 1.0], [6.0, 2.0]]
        """
        return exports.to_pandas(self._estimate, self._metadata)

    def to_xarray(self) -> xarray.Dataset:
        """Give the results as labelled arrays, which keep the coordinates of the data.

        Returns:
            A `Dataset`, whose variables are the columns of `to_pandas`.

        Examples:
            >>> cube = jnp.arange(24.0).reshape(2, 3, 4)
            >>> fits = jaxrig.fit_many(lambda p, x: p["mean"], None, cube, {"mean": 0}, set_axes=2)
            >>> fits.to_xarray()["mean"].shape
            (2, 3)
        """
        return exports.to_xarray(self._estimate, self._metadata)

    @_analysis
    def save(self, path: archive.File, *, data: bool = True) -> None:
        """Write the results and the arguments, but not the model, to a file for `jaxrig.load`.

        Args:
            path: the file, usually named with ".npz". An earlier one is replaced.
            data: whether to keep the observations: `y`, or the `data` and `args` of an `nll`.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.0, 8.0], 1, sigma=0.5)
            >>> best.save("line.npz")
            >>> print(f"{jaxrig.load('line.npz').params:.2f}")
            2.00
        """
        parallel.refuse_under_transformations("Fit.save")
        stored = self._stored.call if isinstance(self._stored, Loaded) else self._batch
        p_value = self.p_value if goodness_of_fit.needs_model(self._metadata) else None
        saved_fits.save(path, self._estimate, self._metadata, stored, p_value, data)

    def to_dict(self) -> dict[str, Any]:
        """Give the results as plain lists and numbers, ready for JSON.

        Returns:
            The fields by name, with the settings and versions that produced them. A number that is
                not finite becomes `None`.

        Examples:
            >>> best = jaxrig.fit(lambda p, x: p * x, [3, 4], [6.4, 7.7], 1, sigma=0.5)
            >>> record = best.to_dict()
            >>> round(record["params"], 2), record["dof"], record["settings"]["x64"]
            (2.0, 1, True)
        """
        layout, fields = self._metadata.layout, self._estimate._asdict()
        fields |= {name: layout.in_order(fields[name]) for name in ("params", "stderr", "at_bound")}
        fields |= {"covariance": self.covariance, "covariance_root": self.covariance_root}
        for name in "deviances", "starts_reached":
            if fields[name] is None:
                del fields[name]
        words = {
            "message": np.asarray(self.message).tolist(),
            "likelihood": np.asarray(self._metadata.likelihood).tolist(),
            "errors": self._metadata.errors,
            "model_kind": self.model_kind,
            "untraced_line": self.untraced_line,
            "names": layout.names,
            "fixed": [layout.labels[i] for i in layout.written if i in layout.fixed],
        }
        numbers = reports.plain(fields | {"converged": self.converged, "p_value": self.p_value})
        return numbers | words | copy.deepcopy(self._metadata.provenance)

    @property
    def _estimate(self) -> Estimate:
        """The fields as they are stored, some of which may still be NumPy arrays."""
        return Estimate(*(vars(self)[name] for name in Estimate._fields))

    @property
    def _best_values(self) -> Array:
        """The vector of all parameters at the best fit."""
        return self._metadata.layout.ravel(self._estimate.params)

    def _precision(self) -> AbstractContextManager[None]:
        """Return a context with the `x64` setting under which this fit was made."""
        return settings.original_precision(self._metadata.provenance)

    def _field(self, name: str) -> PyTree:
        """Return one field, converting it to JAX arrays on first use."""
        if name in self._on_host:
            with jax.enable_x64(self._metadata.provenance["settings"]["x64"]):
                vars(self)[name] = on_device(vars(self)[name])
            self._on_host.discard(name)
        return vars(self)[name]

    @property
    def _fields(self) -> Estimate:
        """The fields, all converted to JAX arrays."""
        return Estimate(*map(self._field, Estimate._fields))

    def _flatten(self) -> tuple[Any, Metadata]:
        keys = map(jax.tree_util.GetAttrKey, Estimate._fields)
        return list(zip(keys, self._fields, strict=True)), self._metadata

    @classmethod
    def _unflatten(cls, metadata: Metadata, fields: Any) -> Self:
        return cls._made(Estimate(*fields), metadata, None)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self._fields
        with self._precision():
            stored = self._stored.pickled(fields)
        return _unpickled, (pickling.dumps((fields, self._metadata)), stored)

    def __copy__(self) -> Self:
        return self._made(self._fields, self._metadata, self._stored)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._made(copy.deepcopy(self._fields, memo), self._metadata, self._stored)

    @functools.cached_property
    def _batch(self) -> AnyBatch | None:
        """The problems that were fitted, or `None` if the model and data are not available."""
        with self._precision():
            return self._stored.batch(self._estimate)

    def _report(self) -> tuple[display.Rows, list[str]]:
        def message(index: Any) -> Any:
            return (self[index] if np.ndim(self.deviance) else self).message

        return summary.report(self._estimate, self._metadata, message, lambda: self.p_value)

    def _aligned_x(self, x: PyTree) -> PyTree:
        """Return a new `x` with its named dimensions in the order of the fitted data's."""
        return SetAxes((), None, self._metadata.point_dims).align(trees.with_columns(x, "x"))

    def _stored_batch(self, method: str) -> AnyBatch:
        """Return the problems that were fitted, or raise an error that says why they are gone."""
        fork.refuse_if_forked()
        parallel.refuse_under_transformations(f"Fit.{method}")
        if self._batch is None:
            raise ValueError(f"{method} needs the model and the data, {self._stored.why_missing}")
        with self._precision():
            signatures.refuse_changed_callbacks(self._batch, self._estimate)
        return self._batch

    def _regression_batch(self, method: str) -> AnyBatch:
        """Return the stored batch, for a method that needs a model of the data."""
        batch = self._stored_batch(method)
        if not isinstance(batch.shared, Regression):
            raise ValueError(
                f"{method} needs a model of the data, which minimize does not have. For a "
                "bootstrap, give jaxrig.bootstrap a statistic that calls minimize."
            )
        return batch

    @staticmethod
    def _single(batch: AnyBatch, method: str) -> Batch:
        """Return the batch, after checking that it holds a single fit."""
        if isinstance(batch, Groups) or batch.shape:
            raise ValueError(f"{method} takes one fit. Choose it first: fits[i].{method}(...).")
        return batch

    def _refuse_sandwich(self, method: str) -> None:
        if self._metadata.errors == "sandwich":
            raise ValueError(
                f"{method} trusts the likelihood's own variance, which a fit with sandwich errors "
                'does not. Use stderr, derive, or bootstrap with method="pairs".'
            )

    def _check_converged(self, method: str) -> None:
        if not self.converged:
            raise ValueError(f"{method} needs a fit that has converged. {self.message}")

    def _hypothesis(self) -> Hypothesis:
        self._refuse_sandwich("likelihood_ratio")
        problem = self._problem_at_best("likelihood_ratio")
        p0 = self._stored_batch("likelihood_ratio").shared.start
        return Hypothesis(problem, self.deviance, p0, self._metadata.starts)

    def _problem_at_best(self, method: str, *, needs_minimum: bool = True) -> Regression:
        """Return this single fit's problem, with the best parameters as its start."""
        problem = self._single(self._regression_batch(method), method).shared
        assert isinstance(problem, Regression)
        if needs_minimum:
            self._check_converged(method)
        return dataclasses.replace(problem, start=self._best_values)


# The descriptors are set after the class is made, or it would take them for default values.
Fit.params = _Field("params", lambda fit, params: fit._metadata.layout.complete(params))
Fit.stderr = _Field("stderr", lambda fit, tree: fit._metadata.layout.in_order(tree))
Fit.at_bound = _Field("at_bound", lambda fit, tree: fit._metadata.layout.in_order(tree))
Fit.covariance = _Field("covariance", _in_order_of_names)  # type: ignore[assignment]
Fit.covariance_root = _Field("covariance_root", _in_order_of_names)  # type: ignore[assignment]
Fit.status = _Field("status", _named_statuses)
for _name in ("deviance", "dof", "steps", "deviances", "starts_reached"):
    setattr(Fit, _name, _Field(_name))
jax.tree_util.register_pytree_with_keys(Fit, Fit._flatten, Fit._unflatten)


def _unpickled(results: bytes, stored: StoredModel) -> Fit:
    estimate, metadata = pickle.loads(results)
    return Fit._made(estimate, metadata, stored)
