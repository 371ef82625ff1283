"""Whether a running JAX can be stopped, and what it holds that a change would strand."""

import collections
import gc

import jax
import jax.extend
import numpy as np

from jaxrig import _jax_internals

_SHAPES_SHOWN = 5


def obstacle() -> str | None:
    """Why a restart is not safe, or `None` if it is."""
    if jax.distributed.is_initialized():
        return "it has joined a cluster"
    if others := [name for name in jax.extend.backend.backends() if name != "cpu"]:
        return f"it holds {others[0]} devices"
    if not jax.sharding.get_abstract_mesh().empty:
        return "a mesh of its devices is set"
    if isinstance(_jax_internals.option("jax_default_device"), jax.Device):
        return "one of its devices is set as the default"
    if _count_tied_arrays():
        gc.collect()  # they may be garbage in a cycle
        if count := _count_tied_arrays():
            return f"{count} live array{' is' if count == 1 else 's are'} tied to it"
    return None


def _count_tied_arrays() -> int:
    """Other arrays move to the new devices when they are next used."""
    return sum(x.committed or len(x.devices()) > 1 for x in jax.live_arrays())


def float32_warning() -> str | None:
    narrow = (np.float32, np.complex64)
    shapes = collections.Counter(x.shape for x in jax.live_arrays() if x.dtype in narrow)
    if not shapes:
        return None
    listed = [f"{n} x {shape}" if n > 1 else str(shape) for shape, n in shapes.most_common()]
    shown = ", ".join(listed[:_SHAPES_SHOWN] + ["..."] * (len(listed) > _SHAPES_SHOWN))
    count = shapes.total()
    return (
        f"x64 is now on, but {count} float32 array{' was' if count == 1 else 's were'} made "
        f"earlier and will stay float32: {shown}. Call jaxrig.configure() before making arrays."
    )
