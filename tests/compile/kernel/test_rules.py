"""Each kind of operation, in both fused lowerings, at the edges of its domain too."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from jax.scipy import linalg, special

import jaxrig

pytestmark = pytest.mark.slow

EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, -3, 0.3, 7.7, 30, -1e10, 1e20, np.inf]
EDGES += [-np.inf, np.nan]
HAS_SCIPYS_LIMITS = jax.__version_info__ >= (0, 11)  # of digamma at 0, and of zeta at infinity
RANDOM = functools.partial(np.random.default_rng, 0)


def pairs(values, dtype):
    return tuple(np.array(list(itertools.product(values, repeat=2)), dtype).T)


def each_of(module, names, *operands):
    return {name: getattr(module, name)(*operands) for name in names.split()}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_functions_of_one_float(agrees, dtype):
    def fn(x):
        names = """abs negative sign floor ceil rint trunc round sqrt cbrt square reciprocal exp exp2
            expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh
            arccosh arctanh sinc isnan isinf isfinite signbit nan_to_num frexp"""
        powers = [x**n for n in (0, 3, -2, 7, 0.0, 2.0, -3.0, 0.5, -1.5, 0.3, -0.2)]
        more = [lax.rsqrt(x), lax.round(x), jax.nn.sigmoid(x), jax.nn.softplus(x), 0 * x, x - x]
        return each_of(jnp, names, x), powers, more, 1 / -x

    agrees(fn, np.array(EDGES, dtype), rtol=200 * np.finfo(dtype).eps, atol=0)


def test_functions_of_two_floats(agrees):
    def fn(xy):
        names = """add subtract multiply divide power mod fmod floor_divide maximum minimum fmax
            arctan2 hypot logaddexp copysign heaviside less less_equal equal not_equal greater"""
        return each_of(jnp, names, *xy), jnp.clip(xy[0], -1, xy[1]), special.xlogy(*xy)

    agrees(fn, pairs(EDGES, float))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_integers(agrees, dtype):
    def fn(xy):
        names = """add sub mul div rem max min lt ge bitwise_and bitwise_or bitwise_xor shift_left
            shift_right_logical shift_right_arithmetic"""
        x = xy[0]
        bits = [lax.population_count(x), lax.clz(x), ~x, -x, jnp.abs(x), jnp.sign(x)]
        mixed = [x // 3, x % 3, x >> 2, x << 3, x**3, x.astype(float), x.astype(np.int16), x != 0]
        return each_of(lax, names, *xy), each_of(jnp, "floor_divide mod", *xy), bits, mixed

    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, limits.bits - 1, limits.bits, 100, limits.max, limits.max - 1]
    agrees(fn, pairs(values + [-1, -7, limits.min] * (limits.min < 0), dtype))


def test_booleans_and_conversions(agrees):
    def fn(xy):
        p, q = xy[0] > 0, xy[1] > 0
        types = (bool, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, np.float32)
        logic = each_of(lax, "lt le gt ge eq ne max min bitwise_xor", p, q)
        return [xy[0].astype(t) for t in types], logic, p * 2.5 + q, ~p

    agrees(fn, pairs([*EDGES, 2.0**31, 2.0**63, 255.9, -128.5], float), rtol=0, atol=0)


@pytest.mark.parametrize(
    "names",
    [
        "erf erfc erfinv ndtr ndtri log_ndtr expit logit entr",
        "gammaln digamma i0e i0",
        "i1e",
        "gamma spence",
        "exp1",
    ],
)
def test_special_functions(agrees, lowering, names):
    if (names, lowering) == ("i1e", "triton") and jax.__version_info__ < (0, 12, 2):
        pytest.skip("this JAX may leave it to XLA, with no definition to unroll")
    values = [1e-3, 0.3, 0.9, 1, 1.4616, 2, 7.7, 30, -0.25, -1, -2.5, np.nan]
    values += [np.inf, -np.inf] * ("gammaln" in names)
    values += [0.0] * ("digamma" not in names or HAS_SCIPYS_LIMITS)
    agrees(functools.partial(each_of, special, names), np.array(values), rtol=1e-10)


@pytest.mark.skipif(not HAS_SCIPYS_LIMITS, reason="this JAX gives NaN for an infinite q")
def test_zeta_at_the_edges(agrees):
    agrees(lambda sq: special.zeta(*sq), pairs([0.5, 1, 2, 2.5, -1.5, np.inf, -np.inf], float))


def test_special_functions_of_several_arguments(agrees):
    def fn(p):
        a, b, x = p
        gammas = each_of(special, "gammainc gammaincc zeta", 1 + a, b)
        slope = jax.grad(special.gammainc)(a, b)
        return gammas, special.betainc(a, b, x), special.polygamma(np.arange(3), b - 2), slope

    agrees(fn, RANDOM().uniform(0.05, 1, (9, 3)) * [8, 9, 1], rtol=1e-9)


@pytest.mark.parametrize("shape", [(3, 4), (3, 40), (40, 2)])
def test_reductions(agrees, shape):
    def along(x, axis):
        names = "sum prod max min argmax argmin cumsum cumprod var nansum nanmax"
        running = [lax.cummax(x, axis), lax.cumsum(x, axis, True), lax.cumlogsumexp(x, axis)]
        whole = jnp.floor(jnp.nan_to_num(x, posinf=9) * 2).astype(np.int32)
        tests = each_of(jnp, "any all sum argmax", x > 1, axis)
        exact = each_of(jnp, "sum max argmin cumsum", whole, axis)
        return each_of(jnp, names, x, axis), running, tests, exact, special.logsumexp(x, axis)

    xs = RANDOM().normal(size=(4, *shape))
    xs[1, 1, 1], xs[2, 2, 0], xs[3] = np.nan, np.inf, 1.5
    agrees(lambda x: [along(x, 0), along(x, 1), x.sum(), x[:0].sum()], xs)


def test_products_and_sorting(agrees):
    def fn(x, table):
        a, v = x[:4], x[:, 0]
        products = [a @ a.T, x.T @ x, x @ a[0], table @ v, jnp.einsum("ni,ni->n", x, x)]
        batched = jnp.einsum("ij,ik->ijk", a, a), jnp.cross(a[0], a[1]), jnp.trace(a)
        return products, batched, jnp.sort(a, 0), jnp.argsort(v[:7]), jnp.median(v[:5])

    xs = RANDOM().normal(size=(4, 20, 3))
    xs[1, :6, 0] = [1, np.nan, 0.0, -0.0, 1, -np.inf]
    agrees(fn, xs, RANDOM().normal(size=(2, 20)))


@pytest.mark.parametrize("n", [6, 24])
def test_static_indexing(agrees, n):
    def fn(x):
        v = x[:, 1]
        reads = [x[::-1], x[1:-1:2], x.T, x.ravel(), v[np.array([3, 0, 3])], jnp.roll(v, 2), x[-1]]
        joins = [jnp.concatenate([v, 2 * v[:3]]), jnp.pad(v, (2, 1), constant_values=7), x[:0]]
        more = [
            jnp.tile(x[0], 3),
            jnp.diff(v),
            jnp.stack(list(v)),
            jnp.split(v, 3),
            v.reshape(-1, 3),
        ]
        writes = [x.at[2].set(0), x.at[1:-1, 0].add(v[2:]), v.at[np.array([1, 1])].multiply(3)]
        return reads, joins, more, writes, lax.pad(v, 0.0, [(-1, 1, 1)]), jnp.diag(x[0])

    agrees(fn, RANDOM().normal(size=(3, n, 2)))


@pytest.mark.parametrize("n", [5, 24])
def test_traced_indices_in_and_out_of_range(agrees, n):
    def fn(item):
        x, i = item
        x, both = x + 1, jnp.stack([i, i - 1])
        reads = [
            x[i],
            x[both, 1],
            x[1, i],
            x.at[i].get(mode="fill"),
            lax.dynamic_slice(x, (i, 0), (2, 2)),
        ]
        at = x.at[both]
        writes = [x.at[i].set(9), at.add(x[:2]), at.max(1), x.at[i, i].set(0, mode="clip")]
        rows = jnp.take_along_axis(x, (x[:, :1] > 1).astype(int), 1)
        return reads, writes, lax.dynamic_update_slice(x, -x[:2], (i, i)), rows

    indices = np.array([0, 1, n - 1, n, -1, -n - 2, 2**40])
    agrees(fn, (RANDOM().normal(size=(len(indices), n, 2)), indices))


def test_look_ups_in_shared_tables(agrees):
    def fn(x, grid, table):
        i = jnp.searchsorted(grid, x)
        many = jnp.interp(x + grid[:30], grid, table[:, 0])
        return jnp.interp(x, grid, x * table[:, 1]), table[i, i // 2], table[i].sum(), many, i

    xs = np.array([-1, 0, 0.31, 0.5, 1, 2, np.nan])
    agrees(fn, xs, np.linspace(0, 1, 101), RANDOM().normal(size=(101, 60)))


@pytest.mark.parametrize("n", [1, 2, 4, 8])
def test_small_linear_algebra(agrees, n):
    def fn(a):
        spread = a @ a.T + jnp.eye(n)
        factor = jnp.linalg.cholesky(spread)
        solves = [jnp.linalg.solve(a, spread[0]), linalg.cho_solve((factor, True), a[0])]
        return factor, solves, jnp.linalg.inv(a), jnp.linalg.det(a), linalg.lu_factor(a)

    matrices = RANDOM().normal(size=(5, n, n))
    matrices[0] = np.eye(n)[::-1]  # no pivot is on the diagonal
    *_, (factors, pivots) = agrees(fn, matrices, rtol=1e-9, atol=1e-11)
    for a, found, rows in zip(matrices, factors, pivots, strict=True):
        expected, expected_rows = scipy.linalg.lu_factor(a)
        np.testing.assert_allclose(found, expected, atol=1e-12)
        np.testing.assert_array_equal(rows, expected_rows)


def test_every_triangular_solve(agrees):
    def fn(a):
        names = ("left_side", "lower", "transpose_a", "unit_diagonal")
        flags = (
            dict(zip(names, f, strict=True)) for f in itertools.product([False, True], repeat=4)
        )
        stacked = jnp.stack([a, a.T])
        solves = [lax.linalg.triangular_solve(a, a[::-1] + 1, **f) for f in flags]
        return solves, jnp.linalg.inv(stacked), jnp.linalg.solve(a, jnp.ones((3, 30)))

    agrees(fn, RANDOM().normal(size=(3, 3, 3)), rtol=1e-9, atol=1e-11)


@pytest.mark.cpu
def test_matrices_that_have_no_factor(agrees):
    def fn(a):
        is_finite = jnp.isfinite(jnp.linalg.solve(a, jnp.arange(4.0))).all()
        return jnp.linalg.cholesky(a), jnp.linalg.det(a), jnp.linalg.slogdet(a), is_finite

    agrees(fn, np.stack([np.zeros((4, 4)), np.ones((4, 4)), np.diag([1.0, 2, -3, 4]), np.eye(4)]))


def test_derivatives_taken_inside(agrees):
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, bar: (jnp.clip(bar, -0.1, 0.1),))

    def loss(p):
        def step(state, y):
            state = jnp.tanh(state * p[:2] + y)
            return state, state.sum()

        path = lax.scan(jax.checkpoint(step), p[1:], np.linspace(0, 1, 20))[1]
        spread = jnp.outer(p, p) + jnp.eye(3)
        return (path**2).sum() + clipped(p[0]) ** 2 + jnp.linalg.solve(spread, p)[p.argmax()]

    def fn(p):
        return jax.value_and_grad(loss)(p), jax.hessian(lambda q: special.gammaln(q @ q))(p)

    agrees(fn, RANDOM().normal(size=(4, 3)), rtol=1e-9)


@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (25, 3)])
def test_qr(agrees, shape):
    matrices = RANDOM().normal(size=(4, *shape))
    matrices[0], matrices[1] = np.eye(*shape), 1e200 * matrices[1]
    agrees(lambda a: tuple(jnp.linalg.qr(a)), matrices)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_constant_powers_lose_no_digits(lowering, dtype):
    exponents = np.array([-0.2, 1 / 3, 0.999, 1e-9, -1.5, 2.7], dtype)
    span = 0.3 * np.log(np.finfo(dtype).max)
    xs = np.exp(RANDOM().uniform(-span, span, 200)).astype(dtype)
    found = jaxrig.map(lambda x: [x**y for y in exponents], xs, lowering=lowering)
    np.testing.assert_array_max_ulp(np.array(found), xs ** exponents[:, None], 5)


def test_writing_at_a_long_list_of_indices(agrees):
    def fn(x):
        bins = (8 * x).astype(int)  # some are out of range
        rows = jnp.zeros((2, 17)).at[:, bins].add(jnp.stack([x, x**2]))
        return jnp.bincount(bins, length=18), jnp.zeros(3).at[bins].max(x, mode="clip"), rows

    agrees(fn, RANDOM().normal(size=(11, 19)) + 1)


def test_counted_steps_that_do_not_divide_evenly(agrees):
    def fn(x):
        def step(i, y):
            return jnp.roll(y, 1) / 2 + x * jnp.arange(23.0)[i]

        return [lax.fori_loop(0, steps, step, x * np.arange(9)) for steps in (19, 23)]

    agrees(fn, RANDOM().normal(size=70))


def test_products_of_booleans(agrees):
    def fn(a):
        return a[:3] @ a[:3].T, a.T @ a, jnp.vdot(a, a), a + a[::-1], a * a[::-1]

    agrees(fn, RANDOM().uniform(size=(9, 20, 3)) < [0.1, 0.5, 1])


@pytest.mark.parametrize("lowering", ["lanes"], indirect=True)
def test_the_larger_of_two_zeros_is_the_positive_one(agrees):
    def fn(xy):
        return 1 / jnp.maximum(xy[0], 0), 1 / jnp.maximum(*xy), 1 / jnp.minimum(*xy)

    agrees(fn, pairs([0.0, -0.0], float))
