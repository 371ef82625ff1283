"""A kernel under each of JAX's transformations, and inside jaxrig's parallel calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxrig
from jaxrig import kernels

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(24, 3)), RANDOM.integers(0, 2, 24).astype(float)
BETAS = RANDOM.normal(size=(5, 3))


def loglike(beta, X=X, y=Y):
    return kernels.glm_loglike(beta, X, y, family="bernoulli")


def expected(beta, X=X, y=Y):
    chance = special.expit(X @ beta)
    return stats.bernoulli.logpmf(y, chance).sum(), X.T @ (y - chance)


def assert_matches(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        assert_allclose(x, y, rtol=1e-11, atol=1e-13)


EXPECTED = [np.array(part) for part in zip(*map(expected, BETAS), strict=True)]


def test_hessian_at_zero_too(mode):
    betas = np.stack([np.zeros(3), BETAS[0]])
    chance = special.expit(betas @ X.T)
    information = np.einsum("ni,bn,nj->bij", X, chance * (1 - chance), X)
    assert_matches(jax.jit(jax.vmap(jax.hessian(loglike)))(betas), -information)


def test_second_derivatives_with_zero_counts(mode):
    rate, counts = np.array([0.0, 2.0, 3.0]), np.array([0, 2, 5])
    found = jax.jit(jax.jacrev(jax.grad(kernels.cstat)))(rate, counts)
    assert_allclose(found, np.diag([0, 1, 10 / 9]), rtol=1e-13)


def test_derivatives_by_the_data(mode):
    predicted, observed, sigma = RANDOM.uniform(1, 2, (3, 7))
    z = (predicted - observed) / sigma
    found = jax.jit(jax.grad(kernels.chi2, (0, 1, 2)))(predicted, observed, sigma)
    assert_matches(found, [2 * z / sigma, -2 * z / sigma, -2 * z**2 / sigma])
    found = jax.jit(jax.jacfwd(lambda w: kernels.normal_equations(X, Y, w)))(np.ones(24))
    assert_matches(found, [np.einsum("ni,nj->ijn", X, X), X.T * Y])


def test_nested_vmap_with_each_level_sharing_something(mode):
    designs, outcomes = np.stack([X, -2 * X], axis=2), np.stack([Y, 1 - Y])
    function = jax.value_and_grad(loglike)
    for axes in [(0, None, None), (None, 2, None), (None, None, 0)]:
        function = jax.vmap(function, axes)
    values, slopes = jax.jit(function)(BETAS[:3], designs, outcomes)
    for i, j, k in np.ndindex(2, 2, 3):
        wanted = expected(BETAS[k], designs[..., j], outcomes[i])
        assert_matches((values[i, j, k], slopes[i, j, k]), wanted)


def test_the_gradient_of_a_batch_by_what_it_shares(mode):
    outcomes = np.stack([Y, 1 - Y])
    found = jax.jit(jax.grad(lambda b: jax.vmap(lambda y: loglike(b, X, y))(outcomes).sum()))
    assert_matches(found(BETAS[0]), sum(expected(BETAS[0], X, y)[1] for y in outcomes))


@pytest.mark.parametrize("size", [0, 1])
def test_tiny_batches(mode, size):
    found = jax.jit(jax.vmap(jax.value_and_grad(loglike)))(BETAS[:size])
    assert_matches(found, [part[:size] for part in EXPECTED])


def test_scan_and_remat(mode):
    def total(betas):
        return jax.lax.scan(lambda s, beta: (s + jax.remat(loglike)(beta), None), 0.0, betas)[0]

    assert_matches(jax.jit(jax.value_and_grad(total))(BETAS), (EXPECTED[0].sum(), EXPECTED[1]))


def test_eager_and_with_no_nan_on_the_way(mode):
    with jaxrig.override(eager=True, debug_nans=True):
        assert jax.grad(kernels.cstat)(0.0, 0) == 2
        assert_matches(jax.value_and_grad(loglike)(BETAS[0]), expected(BETAS[0]))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(mode, check_vma):
    @jax.shard_map(
        mesh=Mesh(jax.devices()[:4], "rows"),
        in_specs=(P(), P("rows"), P("rows")),
        out_specs=P(),
        check_vma=check_vma,
    )
    def total(betas, X, y):
        return jax.lax.psum(jax.vmap(loglike, (0, None, None))(betas, X, y).sum(), "rows")

    found = jax.jit(jax.value_and_grad(total))(BETAS[:2], X, Y)
    assert_matches(found, (EXPECTED[0][:2].sum(), EXPECTED[1][:2]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_data_that_is_sharded(mode, kind):
    mesh = Mesh(jax.devices()[:4], "rows", axis_types=(kind,))
    data = jax.device_put((X, Y), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.value_and_grad(loglike))(jax.device_put(BETAS[0], P()), *data)
        sides = kernels.normal_equations(*data, 1)
    assert_matches(found, expected(BETAS[0]))
    assert_matches(sides, (X.T @ X, X.T @ Y))


def test_a_batch_on_an_explicit_mesh(mode):
    with jax.set_mesh(Mesh(jax.devices()[:2], "items", axis_types=(AxisType.Explicit,))):
        rates = jax.device_put(np.array([1.0, 2.0]), P("items"))
        slopes = jax.jit(jax.vmap(jax.grad(kernels.cstat), (0, None)))(rates, 4)
    assert_matches(np.asarray(slopes), [-6, -2])


def test_map(mode, backend):
    found = jaxrig.map(jax.value_and_grad(loglike), BETAS, args=(X, Y), backend=backend)
    assert_matches(found, EXPECTED)


def test_map_sum(mode):
    def total(beta):
        blocks = X.reshape(6, 4, 3), Y.reshape(6, 4)
        return jaxrig.map_sum(lambda block, beta: loglike(beta, *block), blocks, args=(beta,))

    assert_matches(jax.jit(jax.value_and_grad(total))(BETAS[0]), expected(BETAS[0]))


def test_replicate_with_a_loop(mode):
    def solve(key):
        r = jax.random.normal(key, Y.shape)

        def step(state):
            count, beta = state
            return count + 1, beta + jnp.linalg.solve(*kernels.normal_equations(X, r - X @ beta, 2))

        return r, jax.lax.while_loop(lambda s: s[0] < 1 + (r[0] > 0), step, (0, jnp.zeros(3)))[1]

    r, beta = jaxrig.replicate(solve, 4, key=0, batch_size=2)
    assert_matches(beta, np.linalg.lstsq(X, r.T)[0].T)


def test_a_checkpoint_resumes_in_another_process(with_triton, fresh):
    script = """
        import jax, numpy as np
        jaxrig.configure(platform="cpu", cpu_devices=1, cache_dir="off")
        fn = jax.grad(lambda rate: jaxrig.kernels.cstat(rate, np.arange(3)))
        found = jaxrig.map(fn, np.array([1.0, 2.0]), checkpoint="run")
        np.testing.assert_allclose(found, [0, 3], atol=1e-14)
    """
    fresh(script, JAXRIG_KERNELS="interpret")
    chunks = set(fresh.folder.glob("run/chunk-*"))
    fresh(script, TRITON_INTERPRET="1")
    assert set(fresh.folder.glob("run/chunk-*")) == chunks != set()
