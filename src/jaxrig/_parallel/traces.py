"""The trace of a job's function on one item, made again only if something has changed.

Tracing happens outside any mesh of jaxrig's, because solvers such as optimistix's cannot be traced
inside one, although their jaxprs run there.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrig import _jax_internals
from jaxrig._compile.program import Program
from jaxrig._jaxpr import callbacks, tracing
from jaxrig._jaxpr.tracing import Traced
from jaxrig._parallel import plain_numbers
from jaxrig._parallel.cluster import agreement
from jaxrig._parallel.inputs import Array, Job, Packing, PyTree, type_of

# Part of jit's cache key, so that a jitted caller of `map` has one trace for each case.
nested = jax.make_user_context(default_value=False)


@dataclasses.dataclass(frozen=True)
class Trace:
    program: Program
    captured: list[Array]
    """The arrays that the function closes over. The program takes them before `args`."""
    rebuild: Callable[[list[Array]], PyTree]
    plain: tuple[int, ...]
    """The places of the numbers in `args` that are built into the program, which ignores them."""

    def concrete_args(self, job: Job) -> list[Array]:
        """The captured arrays and `args`, each as an array of the type that it was traced with."""
        typed = zip(
            [*self.captured, *job.broadcast_args], self.program.broadcast_types, strict=True
        )
        return [x if isinstance(x, jax.Array) else np.asarray(x, t.dtype) for x, t in typed]

    def terms(self, job: Job) -> dict[str, Any]:
        """What the processes of a cluster compare, to see that they have the same job."""
        return {
            "xs": agreement.of_arrays(job.items, job.length),
            "args": agreement.of_arrays(job.broadcast_args),
            "fn": agreement.of_arrays(self.captured, agreement.of_function(self.program.source)),
            "variables": callbacks.shared_variables(callbacks.of_users(self.program.source)),
        }


def trace(job: Job, *, follows_python: bool = True) -> Trace:
    """Trace one item, with those numbers in `args` that `fn` needs as plain values.

    Without `follows_python`, a number is plain only if `fn` would otherwise fail.
    """
    while not isinstance(found := _attempt(job, follows_python), Trace):
        job = job.with_plain(found)
    return found


def _attempt(job: Job, follows_python: bool) -> Trace | tuple[int, ...]:
    """The trace, or else the places of further numbers that must be plain. Either is remembered."""
    packings = []

    def call(item: list[Array], args: list[Array]) -> list[Array]:
        try:
            outputs, packing = Packing.pack(job.call(item, args))
        except Exception:  # a length, a key, an index and a flag each fail in their own way
            if plain_numbers.candidates(job):
                return []
            raise
        packings.append(packing)
        return outputs

    def build(traced: Traced) -> Trace | tuple[int, ...]:
        if not packings:
            return plain_numbers.needed_to_trace(job, types)
        if follows_python and (places := plain_numbers.needed_to_agree(job, types, traced)):
            return places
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
    packing = job.item_packing
    static = {i: x for i, x in enumerate(job.static) if x is not None}
    reads = job.fn, job.args_structure, packing.structure, *static.values()
    key = job.adapter, tuple(static), job.args_order, packing.order, packing.key_types
    plain = repr(job.plain_values) if job.plain else ""  # 1, 1.0 and True are equal
    # An int that counts a loop's steps is plain only under a transformation.
    has_ints = any(isinstance(x, int) for x in job.broadcast_args)
    numbers = plain, follows_python, has_ints and _jax_internals.is_transforming()
    with nested(True):
        return tracing.trace(call, types, reads, (key, numbers), build, refuses_draws=True)


def _ignores_its_item(program: Program) -> bool:
    """An `io_callback` runs for each item all the same."""
    body = program.body
    return not (body.effects or any(x is body.invars[0] for eqn in body.eqns for x in eqn.invars))
