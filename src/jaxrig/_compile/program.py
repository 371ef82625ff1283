"""A traced function, split into what all items share and what each item needs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax.extend.core import Jaxpr

from jaxrig._compile.hoisting import hoist
from jaxrig._jaxpr.cost import Cost, estimate, size_in_bytes
from jaxrig._jaxpr.fingerprint import Fingerprint
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """What a function computes for one item, on no device in particular.

    The *broadcast arguments* are the same for all items: the arrays that the function captured, and
    then `args`. The *body constants* are the broadcast arguments that the body reads, and then the
    prologue's results. Two programs are equal if they compute the same values, and so can share an
    executable.
    """

    source: Jaxpr
    """The whole function, from an item and the broadcast arguments to the item's results."""
    prologue: Jaxpr
    """The work that does not depend on the item, which is done once."""
    body: Jaxpr
    """The rest of the work, from an item and the body constants to the item's results."""
    num_item_leaves: int
    prologue_inputs: tuple[int, ...]
    """The indices of the broadcast arguments that the prologue reads."""
    body_inputs: tuple[int, ...]
    """The indices of the broadcast arguments that the body reads."""
    fingerprint: Fingerprint

    @classmethod
    def from_jaxpr(cls, flat: Jaxpr, num_captured: int, num_item_leaves: int) -> Self:
        """Split an inlined jaxpr that takes the captured arrays, an item's leaves, and `args`."""
        lifted, given = flat.invars[:num_captured], flat.invars[num_captured:]
        source = flat.replace(invars=[*given[:num_item_leaves], *lifted, *given[num_item_leaves:]])
        parts = hoist(source, num_item_leaves)
        places = {var: i for i, var in enumerate(source.invars[num_item_leaves:])}
        inputs = [tuple(places[v] for v in part.invars if v in places) for part in parts]
        types = tuple(var.aval for var in source.invars)
        context = (num_item_leaves, types, *inputs, jax_internals.trace_context())
        fingerprint = Fingerprint(parts, context)
        return cls(source, *parts, num_item_leaves, inputs[0], inputs[1], fingerprint)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.fingerprint == other.fingerprint

    @functools.cached_property
    def cost(self) -> Cost:
        """The cost of the body, for one item."""
        cost = estimate(self.body)
        cost.largest_intermediate = max(cost.largest_intermediate, self.item_bytes)
        return cost

    @functools.cached_property
    def prologue_cost(self) -> Cost:
        cost = estimate(self.prologue)
        cost.work += sum(size_in_bytes(var.aval) for var in self.prologue.invars) / 8
        return cost

    @functools.cached_property
    def cost_with_prologue(self) -> Cost:
        """The cost of one item alone, with the prologue and the copying of item and results."""
        cost = estimate(self.source)
        cost.work += (self.item_bytes + self.result_bytes) / 8
        return cost

    @functools.cached_property
    def item_types(self) -> list[Any]:
        return [var.aval for var in self.source.invars[: self.num_item_leaves]]

    @functools.cached_property
    def broadcast_types(self) -> list[Any]:
        return [var.aval for var in self.source.invars[self.num_item_leaves :]]

    @functools.cached_property
    def const_types(self) -> list[Any]:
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
        """Return the same program with an empty prologue, and all its work in the body."""
        nothing = self.prologue.replace(invars=[], outvars=[], eqns=[])
        everything = tuple(range(len(self.broadcast_types)))
        return dataclasses.replace(
            self,
            prologue=nothing,
            body=self.source,
            prologue_inputs=(),
            body_inputs=everything,
            fingerprint=Fingerprint([self.source], self.fingerprint),
        )

    def run_prologue(self, *inputs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.prologue, (), *inputs)

    def body_consts(self, broadcast_args: Sequence[Array]) -> list[Array]:
        """Run the prologue, and return the body constants."""
        computed = self.run_prologue(*(broadcast_args[i] for i in self.prologue_inputs))
        return [*(broadcast_args[i] for i in self.body_inputs), *computed]
