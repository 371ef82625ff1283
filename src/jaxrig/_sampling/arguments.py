"""Checks what users pass to `sample`, and sorts it into what is traced and what is static.

To freeze a tree is to wrap each static leaf in a `Static`, and to copy each array to a device. The
result can be passed to `map` again and again at little cost, and `thaw` unwraps it inside.
"""

import dataclasses
import functools
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from jaxrig._inputs import arrays, labels, trees, units
from jaxrig._jaxpr.reachability.changes import Pinned
from jaxrig._jaxpr.reachability.walk import Walk
from jaxrig._parallel import inputs
from jaxrig._parallel.frozen import Frozen
from jaxrig._support.type_aliases import Array, PyTree

Tree = TypeVar("Tree")

_INTEGERS = (int, np.integer, np.bool_)


class Call(NamedTuple):
    """A model with its arguments."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    data: PyTree = None
    """In `sample_many`, the model's first argument, with a row for each set."""
    state: Any = None
    """In a frozen call, a `Static` that stands for all that the model can read."""
    spares_keys: Any = None
    """A `Static` if the model uses its pairs of uint32 as keys, so they must not be widened."""

    @classmethod
    def of(cls, model: Callable[..., Any], args: Any, kwargs: Any, data: PyTree = None) -> Self:
        """Read a user's arguments, and the `data` that `as_data` has returned."""
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(
                f"kwargs={reprlib.repr(kwargs)} must be a dict of the model's arguments."
            )
        given = {"args": trees.as_args(args), "kwargs": dict(kwargs or {})}
        given = {
            name: trees.with_columns(_with_ordered_dicts(x), name) for name, x in given.items()
        }
        labels.check({}, given)
        units.refuse_mixed(**given)
        return cls(model, given["args"], given["kwargs"], data)  # type: ignore[arg-type]

    def for_set(self, index: Array | None) -> "Call":
        """Return the call for one data set, or for the only one, with narrow integers widened."""
        row = () if self.data is None else (jax.tree.map(lambda x: x[index], self.data),)
        given = (*row, *self.args), self.kwargs
        return Call(self.model, *trees.widened(given, spares_keys=self.spares_keys is not None))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticSettings:
    """The options of a run that are constants in its traces."""

    warmup: int
    init_axes: tuple[int, ...]
    """(chains,) or (sets, chains) if `init` is a dict. Otherwise (), so that runs share a trace."""


class SharedInputs(NamedTuple):
    """The frozen inputs that all chains share. Stored checkpoints depend on their arrays' order."""

    call: Call
    kernel: Any
    """A `Static` of the function that makes a NumPyro kernel from the model."""
    init: Any
    """Starting values by site, a strategy, or `None`."""
    key: Array
    settings: StaticSettings


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that `map` passes on as it is. Its state is read once, and not in each segment.

    Caches compare only the `state`. So outside a frozen `Call`, always use `Static.of`: two bare
    instances are equal whatever their values, and would share one trace.
    """

    value: Any = dataclasses.field(compare=False)
    state: Pinned | None = None
    """A record of all that the value can read, or `None` if the `state` of a `Call` covers it."""

    @classmethod
    def of(cls, value: Any) -> Self:
        return cls(value, Pinned.of(Walk(value)))


def freeze(name: str, tree: PyTree) -> PyTree:
    """Wrap the static leaves of a tree, and copy its arrays to a device once for all segments."""
    leaf = functools.partial(_freeze_leaf, name)
    return jax.tree.map_with_path(leaf, tree, is_leaf=_is_leaf)


def freeze_call(call: Call) -> Call:
    """Freeze a call, and record the state of all that its model can read.

    One walk covers the model and its arguments, since the model's code names the attributes that it
    reads of them.
    """
    parts = {
        name: _with_ordered_dicts(getattr(call, name))
        for name in ("model", "args", "kwargs", "data")
    }
    leaves, structure = jax.tree.flatten(tuple(parts.values()), _is_leaf)
    static = [x for x in leaves if _is_static(x)]
    is_function = jax.tree_util.all_leaves([call.model])  # rather than a pytree, such as a module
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

    given = _with_ordered_dicts((call.args, call.kwargs))
    args, kwargs = jax.tree.map(concrete, given, is_leaf=trees.is_list_of_numbers)
    return call._replace(args=args, kwargs=kwargs)


def _with_ordered_dicts(tree: Any) -> Any:
    """Replace dicts by `OrderedDict`s: JAX sorts a dict, but a model may rely on its order."""
    if type(tree) is dict:
        return OrderedDict((key, _with_ordered_dicts(value)) for key, value in tree.items())
    return type(tree)(map(_with_ordered_dicts, tree)) if type(tree) in (list, tuple) else tree


def thaw(frozen: Tree) -> Tree:
    """Unwrap each `Static` in a frozen tree."""

    def is_leaf(x: Any) -> bool:  # a flattened `Frozen` could no longer be pickled
        return isinstance(x, Static | Frozen)

    return jax.tree.map(lambda x: x.value if isinstance(x, Static) else x, frozen, is_leaf=is_leaf)  # type: ignore[no-any-return]


def _is_leaf(node: Any) -> bool:
    """Stop at lists of numbers, and at frozen functions, whose arrays must stay as they are."""
    return isinstance(node, Frozen) or trees.is_list_of_numbers(node)


def _is_static(leaf: Any) -> bool:
    return isinstance(leaf, _INTEGERS) or not (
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
    """Return the data of `sample_many` as arrays in memory, and the number of sets.

    Each element of a list is one set, whatever its structure. The data's labels must agree with
    those of the other arguments, and with those of any starting values for each set.
    """

    def stack(path: Any, node: Any) -> PyTree:
        if not isinstance(node, list) or trees.is_list_of_numbers(node):
            return node
        return jax.tree.map(
            lambda *rows: arrays.as_array(list(rows), "data" + jax.tree_util.keystr(path)),
            *node,
            is_leaf=trees.is_list_of_numbers,
        )

    data = trees.with_columns(_with_ordered_dicts(data), "data", are_rows=True)
    shared = {"args": call.args, "kwargs": call.kwargs} if call else {}
    labels.check({"data": data}, shared)
    units.refuse_mixed(data=data, **shared)
    if isinstance(init, Mapping):
        labels.check({"data": data}, {"init": dict(init)}, are_rows_apart=False)
    data = jax.tree.map_with_path(
        stack, _with_ordered_dicts(data), is_leaf=lambda x: isinstance(x, list)
    )
    data, sets = inputs.as_items(data, "data")
    if not sets:
        raise ValueError("data has no rows. Give it one for each set.")
    return jax.tree.map(lambda x: x[:], data), sets


def as_init(init: Any) -> dict[str, Array] | Callable[..., Any] | None:
    """Check `init`, and convert any starting values to arrays of floats."""
    if isinstance(init, Mapping):
        return {k: arrays.as_numbers(x, f"init[{k!r}]").astype(float) for k, x in init.items()}
    if init is None or callable(init):
        return init  # type: ignore[no-any-return]
    raise TypeError(
        f"init={reprlib.repr(init)} must be a dict of starting values by site, or a NumPyro "
        "strategy such as init_to_median."
    )


def build_kernel(kernel: Any, model: Any) -> Any:
    """Return `kernel(model)`, after checking both arguments."""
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
