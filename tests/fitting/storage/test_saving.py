"""Results in files, in pickles and in copies."""

import copy
import dataclasses
import json
import os
import pickle
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from fitting.storage import mended_jobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxrig
from jaxrig.likelihoods import PGStat, WStat

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "result_format_1"
X = np.linspace(1, 2, 8)
Y = np.array([3.0, 5, 4, 6, 9, 7, 8, 11])
START = {"a": 1.0, "b": np.ones(2)}
POWER = 1


def model(p, x):
    return p["a"] + p["b"][0] * x**POWER + p["b"][1]


def joint(p, x):
    return {"u": model(p, x["t"]), "v": 1j * model(p, x["matrix"] @ x["t"]) * len(x["name"])}


def nll(p, y, kind="squares"):
    return jnp.sum((model(p, X) - y) ** len(kind[:2]))


def fit(**options):
    return jaxrig.fit(model, X, Y, START, fixed="b[1]", **options)


def joint_fit():
    x = {"t": X, "matrix": sparse.eye_array(8), "name": "a"}
    likelihood = {"u": PGStat(X, 0.5, 0.1), "v": "gaussian"}
    ys, sigma, mask = {"u": Y, "v": 1j * Y}, {"v": 1 + 2j}, {"v": X > 1}
    return jaxrig.fit(joint, x, ys, START, fixed=2, likelihood=likelihood, sigma=sigma, mask=mask)


def cube_fit():
    cube = xr.DataArray(Y[:, None, None] + np.eye(2), {"row": ["p", "q"]}, ("t", "row", "column"))
    own = {"likelihood": WStat(np.ones((2, 2, 8)), 0.5), "bounds": {"a": (-9, np.full((2, 2), 9))}}
    return jaxrig.fit_many(model, X, cube, START, dim="t", fixed=2, per_set=own, **own)


FITS = {
    "plain": (model, lambda: fit(bounds={"b": (0, None)}, mask=X < 2)),
    "covariance": (model, lambda: fit(sigma=np.eye(8) + 0.1)),
    "joint": (joint, joint_fit),
    "cube": (model, cube_fit),
    "minimize": (nll, lambda: jaxrig.minimize(nll, START, args=(Y, "two"), fixed=2)),
    "one_of_many": (nll, lambda: FITS["minimize_many"][1]()[1]),
    "minimize_many": (nll, lambda: jaxrig.minimize_many(nll, START, np.array([Y, -Y]), fixed=2)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


@pytest.mark.parametrize("name", FITS)
def test_a_fit_comes_back_whole(name, path):
    fn, make = FITS[name]
    (made := make()).save(path)
    assert np.all(made.converged)
    jaxrig.load(path).save(path)
    alone, with_model = jaxrig.load(path), jaxrig.load(path, model=fn)
    for other in alone, with_model, pickle.loads(pickle.dumps(made)), copy.deepcopy(made):
        assert (other.to_dict(), repr(other)) == (made.to_dict(), repr(made))
        assert other.to_pandas().equals(made.to_pandas())
        if other is not alone:
            assert_allclose(other.profile("a"), made.profile("a"), rtol=1e-6)
    assert_array_equal(dataclasses.asdict(made)["deviance"], made.deviance)
    with pytest.raises(ValueError, match=r"load\(path, model=model\)"):
        alone.profile("a")


@pytest.mark.parametrize(
    ("name", "rows"),
    [("cube", 1), ("cube", np.s_[1, 0]), ("cube", np.eye(2) > 0), ("minimize_many", 1)],
)
def test_a_fit_without_its_model_keeps_its_data_through_slices_and_pickles(name, rows, path):
    fn, make = FITS[name]
    (made := make()).save(path)
    pickle.loads(pickle.dumps(jaxrig.load(path)[rows])).save(path)
    assert_allclose(jaxrig.load(path, model=fn).profile("a"), made[rows].profile("a"), rtol=1e-6)
    with pytest.raises(jaxrig.LoadError, match="other values"):
        jaxrig.load(path, model=lambda *args: fn(*args) + 1)


@pytest.mark.parametrize("name", ["minimize", "one_of_many", "minimize_many"])
def test_without_data_no_observation_is_in_the_file(name, path):
    fn, make = FITS[name]
    make().save(path, data=False)
    with np.load(path) as members:
        assert not any(Y.size in array.shape for array in members.values())
    with pytest.raises(jaxrig.LoadError, match=r"(args|data)=\.\.\."):
        jaxrig.load(path, model=fn)


def test_saving_again_keeps_the_permissions(path):
    (best := fit()).save(path)
    for mode in 0o600, 0o664:
        path.chmod(mode)
        best.save(path)
        assert path.stat().st_mode & 0o777 == mode


def test_files_of_format_1_open():
    found = jaxrig.load(STORED / "joint.npz", model=joint)
    assert_allclose(found.profile("a"), joint_fit().profile("a"), rtol=1e-6)
    cube = jaxrig.load(STORED / "cube.npz", model=model)
    xr.testing.assert_allclose(cube.to_xarray().a, cube_fit().to_xarray().a, atol=1e-5)
    spread = jaxrig.load(STORED / "bootstrap.npz")
    assert_allclose(spread.interval(0.5, "bca"), small_bootstrap().interval(0.5, "bca"))
    posterior = jaxrig.load(STORED / "posterior.npz")
    assert (posterior.samples["x"].shape, posterior.latent, posterior.warmup) == (
        (2, 20),
        ("x",),
        20,
    )


def test_a_fit_that_was_saved_with_no_root_keeps_its_errors_and_gains_one():
    found = jaxrig.load(STORED / "small_errors.npz")
    assert found.stderr["tau"] < 0.001  # as the release had it
    assert_allclose(found.derive(lambda p: p["tau"])[1], found.stderr["tau"])


def test_a_root_that_the_saved_covariance_cannot_give_comes_from_the_model(path):
    fits = jaxrig.load(STORED / "far_from_zero.npz", model=mended_jobs.trend)
    centred = mended_jobs.DATES - mended_jobs.DATES.mean()
    low, high = fits[3].band()
    assert_allclose((high - low) / 2, 0.1 * np.sqrt(1 / 40 + centred**2 / sum(centred**2)), 1e-4)
    with pytest.warns(jaxrig.JaxrigWarning, match="Load it with its model"):
        alone = jaxrig.load(STORED / "far_from_zero.npz")
    assert alone.to_dict()["covariance"] == fits.to_dict()["covariance"]
    assert_allclose(alone.derive(lambda p: p["b"])[1], alone.stderr["b"])
    alone.save(path)
    assert_allclose(jaxrig.load(path, model=mended_jobs.trend)[3].band(), (low, high))


def small_bootstrap():
    return jaxrig.bootstrap(lambda y: y.mean(), Y, n=99, key=0)


def small_posterior():
    return jaxrig.sample(
        lambda: numpyro.sample("x", dist.Normal()), key=0, chains=2, warmup=20, draws=20
    )


@pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")
@pytest.mark.parametrize(
    "make", [small_bootstrap, lambda: fit().bootstrap(99, key=0), small_posterior]
)
def test_bootstraps_and_posteriors_come_back_whole(make, path):
    made = make()
    others = [pickle.loads(pickle.dumps(made)), copy.deepcopy(made)]
    made.save(path)
    for other in *others, jaxrig.load(path):
        assert other.to_dict() == made.to_dict()
        if isinstance(made, jaxrig.Bootstrap):
            jax.tree.map(assert_allclose, other.interval(0.5, "bca"), made.interval(0.5, "bca"))


def test_a_file_and_a_lambdas_pickle_open_in_another_process(fresh):
    best = jaxrig.fit(lambda p, x: p * x, X, Y, 1, sigma=1)
    best.save(fresh.folder / "fit")
    (fresh.folder / "pickle").write_bytes(pickle.dumps(best))
    fresh(f"""
        import pickle
        assert jaxrig.load("fit").params == {float(best.params)!r}
        jaxrig.configure()
        with open("pickle", "rb") as file:
            assert abs(pickle.load(file).profile(0)[1] - {float(best.profile(0)[1])!r}) < 1e-9
    """)


def test_a_pickle_keeps_the_numbers_when_it_cannot_keep_the_model(monkeypatch):
    lock = threading.Lock()
    locked, changed = jaxrig.fit(lambda p, x: lock and p * x, X, Y, 1), fit()
    monkeypatch.setitem(globals(), "POWER", 2)
    for made in locked, changed:
        other = pickle.loads(pickle.dumps(made))
        assert other.to_dict() == made.to_dict()
        with pytest.raises(ValueError, match="could not be pickled, or the model has changed"):
            other.profile(0)


@pytest.mark.parametrize(
    "other", [lambda p, x: model(p, x) * 1.001, lambda p, x: p["c"], lambda p, x: model(p, x[1:])]
)
def test_another_model_is_refused(other, path):
    fit().save(path)
    with pytest.raises(jaxrig.LoadError, match="not that of the saved fit"):
        jaxrig.load(path, model=other)


def test_what_a_file_cannot_hold_is_asked_for(path):
    def laplace(mean, p):
        return dist.StudentT(4, mean, 1)

    (made := fit(likelihood=laplace)).save(path, data=False)
    with pytest.raises(jaxrig.LoadError, match=r"likelihood=\.\.\., y=\.\.\."):
        jaxrig.load(path, model=model)
    with pytest.raises(jaxrig.LoadError, match="other values"):
        jaxrig.load(path, model=model, likelihood=laplace, y=Y + 1)
    assert_array_equal(
        jaxrig.load(path, model=model, likelihood=laplace, y=Y).residuals, made.residuals
    )


def test_other_sets_are_refused(path):
    ys = Y * np.c_[[1, 2, 3]]
    jaxrig.fit_many(model, X, ys, START, fixed=2).save(path, data=False)
    for other in ys[:2], ys[[0, 2, 1]]:
        with pytest.raises(jaxrig.LoadError, match="not that of the saved fit"):
            jaxrig.load(path, model=model, ys=other)


def test_damage_is_refused_or_harmless(path):
    (made := fit()).save(path)
    whole, random = path.read_bytes(), np.random.default_rng(0)
    refused = 0
    for place in random.integers(len(whole), size=200):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert jaxrig.load(path).to_dict() == made.to_dict()
        except jaxrig.LoadError:
            refused += 1
    assert refused > 50
    for content in b"", whole[:-30], pickle.dumps(1):
        path.write_bytes(content)
        with pytest.raises(jaxrig.LoadError, match="damaged"):
            jaxrig.load(path)


def test_a_later_format_is_refused(path):
    np.savez(path, jaxrig=np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8))
    with pytest.raises(jaxrig.LoadError, match="Upgrade"):
        jaxrig.load(path)


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left")

    (first := fit()).save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit(sigma=2).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert jaxrig.load(path).deviance == first.deviance


def test_a_jackknife_that_fails_is_warned_of_and_the_rest_is_saved(tmp_path):
    found = jaxrig.bootstrap(lambda x: x.reshape(2, 4).mean(), np.arange(8.0), n=9, key=0)
    with pytest.warns(jaxrig.JaxrigWarning, match="no BCa interval"):
        found.save(tmp_path / "saved")
    np.testing.assert_array_equal(jaxrig.load(tmp_path / "saved").replicates, found.replicates)


def test_a_stored_long_table_opens():
    """It was fitted with `starts=2` and sandwich errors to X and Y, whose rows alternate."""

    def line(p, x):
        return p["a"] + p["b"] * np.abs(x)

    fits = jaxrig.load(STORED / "groups.npz", model=line)
    slope, offset = np.polyfit(X[1::2], Y[1::2], 1)
    np.testing.assert_allclose([*fits.loc["odd"].params.values()], [offset, slope])
    np.testing.assert_allclose(fits.predict()[1::2], offset + slope * X[1::2])
    assert (fits.model_kind, fits.starts_reached.tolist()) == ("numpy", [3, 3])
    assert "sandwich" in str(fits)
