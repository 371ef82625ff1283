"""A traced function, split into what all items share and what each item needs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxrig import _jax_internals
from jaxrig._config import state
from jaxrig._parallel import rewriting, tuning
from jaxrig._parallel.cost import Cost, estimate
from jaxrig._parallel.fingerprint import Fingerprint
from jaxrig._parallel.inputs import Array


@dataclasses.dataclass(frozen=True)
class Program:
    """Two programs are equal if they compute the same values, and so can share an executable.

    Their custom derivatives may still differ.
    """

    fingerprint: Fingerprint
    prologue: Jaxpr = dataclasses.field(compare=False)
    """From the captured arrays and `args` to the values that all items have in common."""
    body: Jaxpr = dataclasses.field(compare=False)
    """From an item and the common values to its results."""
    num_item_leaves: int = dataclasses.field(compare=False)

    @classmethod
    def from_jaxpr(cls, closed: ClosedJaxpr, num_item_leaves: int) -> tuple[Self, list[Array]]:
        """`closed` takes an item's leaves first. Also returns the arrays that it had captured."""
        flat, captured = rewriting.flatten(closed, num_item_leaves)
        prologue, body = rewriting.hoist(flat, num_item_leaves)
        if state.current("compiler_tuning"):
            body = tuning.tune(body)
        context = (num_item_leaves, _jax_internals.trace_context())
        return cls(
            Fingerprint((prologue, body), context), prologue, body, num_item_leaves
        ), captured

    @functools.cached_property
    def cost(self) -> Cost:
        return estimate(self.body)

    @property
    def item_types(self) -> list[Any]:
        return [var.aval for var in self.body.invars[: self.num_item_leaves]]

    @property
    def common_types(self) -> list[Any]:
        return [var.aval for var in self.prologue.outvars]

    @property
    def result_types(self) -> list[Any]:
        return [var.aval for var in self.body.outvars]

    def prepare(self, shared: Sequence[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(self.prologue, (), *shared)

    def on_batch(self, batch: Sequence[Array], common: Sequence[Array]) -> list[Array]:
        def on_item(item: Sequence[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(self.body, (), *item, *common)

        if len(batch[0]) > 1:
            return jax.vmap(on_item)(batch)
        # Without vmap, branches stay branches and callbacks need no batching rule.
        return [jax.lax.expand_dims(y, (0,)) for y in on_item([x[0] for x in batch])]
