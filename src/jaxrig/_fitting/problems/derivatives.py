"""The derivatives of a user's function, by the best means that it allows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Var

from jaxrig import _jax_internals
from jaxrig._compile import routines
from jaxrig._compile.kernel import moves
from jaxrig._compile.kernel.arrays import Unrolled
from jaxrig._compile.kernel.graph import Graph
from jaxrig._compile.kernel.nests import Nests
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.models import black_box
from jaxrig._fitting.solver.search import Bounds, room_along
from jaxrig._parallel import frozen
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import Array, PyTree

Slopes: TypeAlias = list[jax.Array] | jax.Array
"""Of the mean, by each free parameter in turn."""
Linearise: TypeAlias = Callable[[jax.Array], tuple[jax.Array, Slopes]]

# Beyond these, differentiating by one parameter at a time takes too long to compile.
_MOST_SINGLY = 40
_MOST_EQUATIONS_SINGLY = 8000
_BETTER_BATCHED = frozenset(("conv_general_dilated", "dot_general", "fft", "scan", "while"))
_POINTS_AT_ONCE = 32

_DIFFERENCE_STEP = 1e-3  # in standard errors
_MOST_TUNINGS = 8


def of_model(model: Frozen, layout: ParameterLayout, x: PyTree) -> Frozen:
    """A function of `model`, the vector of all parameters and `x`, to the mean and its `Slopes`."""
    if black_box.of(model):
        return _first_that_works((_of_black_box,), model, layout.vector_type, x)
    cost, count = model.computation.cost, len(layout.free)
    is_elementwise = not (cost.is_foreign or cost.lapack_work or cost.primitives & _BETTER_BATCHED)
    is_small = count <= _MOST_SINGLY and count * cost.num_equations <= _MOST_EQUATIONS_SINGLY
    forward = _singly if is_elementwise and is_small and not model.computation.live else _forward
    return _first_that_works((forward, _backward), model, layout.vector_type, x, layout)


def of_slopes(
    linearised: Frozen, model: Frozen, layout: ParameterLayout, x: PyTree
) -> Frozen | None:
    """A function of `linearised`, its arguments and a step, to the change of the slopes along it.

    `None` if the model has no second derivative, or might raise in one.
    """
    if linearised.computation.cost.is_foreign:
        return None
    values = layout.vector_type
    try:
        return _first_that_works((_bends,), linearised, model, values, x, values)
    except Exception:
        return None


def _bends(linearised: Frozen, model: Frozen, values: Array, x: PyTree, step: Array) -> Array:
    return jax.jvp(lambda v: jnp.asarray(linearised(model, v, x)[1]), (values,), (step,))[1]


def of_objective(nll: Frozen, layout: ParameterLayout, args: PyTree) -> Frozen:
    """A function of `nll`, all parameters, `args` and a basis of the free parameters.

    It gives the value, the gradient, and the Hessian times the basis or `None`.
    """
    values = layout.vector_type
    basis = jax.ShapeDtypeStruct((len(layout.free),) * 2, values.dtype)
    if black_box.of(nll):
        return _first_that_works((_of_black_box,), nll, values, args, basis)
    return _first_that_works(_OBJECTIVE_METHODS, nll, values, args, basis, layout)


def _of_black_box(fn: Frozen, values: Array, args: PyTree, basis: Array = None) -> PyTree:
    box = black_box.of(fn)
    assert box is not None
    if basis is None:
        return box.linearise(values, args)
    return box.differentiate(values, args, None, basis)


def _first_that_works(methods: Sequence[Callable[..., PyTree]], fn: Frozen, *args: Any) -> Frozen:
    """The other arguments follow from `fn`, so its derivative is kept with its trace."""
    known, x64 = fn.computation.derived, _jax_internals.option("jax_enable_x64")
    if (key := tuple(methods)) not in known:
        found = _freeze_first(methods, fn, *args)
        known[key] = found.captured, found.computation, found.function
    captured, computation, method = known[key]
    return Frozen(captured, computation, (method, (fn, *args), x64))


def _freeze_first(methods: Sequence[Callable[..., PyTree]], *args: Any) -> Frozen:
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
    """`fn` as a function of the free parameters, and their values."""
    if not layout.fixed:
        return lambda free: fn(layout.unravel(free)), values

    def of_free(free: jax.Array) -> Array:
        return fn(layout.unravel(layout.put_free(free, values), values))

    return of_free, layout.take_free(values)


def _singly(model: Frozen, values: jax.Array, x: PyTree, layout: ParameterLayout) -> PyTree:
    """Each derivative then skips the operations that its parameter does not touch."""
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
        """Only JAX's own zeros, as for what it does not differentiate by, are skipped."""
        zeros = [0 * one] * len(scalars)
        before, after = zeros[:place], zeros[place + 1 :]
        return jax.jvp(lambda t: linear([*before, t, *after]), (one,), (one,))[1]

    return value, list(map(slope, layout.free))


def _with_scalar_parameters(model: Frozen, layout: ParameterLayout) -> tuple[Jaxpr, list[int]]:
    """Its jaxpr with a further input for each `p[i]` that it reads, and their places."""
    jaxpr = model.computation.jaxpr
    nests = Nests(Graph(), is_serial=False, has_buffers=False)
    leaves = [
        Unrolled.of_constant(nests.graph, np.asarray(x)) for x in jax.tree.leaves(layout.numbered)
    ]
    known: dict[Any, Any] = dict(zip(jaxpr.invars[len(model.captured) :], leaves, strict=False))
    picked: dict[Var, int] = {}
    eqns = []
    for eqn in jaxpr.eqns:
        move = moves.RULES.get(eqn.primitive.name) if eqn.invars else None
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


def _backward(model: Frozen, values: jax.Array, x: PyTree, layout: ParameterLayout) -> PyTree:
    """It takes a backward pass for each point, so only a few go at once."""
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


def mend(
    linearise: Linearise,
    free: jax.Array,
    bounds: Bounds,
    mean: jax.Array,
    slopes: Slopes,
    counts: Array,
) -> jax.Array:
    """Put a finite difference in place of each slope that is NaN where the mean is finite.

    The chain rule gives 0 times infinity for `sqrt(D * t)` at `t = 0`, where the slope is just 0.
    An overflow gives infinity in the flat tail of `1 / (1 + exp(t))`, which is mended too.
    """
    slopes, eps = jnp.asarray(slopes), jnp.finfo(free.dtype).eps
    steps = eps**0.5 * jnp.where(free == 0, 1, jnp.abs(free))
    if bounds is not None:
        steps = jnp.where(free + steps > bounds[1], -steps, steps)

    def replace_next(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        slopes, is_due = state
        k = jnp.argmax(is_due)
        is_moved = jnp.arange(len(free)) == k
        change = linearise(jnp.where(is_moved, free + steps, free))[0] - mean
        slope = jnp.where(jnp.abs(change) <= 4 * eps * jnp.abs(mean), 0, change / steps[k])
        is_level = jnp.abs(change) <= eps * jnp.max(jnp.abs(mean), where=counts, initial=0)
        slope = jnp.where(
            jnp.isnan(slopes[k]) | (jnp.isinf(slopes[k]) & is_level), slope, slopes[k]
        )
        return lax.dynamic_update_index_in_dim(slopes, slope, k, 0), is_due & ~is_moved

    is_due = jnp.any((~jnp.isfinite(slopes) & counts).reshape(len(free), -1), axis=1)
    is_due &= jnp.all(jnp.isfinite(mean), where=counts)
    return lax.while_loop(lambda state: state[1].any(), replace_next, (slopes, is_due))[0]


def hessian_by_differences(
    gradient: Callable[[jax.Array], jax.Array],
    free: jax.Array,
    basis: jax.Array,
    bounds: Bounds,
    unit: jax.Array,
) -> jax.Array:
    """The Hessian times a basis. Each step is tuned to a small share of a standard error."""
    eps, (lower, upper) = jnp.finfo(free.dtype).eps, bounds or (None, None)

    def column(direction: jax.Array) -> jax.Array:
        def measure(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            _, step, _, tunings = state
            moves = jnp.clip(step * np.array([-1, 1]), *room_along(free, direction, bounds))
            ends = jnp.clip(free + jnp.outer(moves, direction), lower, upper)
            span = (ends[1, k] - ends[0, k]) / direction[k]
            found = jnp.diff(lax.map(gradient, ends), axis=0)[0] / jnp.where(span > 0, span, 1)
            factor = _DIFFERENCE_STEP * jnp.sqrt(unit / jnp.abs(jnp.sum(found * direction))) / step
            factor = jnp.where(jnp.isfinite(found).all(), jnp.clip(factor, 1e-3, 1e3), 1e-2)
            is_tuned = (factor > 0.1) & (factor < 10)
            return found, jnp.maximum(step * factor, 16 * eps * size), is_tuned, tunings + 1

        # The parameter that the step changes most, for its size, shows its length best.
        sizes = jnp.where(direction != 0, jnp.abs(free / direction), jnp.inf)
        size, k = sizes.min(), sizes.argmin()
        step = jnp.where(size == 0, 1, size) * eps**0.33
        first: tuple[jax.Array, ...] = jnp.zeros_like(free), step, jnp.bool_(False), jnp.int32(0)
        return lax.while_loop(lambda s: ~s[2] & (s[3] < _MOST_TUNINGS), measure, first)[0]

    return lax.map(column, basis.T).T  # type: ignore[no-any-return]
