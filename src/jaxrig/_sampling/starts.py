"""Where a chain starts, from `init` or at random, and why one cannot."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro import handlers
from numpyro.infer import hmc_util, init_to_value
from numpyro.infer.util import initialize_model, potential_energy

from jaxrig._errors import did_you_mean
from jaxrig._nans import api as nans
from jaxrig._nans.report import NanReport
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling import models
from jaxrig._sampling.arguments import Call, Sampler

# The kernel splits the chain's key, which amounts to folding in small numbers.
_INIT_STREAM = 2**32 - 1

_RADIUS, _TRIES = 2, 100  # those of NumPyro's `init_to_uniform`
_CANDIDATES = 24
_FAR_BETTER = 50  # in potential. Within it the starts stay spread out, for R-hat's sake
_CLIFF = 1e6  # a fall in potential that NUTS cannot integrate to within its limit of 1,000
_MOST_EVALUATIONS = 300


def choose(sampler: Sampler, call: Call, key: Array, place: tuple[Array, ...]) -> PyTree:
    """The unconstrained position of the chain at this place in `init_axes`."""
    key, strategy = jax.random.fold_in(key, np.uint32(_INIT_STREAM)), sampler.init
    if isinstance(strategy, dict):
        shapes = {
            name: jnp.shape(site["value"])
            for name, site in models.trace_anywhere(call, key).items()
            if models.is_latent(site) and not site["fn"].is_discrete
        }
        values = {
            site: _row(site, value, shapes, place, sampler.settings.init_axes)
            for site, value in strategy.items()
        }
        strategy = init_to_value(values=values)
    return initialize_model(
        key,
        call.model,
        init_strategy=strategy,
        model_args=call.args,
        model_kwargs=call.kwargs,
        validate_grad=False,  # the kernel knows how to differentiate the model, or has no need to
    ).param_info.z


def _row(
    site: str,
    value: Array,
    shapes: dict[str, tuple[int, ...]],
    place: tuple[Array, ...],
    axes: tuple[int, ...],
) -> Array:
    if site not in shapes:
        raise ValueError(
            f"init names {site!r}, which is not a continuous site that the model samples."
            f"{did_you_mean(str(site), shapes)} Choose from {', '.join(map(repr, shapes))}."
        )
    shape = shapes[site]
    if value.shape == (*axes, *shape):
        return value[place]
    if value.shape == (axes[0], *shape):
        return value[place[0]]
    if value.shape not in ((), shape):
        for_sets = f"{(axes[0], *shape)} for a start for each set, " * (len(axes) > 1)
        raise ValueError(
            f"init[{site!r}] has shape {value.shape}. Give the site's shape, {shape}, {for_sets}or "
            f"{(*axes, *shape)} for a start of its own for each chain."
        )
    return jnp.broadcast_to(value, shape)


def at_random(evaluate: Callable[[Array], Any], key: Array, like: Array) -> Any:
    """Draw points as NumPyro does, keep a good one, and walk it down from any cliff.

    A chain from a very poor point often ends in a minor mode. On a cliff, every trajectory would
    count as divergent. One loop does it all, so that the gradient is compiled once.
    """

    def move(point: Any, length: Array) -> Array:
        return length * point.z_grad / jnp.abs(point.z_grad).max(initial=0)

    def is_drawing(point: Any, count: Array) -> Array:
        return count < jnp.where(_is_finite(point), _CANDIDATES, _TRIES)

    def goes_on(carry: tuple[Any, Array, Array, Array]) -> Array:
        point, length, count, _ = carry
        is_steep = _is_finite(point) & (jnp.sum(move(point, length) * point.z_grad) > _CLIFF)
        return is_drawing(point, count) | (is_steep & (count < _MOST_EVALUATIONS))

    def step(carry: tuple[Any, Array, Array, Array]) -> tuple[Any, Array, Array, Array]:
        point, length, count, key = carry
        (key, subkey), draws = jax.random.split(key), is_drawing(point, count)
        drawn = jax.random.uniform(subkey, like.shape, like.dtype, -_RADIUS, _RADIUS)
        trial = evaluate(jnp.where(draws, drawn, point.z - move(point, length)))
        fall = point.potential_energy - trial.potential_energy
        is_better = _is_finite(trial) & (fall > jnp.where(draws, _FAR_BETTER, _CLIFF / 10))
        is_taken = is_better | ~_is_finite(point)
        point = jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), trial, point)
        length = jnp.where(draws | is_taken, jnp.minimum(2 * length, 1), length / 2)
        return point, length, count + 1, key

    zeros = jnp.zeros(like.shape, like.dtype)
    nowhere = hmc_util.IntegratorState(zeros, None, jnp.array(jnp.inf, float), zeros)
    return lax.while_loop(goes_on, step, (nowhere, jnp.ones((), like.dtype), 0, key))[0]


def _is_finite(point: Any) -> Array:
    return jnp.isfinite(point.potential_energy) & jnp.isfinite(point.z_grad).all()


def explain_failure(chain: str, call: Call, init: object, position: PyTree) -> Exception:
    """For a chain whose log density or gradient is not finite at this position."""
    for site, value in init.items() if isinstance(init, dict) else ():
        if not np.isfinite(position[site]).all():
            return ValueError(
                f"init[{site!r}]={value} is outside the values that the site's distribution "
                "allows, or on their edge. Start it well inside them."
            )
    message = (
        f"{chain} cannot start: its log density or gradient is not finite. Mend the model "
        "or its data, or give a better start with init={site: value}."
    )
    # Without a report, the kernel's density is not the plain model's, as under enumeration.
    if (report := _find_nan(call, position)) is None:
        return ValueError(message)
    error = nans.as_error(report)
    error.add_note(message)
    return error


def _find_nan(call: Call, position: dict[str, np.ndarray]) -> NanReport | None:
    continuous = {site: jnp.asarray(x) for site, x in position.items() if x.dtype.kind == "f"}
    discrete = {site: x for site, x in position.items() if site not in continuous}

    def potential(*args: Any, **kwargs: Any) -> Callable[[PyTree], Array]:
        model = handlers.substitute(handlers.seed(call.model, 0), discrete)
        return functools.partial(potential_energy, model, args, kwargs)

    def value(*args: Any, **kwargs: Any) -> PyTree:
        return {"log density": -potential(*args, **kwargs)(continuous)}

    def gradient(*args: Any, **kwargs: Any) -> PyTree:
        return {"gradient": jax.grad(potential(*args, **kwargs))(continuous)}

    search = functools.partial(nans.find_nan, args=call.args, kwargs=call.kwargs, infs=True)
    with warnings.catch_warnings(action="ignore"):  # NumPyro's, of the same fault
        return search(value) or search(gradient)
