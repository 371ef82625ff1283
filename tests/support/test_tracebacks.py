"""A traceback shows the user's frames, and jaxrig's only where the fault may be jaxrig's."""

import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig._parallel.planning import dispatch

X = np.arange(4.0)


def faulty(*_):
    raise KeyError("mine")


def line(p, x):
    return p * x


def best():
    return jaxrig.fit(line, X, 2 * X + 0.1, 1.0)


def frames_of(error):
    """Below the test's own."""
    return traceback.extract_tb(error.__traceback__)[1:]


def is_ours(frame):
    return Path(frame.filename).is_relative_to(jaxrig.__path__[0])


CALLS = {
    "map": lambda: jaxrig.map(faulty, X),
    "replicate": lambda: jaxrig.replicate(faulty, 3, key=0),
    "map_sum": lambda: jaxrig.map_sum(faulty, X),
    "fit": lambda: jaxrig.fit(faulty, X, X, 1.0),
    "fit_many": lambda: jaxrig.fit_many(faulty, X, [X, X], 1.0),
    "minimize": lambda: jaxrig.minimize(faulty, 1.0),
    "bootstrap": lambda: jaxrig.bootstrap(faulty, X, n=3, key=0),
    "sample": lambda: jaxrig.sample(faulty, key=0),
    "find_nan": lambda: jaxrig.find_nan(faulty),
    "curve_fit": lambda: jaxrig.compat.curve_fit(faulty, X, X, 1.0),
    "derive": lambda: best().derive(faulty),
    "profile": lambda: best().profile(faulty),
    "apply": lambda: jaxrig.bootstrap(jnp.mean, X, n=3, key=0).apply(faulty),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_error_in_the_users_function_goes_straight_from_the_call_to_it(name):
    with pytest.raises(KeyError, match="mine") as caught:
        CALLS[name]()
    assert [frame.name for frame in frames_of(caught.value)] == ["<lambda>", "faulty"]


def test_a_library_that_the_function_called_keeps_its_frames():
    with (
        pytest.raises(ValueError, match="Invalid norm order") as caught,
        jaxrig.override(eager=True),
    ):
        jaxrig.map(lambda x: np.linalg.norm(np.ones(2), "invalid"), X)
    assert [frame.name for frame in frames_of(caught.value)] == ["<lambda>", "norm"]


def test_the_cause_of_an_explained_error_is_shortened_too():
    with pytest.raises(TypeError, match=r"jnp\.exp for np\.exp") as caught:
        jaxrig.fit(lambda p, x: np.exp(p * x.at[0].set(0)), X, X, 1.0)
    assert frames_of(caught.value) == []
    cause = traceback.extract_tb(caught.value.__cause__.__traceback__)
    assert cause[0].name == "<lambda>"
    assert not any(map(is_ours, cause))


def test_bad_input_is_refused_at_the_call():
    with pytest.raises(ValueError, match="is nan") as caught:
        jaxrig.fit(line, X, X * np.nan, 1.0)
    assert frames_of(caught.value) == []


def test_a_fault_of_jaxrigs_own_keeps_its_frames(monkeypatch):
    monkeypatch.delattr(dispatch, "plan")
    with pytest.raises(AttributeError) as caught:
        jaxrig.map(jnp.sin, X)
    assert "_run" in [frame.name for frame in frames_of(caught.value)]


def test_jaxs_switch_shows_every_frame():
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "off")
    try:
        with pytest.raises(KeyError) as caught:
            jaxrig.map(faulty, X)
    finally:
        jax.config.update("jax_traceback_filtering", before)
    assert sum(map(is_ours, frames_of(caught.value))) > 3


def test_an_interrupt_prints_only_the_users_line(fresh):
    code = """
        import os, signal, threading
        import jax, jaxrig, numpy as np

        def spin(x):
            return jax.lax.fori_loop(0, 100_000, lambda _, x: jax.numpy.cos(x), x)

        xs = np.ones(10**7)
        jaxrig.explain(spin, xs)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        jaxrig.map(spin, xs)
    """
    printed = fresh.python(fresh.write("spin.py", code)).stderr
    assert printed.count('File "') == 1
    assert "jaxrig.map(spin, xs)" in printed
    assert printed.endswith("KeyboardInterrupt\n")
