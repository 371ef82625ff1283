"""Asks XLA's CPU compiler for one native function of a whole batch, where it would not make one.

Otherwise it starts each fusion of a loop separately, which takes longer than a small one runs. The
request is not documented, and the emitter that serves it lacks several operations.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxrig import _versions
from jaxrig._compile.kernel.keys import is_key
from jaxrig._compile.program import Program
from jaxrig._jaxpr.traversal import Array, equations

OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}  # it cannot call that library either

_LACKING = frozenset(
    ("approx_top_k", "conv_general_dilated", "fft", "optimization_barrier", "sort", "top_k")
)
_LARGEST_BYTES = 2**15  # beyond, the work hides the starts, and libraries do it faster


def as_one_function(fn: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """`fn` takes pytrees of arrays.

    XLA aborts the process if it finds, late, that the function does not read one of its parameters.
    So a sum of their first elements is a further result, and empty ones are not passed at all.
    """

    def call(*args: Any) -> list[Array]:
        leaves, structure = jax.tree.flatten(args)

        def reading_all(*given: Array) -> tuple[list[Array], Array]:
            rest = iter(given)
            whole = [next(rest) if x.size else jnp.zeros(x.shape, x.dtype) for x in leaves]
            words = (jax.random.key_data(x) if is_key(x.dtype) else x for x in given)
            firsts = [jnp.real(x.ravel()[0]).astype(np.float32) for x in words]
            return fn(*jax.tree.unflatten(structure, whole)), sum(firsts, jnp.float32(0))

        attributes = {"xla_cpu_small_call": "true", "inlineable": "false"}
        marked = _versions.xla_metadata_call()(reading_all, **attributes)
        return jax.lax.optimization_barrier(marked(*(x for x in leaves if x.size)))[0]  # type: ignore[no-any-return]

    return call


def helps(program: Program, batch_size: int) -> bool:
    """For the "vmap" lowering."""
    cost = program.cost
    return (
        _versions.RUNS_LOOPS_AS_THUNKS
        and cost.launches > 0
        and batch_size * cost.largest_intermediate <= _LARGEST_BYTES
        and not (cost.lapack_work or cost.is_foreign or cost.mesh_devices)
        and cost.primitives.isdisjoint(_LACKING)
        and not any(_scatters(eqn, batch_size) for eqn in equations(program.body))
    )


def _scatters(eqn: JaxprEqn, batch_size: int) -> bool:
    """Whether XLA may be left with a scatter. A write at one index is none, until it is batched."""
    if eqn.primitive.name.startswith("scatter"):
        indices: Any = eqn.invars[1].aval
        return batch_size > 1 or math.prod(indices.shape[:-1]) > 1
    return batch_size > 1 and eqn.primitive.name == "dynamic_update_slice"
