"""Functions of pytrees that are compiled one by one, and called from a loop on the host.

An iterative method that is compiled whole must be compiled again for each of the user's functions.
As routines, its own parts are compiled once. A routine is a native kernel if it can be one, and
otherwise a program of XLA's. Either computes one row at a time, so it serves a batch of any size.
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

from jaxrig import _interrupts, _jax_internals, _versions
from jaxrig._collector import without_collecting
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
from jaxrig._jaxpr.traversal import Array
from jaxrig._types import PyTree

Call: TypeAlias = Callable[[np.ndarray], None]
"""Computes the rows at some indices, of arrays that were chosen beforehand."""

F = TypeVar("F", bound=Callable[..., Any])

_compact: set[Callable[..., Any]] = set()

_SETTINGS = "compiler_tuning", "kernels"
_CALLS = 1000  # that a routine is taken to get, when its running is weighed against compiling
_CALLS_FOR_EACH_ROW = 5  # that it is bound to
_SECONDS_TO_DISPATCH = 3e-5  # one of XLA's programs
_MOST_UNOPTIMISED_WORK = 30_000  # up to which Python takes most of such a call's time
MOST_WORK_ON_HOST = 100_000  # beside an accelerator, where a launch and a transfer take longer
_MOST_LAPACK_WORK = 64**3  # beyond which plain loops fall far behind LAPACK's blocked ones
_LEAST_SECONDS_FOR_THREADS = 1e-3
_LONGEST_PART = 0.02  # seconds, for which Ctrl-C may have to wait


class Batched(np.ndarray[Any, Any]):
    """An array whose first axis counts the rows of a batch. All rows share any other array."""


class Signature(NamedTuple):
    """All that a routine depends on, beside its function."""

    structure: PyTreeDef
    kinds: tuple[tuple[tuple[int, ...], Any, bool], ...]
    """For one row of each leaf: its shape, its type, and whether NumPy can read it in place."""
    settings: Any

    @property
    def is_on_host(self) -> bool:
        return all(is_readable for _, _, is_readable in self.kinds)


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """JAX's settings for jaxrig's own methods, in which a NaN is an outcome and no error."""
    with (
        override(debug_nans=False, debug_infs=False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def compact(fn: F) -> F:
    """Mark a function that should compile soon, with loops over even its small axes."""
    _compact.add(fn)
    return fn


class Routine(abc.ABC):
    """A function that has been traced for one row of its arguments. `of` makes one."""

    def __init__(self, jaxpr: ClosedJaxpr, rebuild: Callable[[Sequence[Array]], PyTree]) -> None:
        self.rebuild = rebuild
        """Makes the function's result from its leaves."""
        self._result_types = [(y.shape, y.dtype) for y in jaxpr.out_avals]
        self._input_types = [(x.shape, x.dtype) for x in jaxpr.in_avals]
        self._rows_so_far = 0

    @property
    @abc.abstractmethod
    def seconds(self) -> float:
        """The estimated time of one row."""

    @abc.abstractmethod
    def _bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        """As `bind`, for one thread."""

    def new_results(self, count: int) -> list[Batched]:
        return [Batched((count, *shape), dtype) for shape, dtype in self._result_types]

    def bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        """The call that reads these leaves and writes those, in a batch of `count` rows.

        It sees later changes to the `Batched` inputs.
        """
        self._rows_so_far += count
        alone = self._bind(inputs, results, count)
        if count * self.seconds < _LEAST_SECONDS_FOR_THREADS or count == 1:
            return alone
        cores = state.current("cores")

        def call(rows: np.ndarray) -> None:
            if (seconds := len(rows) * self.seconds) < _LEAST_SECONDS_FOR_THREADS:
                alone(rows)
                return
            parts = min(len(rows), cores * math.ceil(seconds / cores / _LONGEST_PART))
            calls = (self._bind(inputs, results, count) for _ in range(parts))
            with ThreadPoolExecutor(cores, "jaxrig-routine") as pool:
                list(pool.map(lambda call, part: call(part), calls, np.array_split(rows, parts)))

        return call

    def bind_in_place(self, inputs: Sequence[Array], count: int) -> Call:
        """As `bind`, for a function whose results replace its first inputs."""
        assert self._can_work_in_place
        return self.bind(inputs, inputs[: len(self._result_types)], count)

    @functools.cached_property
    def _can_work_in_place(self) -> bool:
        return self._result_types == self._input_types[: len(self._result_types)]


class _Native(Routine):
    def __init__(
        self, jaxpr: ClosedJaxpr, rebuild: Callable[..., PyTree], is_compact: bool
    ) -> None:
        super().__init__(jaxpr, rebuild)
        self._native = NativeProgram(jaxpr, 0, is_compact=is_compact)
        layouts = self._native.layouts
        self._layout = layouts.for_whole_job(_CALLS)
        self.estimate = Llvm.estimate_of(layouts, self._layout, 1)
        self._has_vectors = bool(self._layout.vector_loops) and not is_compact
        self._kernels: dict[bool, NativeKernel] = {}

    @functools.cached_property
    def _can_work_in_place(self) -> bool:
        """A result that is another place's input would be copied after that had been replaced."""
        results = self._native.program.results
        cells = ((k, x) for k, y in enumerate(results) for x in y.cells.flat if x.op == "input")
        return super()._can_work_in_place and not any(
            k != x.detail < len(results) for k, x in cells
        )

    @property
    def seconds(self) -> float:
        return self.estimate.each_item

    def _bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        typed = zip(inputs, self._input_types, strict=True)
        given = [np.asarray(x, dtype, order="C") for x, (_, dtype) in typed]
        return native_rows.bind(self._kernel(), given, results, count)

    def _kernel(self) -> NativeKernel:
        """Scalar code is optimised only once its use repays that. It changes no result."""
        repays = _CALLS_FOR_EACH_ROW * self._rows_so_far * self.seconds > self.estimate.compiling
        is_optimised = repays or self._has_vectors
        if is_optimised not in self._kernels:
            self._kernels[is_optimised] = NativeKernel(
                self._native.program, self._layout, is_optimised
            )
        return self._kernels[is_optimised]


class _InXla(Routine):
    def __init__(self, jaxpr: ClosedJaxpr, rebuild: Callable[..., PyTree], cost: Cost) -> None:
        super().__init__(jaxpr, rebuild)
        self._cost, platform = cost, hardware.default_devices()[0].platform
        options = lowering.safe_options(platform, cost.primitives)
        is_small = cost.work <= _MOST_UNOPTIMISED_WORK and not (cost.is_uneven or cost.mesh_devices)
        if platform == "cpu" and state.current("compiler_tuning") and is_small:
            options |= _versions.QUICKEST_CPU_COMPILE
        self._jitted = jax.jit(
            functools.partial(jax.core.eval_jaxpr, jaxpr.jaxpr, jaxpr.consts),
            compiler_options=lowering.without_users_flags(options) or None,
        )

    @property
    def seconds(self) -> float:
        """A callback may not be safe in threads, and sharded data keeps all cores busy."""
        is_serial = self._cost.is_foreign or self._cost.mesh_devices
        return 0 if is_serial else xla.item_seconds(self._cost, 1)

    def _bind(self, inputs: Sequence[Array], results: Sequence[Batched], count: int) -> Call:
        # The rest are put on a device once, and not at each call.
        given = [
            x if isinstance(x, Batched | jax.Array) else jax.device_put(np.asarray(x))
            for x in inputs
        ]
        x64 = _jax_internals.option("jax_enable_x64")

        def call(rows: np.ndarray) -> None:
            try:
                with own_settings(), jax.enable_x64(x64):  # a new thread has its own settings
                    for row in rows.tolist():
                        found = self._jitted(*(row_of(x, row) for x in given))
                        # All are ready before any is written, since XLA may read in place.
                        for y, value in zip(results, [*map(views.numpy_view, found)], strict=True):
                            y[row] = value
            except jax.errors.JaxRuntimeError as error:
                if _interrupts.came_in_a_callback(error):
                    raise KeyboardInterrupt from None
                raise

        return call


def of(fn: Callable[..., PyTree], structure: PyTreeDef, leaves: Sequence[Array]) -> Routine:
    """The routine for arguments that flatten to these. It is kept for an equal `signature`."""
    return _compile(fn, signature(structure, leaves))


def signature(structure: PyTreeDef, leaves: Sequence[Array]) -> Signature:
    settings = _jax_internals.trace_context(), *map(state.current, _SETTINGS)
    return Signature(structure, tuple(map(_kind, leaves)), settings)


def row_of(x: Array, row: int) -> Array:
    return np.asarray(x)[row, ...] if isinstance(x, Batched) else x


def _kind(x: Array) -> tuple[tuple[int, ...], Any, bool]:
    if type(x) is Batched:
        return x.shape[1:], x.dtype, True
    if not isinstance(x, jax.Array):
        return (x := np.asarray(x)).shape, x.dtype, True
    is_elsewhere = len(x.sharding.device_set) > 1 or hardware.is_on_accelerator(x)
    return x.shape, x.dtype, not (is_elsewhere or is_key_array(x))


@executables.cached
def _compile(fn: Callable[..., PyTree], signature: Signature) -> Routine:
    structure: Any = signature.structure
    forms: list[Any] = []

    def flat_call(*leaves: Array) -> list[Array]:
        results, results_structure = jax.tree.flatten(found := fn(*structure.unflatten(leaves)))
        forms.append((results_structure, key_order.of(found)))
        return results

    def rebuild(leaves: Sequence[Array]) -> PyTree:
        return key_order.restore(forms[0][0].unflatten(leaves), forms[0][1])

    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    types = [jax.ShapeDtypeStruct(shape, canonical(dtype)) for shape, dtype, _ in signature.kinds]
    with own_settings(), without_collecting():
        jaxpr = jax.make_jaxpr(flat_call)(*types)
        cost = costs.estimate(jaxpr.jaxpr)
        if signature.is_on_host and (native := _native(fn, jaxpr, rebuild, cost)):
            return native
    return _InXla(jaxpr, rebuild, cost)


def suits_native(cost: Cost) -> bool:
    """Whether a function that is called for one item at a time may be a kernel on the host."""
    is_required = "jaxrig_kernel" in cost.primitives and state.current("kernels") != "auto"
    if is_required or cost.is_foreign or cost.mesh_devices or not state.current("compiler_tuning"):
        return False
    is_on_accelerator = hardware.is_accelerator(hardware.default_devices()[0])
    is_heavy = is_on_accelerator and cost.work > MOST_WORK_ON_HOST
    return not is_heavy and cost.lapack_work <= _MOST_LAPACK_WORK


def _native(
    fn: Any, jaxpr: ClosedJaxpr, rebuild: Callable[..., PyTree], cost: Cost
) -> _Native | None:
    """The native routine, unless there can be none, or XLA's is likely to cost less in all."""
    if not suits_native(cost):
        return None
    each = _SECONDS_TO_DISPATCH + xla.item_seconds(cost, 1)
    xla_seconds = xla.compile_seconds(cost) + _CALLS * each
    if fn not in _compact and rough_compile_seconds(jaxpr.jaxpr) > xla_seconds:
        return None
    try:
        native = _Native(jaxpr, rebuild, fn in _compact)
    except Unsupported:
        return None
    return native if native.estimate.total(_CALLS) <= xla_seconds else None
