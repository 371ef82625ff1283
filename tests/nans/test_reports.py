import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrig


def test_what_a_replay_does_not_reproduce_is_not_blamed():
    answers = iter([np.nan])

    def flaky(x):
        return jax.pure_callback(lambda x: np.float64(next(answers, 1.0)), jax.typeof(x), x)

    report = jaxrig.find_nan(flaky, (1.0,))
    assert (report.reproduced, report.line, report.primitive) == (False, None, None)
    assert "did not reproduce" in str(report)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.integers(0, 11), min_size=2, max_size=4, unique=True), st.integers(0, 2**31))
def test_the_blamed_input_is_one_that_spoils_the_result_alone(places, seed):
    order = np.random.default_rng(seed).permutation(12)

    def shuffle(x, order):
        rows = jax.lax.scan(lambda last, row: (row, last), jnp.zeros(3), x[order].reshape(4, 3))[1]
        return (rows @ jnp.ones((3, 2))).cumsum(0)[2]

    def with_nans(places):
        return np.where(np.isin(np.arange(12), places), np.nan, 1)

    report = jaxrig.find_nan(shuffle, (with_nans(places), order))
    culprits = {(place,) for place in places if place in order[:6]}
    assert report.index in culprits if culprits else report is None


@pytest.mark.parametrize("kind", [pd.Series, lambda x: np.array(x, ">f8"), jnp.array])
def test_arguments_as_people_hold_them(kind):
    def fn(count, *, data, label):
        return jnp.tile(data, count * len(label))

    report = jaxrig.find_nan(fn, (2,), {"data": kind([1, np.nan]), "label": "ab"})
    assert (report.argument, report.index) == ("kwargs['data']", (1,))


@pytest.mark.cpu
def test_a_sharded_argument_under_the_users_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(np.arange(8.0), jax.P("i"))
        report = jaxrig.find_nan(jax.jit(lambda x: jnp.log(5.5 - x).sum()), (x,))
    assert (report.primitive, report.index) == ("log", (6,))


@pytest.mark.slow
def test_inside_a_third_partys_solver():
    def residual(y, _):
        return jnp.log(y) + 5

    def solve(start):
        solver = optimistix.Newton(1e-8, 1e-8)
        return optimistix.root_find(residual, solver, start, max_steps=8, throw=False).value

    report = jaxrig.find_nan(solve, (1.0,))
    assert (report.function, report.operands, report.iteration) == ("residual", (-4,), (1,))


@pytest.mark.slow
def test_random_draws_and_prints(capsys):
    def walk(key):
        def step(total, key):
            jax.debug.print("step")
            return total + jnp.log(jax.random.normal(key) + 1), key

        return jax.lax.scan(step, 0.0, jax.random.split(key, 20))[0]

    draws = [jax.random.normal(key) for key in jax.random.split(jax.random.key(0), 20)]
    report = jaxrig.find_nan(walk, (jax.random.key(0),))
    assert report.iteration == (np.argmax(np.array(draws) < -1),)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("step") == 20


def test_text_stays_text_in_jupyter():
    report = jaxrig.find_nan(lambda data: data, ({"<script>": np.nan},))
    assert "<script>" in str(report)
    assert "<script>" not in report._repr_html_()


def test_bad_calls():
    with pytest.raises(TypeError, match=r"args=\(value,\)"):
        jaxrig.find_nan(jnp.log, np.ones(2))
    with pytest.raises(TypeError, match="not a function"):
        jaxrig.find_nan(jnp.ones(2))
    with pytest.raises(ValueError, match="Move it outside"):
        jax.jit(lambda x: jaxrig.find_nan(jnp.log, (x,)))(1.0)


def caught(call, *args, **kwargs):
    with jaxrig.override(debug_nans=True), pytest.raises(jaxrig.NanError) as error:
        call(*args, **kwargs)
    return pickle.loads(pickle.dumps(error.value)).report


@pytest.mark.slow
def test_map_names_the_first_bad_item(backend):
    def model(item, scale):
        masked = jnp.where(item["x"] > 9, jnp.log(item["x"] - 9), 0)
        return {"n": 1, "y": masked + jnp.sqrt(scale * item["x"])}

    xs = {"x": np.array([1.0, 2, 3, -4, 5, -6, 7])}
    report = caught(jaxrig.map, model, xs, args=(2.0,), backend=backend)
    assert (report.item, report.input, report.operands) == (3, {"x": -4}, (-8,))
    assert report.result == "result['y']"
    assert "jnp.sqrt" in report.code


@pytest.mark.slow
def test_map_names_a_bad_input():
    xs = {"y": np.array([[1, 2], [3, np.nan]])}
    report = caught(jaxrig.map, lambda x: x["y"].sum(), xs)
    assert (report.item, report.argument, report.index) == (1, "xs['y'][1]", (1,))
    report = caught(jaxrig.replicate, lambda key, _, a: a, 3, key=0, args=("text", np.nan))
    assert report.argument == "args[1]"


@pytest.mark.slow
def test_replicate_gives_the_key_of_the_bad_item():
    def draw(key):
        return jnp.log(jax.random.normal(key) + 1)

    report = caught(jaxrig.replicate, draw, 50, key=0)
    loop = [draw(jax.random.fold_in(jax.random.key(0), i)) for i in range(50)]
    assert report.item == np.argmax(np.isnan(loop))
    assert np.isnan(draw(report.input))


@pytest.mark.slow
def test_map_sum_names_the_item_and_the_line():
    report = caught(jaxrig.map_sum, lambda x: jnp.log(x), jaxrig.shard([1.0, 1, -1, 1, -1]))
    assert (report.item, report.primitive, report.file) == (2, "log", __file__)


@pytest.mark.slow
def test_a_nan_of_rounding_is_replayed_at_the_batchs_width():
    def spread(row):
        return jnp.sqrt((row * row).mean() - row.mean() ** 2)

    rows = np.random.default_rng(2).normal(100, 0.01, (200, 50)).astype(np.float32)
    assert caught(lambda: jaxrig.map(spread, rows, lowering="vmap")).primitive == "sqrt"
    # The replay cannot round as a kernel does, but the item is still named.
    first = np.isnan(jaxrig.map(spread, rows, lowering="lanes")).argmax()
    assert caught(lambda: jaxrig.map(spread, rows, lowering="lanes")).item == first
