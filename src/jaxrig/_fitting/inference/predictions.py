"""What a fit says of its curve and of other functions of the parameters, to first order."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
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
from jaxrig._fitting.problems import derivatives
from jaxrig._fitting.problems.batch import Batch, flatten, unflatten
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.linear_algebra import lengths
from jaxrig._fitting.storage import signatures
from jaxrig._inputs import arrays, key_order, labels, trees, units
from jaxrig._jaxpr import untraceable
from jaxrig._parallel import api as parallel
from jaxrig._parallel import frozen, overruns, traces
from jaxrig._parallel.frozen import Frozen, without_static_leaves
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._results import settings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantity:
    """A function of the parameters and `x`. Its methods take a vector of every parameter."""

    layout: ParameterLayout = dataclasses.field(metadata={"static": True})
    results: DataLayout = dataclasses.field(metadata={"static": True})
    fn: Frozen
    """It gives the real form of its results."""
    linearised: Frozen
    x: PyTree

    @classmethod
    def of_model(cls, problem: Regression) -> Self:
        return cls(
            problem.layout, problem.data_layout, problem.model, problem.linearised, problem.x
        )

    @classmethod
    def of(cls, fn: Callable[..., PyTree], layout: ParameterLayout, x: PyTree, name: str) -> Self:
        """Of `fn(params, x)`."""
        with untraceable.explained(name), settings.allowing_nans(), traces.nested(True):
            floats = functools.partial(_floats, fn, layout, name)
            raw = frozen.freeze(floats, layout.types, x)
            types = jax.eval_shape(raw.__call__, layout.types, without_static_leaves(x))
            results = DataLayout.of(key_order.restore(types, raw.computation.order))
            packed = frozen.freeze(functools.partial(_packed, results, floats), layout.types, x)
            x = without_static_leaves(x)
            return cls(layout, results, packed, derivatives.of_model(packed, layout, x), x)

    @classmethod
    def of_params(cls, fn: Callable[[PyTree], PyTree], layout: ParameterLayout) -> Self:
        functions.check_callable(fn, "fn")
        return cls.of(functools.partial(_of_params, fn), layout, None, "fn")

    def value(self, values: Array) -> jax.Array:
        """In the real form."""
        return self.fn(self.layout.unravel(values), self.x)  # type: ignore[no-any-return]

    def linearise(self, values: Array, mends: bool = True) -> tuple[jax.Array, jax.Array]:
        """In the real form, with the slopes by the free parameters."""

        def at(free: jax.Array) -> PyTree:
            return self.linearised(self.fn, self.layout.put_free(free, values), self.x)

        free = self.layout.take_free(jnp.asarray(values))
        value, slopes = at(free)
        if not mends:
            return value, jnp.asarray(slopes)
        return value, derivatives.mend(at, free, None, value, slopes, jnp.isfinite(value))

    def spread(self, run: Runner, values: Array, root: Array) -> tuple[Array, Array]:
        """The value and its standard error, by the delta method with a root of the covariance."""
        return run.with_fallback(Quantity._unmended, Quantity._spread, self, values, root)

    def _unmended(self, values: Array, root: Array) -> tuple[tuple[Array, Array], Array]:
        value, error = self._spread(values, root, mends=False)
        return (value, error), jnp.any(jnp.isfinite(value) & ~jnp.isfinite(error))

    def _spread(self, values: Array, root: Array, mends: bool = True) -> tuple[Array, Array]:
        """An undetermined parameter counts only where it has an effect."""
        value, slopes = self.linearise(values, mends)
        slopes, root = slopes.reshape(len(slopes), -1), self.layout.take_free(jnp.asarray(root).T).T
        is_open = jnp.isinf(root).any(axis=1, keepdims=True)
        error = lengths(jnp.matmul(jnp.where(is_open, 0, root).T, slopes, precision="highest"))
        error = jnp.where((is_open & (slopes != 0)).any(axis=0), jnp.inf, error)
        return value, error.reshape(value.shape)


def _of_params(fn: Callable[[PyTree], PyTree], params: PyTree, x: None) -> PyTree:
    return fn(params)


def _packed(results: DataLayout, fn: Callable[..., PyTree], *args: PyTree) -> Array:
    return results.pack(fn(*args))


def _floats(fn: Any, layout: ParameterLayout, name: str, params: PyTree, x: PyTree) -> PyTree:
    found = functions.call_model(fn, layout, params, x)
    if name == "model" and not isinstance(found, Mapping):
        found = jnp.asarray(found)
    if not jax.tree.leaves(found):
        raise ValueError(f"{name} returned {found!r}. It must return numbers.")
    return key_order.map_leaves(
        lambda y: jnp.asarray(y, complex if jnp.iscomplexobj(y) else float), found
    )


def curve(batch: Batch, estimate: Estimate, x: PyTree) -> PyTree:
    """The model's values for each fit, at the data's own `x` or at another."""
    quantity, own_x = _model_at(batch, estimate, x)
    return quantity.results.unpack(_for_each_fit(_value, quantity, estimate, own_x))


def band(batch: Batch, estimate: Estimate, x: PyTree, width: Array) -> tuple[PyTree, PyTree]:
    """The edges that lie `width` standard errors from each fit's `curve`."""
    quantity, own_x = _model_at(batch, estimate, x)
    middle, error = _for_each_fit(Quantity.spread, quantity, estimate, own_x)
    with np.errstate(all="ignore"):
        half = (np.asarray(width, error.dtype).T * error.T).T
        return quantity.results.unpack(middle - half), quantity.results.unpack(middle + half)


def derived(quantity: Quantity, estimate: Estimate) -> tuple[PyTree, PyTree]:
    """The value and the standard error of a function of the parameters alone, for each fit."""
    value, error = _for_each_fit(Quantity.spread, quantity, estimate, {})
    return quantity.results.unpack(value), quantity.results.unpack(error)


def _value(quantity: Quantity, run: Runner, values: Array, root: Array) -> Array:
    return run(Quantity.value, quantity, values)


def _for_each_fit(
    method: Callable[..., PyTree], quantity: Quantity, estimate: Estimate, own_x: Fields
) -> PyTree:
    """`method(quantity, runner, values, covariance_root)`, as NumPy's arrays if it is concrete."""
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


def _model_at(batch: Batch, estimate: Estimate, x: PyTree) -> tuple[Quantity, Fields]:
    """The model as a quantity, and the `x` of each set if that is what it takes."""
    problem = batch.shared
    assert isinstance(problem, Regression)
    if x is None:
        return Quantity.of_model(problem), {k: v for k, v in batch.own.items() if k == "x"}
    if not signatures.is_unchanged(batch, estimate):
        raise ValueError(
            "For a new x the model is called again, but it no longer gives what it gave in the "
            "fit: a global or an attribute that it reads has changed. Restore that, or fit again."
        )
    units.warn_if_other(x, problem.model.function.x_units)
    labels.check({}, {"x": x})
    if "x" not in batch.own:
        labels.check_columns(x, problem.model.function.x_columns)
    x = trees.map_arrays(functools.partial(arrays.as_numbers, may_be_complex=True), x, "x")
    x = key_order.restore(trees.copied(x), key_order.written(problem.model.examples[1]))
    quantity = Quantity.of(problem.model.function.model, problem.layout, x, "model")
    _refuse_overruns(quantity, estimate)
    return quantity, {}


def _refuse_overruns(quantity: Quantity, estimate: Estimate) -> None:
    """At the first fit that has values."""
    values = np.reshape(quantity.layout.ravel(estimate.params), (-1, len(quantity.layout.labels)))
    if overruns.may_look_up(quantity.fn) and len(values):
        point = values[np.argmax(np.isfinite(values).all(axis=1))]
        with routines.own_settings():
            whole = frozen.freeze(Quantity.value, quantity, point)
        overruns.refuse(
            whole, 1, lambda fn: runners.call_once(Frozen.__call__, fn, quantity, point), "model"
        )


def residuals(batch: Batch, estimate: Estimate) -> PyTree:
    problem = batch.shared
    assert isinstance(problem, Regression)
    found = batch.map(real_residuals, (problem.layout.ravel(estimate.params),))
    return problem.data_layout.unpack(np.asarray(found))


def real_residuals(problem: Regression, values: Array) -> jax.Array:
    """Masked points are NaN."""
    params = problem.layout.unravel(values)
    found = problem.likelihood.at(params).residuals(
        problem.observed, problem.model(params, problem.x)
    )
    return found if problem.weights is None else jnp.where(problem.weights, found, jnp.nan)
