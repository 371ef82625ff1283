import asyncio
import errno
import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig._parallel.host.buffers import ScatteredResults
from jaxrig._parallel.host.stream import Stream

XS = np.arange(40.0)
TABLE = np.linspace(1, 2, 5000)


def model(x, a):
    return {"y": jnp.sum(a * jnp.sin(x * TABLE)), "flags": (x > 3, x.astype(jnp.bfloat16))}


def assert_right(found):
    np.testing.assert_allclose(found["y"], 2 * np.sin(np.outer(XS, TABLE)).sum(axis=1), atol=1e-9)
    np.testing.assert_array_equal(found["flags"][0], XS > 3, strict=True)
    np.testing.assert_array_equal(found["flags"][1], XS.astype(jnp.bfloat16), strict=True)


@pytest.fixture
def computed(monkeypatch):
    """The indices of the items that were not restored."""
    seen, fill = [], Stream._compute

    def spy(self, results, spans, report):
        if not isinstance(results, ScatteredResults):  # those are spot checks
            seen.extend(i for span in spans for i in span)
        fill(self, results, spans, report)

    monkeypatch.setattr(Stream, "_compute", spy)
    return seen


@pytest.fixture
def folder(tmp_path):
    """Holds the first 30 of 40 items, in three files."""
    stream = jaxrig.imap(model, XS, args=(2.0,), chunk_size=10, checkpoint=tmp_path / "run")
    for _ in range(3):
        next(stream)
    stream.close()
    return tmp_path / "run"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_resumes_on_other_devices(folder, computed, backend):
    (folder / ".DS_Store").touch()
    for _ in range(2):
        assert_right(
            jaxrig.map(model, XS, args=(2.0,), checkpoint=str(folder), backend=backend, devices=3)
        )
    assert computed == list(range(30, 40))


def test_a_resumed_imap_yields_the_finished_slices_again(folder, computed):
    pieces = list(jaxrig.imap(model, XS, args=(2.0,), chunk_size=7, checkpoint=folder))
    assert_right(jax.tree.map(lambda *ys: np.concatenate(ys), *(results for _, results in pieces)))
    assert computed == list(range(30, 40))


@pytest.mark.slow
def test_resumes_after_an_edit_that_leaves_the_computation_alone(folder, computed):
    def edited(position, amplitude):
        small = position.astype(jnp.bfloat16)
        jax.debug.callback(lambda _: None, jnp.exp(position))
        waves = jax.jit(jnp.sin)(TABLE.copy() * position)
        return {"flags": (position > 3, small), "y": (waves * amplitude).sum()}

    assert_right(jaxrig.map(edited, list(XS), args=(2.0,), checkpoint=folder))
    assert computed == list(range(30, 40))


@pytest.mark.parametrize("damage", ["cut", "flip", "empty", "foreign"])
def test_a_damaged_chunk_is_redone(folder, computed, damage):
    [path] = folder.glob("chunk-10-*")
    data = bytearray(path.read_bytes())
    if damage == "foreign":
        with np.load(path) as archive:
            members = dict(archive)
        np.savez(path, **members | {"run": "another"})
    else:
        data[data.index(b"NUMPY") + 140] ^= 1
        path.write_bytes({"cut": data[:-30], "flip": data, "empty": b""}[damage])
    assert_right(jaxrig.map(model, XS, args=(2.0,), checkpoint=folder))
    assert computed == [*range(10, 20), *range(30, 40)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xs": XS[:-1]}, "other items"),
        ({"xs": np.where(XS == 39, 0, XS)}, "other items"),
        ({"args": (3.0,)}, "other args"),
        ({"fn": lambda x, a: model(x, a + 1e-9)}, "another function"),
        ({"fn": lambda x, a: model(x, a)["y"]}, "another shape"),
    ],
)
def test_another_jobs_folder_is_refused_and_untouched(folder, change, message):
    before = contents(folder)
    with pytest.raises(jaxrig.CheckpointError, match=f"{message}.*untouched"):
        jaxrig.map(**{"fn": model, "xs": XS, "args": (2.0,)} | change, checkpoint=folder)
    assert contents(folder) == before


@pytest.mark.slow
def test_captured_values_callbacks_and_keys_count(tmp_path):
    def in_loop(table):
        return lambda x: jax.lax.fori_loop(
            0, 2, lambda _, y: jax.jit(lambda y: y * table)(y).sum(), x
        )

    def on_host(shift):
        return lambda x: jax.pure_callback(lambda x: x + shift, jax.typeof(x), x)

    calls = [
        lambda v, **k: jaxrig.map(lambda x: (x * np.append(TABLE, v)).sum(), XS, **k),
        lambda v, **k: jaxrig.map(in_loop(np.append(TABLE, v)), XS, **k),
        lambda v, **k: jaxrig.map(on_host(v), XS, **k),
        lambda v, **k: jaxrig.replicate(jax.random.normal, 9, key=v, **k),
    ]
    for i, call in enumerate(calls):
        np.testing.assert_array_equal(*(call(1, checkpoint=tmp_path / str(i)) for _ in range(2)))
        with pytest.raises(jaxrig.CheckpointError, match="another"):
            call(2, checkpoint=tmp_path / str(i))


def doubled(xs, folder):
    found = jaxrig.map(lambda x: 2 * x, xs, checkpoint=folder)
    np.testing.assert_array_equal(found, 2 * np.asarray(xs))


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray, list])
def test_added_items_keep_what_is_done(tmp_path, computed, kind):
    for length in 10, 25, 10, 40, 25, 40:
        doubled(kind(XS[:length]), tmp_path)
    assert computed == list(range(40))


@pytest.mark.slow
def test_so_do_added_replicates(tmp_path, computed):
    for n in 100, 200, 100:
        found = jaxrig.replicate(jax.random.normal, n, key=3, checkpoint=tmp_path)
        expected = jax.random.normal(jax.random.fold_in(jax.random.key(3), n - 1))
        np.testing.assert_allclose(found[-1], expected, rtol=1e-14)
    assert computed == list(range(200))


def test_a_folder_of_the_release_grows(tmp_path, computed):
    shutil.copytree(Path(__file__).with_name("checkpoint_format_1"), tmp_path / "run")
    found = jaxrig.map(model, np.arange(50.0), args=(2.0,), checkpoint=tmp_path / "run")
    assert_right(jax.tree.map(lambda y: y[:40], found))
    assert computed == list(range(30, 50))


def test_other_changes_to_the_items_are_refused(tmp_path):
    doubled(XS[:10], tmp_path)
    doubled(XS[:20], tmp_path)
    before = contents(tmp_path)
    for xs in XS[:5], XS[:15], XS[1:], np.where(XS == 3, 0, XS), np.where(XS == 13, 0, XS):
        with pytest.raises(jaxrig.CheckpointError, match=r"other items.*add items after its 20"):
            doubled(xs, tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        jaxrig.map(lambda x: 3 * x, XS, checkpoint=tmp_path)
    assert contents(tmp_path) == before


def test_wrong_items_that_were_added_and_never_computed_can_be_replaced(tmp_path, computed):
    doubled(XS[:10], tmp_path)
    wrong = np.where(XS < 10, XS, -1)
    stream = jaxrig.imap(lambda x: 2 * x, wrong, chunk_size=10, checkpoint=tmp_path)
    next(stream)
    stream.close()
    doubled(XS, tmp_path)
    assert computed == list(range(40))
    with pytest.raises(jaxrig.CheckpointError, match="other items"):
        doubled(wrong, tmp_path)


@pytest.mark.parametrize("two", [np.float64(2), np.array(2.0), np.float32(2), 2, np.int32(2)])
def test_a_number_of_another_type_is_the_same_job(folder, computed, two):
    assert_right(jaxrig.map(model, XS, args=(two,), checkpoint=folder))
    assert computed == list(range(30, 40))


def test_also_in_a_loop_or_a_closure(tmp_path, computed):
    def grown(rate):
        def fn(x, start):
            return jax.lax.fori_loop(0, 3, lambda _, y: rate * y + x, start)

        return jaxrig.map(fn, XS, args=(rate,), checkpoint=tmp_path)

    for rate in np.float64(2), 2.0:
        np.testing.assert_array_equal(grown(rate), 16 + 7 * XS)
    assert computed == list(range(40))


def test_also_in_a_branch_that_then_takes_its_constants_in_another_order(tmp_path, computed):
    def fn(x, a, b):
        return jax.lax.cond(x > 3, lambda: x * a - b, lambda: x)

    for two in 2.0, np.float64(2):
        jaxrig.map(fn, XS, args=(two, 1.0), checkpoint=tmp_path)
    assert computed == list(range(40))
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        jaxrig.map(lambda x, a, b: fn(x, b, a), XS, args=(2.0, 1.0), checkpoint=tmp_path)


def test_an_edit_that_makes_a_number_plain_is_noticed(tmp_path):
    def edited(x, clips):
        return jnp.where(x == 5001, 0, x) if clips else x

    xs = np.arange(10_000.0)
    jaxrig.map(lambda x, clips: x, xs, args=(True,), checkpoint=tmp_path)
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        jaxrig.map(edited, xs, args=(True,), checkpoint=tmp_path)


@pytest.mark.slow
def test_a_folder_of_the_release_resumes_though_a_number_is_now_plain(tmp_path, computed):
    def checked(x, scale):
        assert isinstance(scale, float | jax.Array)
        return model(x, scale)

    shutil.copytree(Path(__file__).with_name("checkpoint_format_1"), tmp_path / "run")
    assert_right(jaxrig.map(checked, XS, args=(2.0,), checkpoint=tmp_path / "run"))
    assert computed == list(range(30, 40))


def test_but_not_if_its_type_changes_the_arithmetic(tmp_path):
    def run(third):
        def fn(x, a):
            return (a * x).astype(float)

        return jaxrig.map(fn, XS.astype(np.float32), args=(third,), checkpoint=tmp_path)

    run(1 / 3)
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        run(np.float64(1 / 3))


def test_growing_from_one_process_to_the_next(fresh):
    code = """
        import jax, jax.numpy as jnp, numpy as np
        from jaxrig._parallel.host.stream import Stream
        jaxrig.configure(cache_dir="off")
        save = Stream._compute_and_save
        Stream._compute_and_save = lambda *args: (print(args[2]), save(*args))
        draw = lambda key, scale, length: scale * jax.random.normal(key, (length,))
        jaxrig.replicate(draw, {n}, key=0, args=({scale}, 3), checkpoint="run")
    """
    assert fresh(code.format(n=100, scale="2.0")) == "[range(0, 100)]\n"
    assert fresh(code.format(n=200, scale="np.float64(2)")) == "[range(100, 200)]\n"


def test_a_folder_in_use_is_refused(folder):
    stream = jaxrig.imap(model, XS, args=(2.0,), chunk_size=10, checkpoint=folder)
    next(stream)
    with pytest.raises(jaxrig.CheckpointError, match="in use by another run"):
        jaxrig.map(model, XS, args=(2.0,), checkpoint=folder)
    del stream
    assert_right(jaxrig.map(model, XS, args=(2.0,), checkpoint=folder))


def test_so_is_one_that_is_read_through_a_generator_or_in_another_thread(folder):
    def stream():
        yield from jaxrig.imap(model, XS, args=(2.0,), chunk_size=10, checkpoint=folder)

    with ThreadPoolExecutor(1) as other_thread:
        for is_here in (True, False):
            running = stream()
            next(running) if is_here else other_thread.submit(next, running).result()
            with pytest.raises(jaxrig.CheckpointError, match="in use by another run"):
                next(stream())
            assert len(list(running)) == 3


def test_so_is_one_whose_task_is_waiting(folder):
    async def count():
        stream = jaxrig.imap(model, XS, args=(2.0,), chunk_size=10, checkpoint=folder)
        return len([await asyncio.sleep(0) for _ in stream])

    async def both():
        return await asyncio.gather(count(), count(), return_exceptions=True)

    first, second = asyncio.run(both())
    assert first == 4
    assert "in use by another run" in str(second)


@pytest.mark.shares_programs
def test_a_cell_that_was_interrupted_can_be_run_again(fresh):
    fresh("""
        import numpy as np
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.run_cell('''
        import jaxrig, numpy as np
        started = []
        def sweep(stop):
            blocks = jaxrig.imap(abs, -np.arange(40.0), chunk_size=10, checkpoint="run")
            started.append(blocks)
            for rows, values in blocks:
                if rows.start == stop:
                    raise KeyboardInterrupt
            return values
        ''')
        assert isinstance(shell.run_cell("sweep(20)").error_in_exec, KeyboardInterrupt)
        assert (shell.run_cell("sweep(None)").result == np.arange(30, 40)).all()
        with raises("taken over", kind=jaxrig.CheckpointError):
            next(shell.user_ns["started"][0])
    """)


@pytest.mark.slow
def test_folders_that_are_not_checkpoints(tmp_path, folder):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(jaxrig.CheckpointError, match="holds other files"):
        jaxrig.map(jnp.sin, XS, checkpoint=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "thesis.tex"]
    with pytest.raises(jaxrig.CheckpointError, match="cannot be used"):
        jaxrig.map(jnp.sin, XS, checkpoint=tmp_path / "thesis.tex")
    damaged = dict.fromkeys(["{", "[" * 100_000, "[]", '{"format": 1}', " " * 2**25], "damaged")
    for text, message in (damaged | {'{"format": 99}': "format 99, of a later jaxrig"}).items():
        (folder / "jaxrig-checkpoint.json").write_text(text)
        with pytest.raises(jaxrig.CheckpointError, match=message):
            jaxrig.map(jnp.sin, XS, checkpoint=folder)
    with pytest.raises(ValueError, match="checkpoint cannot run under jit"):
        jax.jit(lambda: jaxrig.map(jnp.sin, XS, checkpoint=folder))()


def test_a_full_disk_stops_the_run_and_keeps_what_was_saved(folder, computed, monkeypatch):
    def write_some(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(folder)
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", write_some)
        with pytest.raises(jaxrig.CheckpointError, match=r"No space left.*run again"):
            jaxrig.map(model, XS, args=(2.0,), checkpoint=folder)
    assert contents(folder) == before
    assert_right(jaxrig.map(model, XS, args=(2.0,), checkpoint=folder))
    assert set(computed) == set(range(30, 40))


def test_a_folder_of_format_1_opens(tmp_path, computed):
    """It was written with JAX 0.10.0, by the `folder` fixture. Never write it anew."""
    folder = shutil.copytree(Path(__file__).parent / "checkpoint_format_1", tmp_path / "old")
    with pytest.raises(jaxrig.CheckpointError, match="another function"):
        jaxrig.map(lambda x, a: model(x, 1.001 * a), XS, args=(2.0,), checkpoint=folder)
    computed.clear()
    assert_right(jaxrig.map(model, XS, args=(2.0,), checkpoint=folder))
    assert computed == list(range(30, 40))


def test_a_program_that_another_jax_traced_is_checked_by_its_results(folder, computed):
    path = folder / "jaxrig-checkpoint.json"
    manifest = json.loads(path.read_text())
    manifest["traced_with"][0], manifest["digests"]["fn"] = "0.1", "unlike ours"
    path.write_text(json.dumps(manifest))
    with pytest.raises(jaxrig.CheckpointError, match=r"another function.*ran on JAX 0.1,"):
        jaxrig.map(lambda x, a: model(x, a + 1e-6 * (x == 17)), XS, args=(2.0,), checkpoint=folder)
    assert_right(jaxrig.map(model, XS, args=(2.0,), checkpoint=folder))
    assert computed == list(range(30, 40))


def test_real_kills_at_random_moments(fresh):
    script = fresh.script("""
        import jax, numpy as np, optimistix as optx, time
        jaxrig.configure(platform="cpu", cpu_devices=int(sys.argv[1]))

        def note(i):
            time.sleep(0.02)
            with open("log", "a") as log:
                print(int(i), file=log)

        def fn(i):
            jax.debug.callback(note, i)
            solver = optx.Newton(1e-12, 1e-12)
            return optx.root_find(lambda x, y: x**2 - y, solver, i + 1.0, i + 1.0).value

        found = jaxrig.map(fn, np.arange(900), checkpoint="run", devices=int(sys.argv[1]))
        assert np.allclose(found, np.sqrt(np.arange(1, 901)))
    """)
    log, chance = fresh.write("log", ""), random.Random(0)

    def count():
        return len(log.read_text().split())

    for devices in (2, 1, 3):
        # Counted in items, which take 20 ms at least, so that a slow machine changes nothing.
        moment = count() + chance.randint(110, 150) * devices
        with fresh.start(script, devices) as process:
            while count() < moment and process.poll() is None:
                time.sleep(0.005)
            process.kill()
            assert process.wait() != 1, process.stderr.read()
    done = fresh.python(script, 4)
    assert done.returncode == 0, done.stderr
    assert set(log.read_text().split()) == set(map(str, range(900)))
    assert count() - 900 <= 100 * (2 + 1 + 3)


@pytest.mark.slow
def test_callbacks_that_differ_only_in_what_they_hold(tmp_path):
    def on_host(held):
        call = held if callable(held) else lambda x: x * held["factor"]
        return lambda x: jax.pure_callback(lambda x: np.asarray(call(x)), jax.typeof(x), x)

    for i, (first, second) in enumerate([(np.sin, np.exp), ({"factor": 1.0}, {"factor": 5.0})]):
        for _ in range(2):
            jaxrig.map(on_host(first), XS, checkpoint=tmp_path / str(i))
        with pytest.raises(jaxrig.CheckpointError, match="another function"):
            jaxrig.map(on_host(second), XS, checkpoint=tmp_path / str(i))


@pytest.mark.parametrize("setting", [{"deterministic": True}, {"compiler_tuning": False}])
@pytest.mark.slow
def test_other_settings_neither_spoil_a_folder_nor_admit_another_function(folder, setting):
    with jaxrig.override(**setting):
        with pytest.raises(jaxrig.CheckpointError, match="another function"):
            jaxrig.map(lambda x, a: model(abs(x), a), XS, args=(2.0,), checkpoint=folder)
        assert_right(jaxrig.map(model, XS, args=(2.0,), checkpoint=folder))
