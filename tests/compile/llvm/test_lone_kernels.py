"""Native kernels for one item at a time: how they arrange their data, and call each other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrig._compile.kernel.rules import calls
from jaxrig._compile.llvm.columns import ByColumns
from jaxrig._compile.llvm.launch import NativeProgram
from jaxrig._compile.llvm.links import Link
from jaxrig._compile.program import Program

pytestmark = pytest.mark.slow


def kernel_of(jaxpr, **options):
    return NativeProgram(jaxpr, 0, **options).kernel(1)


@pytest.mark.parametrize("size", [3, 17, 40])
def test_transposed_tables_recursions_and_scatters_give_xlas_gradient(size):
    random = np.random.default_rng(size)
    design, cube, table = (random.normal(size=x) for x in ((300, size), (2, 300, 5), (300, 4)))
    consts = [design, cube, table, random.integers(0, size, 300)]

    def fn(x, design, cube, table, group):
        terms = jnp.tanh(design @ x + cube.sum(axis=(0, 2)) * x[group] + table[group].sum(axis=1))
        path = lax.scan(lambda y, term: (x[0] * y / 9 + term, y), 0.0, jnp.exp(terms))[1]
        return jnp.sum(jnp.log1p(path**2))

    x, fn = random.normal(size=size), jax.value_and_grad(fn)
    columns = ByColumns.of(jax.make_jaxpr(fn)(x, *consts).jaxpr, 1)
    arranged = columns.arranged(consts)
    assert [y.shape for y in arranged] == [(size, 300), (2, 5, 300), (300, 4), (300,)]
    found = kernel_of(columns.jaxpr).evaluate(1, [x, *arranged])
    for y, expected in zip(found, fn(x, *consts), strict=True):
        np.testing.assert_allclose(y[0], expected, 1e-11)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [7, 8, 9, 11, 15, 20, 42])
def test_loops_shorter_than_a_few_vectors_give_numpys_products(size, dtype):
    random = np.random.default_rng(size)
    a, x = (random.normal(size=shape).astype(dtype) for shape in ((size, size), size))

    def fn(xp, a, x):
        return a @ x, xp.cos(x @ a), xp.max(xp.exp(x) * (a @ x)), xp.cumsum(x * x)

    jaxpr = jax.make_jaxpr(functools.partial(fn, jnp))(a, x).jaxpr
    kernel = kernel_of(jaxpr, is_compact=True)
    assert bool(kernel.layout.vector_loops) == (size >= 8)
    for y, expected in zip(kernel.evaluate(1, [a, x]), fn(np, a, x), strict=True):
        np.testing.assert_allclose(y[0], expected, *[200 * np.finfo(dtype).eps] * 2)


def test_a_fixed_column_of_a_table_is_the_only_one_that_its_gradient_changes():
    random = np.random.default_rng(0)
    table, group = random.normal(size=(30, 3)), random.integers(-30, 30, 200)
    fn = jax.grad(lambda table, group: jnp.sin(table[group, 1]).sum())
    program = Program.from_jaxpr(jax.make_jaxpr(fn)(table, group).jaxpr, 0, 1)
    kernel = kernel_of(program.body)
    consts = list(map(np.asarray, program.body_consts([group])))
    np.testing.assert_allclose(kernel.evaluate(1, [table, *consts])[0][0], fn(table, group))
    written = [x for x in kernel.program.state if x.scope.writes.get(x)]
    assert len(written) == 1


@pytest.mark.parametrize("size", [1, 5, 24])
def test_one_caller_serves_any_callee_that_fits_its_vectors(size):
    def caller(link, x):
        def step(_, carry):
            found = calls.call(link, carry[0], 25)
            return found[:24], carry[1] + found[24]

        return lax.fori_loop(0, 30, step, (x, 0.0))

    def callee(x, shift):
        return x.sum(), jnp.cos(x) + shift

    x, shift = np.linspace(0, 1, 24), np.linspace(1, 2, size)
    link = Link(kernel_of(jax.make_jaxpr(callee)(x[:size], shift).jaxpr), [shift], 24, (24, 0))
    outer = kernel_of(jax.make_jaxpr(caller)(Link.BLANK, x).jaxpr, is_compact=True)
    found, total = outer.evaluate(1, [link.words, x])
    expected, expected_total = x[:size], 0
    for _ in range(30):
        expected, expected_total = np.cos(expected) + shift, expected_total + expected.sum()
    np.testing.assert_allclose(found[0], np.pad(expected, (0, 24 - size)), 1e-9)
    np.testing.assert_allclose(total, expected_total, 1e-9)
