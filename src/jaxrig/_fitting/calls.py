"""What all fits and bootstraps share in how they are called. NaNs are statuses here, not errors."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax

from jaxrig import _fork, _interrupts, _jax_internals
from jaxrig._compile import executables
from jaxrig._config.api import override
from jaxrig._errors import did_you_mean, warn
from jaxrig._parallel.inputs import PyTree
from jaxrig._parallel.options import BackendName, BatchSize, Devices, Folder, Lowering, Size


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


def as_before(provenance: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """What follows from a result has its precision, even outside the `override` that set it."""
    return override(x64=provenance["settings"]["x64"])


def once(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`jax.jit(fn)(*args)`, but only the latest executables are kept, however many models pass."""
    _fork.refuse_if_forked()
    try:
        with allowing_nans():
            return _jitted(fn, jax.tree.structure(args))(*args)
    except jax.errors.JaxRuntimeError as error:
        if _interrupts.came_in_a_callback(error):
            raise KeyboardInterrupt from None
        raise


@executables.cached
def _jitted(fn: Callable[..., PyTree], structure: Any) -> Callable[..., PyTree]:
    return jax.jit(functools.partial(fn))  # JAX keeps executables while their function lives
