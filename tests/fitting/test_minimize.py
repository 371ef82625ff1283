import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxrig
from jaxrig import FitStatus

from helpers import allows_failed_fits

pytestmark = pytest.mark.slow


def test_an_unbinned_likelihood_over_shards():
    def nll(p, events):
        density = jax.scipy.stats.norm.logpdf
        return -jaxrig.map_sum(lambda x: density(x, p["mean"], p["<sd>"]), events)

    events = np.random.default_rng(0).normal(1e-15, 2e-15, 1001)
    mean, sd, n = events.mean(), events.std(), len(events)
    # From here the Hessian is indefinite, and a full step leads to a negative sd.
    found = jaxrig.minimize(nll, {"mean": 0, "<sd>": 1e-13}, args=(jaxrig.shard(events),))
    assert found.converged
    assert found.dof is None
    assert_allclose([found.params["mean"], found.params["<sd>"]], [mean, sd], rtol=1e-8)
    assert_allclose(found.covariance / sd**2 * n, np.diag([1, 0.5]), atol=1e-6)
    assert_allclose(found.deviance, n * (np.log(2 * np.pi * sd**2) + 1))
    assert "&lt;sd&gt;" in found._repr_html_()
    with pytest.raises(ValueError, match="a statistic that calls minimize"):
        found.bootstrap(9, key=0)
    events[700] = np.nan
    with pytest.raises(ValueError, match=r"args\[0\]\[700\] is nan"):
        jaxrig.minimize(nll, found.params, args=(jaxrig.shard(events),))


SURFACES = {
    "rosenbrock": lambda x, y: 100 * (y - x**2) ** 2 + (1 - x) ** 2,
    "wells": lambda x, y: x**2 + (y**2 - 1) ** 2,
    "tilted": lambda x, y: x**2 + (y**2 - 1) ** 2 + y / 2,
    "trough": lambda x, y: (x + 3 * y - 1) ** 2,
    "plain": lambda x, y: jnp.exp(-x) + y**2,
    "cliff": lambda x, y: jnp.where(x > 0, x, jnp.nan) + y**2,
    "walled": lambda x, y: jnp.where(x > 0.8, (x - 1) ** 2 / 2, jnp.nan) + y**2,
    "gorge": lambda x, y: jnp.where(abs(x - y) < 0.3, 50 * (x - y) ** 2 + y**2 / 2, jnp.nan),
    "ridge": lambda x, y: (y - x / 2) ** 2 - x**2,
    "coarse": lambda x, y: (1e8 * (x - 1e9) - 3) ** 2 + jnp.cosh(y),
    "gamma": lambda x, y: x - 3 * jnp.log(x) + y**2,
}


def surface(p, which, factor):
    """One program for all."""
    return factor * jax.lax.switch(which, list(SURFACES.values()), *p)


def minimize(name, start, factor=1.0, bounds=(None, None)):
    args = list(SURFACES).index(name), factor
    return jaxrig.minimize(surface, start, args=args, bounds=bounds)


@pytest.mark.parametrize("factor", [1e-30, 1.0, 1e30])
def test_rosenbrock(factor):
    found = minimize("rosenbrock", [-1.2, 1], factor)
    assert found.converged
    assert_allclose(found.params, 1, rtol=1e-6)
    assert_allclose(
        found.covariance * factor, np.linalg.inv(optimize.rosen_hess([1.0, 1.0])), rtol=1e-3
    )


def test_it_steps_back_from_a_nan():
    found = minimize("gamma", [1000, 1])
    assert found.converged
    assert_allclose(found.params, [3, 0], atol=1e-7)


def test_a_parameter_that_rounding_limits_does_not_stop_the_others():
    found = minimize("coarse", [1e9, 3])
    assert found.converged
    assert_allclose(found.params, [1e9, 0], rtol=1e-15, atol=1e-6)


@pytest.mark.parametrize("start", [[1, 1e-3], [1, 0], [0, 0]])
def test_it_leaves_a_saddle(start):
    assert_allclose(abs(minimize("wells", start).params), [0, 1], atol=1e-7)


@pytest.mark.parametrize(
    ("name", "status"),
    [("trough", FitStatus.SINGULAR), ("plain", FitStatus.SINGULAR), ("cliff", FitStatus.STALLED)],
)
@allows_failed_fits
def test_no_proper_minimum(name, status):
    assert minimize(name, [1, 1]).status == status


@allows_failed_fits
def test_a_function_that_falls_for_ever_fails_unless_it_is_bounded():
    assert not minimize("ridge", [1, 1]).converged
    found = minimize("ridge", [1, 1], bounds=(0, 4))
    assert found.converged
    assert_allclose(found.params, [4, 2])
    assert list(found.at_bound) == [True, False]
    assert_allclose(found.stderr, [np.inf, 0.5**0.5])


def test_a_profile_warns_of_a_lower_minimum():
    with pytest.warns(jaxrig.JaxrigWarning, match="local minimum"):
        minimize("tilted", [1, 1]).profile(1, 0.999999)


def test_a_profile_that_runs_into_nans_is_nan():
    assert_allclose(minimize("walled", [2, 1]).profile(0), [np.nan, 2], rtol=1e-6)


def test_a_profile_follows_a_narrow_way_between_nans():
    assert_allclose(minimize("gorge", [1, 1]).profile(0), [-(1.01**0.5), 1.01**0.5], rtol=1e-5)


@pytest.mark.parametrize("start", [0.0, 4.0, 8.0, 30.0])
def test_a_crest_on_a_bound_is_no_minimum(start):
    data = np.random.default_rng(0).normal(3, 2, 100)
    found = jaxrig.minimize(scatter, [3.0, start], args=(data,), bounds={1: (0, None)})
    assert found.converged
    assert_allclose(found.params[1], np.sqrt(data.var() - 1), 1e-6)


def test_a_scatter_that_is_best_at_zero():
    data = np.random.default_rng(0).normal(3, 0.5, 100)
    found = jaxrig.minimize(scatter, [3.0, 8.0], args=(data,), bounds={1: (0, None)})
    assert found.converged
    assert_allclose(found.params, [data.mean(), 0], atol=1e-6)


def scatter(p, data):
    variance = 1 + p[1] ** 2
    return jnp.sum((data - p[0]) ** 2 / variance + jnp.log(variance)) / 2


def negative_binomial(p, counts):
    mean, size, gammaln = p[0], 1 / p[1], jax.scipy.special.gammaln
    each = gammaln(counts + size) - gammaln(size) + size * jnp.log(size / (size + mean))
    return -jnp.sum(each + counts * jnp.log(mean / (size + mean)))


@pytest.mark.parametrize("seed", range(20))
@allows_failed_fits
def test_rounding_noise_that_hides_a_bound_gives_no_small_error(seed):
    """The counts vary less than Poisson ones, so the best dispersion is 0, to about 0.01."""
    counts = np.random.default_rng(seed).binomial(10, 0.4, 100).astype(float)
    found = jaxrig.minimize(negative_binomial, [1, 1], args=(counts,), bounds=(0, None))
    assert found.params[1] < 0.01
    if found.converged:  # where the noise stops a failed search depends on the compiler
        assert_allclose(found.params[0], counts.mean(), atol=0.01)
        assert found.at_bound[1] or found.stderr[1] > 1e-3


@allows_failed_fits
def test_no_dip_in_rounding_noise_passes_for_a_minimum():
    counts = np.random.default_rng(0).binomial(10, 0.4, (1000, 100)).astype(float)
    counts = counts[counts.var(axis=1) < 0.9 * counts.mean(axis=1)]
    fits = jaxrig.minimize_many(negative_binomial, [1, 1], counts, bounds=(0, None))
    is_sound = fits.at_bound[:, 1] | (fits.stderr[:, 1] > 1e-3)
    assert np.count_nonzero(fits.converged & ~is_sound) == 0


def test_a_number_in_args_does_what_it_does_in_python():
    def nll(p, digits, is_plain, length):
        return jnp.sum((p - np.arange(9)[:length] * 10**-digits) ** 2) + (is_plain is not True) * p

    for digits in 2, 3:
        found = jaxrig.minimize(nll, 1.0, args=(digits, True, 3))
        assert_allclose(found.params, 10**-digits, rtol=1e-5)
    fits = jaxrig.minimize_many(lambda p, y, n: (p - y * 10**-n) ** 2, 1.0, [2.0, 6], args=(2,))
    assert_allclose(fits.params, [0.02, 0.06])
    means = jaxrig.bootstrap(lambda y, n: y.mean() * 10**-n, np.ones(9), n=5, key=0, args=(2,))
    assert_allclose([means.estimate, *means.replicates], 0.01)
