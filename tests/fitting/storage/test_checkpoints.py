"""Checkpoints of fits and bootstraps, above all those that the release wrote with its own solver."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from fitting.storage import mended_jobs, stored_jobs
from fitting.storage.stored_jobs import COUNT, COUNTS, JOBS, SAVED, decay
from numpy.testing import assert_allclose, assert_array_equal

import jaxrig
from jaxrig._parallel.host.checkpoints import checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path):
    def copy(job):
        kind = "checkpoint_format_1" if job in JOBS else "checkpoint_solver_2"
        source = Path(__file__).parent / kind / job.__name__
        return shutil.copytree(source, tmp_path / "old")

    return copy


def spans(folder):
    return sorted(tuple(map(int, path.name.split("-")[1:3])) for path in folder.glob("chunk-*"))


def draws_counts_as_the_stored_run_did():
    """JAX 0.10.0 gives other Poisson counts for a key than 0.12.2 does."""
    drawn = jax.random.poisson(jax.random.key(1), np.geomspace(0.5, 200, 2000))
    return drawn[-6:].tolist() == [202, 191, 200, 186, 201, 210]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_a_folder_of_the_release_resumes(stored, job):
    folder = stored(job)
    if job is stored_jobs.parametric and not draws_counts_as_the_stored_run_did():
        with pytest.raises(jaxrig.CheckpointError, match="left untouched"):
            job(folder)
        return
    resumed = job(folder)["life"]
    saved, *added = spans(folder)
    assert (saved, added[0][0], added[-1][1]) == ((0, SAVED), SAVED, COUNT)
    assert_allclose(resumed, job(None)["life"], rtol=1e-6)
    assert_array_equal(job(folder)["life"], resumed)


@pytest.mark.parametrize(
    ("job", "changes", "words"),
    [
        (stored_jobs.fit_many, {"model": lambda p, t: decay(p, 1.001 * t)}, "another function"),
        (stored_jobs.statistic, {"model": lambda p, t: decay(p, 1.001 * t)}, "another function"),
        (
            stored_jobs.fit_many,
            {"counts": COUNTS + (np.arange(COUNT) == 9)[:, None]},
            "other items",
        ),
        (stored_jobs.fit_many, {"bounds": {"life": (0, 2.6)}}, "other args"),
        (stored_jobs.parametric, {"key": 2}, "another key"),
    ],
)
def test_it_still_refuses_another_job(stored, job, changes, words):
    with pytest.raises(jaxrig.CheckpointError, match=words):
        job(stored(job), **changes)


def numbers(result):
    if isinstance(result, jaxrig.Bootstrap):
        return result.replicates
    return result.params, result.stderr, result.derive(lambda p: sum(p.values()))[1]


@pytest.mark.parametrize("job", mended_jobs.JOBS[1:], ids=lambda job: job.__name__)
def test_fits_that_no_longer_hold_are_fitted_again_and_nothing_is_lost(stored, job):
    if job is mended_jobs.large_counts and jax.__version_info__ < (0, 12, 2):
        pytest.skip("an older JAX draws other Poisson counts from the same key")
    folder = stored(job)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.warns(jaxrig.JaxrigWarning, match="all are fitted again"):
        resumed = numbers(job(folder))
    jax.tree.map(assert_array_equal, resumed, numbers(job(folder.with_name("new"))))
    jax.tree.map(assert_array_equal, resumed, numbers(job(folder)))
    (aside,) = folder.glob("superseded-*")
    assert {path.name: path.read_bytes() for path in aside.iterdir()} == before


def test_fits_that_hold_are_kept_and_gain_a_root(stored):
    folder = stored(mended_jobs.healthy)
    fits = mended_jobs.healthy(folder)
    assert spans(folder) == [(0, 300)]
    assert_allclose(fits.covariance_root @ fits.covariance_root.mT, fits.covariance)
    assert_array_equal(mended_jobs.healthy(folder).steps, fits.steps)


def test_fits_that_there_was_no_time_to_repeat_are_warned_of(stored, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SECONDS_AFTER_REVISION", 0)
    with pytest.warns(jaxrig.JaxrigWarning, match="the 64 fits that there was time to repeat"):
        mended_jobs.healthy(folder := stored(mended_jobs.healthy))
    assert spans(folder) == [(0, 300)]


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        (mended_jobs.all_on_a_crest, {"model": lambda p, x: mended_jobs.line(p, 0.99 * x)}),
        (mended_jobs.all_on_a_crest, {"sigma": 0.03}),
        (mended_jobs.all_on_a_crest, {"bounds": {"width": (0.1, None)}}),
        (mended_jobs.all_on_a_crest, {"fixed": "flux"}),
        (mended_jobs.stuck_refits, {"key": 2}),
        (mended_jobs.large_counts, {"key": 2}),
        (mended_jobs.map_of_small_errors, {"model": lambda p, x: 2 * mended_jobs.lifetime(p, x)}),
    ],
)
def test_wrong_results_do_not_let_another_job_in(stored, job, changes):
    folder = stored(job)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(jaxrig.CheckpointError, match="left untouched"):
        job(folder, **changes)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def more_sets(count, folder):
    return stored_jobs.fit_many(folder, counts=np.resize(COUNTS, (count, COUNTS.shape[1])))["life"]


def more_refits(count, folder):
    best = stored_jobs.fit(COUNTS[0], decay)
    return best.bootstrap(count, key=1, method="pairs", checkpoint=folder).replicates["life"]


def more_resamples(count, folder):
    return jaxrig.bootstrap(np.mean, COUNTS[0], n=count, key=1, checkpoint=folder).replicates


@pytest.mark.parametrize("job", [more_sets, more_refits, more_resamples])
def test_a_longer_job_keeps_what_is_done(tmp_path, job):
    """Without a checkpoint, these two counts would have different solvers."""
    first, found = job(100, tmp_path), job(300, tmp_path)
    assert sum(stop - start for start, stop in spans(tmp_path)) == 300
    assert_array_equal(found[:100], first)
    assert_allclose(found, job(300, None), rtol=1e-6)


def test_a_folder_of_the_release_takes_more_sets(stored):
    found = more_sets(2 * COUNT, folder := stored(stored_jobs.fit_many))
    assert sum(stop - start for start, stop in spans(folder)) == 2 * COUNT
    assert spans(folder)[0] == (0, SAVED)
    assert_allclose(found[:COUNT], found[COUNT:], rtol=1e-6)
    assert_array_equal(more_sets(COUNT, folder), found[:COUNT])


def test_an_array_that_the_model_captures_is_part_of_the_function(tmp_path, monkeypatch):
    stored_jobs.fit_many(tmp_path)
    monkeypatch.setattr(stored_jobs, "EFFICIENCY", stored_jobs.EFFICIENCY + 1e-12)
    with pytest.raises(jaxrig.CheckpointError, match="captured other values"):
        stored_jobs.fit_many(tmp_path)
