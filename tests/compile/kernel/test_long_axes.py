"""Loops and buffers: several long axes, stencils, scatters, and indices that are out of range."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

import jaxrig
from jaxrig._compile.llvm import launch

pytestmark = pytest.mark.slow
only_lanes = pytest.mark.parametrize("lowering", ["lanes"], indirect=True)

ROWS, COLUMNS = 19, 23
WILD = np.array(
    [0, 5, ROWS - 1, ROWS, COLUMNS, -1, -ROWS - 1, 2**31 - 1, -(2**31), 2**40, -(2**62)]
)


def wild(i, k):
    return jnp.asarray(WILD)[(i + k) % len(WILD)]


def steps_on_a_vector(random):
    """Functions of a vector, a matrix and an integer. All keep the floats of order 1."""
    k, mode = int(random.integers(1, 4)), str(random.choice(["clip", "drop", "fill"]))

    def places(v, i):
        return (v * 9).astype(int) + wild(i, k) % 7

    return [
        lambda v, m, i: (jnp.sin(v + jnp.roll(v, k) - jnp.roll(v, -1)), m, i),
        lambda v, m, i: (v.at[1:-1].add(0.2 * jnp.diff(jnp.tanh(v), 2)), m, i + 1),
        lambda v, m, i: (jnp.pad(jnp.cos(v)[k::2], (k, ROWS))[:ROWS] + v[::-1] / 2, m, i),
        lambda v, m, i: (v.at[wild(i, k)].set(v[wild(i, 1)] / 2, mode=mode), m, i + k),
        lambda v, m, i: (jnp.sin(v.at[places(v, i)].add(v, mode=mode)), m, i),
        lambda v, m, i: (jnp.exp(v).at[places(v, i)].get(mode="clip") / jnp.exp(v).sum(), m, i),
        lambda v, m, i: (lax.dynamic_update_slice(v, jnp.cos(v[k : k + 17]), (wild(i, 0),)), m, i),
        lambda v, m, i: (lax.dynamic_update_slice(v, v[:k], (wild(i, 2),)), m, 3 * i % 11),
        lambda v, m, i: (jnp.sin(jax.grad(lambda u: (u[places(v, i)] ** 2).sum())(v)), m, i),
        lambda v, m, i: (lax.dynamic_slice(jnp.tile(jnp.sin(v), 2), (wild(i, k),), (ROWS,)), m, i),
    ]


def steps_on_a_matrix(random):
    k, axis = int(random.integers(1, 4)), int(random.integers(2))
    reduce = random.choice([jnp.mean, jnp.max, jnp.std])

    def rows_in_turn(v, m, i):
        def step(last, row):
            return jnp.sin(last + row), last * row.mean()

        return v, lax.scan(step, m[k], m, reverse=bool(axis))[1], i

    return [
        lambda v, m, i: (v, jnp.sin(m + jnp.roll(m, k, axis) + v[:, None]), i),
        lambda v, m, i: (jnp.tanh(m @ jnp.cos(v @ m)), m, i),
        lambda v, m, i: (v, jnp.tanh(m @ m.T @ m / 9), i),
        lambda v, m, i: (reduce(m, 1), m - reduce(jnp.sin(m), axis, keepdims=True), i),
        lambda v, m, i: (v, m.at[wild(i, 0), wild(i, k)].add(v[k]) / 1.1, i + 1),
        lambda v, m, i: (v, m.at[wild(i, 0), wild(i, k)].set(v[k], mode="clip"), i + 1),
        lambda v, m, i: (m[:, wild(i, 1)], m.at[:, wild(i, k)].set(v), i + 2),
        lambda v, m, i: (v, m.at[wild(i, k)].set(jnp.cos(m[wild(i, 3)])), i + k),
        lambda v, m, i: (v, m.at[1:-1, k:].set(m[2:, :-k] / 2), i),
        lambda v, m, i: (v, jnp.sin(jnp.cumsum(m, axis)).T.reshape(m.shape), i),
        lambda v, m, i: (v, jnp.cos(m).ravel()[::-1].reshape(m.shape), i + m.argmax(axis)[k]),
        lambda v, m, i: (jnp.sin(v.at[(m * 9).astype(int)].max(m)), m, i),
        rows_in_turn,
    ]


def random_step(random, kinds, depth):
    if not depth:
        choices = [step for kind in kinds for step in kind(random)]
        leaf = choices[random.integers(len(choices))]
        return lambda state: leaf(*state)
    first, second = (random_step(random, kinds, random.integers(depth)) for _ in range(2))

    def uneven(state):
        def body(counted):
            return counted[0] + 1, second(first(counted[1]))

        return lax.while_loop(lambda counted: counted[0] < state[2] % 4, body, (0, state))[1]

    compounds = [
        uneven,
        lambda state: lax.fori_loop(0, 3, lambda _, carry: first(carry), second(state)),
        lambda state: lax.cond(state[2] % 2, first, lambda same: same, second(state)),
        lambda state: second(first(state)),
    ]
    return compounds[random.integers(len(compounds))]


def check_random_program(agrees, seed, kinds, shape):
    random = np.random.default_rng(seed)
    steps = [random_step(random, kinds, depth) for depth in random.permutation([0, 1, 2])]

    def fn(state):
        for step in steps:
            state = step(state)
        return state

    xs = random.normal(size=(7, ROWS)), random.normal(size=(7, *shape)), np.arange(7)
    agrees(fn, xs, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_of_stencils_scatters_and_wild_indices(agrees, seed):
    check_random_program(agrees, seed, [steps_on_a_vector], ())


@only_lanes
@pytest.mark.parametrize("seed", range(16))
def test_random_programs_with_two_long_axes(agrees, seed):
    check_random_program(agrees, seed, [steps_on_a_vector, steps_on_a_matrix], (ROWS, COLUMNS))


@only_lanes
@pytest.mark.parametrize("seed", range(100, 106))
def test_random_programs_in_which_small_axes_are_loops_too(agrees, seed, monkeypatch):
    monkeypatch.setattr(launch, "longest_unrolled", lambda jaxpr: (2, 0))
    check_random_program(agrees, seed, [steps_on_a_vector, steps_on_a_matrix], (ROWS, COLUMNS))


@only_lanes
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_many_parts_that_are_joined_along_a_long_axis(agrees, axis):
    def fn(x):
        def step(i, y):
            parts = [jnp.sin(k * y) for k in range(6)] + [jnp.ones_like(y), y.take(np.r_[0], axis)]
            joined = jnp.concatenate(parts, axis)
            return joined.take(np.arange(y.shape[axis]) * 7 + i, axis)

        scalars = jnp.array([x[0, k % 3, k] * k for k in range(18)])
        stacked = jnp.stack([jnp.cos(x + k) for k in range(17)], axis)
        return lax.fori_loop(0, (x[0, 0, 0] > 0) + 1, step, x), scalars, stacked

    agrees(fn, np.random.default_rng(0).normal(size=(5, 17, 3, 18)))


@only_lanes
def test_long_and_small_axes_in_any_order(agrees):
    def fn(x):
        y = jnp.exp(x)
        moved = [y.transpose(order) for order in itertools.permutations(range(3))]
        sums = [y.sum(axes) for axes in ((0,), (1,), (2,), (0, 2), (0, 1))]
        shapes = [y.reshape(shape) for shape in ((-1,), (36, 17), (2, 9, 34), (18, 1, 34))]
        cube = y[:, 0, :, None] * x[:, 1, 0]
        draws = jax.random.uniform(jax.random.key(0), (17, 18)) + x[0, 0, 0]
        joined = jnp.concatenate([y, x], 2), jnp.stack([y, x], 1), jnp.pad(y, 1)
        return (
            moved,
            sums,
            shapes,
            cube.max(1),
            cube,
            draws,
            joined,
            jnp.einsum("ibj,kbj->ik", x, y),
        )

    agrees(fn, np.random.default_rng(0).normal(size=(3, 18, 2, 17)))


@only_lanes
def test_vectors_that_trade_places_in_a_loop(agrees):
    def fn(item):
        def step(_, state):
            old, now, fixed = state
            return now, 1.9 * now - old + 0.01 * jnp.roll(now, 1) * fixed, fixed

        def exchange(_, pair):
            return pair[1].at[3].set(pair[0][2]), lax.dynamic_update_slice(pair[1], pair[0], (0,))

        x, steps = item
        start = (x, jnp.zeros(20), x[::-1])
        twice = lax.fori_loop(0, 21, lambda _, pair: (jnp.sin(pair[1]),) * 2, (x, x))
        loops = [lax.fori_loop(0, n, step, start) for n in (21, steps)]
        return loops, twice, lax.fori_loop(0, steps, exchange, (x, -x))

    agrees(fn, (np.random.default_rng(0).normal(size=(40, 20)), np.arange(40) % 6))


@only_lanes
def test_linear_algebra_with_a_long_side(agrees):
    def fn(a):
        spread = a @ a.T + jnp.eye(18)
        factor = jnp.linalg.cholesky(spread)
        flags = itertools.product([False, True], repeat=2)
        solves = [linalg.solve_triangular(spread, a[:, :2], int(t), lower) for t, lower in flags]
        right = lax.linalg.triangular_solve(factor, a, lower=True, unit_diagonal=True)
        stacked = jnp.linalg.cholesky(jnp.stack([spread, 2 * spread]))
        return factor, solves, right, stacked, jnp.linalg.solve(a, a[0] + 1), linalg.lu(a[:, :17])

    agrees(fn, np.random.default_rng(0).normal(size=(3, 18, 18)), rtol=1e-8, atol=1e-9)


@pytest.mark.cpu
@only_lanes
@pytest.mark.parametrize("n", [3, 17])
def test_a_failed_cholesky_is_all_nan(agrees, n):
    matrices = np.tile(np.eye(n) + 0.5, (4, 1, 1))
    matrices[0, 2, 2], matrices[1, 2, 1], matrices[2, 1, 1] = np.nan, np.nan, -1
    agrees(jnp.linalg.cholesky, matrices[2:])
    # An older LAPACK lets a NaN pass, and leaves the columns before it finite.
    found = jaxrig.map(jnp.linalg.cholesky, matrices[:3], lowering="lanes")
    np.testing.assert_array_equal(found, np.tril(np.full((3, n, n), np.nan)))


@pytest.mark.cpu
def test_a_programs_size_does_not_grow_with_its_data():
    def lines(n, steps):
        def smooth(a):
            u = jnp.exp(-a * jnp.linspace(-3, 3, n) ** 2)
            for _ in range(steps):
                u = u + 0.2 * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1))
            return jax.grad(lambda v: jnp.sum(v[(n * u).astype(int)] ** 2))(u).max()

        return jaxrig.explain(smooth, np.ones(2), lowering="lanes").source.count("\n")

    assert lines(100_000, 4) == lines(100, 4)
    assert lines(100, 8) < 2 * lines(100, 4)


@only_lanes
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_formula_has_one_value_in_every_loop_that_computes_it(agrees, dtype):
    def fn(x):
        squares, y = (x**2).sum(0), x[0] * x[1] + x[2]
        slope = jax.grad(lambda x: jnp.max(x[0] * x[1] + x[2]) / jnp.exp(x[0] * x[1]).sum())(x)
        product = x[0] * x[2]
        exact = (y == y.max()).sum(), (product == product.max()).sum()
        return squares.argmin(), (x**2).mean(1), exact, slope

    xs = np.random.default_rng(0).normal(size=(60, 3, 50)).astype(dtype)
    agrees(fn, xs, rtol=1e-4, atol=1e-6)


@only_lanes
def test_nested_loops_fill_a_table_in_place(agrees):
    def common_length(item):
        (a, b), rows = item

        def row(i, state):
            def cell(j, table):
                best = jnp.maximum(table[i, j + 1], table[i + 1, j])
                return table.at[i + 1, j + 1].set(jnp.where(a[i] == b[j], table[i, j] + 1, best))

            return lax.fori_loop(0, 20, cell, state)

        def reading_the_old(i, state):
            new = row(i, state[0])
            return new, state[1] + (new - state[0]).sum()

        empty = jnp.zeros((21, 21), int)
        tables = [lax.fori_loop(0, count, row, empty) for count in (20, rows)]
        return tables, lax.fori_loop(0, 20, reading_the_old, (empty, 0))

    agrees(common_length, (np.random.default_rng(0).integers(0, 4, (9, 2, 20)), np.arange(9) * 2))


@pytest.mark.parametrize("lowering", ["lanes", "vmap"])
def test_what_a_while_loop_computes_from_args_alone_is_computed_once(lowering):
    def fn(x, grid, xp=jnp, loop=lax.while_loop):
        def inner(state):
            return state[0] + 1, state[1] + xp.sum(xp.log(grid) * xp.cos(state[1] * grid)) / 99

        def outer(state):
            return state[0] + 1, loop(lambda s: s[0] < state[0], inner, (0, state[1]))[1]

        return loop(lambda state: state[0] < x, outer, (0, x))[1]

    def in_python(continues, step, state):
        while continues(state):
            state = step(state)
        return state

    xs, grid = np.linspace(0, 4, 40), np.linspace(1, 2, 50)
    found = jaxrig.map(fn, xs, args=(grid,), lowering=lowering)
    np.testing.assert_allclose(found, [fn(x, grid, np, in_python) for x in xs], rtol=1e-12)
    source = jaxrig.explain(fn, xs, args=(grid,), lowering="lanes").source
    assert ("cos(" in source, "log(" in source) == (True, False)


@only_lanes
@pytest.mark.parametrize("seed", range(6))
def test_a_branch_that_changes_the_state_or_leaves_it(agrees, seed):
    random = np.random.default_rng(seed)
    first, second = random.choice(steps_on_a_vector(random), 2)

    def change(state):
        *arrays, other, key = state
        v, m, i = second(*first(*arrays))
        return other, m, i, v + jax.random.uniform(key), jax.random.split(key)[0]

    def fn(v, m):
        def step(k, state):
            is_taken = (k + (v[0] > 0)) % 3 == 0
            return lax.cond(is_taken, change, lambda same: same, state)

        return lax.fori_loop(0, 20, step, (v, m, 0, -v, jax.random.key(seed)))[:-1]

    xs = random.normal(size=(11, ROWS)), random.normal(size=(11, ROWS, COLUMNS))
    agrees(lambda x: fn(*x), xs, rtol=1e-7, atol=1e-8)
