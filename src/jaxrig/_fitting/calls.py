"""What all fits and bootstraps share in how they are called. NaNs are statuses here, not errors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict

import jax

from jaxrig import _fork, _interrupts, _jax_internals, _versions
from jaxrig._compile import executables, lowering
from jaxrig._compile.target import hurried
from jaxrig._config import state
from jaxrig._config.api import override
from jaxrig._errors import did_you_mean, warn
from jaxrig._fitting.problems import Problem
from jaxrig._hardware import devices as hardware
from jaxrig._inputs.key_order import Ordered
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.options import BackendName, BatchSize, Devices, Folder, Lowering, Size

# Up to these sizes, Python takes most of a call's time even if XLA's code is not optimised.
_MOST_SMALL_ELEMENTS = 2048
_MOST_SMALL_WORK = 30_000


class MapOptions(TypedDict, total=False):
    """Those of `jaxrig.map`."""

    backend: BackendName
    lowering: Lowering
    batch_size: BatchSize
    devices: Devices
    max_memory: Size
    progress: bool | str | None
    checkpoint: Folder


def check_options(options: MapOptions) -> None:
    known = MapOptions.__annotations__
    for name in options.keys() - known.keys():
        raise TypeError(f"{name} is not an option.{did_you_mean(name, known)}")


def warn_of_float32(work: str, harm: str) -> None:
    if not _jax_internals.option("jax_enable_x64"):
        warn(
            f"{work} in float32 {harm}. For float64, call jaxrig.configure() first, or make the "
            "call under jaxrig.override(x64=True)."
        )


def for_later(options: MapOptions) -> MapOptions:
    """Those that also suit a job that follows from this one."""
    return {"devices": options.get("devices"), "max_memory": options.get("max_memory")}


def allowing_nans() -> contextlib.AbstractContextManager[None]:
    return override(debug_nans=False, debug_infs=False)


@contextlib.contextmanager
def solving() -> Iterator[None]:
    """The settings for the solver's own code. A user's function is traced beforehand, outside."""
    with allowing_nans(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def as_before(provenance: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """What follows from a result has its precision, even outside the `override` that set it."""
    return override(x64=provenance["settings"]["x64"])


def once(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`jax.jit(fn)(*args)`, but only the latest executables are kept, however many models pass."""
    _fork.refuse_if_forked()
    try:
        with solving():
            return _jitted(fn, jax.tree.structure(args), _compiler_options(args))(*args).tree
    except jax.errors.JaxRuntimeError as error:
        if _interrupts.came_in_a_callback(error):
            raise KeyboardInterrupt from None
        raise


def once_only(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`once` for a program that hardly runs, and so is not worth optimising."""
    token = hurried.set(True)
    try:
        return once(fn, *args)
    finally:
        hurried.reset(token)


def _compiler_options(args: PyTree) -> tuple[tuple[str, Any], ...]:
    """XLA's options for a call on these problems and functions. It takes none inside a trace."""
    if _jax_internals.is_transforming():
        return ()
    platform = hardware.default_devices()[0].platform
    functions = jax.tree.leaves(args, is_leaf=lambda node: isinstance(node, Frozen))
    costs = [node.computation.cost for node in functions if isinstance(node, Frozen)]
    options = lowering.safe_options(platform, (name for x in costs for name in x.primitives))
    is_hurried = hurried.get()
    if platform == "cpu" and state.current("compiler_tuning") and (is_hurried or _is_small(args)):
        options |= _versions.QUICKEST_CPU_COMPILE
    return tuple(lowering.without_users_flags(options).items())


def _is_small(args: PyTree) -> bool:
    """Whether optimising the code for a call would cost more than it saves."""
    # A problem's own cost leaves out what only a bootstrap runs, such as its likelihood's sampler.
    nodes = jax.tree.leaves(args, is_leaf=lambda node: isinstance(node, Problem | Frozen))
    costs = [node.computation.cost for node in nodes if isinstance(node, Frozen)]
    costs += [node.cost for node in nodes if isinstance(node, Problem)]
    return (
        sum(getattr(x, "size", 1) for x in jax.tree.leaves(args)) <= _MOST_SMALL_ELEMENTS
        and sum(cost.work for cost in costs) <= _MOST_SMALL_WORK
        and not any(cost.is_uneven or cost.mesh_devices for cost in costs)
    )


def _in_order(fn: Callable[..., PyTree], *args: PyTree) -> Ordered:
    return Ordered(fn(*args))


@executables.cached
def _jitted(
    fn: Callable[..., PyTree], structure: Any, options: tuple[tuple[str, Any], ...]
) -> Callable[..., PyTree]:
    # JAX keeps executables while their function lives.
    return jax.jit(functools.partial(_in_order, fn), compiler_options=dict(options) or None)
