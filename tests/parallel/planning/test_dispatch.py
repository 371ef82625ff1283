"""What `auto` chooses, and what holds while a job runs."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl

import jaxrig
from jaxrig._parallel import api, inputs, traces
from jaxrig._parallel.host import direct, progress
from jaxrig._parallel.host.stream import Stream


def plan_for(fn, xs, *args, **options):
    return jaxrig.explain(fn, xs, args=args, **options)


def names(jaxpr):
    return [eqn.primitive.name for eqn in jaxpr.eqns]


def countdown(x):
    return jax.lax.while_loop(lambda x: x > 0, lambda x: x - 1, x)


@pytest.mark.cpu
def test_a_tiny_job_runs_on_one_device():
    assert plan_for(jnp.sin, np.ones(8)).workers == 1
    assert plan_for(jnp.sin, np.ones(10**7)).workers >= 4


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("length", "options", "settings", "route"),
    [
        (8, {}, {}, "direct"),
        (8, {"progress": True}, {}, "direct"),
        (8, {"batch_size": 2}, {}, "chunks"),
        (8, {"backend": "pmap"}, {}, "chunks"),
        (10**6, {}, {}, "chunks"),
        (0, {}, {}, "chunks"),
        (8, {}, {"eager": True}, "eager"),
    ],
)
def test_explain_shows_the_plan_that_runs(monkeypatch, length, options, settings, route):
    ran, evaluate, opened = [], direct.evaluate, Stream.opened
    monkeypatch.setattr(direct, "evaluate", lambda task: ran.append(task.plan) or evaluate(task))
    monkeypatch.setattr(Stream, "opened", lambda self: ran.append(self._plan) or opened(self))
    with jaxrig.override(**settings):
        plan = jaxrig.explain(jnp.exp, np.zeros(length), **options)
        np.testing.assert_array_equal(jaxrig.map(jnp.exp, np.zeros(length), **options), 1)
    assert plan.route == route
    assert ran == ([plan] if route != "eager" else [])


@pytest.mark.cpu
def test_a_few_loops_are_not_tiny_and_not_batched():
    plan = plan_for(countdown, np.ones(4))
    assert (plan.backend, plan.workers, plan.batch_size) == ("queue", 4, 1)


@pytest.mark.cpu
def test_a_tiny_job_gives_the_same_the_short_way(compilations):
    def fn(x, table):
        return {"key": jax.random.key(x), "sum": x + jnp.log(table).sum()}

    table = jax.device_put(np.full(3, np.e), jax.devices()[2])
    for length in (1, 8, 256):
        found = jaxrig.map(lambda x, t: fn(x, t), np.arange(length), args=(table,))
        assert not found["sum"].committed
        np.testing.assert_allclose(np.asarray(found["sum"]), np.arange(length) + 3)
        np.testing.assert_array_equal(jax.random.key_data(found["key"])[:, 1], np.arange(length))
    compilations.clear()
    for length in (3, 100):
        jaxrig.map(lambda x, t: fn(x, t)["sum"], np.arange(length), args=(table,), lowering="vmap")
    assert len(compilations) == 1


@pytest.mark.cpu
def test_explain_gives_reasons_and_runs_nothing():
    calls = []
    plan = plan_for(lambda x: jax.debug.callback(calls.append, x), np.ones(50))
    assert not calls
    assert "callbacks will be called from several threads" in repr(plan)
    assert repr(plan).split()[:2] == ["backend", "queue"]


@pytest.mark.cpu
def test_batches_shrink_as_intermediates_grow():
    def batch(size):
        return plan_for(
            lambda x: jnp.exp(x * np.ones(size)).sum(), np.ones(10**5), lowering="vmap"
        ).batch_size

    assert batch(10) > batch(1000) > batch(100_000) == 1


@pytest.mark.cpu
def test_large_lapack_calls_are_not_batched():
    def batch(size):
        return plan_for(
            lambda x: jnp.linalg.cholesky(x * np.eye(size)), np.ones(10**4), lowering="vmap"
        ).batch_size

    assert batch(3) > batch(128) == 1


def test_work_that_all_items_share_is_done_once():
    matrix = np.eye(50) + 0.01
    job = inputs.make_job(
        lambda x, a: jnp.linalg.solve(a, x), api.call_plainly, np.eye(50), (matrix,)
    )
    program = traces.trace(job).program
    assert "lu" in names(program.prologue)
    assert "lu" not in names(program.body)
    found = jaxrig.map(lambda x, a: jnp.linalg.solve(a, x), np.eye(50), args=(matrix,))
    np.testing.assert_allclose(found, np.linalg.inv(matrix), atol=1e-14)


def blas_threads():
    return max(i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas")


@pytest.mark.cpu
def test_blas_has_one_thread_meanwhile(backend):
    def fn(x):
        return jax.pure_callback(lambda x: np.int64(blas_threads()), jax.typeof(x), x)

    with threadpoolctl.threadpool_limits(2):
        assert set(jaxrig.map(fn, np.arange(8), backend=backend).tolist()) == {1}
        assert blas_threads() == 2


@pytest.mark.cpu
def test_workers_run_side_by_side(backend):
    both = threading.Barrier(2, timeout=60)

    def meet(x):
        return jax.pure_callback(lambda x: np.int64(both.wait()), jax.typeof(x), x)

    assert sorted(jaxrig.map(meet, np.arange(2), backend=backend, devices=2).tolist()) == [0, 1]


def test_a_labelled_progress_bar(backend, capsys):
    jaxrig.map(countdown, np.ones(50), backend=backend, progress="refits")
    assert "refits: 100%" in capsys.readouterr().err


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("setting", "is_terminal", "is_long", "is_shown"),
    [
        ("auto", True, True, True),
        ("auto", True, False, False),
        ("auto", False, True, False),
        (False, True, True, False),
        (True, False, False, True),
    ],
)
def test_when_a_bar_is_shown(monkeypatch, capsys, setting, is_terminal, is_long, is_shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0 if is_long else 1000)
    with jaxrig.override(progress=setting):
        jaxrig.map(countdown, np.ones(50))
    assert ("/50" in capsys.readouterr().err) == is_shown
