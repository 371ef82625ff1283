"""Quantities give what their converted numbers do, or a message."""

import astropy.units as u
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pint
import pytest
from astropy.table import MaskedColumn, QTable
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose

import jaxrig
from jaxrig.compat import curve_fit

pytestmark = pytest.mark.filterwarnings("ignore::pint.UnitStrippedWarning")

Q = pint.UnitRegistry().Quantity
T = np.arange(1.0, 9)
Y = np.random.default_rng(0).normal(3 * T, 0.1)
SIGMA = np.full(8, 0.1)


def line(p, t):
    return p * t


@pytest.mark.parametrize(
    ("y", "sigma"),
    [
        (Y * u.m, 10 * u.cm),
        (Y * u.m, 0.1),
        (Y * u.m, (SIGMA * u.m).to("km")),
        (Y * u.ABmag, 100 * u.mmag),
        (Y * u.ABmag, 0.1 * u.ABmag),
        (Y * u.one, 10 * u.percent),
        (Q(Y, "m"), Q(10, "cm")),
        (Q(Y, "degC"), Q(100, "mK")),
        (Q(Y, "K"), Q(0.1, "degC")),
    ],
)
def test_sigma_is_converted_to_the_unit_of_y(y, sigma):
    found = jaxrig.fit(line, T * u.s, y, 1, sigma=sigma)
    assert_allclose((found.params, found.stderr), (T @ Y / (T @ T), 0.1 / np.linalg.norm(T)))


@pytest.mark.parametrize(
    "masked",
    [
        lambda values, mask: MaskedColumn(values, unit="cm", mask=mask),
        lambda values, mask: Masked(values * u.cm, mask=mask),
    ],
)
def test_a_quantity_keeps_its_mask(masked):
    found = jaxrig.fit(line, T, Y * u.m, 1, sigma=masked(100 * SIGMA, T > 5))
    assert_allclose((found.dof, found.stderr), (4, 0.1 / np.linalg.norm(T[:5])))
    rows = [masked(Y, T > 5), masked(Y, T > 6)]
    assert jaxrig.fit_many(line, T, rows, 1).dof.tolist() == [4, 5]


def test_each_sets_sigma_is_converted():
    ys, sigmas = np.array([Y, Y]) * u.m, [[10], [20]] * u.cm
    fits = jaxrig.fit_many(line, T, ys, 1, sigma=sigmas, per_set="sigma")
    assert_allclose(fits.stderr, np.array([0.1, 0.2]) / np.linalg.norm(T))


@pytest.mark.parametrize(
    ("y", "sigma"), [(Y * u.m, 1 * u.s), (Q(Y, "m"), Q(1, "s")), (Y * u.m, Q(1, "cm"))]
)
def test_a_sigma_of_another_kind_is_refused(y, sigma):
    with pytest.raises(ValueError, match=r"cannot be converted to m.*, the unit of y"):
        jaxrig.fit(line, T, y, 1, sigma=sigma)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jaxrig.fit(line, T, Y, 1, sigma=10 * u.cm), "sigma is in cm, but y has no unit"),
        (lambda: jaxrig.fit(line, (T * u.s, T * u.h), Y, 1), r"x\[0\] is in s and x\[1\] is in h"),
        (lambda: jaxrig.fit_many(line, T, [Y * u.m, Y * u.cm], 1), r"y\[1\] is in cm"),
        (lambda: jaxrig.fit_many(line, T, [Y * u.m], 1, sigma=1 * u.cm), "sigma is in cm"),
        (
            lambda: jaxrig.minimize(jnp.sum, 1, args=(Q(1, "m"), Q(1, "ft"))),
            r"args\[1\] is in foot",
        ),
    ],
)
def test_units_that_cannot_be_converted_are_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def shifted(p, t):
    return 3 * (t - p)


def squares(p, t):
    return jnp.sum((t - p) ** 2)


FITS = {
    "fit": lambda t, **start: jaxrig.fit(shifted, t, Y, **start).params,
    "fit_many": lambda t, **start: jaxrig.fit_many(shifted, t, [Y], **start).params[0],
    "groups": lambda t, **start: jaxrig.fit_many(shifted, t, Y, groups=0 * T, **start).params[0],
    "minimize": lambda t, **start: jaxrig.minimize(squares, args=(t,), **start).params,
    "minimize_many": lambda t, **start: jaxrig.minimize_many(squares, data=t[None], **start).params[0],
    "curve_fit": lambda t, **start: curve_fit(lambda t, p: shifted(p, t), t, Y, **start)[0][0],
}  # fmt: skip


@pytest.mark.parametrize("call", FITS.values(), ids=FITS)
@pytest.mark.parametrize(
    ("t", "start", "words"),
    [
        (T * u.s, {"p0": 500 * u.ms}, "p0 is in ms.* the data are in s"),
        (T * u.s, {"p0": 1 * u.s, "bounds": (0, 1 * u.h)}, r"bounds\[1\] is in h"),
        (T * u.s, {"p0": 1 * u.kHz}, "p0 is in kHz"),
        (T * u.s, {"p0": Q(1, "ms")}, "p0 is in millisecond"),
        (T, {"p0": 30 * u.deg}, "the data are in no unit"),
    ],
)
def test_a_parameter_in_a_unit_that_the_data_lack_is_refused(call, t, start, words):
    with pytest.raises(ValueError, match=words):
        call(t, **start)


@pytest.mark.parametrize("call", FITS.values(), ids=FITS)
def test_a_parameter_may_have_the_unit_of_the_data(call):
    # Each minimum lies below the lower bound.
    assert call(T * u.s, p0=7 * u.s, bounds=(6 * u.s, 9 * u.s)) == 6


def test_a_parameters_unit_must_be_the_only_one_of_its_kind_in_the_data():
    with pytest.raises(ValueError, match="the data are in m and nm"):
        jaxrig.fit(shifted, T * u.nm, Y * u.m, 1 * u.m)


def test_units_of_different_kinds_and_columns_named_unit_are_left_alone():
    x = T * u.s, T * u.kg, pd.DataFrame({"unit": T, "to": T})
    assert_allclose(jaxrig.fit(lambda p, x: p * x[0], x, Y * u.m, 1).params, T @ Y / (T @ T))


@pytest.mark.parametrize(
    ("quantity", "fitted", "new", "value"),
    [(u.Quantity, "s", "ms", 3000), (Q, "s", "ms", 3000), (Q, "degC", "K", 276.15)],
)
def test_a_new_x_is_converted_to_the_fits_unit(quantity, fitted, new, value):
    best = jaxrig.fit(line, quantity(T, fitted), 2 * T, 1, sigma=1)
    assert_allclose(best.predict(quantity([value], new)), 6)
    assert_allclose(best.band(quantity([value], new)), best.band(np.array([3.0])))
    with pytest.raises(ValueError, match="cannot be converted to the fit's"):
        best.predict(quantity([3], "kg"))


def test_each_column_of_a_new_table_is_converted():
    model = lambda p, x: p * x["t"] + x["m"]  # noqa: E731
    best = jaxrig.fit(model, dict(QTable({"t": T * u.s, "m": T * u.kg})), 3 * T, 1, sigma=1)
    assert_allclose(best.predict({"m": [500] * u.g, "t": [1] * u.min}), 120.5)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: jaxrig.fit(line, x, y, 1, sigma=1),
        lambda x, y: jaxrig.fit_many(line, x, [y], 1, sigma=1),
        lambda x, y: jaxrig.fit_many(line, x, y, 1, sigma=1, groups=0 * T),
    ],
)
def test_a_saved_fit_keeps_the_unit_of_x(call, tmp_path):
    call(T * u.s, 2 * T).save(tmp_path / "first")
    jaxrig.load(tmp_path / "first").save(tmp_path / "second")
    assert_allclose(jaxrig.load(tmp_path / "second", model=line).predict([3000] * u.ms), 6)


def test_a_saved_fit_keeps_the_order_of_a_frames_columns(tmp_path):
    frame, model = pd.DataFrame({"t": T, 7: T**2}), lambda p, x: p * x[:, 0]
    jaxrig.fit(model, frame, 2 * T, 1, sigma=1).save(tmp_path / "fit")
    loaded = jaxrig.load(tmp_path / "fit", model=model)
    assert_allclose(loaded.predict(frame), 2 * T)
    with pytest.raises(ValueError, match="paired by their places"):
        loaded.predict(frame[[7, "t"]])


def test_a_new_x_has_no_unit_if_the_fits_had_none():
    with pytest.raises(ValueError, match="x is in ms, but this result records no unit"):
        jaxrig.fit(line, T, Y, 1).predict([3000] * u.ms)
