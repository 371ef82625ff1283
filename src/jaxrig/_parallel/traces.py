"""Traces a job's function on one item, and reuses the trace until something it reads changes.

Tracing happens outside any mesh of jaxrig's, because solvers such as optimistix's cannot be traced
inside one, although their jaxprs run there.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxrig._compile.program import Program
from jaxrig._jaxpr import callbacks, caught_errors, tracing
from jaxrig._jaxpr.tracing import Traced
from jaxrig._parallel import plain_numbers
from jaxrig._parallel.cluster import agreement
from jaxrig._parallel.inputs import Job, Packing, as_types, type_of
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, PyTree

nested = jax.make_user_context(default_value=False)
"""Whether the code being traced is inside a parallel call. It is part of `jit`'s cache key."""


@dataclasses.dataclass(frozen=True)
class Trace:
    """A job's function, traced on one item."""

    program: Program
    captured: list[Array]
    """The arrays that the function closes over. The program takes them before `args`."""
    rebuild: Callable[[list[Array]], PyTree]
    """Builds the function's result from the program's flat outputs."""
    plain: tuple[int, ...]
    """The indices of the numbers in `args` whose values are built into the program."""

    def concrete_args(self, job: Job) -> list[Array]:
        """Return the captured arrays and `args`, each with the dtype that it was traced with."""
        return as_types([*self.captured, *job.broadcast_args], self.program.broadcast_types)

    def cluster_digests(self, job: Job) -> dict[str, Any]:
        """Return the digests by which the processes of a cluster confirm that they share a job."""
        source = self.program.source
        return {
            "xs": agreement.digest_arrays(job.items, job.length),
            "args": agreement.digest_arrays(job.broadcast_args),
            "fn": agreement.digest_arrays(self.captured, agreement.digest_function(source)),
            "variables": callbacks.shared_variables(callbacks.of_users(source)),
        }


def trace(job: Job, *, follows_python: bool = True) -> Trace:
    """Trace the function on one item, with the numbers in `args` that it needs as plain values.

    Without `follows_python`, a number is plain only if `fn` would otherwise fail.
    """
    while not isinstance(found := _try_trace(job, follows_python), Trace):
        job = job.with_plain(found)
    return found


def _try_trace(job: Job, follows_python: bool) -> Trace | tuple[int, ...]:
    """Return the trace, or the indices of further numbers that must be plain. Both are cached."""
    packings = []

    def call(item: list[Array], args: list[Array]) -> list[Array]:
        try:
            outputs, packing = Packing.pack(job.call(item, args))
        except Exception:  # a tracer used as a length, key, index or flag raises many types
            if plain_numbers.candidates(job):
                return []
            raise
        packings.append(packing)
        return outputs

    def build(traced: Traced) -> Trace | tuple[int, ...]:
        if not packings:  # `call` failed, perhaps for want of a plain number
            return plain_numbers.needed_to_trace(job, types)
        if follows_python and (places := plain_numbers.needed_to_agree(job, types, traced)):
            return places
        if traced.tested_kinds is not None:
            caught_errors.refuse(job.fn, lambda: tracing.attempt(job.call, types, job.fn))
        program = Program.from_jaxpr(traced.jaxpr, len(traced.captured), len(job.items))
        if job.is_replicate and not traced.is_known and _ignores_its_item(program):
            raise ValueError(
                "fn ignores its key, so every replicate would be the same. It is traced only once: "
                "draw with jax.random from the key, and not from NumPy or another generator."
            )
        with jax.ensure_compile_time_eval():
            captured = [
                x if isinstance(x, jax.Array) else jax.device_put(x) for x in traced.captured
            ]
        return Trace(program, captured, packings[0].unpack, job.plain)

    types = job.item_types, tuple(map(type_of, job.broadcast_args))
    packing, static = job.item_packing, job.template.static_by_index()
    reads = job.fn, job.template.structure, packing.structure, *static.values()
    key = job.adapter, tuple(static), job.template.order, packing.order, packing.key_types
    plain = repr(job.plain_values) if job.plain else ""  # as keys, 1, 1.0 and True would be equal
    # An int that counts a loop's steps is plain only under a transformation.
    limits = tuple(plain_numbers.limit_of(x) for x in job.broadcast_args if isinstance(x, int))
    numbers = plain, follows_python, limits, bool(limits) and jax_internals.is_transforming()
    with nested(True):
        return tracing.trace(call, types, reads, (key, numbers), build, refuses_draws=True)


def _ignores_its_item(program: Program) -> bool:
    """Return whether a program never reads its item and has no effects, such as `io_callback`."""
    body = program.body
    return not (body.effects or any(x is body.invars[0] for eqn in body.eqns for x in eqn.invars))
