"""Freezes a user's model, `nll` or statistic, with errors that say what to change."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import reprlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import _jax_internals
from jaxrig._compile import runners
from jaxrig._errors import warn
from jaxrig._fitting.inputs.data_layout import DataLayout, Part
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._inputs import arrays, key_order, trees, units
from jaxrig._inputs.arrays import is_numeric
from jaxrig._jaxpr import untraceable
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.api import call_plainly
from jaxrig._parallel.frozen import Frozen, freeze, without_static_leaves
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._parallel.meshes import on_device
from jaxrig._results import settings

_CURVE_FIT = (
    "A model takes all its parameters as one argument, and then x: model(params, x). For a "
    "function f(x, a, b) that suits curve_fit, pass lambda p, x: f(x, *p), or call "
    "jaxrig.compat.curve_fit."
)
_SETS_FIRST = (
    " The axes that count the sets must come first in ys, so move a cube's spectral or time axis "
    "last with np.moveaxis. If x has a row for each set, name it in per_set."
)
_JITTED: type[Any] = type(jax.jit(abs))
_NAMES_OF_PARAMS = ("p", "pars", "params", "parameters", "theta")


def check_callable(fn: Any, name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name}={reprlib.repr(fn)} is not callable. Pass the function first.")


@dataclasses.dataclass(frozen=True)
class Mean:
    """A user's model, as a function that gives the mean of `y` in its real form."""

    model: Callable[..., PyTree]
    layout: ParameterLayout
    data_layout: DataLayout
    is_many: bool
    x_units: frozenset[str]
    x_columns: tuple[tuple[Hashable, ...], ...]

    def __call__(self, params: PyTree, x: PyTree) -> Array:
        found, data = call_model(self.model, self.layout, params, x), self.data_layout
        if data.is_joint:
            names = data.structure.node_data()[1]
            if not isinstance(found, Mapping) or found.keys() != set(names):
                given = sorted(found) if isinstance(found, Mapping) else "no dict"
                raise ValueError(f"model returned {given}. Like y, it must be a dict of {names}.")
        elif isinstance(found, Mapping):
            raise ValueError("model returned a dict. For a joint fit, make y such a dict too.")
        means = [found[name] for name in names] if data.is_joint else [found]
        return data.pack(list(map(self._like, data.parts, means)))

    def _like(self, part: Part, value: Any) -> Array:
        mean, shape = _as_result(value, "model", may_be_complex=part.is_complex), part.shape
        if mean.shape != shape[len(shape) - mean.ndim :]:
            raise ValueError(
                f"model returned shape {mean.shape}, but y{part.path} has shape {shape}. It must "
                f"return the mean of each y.{_SETS_FIRST if self.is_many else ''}"
            )
        if self.is_many and 0 < mean.ndim < len(shape):
            warn(
                f"Each set has shape {shape} and the model gives {mean.shape}, so one fit pools "
                "the rows of its set. To fit each row alone, raise set_axes by "
                f"{len(shape) - mean.ndim}. If pooling is meant, broadcast the model to {shape}."
            )
        return jnp.broadcast_to(mean, shape)


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Read the `args` of an `nll` or a statistic, and copy their arrays."""

    def read(leaf: Any, name: str) -> Any:
        is_ready = isinstance(leaf, jax.Array | int | float | complex)
        return leaf if is_ready else arrays.as_numbers(leaf, name, may_be_complex=True)

    units.warn_if_mixed(args=args)
    named = enumerate(trees.as_args(args))
    return tuple(trees.copied(trees.map_arrays(read, arg, f"args[{i}]")) for i, arg in named)


def with_plain_numbers(fn: Callable[..., PyTree], first: PyTree, args: tuple[Any, ...]) -> Any:
    """`fn(first, args)`, but given those numbers in `args` as they are that `map` would not trace.

    Only the types of `first` matter.
    """
    if not any(map(arrays.is_scalar, jax.tree.leaves(args))):
        return fn
    rows = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), (1, *x.shape)), first)
    try:
        job = inputs.make_job(fn, call_plainly, rows, (args,))
        plain = job.with_plain(traces.trace(job).plain).plain_values
    except OverflowError:  # traced, the integer would wrap around in silence
        raise
    except Exception:  # the function's own error is raised, and explained, when it is frozen
        return fn
    return functools.partial(_call_with_numbers, fn, plain) if plain else fn


def _call_with_numbers(fn: Any, plain: dict[int, Any], first: PyTree, args: PyTree) -> PyTree:
    places = itertools.count()
    return fn(
        first,
        key_order.map_leaves(lambda x: plain.get(next(places), x) if is_numeric(x) else x, args),
    )


def freeze_model(mean: Mean, x: PyTree) -> Frozen:
    with untraceable.explained("model"):
        try:
            return freeze(mean, mean.layout.types, x)
        except Exception as error:
            needed = _needed_arguments(mean.model)
            if len(needed) > 2 or (len(needed) == 2 and needed[1].startswith("*")):
                raise TypeError(f"model failed with {error!r}. {_CURVE_FIT}") from error
            if len(needed) == 2 and needed[1] in _NAMES_OF_PARAMS:
                error.add_note("A model takes its parameters first, and then x: model(params, x).")
            raise


def freeze_objective(
    nll: Callable[..., Array], layout: ParameterLayout, data: tuple[Any, ...], args: tuple[Any, ...]
) -> Frozen:
    """A function of the parameters, one set's `data` if there are many, and `args`."""
    first = layout.types, *data
    scalar = with_plain_numbers(functools.partial(_scalar, nll, layout), first, args)
    with untraceable.explained("nll"):
        return freeze(functools.partial(_regrouped, scalar, len(first)), *first, *args)


def _regrouped(fn: Callable[..., PyTree], count: int, *args: PyTree) -> PyTree:
    return fn(args[:count], args[count:])


def freeze_statistic(statistic: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """For a `map`. Under the `eager` setting it stays as it is, and need not be traceable."""
    if _jax_internals.option("jax_disable_jit"):
        return statistic
    with settings.allowing_nans(), traces.nested(True):
        return freeze(statistic, *args, refuses_draws=True)


def call(statistic: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """One from `freeze_statistic`."""
    if isinstance(statistic, Frozen):
        return on_device(
            runners.call_once(Frozen.__call__, statistic, *without_static_leaves(args))
        )
    with settings.allowing_nans():
        return statistic(*args)


def _needed_arguments(model: Callable[..., Array]) -> list[str]:
    """The positional ones that have no default, such as `["x", "*p"]`."""
    try:
        parameters = inspect.signature(model).parameters.values()
    except ValueError:  # it is built in
        return []
    needed = (p for p in parameters if p.default is p.empty and p.kind <= p.VAR_POSITIONAL)
    return ["*" * (p.kind == p.VAR_POSITIONAL) + p.name for p in needed]


def call_model(
    model: Callable[..., PyTree], layout: ParameterLayout, params: PyTree, x: PyTree
) -> PyTree:
    """Integers overflow, so they stay only if the model needs them, as for indices.

    Likewise a sparse matrix of SciPy's becomes JAX's, unless the model calls SciPy's methods.
    """
    model, params = _keeping_order(model, layout), layout.complete(params)
    forms = [functools.partial(_converted, integer=float)]
    if any(is_numeric(leaf) and _kind(leaf) in "iu" for leaf in _leaves(x)):
        forms.append(functools.partial(_converted, integer=int))
    if any(map(_is_scipy_sparse, _leaves(x))):
        forms += [functools.partial(form, keeps_scipy=True) for form in forms]
    for form in forms[:-1]:
        with contextlib.suppress(Exception):
            jax.eval_shape(lambda: model(params, form(x)))  # noqa: B023
            return model(params, form(x))
    return model(params, forms[-1](x))


def _keeping_order(fn: Any, layout: ParameterLayout) -> Any:
    """`jax.jit` would sort the parameters' keys, and adds nothing inside a fit."""
    return fn.__wrapped__ if layout.order and type(fn) is _JITTED else fn


def _converted(x: PyTree, *, integer: type, keeps_scipy: bool = False) -> PyTree:
    def convert(leaf: Any) -> Any:
        if _is_scipy_sparse(leaf) and not keeps_scipy:
            from jax.experimental.sparse import BCOO

            return BCOO.from_scipy_sparse(leaf.astype(float))
        if not is_numeric(leaf):
            return leaf
        return jnp.asarray(leaf, {"f": float, "i": integer, "u": integer}.get(_kind(leaf)))

    return key_order.map_leaves(convert, x, is_leaf=arrays.is_sparse)


def _leaves(x: PyTree) -> list[Any]:
    return jax.tree.leaves(x, is_leaf=arrays.is_sparse)


def _is_scipy_sparse(leaf: Any) -> bool:
    return hasattr(leaf, "tocoo")


def _kind(x: Array) -> str:
    return str(jnp.result_type(x).kind)


def _scalar(
    nll: Callable[..., Array], layout: ParameterLayout, first: PyTree, args: PyTree
) -> jax.Array:
    params, *data = first
    at_params = functools.partial(_keeping_order(nll, layout), layout.complete(params))
    value = _as_result(trees.call_widened(at_params, (*data, *args)), "nll")
    if value.shape:
        raise ValueError(f"nll returned shape {value.shape}. It must return the sum.")
    return value


def _as_result(value: Any, name: str, *, may_be_complex: bool = False) -> jax.Array:
    """In the precision of the fit."""
    if value is None:
        raise ValueError(f"{name} returned None. It may lack its `return`.")
    array, dtype = jnp.asarray(value), jax.dtypes.canonicalize_dtype(float)
    if jnp.iscomplexobj(array):
        if may_be_complex:
            return array.astype(complex)
        raise TypeError(f"{name} returned complex numbers, which only a complex y can have.")
    if jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < np.dtype(dtype).itemsize:
        warn(f"{name} returns {array.dtype}, so the fit has that precision. Compute in float64.")
    return array.astype(dtype)
