"""Runs many fits through `map`: all by one descent, and those left in doubt by the whole solver.

Most fits are easy, so the whole solver is often never compiled. If there are enough of them, the
first descent is by the normal equations.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrig import _jax_internals
from jaxrig._fitting import calls
from jaxrig._fitting.calls import MapOptions
from jaxrig._fitting.problems import Estimate, Problem
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._hardware import devices as hardware
from jaxrig._inputs import edits, key_order, lazy, trees
from jaxrig._parallel import api as parallel
from jaxrig._parallel import memory, sizes
from jaxrig._parallel.host import revisions
from jaxrig._parallel.inputs import Array, PyTree

LEAST_LEAN_FITS = 256  # fewer gain less than they could lose in compiling both solvers
_MOST_STEPS_IN_LANES = 25  # a batch waits for its slowest fit, while careful ones go singly
SLICE_BYTES = 2**27  # of data that are drawn, or read from a file to be fitted again

_ARGUMENTS = {"y": "ys", "weights": "mask", "likelihood": "sigma or the background"}

Fields = Mapping[str, PyTree]
"""Some of a problem's, by name."""
Pose = Callable[..., Problem]
Keep = Callable[[Estimate], PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Sets:
    """Many problems."""

    shared: Problem
    own: Fields
    """The fields that differ, each with one leading axis."""
    shape: tuple[int, ...]
    """Of the leading axes that results have."""
    options: MapOptions

    def solve(self) -> Estimate:
        found = fit_each(pose_set, _whole, self.own, (self.shared,), self.options)
        return unflatten(found, self.shape)  # type: ignore[no-any-return]

    def map(self, fn: Callable[..., PyTree], each: PyTree, *args: Any) -> PyTree:
        """`fn(problem, *its row of each, *args)` for every set."""
        shared, options = (fn, self.shared, *args), options_for(self.shared, self.options)
        with calls.solving():
            items = self.own, flatten(each, self.shape)
            return unflatten(parallel.map_pytree(_on_set, items, shared, **options), self.shape)

    def protected(self, chooses: Callable[[Array], bool]) -> "Sets":
        """With the chosen arrays of `own` kept from later edits."""

        def protect(field: str, x: Array) -> Array:
            name = _ARGUMENTS.get(field, field)
            return edits.protected(x, name) if chooses(x) else x

        own = {k: jax.tree.map(functools.partial(protect, k), x) for k, x in self.own.items()}
        return dataclasses.replace(self, own=own)

    def __getitem__(self, rows: Any) -> "Problem | Sets":
        if isinstance(rows, int) and len(self.shape) == 1:
            return pose_set(trees.copied(jax.tree.map(lambda x: x[rows], self.own)), self.shared)
        places = np.arange(math.prod(self.shape)).reshape(self.shape)[rows]
        if not places.shape:
            return dataclasses.replace(self, shape=(math.prod(self.shape),))[int(places)]
        is_view = isinstance(rows, slice) and len(self.shape) == 1
        own = jax.tree.map(
            lambda x: x[rows] if is_view and not lazy.is_lazy(x) else lazy.take(x, places.ravel()),
            self.own,
        )
        return dataclasses.replace(self, own=own, shape=places.shape)


Source = Problem | Sets


def shared_by(source: Source) -> Problem:
    return source.shared if isinstance(source, Sets) else source


def on_each(source: Source, fn: Callable[..., PyTree], each: PyTree, *args: Any) -> PyTree:
    """`Sets.map`, or the same for one problem."""
    if isinstance(source, Sets):
        return source.map(fn, each, *args)
    return calls.once(fn, source, *each, *args)


def flatten(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    """With leading axes of this shape as one."""
    return _reshape(tree, shape, (math.prod(shape),))


def unflatten(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    return _reshape(tree, (math.prod(shape),), shape)


def _reshape(tree: PyTree, old: tuple[int, ...], new: tuple[int, ...]) -> PyTree:
    if old == new:
        return tree
    with calls.allowing_nans():
        return key_order.map_leaves(lambda x: x.reshape(new + x.shape[len(old) :]), tree)


def pose_set(own: Fields, shared: Problem) -> Problem:
    return shared.of_set(own)


def _whole(estimate: Estimate) -> Estimate:
    return estimate


def _on_set(item: Any, fn: Callable[..., PyTree], shared: Problem, *args: Any) -> PyTree:
    own, each = item
    return fn(pose_set(own, shared), *each, *args)


def options_for(problem: Problem, options: MapOptions) -> MapOptions:
    """A callback that raises would fail a step of every fit in its batch."""
    return {"batch_size": 1, **options} if problem.cost.is_foreign else options


def fit_each(
    pose: Pose, keep: Keep, xs: PyTree, args: tuple[Any, ...], options: MapOptions
) -> PyTree:
    """`keep` of the estimate of each `pose(x, *args)`. A problem in `args` is like those."""
    like = next(arg for arg in args if isinstance(arg, Problem))
    options = options_for(like, options)

    def run(solver: Callable[..., PyTree], xs: PyTree, problem: Problem = like) -> PyTree:
        given = (problem if arg is like else arg for arg in args)
        recognise = functools.partial(_are_results_of, pose, xs, args, like)
        with calls.solving(), revisions.recognising(recognise):
            return parallel.map_pytree(solver, xs, (pose, keep, *given), **options)

    leaves = jax.tree.leaves(xs)
    is_concrete = not (_jax_internals.is_transforming() or _jax_internals.option("jax_disable_jit"))
    # A model with a callback or a loop of its own costs far more than either solver.
    is_costly = like.cost.is_foreign or like.cost.is_uneven
    can_be_lean = like.can_be_lean and not is_costly
    if not is_concrete:
        return run(_by_whole_solver, xs)
    if options.get("checkpoint") is not None:  # it saves only what is final, and may later grow
        return run(_by_both if can_be_lean else _by_whole_solver, xs)
    if can_be_lean and len(leaves[0]) >= LEAST_LEAN_FITS:
        results, is_settled = run(_by_normal_equations, xs, _with_step_limit(like))
    else:
        results, is_settled = run(_by_one_descent, xs)
    if not len(rows := np.flatnonzero(~np.asarray(is_settled))):
        return results
    row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in leaves)
    most_bytes = min(SLICE_BYTES, memory.parse(options.get("max_memory")) or SLICE_BYTES)
    slices = np.array_split(rows, math.ceil(len(rows) / max(1, most_bytes // row_bytes)))
    found = [jax.device_get(run(_by_whole_solver, _take(xs, part))) for part in slices]
    found = jax.tree.map(lambda *parts: _padded(np.concatenate(parts)), *found)
    return calls.once(_put, results, _padded(rows), found)


def _are_results_of(
    pose: Pose, xs: PyTree, args: tuple[Any, ...], like: Problem, rows: np.ndarray, saved: PyTree
) -> bool:
    """Whether a checkpoint's estimates, or its parameters and deviances, are of these problems."""
    if isinstance(saved, Estimate):
        saved = saved.params, saved.deviance, saved.status == FitStatus.CONVERGED
    else:
        saved = *saved, np.isfinite(saved[1])
    options = options_for(like, {"devices": "local", "progress": False})
    found = parallel.map_pytree(_has_result, (_take(xs, rows), *saved), (pose, *args), **options)
    return bool(np.all(np.asarray(found) | np.isnan(saved[1])))


def _has_result(item: Any, pose: Pose, *args: Any) -> Array:
    x, *result = item
    return pose(x, *args).has_result(*result)


def _with_step_limit(problem: Problem) -> Problem:
    """On an accelerator it is better to wait, since the careful solver is not fused."""
    if hardware.is_accelerator(hardware.default_devices()[0]):
        return problem
    return dataclasses.replace(problem, max_steps=min(problem.max_steps, _MOST_STEPS_IN_LANES))


def _by_whole_solver(x: PyTree, pose: Pose, keep: Keep, *args: Any) -> PyTree:
    return keep(pose(x, *args).estimate())


def _by_one_descent(x: PyTree, pose: Pose, keep: Keep, *args: Any) -> tuple[PyTree, jax.Array]:
    estimate, is_final = pose(x, *args).first_estimate()
    return keep(estimate), is_final


def _by_normal_equations(x: PyTree, pose: Pose, keep: Keep, *args: Any) -> tuple[PyTree, jax.Array]:
    estimate, is_final = pose(x, *args).lean().first_estimate()
    return keep(estimate), is_final


def _by_both(x: PyTree, pose: Pose, keep: Keep, *args: Any) -> PyTree:
    problem = pose(x, *args)
    estimate, is_final = problem.lean().first_estimate()
    return keep(lax.cond(is_final, lambda: estimate, problem.estimate))


def _padded(rows: np.ndarray) -> np.ndarray:
    """With repeats, so that a new count seldom needs a new executable."""
    return np.resize(rows, (sizes.round_up(len(rows)), *rows.shape[1:]))


def _take(xs: PyTree, rows: np.ndarray) -> PyTree:
    def take(x: Array) -> np.ndarray:
        return np.asarray(x[_padded(rows)])[: len(rows)] if isinstance(x, jax.Array) else x[rows]

    return jax.tree.map(take, xs)


def _put(results: PyTree, rows: jax.Array, found: PyTree) -> PyTree:
    return jax.tree.map(lambda y, new: y.at[rows].set(new), results, found)
