"""A user's model, `nll` or derived quantity, with the checks of what it takes and returns.

The checkpoint of a black box holds the names of these classes' fields, so do not rename those.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxrig._fitting.inputs import functions as inputs
from jaxrig._fitting.inputs.data_layout import DataLayout, Part
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._inputs import arrays, key_order, trees
from jaxrig._inputs.arrays import is_numeric
from jaxrig._inputs.key_order import KeyOrder
from jaxrig._parallel import frozen
from jaxrig._parallel.frozen import Frozen
from jaxrig._support.errors import warn
from jaxrig._support.type_aliases import Array, PyTree

_SETS_FIRST = (
    " The axes that count the sets must come first in ys, so move a cube's spectral or time axis "
    "last with np.moveaxis. If x has a row for each set, name it in per_set."
)
_JITTED: type[Any] = type(jax.jit(abs))


@dataclasses.dataclass(frozen=True)
class UserFunction(abc.ABC):
    """Calls `fn(params, *args)`, in a trace or on the host, and checks its result."""

    fn: Callable[..., PyTree]
    layout: ParameterLayout
    name: str
    """The name of the function in error messages, such as "model"."""

    takes_floats: ClassVar[bool] = True
    """Whether integer arguments become floats, unless the function needs them as integers."""

    def __call__(self, params: PyTree, *args: PyTree) -> PyTree:
        return self.checked(self._traced(self.layout.complete(params), *args), jnp)

    def on_host(self, values: np.ndarray, args: tuple[PyTree, ...]) -> PyTree:
        """Call the function with NumPy's arrays, given the vector of all parameters."""
        params = self.layout.structure.unflatten(
            values[places].reshape(shape) if shape else values[places[0]]
            for _, shape, places in self.layout.leaves
        )
        return self.checked(self.fn(self.layout.complete(params), *args), np)

    def freeze(self, *args: PyTree) -> Frozen:
        return frozen.freeze(self, self.layout.types, *args)

    def trace(self, *args: PyTree) -> ClosedJaxpr:
        """Trace the function anew, for the parameters and the arrays in `args`."""
        rebuild = ArgumentLayout.of(args).rebuild
        trace = jax.make_jaxpr(lambda params, *traced: self(params, *rebuild(traced)))
        return trace(self.layout.types, *filter(frozen.is_array, jax.tree.leaves(args)))

    @abc.abstractmethod
    def checked(self, found: Any, xp: Any) -> PyTree:
        """Check what `fn` returned, and convert it to floats of the array library `xp`."""

    def _traced(self, params: PyTree, x: PyTree) -> PyTree:
        """Call `fn` in a trace, with the first conversion of `x` that it accepts.

        Integers overflow, so they stay integers only if the function needs that, as for indices.
        Likewise a sparse matrix of SciPy's becomes JAX's, unless the function calls its methods.
        """
        forms = [functools.partial(_converted, integer=float)]
        if any(is_numeric(leaf) and _kind(leaf) in "iu" for leaf in _leaves(x)):
            forms.append(functools.partial(_converted, integer=int))
        if any(map(_is_scipy_sparse, _leaves(x))):
            forms += [functools.partial(form, keeps_scipy=True) for form in forms]
        for form in forms[:-1]:
            with contextlib.suppress(Exception):
                jax.eval_shape(lambda: self._unjitted(params, form(x)))  # noqa: B023
                return self._unjitted(params, form(x))
        return self._unjitted(params, forms[-1](x))

    @property
    def _unjitted(self) -> Callable[..., PyTree]:
        """The function without any `jax.jit`, if that would reorder the parameters' keys."""
        fn: Any = self.fn
        return fn.__wrapped__ if self.layout.order and type(fn) is _JITTED else fn  # type: ignore[no-any-return]

    def _as_floats(self, value: Any, xp: Any, *, may_be_complex: bool = False) -> Array:
        if value is None:
            raise ValueError(f"{self.name} returned None. It may lack its `return`.")
        array = xp.asarray(np.ma.filled(value * 1.0, np.nan) if np.ma.isMA(value) else value)
        if xp.iscomplexobj(array):
            if may_be_complex:
                return array.astype(complex)
            raise TypeError(
                f"{self.name} returned complex numbers, which only a complex y can have."
            )
        wanted = np.dtype(jax.dtypes.canonicalize_dtype(float)).itemsize if xp is jnp else 0
        if array.itemsize < wanted and jnp.issubdtype(array.dtype, jnp.floating):
            warn(
                f"{self.name} returns {array.dtype}, so the fit has that precision. Compute in "
                "float64."
            )
        return array.astype(float)


@dataclasses.dataclass(frozen=True)
class Mean(UserFunction):
    """A model, which gives the mean of `y` in the real form of `data_layout`."""

    data_layout: DataLayout
    is_many: bool
    x_units: tuple[str, ...]
    x_columns: tuple[tuple[str, ...], ...]

    @property
    def about_x(self) -> tuple[Any, Any]:
        """The units and the column names of `x`, against which a new `x` is checked."""
        return self.x_units, self.x_columns

    def checked(self, found: Any, xp: Any) -> Array:
        data = self.data_layout
        if data.is_plain and type(found) is np.ndarray and found.shape == data.shape and xp is np:
            return self._as_floats(found, xp)  # a fast path for each call of a black box
        means = zip(data.parts, self._split_by_data_set(found), strict=True)
        return data.pack([self._broadcast_to_data(part, mean, xp) for part, mean in means])

    def _split_by_data_set(self, found: Any) -> list[Any]:
        if not self.data_layout.is_joint:
            if isinstance(found, Mapping):
                raise ValueError("model returned a dict. For a joint fit, make y such a dict too.")
            return [found]
        names = self.data_layout.structure.node_data()[1]
        if not isinstance(found, Mapping) or found.keys() != set(names):
            given = sorted(found) if isinstance(found, Mapping) else "no dict"
            raise ValueError(f"model returned {given}. Like y, it must be a dict of {names}.")
        return [found[name] for name in names]

    def _broadcast_to_data(self, part: Part, value: Any, xp: Any) -> Array:
        mean, shape = self._as_floats(value, xp, may_be_complex=part.is_complex), part.shape
        if mean.shape == shape:
            return mean
        if mean.shape != shape[len(shape) - mean.ndim :]:
            raise ValueError(
                f"model returned shape {mean.shape}, but y{part.path} has shape {shape}. It must "
                f"return the mean of each y.{_SETS_FIRST if self.is_many else ''}"
            )
        if self.is_many and mean.ndim:
            warn(
                f"Each set has shape {shape} and the model gives {mean.shape}, so one fit pools "
                "the rows of its set. To fit each row alone, raise set_axes by "
                f"{len(shape) - mean.ndim}. If pooling is meant, broadcast the model to {shape}."
            )
        return xp.broadcast_to(mean, shape)


@dataclasses.dataclass(frozen=True)
class Floats(UserFunction):
    """A function of the parameters and `x` that gives any arrays, in any pytree."""

    def checked(self, found: Any, xp: Any) -> PyTree:
        if self.name == "model" and not isinstance(found, Mapping):
            found = xp.asarray(found)
        if not jax.tree.leaves(found):
            raise ValueError(f"{self.name} returned {found!r}. It must return numbers.")
        return key_order.map_leaves(
            lambda y: xp.array(y, complex if xp.iscomplexobj(y) else float), found
        )


@dataclasses.dataclass(frozen=True)
class NegativeLogLikelihood(UserFunction):
    """An `nll`, which takes the parameters, one set's data if it `has_data`, and then `args`."""

    has_data: bool
    plain: tuple[tuple[int, Any], ...] = ()
    """The places and the values of those numbers in `args` that must not be traced."""

    takes_floats: ClassVar[bool] = False

    def freeze(self, *args: PyTree) -> Frozen:
        first = self.layout.types, *args[: self.has_data]
        plain = inputs.plain_numbers(self._with_grouped_args, first, args[self.has_data :])
        return UserFunction.freeze(dataclasses.replace(self, plain=tuple(plain.items())), *args)

    def checked(self, found: Any, xp: Any) -> Array:
        if (value := self._as_floats(found, xp)).shape:
            raise ValueError(f"nll returned shape {value.shape}. It must return the sum.")
        return value

    def _with_grouped_args(self, first: tuple[PyTree, ...], args: tuple[PyTree, ...]) -> Array:
        return self(*first, *args)

    def _traced(self, params: PyTree, *args: PyTree) -> PyTree:
        data, shared = args[: self.has_data], args[self.has_data :]
        shared = inputs.with_numbers(shared, dict(self.plain))
        return trees.call_widened(functools.partial(self._unjitted, params), (*data, *shared))


@dataclasses.dataclass(frozen=True)
class ArgumentLayout:
    """The arguments that follow the parameters, with their arrays taken out."""

    structure: Any
    order: KeyOrder
    static: tuple[Any, ...]
    """Each leaf that is not an array, with `None` in the place of each array."""
    integer: type
    """The type that integers are given on the host: `int` or `float`."""

    @classmethod
    def of(cls, args: tuple[PyTree, ...], integer: type = int) -> Self:
        leaves, structure = jax.tree.flatten(args)
        static = tuple(None if frozen.is_array(x) else x for x in leaves)
        return cls(structure, key_order.of(args), static, integer)

    def on_host(self, leaves: Iterable[Array]) -> tuple[PyTree, ...]:
        """Return the arguments with NumPy copies of these arrays, which the function may edit."""
        return self.rebuild(map(self._copy, leaves))

    def rebuild(self, leaves: Iterable[Array]) -> tuple[PyTree, ...]:
        """Return the arguments with these arrays in their places."""
        given = iter(leaves)
        args = self.structure.unflatten([next(given) if x is None else x for x in self.static])
        return key_order.restore(args, self.order)  # type: ignore[no-any-return]

    def _copy(self, x: Array) -> Any:
        x = np.asarray(x)
        kinds = {"b": bool, "c": complex, "i": self.integer, "u": self.integer}
        x = x.astype(kinds.get(x.dtype.kind, float))
        return x if x.ndim else x[()] if x.dtype.kind in "fc" else x.item()


def _converted(x: PyTree, *, integer: type, keeps_scipy: bool = False) -> PyTree:
    """Convert the numbers in `x` to JAX's arrays, with integers of the type `integer`."""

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
