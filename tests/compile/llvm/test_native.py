"""The LLVM back end: its lanes, its code for other processors, its cache, and calls from XLA."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrig
from jaxrig._compile.llvm import ffi, machine
from jaxrig._compile.llvm.launch import NativeKernel, NativeProgram
from jaxrig._compile.llvm.layout import Layouts
from jaxrig._compile.llvm.printer import items
from jaxrig._config.caching import compile_cache
from jaxrig._jaxpr.traversal import equations

pytestmark = pytest.mark.cpu

XS = np.random.default_rng(0).uniform(0.1, 3, 101)
PROCESSORS = {
    "sse2": machine.Processor("x86_64-unknown-linux-gnu", "x86-64", ""),
    "avx2": machine.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma"),
    "avx512f": machine.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
    "neon": machine.Processor("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "apple": machine.Processor("arm64-apple-darwin", "apple-m1", "+neon"),
}


def orbit(x):
    """An uneven loop, with a look-up, a scatter, a stencil and a call of the C library."""

    def step(state):
        count, y, seen = state
        return count + 1, y * 0.7 + jnp.sin(y) / 9, seen.at[(9 * y).astype(int)].add(y)

    count, y, seen = lax.while_loop(lambda s: s[1] > 0.05, step, (0, x, jnp.zeros(21)))
    return count + y % 0.01 + jnp.sum(jnp.exp(seen) * jnp.roll(seen, 1)) + seen[count]


def native(fn):
    closed = jax.make_jaxpr(fn)(1.0)
    assert not closed.consts
    return NativeProgram(closed.jaxpr, 1)


def test_a_result_does_not_depend_on_its_lane_or_its_neighbours(layouts):
    order = np.random.default_rng(1).permutation(len(XS))
    for _ in layouts():
        found = np.asarray(jaxrig.map(orbit, XS, lowering="lanes"))
        np.testing.assert_array_equal(jaxrig.map(orbit, XS[order], lowering="lanes"), found[order])
        np.testing.assert_array_equal(jaxrig.map(orbit, XS[7:8], lowering="lanes"), found[7:8])


@pytest.mark.slow
@pytest.mark.parametrize("name", PROCESSORS)
def test_code_for_each_processor(name, monkeypatch):
    """It runs too, if this machine can."""
    processor, program = PROCESSORS[name], native(orbit).program
    can_run = f"+{name}" in machine.host().features.split(",") and name != "neon"
    layouts, expected = Layouts(program, processor.register_bytes), jax.vmap(orbit)(XS)
    monkeypatch.setattr(machine, "host", lambda: processor)
    for layout in (layouts.across_items, layouts.along_data):
        if can_run:
            (found,) = NativeKernel(program, layout).evaluate(len(XS), [XS])
            np.testing.assert_allclose(found, expected, rtol=1e-12)
        else:
            code = machine.compile_for(
                items.print_kernel(program, layout, processor).text, processor
            )
            assert code.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe"))


@pytest.mark.parametrize("fn", [orbit, jnp.exp])
@pytest.mark.slow
def test_a_kernel_takes_no_more_items_once_the_clock_has_moved(fn):
    program = native(fn)
    for layout in (program.layouts.across_items, program.layouts.along_data):
        kernel, found = NativeKernel(program.program, layout), np.full(len(XS), -1.0)
        done = kernel.run(len(XS), [XS], [found], kernel.new_scratch(), np.ones(1, np.int32), 0)
        assert done == layout.items
        np.testing.assert_allclose(found[:done], jax.vmap(fn)(XS[:done]), rtol=1e-12)
        assert (found[done:] == -1).all()


@pytest.mark.slow
def test_a_branch_that_no_item_takes_is_skipped():
    def fn(x):
        def costly(few, many):
            return jnp.tan(few).sum() + jnp.tan(many).sum()

        return lax.cond(x > 9, costly, lambda few, _: few[1], x * np.arange(9), x * XS)

    source = jaxrig.explain(fn, XS, lowering="lanes").source
    assert "in range(1), if" in source
    inside = source[source.index("range(1), if") :]
    assert inside.count("tan(") == source.count("tan(") > 0
    assert all(line.startswith("    ") for line in inside.splitlines() if "tan(" in line)
    xs = np.append(XS, 10.0)
    np.testing.assert_allclose(jaxrig.map(fn, xs, lowering="lanes"), jax.vmap(fn)(xs), rtol=1e-12)


def test_subnormals_are_flushed_as_in_xla_and_only_in_the_kernel():
    xs = np.array([1e-300, 1.0])
    found = jaxrig.map(lambda x: x * 1e-10, xs, lowering="lanes")
    np.testing.assert_array_equal(found, jax.jit(lambda x: x * 1e-10)(xs))
    assert (xs * 1e-10)[0] > 0


def test_a_short_job_needs_no_compilation_by_xla(compilations):
    def fn(x, table):
        return jnp.sum(x * jnp.cumsum(jnp.exp(table)))

    found = np.asarray(jaxrig.map(fn, XS, args=(XS,)))
    assert set(compilations) == {"kernel"}
    np.testing.assert_allclose(found, XS * np.cumsum(np.exp(XS)).sum(), rtol=1e-13)


def test_code_is_cached_and_a_damaged_entry_is_compiled_again(monkeypatch):
    entries, compiled, compile_for = {}, [], machine.compile_for
    monkeypatch.setattr(compile_cache, "read_entry", entries.get)
    monkeypatch.setattr(compile_cache, "write_entry", entries.__setitem__)
    monkeypatch.setattr(machine, "compile_for", lambda *a: compiled.append(a) or compile_for(*a))

    def compilations():
        compiled.clear()
        (found,) = native(lambda x: x + 0.4321).kernel(1).evaluate(len(XS), [XS])
        np.testing.assert_array_equal(found, XS + 0.4321)
        return len(compiled)

    assert [compilations(), compilations()] == [1, 0]
    ((key, entry),) = entries.items()
    for damaged in (entry[:-9], entry[:99] + bytes([entry[99] ^ 1]) + entry[100:], b""):
        entries[key] = damaged
        assert [compilations(), compilations()] == [1, 0]


@pytest.mark.slow
def test_code_that_is_dropped_is_freed(monkeypatch):
    closed = []
    monkeypatch.setattr(machine, "_close", lambda engine, _: closed.append(engine.close()))
    plan = jaxrig.explain(lambda x: x + 0.8765, XS, lowering="lanes")
    (code,) = map(weakref.ref, list(machine._loaded.values())[-1:])
    del plan
    jax.clear_caches()
    gc.collect()
    assert code() is None
    assert closed


@pytest.mark.slow
def test_under_jit_the_kernel_is_called_by_a_program_that_holds_no_address():
    def mapped(xs):
        return jaxrig.map(orbit, xs)

    expected, lowered = jax.vmap(orbit)(XS), jax.jit(mapped).lower(XS)
    assert "custom_call @jaxrig_native" in lowered.as_text()
    compiled = lowered.compile()
    del lowered
    ffi._recent_entries.clear()
    jax.clear_caches()
    gc.collect()
    np.testing.assert_allclose(compiled(XS), expected, rtol=1e-12)
    exported = jax.export.export(jax.jit(mapped))(XS)
    assert "custom_call @jaxrig_native" not in exported.mlir_module()


def test_a_kernels_call_prints_as_in_stored_checkpoints():
    """The checkpoint of a function with a nested map holds a digest of these parameters."""
    traced = jax.make_jaxpr(lambda xs: jaxrig.map(jnp.exp, xs, lowering="lanes"))(XS)
    call = next(x for x in equations(traced.jaxpr) if x.primitive.name == "jaxrig_native")
    assert {key: repr(value).partition(" at 0x")[0] for key, value in call.params.items()} == {
        "native": "<jaxrig._compile.llvm.launch.NativeProgram object",
        "reference": "<function _Generated.lower.<locals>.reference",
    }


def test_a_call_of_a_kernel_that_is_gone_is_an_error_and_no_crash():
    ffi._table()
    call = jax.ffi.ffi_call("jaxrig_native", jax.ShapeDtypeStruct((2,), float))
    with pytest.raises(jax.errors.JaxRuntimeError, match="has freed the native kernel"):
        call(np.ones(2), kernel=np.int64(77)).block_until_ready()


def test_a_kernel_is_not_given_an_array_that_jax_has_narrowed():
    def call(xs):
        return ffi.call(native(jnp.exp), lambda xs: [jnp.exp(xs.astype(float))], xs)[0]

    narrow = XS.astype(np.float32)
    np.testing.assert_allclose(jax.jit(call)(narrow), np.exp(narrow.astype(float)), rtol=1e-14)


def test_long_simulations_keep_their_lanes():
    def fn(x):
        return lax.fori_loop(0, 10**9, lambda _, y: y * x + 1, x)

    plan = jaxrig.explain(fn, np.ones(1000))
    assert plan.lowering == "lanes"
    assert plan.batch_size > 1
