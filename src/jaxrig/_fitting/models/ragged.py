"""The model of data sets that are padded to one length. It sees only their real points."""

import contextlib
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrig._fitting.models import padding
from jaxrig._fitting.models.functions import Mean
from jaxrig._fitting.models.numpy_dispatch import NumPyDispatcher
from jaxrig._inputs import key_order
from jaxrig._inputs.arrays import is_numeric
from jaxrig._jaxpr.reachability import bytecode
from jaxrig._jaxpr.reachability.walk import Walk, users_code
from jaxrig._parallel.frozen import numeric_leaves
from jaxrig._support.errors import JaxrigError
from jaxrig._support.tracebacks import FRAMEWORKS
from jaxrig._support.type_aliases import Array, PyTree

_JAX_LIBRARIES = frozenset(FRAMEWORKS) - {"jaxrig"}


class LengthNeededError(JaxrigError):
    """JAX can trace the model, but only for one length at a time."""


@dataclasses.dataclass(frozen=True)
class RaggedMean(Mean):
    """A model of padded sets. Its `x` is a pair of the padded columns and the true length."""

    min_length: int
    """The least length that a trace with a symbolic length may assume."""

    def __call__(self, params: PyTree, *args: PyTree) -> Array:
        ((x, length),) = args
        if isinstance(self.fn, NumPyDispatcher) or not _uses_jax(self.fn):
            # If this fails, a black box is quicker than a program for each length.
            return self._for_any_length(params, x, length)
        with contextlib.suppress(Exception):
            return self._for_any_length(params, x, length)
        jax.eval_shape(lambda: self._of_length(self._padded_length)(params, x))  # JAX's own error
        with contextlib.suppress(Exception):  # a `TracedArray` takes an index such as n // 2
            return dataclasses.replace(self, fn=NumPyDispatcher(self.fn))(params, *args)
        raise LengthNeededError

    def on_host(self, values: np.ndarray, args: tuple[PyTree, ...]) -> np.ndarray:
        """Call the model on the real points alone, and pad its result with NaN."""
        ((x, length),) = args
        x = key_order.map_leaves(lambda x: x[: int(length)] if _is_column(x) else x, x)
        mean = np.full(self.data_layout.shape, np.nan)
        mean[: int(length)] = self._of_length(int(length)).on_host(values, (x,))
        return mean

    @property
    def _padded_length(self) -> int:
        return self.data_layout.shape[0]

    def _of_length(self, length: Any) -> Mean:
        (part,) = self.data_layout.parts
        layout = dataclasses.replace(self.data_layout, parts=(part._replace(shape=(length,)),))
        return Mean(self.fn, self.layout, self.name, layout, False, *self.about_x)

    def _for_any_length(self, params: PyTree, x: PyTree, length: Array) -> Array:
        """Trace the model with a symbolic length, and evaluate that trace on the padded columns."""
        # A symbolic length is unequal to any number, so `if len(t) % 2 == 0` would be wrong.
        if any(bytecode.names_in(code).may_branch_on_shape for code in users_code(self.fn)):
            raise NotImplementedError("a branch that may depend on the length")
        n = padding.symbol(self.min_length)
        mean = dataclasses.replace(self._of_length(n), fn=_with_symbolic_len(self.fn))

        def of_any_length(y: Any) -> Any:
            return jax.ShapeDtypeStruct((n, *y.shape[1:]), y.dtype) if _is_column(y) else y

        jaxpr = mean.trace(key_order.map_leaves(of_any_length, x))
        inputs = numeric_leaves((params, x))
        return padding.Padding(length, self._padded_length).evaluate(jaxpr, inputs)[0]


def _uses_jax(fn: Callable[..., PyTree]) -> bool:
    """Return whether a function reaches JAX, or a library that is built on JAX."""
    names = (x for _, leaf in Walk(fn).leaves if type(leaf) is tuple for x in leaf[1:3])
    return any(isinstance(x, str) and x.partition(".")[0] in _JAX_LIBRARIES for x in names)


def _is_column(leaf: Any) -> bool:
    return is_numeric(leaf) and np.ndim(leaf) > 0


def _with_symbolic_len(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Copy a function with a `len` that can give a symbolic length, which Python's cannot."""
    if isinstance(fn, NumPyDispatcher):
        return dataclasses.replace(fn, fn=_with_symbolic_len(fn.fn))
    if not isinstance(fn, types.FunctionType) or "len" not in fn.__code__.co_names:
        return fn
    names = {"len": lambda x: x.shape[0] if getattr(x, "ndim", 0) else len(x)} | fn.__globals__
    copy = types.FunctionType(fn.__code__, names, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy
