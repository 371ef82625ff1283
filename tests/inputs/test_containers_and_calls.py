"""Every kind of container, through every public call: the right value or a clear refusal."""

import astropy.units as u
import dask.array as da
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr
import zarr
from astropy.nddata import CCDData
from astropy.table import MaskedColumn
from astropy.utils.masked import Masked
from numpy.testing import assert_allclose
from quick_kernel import sampled, sampled_many

import jaxrig
from jaxrig._inputs import units
from jaxrig.compat import curve_fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")]

VALUES = np.array([1.0, 2, 90, 3, 2])
IS_BAD, ONES = VALUES > 50, np.ones(5)
UNITS = pint.UnitRegistry()


def level(p, x):
    return p + 0 * x


def squares(p, y):
    return jnp.sum((y - p) ** 2)


def streamed(fn, xs):
    return np.concatenate([ys for _, ys in jaxrig.imap(fn, xs, chunk_size=5)])


def found_nan(v):
    """At the first element that is over 50."""
    report = jaxrig.find_nan(lambda d: jnp.sqrt(50.0 - d["v"]), ({"v": v},))
    return VALUES.mean() * (report.index == (2,))


def like(wrap, values):
    """The plain values, with the unit that `wrap` gives, if any."""
    return values if (unit := units.of(wrap(values))) is None else values * unit


# Each gives the mean of its argument. `wrap` makes the container from an array of any shape.
HONOUR = {
    "fit y": lambda wrap: jaxrig.fit(level, ONES, wrap(VALUES), 1.0).params,
    "fit x": lambda wrap: jaxrig.fit(lambda p, x: p + 0 * x["v"], {"v": wrap(VALUES)}, VALUES, 1.0).params,
    "fit sigma": lambda wrap: jaxrig.fit(level, ONES, like(wrap, VALUES), 1.0, sigma=wrap(ONES)).params,
    "joint fit": lambda wrap: jaxrig.fit(lambda p, x: {"a": p}, None, {"a": wrap(VALUES)}, 1.0).params,
    "fit_many": lambda wrap: jaxrig.fit_many(level, ONES, wrap(VALUES[None]), 1.0).params[0],
    "fit_many, a list": lambda wrap: jaxrig.fit_many(level, ONES, [wrap(VALUES)], 1.0).params[0],
    "fit_many, a cube": lambda wrap: jaxrig.fit_many(level, ONES, wrap(VALUES[None, None]), 1.0, set_axes=2).params[0, 0],
    "curve_fit y": lambda wrap: curve_fit(lambda x, a: a + 0 * x, ONES, wrap(VALUES))[0][0],
    "curve_fit x": lambda wrap: curve_fit(lambda x, a: a + 0 * x[0], [wrap(VALUES)], VALUES)[0][0],
    "bootstrap": lambda wrap: jaxrig.bootstrap(lambda d: d["v"].mean(), {"v": wrap(VALUES)}, n=2, key=0).estimate,
}  # fmt: skip
REFUSE = {
    "map": lambda wrap: jaxrig.map(jnp.abs, wrap(VALUES)).mean(),
    "map, nested": lambda wrap: jaxrig.map(lambda d: d["a"][0], {"a": (wrap(VALUES),)}).mean(),
    "map args": lambda wrap: jaxrig.map(lambda x, d: d["v"].mean(), ONES, args=({"v": wrap(VALUES)},))[0],
    "imap": lambda wrap: streamed(jnp.abs, wrap(VALUES)).mean(),
    "map_sum": lambda wrap: jaxrig.map_sum(jnp.abs, wrap(VALUES)) / 5,
    "shard": lambda wrap: jaxrig.shard(wrap(VALUES)).gather().mean(),
    "replicate": lambda wrap: jaxrig.replicate(lambda key, d: d["v"].mean(), 1, key=0, args=({"v": wrap(VALUES)},))[0],
    "minimize": lambda wrap: jaxrig.minimize(squares, 1.0, args=(wrap(VALUES),)).params,
    "minimize_many": lambda wrap: jaxrig.minimize_many(squares, 1.0, wrap(VALUES[None])).params[0],
    "p0": lambda wrap: jaxrig.fit_many(level, like(wrap, ONES), np.ones((5, 5)), wrap(VALUES), per_set="p0").params.mean() * VALUES.mean(),
    "bounds": lambda wrap: jaxrig.fit_many(level, like(wrap, ONES), np.full((5, 5), 99), 0.0, bounds=(None, wrap(VALUES)), per_set="bounds").params.mean(),
    "predict": lambda wrap: jaxrig.fit(lambda p, x: p * x, like(wrap, ONES), ONES, 1.0).predict(wrap(VALUES)).mean(),
    "bootstrap args": lambda wrap: jaxrig.bootstrap(lambda d, v: v.mean(), ONES, n=2, key=0, args=(wrap(VALUES),)).estimate,
    "sample": lambda wrap: sampled(lambda d: d["v"].mean(), d={"v": wrap(VALUES)}),
    "sample_many": lambda wrap: sampled_many(jnp.mean, wrap(VALUES[None]))[0],
    "find_nan": lambda wrap: found_nan(wrap(VALUES)),
    "a kernel": lambda wrap: VALUES.mean() + jaxrig.kernels.chi2(VALUES, wrap(VALUES), 1.0),
}  # fmt: skip
CALLS = HONOUR | REFUSE


def bad_places(x):
    return np.broadcast_to(IS_BAD, x.shape).copy()


def numpys(x):
    return np.ma.array(x, mask=bad_places(x))


def in_pandas(x, dtype=None):
    if x.ndim > 2:
        pytest.skip("pandas has no cubes")
    return (pd.Series if x.ndim == 1 else pd.DataFrame)(x).astype(dtype or x.dtype)


def in_hdf5(x):
    return h5py.File.in_memory().create_dataset("x", data=x)


PLAIN = {
    "big-endian": lambda x: x.astype(">f8"),
    "uint8": lambda x: x.astype(np.uint8),
    "JAX": jnp.asarray,
    "pandas": in_pandas,
    "nullable pandas": lambda x: in_pandas(x, "Float64"),
    "xarray": xr.DataArray,
    "dask": da.from_array,
    "h5py": in_hdf5,
    "zarr": zarr.array,
    "astropy": lambda x: x * u.m,
    "Pint": lambda x: x * UNITS.m,
    "CCDData": lambda x: CCDData(x, unit="adu"),
    "nothing masked": lambda x: Masked(x, False),
}
MASKED = {
    "NumPy": numpys,
    "astropy": lambda x: Masked(x, bad_places(x)),
    "astropy quantity": lambda x: Masked(x * u.m, bad_places(x)),
    "MaskedColumn": lambda x: MaskedColumn(x, mask=bad_places(x)),
    "CCDData": lambda x: CCDData(x, mask=bad_places(x), unit="adu"),
    "Pint": lambda x: UNITS.Quantity(numpys(x), "m"),
    "xarray of astropy": lambda x: xr.DataArray(Masked(x, bad_places(x))),
    "dask": lambda x: da.from_array(numpys(x)),
    "pandas": lambda x: in_pandas(x, "Float64").mask(bad_places(x)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_container_gives_what_its_numbers_do(call):
    for kind, wrap in PLAIN.items():
        if not ("pandas" in kind and "cube" in call):
            assert_allclose(CALLS[call](wrap), VALUES.mean(), rtol=1e-6, err_msg=kind)


@pytest.mark.parametrize("kind", MASKED)
@pytest.mark.parametrize("call", CALLS)
def test_a_mask_is_honoured_or_refused(call, kind):
    is_sliced = kind == "dask" and call in ("fit_many", "fit_many, a cube")
    if kind == "pandas" and call.startswith("fit_many"):  # NA is NaN, which fails that set
        assert np.isnan(CALLS[call](MASKED[kind]))
    elif call in REFUSE or is_sliced or kind == "pandas":
        with pytest.raises(ValueError, match="mask"):
            CALLS[call](MASKED[kind])
    else:
        assert_allclose(CALLS[call](MASKED[kind]), VALUES[~IS_BAD].mean())


def test_a_mask_deep_in_lists_or_in_a_covariance():
    rows = [[list(numpys(VALUES))]]
    assert_allclose(jaxrig.fit_many(level, ONES, rows, 1.0, set_axes=2).params, 2)
    with pytest.raises(ValueError, match="1 masked values"):
        jaxrig.map(jnp.sum, rows)
    covariance = np.ma.array(np.eye(5), mask=IS_BAD | IS_BAD[:, None])
    assert_allclose(jaxrig.fit(level, ONES, VALUES, 1.0, sigma=covariance).params, 2)


def difference(d):
    return d["a"] - d["b"]


def times(p, x):
    return p * x


# Each takes two vectors that must line up, and gives 0 if they are equal.
PAIRED = {
    "map": lambda a, b: np.abs(jaxrig.map(difference, {"a": a, "b": b})).max(),
    "map_sum": lambda a, b: jaxrig.map_sum(lambda d: abs(difference(d)), {"a": a, "b": b}),
    "map args": lambda a, b: jaxrig.map(lambda x, a, b: abs(a - b).sum(), ONES, args=(a, b))[0],
    "fit x": lambda a, b: jaxrig.fit(times, a, b, 2.0).params - 1,
    "fit sigma": lambda a, b: jaxrig.fit(times, 0 * ONES, a, 1.0, sigma=b).deviance - 5,
    "joint fit": lambda a, b: jaxrig.fit(lambda p, x: {"u": p * x["u"]}, {"u": a}, {"u": b}, 2.0).params - 1,
    "curve_fit": lambda a, b: curve_fit(lambda x, p: p * x, a, b)[0][0] - 1,
    "fit_many points": lambda a, b: jaxrig.fit_many(times, a, as_row(b), 2.0).params[0] - 1,
    "fit_many sets": lambda a, b: np.ptp(jaxrig.fit_many(lambda p, x: p * x, a, as_row(b).T, 2.0, per_set="x").params),
    "minimize": lambda a, b: jaxrig.minimize(lambda p, a, b: squares(p * a, b), 2.0, args=(a, b)).params - 1,
    "minimize_many": lambda a, b: np.ptp(jaxrig.minimize_many(lambda p, d: squares(p, difference(d)), 1.0, {"a": a, "b": b}).params),
    "bootstrap": lambda a, b: jaxrig.bootstrap(lambda d: abs(difference(d)).sum(), {"a": a, "b": b}, n=2, key=0).estimate,
    "sample": lambda a, b: sampled(lambda a, b: abs(a - b).sum(), a, b=b),
    "sample_many": lambda a, b: np.ptp(sampled_many(difference, {"a": a, "b": b})),
    "find_nan": lambda a, b: jaxrig.find_nan(lambda a, b: jnp.sqrt(a - b), (a, b)) or 0,
    "a kernel": lambda a, b: jaxrig.kernels.chi2(a, b, 1.0),
}  # fmt: skip
SERIES = pd.Series(VALUES, list("pqrst"))
LABELLED = {"pandas": lambda x: x, "xarray": lambda x: x.rename_axis("well").to_xarray()}


def as_row(x):
    return x.to_frame().T if isinstance(x, pd.Series) else x.expand_dims("row")


@pytest.mark.parametrize("kind", LABELLED)
@pytest.mark.parametrize("call", PAIRED)
def test_labels_must_agree(call, kind):
    wrap = LABELLED[kind]
    assert_allclose(PAIRED[call](wrap(SERIES), wrap(SERIES.copy())), 0, atol=1e-8)
    for other in SERIES[::-1], SERIES.rename({"p": "z"}):
        with pytest.raises(ValueError, match=r"labels.*reindex"):
            PAIRED[call](wrap(SERIES), wrap(other))
    with pytest.raises(ValueError, match="another order"):
        PAIRED[call](SERIES, LABELLED["xarray"](SERIES[::-1]))


def test_labels_that_say_nothing_against_the_places_are_let_through():
    assert_allclose(PAIRED["fit sigma"](SERIES, pd.Series(VALUES)), 0, atol=1e-8)
    flux = pd.DataFrame(np.ones((2, 5)), columns=list("ugriz"))
    fits = jaxrig.fit_many(level, ONES, flux, 2.0, sigma=flux.add_suffix("_err"), per_set="sigma")
    assert_allclose(fits.params, 1)
    square = pd.DataFrame(np.eye(2), list("AB"), list("BC"))
    assert jaxrig.map(lambda x, a: x * a.sum(), ONES, args=(square,))[0] == 2
    assert jaxrig.map(lambda x, a: x * a.sum(), SERIES, args=(SERIES[::-1],))[0] == 98


def test_other_labels_that_must_line_up():
    table, square = SERIES.to_frame(), xr.DataArray(np.eye(2), dims=("u", "v"))
    with pytest.raises(ValueError, match=r"p0\['gain'\] has other labels than ys"):
        jaxrig.fit_many(level, 1, table, {"gain": SERIES.add_suffix("2")}, per_set="p0")
    with pytest.raises(ValueError, match="another order"):
        jaxrig.fit_many(level, 1, {"a": table, "b": table[::-1]}, 1.0)
    with pytest.raises(ValueError, match="another order"):
        jaxrig.fit(level, ONES, SERIES, 1.0, sigma=pd.DataFrame(np.eye(5), SERIES.index, SERIES.index[::-1]))  # fmt: skip
    with pytest.raises(ValueError, match="transpose"):
        jaxrig.map(difference, xr.Dataset({"a": square, "b": square.T}))
    with pytest.raises(ValueError, match="transpose"):
        jaxrig.fit(times, square.T, square, 1.0)


def first_less_last(d):
    first, *_, last = (x for name, x in d.items() if name in "ab")
    return first - last


# Each takes a table whose columns b and a differ by 1, and gives b - a if they are in that order.
BY_COLUMNS = {
    "map": lambda t: jaxrig.map(first_less_last, t)[0],
    "map args": lambda t: jaxrig.map(lambda x, t: first_less_last(t), ONES, args=(t,))[0, 0],
    "imap": lambda t: streamed(first_less_last, t)[0],
    "shard": lambda t: jaxrig.map_sum(first_less_last, jaxrig.shard(t)) / 5,
    "fit": lambda t: jaxrig.fit(lambda p, t: p * first_less_last(t), t, ONES, 2.0).params,
    "fit_many": lambda t: jaxrig.fit_many(lambda p, t: p * first_less_last(t), t, np.ones((5, 2)), 2.0, per_set="x").params[0],
    "predict": lambda t: jaxrig.fit(lambda p, t: p * first_less_last(t), t, ONES, 2.0).predict(t)[0],
    "minimize": lambda t: jaxrig.minimize(lambda p, t: squares(p, first_less_last(t)), 2.0, args=(t,)).params,
    "minimize_many": lambda t: jaxrig.minimize_many(lambda p, t: squares(p, first_less_last(t)), 2.0, t).params[0],
    "bootstrap": lambda t: jaxrig.bootstrap(lambda t: first_less_last(t).mean(), t, n=2, key=0).replicates[0],
    "sample": lambda t: sampled(lambda t: first_less_last(t).mean(), t),
    "sample_many": lambda t: sampled_many(first_less_last, t)[0],
    "find_nan": lambda t: jaxrig.find_nan(lambda t: jnp.sqrt(first_less_last(t)), (t,)) or 1,
}  # fmt: skip
FRAME = pd.DataFrame(
    {
        "b": VALUES + 1,
        "who": "night shift",
        "when": pd.Timestamp(0),
        "id": ["7"] + [None] * 4,
        "a": VALUES,
    }
)


@pytest.mark.parametrize("call", BY_COLUMNS)
def test_tables_keep_their_order_and_may_hold_text(call):
    for table in dict(FRAME), FRAME.to_xarray(), {"b": VALUES + 1, "a": VALUES}:
        assert_allclose(BY_COLUMNS[call](table), 1, rtol=1e-6)


def test_a_new_x_takes_the_order_of_the_fitted_one():
    x = {"b": VALUES + 1, "a": VALUES}
    fit = jaxrig.fit(lambda p, t: p * first_less_last(t), x, ONES, 2.0)
    assert_allclose(fit.predict(dict(reversed(x.items()))), 1)


@pytest.mark.parametrize("use", [lambda x: x == "night shift", lambda x: 2 * x, jnp.asarray])
def test_text_that_is_read_is_an_error(use):
    with pytest.raises(TypeError, match=r"xs\['who'\] holds text"):
        jaxrig.map(lambda row: use(row["who"]), dict(FRAME))


def test_a_fit_with_a_text_column_is_saved_in_its_order(tmp_path):
    def model(p, t):
        return p * first_less_last(t)

    jaxrig.fit(model, dict(FRAME), ONES, 2.0).save(tmp_path / "fit")
    assert_allclose(jaxrig.load(tmp_path / "fit", model=model).predict(), 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda xs: jaxrig.map(jnp.sum, xs),
        lambda xs: jaxrig.map(jnp.sum, {"frames": xs}),
        lambda xs: jaxrig.map(jnp.sum, [{"frame": x} for x in xs]),
        lambda xs: jaxrig.imap(jnp.sum, xs),
        lambda xs: jaxrig.map_sum(jnp.sum, xs),
        lambda xs: jaxrig.explain(jnp.sum, xs),
        jaxrig.shard,
        lambda xs: jaxrig.minimize_many(squares, 1.0, xs),
        lambda xs: jaxrig.bootstrap(jnp.mean, xs, n=2, key=0),
    ],
)
def test_a_list_of_arrays_is_ambiguous(call):
    with pytest.raises(TypeError, match=r"list of arrays.*np\.stack.*tuple"):
        call([VALUES, VALUES])


def test_lists_that_are_not_ambiguous():
    assert jaxrig.map(lambda d: d["v"], {"v": [1, 2], "who": ["day", "night"]}).tolist() == [1, 2]
    layers = {"layers": [np.ones((3, 2)), np.ones((3, 4))]}
    assert jaxrig.map(lambda d: sum(map(jnp.sum, d["layers"])), layers).tolist() == [6] * 3
    assert jaxrig.map(jnp.abs, [jnp.float64(-1), np.array(2.0)]).tolist() == [1, 2]
    spread = jaxrig.bootstrap(lambda d: [d.mean(), d.max()], ONES, n=2, key=0)
    assert spread.apply(sum).estimate == 2


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.uint32])
def test_narrow_integers_do_not_overflow_in_a_likelihood(dtype):
    x = np.full(2, min(np.iinfo(dtype).max, 10**6), dtype)
    square = float(x[0]) ** 2

    def nll(p, x):
        return squares(p, x**2 / square)

    found = [
        jaxrig.minimize(nll, 0.0, args=(x,)).params,
        jaxrig.minimize_many(nll, 0.0, x[None]).params[0],
        sampled(lambda x: x[0] ** 2 / square, x),
        sampled_many(lambda x: x**2 / square, x)[0],
    ]
    assert_allclose(found, 1, rtol=1e-6)
    assert jaxrig.map(jnp.square, x).dtype == dtype


def test_keys_of_the_old_style_stay_as_they_are():
    keys = jax.random.split(jax.random.PRNGKey(0), 3)
    right = jax.random.uniform(keys[1])
    found = jaxrig.minimize(lambda p, k: squares(p, jax.random.uniform(k[1])), 0.0, args=(keys,))
    assert_allclose([found.params, sampled(lambda k: jax.random.uniform(k[1]), keys)], right)
