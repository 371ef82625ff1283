"""`Batch`: problems that differ only in some of their arrays. One fit is a batch of shape `()`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxrig._compile import routines, runners
from jaxrig._compile.routines import Batched
from jaxrig._compile.runners import OnHost
from jaxrig._fitting.inputs.spec import Fields, FitSpec
from jaxrig._fitting.options import MapOptions, inherited
from jaxrig._fitting.problems import blocks, derivatives
from jaxrig._fitting.problems.black_boxes import BlackBoxObjective, BlackBoxRegression
from jaxrig._fitting.problems.custom_regression import CustomRegression
from jaxrig._fitting.problems.objective import Objective
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._inputs import edits, key_order, lazy, trees
from jaxrig._parallel import api as parallel
from jaxrig._parallel import traces
from jaxrig._parallel.frozen import without_static_leaves
from jaxrig._results import settings
from jaxrig._support.type_aliases import Array, PyTree

SLICE_BYTES = 2**27  # the limit on the data drawn or read at once, with the solver's state for them

_MAX_ALWAYS_BOUNDED = 32  # with more parameters than this, infinite bounds would slow a step
_FOR_BLACK_BOX: dict[type, type[Problem]] = {
    Regression: BlackBoxRegression,
    Objective: BlackBoxObjective,
}
_ARGUMENTS = {"y": "ys", "weights": "mask", "likelihood": "sigma or the background"}


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A shared problem, and the fields in which the problem of each set differs from it."""

    shared: Problem
    own: Fields = dataclasses.field(default_factory=dict)
    """The fields that differ from set to set, each with one leading axis."""
    shape: tuple[int, ...] = ()
    """The shape of the leading axes that the results have."""
    options: MapOptions = dataclasses.field(default_factory=MapOptions)

    @classmethod
    def of(cls, spec: FitSpec, options: MapOptions | None = None) -> Self:
        """Build the problems, which differentiates the user's function."""
        with traces.nested(bool(spec.shape) or traces.nested.value):
            return cls(_problem_of(spec), spec.own, spec.shape, options or {})

    @property
    def spec(self) -> FitSpec:
        return FitSpec(vars(self.shared), self.own, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rows: Any) -> "Batch":
        if not self.shape:
            return self
        if isinstance(rows, int) and len(self.shape) == 1:
            own = trees.copied(jax.tree.map(lambda x: x[rows], self.own))
            return Batch(self.shared.of_set(runners.call_once, own))
        places = np.arange(self.size).reshape(self.shape)[rows]
        if not places.shape:
            return self.flat()[int(places)]
        is_view = isinstance(rows, slice) and len(self.shape) == 1
        own = jax.tree.map(
            lambda x: x[rows] if is_view and not lazy.is_lazy(x) else lazy.take(x, places.ravel()),
            self.own,
        )
        return dataclasses.replace(self, own=own, shape=places.shape)

    def problem_at(self, index: tuple[int, ...]) -> Problem:
        return self[index].shared

    def with_options(self, change: Callable[[MapOptions], MapOptions] = inherited) -> "Batch":
        """Return the batch with other options: by default, those that suit a later job."""
        return dataclasses.replace(self, options=change(self.options))

    def for_each_fit(self, fn: Callable[..., PyTree], *each: PyTree) -> PyTree:
        """Return `fn(self, *each)`. `Groups` has this method too, and calls `fn` on each batch."""
        return fn(self, *each)

    for_each_point = for_each_fit

    def flat(self) -> "Batch":
        return dataclasses.replace(self, shape=(self.size,))

    def starting_at(self, values: Array) -> "Batch":
        """Return the batch with new starts, which have the batch's axes."""
        if not self.shape:
            return Batch(dataclasses.replace(self.shared, start=values))
        return dataclasses.replace(self, own={**self.own, "start": flatten(values, self.shape)})

    def protected(self, chooses: Callable[[Array], bool]) -> "Batch":
        """Return the batch with the chosen arrays of `own` protected from later edits."""

        def protect(field: str, x: Array) -> Array:
            name = _ARGUMENTS.get(field, field)
            return edits.protected(x, name) if chooses(x) else x

        own = {k: jax.tree.map(functools.partial(protect, k), x) for k, x in self.own.items()}
        return dataclasses.replace(self, own=own)

    def map(self, fn: Callable[..., PyTree], each: PyTree, *args: Any) -> PyTree:
        """Return `fn(problem, *its row of each, *args)` for every set."""
        if not self.shape:
            return runners.call_once(fn, self.shared, *each, *args)
        shared, options = (fn, self.shared, *args), options_for(self.shared, self.options)
        with routines.own_settings():
            items = self.own, flatten(each, self.shape)
            return unflatten(parallel.map_pytree(_on_set, items, shared, **options), self.shape)


def on_host(shared: Problem, own: Fields, count: int) -> tuple[OnHost, Problem]:
    """Return a runner for `count` rows of `own` that are in memory, and their batched problem."""
    run = OnHost(count)
    return run, for_host(shared, has_own_bounds="bounds" in own).of_set(run, batched(own))


def for_host(problem: Problem, *, has_own_bounds: bool = False) -> Problem:
    """Return the form of a problem that the host solves best.

    A small problem always gets bounds, so that a fit and its profiles share their routines.
    """
    if not has_own_bounds and len(problem.layout.free) <= _MAX_ALWAYS_BOUNDED:
        problem = dataclasses.replace(problem, bounds=bounds_of(problem))
    if problem.box and (kind := _FOR_BLACK_BOX.get(type(problem))):
        return kind(**vars(problem))
    is_large = isinstance(problem, Regression) and blocks.is_suitable(problem)
    return blocks.BlockedRegression(**vars(problem)) if is_large else problem


def bounds_of(problem: Problem) -> tuple[Array, Array]:
    """Return the bounds of all parameters, which are infinite if the problem has none."""
    if problem.bounds:
        return problem.bounds
    infinity = np.full(len(problem.layout.labels), np.inf, problem.layout.vector_type.dtype)
    return -infinity, infinity


def batched(tree: PyTree) -> PyTree:
    """Mark each array as having a leading axis of rows, for an `OnHost` runner."""

    def convert(x: Array) -> Batched:
        return np.ascontiguousarray(x, x.dtype.newbyteorder("=")).view(Batched)

    return jax.tree.map(convert, tree)


def take(tree: PyTree, rows: np.ndarray) -> PyTree:
    """Return these rows of each array, read into memory."""
    return jax.tree.map(lambda x: (np.asarray(x) if isinstance(x, jax.Array) else x)[rows], tree)


def rows_at_once(shared: Problem, own: PyTree, max_bytes: int | None = None) -> int:
    """Return how many sets the host may hold, with the solver's state for each."""
    data = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(own))
    state = 100 * (len(shared.layout.labels) + 2) ** 2
    return max(1, min(SLICE_BYTES, max_bytes or SLICE_BYTES) // (data + state))


def options_for(problem: Problem, options: MapOptions) -> MapOptions:
    """Map a function with callbacks one set at a time, since an error fails its whole batch."""
    return {"batch_size": 1, **options} if problem.cost.is_foreign else options


def flatten(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    """Merge the leading axes of this shape into one, in every array."""
    return _reshape(tree, shape, (math.prod(shape),))


def unflatten(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    return _reshape(tree, (math.prod(shape),), shape)


def _reshape(tree: PyTree, old: tuple[int, ...], new: tuple[int, ...]) -> PyTree:
    def reshape(x: Array) -> Array:
        x = x if isinstance(x, jax.core.Tracer) else np.asarray(x)
        return x.reshape(new + x.shape[len(old) :])

    if old == new:
        return tree
    with settings.allowing_nans():
        return key_order.map_leaves(reshape, tree)


def _problem_of(spec: FitSpec) -> Problem:
    fields, layout = spec.shared, spec.shared["layout"]
    if nll := fields.get("nll"):
        arguments = without_static_leaves(nll.examples[1:])
        return Objective(**fields, differentiated=derivatives.of_objective(nll, layout, arguments))
    model = fields["model"]
    x = without_static_leaves(model.examples[1])
    linearised = derivatives.of_model(model, layout, x)
    if fields["likelihood"].traits.has_information:
        return Regression(**fields, linearised=linearised)
    second_derivative = derivatives.of_model_slopes(linearised, model, layout, x)
    return CustomRegression(**fields, linearised=linearised, second_derivative=second_derivative)


def _on_set(item: Any, fn: Callable[..., PyTree], shared: Problem, *args: Any) -> PyTree:
    own, each = item
    return fn(shared.of_set(runners.TRACED, own), *each, *args)
