"""Models that are written with NumPy are traced as they stand."""

import pickle

import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxrig
from jaxrig._fitting.models import numpy_functions

T = np.linspace(0.1, 5, 40)
NOISE = np.random.default_rng(0).normal(0, 0.02, len(T))
TRUE, START = [2.0, 1.5], [1.7, 1.2]


def scipys(model, y, start=START):
    found = optimize.least_squares(
        lambda p: model(p, T.copy()) - y, start, "3-point", xtol=1e-15, ftol=1e-15, gtol=1e-15
    )
    covariance = np.linalg.inv(found.jac.T @ found.jac) * 2 * found.cost / (len(y) - len(start))
    return found.x, covariance


def in_place(p, t):
    y = np.zeros_like(t)
    same = y
    y += p[0] * np.exp(-t / p[1])
    y[t > 4] = 0
    y[0] = p[0]
    t -= 1
    return same + 0.01 * t


def with_asarray(p, t):
    t = np.asarray(t, float)
    y = np.zeros(len(t))
    y += p[0] * scipy.special.j0(t) * np.exp(-t / p[1])
    return y + t[t > 2].mean()


def with_a_buffer(p, t):
    y, buffer = 0, np.empty(len(T))
    for k in 1, 2:
        buffer[:] = k * T
        y = y + p[k - 1] * np.sin(buffer * np.ones_like(t))
    return y


def with_a_default(p, t):
    try:
        floor = {}["floor"]
    except KeyError:
        floor = 0
    return p[0] * np.exp(-t / p[1]) + floor


TRACED = {
    "caught": with_a_default,
    "exp": lambda p, t: p[0] * np.exp(-t / p[1]),
    "where": lambda p, t: np.where(t < 2, p[0] * t, 2 * p[0] * np.exp((2 - t) / p[1])),
    "erf": lambda p, t: p[0] * scipy.special.erf(t / p[1]),
    "polyval": lambda p, t: np.polyval([p[0], p[1], 1], t),
    "methods": lambda p, t: p[0] * np.cos(t - t.mean()).clip(0, None) + p[1] * t.cumsum() / t.size,
    "complex": lambda p, t: np.abs(p[0] / (1 + 1j * t * p[1])),
    "matrix": lambda p, t: np.stack([np.sin(t), t], axis=1) @ p,
    "outer": lambda p, t: np.exp(-np.multiply.outer(t, p**-2)).sum(axis=1),
    "fft": lambda p, t: np.fft.irfft(np.fft.rfft(np.exp(-t / p[1])) * p[0]),
    "interp": lambda p, t: p[0] * np.interp(t / p[1], [0, 1, 9], [0, 1, 2]),
    "with jax": lambda p, t: p[0] * np.exp(-t / p[1]) * jnp.cos(t),
    "huge int": lambda p, t: p[0] * 10**30 * np.exp(-t / p[1]) / 1e30,
    "in place": in_place,
    "asarray": with_asarray,
    "buffer": with_a_buffer,
}


@pytest.mark.parametrize("model", TRACED.values(), ids=TRACED)
@pytest.mark.slow
def test_it_is_traced_and_agrees_with_scipy(model):
    y = np.asarray(model(np.array(TRUE), T.copy())) + NOISE
    best, (params, covariance) = jaxrig.fit(model, T, y, START), scipys(model, y)
    assert (best.model_kind, best.untraced_line) == ("numpy", None)
    assert "traced through NumPy" in str(best)
    assert_allclose(best.params, params, rtol=1e-6)
    assert_allclose(best.covariance, covariance, rtol=1e-4)


def through_a_view(p, t):
    y = p[0] * np.exp(-t / p[1])
    head = y[:5]
    head *= 2
    return y


def through_a_helper(p, t):
    def add_line(y):
        y += (p[0] - START[0]) * t + 1

    add_line(y := np.zeros(len(T)))
    return y + np.exp(-t / p[1])


def by_type(p, t):
    return p[0] * np.exp(-t / p[1]) * (2 if np.isscalar(p[0]) else 1)


def swallowing(p, t):
    try:
        decay = np.exp(-t / float(p[1]))
    except Exception:
        decay = 0 * t
    return p[0] * decay


def swallowing_with_the_same_value_at_the_start(p, t):
    try:
        height = max(p[0], START[0])
    except TypeError:
        height = START[0]
    return height * np.exp(-t / p[1]) + p[0] * t


LENGTH = np.ones(len(T)) * u.km


@pytest.mark.parametrize(
    "model",
    [
        through_a_view,
        through_a_helper,
        by_type,
        swallowing,
        swallowing_with_the_same_value_at_the_start,
        lambda p, t: (p[0] * LENGTH + np.exp(-t / p[1]) * 1000 * u.m).to_value(u.km),
        lambda p, t: p[0] * np.ma.array(np.exp(-t / p[1]), mask=t > 4).filled(0),
        lambda p, t: np.piecewise(t, [t < 2], [lambda t: p[0] * t.mean(), lambda t: p[1] / t]),
    ],
)
def test_what_a_trace_would_get_wrong_is_a_black_box(model):
    y = model(np.array(TRUE), T.copy()) + NOISE
    best = jaxrig.fit(model, T, y, START)
    assert best.model_kind == "black box"
    assert_allclose(best.params, scipys(model, y)[0], rtol=1e-4)


def test_the_twin_in_jax_gives_the_same_bits_and_shares_the_program(compilations):
    y = TRACED["exp"](TRUE, T) + NOISE
    twin = jaxrig.fit(lambda p, t: p[0] * jnp.exp(-t / p[1]), T, y, START)
    jaxrig.fit(TRACED["exp"], T, y, START)
    compilations.clear()
    best = jaxrig.fit(lambda p, t: p[0] * np.exp(-t / p[1]), T, y, START)
    assert twin.model_kind == "jax"
    assert not compilations
    assert np.array_equal(best.covariance, twin.covariance)


def test_no_module_is_patched():
    def model(p, t):
        seen.append((np.exp, np.asarray, hasattr(jax.core.Tracer, "__array_ufunc__")))
        return p * np.exp(-t)

    seen, before = [], (np.exp, np.asarray, False)
    assert jaxrig.fit(model, T, NOISE, 1).model_kind == "numpy"
    assert set(seen) == {before}


@pytest.mark.slow
def test_all_that_follows_a_fit_takes_numpy(tmp_path):
    model, y = TRACED["exp"], TRACED["exp"](TRUE, T) + NOISE
    best = jaxrig.fit(model, T, y, START)
    best.save(tmp_path / "fit.npz")
    for fit in (
        best,
        pickle.loads(pickle.dumps(best)),
        jaxrig.load(tmp_path / "fit.npz", model=model),
    ):
        assert fit.model_kind == "numpy"
        assert_allclose(fit.predict(T[:3] + 1), model(np.asarray(best.params), T[:3] + 1))
    value, error = best.derive(lambda p: np.log(p[1]))
    assert_allclose((value, error), (np.log(best.params[1]), best.stderr[1] / best.params[1]))
    assert_allclose(best.profile(lambda p: np.log(p[1])), np.log(best.profile(1)), rtol=1e-5)


def test_a_changed_global_and_other_data_are_seen():
    def model(p, t):
        return p * np.asarray(t) ** power

    for power in 1, 2:
        for t in T, T + 1:
            assert_allclose(jaxrig.fit(model, t, 3 * t**power, 1).params, 3)


@pytest.mark.slow
def test_many_sets_and_jit():
    model, ts = TRACED["exp"], np.stack([T, T + 1, T + 2])
    ys = np.stack([model(TRUE, t) + NOISE for t in ts])
    expected = [jaxrig.fit(model, t, y, START).params for t, y in zip(ts, ys, strict=True)]
    fits = jaxrig.fit_many(model, ts, ys, START, per_set="x")
    assert fits.model_kind == "numpy"
    assert_allclose(fits.params, expected)
    assert_allclose(
        jax.jit(lambda t, y: jaxrig.fit(model, t, y, START).params)(T, ys[0]), expected[0]
    )


@pytest.mark.slow
def test_minimize():
    def nll(p, data, is_twice):
        terms = np.log(p["s"]) + 0.5 * ((data - p["m"]) / p["s"]) ** 2
        return terms.sum() * (2 if is_twice is True else 1)

    best = jaxrig.minimize(nll, {"m": 0, "s": 1}, args=(T, True), bounds={"s": (0, None)})
    assert best.model_kind == "numpy"
    assert_allclose([best.params["m"], best.params["s"]], [T.mean(), T.std()])
    assert_allclose(best.stderr["m"], T.std() / np.sqrt(2 * len(T)))


def test_map_still_takes_only_jax():
    with pytest.raises(TypeError, match="__array__"):
        jaxrig.map(lambda x: np.exp(x), T)


def test_every_listed_function_exists_in_both_libraries():
    for module, names in numpy_functions._BY_MODULE.items():
        for name in names:
            assert numpy_functions.counterpart(getattr(__import__(module, fromlist=[name]), name))


@pytest.mark.parametrize(
    "name", sorted(numpy_functions._UFUNCS | numpy_functions._BY_MODULE["scipy.special"])
)
@pytest.mark.slow
def test_each_ufunc_means_the_same_in_jax(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    values = np.array([-2.5, -1, -0.3, 0.2, 0.5, 1, 1.5, 7.25])
    given = [values, values[::-1]][: ufunc.nin]
    if name.startswith(("bitwise", "invert")):
        given = [x > 0 for x in given]
    if name.startswith(("gammainc", "digamma", "gamma")):
        given = [abs(x) + 0.1 for x in given]
    with np.errstate(all="ignore"):
        assert_allclose(numpy_functions.counterpart(ufunc)(*given), ufunc(*given), 1e-12, 1e-16)


def test_a_long_loop_over_the_points_is_not_unrolled():
    def model(p, t):
        y = np.full_like(t, p[0])
        for k in range(1, len(t)):
            y[k] = y[k - 1] * np.exp((t[k - 1] - t[k]) / p[1])
        return y

    t = np.linspace(0, 5, 500)
    best = jaxrig.fit(model, t, 2 * np.exp(-t / 1.5), START)
    assert best.model_kind == "black box"
    assert_allclose(best.params, TRUE)


def test_an_index_past_the_end_of_x():
    with pytest.raises(IndexError, match="out of bounds"):
        jaxrig.fit(lambda p, t: p * (t - t[10]), T[:5], T[:5], 1)


def test_the_tail_of_a_steep_logistic_may_overflow():
    def fermi(t, height, edge, width):
        return height / (1 + np.exp((t - edge) / width))

    t, start = np.linspace(-1, 1, 2001), [1, 0, 8.6e-4]
    y = stats.logistic.sf(t, 0, 1e-3) + np.random.default_rng(0).normal(0, 0.01, len(t))
    with np.errstate(over="ignore"):
        expected = optimize.curve_fit(fermi, t, y, start)
        found = jaxrig.compat.curve_fit(fermi, t, y, start)
    assert (abs(found[0] - expected[0]) < 0.01 * np.sqrt(np.diag(expected[1]))).all()
