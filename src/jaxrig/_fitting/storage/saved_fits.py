"""Writes and reads a fit's file, whose format is in docs/formats.md.

The file holds the results, and the arguments of a public call that rebuilds the problem given the
model. So the problem's classes can change without changing the format.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrig._fitting import solve
from jaxrig._fitting.inputs import spec
from jaxrig._fitting.inputs.data_layout import DataLayout, Part
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.inputs.set_axes import Labels, SetAxes
from jaxrig._fitting.inputs.spec import Fields, FitSpec
from jaxrig._fitting.inputs.table import Table
from jaxrig._fitting.likelihoods.backgrounds import OverBackground
from jaxrig._fitting.likelihoods.correlated import Correlated
from jaxrig._fitting.likelihoods.custom import Custom
from jaxrig._fitting.likelihoods.families import Family, Gaussian
from jaxrig._fitting.likelihoods.joint import families_of
from jaxrig._fitting.metadata import Metadata
from jaxrig._fitting.models import freezing
from jaxrig._fitting.problems.batch import Batch, unflatten
from jaxrig._fitting.problems.groups import AnyBatch, Groups
from jaxrig._fitting.problems.objective import Objective
from jaxrig._fitting.problems.problem import Estimate
from jaxrig._fitting.storage import signatures
from jaxrig._inputs import arrays, key_order, lazy
from jaxrig._parallel.host.checkpoints.revisions import root_of_covariance
from jaxrig._results import archive, settings
from jaxrig._support.errors import LoadError, warn
from jaxrig._support.type_aliases import PyTree

_SPECS: dict[str, Callable[..., FitSpec]] = {
    fn.__name__: fn for fn in (spec.fit, spec.fit_many, spec.minimize, spec.minimize_many)
}
_ARGUMENT_OF_FIELD = {"start": "p0", "bounds": "bounds", "weights": "mask", "x": "x"}
_OPTIONAL_METADATA = "errors", "starts", "model_kind", "untraced_line", "captions"
"""The fields of `Metadata` that a file may lack."""


class Call(NamedTuple):
    """The fitting call that rebuilds a fit's problem, given its model."""

    facts: dict[str, Any]
    """The file's `call` entry: the function's name, its arguments' names, and the signature."""
    arguments: dict[str, Any]
    has_root: bool = True
    """Whether `covariance_root` is the fit's own, and not rebuilt from an old file's covariance."""

    def of_sets(self, rows: Any, shape: tuple[int, ...]) -> "Call":
        """Return the call for the sets at `rows`, with no signature, since that needs the model."""
        places = np.arange(math.prod(shape)).reshape(shape)[rows]

        def choose(x: Any) -> Any:
            is_own = isinstance(x, np.ndarray) and x.shape[: len(shape)] == shape
            return x.reshape(-1, *x.shape[len(shape) :])[places] if is_own else x

        if "groups" in self.arguments:
            table = Table(self.arguments).of_groups(places.ravel())
            if places.shape:
                return self._replace(arguments=table.arguments)
            given = table.select(np.arange(*table.lengths), np.array(0))
            return self._replace(arguments=given)._as_single_fit()
        own = {"ys", "data", *self.arguments["per_set"]}
        arguments = {
            name: key_order.map_leaves(choose, x) if name in own else x
            for name, x in self.arguments.items()
        }
        chosen = Call(self.facts | {"signature": None}, arguments, self.has_root)
        return chosen if places.shape else chosen._as_single_fit()

    def _as_single_fit(self) -> "Call":
        """Turn a call for many fits, with one set selected, into a call of `fit` or `minimize`."""
        given = dict(self.arguments)
        if "ys" in given:
            given["y"] = given["ys"]
        if "args" in given and "data" in given:
            given["args"] = (given["data"], *given["args"])
        else:
            given.pop("args", None)
        names = [{"ys": "y"}.get(name, name) for name in self.facts["arguments"]]
        names = [name for name in names if name not in ("data", "groups", "per_set")]
        facts = self.facts | {"name": self.facts["name"].removesuffix("_many"), "arguments": names}
        return Call(facts, {name: given[name] for name in names if name in given}, self.has_root)


def save(
    path: archive.File,
    estimate: Estimate,
    metadata: Metadata,
    stored: AnyBatch | Call | None,
    p_value: Any,
    data: bool,
) -> None:
    """Write a fit to a file. `p_value` is given if computing it again would need the model."""
    call = stored if isinstance(stored, Call | None) else _recover_call(stored, estimate, metadata)
    result = estimate._asdict() | {
        "params": metadata.layout.in_order(estimate.params),
        "fixed": sorted(metadata.layout.fixed),
        "likelihood": metadata.likelihood,
        "estimates_sigma": metadata.estimates_sigma,
        "labels": metadata.labels and metadata.labels._asdict(),
        "provenance": metadata.provenance,
        "call": call and call.facts,
        "p_value": p_value,
        **{name: getattr(metadata, name) for name in _OPTIONAL_METADATA},
    }
    if call and not call.has_root:
        del result["covariance_root"]
    arguments = call.arguments if call else {}
    kept = {name: x for name, x in arguments.items() if data or not _holds_observations(name, x)}
    archive.write(path, "Fit", result, kept)


def _holds_observations(name: str, value: Any) -> bool:
    if name == "args":
        return any(arrays.is_numeric(x) and np.ndim(x) for x in jax.tree.leaves(value))
    return name in ("y", "ys", "data")


def _recover_call(batch: AnyBatch, estimate: Estimate, metadata: Metadata) -> Call | None:
    """Return the call that would rebuild a batch, or `None` if the batch is empty."""
    if not np.size(estimate.status):
        return None
    name = "minimize" if isinstance(batch.shared, Objective) else "fit"
    arguments = batch.table.arguments if isinstance(batch, Groups) else _arguments_of(batch.spec)
    facts = {
        "name": name + "_many" * bool(batch.shape),
        "arguments": list(arguments),
        "point_dims": metadata.point_dims,
        # The signature of groups would depend on how they are padded.
        "signature": signatures.of(batch, estimate) if isinstance(batch, Batch) else None,
    }
    if name == "fit":
        facts["about_x"] = freezing.as_given(batch.shared.function).about_x
    return Call(facts, arguments)


def restore(result: dict[str, Any]) -> tuple[Estimate, Metadata]:
    """Read a file's results, for a fit that is loaded without its model."""
    estimate, metadata, is_root_lost = _restore(result)
    if is_root_lost.any():
        warn(
            "This fit's parameters are almost collinear, and the earlier jaxrig that saved it kept "
            "too few digits for derive, whose errors may be too large. Load it with its model."
        )
    return estimate, metadata


def _restore(result: dict[str, Any]) -> tuple[Estimate, Metadata, np.ndarray]:
    """Read a file's results, and a mask of the fits whose covariance root cannot be recovered.

    Old files have no root, and an ill-conditioned covariance has too few digits to give one.
    """
    is_lost = np.array(False)
    if "covariance_root" not in result:
        root, is_lost = root_of_covariance(result["covariance"])
        result = result | {"covariance_root": root}
    estimate = Estimate(**{name: result[name] for name in Estimate._fields if name in result})
    layout = ParameterLayout.of(estimate.params, "p", np.ndim(estimate.status))
    metadata = Metadata(
        dataclasses.replace(layout, fixed=frozenset(result["fixed"])),
        result["likelihood"],
        result["estimates_sigma"],
        result["provenance"],
        result["labels"] and Labels(**result["labels"]),
        result["call"]["point_dims"] if result["call"] else (),
        **{name: result[name] for name in _OPTIONAL_METADATA if name in result},
    )
    return estimate, metadata, is_lost


def rebuild_problem(
    result: dict[str, Any], inputs: dict[str, Any], model: Callable[..., Any]
) -> tuple[Estimate, Metadata, AnyBatch]:
    """Rebuild a saved fit's problem with `model`, and check that it reproduces the results."""
    (estimate, metadata, is_root_lost), call = _restore(result), result["call"]
    if call is None:
        raise LoadError("This fit was saved without its model and data. Load it without model.")
    if unknown := sorted(inputs.keys() - {*call["arguments"]}):
        raise TypeError(f"{unknown[0]} is not among the fit's arguments, {call['arguments']}.")
    if missing := [name for name in call["arguments"] if name not in inputs]:
        raise LoadError(
            f"The file does not hold the fit's {' or '.join(missing)}. Pass it as it was: "
            f"jaxrig.load(path, model=model, {', '.join(f'{name}=...' for name in missing)})."
        )
    shape, make_spec = np.shape(estimate.status), _SPECS[call["name"]]
    axes = [SetAxes(shape, metadata.labels, metadata.point_dims)] if shape else []
    different = (
        "The model, or an argument given with it, is not that of the saved fit: {}. Pass those "
        "that were fitted, or load the results alone, without model."
    )
    with settings.original_precision(metadata.provenance):
        batch: AnyBatch
        about_x = {"about_x": call["about_x"]} if "about_x" in call else {}
        try:
            if "groups" in inputs:
                batch = Groups.of(model, Table.read(**inputs)[0], call.get("about_x"), {})
            else:
                batch = Batch.of(make_spec(model, *axes, **inputs, **about_x))
        except Exception as error:  # whatever another model makes of these parameters and data
            raise LoadError(different.format(f"it fails with {error!r}")) from error
        layout = batch.shared.layout
        if layout.labels != metadata.layout.labels:
            raise LoadError(different.format(f"its parameters are {layout.names}"))
        if batch.shape != shape:
            raise LoadError(different.format(f"it has {batch.shape} sets, and not {shape}"))
        if layout.fixed != metadata.layout.fixed:
            raise LoadError(different.format("other parameters are fixed"))
        trees = {k: getattr(estimate, k) for k in ("params", "stderr", "at_bound")}
        estimate = estimate._replace(
            **{k: layout.structure.unflatten(jax.tree.leaves(x)) for k, x in trees.items()}
        )
        if call["signature"] is None:
            is_same = signatures.has_deviances(batch, estimate)
        else:
            is_same = signatures.agree(call["signature"], signatures.of(batch, estimate))
        if not is_same:
            raise LoadError(different.format("it gives other values at the best fit"))
        if is_root_lost.any():  # a refit from the best values recovers it
            assert isinstance(batch, Batch)
            at_best = batch.starting_at(layout.ravel(estimate.params))
            roots = solve.estimates(at_best).covariance_root
            roots = np.where(is_root_lost[..., None, None], roots, estimate.covariance_root)
            estimate = estimate._replace(covariance_root=roots)
    return estimate, dataclasses.replace(metadata, layout=layout), batch


def _arguments_of(given: FitSpec) -> dict[str, Any]:
    """Return the arguments of a public call that would give this spec."""
    own = jax.tree.map(_read_if_in_numpy, given.own)
    own = jax.tree.map(lambda x: x if lazy.is_lazy(x) else unflatten(x, given.shape), own)
    fields, layout = {**given.shared, **own}, given.shared["layout"]
    found = {
        "p0": layout.complete(layout.unravel(fields["start"])),
        "bounds": fields["bounds"] and tuple(_by_label(layout, x) for x in fields["bounds"]),
        "fixed": [layout.labels[i] for i in sorted(layout.fixed)],
        "max_steps": fields["max_steps"],
    }
    if "model" in fields:
        found |= _regression_arguments(given.shared, own)
    else:
        traced = fields["nll"].examples[1:]
        arguments = *given.shared["data"], *fields["args"]
        found["args"] = _with_static_leaves(arguments, traced[bool(own) :])
        if own:
            found["data"] = key_order.restore(own["data"][0], key_order.of(traced[0]))
    return found | ({"per_set": _per_set_names(own)} if own else {})


def _regression_arguments(shared: Fields, own: Fields) -> dict[str, Any]:
    fields, layout = {**shared, **own}, shared["data_layout"]
    families = families_of(shared["likelihood"].updated(own.get("likelihood")))
    likelihoods, sigmas = zip(*map(_likelihood_and_sigma, families, layout.parts), strict=True)
    masks, weights = functools.partial(_masks, layout), fields["weights"]
    return {
        "likelihood": layout.tree(likelihoods),
        "sigma": layout.tree(sigmas),
        "x": _with_static_leaves(fields["x"], shared["model"].examples[1]),
        "ys" if own else "y": _apply_unless_lazy(layout.unpack, fields["y"]),
        "mask": None if weights is None else _apply_unless_lazy(masks, weights),
    }


def _per_set_names(own: Fields) -> list[str]:
    names = {_ARGUMENT_OF_FIELD[name] for name in own if name in _ARGUMENT_OF_FIELD}
    for family in filter(None, families_of(own.get("likelihood"))):
        names.add("likelihood" if isinstance(family, OverBackground) else "sigma")
    return sorted(names)


def _read_if_in_numpy(x: Any) -> Any:
    """Read the rows of a NumPy array. Those of h5py, zarr or dask are left out of the file."""
    return np.asarray(x) if isinstance(x, lazy.Rows) and x.base is not None else x


def _apply_unless_lazy(fn: Callable[[Any], PyTree], values: Any) -> PyTree:
    return values if lazy.is_lazy(values) else fn(values)


def _masks(layout: DataLayout, weights: Any) -> PyTree:
    return layout.tree(map(Part.first, layout.parts, layout.split(weights)))


def _by_label(layout: ParameterLayout, vector: Any) -> dict[str, Any]:
    return {label: vector[..., i] for i, label in enumerate(layout.labels)}


def _with_static_leaves(tree: PyTree, traced: PyTree) -> PyTree:
    """Restore the non-array leaves that a problem drops, from the tree that was `traced`."""
    whole = jax.tree.map(
        lambda a, b: b if a is None else a, tree, traced, is_leaf=lambda x: x is None
    )
    return key_order.restore(whole, key_order.of(traced))


def _likelihood_and_sigma(family: Family, part: Part) -> tuple[Any, Any]:
    """Return the `likelihood` and `sigma` arguments that would give this family."""
    if isinstance(family, OverBackground):
        return family.statistic, None
    if isinstance(family, Correlated):
        return "gaussian", family.covariance
    if isinstance(family, Gaussian) and family.sigma is not None:
        return "gaussian", _apply_unless_lazy(part.from_real, family.sigma)
    return family if isinstance(family, Custom) else family.traits.name, None
