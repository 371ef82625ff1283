"""Two ways to compile the loop of `trajectories` with a density, and to run it for all chains.

`Linked` suits a few chains on the CPU, and compiles little. `Mapped` serves every other case.
"""

import abc
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._compile import backends, executables, routines
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.kernel.rules import calls
from jaxrig._compile.llvm import rows as native_rows
from jaxrig._compile.llvm.columns import ByColumns
from jaxrig._compile.llvm.launch import NativeKernel, NativeProgram
from jaxrig._compile.llvm.links import Link
from jaxrig._compile.program import Program
from jaxrig._config import state as settings
from jaxrig._hardware import devices as hardware
from jaxrig._inputs import key_order
from jaxrig._parallel import api as parallel
from jaxrig._parallel import options
from jaxrig._parallel.host import native
from jaxrig._parallel.options import Devices
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts import trajectories
from jaxrig._sampling.nuts.density import Density
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.trajectories import Draw, Point, Schedule, Sizes, State, StepSizeTuning
from jaxrig._sampling.stepper import Chain
from jaxrig._support import jax_internals, timeline
from jaxrig._support.collector import without_collecting
from jaxrig._support.type_aliases import Array, PyTree

_MAX_LINKED_CHAINS = 64  # more chains repay a kernel of their own, with one in each lane
_ASSUMED_GRADIENTS = 10_000  # for each chain, when running is weighed against compiling
_XLA_LOOP_COMPILE_SECONDS = 1.0
_XLA_STEP_SECONDS = 2e-6
_MIN_SECONDS_FOR_THREADS = 4e-4

_WIDTH_MULTIPLE = 8
_MIN_CAPACITY, _MAX_CAPACITY, _BUFFER_VALUES = 16, 512, 2**13
_MAX_ROUNDING_ERROR = 1000  # times the usual one, at any single point


class Executor(abc.ABC):
    """The compiled density and the compiled loop of NUTS, which take and return NumPy arrays."""

    density: Density
    devices: Devices
    capacity: int
    """The largest number of draws in one call of `advance`."""

    def close(self) -> None:  # noqa: B027
        """End any threads."""

    @abc.abstractmethod
    def evaluate(self, positions: np.ndarray, sets: np.ndarray | None) -> Point:
        """Return the potential and its gradient at each position, for the data set of its row."""

    @abc.abstractmethod
    def advance(self, chains: Chain, schedule: Schedule) -> tuple[StepSizeTuning, Draw]:
        """Run `trajectories.advance` for each chain, and return only the filled rows of draws."""

    def reproduces(self, chains: Chain, points: Point | None = None) -> bool:
        """Return whether the density gives the potentials that were stored with some points.

        The points are shaped (chains, points, ...), and default to the chains' current ones. The
        tolerance allows for another compiler's rounding, which is large at a few points if the
        model is ill-conditioned.
        """
        points = points or Point._make(x[:, None] for x in chains.state.point)
        count, length, size = points.position.shape
        if (size, points.position.dtype) != (self.density.coordinates.size, self.density.dtype):
            return False
        sets = None if chains.data_set is None else chains.data_set.repeat(length)
        new = self.evaluate(points.position.reshape(-1, size), sets).potential
        old, eps = points.potential, np.finfo(self.density.dtype).eps
        with np.errstate(all="ignore"):
            errors = abs(new.reshape(count, length) - old) / (eps**0.25 + eps**0.7 * abs(old))
        errors = np.where(np.isfinite(old), errors, 0)
        return bool(errors.max() <= _MAX_ROUNDING_ERROR and (np.median(errors, axis=1) <= 1).all())


def choose(density: Density, chains: int, depth: int, devices: Devices) -> Executor:
    """Return the executor that should finish sooner, counting the time to compile."""
    if _may_link(chains, devices) and routines.suits_native(density.program.cost):
        program, gradients = density.program, chains * _ASSUMED_GRADIENTS
        xla_seconds = backends.Xla(program).estimate(1).total(gradients)
        xla_seconds += _XLA_LOOP_COMPILE_SECONDS + gradients * _XLA_STEP_SECONDS
        native_density = _native_density(program)
        if native_density and native_density.estimate.total(gradients) <= xla_seconds:
            return Linked(density, native_density, depth, devices)
    return Mapped(density, chains, depth, devices)


@contextlib.contextmanager
def compiling_ahead(size: int, chains: int, depth: int, devices: Devices) -> Iterator[None]:
    """Compile the loop for a density of this size in the background, if `Linked` may need it."""
    with ThreadPoolExecutor(1, "jaxrig") as pool:
        if size and _may_link(chains, devices):
            loop = _native_loop(*_padded_sizes(size), jax.dtypes.canonicalize_dtype(float), depth)
            if not loop.native.has_kernel:  # if this fails, so will the first segment
                pool.submit(settings.carry_scope(loop.native.kernel), 1)
        yield


def map_to_numpy(fn: Callable[..., PyTree], items: PyTree, *args: Any, devices: Devices) -> Any:
    """Call `map` without a progress bar, and return NumPy arrays."""
    found = parallel.map_pytree(fn, items, args, devices=devices, progress=False)
    return key_order.map_leaves(np.asarray, found)


def local_devices(devices: Devices) -> Devices:
    """Return the devices for the search for starts, whose calls may differ between processes."""
    return "local" if options.spans_cluster(devices) else devices


def _may_link(chains: int, devices: Devices) -> bool:
    """Return whether the settings, the devices and the number of chains allow `Linked`."""
    given = options.parse(devices=devices)
    is_elsewhere = given.spans_cluster or any(map(hardware.is_accelerator, given.devices or ()))
    is_forbidden = settings.current("deterministic") or jax_internals.option("jax_disable_jit")
    return chains <= _MAX_LINKED_CHAINS and not (is_elsewhere or is_forbidden)


class _NativeDensity(NamedTuple):
    """A density as a native program for one position at a time."""

    native: NativeProgram
    columns: ByColumns
    estimate: backends.Estimate


@executables.cached
def _native_density(program: Program) -> _NativeDensity | None:
    columns = ByColumns.of(program.body, 1)
    try:
        native = NativeProgram(columns.jaxpr, 0)
    except Unsupported:
        return None
    estimate = backends.Llvm.estimate_of(native.layouts, native.layouts.along_data, 1)
    return _NativeDensity(native, columns, estimate)


class Mapped(Executor):
    """The loop and the density as one function for `map`, on any back end and any devices."""

    def __init__(self, density: Density, chains: int, depth: int, devices: Devices) -> None:
        self.density, self.devices = density, devices
        is_many = chains > _MAX_LINKED_CHAINS
        self.capacity = _MIN_CAPACITY if is_many else _capacity(density.coordinates.size)
        self._sizes = Sizes(self.capacity, depth, is_alone=False)

    def evaluate(self, positions: np.ndarray, sets: np.ndarray | None) -> Point:
        items, devices = (positions, sets), local_devices(self.devices)
        return Point(positions, *map_to_numpy(_potential, items, self.density, devices=devices))

    def advance(self, chains: Chain, schedule: Schedule) -> tuple[StepSizeTuning, Draw]:
        tuning, draws = map_to_numpy(
            _advance, chains, self.density, schedule, self._sizes, devices=self.devices
        )
        return tuning, jax.tree.map(lambda x: x[:, : schedule.stop - schedule.first], draws)


def _potential(item: tuple[Array, Array | None], density: Density) -> tuple[Array, Array]:
    return density.potential(item[1])(item[0])


def _advance(chain: Chain, density: Density, schedule: Schedule, sizes: Sizes) -> PyTree:
    potential = density.potential(chain.data_set)
    return trajectories.advance(chain.state, schedule, potential, sizes)


class Linked(Executor):
    """The density as one native kernel, and the loop as another that calls it by its address.

    The loop pads its vectors, so it serves many models, and an edit compiles only the density.
    Each thread runs one chain at a time.
    """

    def __init__(
        self, density: Density, native_density: _NativeDensity, depth: int, devices: Devices
    ) -> None:
        self.density, self.devices, self._size = density, devices, density.coordinates.size
        self._width, self._rank = _padded_sizes(self._size)
        self.capacity, self._depth = _capacity(self._width), depth
        self._kernel, self._columns = native_density.native.kernel(1), native_density.columns
        self._consts = functools.cache(self._compute_consts)
        self._links: dict[tuple[int, int], Link] = {}
        given = options.parse(devices=devices).devices
        self._threads = len(given) if given else settings.current("cores")
        self._pool, self._seconds_per_draw = ThreadPoolExecutor(self._threads, "jaxrig"), 0.0

    def close(self) -> None:
        self._pool.shutdown()

    def evaluate(self, positions: np.ndarray, sets: np.ndarray | None) -> Point:
        count, positions = len(positions), np.ascontiguousarray(positions)
        results = self._kernel.new_results(count)
        for index in [0] if sets is None else np.unique(sets).tolist():
            rows = np.arange(count) if sets is None else np.flatnonzero(sets == index)
            native_rows.bind(self._kernel, [positions, *self._consts(index)], results, count)(rows)
        return Point(positions, *results)

    def advance(self, chains: Chain, schedule: Schedule) -> tuple[StepSizeTuning, Draw]:
        count, draws = len(chains.number), int(schedule.stop - schedule.first)
        loop = _native_loop(self._width, self._rank, self.density.dtype, self._depth)
        sets = np.zeros(count, int) if chains.data_set is None else chains.data_set
        links = np.stack([self._link(*pair).words for pair in enumerate(sets.tolist())])
        state = _pad_state(chains.state, self._width, self._rank)
        kernel, leaves = loop.native.kernel(1), jax.tree.leaves((state, schedule, links))
        inputs, results = list(map(np.ascontiguousarray, leaves)), kernel.new_results(count)
        self._run(kernel, inputs, results, draws)
        tuning, found = loop.results.unflatten(results)
        filled = slice(None), slice(draws), slice(self._size)
        return tuning, jax.tree.map(lambda x: x[filled[: x.ndim]], found)

    def _run(
        self, loop: NativeKernel, inputs: list[Array], results: list[Array], draws: int
    ) -> None:
        """Run the loop for every chain, on several threads unless the work is too brief."""
        count, events = len(results[0]), []
        waiting = iter(range(count))

        def work(worker: int) -> None:
            run = native_rows.bind(loop, inputs, results, count)
            for row in waiting:
                started = time.perf_counter()
                run(np.array([row]))
                events.append((worker, row, started, time.perf_counter()))

        is_brief = draws * self._seconds_per_draw < _MIN_SECONDS_FOR_THREADS
        threads = 1 if is_brief else min(self._threads, count)
        helpers = [self._pool.submit(work, k) for k in range(1, threads)]
        work(0)
        for helper in helpers:
            helper.result()
        for worker, row, started, ended in events:
            timeline.record(f"cpu:{worker}", "compute", started, ended, range(row, row + 1))
        self._seconds_per_draw = sum(ended - started for *_, started, ended in events) / draws

    def _compute_consts(self, index: int) -> list[np.ndarray]:
        """Run the density's prologue on one data set, and lay the results out for its kernel."""
        program = self.density.program
        typed = zip(self.density.broadcast_args(index), program.broadcast_types, strict=True)
        args = [x if isinstance(x, jax.Array) else np.asarray(x, t.dtype) for x, t in typed]
        consts = native.body_consts(program, hardware.default_devices()[0], args)
        return self._columns.arranged(consts)

    def _link(self, row: int, index: int) -> Link:
        """Return the link through which the chain in `row` calls the density of set `index`."""
        if (row, index) not in self._links:
            offsets = self._width, 0  # of the potential and of its gradient
            self._links[row, index] = Link(self._kernel, self._consts(index), self._width, offsets)
        return self._links[row, index]


class _NativeLoop(NamedTuple):
    native: NativeProgram
    results: Any
    """The pytree structure of the loop's results."""


@executables.cached
def _native_loop(width: int, rank: int, dtype: np.dtype[Any], depth: int) -> _NativeLoop:
    """Trace the loop for padded vectors, with a call through a link in place of the density."""

    def advance(state: State, schedule: Schedule, link: jax.Array) -> tuple[StepSizeTuning, Draw]:
        def potential(position: Array) -> tuple[Array, Array]:
            found = calls.call(link, position, width + 1)
            return found[width], found[:width]

        if rank < width:  # `_pad_state` has transposed the directions
            directions = state.metric.directions.T
            state = state._replace(metric=state.metric._replace(directions=directions))
        sizes = Sizes(_capacity(width), depth, is_alone=True)
        return trajectories.advance(state, schedule, potential, sizes)

    x, number, count = np.zeros(width, dtype), np.zeros((), dtype), np.int32(0)
    metric = Metric(x[None], np.zeros((rank, width), dtype), np.zeros((1, rank), dtype))
    time_limits, seed = np.zeros(2, dtype), np.zeros(2, np.uint32)
    state = State(Point(x, number, x), StepSizeTuning(*[number] * 4), metric, time_limits, seed)
    schedule = Schedule(count, count, count, np.zeros(2, np.int32))
    with routines.own_settings(), without_collecting():
        jaxpr, results = jax.make_jaxpr(advance, return_shape=True)(state, schedule, Link.BLANK)
    return _NativeLoop(NativeProgram(jaxpr, 0, is_compact=True), jax.tree.structure(results))


def _padded_sizes(size: int) -> tuple[int, int]:
    """Return the width of the loop's vectors, and the rank of its metric."""
    width = -(-size // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    return width, width if (rank := metrics.rank(size)) == size else rank


def _capacity(width: int) -> int:
    """Return the number of rows in the loop's buffer of draws."""
    return min(max(_MIN_CAPACITY, _BUFFER_VALUES // width), _MAX_CAPACITY)


def _pad_state(state: State, width: int, rank: int) -> State:
    """Pad the chains' state with zeros, to the sizes of the compiled loop.

    A low-rank metric's directions are transposed, so that SIMD vectors run along the longer axis.
    `ByColumns` does the same for constants, but not for inputs with a row for each chain.
    """

    def pad(x: np.ndarray, *sizes: int) -> np.ndarray:
        whole = np.zeros((*x.shape[: -len(sizes)], *sizes), x.dtype)
        whole[tuple(map(slice, x.shape))] = x
        return whole

    (position, potential, gradient), metric = state.point, state.metric
    return state._replace(
        point=Point(pad(position, width), potential, pad(gradient, width)),
        metric=Metric(
            pad(metric.scale, width),
            pad(metric.directions.mT if rank < width else metric.directions, rank, width),
            pad(metric.stretch, rank),
        ),
    )
