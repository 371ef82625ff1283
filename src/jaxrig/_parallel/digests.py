"""Digests of a job that hold from process to process, for checkpoints.

A value's digest is that of the operation that makes it and of that operation's inputs. So names,
line numbers, dead code, the order of independent steps and `jit` boundaries do not count.
"""

import functools
import hashlib
import mmap
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxrig._parallel import fingerprint
from jaxrig._parallel.inputs import Array, Indices, Job
from jaxrig._parallel.tracing import Trace

_BLOCK_BYTES = 2**22
_ROWS_SAMPLED, _ROW_PREFIX = 8, 512  # of a large memory map, of which a process reads its share
_DEEPEST_CLOSURE = 6  # a function can close over itself


def of_job(trace: Trace, job: Job) -> dict[str, str]:
    source, num_items = trace.program.source, len(job.items)
    inputs = [f"item {i}" for i in range(num_items)]
    inputs += [*map(_array, trace.captured), *(f"arg {i}" for i in range(len(job.shared)))]
    dtypes = [aval.dtype for aval in job.item_types]
    return {
        "xs": _join(map(_array, job.items, dtypes)),
        "args": _join(map(_array, trace.concrete_shared(job)[len(trace.captured) :])),
        "results": _join(map(_type, trace.program.result_types)),
        "fn": _join(_outputs(source, inputs)),
    }


def across_processes(trace: Trace, job: Job) -> dict[str, str]:
    """The same for one call in a cluster, where they must be quick and read little."""
    return {
        "xs": of_items(job),
        "args": _join(map(_glance, job.shared)),
        "fn": _join([_structure(trace.program.source), *map(_glance, trace.captured)]),
    }


def of_items(job: Job) -> str:
    return _join([job.length, *map(_glance, job.items)])


@functools.lru_cache(64)
def _structure(source: Jaxpr) -> str:
    return _param(source)


def _glance(x: Array) -> str:
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    if value is None or isinstance(x, Indices) or not getattr(value, "is_fully_addressable", True):
        return _type(x)  # `shard` has compared what it placed
    if _is_memory_mapped(value) and value.nbytes > _BLOCK_BYTES:
        rows = np.linspace(0, len(value) - 1, _ROWS_SAMPLED).astype(int)
        return _join([_type(x), *(_array(value[row].flat[:_ROW_PREFIX]) for row in rows)])
    return _array(value)


def _is_memory_mapped(x: Any) -> bool:
    return isinstance(x, mmap.mmap) or (isinstance(x, np.ndarray) and _is_memory_mapped(x.base))


def _join(parts: Iterable[object]) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


def _type(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"


def _array(x: Array, dtype: Any = None) -> str:
    """Read in blocks, since it may be a memory map."""
    if isinstance(x, jax.core.Tracer):  # lineax leaves spent ones in its parameters
        return "tracer"
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if dtype is None or isinstance(x, jax.Array):
        x = np.atleast_1d(np.asarray(x))
    digest = hashlib.sha256(f"{dtype or x.dtype}{x.shape}".encode())
    rows = max(1, _BLOCK_BYTES // max(1, x[:1].nbytes))
    for start in range(0, len(x), rows):
        digest.update(np.asarray(x[start : start + rows], dtype).tobytes())
    return digest.hexdigest()


def _outputs(jaxpr: Jaxpr, inputs: Sequence[str]) -> list[str]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[str]:
        return [
            _array(np.asarray(x.val, x.aval.dtype)) if isinstance(x, Literal) else known[x]  # type: ignore[attr-defined]
            for x in atoms
        ]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _results(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _results(eqn: JaxprEqn, operands: list[str]) -> list[str]:
    name = eqn.primitive.name
    if name in ("jit", "jaxrig_kernel") or name in fingerprint.CALLS_WITH_RULES:
        callee = eqn.params["jaxpr" if name == "jit" else "call_jaxpr"]
        return _outputs(callee.jaxpr, [*map(_array, callee.consts), *operands])
    if name in ("add", "mul"):
        operands = sorted(operands)
    params = [
        f"{key}={_param(value)}" for key, value in sorted(eqn.params.items()) if key != "name"
    ]
    step = _join([name, *params, *operands])
    return [_join([step, i, _type(var.aval)]) for i, var in enumerate(eqn.outvars)]


def _param(value: Any) -> str:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        inputs = [_array(x) for x in getattr(value, "consts", ())]
        inputs += map(str, range(len(jaxpr.constvars) + len(jaxpr.invars) - len(inputs)))
        return _join(_outputs(jaxpr, inputs))
    if isinstance(value, tuple | list):
        return _join(map(_param, value))
    if isinstance(value, set | frozenset):
        return _join(sorted(map(_param, value)))
    if hasattr(value, "callback_func"):
        return _callback(value.callback_func)
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


def _callback(value: Any, depth: int = 0) -> str:
    """A host callback's code and the constants that it closes over. The rest is out of sight."""
    parts: Sequence[Any] = ()
    match value:
        case str() | bytes():
            return repr(value)
        case int() | float() | complex() | np.generic() | np.ndarray() | jax.Array():
            return _array(value)
        case types.CodeType():
            parts = (value.co_code, value.co_names, *value.co_consts)
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = (value.__code__, *cells, *(value.__defaults__ or ()))
        case functools.partial():
            parts = (value.func, *value.args, *value.keywords.values())
        case tuple():
            parts = value
    if parts and depth < _DEEPEST_CLOSURE:
        return _join(_callback(part, depth + 1) for part in parts)
    return str(getattr(value, "__name__", type(value).__name__))
