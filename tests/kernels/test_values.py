"""Values and gradients against SciPy, mpmath and NumPy, for the reference and for Triton."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import jaxrig
from jaxrig import kernels

FAMILIES = {
    "bernoulli": (special.expit, stats.bernoulli, stats.bernoulli.logpmf),
    "poisson": (np.exp, stats.poisson, stats.poisson.logpmf),
    "gaussian": (np.positive, stats.norm, stats.norm.logpdf),
}
SIZES = [(np.float64, 1), (np.float64, 2500), (np.float32, 1025)]


def assert_close(found, expected, dtype=np.float64):
    tolerance = 1e-11 if dtype == np.float64 else 2e-5
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.dtype, x.shape) == (dtype, np.shape(y))
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max(initial=0))


def deviance(rate, counts):
    return 2 * (stats.poisson.logpmf(counts, counts) - stats.poisson.logpmf(counts, rate)).sum()


@pytest.mark.parametrize(("dtype", "n"), SIZES)
def test_chi2(mode, dtype, n):
    arrays = np.random.default_rng(n).uniform(1, 3, (3, n)).astype(dtype)
    predicted, observed, sigma = arrays.astype(float)
    expected = -2 * (stats.norm.logpdf(observed, predicted, sigma) - stats.norm.logpdf(0, 0, sigma))
    found = jax.jit(jax.value_and_grad(kernels.chi2))(*arrays)
    assert_close(found, (expected.sum(), 2 * (predicted - observed) / sigma**2), dtype)
    assert_close(kernels.chi2(*arrays), expected.sum(), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "n"), SIZES)
def test_cstat(mode, dtype, n):
    random = np.random.default_rng(n)
    rate = random.uniform(0.1, 5, n).astype(dtype)
    counts = random.poisson(rate)
    found = jax.jit(jax.value_and_grad(kernels.cstat))(rate, counts)
    assert_close(found, (deviance(rate.astype(float), counts), 2 - 2 * counts / rate), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "n", "p"), [(np.float64, 1, 1), (np.float64, 150, 21), (np.float32, 700, 3)]
)
def test_glm_loglike(mode, family, dtype, n, p):
    mean, distribution, log_density = FAMILIES[family]
    random = np.random.default_rng(n)
    X, beta = random.normal(size=(n, p)).astype(dtype), (random.normal(size=p) / 3).astype(dtype)
    expectation = mean(X.astype(float) @ beta)
    y = distribution.rvs(expectation, size=n, random_state=random).astype(dtype)
    loglike = functools.partial(kernels.glm_loglike, family=family)
    found = jax.jit(jax.value_and_grad(loglike))(beta, X, y)
    assert_close(found, (log_density(y, expectation).sum(), X.T @ (y - expectation)), dtype)


@pytest.mark.parametrize(
    ("dtype", "n", "p"),
    [(np.float64, 1, 1), (np.float64, 300, 3), (np.float64, 40, 70), (np.float32, 200, 20)],
)
def test_normal_equations(mode, dtype, n, p):
    random = np.random.default_rng(n)
    arrays = [random.normal(size=shape).astype(dtype) for shape in [(n, p), n, n]]
    J, r, weights = (x.astype(float) for x in arrays)
    expected = J.T @ np.diag(weights) @ J, J.T @ np.diag(weights) @ r
    assert_close(kernels.normal_equations(*arrays), expected, dtype)


@pytest.mark.slow
def test_cstat_at_the_edges(mode):
    each = jax.jit(jax.vmap(jax.value_and_grad(kernels.cstat)))
    rate = np.array([0, 1.5, 0, 1e-200, 4, -1, 1, np.nan])
    value, slope = each(rate, np.array([0, 0, 3, 2, 4, 0, -1, 0]))
    tiny = deviance(1e-200, 2)
    np.testing.assert_allclose(value, [0, 3, np.inf, tiny, 0, np.nan, np.nan, np.nan], 1e-13)
    np.testing.assert_allclose(slope[:5], [2, 2, -np.inf, -4e200, 0], 1e-13)


def test_cstat_keeps_its_digits_at_large_counts(mode):
    counts = 10.0 ** np.arange(1, 9)
    rate = counts + np.sqrt(counts) * (-1) ** np.arange(8)
    with mpmath.workdps(40):
        pairs = zip(map(mpmath.mpf, rate), map(mpmath.mpf, counts), strict=True)
        expected = [float(2 * (m - c + c * mpmath.log(c / m))) for m, c in pairs]
    np.testing.assert_allclose(jax.vmap(kernels.cstat)(rate, counts), expected, 1e-11)
    with_constant_counts = jax.jit(lambda rate: jax.vmap(kernels.cstat)(rate, counts))
    np.testing.assert_allclose(with_constant_counts(rate), expected, 1e-11)


def each_row(family, eta, y):
    def loglike(eta, y):
        return kernels.glm_loglike(eta[None], np.ones((1, 1)), y[None], family=family)

    return jax.jit(jax.vmap(jax.value_and_grad(loglike)))(*np.broadcast_arrays(eta, y))


def test_bernoulli_at_large_linear_predictors(mode):
    eta = np.tile([-1e300, -800, -40, -1e-9, 0, 40, 800, 1e300], 2)
    y = np.repeat([0.0, 1.0], 8)
    value, slope = each_row("bernoulli", eta, y)
    sign = 2 * y - 1
    np.testing.assert_allclose(value, special.log_expit(sign * eta), 1e-13)
    np.testing.assert_allclose(slope, sign * special.expit(-sign * eta), 1e-13)


def test_poisson_is_normalised_for_any_count(mode):
    y = np.array([0, 0.5, 1, 2, 3, 7, 7.999, 8, 9, 20, 171, 1e6, 1e40])
    value, _ = each_row("poisson", 0.0, y)
    np.testing.assert_allclose(value, -1 - special.gammaln(y + 1), 1e-13)
    value, _ = each_row("poisson", np.array([-800.0, -800.0, 800.0]), np.array([0.0, 2.0, 2.0]))
    np.testing.assert_allclose(value, [0, -1600 - np.log(2), -np.inf], 1e-13)


@pytest.mark.parametrize(("family", "y"), [("bernoulli", [-1, 1, 2]), ("poisson", [-1, 1, -0.5])])
def test_an_outcome_out_of_range_gives_nan(mode, family, y):
    assert np.isnan(each_row(family, 0.3, np.array(y))[0]).tolist() == [True, False, True]


def test_no_data(mode):
    empty, X = np.zeros(0), np.zeros((0, 2))
    assert kernels.chi2(empty, empty, 1.0) == kernels.cstat(empty, empty) == 0
    assert kernels.glm_loglike(np.ones(2), X, empty, family="poisson") == 0
    assert_close(kernels.normal_equations(X, empty, 1), (np.zeros((2, 2)), np.zeros(2)))


@pytest.mark.slow
def test_data_as_people_have_it(mode):
    table = pd.DataFrame({"one": 1, "dose": [0.5, 1.5, 2.5], "ill": [False, True, True]})
    found = kernels.glm_loglike([1, -1], table[["one", "dose"]], table.ill, family="bernoulli")
    assert_close(found, stats.bernoulli.logpmf(table.ill, special.expit(1 - table.dose)).sum())
    image = np.arange(6).reshape(2, 3)
    for counts in (image.astype(">i2"), jnp.asarray(image, np.uint8), jnp.asarray(image, np.int16)):
        assert_close(kernels.cstat(2.5, counts), deviance(2.5, image))
    assert_close(kernels.chi2(image, 1, [1, 2, 4]), (((image - 1) / [1, 2, 4]) ** 2).sum())
    assert_close(kernels.chi2(image.astype(np.float32), image + 1, 2.0), 1.5, np.float32)


def test_mixed_precision_computes_in_the_higher(mode):
    X = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
    found = kernels.glm_loglike(np.array([0.1, 0.2]), X, X[:, 0], family="gaussian")
    assert_close(found, stats.norm.logpdf(X[:, 0], X.astype(float) @ [0.1, 0.2]).sum())


def test_without_x64(mode):
    with jaxrig.override(x64=False):
        found = kernels.cstat([1.5, 4e9], np.array([2, 4_000_000_000]))
    assert_close(found, deviance(1.5, 2), np.float32)


@pytest.mark.slow
def test_any_counts(mode):
    @given(st.lists(st.tuples(st.floats(1e-3, 300), st.integers(0, 300)), min_size=5, max_size=5))
    def agrees(pairs):
        rate, counts = np.transpose(pairs)
        expected = 2 * special.kl_div(counts, rate).sum()
        np.testing.assert_allclose(kernels.cstat(rate, counts), expected, 1e-11, 1e-11)

    agrees()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: kernels.chi2(np.ones((3, 1)), np.ones(3), 1), ValueError, r"predicted \(3, 1\)"),
        (lambda: kernels.chi2(np.ones(3), np.ones(3), np.ones((2, 3))), ValueError, "sigma"),
        (lambda: kernels.cstat(np.ones(3), np.ones(4)), ValueError, r"counts \(4,\)"),
        (lambda: kernels.cstat(1j, 1), TypeError, "complex"),
        (lambda: kernels.cstat(1, ["a"]), TypeError, "counts is not an array of numbers"),
        (lambda: kernels.cstat(1, np.ma.masked_equal([0, 1], 0)), ValueError, "masked"),
        (
            lambda: kernels.glm_loglike([1], [[1]], [1], family="Poisson"),
            ValueError,
            "mean 'poisson'",
        ),
        (lambda: kernels.glm_loglike([1], [[1]], [[1]], family="poisson"), ValueError, r"\(n,\)"),
        (lambda: kernels.normal_equations([[1], [2]], [1, 2], np.eye(2)), ValueError, r"\(2, 2\)"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(("dtype", "small"), [(np.float32, 1e-36), (np.float64, 1e-306)])
def test_cstat_where_the_ratio_is_out_of_range(mode, dtype, small):
    rate, counts = np.array([[1e4, small], [small, 1e4]], dtype)
    expected = [2e4, 2e4 * (np.log(1e4) - np.log(small) - 1)]
    np.testing.assert_allclose(
        jax.vmap(kernels.cstat)(rate, counts), expected, 8 * np.finfo(dtype).eps
    )


def test_options_that_are_equal_but_of_other_types(monkeypatch):
    monkeypatch.setattr("jaxrig.kernels._define.defined", {})
    times = kernels.define("times", reference=lambda x, *, c: x * c, launch=None)
    assert [times(np.int32(1), c=c).dtype.kind for c in (4, 4.0)] == ["i", "f"]
