"""Routines: functions of pytrees that are compiled one by one, and called from a loop on the host.

An iterative method that is compiled whole must be compiled again for each of the user's functions.
Split into routines, the method's own parts are compiled once. A routine is a native kernel if that
is possible and likely to be faster, and otherwise an XLA program. Either computes one row at a
time, so it serves a batch of any size.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from jaxrig._compile import executables, lowering
from jaxrig._compile.kernel.graph import Unsupported
from jaxrig._compile.llvm import rows as native_rows
from jaxrig._compile.llvm.backend import Llvm, rough_compile_seconds
from jaxrig._compile.llvm.launch import NativeKernel, NativeProgram
from jaxrig._compile.xla import backend as xla
from jaxrig._config import state
from jaxrig._config.api import override
from jaxrig._hardware import devices as hardware
from jaxrig._hardware import views
from jaxrig._inputs import key_order
from jaxrig._jaxpr import cost as costs
from jaxrig._jaxpr.cost import Cost
from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._support import interrupts, jax_internals, versions
from jaxrig._support.collector import without_collecting
from jaxrig._support.type_aliases import Array, PyTree

Call: TypeAlias = Callable[[np.ndarray], None]
"""A routine that is bound to its arrays. Its argument is the indices of the rows to compute."""

F = TypeVar("F", bound=Callable[..., Any])

_compact_functions: set[Callable[..., Any]] = set()

_SETTINGS_IN_SIGNATURE = "compiler_tuning", "kernels"
_ASSUMED_CALLS = 1000  # of a routine, when its run time is weighed against its compile time
_ASSUMED_CALLS_PER_ROW = 5  # for each row that a routine is bound to
_SECONDS_TO_DISPATCH = 3e-5  # the overhead of calling an XLA program
_MAX_UNOPTIMISED_WORK = 30_000  # below this, dispatch takes most of an XLA call's time
MAX_WORK_ON_HOST = 100_000  # below this, a GPU's launch and transfer take longer than the host
_MAX_LAPACK_WORK = 64**3  # beyond which plain loops fall far behind LAPACK's blocked ones
_MIN_SECONDS_FOR_THREADS = 1e-3
_MAX_SECONDS_PER_TASK = 0.02  # Ctrl-C waits for a thread's task


class Batched(np.ndarray[Any, Any]):
    """An array whose first axis is the rows of a batch. Any other array is shared by all rows."""


class Signature(NamedTuple):
    """The cache key of a routine, beside its function: the arguments' types and the settings."""

    structure: PyTreeDef
    leaf_types: tuple[tuple[tuple[int, ...], Any, bool], ...]
    """The shape and dtype of one row of each leaf, and whether NumPy can read the leaf in place."""
    settings: Any

    @property
    def is_on_host(self) -> bool:
        return all(is_readable for _, _, is_readable in self.leaf_types)


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Apply the JAX settings that jaxrig's own numerical code assumes, whatever the user's are.

    A NaN is a result there and not an error, and ranks and dtypes are promoted as by default.
    """
    with (
        override(debug_nans=False, debug_infs=False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def compact(fn: F) -> F:
    """Mark a function to be compiled for small code, with loops over even its short axes."""
    _compact_functions.add(fn)
    return fn


class Routine(abc.ABC):
    """A function that has been traced for one row of its arguments. `of` makes one."""

    def __init__(self, jaxpr: ClosedJaxpr, rebuild: Callable[[Sequence[Array]], PyTree]) -> None:
        self.rebuild = rebuild
        """The function that builds the result's pytree from its leaves."""
        self._result_types = [(y.shape, y.dtype) for y in jaxpr.out_avals]
        self._input_types = [(x.shape, x.dtype) for x in jaxpr.in_avals]
        self._rows_so_far = 0

    @property
    @abc.abstractmethod
    def seconds(self) -> float:
        """The estimated time of one row, or 0 if rows must not be spread over threads."""

    @abc.abstractmethod
    def _bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        """Return a `Call` like that of `bind`, for use by one thread."""

    def new_results(self, count: int) -> list[Batched]:
        return [Batched((count, *shape), dtype) for shape, dtype in self._result_types]

    def bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        """Return a `Call` that reads `inputs` and writes `results`, in a batch of `count` rows.

        The call sees later changes to the `Batched` inputs, and spreads long work over the cores.
        """
        self._rows_so_far += count
        in_this_thread = self._bind(inputs, results, count)
        if count * self.seconds < _MIN_SECONDS_FOR_THREADS or count == 1:
            return in_this_thread
        cores = state.current("cores")

        def call(rows: np.ndarray) -> None:
            if (seconds := len(rows) * self.seconds) < _MIN_SECONDS_FOR_THREADS:
                in_this_thread(rows)
                return
            parts = min(len(rows), cores * math.ceil(seconds / cores / _MAX_SECONDS_PER_TASK))
            calls = (self._bind(inputs, results, count) for _ in range(parts))
            with ThreadPoolExecutor(cores, "jaxrig-routine") as pool:
                list(pool.map(lambda call, part: call(part), calls, np.array_split(rows, parts)))

        return call

    def bind_in_place(self, inputs: Sequence[Array], count: int) -> Call:
        """Return a `Call` whose results overwrite its first inputs."""
        assert self._can_work_in_place
        return self.bind(inputs, inputs[: len(self._result_types)], count)

    @functools.cached_property
    def _can_work_in_place(self) -> bool:
        return self._result_types == self._input_types[: len(self._result_types)]


class _NativeRoutine(Routine):
    """A routine that LLVM compiles."""

    def __init__(
        self, jaxpr: ClosedJaxpr, rebuild: Callable[..., PyTree], is_compact: bool
    ) -> None:
        super().__init__(jaxpr, rebuild)
        self._native = NativeProgram(jaxpr, num_item_leaves=0, is_compact=is_compact)
        layouts = self._native.layouts
        self._layout = layouts.for_whole_job(_ASSUMED_CALLS)
        self.estimate = Llvm.estimate_of(layouts, self._layout, 1)
        self._has_vectors = bool(self._layout.vector_loops) and not is_compact
        self._kernels: dict[bool, NativeKernel] = {}

    @functools.cached_property
    def _can_work_in_place(self) -> bool:
        """Whether the types match, and no result is a copy of an input that another overwrites."""
        results = self._native.program.results
        cells = ((k, x) for k, y in enumerate(results) for x in y.cells.flat if x.op == "input")
        is_overwritten = any(x.detail != k and x.detail < len(results) for k, x in cells)
        return super()._can_work_in_place and not is_overwritten

    @property
    def seconds(self) -> float:
        return self.estimate.each_item

    def _bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        typed = zip(inputs, self._input_types, strict=True)
        given = [np.asarray(x, dtype, order="C") for x, (_, dtype) in typed]
        return native_rows.bind(self._kernel(), given, results, count)

    def _kernel(self) -> NativeKernel:
        """Return the kernel, optimised if it has vectors or its use so far repays that.

        Optimisation changes no result.
        """
        repays = _ASSUMED_CALLS_PER_ROW * self._rows_so_far * self.seconds > self.estimate.compiling
        is_optimised = repays or self._has_vectors
        if is_optimised not in self._kernels:
            self._kernels[is_optimised] = NativeKernel(
                self._native.program, self._layout, is_optimised
            )
        return self._kernels[is_optimised]


class _XlaRoutine(Routine):
    """A routine that XLA compiles, which is dispatched once for each row."""

    def __init__(self, jaxpr: ClosedJaxpr, rebuild: Callable[..., PyTree], cost: Cost) -> None:
        super().__init__(jaxpr, rebuild)
        self._cost, platform = cost, hardware.default_devices()[0].platform
        options = lowering.safe_options(platform, cost.primitives)
        is_small = cost.work <= _MAX_UNOPTIMISED_WORK and not (cost.is_uneven or cost.mesh_devices)
        if platform == "cpu" and state.current("compiler_tuning") and is_small:
            options |= versions.QUICKEST_CPU_COMPILE
        self._jitted = jax.jit(
            functools.partial(jax.core.eval_jaxpr, jaxpr.jaxpr, jaxpr.consts),
            compiler_options=lowering.without_users_flags(options) or None,
        )

    @property
    def seconds(self) -> float:
        """A row's time, or 0 for callbacks (not thread-safe) and sharded data (uses all cores)."""
        is_serial = self._cost.is_foreign or self._cost.mesh_devices
        return 0 if is_serial else xla.item_seconds(self._cost, 1)

    def _bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        # Inputs that all rows share are put on a device once, and not at each call.
        given = [
            x if isinstance(x, Batched | jax.Array) else jax.device_put(np.asarray(x))
            for x in inputs
        ]
        x64 = jax_internals.option("jax_enable_x64")

        def call(rows: np.ndarray) -> None:
            try:
                with own_settings(), jax.enable_x64(x64):  # a new thread has its own settings
                    for row in rows.tolist():
                        found = self._jitted(*(row_of(x, row) for x in given))
                        # Wait for all results before writing any, since XLA may read in place.
                        for y, value in zip(results, [*map(views.numpy_view, found)], strict=True):
                            y[row] = value
            except jax.errors.JaxRuntimeError as error:
                if interrupts.is_wrapped_interrupt(error):
                    raise KeyboardInterrupt from None
                raise

        return call


def of(fn: Callable[..., PyTree], structure: PyTreeDef, leaves: Sequence[Array]) -> Routine:
    """Return the routine of `fn` for these flattened arguments. It is cached by their signature."""
    return _compile(fn, signature(structure, leaves))


def signature(structure: PyTreeDef, leaves: Sequence[Array]) -> Signature:
    settings = jax_internals.trace_context(), *map(state.current, _SETTINGS_IN_SIGNATURE)
    return Signature(structure, tuple(map(_leaf_type, leaves)), settings)


def row_of(x: Array, row: int) -> Array:
    """Return one row of a `Batched` array, or the whole of a shared one."""
    return np.asarray(x)[row, ...] if isinstance(x, Batched) else x


def _leaf_type(x: Array) -> tuple[tuple[int, ...], Any, bool]:
    if type(x) is Batched:
        return x.shape[1:], x.dtype, True
    if not isinstance(x, jax.Array):
        return (x := np.asarray(x)).shape, x.dtype, True
    is_off_host = len(x.sharding.device_set) > 1 or hardware.is_on_accelerator(x)
    return x.shape, x.dtype, not (is_off_host or is_key_array(x))


@executables.cached
def _compile(fn: Callable[..., PyTree], signature: Signature) -> Routine:
    """Trace `fn` for one row, and choose between LLVM and XLA for it."""
    structure: Any = signature.structure
    structures: list[Any] = []

    def flat_call(*leaves: Array) -> list[Array]:
        results, results_structure = jax.tree.flatten(found := fn(*structure.unflatten(leaves)))
        structures.append((results_structure, key_order.of(found)))
        return results

    def rebuild(leaves: Sequence[Array]) -> PyTree:
        return key_order.restore(structures[0][0].unflatten(leaves), structures[0][1])

    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    types = [
        jax.ShapeDtypeStruct(shape, canonical(dtype)) for shape, dtype, _ in signature.leaf_types
    ]
    with own_settings(), without_collecting():
        jaxpr = jax.make_jaxpr(flat_call)(*types)
        cost = costs.estimate(jaxpr.jaxpr)
        if signature.is_on_host and (native := _native_if_faster(fn, jaxpr, rebuild, cost)):
            return native
    return _XlaRoutine(jaxpr, rebuild, cost)


def suits_native(cost: Cost) -> bool:
    """Return whether a function that takes one item at a time may run as a native kernel."""
    is_required = "jaxrig_kernel" in cost.primitives and state.current("kernels") != "auto"
    if is_required or cost.is_foreign or cost.mesh_devices or not state.current("compiler_tuning"):
        return False
    is_on_accelerator = hardware.is_accelerator(hardware.default_devices()[0])
    is_heavy = is_on_accelerator and cost.work > MAX_WORK_ON_HOST
    return not is_heavy and cost.lapack_work <= _MAX_LAPACK_WORK


def _native_if_faster(
    fn: Any, jaxpr: ClosedJaxpr, rebuild: Callable[..., PyTree], cost: Cost
) -> _NativeRoutine | None:
    """Return a native routine, unless there can be none or XLA's is likely to take less time."""
    if not suits_native(cost):
        return None
    each = _SECONDS_TO_DISPATCH + xla.item_seconds(cost, 1)
    xla_seconds = xla.compile_seconds(cost) + _ASSUMED_CALLS * each
    if fn not in _compact_functions and rough_compile_seconds(jaxpr.jaxpr) > xla_seconds:
        return None
    try:
        native = _NativeRoutine(jaxpr, rebuild, fn in _compact_functions)
    except Unsupported:
        return None
    return native if native.estimate.total(_ASSUMED_CALLS) <= xla_seconds else None
