"""NumPyro's NUTS in whitened coordinates, with the step size adapted as it goes.

The metric changes only between segments, where `Warmup` replaces it. So no chain carries a window
of draws in its state, and no linear algebra is compiled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import NUTS, hmc_util, init_to_uniform
from numpyro.infer.util import initialize_model

from jaxrig._parallel.inputs import Array, PyTree
from jaxrig._sampling import metric as metrics
from jaxrig._sampling import splitmix, starts
from jaxrig._sampling.metric import Metric

# NUTS's options that mean the same here. With any other, a kernel keeps NumPyro's warm-up.
_HONOURED = (
    "_model",
    "_step_size",
    "_target_accept_prob",
    "_max_tree_depth",
    "_init_strategy",
    "_forward_mode_differentiation",
)

# Until there is a metric, long trajectories teach little more than short ones.
_FIRST_DEPTH, _STEPS_PER_DEPTH = 4, 10


class Tuning(NamedTuple):
    """Robbins-Monro on the logarithm of the step size, which starts anew with each metric."""

    log_step: Array
    average: Array
    count: Array
    target: Array

    def after(self, accept_prob: Array) -> "Tuning":
        count = self.count + 1
        gain = jnp.minimum(2, 0.9 * lax.rsqrt(1 - self.target) * count**-0.75)
        log_step = self.log_step + gain * (accept_prob - self.target)
        average = self.average + (log_step - self.average) * 2 / (count + 1)
        return Tuning(log_step, average, count, self.target)


class State(NamedTuple):
    """The fields up to `step_size` are named as in NumPyro's `HMCState`."""

    i: Array
    z: PyTree
    z_grad: Array
    """In the whitened coordinates."""
    potential_energy: Array
    energy: Array
    num_steps: Array
    accept_prob: Array
    diverging: Array
    step_size: Array
    seed: Array
    tuning: Tuning
    metric: Metric
    reach: Array
    """The integration time after which a trajectory is not doubled."""


def suits(kernel: Any) -> bool:
    """Whether it is NUTS with no opinion of its own on the mass matrix or the warm-up."""
    if type(kernel) is not NUTS or kernel.model is None:
        return False
    defaults = vars(NUTS(kernel.model))
    return all(x is defaults.get(name) for name, x in vars(kernel).items() if name not in _HONOURED)


class WhitenedNuts:
    """It has the interface of a NumPyro kernel, and takes its options from one that `suits`."""

    sample_field = "z"
    is_ensemble_kernel = False

    def __init__(self, options: NUTS, warmup: int) -> None:
        self._options, self._warmup = options, warmup

    def prepare(self, key: Array, args: Any, kwargs: Any, *, needs_start: bool = False) -> Any:
        """Build the model's functions, and return NumPyro's choice of a start."""
        start, self._potential, self._constrain, _ = initialize_model(
            key,
            self._options.model,
            init_strategy=self._options._init_strategy,
            model_args=args,
            model_kwargs=kwargs,
            forward_mode_differentiation=self._options._forward_mode_differentiation,
            validate_grad=needs_start,
        )
        return start

    def init(self, key: Array, _: int, z: PyTree, args: Any, kwargs: Any) -> State:
        is_random = z is None and self._options._init_strategy is init_to_uniform
        start = self.prepare(key, args, kwargs, needs_start=z is None and not is_random)
        position, unravel = ravel_pytree(start.z if z is None else z)
        begin, _ = self._integrator(lambda x: self._potential(unravel(x)))
        chain_key, start_key = jax.random.split(splitmix.as_key(splitmix.seed_from(key)))
        if is_random:
            point = starts.at_random(lambda x: begin(x, None), start_key, position)
        else:
            point = begin(position, None)

        def real(x: Any) -> Array:
            return jnp.asarray(x, position.dtype)

        # The same for all coordinates, or those that feel little force would run off into a corner.
        scale = metrics.cautious_scale(point.z_grad).min(initial=1)
        size, rank = len(position), metrics.rank(len(position))
        log_step = jnp.log(real(self._options._step_size))
        return State(
            i=jnp.zeros((), int),
            z=unravel(point.z),
            z_grad=scale * point.z_grad,
            potential_energy=point.potential_energy,
            energy=point.potential_energy,
            num_steps=jnp.zeros((), int),
            accept_prob=jnp.zeros(()),
            diverging=jnp.array(False),
            step_size=real(0),
            seed=jax.random.key_data(chain_key),
            tuning=Tuning(log_step, log_step, real(0), real(self._options._target_accept_prob)),
            metric=Metric(
                jnp.full((1, size), scale),
                jnp.zeros((size, rank), scale.dtype),
                jnp.ones((1, rank), scale.dtype),
            ),
            reach=real(jnp.inf),
        )

    def sample(self, state: State, args: Any, kwargs: Any) -> State:
        key, momentum_key, tree_key = jax.random.split(splitmix.as_key(state.seed), 3)
        (origin, unravel), tuning = ravel_pytree(state.z), state.tuning
        is_warming = state.i < self._warmup
        step_size = jnp.exp(jnp.where(is_warming, tuning.log_step, tuning.average))

        def position(whitened: Array) -> PyTree:
            return unravel(origin + _apply(state.metric, whitened))

        momentum = jax.random.normal(momentum_key, origin.shape, origin.dtype)
        tree = hmc_util.build_tree(
            self._integrator(lambda x: self._potential(position(x)))[1],
            hmc_util.euclidean_kinetic_energy,
            (jnp.zeros_like(origin), momentum, state.potential_energy, state.z_grad),
            jnp.ones_like(origin),
            step_size,
            tree_key,
            max_tree_depth=self._depths(state, step_size),
        )
        accept_prob = tree.sum_accept_probs / tree.num_proposals
        tuned = tuning.after(accept_prob.astype(origin.dtype))
        return state._replace(
            i=state.i + 1,
            z=position(tree.z_proposal),
            z_grad=tree.z_proposal_grad,
            potential_energy=tree.z_proposal_pe,
            energy=tree.z_proposal_energy,
            num_steps=tree.num_proposals,
            accept_prob=accept_prob,
            diverging=tree.diverging,
            step_size=step_size,
            seed=jax.random.key_data(key),
            tuning=tuned._replace(average=jnp.where(is_warming, tuned.average, tuning.average)),
        )

    def postprocess_fn(self, args: Any, kwargs: Any) -> Callable[[PyTree], PyTree]:
        return self._constrain  # type: ignore[no-any-return]

    def _integrator(self, potential: Callable[[Array], Array]) -> tuple[Any, Any]:
        is_forward = self._options._forward_mode_differentiation
        return hmc_util.velocity_verlet(potential, hmc_util.euclidean_kinetic_energy, is_forward)  # type: ignore[no-any-return]

    def _depths(self, state: State, step_size: Array) -> tuple[Array, int]:
        """The greatest depth of this tree, and of any."""
        given = self._options._max_tree_depth
        warming, drawing = given if isinstance(given, tuple) else (given, given)
        early = jnp.minimum(warming, _FIRST_DEPTH + state.i // _STEPS_PER_DEPTH)
        depth = jnp.where(state.i < self._warmup, early, drawing)
        return jnp.minimum(depth, jnp.log2(state.reach / step_size + 1)), max(warming, drawing)


def _apply(metric: Metric, whitened: Array) -> Array:
    """`Metric.stretched` and the scale, as products with a vector, which XLA does much faster."""
    dot = functools.partial(jnp.dot, precision="highest")  # a GPU would round float32 to 10 bits

    def stretched() -> Array:
        along = dot(whitened, metric.directions)
        return whitened + dot(metric.directions, along * (metric.stretch[0] - 1))

    if metric.stretch.size == whitened.size:
        return metric.scale[0] * stretched()
    return metric.scale[0] * lax.cond(jnp.all(metric.stretch == 1), lambda: whitened, stretched)
