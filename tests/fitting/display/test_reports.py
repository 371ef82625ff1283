"""What a fit prints, and what it draws."""

import astropy.table
import astropy.units as u
import dask.array
import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import jaxrig
from jaxrig._results.reports import with_error

matplotlib.use("agg")

T = np.array([0, 1, 2, 4, 5, 9.0])
Y = 3 * np.exp(-T / 2) + 0.02 * np.sin(7 * T)


def decay(p, t):
    return p[0] * np.exp(-t / p[1])


@pytest.fixture(autouse=True)
def _closing_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (2459000.123456789, 3.14e-5, ("2459000.123457", "0.000031")),
        (3.14159265, 0.0996, ("3.14", "0.10")),
        (12345.678, 321, ("12350", "320")),
        (5.0, 77123, ("5", "77000")),
        (224.58, 2.1e8, ("225", "2.1e+08")),
        (-0.0001, 0.5, ("0.00", "0.50")),
        (6.02214e23, 1.23e20, ("6.0221e+23", "1.2e+20")),
        (1.23456e-15, 2e-17, ("1.235e-15", "2.0e-17")),
        (2459000.5, 0, ("2459000.5", "0")),
        (1.23456789, np.inf, ("1.23457", "inf")),
    ],
)
def test_a_value_has_the_digits_that_its_error_warrants(value, error, shown):
    assert with_error(value, error) == shown


@given(st.floats(-1e30, 1e30), st.floats(1e-30, 1e30))
def test_no_rounding_is_a_notable_share_of_the_error(value, error):
    shown, spread = map(float, with_error(value, error))
    assert abs(shown - value) <= 0.051 * error + 1e-14 * abs(value)
    assert abs(spread - error) <= 0.051 * error


@pytest.mark.slow
def test_the_report():
    def model(p, t):
        return p["<a>"] + p["b"] * t + p["c"] * t**2 + p["d"]

    start = {"<a>": 0, "b": 0, "c": 0, "d": 0.125}
    best = jaxrig.fit(model, T + 20, Y, start, sigma=0.5, fixed="d", bounds={"c": (None, 0)})
    lines = str(best).splitlines()
    assert lines[3].endswith("at bound")
    assert lines[4].split() == ["d", "0.125", "fixed"]
    chance = stats.chi2.sf(best.deviance, 3)
    for text in str(best), best._repr_html_().replace("&lt;a&gt;", "<a>"):
        assert f"reduced {best.deviance / 3:.3g}, p-value {chance:.2g}." in text
        assert f"<a> and b {best.correlation[0, 1]:+.3f}" in text
    assert "<a>" not in best._repr_html_()
    assert "correlations" not in str(jaxrig.fit(decay, T, Y, [1, 1]))


def curve_of(axes):
    return next(x for x in axes[0].lines if x.get_label() == "fit").get_data()


@pytest.mark.parametrize("model", [decay, lambda p, t: decay(p, np.asarray(t) * float(p[0] > 0))])
@pytest.mark.slow
def test_the_curve_through_few_points_is_smooth(model):
    best = jaxrig.fit(model, T, Y, [1, 1])
    x, y = curve_of(best.plot())
    assert np.diff(x).max() < 0.05
    assert_allclose(y, decay(np.asarray(best.params), x))


@pytest.mark.parametrize(
    ("model", "t"),
    [(lambda p, t: decay(p, t - t.mean()), T), (lambda p, k: decay(p, T)[k], np.arange(len(T)))],
)
def test_a_model_that_is_no_function_of_each_x_is_drawn_at_the_points(model, t):
    best = jaxrig.fit(model, t, Y, [1, 1])
    assert_allclose(curve_of(best.plot()), (t, best.predict()))


def test_a_histograms_fit_is_drawn_as_steps():
    edges, counts = np.array([0, 1, 2, 3, 4.0]), [50, 33, 17, 12]
    by_edges = jaxrig.fit(
        lambda p, x: -np.diff(decay(p, x)), edges, counts, [99, 2], likelihood="poisson"
    )
    by_centres = jaxrig.fit(decay, edges[1:] - 0.5, counts, [50, 2], likelihood="poisson")
    for best in by_edges, by_centres:
        top, bottom = best.plot()
        steps = top.patches[0].get_data()
        assert_allclose(steps.edges, edges)
        assert_allclose(steps.values, best.predict())
        assert_allclose(bottom.lines[-1].get_xdata(), edges[1:] - 0.5)


SPECTRUM = xarray.DataArray(
    Y, {"t": ("t", T, {"units": "s"})}, name="f", attrs={"long_name": "Flux"}
)
COLUMNS = astropy.table.Table({"time": T * u.day, "flux": Y * u.Jy})


@pytest.mark.parametrize(
    ("x", "y", "labels"),
    [
        (T, Y, ("x", "y")),
        (dask.array.from_array(T), Y, ("x", "y")),
        (pd.Series(T, name="$5 or $\\oops"), pd.Series(Y, name="_y"), ("$5 or $\\oops", "_y")),
        (SPECTRUM.t, SPECTRUM, ("t (s)", "Flux")),
        (COLUMNS["time"], COLUMNS["flux"], ("time (d)", "flux (Jy)")),
        (T * u.nm, Y * u.K, ("x (nm)", "y (K)")),
    ],
)
def test_axes_are_labelled_from_the_data(x, y, labels, tmp_path):
    best = jaxrig.fit(decay, x, y, [1, 1])
    best.save(tmp_path / "fit.npz")
    for fit in best, jaxrig.load(tmp_path / "fit.npz", model=decay):
        top, bottom = fit.plot()
        assert (bottom.get_xlabel(), top.get_ylabel()) == labels
    top.figure.canvas.draw()
