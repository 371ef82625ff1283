"""Checks what users pass to `sample`, and sorts it into what is traced and what is static."""

import dataclasses
import functools
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from jaxrig._inputs import arrays, labels, trees
from jaxrig._jaxpr.changes import Pinned
from jaxrig._jaxpr.reachable import Walk
from jaxrig._parallel import inputs
from jaxrig._parallel.frozen import Frozen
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
    state: Any = None
    """Once it is frozen, a `Static` that stands for all that the model can read."""
    spares_keys: Any = None
    """A `Static` if the model needs its pairs of uint32 as they are, for keys."""

    @classmethod
    def of(cls, model: Callable[..., Any], args: Any, kwargs: Any, data: PyTree = None) -> Self:
        """Read a user's arguments, and the `data` that `as_data` has returned."""
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(
                f"kwargs={reprlib.repr(kwargs)} must be a dict of the model's arguments."
            )
        given = {"args": trees.as_args(args), "kwargs": dict(kwargs or {})}
        given = {name: trees.with_columns(_in_order(x), name) for name, x in given.items()}
        labels.check({}, given)
        return cls(model, given["args"], given["kwargs"], data)  # type: ignore[arg-type]

    def of_set(self, index: Array | None) -> "Call":
        """The call for one set, or for the only one, as the model gets it."""
        row = () if self.data is None else (jax.tree.map(lambda x: x[index], self.data),)
        given = (*row, *self.args), self.kwargs
        return Call(self.model, *trees.widened(given, spares_keys=self.spares_keys is not None))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Settings:
    warmup: int
    init_axes: tuple[int, ...]
    """(chains,) or (sets, chains), only if `init` can depend on it, so that runs share a trace."""


class Sampler(NamedTuple):
    """What all chains share. Stored checkpoints depend on the order of its arrays."""

    call: Call
    kernel: Any
    init: Any
    """Starting values by site, a strategy, or `None`."""
    key: Array
    settings: Settings


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that `map` leaves alone. It is walked once in each call, and not in each segment."""

    value: Any = dataclasses.field(compare=False)
    state: Pinned | None = None
    """`None` if the `state` of a `Call` covers it."""

    @classmethod
    def of(cls, value: Any) -> Self:
        return cls(value, Pinned.of(Walk(value)))


def freeze(name: str, tree: PyTree) -> PyTree:
    """Wrap what is static, and copy arrays to a device once for all segments."""
    leaf = functools.partial(_freeze_leaf, name)
    return jax.tree.map_with_path(leaf, tree, is_leaf=_is_leaf)


def freeze_call(call: Call) -> Call:
    """One walk covers the model and its arguments, since the model names what it reads of them."""
    parts = {name: _in_order(getattr(call, name)) for name in ("model", "args", "kwargs", "data")}
    leaves, structure = jax.tree.flatten(tuple(parts.values()), _is_leaf)
    static = [x for x in leaves if _is_static(x)]
    is_function = jax.tree_util.all_leaves([call.model])  # and so is called as it is
    walk = Walk(*static, structure) if is_function else Walk(None, *static, structure)
    state = Static(None, Pinned.of(walk))
    frozen = {name: freeze(name, part) for name, part in parts.items()}
    return call._replace(**frozen, state=state)


def with_concrete_arrays(call: Call) -> Call:
    """Make the arguments static, as NumPyro's `MCMC` does, except those from `shard`."""

    def concrete(x: Any) -> Any:
        if _is_static(x) or (isinstance(x, jax.Array) and len(x.devices()) > 1):
            return x
        if not isinstance(x, jax.Array | float | complex):
            x = np.array(arrays.as_array(x, "args"))
            x.flags.writeable = False  # the model is called several times
        return Static.of(x)

    given = _in_order((call.args, call.kwargs))
    args, kwargs = jax.tree.map(concrete, given, is_leaf=trees.is_list_of_numbers)
    return call._replace(args=args, kwargs=kwargs)


def _in_order(tree: Any) -> Any:
    """JAX sorts a dict's keys, and a model may go through its columns in their given order."""
    if type(tree) is dict:
        return OrderedDict((key, _in_order(value)) for key, value in tree.items())
    return type(tree)(map(_in_order, tree)) if type(tree) in (list, tuple) else tree


def thaw(frozen: Tree) -> Tree:
    def is_leaf(x: Any) -> bool:  # a flattened `Frozen` could no longer be pickled
        return isinstance(x, Static | Frozen)

    return jax.tree.map(lambda x: x.value if isinstance(x, Static) else x, frozen, is_leaf=is_leaf)  # type: ignore[no-any-return]


def _is_leaf(node: Any) -> bool:
    """A frozen function's list of arrays must stay as it is."""
    return isinstance(node, Frozen) or trees.is_list_of_numbers(node)


def _is_static(leaf: Any) -> bool:
    return isinstance(leaf, _WHOLE_NUMBERS) or not (
        isinstance(leaf, list | Frozen) or arrays.is_numeric(leaf)
    )


def _freeze_leaf(name: str, path: Any, leaf: Any) -> Any:
    if _is_static(leaf):
        return Static(leaf)
    if isinstance(leaf, float | complex | Frozen):
        return leaf
    array = arrays.as_array(leaf, name + jax.tree_util.keystr(path))
    if isinstance(array, jax.Array):
        return array
    return jax.device_put(np.array(array, array.dtype.newbyteorder("=")))


def as_data(data: PyTree, call: Call | None = None, init: Any = None) -> tuple[PyTree, int]:
    """In memory, and the number of its sets. A list has a set in each place, whatever they are.

    Its labels must agree with those of the other arguments, and of starting values for each set.
    """

    def stacked(path: Any, node: Any) -> PyTree:
        if not isinstance(node, list) or trees.is_list_of_numbers(node):
            return node
        return jax.tree.map(
            lambda *rows: arrays.as_array(list(rows), "data" + jax.tree_util.keystr(path)),
            *node,
            is_leaf=trees.is_list_of_numbers,
        )

    data = trees.with_columns(_in_order(data), "data", are_rows=True)
    labels.check({"data": data}, {"args": call.args, "kwargs": call.kwargs} if call else {})
    if isinstance(init, Mapping):
        labels.check({"data": data}, {"init": dict(init)}, are_rows_apart=False)
    data = jax.tree.map_with_path(stacked, _in_order(data), is_leaf=lambda x: isinstance(x, list))
    data, sets = inputs.as_items(data, "data")
    if not sets:
        raise ValueError("data has no rows. Give it one for each set.")
    return jax.tree.map(lambda x: x[:], data), sets


def as_init(init: Any) -> dict[str, Array] | Callable[..., Any] | None:
    if isinstance(init, Mapping):
        return {k: arrays.as_numbers(x, f"init[{k!r}]").astype(float) for k, x in init.items()}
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
