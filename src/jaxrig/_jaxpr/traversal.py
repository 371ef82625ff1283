"""The tools of every pass over a jaxpr: an interpreter, an inliner and a rewriter."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import linear_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Var,
    jaxprs_in_params,
    new_jaxpr_eqn,
    no_effects,
)

from jaxrig._jaxpr.source import line_of, with_traceback_of
from jaxrig._support.type_aliases import Array

Rule = Callable[[list[JaxprEqn]], Iterable[JaxprEqn]]
"""A rewrite rule, which takes the equations of one jaxpr and gives their replacements."""
T = TypeVar("T")


class CallPrimitive(NamedTuple):
    """A primitive whose results are those of another jaxpr, applied to its operands."""

    callee: str
    """The parameter that holds that jaxpr."""
    has_rules: bool = False
    """Whether the other parameters say only how to transform the call, not what it computes."""
    derivative: str | None = None
    """The parameter that traces the jaxpr which runs in the callee's place under a derivative."""
    can_rewrite: bool = True
    """Whether a pass may rewrite the callee, or evaluate it in place of the call."""
    is_digested_inline: bool = True
    """Whether `digest` ignores the call's boundary. Stored checkpoints depend on this."""


CALLS = {
    "jit": CallPrimitive("jaxpr"),
    "remat2": CallPrimitive("jaxpr", is_digested_inline=False),
    "closed_call": CallPrimitive("call_jaxpr", is_digested_inline=False),
    "eval_jaxpr": CallPrimitive("call_jaxpr", is_digested_inline=False),
    "custom_vmap_call": CallPrimitive("call", can_rewrite=False, is_digested_inline=False),
    "custom_jvp_call": CallPrimitive("call_jaxpr", has_rules=True, derivative="jvp_jaxpr_fun"),
    "custom_vjp_call": CallPrimitive("call_jaxpr", has_rules=True, derivative="fwd_jaxpr_thunk"),
    "jaxrig_kernel": CallPrimitive("call_jaxpr", can_rewrite=False),
    "jaxrig_loop": CallPrimitive("call_jaxpr", has_rules=True, can_rewrite=False),
}
_CONTROL_FLOW = ("cond", "scan", "while", "custom_linear_solve")


def walk(
    callee: Any,
    inputs: Sequence[T],
    apply: Callable[[JaxprEqn, list[T]], Iterable[T]],
    *,
    constant: Callable[[Var, Array], T] = lambda var, value: value,
    literal: Callable[[Any], T] = lambda atom: atom.val,
) -> list[T]:
    """Interpret a jaxpr, open or closed, over values of any kind.

    `apply` gives an equation's results from its operands. `constant` and `literal` give the values
    that stand for a captured array and for a literal.
    """
    jaxpr = getattr(callee, "jaxpr", callee)
    consts = map(constant, jaxpr.constvars, getattr(callee, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[T]:
        return [values[atom] if isinstance(atom, Var) else literal(atom) for atom in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Evaluate one equation."""
    invars, outvars = ([Var(x.aval) for x in xs] for xs in (eqn.invars, eqn.outvars))
    eqns = [eqn.replace(invars=[*invars], outvars=outvars)]
    alone = _empty_jaxpr().replace(invars=invars, outvars=outvars, eqns=eqns, effects=eqn.effects)
    return jax.core.eval_jaxpr(alone, (), *operands)


@functools.cache
def _empty_jaxpr() -> Jaxpr:
    """Return an empty jaxpr to copy, since the constructor differs between JAX's releases."""
    return jax.make_jaxpr(lambda: ())().jaxpr


def open_inputs(callee: Any) -> list[Var]:
    """Return the variables that `walk` needs `inputs` for: all but those of captured arrays."""
    jaxpr = getattr(callee, "jaxpr", callee)
    return [*jaxpr.constvars, *jaxpr.invars][len(getattr(callee, "consts", ())) :]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of a jaxpr, and of all the jaxprs that are nested in it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def inline(closed: ClosedJaxpr) -> tuple[Jaxpr, list[Array]]:
    """Inline a jaxpr's jitted calls, and turn the arrays that it captured into its first inputs.

    Returns the new jaxpr and those arrays.
    """
    eqns: list[JaxprEqn] = []
    captured: dict[int, tuple[Var, Array]] = {}

    def lift(var: Var, value: Array) -> Var:
        return captured.setdefault(id(value), (Var(var.aval), value))[0]

    def copy(eqn: JaxprEqn, operands: list[Any]) -> Any:
        if eqn.primitive.name == "jit":
            start, results = len(eqns), enter(eqn.params["jaxpr"], operands)
            if eqns[start:] and line_of(eqns[start]) is None:  # blame a library's caller
                eqns[start:] = (with_traceback_of(eqn, inner) for inner in eqns[start:])
            return results
        eqns.append(eqn.replace(invars=operands, outvars=[Var(v.aval) for v in eqn.outvars]))
        return eqns[-1].outvars

    def enter(callee: ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
        return walk(callee, operands, copy, constant=lift, literal=lambda atom: atom)

    outvars = enter(closed, closed.jaxpr.invars)
    invars = [*(var for var, _ in captured.values()), *closed.jaxpr.invars]
    flat = closed.jaxpr.replace(constvars=[], invars=invars, outvars=outvars, eqns=eqns)
    return flat, [value for _, value in captured.values()]


def rewrite(
    holder: Any,
    rule: Rule,
    *,
    derivatives: bool = False,
    everywhere: bool = False,
    finish: Callable[[Any], Any] = lambda jaxpr: jaxpr,
) -> Any:
    """Apply a rule to the equations of each jaxpr in `holder`, the innermost first.

    What the rule leaves alone stays the same object, which JAX lowers only once. With
    `derivatives`, a custom derivative is rewritten too, whenever it is traced, if its function was.
    `everywhere` enters every primitive, and so suits a program that will not be transformed.
    `finish` may then replace each jaxpr, open or closed, as a whole.
    """

    def visit(part: Any) -> Any:
        if isinstance(part, Jaxpr):
            eqns = list(rule(list(map(enter, part.eqns))))
            return finish(part if eqns == list(part.eqns) else part.replace(eqns=eqns))
        if isinstance(part, ClosedJaxpr):
            new = visit(part.jaxpr)
            return finish(part if new is part.jaxpr else part.replace(jaxpr=new))
        if isinstance(part, tuple):
            news = list(map(visit, part))
            is_same = all(new is old for new, old in zip(news, part, strict=True))
            return part if is_same else getattr(part, "_make", tuple)(news)
        return part

    def enter(eqn: JaxprEqn) -> Any:
        call = CALLS.get(eqn.primitive.name)
        # Other primitives that hold jaxprs, such as Pallas's, may not take what a rule adds.
        if not (everywhere or (call.can_rewrite if call else eqn.primitive.name in _CONTROL_FLOW)):
            return eqn
        params = {name: visit(value) for name, value in eqn.params.items()}
        if all(params[name] is value for name, value in eqn.params.items()):
            return eqn
        if derivatives and call and call.derivative:
            params[call.derivative] = when_traced(params[call.derivative])
        return eqn.replace(params=params)

    def when_traced(trace: Any) -> Any:
        return linear_util.wrap_init(
            lambda *flags: visit(tuple(trace.call_wrapped(*flags))), debug_info=trace.debug_info
        )

    return visit(holder)


def has_rules(eqn: JaxprEqn) -> bool:
    """Return whether an equation holds Python functions that JAX calls to differentiate it."""
    return any(isinstance(x, linear_util.WrappedFun) for x in eqn.params.values())


def with_rules_in_context(holder: Any, context: Callable[[], AbstractContextManager[Any]]) -> Any:
    """Make each custom derivative in `holder` enter a context whenever JAX traces it."""

    def wrapped(param: Any) -> Any:
        def call(*args: Any) -> Any:
            with context():
                return with_rules_in_context(param.call_wrapped(*args), context)

        is_rule = isinstance(param, linear_util.WrappedFun)
        return linear_util.wrap_init(call, debug_info=param.debug_info) if is_rule else param

    def replacement(eqn: JaxprEqn) -> Any:
        return eqn.replace(params={name: wrapped(x) for name, x in eqn.params.items()})

    def rule(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
        return [replacement(eqn) if has_rules(eqn) else eqn for eqn in eqns]

    return rewrite(holder, rule, everywhere=True)


def prune(eqns: list[JaxprEqn], outputs: Sequence[Any]) -> tuple[list[JaxprEqn], dict[Var, None]]:
    """Eliminate dead code, by a backward liveness analysis.

    Returns the equations that have effects or that the outputs need, and their free variables.
    """
    live, kept = dict.fromkeys(variables(outputs)), []
    for eqn in reversed(eqns):
        if eqn.effects or any(var in live for var in eqn.outvars):
            kept.append(eqn)
            for var in eqn.outvars:
                live.pop(var, None)
            live.update(dict.fromkeys(variables(eqn.invars)))
    return kept[::-1], live


def variables(atoms: Sequence[Any]) -> list[Var]:
    """Return the atoms that are not literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def optimization_barrier(operand: Var, result: Var) -> JaxprEqn:
    eqn: JaxprEqn = new_jaxpr_eqn(
        [operand], [result], jax.lax.optimization_barrier_p, {}, no_effects
    )
    return eqn


def split_loop_operands(eqn: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """Split a `while`'s operands into its test's constants, its body's constants, and its carry."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return list(operands[:first]), list(operands[first:second]), list(operands[second:])


def split_scan_operands(eqn: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """Split a `scan`'s operands into its constants, its carry, and the arrays it scans over."""

    # JAX's releases count these in different parameters, but what is scanned has an extra axis.
    def count_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    body = eqn.params["jaxpr"]
    second = count_same_rank(eqn.invars, open_inputs(body))
    first = second - count_same_rank(eqn.outvars, body.jaxpr.outvars)
    return list(operands[:first]), list(operands[first:second]), list(operands[second:])
