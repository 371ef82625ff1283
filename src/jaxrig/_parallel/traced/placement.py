"""Lets a loop use every device without fixing the devices of the enclosing program.

JAX runs a program on one list of devices, and refuses a mesh over any other. Under `jit`, a trace
does not show where the arguments are. So a loop names no device, and is spread only as it is
lowered, over the devices that the program has. If nothing else has chosen those, the program gets
the loop's preferred ones.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._parallel import meshes
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array


@functools.cache
def offer_devices_to_programs() -> None:
    """Install the hook that gives a program with no chosen devices those of a loop inside it."""
    jax_internals.default_mesh_of_programs(_preferred_mesh)


def _preferred_mesh(program: Jaxpr) -> Any:
    """Return the mesh of the first loop found in a program that can be spread, or `None`."""
    pending, seen = [program], {id(program)}
    while pending:
        for eqn in pending.pop().eqns:
            if eqn.primitive.name == "jaxrig_loop" and eqn.params["spec"].devices:
                return meshes.mesh(eqn.params["spec"].devices)
            inner = [jaxpr for jaxpr in jaxprs_in_params(eqn.params) if id(jaxpr) not in seen]
            seen.update(map(id, inner))
            pending += inner
    return None


def is_staging() -> bool:
    """Return whether operations are staged, as under `jit`, or run at once, as under `grad`."""
    return isinstance(_uncommit_p.bind(np.False_), jax.core.Tracer)


def uncommitted(arrays: Sequence[Array]) -> list[Array]:
    """Uncommit arrays, and their derivatives, from one device or from jaxrig's mesh.

    They then follow the arrays that they are combined with.
    """
    return [_uncommit_p.bind(x) if isinstance(x, jax.Array) else x for x in arrays]


def _uncommit(x: Array) -> Array:
    is_committed_here = isinstance(x, jax.Array) and x.committed and x.is_fully_addressable
    if is_committed_here and not meshes.is_on_user_mesh(x.sharding):
        return meshes.uncommitted(x, hardware.default_devices()[0])
    return x


_uncommit_p = Primitive("jaxrig_uncommit")
_uncommit_p.def_impl(_uncommit)
_uncommit_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_uncommit_p, lambda cotangent, _: [_uncommit_p.bind(cotangent)])
batching.defvectorized(_uncommit_p)
mlir.register_lowering(_uncommit_p, lambda _, x: [x])


def move_if_elsewhere(x: Array, devices: tuple[Device, ...]) -> Array:
    """Move an array to these devices, if it is known to be committed to others."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    is_elsewhere = (
        isinstance(value, jax.Array) and value.committed and value.devices() != set(devices)
    )
    return jax.device_put(x, meshes.on_all(devices)) if is_elsewhere else x
