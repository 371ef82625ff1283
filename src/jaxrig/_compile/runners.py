"""Two ways to run an iterative method that is written once: traced as a whole, or from the host.

A *method* is a function that takes a `Runner`. It does all its arithmetic in calls of the runner,
and between them only rearranges pytrees. Each of its loops has one state, made by `new_state`,
which a step replaces by `update`.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jaxrig._compile import executables, routines
from jaxrig._compile.routines import Batched, Call
from jaxrig._inputs import key_order
from jaxrig._jaxpr import cost
from jaxrig._support import fork, jax_internals
from jaxrig._support.type_aliases import Array, PyTree

_MAX_COPIED_ELEMENTS = 2**14  # in the arguments of a problem that `run_repeatedly` replays
_MAX_NUMPY_ELEMENTS = 2**17  # beyond this, NumPy's temporaries cost more than compiling

T = TypeVar("T")
Caller: TypeAlias = Callable[..., Any]
"""A `Runner` or `call_once`, which is all that a method with no loop needs."""


class Runner(abc.ABC):
    """The interface through which a method computes and loops."""

    @abc.abstractmethod
    def __call__(self, fn: Callable[..., T], *args: PyTree) -> T:
        """Return `fn(*args)`. Code is cached by function, so `fn` must close over nothing."""

    def also_numpy(self, fn: Callable[..., T], *args: PyTree) -> T:
        """Return `fn(*args)`, for a function that also takes NumPy arrays and need not compile."""
        return fn(*args)

    @abc.abstractmethod
    def with_fallback(
        self, fast: Callable[..., tuple[T, Array]], safe: Callable[..., T], *args: PyTree
    ) -> T:
        """Return `safe(*args)`, by way of `fast` where the runner can.

        `fast(*args)` returns a result, and a flag that is true if `safe`'s result may differ.
        """

    @abc.abstractmethod
    def new_state(self, first: T) -> T:
        """Return a loop's state, with these initial values."""

    @abc.abstractmethod
    def update(self, fn: Callable[..., T], state: T, *args: PyTree) -> T:
        """Return `fn(state, *args)`, which may overwrite `state`."""

    @abc.abstractmethod
    def loop(self, condition: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """Run a `lax.while_loop`. `condition` must also take a batch of NumPy arrays."""

    def short_loop(self, condition: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """Run a `loop` that usually takes one step or none, and tell the cost model so."""
        return self.loop(condition, step, state)


class Traced(Runner):
    """The runner that leaves a method a plain function of one item, for JAX to trace or run."""

    def __call__(self, fn: Callable[..., T], *args: PyTree) -> T:
        return fn(*args)

    def with_fallback(
        self, fast: Callable[..., tuple[T, Array]], safe: Callable[..., T], *args: PyTree
    ) -> T:
        return safe(*args)

    def new_state(self, first: T) -> T:
        return first

    def update(self, fn: Callable[..., T], state: T, *args: PyTree) -> T:
        return fn(state, *args)

    def loop(self, condition: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        return jax.lax.while_loop(condition, step, state)

    def short_loop(self, condition: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        with jax.named_scope(cost.SELDOM_REPEATS):
            return self.loop(condition, step, state)


class OnHost(Runner):
    """The runner for a batch of `count` rows, which calls each function as a routine.

    Results are `Batched`. Every call is recorded. A loop runs its Python code for one step, and
    then replays that step's calls for the rows whose condition holds. So no row waits for another,
    and Ctrl-C can end the loop at any step.
    """

    def __init__(self, count: int = 1) -> None:
        fork.refuse_if_forked()
        self._count, self._rows = count, np.arange(count)
        self._calls: list[Call] = []

    def __call__(self, fn: Callable[..., T], *args: PyTree) -> T:
        call, found = self._bind(fn, args)
        self._record_and_run(call)
        return found

    def also_numpy(self, fn: Callable[..., T], *args: PyTree) -> T:
        sizes = (x.size for x in jax.tree.leaves(args) if isinstance(x, np.ndarray))
        if self._count > 1 or max(sizes, default=0) > _MAX_NUMPY_ELEMENTS:
            return self(fn, *args)
        return self.by_row(np.errstate(all="ignore")(fn), *args)

    def with_fallback(
        self, fast: Callable[..., tuple[T, Array]], safe: Callable[..., T], *args: PyTree
    ) -> T:
        """Run `fast`, and then `safe` for the flagged rows. `safe` compiles only if one is."""
        found, needs_fallback = self(fast, *args)
        fallback = functools.cache(lambda: self._bind(safe, args, jax.tree.leaves(found))[0])
        flags = np.asarray(needs_fallback)

        def call(rows: np.ndarray) -> None:
            if len(flagged := rows[flags[rows]]):
                fallback()(flagged)

        self._record_and_run(call)
        return found

    def by_row(self, fn: Callable[..., T], *args: PyTree) -> T:
        """Call `fn` on each row without tracing it, as a function that calls `map` requires."""
        structure: Any
        leaves, structure = jax.tree.flatten(args)
        results: list[Batched] = []
        structures: list[Any] = []

        def call(rows: np.ndarray) -> None:
            for row in rows.tolist():
                given = structure.unflatten([routines.row_of(x, row) for x in leaves])
                found, result_structure = jax.tree.flatten(fn(*given))
                if not structures:
                    structures.append(result_structure)
                    results.extend(Batched((self._count, *x.shape), x.dtype) for x in found)
                for y, value in zip(results, found, strict=True):
                    y[row] = value

        self._record_and_run(call)
        return structures[0].unflatten(results)  # type: ignore[no-any-return]

    def new_state(self, first: T) -> T:
        structure: Any
        values, structure = jax.tree.flatten(first)
        shapes = (x.shape if isinstance(x, Batched) else (self._count, *x.shape) for x in values)
        state = [Batched(shape, x.dtype) for shape, x in zip(shapes, values, strict=True)]
        self._record_and_run(lambda rows: _copy(values, state))
        return structure.unflatten(state)  # type: ignore[no-any-return]

    def update(self, fn: Callable[..., T], state: T, *args: PyTree) -> T:
        leaves, structure = jax.tree.flatten((state, *args))
        routine = routines.of(fn, structure, leaves)
        self._record_and_run(routine.bind_in_place(leaves, self._count))
        return state

    def loop(self, condition: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        calls: list[Call] = []

        def repeat(rows: np.ndarray) -> None:
            while len(rows := rows[condition(state)[rows]]):
                for call in calls:
                    call(rows)
                if not calls:  # the first step is run in Python, which records its calls
                    outer, self._rows, self._calls = (self._rows, self._calls), rows, calls
                    step(state)
                    self._rows, self._calls = outer

        self._record_and_run(repeat)
        return state

    def replay(self) -> None:
        """Repeat all recorded calls, on the current contents of their `Batched` inputs."""
        for call in self._calls:
            call(self._rows)

    def _bind(
        self, fn: Callable[..., T], args: PyTree, results: list[Batched] | None = None
    ) -> tuple[Call, T]:
        leaves, structure = jax.tree.flatten(args)
        routine = routines.of(fn, structure, leaves)
        results = results or routine.new_results(self._count)
        return routine.bind(leaves, results, self._count), routine.rebuild(results)

    def _record_and_run(self, call: Call) -> None:
        self._calls.append(call)
        if len(self._rows):
            call(self._rows)


TRACED = Traced()


def can_use_host() -> bool:
    """Return whether values are concrete, and may be computed by compiled code."""
    return not (jax_internals.is_transforming() or jax_internals.option("jax_disable_jit"))


def run_once(method: Callable[..., T], *args: PyTree) -> T:
    """Return `method(runner, *args)` for one item: as NumPy arrays, unless it must be traced."""
    if not can_use_host():
        with routines.own_settings():
            return method(TRACED, *args)
    return key_order.map_leaves(lambda x: routines.row_of(x, 0), method(OnHost(), *args))  # type: ignore[no-any-return]


def run_repeatedly(method: Callable[..., T], *args: PyTree) -> T:
    """Run a method as `run_once` does, but replay its calls for later arguments of equal types.

    Binding the calls would take most of a small problem's time. So they are bound once, to arrays
    of their own, into which the arguments are copied. The method must read its arguments only
    through the runner.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(args)
    signature = routines.signature(structure, leaves)
    size = sum(math.prod(x[0]) for x in signature.leaf_types)
    if not signature.is_on_host or size > _MAX_COPIED_ELEMENTS:
        return run_once(method, *args)
    fork.refuse_if_forked()
    idle = _idle_recordings(method, signature)
    try:
        run, inputs, found = idle.pop()
    except IndexError:
        canonical = jax.dtypes.canonicalize_dtype
        run, inputs = OnHost(), [Batched((1, *x[0]), canonical(x[1])) for x in signature.leaf_types]
        _copy(leaves, inputs)
        found = jax.tree.flatten(method(run, *structure.unflatten(inputs)))
    else:
        _copy(leaves, inputs)
        run.replay()
    results = found[1].unflatten([np.array(x)[0, ...] for x in found[0]])
    idle.append((run, inputs, found))
    return results  # type: ignore[no-any-return]


@executables.cached
def _idle_recordings(method: Callable[..., Any], signature: routines.Signature) -> list[Any]:
    """Return the pool of a method's recorded runs that are not in use.

    A recording is taken out while it runs, so threads share none, and one that fails is dropped.
    """
    return []


def _copy(sources: list[Array], targets: list[Batched]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[...] = source


def call_once(fn: Callable[..., T], *args: PyTree) -> T:
    """Return `fn(*args)` for one item: by a routine, unless it must be traced."""
    return run_once(lambda run: run(fn, *args))  # type: ignore[no-any-return]
