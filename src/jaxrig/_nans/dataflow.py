"""Taint analysis: finds which elements of an equation's operands feed which of its results.

A *shadow* is an array of ones with a NaN at each tainted element. Where an equation only moves or
accumulates values, applying it to shadows shows where those elements go.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxrig._jaxpr.traversal import split_loop_operands, walk
from jaxrig._nans import flattening
from jaxrig._support.type_aliases import Array

Index = tuple[int, ...]
Test = Callable[[Array], Array]
"""A predicate that marks the elements which are being followed, such as `is_nan`."""


def is_nan(x: Array) -> Array:
    return x != x


def is_inf(x: Array) -> Array:
    return abs(x) == np.inf


def is_zero(x: Array) -> Array:
    return x == 0


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names("""
    abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor
    igamma igamma_grad_a igammac imag integer_pow lgamma log log1p log2 logistic max min mul name
    neg nextafter one_minus_square polygamma pow real reduce_precision regularized_incomplete_beta
    rem round rsqrt sign sin sinh sqrt square stop_gradient sub tan tanh zeta
""")
# In a loop these change a part of a large array, so their shadows must not be rewritten whole.
_UPDATES = _names("dynamic_update_slice scatter scatter-add")
MOVES = _UPDATES | _names("""
    broadcast_in_dim concatenate dynamic_slice gather pad reshape rev select_n slice split squeeze
    stack tile transpose unstack
""")
_NAN_PROPAGATING = MOVES | _names("""
    conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum dot_general fft reduce_prod
    reduce_sum reduce_window_max reduce_window_min reduce_window_sum scatter-max scatter-min
    scatter-mul scatter-sub
""")
_ON_MATRICES = _names("cholesky eig eigh hessenberg lu qr schur svd triangular_solve")


def is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact))


def shadow_of(mask: Array, like: Array) -> Array:
    return jnp.where(mask, jnp.nan, jnp.ones_like(like))


def feeding_element(
    eqn: JaxprEqn, operands: Sequence[Array], position: int, output: int, index: Index, test: Test
) -> Index | None:
    """Return an element of one operand that passes the test and feeds this element of a result."""
    operand = operands[position]
    if not is_float(operand):
        return None
    operand = np.asarray(operand)
    if eqn.primitive.name in ELEMENTWISE:
        own = aligned(index, operand.shape)
        return own if test(operand[own]) else None

    def feeds(mask: np.ndarray) -> bool:
        shadows: list[Array] = [None] * len(operands)
        shadows[position] = np.where(mask, np.nan, 1).astype(operand.dtype)
        return bool(is_nan(np.asarray(_probe(eqn, operands, shadows)[output])[index]))

    candidates = np.asarray(test(operand))
    # Try the element at the same index first, since it is the likeliest.
    is_candidate = operand.shape == _shape(eqn.outvars[output]) and candidates[index]
    if is_candidate and feeds(_mask_of(np.ravel_multi_index(index, operand.shape), operand.shape)):
        return index
    return first_feeding(feeds, candidates)


def aligned(index: Index, shape: tuple[int, ...]) -> Index:
    """Return the index of the element of an array of this shape that broadcasts to `index`."""
    places = index[len(index) - len(shape) :]
    return tuple(i if length > 1 else 0 for i, length in zip(places, shape, strict=True))


def first_feeding(feeds: Callable[[np.ndarray], bool], candidates: np.ndarray) -> Index | None:
    """Find by bisection the first candidate that feeds a result, or return `None`.

    `feeds` takes a mask of candidates, and says whether any of them does.
    """
    places = np.flatnonzero(candidates)
    if not len(places) or not feeds(candidates):
        return None
    while len(places) > 1:
        first, second = np.array_split(places, 2)
        places = first if feeds(_mask_of(first, candidates.shape)) else second
    return tuple(map(int, np.unravel_index(places[0], candidates.shape)))


def _mask_of(places: Any, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    mask.flat[places] = True
    return mask


def _shape(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def _probe(eqn: JaxprEqn, operands: Sequence[Array], shadows: Sequence[Array]) -> list[Array]:
    """Return an equation's results with a NaN wherever a taint arrives. `None` is untainted."""
    name = eqn.primitive.name
    if name in ("reduce_max", "reduce_min"):  # in XLA these need not propagate a NaN
        return [jnp.sum(shadows[0], eqn.params["axes"])]
    if name in _NAN_PROPAGATING:
        if name == "gather":  # it would fill in NaNs of its own
            eqn = eqn.replace(params=eqn.params | {"fill_value": 1})
        pairs = zip(shadows, operands, strict=True)
        inputs = [_or_clean(shadow, x) if is_float(x) else x for shadow, x in pairs]
        return list(flattening.bind(eqn, inputs))
    masks = [is_nan(shadow) for shadow in shadows if shadow is not None]
    shapes = list(map(_shape, eqn.outvars))
    if name in ELEMENTWISE:
        return [shadow_of(functools.reduce(jnp.logical_or, masks), jnp.ones(shapes[0]))]
    rank = _batch_rank(eqn)  # within one matrix or row, anything may feed anything
    arrives = functools.reduce(jnp.logical_or, (jnp.any(m, range(rank, m.ndim)) for m in masks))
    return [shadow_of(lax.broadcast_in_dim(arrives, s, range(rank)), jnp.ones(s)) for s in shapes]


def _batch_rank(eqn: JaxprEqn) -> int:
    ndim, name = len(_shape(eqn.invars[0])), eqn.primitive.name
    if name == "sort":
        return int(eqn.params["dimension"])
    return ndim - 2 if name in _ON_MATRICES else 0


def _or_clean(shadow: Array, like: Array) -> Array:
    return jnp.ones_like(like) if shadow is None else shadow


def evaluate(
    closed: Any, inputs: Sequence[Array], shadows: Sequence[Array], test: Test
) -> tuple[list[Array], list[Array]]:
    """Return a flat jaxpr's results and their shadows. A taint lasts while `test` is passed."""

    def unzip(pairs: list[tuple[Array, Array]]) -> tuple[list[Array], list[Array]]:
        return [value for value, _ in pairs], [shadow for _, shadow in pairs]

    pairs = walk(
        closed,
        list(zip(inputs, shadows, strict=True)),
        lambda eqn, operands: zip(*_apply(eqn, *unzip(operands), test), strict=True),
        constant=lambda _, value: (value, None),
        literal=lambda atom: (atom.val, None),
    )
    results, result_shadows = unzip(pairs)
    return results, _filled(result_shadows, results)


def _filled(shadows: Sequence[Array], values: Sequence[Array]) -> list[Array]:
    return [_or_clean(s, x) if is_float(x) else None for s, x in zip(shadows, values, strict=True)]


def _apply(
    eqn: JaxprEqn, operands: list[Array], shadows: list[Array], test: Test
) -> tuple[Sequence[Array], Sequence[Array]]:
    name, params = eqn.primitive.name, eqn.params
    if all(shadow is None for shadow in shadows):
        return flattening.bind(eqn, operands), [None] * len(eqn.outvars)
    if name == "cond":
        branches = [functools.partial(evaluate, b, test=test) for b in params["branches"]]
        return lax.switch(operands[0], branches, operands[1:], shadows[1:])  # type: ignore[no-any-return]
    if name == "while":
        return run_loop(eqn, operands, shadows, test)[1:]
    results = flattening.bind(eqn, operands)
    probed = _probe(eqn, operands, shadows)
    if name in _UPDATES:
        return results, probed
    return results, [
        shadow_of(is_nan(shadow) & test(y), y) if is_float(y) else None
        for shadow, y in zip(probed, results, strict=True)
    ]


def run_loop(
    eqn: JaxprEqn, operands: Sequence[Array], shadows: Any, test: Test, max_steps: Array = None
) -> tuple[Array, list[Array], list[Array]]:
    """Run a `while` for at most `max_steps`, and return the count, the carry and its shadows."""
    test_consts, body_consts, start = split_loop_operands(eqn, operands)
    _, fixed_shadows, start_shadows = split_loop_operands(eqn, shadows)

    def continues(state: Any) -> Array:
        (running,) = jaxpr_as_fun(eqn.params["cond_jaxpr"])(*test_consts, *state[1])
        return jnp.any(running) if max_steps is None else jnp.any(running) & (state[0] < max_steps)

    def step(state: Any) -> Any:
        count, carry, carry_shadows = state
        body = eqn.params["body_jaxpr"]
        return count + 1, *evaluate(body, body_consts + carry, fixed_shadows + carry_shadows, test)

    return lax.while_loop(continues, step, (np.int32(0), start, _filled(start_shadows, start)))
