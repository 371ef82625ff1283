"""Where chains start, and why they cannot."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform, init_to_value
from numpyro.infer.util import initialize_model, potential_energy

from jaxrig._errors import did_you_mean
from jaxrig._fitting.chains.arguments import Sampler
from jaxrig._nans import api as nans
from jaxrig._nans.report import NanReport
from jaxrig._parallel.inputs import Array, PyTree

# The kernel splits the chain's key, which amounts to folding in small numbers.
_INIT_STREAM = 2**32 - 1


def choose(sampler: Sampler, key: Array, number: Array) -> PyTree:
    """A chain's unconstrained position, from `init`."""
    key, strategy = jax.random.fold_in(key, np.uint32(_INIT_STREAM)), sampler.init
    if isinstance(strategy, dict):
        shapes = _latent_shapes(sampler, key)
        values = {
            site: _row(site, value, shapes, number, sampler.init_rows)
            for site, value in strategy.items()
        }
        strategy = init_to_value(values=values)
    return initialize_model(
        key,
        sampler.model,
        init_strategy=strategy,
        model_args=sampler.args,
        model_kwargs=sampler.kwargs,
        validate_grad=False,  # the kernel knows how to differentiate the model, or has no need to
    ).param_info.z


def _latent_shapes(sampler: Sampler, key: Array) -> dict[str, tuple[int, ...]]:
    model = handlers.substitute(handlers.seed(sampler.model, key), substitute_fn=init_to_uniform)
    sites = handlers.trace(model).get_trace(*sampler.args, **sampler.kwargs)
    return {
        name: jnp.shape(site["value"])
        for name, site in sites.items()
        if site["type"] == "sample" and not (site["is_observed"] or site["fn"].is_discrete)
    }


def _row(
    site: str, value: Array, shapes: dict[str, tuple[int, ...]], number: Array, chains: int | None
) -> Array:
    if site not in shapes:
        raise ValueError(
            f"init names {site!r}, which is not a continuous site that the model samples."
            f"{did_you_mean(str(site), shapes)} Choose from {', '.join(map(repr, shapes))}."
        )
    if value.shape == (chains, *shapes[site]):
        return value[number]
    if value.shape not in ((), shapes[site]):
        raise ValueError(
            f"init[{site!r}] has shape {value.shape}. Give the site's shape, {shapes[site]}, or "
            f"{(chains, *shapes[site])} for a start of its own for each chain."
        )
    return jnp.broadcast_to(value, shapes[site])


def find(state: PyTree, field: str) -> list[Array]:
    """The arrays in a field of a kernel's state, or of the states inside it, outermost first."""
    name = jax.tree_util.GetAttrKey(field)
    found = [(len(path), x) for path, x in jax.tree.leaves_with_path(state) if name in path]
    return [x for _, x in sorted(found, key=lambda pair: pair[0])]


def check(sampler: Sampler, states: PyTree, positions: dict[str, Array]) -> None:
    """Raise for a chain whose log density or gradient is not finite."""
    for values in (*find(states, "potential_energy"), *find(states, "z_grad")):
        if len(faults := np.argwhere(~np.isfinite(np.asarray(values)))):
            chain = int(faults[0, 0])
            position = {site: np.asarray(x)[chain] for site, x in positions.items()}
            _check_support(sampler, position)
            raise _refusal(chain, _find_nan(sampler, position))


def _refusal(chain: int, report: NanReport | None) -> Exception:
    message = (
        f"Chain {chain} cannot start: its log density or gradient is not finite. Mend the model "
        "or its data, or give a better start with init={site: value}."
    )
    if report is None:  # the kernel's density is not the plain model's, as under enumeration
        return ValueError(message)
    error = nans.as_error(report)
    error.add_note(message)
    return error


def _check_support(sampler: Sampler, position: dict[str, np.ndarray]) -> None:
    for site, value in sampler.init.items() if isinstance(sampler.init, dict) else ():
        if not np.isfinite(position[site]).all():
            raise ValueError(
                f"init[{site!r}]={value} is outside the values that the site's distribution "
                "allows, or on their edge. Start it well inside them."
            )


def _find_nan(sampler: Sampler, position: dict[str, np.ndarray]) -> NanReport | None:
    continuous = {site: jnp.asarray(x) for site, x in position.items() if x.dtype.kind == "f"}
    discrete = {site: x for site, x in position.items() if site not in continuous}

    def potential(*args: Any, **kwargs: Any) -> Callable[[PyTree], Array]:
        model = handlers.substitute(handlers.seed(sampler.model, 0), discrete)
        return functools.partial(potential_energy, model, args, kwargs)

    def value(*args: Any, **kwargs: Any) -> PyTree:
        return {"log density": -potential(*args, **kwargs)(continuous)}

    def gradient(*args: Any, **kwargs: Any) -> PyTree:
        return {"gradient": jax.grad(potential(*args, **kwargs))(continuous)}

    search = functools.partial(nans.find_nan, args=sampler.args, kwargs=sampler.kwargs, infs=True)
    with warnings.catch_warnings(action="ignore"):  # NumPyro's, of the same fault
        return search(value) or search(gradient)
