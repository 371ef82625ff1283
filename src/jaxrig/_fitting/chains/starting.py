"""Where chains start, and why they cannot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform, init_to_value
from numpyro.infer.util import initialize_model

from jaxrig._errors import did_you_mean
from jaxrig._fitting.chains.arguments import Sampler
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
    """Raise for the first chain whose log density or gradient is not finite."""
    for values in (*find(states, "potential_energy"), *find(states, "z_grad")):
        if len(faults := np.argwhere(~np.isfinite(np.asarray(values)))):
            chain = int(faults[0, 0])
            _explain(sampler, chain, {site: np.asarray(x)[chain] for site, x in positions.items()})


def _explain(sampler: Sampler, chain: int, position: dict[str, Any]) -> None:
    raise ValueError(f"Chain {chain} cannot start.")
