"""Keeps a batch from running a loop on an item that would never have reached it.

Under `vmap`, a `cond` runs every branch on every item, and a `while_loop` runs its body on the
items that have finished too. The unwanted results are discarded, but a loop among them may never
end: its test was written for the items that reach it. So here an item that should skip a loop
*borrows* the operands of one that should not, and a branch that no item selects is not run at all.
A host callback is guarded as a loop is, since it may raise.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxrig._jaxpr.traversal import Array, equations, expand, rewrite, split_loop_operands


def apply(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr with the same values and derivatives, which is safe to `vmap`."""
    guarded: Jaxpr = rewrite(jaxpr, _guard_each, derivatives=True)
    return guarded


def _guard_each(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        is_branch = eqn.primitive is lax.cond_p and not eqn.params.get("branches_platforms")
        if not all(isinstance(x.aval, jax.core.ShapedArray) for x in eqn.invars):
            yield eqn  # a mutable reference cannot be borrowed
        elif is_branch and any(map(_needs_guard, eqn.params["branches"])):
            yield from expand(eqn, functools.partial(_guarded_cond, eqn.params["branches"]))
        elif eqn.primitive is lax.while_p and _needs_guard(eqn.params["body_jaxpr"]):
            yield _guarded_while(eqn)
        else:
            yield eqn


def _needs_guard(closed: ClosedJaxpr) -> bool:
    return any(eqn.primitive.name in ("while", "pure_callback") for eqn in equations(closed.jaxpr))


def _guarded_cond(branches: Sequence[ClosedJaxpr], index: Array, *operands: Array) -> Any:
    """Run each branch that needs a guard beforehand, and let the `cond` choose among results."""
    results = {
        place: _if_selected(index == place, branch, operands)
        for place, branch in enumerate(branches)
        if _needs_guard(branch)
    }

    def choose(place: int, operands: Any, results: dict[int, Any]) -> Any:
        return results[place] if place in results else jaxpr_as_fun(branches[place])(*operands)

    choices = [
        jax.make_jaxpr(functools.partial(choose, place))(operands, results)
        for place in range(len(branches))
    ]
    return lax.cond_p.bind(index, *operands, *jax.tree.leaves(results), branches=tuple(choices))


def _if_selected(is_selected: Array, branch: ClosedJaxpr, operands: Sequence[Array]) -> Any:
    is_needed, *borrowed = _borrow_p.bind(is_selected, *operands)
    zeros = jax.make_jaxpr(lambda *_: list(map(_zeros, branch.out_avals)))
    branches = (zeros(*branch.in_avals), branch)
    return lax.cond_p.bind(
        lax.convert_element_type(is_needed, np.int32), *borrowed, branches=branches
    )


def _zeros(aval: Any) -> Array:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)  # whose zero would be a tangent's
    return lax.full_like(aval, 0) if is_key else ad.zeros_like_aval(aval)


def _guarded_while(eqn: JaxprEqn) -> JaxprEqn:
    """The body repeats the loop's test, and so takes the test's constants too."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]

    def guarded_body(*operands: Array) -> Any:
        test_consts, body_consts, carry = split_loop_operands(eqn, operands)
        (goes_on,) = jaxpr_as_fun(test)(*test_consts, *carry)
        _, *borrowed = _borrow_p.bind(goes_on, *body_consts, *carry)
        return jaxpr_as_fun(body)(*borrowed)

    count = eqn.params["cond_nconsts"]
    params = eqn.params | {
        "body_jaxpr": jax.make_jaxpr(guarded_body)(*test.in_avals[:count], *body.in_avals),
        "body_nconsts": count + eqn.params["body_nconsts"],
    }
    guarded: JaxprEqn = eqn.replace(invars=[*eqn.invars[:count], *eqn.invars], params=params)
    return guarded


def _borrow_in_batch(operands: Sequence[Array], axes: Sequence[int | None]) -> Any:
    (is_active, *xs), (active_axis, *x_axes) = operands, axes
    if active_axis is None:  # an enclosing `vmap` may yet batch it
        return _borrow_p.bind(*operands), axes
    lender = jnp.argmax(is_active)

    def borrow(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x, axis, 0)
        sharding = jax.typeof(x).sharding
        out_sharding = sharding.update(spec=jax.P(*sharding.spec[1:])) if sharding.spec[0] else None
        lent = lax.stop_gradient(x).at[lender].get(out_sharding=out_sharding)
        return jnp.where(lax.expand_dims(is_active, range(1, x.ndim)), x, lent)

    xs = [x if axis is None else borrow(x, axis) for x, axis in zip(xs, x_axes, strict=True)]
    return _borrow_p.bind(is_active.any(), *xs), [None, *(a if a is None else 0 for a in x_axes)]


# From whether an item is active and its operands, to whether any item is and the operands to use.
# Outside `vmap` that is the identity.
_borrow_p = Primitive("jaxrig_borrow")
_borrow_p.multiple_results = True
_borrow_p.def_impl(lambda *operands: operands)
_borrow_p.def_abstract_eval(lambda *operands: operands)
mlir.register_lowering(_borrow_p, lambda context, *operands: operands)
ad.primitive_jvps[_borrow_p] = lambda primals, tangents: (_borrow_p.bind(*primals), tangents)
batching.primitive_batchers[_borrow_p] = _borrow_in_batch
