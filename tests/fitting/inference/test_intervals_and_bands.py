"""What follows from a fit, against lmfit, iminuit and closed forms."""

import equinox as eqx
import iminuit
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxrig
from jaxrig import FitStatus

from helpers import allows_failed_fits

lmfit = pytest.importorskip("lmfit")
pytestmark = pytest.mark.slow

T = np.linspace(0.5, 5, 25)
Y = 3 * np.exp(-T / 2) + 0.3 + np.random.default_rng(0).normal(0, 0.1, T.size)
START = {"floor": 0.1, "height": 1.0, "life": 1.0}
GRID = np.linspace(0, 8, 7)


def decay(p, t):
    return p["height"] * jnp.exp(-t / p["life"]) + p["floor"]


def chi2(floor, height, life):
    return (((height * np.exp(-T / life) + floor - Y) / 0.1) ** 2).sum()


@pytest.fixture(scope="module")
def best():
    return jaxrig.fit(decay, T, Y, START, sigma=0.1)


def test_bands_derived_errors_and_criteria_agree_with_lmfit():
    model = lmfit.Model(lambda t, floor, height, life: height * np.exp(-t / life) + floor)
    params = model.make_params(**START)
    params.add("area", expr="height * life")
    want = model.fit(Y, params, t=T, fit_kws={"xtol": 1e-13, "ftol": 1e-13})
    found = jaxrig.fit(decay, T, Y, START)
    low, high = found.band(GRID, 0.95)
    assert_allclose(found.predict(GRID), want.eval(t=GRID), rtol=1e-6)
    assert_allclose((high - low) / 2, want.eval_uncertainty(t=GRID, sigma=0.95), rtol=1e-3)
    area = want.params["area"]
    assert_allclose(
        found.derive(lambda p: p["height"] * p["life"]), [area.value, area.stderr], 1e-4
    )
    assert_allclose([found.aic, found.bic], [want.aic, want.bic])
    assert found.names == ["floor", "height", "life"]
    assert_allclose(found.correlation[0, 2], want.params["floor"].correl["life"], rtol=1e-5)
    assert_allclose(found.residuals, Y - want.best_fit, atol=1e-6)


def test_the_profile_of_a_derived_quantity_is_that_of_a_parameter_in_its_place(best):
    def by_area(floor, area, life):
        return chi2(floor, area / life, life)

    minuit = iminuit.Minuit(by_area, 0.3, 6, 2)
    minuit.tol = 1e-6
    error = minuit.migrad().minos("area").merrors["area"]
    want = minuit.values["area"] + np.array([error.lower, error.upper])
    assert_allclose(best.profile(lambda p: p["height"] * p["life"]), want, rtol=1e-3)
    ends = np.array(best.profile("life", 0.99))
    assert_allclose(best.profile(lambda p: 1e-12 / p["life"], 0.99), 1e-12 / ends[::-1], 1e-5)


def test_a_derived_quantity_stops_at_a_bound_or_a_limit_of_its_own():
    bounded = jaxrig.fit(lambda p, x: p, None, [-0.5], 1, sigma=1, bounds=(0, None))
    assert_allclose(bounded.profile(lambda p: 2 * p + 1), [1, 2 * 1.25**0.5], atol=1e-6)
    free = jaxrig.fit(lambda p, x: p, None, [0.5], 1, sigma=1)
    assert_allclose(free.profile(lambda p: p**2), [0, 2.25], atol=1e-5)
    with pytest.raises(ValueError, match="2 numbers"):
        free.profile(lambda p: jnp.array([p, p]))


Z = stats.norm.ppf(0.975)
LIMIT = (0.09 + Z**2) ** 0.5 - 0.3  # of a parameter that is measured at -0.3, and bounded at 0


@pytest.mark.parametrize(
    ("y", "low", "fn", "want"),
    [
        ([-0.3], 0, lambda p: p[0] ** 2, [0, LIMIT**2]),
        ([-0.3], 0, lambda p: jnp.sqrt(p[0]), [0, LIMIT**0.5]),
        ([-0.3], 0, lambda p: jnp.log(p[0]), [-np.inf, np.log(LIMIT)]),
        ([0.5], 0, lambda p: jnp.log(p[0]), [-np.inf, np.log(0.5 + Z)]),
        ([0.5], 0, lambda p: jnp.sqrt(p[0]), [0, (0.5 + Z) ** 0.5]),
        ([-0.3, -0.3], 0, lambda p: p[0] * p[1], [0, ((0.09 + Z**2 / 2) ** 0.5 - 0.3) ** 2]),
        ([0], None, lambda p: 10 ** (9 * p[0]), [10 ** (-9 * Z), 10 ** (9 * Z)]),
        ([1, 1], None, lambda p: p[0] * p[1], [(1 - Z**2) / 2, (1 + Z / 2**0.5) ** 2]),
        ([0, 0], None, lambda p: p[0] * p[1], [-(Z**2) / 2, Z**2 / 2]),
        (
            [3, 1.2],
            None,
            lambda p: p[0] / p[1],
            [max(np.roots([1.44 - Z**2, -7.2, 9 - Z**2])), np.inf],
        ),
    ],
)
def test_derived_profiles_of_awkward_functions(y, low, fn, want):
    found = jaxrig.fit(lambda p, x: p, None, y, np.ones(len(y)), sigma=1, bounds=(low, None))
    assert_allclose(found.profile(fn, 0.95), want, rtol=1e-4)


def test_a_region_that_does_not_close_is_refused():
    found = jaxrig.fit(
        lambda p, x: jnp.array([p[0], jnp.tanh(p[1])]), None, [0, 0], [1, 1], sigma=1
    )
    for names in (0, 1), (1, 0):
        with pytest.raises(ValueError, match="does not close"):
            found.contour(*names, points=9)


def test_a_contour_agrees_with_minuits(best):
    minuit = iminuit.Minuit(chi2, 0.3, 3, 2)
    minuit.tol = 1e-6
    want = np.array(minuit.migrad().mncontour("floor", "life", cl=0.95, size=40))
    found = best.contour("floor", "life", 0.95, points=400)
    assert found.shape == (400, 2)
    assert (found[0] == found[-1]).all()
    distances = np.linalg.norm((want[:, None] - found) / np.ptp(found, axis=0), axis=2)
    assert distances.min(axis=1).max() < 0.01
    for floor, life in found[::20]:
        least = optimize.minimize_scalar(lambda h, a=floor, b=life: chi2(a, h, b)).fun
        assert_allclose(least - best.deviance, stats.chi2.ppf(0.95, 2), rtol=1e-4)


@pytest.mark.parametrize("names", [(0, 1), (1, 0)])
@pytest.mark.parametrize("centre", [0.5, -0.5])
def test_a_contour_runs_along_a_bound(names, centre):
    found = jaxrig.fit(lambda p, x: p, None, [centre, 0], [1, 1], sigma=1, bounds=([0, None], None))
    edge = found.contour(*names, level=0.9, points=200)[:, names]
    points = np.random.default_rng(1).uniform(-3, 3, (2000, 2))
    rise = ((points - [centre, 0]) ** 2).sum(1) - found.deviance
    is_inside = (rise < stats.chi2.ppf(0.9, 2)) & (points[:, 0] > 0)
    assert edge[:, 0].min() == 0
    assert np.count_nonzero(Path(edge).contains_points(points) != is_inside) <= 1


def test_a_contour_with_an_estimated_sigma_is_the_f_region():
    found = jaxrig.fit(lambda p, t: p[0] + p[1] * t, T, Y, [0, 0])
    offsets = found.contour(0, 1, 0.9, 9) - found.params
    distances = np.sum(offsets @ np.linalg.inv(found.covariance) * offsets, axis=1)
    assert_allclose(distances, 2 * stats.f.ppf(0.9, 2, 23), rtol=1e-4)


@allows_failed_fits
def test_many_fits_give_what_each_gives_alone(best):
    ys = np.array([Y, 2 * Y, Y * np.nan])
    fits = jaxrig.fit_many(decay, np.array([T, 2 * T, T]), ys, START, sigma=0.1, per_set="x")
    one = jaxrig.fit(decay, 2 * T, 2 * Y, START, sigma=0.1)

    def everything(fit):
        area = lambda p: p["height"] * p["life"]  # noqa: E731
        curves = fit.predict(), fit.predict(GRID), *fit.band(), *fit.band(GRID), fit.residuals
        return *curves, *fit.derive(area), *fit.profile(area), fit.correlation, fit.aic, fit.bic

    for many, alone in zip(everything(fits), everything(one), strict=True):
        assert_allclose(many[1], alone, rtol=1e-5, atol=1e-6)
        assert np.isnan(many[2]).all()


def test_a_new_x_is_refused_once_the_model_has_changed():
    state = {"power": 1}
    found = jaxrig.fit(lambda p, t: p * t ** state["power"], T, 2 * T, 1, sigma=1)
    state["power"] = 2
    assert_allclose(found.predict(), 2 * T)
    with pytest.raises(ValueError, match="has changed"):
        found.predict(GRID)


@allows_failed_fits
def test_an_undetermined_parameter_spoils_only_what_depends_on_it():
    found = jaxrig.fit(lambda p, t: p[0] + 0 * p[1] * t, T, Y, [0, 0, 4], sigma=0.5, fixed=2)
    assert_allclose(found.derive(lambda p: p * p[2])[1], [0.4, np.inf, 0])
    assert_allclose(np.diag(found.correlation), [1, np.nan, 1])


def test_minimize_many_has_profiles():
    def nll(life, data, scale):
        return jnp.sum(jnp.log(life) + scale * data["times"] / life)

    times = np.random.default_rng(2).exponential(size=(2, 3, 8))
    fits = jaxrig.minimize_many(nll, 1, {"times": times}, args=(2,), bounds=(0, None), set_axes=2)
    assert_allclose(fits.params, 2 * times.mean(-1), rtol=1e-7)
    assert_allclose(fits.stderr, fits.params / 8**0.5, rtol=1e-6)
    for end in fits.profile("p"):
        assert_allclose(16 * (np.log(end / fits.params) + fits.params / end - 1), 1, rtol=1e-5)
    assert_allclose(fits[1, 2].profile(0), np.array(fits.profile(0))[:, 1, 2])
    assert fits.bic is None


@allows_failed_fits
def test_a_status_prints_as_its_name_and_is_still_an_integer(best):
    fits = jaxrig.fit_many(decay, T, [Y, Y * np.nan], START)
    assert f"{best.status} {best.status!r} {best.status:d}" == "CONVERGED CONVERGED 0"
    assert (str(fits.status), str(fits.status[1])) == ("[CONVERGED BAD_DATA]", "BAD_DATA")
    assert (fits.status.tolist(), np.bincount(fits.status)[7], int(best.status)) == ([0, 7], 1, 0)
    assert "CONVERGED" not in str([fits.status.argsort(), fits.status + 0, fits.status.max()])
    assert FitStatus(fits.status.block_until_ready()[1]) is FitStatus.BAD_DATA
    assert jax.jit(lambda x: x + 1)(fits.status).tolist() == [1, 8]
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fits))


def test_bounds_and_fixed_name_subtrees():
    start = {"u": {"a": 1.0, "b": np.ones(2)}, "v": {"c": 1.0, "d": 1.0}}
    found = jaxrig.fit(
        lambda p, x: jnp.hstack(jax.tree.leaves(p)),
        *(None, np.full(5, 9), start),
        sigma=1,
        fixed="v",
        bounds={"u.a": (0, 3), "u": (0, 2)},
    )
    assert np.hstack(jax.tree.leaves(found.params)).tolist() == [3, 2, 2, 1, 1]


class Decay(eqx.Module):
    height: float
    life: jax.Array
    shape: callable
    order: int
    name: str = "decay"

    def __call__(self, t):
        return sum(self.height * self.shape(-t / self.life) for _ in range(self.order))


def test_a_module_may_hold_what_is_no_parameter(tmp_path):
    start, call = Decay(1, jnp.array(1.0), jnp.exp, 2), lambda module, t: module(t)
    found = jaxrig.fit(call, T, 3 * np.exp(-T / 2), start, sigma=0.01)
    assert found.names == ["height", "life"]
    assert_allclose(found.params(GRID), 3 * np.exp(-GRID / 2), rtol=1e-7)
    assert_allclose(found.derive(lambda module: module(0.0))[0], 3)
    assert_allclose(found.bootstrap(9, key=0).apply(lambda module: module(0.0)).estimate, 3)
    assert jax.jit(lambda fit: fit)(found).params.name == "decay"
    found.save(tmp_path / "fit")
    assert jaxrig.load(tmp_path / "fit").params["life"] == found.params.life
    assert_allclose(jaxrig.load(tmp_path / "fit", model=call, p0=start).params(0.0), 3)


def test_a_whole_number_that_the_model_can_vary_is_a_parameter():
    class Power(eqx.Module):
        height: int
        index: int

    found = jaxrig.fit(
        lambda p, t: p.height * (1 + t) ** p.index, T, 2.5 * (1 + T) ** 0.5, Power(1, 1), sigma=1
    )
    assert_allclose([found.params.height, found.params.index], [2.5, 0.5])


def test_the_plot_has_the_band(best):
    top, _ = best.plot(Figure().subplots(2), level=0.9)
    outline = top.collections[-1].get_paths()[0].vertices
    band = best.band(np.unique(outline[:, 0]), level=0.9)
    assert_allclose(
        [outline[outline[:, 0] == x, 1].min() for x in np.unique(outline[:, 0])], band[0]
    )
    assert_allclose(
        [outline[outline[:, 0] == x, 1].max() for x in np.unique(outline[:, 0])], band[1]
    )


def test_an_image_plots_as_an_image_and_named_sets_by_name():
    grid = np.mgrid[:4, :6].astype(float)
    image = grid[0] + np.random.default_rng(3).normal(size=(4, 6))
    found = jaxrig.fit(lambda p, grid: p * grid[0], grid, image, 0, sigma=1)
    left, right = found.plot(Figure().subplots(1, 2))
    assert_allclose(left.images[0].get_array(), image)
    assert_allclose(right.images[0].get_array(), found.residuals)
    ys = {"a": Y, "b": Y * 1j}
    joint = jaxrig.fit(lambda p, t: {"a": p * t, "b": 1j * p * t}, T, ys, 1, sigma=0.1)
    top, _ = joint.plot(Figure().subplots(2))
    assert [x.get_text() for x in top.get_legend().get_texts()] == ["a", "b, real", "b, imaginary"]


def test_all_profiles_at_once_are_those_of_minos():
    start = {"life": 1.0, "height": 1.0, "floor": 0.3}
    low, high = jaxrig.fit(decay, T, Y, start, sigma=0.1, fixed="floor").profile(level=0.9)
    minuit = iminuit.Minuit(chi2, 0.3, 3, 2)
    minuit.tol, minuit.fixed["floor"] = 1e-6, True
    assert list(low) == list(high) == list(start)
    assert (low["floor"], high["floor"]) == (0.3, 0.3)
    for name, error in minuit.migrad().minos(cl=0.9).merrors.items():
        found = np.array([low[name], high[name]]) - minuit.values[name]
        assert_allclose(found, [error.lower, error.upper], rtol=2e-3)


def test_all_profiles_of_many_fits_have_their_axes():
    ys = np.random.default_rng(0).normal(size=(2, 3, 4))
    low, high = jaxrig.fit_many(
        lambda p, x: p, None, ys, np.zeros(4), sigma=2, set_axes=2
    ).profile()
    assert_allclose([low, high], [ys - 2, ys + 2], atol=1e-5)


def test_a_scan_is_the_least_deviance_at_each_value(best):
    lives = [[4, 1.5, 2.0], [1.5, 0.8, 30]]
    values, rises = best.scan("life", lives)
    assert values.tolist() == lives
    for life, rise in zip(values.flat, rises.flat, strict=True):
        design = np.column_stack([np.ones_like(T), np.exp(-T / life)])
        assert_allclose(rise + best.deviance, chi2(*np.linalg.lstsq(design, Y)[0], life), rtol=1e-9)
    values, rises = best.scan("life")
    assert (len(values), values[20], rises[20]) == (41, best.params["life"], 0)
    assert_allclose(rises[[0, -1]], 9, rtol=1e-5)


def test_a_scan_keeps_within_the_bounds():
    found = jaxrig.fit(lambda p, x: p, None, [-0.5], 1, sigma=1, bounds=(0, None))
    values, rises = found.scan(0)
    assert (len(values), values[0]) == (21, 0)
    assert_allclose(rises, (values + 0.5) ** 2 - 0.25, atol=1e-12)
    with pytest.raises(ValueError, match=r"holds -1.0.*within the bounds"):
        found.scan(0, [1, -1])
