"""Two ways to compile the loop of `trajectories` with a density, and to run it for all chains."""

import abc
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig import _jax_internals, _timeline
from jaxrig._collector import without_collecting
from jaxrig._compile import backends, executables, routines
from jaxrig._compile.kernel import calls
from jaxrig._compile.kernel.graph import Unsupported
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
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._parallel.options import Devices
from jaxrig._sampling.chains import Chain
from jaxrig._sampling.nuts import metric as metrics
from jaxrig._sampling.nuts import trajectories
from jaxrig._sampling.nuts.density import Density
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._sampling.nuts.trajectories import Draw, Point, Schedule, Sizes, State, Tuning

_MOST_LINKED_CHAINS = 64  # more repay a kernel of their own, with a chain in each lane
_GRADIENTS = 10_000  # that a chain is taken to need, when its running is weighed against compiling
_SECONDS_FOR_XLAS_LOOP = 1.0  # to compile it
_SECONDS_OF_XLAS_STEP = 2e-6
_LEAST_SECONDS_FOR_THREADS = 4e-4

_WIDTH_STEP = 8
_LEAST_ROOM, _MOST_ROOM, _ROOM_VALUES = 16, 512, 2**13


class Executor(abc.ABC):
    room: int
    """The most draws in one call."""

    def close(self) -> None:  # noqa: B027
        """End any threads."""

    @abc.abstractmethod
    def evaluate(self, positions: np.ndarray, sets: np.ndarray | None) -> Point:
        """The potential and its gradient at each row, for that row's set."""

    @abc.abstractmethod
    def advance(self, chains: Chain, schedule: Schedule) -> tuple[Tuning, Draw]:
        """As `trajectories.advance` for each chain, with only the rows that are filled."""


def choose(density: Density, chains: int, depth: int, devices: Devices) -> Executor:
    if _may_link(chains, devices) and routines.suits_native(density.program.cost):
        program, gradients = density.program, chains * _GRADIENTS
        xlas = backends.Xla(program).estimate(1).total(gradients)
        xlas += _SECONDS_FOR_XLAS_LOOP + gradients * _SECONDS_OF_XLAS_STEP
        if (callee := _callee(program)) and callee.estimate.total(gradients) <= xlas:
            return Linked(density, callee, depth, devices)
    return Mapped(density, chains, depth, devices)


@contextlib.contextmanager
def compiling_ahead(size: int, chains: int, depth: int, devices: Devices) -> Iterator[None]:
    """Compile the loop for a density of this size meanwhile, if that is likely to be linked."""
    with ThreadPoolExecutor(1, "jaxrig") as pool:
        if size and _may_link(chains, devices):
            loop = _loop(*_padded_sizes(size), jax.dtypes.canonicalize_dtype(float), depth)
            if not loop.native.has_kernel:  # if this fails, so will the first segment
                pool.submit(settings.carry_scope(loop.native.kernel), 1)
        yield


def mapped(fn: Callable[..., PyTree], items: PyTree, *args: Any, devices: Devices) -> Any:
    """`map`, with NumPy's arrays as its results."""
    found = parallel.map_pytree(fn, items, args, devices=devices, progress=False)
    return key_order.map_leaves(np.asarray, found)


def local(devices: Devices) -> Devices:
    """For the search for starts, in which the processes of a cluster may take different turns."""
    return "local" if options.spans_cluster(devices) else devices


def _may_link(chains: int, devices: Devices) -> bool:
    given = options.parse(devices=devices)
    is_elsewhere = given.spans_cluster or any(map(hardware.is_accelerator, given.devices or ()))
    is_forbidden = settings.current("deterministic") or _jax_internals.option("jax_disable_jit")
    return chains <= _MOST_LINKED_CHAINS and not (is_elsewhere or is_forbidden)


class _Callee(NamedTuple):
    """A density as a native program for one position at a time."""

    native: NativeProgram
    columns: ByColumns
    estimate: backends.Estimate


@executables.cached
def _callee(program: Program) -> _Callee | None:
    columns = ByColumns.of(program.body, 1)
    try:
        native = NativeProgram(columns.jaxpr, 0)
    except Unsupported:
        return None
    estimate = backends.Llvm.estimate_of(native.layouts, native.layouts.along_data, 1)
    return _Callee(native, columns, estimate)


class Mapped(Executor):
    """The loop and the density as one function for `map`, on any back end and any devices."""

    def __init__(self, density: Density, chains: int, depth: int, devices: Devices) -> None:
        self._density, self._devices = density, devices
        self.room = _LEAST_ROOM if chains > _MOST_LINKED_CHAINS else _room(density.coordinates.size)
        self._sizes = Sizes(self.room, depth, is_alone=False)

    def evaluate(self, positions: np.ndarray, sets: np.ndarray | None) -> Point:
        return Point(
            positions,
            *mapped(_potential, (positions, sets), self._density, devices=local(self._devices)),
        )

    def advance(self, chains: Chain, schedule: Schedule) -> tuple[Tuning, Draw]:
        tuning, draws = mapped(
            _advance, chains, self._density, schedule, self._sizes, devices=self._devices
        )
        return tuning, jax.tree.map(lambda x: x[:, : schedule.stop - schedule.first], draws)


def _potential(item: tuple[Array, Array | None], density: Density) -> tuple[Array, Array]:
    return density.potential(item[1])(item[0])


def _advance(chain: Chain, density: Density, schedule: Schedule, sizes: Sizes) -> PyTree:
    potential = density.potential(chain.data_set)
    return trajectories.advance(chain.state, schedule, potential, sizes)


class Linked(Executor):
    """The density as a native kernel, which a second kernel with the loop calls.

    That one pads its vectors, so it serves many models, and an edit compiles only the density.
    Each thread runs one chain at a time.
    """

    def __init__(self, density: Density, callee: _Callee, depth: int, devices: Devices) -> None:
        self._density, self._size = density, density.coordinates.size
        self._width, self._rank = _padded_sizes(self._size)
        self.room, self._depth = _room(self._width), depth
        self._kernel, self._columns = callee.native.kernel(1), callee.columns
        self._consts = functools.cache(self._compute_consts)
        self._links: dict[tuple[int, int], Link] = {}
        given = options.parse(devices=devices).devices
        self._threads = len(given) if given else settings.current("cores")
        self._pool, self._seconds_of_a_draw = ThreadPoolExecutor(self._threads, "jaxrig"), 0.0

    def close(self) -> None:
        self._pool.shutdown()

    def evaluate(self, positions: np.ndarray, sets: np.ndarray | None) -> Point:
        count, positions = len(positions), np.ascontiguousarray(positions)
        results = self._kernel.new_results(count)
        for index in [0] if sets is None else np.unique(sets).tolist():
            rows = np.arange(count) if sets is None else np.flatnonzero(sets == index)
            native_rows.bind(self._kernel, [positions, *self._consts(index)], results, count)(rows)
        return Point(positions, *results)

    def advance(self, chains: Chain, schedule: Schedule) -> tuple[Tuning, Draw]:
        count, draws = len(chains.number), int(schedule.stop - schedule.first)
        loop = _loop(self._width, self._rank, self._density.dtype, self._depth)
        sets = np.zeros(count, int) if chains.data_set is None else chains.data_set
        links = np.stack([self._link(*pair).words for pair in enumerate(sets.tolist())])
        leaves = jax.tree.leaves((_padded(chains.state, self._width, self._rank), schedule, links))
        kernel = loop.native.kernel(1)
        inputs, results = list(map(np.ascontiguousarray, leaves)), kernel.new_results(count)
        self._run(kernel, inputs, results, draws)
        tuning, found = loop.results.unflatten(results)
        filled = slice(None), slice(draws), slice(self._size)
        return tuning, jax.tree.map(lambda x: x[filled[: x.ndim]], found)

    def _run(
        self, loop: NativeKernel, inputs: list[Array], results: list[Array], draws: int
    ) -> None:
        count, events = len(results[0]), []
        waiting = iter(range(count))

        def work(worker: int) -> None:
            run = native_rows.bind(loop, inputs, results, count)
            for row in waiting:
                started = time.perf_counter()
                run(np.array([row]))
                events.append((worker, row, started, time.perf_counter()))

        is_brief = draws * self._seconds_of_a_draw < _LEAST_SECONDS_FOR_THREADS
        threads = 1 if is_brief else min(self._threads, count)
        helpers = [self._pool.submit(work, k) for k in range(1, threads)]
        work(0)
        for helper in helpers:
            helper.result()
        for worker, row, started, ended in events:
            _timeline.record(f"cpu:{worker}", "compute", started, ended, range(row, row + 1))
        self._seconds_of_a_draw = sum(ended - started for *_, started, ended in events) / draws

    def _compute_consts(self, index: int) -> list[np.ndarray]:
        program = self._density.program
        typed = zip(self._density.broadcast_args(index), program.broadcast_types, strict=True)
        args = [x if isinstance(x, jax.Array) else np.asarray(x, t.dtype) for x, t in typed]
        consts = native.body_consts(program, hardware.default_devices()[0], args)
        return self._columns.arranged(consts)

    def _link(self, row: int, index: int) -> Link:
        if (row, index) not in self._links:
            places = self._width, 0  # of the potential and of its gradient
            self._links[row, index] = Link(self._kernel, self._consts(index), self._width, places)
        return self._links[row, index]


class _Loop(NamedTuple):
    native: NativeProgram
    results: Any
    """The structure of its results."""


@executables.cached
def _loop(width: int, rank: int, dtype: np.dtype[Any], depth: int) -> _Loop:
    def advance(state: State, schedule: Schedule, link: jax.Array) -> tuple[Tuning, Draw]:
        def potential(position: Array) -> tuple[Array, Array]:
            found = calls.call(link, position, width + 1)
            return found[width], found[:width]

        if rank < width:  # `_padded` has transposed them
            state = state._replace(
                metric=state.metric._replace(directions=state.metric.directions.T)
            )
        sizes = Sizes(_room(width), depth, is_alone=True)
        return trajectories.advance(state, schedule, potential, sizes)

    x, number, count = np.zeros(width, dtype), np.zeros((), dtype), np.int32(0)
    metric = Metric(x[None], np.zeros((rank, width), dtype), np.zeros((1, rank), dtype))
    reach, seed = np.zeros(2, dtype), np.zeros(2, np.uint32)
    state = State(Point(x, number, x), Tuning(*[number] * 4), metric, reach, seed)
    schedule = Schedule(count, count, count, np.zeros(2, np.int32))
    with routines.own_settings(), without_collecting():
        jaxpr, results = jax.make_jaxpr(advance, return_shape=True)(state, schedule, Link.BLANK)
    return _Loop(NativeProgram(jaxpr, 0, is_compact=True), jax.tree.structure(results))


def _padded_sizes(size: int) -> tuple[int, int]:
    """Of the loop's vectors, and of its metric's rank."""
    width = -(-size // _WIDTH_STEP) * _WIDTH_STEP
    return width, width if (rank := metrics.rank(size)) == size else rank


def _room(width: int) -> int:
    return min(max(_LEAST_ROOM, _ROOM_VALUES // width), _MOST_ROOM)


def _padded(state: State, width: int, rank: int) -> State:
    """Pad the chains' state with zeros, to the sizes of the compiled loop.

    A low-rank metric's directions are transposed, so that vectors run along the longer axis.
    """

    def padded(x: np.ndarray, *sizes: int) -> np.ndarray:
        whole = np.zeros((*x.shape[: -len(sizes)], *sizes), x.dtype)
        whole[tuple(map(slice, x.shape))] = x
        return whole

    (position, potential, gradient), metric = state.point, state.metric
    return state._replace(
        point=Point(padded(position, width), potential, padded(gradient, width)),
        metric=Metric(
            padded(metric.scale, width),
            padded(metric.directions.mT if rank < width else metric.directions, rank, width),
            padded(metric.stretch, rank),
        ),
    )
