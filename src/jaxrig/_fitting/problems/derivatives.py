"""Automatic differentiation of a user's function, in the best mode that the function allows.

A model's Jacobian takes forward mode if it can, and otherwise reverse mode. An objective's Hessian
takes forward mode over its gradient. A black box supplies its own finite differences.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Var

from jaxrig._compile import routines
from jaxrig._compile.kernel.arrays import Unrolled
from jaxrig._compile.kernel.graph import Graph
from jaxrig._compile.kernel.nests import Nests
from jaxrig._compile.kernel.rules import movement
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.models import black_box
from jaxrig._fitting.solver.state import Bounds
from jaxrig._parallel import frozen
from jaxrig._parallel.frozen import Frozen
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, PyTree

Slopes: TypeAlias = list[jax.Array] | jax.Array
"""A transposed Jacobian: the derivatives of the mean by each free parameter in turn."""
Linearise: TypeAlias = Callable[[jax.Array], tuple[jax.Array, Slopes]]

# Beyond these limits, differentiating by one parameter at a time takes too long to compile.
_MAX_PARAMETERS_APART = 40
_MAX_EQUATIONS_APART = 8000
_BETTER_BATCHED = frozenset(("conv_general_dilated", "dot_general", "fft", "scan", "while"))
_POINTS_AT_ONCE = 32  # in reverse mode


def of_model(model: Frozen, layout: ParameterLayout, x: PyTree) -> Frozen:
    """Return a function of `(model, all parameters, x)` that gives the mean and its `Slopes`."""
    if black_box.of(model):
        return _cached_derivative((_of_black_box,), model, layout.vector_type, x)
    cost, count = model.computation.cost, len(layout.free)
    is_elementwise = not (cost.is_foreign or cost.lapack_work or cost.primitives & _BETTER_BATCHED)
    is_small = count <= _MAX_PARAMETERS_APART and count * cost.num_equations <= _MAX_EQUATIONS_APART
    forward = (
        _forward_by_parameter
        if is_elementwise and is_small and not model.computation.live
        else _forward
    )
    return _cached_derivative((forward, _reverse), model, layout.vector_type, x, layout)


def of_model_slopes(
    linearised: Frozen, model: Frozen, layout: ParameterLayout, x: PyTree
) -> Frozen | None:
    """Return a function that gives the directional derivative of a model's `Slopes`.

    It takes `linearised`, the arguments of that, and a direction. The result is `None` if the model
    has no second derivative, or has a callback that might raise in one.
    """
    if linearised.computation.cost.is_foreign:
        return None
    values = layout.vector_type
    try:
        return _cached_derivative((_slope_changes,), linearised, model, values, x, values)
    except Exception:
        return None


def _slope_changes(
    linearised: Frozen, model: Frozen, values: Array, x: PyTree, step: Array
) -> Array:
    return jax.jvp(lambda v: jnp.asarray(linearised(model, v, x)[1]), (values,), (step,))[1]


def of_objective(nll: Frozen, layout: ParameterLayout, args: PyTree) -> Frozen:
    """Return a function of `(nll, all parameters, args, a basis of the free parameters)`.

    That function gives the value, the gradient, and the Hessian times the basis. The last is `None`
    if `nll` has no second derivative.
    """
    values = layout.vector_type
    basis = jax.ShapeDtypeStruct((len(layout.free),) * 2, values.dtype)
    if black_box.of(nll):
        return _cached_derivative((_of_black_box,), nll, values, args, basis)
    return _cached_derivative(_OBJECTIVE_METHODS, nll, values, args, basis, layout)


def _of_black_box(fn: Frozen, values: Array, args: PyTree, basis: Array = None) -> PyTree:
    box = black_box.of(fn)
    assert box is not None
    if basis is None:
        return box.linearise(values, args)
    return box.differentiate(values, args, None, basis)


def _cached_derivative(methods: Sequence[Callable[..., PyTree]], fn: Frozen, *args: Any) -> Frozen:
    """Return `_first_that_works`, cached with the trace of `fn`, which determines `args`."""
    known, x64 = fn.computation.derived, jax_internals.option("jax_enable_x64")
    if (key := tuple(methods)) not in known:
        found = _first_that_works(methods, fn, *args)
        known[key] = found.captured, found.computation, found.function
    captured, computation, method = known[key]
    return Frozen(captured, computation, (method, (fn, *args), x64))


def _first_that_works(methods: Sequence[Callable[..., PyTree]], *args: Any) -> Frozen:
    """Freeze the first method that JAX can trace, or raise the first method's error."""
    errors = []
    for method in methods:
        try:
            with routines.own_settings():
                found = frozen.freeze(method, *args)
        except Exception as error:  # each library refuses a derivative in its own way
            errors.append(error)
        else:
            # JAX traces the forward derivative of a `custom_vjp`, and refuses only to compile it.
            if "custom_lin" not in found.computation.cost.primitives:
                return found
            errors.append(TypeError("The function has only a reverse derivative."))
    raise errors[0]


def _of_free(
    fn: Callable[[PyTree], Array], values: jax.Array, layout: ParameterLayout
) -> tuple[Callable[[jax.Array], Array], jax.Array]:
    """Return `fn` as a function of the free parameters, and the values of those."""
    if not layout.fixed:
        return lambda free: fn(layout.unravel(free)), values

    def of_free(free: jax.Array) -> Array:
        return fn(layout.unravel(layout.put_free(free, values), values))

    return of_free, layout.take_free(values)


def _forward_by_parameter(
    model: Frozen, values: jax.Array, x: PyTree, layout: ParameterLayout
) -> PyTree:
    """Differentiate by each parameter apart, skipping the operations that it does not reach."""
    jaxpr, places = _with_scalar_parameters(model, layout)

    def mean(scalars: list[jax.Array]) -> jax.Array:
        params = jax.tree.map(
            lambda leaf: jnp.array([scalars[i] for i in leaf.flat]).reshape(leaf.shape),
            layout.numbered,
        )
        return model.evaluate(jaxpr, params, x, [scalars[i] for i in places])  # type: ignore[no-any-return]

    scalars, one = list(values), np.ones((), values.dtype)
    value, linear = jax.linearize(mean, scalars)

    def slope(place: int) -> Array:
        """Return one column. The inner `jvp` makes the other tangents symbolic zeros."""
        zeros = [0 * one] * len(scalars)
        before, restricted = zeros[:place], zeros[place + 1 :]
        return jax.jvp(lambda t: linear([*before, t, *restricted]), (one,), (one,))[1]

    return value, list(map(slope, layout.free))


def _with_scalar_parameters(model: Frozen, layout: ParameterLayout) -> tuple[Jaxpr, list[int]]:
    """Return the model's jaxpr with a further input for each `p[i]` that it reads, and each `i`.

    Otherwise all that reads an element of a vector would seem to depend on the whole vector.
    """
    jaxpr = model.computation.jaxpr
    nests = Nests(Graph(), is_serial=False, has_buffers=False)
    leaves = [
        Unrolled.of_constant(nests.graph, np.asarray(x)) for x in jax.tree.leaves(layout.numbered)
    ]
    known: dict[Any, Any] = dict(zip(jaxpr.invars[len(model.captured) :], leaves, strict=False))
    picked: dict[Var, int] = {}
    eqns = []
    for eqn in jaxpr.eqns:
        move = movement.RULES.get(eqn.primitive.name) if eqn.invars else None
        if move and all(isinstance(x, Var) and x in known for x in eqn.invars):
            results = move(nests, eqn, *(known[x] for x in eqn.invars))
            known.update(zip(eqn.outvars, results, strict=True))
            if not any(y.shape for y in results):
                picked.update(zip(eqn.outvars, (int(y.scalar.known) for y in results), strict=True))
                continue
        eqns.append(eqn)
    return jaxpr.replace(invars=[*jaxpr.invars, *picked], eqns=eqns), list(picked.values())


def _forward(model: Frozen, values: jax.Array, x: PyTree, layout: ParameterLayout) -> PyTree:
    mean, free = _of_free(lambda params: model(params, x), values, layout)
    along = functools.partial(jax.jvp, mean, (free,))
    return jax.vmap(along, out_axes=(None, 0))((jnp.eye(len(free), dtype=free.dtype),))


def _reverse(model: Frozen, values: jax.Array, x: PyTree, layout: ParameterLayout) -> PyTree:
    """Differentiate in reverse mode. Each point takes a backward pass, so few go at once."""
    mean, pull_back = jax.vjp(*_of_free(lambda params: model(params, x), values, layout))
    places = jnp.arange(mean.size).reshape(mean.shape)

    def gradient(place: jax.Array) -> Array:
        return pull_back((places == place).astype(mean.dtype))[0]

    if model.computation.cost.is_foreign:
        rows = lax.map(gradient, places.ravel())
    else:
        count = math.ceil(mean.size / _POINTS_AT_ONCE)
        batches = jnp.arange(count * math.ceil(mean.size / count)).reshape(count, -1)
        rows = lax.map(jax.vmap(gradient), batches).reshape(batches.size, -1)[: mean.size]
    return mean, rows.T.reshape(-1, *mean.shape)


def _value_and_forward_gradient(fn: Callable[[jax.Array], jax.Array]) -> Callable[..., PyTree]:
    return lambda free: jax.jacfwd(lambda free: (fn(free),) * 2, has_aux=True)(free)[::-1]


def _objective(
    differentiate: Callable[..., Any],
    has_hessian: bool,
    nll: Frozen,
    values: jax.Array,
    args: PyTree,
    basis: jax.Array,
    layout: ParameterLayout,
) -> PyTree:
    """Return the value and the gradient, with forward-mode products of the Hessian if wanted."""
    fn, free = _of_free(lambda params: nll(params, *args), values, layout)
    if not has_hessian:
        return *differentiate(fn)(free), None

    def along(direction: jax.Array) -> PyTree:
        first, (_, change) = jax.jvp(differentiate(fn), (free,), (direction,))
        return first, change

    first, product = jax.vmap(along, 1, (None, 1))(basis)
    return *first, product


_OBJECTIVE_METHODS = tuple(
    functools.partial(_objective, differentiate, has_hessian)
    for differentiate in (jax.value_and_grad, _value_and_forward_gradient)
    for has_hessian in (True, False)
)


def replace_nan_slopes(
    linearise: Linearise,
    free: jax.Array,
    bounds: Bounds,
    mean: jax.Array,
    slopes: Slopes,
    mask: Array,
) -> jax.Array:
    """Put a finite difference in place of each slope that is NaN where the mean is finite.

    The chain rule gives 0 times infinity for `sqrt(D * t)` at `t = 0`, where the slope is just 0.
    An overflow gives infinity in the flat tail of `1 / (1 + exp(t))`, which is replaced too.
    """
    slopes, eps = jnp.asarray(slopes), jnp.finfo(free.dtype).eps
    steps = eps**0.5 * jnp.where(free == 0, 1, jnp.abs(free))
    if bounds is not None:
        steps = jnp.where(free + steps > bounds[1], -steps, steps)

    def replace_next(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        slopes, is_pending = state
        k = jnp.argmax(is_pending)
        is_moved = jnp.arange(len(free)) == k
        change = linearise(jnp.where(is_moved, free + steps, free))[0] - mean
        slope = jnp.where(jnp.abs(change) <= 4 * eps * jnp.abs(mean), 0, change / steps[k])
        is_level = jnp.abs(change) <= eps * jnp.max(jnp.abs(mean), where=mask, initial=0)
        slope = jnp.where(
            jnp.isnan(slopes[k]) | (jnp.isinf(slopes[k]) & is_level), slope, slopes[k]
        )
        return lax.dynamic_update_index_in_dim(slopes, slope, k, 0), is_pending & ~is_moved

    is_pending = jnp.any((~jnp.isfinite(slopes) & mask).reshape(len(free), -1), axis=1)
    is_pending &= jnp.all(jnp.isfinite(mean), where=mask)
    return lax.while_loop(lambda state: state[1].any(), replace_next, (slopes, is_pending))[0]
