"""Runs one fit. The host takes over between steps, often enough for Ctrl-C."""

import dataclasses
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig import _jax_internals
from jaxrig._compile import blocks
from jaxrig._fitting import callbacks, calls
from jaxrig._fitting.problems import Estimate, Problem
from jaxrig._fitting.regression import Regression, Totals, with_exact_information
from jaxrig._fitting.solver import levenberg_marquardt
from jaxrig._fitting.solver.quadratics import Quadratic
from jaxrig._fitting.solver.search import RUNNING, Search
from jaxrig._hardware import devices as hardware
from jaxrig._parallel import api as parallel
from jaxrig._parallel import sizes
from jaxrig._parallel.inputs import Array, PyTree

_SEGMENT_SECONDS = 0.1
_MOST_GROWTH = 8
# In products of a step. A smaller fit gains less than it could lose in compiling both solvers.
_LEAST_LEAN_WORK = 10**6
_LEAST_POINTS_IN_BLOCKS = 2**17
_BLOCK_POINTS = 4096  # so that the Jacobian's columns stay in the cache
_LEAST_BLOCK_POINTS_PER_PARAMETER = 16  # so that the blocks' sums are far smaller than the Jacobian

Sums = tuple[jax.Array, Quadratic]
Outcome = tuple[Estimate, jax.Array]
"""With whether it is final, as one from the normal equations may not be."""


def solve(problem: Problem) -> Estimate:
    if _jax_internals.is_transforming() or _jax_internals.option("jax_disable_jit"):
        return calls.once(Problem.estimate, problem)  # type: ignore[no-any-return]
    if not (isinstance(problem, Regression) and problem.can_be_lean):
        return _in_segments(problem)[0]
    run = _in_blocks if _suits_blocks(problem) else _in_segments
    if problem.y.size * (len(problem.layout.free) + 1) ** 2 >= _LEAST_LEAN_WORK:
        problem = _on_device(problem)
        estimate, is_final = run(problem.lean())
        if is_final:
            return estimate
    return run(problem)[0]


def _on_device(problem: PyTree) -> PyTree:
    """So that its data are not copied at each call. The solver starts on the host."""
    moved = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, problem)
    return dataclasses.replace(moved, start=problem.start)


def _in_segments(problem: Problem) -> Outcome:
    search, work = problem.begin(), problem.cost.work * len(problem.layout.free) + 1
    is_unknown = problem.cost.is_uneven or problem.cost.is_foreign
    pause_at = length = 1 if is_unknown else math.ceil(sizes.BRIEF_WORK / work)
    while True:
        started = time.perf_counter()
        search, needs_review, outcome = calls.once(_segment, problem, search, np.int32(pause_at))
        if jax.device_get(needs_review):
            search = calls.once(Problem.review, problem, search)
        elif jax.device_get(search.status) != RUNNING:
            return outcome  # type: ignore[no-any-return]
        growth = min(_SEGMENT_SECONDS / (time.perf_counter() - started), _MOST_GROWTH)
        length, problem = math.ceil(length * growth), _on_device(problem)
        pause_at = min(pause_at + length, problem.max_steps)


def _segment(problem: Problem, search: Search, pause_at: Array) -> tuple[Search, Array, Outcome]:
    """Returns the search, whether it needs a review, and an outcome that is zeros until the end."""
    search = problem.descend(search, problem.allowed_steps, pause_at)
    finish = jax.jit(lambda search: _outcome(problem, problem.settle(search)))
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), finish.eval_shape(search))
    outcome = lax.cond(search.is_running, lambda _: blank, finish, search)
    return search, problem.needs_review(search), outcome


def _outcome(problem: Problem, search: Search) -> Outcome:
    estimate = problem.conclude(search)
    return estimate, problem.is_final(search, estimate)


def _suits_blocks(problem: Regression) -> bool:
    """An accelerator sums the whole at once, and has no cache that blocks would suit."""
    is_on_cpu = not hardware.is_accelerator(hardware.default_devices()[0])
    is_pinned = problem.cost.mesh_devices or problem.linearised.computation.jaxpr.effects
    can_be_cut = problem.data_layout.is_plain and problem.likelihood.traits.is_independent
    return is_on_cpu and can_be_cut and problem.y.size >= _LEAST_POINTS_IN_BLOCKS and not is_pinned


def _in_blocks(problem: Regression) -> Outcome:
    """Each step is a `map` over blocks of points, so the Jacobian is never held."""
    _, length, size = _blocks(problem)
    starts = np.arange(0, length, size)
    problem = _on_device(problem)

    def sums(point: Array, margin: Array) -> Sums:
        args = problem, point, problem.start.dtype.type(margin)
        with calls.solving():
            return parallel.map(  # type: ignore[no-any-return]
                _on_block,
                starts,
                args=args,
                lowering="vmap",
                batch_size=1,
                devices="local",
                progress=False,
            )

    totals, margins, allowed_steps = jax.device_get(calls.once(_survey, problem))
    search = problem.begin()
    while jax.device_get(search.status) == RUNNING:
        found = sums(search.trial, margins[0])
        search, needs_review = calls.once(_step, problem, search, found, totals, allowed_steps)
        if jax.device_get(needs_review):
            search = calls.once(Problem.review, problem, search)
    last = None if problem.is_gaussian else sums(calls.once(_end, search), margins[1])[1]
    return calls.once(_conclude, problem, search, last)  # type: ignore[no-any-return]


def _blocks(problem: Regression) -> tuple[int, int, int]:
    """The longest axis of `y`, its length, and how much of that a block takes."""
    length = max(problem.y.shape)
    points = max(_BLOCK_POINTS, _LEAST_BLOCK_POINTS_PER_PARAMETER * len(problem.layout.free))
    size = math.ceil(points * length / problem.y.size)
    return problem.y.shape.index(length), length, min(size, length)


def _on_block(start: jax.Array, problem: Regression, point: jax.Array, margin: Array) -> Sums:
    axis, length, size = _blocks(problem)
    axis -= problem.y.ndim  # from the end, as broadcasting counts
    first = jnp.minimum(start, length - size)

    def cut(x: Array) -> Array:
        has_axis = np.ndim(x) >= -axis and x.shape[axis] == length
        return lax.dynamic_slice_in_dim(x, first, size, x.ndim + axis) if has_axis else x

    def linearise(free: jax.Array) -> PyTree:
        fn = problem.linearised
        inputs = fn.inputs(problem.model, problem.whole(free, problem.start), problem.x)
        results = blocks.evaluate(callbacks.forgiving_jaxpr(fn), inputs, length, first, size)
        return fn.computation.results.unflatten(y.blocks[y.whole.ndim + axis] for y in results)

    y, likelihood, weights = jax.tree.map(cut, (problem.y, problem.likelihood, problem.weights))
    if length % size:  # the last block overlaps the one before it
        is_new = (first + jnp.arange(size) >= start).reshape(size, *[1] * ~axis)
        weights = jnp.broadcast_to(is_new if weights is None else is_new & weights, y.shape)
    block = dataclasses.replace(problem, y=y, likelihood=likelihood, weights=weights)
    return block.sums(point, margin, linearise)


def _survey(problem: Regression) -> tuple[Totals, tuple[jax.Array, jax.Array], jax.Array]:
    totals = problem.totals()
    return totals, (totals.margin, totals.least_margin), problem.allowed_steps


def _step(
    problem: Regression, search: Search, sums: Sums, totals: Totals, max_steps: Array
) -> tuple[Search, Array]:
    there = problem.expansion_of(sums[0].sum(), sums[1].merged(), totals)
    search = levenberg_marquardt.step(search, there, problem.free_bounds, max_steps)
    return search, problem.needs_review(search)


def _end(search: Search) -> jax.Array:
    return search.end


def _conclude(problem: Regression, search: Search, last: Quadratic | None) -> Outcome:
    if last is not None:
        search = with_exact_information(search, last.merged())
    return _outcome(problem, search)
