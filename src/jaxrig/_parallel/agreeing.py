"""Checks that the processes of a cluster are making the same call."""

from typing import Any

import jax

from jaxrig import _jax_internals, _peers
from jaxrig._config import state
from jaxrig._errors import ClusterError

# In this order, since the first can cause all the rest.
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


def agree(call: str, offer: Any, **terms: Any) -> list[Any]:
    """Raise unless all processes are making the same call. Returns each one's offer."""
    terms |= {
        "call": call,
        "x64": _jax_internals.option("jax_enable_x64"),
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
        return [message["offer"] for message in messages]

    offers: list[Any] | str = _peers.meet(terms | {"offer": offer}, decide)
    if isinstance(offers, str):
        raise ClusterError(
            f"{offers}. Every process must make the same calls with the same values. Pass "
            "devices='local' for work of a process's own, or use shard(per_process=True)."
        )
    return offers
