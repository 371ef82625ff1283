"""What no digest of a program sees must still not mix two jobs' results."""

import dataclasses
import functools
import io
import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tqdm
from jax.experimental import io_callback
from parallel.host import callback_jobs

import jaxrig
from jaxrig._hardware import memory
from jaxrig._inputs import edits
from jaxrig._jaxpr import callbacks
from jaxrig._parallel.host.checkpoints import revisions

XS = np.linspace(0, 10, 200)
THRESHOLD = 1.0


def begin(fn, folder, xs=XS, **options):
    """Save the first half."""
    stream = jaxrig.imap(fn, xs, chunk_size=len(xs) // 2, checkpoint=folder, **options)
    first = next(stream)[1]
    stream.close()
    return first


def pure(call):
    return lambda x: jax.pure_callback(
        lambda x: np.asarray(call(np.asarray(x))), jax.typeof(x), x, vmap_method="sequential"
    )


def impure(call):
    return lambda x: io_callback(lambda x: np.asarray(call(np.asarray(x))), jax.typeof(x), x)


@dataclasses.dataclass
class Cut:
    level: float

    def keep(self, x):
        return x * (x > self.level)


def in_dict(level):
    options = {"level": level}
    return lambda x: x * (x > options["level"])


def in_array(level):
    levels = np.array([0, level])
    return lambda x: x * (x > levels[1])


def in_global(level):
    globals()["THRESHOLD"] = level
    return lambda x: x * (x > THRESHOLD)


def in_attribute(level):
    return Cut(level).keep


def in_partial(level):
    return functools.partial(lambda x, cut: cut.keep(x), cut=Cut(level))


def in_class(level):
    cut = type("Cut", (), {"level": level})()
    return lambda x: x * (x > cut.level)


def in_large_array(level):
    levels = np.zeros(10**6)
    levels[12345] = level
    return lambda x: x * (x > levels[12345])


def in_keyword_default(level):
    return lambda x, *, level=level: x * (x > level)


HELD = in_dict, in_array, in_global, in_attribute, in_partial, in_class, in_large_array


@pytest.mark.parametrize("kind", [pure, impure])
@pytest.mark.parametrize("held", [*HELD, in_keyword_default])
@pytest.mark.slow
def test_a_callback_that_reads_another_value_is_refused(tmp_path, kind, held):
    begin(kind(held(1.0)), tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        jaxrig.map(kind(held(1.06)), XS, checkpoint=tmp_path)  # one saved item would differ
    found = jaxrig.map(kind(held(1.0)), XS, checkpoint=tmp_path)
    np.testing.assert_array_equal(found, XS * (XS > 1))


@pytest.mark.slow
def test_a_callback_with_other_keywords_or_of_another_library_function_is_refused(tmp_path):
    begin(callback_jobs.keywords(min=5), tmp_path)
    for other in callback_jobs.keywords(max=5), callback_jobs.impure(np.abs):
        with pytest.raises(jaxrig.CheckpointError, match="another function"):
            jaxrig.map(other, XS, checkpoint=tmp_path)


def stored(job, tmp_path):
    source = Path(__file__).parent / "checkpoint_callbacks" / job.__name__
    return shutil.copytree(source, tmp_path / "old")


@pytest.mark.parametrize("job", callback_jobs.JOBS, ids=lambda job: job.__name__)
def test_a_folder_of_the_release_with_a_callback_resumes(tmp_path, job):
    folder = stored(job, tmp_path)
    callback_jobs.CALLS.clear()
    found = jaxrig.map(job(), callback_jobs.XS, checkpoint=folder)
    np.testing.assert_array_equal(found, callback_jobs.JOBS[job])
    assert len(list(folder.glob("chunk-0-*"))) == 1
    if (jax.__version__, callbacks.PYTHON) == ("0.12.2", "cpython-313"):  # no effect is repeated
        assert min(callback_jobs.CALLS, default=5) == 5


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        (callback_jobs.closure, {"gain": 2.5}),
        (callback_jobs.keywords, {"max": 5}),
        (callback_jobs.method, {"gain": 2.5}),
    ],
)
def test_it_still_refuses_another_callback(tmp_path, job, changes):
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        jaxrig.map(job(**changes), callback_jobs.XS, checkpoint=stored(job, tmp_path))


def test_a_callback_that_reads_a_changed_file_is_refused(tmp_path):
    table = tmp_path / "level.txt"
    fn = pure(lambda x: x * (x > float(table.read_text())))
    table.write_text("1")
    begin(fn, tmp_path / "run")
    table.write_text("2")
    with pytest.raises(jaxrig.CheckpointError, match="come out differently now"):
        jaxrig.map(fn, XS, checkpoint=tmp_path / "run")


def test_a_step_in_a_callback_is_not_taken_for_rounding(tmp_path):
    table, xs = tmp_path / "factor.txt", np.arange(1, 9) / 10
    fn = pure(lambda x: np.floor(10 * x) * float(table.read_text()))
    table.write_text("1")
    begin(fn, tmp_path / "run", xs)
    table.write_text("2")
    with pytest.raises(jaxrig.CheckpointError, match="come out differently now"):
        jaxrig.map(fn, xs, checkpoint=tmp_path / "run")


def reading(value):
    held = [value]
    return lambda x: x * len(held)


def with_a_bar():
    bar = tqdm.tqdm(file=io.StringIO(), mininterval=time.time() % 1 + 1)
    return lambda x: bar.update() or x


@pytest.mark.parametrize(
    "make",
    [
        lambda: reading(time.time()),
        lambda: reading(time.perf_counter()),
        lambda: reading([os.getpid(), f"scratch_{os.getpid()}.in"]),
        with_a_bar,
    ],
)
@pytest.mark.slow
def test_what_differs_in_every_run_is_no_change(tmp_path, monkeypatch, make):
    for pid, run in ((1234, begin), (5678, lambda fn, to: jaxrig.map(fn, XS, checkpoint=to))):
        monkeypatch.setattr(callbacks, "os", SimpleNamespace(getpid=lambda: pid, path=os.path))  # noqa: B023
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", callbacks.os.getpid)
            fn = impure(make())
        found = run(fn, tmp_path)
    np.testing.assert_array_equal(found, XS)


def test_a_table_that_is_loaded_when_first_needed_is_no_change(tmp_path):
    begin(impure(reading(np.ones(3))), tmp_path)
    np.testing.assert_array_equal(jaxrig.map(impure(reading(None)), XS, checkpoint=tmp_path), XS)


@pytest.mark.slow
def test_a_pure_callback_whose_results_stand_resumes_with_a_warning(tmp_path):
    begin(pure(reading("Monday")), tmp_path)
    with pytest.warns(jaxrig.JaxrigWarning, match=r"held\[0\] has changed"):
        found = jaxrig.map(pure(reading("Tuesday")), XS, checkpoint=tmp_path)
    np.testing.assert_array_equal(found, XS)


def test_a_callback_may_read_anything(tmp_path):
    class Prickly:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    (deleted := jnp.ones(3)).delete()
    odd = [Prickly(), deleted, 10**5000]
    begin(impure(reading([*odd, jax.random.key(0)])), tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match=r"held\[0\]\[3\] has changed"):
        begin(impure(reading([*odd, jax.random.key(1)])), tmp_path)


def test_a_callbacks_own_log_is_no_change_and_its_effects_are_not_repeated(tmp_path):
    log = []
    fn = impure(lambda x: log.append(float(x)) or 2 * x)
    begin(fn, tmp_path)
    np.testing.assert_array_equal(jaxrig.map(fn, XS, checkpoint=tmp_path), 2 * XS)
    assert sorted(log) == list(XS)


@pytest.mark.slow
def test_a_variable_that_does_not_matter_can_be_struck_out(tmp_path):
    def with_label(label):
        options = {"label": label}
        return impure(lambda x: x + 0 * len(options["label"]))

    begin(with_label("Monday"), tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match=r"options\['label'\] has changed.*remove"):
        jaxrig.map(with_label("Tuesday"), XS, checkpoint=tmp_path)
    path = tmp_path / "jaxrig-checkpoint.json"
    manifest = json.loads(path.read_text())
    del manifest["variables"]["options['label']"]
    path.write_text(json.dumps(manifest))
    np.testing.assert_array_equal(jaxrig.map(with_label("Tuesday"), XS, checkpoint=tmp_path), XS)


@pytest.mark.parametrize("is_from_release", [False, True])
def test_another_stream_of_random_numbers_is_refused(tmp_path, is_from_release):
    run = functools.partial(jaxrig.replicate, lambda k: jax.random.normal(k, (4,)), 9, key=0)
    first = run(checkpoint=tmp_path)
    if is_from_release:
        path = tmp_path / "jaxrig-checkpoint.json"
        path.write_text(path.read_text().replace('"variables"', '"unknown"'))
    with jax.threefry_partitionable(False), pytest.raises(jaxrig.CheckpointError, match="another"):
        run(checkpoint=tmp_path)
    np.testing.assert_array_equal(run(checkpoint=tmp_path), first)


def test_checking_prints_nothing_twice(tmp_path):
    seen = []

    def fn(x):
        def step(_, y):
            jax.debug.callback(lambda x: seen.append(float(x)), x)
            return y + 1

        return jax.lax.fori_loop(0, 1, step, x)

    begin(fn, tmp_path)
    np.testing.assert_array_equal(jaxrig.map(fn, XS, checkpoint=tmp_path), XS + 1)
    jax.effects_barrier()
    assert sorted(seen) == list(XS)


def rewrite_chunks(folder, change):
    for path in folder.glob("chunk-*"):
        with np.load(path) as archive:
            members = dict(archive)
        for name in members.keys() - {"run", "spans"}:
            members[name] = change(members[name].view(float)).view(np.uint8)
        np.savez(path, **members)


def test_a_chaotic_function_may_round_otherwise_on_another_machine(tmp_path):
    def orbit(x):
        return jax.lax.fori_loop(0, 200, lambda _, y: 3.9 * y * (1 - y), 0.1 + x / 20)

    for fn, is_excused in ((orbit, True), (jnp.cos, False)):
        folder = tmp_path / str(is_excused)
        first = begin(fn, folder)
        rewrite_chunks(folder, lambda ys: 1 - ys)
        if is_excused:
            np.testing.assert_array_equal(jaxrig.map(fn, XS, checkpoint=folder)[:100], 1 - first)
        else:
            with pytest.raises(jaxrig.CheckpointError, match="come out differently now"):
                jaxrig.map(fn, XS, checkpoint=folder)


@pytest.mark.slow
def test_a_job_on_sharded_data_resumes(tmp_path):
    data = jaxrig.shard(np.arange(50.0))

    def fn(a, data):
        jax.debug.callback(lambda _: None, a)
        return jaxrig.map_sum(lambda x, a: a * x, data, args=(a,))

    begin(fn, tmp_path, XS[:8], args=(data,))
    found = jaxrig.map(fn, XS[:8], args=(data,), checkpoint=tmp_path)
    np.testing.assert_allclose(found, XS[:8] * 1225)


@pytest.mark.parametrize("size", [5, 2**15])
@pytest.mark.parametrize("is_captured", [False, True])
def test_imap_keeps_the_values_that_it_began_with(tmp_path, size, is_captured):
    weights = np.ones(size)

    def fn(x, given=None):
        w = weights if is_captured else given
        return x * (w[0] + jnp.exp(w).sum())

    args, wanted = () if is_captured else (weights,), 1 + size * np.e
    for _, found in jaxrig.imap(fn, np.ones(4), args=args, chunk_size=2, checkpoint=tmp_path):
        np.testing.assert_allclose(found, wanted)
        weights[:] = 0
    weights[:] = 1
    np.testing.assert_allclose(jaxrig.map(fn, np.ones(4), args=args, checkpoint=tmp_path), wanted)


def test_an_array_too_large_to_copy_is_used_where_it_is(tmp_path, monkeypatch):
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", float, (2**24,))
    table[:2] = 3, 4
    monkeypatch.setattr(memory, "host_free", lambda: table.nbytes)
    with pytest.warns(jaxrig.JaxrigWarning, match="too large to copy.*mode='r'"):
        stream = jaxrig.imap(lambda i, table: table[i], range(4), args=(table,), chunk_size=2)
    assert next(stream)[1].tolist() == [3, 4]
    table[2] = 5
    with pytest.raises(ValueError, match="has changed since the call"):
        next(stream)


def test_items_that_change_during_imap_are_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(edits, "_MAX_COPIED_BYTES", 0)
    xs = XS.copy()
    stream = jaxrig.imap(jnp.square, xs, chunk_size=100, checkpoint=tmp_path)
    rows, xs[:100] = next(stream)  # those that are done may be overwritten
    xs[150] = 0
    with pytest.raises(ValueError, match=r"xs has changed.*row 100"):
        next(stream)
    assert rows == slice(0, 100)
    np.testing.assert_allclose(jaxrig.map(jnp.square, XS, checkpoint=tmp_path), XS**2)


def test_after_a_revision_an_undetermined_fit_is_known_by_its_deviance():
    saved = [[1.0, 2.0]] * 3, [[0.1, np.inf]] * 3, [30.0] * 3, [7] * 3
    errors = [[0.2, np.inf], [0.1, np.inf], [0.1, 0.1]]
    fresh = [[1.0, 9.0]] * 3, errors, [30 + 1e-7, 30.1, 30], [8] * 3
    found = revisions.agreement(*(list(map(np.array, leaves)) for leaves in (saved, fresh)))
    assert found.tolist() == [True, False, False]
