"""Models that cannot be traced are called on the host, and differenced."""

import functools
import math
import pickle
import threading
import time

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import numpyro.distributions as dist
import pytest
from lmfit import lineshapes
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import solve_ivp

import jaxrig

from helpers import allows_failed_fits

T = np.linspace(0, 10, 60)
NOISE = np.random.default_rng(0).normal(size=len(T))
START = {"height": 1.0, "life": 1.0}


def exact(p, t):
    return p["height"] * jnp.exp(-t / p["life"])


def opaque(p, t):
    assert type(t) is np.ndarray
    return np.array([p["height"] * math.exp(-x / p["life"]) for x in t])


Y = 3 * np.exp(-T / 2) + 0.05 * NOISE


def oscillator(x, stiffness, damping, first):
    def field(t, u):
        return u[1], -stiffness * u[0] - damping * u[1]

    return solve_ivp(field, (0, 10), [first, 0], t_eval=x).y[0]


PEAK = {"amplitude": 5, "center": 4.5, "sigma": 0.5}, {"amplitude": 3, "center": 4, "sigma": 1}


@pytest.mark.parametrize(
    ("f", "true", "start"),
    [
        (lineshapes.voigt, PEAK[0] | {"gamma": 0.3}, PEAK[1] | {"gamma": 0.5}),
        (lineshapes.gaussian, *PEAK),
        (
            oscillator,
            {"stiffness": 2, "damping": 0.3, "first": 1},
            {"stiffness": 1.7, "damping": 0.5, "first": 0.8},
        ),
    ],
)
@pytest.mark.slow
def test_it_agrees_with_lmfit_in_about_as_many_calls(f, true, start):
    @functools.wraps(f)
    def counted(x, **p):
        calls.append(None)
        return f(x, **p)

    y, calls = f(T, **true) + 0.03 * NOISE, []
    peer = lmfit.Model(counted, ["x"], list(start)).fit(y, lmfit.create_params(**start), x=T)
    peers_calls, calls = len(calls), []
    best = jaxrig.fit(lambda p, x: counted(x, **p), T, y, start)
    assert best.model_kind == "black box"
    assert len(calls) <= 1.5 * peers_calls
    for name, found in peer.params.items():
        assert abs(best.params[name] - found.value) < 1e-3 * found.stderr
        assert_allclose(best.stderr[name], found.stderr, rtol=1e-3)


def test_the_result_names_the_line(tmp_path):
    def model(p, t):
        decay = np.exp(-t / p["life"])
        return p["height"] * decay if p["life"] > 0 else 0 * t

    best = jaxrig.fit(model, T, Y, START)
    line = f"test_black_boxes.py:{model.__code__.co_firstlineno + 2} in model: return p["
    best.save(tmp_path / "fit.npz")
    for fit in best, jaxrig.load(tmp_path / "fit.npz"), jaxrig.fit(model, T, Y, START):
        assert line in fit.untraced_line
        assert "black box" in str(fit)
        assert line in str(fit)


@pytest.mark.slow
def test_all_that_follows_a_fit_agrees_with_exact_derivatives(tmp_path):
    best, twin = (jaxrig.fit(model, T, Y, START, sigma=0.05) for model in (opaque, exact))
    for follow in (
        lambda fit: (fit.params, fit.covariance, fit.p_value),
        lambda fit: (fit.band(), fit.band(T[:7] + 0.5), fit.predict(), fit.residuals + 10),
        lambda fit: (fit.profile(), fit.contour("height", "life", points=8)),
        lambda fit: fit.profile(lambda p: math.log(p["life"])),
        lambda fit: fit.derive(lambda p: {"half": math.log(2) * math.fabs(p["life"])}),
        lambda fit: fit.bootstrap(20, key=0).replicates,
        lambda fit: fit.bootstrap(20, key=0, method="pairs").interval(),
    ):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4), follow(best), follow(twin))
    best.save(tmp_path / "fit.npz")
    for again in pickle.loads(pickle.dumps(best)), jaxrig.load(tmp_path / "fit.npz", model=opaque):
        assert_allclose(again.predict(T[:3]), twin.predict(T[:3]), rtol=1e-5)


@pytest.mark.parametrize(
    "given",
    [
        {"likelihood": "poisson"},
        {"likelihood": lambda mean, p: dist.StudentT(4, mean, 3.0)},
        {"fixed": "height"},
        {"mask": T < 8, "errors": "sandwich"},
        {"starts": 3},
    ],
)
@pytest.mark.slow
def test_other_kinds_of_fit(given):
    y, start = np.random.default_rng(1).poisson(100 * np.exp(-T / 3)), {"height": 90, "life": 2}
    best, twin = (jaxrig.fit(model, T, y, start, **given) for model in (opaque, exact))
    assert_allclose(best.params["life"], twin.params["life"], rtol=1e-5)
    assert_allclose(best.covariance, twin.covariance, rtol=1e-3)


@pytest.mark.parametrize(
    ("unit", "epoch", "height"), [(1, 0, 1), (1e-12, 0, 1e-20), (1e9, 0, 1e25), (1e-2, 2459000, 1)]
)
def test_steps_suit_each_parameters_scale(unit, epoch, height):
    def peak(p, t, xp=np):
        width = p[2] if xp is jnp else float(p[2])
        return p[0] * xp.exp(-0.5 * ((t - p[1]) / width) ** 2) + p[3]

    t = epoch + unit * (T - 5)
    y = peak([height, epoch + 0.3 * unit, unit, 0], t) + 0.02 * height * NOISE
    start = [0.7 * height, epoch, 1.5 * unit, 0]
    best, twin = (
        jaxrig.fit(peak, t, y, start),
        jaxrig.fit(lambda p, t: peak(p, t, jnp), t, y, start),
    )
    assert (best.model_kind, twin.model_kind) == ("black box", "jax")
    assert (abs(best.params - twin.params) < 1e-3 * twin.stderr).all()
    assert_allclose(best.stderr, twin.stderr, rtol=1e-3)


@pytest.mark.parametrize("rounded", [lambda y: y.astype(np.float32), lambda y: y.round(6)])
@pytest.mark.slow
def test_steps_suit_a_model_that_has_few_digits(rounded):
    best = jaxrig.fit(lambda p, t: rounded(opaque(p, t)), T, Y, START)
    twin = jaxrig.fit(exact, T, Y, START)
    assert abs(best.params["life"] - twin.params["life"]) < 0.03 * twin.stderr["life"]
    assert_allclose(best.covariance, twin.covariance, rtol=0.03)


@pytest.mark.slow
def test_no_step_leaves_the_bounds():
    def model(p, t):
        if type(t) is np.ndarray and isinstance(p["life"], float):
            seen.append(p["life"])
        return opaque(p, t)

    seen, bounds = [], {"life": (1, 1.5)}
    best = jaxrig.fit(model, T, Y, START, bounds=bounds)
    best.band(), best.band(T[:2]), best.profile(), best.bootstrap(5, key=0)
    jaxrig.minimize(lambda p: ((model(p, T) - Y) ** 2).sum(), START, bounds=bounds).profile()
    assert best.at_bound["life"]
    assert (min(seen), max(seen)) == (1, 1.5)


@pytest.mark.slow
def test_each_set_keeps_to_its_own_bounds():
    def model(p, x):
        most = float(x["most"])
        beyond.append(float(p["life"]) > most)
        return opaque(p, x["t"])

    most, beyond = np.array([1.2, 1.5]), []
    x, bounds = {"t": np.stack([T, T]), "most": most}, {"life": (0.5, most)}
    fits = jaxrig.fit_many(model, x, [Y, Y], START, bounds=bounds, per_set=("x", "bounds"))
    assert_allclose(fits.params["life"], most)
    assert not any(beyond)


@pytest.mark.parametrize("way", [{}, {"checkpoint": True}, {"backend": "shard_map"}])
@allows_failed_fits
@pytest.mark.slow
def test_many_sets_call_it_from_one_thread_at_a_time(way, tmp_path):
    def model(p, t):
        life = float(p["life"])
        overlaps.append(not lock.acquire(blocking=False))
        time.sleep(1e-5)
        lock.release()
        return p["height"] * np.exp(-t / life)

    lock, overlaps = threading.Lock(), []
    ys = np.outer(np.arange(1, 13), Y)
    ys[3, 0] = np.nan
    way = way | ({"checkpoint": tmp_path} if "checkpoint" in way else {})
    fits, twins = jaxrig.fit_many(model, T, ys, START, **way), jaxrig.fit_many(exact, T, ys, START)
    assert_allclose(fits.params["height"], twins.params["height"], rtol=1e-5)
    assert not any(overlaps)


@pytest.mark.slow
def test_under_jit_and_in_a_scope_of_float64():
    expected = jaxrig.fit(exact, T, Y, START).params["life"]
    found = jax.jit(lambda y: jaxrig.fit(opaque, T, y, START).params["life"])(Y)
    assert_allclose(found, expected, rtol=1e-5)
    with jaxrig.override(x64=False), pytest.warns(jaxrig.JaxrigWarning, match="float32"):
        assert_allclose(jaxrig.fit(opaque, T, Y, START).params["life"], expected, rtol=1e-3)


@pytest.mark.slow
def test_it_may_write_to_its_arguments_and_use_jax_and_indices():
    def model(p, x):
        x["t"] *= -1
        p["rates"][:] = 1 / p["rates"]
        return float(p["height"]) * jnp.exp(x["t"] * p["rates"][x["which"]])

    x, start = {"t": T, "which": np.arange(len(T)) % 2}, {"height": 1, "rates": [1, 1]}
    best = jaxrig.fit(model, x, 3 * np.exp(-T / 2), start)
    assert_allclose(best.params["rates"], 2, rtol=1e-6)
    assert_allclose(best.predict(), 3 * np.exp(-T / 2), rtol=1e-6)


@pytest.mark.slow
def test_an_error_in_a_trial_step_only_fails_that_step():
    def model(p, t):
        if p["life"] > 2.2:
            raise RuntimeError("too stiff")
        return opaque(p, t)

    best = jaxrig.fit(model, T, Y, {"height": 1, "life": 2.2})
    assert_allclose(best.params["life"], jaxrig.fit(exact, T, Y, START).params["life"], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (lambda p, t: np.exp(-t / p["lfie"]), KeyError),
        (lambda p, t: np.exp(-t) * p["life"] + misspelt, NameError),  # noqa: F821
        (lambda p, t: opaque(p, t) + 1 / int(p["life"] - 1), ZeroDivisionError),
        (lambda p, t: np.exp(-t / p["life"]) + t[1:], ValueError),
        (lambda p, t: opaque(p, t) if p["life"] < 1.5 else misspelt, NameError),  # noqa: F821
        (lambda p, t: opaque(p, t) if p["life"] < 1.5 else t[99], IndexError),
    ],
)
@pytest.mark.slow
def test_a_bug_is_raised_as_itself(model, kind):
    with pytest.raises(kind) as caught:
        jaxrig.fit(model, T, Y, START)
    assert type(caught.value) is kind
    with pytest.raises(kind):
        jaxrig.minimize(lambda p: ((model(p, T) - Y) ** 2).sum(), START)


@allows_failed_fits
@pytest.mark.slow
def test_a_search_that_stalls_probes_only_nearby():
    def model(p, t):
        seen.append(life := float(p["life"]))
        return p["height"] * np.exp(-t / 2) + 9 * abs(life - 2) * t + 1

    seen = []
    assert not jaxrig.fit(model, T, Y, {"height": 1, "life": 2.01}).converged
    assert 0.9 < min(seen) < max(seen) < 3.1


@pytest.mark.slow
def test_a_model_that_has_changed_is_refused():
    def model(p, t):
        return opaque(p, t) + floor

    floor = 0
    best = jaxrig.fit(model, T, Y, START)
    floor = 1
    with pytest.raises(ValueError, match="has changed"):
        best.profile()


@pytest.mark.parametrize("epoch", [0, 2459000])
@pytest.mark.slow
def test_minimize(epoch):
    def nll(p, data):
        return -stats.norm.logpdf(data, p["mean"], p["spread"]).sum()

    data, start = epoch + 0.5 * NOISE, {"mean": epoch + 1, "spread": 1}
    best = jaxrig.minimize(nll, start, args=(data,), bounds={"spread": (0, None)})
    error = data.std() / len(data) ** 0.5
    assert best.model_kind == "black box"
    assert_allclose([*best.params.values()], [data.mean(), data.std()], rtol=0, atol=1e-3 * error)
    assert_allclose([*best.stderr.values()], [error, error / 2**0.5], rtol=1e-3)
    fits = jaxrig.minimize_many(nll, start, np.stack([data, data + 1]), bounds={"spread": (0, 9)})
    assert_allclose(fits.params["mean"] - data.mean(), [0, 1], atol=1e-3 * error)


@pytest.mark.slow
def test_minimize_with_almost_collinear_parameters():
    t = 2459000 + T
    y = 0.1 * T + NOISE
    best = jaxrig.minimize(lambda p: ((float(p[0]) + p[1] * t - y) ** 2).sum() / 2, [0, 0])
    twin = jaxrig.fit(lambda p, t: p[0] + p[1] * t, t, y, [0, 0], sigma=1)
    assert (abs(best.params - twin.params) < 0.01 * twin.stderr).all()
    assert_allclose(best.stderr, twin.stderr, rtol=0.01)


@pytest.mark.slow
def test_a_posterior():
    best = jaxrig.fit(opaque, T[:15], Y[:15], START, sigma=0.05)
    with pytest.warns(jaxrig.JaxrigWarning, match="effective sample size|R-hat"):
        draws = best.sample(key=0, chains=2, warmup=100, draws=150).samples["life"]
    assert_allclose(draws.std(), best.stderr["life"], rtol=0.3)


@pytest.mark.slow
def test_nist(problems):
    """To a hundredth of a standard error, from the nearer start."""
    for name in sorted(problems.NIST_MODELS.keys() - {"Lanczos1"}):
        problem = problems.nist(name)
        compiled = jax.jit(problem.model)
        found = jaxrig.fit(
            lambda p, x: np.asarray(compiled(np.asarray(p), x)),  # noqa: B023
            *(problem.x, problem.y, problem.starts[1]),
        )
        assert found.model_kind == "black box"
        assert (abs(found.params - problem.certified) < 0.01 * problem.certified_stderr).all(), name
        assert_allclose(found.stderr, problem.certified_stderr, rtol=0.01, err_msg=name)
