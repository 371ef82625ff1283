"""Keeps a batch from running a loop on an item that would never have reached it.

Under `vmap`, a `cond` runs every branch on every item, and a `while_loop` runs its body on the
items that have finished too. The unwanted results are discarded, but a loop among them may never
end, since its test was written for the items that reach it. So this pass predicates the loops: each
branch and each body is told whether its item is *active*, and the loops inside it add that flag to
their tests.

Some equations cannot take the flag. A custom derivative has a fixed signature. A host callback,
which may raise, has no test, and nor has a long counted loop. Equinox's loops and checks reduce
over the whole batch. For these an inactive item *borrows* the operands of an active one, and the
equation is skipped if no item is active.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.interpreters import ad, batching, mlir

from jaxrig._jaxpr import cost
from jaxrig._jaxpr.traversal import bind, equations, rewrite, split_loop_operands, walk
from jaxrig._support.type_aliases import Array

_BATCH_REDUCTIONS = frozenset(("nonbatchable", "unvmap_all", "unvmap_any", "unvmap_max"))
_MAX_IDLE_LAUNCHES = 2**16  # the kernels that a GPU launches in a tenth of a second


def apply(jaxpr: Jaxpr) -> Jaxpr:
    """Return a jaxpr with the same values and derivatives, which is safe to `vmap`."""
    guarded: Jaxpr = rewrite(jaxpr, lambda eqns: map(_guard, eqns), derivatives=True)
    return guarded


def _guard(eqn: JaxprEqn) -> Any:
    """Rewrite a `cond` or a `while` so that its branches or its body know the active items."""
    if _is_branch(eqn) and _needs_guard(eqn):
        (index, *operands), branches = eqn.invars, eqn.params["branches"]

        def branch(place: int, index: Array, *operands: Array) -> Any:
            return _if_active(branches[place], index == place, *operands)

        types = [x.aval for x in (index, *operands)]
        guarded = (
            jax.make_jaxpr(functools.partial(branch, i))(*types) for i in range(len(branches))
        )
        return eqn.replace(invars=[index, *eqn.invars], params={"branches": tuple(guarded)})

    if eqn.primitive is lax.while_p and any(map(_needs_guard, eqn.params["body_jaxpr"].eqns)):
        test, body, count = (eqn.params[k] for k in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
        if any(map(_reduces_over_batch, test.eqns)):  # then all items leave the loop together
            return eqn

        def step(*operands: Array) -> Any:  # this repeats the test, so it takes its constants
            test_consts, body_consts, carry = split_loop_operands(eqn, operands)
            (is_active,) = jaxpr_as_fun(test)(*test_consts, *carry)
            return _if_active(body, is_active, *body_consts, *carry)

        params = eqn.params | {
            "body_jaxpr": jax.make_jaxpr(step)(*test.in_avals[:count], *body.in_avals),
            "body_nconsts": count + eqn.params["body_nconsts"],
        }
        return eqn.replace(invars=[*eqn.invars[:count], *eqn.invars], params=params)
    return eqn


def _is_branch(eqn: JaxprEqn) -> bool:
    """Return whether an equation is a `cond` on data, rather than on the platform."""
    return eqn.primitive is lax.cond_p and not eqn.params.get("branches_platforms")


def _needs_guard(eqn: JaxprEqn) -> bool:
    """Return whether an equation may hang or raise for an inactive item.

    An equation that takes a mutable reference is left alone, since that cannot be borrowed.
    """
    names = _primitives(eqn)
    is_risky = not names.isdisjoint(("while", "pure_callback")) or (
        "scan" in names and cost.of_equation(eqn).launches > _MAX_IDLE_LAUNCHES
    )
    return is_risky and all(isinstance(x.aval, jax.core.ShapedArray) for x in eqn.invars)


def _reduces_over_batch(eqn: JaxprEqn) -> bool:
    return not _BATCH_REDUCTIONS.isdisjoint(_primitives(eqn))


def _primitives(eqn: JaxprEqn) -> set[str]:
    inner = (e.primitive.name for part in jaxprs_in_params(eqn.params) for e in equations(part))
    return {eqn.primitive.name, *inner}


def _if_active(callee: ClosedJaxpr, is_active: Array, *inputs: Array) -> list[Array]:
    """Evaluate a jaxpr so that it terminates for an inactive item, whose results are garbage."""

    def with_borrowed_operands(eqn: JaxprEqn, operands: list[Array]) -> Any:
        is_any_active, *borrowed = _borrow_p.bind(is_active, *operands)
        types = [var.aval for var in eqn.outvars]
        return lax.cond(
            is_any_active, lambda: bind(eqn, borrowed), lambda: list(map(_zeros, types))
        )

    def enter(inner: ClosedJaxpr, *bound: Array) -> Any:
        return functools.partial(_if_active, inner, is_active, *bound)

    def evaluate(eqn: JaxprEqn, operands: list[Array]) -> Any:
        if not _needs_guard(eqn):
            return bind(eqn, operands)
        if _reduces_over_batch(eqn):
            return with_borrowed_operands(eqn, operands)
        if eqn.primitive.name == "jit":
            return jax.jit(functools.partial(_if_active, eqn.params["jaxpr"]))(is_active, *operands)
        if _is_branch(eqn):
            return lax.switch(operands[0], list(map(enter, eqn.params["branches"])), *operands[1:])
        if eqn.primitive is lax.while_p:
            test_consts, body_consts, start = split_loop_operands(eqn, operands)
            test = enter(eqn.params["cond_jaxpr"], *test_consts)
            body = enter(eqn.params["body_jaxpr"], *body_consts)
            return lax.while_loop(lambda xs: is_active & test(*xs)[0], lambda xs: body(*xs), start)
        return with_borrowed_operands(eqn, operands)

    return walk(callee, inputs, evaluate)


def _zeros(aval: Any) -> Array:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)  # `ad` would give its tangent's zero
    return lax.full_like(aval, 0) if is_key else ad.zeros_like_aval(aval)


def _borrow_in_batch(operands: Sequence[Array], axes: Sequence[int | None]) -> Any:
    """Batch `_borrow_p`: replace each inactive item's operands by the first active item's."""
    (is_active, *xs), (active_axis, *x_axes) = operands, axes
    if active_axis is None:  # an enclosing `vmap` may yet batch it
        return _borrow_p.bind(*operands), axes
    first_active = jnp.argmax(is_active, keepdims=True)

    def borrow(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x, axis, 0)
        sharding = jax.typeof(x).sharding
        whole = sharding.update(spec=jax.P(None, *sharding.spec[1:])) if sharding.spec[0] else None
        borrowed = lax.stop_gradient(x).at[first_active].get(out_sharding=whole)
        return jnp.where(lax.expand_dims(is_active, range(1, x.ndim)), x, borrowed)

    xs = [x if axis is None else borrow(x, axis) for x, axis in zip(xs, x_axes, strict=True)]
    return _borrow_p.bind(is_active.any(), *xs), [None, *(a if a is None else 0 for a in x_axes)]


# Maps (is_active, *operands) to (is_any_active, *operands_to_use).
# Outside `vmap` it is the identity.
_borrow_p = Primitive("jaxrig_borrow")
_borrow_p.multiple_results = True
_borrow_p.def_impl(lambda *operands: operands)
_borrow_p.def_abstract_eval(lambda *operands: operands)
mlir.register_lowering(_borrow_p, lambda context, *operands: operands)
ad.primitive_jvps[_borrow_p] = lambda primals, tangents: (_borrow_p.bind(*primals), tangents)
batching.primitive_batchers[_borrow_p] = _borrow_in_batch
