"""One chain, as the two functions that `map` compiles: its start, and a segment of steps."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro import handlers
from numpyro.infer import init_to_uniform, init_to_value
from numpyro.infer.util import initialize_model, potential_energy

from jaxrig._errors import did_you_mean
from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._nans import api as nans
from jaxrig._nans.report import NanReport
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling import arguments
from jaxrig._sampling.arguments import Sampler

LEAST_ROOM = 32
_ROOM_BYTES = 2**16  # a segment's room is copied and stored whole, however few draws it holds

# Kept for each draw, if the kernel's state has them.
_STATS = ("diverging", "accept_prob", "num_steps", "step_size", "energy", "potential_energy")

# NumPyro has one stack of handlers for all threads.
_tracing = threading.RLock()

# The kernel splits the chain's key, which amounts to folding in small numbers.
_INIT_STREAM = 2**32 - 1


class Chain(NamedTuple):
    """One item of the map. An ensemble is one item too, with a number for each walker."""

    number: Array
    state: PyTree


class Draws(NamedTuple):
    samples: dict[str, Array]
    stats: dict[str, Array]


def start(number: Array, frozen: PyTree) -> Chain:
    with _tracing:
        return Chain(number, _initialise(number, arguments.thaw(frozen))[1])


def advance(chain: Chain, frozen: PyTree, steps: Array) -> tuple[Chain, Draws]:
    """Take as many steps as the draws have room for, or fewer: one executable serves any number."""
    with _tracing:
        sampler = arguments.thaw(frozen)
        # A kernel builds its functions in `init`. The state that comes with them is dead code here.
        kernel, _ = _initialise(chain.number, sampler)
        observe = jax.jit(functools.partial(_observe, kernel, sampler))  # so it is traced once

        def step(i: Array, carry: tuple[PyTree, Draws]) -> tuple[PyTree, Draws]:
            state = kernel.sample(carry[0], sampler.args, sampler.kwargs)
            put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return state, jax.tree.map(put, carry[1], observe(state))

        empty = _make_room(observe.eval_shape(chain.state))
        state, draws = lax.fori_loop(0, steps, step, (chain.state, empty))
        return Chain(chain.number, state), draws


def _make_room(draw: Draws) -> PyTree:
    fitting = _ROOM_BYTES // sum(map(size_in_bytes, jax.tree.leaves(draw)))
    room = max(LEAST_ROOM, fitting)
    return jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), draw)


def _initialise(number: Array, sampler: Sampler) -> tuple[Any, PyTree]:
    def key_and_values(number: Array) -> tuple[Array, PyTree]:
        key = jax.random.fold_in(sampler.key, number)
        return key, None if sampler.init is None else choose_start(sampler, key, number)

    key, values = (jax.vmap(key_and_values) if number.ndim else key_and_values)(number)
    kernel = sampler.kernel(sampler.model)
    state = kernel.init(key, sampler.warmup, values, sampler.args, sampler.kwargs)
    if not getattr(state, kernel.sample_field):
        raise ValueError(
            "The model has no site to sample. Give it a numpyro.sample(name, prior) without obs=."
        )
    return kernel, state


def _observe(kernel: Any, sampler: Sampler, state: PyTree) -> Draws:
    position = getattr(state, kernel.sample_field)
    constrain = kernel.postprocess_fn(sampler.args, sampler.kwargs)
    if kernel.is_ensemble_kernel:
        return Draws(jax.vmap(constrain)(position), {})
    stats = {name: found[0] for name in _STATS if (found := field_of(state, name))}
    return Draws(constrain(position), stats)


def choose_start(sampler: Sampler, key: Array, number: Array) -> PyTree:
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


def field_of(state: PyTree, field: str) -> list[Array]:
    """The arrays in a field of a kernel's state, or of the states inside it, outermost first."""
    name = jax.tree_util.GetAttrKey(field)
    found = [(len(path), x) for path, x in jax.tree.leaves_with_path(state) if name in path]
    return [x for _, x in sorted(found, key=lambda pair: pair[0])]


def check_start(sampler: Sampler, states: PyTree, positions: dict[str, Array]) -> None:
    """Raise for a chain whose log density or gradient is not finite."""
    for values in (*field_of(states, "potential_energy"), *field_of(states, "z_grad")):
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
