"""Checkpoints of NUTS: those of today's format, and those that the release has written."""

import contextlib
import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, init_to_median, init_to_value
from sampling.nuts import narrow_job, whitened_jobs

import jaxrig
from jaxrig._inputs import arrays
from jaxrig._parallel.host.checkpoints.checkpoint import Checkpoint
from jaxrig._parallel.host.checkpoints.locks import FolderLock
from jaxrig._sampling.nuts import executors, metric

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")]

HERE = Path(__file__).parent


def standard():
    numpyro.sample("x", dist.Normal())


short_run = functools.partial(jaxrig.sample, standard, key=0, chains=1, warmup=20, draws=12)


def stored(name, tmp_path):
    return shutil.copytree(HERE / name, tmp_path / "run"), np.load(HERE / f"{name}.npy")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


def other_prior(y, width):
    whitened_jobs.model(y, 1.01 * width)


def other_deterministic(y, width):
    with numpyro.handlers.block(hide=["mean"]):
        whitened_jobs.model(y, width)
    numpyro.deterministic("mean", 0.0)


def other_sites(y, width):
    whitened_jobs.model(y, width)
    numpyro.sample("more", dist.Normal())


CHANGES = [
    ({"key": 8}, "another key"),
    ({"y": whitened_jobs.Y + 1e-9}, "other data"),
    ({"init": {"scale": 2.0}}, "another init"),
    ({"chains": 3}, "number of chains"),
    ({"warmup": 70}, "another warmup"),
    ({"warmup": 61}, "another warmup"),
    ({"kernel": functools.partial(NUTS, max_tree_depth=2)}, "options of the kernel"),
    ({"warmup": 50}, "another warmup"),
    ({"kernel": functools.partial(NUTS, target_accept_prob=0.9)}, "options of the kernel"),
    ({"adaptation": "numpyro"}, "adaptation"),
    ({"model": other_prior}, "another model"),
    ({"model": other_sites}, "another model|other sites"),
]


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(HERE / "whitened_jobs_format_1.zip", tmp_path)
    with np.load(tmp_path / "draws.npz") as draws:
        return dict(draws)


@pytest.fixture
def steps_taken(monkeypatch):
    """For each call of the loop, its chains and its steps."""
    calls = []
    for kind in (executors.Linked, executors.Mapped):

        def advance(self, chains, schedule, real=kind.advance):
            calls.append((len(chains.number), range(schedule.first, schedule.stop)))
            return real(self, chains, schedule)

        monkeypatch.setattr(kind, "advance", advance)
    return calls


def test_a_rerun_takes_only_the_missing_steps_and_gives_the_same_draws(tmp_path, steps_taken):
    expected = whitened_jobs.finished(None, draws=50)
    whitened_jobs.finished(tmp_path)
    for draws, new in ((20, []), (5, []), (50, range(80, 110))):
        steps_taken.clear()
        found = whitened_jobs.finished(tmp_path, draws=draws)
        assert [step for _, steps in steps_taken for step in steps] == list(new)
        for site, x in expected.samples.items():
            np.testing.assert_array_equal(found.samples[site], x[:, :draws])
    assert found.gradients == expected.gradients
    cut = whitened_jobs.finished(tmp_path, draws=7).extend(43)
    np.testing.assert_array_equal(cut.samples["levels"], expected.samples["levels"])


@pytest.mark.parametrize("name", ["chains-0-0.npz", "chains-8-16.npz", "chains-33-60.npz"])
def test_a_damaged_part_is_taken_again(tmp_path, name):
    expected = whitened_jobs.finished(tmp_path).samples["levels"]
    assert (tmp_path / name).exists()
    (tmp_path / name).write_bytes(b"cut sh")
    np.testing.assert_array_equal(whitened_jobs.finished(tmp_path).samples["levels"], expected)


def test_a_machine_that_rounds_otherwise_keeps_the_draws(tmp_path, monkeypatch):
    expected = short_run(checkpoint=tmp_path).samples["x"]
    monkeypatch.setattr(
        metric, "_diagonal_estimate", lambda x, g, ridge: np.ones_like(x[..., :1, :])
    )
    np.testing.assert_array_equal(short_run(checkpoint=tmp_path).samples["x"], expected)


@pytest.mark.parametrize(("change", "words"), [*CHANGES, ({"init": init_to_median}, "init")])
def test_another_run_is_refused(tmp_path, change, words):
    whitened_jobs.finished(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match=words):
        whitened_jobs.finished(tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_strategy_with_other_values_is_refused(tmp_path):
    for _ in range(2):
        short_run(checkpoint=tmp_path, init=init_to_value(values={"x": 1.0}))
    with pytest.raises(jaxrig.CheckpointError, match="another init"):
        short_run(checkpoint=tmp_path, init=init_to_value(values={"x": 2.0}))


def test_a_folder_in_use_is_refused(tmp_path):
    lock = FolderLock(tmp_path / "jaxrig-checkpoint.lock")
    assert lock.acquire()
    with pytest.raises(jaxrig.CheckpointError, match="in use"):
        short_run(checkpoint=tmp_path)
    lock.release()
    assert short_run(checkpoint=tmp_path).draws == 12


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(jaxrig.CheckpointError, match="cannot be used"):
        short_run(checkpoint=tmp_path / "file" / "run")


@pytest.mark.parametrize("name", ["nuts_format_1", "whitened_format_1"])
def test_one_of_the_release_gives_its_draws_and_goes_on(name, tmp_path):
    folder, draws = stored(name, tmp_path)
    files = set(folder.rglob("*.npz"))
    np.testing.assert_array_equal(short_run(checkpoint=folder).samples["x"], draws)
    assert set(folder.rglob("*.npz")) == files
    longer = short_run(checkpoint=folder, draws=40).samples["x"]
    np.testing.assert_allclose(longer[:, :12], draws, rtol=1e-6)


@pytest.mark.parametrize("job", ["finished", "sets"])
def test_the_releases_chains_keep_every_digit_and_their_adaptation(released, tmp_path, job):
    run = functools.partial(getattr(whitened_jobs, job), tmp_path / job)
    assert run().gradients == released[f"{job}.gradients"]
    longer = run(draws=3000)
    for site, x in longer.samples.items():
        first = x[:, :20] if job == "finished" else x[:, :, :20]
        np.testing.assert_array_equal(first, released[f"{job}.{site}"])
    assert np.nanmax(np.ptp(longer.stats["step_size"], axis=-1)) < 1e-12
    one = longer if job == "finished" else longer[0]
    assert one.samples["mean"].mean() == pytest.approx(whitened_jobs.Y.mean(), abs=0.1)
    np.testing.assert_array_equal(run(draws=3000).samples["scale"], longer.samples["scale"])


@pytest.mark.parametrize("done", [0, 4, 16, 33])
def test_one_that_the_release_left_in_its_warmup_goes_on(released, tmp_path, done, steps_taken):
    for path in (tmp_path / "finished").glob("steps-*"):
        if int(path.name.split("-")[1]) >= done:
            shutil.rmtree(path)
    found = whitened_jobs.finished(tmp_path / "finished", draws=2000)
    assert steps_taken[0][1].start == done
    assert found.samples["mean"].mean() == pytest.approx(whitened_jobs.Y.mean(), abs=0.1)


def test_a_segment_that_the_release_left_half_done_keeps_its_chains(
    released, tmp_path, steps_taken
):
    (path,) = (tmp_path / "sets" / "steps-65-80").glob("chunk-*")
    with np.load(path) as chunk:
        halves = {name: x[len(x) // 2 :] for name, x in chunk.items() if name.startswith("0_")}
        halves |= {"run": chunk["run"], "spans": [(2, 4)]}
    np.savez(path, **halves)
    found = whitened_jobs.sets(tmp_path / "sets").samples["scale"]
    assert steps_taken == [(2, range(65, 80))]
    np.testing.assert_array_equal(found[2], released["sets.scale"][2])
    np.testing.assert_array_equal(found[0, :, :5], released["sets.scale"][0, :, :5])
    assert np.isfinite(found[0]).all()


@pytest.mark.parametrize(
    ("change", "words"), [*CHANGES, ({"model": other_deterministic}, "deterministic")]
)
def test_the_releases_folder_is_refused_for_another_run(released, tmp_path, change, words):
    before = contents(tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match=words):
        whitened_jobs.finished(tmp_path / "finished", **change)
    assert contents(tmp_path) == before


def test_one_from_before_integers_were_widened_resumes(tmp_path):
    folder, draws = stored("narrow_stable_format_1", tmp_path)
    found = narrow_job.run(folder, narrow_job.stable_model)
    np.testing.assert_array_equal(found.samples["level"], draws)


def test_a_chaotic_one_resumes_on_its_own_jax_and_is_kept_on_any(tmp_path):
    folder, draws = stored("narrow_format_1", tmp_path)
    files = {path: path.read_bytes() for path in folder.rglob("*.*")}
    allowed = () if jax.__version__ == "0.12.2" else (jaxrig.CheckpointError,)
    with contextlib.suppress(*allowed):  # as the release refuses it there too
        np.testing.assert_array_equal(narrow_job.run(folder).samples["level"], draws)
    assert {path: path.read_bytes() for path in files} == files


def test_such_a_one_is_known_without_repeating_a_chain(tmp_path, monkeypatch):
    with arrays.left_narrow(True):
        draws = narrow_job.run(tmp_path).samples["level"]
    monkeypatch.delattr(Checkpoint, "_is_same_by_results")  # which a chaotic chain fails
    np.testing.assert_array_equal(narrow_job.run(tmp_path).samples["level"], draws)


def test_such_a_one_is_refused_if_its_integers_overflowed(tmp_path):
    def model(channel):
        numpyro.sample("x", dist.Normal(channel[0] ** 2 / 100))

    run = functools.partial(jaxrig.sample, model, (np.uint8([20]),), key=0, chains=1, warmup=0)
    with arrays.left_narrow(True):
        run(draws=32, checkpoint=tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        run(draws=32, checkpoint=tmp_path)
