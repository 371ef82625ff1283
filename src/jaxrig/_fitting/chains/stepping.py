"""The two functions of a chain that `map` compiles: its start, and a segment of steps."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrig._fitting.chains import arguments, starting
from jaxrig._fitting.chains.arguments import Sampler
from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._parallel.inputs import Array, PyTree

LEAST_ROOM = 32
_ROOM_BYTES = 2**16  # a segment's room is copied and stored whole, however few draws it holds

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
        return key, None if sampler.init is None else starting.choose(sampler, key, number)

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
    stats = {name: found[0] for name in _STATS if (found := starting.find(state, name))}
    return Draws(constrain(position), stats)
