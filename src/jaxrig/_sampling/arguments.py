"""Checks what users pass to `sample`, and sorts it into what is traced and what is static."""

import dataclasses
import functools
import reprlib
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from jaxrig._parallel import inputs
from jaxrig._parallel.inputs import Array, PyTree

Tree = TypeVar("Tree")

_WHOLE_NUMBERS = (int, np.integer, np.bool_)


class Call(NamedTuple):
    """A model with its arguments."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    data: PyTree = None
    """For many sets, the first argument, with a row for each."""
    identity: Hashable = None
    """Of what the model computes, with the globals and attributes that it reads."""

    def of_set(self, index: Array | None) -> "Call":
        if self.data is None:
            return self
        row = jax.tree.map(lambda x: x[index], self.data)
        return Call(self.model, (row, *self.args), self.kwargs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Settings:
    warmup: int
    init_axes: tuple[int, ...]
    """(chains,) or (sets, chains), only if `init` can depend on it, so that runs share a trace."""
    is_whitened: bool
    """Whether jaxrig adapts the kernel, in place of NumPyro."""


class Sampler(NamedTuple):
    """What all chains share. Stored checkpoints depend on the order of its arrays."""

    call: Call
    kernel: Callable[..., Any]
    init: dict[str, Array] | Callable[..., Any] | None
    key: Array
    settings: Settings


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that `map` leaves alone. Equal identities share a trace."""

    value: Any = dataclasses.field(compare=False)
    identity: Hashable

    @classmethod
    def of(cls, value: Any) -> Self:
        """What may change between calls is traced anew in each call, but not in each segment."""
        try:
            hash(value)
        except TypeError:
            return cls(value, object())
        return cls(value, object() if _may_have_changed(value) else (type(value), value))


def _may_have_changed(value: Any) -> bool:
    """Data can also hide in an object that is called, in a method's owner or in a `partial`."""
    if isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
        return any(isinstance(x, np.ndarray | list | dict) or _may_have_changed(x) for x in parts)
    if value is None or isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return False
    kind: Any = type(value)
    return isinstance(value, types.MethodType) or kind.__eq__ is object.__eq__


def freeze(name: str, tree: PyTree) -> PyTree:
    """Wrap what is static, and copy arrays to a device once for all segments."""
    leaf = functools.partial(_freeze_leaf, name)
    return jax.tree.map_with_path(leaf, tree, is_leaf=inputs.is_list_of_numbers)


def freeze_call(call: Call) -> Call:
    return Call._make(freeze(name, _in_order(part)) for name, part in call._asdict().items())


def freeze_kernel(kernel: Callable[..., Any]) -> Any:
    """A function that builds one may take its options from globals."""
    return Static(kernel, object()) if isinstance(kernel, types.FunctionType) else Static.of(kernel)


def _in_order(tree: Any) -> Any:
    """JAX sorts a dict's keys, and a model may go through its columns in their given order."""
    if type(tree) is dict:
        return OrderedDict((key, _in_order(value)) for key, value in tree.items())
    return type(tree)(map(_in_order, tree)) if type(tree) in (list, tuple) else tree


def thaw(frozen: Tree) -> Tree:
    def is_static(x: Any) -> bool:
        return isinstance(x, Static)

    return jax.tree.map(lambda x: x.value if is_static(x) else x, frozen, is_leaf=is_static)  # type: ignore[no-any-return]


def _freeze_leaf(name: str, path: Any, leaf: Any) -> Any:
    is_numeric = isinstance(leaf, list) or inputs.is_numeric(leaf)
    if not is_numeric or isinstance(leaf, _WHOLE_NUMBERS):
        return Static.of(leaf)
    if isinstance(leaf, float | complex):
        return leaf
    array = inputs.as_array(leaf, name, path)
    if isinstance(array, jax.Array):
        return array
    return jax.device_put(np.array(array, array.dtype.newbyteorder("=")))


def as_kwargs(kwargs: Any) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs={reprlib.repr(kwargs)} must be a dict of the model's arguments.")
    return dict(kwargs or {})


def as_data(data: PyTree) -> tuple[PyTree, int]:
    """In memory, and the number of its sets. A list has a set in each place, whatever they are."""

    def stacked(path: Any, node: Any) -> PyTree:
        if not isinstance(node, list) or inputs.is_list_of_numbers(node):
            return node
        return jax.tree.map(
            lambda *rows: inputs.as_array(list(rows), "data", path),
            *node,
            is_leaf=inputs.is_list_of_numbers,
        )

    data = jax.tree.map_with_path(stacked, _in_order(data), is_leaf=lambda x: isinstance(x, list))
    data, sets = inputs.as_items(data, "data")
    if not sets:
        raise ValueError("data has no rows. Give it one for each set.")
    return jax.tree.map(lambda x: x[:], data), sets


def as_init(init: Any) -> dict[str, Array] | Callable[..., Any] | None:
    if isinstance(init, Mapping):
        return {site: np.asarray(value, float) for site, value in init.items()}
    if init is None or callable(init):
        return init  # type: ignore[no-any-return]
    raise TypeError(
        f"init={reprlib.repr(init)} must be a dict of starting values by site, or a NumPyro "
        "strategy such as init_to_median."
    )


def build_kernel(kernel: Any, model: Any) -> Any:
    if not callable(model):
        raise TypeError(
            f"model={reprlib.repr(model)} is not callable. Pass the model function itself, and "
            "its data as args or kwargs."
        )
    built = kernel(model) if callable(kernel) else None
    if not isinstance(built, MCMCKernel):
        raise TypeError(
            f"kernel={reprlib.repr(kernel)} must take the model and return a NumPyro kernel. Pass "
            "a class such as NUTS, or functools.partial(NUTS, target_accept_prob=0.95)."
        )
    return built
