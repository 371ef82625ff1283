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
from jaxrig._parallel.cost import Cost, estimate, size_in_bytes
from jaxrig._parallel.fingerprint import Fingerprint
from jaxrig._parallel.inputs import Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Two programs are equal if they compute the same values, and so can share an executable.

    The *shared* values are the captured arrays and then `args`. The *common* values are the shared
    ones that the body reads, and then the prologue's results.
    """

    source: Jaxpr
    """From an item and the shared values to its results."""
    prologue: Jaxpr
    body: Jaxpr
    """From an item and the common values to its results."""
    num_item_leaves: int
    prologue_inputs: tuple[int, ...]
    """Places among the shared values, as is `passed`."""
    passed: tuple[int, ...]
    fingerprint: Fingerprint

    @classmethod
    def from_jaxpr(cls, closed: ClosedJaxpr, num_item_leaves: int) -> tuple[Self, list[Array]]:
        """`closed` takes an item's leaves first. Also returns the arrays that it had captured."""
        source, captured = rewriting.flatten(closed, num_item_leaves)
        prologue, body = rewriting.hoist(source, num_item_leaves)
        places = {var: i for i, var in enumerate(source.invars[num_item_leaves:])}
        inputs, passed = (
            tuple(places[v] for v in j.invars if v in places) for j in (prologue, body)
        )
        if state.current("compiler_tuning"):
            body = tuning.tune(body)
        types = tuple(var.aval for var in source.invars)
        context = (num_item_leaves, types, inputs, passed, _jax_internals.trace_context())
        fingerprint = Fingerprint((prologue, body), context)
        return cls(source, prologue, body, num_item_leaves, inputs, passed, fingerprint), captured

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.fingerprint == other.fingerprint

    @functools.cached_property
    def cost(self) -> Cost:
        cost = estimate(self.body)
        cost.largest_intermediate = max(cost.largest_intermediate, self.item_bytes)
        return cost

    @functools.cached_property
    def cost_with_prologue(self) -> Cost:
        cost = estimate(self.source)
        cost.work += (self.item_bytes + self.result_bytes) / 8
        return cost

    @functools.cached_property
    def item_types(self) -> list[Any]:
        return [var.aval for var in self.source.invars[: self.num_item_leaves]]

    @functools.cached_property
    def shared_types(self) -> list[Any]:
        return [var.aval for var in self.source.invars[self.num_item_leaves :]]

    @functools.cached_property
    def common_types(self) -> list[Any]:
        return [var.aval for var in self.body.invars[self.num_item_leaves :]]

    @functools.cached_property
    def result_types(self) -> list[Any]:
        return [var.aval for var in self.body.outvars]

    @functools.cached_property
    def item_bytes(self) -> int:
        return sum(map(size_in_bytes, self.item_types))

    @functools.cached_property
    def result_bytes(self) -> int:
        return sum(map(size_in_bytes, self.result_types))

    def unhoisted(self) -> Self:
        nothing = self.prologue.replace(invars=[], outvars=[], eqns=[])
        passed = tuple(range(len(self.shared_types)))
        return dataclasses.replace(
            self, prologue=nothing, body=self.source, prologue_inputs=(), passed=passed
        )

    def run_prologue(self, *inputs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.prologue, (), *inputs)

    def prepare(self, shared: Sequence[Array]) -> list[Array]:
        """The common values, from traced shared ones."""
        computed = self.run_prologue(*(shared[i] for i in self.prologue_inputs))
        return [*(shared[i] for i in self.passed), *computed]

    def on_item(self, item: Sequence[Array], common: Sequence[Array]) -> list[Array]:
        return jax.core.eval_jaxpr(self.body, (), *item, *common)

    def on_batch(self, batch: Sequence[Array], common: Sequence[Array]) -> list[Array]:
        if len(batch[0]) > 1:
            return jax.vmap(lambda item: self.on_item(item, common))(batch)
        # Without vmap, branches stay branches and callbacks need no batching rule.
        results = self.on_item([jax.lax.squeeze(x, (0,)) for x in batch], common)
        return [jax.lax.expand_dims(y, (0,)) for y in results]
