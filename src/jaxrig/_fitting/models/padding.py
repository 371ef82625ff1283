"""Evaluates a function of arrays of any length on padded arrays, as if they were not padded.

The function is traced with a symbolic length, so its jaxpr shows which axes have that length. Each
equation is then applied to the padded arrays, by a rule that keeps the padding out of the real
entries: a sum skips it, and `t[-1]` reads the last real one. So one program serves every length.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxrig._jaxpr import traversal
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array

_is_symbolic = jax.export.is_symbolic_dim

# Along a padded axis, an entry of these primitives' results depends on no later entry of an input.
_LOCAL = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    broadcast_in_dim cbrt ceil clamp complex conj convert_element_type copy cos cosh cumlogsumexp
    cummax cummin cumprod cumsum digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma
    igammac imag integer_pow iota is_finite le le_to lgamma log log1p log2 logistic lt lt_to max
    min mul ne neg not one_minus_square or polygamma polynomial pow real rem round rsqrt select_n
    sign sin sinh sqrt square squeeze stack stop_gradient sub tan tanh transpose xor
    """.split()  # noqa: SIM905
)
# The identity element of each reduction, with which the padding is filled.
_IDENTITIES = {
    **dict.fromkeys(("reduce_sum", "reduce_or"), 0),
    **dict.fromkeys(("reduce_prod", "reduce_and"), 1),
    **dict.fromkeys(("reduce_max", "argmax"), -np.inf),
    **dict.fromkeys(("reduce_min", "argmin"), np.inf),
}


def symbol(least: int) -> Any:
    """Return a symbolic length of which only this lower limit is known."""
    return jax.export.symbolic_shape("n", constraints=[f"n >= {least}"])[0]


@dataclasses.dataclass(frozen=True)
class Padding:
    """An interpreter of jaxprs, given the true length and the padded one.

    A method named `_<primitive>_rule` is the rule for that primitive.
    """

    length: Array
    padded_length: int

    def evaluate(self, callee: Any, inputs: Sequence[Array]) -> list[Array]:
        """Evaluate a jaxpr on padded arrays. Raise `NotImplementedError` if a rule is missing."""
        return traversal.walk(callee, inputs, self._apply)

    def _true(self, size: Any) -> Array:
        """Return a size at the true length, which is known only at run time."""
        return jax_internals.dimension_at(size, n=self.length) if _is_symbolic(size) else size

    def _padded(self, param: Any) -> Any:
        """Return a size, or a primitive's parameter that holds sizes, at the padded length."""
        if type(param) is tuple:
            return tuple(map(self._padded, param))
        if not _is_symbolic(param):
            return param
        return int(jax_internals.dimension_at(param, n=self.padded_length))

    def _apply(self, eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        name = eqn.primitive.name
        if not _has_symbol(eqn):
            return traversal.bind(eqn, operands)
        if name in ("jit", "closed_call", "remat2"):
            return self.evaluate(eqn.params[traversal.CALLS[name].callee], operands)
        if name in _LOCAL and not eqn.params.get("reverse"):
            return self._bind(eqn, *operands)
        if name in _IDENTITIES:
            filled = self._filled(operands[0], _shape(eqn), eqn.params["axes"], _IDENTITIES[name])
            return self._bind(eqn, filled)
        if (rule := getattr(self, f"_{name}_rule", None)) is None:
            raise NotImplementedError(name)
        return rule(eqn, *operands)  # type: ignore[no-any-return]

    def _bind(self, eqn: JaxprEqn, *operands: Array, **changes: Any) -> list[Array]:
        params = {name: self._padded(x) for name, x in (eqn.params | changes).items()}
        found = eqn.primitive.bind(*operands, **params)
        return list(found) if eqn.primitive.multiple_results else [found]

    def _filled(self, x: Array, shape: Sequence[Any], axes: Sequence[int], value: float) -> Array:
        """Return `x` with `value` in the padding of these axes."""
        if not np.isfinite(value) and not jnp.issubdtype(x.dtype, jnp.inexact):
            limits = (0, 1) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            value = limits[not value < 0]
        for axis in axes:
            if _is_symbolic(shape[axis]):
                is_real = lax.broadcasted_iota(np.int32, x.shape, axis) < self._true(shape[axis])
                x = jnp.where(is_real, x, np.array(value, x.dtype))
        return x

    def _extended(self, x: Array, sizes: Sequence[Any]) -> Array:
        """Lengthen `x`, so that a padded window of these sizes can start at any real entry."""
        widths = [(0, self._padded(size) * _is_symbolic(size), 0) for size in sizes]
        return lax.pad(x, np.zeros((), x.dtype), widths) if any(w[1] for w in widths) else x

    def _window(self, x: Array, starts: Sequence[Array], sizes: Sequence[Any]) -> list[Array]:
        """Slice `x` at starts that may be known only at run time."""
        moves = [
            size if isinstance(start, jax.Array) or start else 0
            for start, size in zip(starts, sizes, strict=True)
        ]
        starts = [jnp.asarray(start, np.int32) for start in starts]
        return [lax.dynamic_slice(self._extended(x, moves), starts, self._padded(tuple(sizes)))]

    def _dim_as_value_rule(self, eqn: JaxprEqn) -> list[Array]:
        result: Any = eqn.outvars[0].aval
        return [jnp.asarray(self._true(eqn.params["dim"]), result.dtype)]

    def _reshape_rule(self, eqn: JaxprEqn, x: Array) -> list[Array]:
        old, new = (
            [n for n in shape if n != 1] for shape in (_shape(eqn), eqn.params["new_sizes"])
        )
        if old != new or eqn.params["dimensions"]:
            raise NotImplementedError("a reshape that merges or splits axes")
        return self._bind(eqn, x)

    def _slice_rule(self, eqn: JaxprEqn, x: Array) -> list[Array]:
        if not any(map(_is_symbolic, starts := eqn.params["start_indices"])):
            return self._bind(eqn, x)
        if any(stride != 1 for stride in eqn.params["strides"] or ()):
            raise NotImplementedError("a stride from the end")
        return self._window(x, list(map(self._true, starts)), _shape(eqn, result=True))

    def _dynamic_slice_rule(self, eqn: JaxprEqn, x: Array, *starts: Array) -> list[Array]:
        sizes = eqn.params["slice_sizes"]
        lasts = [self._true(whole - size) for whole, size in zip(_shape(eqn), sizes, strict=True)]
        inside = [jnp.clip(start, 0, last) for start, last in zip(starts, lasts, strict=True)]
        (window,) = self._window(x, inside, sizes)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return [window]
        # JAX would clamp `t[10]` in a group of five points. This fails that group.
        pairs = zip(starts, inside, _shape(eqn), strict=True)
        is_outside = jnp.array([a != b for a, b, size in pairs if _is_symbolic(size)], bool).any()
        return [jnp.where(is_outside, np.nan, window)]

    def _call_hi_primitive_rule(self, eqn: JaxprEqn, *operands: Array) -> list[Array]:
        """Allow only `searchsorted` in a table that is not padded, which `interp` needs."""
        primitive, result = eqn.params["_prim"], eqn.outvars[0].aval
        if (
            type(primitive).__name__ != "SearchSorted"
            or len(_shape(eqn)) > 1
            or _is_symbolic(_shape(eqn)[0])
        ):
            raise NotImplementedError(type(primitive).__name__)
        return [jnp.searchsorted(*operands, side=primitive.side).astype(result.dtype)]  # type: ignore[attr-defined,misc]

    def _gather_rule(self, eqn: JaxprEqn, x: Array, indices: Array) -> list[Array]:
        shape, sizes = _shape(eqn), eqn.params["slice_sizes"]
        axes = eqn.params["dimension_numbers"].start_index_map
        if any(_is_symbolic(shape[axis]) for axis in axes):
            if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
                raise NotImplementedError("a look-up that fills")
            lasts = jnp.array([self._true(shape[axis] - sizes[axis]) for axis in axes])
            indices = jnp.clip(indices, 0, lasts).astype(indices.dtype)
            x = self._extended(x, [size if k in axes else 0 for k, size in enumerate(sizes)])
        return self._bind(eqn, x, indices, indices_are_sorted=False, unique_indices=False)

    def _rev_rule(self, eqn: JaxprEqn, x: Array) -> list[Array]:
        shape, axes = _shape(eqn), eqn.params["dimensions"]
        starts = [(x.shape[k] - self._true(n)) * (k in axes) for k, n in enumerate(shape)]
        return self._window(lax.rev(x, axes), starts, shape)

    def _concatenate_rule(self, eqn: JaxprEqn, *pieces: Array) -> list[Array]:
        axis = eqn.params["dimension"]
        (joined,) = self._bind(eqn, *pieces)
        sizes = [_shape(eqn, k)[axis] for k in range(len(pieces))]
        for k, piece in enumerate(pieces):
            if _is_symbolic(start := sum(sizes[:k])):
                joined = lax.dynamic_update_slice_in_dim(joined, piece, self._true(start), axis)
        return [joined]

    def _dot_general_rule(self, eqn: JaxprEqn, *factors: Array) -> list[Array]:
        summed = eqn.params["dimension_numbers"][0]
        return self._bind(
            eqn, *(self._filled(x, _shape(eqn, k), summed[k], 0) for k, x in enumerate(factors))
        )

    def _sort_rule(self, eqn: JaxprEqn, key: Array, *others: Array) -> list[Array]:
        if eqn.params["num_keys"] > 1:
            raise NotImplementedError("a sort by several keys")
        last = self._filled(key, _shape(eqn), [eqn.params["dimension"]], np.nan)
        return self._bind(eqn, last, *others, is_stable=True)

    def _scan_rule(self, eqn: JaxprEqn, *operands: Array) -> list[Array]:
        consts, carry, xs = traversal.split_scan_operands(eqn, operands)
        count = eqn.params["length"]

        def step(carry: list[Array], item: tuple[Array, list[Array]]) -> tuple[Any, Any]:
            results = self.evaluate(eqn.params["jaxpr"], [*consts, *carry, *item[1]])
            keep = functools.partial(jnp.where, item[0] < self._true(count))
            return list(map(keep, results, carry)), results[len(carry) :]

        items = jnp.arange(self._padded(count)), xs
        carry, ys = lax.scan(step, carry, items, reverse=eqn.params["reverse"])
        return [*carry, *ys]

    def _custom_jvp_call_rule(self, eqn: JaxprEqn, *operands: Array) -> list[Array]:
        """Trace the custom derivative with the symbolic length too, and pad it in the same way."""
        avals: list[Any] = [x.aval for x in eqn.invars]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
        floats = [k for k, x in enumerate(types) if jnp.issubdtype(x.dtype, jnp.inexact)]

        def along(primals: list[Array], tangents: list[Array]) -> list[Array]:
            def of_floats(*values: Array) -> list[Array]:
                given = dict(zip(floats, values, strict=True))
                return traversal.bind(eqn, [given.get(k, x) for k, x in enumerate(primals)])

            return jax.jvp(of_floats, [primals[k] for k in floats], tangents)[1]  # type: ignore[no-any-return]

        derivative = jax.make_jaxpr(along)(types, [types[k] for k in floats])

        @jax.custom_jvp
        def call(length: Array, *primals: Array) -> list[Array]:
            return Padding(length, self.padded_length).evaluate(eqn.params["call_jaxpr"], primals)

        @call.defjvp
        def _(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
            inputs = [*primals[1:], *(tangents[1 + k] for k in floats)]
            padding = Padding(primals[0], self.padded_length)
            return call(*primals), padding.evaluate(derivative, inputs)

        return call(self.length, *operands)


def _shape(eqn: JaxprEqn, place: int = 0, *, result: bool = False) -> tuple[Any, ...]:
    aval: Any = (eqn.outvars if result else eqn.invars)[place].aval
    return aval.shape  # type: ignore[no-any-return]


def _has_symbol(eqn: JaxprEqn) -> bool:
    sizes = (n for x in (*eqn.invars, *eqn.outvars) for n in getattr(x.aval, "shape", ()))
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    is_length = eqn.primitive.name == "dim_as_value"
    return is_length or any(map(_is_symbolic, sizes)) or any(map(_has_symbol, inner))
