"""Stores a kernel's constant tables with their longest axis last, so that vectors need no gathers.

A design matrix comes with a row for each point, while a kernel's vectors run along the points.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var

from jaxrig._compile.kernel.rules.keys import is_key

_ROW_LOOKUPS = frozenset(("dynamic_slice", "gather"))  # these want each row to be contiguous


class ByColumns(NamedTuple):
    """A jaxpr that takes some constants transposed, and their permutations, or () for the rest."""

    jaxpr: Jaxpr
    orders: list[tuple[int, ...]]

    @classmethod
    def of(cls, jaxpr: Jaxpr, num_item_leaves: int) -> Self:
        """Rewrite a jaxpr to take transposed constants. An item's leaves are left as they are."""
        consts: list[Any] = jaxpr.invars[num_item_leaves:]
        tables = {id(eqn.invars[0]) for eqn in jaxpr.eqns if eqn.primitive.name in _ROW_LOOKUPS}
        invars, eqns = list(jaxpr.invars[:num_item_leaves]), []
        orders: list[tuple[int, ...]] = []
        for var in consts:
            shape, axes = var.aval.shape, tuple(range(var.aval.ndim))
            if not shape or shape[-1] == max(shape) or id(var) in tables or is_key(var.aval.dtype):
                invars.append(var)
                orders.append(())
                continue
            orders.append(order := tuple(sorted(axes, key=shape.__getitem__)))
            invars.append(Var(var.aval.update(shape=tuple(shape[axis] for axis in order))))
            restore = functools.partial(jax.lax.transpose, permutation=np.argsort(order).tolist())
            (eqn,) = jax.make_jaxpr(restore)(invars[-1].aval).eqns
            eqns.append(eqn.replace(invars=[invars[-1]], outvars=[var]))
        jaxpr = jaxpr.replace(invars=invars, eqns=[*eqns, *jaxpr.eqns])
        return cls(jaxpr, orders)

    def arranged(self, consts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Transpose the constants as the rewritten jaxpr expects them."""
        pairs = zip(consts, self.orders, strict=True)
        return [np.ascontiguousarray(x.transpose(order)) if order else x for x, order in pairs]
