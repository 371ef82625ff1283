"""The model and the data that a `Posterior` holds, and the check that they have not changed.

A model can read globals that change after sampling, and a file holds no code. So before the model
is used again, it is compared with what was sampled. If the two traces are not plainly the same,
their signatures must agree: a few checksums of each site's values at one draw.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._inputs import units
from jaxrig._parallel import api as parallel
from jaxrig._parallel import frozen
from jaxrig._parallel.frozen import Frozen
from jaxrig._results import pickling, settings
from jaxrig._sampling import arguments, models
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Snapshot
from jaxrig._support import jax_internals
from jaxrig._support.errors import LoadError
from jaxrig._support.type_aliases import Array, PyTree

Draw = dict[str, np.ndarray]
"""One draw for each set, with a leading axis over the sets even if there is only one."""

_INPUTS = ("args", "kwargs", "data")


def reference_draw(samples: Mapping[str, Any], ok: np.ndarray | None) -> Draw:
    """Return each set's first draw. A failed set borrows one, as NaNs could make a loop endless."""
    arrays = {site: x for site, x in samples.items() if hasattr(x, "shape")}
    if ok is None:
        return {site: np.array(x[:1, 0]) for site, x in arrays.items()}
    sets = np.where(ok, np.arange(len(ok)), np.argmax(ok))
    return {site: x[sets, 0, 0] for site, x in arrays.items()}


class _Probe(NamedTuple):
    """A trace of the model that gives its observations and its signature at a draw."""

    call: Call
    at_draw: Frozen

    @classmethod
    def of(cls, snapshot: Snapshot, draw: Draw) -> Self | None:
        """Trace the model, or return `None` if that fails."""
        values = {site: x[0] for site, x in draw.items()}
        with models.ignoring_trace_errors():
            return cls(snapshot.call, frozen.freeze(_at_draw, snapshot.call, np.uint32(0), values))
        return None

    def evaluate(self, part: str, draw: Draw) -> PyTree:
        """Return each set's "observed" values or its "signature", as `part` says."""
        indices = np.arange(len(jax.tree.leaves(draw)[0]), dtype=np.uint32)
        with settings.allowing_nans():
            found = parallel.map(
                _evaluate_part, (indices, draw), args=(*self, part), devices="local"
            )
        return jax.tree.map(np.asarray, found)


def _at_draw(call: Call, index: Array, values: PyTree) -> PyTree:
    sites = models.trace_at(arguments.thaw(call).for_set(index), values, 0)
    observed = {name: site["value"] for name, site in sites.items() if models.is_observed(site)}
    signature = [_checksums(x) for x in jax.tree.leaves(models.site_terms(sites))]
    return {"observed": observed, "signature": jnp.array(signature, float).reshape(-1, 2)}


def _checksums(values: Array) -> list[Array]:
    """Return a sum that depends on each value's sign and place, and the scale of its rounding."""
    flat = jnp.ravel(jnp.real(values) + jnp.imag(values))
    return [jnp.sum(flat * jnp.linspace(1, 2, flat.size)), jnp.sum(jnp.abs(flat))]


def _evaluate_part(item: tuple[Array, PyTree], call: Call, at_draw: Frozen, part: str) -> PyTree:
    return at_draw(call, *item)[part]


@dataclasses.dataclass(frozen=True, eq=False)
class StoredModel:
    """A posterior's model and arguments. Either may be missing after a pickle or a file."""

    function: Callable[..., Any] | None = None
    inputs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The model's `args`, `kwargs` and `data`, except any that could not be stored."""
    draw: Draw = dataclasses.field(default_factory=dict)
    """The draw at which signatures are computed."""
    reference: _Probe | np.ndarray | None = None
    """The model's trace when it was sampled, or only its signature, or `None` if it has neither."""
    x64: bool = True

    @classmethod
    def of(cls, snapshot: Snapshot, samples: Mapping[str, Any], ok: np.ndarray | None) -> Self:
        call, draw = arguments.thaw(snapshot.call), reference_draw(samples, ok)
        inputs = {name: getattr(call, name) for name in _INPUTS}
        x64 = jax_internals.option("jax_enable_x64")
        return cls(call.model, inputs, draw, _Probe.of(snapshot, draw), x64)

    @property
    def is_complete(self) -> bool:
        return self.function is not None and self.inputs.keys() == set(_INPUTS)

    def signature(self) -> np.ndarray | None:
        """Return the signature of the model as it was sampled."""
        if not isinstance(self.reference, _Probe):
            return self.reference
        with jax.enable_x64(self.x64):
            return self.reference.evaluate("signature", self.draw)  # type: ignore[no-any-return]

    def observed(self) -> dict[str, np.ndarray]:
        """Return each set's observed values. There are none if the model is gone or has changed."""
        with jax.enable_x64(self.x64):
            probe = self.reference if isinstance(self.reference, _Probe) else None
            if not probe and (snapshot := self.snapshot_if_unchanged()):
                probe = _Probe.of(snapshot, self.draw)
            return probe.evaluate("observed", self.draw) if probe else {}

    def snapshot_if_unchanged(self) -> Snapshot | None:
        """Return the model as it is now, or `None` if it is gone or computes something else."""
        if self.function is None or not self.is_complete:
            return None
        now = Snapshot.of(Call(self.function, **self.inputs))
        probe, old = _Probe.of(now, self.draw), self.reference
        if probe and isinstance(old, _Probe) and probe.at_draw.is_same_as(old.at_draw):
            return now
        if (saved := self.signature()) is None:
            return now
        if not probe or (fresh := probe.evaluate("signature", self.draw)).shape != saved.shape:
            return None
        # Another machine may round otherwise.
        tolerance = np.finfo(saved.dtype).eps ** 0.6 * np.nan_to_num(1 + saved[..., 1:], posinf=0)
        return now if np.allclose(fresh, saved, 0, tolerance, equal_nan=True) else None

    def with_function(self, function: Callable[..., Any]) -> Self:
        """Add the model that was given to `load`, after checking that it is the one sampled."""
        for name in self.inputs.keys() - set(_INPUTS):
            raise TypeError(f"{name} is not an argument of the sampling. Pass args or kwargs.")
        if missing := [f"{name}=" for name in ("args", "kwargs") if name not in self.inputs]:
            raise LoadError(f"The file lacks the model's arguments. Pass {' and '.join(missing)}.")
        call = Call.of(function, **self.inputs)
        inputs = {name: getattr(call, name) for name in _INPUTS}
        complete = dataclasses.replace(self, function=function, inputs=inputs)
        with jax.enable_x64(self.x64):
            if complete.snapshot_if_unchanged():
                return complete
        raise LoadError(
            "The model does not compute what was sampled. Pass the same model, with its globals "
            "and arguments as they were. If the posterior is from Fit.sample, leave model out."
        )

    def call_with(self, args: tuple[Any, ...], kwargs: dict[str, Any], sets: int | None) -> Call:
        """Return a call with new arguments. With many `sets`, the first has a row for each."""
        assert self.function is not None
        units.refuse_any(args=args, kwargs=kwargs)
        if sets is None or (args and not jax.tree.leaves(args[0])):
            return Call.of(self.function, args, kwargs)
        data, rows = arguments.as_data(args[0]) if args else (self.inputs["data"], sets)
        if rows != sets:
            raise ValueError(
                f"The model's first argument has {rows} rows. Give it {sets}, one for each "
                "set, or predict from posterior[i]."
            )
        return Call.of(self.function, args[1:], kwargs, data)

    def __getitem__(self, sets: np.ndarray) -> Self:
        def choose(data: PyTree) -> PyTree:
            return jax.tree.map(lambda x: np.asarray(x)[sets], data)

        inputs = {name: choose(x) if name == "data" else x for name, x in self.inputs.items()}
        if isinstance(old := self.reference, _Probe):
            reference = old._replace(call=old.call._replace(data=inputs["data"]))
        else:
            reference = choose(old)
        return dataclasses.replace(self, inputs=inputs, draw=choose(self.draw), reference=reference)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = pickling.try_dumps(self.function), pickling.try_dumps(self.inputs)
        return _unpickle, (*parts, self.draw, self.signature(), self.x64)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _unpickle(function: bytes | None, inputs: bytes | None, *rest: Any) -> StoredModel:
    return StoredModel(pickling.try_loads(function), pickling.try_loads(inputs) or {}, *rest)
