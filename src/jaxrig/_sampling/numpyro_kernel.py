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

from jaxrig._compile.target import skip_optimisation
from jaxrig._config import state as settings
from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._parallel import api as parallel
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.host.checkpoints import spot_checks
from jaxrig._parallel.options import Devices
from jaxrig._sampling import arguments, initial_values, models
from jaxrig._sampling.arguments import Call, SharedInputs
from jaxrig._sampling.stepper import MIN_SEGMENT_STEPS, Chain, Segment, SegmentSizer, Stepper
from jaxrig._support import jax_internals
from jaxrig._support.errors import CheckpointError
from jaxrig._support.type_aliases import Array, PyTree

_START = "start"
_LIGHT_WORK = 100_000_000  # below this, optimising a start takes more time than it saves
# A segment's buffer is copied and stored whole, however few draws it holds. The segments of stored
# checkpoints depend on this size.
_BUFFER_BYTES = 2**16

# Kept for each draw, if the kernel's state has them.
_STATS = ("diverging", "accept_prob", "num_steps", "step_size", "energy", "potential_energy")


class _Draws(NamedTuple):
    samples: dict[str, Array]
    stats: dict[str, Array]


def has_checkpoint_in(folder: Path | None) -> bool:
    return folder is not None and (folder / _START).exists()


class NumPyroKernel(Stepper):
    """A stepper for any NumPyro kernel. Each segment is one call of `map`."""

    def __init__(
        self, frozen: SharedInputs, built: Any, devices: Devices, folder: Path | None
    ) -> None:
        self._shared, self._devices, self._folder = frozen, devices, folder
        self._sample_field, self.is_ensemble = built.sample_field, built.is_ensemble_kernel

    def start(self, chains: Chain) -> Chain:
        """Start the chains while the segment compiles: each takes seconds, but only one core."""
        with ThreadPoolExecutor(1, thread_name_prefix="jaxrig") as pool, ExitStack() as stack:
            if not jax_internals.option("jax_disable_jit"):
                trace = self._trace(_start, chains)  # which `map` then reuses
                # If this fails, so will the first segment, in the caller's thread.
                pool.submit(settings.carry_scope(self._compile_segment), trace, len(chains.number))
                is_light = trace.program.cost_with_prologue.work < _LIGHT_WORK
                stack.callback(skip_optimisation.reset, skip_optimisation.set(is_light))
            return self._map(_START, _start, chains)  # type: ignore[no-any-return]

    def is_finite(self, chains: Chain) -> np.ndarray:
        is_finite = np.ones(len(chains.number), bool)
        for field in ("potential_energy", "z_grad"):
            for values in _arrays_in_field(chains.state, field):
                is_finite &= np.isfinite(np.asarray(values)).reshape(len(is_finite), -1).all(axis=1)
        return is_finite

    def positions(self, chains: Chain) -> dict[str, Array]:
        return getattr(chains.state, self._sample_field)  # type: ignore[no-any-return]

    def draw_types(self, chains: Chain) -> tuple[PyTree, PyTree]:
        empty = self._empty_segment(chains)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), empty)  # type: ignore[no-any-return]

    def segments(self, chains: Chain, steps: range) -> Iterator[Segment]:
        capacity = jax.tree.leaves(self._empty_segment(chains))[0].shape[1]
        sizer = SegmentSizer(len(chains.number), has_checkpoint=bool(self._folder))
        while span := steps[: min(sizer.length, capacity)]:
            name = f"steps-{span.start}-{span.stop}"
            # Checking a stored segment means running it again, so only the first is checked.
            with sizer.timing(span), spot_checks.waived(if_=span.start > 0):
                chains, draws = self._map(name, _advance, chains, len(span))
                draws = _select_steps(draws, slice(len(span)))
            samples = functools.partial(_select_sites, draws.samples)
            yield Segment(span, chains, draws.stats, samples)
            steps = steps[len(span) :]

    def _compile_segment(self, start: traces.Trace, length: int) -> None:
        chains = _placeholder_results(start, length)
        parallel.explain(_advance, chains, args=(self._shared, 0), devices=self._devices)

    def _empty_segment(self, chains: Chain) -> _Draws:
        """Return arrays with the shapes and types of a segment's buffer of draws."""
        if jax_internals.option("jax_disable_jit"):
            return self._map(None, _advance, chains, 0)[1]  # type: ignore[no-any-return]
        return _placeholder_results(self._trace(_advance, chains, 0), len(chains.number))[1]  # type: ignore[no-any-return]

    def _trace(self, fn: Callable[..., PyTree], chains: Chain, *args: Any) -> traces.Trace:
        return traces.trace(
            inputs.make_job(fn, parallel.call_plainly, chains, (self._shared, *args))
        )

    def _map(self, name: str | None, fn: Callable[..., PyTree], chains: Chain, *args: Any) -> Any:
        """Map `fn` over the chains, with the subfolder `name` of any checkpoint as its own."""
        folder = self._folder / name if self._folder and name else None
        options = {"devices": self._devices, "progress": False, "may_grow": False}
        try:
            return parallel.map_pytree(
                fn, chains, (self._shared, *args), checkpoint=folder, **options
            )
        except CheckpointError as error:
            error.add_note(
                f"It is a part of checkpoint={str(self._folder)!r}, which serves one model, "
                "kernel, data set, key, init, warmup and number of chains."
            )
            raise


def _start(chain: Chain, frozen: SharedInputs) -> Chain:
    with models.handler_lock:
        shared = arguments.thaw(frozen)
        call = shared.call.for_set(chain.data_set)
        return chain._replace(state=_init_kernel(chain, shared, call)[1])


def _advance(chain: Chain, frozen: SharedInputs, steps: Array) -> tuple[Chain, _Draws]:
    """Advance a chain. `steps` is traced, so one executable serves any number that fits."""
    with models.handler_lock:
        shared = arguments.thaw(frozen)
        call = shared.call.for_set(chain.data_set)
        # `kernel.init` builds the kernel's functions. Its initial state is dead code here.
        kernel, _ = _init_kernel(chain, shared, call)
        record = jax.jit(functools.partial(_record, kernel, call))  # so it is traced once

        def step(i: Array, carry: tuple[PyTree, _Draws]) -> tuple[PyTree, _Draws]:
            state = kernel.sample(carry[0], call.args, call.kwargs)
            put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return state, jax.tree.map(put, carry[1], record(state))

        empty = _empty_buffer(record.eval_shape(chain.state), chain.data_set is not None)
        state, draws = lax.fori_loop(0, steps, step, (chain.state, empty))
        return chain._replace(state=state), draws


def _empty_buffer(draw: _Draws, is_one_of_many: bool) -> PyTree:
    draws_that_fit = _BUFFER_BYTES // sum(map(size_in_bytes, jax.tree.leaves(draw)))
    capacity = MIN_SEGMENT_STEPS if is_one_of_many else max(MIN_SEGMENT_STEPS, draws_that_fit)
    return jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), draw)


def _init_kernel(chain: Chain, shared: SharedInputs, call: Call) -> tuple[Any, PyTree]:
    """Build the kernel, and return it with the chain's initial state."""

    def key_and_values(number: Array) -> tuple[Array, PyTree]:
        indices = chain._replace(number=number).indices
        key = functools.reduce(jax.random.fold_in, indices, shared.key)
        if shared.init is None:
            return key, None
        return key, initial_values.find_position(shared, call, key, indices)

    key, values = (jax.vmap(key_and_values) if chain.number.ndim else key_and_values)(chain.number)
    kernel = shared.kernel(shared.call.model)
    state = kernel.init(key, shared.settings.warmup, values, call.args, call.kwargs)
    if not getattr(state, kernel.sample_field):
        raise ValueError(models.NO_SITES)
    return kernel, state


def _record(kernel: Any, call: Call, state: PyTree) -> _Draws:
    """Return the constrained values of the sites in a kernel's state, and its stats."""
    position = getattr(state, kernel.sample_field)
    constrain = kernel.postprocess_fn(call.args, call.kwargs)
    if kernel.is_ensemble_kernel:
        return _Draws(jax.vmap(constrain)(position), {})
    stats = {name: found[0] for name in _STATS if (found := _arrays_in_field(state, name))}
    return _Draws(constrain(position), stats)


def _arrays_in_field(state: PyTree, field: str) -> list[Array]:
    """Return the arrays in a field of a kernel's state, or of states inside it, outermost first."""
    name = jax.tree_util.GetAttrKey(field)
    found = [(len(path), x) for path, x in jax.tree.leaves_with_path(state) if name in path]
    return [x for _, x in sorted(found, key=lambda pair: pair[0])]


def _select_steps(draws: PyTree, steps: slice) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x)[:, steps], draws)


def _select_sites(
    samples: dict[str, PyTree], steps: slice, sites: tuple[str, ...]
) -> dict[str, PyTree]:
    return {site: _select_steps(samples[site], steps) for site in sites}


def _placeholder_results(trace: traces.Trace, length: int) -> PyTree:
    """Return arrays that are shaped like the results of a traced map, but take no memory."""
    types = trace.program.result_types
    return trace.rebuild(
        [np.broadcast_to(np.zeros((), x.dtype), (length, *x.shape)) for x in types]
    )
