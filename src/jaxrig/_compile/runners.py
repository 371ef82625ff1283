"""Two ways to run an iterative method that is written once: traced as a whole, or from the host.

The method does all its arithmetic in calls of its runner, and between them only rearranges pytrees.
Its loops change one state, which each step replaces by `update`.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jaxrig import _fork, _jax_internals
from jaxrig._compile import executables, routines
from jaxrig._compile.routines import Batched, Call
from jaxrig._inputs import key_order
from jaxrig._jaxpr import cost
from jaxrig._jaxpr.traversal import Array
from jaxrig._types import PyTree

_MOST_COPIED = 2**14  # elements of a small problem's arguments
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

    def short_loop(self, goes_on: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """A `loop` that usually takes one step or none, which estimates of its cost should know."""
        return self.loop(goes_on, step, state)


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

    def short_loop(self, goes_on: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        with jax.named_scope(cost.SELDOM_REPEATS):
            return self.loop(goes_on, step, state)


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
        sizes = (x.size for x in jax.tree.leaves(args) if isinstance(x, np.ndarray))
        if self._count > 1 or max(sizes, default=0) > _MOST_FOR_NUMPY:
            return self(fn, *args)
        return self.by_row(np.errstate(all="ignore")(fn), *args)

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
        forms: list[Any] = []

        def call(rows: np.ndarray) -> None:
            for row in rows.tolist():
                given = structure.unflatten([routines.row_of(x, row) for x in leaves])
                found, form = jax.tree.flatten(fn(*given))
                if not forms:
                    forms.append(form)
                    results.extend(Batched((self._count, *x.shape), x.dtype) for x in found)
                for y, value in zip(results, found, strict=True):
                    y[row] = value

        self._make(call)
        return forms[0].unflatten(results)  # type: ignore[no-any-return]

    def new_state(self, first: T) -> T:
        structure: Any
        values, structure = jax.tree.flatten(first)
        shapes = (x.shape if isinstance(x, Batched) else (self._count, *x.shape) for x in values)
        state = [Batched(shape, x.dtype) for shape, x in zip(shapes, values, strict=True)]
        self._make(lambda rows: _copy(values, state))
        return structure.unflatten(state)  # type: ignore[no-any-return]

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

    def replay(self) -> None:
        """Make all calls again, on what their `Batched` inputs hold now."""
        for call in self._calls:
            call(self._rows)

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


def run_repeatedly(method: Callable[..., T], *args: PyTree) -> T:
    """`run_once` on the host, for a method that is often run on arguments of the same types.

    Binding its calls would take most of a small problem's time. So they are bound once, to arrays
    of their own, into which the arguments are copied. The method must read those only by `runner`.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(args)
    signature = routines.signature(structure, leaves)
    if not signature.is_on_host or sum(math.prod(x[0]) for x in signature.kinds) > _MOST_COPIED:
        return run_once(method, *args)
    _fork.refuse_if_forked()
    idle = _idle_recordings(method, signature)
    try:
        run, inputs, found = idle.pop()
    except IndexError:
        canonical = jax.dtypes.canonicalize_dtype
        run, inputs = OnHost(), [Batched((1, *x[0]), canonical(x[1])) for x in signature.kinds]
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
    """One is taken out while it runs, so threads share none, and one that fails is dropped."""
    return []


def _copy(sources: list[Array], targets: list[Batched]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[...] = source


def call_once(fn: Callable[..., T], *args: PyTree) -> T:
    return run_once(lambda run: run(fn, *args))  # type: ignore[no-any-return]
