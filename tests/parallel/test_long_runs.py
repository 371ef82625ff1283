"""Interrupts, the sharing of uneven work, timed trials and the timeline."""

import json
import signal
import sys
import time

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest

import jaxrig
from jaxrig._parallel import rules, running, scheduling, trials


def spin(steps):
    return jax.lax.fori_loop(0, steps, lambda _, x: jnp.cos(x), 0.0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_cuts_a_chunk_short_and_the_next_call_works(fresh):
    script = fresh.script("""
        import jax, numpy as np, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jaxrig.configure(platform="cpu", cpu_devices=2)
        spin = lambda n: jax.lax.fori_loop(0, n, lambda _, x: jax.numpy.cos(x), 0.0)
        # The cheap items come first, so a chunk sized by speed alone would run for many minutes.
        steps = np.repeat([1, 3_000_000], 100_000)
        for backend in ("queue", "shard_map", "pmap"):
            jaxrig.explain(spin, steps, backend=backend)
            with raises(kind=KeyboardInterrupt):
                print("running", flush=True)
                jaxrig.map(spin, steps, backend=backend)
            assert threading.active_count() == 1
            assert jaxrig.map(spin, [0, 1], backend=backend).tolist() == [0, 1]
    """)
    with fresh.start(script) as process:
        while process.stdout.readline():
            time.sleep(0.7)
            process.send_signal(signal.SIGINT)
        assert process.wait() == 0, process.stderr.read()


def computing(timeline):
    return [event for event in timeline.events if event.kind == "compute"]


@pytest.mark.parametrize("order", [1, -1], ids=["long ones first", "long ones last"])
def test_a_few_long_items_are_shared_among_the_workers(order):
    steps = np.repeat([3_000_000, 1], [16, 2000])[::order]
    with jaxrig.timeline() as timeline:
        jaxrig.map(spin, steps, devices=2)
    assert len({e.worker for e in computing(timeline) if steps[e.items].max() > 1}) == 2


def test_where_the_clock_is_unseen_chunks_grow_with_the_speed(monkeypatch):
    load = running.backends.load

    def blind(*arguments):
        return [type(lane)(**vars(lane) | {"sees_clock": False}) for lane in load(*arguments)]

    monkeypatch.setattr(running.backends, "load", blind)
    with jaxrig.timeline() as timeline:
        found = jaxrig.map(spin, np.ones(5000, int), devices=1)
    sizes = [len(event.items) for event in computing(timeline)]
    assert sizes[0] == 1 < max(sizes)
    np.testing.assert_array_equal(found, np.ones(5000))


@pytest.mark.parametrize(
    ("speeds", "best"),
    [
        ({1: 1, 4: 2, 16: 3, 64: 5, 256: 9, 1024: 4}, 256),
        ({1: 2, 4: 8, 16: 3, 64: 1}, 4),
        ({4: 1.05, 16: 1, 64: 1.05}, 16),
    ],
)
def test_the_search_climbs_to_a_clear_gain(speeds, best):
    assert trials.search(16, speeds.get, lambda size, speed: True) == best
    assert trials.search(16, speeds.get, lambda size, speed: False) == 16


@pytest.mark.parametrize("deterministic", [False, True])
def test_trials_use_real_items_once_and_are_remembered(monkeypatch, compilations, deterministic):
    def search(batch_size, measure, may_try):
        assert may_try(8, measure(batch_size))
        assert measure(8) > 0
        return 8

    monkeypatch.setattr(scheduling, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(running, "_LEAST_BATCHES_PER_TICK", 0)
    monkeypatch.setattr(trials, "is_worthwhile", lambda *_: True)
    monkeypatch.setattr(trials, "search", search)
    monkeypatch.setattr(rules, "CPU_CACHE_BYTES", 1)

    def fn(x):
        return x + jax.lax.fori_loop(0, 5000 + deterministic, lambda _, y: jnp.cos(y), x)

    xs = np.arange(8000.0)
    with jaxrig.override(deterministic=deterministic):
        with jaxrig.timeline() as timeline:
            found = jaxrig.map(fn, xs)
        compilations.clear()
        jaxrig.map(fn, xs)
        assert not compilations
        assert jaxrig.explain(fn, xs).batch_size == (1 if deterministic else 8)
    np.testing.assert_allclose(found - xs, 0.7390851332151607)
    assert sorted(i for event in computing(timeline) for i in event.items) == list(range(8000))


def test_a_trial_must_be_repaid():
    assert trials.is_worthwhile(10**6, 10**4, compile_seconds=1)
    assert not trials.is_worthwhile(10**6, 10**5, compile_seconds=1)


def test_timeline(backend, tmp_path):
    with jaxrig.timeline() as outer, jaxrig.timeline() as timeline:
        jaxrig.map(
            lambda n: spin(n) + len(backend), np.arange(90) * 100, backend=backend, devices=2
        )
    jaxrig.map(spin, [1])
    assert len(outer.events) == len(timeline.events)
    assert {event.kind for event in timeline.events} == {"compile", "compute", "wait"}
    assert sorted(i for event in computing(timeline) for i in event.items) == list(range(90))
    assert all(0 <= event.start <= event.end for event in timeline.events)

    timeline.save(tmp_path / "trace.json")
    saved = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in saved if e["ph"] == "M"] == ["host", "cpu:0", "cpu:1"]
    spans = [(e["name"], e["dur"] / 1e6) for e in saved if e["ph"] == "X"]
    assert spans == [(e.kind, pytest.approx(e.end - e.start)) for e in timeline.events]

    ax = timeline.plot(matplotlib.figure.Figure().subplots())
    assert sum(len(bars.get_paths()) for bars in ax.collections) == len(timeline.events)


def test_many_short_runs_never_lose_a_wake_up(monkeypatch):
    monkeypatch.setattr(scheduling, "_SHORTEST_CHUNK_SECONDS", 1e-5)
    random = np.random.default_rng(0)
    for _ in range(500):
        steps = random.integers(0, 2, 9) * random.integers(20_000)
        np.testing.assert_array_equal(np.asarray(jaxrig.map(spin, steps)) > 0, steps > 0)
