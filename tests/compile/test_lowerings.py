"""The `lowering` option: what `auto` chooses, what a name demands, and that all else still works."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrig
from jaxrig._compile.kernel.rules import elementwise
from jaxrig._compile.llvm import launch

MANY = np.linspace(0.1, 0.9, 2**14)


def decay(x, rate=0.9):
    return lax.fori_loop(0, 20, lambda _, y: rate * y + jnp.sin(y) / 9, x)


def plain_decay(x, rate=0.9):
    for _ in range(20):
        x = rate * x + np.sin(x) / 9
    return x


def with_fft(x):
    return jnp.fft.rfft(decay(x) * jnp.ones(4)).real


def spread(x, n):
    return x * jnp.ones((n, n)) + jnp.eye(n)


def kepler(x):
    return lax.while_loop(
        lambda y: abs(y - x - jnp.sin(y) / 2) > 1e-9, lambda y: x + jnp.sin(y) / 2, x
    )


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fn", "expected", "words"),
    [
        (decay, "lanes", "native kernel"),
        (kepler, "lanes", "native kernel"),
        (jnp.exp, "lanes", "native kernel"),
        (lambda x: jnp.linalg.solve(spread(x, 3), jnp.ones(3)), "lanes", "native kernel"),
        (lambda x: decay(x * jnp.ones(40)), "lanes", "native kernel"),
        (lambda x: jnp.linalg.cholesky(spread(x, 20))[0, 0], "lanes", "native kernel"),
        (lambda x: jax.scipy.special.gammainc(jnp.arange(1.0, 99), x), "lanes", "native kernel"),
        (lambda x: jnp.trace(spread(x, 200) @ jnp.exp(spread(x, 200))), "vmap", "run it faster"),
        (lambda x: decay(x * 1j), "vmap", "complex128"),
    ],
)
@pytest.mark.slow
def test_auto_goes_by_rules(fn, expected, words):
    plan = jaxrig.explain(fn, MANY)
    assert plan.lowering == expected
    assert words in plan.reasons[-1]
    assert (plan.source is None) == (expected == "vmap")


@pytest.mark.cpu
@pytest.mark.slow
def test_auto_keeps_to_vmap_where_the_call_asks_for_it():
    assert jaxrig.explain(decay, MANY, batch_size=1).lowering == "vmap"
    assert jaxrig.explain(jnp.exp, MANY, backend="shard_map").lowering == "vmap"
    assert jaxrig.explain(decay, MANY, lowering="vmap").lowering == "vmap"
    for setting in ({"deterministic": True}, {"compiler_tuning": False}):
        with jaxrig.override(**setting):
            assert jaxrig.explain(decay, MANY).lowering == "vmap"


@pytest.mark.cpu
def test_a_short_job_is_not_even_unrolled_if_that_would_be_long(monkeypatch):
    monkeypatch.setattr(launch, "unroll", None)
    plan = jaxrig.explain(lambda x: jnp.linalg.matrix_power(spread(x, 8), 31), MANY[:50])
    assert plan.lowering == "vmap"
    assert "too short to repay" in plan.reasons[-1]


@pytest.mark.cpu
@pytest.mark.slow
def test_explain_names_the_operation_and_the_users_line():
    line = inspect.getsourcelines(with_fft)[1] + 1
    assert f"`fft` with values of type complex128, at {__file__}:{line} in with_fft" in str(
        jaxrig.explain(with_fft, MANY)
    )


def test_a_named_lowering_is_a_requirement(lowering):
    def first(x):
        return jnp.sort(x * jnp.arange(30))

    def second(x):
        return lax.cond(x > 0, lambda: jnp.sort(x * jnp.arange(30)), lambda: jnp.zeros(30))

    for fn in (first, second):  # JAX traces `sort` once, for the first
        line = inspect.getsourcelines(fn)[1] + 1
        with pytest.raises(ValueError, match=f"`sort` with sorting 30 elements, at .*:{line} in"):
            jaxrig.map(fn, MANY, lowering=lowering)
    with pytest.raises(ValueError, match="debug_"):
        jaxrig.map(lambda x: jax.debug.print("{}", x), MANY, lowering=lowering)


@pytest.mark.cpu
def test_triton_needs_somewhere_to_run():
    with pytest.raises(jaxrig.ConfigError, match="needs a GPU, or kernels='interpret'"):
        jaxrig.map(decay, MANY, lowering="triton")
    with jaxrig.override(kernels="xla"), pytest.raises(jaxrig.ConfigError, match="'xla'"):
        jaxrig.map(decay, MANY, lowering="triton")
    with pytest.raises(ValueError, match="Did you mean 'lanes'"):
        jaxrig.map(decay, MANY, lowering="lane")


def test_the_source_can_be_printed(lowering):
    plan = jaxrig.explain(decay, MANY, lowering=lowering)
    assert plan.lowering == lowering
    assert "in range(20)" in plan.source
    assert ("@triton.jit" in plan.source) == (lowering == "triton")


@pytest.mark.slow
def test_args_are_not_baked_in(lowering, compilations):
    jaxrig.map(decay, MANY[:5], args=(0.9,), lowering=lowering)
    compilations.clear()
    found = jaxrig.map(decay, MANY[:5], args=(0.5,), lowering=lowering)
    assert not compilations
    np.testing.assert_allclose(found, plain_decay(MANY[:5], 0.5), rtol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 1, 131])
def test_every_backend_and_length(lowering, backend, length):
    found = jaxrig.map(decay, MANY[:length], backend=backend, lowering=lowering)
    np.testing.assert_allclose(found, plain_decay(MANY[:length]), rtol=1e-13)


@pytest.mark.slow
def test_results_that_are_empty_or_the_same_for_all(agrees):
    agrees(lambda x: (jnp.zeros((0, 2)), 3, np.arange(20), None), MANY[:2])
    agrees(lambda x: None, MANY[:2])


@pytest.mark.slow
def test_slices_checkpoints_and_sums(lowering, tmp_path):
    xs, expected = MANY[:150], plain_decay(MANY[:150])
    slices = jaxrig.imap(decay, xs, chunk_size=100, lowering=lowering, checkpoint=tmp_path)
    np.testing.assert_allclose(next(slices)[1], expected[:100], rtol=1e-13)
    slices.close()
    resumed = jaxrig.map(decay, xs, lowering="vmap", checkpoint=tmp_path)
    np.testing.assert_allclose(resumed, expected, rtol=1e-13)
    for is_deterministic in (False, True):
        with jaxrig.override(deterministic=is_deterministic):
            total = jaxrig.map_sum(
                lambda x, r: decay(x, r**2), xs, args=(0.9**0.5,), lowering=lowering
            )
        np.testing.assert_allclose(total, expected.sum(), rtol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("call", [jaxrig.map, jaxrig.map_sum])
def test_transformations(lowering, call):
    xs = {"x": MANY[:6], "n": np.arange(6)}

    def fn(item, rate):
        return decay(item["x"], rate) * item["n"]

    def ours(rate):
        return call(fn, xs, args=(rate,), lowering=lowering).sum() ** 2

    def stock(rate):
        return jax.vmap(fn, (0, None))(xs, rate).sum() ** 2

    def twice(f):
        return lambda rate: jax.vmap(f)(jnp.stack([rate, rate / 2]))

    for transform in (jax.jit, jax.grad, jax.hessian, twice):
        np.testing.assert_allclose(transform(ours)(0.8), transform(stock)(0.8), rtol=1e-12)


@pytest.mark.slow
def test_a_custom_derivative_survives(lowering):
    doubled = jax.custom_jvp(decay)
    doubled.defjvp(lambda xs, dots: (decay(xs[0]), 2 * dots[0]))
    slopes = jax.grad(lambda xs: jaxrig.map(lambda x: doubled(x), xs, lowering=lowering).sum())
    np.testing.assert_array_equal(slopes(MANY[:3]), [2, 2, 2])


@pytest.mark.slow
def test_a_nan_is_traced_to_its_item(lowering):
    with jaxrig.override(debug_nans=True), pytest.raises(jaxrig.NanError) as caught:
        jaxrig.map(lambda x: jnp.log(decay(x)), np.array([1.0, 2, -1]), lowering=lowering)
    assert caught.value.report.item == 2


@pytest.mark.cpu
@pytest.mark.slow
def test_a_long_float32_sum_keeps_its_digits():
    terms = np.full(2**20, 0.1, np.float32)
    scales = np.array([1, 3, np.inf], np.float32)
    total, running = jaxrig.map(
        lambda x: ((x * terms).sum(), jnp.cumsum(x * terms)[-1]), scales, lowering="lanes"
    )
    for found in (total, running):
        np.testing.assert_allclose(found, (scales * terms[0]).astype(float) * 2**20, rtol=2e-7)


@pytest.mark.cpu
@pytest.mark.slow
def test_auto_falls_back_if_a_rule_fails(monkeypatch):
    def fail(*_, **__):
        raise TypeError("no such thing")

    def fn(x):
        return jnp.square(decay(x))

    monkeypatch.setitem(elementwise.RULES, "square", fail)
    assert "no such thing" in jaxrig.explain(fn, MANY).reasons[-1]
    np.testing.assert_allclose(jaxrig.map(fn, MANY), np.square(plain_decay(MANY)))
