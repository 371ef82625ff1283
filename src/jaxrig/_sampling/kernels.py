"""Runs a NumPyro kernel, as two functions that `map` compiles: a chain's start, and a segment."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig import _jax_internals, _peers
from jaxrig._compile.target import hurried
from jaxrig._config import state as settings
from jaxrig._errors import CheckpointError
from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._parallel import api as parallel
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.host import spot_checks
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._parallel.options import Devices
from jaxrig._sampling import arguments, models, starts
from jaxrig._sampling.arguments import Call, Sampler
from jaxrig._sampling.chains import LEAST_STRIDE, Chain, Pace, Segment, Stepper

_START = "start"
_LIGHT_WORK = 100_000_000  # a start that is quicker to run unoptimised than to optimise
# A segment's room is copied and stored whole, however few draws it holds. Stored checkpoints are
# cut by it.
_ROOM_BYTES = 2**16

# Kept for each draw, if the kernel's state has them.
_STATS = ("diverging", "accept_prob", "num_steps", "step_size", "energy", "potential_energy")


class _Draws(NamedTuple):
    samples: dict[str, Array]
    stats: dict[str, Array]


def has_begun_in(folder: Path | None) -> bool:
    return folder is not None and (folder / _START).exists()


class NumPyroKernel(Stepper):
    def __init__(self, frozen: Sampler, built: Any, devices: Devices, folder: Path | None) -> None:
        self._frozen, self._devices, self._folder = frozen, devices, folder
        self._sample_field, self.is_ensemble = built.sample_field, built.is_ensemble_kernel

    def start(self, chains: Chain) -> Chain:
        """Meanwhile the segment is compiled, since either takes seconds but only one core."""
        with ThreadPoolExecutor(1, thread_name_prefix="jaxrig") as pool, ExitStack() as stack:
            if not _jax_internals.option("jax_disable_jit"):
                trace = self._trace(_start, chains)  # which `map` then reuses
                # If this fails, so will the first segment, in the caller's thread.
                pool.submit(settings.carry_scope(self._compile_segment), trace, len(chains.number))
                is_light = trace.program.cost_with_prologue.work < _LIGHT_WORK
                stack.callback(hurried.reset, hurried.set(is_light))
            return self._map(_START, _start, chains)  # type: ignore[no-any-return]

    def is_finite(self, chains: Chain) -> np.ndarray:
        is_finite = np.ones(len(chains.number), bool)
        for field in ("potential_energy", "z_grad"):
            for values in _field_of(chains.state, field):
                is_finite &= np.isfinite(np.asarray(values)).reshape(len(is_finite), -1).all(axis=1)
        return is_finite

    def positions(self, chains: Chain) -> dict[str, Array]:
        return getattr(chains.state, self._sample_field)  # type: ignore[no-any-return]

    def draw_types(self, chains: Chain) -> tuple[PyTree, PyTree]:
        empty = self._empty_segment(chains)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), empty)  # type: ignore[no-any-return]

    def segments(self, chains: Chain, steps: range) -> Iterator[Segment]:
        room = jax.tree.leaves(self._empty_segment(chains))[0].shape[1]
        pace = Pace(len(chains.number), follows_clock=not self._folder and _peers.count == 1)
        while span := steps[: min(pace.stride, room)]:
            name = f"steps-{span.start}-{span.stop}"
            # To check a segment is to run it again, so the first answers for the rest.
            with pace.timing(span), spot_checks.waived(if_=span.start > 0):
                chains, draws = self._map(name, _advance, chains, len(span))
                draws = _rows(draws, slice(len(span)))
            yield Segment(span, chains, draws.stats, functools.partial(_some, draws.samples))
            steps = steps[len(span) :]

    def _compile_segment(self, start: traces.Trace, length: int) -> None:
        chains = _blank_results(start, length)
        parallel.explain(_advance, chains, args=(self._frozen, 0), devices=self._devices)

    def _empty_segment(self, chains: Chain) -> _Draws:
        if _jax_internals.option("jax_disable_jit"):
            return self._map(None, _advance, chains, 0)[1]  # type: ignore[no-any-return]
        return _blank_results(self._trace(_advance, chains, 0), len(chains.number))[1]  # type: ignore[no-any-return]

    def _trace(self, fn: Callable[..., PyTree], chains: Chain, *args: Any) -> traces.Trace:
        return traces.trace(
            inputs.make_job(fn, parallel.call_plainly, chains, (self._frozen, *args))
        )

    def _map(self, name: str | None, fn: Callable[..., PyTree], chains: Chain, *args: Any) -> Any:
        folder = self._folder / name if self._folder and name else None
        options = {"devices": self._devices, "progress": False, "may_grow": False}
        try:
            return parallel.map_pytree(
                fn, chains, (self._frozen, *args), checkpoint=folder, **options
            )
        except CheckpointError as error:
            error.add_note(
                f"It is a part of checkpoint={str(self._folder)!r}, which serves one model, "
                "kernel, data set, key, init, warmup and number of chains."
            )
            raise


def _start(chain: Chain, frozen: Sampler) -> Chain:
    with models.tracing:
        sampler = arguments.thaw(frozen)
        call = sampler.call.of_set(chain.data_set)
        return chain._replace(state=_initialise(chain, sampler, call)[1])


def _advance(chain: Chain, frozen: Sampler, steps: Array) -> tuple[Chain, _Draws]:
    """Take as many steps as the draws have room for, or fewer: one executable serves any number."""
    with models.tracing:
        sampler = arguments.thaw(frozen)
        call = sampler.call.of_set(chain.data_set)
        # A kernel builds its functions as it starts. The start itself is dead code here.
        kernel, _ = _initialise(chain, sampler, call)
        observe = jax.jit(functools.partial(_observe, kernel, call))  # so it is traced once

        def step(i: Array, carry: tuple[PyTree, _Draws]) -> tuple[PyTree, _Draws]:
            state = kernel.sample(carry[0], call.args, call.kwargs)
            put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return state, jax.tree.map(put, carry[1], observe(state))

        empty = _make_room(observe.eval_shape(chain.state), chain.data_set is not None)
        state, draws = lax.fori_loop(0, steps, step, (chain.state, empty))
        return chain._replace(state=state), draws


def _make_room(draw: _Draws, is_one_of_many: bool) -> PyTree:
    fitting = _ROOM_BYTES // sum(map(size_in_bytes, jax.tree.leaves(draw)))
    room = LEAST_STRIDE if is_one_of_many else max(LEAST_STRIDE, fitting)
    return jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), draw)


def _initialise(chain: Chain, sampler: Sampler, call: Call) -> tuple[Any, PyTree]:
    def key_and_values(number: Array) -> tuple[Array, PyTree]:
        place = chain._replace(number=number).place
        key = functools.reduce(jax.random.fold_in, place, sampler.key)
        return key, None if sampler.init is None else starts.choose(sampler, call, key, place)

    key, values = (jax.vmap(key_and_values) if chain.number.ndim else key_and_values)(chain.number)
    kernel = sampler.kernel(sampler.call.model)
    state = kernel.init(key, sampler.settings.warmup, values, call.args, call.kwargs)
    if not getattr(state, kernel.sample_field):
        raise ValueError(models.NO_SITES)
    return kernel, state


def _observe(kernel: Any, call: Call, state: PyTree) -> _Draws:
    position = getattr(state, kernel.sample_field)
    constrain = kernel.postprocess_fn(call.args, call.kwargs)
    if kernel.is_ensemble_kernel:
        return _Draws(jax.vmap(constrain)(position), {})
    stats = {name: found[0] for name in _STATS if (found := _field_of(state, name))}
    return _Draws(constrain(position), stats)


def _field_of(state: PyTree, field: str) -> list[Array]:
    """The arrays in a field of a kernel's state, or of the states inside it, outermost first."""
    name = jax.tree_util.GetAttrKey(field)
    found = [(len(path), x) for path, x in jax.tree.leaves_with_path(state) if name in path]
    return [x for _, x in sorted(found, key=lambda pair: pair[0])]


def _rows(draws: PyTree, steps: slice) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x)[:, steps], draws)


def _some(samples: dict[str, PyTree], steps: slice, sites: tuple[str, ...]) -> dict[str, PyTree]:
    return {site: _rows(samples[site], steps) for site in sites}


def _blank_results(trace: traces.Trace, length: int) -> PyTree:
    """They take no memory."""
    types = trace.program.result_types
    return trace.rebuild(
        [np.broadcast_to(np.zeros((), x.dtype), (length, *x.shape)) for x in types]
    )
