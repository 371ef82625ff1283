"""Solves a batch of problems, from the host or as a `map` of the model fused with the solver.

The host compiles only the model, and so starts sooner. A fused `map` runs faster and takes all of
`map`'s options, but leaves out the restarts. Either route tries the normal equations first, if
there is enough work to repay compiling them. The few results that are then not final are found
again by the QR solver with restarts, on the host if the options allow that.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrig._compile import routines, runners
from jaxrig._compile.runners import TRACED, Runner
from jaxrig._config import state
from jaxrig._fitting.inputs.spec import Fields
from jaxrig._fitting.likelihoods import custom
from jaxrig._fitting.options import MapOptions
from jaxrig._fitting.problems import batch as batches
from jaxrig._fitting.problems.batch import Batch
from jaxrig._fitting.problems.problem import Estimate, Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._fitting.solver.solution import Solution
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._hardware import devices as hardware
from jaxrig._parallel import api as parallel
from jaxrig._parallel import options as map_options
from jaxrig._parallel.host import progress
from jaxrig._parallel.host.checkpoints import revisions
from jaxrig._parallel.planning import memory
from jaxrig._support.type_aliases import Array, PyTree

# Raise the number if a change to the solver moves the last digits of its results.
_SOLVER_SCOPE = f"{revisions.SCOPE}solver_5"

# With fewer fits in a `map`, the gain would not cover the risk of compiling both solvers.
MIN_FITS_FOR_NORMAL_EQUATIONS = 256
_MIN_WORK_FOR_NORMAL_EQUATIONS = 10**6  # in multiplications a step, for one fit on the host
_MIN_FUSED_FITS = 256  # fewer take about as long on the host, whose routines can be used again
_MIN_FUSED_REFITS = 4096  # higher, since the host's routines are already compiled
_MAX_ROWS_ON_HOST = 2048  # at once, so that their state stays in the cache
_MAX_BLACK_BOXES = 64  # at once, so that progress shows

OwnFields = Callable[..., Fields]
"""A function of an item and the `args` of `fit_each`, which gives that item's own fields."""
Keep = Callable[[Estimate], PyTree]
"""A function that picks out the wanted parts of an estimate."""


def estimates(batch: Batch) -> Estimate:
    """Solve every problem of a batch. The results have the batch's leading axes."""
    if batch.shape:
        found = fit_each(as_given, _keep_all, batch.own, (batch.shared,), batch.options)
        return batches.unflatten(found, batch.shape)  # type: ignore[no-any-return]
    if not runners.can_use_host():
        with routines.own_settings():
            return _by_qr_with_restarts(batch.shared)
    problem = batches.for_host(batch.shared)
    if _repays_normal_equations(problem):
        found, deviances = runners.run_once(_normal_equations_solution, problem)
        if found.is_final:
            return problem.estimate(found, deviances)
    return problem.estimate(*runners.run_repeatedly(_qr_solution, problem))


def fit_each(
    own_fields: OwnFields, keep: Keep, xs: PyTree, args: tuple[Any, ...], options: MapOptions
) -> PyTree:
    """Solve one problem for each item of `xs`, and return what `keep` picks from the estimates.

    The problem of an item `x` is the first `Problem` in `args`, with the fields
    `own_fields(x, *args)`. So a bootstrap can draw its data inside the `map`.
    """
    job, count = _Job(own_fields, keep, args, options), len(jax.tree.leaves(xs)[0])
    chosen, problem = map_options.parse(**options), job.problem
    # A model with a callback or a loop of its own costs far more than either solver.
    is_costly = problem.cost.is_foreign or problem.cost.is_uneven
    suits_normal = problem.allows_normal_equations and not is_costly
    if not (runners.can_use_host() and count):
        return job.map(_by_qr_with_restarts, xs)
    if chosen.checkpoint:  # a checkpoint saves only final results, and may later get more items
        return job.map(_by_normal_equations_or_qr if suits_normal else _by_qr_with_restarts, xs)

    may_use_host = not (chosen.spans_cluster or chosen.backend or chosen.lowering)
    if may_use_host and _suits_host(problem, count, own_fields is not as_given, chosen):
        return job.on_host(xs, np.arange(count), _repays_normal_equations(problem))
    if own_fields is not as_given and not chosen.max_memory:
        # A random sampler would spoil the fused fit, so draw the data first, a slice at a time.
        size = batches.SLICE_BYTES // (math.prod(problem.y.shape) * problem.start.itemsize)  # type: ignore[attr-defined]
        if min(count, size) >= MIN_FITS_FOR_NORMAL_EQUATIONS:
            drawn = (job.fields(xs[start : start + size]) for start in range(0, count, size))
            return _joined([fit_each(as_given, keep, own, (problem,), options) for own in drawn])

    uses_normal = suits_normal and count >= MIN_FITS_FOR_NORMAL_EQUATIONS
    results, is_final = job.map(_by_normal_equations if uses_normal else _without_restarts, xs)
    if not len(rows := np.flatnonzero(~np.asarray(is_final))):
        return results
    if may_use_host:
        return _replaced(results, rows, job.on_host(xs, rows, uses_normal=False))
    parts = job.slices(xs, rows)
    found = [job.map(_by_qr_with_restarts, batches.take(xs, part)) for part in parts]
    return _replaced(results, rows, _joined(found))


def as_given(own: Fields, problem: Problem) -> Fields:
    """Return an item unchanged. This is the `OwnFields` of items that are already fields."""
    return own


def _keep_all(estimate: Estimate) -> Estimate:
    return estimate


def _suits_host(
    problem: Problem, count: int, are_refits: bool, options: map_options.Options
) -> bool:
    """Return whether to solve on the host instead of in a fused `map`.

    `deterministic` rules out the host, so that no result depends on whether `devices` was given.
    """
    if problem.box:
        return True
    if options.batch_size or options.devices or state.current("deterministic"):
        return False
    if hardware.is_accelerator(hardware.default_devices()[0]):
        # Larger routines run on the accelerator, which would then take the sets one by one.
        is_small = problem.cost.work * len(problem.layout.free) < routines.MAX_WORK_ON_HOST
        return is_small and count < _MIN_FUSED_FITS
    return count < (_MIN_FUSED_REFITS if are_refits else _MIN_FUSED_FITS)


def _repays_normal_equations(problem: Problem) -> bool:
    if not (isinstance(problem, Regression) and problem.allows_normal_equations):
        return False
    products = math.prod(problem.data_layout.shape) * (len(problem.layout.free) + 1) ** 2
    return products >= _MIN_WORK_FOR_NORMAL_EQUATIONS


def _qr_solution(run: Runner, problem: Problem) -> tuple[Solution, PyTree]:
    return problem.solution(run)


def _normal_equations_solution(run: Runner, problem: Problem) -> tuple[Solution, PyTree]:
    return _with_normal_equations(problem).solution(run, reviews=False)


def _with_normal_equations(problem: Problem) -> Regression:
    assert isinstance(problem, Regression)
    return dataclasses.replace(problem, uses_normal_equations=True)


def _on_host(shared: Problem, own: Fields, count: int, uses_normal: bool) -> Estimate:
    """Solve `count` sets on the host, and solve again by QR those whose results are not final."""
    run, problem = batches.on_host(shared, own, count)
    solve = _normal_equations_solution if uses_normal else _qr_solution
    found, deviances = jax.tree.map(np.asarray, solve(run, problem))
    estimate = problem.estimate(found, deviances)
    if not len(rows := np.flatnonzero(~found.is_final)):
        return estimate
    again = _on_host(shared, batches.take(own, rows), len(rows), uses_normal=False)
    return _replaced(estimate, rows, again)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class _Job:
    """The arguments of `fit_each`, other than its items."""

    own_fields: OwnFields
    keep: Keep
    args: tuple[Any, ...]
    options: MapOptions

    @property
    def problem(self) -> Problem:
        return _problem_in(self.args)

    def fields(self, xs: PyTree) -> Fields:
        """Return the own fields of these items, which may mean drawing their data."""
        if self.own_fields is as_given:
            return xs  # type: ignore[no-any-return]
        options = {"devices": self.options.get("devices"), "progress": False}
        with routines.own_settings():
            return parallel.map_pytree(self.own_fields, xs, self.args, **options)  # type: ignore[no-any-return]

    def slices(self, xs: PyTree, rows: np.ndarray, most: float = math.inf) -> list[np.ndarray]:
        """Split the rows into parts that fit in the host's memory, each of at most `most` rows."""
        problem, max_bytes = self.problem, memory.parse(self.options.get("max_memory"))
        own = xs if self.own_fields is as_given else problem.y[None]  # type: ignore[attr-defined]
        size = min(most, batches.rows_at_once(problem, own, max_bytes))
        return np.array_split(rows, math.ceil(len(rows) / size))

    def on_host(self, xs: PyTree, rows: np.ndarray, uses_normal: bool) -> PyTree:
        found = []
        with progress.report(len(rows), self.options.get("progress")) as advance:
            most = _MAX_BLACK_BOXES if self.problem.box else _MAX_ROWS_ON_HOST
            for part in self.slices(xs, rows, most):
                own = self.fields(batches.take(xs, part))
                found.append(self.keep(_on_host(self.problem, own, len(part), uses_normal)))
                advance(len(part))
        return _joined(found)

    def map(self, solver: Callable[[Problem], Any], xs: PyTree) -> PyTree:
        """Run one of the traced solvers below on every item, in a `map`."""
        args = solver, self.own_fields, self.keep, *self.args
        options = batches.options_for(self.problem, self.options)
        recognise = functools.partial(self._recognises, xs)
        with routines.own_settings(), revisions.recognising(recognise):
            return parallel.map_pytree(_solve_item, xs, args, **options)

    def _recognises(self, xs: PyTree, rows: np.ndarray, saved: PyTree) -> bool:
        """Return whether the results in an earlier solver's checkpoint belong to this job.

        `saved` holds estimates, or a bootstrap's parameters and deviances.
        """
        if isinstance(saved, Estimate):
            saved = saved.params, saved.deviance, saved.status == FitStatus.CONVERGED
        else:
            saved = *saved, np.isfinite(saved[1])
        options = batches.options_for(self.problem, {"devices": "local", "progress": False})
        items = batches.take(xs, rows), *saved

        def agrees(args: tuple[Any, ...], **more: Any) -> bool:
            given = self.own_fields, *args
            found = parallel.map_pytree(_is_valid_result, items, given, **options, **more)
            return bool(np.all(np.asarray(found) | np.isnan(saved[1])))

        if agrees(self.args):
            return True
        # Version 0.2 drew with XLA, whose rounding can decide a rejection sampler's draw.
        are_drawn = self.own_fields is not as_given
        return are_drawn and agrees(custom.with_draws_of_version_0_2(self.args), lowering="vmap")


def _problem_in(args: tuple[Any, ...]) -> Problem:
    return next(arg for arg in args if isinstance(arg, Problem))


def _problem_of_item(x: PyTree, own_fields: OwnFields, args: tuple[Any, ...]) -> Problem:
    return _problem_in(args).of_set(TRACED, own_fields(x, *args))


def _solve_item(x: PyTree, solver: Any, own_fields: OwnFields, keep: Keep, *args: Any) -> PyTree:
    found = solver(_problem_of_item(x, own_fields, args))
    return keep(found) if isinstance(found, Estimate) else (keep(found[0]), found[1])


def _is_valid_result(item: Any, own_fields: OwnFields, *args: Any) -> Array:
    x, *result = item
    return _problem_of_item(x, own_fields, args).is_valid_result(*result)


def _by_qr_with_restarts(problem: Problem) -> Estimate:
    with jax.named_scope(_SOLVER_SCOPE):
        return problem.estimate(*problem.solution(TRACED))


def _without_restarts(problem: Problem) -> tuple[Estimate, Array]:
    """Return the estimate from one descent, and whether it is final."""
    found, deviances = problem.solution(TRACED, reviews=False)
    return problem.estimate(found, deviances), found.is_final


def _by_normal_equations(problem: Problem) -> tuple[Estimate, Array]:
    return _without_restarts(_with_normal_equations(problem))


def _by_normal_equations_or_qr(problem: Problem) -> Estimate:
    found, is_final = _by_normal_equations(problem)
    return lax.cond(is_final, lambda: found, lambda: _by_qr_with_restarts(problem))  # type: ignore[no-any-return]


def _joined(parts: list[PyTree]) -> PyTree:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)


def _replaced(results: PyTree, rows: np.ndarray, found: PyTree) -> PyTree:
    """Return a copy of the results, with `found` in these rows."""

    def replace(old: Array, new: Array) -> np.ndarray:
        copy = np.array(old)
        copy[rows] = new
        return copy

    return jax.tree.map(replace, results, found)
