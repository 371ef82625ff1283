"""The JAX primitive for one launch of a Triton kernel, on an item or a batch.

Each `vmap` gives every array a leading axis: of the batch's size, or of 1 if the array is shared.
The number of those axes is the batch's *depth*.
"""

import dataclasses
import functools
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import batching, mlir

from jaxrig._jaxpr.traversal import equations
from jaxrig._support import timeline
from jaxrig._triton import compile_cache

Launcher = Callable[..., Any]
"""The type of the `call` that a kernel's `launch` receives."""

# The interpreter patches Triton's language while it runs, and keeps its program id in a global.
TRITON_LOCK = threading.RLock()

_OUTPUTS = ("out0", "out1", "out2", "out3", "out4", "out5")
_LONGEST_GRID_AXIS = 65_535  # for all but the first

Types = tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class GpuType:
    platform: str
    architecture: int | str | None
    """NVIDIA's compute capability, or AMD's name. For AMD, `None` has jax-triton ask the device."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """Everything about a launch but the arrays' values.

    It is a parameter of the primitive, so its `repr` is part of a jaxpr's digest.

    Attributes:
        inputs: the types of the inputs, including the batch's axes.
        results: the types of one item's results.
        programs: the size of the kernel's own grid, for one item.
        constants: the kernel's `constexpr` arguments.
        options: the options for Triton's compiler.
        is_timed: whether each program records timestamps for `jaxrig.timeline`.
    """

    kernel: Any
    inputs: Types
    results: Types
    programs: int
    constants: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    is_timed: bool
    depth: int = 0

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_shape(self.inputs, self.depth)

    @property
    def grid(self) -> tuple[int, int, int]:
        """The grid of `frame`: the kernel's own programs, and then the items over two axes."""
        items = math.prod(self.batch)
        layers = -(-items // _LONGEST_GRID_AXIS)
        return self.programs, -(-items // layers), layers

    @property
    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The output types, by parameter of `frame`. Stamps are int32 pairs, as x64 may be off."""
        types = dict(zip(_OUTPUTS, self.results, strict=False))
        if self.is_timed:
            types["stamps"] = jax.ShapeDtypeStruct((self.programs, 6), np.int32)
        return {k: jax.ShapeDtypeStruct(self.batch + x.shape, x.dtype) for k, x in types.items()}

    @property
    def unused_outputs(self) -> dict[str, int]:
        return {name: 0 for name in (*_OUTPUTS, "stamps") if name not in self.outputs}

    def frame_constants(self, constants: Callable[[], Any], clock: Any) -> dict[str, Any]:
        """Return the `constexpr` arguments of `frame`."""
        arrays = [*self.inputs, *list(self.outputs.values())[: len(self.results)]]
        return {
            "KERNEL": self.kernel,
            "ARRAYS": len(arrays),
            "CONSTANTS": constants,
            "ITEMS": math.prod(self.batch),
            "BATCH": self.batch,
            "STRIDES": tuple(n for x in arrays for n in strides(x, self.depth)),
            "CLOCK": clock if self.is_timed else None,
        }


Runner = Callable[..., Sequence[jax.Array]]
"""A function that takes a `Launch` and its input arrays, and returns its `outputs`."""


def launcher(runner: Runner | None, options: dict[str, Any], is_timed: bool) -> Launcher:
    """Make the `call` that launches kernels. Without a runner it can only be traced."""

    def call(*arrays: jax.Array, kernel: Any, out_type: Any, grid: int, **constants: Any) -> Any:
        if not all(isinstance(x, jax.Array | np.ndarray) for x in arrays):
            raise TypeError("call takes arrays by position. Pass other values by keyword.")
        results, structure = jax.tree.flatten(out_type)
        if not 1 <= len(results) <= len(_OUTPUTS):
            raise ValueError(
                f"out_type has {len(results)} arrays. It may have 1 to {len(_OUTPUTS)}."
            )
        if not isinstance(grid, int | np.integer) or grid < 1:
            raise ValueError(f"grid={grid!r} must be one positive int, as a batch takes the rest.")
        count = len(arrays) + len(results)
        bound = inspect.signature(kernel.fn).bind(*range(count), **constants)
        bound.apply_defaults()
        values = tuple(x.item() if isinstance(x, np.generic) else x for x in bound.args[count:])
        types = types_of(arrays), types_of(results)
        launch = Launch(kernel, *types, int(grid), values, tuple(options.items()), is_timed)
        outputs = _launch_p.bind(*arrays, launch=launch, runner=runner)
        return jax.tree.unflatten(structure, outputs)

    return call


def launches_in(function: Callable[..., Any], types: Types) -> list[Launch]:
    """Trace a function on these types, and return its launches."""
    return find_launches(jax.make_jaxpr(function)(*types).jaxpr)


def find_launches(jaxpr: Jaxpr) -> list[Launch]:
    return [eqn.params["launch"] for eqn in equations(jaxpr) if eqn.primitive is _launch_p]


def _run(*arrays: jax.Array, launch: Launch, runner: Runner) -> Sequence[jax.Array]:
    if not launch.is_timed:
        return runner(launch, *arrays)
    *outputs, stamps = runner(launch, *arrays)
    record = functools.partial(_record, launch.kernel.__name__)
    is_recorded = jax.pure_callback(record, jax.ShapeDtypeStruct((), bool), stamps)
    # The results depend on the callback, so the events are recorded before they are ready.
    return [jnp.where(is_recorded, x, jnp.zeros_like(x)) for x in outputs]


def _record(name: str, stamps: Any) -> np.bool_:
    timeline.record_tiles(name, np.asarray(stamps).view(np.int64).reshape(-1, 3).tolist())
    return np.True_


def _lower(context: Any, *values: Any, **params: Any) -> Any:
    with TRITON_LOCK, compile_cache.enabled():
        return mlir.lower_fun(_run)(context, *values, **params)


def _result_types(*_: Any, launch: Launch, runner: Runner) -> list[Any]:
    return [jax.core.ShapedArray(launch.batch + x.shape, x.dtype) for x in launch.results]


def _batch(arrays: Any, axes: Any, *, launch: Launch, runner: Runner) -> Any:
    arrays = with_leading_axis(arrays, axes)
    launch = dataclasses.replace(launch, inputs=types_of(arrays), depth=launch.depth + 1)
    return _launch_p.bind(*arrays, launch=launch, runner=runner), [0] * len(launch.results)


_launch_p = Primitive("jaxrig_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(_result_types)
mlir.register_lowering(_launch_p, _lower)
batching.primitive_batchers[_launch_p] = _batch


def types_of(arrays: Sequence[Any]) -> Types:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def with_leading_axis(arrays: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Move each array's mapped axis to the front. An unmapped array gets an axis of length 1."""
    return [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]


def batch_shape(types: Types, depth: int) -> tuple[int, ...]:
    """Return the shape of the batch, after `depth` nested `vmap`s."""
    return tuple(np.broadcast_shapes(*(x.shape[:depth] for x in types)))


def strides(x: jax.ShapeDtypeStruct, depth: int) -> list[int]:
    """Return an array's strides in elements along the batch's axes, with 0 where it is shared."""
    return [0 if x.shape[axis] == 1 else math.prod(x.shape[axis + 1 :]) for axis in range(depth)]


def over_batch(function: Callable[..., Any], depth: int) -> Callable[..., Any]:
    """Extend a function of one item to a batch of this depth."""

    def batched(*arrays: jax.Array) -> Any:
        (size,) = batch_shape(types_of(arrays), 1)
        axes = tuple(0 if len(x) == size else None for x in arrays)
        mapped = (x if len(x) == size else x[0] for x in arrays)
        return jax.vmap(over_batch(function, depth - 1), axes)(*mapped)

    return batched if depth else function
