"""Reads the data of a fit, with their errors, masks and likelihoods, and checks their shapes."""

import dataclasses
import functools
import operator
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxrig._fitting.inputs.bad_values import as_mask
from jaxrig._fitting.inputs.data_layout import DataLayout, Part
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.likelihoods import custom, families
from jaxrig._fitting.likelihoods.backgrounds import OverBackground
from jaxrig._fitting.likelihoods.correlated import Correlated
from jaxrig._fitting.likelihoods.families import Family
from jaxrig._fitting.likelihoods.joint import Joint
from jaxrig._fitting.likelihoods.public import Likelihood, PGStat, WStat
from jaxrig._inputs import arrays, lazy, trees, units
from jaxrig._parallel.options import check_choice
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import Array, PyTree

Fields = dict[str, PyTree]


class Reader:
    """Reads `y` and the arguments that go with it into the fields of a `Regression`.

    A *part* is one named data set of a joint fit, and a *set* is one of the many that `fit_many`
    fits. `per_set` names the arguments that differ by set, and includes "y" if there are many sets.
    `sets` is the shape of their leading axis, and is empty for a single fit.
    """

    def __init__(self, y: Any, per_set: Collection[str]) -> None:
        self._per_set = per_set
        self._names = sorted(y) if isinstance(y, Mapping) else None
        if self._names == []:
            raise ValueError("y is an empty dict. Give it a data set for each name.")
        self._given = self._by_part(y, "y")
        paths = [""] if self._names is None else [f"[{name!r}]" for name in self._names]
        read = [_read_y(*named, bool(per_set)) for named in zip(self._given, paths, strict=True)]
        self._ys, self._masked = zip(*read, strict=True)
        self.sets = self._ys[0].shape[: bool(per_set)]
        if per_set and len(counts := {len(y) for y in self._ys}) > 1:
            raise ValueError(f"The entries of ys hold {sorted(counts)} sets. Give each as many.")
        tree = self._ys[0]
        if self._names is not None:  # in the order in which `y` was written
            tree = {name: self._ys[self._names.index(name)] for name in y}
        self.layout = DataLayout.of(tree, len(self.sets))
        self._parts = [_PartReader(part, self.sets, per_set) for part in self.layout.parts]

    def read(
        self, x: PyTree, likelihood: Any, sigma: Any, mask: Any, parameters: ParameterLayout
    ) -> tuple[Fields, Fields]:
        """Return the fields that all sets share, and the fields that differ by set."""
        units.refuse_mixed(x=x)
        x, found = self._read_x(x), []
        given = self._by_part(likelihood, "likelihood", "gaussian"), self._by_part(sigma, "sigma")
        for part, y, masked, own_mask, own_likelihood, own_sigma in zip(
            self._parts, self._given, self._masked, self._by_part(mask, "mask"), *given, strict=True
        ):
            part.record_masked(masked, f"y{part.path}", "y")
            if own_mask is not None:
                part.read_mask(own_mask)
            found.append(part.family(own_likelihood, own_sigma, y, parameters))
        self._check_sigmas(found)

        y = lazy.apply(lambda *ys: self.layout.pack(ys), *self._ys)
        # With `y` as floats, one program serves every dtype. Many sets are converted chunk-wise.
        fields = {"x": x, "y": y if self.sets else y.astype(float), "weights": self._weights()}
        names = [name for name in ("x", "y") if name in self._per_set]
        names += ["weights"] * any(part.has_mask_per_set for part in self._parts)
        own = {name: fields[name] for name in names}
        is_own = [part.has_family_per_set for part in self._parts]
        if any(is_own):
            own["likelihood"] = self._join_families(
                a if b else None for a, b in zip(found, is_own, strict=True)
            )
        elif "likelihood" in self._per_set:
            raise ValueError(
                "likelihood is in per_set, but only WStat and PGStat have arrays that can differ "
                "by set. For others, write the negative log-likelihood for minimize_many."
            )
        blanks = (  # the shared copy of a per-set family keeps only its structure
            jax.tree.map(lambda _: None, a) if b else a for a, b in zip(found, is_own, strict=True)
        )
        shared = fields | dict.fromkeys(names) | {"likelihood": self._join_families(blanks)}
        return shared | {"data_layout": self.layout}, own

    def _by_part(self, value: Any, argument: str, default: Any = None) -> list[Any]:
        """Return an argument's value for each part, from one value for all or a dict by name.

        If `default` is given, a dict must name every part, and the error suggests that value.
        """
        if not isinstance(value, Mapping):
            return [value] * (1 if self._names is None else len(self._names))
        if self._names is None:
            raise TypeError(f"{argument} is a dict, but y is not. Give y a data set for each name.")
        for name in value.keys() - set(self._names):
            hint = did_you_mean(str(name), map(str, self._names))
            raise ValueError(f"{argument} names {name!r}, but y has only {self._names}.{hint}")
        if default is not None and (missing := [name for name in self._names if name not in value]):
            raise ValueError(f"{argument} lacks {missing}. Give each its own, such as {default!r}.")
        return [value.get(name) for name in self._names]

    def _read_x(self, x: PyTree) -> PyTree:
        if self._names is None:
            return self._parts[0].read_x(x, "x")
        if type(x) is dict and x.keys() >= set(self._names):
            readers = dict(zip(self._names, self._parts, strict=True))
            return {k: readers.get(k, self._parts[0]).read_x(v, f"x[{k!r}]") for k, v in x.items()}
        return [part.read_x(x, "x") for part in self._parts][-1]  # each records the masks in x

    def _check_sigmas(self, found: list[Family]) -> None:
        """Check that a joint fit estimates sigma for all of its parts or for none."""
        lacking = [
            part.path
            for part, x in zip(self._parts, found, strict=True)
            if x.traits.estimates_sigma
        ]
        if 0 < len(lacking) < len(found):
            raise ValueError(
                f"y{lacking[0]} has no sigma, so nothing says how to weigh it against the other "
                "data sets. Give it one, or fit its scale with a likelihood such as "
                "lambda mean, p: dist.Normal(mean, p['scale'])."
            )

    def _join_families(self, found: Any) -> Any:
        return Joint(tuple(found), self.layout) if self.layout.is_joint else next(iter(found))

    def _weights(self) -> Array | None:
        """Return the combined mask, which is true where a point counts, or `None` if all do."""
        if not any(part.kept for part in self._parts):
            return None
        lead = self.sets * any(part.has_mask_per_set for part in self._parts)
        pieces = [part.weights(lead) for part in self._parts]
        return lazy.apply(lambda *pieces: self.layout.join(pieces), *pieces)


def _read_y(y: Any, path: str, is_many: bool) -> tuple[Array, np.ndarray | None]:
    """Return one part's observations, and where they are masked."""
    name = f"y{'s' * is_many}{path}"
    values, masked = arrays.as_numbers_and_mask(y, name, keep_in_place=is_many, may_be_complex=True)
    if values.ndim < 1 + is_many:
        needs = "(sets, points). For a long table, pass groups" if is_many else "(points,)"
        raise ValueError(f"{name} has shape {values.shape}, but needs {needs}.")
    return values, masked


class _PartReader:
    """Reads the arguments of one part, and collects the masks found in any of them."""

    def __init__(self, part: Part, sets: tuple[int, ...], per_set: Collection[str]) -> None:
        self._part, self._sets, self._per_set = part, sets, per_set
        self.path, self._shape = part.path, part.shape
        self.kept: list[Array] = []
        self.has_mask_per_set = self.has_family_per_set = False

    def _leading_shape(self, argument: str) -> tuple[int, ...]:
        """Return the shape of an argument's axis of sets, which is empty if all sets share it."""
        return self._sets if argument in self._per_set else ()

    def read_x(self, x: PyTree, name: str) -> PyTree:
        may_be_rows = self._leading_shape("x") and type(x) is list
        if may_be_rows and all(np.ndim(row) <= len(self._shape) for row in x):
            return self._x_leaf(x, name)  # one array, with a row for each set
        return trees.map_arrays(self._x_leaf, x, name)

    def _x_leaf(self, value: Any, name: str) -> Array:
        lead = self._leading_shape("x")
        array, masked = arrays.as_numbers_and_mask(
            value, name, keep_in_place=bool(lead), may_be_complex=True
        )
        if array.shape[: len(lead)] != lead:
            raise ValueError(
                f"x is in per_set, so {name} needs a leading axis of {lead[0]}, one for each set, "
                f"but it has shape {array.shape}. Let the model close over what all sets share."
            )
        self.record_masked(masked, name, "x")
        return array

    def family(self, likelihood: Any, sigma: Any, y: Any, parameters: ParameterLayout) -> Family:
        """Return the `Family` for this part's `likelihood` and `sigma`."""
        name = f"likelihood{self.path}"
        if isinstance(likelihood, str):
            check_choice(name, likelihood, families.Name)
            if likelihood == "gaussian":
                return self._gaussian(sigma, y)
        elif isinstance(likelihood, type) or not (
            isinstance(likelihood, Likelihood) or callable(likelihood)
        ):
            raise TypeError(
                f"{name}={reprlib.repr(likelihood)} must be a name such as 'poisson', an instance "
                "of Likelihood, or a function such as lambda mean, p: dist.Cauchy(mean, p['b'])."
            )
        if sigma is not None:
            raise ValueError(
                f"{name}={reprlib.repr(likelihood)} sets its own variance. Leave sigma out"
                + (", or give it as a dict for the Gaussian sets." if self.path else ".")
            )
        if not isinstance(likelihood, str) and type(likelihood) not in (WStat, PGStat):
            return self._custom(likelihood, parameters)
        if self._part.is_complex:
            raise TypeError(f"y{self.path} is complex, but {name} is for counts. Leave it out.")
        if isinstance(likelihood, str):
            return families.BY_NAME[likelihood]()
        fields = {
            field: self._read_family_array(value, f"{name}.{field}", "likelihood")
            for field, value in vars(likelihood).items()
        }
        return OverBackground(dataclasses.replace(likelihood, **fields))

    def _custom(self, likelihood: Any, parameters: ParameterLayout) -> Family:
        found = custom.of(likelihood, self._part, parameters)
        if self.kept and not found.traits.is_independent:
            raise ValueError(
                f"{found.traits.name} ties the points together, so none can be masked. Drop the "
                "masked points from the data and from the distribution."
            )
        return found

    def _gaussian(self, sigma: Any, y: Any) -> Family:
        """Return the Gaussian family for no sigma, for standard deviations, or for a covariance."""
        if sigma is None:
            units.refuse_mixed(y=y)
            return families.Gaussian(None, estimates_sigma=True)
        name, lead = f"sigma{self.path}", self._leading_shape("sigma")
        values, masked = arrays.as_numbers_and_mask(
            sigma, name, keep_in_place=bool(lead), may_be_complex=self._part.is_complex
        )
        is_vector = len(self._part.real_shape) == 1
        if is_vector and values.shape == lead + self._shape * 2:
            self.has_family_per_set = bool(lead)
            if masked is not None:  # a masked variance masks its point; other NaNs are refused
                self.record_masked(np.diagonal(masked, axis1=-2, axis2=-1), name, "sigma")
                values = np.where(masked, np.nan, values)
            factor = units.covariance_factor(y, sigma)
            return Correlated(lazy.apply(lambda x: x * float(factor), values))
        values = self._read_family_array(sigma, name, "sigma")
        if (factor := units.sigma_factor(y, sigma)) != 1:
            values = lazy.apply(lambda x: x * factor, values)
        to_real = self._part.to_real if values.dtype.kind == "c" else self._part.repeat
        return families.Gaussian(lazy.apply(to_real, values))

    def _read_family_array(self, value: Any, name: str, argument: str) -> Array:
        """Read an array that a family holds, such as `sigma` or a background."""
        if not (lead := self._leading_shape(argument)):
            array = self._read_like_y(value, name, argument)
            return array.astype(complex if array.dtype.kind == "c" else float)
        self.has_family_per_set = True
        if argument == "likelihood" and np.ndim(value) == 0:
            value = arrays.as_numbers(value, name)
            value = arrays.library(value).broadcast_to(value, lead)
        return self._read_like_y(value, name, argument)

    def _read_like_y(self, value: Any, name: str, argument: str) -> Array:
        """Read an array that must broadcast to the shape of `y`, and record its mask."""
        lead = self._leading_shape(argument)
        may_be_complex = argument == "sigma" and self._part.is_complex
        keep_in_place = bool(lead) and (argument != "mask" or lazy.is_lazy(value))
        array, masked = arrays.as_numbers_and_mask(
            value, name, keep_in_place=keep_in_place, may_be_complex=may_be_complex
        )
        own = array.shape[len(lead) :]
        fits = len(own) <= len(self._shape) and all(
            size in (1, needed) for size, needed in zip(own[::-1], self._shape[::-1], strict=False)
        )
        if not fits or array.shape[: len(lead)] != lead:
            by_set = f" If each set has its own, add {argument!r} to per_set."
            raise ValueError(
                f"{name} has shape {array.shape}, which does not match y's {lead + self._shape}. "
                f"Give one value for each point.{by_set if self._sets and not lead else ''}"
            )
        self.record_masked(masked, name, argument)
        return array

    def read_mask(self, mask: Any) -> None:
        name = f"mask{self.path}"
        to_booleans = functools.partial(as_mask, name=name)
        self._add_mask(lazy.apply(to_booleans, self._read_like_y(mask, name, "mask")), "mask")

    def record_masked(self, masked: Array | None, name: str, argument: str) -> None:
        """Leave out the points at which an argument is masked."""
        if masked is None:
            return
        if argument == "x":
            points = self._leading_shape("x") + self._shape
            if masked.shape[: len(points)] != points:
                raise ValueError(
                    f"{name} has masked values, but its shape {masked.shape} does not line up with "
                    f"y's {points}. Pass its .filled(value), and a mask for the points."
                )
            masked = masked.reshape(*points, -1).any(axis=-1)
        self._add_mask(~masked, argument)

    def _add_mask(self, kept: Array, argument: str) -> None:
        """Add a mask that is true where a point counts, broadcast to the shape of `y`."""
        axes = len(self._leading_shape(argument))
        self.has_mask_per_set |= bool(axes)

        def broadcast(kept: Array) -> Array:
            lead, ones = kept.shape[:axes], (1,) * (axes + len(self._shape) - kept.ndim)
            kept = kept.reshape(lead + ones + kept.shape[axes:])
            return arrays.library(kept).broadcast_to(kept, lead + self._shape)

        self.kept.append(lazy.apply(broadcast, kept))

    def weights(self, lead: tuple[int, ...]) -> Array:
        """Return the conjunction of this part's masks, in the real form."""
        shape = lead + self._shape
        masks = [
            x if x.shape == shape else arrays.library(x).broadcast_to(x, shape)
            for x in self.kept or [np.True_]
        ]
        return lazy.apply(lambda *x: self._part.repeat(functools.reduce(operator.and_, x)), *masks)
