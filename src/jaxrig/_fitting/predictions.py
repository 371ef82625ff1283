"""What a fit says of its curve and of other functions of the parameters, to first order."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import calls, derivatives, functions, many, overruns, signatures
from jaxrig._fitting.data_layout import DataLayout
from jaxrig._fitting.many import Sets, Source
from jaxrig._fitting.parameters import ParameterLayout
from jaxrig._fitting.problems import Estimate
from jaxrig._fitting.regression import Regression
from jaxrig._fitting.solver.linear_algebra import lengths
from jaxrig._inputs import arrays, key_order, labels, trees, units
from jaxrig._parallel import api as parallel
from jaxrig._parallel import frozen, traces
from jaxrig._parallel.frozen import Frozen, without_static_leaves
from jaxrig._parallel.inputs import Array, PyTree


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
        with functions.explained(name), calls.allowing_nans(), traces.nested(True):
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

    def linearise(self, values: Array) -> tuple[jax.Array, jax.Array]:
        """In the real form, with the slopes by the free parameters."""

        def at(free: jax.Array) -> PyTree:
            return self.linearised(self.fn, self.layout.put_free(free, values), self.x)

        free = self.layout.take_free(jnp.asarray(values))
        value, slopes = at(free)
        return value, derivatives.mend(at, free, None, value, slopes, jnp.isfinite(value))

    def spread(self, values: Array, root: Array) -> tuple[jax.Array, jax.Array]:
        """The value and its standard error, by the delta method with a root of the covariance.

        An undetermined parameter counts only where it has an effect.
        """
        value, slopes = self.linearise(values)
        slopes, root = slopes.reshape(len(slopes), -1), jnp.asarray(root)[self.layout.free]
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


def value(quantity: Quantity, values: Array, root: Array, width: Array) -> PyTree:
    return quantity.results.unpack(_curve(quantity, values))


def value_and_error(quantity: Quantity, values: Array, root: Array, width: Array) -> PyTree:
    return tuple(map(quantity.results.unpack, quantity.spread(values, root)))


def band(quantity: Quantity, values: Array, root: Array, width: Array) -> PyTree:
    """`width` is in standard errors."""
    middle, error = quantity.spread(values, root)
    return tuple(quantity.results.unpack(middle + side * width * error) for side in (-1, 1))


def evaluate(
    what: Callable[..., PyTree],
    quantity: Quantity,
    estimate: Estimate,
    width: Any = 1.0,
    own_x: Mapping[str, PyTree] | None = None,
) -> PyTree:
    """`what`, which is one of the three above, for each fit."""
    shape, values = jnp.shape(estimate.status), quantity.layout.ravel(estimate.params)
    each = values, estimate.covariance_root, arrays.library(width).broadcast_to(width, shape)
    if not shape:
        return calls.once(what, quantity, *each)
    with calls.solving():
        items = many.flatten(each, shape), own_x or {}
        return many.unflatten(parallel.map_pytree(_on_row, items, (what, quantity)), shape)


def _on_row(item: Any, what: Callable[..., PyTree], quantity: Quantity) -> PyTree:
    each, own_x = item
    return what(dataclasses.replace(quantity, **own_x), *each)


def of_curve(
    what: Callable[..., PyTree], source: Source, estimate: Estimate, x: PyTree, width: Any = 1.0
) -> PyTree:
    """`evaluate` for the model, at the data's own `x` or at another."""
    problem = many.shared_by(source)
    assert isinstance(problem, Regression)
    if x is None:
        own = source.own if isinstance(source, Sets) else {}
        own_x = {"x": own["x"]} if "x" in own else {}
        return evaluate(what, Quantity.of_model(problem), estimate, width, own_x)
    if not signatures.is_unchanged(source, estimate):
        raise ValueError(
            "For a new x the model is called again, but it no longer gives what it gave in the "
            "fit: a global or an attribute that it reads has changed. Restore that, or fit again."
        )
    units.warn_if_other(x, problem.model.function.x_units)
    labels.check({}, {"x": x})
    if not (isinstance(source, Sets) and "x" in source.own):
        labels.check_columns(x, problem.model.function.x_columns)
    x = trees.map_arrays(functools.partial(arrays.as_numbers, may_be_complex=True), x, "x")
    x = key_order.restore(trees.copied(x), key_order.written(problem.model.examples[1]))
    quantity = Quantity.of(problem.model.function.model, problem.layout, x, "model")
    _refuse_overruns(quantity, estimate)
    return evaluate(what, quantity, estimate, width)


def _refuse_overruns(quantity: Quantity, estimate: Estimate) -> None:
    """At the first fit that has values."""
    values = np.reshape(quantity.layout.ravel(estimate.params), (-1, len(quantity.layout.labels)))
    if overruns.may_look_up(quantity.fn) and len(values):
        point = values[np.argmax(np.isfinite(values).all(axis=1))]
        with calls.solving():
            curve = frozen.freeze(_curve, quantity, point)
        overruns.refuse(
            curve, 1, lambda fn: calls.once_only(Frozen.__call__, fn, quantity, point), "model"
        )


def _curve(quantity: Quantity, values: Array) -> Array:
    return quantity.fn(quantity.layout.unravel(values), quantity.x)


def residuals(problem: Regression, values: Array) -> PyTree:
    return problem.data_layout.unpack(real_residuals(problem, values))


def real_residuals(problem: Regression, values: Array) -> jax.Array:
    """Masked points are NaN."""
    params = problem.layout.unravel(values)
    found = problem.likelihood.at(params).residuals(
        problem.observed, problem.model(params, problem.x)
    )
    return found if problem.weights is None else jnp.where(problem.weights, found, jnp.nan)
