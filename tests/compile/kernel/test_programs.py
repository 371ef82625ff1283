"""Whole programs in both fused lowerings: random ones, loops of every kind, and real solvers."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special

import jaxrig

pytestmark = pytest.mark.slow

LONG = 20
GRID = np.linspace(-2, 2, 33)


def random_step(random, depth):
    """A function from a state to a state: three floats, a long vector, an integer and a key.

    Every step keeps the floats of order 1, so that rounding errors stay small.
    """

    def block():
        steps = [random_step(random, depth - 1) for _ in range(random.integers(1, 3))]

        def run(state):
            for step in steps:
                state = step(state)
            return state

        return run

    c, k = random.normal(size=3), int(random.integers(3))
    unary = random.choice([jnp.sin, jnp.tanh, special.erf, jax.nn.sigmoid, jnp.arctan])
    reduce = random.choice([jnp.mean, jnp.max, jnp.min, jnp.std])

    def factorise(x, v, i, key):
        a = jnp.outer(x, c) + jnp.eye(3)[::-1] * 4
        spread = jnp.linalg.cholesky(a @ a.T)
        return jnp.tanh(jnp.linalg.solve(a, x) + spread[2] / jnp.linalg.det(a)), v, i, key

    def draw(x, v, i, key):
        key, first, second = jax.random.split(key, 3)
        return (
            jnp.sin(x + jax.random.normal(first, (3,))),
            v,
            jax.random.randint(second, (), 0, 9),
            key,
        )

    leaves = [
        lambda x, v, i, key: (unary(x * c + jnp.roll(x, k)), v, i, key),
        lambda x, v, i, key: (x, unary(v * x[k] + v[::-1]), i, key),
        lambda x, v, i, key: (x.at[k].set(reduce(v + GRID[:LONG])), v, i + v.argmax(), key),
        lambda x, v, i, key: (x.at[i % 3].add(v[i % LONG]) / 2, v, (7 * i + 3) // 2 % 11, key),
        lambda x, v, i, key: (jnp.sin(jnp.cumsum(x)), jnp.cos(jnp.cumsum(v) / 9), i ^ k, key),
        lambda x, v, i, key: (jnp.interp(x, GRID, np.cos(3 * GRID)), v.at[i].set(x[0]), i, key),
        lambda x, v, i, key: (jax.grad(lambda y: unary(y @ c) * y[k])(x) / 3, v, i, key),
        lambda x, v, i, key: (jnp.where(x > 0.1, x / 2, jnp.sort(x)), v, i + (x > 0.1).sum(), key),
        factorise,
        draw,
    ]
    if depth == 0 or random.uniform() < 0.3:
        leaf = leaves[random.integers(len(leaves))]
        return lambda state: leaf(*state)
    first, second, steps = block(), block(), int(random.choice([2, 5, LONG]))

    def uneven(state):
        def body(counted):
            return counted[0] + 1, first(counted[1])

        return lax.while_loop(lambda counted: counted[0] < state[2] % 4, body, (0, state))[1]

    def scan(state):
        def body(carry, y):
            x, *rest = first(carry)
            return (jnp.sin(x + y) / 2, *rest), x

        (x, *rest), path = lax.scan(body, state, state[1][:steps], reverse=k == 0)
        return (x + path.mean(0) + path[state[2] % steps]) / 3, *rest

    compounds = [
        uneven,
        scan if depth == 1 else uneven,
        lambda state: lax.fori_loop(0, 3, lambda _, carry: first(carry), state),
        lambda state: lax.cond(state[0][k] > 0.1, first, second, state),
        lambda state: lax.switch(state[2] % 4, [first, lambda same: same, second], state),
        lambda state: jax.jit(second)(first(state)),
    ]
    return compounds[random.integers(len(compounds))]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(agrees, seed):
    random = np.random.default_rng(seed)
    steps = [random_step(random, depth) for depth in random.permutation([0, 1, 1, 2])]

    def fn(item, shared):
        state = item["x"], item["v"] * shared, item["i"], jax.random.key(item["i"])
        for step in steps:
            state = step(state)
        return *state[:3], jax.random.key_data(state[3])

    xs = {"x": random.normal(size=(6, 3)), "v": random.normal(size=(6, LONG)), "i": np.arange(6)}
    agrees(fn, xs, random.normal(size=LONG), rtol=1e-8, atol=1e-9)


def halvings(x):
    """Never ends for 0."""
    return lax.while_loop(lambda s: s[0] % 2 == 0, lambda s: (s[0] // 2, s[1] + 1), (x, 0))[1]


def test_a_loop_runs_only_for_items_that_reach_it(agrees):
    def fn(x, nought):
        in_branch = lax.cond(x != 0, halvings, lambda x: x - 1, x)
        for_none = lax.cond(x > 99, lambda: halvings(nought), lambda: x)
        in_body = lax.while_loop(
            lambda s: s[0] > 0, lambda s: (s[0] - 1, s[1] + halvings(s[0])), (x, 0)
        )
        long_scan = lax.cond(
            x > 99, lambda: lax.fori_loop(0, 10**9, lambda i, s: s * s + i, x), lambda: x
        )
        return in_branch, for_none, in_body, long_scan

    agrees(fn, np.array([0, 8, 3, 0, 12]), 0)


def test_a_few_items_may_loop_far_longer_than_their_neighbours(agrees):
    def count_down(steps, start, step):
        def body(state):
            return state[0] - 1, step(*state)

        return lax.while_loop(lambda state: state[0] > 0, body, (steps, start))[1]

    def fn(item, shared):
        steps, table = item

        def with_look_ups(i, y):
            return 0.9 * y + table[i % LONG] * shared[i % 3]

        def with_inner_loops(i, y):
            path = lax.scan(lambda z, t: (z / 2 + t, z), y, table)[1]
            return path[i % LONG] / 2 + halvings(i)

        return (
            count_down(steps, table[0], with_look_ups),
            count_down(steps, table, lambda i, v: v[::-1] / 2 + i),
            count_down(steps, table[1], with_inner_loops),
            lax.cond(steps % 2, lambda: count_down(steps, 0.0, with_look_ups), lambda: 0.5),
            lax.fori_loop(0, 17, lambda k, y: count_down(steps - k, y, with_look_ups), table[2]),
        )

    random = np.random.default_rng(0)
    steps = random.integers(0, 6, 70)
    steps[[0, 9, 10, 63, 66]] = 41, 60, 33, 37, 45
    agrees(fn, (steps, random.normal(size=(70, LONG))), random.normal(size=3))


def test_loops_of_every_length_and_a_vmap_inside(agrees):
    def fn(x, steps):
        def step(total, y):
            return total + y, (total, y > 0)

        scans = [lax.scan(step, x[0], x[:n], reverse=n == 17) for n in (0, 1, 3, 17, 30)]
        rows = lax.scan(lambda v, y: (v * y, v), x, x[:3])
        unused = lax.scan(lambda same, _: (same, 1.5), x[:2], length=20)
        whole = jnp.abs(x * 50).astype(int) + 1
        shared = lax.fori_loop(0, steps, lambda i, y: y.at[i].add(y[i - 1]), x)
        return scans, rows, unused, jax.vmap(halvings)(whole), jax.vmap(halvings)(whole[:3]), shared

    agrees(fn, np.random.default_rng(0).normal(size=(3, 30)), 7)


def test_a_series_for_each_item_and_a_table_of_rows(agrees):
    def fn(series, table):
        def step(level, row):
            return 0.9 * level + row[0] * row[1].mean(), level

        _, path = lax.scan(step, 0.0, (series - series.mean(), table))
        return path, path, jnp.sum((path - series) ** 2), path[-1]

    random = np.random.default_rng(0)
    agrees(fn, random.normal(size=(3, 25)), random.normal(size=(25, 20)))


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_numbers_have_the_same_bits(lowering, is_partitionable):
    def fn(key):
        keys = jax.random.split(key, 20)
        bits = [
            jax.random.bits(key, shape, t) for shape in ((), (2, 3), (21,)) for t in ("u4", "u8")
        ]
        draws = jax.random.uniform(keys[3]), jax.random.permutation(key, 5)
        return bits, draws, jax.random.key_data(jax.vmap(jax.random.fold_in)(keys, jnp.arange(20)))

    with jax.threefry_partitionable(is_partitionable):
        found = jaxrig.replicate(fn, 3, key=5, lowering=lowering)
        expected = [fn(jax.random.fold_in(jax.random.key(5), i)) for i in range(3)]
    for y, *rows in zip(*map(jax.tree.leaves, (found, *expected)), strict=True):
        np.testing.assert_array_equal(y, np.stack(rows), strict=True)


@pytest.mark.parametrize("name", ["poisson", "gamma"])
def test_samplers_that_loop(agrees, name):
    def fn(item):
        return getattr(jax.random, name)(item[0], item[1])

    agrees(fn, (jax.random.split(jax.random.key(0), 4), np.array([0.3, 2, 9, 50])))


def predator_prey(y, p):
    return jnp.stack([y[0] * (p[0] - y[1]), y[1] * (p[1] * y[0] - 1)])


def with_odeint(p):
    return odeint(lambda y, t, p: predator_prey(y, p), 1 + p, np.array([0, 0.2, 0.5]), p, rtol=1e-4)


def with_diffrax(p, throw=False):
    term, control = (
        diffrax.ODETerm(lambda t, y, p: predator_prey(y, p)),
        diffrax.PIDController(1e-4, 1e-4),
    )
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0.0, 1.0, 0.1, 1 + p, p, stepsize_controller=control, throw=throw
    )
    return solution.ys, solution.stats["num_steps"]


def with_newton(p):
    solver = optx.Newton(1e-10, 1e-10)
    return optx.root_find(lambda y, p: y**3 + y[::-1] / 9 - p, solver, p, p, throw=False).value


def with_levenberg_marquardt(p):
    def residuals(q, p):
        return q[0] * jnp.exp(-q[1] * GRID) - p[0] * jnp.exp(-p[1] * GRID) + np.sin(9 * GRID) / 9

    solver = optx.LevenbergMarquardt(1e-8, 1e-8)
    return optx.least_squares(residuals, solver, jnp.ones(2), p, throw=False).value


def kalman_filter(p):
    moves, sees = jnp.eye(4) + p[0] * jnp.eye(4, k=2), np.eye(2, 4)

    def step(state, y):
        mean, spread = moves @ state[0], moves @ state[1] @ moves.T + p[1] * jnp.eye(4)
        total = sees @ spread @ sees.T + jnp.eye(2)
        gain, miss = jnp.linalg.solve(total, sees @ spread).T, y - sees @ mean
        cost = miss @ jnp.linalg.solve(total, miss) + jnp.linalg.slogdet(total)[1]
        return (mean + gain @ miss, spread - gain @ total @ gain.T), cost

    series = np.random.default_rng(0).normal(size=(18, 2))
    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), series)[1].sum()


def metropolis(p):
    def step(x, key):
        move, accept = jax.random.split(key)
        trial = x + p * jax.random.normal(move, (2,))
        x = jnp.where(jnp.log(jax.random.uniform(accept)) < (x @ x - trial @ trial) / 2, trial, x)
        return x, x

    return lax.scan(step, p, jax.random.split(jax.random.key(1), 17))[1]


@pytest.mark.parametrize(
    "fn",
    [with_odeint, with_diffrax, with_newton, with_levenberg_marquardt, kalman_filter, metropolis],
)
def test_real_programs(agrees, fn):
    agrees(fn, np.random.default_rng(0).uniform(0.5, 1.5, (3, 2)), rtol=1e-7)


@pytest.mark.cpu
def test_a_solver_that_raises_through_a_callback_falls_back():
    plan = jaxrig.explain(lambda p: with_diffrax(p, throw=True), np.ones((4096, 2)))
    assert plan.lowering == "vmap"
    assert "`pure_callback`" in plan.reasons[-1]
    assert "throw=False" in plan.reasons[-1]
