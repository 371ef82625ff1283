"""`fit_many` on a long table, against a loop over its groups."""

import pickle
import tracemalloc

import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose
from scipy import optimize

import jaxrig
from jaxrig._fitting.models import padding
from jaxrig.likelihoods import WStat

from helpers import allows_failed_fits

START = {"height": 2.0, "life": 1.5}


def decay(p, t):
    return p["height"] * np.exp(-t / p["life"])


def make_table(lengths, seed=0):
    random = np.random.default_rng(seed)
    wells = np.repeat([f"w{k:03}" for k in random.permutation(len(lengths))], lengths)
    table = pd.DataFrame({"well": wells, "t": random.uniform(0, 4, len(wells))})
    table["sd"] = random.uniform(0.02, 0.05, len(table))
    table["y"] = random.normal(3 * np.exp(-table.t / 2), table.sd)
    return table.sample(frac=1, random_state=seed)


TABLE = make_table([5, 6, 9, 17, 17, 30])


def fit_groups(model=decay, table=TABLE, start=START, **given):
    given = {"sigma": table.sd, "groups": table.well} | given
    return jaxrig.fit_many(model, table.t, table.y, start, **given)


def by_scipy(model, rows):
    def f(t, *p):
        return np.asarray(model(dict(zip(START, p, strict=True)), t), float)

    given = rows.t.to_numpy(), rows.y, [*START.values()], rows.sd, True
    return optimize.curve_fit(f, *given, xtol=1e-13, ftol=1e-13)


GRID = np.linspace(0, 9, 50)
BLUR = np.array([0.1, 0.8, 0.1])
MODELS = {
    "pointwise": ("numpy", decay),
    "mean": ("numpy", lambda p, t: decay(p, t - t.mean())),
    "last": ("numpy", lambda p, t: decay(p, t) + 0.1 * t[-1] - 0.2 * t[0]),
    "len": ("numpy", lambda p, t: decay(p, t) * len(t) / 10),
    "normalised": ("numpy", lambda p, t: p["height"] * (y := np.exp(-t / p["life"])) / y.max()),
    "jax": ("jax", lambda p, t: p["height"] * jnp.exp((jnp.median(t) - t) / p["life"])),
    "middle": ("jax", lambda p, t: p["height"] * jnp.exp(-t / p["life"]) + t[len(t) // 2] / 9),
    "each length": (
        "jax",
        lambda p, t: jnp.convolve(p["height"] * jnp.exp(-t / p["life"]), BLUR, "same"),
    ),
    "interp": ("jax", lambda p, t: p["height"] * jnp.interp(t, GRID, np.exp(-GRID)) ** p["life"]),
    "ones": ("black box", lambda p, t: p["height"] * t + p["life"] * np.ones(len(t))),
    "look-up": ("black box", lambda p, t: decay(p, t) * (1 + (len(t) in {6, 9}))),
    "parity": ("black box", lambda p, t: decay(p, t) * (2 if t.size % 2 == 0 else 1)),
    "asarray": ("black box", lambda p, t: decay(p, np.asarray(t) - t[-1])),
}


@pytest.mark.parametrize(("kind", "model"), MODELS.values(), ids=MODELS)
@pytest.mark.slow
def test_the_model_sees_only_its_own_group(kind, model):
    fits = fit_groups(model)
    table = fits.to_pandas()
    assert fits.model_kind == kind
    assert (table.index.name, list(table.index)) == ("well", sorted(set(TABLE.well)))
    for well, rows in TABLE.groupby("well"):
        params, covariance = by_scipy(model, rows)
        assert_allclose(table.loc[well, [*START]].astype(float), params, rtol=1e-4)
        assert_allclose(fits.loc[well].covariance, covariance, rtol=1e-3)
        assert fits.loc[well].dof == len(rows) - 2
        expected = model(fits.loc[well].params, rows.t.to_numpy())
        assert_allclose(np.asarray(fits.predict())[TABLE.well == well], expected)


def running_mean(a, t):
    last, means = jax.lax.scan(lambda mean, x: (a * mean + x,) * 2, 0.0, t)
    return means + last


OPERATIONS = """
    a * t.std() + t.prod() + t.min() + t.argmax() + (t > 0).all() + (t > 1).any() + t
    a * t[::-1] + t[jnp.argmin(t)]
    a * jnp.diff(t, prepend=0) + jnp.gradient(t) + jnp.roll(t, 2)
    jnp.cumsum(a * t) / jnp.trapezoid(t) + jnp.sort(t)
    a * t[:3].mean() + t[-3:].sum() + jnp.linspace(0, 1, t.size) + jnp.arange(t.shape[0])
    jnp.stack([t, a * t], 1) @ jnp.ones(2) + t @ t + jnp.polyval(jnp.array([a, 2.0]), t)
    jnp.logaddexp(a * t, 0) + jax.nn.softplus(a - t) + jnp.array([a, 2.0])[(t > 1).astype(int)]
    running_mean(a, t) + jax.lax.scan(lambda y, _: (y * a + t, None), t, length=3)[0]
"""


@pytest.mark.parametrize("text", [x.strip() for x in OPERATIONS.strip().splitlines()])
@pytest.mark.slow
def test_padding_changes_no_value_and_no_derivative(text):
    fn = eval(f"lambda a, t: {text}")
    types = 0.7, jax.ShapeDtypeStruct((padding.symbol(4),), float)
    jaxpr = jax.make_jaxpr(fn)(*types)

    def with_slope(fn):
        return jax.jit(lambda *args: jax.jvp(lambda a: fn(a, *args), (0.7,), (1.0,)))

    padded = with_slope(lambda a, t, n: padding.Padding(n, 16).evaluate(jaxpr, [a, t])[0])
    for n in 4, 11, 16:
        t = np.random.default_rng(n).uniform(0.5, 2, n)
        found = padded(np.pad(t, (0, 16 - n), constant_values=np.nan), n)
        assert_allclose(np.array(found)[:, :n], with_slope(fn)(t), rtol=1e-12)


@allows_failed_fits
def test_an_index_past_the_end_of_a_group_fails_it():
    fits = fit_groups(lambda p, t: decay(p, t) + 0 * t[8])
    assert list(fits.converged) == list(TABLE.groupby("well").size() > 8)


@pytest.mark.parametrize("name", ["last", "interp"])
@pytest.mark.slow
def test_hundreds_of_lengths_share_a_program(name, compilations):
    table = make_table(np.arange(5, 305))
    fits = fit_groups(MODELS[name][1], table)
    assert len(compilations) < 10
    rows = table[table.well == "w007"]
    assert_allclose([*fits.loc["w007"].params.values()], by_scipy(MODELS[name][1], rows)[0], 1e-5)


@pytest.mark.slow
def test_one_huge_group_pads_no_other():
    table = make_table([8] * 500 + [100_000])
    tracemalloc.start()
    fits = fit_groups(table=table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # one padded column would take 400 MB
    assert sorted(fits.dof.tolist()) == [6] * 500 + [99_998]
    assert_allclose(np.asarray(fits.residuals), (table.y - np.asarray(fits.predict())) / table.sd)


@pytest.mark.slow
def test_a_group_is_a_whole_fit():
    fits, rows = fit_groups(), TABLE[TABLE.well == "w002"]
    one, alone = fits.loc["w002"], jaxrig.fit(decay, rows.t, rows.y, START, sigma=rows.sd)
    for follow in (
        lambda fit: (fit.residuals, fit.band(), fit.band(np.arange(3.0)), fit.profile()),
        lambda fit: (fit.bootstrap(10, key=0).replicates, fit.p_value),
    ):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), follow(one), follow(alone))
    assert_allclose(np.array(fits.profile("life"))[:, 2], alone.profile("life"), rtol=1e-5)
    assert_allclose(np.array(fits.band(np.arange(3.0)))[:, 2], alone.band(np.arange(3.0)), 1e-5)
    assert_allclose(np.array(fits.band())[:, TABLE.well == "w002"], alone.band(), rtol=1e-5)


@pytest.mark.slow
def test_some_of_the_groups():
    fits = fit_groups()
    some, is_chosen = fits.loc[["w004", "w001"]], TABLE.well.isin(["w001", "w004"]).to_numpy()
    assert list(some.to_pandas().index) == ["w004", "w001"]
    assert_allclose(some.predict(), fits.predict()[is_chosen])
    assert_allclose(some[0].predict(), fits.loc["w004"].predict())
    assert list(fits.loc[fits.dof < 5].to_pandas().dof) == [x for x in fits.dof if x < 5]
    with pytest.raises(KeyError, match="Did you mean 'w004'"):
        fits.loc["W004"]


def test_a_changed_model_is_refused_for_one_group_and_kept_for_all():
    def model(p, t):
        return decay(p, t) + floor

    floor = 0
    fits = fit_groups(model)
    before, floor = fits.predict(), 1
    assert_allclose(fits.predict(), before)
    with pytest.raises(ValueError, match="has changed"):
        fits[0].predict()


@pytest.mark.slow
def test_saving_and_pickling(tmp_path):
    fits, path = fit_groups(mask=TABLE.t < 3.9), tmp_path / "fits.npz"
    fits.save(path)
    for again in jaxrig.load(path, model=decay), pickle.loads(pickle.dumps(fits)):
        pd.testing.assert_frame_equal(again.to_pandas(), fits.to_pandas())
        assert_allclose(again.residuals, fits.residuals)
    with pytest.raises(jaxrig.LoadError, match="other values"):
        jaxrig.load(path, model=MODELS["mean"][1])
    loaded = jaxrig.load(path)
    for label in "w003", ["w003", "w000"]:
        for source in loaded, fits:
            source.loc[label].save(path)
            assert_allclose(jaxrig.load(path, model=decay).residuals, fits.loc[label].residuals)
    one = pickle.loads(pickle.dumps(fits.loc["w003"]))
    assert_allclose(one.residuals, fits.loc["w003"].residuals)
    fits.save(path, data=False)
    assert_allclose(jaxrig.load(path, model=decay, ys=TABLE.y).residuals, fits.residuals)


@pytest.mark.slow
def test_a_checkpoint_resumes(tmp_path):
    first = fit_groups(checkpoint=tmp_path, starts=1)
    files = sorted(tmp_path.rglob("chunk*"))
    assert_allclose(fit_groups(checkpoint=tmp_path, starts=1).deviance, first.deviance)
    assert sorted(tmp_path.rglob("chunk*")) == files != []


@pytest.mark.parametrize(
    "labels",
    [
        lambda well: well.to_numpy(str),
        list,
        lambda well: well.str[1:].astype(int).to_numpy() * 10,
        lambda well: pd.to_datetime("2026-01-01") + pd.to_timedelta(well.str[1:].astype(int), "D"),
        lambda well: well.astype(pd.CategoricalDtype(["unused", *sorted(set(well))])),
        lambda well: xarray.DataArray(well.to_numpy(str)),
    ],
)
def test_kinds_of_label(labels):
    fits, groups = fit_groups(), labels(TABLE.well)
    found = fit_groups(groups=groups)
    assert_allclose(found.deviance, fits.deviance)
    assert found.loc[np.asarray(groups)[0]].deviance == fits.loc[TABLE.well.iloc[0]].deviance


def test_two_columns_of_labels():
    table = TABLE.assign(plate=TABLE.well > "w002", row=TABLE.well.str[1:].astype(int) % 3)
    expected = fit_groups()
    for groups in (
        table[["plate", "row"]],
        [table.plate, table.row],
        table.set_index(["plate", "row"]).index,
    ):
        fits = fit_groups(groups=groups)
        assert fits.to_pandas().index.equals(table.groupby(["plate", "row"]).size().index)
        assert_allclose(fits.loc[True, 1].deviance, expected.loc["w004"].deviance)
        assert_allclose(fits.loc[False].deviance, expected.deviance[:3])


def test_labels_that_are_tuples():
    fits = fit_groups(groups=TABLE.well.map(lambda well: (well, 1)))
    assert fits.loc["w002", 1].deviance == fits.deviance[2]


def test_columns_as_people_have_them():
    expected = fit_groups(table=TABLE[TABLE.t > 0.2]).params["life"]
    x = {"t": TABLE.t.to_numpy(), "name": TABLE.well, "scale": 1}
    y = np.ma.array(TABLE.y.where(TABLE.t > 0.2), mask=TABLE.t <= 0.2)
    fits = jaxrig.fit_many(
        lambda p, x: x["scale"] * decay(p, x["t"]), x, y, START, sigma=TABLE.sd, groups=TABLE.well
    )
    assert_allclose(fits.params["life"], expected)
    y, sigma = TABLE.y.to_numpy() * u.m, TABLE.sd.to_numpy() * 100 * u.cm
    fits = jaxrig.fit_many(decay, TABLE.t, y, START, sigma=sigma, groups=TABLE.well)
    assert_allclose(fits.deviance, fit_groups().deviance)


def test_later_edits_of_the_table_change_nothing():
    t = TABLE.t.to_numpy().copy()
    fits = jaxrig.fit_many(decay, t, TABLE.y, START, groups=TABLE.well)
    before = fits[0].predict()
    t[:] = 0
    assert_allclose(fits[0].predict(), before)


def test_counts_over_a_background():
    random = np.random.default_rng(0)
    y, background = random.poisson(60 * np.exp(-TABLE.t / 2) + 5), random.poisson(5, len(TABLE))
    start, rows = {"height": 50, "life": 2}, (TABLE.well == "w001").to_numpy()
    fits = jaxrig.fit_many(
        decay, TABLE.t, y, start, likelihood=WStat(background, 1), groups=TABLE.well
    )
    alone = jaxrig.fit(decay, TABLE.t[rows], y[rows], start, likelihood=WStat(background[rows], 1))
    assert_allclose(fits.loc["w001"].covariance, alone.covariance, rtol=1e-6)


def test_a_start_and_bounds_for_each_group():
    most = pd.Series(np.linspace(1, 1.5, 6), sorted(set(TABLE.well)))
    given = {"bounds": {"life": (0, most)}, "per_set": ("p0", "bounds")}
    assert_allclose(fit_groups(start={"height": 2, "life": most / 2}, **given).params["life"], most)
    with pytest.raises(ValueError, match="p0 has other labels"):
        fit_groups(start={"height": 2, "life": most[::-1]}, per_set="p0")


@allows_failed_fits
@pytest.mark.parametrize("name", ["pointwise", "asarray"])
def test_a_bad_group_fails_alone(name):
    table = pd.concat([TABLE, TABLE[:1].assign(well="a")], ignore_index=True)
    table.loc[(table.well == "w000").idxmax(), "t"] = np.nan
    fits = fit_groups(MODELS[name][1], table)
    assert list(fits.to_pandas().status) == ["TOO_FEW_POINTS", "BAD_DATA"] + ["CONVERGED"] * 5
    assert "the first at 'w000'" in str(fits)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"groups": "well"}, r"table\['name'\]"),
        ({"groups": TABLE.well.to_numpy()[1:]}, "a label for each"),
        ({"groups": TABLE.well.where(TABLE.t > 1)}, "no label for"),
        ({"groups": np.where(TABLE.t > 1, 1, np.nan)}, "no label for"),
        ({"groups": TABLE.well.sort_index()}, "another order"),
        ({"sigma": np.ones(3)}, "one entry for each"),
        ({"sigma": np.eye(len(TABLE))}, "not a matrix"),
        ({"mask": np.arange(len(TABLE))}, "A mask is true"),
        ({"set_axes": 2}, "leave set_axes"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_groups(**given)


def test_loc_serves_tables_and_cubes_too():
    ys = pd.DataFrame([[1.0, 3], [4, 8]], index=[10, 0])
    assert_allclose(jaxrig.fit_many(lambda p, x: p, None, ys, 0).loc[0].params, 6)
    coords = {"row": ["a", "b"], "column": [0.5, 1.5, 2.5]}
    cube = xarray.DataArray(np.arange(12.0).reshape(2, 3, 2), coords, ("row", "column", "t"))
    fits = jaxrig.fit_many(lambda p, x: p, None, cube, 0, dim="t")
    assert_allclose(fits.loc["b", 1.5].params, 8.5)
    assert_allclose(fits.loc["a"].params, [0.5, 2.5, 4.5])
    with pytest.raises(KeyError, match="no labels"):
        jaxrig.fit_many(lambda p, x: p, None, ys.to_numpy(), 0).loc[0]
