"""`find_nan` on code that runs in plain JAX, and could not be jitted."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig

X = np.array([2.0, 1.0, -3.0, 4.0])


def branches(x):
    if x.sum() > 0:
        x = jnp.log(x)  # here
    return 2 * x


def masks(x):
    harmless = jnp.sqrt(x)[x > 0].sum()
    return harmless + jnp.log(x[x < 3]).sum()  # here


def returns_a_float(x):
    loss = jnp.log(x).sum()  # here
    harmless = jnp.where(x > 0, jnp.sqrt(x), 0).sum()
    return float(harmless) + float(loss)


def leaves_jax_and_returns(x):
    scale = math.exp(jnp.log(x[2]).item())  # here
    table = 2 * np.asarray(scale * jnp.ones(3), np.float32)
    return {"y": jax.jit(lambda a: a + table)(1.0).tolist()}


def is_complex(x):
    return complex((1j * jnp.log(x)).sum())  # here


def has_compiled_parts(x):
    def step(total, rate):
        return total + jnp.log(rate), None  # here

    noise = jax.nn.relu(jax.random.normal(jax.random.key(0), (int(x[0]),)))
    return noise + jaxrig.map(lambda a: jax.lax.scan(step, a, x)[0], jnp.ones(2))


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (branches, float),
        (masks, float),
        (returns_a_float, float),
        (returns_a_float, np.float32),
        (leaves_jax_and_returns, float),
        (is_complex, float),
        (has_compiled_parts, float),
    ],
)
@pytest.mark.slow
def test_the_line_is_named(fn, dtype):
    assert jaxrig.find_nan(fn, (np.abs(X).astype(dtype),)) is None
    report = jaxrig.find_nan(fn, (X.astype(dtype),))
    assert (report.primitive, report.operands, report.file) == ("log", (-3,), __file__)
    assert report.code.endswith("# here")


@pytest.mark.slow
def test_a_gradient():
    def loss(x):
        root = jnp.sqrt(x) if x[0] > 0 else x
        return jnp.where(x > 0, root, 0).sum()

    report = jaxrig.find_nan(jax.grad(loss), (X,))
    assert (report.primitive, report.phase, report.index) == ("sqrt", "backward", (2,))


def test_an_infinity():
    report = jaxrig.find_nan(lambda x: float(jnp.exp(500 * x).sum()), (X,), infs=True)
    assert (report.kind, report.primitive, report.operands) == ("inf", "exp", (1000,))


def test_an_argument_that_numpy_passes_on():
    report = jaxrig.find_nan(lambda x: np.asarray(x).sum(), (np.array([1, np.nan]),))
    assert (report.argument, report.index) == ("args[0]", (1,))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_from_outside_jax_is_not_blamed_on_a_masked_one():
    def by_numpy(x):
        harmless = jnp.where(x > 0, jnp.sqrt(x), 0)
        logs = np.log(np.asarray(x))  # here
        return harmless @ logs

    def by_python(x):
        return float(jnp.where(x > 0, jnp.sqrt(x), 0).sum()) * (math.inf - math.inf)

    report = jaxrig.find_nan(by_numpy, (X,))
    assert report.primitive == "numpy"
    assert report.code.endswith("# here")
    report = jaxrig.find_nan(by_python, (X,))
    assert (report.primitive, report.line) == (None, None)
    assert "outside JAX" in str(report)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_numpy_is_not_blamed_for_a_nan_in_a_table():
    table = np.array([1, np.nan, 3, 4])

    def fn(x):
        harmless = np.nan_to_num(np.log(np.asarray(x)))
        return x * table + harmless

    assert jaxrig.find_nan(fn, (X,)).argument == "<a captured array>"


def test_a_log_among_the_arguments_keeps_real_arrays():
    trainer = types.SimpleNamespace(losses=[])

    def step(x, trainer):
        trainer.losses.append(loss := jnp.log(x).sum())
        return loss

    assert jaxrig.find_nan(step, (X, trainer)).primitive == "log"
    assert np.isnan(trainer.losses).all()


@pytest.mark.slow
def test_a_training_loop_keeps_real_arrays_in_its_log():
    losses = []

    def train(weight):
        for _ in range(20):
            loss, slope = jax.value_and_grad(jnp.sqrt)(weight)
            losses.append(loss)
            weight -= 0.2 * slope
        return loss

    report = jaxrig.find_nan(train, (1.0,))
    weight = 1.0
    while weight > 0:
        weight -= 0.1 / math.sqrt(weight)
    assert report.primitive == "sqrt"
    np.testing.assert_allclose(report.operands, [weight])
    assert float(losses[-20]) == 1


def test_in_a_fresh_process(fresh):
    fresh("""
        import jax.numpy as jnp
        def loss(x):
            return float(jnp.log(x[x < 3]).sum()) if x[0] > 0 else 0.0
        report = jaxrig.find_nan(loss, (jnp.array([2.0, -1.0, 4.0]),))
        assert (report.function, report.primitive, report.index) == ("loss", "log", (1,)), report
    """)


@pytest.mark.parametrize("dtype", ["U4", "datetime64[Y]", ">f8", [("year", float)]])
def test_the_function_may_reach_arrays_that_jax_cannot_hold(dtype):
    years = np.array(["2020", "2021"]).astype(dtype)
    report = jaxrig.find_nan(lambda x: jnp.log(x - len(years)) if x > 0 else x, (1.0,))
    assert report.primitive == "log"
