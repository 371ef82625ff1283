"""The model and the data that a `Posterior` keeps, and how they pass through a pickle or a file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import _jax_internals
from jaxrig._errors import LoadError
from jaxrig._parallel import api as parallel
from jaxrig._parallel import frozen
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._results import pickling, settings
from jaxrig._sampling import arguments, models
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Snapshot

Point = dict[str, np.ndarray]
"""A draw for each set, with a leading axis even if there is one."""

_INPUTS = ("args", "kwargs", "data")


def point_of(samples: Mapping[str, Any], ok: np.ndarray | None) -> Point:
    """A failed set borrows another's, since NaNs could make a loop endless."""
    arrays = {site: x for site, x in samples.items() if hasattr(x, "shape")}
    if ok is None:
        return {site: np.array(x[:1, 0]) for site, x in arrays.items()}
    sets = np.where(ok, np.arange(len(ok)), np.argmax(ok))
    return {site: x[sets, 0, 0] for site, x in arrays.items()}


class _Probe(NamedTuple):
    """The model at one moment, as a function of a draw."""

    call: Call
    at_draw: Frozen

    @classmethod
    def of(cls, snapshot: Snapshot, point: Point) -> Self | None:
        draw = {site: x[0] for site, x in point.items()}
        with models.tolerating_failure():
            return cls(snapshot.call, frozen.freeze(_at_draw, snapshot.call, np.uint32(0), draw))
        return None

    def evaluate(self, part: str, point: Point) -> PyTree:
        indices = np.arange(len(jax.tree.leaves(point)[0]), dtype=np.uint32)
        with settings.allowing_nans():
            found = parallel.map(_part, (indices, point), args=(*self, part), devices="local")
        return jax.tree.map(np.asarray, found)


def _at_draw(call: Call, index: Array, draw: PyTree) -> PyTree:
    sites = models.trace_at(arguments.thaw(call).of_set(index), draw, 0)
    observed = {name: site["value"] for name, site in sites.items() if models.is_observed(site)}
    signature = [_sums(x) for x in jax.tree.leaves(models.computed(sites))]
    return {"observed": observed, "signature": jnp.array(signature, float).reshape(-1, 2)}


def _sums(values: Array) -> list[Array]:
    """One that changes with any value's sign or place, and the size that its rounding has."""
    flat = jnp.ravel(jnp.real(values) + jnp.imag(values))
    return [jnp.sum(flat * jnp.linspace(1, 2, flat.size)), jnp.sum(jnp.abs(flat))]


def _part(item: tuple[Array, PyTree], call: Call, at_draw: Frozen, part: str) -> PyTree:
    return at_draw(call, *item)[part]


@dataclasses.dataclass(frozen=True, eq=False)
class KeptModel:
    function: Callable[..., Any] | None = None
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Those of `_INPUTS` that have not been left behind."""
    point: Point = dataclasses.field(default_factory=dict)
    then: _Probe | np.ndarray | None = None
    """The model as it was sampled, or only its signature at the point."""
    x64: bool = True

    @classmethod
    def of(cls, snapshot: Snapshot, samples: Mapping[str, Any], ok: np.ndarray | None) -> Self:
        call, point = arguments.thaw(snapshot.call), point_of(samples, ok)
        inputs = {name: getattr(call, name) for name in _INPUTS}
        x64 = _jax_internals.option("jax_enable_x64")
        return cls(call.model, inputs, point, _Probe.of(snapshot, point), x64)

    @property
    def is_whole(self) -> bool:
        return self.function is not None and self.inputs.keys() == set(_INPUTS)

    def signature(self) -> np.ndarray | None:
        """A few numbers that another model, or other data, would not give."""
        if not isinstance(self.then, _Probe):
            return self.then
        with jax.enable_x64(self.x64):
            return self.then.evaluate("signature", self.point)  # type: ignore[no-any-return]

    def observed(self) -> dict[str, np.ndarray]:
        """With a leading axis over the sets. Empty if the model is gone, or has changed."""
        with jax.enable_x64(self.x64):
            probe = self.then if isinstance(self.then, _Probe) else None
            if not probe and (snapshot := self.unchanged()):
                probe = _Probe.of(snapshot, self.point)
            return probe.evaluate("observed", self.point) if probe else {}

    def unchanged(self) -> Snapshot | None:
        """The model as it is now, if it is here and computes what it did."""
        if self.function is None or not self.is_whole:
            return None
        now = Snapshot.of(Call(self.function, **self.inputs))
        probe = _Probe.of(now, self.point)
        if probe and isinstance(self.then, _Probe) and probe.at_draw.is_same_as(self.then.at_draw):
            return now
        if (saved := self.signature()) is None:
            return now
        if not probe or (fresh := probe.evaluate("signature", self.point)).shape != saved.shape:
            return None
        # Another machine may round otherwise.
        tolerance = np.finfo(saved.dtype).eps ** 0.6 * np.nan_to_num(1 + saved[..., 1:], posinf=0)
        return now if np.allclose(fresh, saved, 0, tolerance, equal_nan=True) else None

    def completed(self, function: Callable[..., Any]) -> Self:
        """One from a file, with the model that was given to `load`."""
        for name in self.inputs.keys() - set(_INPUTS):
            raise TypeError(f"{name} is not an argument of the sampling. Pass args or kwargs.")
        if missing := [f"{name}=" for name in ("args", "kwargs") if name not in self.inputs]:
            raise LoadError(f"The file lacks the model's arguments. Pass {' and '.join(missing)}.")
        call = Call.of(function, **self.inputs)
        inputs = {name: getattr(call, name) for name in _INPUTS}
        whole = dataclasses.replace(self, function=function, inputs=inputs)
        with jax.enable_x64(self.x64):
            if whole.unchanged():
                return whole
        raise LoadError(
            "The model does not compute what was sampled. Pass the same model, with its globals "
            "and arguments as they were."
        )

    def __getitem__(self, sets: np.ndarray) -> Self:
        def choose(data: PyTree) -> PyTree:
            return jax.tree.map(lambda x: np.asarray(x)[sets], data)

        inputs = {name: choose(x) if name == "data" else x for name, x in self.inputs.items()}
        if isinstance(self.then, _Probe):
            then = self.then._replace(call=self.then.call._replace(data=inputs["data"]))
        else:
            then = choose(self.then)
        return dataclasses.replace(self, inputs=inputs, point=choose(self.point), then=then)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = pickling.try_dumps(self.function), pickling.try_dumps(self.inputs)
        return _unpickled, (*parts, self.point, self.signature(), self.x64)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _unpickled(function: bytes | None, inputs: bytes | None, *rest: Any) -> KeptModel:
    return KeptModel(pickling.try_loads(function), pickling.try_loads(inputs) or {}, *rest)
