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
from jaxrig._sampling import arguments, models
from jaxrig._sampling.arguments import Call
from jaxrig._sampling.models import Shape, Snapshot
from jaxrig._sampling.nuts.trajectories import Potential
from jaxrig._support.type_aliases import Array, PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Coordinates:
    """The layout of the vector: the sampled sites lie end to end, in the order of their names."""

    shapes: tuple[tuple[str, Shape], ...]
    """The name and the unconstrained shape of each site."""
    is_plain: bool
    """Whether the model can be traced as it is, without NumPyro's `initialize_model`."""
    is_forward: bool
    """Whether to differentiate in forward mode."""

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def unravel(self, position: Array) -> dict[str, Array]:
        """Split the last axis of a position into the unconstrained values of the sites."""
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
    """A model's potential energy, its gradient and its sites' values, from a single trace."""

    model: Frozen
    """The function `(position, set index, arrays) -> (potential, gradient, sites)`."""
    arrays: list[Array]
    """The numeric leaves of the model's arguments."""
    coordinates: Coordinates

    @classmethod
    def of(cls, snapshot: Snapshot, *, is_forward: bool) -> Self:
        shapes, index = snapshot.sites.unconstrained, np.uint32(0)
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
        """Return the arguments of `program` that all positions of a data set share."""
        return [*self.model.captured, _index(data_set), *self.arrays]

    def potential(self, data_set: Array | None) -> Potential:
        """Return the potential energy function of one data set."""
        if self.model.computation.live:  # so that a debugger stops in the model
            return lambda position: self.model(position, _index(data_set), self.arrays)[:2]
        body, consts = self.program.body, self.program.body_consts(self.broadcast_args(data_set))
        return lambda position: jax.core.eval_jaxpr(body, (), position, *consts)  # type: ignore[return-value]

    def site_values(self, names: tuple[str, ...]) -> Frozen:
        """Return a function with the arguments of `model` that computes only these sites."""
        computation = self.model.computation
        if names not in computation.derived:
            computation.derived[names] = computation.part(
                lambda found: {k: found[2][k] for k in names}
            )
        return Frozen(self.model.captured, computation.derived[names])


class _WithDefaultKey(Messenger):  # type: ignore[misc]
    """A handler that fixes `numpyro.prng_key` for a `param` or a module, as NumPyro's NUTS does."""

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "prng_key" and message["value"] is None:
            message["value"] = jax.random.key(0)


def _index(data_set: Array | None) -> Array:
    return np.uint32(0) if data_set is None else data_set


def _evaluate(position: Array, index: Array, given: Call, coordinates: Coordinates) -> PyTree:
    """Return the potential, its gradient and the sites' values at a position."""
    with models.handler_lock:
        call = arguments.thaw(given).for_set(index)
        evaluate = (
            functools.partial(_potential_and_sites, call)
            if coordinates.is_plain
            else _prepare_with_numpyro(call)
        )

        def potential(position: Array) -> tuple[Array, tuple[Array, PyTree]]:
            energy, sites = evaluate(coordinates.unravel(position))
            energy = jnp.asarray(energy, position.dtype)
            return energy, (energy, sites)

        differentiate = jax.jacfwd if coordinates.is_forward else jax.grad
        gradient, (energy, sites) = differentiate(potential, has_aux=True)(position)
        return energy, gradient, sites


def _potential_and_sites(call: Call, values: dict[str, Array]) -> tuple[Array, PyTree]:
    """Return the potential and the sites' values, from one run of the model."""
    recorder = handlers.trace(_WithDefaultKey(call.model))
    energy = potential_energy(recorder, call.args, call.kwargs, values)
    sites = recorder.trace.items()
    return energy, {k: x["value"] for k, x in sites if k in values or x["type"] == "deterministic"}


def _prepare_with_numpyro(call: Call) -> Any:
    """Return the equivalent of `_potential_and_sites`, with discrete sites summed out."""
    _, potential, constrain, _ = _initialize_model(call)
    return lambda values: (potential(values), constrain(values))


def _any_position(index: Array, given: Call) -> dict[str, Array]:
    """Return some unconstrained values, from which to learn the shapes of the sampled sites."""
    with models.handler_lock:
        return _initialize_model(arguments.thaw(given).for_set(index)).param_info.z  # type: ignore[no-any-return]


def _initialize_model(call: Call) -> Any:
    given = {"model_args": call.args, "model_kwargs": call.kwargs}
    return initialize_model(jax.random.key(0), call.model, **given, validate_grad=False)
