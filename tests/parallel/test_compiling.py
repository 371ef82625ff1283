"""What is traced and compiled again, and what never is."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig._compile import lowering
from jaxrig._hardware import host_arrays
from jaxrig._parallel.host import workers

XS = np.arange(40.0)


@pytest.mark.cpu
def test_new_values_are_neither_traced_nor_compiled(backend, compilations):
    traces = []

    def fn(x, a, table, backend=backend):
        traces.append(x)
        return a * x + jnp.log(table).sum()

    jaxrig.map(fn, XS, args=(1.0, np.ones(3)), backend=backend)
    assert compilations
    compilations.clear()
    found = jaxrig.map(fn, XS[:37] + 1, args=(2.0, np.full(3, np.e)), backend=backend)
    assert (len(traces), compilations) == (1, [])
    np.testing.assert_allclose(found, 2 * (XS[:37] + 1) + 3)


def test_a_new_function_with_the_same_program_compiles_nothing(backend, compilations):
    def make():
        return lambda x: jax.lax.fori_loop(0, 3, lambda i, y: jax.nn.relu(y) + XS[1:3].sum(), x)

    jaxrig.map(make(), XS, backend=backend)
    compilations.clear()
    found = jaxrig.map(make(), XS, backend=backend)
    assert not compilations
    np.testing.assert_array_equal(found, XS + 9)


@pytest.mark.cpu
@pytest.mark.parametrize("lowering", ["vmap", "lanes"])
def test_many_lengths_need_few_executables(compilations, lowering):
    for length in range(300, 8000, 450):
        found = jaxrig.map(
            lambda x: jnp.cos(x * np.ones(900)).sum(), np.zeros(length), lowering=lowering
        )
        np.testing.assert_allclose(found, 900, rtol=1e-14)
    # On a processor with wide registers the shortest job is brief, and gets narrower vectors.
    assert 1 <= len(compilations) <= (2 if lowering == "lanes" else 1)


def in_a_loop(fn):
    return lambda x: jax.lax.fori_loop(0, 1, lambda i, y: fn(y), x)


CLOSURES = {
    "number": lambda v: lambda x: x + v,
    "array": lambda v: lambda x: x + (np.arange(5000) * v / 4999 * jnp.ones_like(x))[-1],
    "array in jit in a loop": lambda v: in_a_loop(
        jax.jit(lambda x: (x + np.r_[np.zeros(2000), v, np.zeros(2000)])[2000])
    ),
    "callback": lambda v: lambda x: jax.pure_callback(lambda x: x + v, jax.typeof(x), x),
    "custom_jvp": lambda v: with_unit_slope(lambda x: x + v),
}


def with_unit_slope(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda x, dx: (fn(*x), *dx))
    return wrapped


@pytest.mark.parametrize("kind", CLOSURES)
def test_other_captured_values_never_get_an_old_program(kind):
    for value in (1.0, 2.0, 1.0):
        np.testing.assert_array_equal(jaxrig.map(CLOSURES[kind](value), XS), XS + value)


def test_the_sign_of_a_captured_zero_counts():
    for zero in (0.0, -0.0):
        found = jaxrig.map(lambda x, zero=zero: jnp.copysign(x, zero), [1.0])
        assert found == np.copysign(1, zero)


@pytest.mark.parametrize("shape", [(), (5000,)])
@pytest.mark.parametrize("nest", [lambda fn: fn, in_a_loop, jax.checkpoint])
def test_writing_to_a_captured_array_cannot_spoil_another_function(nest, shape):
    def adding(table):
        return nest(jax.jit(lambda x: (x + table).max()))

    table = host_arrays.aligned(shape, float)  # so that XLA can use it in place
    table[...] = 1
    jaxrig.map(first := adding(table), XS)
    table[...] = 5
    for xs in XS, XS[:3]:
        np.testing.assert_array_equal(jaxrig.map(adding(np.ones(shape)), xs), xs + 1)
    np.testing.assert_array_equal(jaxrig.map(first, XS), XS + 5)


@pytest.mark.parametrize("shape", [(), (40,)])
def test_writing_to_a_captured_array_cannot_change_a_fit(shape):
    gain = np.ones(shape)
    model = jax.checkpoint(jax.jit(lambda p, x: (p * x * gain).mean() + 0 * x))
    fit = jaxrig.fit(model, XS, np.full(40, XS.mean()), 2.0, sigma=1)
    gain[...] = 5
    np.testing.assert_allclose(fit.predict(), XS.mean())


def test_a_dropped_function_frees_what_it_captured():
    def run():
        table = jnp.arange(1000.0)
        jaxrig.map(lambda x: (x * table).sum(), XS)
        return weakref.ref(table)

    table = run()
    gc.collect()
    assert table() is None


def test_functions_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Scale:
        factor: float

        def __call__(self, x, other):
            return x * self.factor * other.factor

    np.testing.assert_array_equal(jaxrig.map(Scale(2), XS, args=(Scale(3),)), 6 * XS)


@pytest.mark.slow
def test_a_change_of_precision_is_traced_again(backend):
    assert jaxrig.map(jnp.sqrt, XS, backend=backend).dtype == np.float64
    with jaxrig.override(x64=False):
        found = jaxrig.map(jnp.sqrt, XS, backend=backend)
    np.testing.assert_allclose(found, np.sqrt(XS, dtype=np.float32), rtol=1e-6, strict=True)


def test_one_program_is_compiled_however_many_devices(fresh):
    fresh("""
        import jax, numpy as np
        jaxrig.configure(cpu_devices=48, cores=2, cache_dir="off")
        seen = []
        jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **k: seen.append(name))
        for backend in ("queue", "shard_map", "pmap"):
            seen.clear()
            found = jaxrig.map(lambda x: 2 * x, np.arange(500.0), backend=backend, lowering="vmap")
            assert sum("backend_compile" in name for name in seen) == 1, seen
            assert np.array_equal(found, 2 * np.arange(500.0))
    """)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("features", "tuning", "width"),
    [({"avx2"}, True, None), ({"avx2", "avx512f"}, True, 512), ({"avx512f"}, False, None)],
)
def test_wide_vectors_where_the_processor_has_them(monkeypatch, backend, features, tuning, width):
    given, compile_ = [], jax.stages.Lowered.compile

    def spy(lowered, options=None):
        given.append((options or {}).get("xla_cpu_prefer_vector_width"))
        return compile_(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    monkeypatch.setattr(lowering.cpu, "features", lambda: features)
    workers._compile.cache_clear()
    with jaxrig.override(compiler_tuning=tuning):
        np.testing.assert_allclose(
            jaxrig.map(jnp.exp, XS, backend=backend, lowering="vmap"), np.exp(XS)
        )
    assert given == [width]


def test_an_option_that_jaxlib_has_dropped_is_done_without(monkeypatch, caplog):
    monkeypatch.setattr(lowering, "compiler_options", lambda *_: {"xla_cpu_long_gone": True})
    jax.clear_caches()
    with jaxrig.override(log_level="info"):
        np.testing.assert_array_equal(jaxrig.map(jnp.negative, XS, lowering="vmap"), -XS)
    assert "xla_cpu_long_gone" in caplog.text


def test_an_object_in_args_may_change_between_calls():
    class Model:
        slope = 1.0

    model, fn = Model(), lambda x, model: model.slope * x
    for model.slope in (1.0, 10.0):
        np.testing.assert_array_equal(jaxrig.map(fn, XS, args=(model,)), model.slope * XS)


def test_float64_arrays_after_x64_is_turned_off():
    wide = jnp.ones(3)
    with jaxrig.override(x64=False):
        found = [jaxrig.map(jnp.dot, wide, args=(wide,))[0], jaxrig.map_sum(lambda x: x, wide) / 3]
    assert [(y.dtype, y.mean()) for y in found] == [(np.float32, 1)] * 2
