"""Two ways to run an iterative method that is written once: traced as a whole, or from the host.

The method does all its arithmetic in calls of its runner, and between them only rearranges pytrees.
Its loops change one state, which each step replaces by `update`.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jaxrig import _fork, _jax_internals
from jaxrig._compile import routines
from jaxrig._compile.routines import Batched, Call
from jaxrig._inputs import key_order
from jaxrig._jaxpr.traversal import Array
from jaxrig._types import PyTree

_MOST_FOR_NUMPY = 2**17  # elements, beyond which its temporary arrays cost more than compiling

T = TypeVar("T")
Caller: TypeAlias = Callable[..., Any]
"""A `Runner` or `call_once`, for a method that has no loop."""


class Runner(abc.ABC):
    @abc.abstractmethod
    def __call__(self, fn: Callable[..., T], *args: PyTree) -> T:
        """`fn(*args)`. Equal functions share their code, so `fn` must close over nothing."""

    def also_numpy(self, fn: Callable[..., T], *args: PyTree) -> T:
        """`fn(*args)` for a function that takes NumPy's arrays too, and need not be compiled."""
        return fn(*args)

    @abc.abstractmethod
    def with_fallback(
        self, quick: Callable[..., tuple[T, Array]], sure: Callable[..., T], *args: PyTree
    ) -> T:
        """`sure(*args)`. `quick(*args)` gives a result and whether it may differ from that."""

    @abc.abstractmethod
    def new_state(self, first: T) -> T:
        """A loop's state, which begins with these values."""

    @abc.abstractmethod
    def update(self, fn: Callable[..., T], state: T, *args: PyTree) -> T:
        """`fn(state, *args)`, after which the old state is gone."""

    @abc.abstractmethod
    def loop(self, goes_on: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """As `lax.while_loop`. `goes_on` must take a batch of NumPy's arrays too."""


class Traced(Runner):
    """Makes the method a plain function of one item, for JAX to transform or to run eagerly."""

    def __call__(self, fn: Callable[..., T], *args: PyTree) -> T:
        return fn(*args)

    def with_fallback(
        self, quick: Callable[..., tuple[T, Array]], sure: Callable[..., T], *args: PyTree
    ) -> T:
        return sure(*args)

    def new_state(self, first: T) -> T:
        return first

    def update(self, fn: Callable[..., T], state: T, *args: PyTree) -> T:
        return fn(state, *args)

    def loop(self, goes_on: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        return jax.lax.while_loop(goes_on, step, state)


class OnHost(Runner):
    """Runs the method for a batch of `count` rows, with each of its functions as a routine.

    Results are `Batched`. A loop runs its Python code for one step, and then repeats the calls that
    it made, for the rows that go on. So no row waits for another, and Ctrl-C ends it at any step.
    """

    def __init__(self, count: int = 1) -> None:
        _fork.refuse_if_forked()
        self._count, self._rows = count, np.arange(count)
        self._calls: list[Call] = []

    def __call__(self, fn: Callable[..., T], *args: PyTree) -> T:
        call, found = self._bind(fn, args)
        self._make(call)
        return found

    def also_numpy(self, fn: Callable[..., T], *args: PyTree) -> T:
        arrays = [x for x in jax.tree.leaves(args) if isinstance(x, np.ndarray)]
        if any(isinstance(x, Batched) or x.size > _MOST_FOR_NUMPY for x in arrays):
            return self(fn, *args)
        with np.errstate(all="ignore"):
            return fn(*args)

    def with_fallback(
        self, quick: Callable[..., tuple[T, Array]], sure: Callable[..., T], *args: PyTree
    ) -> T:
        """`sure` is compiled only if a row needs it."""
        found, is_doubtful = self(quick, *args)
        redo = functools.cache(lambda: self._bind(sure, args, jax.tree.leaves(found))[0])
        doubts = np.asarray(is_doubtful)
        self._make(lambda rows: len(some := rows[doubts[rows]]) and redo()(some))  # type: ignore[arg-type]
        return found

    def by_row(self, fn: Callable[..., T], *args: PyTree) -> T:
        """`fn(*args)` for a function that is not to be traced, such as one that calls `map`."""
        structure: Any
        leaves, structure = jax.tree.flatten(args)
        results: list[Batched] = []
        structures: list[Any] = []

        def call(rows: np.ndarray) -> None:
            for row in rows.tolist():
                found = fn(*structure.unflatten(routines.row_of(x, row) for x in leaves))
                if not structures:
                    structures.append(jax.tree.structure(found))
                    results.extend(jax.tree.leaves(self.new_state(found)))
                for y, value in zip(results, jax.tree.leaves(found), strict=True):
                    y[row] = value

        self._make(call)
        return structures[0].unflatten(results)  # type: ignore[no-any-return]

    def new_state(self, first: T) -> T:
        def copy(x: Array) -> Batched:
            state = Batched(x.shape if isinstance(x, Batched) else (self._count, *x.shape), x.dtype)
            state[...] = x
            return state

        return jax.tree.map(copy, first)  # type: ignore[no-any-return]

    def update(self, fn: Callable[..., T], state: T, *args: PyTree) -> T:
        leaves, structure = jax.tree.flatten((state, *args))
        routine = routines.of(fn, structure, leaves)
        self._make(routine.bind_in_place(leaves, self._count))
        return state

    def loop(self, goes_on: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        calls: list[Call] = []

        def repeat(rows: np.ndarray) -> None:
            while len(rows := rows[goes_on(state)[rows]]):
                for call in calls:
                    call(rows)
                if not calls:
                    outer, self._rows, self._calls = (self._rows, self._calls), rows, calls
                    step(state)
                    self._rows, self._calls = outer

        self._make(repeat)
        return state

    def _bind(
        self, fn: Callable[..., T], args: PyTree, results: list[Batched] | None = None
    ) -> tuple[Call, T]:
        leaves, structure = jax.tree.flatten(args)
        routine = routines.of(fn, structure, leaves)
        results = results or routine.new_results(self._count)
        return routine.bind(leaves, results, self._count), routine.rebuild(results)

    def _make(self, call: Call) -> None:
        self._calls.append(call)
        if len(self._rows):
            call(self._rows)


TRACED = Traced()


def can_use_host() -> bool:
    """Whether values are concrete, and may be computed by compiled code."""
    return not (_jax_internals.is_transforming() or _jax_internals.option("jax_disable_jit"))


def run_once(method: Callable[..., T], *args: PyTree) -> T:
    """`method(runner, *args)` for one item: on the host if it can be, with NumPy's results."""
    if not can_use_host():
        with routines.own_settings():
            return method(TRACED, *args)
    return key_order.map_leaves(lambda x: routines.row_of(x, 0), method(OnHost(), *args))  # type: ignore[no-any-return]


def call_once(fn: Callable[..., T], *args: PyTree) -> T:
    return run_once(lambda run: run(fn, *args))  # type: ignore[no-any-return]
