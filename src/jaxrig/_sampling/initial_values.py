"""Turns the user's `init` into a chain's initial position, and explains why one cannot start."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_value
from numpyro.infer.util import initialize_model, potential_energy

from jaxrig._nans import api as nans
from jaxrig._nans.report import NanReport
from jaxrig._sampling import models
from jaxrig._sampling.arguments import Call, SharedInputs
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import Array, PyTree

# Large, since the kernel splits the chain's key, which amounts to folding in small numbers.
_INIT_STREAM = 2**32 - 1


def find_position(
    shared: SharedInputs, call: Call, key: Array, indices: tuple[Array, ...]
) -> PyTree:
    """Return a chain's unconstrained position, by NumPyro's own search for a finite one."""
    key, strategy = jax.random.fold_in(key, np.uint32(_INIT_STREAM)), shared.init
    if isinstance(strategy, dict):
        strategy = init_to_value(values=_values_for_chain(shared, call, key, indices))
    return initialize_model(
        key,
        call.model,
        init_strategy=strategy,
        model_args=call.args,
        model_kwargs=call.kwargs,
        validate_grad=False,  # the kernel knows how to differentiate the model, or has no need to
    ).param_info.z


def propose(
    shared: SharedInputs, call: Call, key: Array, indices: tuple[Array, ...], default: Any
) -> PyTree:
    """Return one attempt at a chain's unconstrained position, whether it is finite there or not.

    The `default` strategy chooses the sites that `init` leaves out.
    """
    values = _values_for_chain(shared, call, key, indices) if isinstance(shared.init, dict) else {}
    strategy = shared.init if callable(shared.init) else default
    sites = models.trace_with(
        call, key, lambda x: values[x["name"]] if x["name"] in values else strategy(x)
    )
    return {
        k: biject_to(x["fn"].support).inv(x["value"]) for k, x in _continuous_sites(sites).items()
    }


def _values_for_chain(
    shared: SharedInputs, call: Call, key: Array, indices: tuple[Array, ...]
) -> dict[str, Array]:
    """Return the starting values that a dict in `init` gives the chain with these indices."""
    sites = _continuous_sites(models.trace_anywhere(call, key))
    shapes, axes = {k: jnp.shape(x["value"]) for k, x in sites.items()}, shared.settings.init_axes
    return {
        site: _value_for_chain(site, x, shapes, indices, axes) for site, x in shared.init.items()
    }


def _continuous_sites(sites: dict[str, models.Site]) -> dict[str, models.Site]:
    return {k: x for k, x in sites.items() if models.is_latent(x) and not x["fn"].is_discrete}


def _value_for_chain(
    site: str,
    value: Array,
    shapes: dict[str, tuple[int, ...]],
    indices: tuple[Array, ...],
    axes: tuple[int, ...],
) -> Array:
    """Return a chain's share of a site's value, which may have a row for each set or chain."""
    if site not in shapes:
        raise ValueError(
            f"init names {site!r}, which is not a continuous site that the model samples."
            f"{did_you_mean(str(site), shapes)} Choose from {', '.join(map(repr, shapes))}."
        )
    shape = shapes[site]
    if value.shape == (*axes, *shape):
        return value[indices]
    if value.shape == (axes[0], *shape):
        return value[indices[0]]
    if value.shape not in ((), shape):
        for_sets = f"{(axes[0], *shape)} for a start for each set, " * (len(axes) > 1)
        raise ValueError(
            f"init[{site!r}] has shape {value.shape}. Give the site's shape, {shape}, {for_sets}or "
            f"{(*axes, *shape)} for a start of its own for each chain."
        )
    return jnp.broadcast_to(value, shape)


def explain_failure(chain: str, call: Call, init: object, position: PyTree) -> Exception:
    """Return the error for a chain whose log density or gradient is not finite at `position`."""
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
    """Find the operation that makes the log density, or else its gradient, NaN or infinite."""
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
    with warnings.catch_warnings(action="ignore"):  # NumPyro would warn of the same fault
        return search(value) or search(gradient)
