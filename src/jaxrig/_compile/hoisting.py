"""Loop-invariant code motion: moves the work that all items share into a prologue.

`vmap` does such work once for each batch, and a kernel would repeat it for each item. The same pass
moves a `while` loop's invariant work before the loop, from where it can reach the prologue.
"""

from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, no_effects

from jaxrig._jaxpr.cost import CHEAP, of_equation, size_in_bytes
from jaxrig._jaxpr.traversal import prune, split_loop_operands, variables, walk

_MIN_HOISTED_BYTES = 128  # a smaller array does not repay being computed before a loop


def hoist(jaxpr: Jaxpr, num_item_leaves: int) -> tuple[Jaxpr, Jaxpr]:
    """Split a jaxpr into a prologue, which does not depend on the item's leaves, and a body.

    Cheap operations stay in the body, where XLA fuses them and never stores their results. So does
    the concatenation of indices, as in `a[group, 0]`, or a kernel would not know that the column is
    fixed.
    """
    indices = set(variables([eqn.invars[1] for eqn in jaxpr.eqns if _is_indexing(eqn)]))
    item, broadcast = jaxpr.invars[:num_item_leaves], jaxpr.invars[num_item_leaves:]
    invariant_vars, invariant_eqns, remaining = set(broadcast), [], []
    for eqn in (part for whole in jaxpr.eqns for part in _hoist_from_loop(whole, invariant_vars)):
        reads_invariants = invariant_vars.issuperset(variables(eqn.invars))
        if is_invariant := reads_invariants and not _must_stay_in_body(eqn):
            invariant_vars.update(eqn.outvars)
            invariant_eqns.append(eqn)
        joins_indices = eqn.primitive.name == "concatenate" and eqn.outvars[0] in indices
        if not is_invariant or eqn.primitive.name in CHEAP or joins_indices:
            remaining.append(eqn)
    body_eqns, needed = prune(remaining, jaxpr.outvars)
    passed = [var for var in broadcast if var in needed]
    computed = [var for var in needed if var in invariant_vars and var not in passed]
    prologue_eqns, needed = prune(invariant_eqns, computed)
    inputs = [var for var in broadcast if var in needed]
    return (
        jaxpr.replace(invars=inputs, outvars=computed, eqns=prologue_eqns, effects=no_effects),
        jaxpr.replace(invars=[*item, *passed, *computed], eqns=body_eqns),
    )


def _hoist_from_loop(eqn: JaxprEqn, invariant_vars: set[Var]) -> list[JaxprEqn]:
    """Return the equations of a `while` loop's invariant work, and then the loop without it.

    Only work that depends on `invariant_vars` alone is moved. Any other equation is returned as is.
    """
    if eqn.primitive.name != "while" or eqn.effects or eqn.params["body_jaxpr"].consts:
        return [eqn]
    closed = eqn.params["body_jaxpr"]
    test_consts, consts, start = split_loop_operands(eqn, eqn.invars)
    body, outer = closed.jaxpr, dict(zip(closed.jaxpr.invars, consts, strict=False))
    invariant = [x for x, atom in outer.items() if isinstance(atom, Var) and atom in invariant_vars]
    if not any(size_in_bytes(x.aval) >= _MIN_HOISTED_BYTES for x in invariant):
        return [eqn]
    varying = [x for x in body.invars if x not in invariant]
    before, inside = hoist(body.replace(invars=[*varying, *invariant]), len(varying))
    if not any(size_in_bytes(y.aval) >= _MIN_HOISTED_BYTES for y in before.outvars):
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


def _must_stay_in_body(eqn: JaxprEqn) -> bool:
    """Return whether an equation has effects or a mesh: the prologue runs once, on one device."""
    return bool(eqn.effects or of_equation(eqn).mesh_devices)
