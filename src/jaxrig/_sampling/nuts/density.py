"""A model as NUTS sees it: a potential energy of one vector of unconstrained values."""

import dataclasses
import functools
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import initialize_model, potential_energy
from numpyro.primitives import Messenger

from jaxrig._compile.program import Program
from jaxrig._parallel import frozen, traces
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling import arguments, models
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Shape, Snapshot
from jaxrig._sampling.nuts.trajectories import Potential


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Coordinates:
    """The sampled sites lie end to end in the vector, in the order of their names."""

    shapes: tuple[tuple[str, Shape], ...]
    is_plain: bool
    """Whether the model can be traced as it is. If not, NumPyro prepares it, or says why not."""
    is_forward: bool
    """Whether to differentiate in forward mode."""

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def unravel(self, position: Array) -> dict[str, Array]:
        """Leading axes are kept."""
        ends = [0, *itertools.accumulate(math.prod(shape) for _, shape in self.shapes)]
        return {
            name: position[..., start:stop].reshape((*position.shape[:-1], *shape))
            for (name, shape), start, stop in zip(self.shapes, ends, ends[1:], strict=False)
        }


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["model", "arrays"], meta_fields=["coordinates"]
)
@dataclasses.dataclass(frozen=True)
class Density:
    model: Frozen
    """From a position, a set's number and `arrays` to the potential, its gradient and the sites."""
    arrays: list[Array]
    coordinates: Coordinates

    @classmethod
    def of(cls, snapshot: Snapshot, *, is_forward: bool) -> Self:
        shapes, index = snapshot.unconstrained, np.uint32(0)
        with traces.nested(True):
            if not (is_plain := shapes is not None):
                types = frozen.freeze(_any_position, index, snapshot.call).result_types
                shapes = tuple((name, types[name].shape) for name in sorted(types))
            if not (coordinates := Coordinates(shapes, is_plain, is_forward)).size:
                raise ValueError(models.NO_SITES)
            position = jax.ShapeDtypeStruct((coordinates.size,), jnp.result_type(float))
            model = frozen.freeze(_evaluate, position, index, snapshot.call, coordinates)
        return cls(model, frozen.numeric_leaves(snapshot.call), coordinates)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.model.result_types[0].dtype  # type: ignore[no-any-return]

    @property
    def site_types(self) -> dict[str, PyTree]:
        return self.model.result_types[2]  # type: ignore[no-any-return]

    @property
    def program(self) -> Program:
        """The potential and its gradient, with the work on the data alone as the prologue."""
        computation = self.model.computation
        if "potential" not in computation.derived:
            jaxpr = computation.jaxpr.replace(outvars=computation.jaxpr.outvars[:2])
            computation.derived["potential"] = Program.from_jaxpr(
                jaxpr, len(self.model.captured), 1
            )
        return computation.derived["potential"]  # type: ignore[no-any-return]

    def broadcast_args(self, data_set: Array | None) -> list[Array]:
        """Those of `program`."""
        return [*self.model.captured, _index(data_set), *self.arrays]

    def potential(self, data_set: Array | None) -> Potential:
        if self.model.computation.live:  # so that a debugger stops in the model
            return lambda position: self.model(position, _index(data_set), self.arrays)[:2]
        body, consts = self.program.body, self.program.body_consts(self.broadcast_args(data_set))
        return lambda position: jax.core.eval_jaxpr(body, (), position, *consts)  # type: ignore[return-value]

    def sites(self, names: tuple[str, ...]) -> Frozen:
        """Takes what `model` does, and computes only the values of these sites."""
        computation = self.model.computation
        if names not in computation.derived:
            computation.derived[names] = computation.part(
                lambda found: {k: found[2][k] for k in names}
            )
        return Frozen(self.model.captured, computation.derived[names])


class _WithDefaultKey(Messenger):  # type: ignore[misc]
    """Gives `numpyro.prng_key` a fixed key, as NumPyro's NUTS does, for a `param` or a module."""

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "prng_key" and message["value"] is None:
            message["value"] = jax.random.key(0)


def _index(data_set: Array | None) -> Array:
    return np.uint32(0) if data_set is None else data_set


def _evaluate(position: Array, index: Array, given: Call, coordinates: Coordinates) -> PyTree:
    with models.tracing:
        call = arguments.thaw(given).of_set(index)
        of_sites = functools.partial(_plainly, call) if coordinates.is_plain else _prepared(call)

        def potential(position: Array) -> tuple[Array, tuple[Array, PyTree]]:
            energy, sites = of_sites(coordinates.unravel(position))
            energy = jnp.asarray(energy, position.dtype)
            return energy, (energy, sites)

        differentiate = jax.jacfwd if coordinates.is_forward else jax.grad
        gradient, (energy, sites) = differentiate(potential, has_aux=True)(position)
        return energy, gradient, sites


def _plainly(call: Call, values: dict[str, Array]) -> tuple[Array, PyTree]:
    """One run of the model gives both its potential and its sites' values."""
    recorder = handlers.trace(_WithDefaultKey(call.model))
    energy = potential_energy(recorder, call.args, call.kwargs, values)
    sites = recorder.trace.items()
    return energy, {k: x["value"] for k, x in sites if k in values or x["type"] == "deterministic"}


def _prepared(call: Call) -> Any:
    """As `_plainly`, with discrete sites summed out."""
    _, potential, constrain, _ = _initialise(call)
    return lambda values: (potential(values), constrain(values))


def _any_position(index: Array, given: Call) -> dict[str, Array]:
    with models.tracing:
        return _initialise(arguments.thaw(given).of_set(index)).param_info.z  # type: ignore[no-any-return]


def _initialise(call: Call) -> Any:
    given = {"model_args": call.args, "model_kwargs": call.kwargs}
    return initialize_model(jax.random.key(0), call.model, **given, validate_grad=False)
