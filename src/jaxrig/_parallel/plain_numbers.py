"""Finds the numbers in `args` that `fn` must get as static values, and not as tracers.

A number is traced where it can be, so that a new value needs no compiling. It is *plain*, like a
static argument of `jax.jit`, if `fn` would otherwise fail, or would compute something other than it
does in a Python loop. Numbers are known by their indices in `Job.broadcast_args`.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrig._jaxpr import tracing, traversal, untraceable
from jaxrig._jaxpr.key_arrays import is_key_array
from jaxrig._jaxpr.reachability import bytecode
from jaxrig._jaxpr.reachability.walk import Walk, users_code
from jaxrig._jaxpr.source import Line
from jaxrig._jaxpr.tracing import Traced
from jaxrig._parallel.inputs import Job
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array

T = TypeVar("T")

_MAX_TRIED_SINGLY = 12  # each number that is tried costs a trace
# Operations that act differently on Python's ints and bools, where `10**-n` is a float, `2**n`
# never overflows, and `True + True` is 2.
_UNLIKE_PYTHON = frozenset(("integer_pow", "mul", "or", "pow", "shift_left"))


def candidates(job: Job) -> list[int]:
    """Return the indices of the concrete scalars in `args` that are not yet plain."""

    def is_number(x: Array) -> bool:
        return not (np.ndim(x) or isinstance(x, jax.core.Tracer) or is_key_array(x))

    return [i for i, x in enumerate(job.broadcast_args) if is_number(x) and i not in job.plain]


def needed_to_trace(job: Job, types: tuple[Any, ...]) -> tuple[int, ...]:
    """Return a minimal set of numbers that must be plain for `fn` to be traced.

    If `fn` fails even with all of them plain, its error is raised.
    """

    def can_trace(indices: Collection[int]) -> bool:
        _try_tracing(job, types, indices)
        return True

    can_trace(candidates(job))  # raises if no choice can work
    return _minimal_set(job, can_trace)


def needed_to_agree(job: Job, types: tuple[Any, ...], traced: Traced) -> tuple[int, ...]:
    """Return the numbers that must be plain for a successful trace to agree with a Python loop.

    These are the numbers whose type `fn` tests, those that enter integer arithmetic, and those
    whose tracer it formats as text, or whose tracer's error it catches.
    """
    if traced.tested_kinds is None or not candidates(job):
        return ()
    indices = {*_of_kinds(job, traced.tested_kinds), *_in_integer_arithmetic(job, traced)}
    try:
        if indices:
            _try_tracing(job, types, indices)
        return tuple(indices) or _formatted_or_caught(job, types)
    except OverflowError:  # traced, the integer would wrap around in silence
        raise
    except Exception:  # `fn` may call an array's methods on such a number
        return ()


def _formatted_or_caught(job: Job, types: tuple[Any, ...]) -> tuple[int, ...]:
    """Return the numbers whose tracers `fn` turns into text, or whose errors it catches."""
    codes = users_code(job.fn)
    if not any(x.catches_errors or x.formats_text for x in map(bytecode.names_in, codes)):
        return ()

    def lines(indices: Collection[int]) -> set[Line]:
        return untraceable.errors_in(codes, lambda: _try_tracing(job, types, indices), or_text=True)

    if not (if_traced := lines(())) or if_traced == (if_plain := lines(candidates(job))):
        return ()
    return _minimal_set(job, lambda indices: lines(indices) == if_plain)


def _minimal_set(job: Job, suffices: Callable[[Collection[int]], bool]) -> tuple[int, ...]:
    """Return a minimal set of the candidates for which `suffices` is true and does not raise.

    The search is greedy: it starts with all of them, and drops each that is not needed.
    """
    needed = set(indices := candidates(job))
    groups = [{i} for i in indices]
    if len(groups) > _MAX_TRIED_SINGLY:
        floats = set(_of_kinds(job, "fc"))
        groups = [floats, needed - floats]
    for group in groups:
        with contextlib.suppress(Exception):
            if group < needed and suffices(needed - group):
                needed -= group
    return tuple(needed)


def eager_variants(job: Job) -> list[Job]:
    """Return the job with each choice of plain numbers to try when `fn` is run without tracing."""
    indices = candidates(job)
    ints = [i for i in indices if type(job.broadcast_args[i]) is int]
    likely = {*ints, *_of_kinds(job, Walk(job.fn).tested_kinds)} if indices else set()
    return list(map(job.with_plain, dict.fromkeys(map(frozenset, (likely, (), indices)))))


def _of_kinds(job: Job, kinds: Collection[str]) -> list[int]:
    """Return the candidates whose `dtype.kind` is among `kinds`, except for JAX arrays."""
    numbers = ((i, job.broadcast_args[i]) for i in candidates(job))
    return [
        i for i, x in numbers if not isinstance(x, jax.Array) and np.asarray(x).dtype.kind in kinds
    ]


def _try_tracing(job: Job, types: tuple[Any, ...], indices: Collection[int]) -> None:
    tracing.attempt(job.with_plain(indices).call, types, job.fn)


def limit_of(number: int) -> int:
    """Return a power of 2**16 above an int's magnitude. A trace serves all ints with that limit."""
    return 1 << 16 * max(1, math.ceil(number.bit_length() / 16))


class _Integer(NamedTuple):
    """A traced integer that a Python loop would compute from Python's own numbers."""

    sources: frozenset[int]
    """The indices of the numbers in `args` that it comes from."""
    limit: int
    """An upper bound on its magnitude."""


def _in_integer_arithmetic(job: Job, traced: Traced) -> set[int]:
    """Return the ints and bools whose arithmetic could differ from Python's, by taint analysis.

    Those reach an operation in `_UNLIKE_PYTHON` or one that may overflow. Under a transformation,
    so does any operand of a `while`: with plain bounds, a `fori_loop` has a reverse derivative.
    """
    ints = {i: x for i in candidates(job) if isinstance(x := job.broadcast_args[i], int)}
    found, inverted = set[int](), set[int]()

    def literal(atom: Literal) -> _Integer:
        value = np.asarray(atom.val)
        return _Integer(
            frozenset(), abs(int(value)) if value.dtype.kind in "iu" and not value.ndim else 1
        )

    def visit(callee: Any, known: Sequence[_Integer | None]) -> None:
        inputs = [*known, *[None] * (len(traversal.open_inputs(callee)) - len(known))]
        traversal.walk(callee, inputs, step, constant=lambda *_: None, literal=literal)

    def step(eqn: JaxprEqn, operands: list[_Integer | None]) -> list[_Integer | None]:
        name, known = eqn.primitive.name, [x for x in operands if x]
        sources = frozenset[int]().union(*(x.sources for x in known))
        if name == "while" and jax_internals.is_transforming():
            found.update(sources)
        for callee, captured in _callees(eqn, operands) if sources else ():
            visit(callee, captured)
        if not known or len(known) < len(operands) or not _gives_integers(eqn):
            return [None] * len(eqn.outvars)
        combine: Any = {"add": sum, "sub": sum, "mul": math.prod}.get(name, max)
        limit, dtype = combine(x.limit for x in known), eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
        may_overflow = combine is not max and limit >= 2 ** (8 * dtype.itemsize - 1)
        is_scaling = name == "mul" and not all(x.sources for x in known)
        if may_overflow or (name in _UNLIKE_PYTHON and not is_scaling):
            found.update(sources)
        inverted.update(sources if name == "not" else ())
        return [_Integer(sources, limit)] * len(eqn.outvars)

    if ints:
        args = {i: _Integer(frozenset([i]), limit_of(x)) for i, x in ints.items()}
        before = [None] * (len(traced.captured) + len(job.items))
        visit(traced.jaxpr, [*before, *map(args.get, range(len(job.broadcast_args)))])
    return found - inverted  # `~True` is -2 in Python, which nobody means


def _callees(eqn: JaxprEqn, operands: list[T]) -> list[tuple[Any, list[T]]]:
    """Return each jaxpr that an equation runs, with those of its first inputs that never vary."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        return [(branch, operands[1:]) for branch in params["branches"]]
    if name == "scan":
        return [(params["jaxpr"], traversal.split_scan_operands(eqn, operands)[0])]
    if name == "while":
        of_test, of_body, _ = traversal.split_loop_operands(eqn, operands)
        return [(params["cond_jaxpr"], of_test), (params["body_jaxpr"], of_body)]
    return [(params[call.callee], operands)] if (call := traversal.CALLS.get(name)) else []


def _gives_integers(eqn: JaxprEqn) -> bool:
    avals: list[Any] = [y.aval for y in eqn.outvars]
    return all(getattr(y, "shape", None) == () and y.dtype in (bool, "i4", "i8") for y in avals)
