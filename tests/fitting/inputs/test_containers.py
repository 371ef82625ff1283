"""Cubes, labelled arrays and arrays in files go in, and tables come out."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxrig
from jaxrig._inputs import lazy

from helpers import allows_failed_fits

dask_array, h5py, xr, zarr = map(pytest.importorskip, ["dask.array", "h5py", "xarray", "zarr"])

T = np.linspace(0, 1, 6)
SLOPES = np.arange(12.0).reshape(3, 4)
CUBE = SLOPES[..., None] * T
LABELLED = xr.DataArray(CUBE, {"y": [10, 20, 30], "x": list("abcd"), "t": T}, ("y", "x", "t"))


def line(p, t):
    return p["slope"] * t


def fit(ys, **options):
    return jaxrig.fit_many(line, T, ys, **{"p0": {"slope": 1}, "sigma": 1} | options)


@given(st.permutations(range(4)), st.integers(1, 3), st.data())
def test_lazy_rows_are_those_of_the_transposed_array(order, axes, data):
    array = np.arange(120).reshape(2, 3, 4, 5)
    want, rows = array.transpose(order), lazy.rows_of(array, axes, order)
    want = want.reshape(-1, *want.shape[axes:])
    scattered = st.lists(st.integers(0, len(want) - 1)).map(lambda x: np.array(x, int))
    index = data.draw(st.slices(len(want)) | scattered | st.integers(-2, 1))
    assert_array_equal(rows[index], want[index], strict=True)


@pytest.mark.slow
def test_a_cube_keeps_its_axes():
    sigma = 1 + SLOPES
    fits = fit(CUBE, set_axes=2, sigma=sigma, p0={"slope": SLOPES + 1}, per_set=("sigma", "p0"))
    assert_allclose(fits.params["slope"], SLOPES, atol=1e-9)
    assert_allclose(fits.stderr["slope"], sigma / np.linalg.norm(T))
    assert_allclose(fits.predict(), CUBE, atol=1e-9)
    assert_allclose(fits.profile("slope")[1], SLOPES + fits.stderr["slope"], rtol=1e-6)
    for rows in [1, (2, 3), np.s_[:, 1], np.s_[..., 1:], SLOPES > 4]:
        assert_allclose(fits[rows].predict(), SLOPES[rows][..., None] * T, atol=1e-9)
    assert "12 of 12" in repr(fits)


@pytest.mark.slow
def test_pooling_along_an_axis_warns():
    with pytest.warns(jaxrig.JaxrigWarning, match="raise set_axes by 1"):
        assert_allclose(fit(CUBE).params["slope"], SLOPES.mean(1))


@pytest.mark.slow
@pytest.mark.parametrize("is_lazy", [False, True])
def test_labels_go_in_and_come_out(is_lazy):
    cube, sigma = LABELLED.transpose("t", "y", "x"), (1 + LABELLED).transpose("x", "t", "y")
    cube, sigma = (x.chunk({"x": 3}) if is_lazy else x for x in (cube, sigma))
    fits = fit(cube, dim="t", sigma=sigma, mask=cube >= 0, per_set=("sigma", "mask"))
    dataset = fits.to_xarray()
    xr.testing.assert_allclose(dataset.slope, LABELLED.isel(t=-1, drop=True), atol=1e-9)
    assert_allclose(dataset.slope_stderr, ((T / (1 + CUBE)) ** 2).sum(-1) ** -0.5)
    xr.testing.assert_equal(fits[1:, 2].to_xarray(), dataset.isel(y=slice(1, None), x=2))
    row = fits.to_pandas().loc[20, "c"]
    assert (round(row["slope"], 6), row["status"], row["dof"]) == (6, "CONVERGED", 5)


@pytest.mark.slow
def test_a_frames_index_is_kept_and_a_parameter_keeps_its_name():
    frame = pd.DataFrame(CUBE[0], pd.Index(list("pqrs"), name="well"))
    table = jaxrig.fit_many(lambda p, t: p["dof"] * t, T, frame, {"dof": 1}, sigma=1).to_pandas()
    pd.testing.assert_index_equal(table.index, frame.index)
    assert_allclose(table[["dof", "fit_dof"]].T, [SLOPES[0], [5] * 4], atol=1e-9)
    assert jaxrig.fit(line, T, T, {"slope": 0}, sigma=1).to_pandas().shape == (1, 7)


@pytest.mark.slow
@pytest.mark.parametrize("is_frame", [False, True])
def test_an_index_of_several_levels_is_kept_in_a_file(is_frame, tmp_path):
    stacked = LABELLED.stack(pixel=("y", "x")).T
    fit(stacked.to_pandas() if is_frame else stacked).save(tmp_path / "fits")
    table = jaxrig.load(tmp_path / "fits").to_pandas()
    assert table.index.names == ["y", "x"]
    assert_allclose(table.slope[20, "c"], 6)


@pytest.mark.slow
@allows_failed_fits
def test_a_failed_set_of_a_cube_is_no_error_under_debug_nans():
    with jaxrig.override(debug_nans=True):
        fits = fit(np.where(SLOPES[..., None] == 5, np.nan, CUBE), set_axes=2)
        found = fits.band()[0], fits.profile("slope")[0], fits.aic
    assert all(np.isnan(x[1, 1]).all() for x in found)


@pytest.mark.slow
def test_errors_go_by_the_names_of_their_dimensions():
    images = xr.DataArray(np.arange(8.0).reshape(2, 2, 2), dims=("n", "u", "v"))
    sigma = xr.DataArray([0.1, 1], dims="u")
    want, constant = images.weighted(sigma**-2).mean(("u", "v")), lambda p, x: p
    for own, per_set in (sigma, ()), (sigma.expand_dims(n=2).T, "sigma"):
        fits = jaxrig.fit_many(
            constant, None, images, 0, sigma=own, dim=("u", "v"), per_set=per_set
        )
        assert_allclose(fits.params, want)
    assert_allclose(jaxrig.fit(constant, None, images[1], 0, sigma=sigma).params, want[1])
    x = images[0].T
    fits = jaxrig.fit_many(lambda p, x: p * x, x, images, 0, dim=("u", "v"))
    assert_allclose(fits.predict(x), fits.predict())
    with pytest.raises(ValueError, match="labelled 'cm' and y 'm'"):
        fit(LABELLED.assign_attrs(units="m"), dim="t", sigma=xr.DataArray(1, attrs={"units": "cm"}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ys": LABELLED, "dim": "t", "sigma": LABELLED.y}, "Add 'sigma' to per_set"),
        ({"ys": LABELLED, "dim": "t", "sigma": 1 + LABELLED.t[::-1]}, "another order along 't'"),
        ({"ys": dask_array.ma.masked_less(CUBE[0], 1)}, "mask of a dask array"),
        ({"ys": CUBE, "dim": "t"}, "no xarray.DataArray"),
        ({"ys": LABELLED, "dim": "time"}, "must name some of the dimensions"),
        ({"ys": CUBE, "set_axes": 4}, "fewer axes than set_axes"),
        ({"ys": CUBE, "set_axes": 2, "sigma": CUBE[0], "per_set": "sigma"}, r"axes of \(3, 4\)"),
        (
            {"ys": LABELLED, "dim": "t", "sigma": LABELLED[::-1], "per_set": "sigma"},
            "another order",
        ),
        ({"ys": LABELLED, "dim": "t", "sigma": LABELLED[0], "per_set": "sigma"}, "lacks the dim"),
    ],
)
def test_bad_axes(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fit(**options)


@pytest.fixture(params=["h5py", "zarr", "dask", "xarray"])
def stored(request, tmp_path):
    """Puts an array into a file, and opens that lazily."""

    def store(array):
        chunks = (min(len(array), 8), *array.shape[1:])
        if request.param == "zarr":
            return zarr.create_array(tmp_path / "a.zarr", data=array, chunks=chunks)
        dataset = file.create_dataset("a", data=array)
        if request.param == "h5py":
            return dataset
        chunked = dask_array.from_array(dataset, chunks)
        return chunked if request.param == "dask" else xr.DataArray(chunked)

    with h5py.File(tmp_path / "a.h5", "w") as file:
        yield store


@pytest.mark.slow
def test_map_and_its_kin_take_arrays_in_files(stored, tmp_path):
    array = np.random.default_rng(0).normal(size=(50, 3))
    xs = stored(array)
    assert_allclose(jaxrig.map(jnp.sum, xs, checkpoint=tmp_path / "run"), array.sum(1))
    assert_allclose(jaxrig.map(jnp.sum, array, checkpoint=tmp_path / "run"), array.sum(1))
    assert_allclose(jaxrig.map_sum(jnp.sum, xs), array.sum())
    assert_allclose(jaxrig.map_sum(jnp.sum, jaxrig.shard(xs)), array.sum())


@pytest.mark.slow
@pytest.mark.cpu
def test_a_cube_in_a_file_is_never_held_whole(stored, tmp_path):
    t, slopes = np.linspace(0, 1, 1000), np.arange(8000.0).reshape(800, 10)
    cube = stored(slopes[..., None] * t)  # 64 MB
    tracemalloc.start()
    try:
        fits = jaxrig.fit_many(line, t, cube, {"slope": 1}, sigma=1, set_axes=2, max_memory="6MB")
        assert_allclose(fits[fits.converged][4321].predict(), 4321 * t)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32e6
    assert_allclose(fits.params["slope"], slopes, atol=1e-7)
    fits.save(tmp_path / "fits")
    assert (tmp_path / "fits").stat().st_size < 1e6
    assert_allclose(jaxrig.load(tmp_path / "fits", model=line, ys=cube)[1, 2].predict(), 12 * t)
