"""One chain, as the two functions that `map` compiles: its start, and a segment of steps."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling import arguments, models, nuts, starts
from jaxrig._sampling.arguments import Call, Sampler

LEAST_ROOM = 32
# A segment's room is copied and stored whole, however few draws it holds. Without the rows that
# the warm-up takes, it is as large as stored checkpoints expect.
_ROOM_BYTES = 2**16

# Kept for each draw, if the kernel's state has them.
_STATS = ("diverging", "accept_prob", "num_steps", "step_size", "energy", "potential_energy")


class Chain(NamedTuple):
    """One item of the map. An ensemble is one item too, with a number for each walker."""

    number: Array
    data_set: Array | None = None
    state: PyTree = None


class Draws(NamedTuple):
    samples: dict[str, Array]
    stats: dict[str, Array]
    for_warmup: tuple[Array, ...] = ()


def start(chain: Chain, frozen: Sampler) -> Chain:
    with models.tracing:
        sampler = arguments.thaw(frozen)
        call = sampler.call.of_set(chain.data_set)
        return chain._replace(state=_initialise(chain, sampler, call)[1])


def advance(chain: Chain, frozen: Sampler, steps: Array) -> tuple[Chain, Draws]:
    """Take as many steps as the draws have room for, or fewer: one executable serves any number."""
    with models.tracing:
        sampler = arguments.thaw(frozen)
        call = sampler.call.of_set(chain.data_set)
        # A kernel builds its functions as it starts. The start itself is dead code here.
        if sampler.settings.is_whitened:
            kernel = _build(sampler)
            kernel.prepare(sampler.key, call.args, call.kwargs)
        else:
            kernel, _ = _initialise(chain, sampler, call)
        observe = jax.jit(functools.partial(_observe, kernel, call))  # so it is traced once

        def step(i: Array, carry: tuple[PyTree, Draws]) -> tuple[PyTree, Draws]:
            state = kernel.sample(carry[0], call.args, call.kwargs)
            put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return state, jax.tree.map(put, carry[1], observe(state))

        empty = _make_room(observe.eval_shape(chain.state), chain.data_set is not None)
        state, draws = lax.fori_loop(0, steps, step, (chain.state, empty))
        return chain._replace(state=state), draws


def _make_room(draw: Draws, is_one_of_many: bool) -> PyTree:
    kept = jax.tree.leaves((draw.samples, draw.stats))
    fitting = _ROOM_BYTES // sum(map(size_in_bytes, kept))
    room = LEAST_ROOM if is_one_of_many else max(LEAST_ROOM, fitting)
    return jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), draw)


def _build(sampler: Sampler) -> Any:
    kernel = sampler.kernel(sampler.call.model)
    return (
        nuts.WhitenedNuts(kernel, sampler.settings.warmup)
        if sampler.settings.is_whitened
        else kernel
    )


def _initialise(chain: Chain, sampler: Sampler, call: Call) -> tuple[Any, PyTree]:
    def key_and_values(number: Array) -> tuple[Array, PyTree]:
        place = (number,) if chain.data_set is None else (chain.data_set, number)
        key = functools.reduce(jax.random.fold_in, place, sampler.key)
        return key, None if sampler.init is None else starts.choose(sampler, call, key, place)

    key, values = (jax.vmap(key_and_values) if chain.number.ndim else key_and_values)(chain.number)
    kernel = _build(sampler)
    state = kernel.init(key, sampler.settings.warmup, values, call.args, call.kwargs)
    if not getattr(state, kernel.sample_field):
        raise ValueError(
            "The model has no site to sample. Give it a numpyro.sample(name, prior) without obs=."
        )
    return kernel, state


def _observe(kernel: Any, call: Call, state: PyTree) -> Draws:
    position = getattr(state, kernel.sample_field)
    constrain = kernel.postprocess_fn(call.args, call.kwargs)
    if kernel.is_ensemble_kernel:
        return Draws(jax.vmap(constrain)(position), {})
    stats = {name: found[0] for name in _STATS if (found := field_of(state, name))}
    row = (ravel_pytree(position)[0], state.z_grad) if isinstance(state, nuts.State) else ()
    return Draws(constrain(position), stats, row)


def field_of(state: PyTree, field: str) -> list[Array]:
    """The arrays in a field of a kernel's state, or of the states inside it, outermost first."""
    name = jax.tree_util.GetAttrKey(field)
    found = [(len(path), x) for path, x in jax.tree.leaves_with_path(state) if name in path]
    return [x for _, x in sorted(found, key=lambda pair: pair[0])]
