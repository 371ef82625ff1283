"""The trace of a job's function on one item, made once per function object and shape.

Tracing happens outside any mesh of jaxrig's, because solvers such as optimistix's cannot be traced
inside one, although their jaxprs run there.
"""

import dataclasses
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.extend
import numpy as np

from jaxrig import _jax_internals
from jaxrig._compile.program import Program
from jaxrig._config import state
from jaxrig._parallel import memory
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

    def concrete_args(self, job: Job) -> list[Array]:
        """The captured arrays and `args`, each as an array of the type that it was traced with."""
        typed = zip(
            [*self.captured, *job.broadcast_args], self.program.broadcast_types, strict=True
        )
        return [x if isinstance(x, jax.Array) else np.asarray(x, t.dtype) for x, t in typed]

    def terms(self, job: Job) -> dict[str, str]:
        """What the processes of a cluster compare, to see that they have the same job."""
        return {
            "xs": agreement.of_arrays(job.items, job.length),
            "args": agreement.of_arrays(job.broadcast_args),
            "fn": agreement.of_arrays(self.captured, agreement.of_function(self.program.source)),
        }


class _Traces:
    """The traces of each function, kept while that function lives and JAX keeps its own caches."""

    def __init__(self) -> None:
        self._by_function: dict[int, dict[Hashable, Trace]] = {}

    def of(self, fn: Callable[..., Any]) -> dict[Hashable, Trace]:
        if (kept := self._by_function.get(id(fn))) is None:
            weakref.finalize(fn, self._by_function.pop, id(fn), None)
            kept = self._by_function[id(fn)] = {}
        return kept

    def cache_clear(self) -> None:
        self._by_function.clear()


_traces = _Traces()
jax.extend.backend.register_backend_cache(_traces, "jaxrig's traces")

_MOST_TRACES_PER_FUNCTION = 64


def trace(job: Job) -> Trace:
    item_types, broadcast_types = job.item_types, tuple(map(type_of, job.broadcast_args))
    with nested(True):
        layout = (job.adapter, job.item_packing, job.args_structure, job.static)
        ours = state.current("compiler_tuning"), state.current("deterministic")  # for nested calls
        context = (_jax_internals.trace_context(), ours)
        key = (layout, item_types, broadcast_types, context)
        if any(map(_may_have_changed, job.static)):
            return _trace(job, item_types, broadcast_types)
        try:
            kept = _traces.of(job.fn)
            found = kept.get(key)
        except TypeError:  # it cannot be hashed or weakly referenced
            return _trace(job, item_types, broadcast_types)
        if found is None:
            found = _trace(job, item_types, broadcast_types)
            if len(kept) >= _MOST_TRACES_PER_FUNCTION:
                kept.clear()
            if not any(isinstance(x, jax.core.Tracer) for x in found.captured):
                kept[key] = found
        return found


def _may_have_changed(leaf: Any) -> bool:
    """Such an object stays equal to itself whatever happens to its attributes.

    So do a method and a `partial`. A plain function is traced once, as it is by `jax.jit`.
    """
    if isinstance(leaf, types.MethodType):
        return True
    kind: Any = type(leaf)
    is_function = callable(leaf) and hasattr(leaf, "__name__")
    return leaf is not None and not is_function and kind.__eq__ is object.__eq__


def _trace(job: Job, item_types: tuple[Any, ...], broadcast_types: tuple[Any, ...]) -> Trace:
    packings = []

    def fn(item: list[Array], broadcast_args: list[Array]) -> list[Array]:
        outputs, packing = Packing.pack(*jax.tree.flatten(job.call(item, broadcast_args)))
        packings.append(packing)
        return outputs

    closed = jax.make_jaxpr(fn)(item_types, broadcast_types)
    program, captured = Program.from_jaxpr(closed, len(item_types))
    with jax.ensure_compile_time_eval():
        # On a CPU, JAX would share the memory of some NumPy arrays, and see later writes to them.
        captured = [
            x if isinstance(x, jax.Array) else jax.device_put(memory.snapshot(x)) for x in captured
        ]
    return Trace(program, captured, packings[0].unpack)
