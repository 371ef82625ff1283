"""`FitSpec`: the validated arguments of a fitting call, with the user's function frozen.

`fit`, `fit_many`, `minimize` and `minimize_many` each build one from `given`, which holds the
arguments of the public call of that name.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import numpy as np

from jaxrig._compile import runners
from jaxrig._fitting.inputs import data, dimensions, functions, start_and_bounds
from jaxrig._fitting.inputs.set_axes import SetAxes
from jaxrig._fitting.likelihoods import families
from jaxrig._fitting.models import freezing
from jaxrig._fitting.models.functions import Mean, NegativeLogLikelihood
from jaxrig._fitting.models.host_check import Example
from jaxrig._fitting.models.ragged import RaggedMean
from jaxrig._inputs import key_order, labels, trees, units
from jaxrig._inputs.arrays import is_numeric
from jaxrig._parallel import inputs, traces
from jaxrig._parallel.frozen import numeric_leaves, without_static_leaves
from jaxrig._parallel.inputs import type_of
from jaxrig._parallel.options import as_count, check_choice
from jaxrig._results import settings
from jaxrig._support import jax_internals
from jaxrig._support.type_aliases import Array, PyTree

Fields: TypeAlias = Mapping[str, PyTree]
"""Some of a problem's fields, by name."""
Model: TypeAlias = Callable[[PyTree, PyTree], PyTree]
PerSet: TypeAlias = Literal["x", "p0", "sigma", "mask", "bounds", "likelihood"]
StartPerSet: TypeAlias = Literal["p0", "bounds"]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class FitSpec:
    """The fields of a `Regression` or an `Objective`, except for the derivatives."""

    shared: Fields
    """The fields that all sets share. A field that differs by set is `None` here."""
    own: Fields = dataclasses.field(default_factory=dict)
    """The fields that differ from set to set, each with one leading axis."""
    shape: tuple[int, ...] = ()
    """The shape of the axes that count the sets. It is empty for one fit."""


def fit(model: Model, **given: Any) -> FitSpec:
    if not _is_plain_numbers(given):
        given = dimensions.align_with_y(_with_columns(given), SetAxes(()), ())
    return FitSpec(*_read_regression(model, (), **given))


def fit_many(model: Model, axes: SetAxes, *, ys: Any, per_set: Any, **given: Any) -> FitSpec:
    names = "y", *names_in_per_set(per_set, PerSet)
    given = dimensions.align_with_y(_with_columns(given | {"y": ys}), axes, names)
    for name in ("x", "y", "p0", "sigma", "mask", "bounds", "likelihood"):
        if name in names:
            given[name] = axes.flatten(given[name], "ys" if name == "y" else name)
    given["x"] = given["x"] if "x" in names else axes.align(given["x"])
    with traces.nested(True):
        shared, own = _read_regression(model, names, **given)
    shape = axes.shape if len(axes.shape) > 1 else (len(own["y"]),)
    return FitSpec(shared, own, shape)


def minimize(nll: Callable[..., Array], **given: Any) -> FitSpec:
    if not _is_plain_numbers(given):
        given = _with_columns(given)
        labels.check({}, {name: given[name] for name in ("args", "p0", "bounds")})
    return FitSpec(*_read_objective(nll, (), {}, **given))


def minimize_many(
    nll: Callable[..., Array], axes: SetAxes, *, data: PyTree, per_set: Any, **given: Any
) -> FitSpec:
    names = names_in_per_set(per_set, StartPerSet)
    given, data = _with_columns(given), trees.with_columns(data, "data")
    trees.refuse_lists_of_arrays(data, "data")
    shared = {name: given[name] for name in ("args", "p0", "bounds") if name not in names}
    labels.check({"data": data} | {name: given[name] for name in names}, shared, row_dims=axes.dims)
    given |= {name: axes.flatten(given[name], name) for name in names}
    units.refuse_mixed(data=data, args=given["args"])
    rows, length = inputs.as_items(axes.flatten(data, "data"), "data")
    leads: dict[str, tuple[int, ...]] = dict.fromkeys(names, (length,))
    with traces.nested(True):
        fields, own = _read_objective(nll, (rows,), leads, **given)
    shape = axes.shape if len(axes.shape) > 1 else (length,)
    return FitSpec(fields, {**own, "data": (rows,)}, shape)


def units_and_columns(x: PyTree) -> tuple[Any, Any]:
    """Return the units and column names of `x`, against which a new `x` is later checked."""
    return units.names(x), labels.columns_of(x)


def _is_plain_numbers(given: dict[str, Any]) -> bool:
    """Return whether the arguments surely hold no labels, units or text that need checking."""
    leaves = jax.tree.leaves({**given, "likelihood": None, "fixed": None})
    is_numbers = (
        x.dtype.kind in "biufc" if type(x) is np.ndarray else type(x) in (int, float)
        for x in leaves
    )
    return isinstance(given.get("likelihood", ""), str) and all(is_numbers)


def _with_columns(given: dict[str, Any]) -> dict[str, Any]:
    """Read the tables among the arguments. Only `x` and `args` may have columns of text."""
    found = {name: trees.with_columns(value, name) for name, value in given.items()}
    for name in found.keys() - {"x", "args"}:
        trees.refuse_text(found[name])
    return found


def names_in_per_set(per_set: Collection[str] | str, choices: Any) -> tuple[str, ...]:
    """Return `per_set` as a tuple of names, each checked against the `Literal` `choices`."""
    names = (per_set,) if isinstance(per_set, str) else tuple(per_set)
    for name in names:
        check_choice("per_set", name, choices)
    return names


def _check_call(fn: Any, name: str) -> None:
    functions.check_callable(fn, name)
    settings.warn_of_float32(
        "Fitting", "leaves about 3 digits, and fewer in an ill-conditioned problem"
    )


def _read_parameters(
    leads: dict[str, tuple[int, ...]],
    *,
    p0: PyTree,
    bounds: Any,
    fixed: Any,
    max_steps: int,
    holds_options: bool,
) -> tuple[data.Fields, data.Fields]:
    """Return the shared and the per-set fields for the parameters, their bounds and `max_steps`.

    `leads` holds the shape of the leading axis of each argument that differs by set.
    """
    layout, start = start_and_bounds.read_start(p0, fixed, leads.get("p0", ()), holds_options)
    limits = start_and_bounds.read_bounds(bounds, layout, leads.get("bounds", ()))
    own = {"start": start} if "p0" in leads else {}
    own |= {"bounds": limits} if "bounds" in leads else {}
    max_steps = min(as_count("max_steps", max_steps, least=1), 2**31 - 1)
    shared = {"layout": layout, "start": start, "bounds": limits, "max_steps": max_steps}
    shared |= dict.fromkeys(own)
    if "start" not in own and not jax_internals.is_transforming():
        start_and_bounds.check_start(layout, start, shared["bounds"])
    return shared, own


def _retrying_with_static_options(read: Callable[..., T]) -> Callable[..., T]:
    """Decorate a reader so that a module's flags and counts become static only if they must.

    They are first tried as parameters like any other number, which fails if the model cannot vary
    them.
    """

    def wrapper(*args: Any, **given: Any) -> T:
        if start_and_bounds.has_options(given["p0"]):
            with contextlib.suppress(Exception):
                return read(*args, holds_options=False, **given)
        return read(*args, holds_options=True, **given)

    return wrapper


@_retrying_with_static_options
def _read_objective(
    nll: Callable[..., Array],
    rows: tuple[Any, ...],
    leads: dict[str, tuple[int, ...]],
    *,
    args: Sequence[Any],
    **given: Any,
) -> tuple[Fields, Fields]:
    """Return an `Objective`'s shared and per-set fields. `rows` holds the data of many sets."""
    _check_call(nll, "nll")
    shared, own = _read_parameters(leads, **given)
    args, layout = functions.as_arguments(args), shared["layout"]
    function = NegativeLogLikelihood(nll, layout, "nll", has_data=bool(rows))
    examples = functools.partial(_examples, (shared | own)["start"], rows, args)
    types = key_order.map_leaves(_row_type, rows)
    frozen = freezing.freeze(function, (*types, *args), examples, (shared | own)["bounds"])
    return shared | {"nll": frozen, "args": without_static_leaves(args)}, own


@_retrying_with_static_options
def _read_regression(
    model: Model,
    per_set: tuple[str, ...],
    *,
    x: PyTree,
    y: Any,
    likelihood: Any,
    sigma: Any,
    mask: Any,
    about_x: Any = None,
    min_length: int | None = None,
    **given: Any,
) -> tuple[Fields, Fields]:
    """Return a `Regression`'s shared and per-set fields.

    A bad value in the shared fields is an error, while one in a set's own fields fails only that
    set. With `min_length`, the sets have been padded, and `x` is as a `RaggedMean` takes it.
    """
    _check_call(model, "model")
    reader, about_x = data.Reader(y, per_set), about_x or units_and_columns(x)
    shared, own_parameters = _read_parameters(dict.fromkeys(per_set, reader.sets), **given)
    layout = shared["layout"]
    fields, own = reader.read(x, likelihood, sigma, mask, layout)
    shared |= fields
    if "weights" not in own:
        shared["likelihood"] = shared["likelihood"].factored(runners.call_once, shared["weights"])
        if not jax_internals.is_transforming():
            known = (shared[name] for name in ("likelihood", "x", "y", "weights"))
            for bad_values in families.value_checks(*known):
                bad_values.refuse()
    shared["x"], shared["weights"] = trees.copied((shared["x"], shared["weights"]))

    own |= own_parameters
    x = key_order.map_leaves(_row_type, own["x"]) if "x" in own else shared["x"]
    mean = Mean(model, layout, "model", reader.layout, bool(per_set), *about_x)
    if min_length is not None:
        mean = RaggedMean(**vars(mean), min_length=min_length)
    arguments = ((own["x"],), ()) if "x" in own else ((), (x,))
    examples = functools.partial(_examples, (shared | own)["start"], *arguments)
    shared["model"] = freezing.freeze(mean, (x,), examples, (shared | own)["bounds"])
    shared["x"], own = without_static_leaves((shared["x"], own))
    return shared, own


def _examples(
    start: Array, own: tuple[PyTree, ...], shared: tuple[PyTree, ...]
) -> Iterator[Example]:
    """Yield the start and the arguments of a few sets, since the data of any one may be bad."""
    has_own_start = start.ndim > 1
    count = next((len(x) for x in numeric_leaves((own, [start] * has_own_start))), 1)
    if not count:  # there are no sets, but the function is still traced
        ones = key_order.map_leaves(lambda x: _ones(_row_type(x)), own)
        yield Example(np.ones(start.shape[-1]) if has_own_start else start, (*ones, *shared))
    for i in sorted({0, count // 2, count - 1}) if count else ():
        row = key_order.map_leaves(lambda x: x[i] if is_numeric(x) else x, own)  # noqa: B023
        yield Example(start[i] if has_own_start else start, (*row, *shared))


def _ones(leaf: Any) -> Any:
    return np.ones(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _row_type(leaf: Any) -> Any:
    """Return the shape and dtype of one set's row of an array."""
    if not is_numeric(leaf):
        return leaf
    row = type_of(leaf, without_axes=1)
    return jax.ShapeDtypeStruct(row.shape, row.dtype)
