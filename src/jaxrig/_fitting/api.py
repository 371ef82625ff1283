"""`fit`, `fit_many`, `minimize` and `minimize_many`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, Unpack

import numpy as np

from jaxrig._fitting import fit_warnings, multistart, solve
from jaxrig._fitting.display import captions
from jaxrig._fitting.inference import sandwich
from jaxrig._fitting.inputs import spec
from jaxrig._fitting.inputs.set_axes import SetAxes
from jaxrig._fitting.inputs.spec import FitSpec, Model, PerSet, StartPerSet
from jaxrig._fitting.inputs.table import Table
from jaxrig._fitting.likelihoods.custom import Distribution
from jaxrig._fitting.likelihoods.families import Name
from jaxrig._fitting.likelihoods.public import Likelihood
from jaxrig._fitting.models import black_box
from jaxrig._fitting.options import MapOptions, check_options
from jaxrig._fitting.problems import bad_starts, overruns
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.groups import AnyBatch, Groups
from jaxrig._fitting.problems.objective import Objective
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.result import Fit
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import edits, trees, units
from jaxrig._parallel import api as parallel
from jaxrig._parallel.options import as_count, check_choice
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, ArrayLike, BoundsLike, Names, PyTree

LikelihoodLike: TypeAlias = Name | Likelihood | Distribution
LikelihoodByName: TypeAlias = Mapping[Any, LikelihoodLike]
Errors: TypeAlias = Literal["model", "sandwich"]

MAX_STEPS = 2000


def fit(
    model: Model,
    x: PyTree,
    y: ArrayLike,
    p0: PyTree,
    *,
    likelihood: LikelihoodLike | LikelihoodByName = "gaussian",
    sigma: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bounds: BoundsLike = None,
    fixed: Names = (),
    max_steps: int = MAX_STEPS,
    starts: int | None = None,
    errors: Errors = "model",
) -> Fit:
    """Fit `model(params, x)` to the observations `y`, by maximum likelihood.

    With the default likelihood that is least squares. A fit that fails raises no error. It gives a
    `JaxrigWarning`, and says why in its `status` and `message`.

    Args:
        model: gives the expected value of each `y`. Write it with NumPy or `jax.numpy`. One that
            cannot be traced is a black box, and gets finite differences. It sees its globals as
            they are now, and the result keeps it as it was then.
        x: the model's second argument, as an array or any pytree. It need not line up with `y`.
        y: the observations, real or complex. The masked points of a masked array do not count.
            For a joint fit it is a dict of data sets. Then the model returns a dict with the same
            keys, and `likelihood`, `sigma` and `mask` may be such dicts too.
        p0: the starting values, as a dict, an array or an Equinox module. Results keep its form
            and its order.
        likelihood: "gaussian", "poisson" (`y` holds counts) or "bernoulli" (0 or 1); one from
            `jaxrig.likelihoods`; or a function of `(mean, params)` to a NumPyro distribution.
        sigma: the standard deviation of a Gaussian `y`, as one number or one for each point. By
            default one value is estimated from the residuals. A quantity is converted to the unit
            of `y`. For a `y` of n points, an n x n matrix is their covariance.
        mask: true where a point counts. Note that NumPy's masked arrays use the opposite.
        bounds: `{name: (low, high)}` for some parameters, or `(lower, upper)` for all. `None` is no
            limit.
        fixed: the names or indices of the parameters that stay at `p0`.
        max_steps: the most steps that the solver may try.
        starts: a number of further starting points, spread over the bounds, or where there are none
            within a factor of 10 of `p0`. The lowest minimum wins.
        errors: "sandwich" gives Huber-White errors, for weighted or overdispersed data.

    Returns:
        A `Fit`, with the parameters, their errors, and methods for intervals, bands and plots.

    Raises:
        ValueError: for shapes or labels that disagree, bad data, or a start outside its bounds.
            Under `jit` or `map`, the last two are statuses instead.

    Examples:
        >>> line = lambda p, x: p["offset"] + p["slope"] * x
        >>> best = jaxrig.fit(line, [0, 1, 2], [1.0, 3.1, 5.0], {"offset": 0, "slope": 1})
        >>> print(best.converged, f"{best.params['slope']:.2f} +- {best.stderr['slope']:.2f}")
        True 2.00 +- 0.06
    """
    units.check_parameters(p0, bounds, (x, y))
    data = {"x": x, "y": y, "likelihood": likelihood, "sigma": sigma, "mask": mask}
    start = {"p0": p0, "bounds": bounds, "fixed": fixed, "max_steps": max_steps}
    procedure = _Procedure.of(starts, errors, x, y)
    return procedure.fit_one(spec.fit(model, **data, **start))


def fit_many(
    model: Model,
    x: PyTree,
    ys: ArrayLike,
    p0: PyTree,
    *,
    groups: ArrayLike | None = None,
    per_set: Collection[PerSet] | PerSet = (),
    set_axes: int = 1,
    dim: Hashable | Sequence[Hashable] = None,
    likelihood: LikelihoodLike | LikelihoodByName = "gaussian",
    sigma: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bounds: BoundsLike = None,
    fixed: Names = (),
    max_steps: int = MAX_STEPS,
    starts: int | None = None,
    errors: Errors = "model",
    **options: Unpack[MapOptions],
) -> Fit:
    """Fit one model to each of many data sets, in parallel.

    A set whose data are bad fails alone, with a status that says why. One `JaxrigWarning` counts
    the failures.

    Args:
        model: `model(params, x)` gives the expected values of one set, as in `fit`.
        x: the model's second argument. All sets share it, unless `per_set` names it.
        ys: the data sets, one in each row. An array of h5py, zarr, dask or xarray is read a slice
            at a time.
        p0: the starting parameters, as a dict, an array or an Equinox module.
        groups: for a long table, the label of each row, or a table of such columns. `ys` is then
            one column, as are the arrays in `x`, `sigma` and `mask`. Each label gets a fit, in
            sorted order, and the model sees only its rows.
        per_set: the arguments that differ from set to set, and so have leading axes like `ys`:
            any of "x", "p0", "sigma", "mask", "bounds" and "likelihood".
        set_axes: how many leading axes count the sets, such as 2 for a (row, column, time) cube.
        dim: for an `xarray.DataArray`, the dimension or dimensions that one fit spans.
        likelihood: "gaussian", "poisson", "bernoulli", or another that `fit` takes.
        sigma: the standard deviations of Gaussian data. By default each set estimates its own.
        mask: true where a point counts.
        bounds: `{name: (low, high)}` for some parameters, or `(lower, upper)` for all. `None` is no
            limit.
        fixed: the names or indices of the parameters that stay at `p0`.
        max_steps: the most steps that the solver may try.
        starts: a number of further starting points, spread over the bounds, or where there are none
            within a factor of 10 of `p0`. The lowest minimum wins.
        errors: "sandwich" gives Huber-White errors, for weighted or overdispersed data.
        **options: those of `jaxrig.map`, such as `progress`, `checkpoint` and `max_memory`.

    Returns:
        A `Fit` in which every field has the leading axes of the sets. `fits[i]` is one fit, as
            is `fits.loc[label]`.

    Examples:
        >>> counts = [[4, 5, 6], [0, 1, 2]]
        >>> fits = jaxrig.fit_many(lambda rate, x: rate, None, counts, 3, likelihood="poisson")
        >>> fits.params.round(6).tolist()
        [5.0, 1.0]
        >>> wells = ["B", "A", "B", "A", "A"]
        >>> fits = jaxrig.fit_many(lambda p, x: p, None, [4.0, 1, 6, 2, 3], 0, groups=wells)
        >>> print(f"{fits.loc['B'].params:.1f}")
        5.0
    """
    check_options(options)
    units.check_parameters(p0, bounds, (x, ys))
    procedure = _Procedure.of(starts, errors, x, ys)
    data = {"x": x, "ys": ys, "likelihood": likelihood, "sigma": sigma, "mask": mask}
    start = {"p0": p0, "bounds": bounds, "fixed": fixed, "max_steps": max_steps}
    if groups is None:
        data["ys"] = trees.with_columns(ys, "ys")
        axes = SetAxes.of(data["ys"], set_axes, dim, "ys")
        sets = spec.fit_many(model, axes, per_set=per_set, **data, **start)
        return procedure.fit_sets(sets, axes, options)
    if set_axes != 1 or dim is not None:
        raise TypeError("groups says which points each fit has, so leave set_axes and dim out.")
    parallel.refuse_under_transformations("fit_many with groups")
    table, labels = Table.read(groups, spec.names_in_per_set(per_set, PerSet), **data, **start)
    batch = Groups.of(model, table, spec.units_and_columns(x), options)
    estimate = procedure.solve(batch)
    return procedure.result(estimate, batch.with_options(), SetAxes(batch.shape, labels))


def minimize(
    nll: Callable[..., Array],
    p0: PyTree,
    *,
    args: Sequence[PyTree] = (),
    bounds: BoundsLike = None,
    fixed: Names = (),
    max_steps: int = MAX_STEPS,
    starts: int | None = None,
) -> Fit:
    """Minimise a negative log-likelihood of your own.

    Args:
        nll: `nll(params, *args)` gives one number. It may use NumPy, JAX or any other library.
        p0: the starting values, as a dict, an array or an Equinox module. Results keep its form.
        args: further arguments, such as the data. Their numbers and arrays are traced.
        bounds: `{name: (low, high)}` for some parameters, or `(lower, upper)` for all. `None` is no
            limit.
        fixed: the names or indices of the parameters that stay at `p0`.
        max_steps: the most steps that the solver may try.
        starts: a number of further starting points, spread over the bounds, or where there are none
            within a factor of 10 of `p0`. The lowest minimum wins.

    Returns:
        A `Fit`. Its covariance is the inverse Hessian of `nll`, and its deviance is twice `nll`.

    Examples:
        >>> nll = lambda life, times: jnp.sum(jnp.log(life) + times / life)
        >>> best = jaxrig.minimize(nll, 1.0, args=(jnp.array([1.0, 2, 2, 7]),), bounds=(0, None))
        >>> print(f"{best.params:.3f} +- {best.stderr:.3f}")
        3.000 +- 1.500
    """
    start = {"p0": p0, "bounds": bounds, "fixed": fixed, "max_steps": max_steps}
    units.check_parameters(p0, bounds, args)
    given = spec.minimize(nll, args=args, **start)
    return _Procedure.of(starts).fit_one(given)


def minimize_many(
    nll: Callable[..., Array],
    p0: PyTree,
    data: PyTree,
    *,
    args: Sequence[PyTree] = (),
    per_set: Collection[StartPerSet] | StartPerSet = (),
    set_axes: int = 1,
    dim: Hashable | Sequence[Hashable] = None,
    bounds: BoundsLike = None,
    fixed: Names = (),
    max_steps: int = MAX_STEPS,
    starts: int | None = None,
    **options: Unpack[MapOptions],
) -> Fit:
    """Minimise a negative log-likelihood for each of many data sets, in parallel.

    Args:
        nll: `nll(params, data[i], *args)` gives one number for set `i`.
        p0: the starting parameters, as a dict, an array or an Equinox module.
        data: an array with a row for each set, or a pytree of such arrays.
        args: further arguments, shared by all sets.
        per_set: "p0", "bounds" or both, if they have leading axes like `data`.
        set_axes: how many leading axes count the sets, such as 2 for a (row, column, time) cube.
        dim: for an `xarray.DataArray`, the dimension or dimensions that one fit spans.
        bounds: `{name: (low, high)}` for some parameters, or `(lower, upper)` for all. `None` is no
            limit.
        fixed: the names or indices of the parameters that stay at `p0`.
        max_steps: the most steps that the solver may try.
        starts: a number of further starting points, spread over the bounds, or where there are none
            within a factor of 10 of `p0`. The lowest minimum wins.
        **options: those of `jaxrig.map`, such as `progress`, `checkpoint` and `max_memory`.

    Returns:
        A `Fit` as from `minimize`, in which every field has the leading axes of the sets.

    Examples:
        >>> nll = lambda life, times: jnp.sum(jnp.log(life) + times / life)
        >>> fits = jaxrig.minimize_many(nll, 1.0, [[1.0, 5], [4, 6]], bounds=(0, None))
        >>> fits.params.round(6).tolist()
        [3.0, 5.0]
    """
    check_options(options)
    data = trees.with_columns(data, "data", are_rows=True)
    units.check_parameters(p0, bounds, (data, args))
    axes = SetAxes.of(data, set_axes, dim, "data")
    start = {"p0": p0, "bounds": bounds, "fixed": fixed, "max_steps": max_steps}
    sets = spec.minimize_many(nll, axes, data=data, args=args, per_set=per_set, **start)
    return _Procedure.of(starts).fit_sets(sets, axes, options)


class _Procedure(NamedTuple):
    """The steps from a `FitSpec` to a `Fit`. Its fields are copied into the fit's `Metadata`."""

    starts: int = 0
    errors: Errors = "model"
    captions: tuple[str | None, str | None] = None, None

    @classmethod
    def of(cls, starts: Any, errors: Errors = "model", x: Any = None, y: Any = None) -> Self:
        check_choice("errors", errors, Errors)
        count = 0 if starts is None else as_count("starts", starts, least=0)
        if count > multistart.MAX_STARTS:
            raise ValueError(f"starts={count} is more than {multistart.MAX_STARTS:,}. Lower it.")
        return cls(count, errors, (captions.of(x), captions.of(y)))

    def fit_one(self, given: FitSpec) -> Fit:
        batch = Batch.of(given)
        return self.result(self.solve(batch), batch)

    def fit_sets(self, given: FitSpec, axes: SetAxes, options: MapOptions) -> Fit:
        # The result keeps the data, so it must notice later edits to them. Rows in a file get
        # their checksums as the fits read them, and arrays in memory are protected afterwards.
        batch = Batch.of(given, options).protected(edits.is_in_a_file)
        estimate = self.solve(batch)
        stored = batch.with_options().protected(lambda x: isinstance(x, np.ndarray))
        return self.result(estimate, stored, axes)

    def solve(self, batch: AnyBatch) -> Estimate:
        if self.errors == "sandwich":
            sandwich.require_independent_points(batch.shared)
        else:
            fit_warnings.warn_of_fractional_counts(batch)
        return batch.for_each_fit(self._solve_batch)  # type: ignore[no-any-return]

    def result(self, estimate: Estimate, batch: AnyBatch, axes: SetAxes | None = None) -> Fit:
        """Wrap the estimate in a `Fit`, and warn if any fit failed."""
        found = Fit._from_solver(estimate, batch, axes, **self._asdict())
        fit_warnings.warn_of_failures(found)
        return found

    def _solve_batch(self, batch: Batch) -> Estimate:
        """Solve a batch. If the user's function made a single fit fail, raise its error."""
        checked = overruns.checked(batch)
        with black_box.last_error() as errors:
            if self.starts:
                found = multistart.best_of(checked, self.starts)
            else:
                found = solve.estimates(checked)
        is_one = not (batch.shape or jax_internals.is_transforming())
        if is_one and errors and int(found.status) not in (FitStatus.CONVERGED, FitStatus.SINGULAR):
            errors[0].add_note("The fit could not get past this. If it is no bug, set bounds.")
            raise errors[0]
        if is_one and int(found.status) == FitStatus.BAD_START:
            if isinstance(batch.shared, Objective):
                batch.shared.refuse_nans()
            bad_starts.raise_as_the_function_does(batch.shared)
        if self.errors == "sandwich":
            return sandwich.with_errors(batch.with_options(), found)
        return found


def solve_quietly(batch: Batch) -> Fit:
    """Solve one problem, with no warning if that fails."""
    return Fit._from_solver(_Procedure().solve(batch), batch)
