"""Copies the NumPy arrays inside a jaxpr, which JAX keeps by reference."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxrig._hardware import host_arrays
from jaxrig._jaxpr import traversal


def copied(jaxpr: Jaxpr, reachable: Iterable[Any]) -> Jaxpr:
    """Return a jaxpr that later writes to the user's arrays cannot change.

    Most literals are JAX's own, so one is copied only if it shares memory with a `reachable` array.
    """
    owners = {id(host_arrays.owner_of(x)) for x in reachable if isinstance(x, np.ndarray)}
    copies: dict[int, Any] = {}

    def copy(x: Any) -> Any:
        if id(x) not in copies:  # a helper may be called many times
            copies[id(x)] = host_arrays.snapshot(x)
        return copies[id(x)]

    def is_users(atom: Any) -> bool:
        return isinstance(atom, Literal) and id(host_arrays.owner_of(atom.val)) in owners

    def atoms(given: Iterable[Any]) -> list[Any]:
        return [Literal(np.array(x.val), x.aval) if is_users(x) else x for x in given]

    def rule(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
        return [
            x.replace(invars=atoms(x.invars)) if any(map(is_users, x.invars)) else x for x in eqns
        ]

    def finish(part: Any) -> Any:
        if any(isinstance(x, np.ndarray) for x in getattr(part, "consts", ())):
            part = part.replace(consts=list(map(copy, part.consts)))
        if isinstance(part, Jaxpr) and any(map(is_users, part.outvars)):
            part = part.replace(outvars=atoms(part.outvars))
        return part

    rewritten: Jaxpr = traversal.rewrite(jaxpr, rule, everywhere=True, finish=finish)
    return rewritten
