"""A traced function, split into what all items share and what each item needs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, no_effects

from jaxrig import _jax_internals
from jaxrig._jaxpr.cost import CHEAP, Cost, estimate, of_equation, size_in_bytes
from jaxrig._jaxpr.fingerprint import Fingerprint
from jaxrig._jaxpr.traversal import Array, prune, split_loop_operands, variables, walk

_LEAST_HOISTED_BYTES = 128  # of an array that repays being computed before a loop


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """What a function computes for one item, on no device in particular.

    Its *broadcast arguments* are the same for all items: the arrays that it captured, and then
    `args`. Its *body constants* are those of them that the body reads, and then the prologue's
    results. Two programs are equal if they compute the same values, and so can share an executable.
    """

    source: Jaxpr
    """From an item and the broadcast arguments to the item's results."""
    prologue: Jaxpr
    """The work that does not depend on the item, which is done once."""
    body: Jaxpr
    """From an item and the body constants to the item's results."""
    num_item_leaves: int
    prologue_inputs: tuple[int, ...]
    """The places of the broadcast arguments that the prologue reads."""
    body_inputs: tuple[int, ...]
    """The places of those that the body reads."""
    fingerprint: Fingerprint

    @classmethod
    def from_jaxpr(cls, flat: Jaxpr, num_captured: int, num_item_leaves: int) -> Self:
        """`flat` takes the captured arrays, then an item's leaves, and then `args`."""
        lifted, given = flat.invars[:num_captured], flat.invars[num_captured:]
        source = flat.replace(invars=[*given[:num_item_leaves], *lifted, *given[num_item_leaves:]])
        parts = _hoist(source, num_item_leaves)
        places = {var: i for i, var in enumerate(source.invars[num_item_leaves:])}
        inputs = [tuple(places[v] for v in part.invars if v in places) for part in parts]
        types = tuple(var.aval for var in source.invars)
        context = (num_item_leaves, types, *inputs, _jax_internals.trace_context())
        fingerprint = Fingerprint(parts, context)
        return cls(source, *parts, num_item_leaves, inputs[0], inputs[1], fingerprint)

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
    def prologue_cost(self) -> Cost:
        cost = estimate(self.prologue)
        cost.work += sum(size_in_bytes(var.aval) for var in self.prologue.invars) / 8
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
        """The same with an empty prologue."""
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
        computed = self.run_prologue(*(broadcast_args[i] for i in self.prologue_inputs))
        return [*(broadcast_args[i] for i in self.body_inputs), *computed]


def _hoist(jaxpr: Jaxpr, num_item_leaves: int) -> tuple[Jaxpr, Jaxpr]:
    """Split off the costly work that is the same for all items, as `vmap` would do it once.

    Cheap steps stay in the body, where XLA fuses them and never stores their results. So does the
    joining of indices, as in `a[group, 0]`, or a kernel would not know that the column is fixed.
    """
    indices = set(variables([eqn.invars[1] for eqn in jaxpr.eqns if _is_indexing(eqn)]))
    item, broadcast = jaxpr.invars[:num_item_leaves], jaxpr.invars[num_item_leaves:]
    known, invariant, remaining = set(broadcast), [], []
    for eqn in (part for whole in jaxpr.eqns for part in _hoist_from_loop(whole, known)):
        is_invariant = known.issuperset(variables(eqn.invars)) and not _is_pinned(eqn)
        if is_invariant:
            known.update(eqn.outvars)
            invariant.append(eqn)
        joins_indices = eqn.primitive.name == "concatenate" and eqn.outvars[0] in indices
        if not is_invariant or eqn.primitive.name in CHEAP or joins_indices:
            remaining.append(eqn)
    body_eqns, needed = prune(remaining, jaxpr.outvars)
    passed = [var for var in broadcast if var in needed]
    computed = [var for var in needed if var in known and var not in passed]
    prologue_eqns, needed = prune(invariant, computed)
    inputs = [var for var in broadcast if var in needed]
    return (
        jaxpr.replace(invars=inputs, outvars=computed, eqns=prologue_eqns, effects=no_effects),
        jaxpr.replace(invars=[*item, *passed, *computed], eqns=body_eqns),
    )


def _hoist_from_loop(eqn: JaxprEqn, known: set[Var]) -> list[JaxprEqn]:
    """The equations for what a `while` loop computes from known arrays alone, and then its own."""
    if eqn.primitive.name != "while" or eqn.effects or eqn.params["body_jaxpr"].consts:
        return [eqn]
    closed, (test_consts, consts, start) = (
        eqn.params["body_jaxpr"],
        split_loop_operands(eqn, eqn.invars),
    )
    body, outer = closed.jaxpr, dict(zip(closed.jaxpr.invars, consts, strict=False))
    fixed = [x for x, atom in outer.items() if isinstance(atom, Var) and atom in known]
    if not any(size_in_bytes(x.aval) >= _LEAST_HOISTED_BYTES for x in fixed):
        return [eqn]
    moving = [x for x in body.invars if x not in fixed]
    before, inside = _hoist(body.replace(invars=[*moving, *fixed]), len(moving))
    if not any(size_in_bytes(y.aval) >= _LEAST_HOISTED_BYTES for y in before.outvars):
        return [eqn]
    eqns: list[JaxprEqn] = []

    def copy(inner: JaxprEqn, operands: list[Any]) -> list[Any]:
        eqns.append(inner.replace(invars=operands, outvars=[Var(y.aval) for y in inner.outvars]))
        return list(eqns[-1].outvars)

    hoisted = walk(before, [outer[x] for x in before.invars], copy, literal=lambda atom: atom)
    body = body.replace(invars=[*before.outvars, *body.invars], eqns=inside.eqns)
    params = {
        "body_jaxpr": body if isinstance(closed, Jaxpr) else closed.replace(jaxpr=body),
        "body_nconsts": len(hoisted) + len(consts),
    }
    invars = [*test_consts, *hoisted, *consts, *start]
    return [*eqns, eqn.replace(invars=invars, params=eqn.params | params)]


def _is_indexing(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(("gather", "scatter"))


def _is_pinned(eqn: JaxprEqn) -> bool:
    """Whether it must stay out of the prologue, which runs once and on one device."""
    return bool(eqn.effects or of_equation(eqn).mesh_devices)
