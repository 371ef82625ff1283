"""Interrupts, the sharing of uneven work, and the timeline."""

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
from jaxrig._parallel.host import schedule


def spin(steps):
    return jax.lax.fori_loop(0, steps, lambda _, x: jnp.cos(x), 0.0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("lowering", ["vmap", "lanes"])
def test_ctrl_c_cuts_a_chunk_short_and_the_next_call_works(fresh, lowering):
    script = fresh.script(f"""
        import jax, numpy as np, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jaxrig.configure(platform="cpu", cpu_devices=2)
        spin = lambda n: jax.lax.fori_loop(0, n, lambda _, x: jax.numpy.cos(x), 0.0)
        # The cheap items come first, so a chunk sized by speed alone would run for many minutes.
        steps = np.repeat([1, 3_000_000], 100_000)
        for backend in ("queue", "shard_map", "pmap"):
            jaxrig.explain(spin, steps, backend=backend, lowering="{lowering}")
            with raises(kind=KeyboardInterrupt):
                print("running", flush=True)
                jaxrig.map(spin, steps, backend=backend, lowering="{lowering}")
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


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("order", [1, -1], ids=["long ones first", "long ones last"])
@pytest.mark.parametrize(("lowering", "count"), [("vmap", 16), ("lanes", 256)])
def test_a_few_long_batches_are_shared_among_the_workers(order, lowering, count):
    steps = np.repeat([3_000_000, 1], [count, 2000])[::order]
    with jaxrig.timeline() as timeline:
        jaxrig.map(spin, steps, devices=2, lowering=lowering)
    assert len({e.worker for e in computing(timeline) if steps[e.items].max() > 1}) == 2


@pytest.mark.slow
@pytest.mark.cpu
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


@pytest.mark.slow
def test_many_short_runs_never_lose_a_wake_up(monkeypatch):
    for worker in (schedule.QueueWorker, schedule.NativeWorker):
        monkeypatch.setattr(worker, "shortest_chunk_seconds", 1e-5)
    random = np.random.default_rng(0)
    for _ in range(500):
        steps = random.integers(0, 2, 9) * random.integers(20_000)
        np.testing.assert_array_equal(np.asarray(jaxrig.map(spin, steps)) > 0, steps > 0)
