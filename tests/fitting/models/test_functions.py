"""Models as people write them: changed between fits, with awkward derivatives, or raising."""

import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import jaxrig
from jaxrig import FitStatus

from helpers import allows_failed_fits

pytestmark = pytest.mark.slow

X = np.arange(1.0, 9)
T = np.linspace(0, 10, 30)
NOISE = np.random.default_rng(0).normal(0, 0.1, 30)


class Instrument:
    def __init__(self, gain):
        self.gain = gain

    def model(self, p, x):
        return self.gain * p * x

    def scale(self, x):
        return self.gain * x


WAYS = {
    "a method": lambda it: jaxrig.fit(it.model, X, X, 1.0, sigma=1).params ** -1,
    "in x": lambda it: jaxrig.fit(in_x, {"it": it, "x": X}, X, 1.0, sigma=1).params ** -1,
    "fit_many": lambda it: jaxrig.fit_many(it.model, X, X[None], 1.0, sigma=1).params[0] ** -1,
    "minimize": lambda it: jaxrig.minimize(distance, 0.0, args=(it,)).params,
    "bootstrap": lambda it: jaxrig.bootstrap(gain_of, X, n=9, key=0, args=(it,)).replicates[0],
    "map": lambda it: jaxrig.map(apply, X, args=(it.scale,))[0],
}


def in_x(p, x):
    return x["it"].model(p, x["x"])


def distance(p, instrument):
    return (p - instrument.gain) ** 2


def gain_of(data, instrument):
    return instrument.scale(data).mean() / data.mean()


def apply(x, fn):
    return fn(x)


@pytest.mark.parametrize("way", WAYS)
def test_a_changed_attribute_is_seen(way):
    instrument = Instrument(2.0)
    assert_allclose(WAYS[way](instrument), 2)
    instrument.gain = 3.0
    assert_allclose(WAYS[way](instrument), 3)


def test_a_fit_keeps_its_model_and_a_changed_array_compiles_nothing(compilations):
    instrument = Instrument(np.full(8, 2.0))
    before = jaxrig.fit(instrument.model, X, 6 * X, 1.0, sigma=1)
    instrument.gain *= 3
    compilations.clear()
    after = jaxrig.fit(instrument.model, X, 6 * X, 1.0, sigma=1)
    assert not compilations
    assert_allclose([before.params, after.params], [3, 1])
    error = 1 / np.linalg.norm(2 * X)
    assert_allclose(before.profile(0), [3 - error, 3 + error], rtol=1e-6)
    assert_allclose(before.simulate(500, key=0).mean(0), 6 * X, atol=0.2)


def test_a_fit_can_be_pickled():
    best = jaxrig.fit(Instrument(2.0).model, X, 6 * X, 1.0, sigma=1)
    assert pickle.loads(pickle.dumps(best)).profile(0) == best.profile(0)


def test_a_new_lambda_compiles_nothing_and_leaves_nothing(compilations):
    def live_arrays_after_a_fit():
        jaxrig.fit(lambda p, x: p * jnp.sqrt(X) * x, X, X, 1.0, sigma=1)
        gc.collect()
        return len(jax.live_arrays())

    count = live_arrays_after_a_fit()
    compilations.clear()
    assert [live_arrays_after_a_fit() for _ in range(3)] == [count] * 3
    assert not compilations


def hill(p, dose):
    return p[0] + (p[1] - p[0]) / (1 + (dose / p[2]) ** p[3])


def diffusion(p, t):
    return (2 * p[0] * t) ** 0.5


@pytest.mark.parametrize(
    ("model", "truth", "start"),
    [
        (hill, [10, 1, 2, 1.3], [8, 0, 1, 1.5]),
        (hill, [10, 1, 2, 0.7], [8, 0, 1, 1.0]),
        (diffusion, [3], [1]),
    ],
)
def test_a_point_at_which_the_chain_rule_gives_zero_times_infinity(model, truth, start):
    y = model(truth, T) + NOISE
    params, covariance = optimize.curve_fit(lambda t, *p: model(p, t), T, y, start, ftol=1e-14)
    found = jaxrig.fit(model, T, y, start)
    assert found.converged
    assert_allclose(found.params, params, rtol=1e-5)
    assert_allclose(found.covariance, covariance, rtol=1e-4)


def test_many_sets_with_such_a_point():
    ys = np.random.default_rng(0).normal(diffusion([3], T), 0.1, (300, 30))
    fits = jaxrig.fit_many(diffusion, T, ys, [1])
    assert_allclose(fits.params[:, 0], (ys @ T**0.5 / T.sum()) ** 2 / 2)


@allows_failed_fits
def test_a_derivative_that_is_infinite_names_the_point_and_the_line():
    def onset(p, t):
        return jnp.sqrt(t - p["onset"])

    found = jaxrig.fit(onset, X[::-1], X, {"onset": 1.0})
    assert found.status == FitStatus.BAD_START
    assert "For y[7], the derivative by onset is -inf" in found.message
    assert (
        f"test_functions.py:{onset.__code__.co_firstlineno + 1}: return jnp.sqrt" in found.message
    )
    assert "gives nan for y[6]" in jaxrig.fit(onset, X[::-1], X, {"onset": 2.5}).message


def test_a_model_with_only_a_reverse_derivative():
    def exact(t, rate, size):
        return size / (1 + (2 * size - 1) * np.exp(-rate * t))

    def model(p, t):
        return odeint(lambda n, _, p: p[0] * n * (1 - n / p[1]), 0.5, t, p)

    y = exact(T, 0.8, 10) + NOISE
    params, covariance = optimize.curve_fit(exact, T, y, [0.5, 8], np.full(30, 0.1), True)
    for found in (
        jaxrig.fit(model, T, y, [0.5, 8], sigma=0.1),
        jaxrig.minimize(lambda p: jnp.sum((model(p, T) - y) ** 2) / 0.02, [0.5, 8]),
    ):
        assert found.converged
        assert_allclose(found.params, params, rtol=1e-5)
        assert_allclose(found.covariance, covariance, rtol=0.02)


def external(value_of, slope_of):
    """A function outside JAX, with its first derivative alone."""

    def call(fn, x):
        return jax.pure_callback(fn, jax.typeof(x), x, vmap_method="sequential")

    fn = jax.custom_jvp(lambda x: call(value_of, x))
    fn.defjvp(lambda x, dx: (call(value_of, *x), call(slope_of, *x) * dx[0]))
    return fn


def test_minimize_with_only_first_derivatives():
    rate, counts = external(np.exp, np.exp), np.array([4.0, 5, 6])
    found = jaxrig.minimize(lambda p: jnp.sum(rate(p) - counts * jnp.log(rate(p))), 1.0)
    assert found.converged
    assert_allclose([found.params, found.stderr], [np.log(5), 15**-0.5], rtol=1e-6)


@allows_failed_fits
def test_a_model_that_raises_fails_one_step_or_one_set():
    def tabulated(x):
        if x > 4:
            refused.append(float(x))
            raise LookupError("beyond the table")
        return np.exp(np.asarray(x))

    def model(p, x):
        return rate(p) * x

    rate, refused = external(tabulated, tabulated), []
    ys = np.outer([20, 20, 20], X)
    fits = jaxrig.fit_many(model, X, ys, [3.0, 0, 9], sigma=1, per_set="p0")
    assert set(refused) - {9}
    assert fits.status.tolist() == [FitStatus.CONVERGED] * 2 + [FitStatus.BAD_START]
    assert_allclose(fits.params[:2], np.log(20))
    assert "beyond the table" in fits[2].message
    with pytest.raises(Exception, match="beyond the table"):
        jaxrig.fit(model, X, ys[0], 9.0, sigma=1)


@pytest.mark.parametrize("form", [BCOO.fromdense, sparse.csr_array, sparse.coo_matrix])
def test_a_sparse_matrix_as_x(form):
    response = np.random.default_rng(0).poisson(0.7, (30, 3)).astype(float)
    y = response @ [1, 2, 3] + NOISE
    found = jaxrig.fit(lambda p, response: response @ p, form(response), y, [0, 0, 0])
    assert_allclose(found.params, np.linalg.lstsq(response, y)[0])


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (lambda p, t: t.at[0].set(0) if p[0] > 0 else t, r"test_functions.py:\d+ .* jnp.where"),
        (lambda t, a, b: a * t + b, r"lambda p, x: f\(x, \*p\)"),
        (lambda t, *p: p[0] * t + p[1], r"lambda p, x: f\(x, \*p\)"),
    ],
)
def test_a_model_that_cannot_be_called_is_told_what_to_change(model, advice):
    with pytest.raises(TypeError, match=advice):
        jaxrig.fit(model, T, NOISE, [1, 1])


def test_the_eager_setting_runs_the_model_on_values():
    def model(p, x):
        seen.append(isinstance(x, jax.core.Tracer))
        return p * x

    seen = []
    with jaxrig.override(eager=True):
        assert_allclose(jaxrig.fit(model, X, 3 * X, 1.0, sigma=1).params, 3)
    assert not all(seen)


def test_a_model_with_a_running_sum_is_fitted_rightly_on_any_device():
    """On a GPU, XLA can miscompile its fusion with the other sums."""
    t = np.linspace(0, 4, 64)
    design = np.column_stack([np.cumsum(np.exp(-t)), np.ones(64)])
    y = np.random.default_rng(0).normal(design @ [2, 1])
    found = jaxrig.fit(lambda p, t: jnp.cumsum(p[0] * jnp.exp(-t)) + p[1], t, y, [1, 0], sigma=1)
    assert_allclose(found.params, np.linalg.lstsq(design, y)[0], rtol=1e-6)
