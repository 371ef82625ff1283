"""Rearrangements of a jaxpr that leave its values alone."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, new_jaxpr_eqn, no_effects

from jaxrig._parallel import cost
from jaxrig._parallel.inputs import Array

Rule = Callable[[list[JaxprEqn]], Iterable[JaxprEqn]]

# Other primitives that hold jaxprs, such as Pallas's, may not take what a rule adds.
_CALLERS = frozenset(
    ("cond", "custom_jvp_call", "custom_vjp_call", "jit", "remat2", "scan", "while")
)


def flatten(closed: ClosedJaxpr, num_item_leaves: int) -> tuple[Jaxpr, list[Array]]:
    """Inline calls of jitted functions, and make captured arrays inputs, just after the item."""
    eqns: list[JaxprEqn] = []
    captured: dict[int, tuple[Var, Array]] = {}

    def inline(callee: ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
        renamed = dict(zip(callee.jaxpr.invars, operands, strict=True))
        for var, value in zip(callee.jaxpr.constvars, callee.consts, strict=True):
            renamed[var], _ = captured.setdefault(id(value), (Var(var.aval), value))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [renamed[atom] if isinstance(atom, Var) else atom for atom in atoms]

        for eqn in callee.eqns:
            if eqn.primitive.name == "jit":
                results = inline(eqn.params["jaxpr"], read(eqn.invars))
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                eqns.append(eqn.replace(invars=read(eqn.invars), outvars=results))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(callee.jaxpr.outvars)

    given = closed.jaxpr.invars
    outvars = inline(closed, given)
    lifted = [var for var, _ in captured.values()]
    invars = [*given[:num_item_leaves], *lifted, *given[num_item_leaves:]]
    flat = closed.jaxpr.replace(constvars=[], invars=invars, outvars=outvars, eqns=eqns)
    return flat, [value for _, value in captured.values()]


def hoist(jaxpr: Jaxpr, num_item_leaves: int) -> tuple[Jaxpr, Jaxpr]:
    """Split off the costly work that is the same for all items, as `vmap` would do it once.

    Cheap steps stay in the body, where XLA fuses them and never stores their results.
    """
    item, shared = jaxpr.invars[:num_item_leaves], jaxpr.invars[num_item_leaves:]
    known, invariant, remaining = set(shared), [], []
    for eqn in jaxpr.eqns:
        is_invariant = known.issuperset(_variables(eqn.invars)) and not _is_pinned(eqn)
        if is_invariant:
            known.update(eqn.outvars)
            invariant.append(eqn)
        if not is_invariant or eqn.primitive.name in cost.CHEAP:
            remaining.append(eqn)
    body_eqns, needed = _prune(remaining, jaxpr.outvars)
    passed = [var for var in shared if var in needed]
    computed = [var for var in needed if var in known and var not in passed]
    prologue_eqns, needed = _prune(invariant, computed)
    inputs = [var for var in shared if var in needed]
    return (
        jaxpr.replace(invars=inputs, outvars=computed, eqns=prologue_eqns, effects=no_effects),
        jaxpr.replace(invars=[*item, *passed, *computed], eqns=body_eqns),
    )


def _is_pinned(eqn: JaxprEqn) -> bool:
    """The prologue runs once, and on one device."""
    return bool(eqn.effects or cost.of_equation(eqn).mesh_devices)


def _prune(eqns: list[JaxprEqn], outputs: Sequence[Any]) -> tuple[list[JaxprEqn], dict[Var, None]]:
    """The equations that the outputs need, and the variables that those need from outside."""
    needed, kept = dict.fromkeys(_variables(outputs)), []
    for eqn in reversed(eqns):
        if eqn.effects or any(var in needed for var in eqn.outvars):
            kept.append(eqn)
            for var in eqn.outvars:
                needed.pop(var, None)
            needed.update(dict.fromkeys(_variables(eqn.invars)))
    return kept[::-1], needed


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def rewrite(jaxpr: Jaxpr, rule: Rule) -> Jaxpr:
    """Apply a rule to the equations of a jaxpr, and of those inside it."""
    eqns = [_rewrite_params(eqn, rule) for eqn in rule(jaxpr.eqns)]
    # JAX lowers a jaxpr once if it meets the same object again.
    return jaxpr if eqns == list(jaxpr.eqns) else jaxpr.replace(eqns=eqns)


def _rewrite_params(eqn: JaxprEqn, rule: Rule) -> JaxprEqn:
    if eqn.primitive.name in _CALLERS:
        params = {name: rewrite_param(value, rule) for name, value in eqn.params.items()}
        if any(params[name] is not value for name, value in eqn.params.items()):
            eqn = eqn.replace(params=params)
    return eqn


def rewrite_param(param: Any, rule: Rule) -> Any:
    """`rewrite` for whatever may hold jaxprs."""
    if isinstance(param, ClosedJaxpr):
        new = rewrite(param.jaxpr, rule)
        return param if new is param.jaxpr else param.replace(jaxpr=new)
    if isinstance(param, Jaxpr):
        return rewrite(param, rule)
    if type(param) is tuple:
        parts = tuple(rewrite_param(part, rule) for part in param)
        return param if all(new is old for new, old in zip(parts, param, strict=True)) else parts
    return param


def barrier(operand: Var, result: Var) -> JaxprEqn:
    eqn: JaxprEqn = new_jaxpr_eqn(
        [operand], [result], jax.lax.optimization_barrier_p, {}, no_effects
    )
    return eqn
