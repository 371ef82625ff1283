"""Multinomial NUTS (Betancourt 2017, arXiv 1701.02434) as one loop of leapfrog steps.

The tree's state is part of the loop's. So the gradient is traced once, and chains that share a
vector's lanes never wait for each other's trees. The dynamics are in whitened coordinates, as
offsets from the point at which the trajectory began.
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
from jaxrig._parallel.inputs import Array
from jaxrig._sampling.nuts import hashing
from jaxrig._sampling.nuts.metric import Metric

T = TypeVar("T")
Potential = Callable[[Array], tuple[Array, Array]]
"""From a position to the potential energy, which is minus the log density, and its gradient."""

_DIVERGENCE = 1000  # in energy, as in Stan and NumPyro
# Until there is a metric, long trajectories teach little more than short ones.
_FIRST_DEPTH, _DRAWS_PER_DEPTH = 4, 10

_dot = functools.partial(lax.dot, precision="highest")  # a GPU would round float32 to 10 bits


class Point(NamedTuple):
    """In the model's unconstrained coordinates."""

    position: Array
    potential: Array
    gradient: Array


class Tuning(NamedTuple):
    """Robbins-Monro on the logarithm of the step size, which starts anew with each metric."""

    log_step: Array
    average: Array
    count: Array
    target: Array

    def after(self, accept_prob: Array) -> "Tuning":
        count = self.count + 1
        gain = lax.rsqrt((1 - self.target) * count * lax.sqrt(count))
        log_step = self.log_step + jnp.minimum(2, 0.9 * gain) * (accept_prob - self.target)
        average = self.average + (log_step - self.average) * 2 / (count + 1)
        return Tuning(log_step, average, count, self.target)


class State(NamedTuple):
    """All that a chain needs to go on. A coordinate whose scale is 0 is padding."""

    point: Point
    tuning: Tuning
    metric: Metric
    reach: Array
    """The integration times before which no U-turn counts, and after which no tree is doubled."""
    seed: Array


class Schedule(NamedTuple):
    """Draws are numbered from the start of the warm-up."""

    first: Array
    stop: Array
    warmup: Array
    depths: Array
    """The greatest depth of a tree in the warm-up, and after it."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sizes:
    """What is compiled into the loop.

    Attributes:
        room: the rows for draws.
        depth: the greater of the schedule's depths.
        is_alone: whether no other chain could be kept waiting. Each step of the loop then grows a
            whole subtree, which saves copying the rest of the tree at every leaf.
    """

    room: int
    depth: int
    is_alone: bool


class Stats(NamedTuple):
    """Named as in NumPyro's `HMCState`."""

    diverging: Array
    accept_prob: Array
    num_steps: Array
    step_size: Array
    energy: Array


class Draw(NamedTuple):
    point: Point
    stats: Stats


class _End(NamedTuple):
    """One end of a trajectory, in whitened coordinates. Its momentum points outwards."""

    offset: Array
    momentum: Array
    gradient: Array


class _Choice(NamedTuple):
    """One of some leaves, drawn by their weights, and the sum of those."""

    point: Point
    energy: Array
    weight: Array


class _Start(NamedTuple):
    """What is fixed throughout a trajectory."""

    position: Array
    energy: Array
    step_size: Array
    least_steps: Array
    most_steps: Array
    key: hashing.Key


class _Tree(NamedTuple):
    """Its tip grows by a subtree that is as long as all before it."""

    start: _Start
    tip: _End
    tail: _End
    chosen: _Choice
    """Among the leaves before the subtree."""
    candidate: _Choice
    """Among those of the subtree."""
    firsts: tuple[Array, Array]
    """A stack of the first leaves of its unfinished parts: each one's `_place` and momentum."""
    height: Array
    num_steps: Array
    acceptance: Array
    diverging: Array
    is_growing: Array
    """Whether the subtree takes another leaf."""
    has_ended: Array


def advance(
    state: State, schedule: Schedule, potential: Potential, sizes: Sizes
) -> tuple[Tuning, Draw]:
    """Take the scheduled draws. Returns the tuning after them, and rows that begin with them."""

    def grow(tree: _Tree) -> _Tree:
        return _grow(tree, state.metric, potential)

    def step(carry: tuple[Array, Tuning, _Tree, Draw]) -> tuple[Array, Tuning, _Tree, Draw]:
        number, tuning, tree, draws = carry
        begin = functools.partial(_begin, state._replace(tuning=tuning), schedule, number)
        tree = _when(tree.has_ended, begin, tree)
        tree = lax.while_loop(lambda x: x.is_growing, grow, tree) if sizes.is_alone else grow(tree)
        tree = _when(~(tree.is_growing | tree.has_ended), _merge, tree)
        draw, is_tuned = _as_draw(tree), tree.has_ended & (number < schedule.warmup)
        tuning = _when(is_tuned, lambda old: old.after(draw.stats.accept_prob), tuning)
        # A row is written over until its trajectory ends, which costs less than a branch.
        draws = jax.tree.map(functools.partial(_put, number - schedule.first), draws, draw)
        return number + tree.has_ended, tuning, tree, draws

    tree = _ended_at(state.point, sizes.depth)
    empty = jax.tree.map(lambda x: lax.full((sizes.room, *x.shape), 0, x.dtype), _as_draw(tree))
    carry = schedule.first, state.tuning, tree, empty
    _, tuning, _, draws = lax.while_loop(lambda carry: carry[0] < schedule.stop, step, carry)
    return tuning, draws


def _when(condition: Array, change: Callable[[T], T], state: T) -> T:
    return lax.cond(condition, change, lambda same: same, state)  # type: ignore[no-any-return]


def _choose(condition: Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(functools.partial(lax.select, condition), if_true, if_false)  # type: ignore[no-any-return]


def _ended_at(point: Point, depth: int) -> _Tree:
    """The state from which the next step begins a trajectory at this point."""
    x, zero, word = point.position, np.zeros((), point.position.dtype), np.uint32(0)
    start, end = _Start(x, zero, zero, zero, zero, (word, word)), _End(x, x, x)
    choice, stack = _Choice(point, zero, zero), lax.full((depth, len(x)), zero)
    counts = np.int32(0), np.int32(0), zero
    return _Tree(
        start, end, end, choice, choice, (stack, stack), *counts, np.False_, np.False_, np.True_
    )


def _begin(state: State, schedule: Schedule, number: Array, tree: _Tree) -> _Tree:
    """A trajectory from the last draw. Its first direction is as random as its momentum."""
    point, tuning, is_warming = tree.chosen.point, state.tuning, number < schedule.warmup
    key, dtype = hashing.fold_in((state.seed[0], state.seed[1]), number), point.position.dtype
    # Box and Muller's normals. Negative counters keep them apart from the leaves' coins.
    counters = -2 * lax.iota(np.int32, len(point.position))
    radius, angle = (hashing.uniform(key, counters - k, dtype) for k in (1, 2))
    momentum = lax.sqrt(-2 * lax.log(radius)) * lax.cos(2 * np.pi * angle)
    momentum = momentum * (state.metric.scale[0] != 0)
    energy = point.potential + _dot(momentum, momentum) / 2

    step_size = lax.exp(lax.select(is_warming, tuning.log_step, tuning.average))
    early = lax.min(schedule.depths[0], _FIRST_DEPTH + lax.div(number, np.int32(_DRAWS_PER_DEPTH)))
    leaves = 1 << lax.select(is_warming, early, schedule.depths[1])
    least_steps, most_steps = state.reach[0] / step_size, state.reach[1] / step_size
    most_steps = lax.min(leaves.astype(dtype) - 1, most_steps)

    tip = _End(lax.full_like(momentum, 0), momentum, _whiten(state.metric, point.gradient))
    zero, one = np.zeros((), dtype), np.ones((), dtype)
    return tree._replace(
        start=_Start(point.position, energy, step_size, least_steps, most_steps, key),
        tip=tip,
        tail=tip._replace(momentum=-momentum),
        chosen=_Choice(point, energy, one),
        candidate=tree.candidate._replace(weight=zero),
        height=np.int32(0),
        num_steps=np.int32(0),
        acceptance=zero,
        is_growing=np.True_,
    )


def _grow(tree: _Tree, metric: Metric, potential: Potential) -> _Tree:
    """One leapfrog step from the tip. The tree ends if that diverges or its subtree turns."""
    start, half = tree.start, tree.start.step_size / 2
    momentum = tree.tip.momentum - half * tree.tip.gradient
    offset = tree.tip.offset + start.step_size * momentum
    position = start.position + _unwhiten(metric, offset)
    point = Point(position, *potential(position))
    gradient = _whiten(metric, point.gradient)
    tip = _End(offset, momentum - half * gradient, gradient)

    energy = point.potential + _dot(tip.momentum, tip.momentum) / 2
    diverging = ~(lax.is_finite(energy) & (energy - start.energy <= _DIVERGENCE))
    # Only a chain that is still far from the posterior loses so much energy that this clips.
    most = np.log(np.finfo(energy.dtype).max) * 0.75
    weight = jnp.where(diverging, 0, lax.exp(lax.min(start.energy - energy, most)))
    total = tree.candidate.weight + weight
    is_taken = hashing.uniform(start.key, 3 * tree.num_steps, total.dtype) * total <= weight
    candidate = _choose(is_taken, (point, energy), tree.candidate[:2])

    leaf = _place(tip, start.step_size), tip.momentum
    has_turned, height = _check_parts(tree, leaf)
    num_steps, has_ended = tree.num_steps + 1, diverging | has_turned
    return tree._replace(
        tip=tip,
        candidate=_Choice(*candidate, total),
        firsts=jax.tree.map(functools.partial(_put, tree.height), tree.firsts, leaf),
        height=height,
        num_steps=num_steps,
        acceptance=tree.acceptance + jnp.minimum(weight, 1),
        diverging=diverging,
        is_growing=~has_ended & (num_steps & (num_steps + 1) != 0),  # until the leaves double
        has_ended=has_ended,
    )


def _check_parts(tree: _Tree, leaf: tuple[Array, Array]) -> tuple[Array, Array]:
    """Whether any part of the subtree that this leaf completes has turned, and the next height.

    It completes one for each 1 with which its number in the subtree ends, in binary.
    """

    def check(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length, height, has_turned = carry
        place, momentum = (_row(height - 1, rows) for rows in tree.firsts)
        counts = 2 * length - 1 >= tree.start.least_steps
        return 2 * length, height - 1, has_turned | (counts & _has_turned(place, momentum, *leaf))

    # `count` is that number plus the subtree's length, whose binary digit must not be read.
    count, carry = tree.num_steps + 1, (np.int32(1), tree.height, np.False_)
    with jax.named_scope(SELDOM_REPEATS):
        _, height, has_turned = lax.while_loop(
            lambda x: (count & x[0] != 0) & (count >= 2 * x[0]), check, carry
        )
    return has_turned, height + 1


def _merge(tree: _Tree) -> _Tree:
    """Join a whole subtree to the rest, in favour of its candidate, and choose an end to grow."""
    start, chosen, candidate = tree.start, tree.chosen, tree.candidate
    coins = (3 * tree.num_steps + k for k in (1, 2))
    pick, turn = (hashing.uniform(start.key, coin, chosen.weight.dtype) for coin in coins)
    chosen = _choose(pick * chosen.weight <= candidate.weight, candidate, chosen)
    back, front = (_place(end, start.step_size) for end in (tree.tail, tree.tip))
    has_turned = _has_turned(back, -tree.tail.momentum, front, tree.tip.momentum)
    has_turned &= tree.num_steps >= start.least_steps
    tip, tail = _choose(turn <= 0.5, (tree.tip, tree.tail), (tree.tail, tree.tip))
    return tree._replace(
        tip=tip,
        tail=tail,
        chosen=chosen._replace(weight=tree.chosen.weight + candidate.weight),
        candidate=candidate._replace(weight=np.zeros((), chosen.weight.dtype)),
        height=np.int32(0),
        is_growing=np.True_,
        has_ended=has_turned | (tree.num_steps >= start.most_steps),
    )


def _place(end: _End, step_size: Array) -> Array:
    """Two leaves' places differ by the step size times the trapezoid sum of the momenta between.

    So the generalised U-turn criterion needs no running sums.
    """
    return end.offset - step_size * step_size / 4 * end.gradient


def _has_turned(first: Array, first_momentum: Array, last: Array, last_momentum: Array) -> Array:
    span = last - first
    return (_dot(span, first_momentum) <= 0) | (_dot(span, last_momentum) <= 0)


def _as_draw(tree: _Tree) -> Draw:
    steps = lax.max(tree.num_steps, np.int32(1))
    accept_prob = tree.acceptance / steps.astype(tree.acceptance.dtype)
    stats = tree.diverging, accept_prob, tree.num_steps, tree.start.step_size, tree.chosen.energy
    return Draw(tree.chosen.point, Stats(*stats))


def _unwhiten(metric: Metric, offset: Array) -> Array:
    """A dense metric needs only one product, since momenta are alike in any orthonormal basis."""
    if metric.is_dense:
        return metric.scale[0] * _dot(metric.directions, metric.stretch[0] * offset)
    return metric.scale[0] * _stretched(metric, offset)


def _whiten(metric: Metric, gradient: Array) -> Array:
    """The transpose of `_unwhiten`."""
    if metric.is_dense:
        return metric.stretch[0] * _dot(metric.scale[0] * gradient, metric.directions)
    return _stretched(metric, metric.scale[0] * gradient)


def _stretched(metric: Metric, vector: Array) -> Array:
    def stretch(x: Array) -> Array:
        return x + _dot(metric.directions, _dot(x, metric.directions) * (metric.stretch[0] - 1))

    return _when(jnp.any(metric.stretch != 1), stretch, vector)


def _row(row: Array, rows: Array) -> Array:
    """With a signed index, JAX would trace a test for a negative one."""
    return lax.dynamic_index_in_dim(rows, row.astype(np.uint32), 0, keepdims=False)


def _put(row: Array, rows: Array, x: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, x, row.astype(np.uint32), 0)
