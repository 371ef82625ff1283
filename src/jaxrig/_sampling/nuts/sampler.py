"""`Nuts`: starts the chains, and takes their draws segment by segment."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, init_to_sample, init_to_uniform

from jaxrig import _peers
from jaxrig._inputs import key_order
from jaxrig._parallel import options
from jaxrig._parallel.cluster import division
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._parallel.options import Devices
from jaxrig._sampling import arguments
from jaxrig._sampling import starts as given_starts
from jaxrig._sampling.arguments import Sampler, Static
from jaxrig._sampling.chains import Chain, Pace, Segment, Stepper
from jaxrig._sampling.models import Snapshot
from jaxrig._sampling.nuts import executors, hashing, starts, stored
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts.checkpoint import Checkpoint
from jaxrig._sampling.nuts.density import Coordinates, Density
from jaxrig._sampling.nuts.stored import Part
from jaxrig._sampling.nuts.trajectories import Point, Schedule, State, Stats, Tuning
from jaxrig._sampling.nuts.warmup import Warmup

# NUTS's options that mean the same here. With any other, a kernel keeps NumPyro's warm-up.
_HONOURED = (
    "_model",
    "_step_size",
    "_target_accept_prob",
    "_max_tree_depth",
    "_init_strategy",
    "_forward_mode_differentiation",
)
_CALLS_FOR_A_FILE = 8
_DEEPEST = 28  # the coins of a deeper tree would overflow their counter


def suits(kernel: Any) -> bool:
    """Whether it is NUTS with no opinion of its own on the mass matrix or the warm-up."""
    if type(kernel) is not NUTS or kernel.model is None:
        return False
    defaults = vars(NUTS(kernel.model))
    return all(x is defaults.get(name) for name, x in vars(kernel).items() if name not in _HONOURED)


class Options(NamedTuple):
    """Those of a NumPyro kernel that `suits`."""

    step_size: float
    target: float
    depths: list[int]
    """The greatest depth of a tree in the warm-up, and after it."""
    is_forward: bool

    @classmethod
    def of(cls, kernel: NUTS) -> Self:
        depths = np.broadcast_to(kernel._max_tree_depth, 2).clip(1, _DEEPEST).tolist()
        numbers = float(kernel._step_size), float(kernel._target_accept_prob)
        return cls(*numbers, depths, bool(kernel._forward_mode_differentiation))

    @property
    def kernel(self) -> Callable[..., NUTS]:
        """What makes a kernel with these."""
        return functools.partial(
            NUTS,
            step_size=self.step_size,
            target_accept_prob=self.target,
            max_tree_depth=tuple(self.depths),
            forward_mode_differentiation=self.is_forward,
        )


class Nuts(Stepper):
    """Takes `chains` chains of a model, whose `frozen.kernel` is one that `suits`."""

    def __init__(
        self,
        snapshot: Snapshot,
        frozen: Sampler,
        chains: int,
        devices: Devices,
        folder: Path | None,
    ) -> None:
        built = frozen.kernel.value(arguments.thaw(frozen.call.model))
        self._frozen, self._options, self._devices = frozen, Options.of(built), devices
        if frozen.init is None and built._init_strategy is not init_to_uniform:
            self._frozen = frozen._replace(init=Static.of(built._init_strategy))
        depth = max(self._options.depths)
        size = sum(math.prod(shape) for _, shape in snapshot.unconstrained or ())
        with executors.compiling_ahead(size, chains, depth, devices):
            self._density = Density.of(snapshot, is_forward=self._options.is_forward)
            self._executor = executors.choose(self._density, chains, depth, devices)
        self._checkpoint: Checkpoint | None = None
        if folder:
            kernel = self._options._asdict()
            self._checkpoint = Checkpoint(
                folder, self._frozen, kernel, chains, self._density, devices
            )

    def close(self) -> None:
        self._executor.close()
        if self._checkpoint:
            self._checkpoint.close()

    def start(self, chains: Chain) -> Chain:
        if self._checkpoint and (saved := self._checkpoint.start(self._executor)):
            return saved
        state = self._agreed(self._first_state(chains))
        if self._checkpoint and starts.is_finite(state.point).any():
            self._checkpoint.add(Part(range(0), chains._replace(state=state)))
        return chains._replace(state=state)

    def has_drawn(self, chains: Chain) -> bool:
        """Whether these chains are of this model, by their log densities."""
        return stored.is_at_potentials(self._density, self._executor, chains)

    def is_finite(self, chains: Chain) -> np.ndarray:
        return starts.is_finite(chains.state.point)

    def positions(self, chains: Chain) -> dict[str, Array]:
        return self._density.coordinates.unravel(chains.state.point.position)

    def draw_types(self, chains: Chain) -> tuple[PyTree, PyTree]:
        flag, real, whole = (
            jax.ShapeDtypeStruct((), x) for x in (bool, self._density.dtype, jnp.result_type(int))
        )
        stats = Stats(flag, real, whole, real, real)._asdict() | {"potential_energy": real}
        return self._density.site_types, stats

    def segments(self, chains: Chain, steps: range) -> Iterator[Segment]:
        warmup = Warmup(self._frozen.settings.warmup, steps.start, self._options.depths[1])
        pace = Pace(len(chains.number), follows_clock=not self._checkpoint and _peers.count == 1)
        room = self._executor.room * (_CALLS_FOR_A_FILE if self._checkpoint else 1)
        while steps:
            span = steps[: min(pace.stride, room, warmup.steps_to_go(steps.start, chains.state))]
            with pace.timing(span):
                part = self._stored(chains, steps) or self._new(chains, span)
            before, chains, draws = chains.state.point.position, part.chains, part.draws
            if adapted := warmup.after(part.steps, before, draws, chains.state):
                chains = chains._replace(state=self._agreed(adapted))
            stats = draws.stats._asdict() | {"potential_energy": draws.point.potential}
            yield Segment(part.steps, chains, stats, functools.partial(self._samples, part))
            steps = steps[len(part.steps) :]

    def _first_state(self, chains: Chain) -> State:
        density, count = self._density, len(chains.number)
        size, dtype = density.coordinates.size, density.dtype
        seeds, local = (
            hashing.seeds(self._frozen.key, *chains.place),
            executors.local(self._devices),
        )

        def propose(rest: Static, rows: np.ndarray, tries: np.ndarray) -> np.ndarray:
            items = _select(chains, rows), tries.astype(np.uint32)
            args = self._frozen, rest, density.coordinates
            return np.asarray(executors.mapped(_proposal, items, *args, devices=local))

        def evaluate(rows: np.ndarray, positions: np.ndarray) -> Point:
            sets = None if chains.data_set is None else chains.data_set[rows]
            return self._executor.evaluate(positions.astype(dtype, copy=False), sets)

        init, first = self._frozen.init, starts.at_random(seeds, size, dtype)
        if init is not None:
            first = functools.partial(propose, Static(init_to_uniform))
        point, units = start = starts.find(np.arange(count), size, first, evaluate)
        if not isinstance(init, Static) and set(init or ()) < set(dict(density.coordinates.shapes)):
            from_prior = functools.partial(propose, Static(init_to_sample))
            starts.mend_far_units(start, density.broadcast_args(None), from_prior, evaluate)
        numbers = np.log(self._options.step_size), self._options.target, 0
        log_step, target, zero = (np.full(count, x, dtype) for x in numbers)
        reach = np.tile(np.array([0, np.inf], dtype), (count, 1))
        metric = metrics.first(units, point.gradient)
        return State(point, Tuning(log_step, log_step, zero, target), metric, reach, seeds)

    def _stored(self, chains: Chain, steps: range) -> Part | None:
        """The saved part with which these steps begin. Chains that it lacks are run now."""
        part = self._checkpoint.part(steps, self._executor) if self._checkpoint else None
        if not part or part.rows is None:
            return part
        missing = np.setdiff1d(np.arange(len(chains.number)), part.rows)
        if not len(missing):
            return part
        rest = self._take(_select(chains, missing), part.steps)
        order = np.argsort([*part.rows, *missing])
        chains, draws = _select(
            _join(0, (part.chains, part.draws), (rest.chains, rest.draws)), order
        )
        return part._replace(chains=chains, draws=draws)

    def _new(self, chains: Chain, steps: range) -> Part:
        part = self._take(chains, steps)
        if self._checkpoint:
            self._checkpoint.add(part)
        return part

    def _take(self, chains: Chain, steps: range) -> Part:
        pieces, room, depths = [], self._executor.room, np.array(self._options.depths, np.int32)
        for first in steps[::room]:
            stop, warmup = min(first + room, steps.stop), self._frozen.settings.warmup
            schedule = Schedule(np.int32(first), np.int32(stop), np.int32(warmup), depths)
            tuning, draws = self._executor.advance(chains, schedule)
            point = Point._make(x[:, -1] for x in draws.point)
            chains = chains._replace(state=chains.state._replace(point=point, tuning=tuning))
            pieces.append(draws)
        return Part(steps, chains, _join(1, *pieces))

    def _samples(self, part: Part, steps: slice, sites: tuple[str, ...]) -> dict[str, PyTree]:
        positions = part.draws.point.position[:, steps]
        count, length, size = positions.shape
        sets = np.zeros(count, np.uint32) if part.chains.data_set is None else part.chains.data_set
        items = positions.reshape(-1, size), sets.repeat(length)
        found = executors.mapped(
            _sites, items, self._density.sites(sites), self._density.arrays, devices=self._devices
        )
        found = key_order.map_leaves(lambda x: x.reshape(count, length, *x.shape[1:]), found)
        if self._checkpoint and part.samples is not None:
            found = self._checkpoint.with_stored_samples(found, part, steps)
        return found  # type: ignore[no-any-return]

    def _agreed(self, state: State) -> State:
        """Process 0's result. Machines round differently, and a cluster needs the same bits."""
        if options.spans_cluster(self._devices):
            state = jax.tree.map(np.array, state)
            with options.cluster_call(self._devices):
                _peers.barrier()
                division.gather([jax.tree.leaves(state), *[[]] * (_peers.count - 1)])
        return state


def _proposal(
    item: tuple[Chain, Array], frozen: Sampler, rest: Static, coordinates: Coordinates
) -> Array:
    """One try of `init`, as a position. The strategy `rest` is for the sites that it leaves out."""
    (chain, number), sampler = item, arguments.thaw(frozen)
    key = functools.reduce(jax.random.fold_in, (*chain.place, number), sampler.key)
    call = sampler.call.of_set(chain.data_set)
    values = given_starts.try_once(sampler, call, key, chain.place, rest.value)
    return jnp.concatenate([jnp.ravel(values[name]) for name, _ in coordinates.shapes], dtype=float)


def _sites(item: tuple[Array, Array], sites: Frozen, arrays: list[Array]) -> PyTree:
    return sites(*item, arrays)


def _select(tree: PyTree, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


def _join(axis: int, *trees: PyTree) -> Any:
    return jax.tree.map(lambda *xs: np.concatenate(xs, axis), *trees) if trees[1:] else trees[0]
