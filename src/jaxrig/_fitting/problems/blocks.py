"""A fit of very many points, whose every step is a `map` over blocks of them.

Each block gives its own quadratic, and those are then merged, as in a tall-skinny QR. So all cores
work, and the Jacobian is never held whole.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._compile import blocks, routines
from jaxrig._compile.runners import OnHost, Runner
from jaxrig._fitting.models import callbacks
from jaxrig._fitting.problems.regression import Regression, Sums
from jaxrig._fitting.solver.state import Expansion, Setup
from jaxrig._hardware import devices as hardware
from jaxrig._parallel import api as parallel
from jaxrig._support.type_aliases import Array, PyTree

_MIN_POINTS = 2**17
_BLOCK_POINTS = 4096  # so that the Jacobian's columns stay in the cache
_MIN_BLOCK_POINTS_PER_PARAMETER = 16  # so that the blocks' sums are far smaller than the Jacobian


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BlockedRegression(Regression):
    """A regression that sums its points in blocks. It runs only on the host."""

    def _expand_at(self, run: Runner, free: Array, setup: Setup, is_last: bool) -> Expansion:
        assert isinstance(run, OnHost)
        sums = run.by_row(_on_all_blocks, self, free, setup, np.bool_(is_last))
        return run(BlockedRegression._merged, self, sums, setup)

    def _merged(self, sums: Sums, setup: Setup) -> Expansion:
        whole = Sums(sums.deviance.sum(), sums.quadratic.merged(), sums.is_floored.any())
        return self.expansion_of(whole, setup)


def is_suitable(problem: Regression) -> bool:
    """Return whether to sum a problem in blocks. An accelerator does better with the whole."""
    if math.prod(problem.data_layout.shape) < _MIN_POINTS:
        return False
    is_on_cpu = not hardware.is_accelerator(hardware.default_devices()[0])
    is_pinned = problem.cost.mesh_devices or problem.linearised.computation.jaxpr.effects
    can_be_cut = problem.data_layout.is_plain and problem.likelihood.traits.is_independent
    return is_on_cpu and can_be_cut and problem.allows_normal_equations and not is_pinned


def _block_shape(problem: Regression) -> tuple[int, int, int]:
    """Return the longest axis of `y`, its length, and the length of a block along it."""
    length = max(problem.y.shape)
    points = max(_BLOCK_POINTS, _MIN_BLOCK_POINTS_PER_PARAMETER * len(problem.layout.free))
    size = math.ceil(points * length / problem.y.size)
    return problem.y.shape.index(length), length, min(size, length)


def _on_all_blocks(problem: Regression, *rest: PyTree) -> Sums:
    """Return each block's sums. Separate slopes mean elementwise code, which suits a kernel."""
    _, length, size = _block_shape(problem)
    is_elementwise = problem.linearised.computation.results.num_leaves > 2
    options = {} if is_elementwise else {"lowering": "vmap", "batch_size": 1}
    with routines.own_settings():
        starts, args = np.arange(0, length, size), (problem, *rest)
        return parallel.map_pytree(  # type: ignore[no-any-return]
            _on_block, starts, args, devices="local", progress=False, **options
        )


def _on_block(
    start: jax.Array, problem: Regression, point: jax.Array, setup: Setup, is_last: Array
) -> Sums:
    """Return the sums over the block that begins at `start`."""
    axis, length, size = _block_shape(problem)
    axis -= problem.y.ndim  # from the end, as broadcasting counts
    first = jnp.minimum(start, length - size)

    def cut(x: Array) -> Array:
        has_axis = np.ndim(x) >= -axis and x.shape[axis] == length
        return lax.dynamic_slice_in_dim(x, first, size, x.ndim + axis) if has_axis else x

    def linearise(free: jax.Array) -> PyTree:
        fn = problem.linearised
        inputs = fn.inputs(problem.model, problem.whole(free, problem.start), problem.x)
        results = blocks.evaluate(
            callbacks.jaxpr_with_nan_on_error(fn), inputs, length, first, size
        )
        return fn.computation.results.unflatten(y.blocks[y.whole.ndim + axis] for y in results)

    y, likelihood, weights = jax.tree.map(cut, (problem.y, problem.likelihood, problem.weights))
    if length % size:  # the last block overlaps the one before it
        is_new = (first + jnp.arange(size) >= start).reshape(size, *[1] * ~axis)
        weights = jnp.broadcast_to(is_new if weights is None else is_new * weights, y.shape)
    block = dataclasses.replace(problem, y=y, likelihood=likelihood, weights=weights)
    return block.sums(point, problem.margin(setup, is_last), linearise, repairs=True)
