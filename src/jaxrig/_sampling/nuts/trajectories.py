"""Multinomial NUTS (Betancourt 2017, arXiv 1701.02434) as one flat loop of leapfrog steps.

A draw takes these steps:

1. `_start_trajectory` samples a momentum.
2. `_grow_subtree` adds one leaf by a leapfrog step. It picks the subtree's proposal by uniform
   progressive sampling, and checks for a divergence and for a U-turn within the subtree.
3. Once the subtree is as long as the rest of the trajectory, `_merge_subtree` joins the two by
   biased progressive sampling, checks the whole for a U-turn, and picks the end to grow next.

The tree is part of the loop's state, rather than of nested loops. So the gradient is traced once,
and chains in the lanes of one vector never wait for each other's trees. The dynamics are in
whitened coordinates, as offsets from the point at which the trajectory began.

Saved results and checkpoints hold the field names of `State`, `Draw` and their parts: see `stored`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._jaxpr.cost import SELDOM_REPEATS
from jaxrig._sampling.nuts import prng
from jaxrig._sampling.nuts.metric import Metric
from jaxrig._support.type_aliases import Array

T = TypeVar("T")
Potential = Callable[[Array], tuple[Array, Array]]
"""A function from a position to the potential energy (minus the log density) and its gradient."""

_DIVERGENCE_THRESHOLD = 1000  # on the energy error, as in Stan and NumPyro
# The depth limit grows during the early warm-up: until there is a good metric, long trajectories
# teach little more than short ones.
_FIRST_DEPTH, _DRAWS_PER_DEPTH = 4, 10

_dot = functools.partial(lax.dot, precision="highest")  # a GPU would round float32 to 10 bits


class Point(NamedTuple):
    """A position in the model's unconstrained coordinates, with the potential and its gradient."""

    position: Array
    potential: Array
    gradient: Array


class StepSizeTuning(NamedTuple):
    """The state of the step size adaptation, which restarts with each new metric.

    This is Robbins-Monro stochastic approximation with iterate averaging, not Stan's dual
    averaging. After draw n,

        log_step += min(2, 0.9 (1 - target)^(-1/2) n^(-3/4)) (accept_prob - target).
    """

    log_step: Array
    """The logarithm of the step size for the next draw of the warm-up."""
    average: Array
    """The mean of `log_step`, with draw n weighted by n. It gives the step size after warm-up."""
    count: Array
    target: Array
    """The target acceptance probability."""

    def update(self, accept_prob: Array) -> "StepSizeTuning":
        count = self.count + 1
        gain = lax.rsqrt((1 - self.target) * count * lax.sqrt(count))
        log_step = self.log_step + jnp.minimum(2, 0.9 * gain) * (accept_prob - self.target)
        average = self.average + (log_step - self.average) * 2 / (count + 1)
        return StepSizeTuning(log_step, average, count, self.target)


class State(NamedTuple):
    """The state of a chain between two draws. A coordinate whose metric scale is 0 is padding."""

    point: Point
    tuning: StepSizeTuning
    metric: Metric
    time_limits: Array
    """Two integration times. U-turns are ignored before the first, and doubling stops after the
    second."""
    seed: Array


class Schedule(NamedTuple):
    """The draws for one call of `advance`, which are numbered from the start of the warm-up."""

    first: Array
    stop: Array
    warmup: Array
    depths: Array
    """The maximum tree depth during the warm-up, and after it."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sizes:
    """The constants that are compiled into the loop.

    Attributes:
        capacity: the number of rows in the buffer of draws.
        depth: the greater of the schedule's depths.
        is_alone: whether the chain runs alone, so that no other could be kept waiting. Each
            iteration then grows a whole subtree, which saves copying the tree at every leaf.
    """

    capacity: int
    depth: int
    is_alone: bool


class Stats(NamedTuple):
    """The statistics of one draw, named as in NumPyro's `HMCState`."""

    diverging: Array
    accept_prob: Array
    num_steps: Array
    step_size: Array
    energy: Array


class Draw(NamedTuple):
    point: Point
    stats: Stats


class _IntegratorState(NamedTuple):
    """One end of a trajectory, in whitened coordinates. Its momentum points outwards."""

    offset: Array
    momentum: Array
    gradient: Array


class _Proposal(NamedTuple):
    """A leaf that was sampled from a set of leaves, in proportion to exp(-energy)."""

    point: Point
    energy: Array
    weight: Array
    """The total weight of the set, where the initial point weighs 1."""


class _Start(NamedTuple):
    """The values that are fixed throughout one trajectory."""

    position: Array
    energy: Array
    step_size: Array
    min_steps: Array
    max_steps: Array
    key: prng.Key


class _Tree(NamedTuple):
    """A trajectory under construction. A new subtree grows from its `tip`, doubling its length."""

    start: _Start
    tip: _IntegratorState
    tail: _IntegratorState
    proposal: _Proposal
    """The proposal from all leaves before the new subtree."""
    subtree_proposal: _Proposal
    stack: tuple[Array, Array]
    """The `_momentum_sum` and the momentum at the first leaf of each unfinished inner subtree."""
    stack_height: Array
    num_steps: Array
    sum_accept_prob: Array
    diverging: Array
    is_growing: Array
    """Whether the new subtree needs another leaf."""
    has_ended: Array


_Carry = tuple[Array, StepSizeTuning, _Tree, Draw]


def advance(
    state: State, schedule: Schedule, potential: Potential, sizes: Sizes
) -> tuple[StepSizeTuning, Draw]:
    """Take the scheduled draws. Return the new tuning, and a buffer that begins with the draws."""

    def grow(tree: _Tree) -> _Tree:
        return _grow_subtree(tree, state.metric, potential)

    def step(carry: _Carry) -> _Carry:
        number, tuning, tree, draws = carry
        start = functools.partial(
            _start_trajectory, state._replace(tuning=tuning), schedule, number
        )
        tree = _update_if(tree.has_ended, start, tree)
        tree = lax.while_loop(lambda x: x.is_growing, grow, tree) if sizes.is_alone else grow(tree)
        tree = _update_if(~(tree.is_growing | tree.has_ended), _merge_subtree, tree)
        draw, is_tuned = _as_draw(tree), tree.has_ended & (number < schedule.warmup)
        tuning = _update_if(is_tuned, lambda old: old.update(draw.stats.accept_prob), tuning)
        # A row is overwritten until its trajectory ends, which costs less than a branch.
        draws = jax.tree.map(functools.partial(_set_row, number - schedule.first), draws, draw)
        return number + tree.has_ended, tuning, tree, draws

    tree = _ended_tree(state.point, sizes.depth)
    empty = jax.tree.map(lambda x: lax.full((sizes.capacity, *x.shape), 0, x.dtype), _as_draw(tree))
    carry = schedule.first, state.tuning, tree, empty
    _, tuning, _, draws = lax.while_loop(lambda carry: carry[0] < schedule.stop, step, carry)
    return tuning, draws


def _ended_tree(point: Point, depth: int) -> _Tree:
    """Return a finished tree whose proposal is `point`, for the first trajectory to start from."""
    x, zero, word = point.position, np.zeros((), point.position.dtype), np.uint32(0)
    start, end = _Start(x, zero, zero, zero, zero, (word, word)), _IntegratorState(x, x, x)
    proposal, rows = _Proposal(point, zero, zero), lax.full((depth, len(x)), zero)
    counts = np.int32(0), np.int32(0), zero
    return _Tree(
        start, end, end, proposal, proposal, (rows, rows), *counts, np.False_, np.False_, np.True_
    )


def _start_trajectory(state: State, schedule: Schedule, number: Array, tree: _Tree) -> _Tree:
    """Start the trajectory of draw `number` from the last tree's proposal.

    The first subtree needs no random direction, since the momentum's distribution is symmetric.
    """
    point, tuning, is_warmup = tree.proposal.point, state.tuning, number < schedule.warmup
    key, dtype = prng.fold_in((state.seed[0], state.seed[1]), number), point.position.dtype
    # The Box-Muller transform. The counters are negative, since the tree uses all the others.
    counters = -2 * lax.iota(np.int32, len(point.position))
    radius, angle = (prng.uniform(key, counters - k, dtype) for k in (1, 2))
    momentum = lax.sqrt(-2 * lax.log(radius)) * lax.cos(2 * np.pi * angle)
    momentum = momentum * (state.metric.scale[0] != 0)
    energy = point.potential + _dot(momentum, momentum) / 2

    step_size = lax.exp(lax.select(is_warmup, tuning.log_step, tuning.average))
    early = lax.min(schedule.depths[0], _FIRST_DEPTH + lax.div(number, np.int32(_DRAWS_PER_DEPTH)))
    max_leaves = 1 << lax.select(is_warmup, early, schedule.depths[1])
    min_steps, max_steps = state.time_limits[0] / step_size, state.time_limits[1] / step_size
    max_steps = lax.min(max_leaves.astype(dtype) - 1, max_steps)

    offset = lax.full_like(momentum, 0)
    tip = _IntegratorState(offset, momentum, _whiten_gradient(state.metric, point.gradient))
    zero, one = np.zeros((), dtype), np.ones((), dtype)
    return tree._replace(
        start=_Start(point.position, energy, step_size, min_steps, max_steps, key),
        tip=tip,
        tail=tip._replace(momentum=-momentum),
        proposal=_Proposal(point, energy, one),
        subtree_proposal=tree.subtree_proposal._replace(weight=zero),
        stack_height=np.int32(0),
        num_steps=np.int32(0),
        sum_accept_prob=zero,
        is_growing=np.True_,
    )


def _grow_subtree(tree: _Tree, metric: Metric, potential: Potential) -> _Tree:
    """Take one leapfrog step from the tip. A divergence or an inner U-turn ends the trajectory."""
    start, half_step = tree.start, tree.start.step_size / 2
    momentum = tree.tip.momentum - half_step * tree.tip.gradient
    offset = tree.tip.offset + start.step_size * momentum
    position = start.position + _unwhiten_offset(metric, offset)
    point = Point(position, *potential(position))
    gradient = _whiten_gradient(metric, point.gradient)
    tip = _IntegratorState(offset, momentum - half_step * gradient, gradient)

    energy = point.potential + _dot(tip.momentum, tip.momentum) / 2
    diverging = ~(lax.is_finite(energy) & (energy - start.energy <= _DIVERGENCE_THRESHOLD))
    # Only a chain that is still far from the posterior loses so much energy that this clips.
    max_log_weight = np.log(np.finfo(energy.dtype).max) * 0.75
    weight = jnp.where(diverging, 0, lax.exp(lax.min(start.energy - energy, max_log_weight)))
    total = tree.subtree_proposal.weight + weight
    is_accepted = prng.uniform(start.key, 3 * tree.num_steps, total.dtype) * total <= weight
    proposed = _select(is_accepted, (point, energy), tree.subtree_proposal[:2])

    leaf = _momentum_sum(tip, start.step_size), tip.momentum
    is_turning, stack_height = _is_subtree_turning(tree, leaf)
    num_steps, has_ended = tree.num_steps + 1, diverging | is_turning
    return tree._replace(
        tip=tip,
        subtree_proposal=_Proposal(*proposed, total),
        stack=jax.tree.map(functools.partial(_set_row, tree.stack_height), tree.stack, leaf),
        stack_height=stack_height,
        num_steps=num_steps,
        sum_accept_prob=tree.sum_accept_prob + jnp.minimum(weight, 1),
        diverging=diverging,
        # The subtree is complete when the trajectory has 2^k leaves, and so 2^k - 1 steps.
        is_growing=~has_ended & (num_steps & (num_steps + 1) != 0),
        has_ended=has_ended,
    )


def _is_subtree_turning(tree: _Tree, leaf: tuple[Array, Array]) -> tuple[Array, Array]:
    """Check each inner subtree that a leaf completes for a U-turn. Also return the stack's height.

    This is the iterative form of NUTS's recursion. A leaf completes one inner subtree for each
    trailing 1 in the binary form of its index in the new subtree.
    """

    def check(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        half_length, height, is_turning = carry
        first_sum, first_momentum = (_get_row(height - 1, rows) for rows in tree.stack)
        is_long_enough = 2 * half_length - 1 >= tree.start.min_steps
        return (
            2 * half_length,
            height - 1,
            is_turning | (is_long_enough & _is_turning(first_sum, first_momentum, *leaf)),
        )

    # `count` is the leaf's index plus the subtree's length, so its leading 1 must not be read.
    count, carry = tree.num_steps + 1, (np.int32(1), tree.stack_height, np.False_)
    with jax.named_scope(SELDOM_REPEATS):
        _, height, is_turning = lax.while_loop(
            lambda x: (count & x[0] != 0) & (count >= 2 * x[0]), check, carry
        )
    return is_turning, height + 1


def _merge_subtree(tree: _Tree) -> _Tree:
    """Join the complete subtree to the trajectory, and pick at random the end that grows next.

    The subtree's proposal is accepted with probability min(1, its weight / the old weight).
    """
    start, old, new = tree.start, tree.proposal, tree.subtree_proposal
    counters = (3 * tree.num_steps + k for k in (1, 2))
    u_accept, u_direction = (prng.uniform(start.key, x, old.weight.dtype) for x in counters)
    proposal = _select(u_accept * old.weight <= new.weight, new, old)
    tail_sum, tip_sum = (_momentum_sum(end, start.step_size) for end in (tree.tail, tree.tip))
    is_turning = _is_turning(tail_sum, -tree.tail.momentum, tip_sum, tree.tip.momentum)
    is_turning &= tree.num_steps >= start.min_steps
    tip, tail = _select(u_direction <= 0.5, (tree.tip, tree.tail), (tree.tail, tree.tip))
    return tree._replace(
        tip=tip,
        tail=tail,
        proposal=proposal._replace(weight=old.weight + new.weight),
        subtree_proposal=new._replace(weight=np.zeros((), proposal.weight.dtype)),
        stack_height=np.int32(0),
        is_growing=np.True_,
        has_ended=is_turning | (tree.num_steps >= start.max_steps),
    )


def _momentum_sum(leaf: _IntegratorState, step_size: Array) -> Array:
    """Return the step size times the trapezoid sum of the momenta up to a leaf, plus a constant.

    The leapfrog equations give this in closed form, so the loop keeps no running sums.
    """
    return leaf.offset - step_size * step_size / 4 * leaf.gradient


def _is_turning(
    first_sum: Array, first_momentum: Array, last_sum: Array, last_momentum: Array
) -> Array:
    """Apply the generalised U-turn criterion to the leaves from a first one to a last one."""
    span = last_sum - first_sum
    return (_dot(span, first_momentum) <= 0) | (_dot(span, last_momentum) <= 0)


def _as_draw(tree: _Tree) -> Draw:
    steps = lax.max(tree.num_steps, np.int32(1))
    accept_prob = tree.sum_accept_prob / steps.astype(tree.sum_accept_prob.dtype)
    stats = tree.diverging, accept_prob, tree.num_steps, tree.start.step_size, tree.proposal.energy
    return Draw(tree.proposal.point, Stats(*stats))


def _unwhiten_offset(metric: Metric, offset: Array) -> Array:
    """Map an offset from whitened coordinates to the model's.

    With a dense metric, the whitened coordinates lie along its directions. That saves a product,
    and a standard normal momentum is the same in any orthonormal basis.
    """
    if metric.is_dense:
        return metric.scale[0] * _dot(metric.directions, metric.stretch[0] * offset)
    return metric.scale[0] * _apply_low_rank(metric, offset)


def _whiten_gradient(metric: Metric, gradient: Array) -> Array:
    """Map a gradient to whitened coordinates, by the transpose of `_unwhiten_offset`."""
    if metric.is_dense:
        return metric.stretch[0] * _dot(metric.scale[0] * gradient, metric.directions)
    return _apply_low_rank(metric, metric.scale[0] * gradient)


def _apply_low_rank(metric: Metric, vector: Array) -> Array:
    """Compute `metric.stretched(vector)`, but skip the products if the metric is diagonal."""

    def stretch(x: Array) -> Array:
        return x + _dot(metric.directions, _dot(x, metric.directions) * (metric.stretch[0] - 1))

    return _update_if(jnp.any(metric.stretch != 1), stretch, vector)


def _update_if(condition: Array, update: Callable[[T], T], state: T) -> T:
    return lax.cond(condition, update, lambda same: same, state)  # type: ignore[no-any-return]


def _select(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(functools.partial(lax.select, condition), if_true, if_false)  # type: ignore[no-any-return]


def _get_row(row: Array, rows: Array) -> Array:
    # With a signed index, JAX would trace a test for a negative one.
    return lax.dynamic_index_in_dim(rows, row.astype(np.uint32), 0, keepdims=False)


def _set_row(row: Array, rows: Array, x: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, x, row.astype(np.uint32), 0)
