"""Checks that the processes of a cluster are making the same call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxrig._config import state
from jaxrig._inputs import edits
from jaxrig._inputs.lazy import Rows
from jaxrig._jaxpr import callbacks, digest
from jaxrig._support import jax_internals, peers
from jaxrig._support.errors import ClusterError
from jaxrig._support.type_aliases import Array

# A large memory map is compared by a sample, since each process should read only its share.
_ROWS_SAMPLED, _ROW_PREFIX = 8, 512
# These are compared in order, since a difference in one can cause all that follow.
_SUBJECTS = {
    "call": "which call this is",
    "x64": "the x64 setting",
    "deterministic": "the deterministic setting",
    "jax": "the version of JAX",
    "options": "the options",
    "xs": "the items (xs, or n)",
    "args": "args or the key",
    "fn": "the function, or the arrays that it closes over",
}


def check_same_call(call: str, payload: Any, **terms: Any) -> list[Any]:
    """Raise unless all processes pass the same `terms`. Return every process's `payload`."""
    terms |= {
        "call": call,
        "x64": jax_internals.option("jax_enable_x64"),
        "deterministic": state.current("deterministic"),
        "jax": jax.__version__,
    }

    def decide(messages: list[Any]) -> Any:
        first = messages[0]
        for subject, words in _SUBJECTS.items():
            for rank, message in enumerate(messages):
                theirs, ours = (
                    m.get(subject) if isinstance(m, dict) else m for m in (message, first)
                )
                if theirs != ours:
                    shown = "" if subject in ("xs", "args", "fn") else f" ({ours} and {theirs})"
                    return f"Processes 0 and {rank} disagree on {words}{shown}"
        for rank, message in enumerate(messages):
            ours = first.get("variables", {})
            for name, theirs in message.get("variables", {}).items():
                if ours.get(name, theirs) != theirs:
                    return f"Processes 0 and {rank} disagree on {name}, which a callback reads"
        return [message["payload"] for message in messages]

    decision: list[Any] | str = peers.barrier(terms | {"payload": payload}, decide)
    if isinstance(decision, str):
        raise ClusterError(
            f"{decision}. Every process must make the same calls with the same values. Pass "
            "devices='local' for work of a process's own, or use shard(per_process=True)."
        )
    return decision


def digest_arrays(arrays: Sequence[Array], *more: object) -> str:
    return digest.join([*more, *map(_quick_digest, arrays)])


@functools.lru_cache(64)
def digest_function(source: Jaxpr) -> str:
    return digest.of_jaxpr(source, callbacks.identity)


def _quick_digest(x: Array) -> str:
    """Digest an array, reading only a sample of a large file, and only the type of remote data."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    if not (np.isscalar(value) or isinstance(value, np.ndarray | Rows) or _is_local(value)):
        return digest.of_type(x)  # `shard` has compared what it placed
    if edits.is_in_a_file(value) and value.nbytes > digest.BLOCK_BYTES:
        rows = np.linspace(0, len(value) - 1, _ROWS_SAMPLED).astype(int)
        return digest.join(
            [digest.of_type(x), *(digest.of_array(value[row].flat[:_ROW_PREFIX]) for row in rows)]
        )
    return digest.of_array(value)


def _is_local(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.is_fully_addressable
