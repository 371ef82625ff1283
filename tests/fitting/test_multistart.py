"""`starts=`: the lowest minimum from many starting points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import jaxrig

from helpers import allows_failed_fits


def sine(p, t):
    return p["height"] * jnp.sin(p["frequency"] * t + p["phase"])


def uneven_sine(seed, frequency=3.0):
    random = np.random.default_rng(seed)
    t = np.sort(random.uniform(0, 10, 60))
    return t, random.normal(2 * np.sin(frequency * t + random.uniform(-3, 3)), 0.3)


@pytest.mark.parametrize("factor", [7, 1 / 7])
@pytest.mark.parametrize("bounds", [None, {"frequency": (0, None)}, {"frequency": (0.1, 25)}])
@pytest.mark.slow
def test_the_frequency_of_a_sine_from_seven_times_off(factor, bounds):
    for seed in range(5):
        t, y = uneven_sine(seed)
        grid, start = np.linspace(0.1, 25, 5000), {"height": 1, "frequency": 3 * factor, "phase": 0}
        best = jaxrig.fit(sine, t, y, start, bounds=bounds, starts=50)
        expected = grid[signal.lombscargle(t, y, grid).argmax()]
        assert_allclose(abs(best.params["frequency"]), expected, atol=0.01)
        assert 1 <= best.starts_reached < 50
        assert f"{best.starts_reached} of 51 starts reached this minimum" in str(best)


def wells(p):
    return (p**2 - 1) ** 2 + 0.3 * p


@pytest.mark.slow
def test_minimize_under_jit_too_and_the_same_on_every_run():
    lowest = min(np.roots([4, 0, -4, 0.3]))
    assert jaxrig.minimize(wells, 1.0, bounds=(-2, 2)).params > 0
    first, second = (jaxrig.minimize(wells, 1.0, bounds=(-2, 2), starts=20) for _ in range(2))
    assert_allclose(first.params, lowest)
    assert first.to_dict() == second.to_dict()
    traced = jax.jit(lambda p: jaxrig.minimize(wells, p, bounds=(-2, 2), starts=20))(1.0)
    assert_allclose(traced.params, lowest)
    assert traced.starts_reached == first.starts_reached


@pytest.mark.slow
def test_each_of_many_sets_gets_what_it_would_alone(tmp_path):
    ts, ys = map(np.array, zip(*(uneven_sine(k, 1 + k) for k in range(4)), strict=True))
    given = {"p0": {"height": 1, "frequency": 1, "phase": 0}, "starts": 30}
    fits = jaxrig.fit_many(sine, ts, ys, per_set="x", **given)
    fits.save(tmp_path / "fits.npz")
    loaded = jaxrig.load(tmp_path / "fits.npz", model=sine)
    for k in range(4):
        alone = jaxrig.fit(sine, ts[k], ys[k], **given)
        assert_allclose(fits[k].deviance, alone.deviance)
        assert loaded[k].starts_reached == alone.starts_reached


@pytest.mark.parametrize("noise", [0, 0.1])
def test_one_minimum_is_reached_by_all_and_fixed_parameters_stay(noise):
    t = np.arange(9.0)
    y = 2 * t + 1 + noise * np.sin(t)
    best = jaxrig.fit(lambda p, t: p[0] * t + p[1] + p[2], t, y, [1, 1, 1], fixed=2, starts=8)
    assert (best.starts_reached, best.params[2]) == (9, 1)
    assert jaxrig.fit(lambda p, t: p * t, t, y, 1).starts_reached is None


@allows_failed_fits
def test_a_bad_start_does_not_stop_the_others():
    given = lambda p, t: jnp.sqrt(p - 2) * t, np.arange(3.0), [0, 1.0, 2], 1
    assert_allclose(jaxrig.fit(*given, starts=8).params, 3)
    failed = jaxrig.fit(*given, bounds=(0, 1), starts=8)
    assert (failed.status, failed.starts_reached) == (jaxrig.FitStatus.BAD_START, 0)


@pytest.mark.parametrize("starts", [-1, 2.5, True, [1, 2], 10**9])
def test_bad_counts(starts):
    with pytest.raises((TypeError, ValueError), match="starts="):
        jaxrig.minimize(wells, 1.0, starts=starts)


@allows_failed_fits
@pytest.mark.slow
def test_no_minimum_beats_a_lower_point_at_which_a_start_has_stalled():
    def nll(p):
        return jnp.minimum(jnp.maximum(3 * (p - 1), 1 - p), 1 + (p + 2) ** 2)

    assert not jaxrig.minimize(nll, 1.2).converged
    best = jaxrig.minimize(nll, 1.2, bounds=(-3, 3), starts=9)
    assert_allclose(best.params, 1, atol=1e-3)
