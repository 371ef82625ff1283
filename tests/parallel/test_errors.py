import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrig
from jaxrig._parallel.host import schedule

XS = np.arange(5.0)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"xs": {"a": XS, "b": XS[:3]}}, ValueError, r"xs\['a'\] has 5 .* xs\['b'\] has 3.*args"),
        ({"xs": 3.5}, ValueError, r"xs=3.5 is a scalar.*one row per item"),
        ({"xs": (XS, 2)}, ValueError, r"xs\[1\]=2 is a scalar.*args"),
        ({"xs": None}, ValueError, "xs=None holds no array"),
        ({"xs": [[1, 2], [3]]}, ValueError, "rows of unequal length"),
        ({"xs": ["a", "b"]}, TypeError, r"xs\[0\] is not an array of numbers"),
        ({"xs": (x for x in XS)}, TypeError, "not an array of numbers"),
        ({"xs": pd.DataFrame({"a": [1], "b": ["x"]})}, ValueError, "numeric columns"),
        ({"xs": np.ma.masked_less(XS, 2)}, ValueError, "xs has 2 masked values"),
        ({"args": XS}, TypeError, r"args=\(value,\)"),
        ({"fn": XS}, TypeError, "fn=.* is not callable"),
        ({"backend": "shardmap"}, ValueError, "backend='shardmap' .* Did you mean 'shard_map'"),
        pytest.param(
            {"devices": 9},
            ValueError,
            r"devices=9 is more than the 4 .*cpu_devices=9",
            marks=pytest.mark.cpu,
        ),
        ({"devices": 0}, ValueError, "devices=0 must be .* at least 1"),
        ({"devices": "all"}, TypeError, "devices='all' must be .*'local'"),
        ({"devices": []}, ValueError, r"devices=\[\] is empty"),
        ({"devices": [0, 1]}, TypeError, r"devices=\[0, 1\] .* not a device"),
        ({"batch_size": 0}, ValueError, "batch_size=0 must be .*'auto'"),
        ({"batch_size": 2.5}, TypeError, "batch_size=2.5"),
        ({"batch_size": True}, TypeError, "batch_size=True"),
        ({"progress": 3}, TypeError, "progress=3"),
    ],
)
def test_bad_arguments_of_map(given, error, message):
    with pytest.raises(error, match=message):
        jaxrig.map(**{"fn": jnp.sin, "xs": XS} | given)


def test_a_device_named_twice():
    with pytest.raises(ValueError, match="names a device twice"):
        jaxrig.map(jnp.sin, XS, devices=[jax.devices()[0], jaxrig.devices()[0]])


@pytest.mark.parametrize(
    ("n", "key", "error", "message"),
    [
        (-1, 0, ValueError, "n=-1"),
        (1e3, 0, TypeError, "n=1000.0"),
        (2**40, 0, ValueError, r"2\*\*32"),
        (3, None, TypeError, "key=None must be an int seed"),
        (3, 1.5, TypeError, "key=1.5"),
        (3, np.zeros((4, 2), np.uint32), TypeError, r"jaxrig.map\(fn, keys\)"),
    ],
)
def test_bad_arguments_of_replicate(n, key, error, message):
    with pytest.raises(error, match=message):
        jaxrig.replicate(jax.random.normal, n, key=key)


def test_an_exception_arrives_as_itself(backend):
    raised = KeyError("mine")

    def faulty_model(x):
        raise raised

    threads = threading.enumerate()
    with pytest.raises(KeyError) as caught:
        jaxrig.map(faulty_model, XS, backend=backend)
    assert caught.value is raised
    assert "faulty_model" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert threading.enumerate() == threads


@pytest.mark.cpu
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_fault_in_one_worker_stops_all(monkeypatch, error):
    chunks, failed = [], threading.Event()

    def complete(self, span, done):
        chunks.append(len(span))
        if len(chunks) == 1:
            failed.set()
            raise error("in a worker")
        failed.wait()

    threads = threading.enumerate()
    with monkeypatch.context() as patch, pytest.raises(error, match="in a worker"):  # noqa: PT012
        patch.setattr(schedule.Schedule, "complete", complete)
        jaxrig.map(jnp.exp, np.ones((20_000, 1000)), backend="queue")
    assert sum(chunks) < 20_000
    assert threading.enumerate() == threads
    np.testing.assert_array_equal(jaxrig.map(jnp.negative, XS, backend="queue"), -XS)


def test_an_error_while_running_is_raised(backend):
    def refuse_three(x):
        if x == 3:
            raise ValueError("three is refused")
        return x

    with pytest.raises(Exception, match="three is refused"):
        jaxrig.map(lambda x: jax.pure_callback(refuse_three, jax.typeof(x), x), XS, backend=backend)


@pytest.mark.parametrize(
    ("setting", "message"), [("debug_nans", "item 3 holds a NaN"), ("debug_infs", "item 2 .* inf")]
)
def test_debugging_names_the_item_and_the_line(backend, setting, message):
    def model(x):
        return jnp.log(2 - x)

    with (
        jaxrig.override(**{setting: True}),
        pytest.raises(FloatingPointError, match=message) as caught,
    ):
        jaxrig.map(model, XS, backend=backend)
    frames = traceback.extract_tb(caught.value.__cause__.__traceback__)
    assert "return jnp.log(2 - x)" in [frame.line for frame in frames]


def test_eager_gives_the_function_concrete_values(backend):
    with jaxrig.override(eager=True):
        found = jaxrig.map(lambda x: x if float(x) > 2 else -x, XS, backend=backend)
        assert jaxrig.map(jnp.sin, XS[:0]).shape == (0,)
    np.testing.assert_array_equal(found, [0, -1, -2, 3, 4])
