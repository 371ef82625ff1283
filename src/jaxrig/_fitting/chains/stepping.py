"""The two functions of a chain that `map` compiles: its start, and a segment of steps."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrig._fitting.chains import arguments, starting
from jaxrig._fitting.chains.arguments import Sampler, Static
from jaxrig._parallel.inputs import Array, PyTree

# Kept for each draw, if the kernel's state has them.
_STATS = ("diverging", "accept_prob", "num_steps", "step_size", "energy", "potential_energy")

# NumPyro has one stack of handlers for all threads.
_tracing = threading.RLock()


class Chain(NamedTuple):
    """One item of the map. An ensemble is one item too, with a number for each walker."""

    number: Array
    state: PyTree


class Draws(NamedTuple):
    samples: dict[str, Array]
    stats: dict[str, Array]


def start(number: Array, sampler: Sampler) -> Chain:
    with _tracing:
        return Chain(number, _initialise(number, arguments.thaw(sampler))[1])


def advance(chain: Chain, sampler: Sampler, steps: Array, room: Static) -> tuple[Chain, Draws]:
    """Take up to `room` steps. How many is a run-time value, so one executable serves all."""
    with _tracing:
        sampler = arguments.thaw(sampler)
        # A kernel builds its functions in `init`. The state that comes with them is dead code here.
        kernel, _ = _initialise(chain.number, sampler)
        observe = jax.jit(functools.partial(_observe, kernel, sampler))  # so it is traced once

        def step(i: Array, carry: tuple[PyTree, Draws]) -> tuple[PyTree, Draws]:
            state = kernel.sample(carry[0], sampler.args, sampler.kwargs)
            put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return state, jax.tree.map(put, carry[1], observe(state))

        shapes = observe.eval_shape(chain.state)
        empty = jax.tree.map(lambda x: jnp.zeros((room.value, *x.shape), x.dtype), shapes)
        state, draws = lax.fori_loop(0, steps, step, (chain.state, empty))
        return Chain(chain.number, state), draws


def _initialise(number: Array, sampler: Sampler) -> tuple[Any, PyTree]:
    def key_and_values(number: Array) -> tuple[Array, PyTree]:
        key = jax.random.fold_in(sampler.key, number)
        return key, None if sampler.init is None else starting.choose(sampler, key, number)

    key, values = (jax.vmap(key_and_values) if number.ndim else key_and_values)(number)
    kernel = sampler.kernel(sampler.model)
    return kernel, kernel.init(key, sampler.warmup, values, sampler.args, sampler.kwargs)


def _observe(kernel: Any, sampler: Sampler, state: PyTree) -> Draws:
    position = getattr(state, kernel.sample_field)
    constrain = kernel.postprocess_fn(sampler.args, sampler.kwargs)
    if kernel.is_ensemble_kernel:
        return Draws(jax.vmap(constrain)(position), {})
    stats = {name: found[0] for name in _STATS if (found := starting.find(state, name))}
    return Draws(constrain(position), stats)
