"""`Nuts`, the `Stepper` that starts the chains and takes their draws segment by segment."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, init_to_sample, init_to_uniform

from jaxrig._inputs import key_order
from jaxrig._parallel import options
from jaxrig._parallel.cluster import division
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.options import Devices
from jaxrig._sampling import arguments, initial_values
from jaxrig._sampling.arguments import SharedInputs, Static
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.nuts import executors, prng, start_search
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts.checkpoint import Checkpoint
from jaxrig._sampling.nuts.density import Coordinates, Density
from jaxrig._sampling.nuts.stored import NutsSegment
from jaxrig._sampling.nuts.trajectories import Point, Schedule, State, Stats, StepSizeTuning
from jaxrig._sampling.nuts.warmup import WindowAdaptation
from jaxrig._sampling.stepper import Chain, Segment, SegmentSizer, Stepper
from jaxrig._support import peers
from jaxrig._support.type_aliases import Array, PyTree

# The attributes of NumPyro's NUTS that mean the same here.
_SUPPORTED_OPTIONS = (
    "_model",
    "_step_size",
    "_target_accept_prob",
    "_max_tree_depth",
    "_init_strategy",
    "_forward_mode_differentiation",
)
_MAX_CALLS_PER_FILE = 8  # of the executor, for one segment of a checkpoint
_MAX_DEPTH = 28  # a deeper tree would overflow the counter of its random numbers


def can_replace(kernel: Any) -> bool:
    """Return whether a kernel is NumPyro's NUTS, with all unsupported options at their defaults."""
    if type(kernel) is not NUTS or kernel.model is None:
        return False
    defaults, given = vars(NUTS(kernel.model)), vars(kernel).items()
    return all(x is defaults.get(name) for name, x in given if name not in _SUPPORTED_OPTIONS)


def with_init_strategy(shared: SharedInputs, kernel: NUTS) -> SharedInputs:
    """Use the kernel's `init_strategy` if the user chose one, and gave no `init`."""
    if shared.init is None and kernel._init_strategy is not init_to_uniform:
        return shared._replace(init=Static.of(kernel._init_strategy))
    return shared


class NutsOptions(NamedTuple):
    """The options that are taken from NumPyro's kernel. Files store these field names."""

    step_size: float
    target: float
    """The target acceptance probability."""
    depths: list[int]
    """The maximum tree depth during the warm-up, and after it."""
    is_forward: bool
    """Whether to differentiate in forward mode."""

    @classmethod
    def of(cls, kernel: NUTS) -> Self:
        depths = np.broadcast_to(kernel._max_tree_depth, 2).clip(1, _MAX_DEPTH).tolist()
        numbers = float(kernel._step_size), float(kernel._target_accept_prob)
        return cls(*numbers, depths, bool(kernel._forward_mode_differentiation))


class Nuts(Stepper):
    """jaxrig's NUTS, for `chains` chains in all, over every data set."""

    def __init__(
        self,
        snapshot: Snapshot,
        shared: SharedInputs,
        nuts_options: NutsOptions,
        chains: int,
        devices: Devices,
        folder: Path | None,
    ) -> None:
        self._shared, self._options, self._devices = shared, nuts_options, devices
        depth = max(nuts_options.depths)
        size = sum(math.prod(shape) for _, shape in snapshot.sites.unconstrained or ())
        with executors.compiling_ahead(size, chains, depth, devices):
            self._density = Density.of(snapshot, is_forward=nuts_options.is_forward)
            self.executor = executors.choose(self._density, chains, depth, devices)
        self._checkpoint = folder and Checkpoint(
            folder, shared, nuts_options._asdict(), chains, self.executor
        )

    def close(self) -> None:
        self.executor.close()
        if self._checkpoint:
            self._checkpoint.close()

    def start(self, chains: Chain) -> Chain:
        if self._checkpoint and (saved := self._checkpoint.load_start()):
            return saved
        chains = chains._replace(state=self._broadcast(self._initial_state(chains)))
        if self._checkpoint and self.is_finite(chains).any():
            self._checkpoint.save(NutsSegment(range(0), chains))
        return chains

    def is_finite(self, chains: Chain) -> np.ndarray:
        return start_search.is_finite(chains.state.point)

    def positions(self, chains: Chain) -> dict[str, Array]:
        return self._density.coordinates.unravel(chains.state.point.position)

    def draw_types(self, chains: Chain) -> tuple[PyTree, PyTree]:
        flag, real, integer = (
            jax.ShapeDtypeStruct((), x) for x in (bool, self._density.dtype, jnp.result_type(int))
        )
        stats = Stats(flag, real, integer, real, real)._asdict() | {"potential_energy": real}
        return self._density.site_types, stats

    def segments(self, chains: Chain, steps: range) -> Iterator[Segment]:
        warmup = WindowAdaptation(self._shared.settings.warmup, self._options.depths[1])
        sizer = SegmentSizer(len(chains.number), has_checkpoint=bool(self._checkpoint))
        capacity = self.executor.capacity * (_MAX_CALLS_PER_FILE if self._checkpoint else 1)
        while steps:
            length = min(sizer.length, capacity, warmup.steps_to_update(steps.start, chains.state))
            with sizer.timing(span := steps[:length]):
                if not (segment := self._load(chains, steps)):
                    segment = self._advance(chains, span)
                    if self._checkpoint:
                        self._checkpoint.save(segment)
            before, chains, draws = chains.state.point.position, segment.chains, segment.draws
            if adapted := warmup.update(segment.steps, before, draws, chains.state):
                chains = chains._replace(state=self._broadcast(adapted))
            stats = draws.stats._asdict() | {"potential_energy": draws.point.potential}
            yield Segment(segment.steps, chains, stats, functools.partial(self._samples, segment))
            steps = steps[len(segment.steps) :]

    def _initial_state(self, chains: Chain) -> State:
        seeds = prng.seeds(self._shared.key, *chains.indices)
        point, scales = self._find_start(chains, seeds)
        count, dtype = len(seeds), self._density.dtype
        numbers = np.log(self._options.step_size), self._options.target, 0
        log_step, target, zero = (np.full(count, x, dtype) for x in numbers)
        tuning = StepSizeTuning(log_step, log_step, zero, target)
        time_limits = np.tile(np.array([0, np.inf], dtype), (count, 1))
        return State(point, tuning, metrics.initial(scales, point.gradient), time_limits, seeds)

    def _find_start(self, chains: Chain, seeds: np.ndarray) -> start_search.Start:
        density, init = self._density, self._shared.init
        size, dtype = density.coordinates.size, density.dtype

        def from_init(default: Static, rows: np.ndarray, attempts: np.ndarray) -> np.ndarray:
            items = _select(chains, rows), attempts.astype(np.uint32)
            args = self._shared, default, density.coordinates
            local = executors.local_devices(self._devices)
            return np.asarray(executors.map_to_numpy(_propose, items, *args, devices=local))

        def evaluate(rows: np.ndarray, positions: np.ndarray) -> Point:
            sets = None if chains.data_set is None else chains.data_set[rows]
            return self.executor.evaluate(positions.astype(dtype, copy=False), sets)

        propose = start_search.uniform_proposal(seeds, size, dtype)
        if init is not None:
            propose = functools.partial(from_init, Static.of(init_to_uniform))
        start = start_search.find(np.arange(len(seeds)), size, propose, evaluate)
        # The prior is of use only if `init` is no strategy, and leaves some site out.
        if not isinstance(init, Static) and set(init or ()) < set(dict(density.coordinates.shapes)):
            from_prior = functools.partial(from_init, Static.of(init_to_sample))
            data = density.broadcast_args(None)
            start_search.retry_extreme_scales(start, data, from_prior, evaluate)
        return start

    def _load(self, chains: Chain, steps: range) -> NutsSegment | None:
        """Return the saved segment with which these steps begin, after running any missing chains.

        Only a segment of format 1 can lack chains.
        """
        segment = self._checkpoint.load(steps) if self._checkpoint else None
        if not segment or segment.rows is None:
            return segment
        missing = np.setdiff1d(np.arange(len(chains.number)), segment.rows)
        if not len(missing):
            return segment
        rest = self._advance(_select(chains, missing), segment.steps)
        joined = _concatenate(0, (segment.chains, segment.draws), (rest.chains, rest.draws))
        chains, draws = _select(joined, np.argsort([*segment.rows, *missing]))
        return segment._replace(chains=chains, draws=draws)

    def _advance(self, chains: Chain, steps: range) -> NutsSegment:
        """Take these steps, in as many calls of the executor as its capacity requires."""
        capacity, warmup = self.executor.capacity, self._shared.settings.warmup
        pieces, depths = [], np.array(self._options.depths, np.int32)
        for first in steps[::capacity]:
            stop = min(first + capacity, steps.stop)
            schedule = Schedule(np.int32(first), np.int32(stop), np.int32(warmup), depths)
            tuning, draws = self.executor.advance(chains, schedule)
            point = Point._make(x[:, -1] for x in draws.point)
            chains = chains._replace(state=chains.state._replace(point=point, tuning=tuning))
            pieces.append(draws)
        return NutsSegment(steps, chains, _concatenate(1, *pieces))

    def _samples(self, segment: NutsSegment, steps: slice, sites: tuple[str, ...]) -> Any:
        """Compute the values of some sites from the positions at some of a segment's steps."""
        positions, sets = segment.draws.point.position[:, steps], segment.chains.data_set
        count, length, size = positions.shape
        sets = np.zeros(count, np.uint32) if sets is None else sets
        items = positions.reshape(-1, size), sets.repeat(length)
        args = self._density.site_values(sites), self._density.arrays
        found = executors.map_to_numpy(_site_values, items, *args, devices=self._devices)
        found = key_order.map_leaves(lambda x: x.reshape(count, length, *x.shape[1:]), found)
        if self._checkpoint and segment.samples is not None:
            found = self._checkpoint.with_stored_samples(found, segment, steps)
        return found

    def _broadcast(self, state: State) -> State:
        """Return process 0's state in all processes: machines round differently, but must agree."""
        if options.spans_cluster(self._devices):
            state = jax.tree.map(np.array, state)
            with options.cluster_call(self._devices):
                peers.barrier()
                division.gather([jax.tree.leaves(state), *[[]] * (peers.count - 1)])
        return state


def _propose(
    item: tuple[Chain, Array], frozen: SharedInputs, default: Static, coordinates: Coordinates
) -> Array:
    """Return one attempt's position. Sites that `init` leaves out use the `default` strategy."""
    (chain, attempt), shared = item, arguments.thaw(frozen)
    key = functools.reduce(jax.random.fold_in, (*chain.indices, attempt), shared.key)
    call = shared.call.for_set(chain.data_set)
    values = initial_values.propose(shared, call, key, chain.indices, default.value)
    return jnp.concatenate([jnp.ravel(values[name]) for name, _ in coordinates.shapes], dtype=float)


def _site_values(item: tuple[Array, Array], fn: Frozen, arrays: list[Array]) -> PyTree:
    return fn(*item, arrays)


def _select(tree: PyTree, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


def _concatenate(axis: int, *trees: PyTree) -> Any:
    return jax.tree.map(lambda *xs: np.concatenate(xs, axis), *trees) if trees[1:] else trees[0]
