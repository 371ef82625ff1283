"""Predictions, residuals and derived quantities, with errors by the delta method.

If `J` is the Jacobian of a quantity and `L L'` the covariance of the parameters, the quantity's
standard error is the norm of its row of `J L`. Using the root `L` keeps the digits that `J L L' J'`
would lose where parameters are almost collinear.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import routines, runners
from jaxrig._compile.runners import Runner
from jaxrig._fitting.inputs import functions
from jaxrig._fitting.inputs.data_layout import DataLayout
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.inputs.spec import Fields
from jaxrig._fitting.models import black_box, freezing
from jaxrig._fitting.models.functions import Floats
from jaxrig._fitting.models.host_check import Example
from jaxrig._fitting.problems import derivatives
from jaxrig._fitting.problems.batch import Batch, flatten, unflatten
from jaxrig._fitting.problems.groups import AnyBatch
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.linear_algebra import column_norms
from jaxrig._fitting.storage import signatures
from jaxrig._inputs import arrays, key_order, labels, trees, units
from jaxrig._parallel import api as parallel
from jaxrig._parallel import frozen, overruns, traces
from jaxrig._parallel.frozen import Frozen, without_static_leaves
from jaxrig._results import settings
from jaxrig._support.type_aliases import Array, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantity:
    """A function of the parameters and `x`, with its Jacobian.

    Its methods take the vector of all parameters, and give values in the real form of `results`.
    """

    layout: ParameterLayout = dataclasses.field(metadata={"static": True})
    results: DataLayout = dataclasses.field(metadata={"static": True})
    fn: Frozen
    linearised: Frozen
    x: PyTree

    @classmethod
    def of_model(cls, problem: Regression) -> Self:
        """Return the problem's model at the data's own `x`."""
        return cls(
            problem.layout, problem.data_layout, problem.model, problem.linearised, problem.x
        )

    @classmethod
    def of(cls, function: Floats, x: PyTree, values: Array, bounds: Any = None) -> Self:
        """Trace `function(params, x)`, which must work at the best `values` of one fit or many."""
        layout = function.layout

        def examples() -> list[Example]:
            return [Example(_first_finite(values), (x,))]

        with settings.allowing_nans(), traces.nested(True):
            fn = freezing.freeze(function, (x,), examples, bounds)
            if box := black_box.of(fn):
                results = box.results
            else:
                results = DataLayout.of(fn.result_types)
                packed = functools.partial(_packed, results, fn.function)
                fn = frozen.freeze(packed, layout.types, x)
            x = without_static_leaves(x)
            return cls(layout, results, fn, derivatives.of_model(fn, layout, x), x)

    @classmethod
    def of_params(
        cls, fn: Callable[[PyTree], PyTree], layout: ParameterLayout, values: Array
    ) -> Self:
        """Trace a user's function of the parameters alone."""
        functions.check_callable(fn, "fn")
        return cls.of(Floats(functools.partial(_call_without_x, fn), layout, "fn"), None, values)

    def value(self, values: Array) -> jax.Array:
        return self.fn(self.layout.unravel(values), self.x)  # type: ignore[no-any-return]

    def linearise(self, values: Array, repairs: bool = True) -> tuple[jax.Array, jax.Array]:
        """Return the value, and its derivatives by the free parameters.

        With `repairs`, finite differences replace the derivatives that are NaN at a finite value.
        """

        def at(free: jax.Array) -> PyTree:
            return self.linearised(self.fn, self.layout.put_free(free, values), self.x)

        free = self.layout.take_free(jnp.asarray(values))
        value, slopes = at(free)
        if not repairs:
            return value, jnp.asarray(slopes)
        return value, derivatives.replace_nan_slopes(
            at, free, None, value, slopes, jnp.isfinite(value)
        )

    def value_and_error(self, run: Runner, values: Array, root: Array) -> tuple[Array, Array]:
        """Return the value and its standard error, given a root of the covariance."""
        return run.with_fallback(
            Quantity._without_repair, Quantity._delta_method, self, values, root
        )

    def _without_repair(self, values: Array, root: Array) -> tuple[tuple[Array, Array], Array]:
        """Return the value and error from the raw derivatives, and whether any needs repair."""
        value, error = self._delta_method(values, root, repairs=False)
        return (value, error), jnp.any(jnp.isfinite(value) & ~jnp.isfinite(error))

    def _delta_method(
        self, values: Array, root: Array, repairs: bool = True
    ) -> tuple[Array, Array]:
        """Propagate the errors. An undetermined parameter counts only where it has an effect."""
        value, slopes = self.linearise(values, repairs)
        slopes, root = slopes.reshape(len(slopes), -1), self.layout.take_free(jnp.asarray(root).T).T
        is_undetermined = jnp.isinf(root).any(axis=1, keepdims=True)
        error = column_norms(
            jnp.matmul(jnp.where(is_undetermined, 0, root).T, slopes, precision="highest")
        )
        error = jnp.where((is_undetermined & (slopes != 0)).any(axis=0), jnp.inf, error)
        return value, error.reshape(value.shape)


def _call_without_x(fn: Callable[[PyTree], PyTree], params: PyTree, x: None) -> PyTree:
    return fn(params)


def _packed(results: DataLayout, fn: Callable[..., PyTree], *args: PyTree) -> Array:
    return results.pack(fn(*args))


def _first_finite(values: Array) -> Array:
    """Return the parameters of the first fit in which all are finite, as an example for tracing."""
    if not len(values := values.reshape(-1, values.shape[-1])):
        return np.ones(values.shape[-1])
    return values[0 if arrays.is_traced(values) else np.argmax(np.isfinite(values).all(axis=1))]


def curve(batch: AnyBatch, estimate: Estimate, x: PyTree) -> PyTree:
    """Return the model's values for each fit, at `x` or else at the data's own `x`."""

    def at(quantity: Quantity, own_x: Fields, estimate: Estimate) -> PyTree:
        return quantity.results.unpack(_for_each_fit(_value, quantity, estimate, own_x))

    return _apply_to_model(at, batch, x, estimate)


def band(batch: AnyBatch, estimate: Estimate, x: PyTree, width: Array) -> PyTree:
    """Return the edges that lie `width` standard errors from each fit's `curve`."""

    def at(quantity: Quantity, own_x: Fields, estimate: Estimate, width: Array) -> PyTree:
        middle, error = _for_each_fit(Quantity.value_and_error, quantity, estimate, own_x)
        with np.errstate(all="ignore"):
            half = (np.asarray(width, error.dtype).T * error.T).T
            return quantity.results.unpack(middle - half), quantity.results.unpack(middle + half)

    return _apply_to_model(at, batch, x, estimate, np.broadcast_to(width, batch.shape))


def _apply_to_model(fn: Any, batch: AnyBatch, x: PyTree, estimate: Estimate, *more: Array) -> Any:
    """Call `fn(quantity, own_x, estimate, *more)`, where the quantity is the model at `x`.

    If `x` is `None` and the sets have their own `x`, that is in `own_x`.
    """

    def at_data(batch: Batch, *each: PyTree) -> PyTree:
        assert isinstance(batch.shared, Regression)
        own_x = {name: x for name, x in batch.own.items() if name == "x"}
        return fn(Quantity.of_model(batch.shared), own_x, *each)

    if x is None:
        return batch.for_each_point(at_data, estimate, *more)
    return fn(model_at(batch, estimate, x), {}, estimate, *more)


def derived(quantity: Quantity, estimate: Estimate) -> tuple[PyTree, PyTree]:
    """Return the value and standard error of a function of the parameters, for each fit."""
    value, error = _for_each_fit(Quantity.value_and_error, quantity, estimate, {})
    return quantity.results.unpack(value), quantity.results.unpack(error)


def _value(quantity: Quantity, run: Runner, values: Array, root: Array) -> Array:
    return run(Quantity.value, quantity, values)


def _for_each_fit(
    method: Callable[..., PyTree], quantity: Quantity, estimate: Estimate, own_x: Fields
) -> PyTree:
    """Return `method(quantity, runner, values, covariance_root)` for each fit."""
    shape = np.shape(estimate.status)
    each = quantity.layout.ravel(estimate.params), estimate.covariance_root
    if not shape:
        return runners.run_once(functools.partial(method, quantity), *each)
    with routines.own_settings():
        found = parallel.map_pytree(_on_row, (flatten(each, shape), own_x), (method, quantity))
    return unflatten(jax.tree.map(arrays.library(found).asarray, found), shape)


def _on_row(item: Any, method: Callable[..., PyTree], quantity: Quantity) -> PyTree:
    each, own_x = item
    return method(dataclasses.replace(quantity, **own_x), runners.TRACED, *each)


def model_at(batch: AnyBatch, estimate: Estimate, x: PyTree) -> Quantity:
    """Trace the model at a new `x`, after checking that it is still the model that was fitted."""
    problem = batch.shared
    assert isinstance(problem, Regression)
    if not signatures.is_unchanged(batch, estimate):
        raise ValueError(
            "For a new x the model is called again, but it no longer gives what it gave in the "
            "fit: a global or an attribute that it reads has changed. Restore that, or fit again."
        )
    mean = freezing.as_given(problem.model)
    x = units.converted(x, mean.x_units)
    labels.check({}, {"x": x})
    if "x" not in batch.own:
        labels.check_columns(x, mean.x_columns)
    x = trees.map_arrays(functools.partial(arrays.as_numbers, may_be_complex=True), x, "x")
    x = key_order.restore(trees.copied(x), key_order.written(problem.model.examples[1]))
    values, bounds = problem.layout.ravel(estimate.params), batch.own.get("bounds", problem.bounds)
    quantity = Quantity.of(Floats(mean.fn, problem.layout, "model"), x, values, bounds)
    _refuse_overruns(quantity, values)
    return quantity


def _refuse_overruns(quantity: Quantity, values: Array) -> None:
    """Raise if the model indexes an array out of range at the new `x`, which JAX would clamp."""
    if overruns.may_look_up(quantity.fn) and values.size:
        point = _first_finite(values)
        with routines.own_settings():
            whole = frozen.freeze(Quantity.value, quantity, point)
        overruns.refuse(
            whole, 1, lambda fn: runners.call_once(Frozen.__call__, fn, quantity, point), "model"
        )


def residuals(batch: Batch, estimate: Estimate) -> PyTree:
    """Return each fit's residuals, in the form of `y`."""
    problem = batch.shared
    assert isinstance(problem, Regression)
    found = batch.map(real_residuals, (problem.layout.ravel(estimate.params),))
    return problem.data_layout.unpack(np.asarray(found))


def real_residuals(problem: Regression, values: Array) -> jax.Array:
    """Return one fit's residuals in the real form of its data, with NaN at masked points."""
    params = problem.layout.unravel(values)
    found = problem.likelihood.at(params).residuals(
        problem.observed, problem.model(params, problem.x)
    )
    return found if problem.weights is None else jnp.where(problem.weights, found, jnp.nan)
