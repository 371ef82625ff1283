"""A user's own kernel, its timestamps, and the mistakes that `define` names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig
from jaxrig import kernels
from jaxrig.kernels import _define

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(_define, "defined", dict(_define.defined))


@triton.jit
def power_kernel(
    x, scale, y, dx, dscale, N: tl.constexpr, POWER: tl.constexpr, BLOCK: tl.constexpr = 4
):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    base, factor = tl.load(x + i, i < N, other=1), tl.load(scale + i, i < N)
    raised = tl.exp(POWER * tl.log(base))
    tl.store(y + i, factor * raised, i < N)
    tl.store(dx + i, factor * POWER * raised / base, i < N)
    tl.store(dscale + i, raised, i < N)


def power_reference(x, scale, *, power=0.1):
    """A power law."""
    return scale * x**power


def power_launch(call, x, scale, *, power, slopes):
    results = call(
        x,
        scale,
        kernel=power_kernel,
        out_type=[x] * 3,
        grid=triton.cdiv(x.size, 4),
        N=x.size,
        POWER=power,
    )
    return results if slopes else results[0]


def define(**changes):
    parts = {"reference": power_reference, "launch": power_launch, "slopes": ["x", "scale"]}
    return kernels.define("power_law", **parts | changes)


def test_an_elementwise_kernel_with_two_slopes_and_an_option(mode):
    power_law = define()
    x, scale = np.linspace(1, 2, 6), np.arange(6.0)
    np.testing.assert_allclose(power_law(scale=scale, x=x), scale * x**0.1, 1e-14)
    dx, dscale = jax.jit(jax.jacrev(lambda *a: power_law(*a, power=0.3), (0, 1)))(x, scale)
    np.testing.assert_allclose(dx, np.diag(0.3 * scale * x**-0.7), 1e-14)
    np.testing.assert_allclose(dscale, np.diag(x**0.3), 1e-14)
    assert power_law(np.float32(2), 3.0).dtype == np.float32
    assert (power_law.__name__, power_law.__doc__) == ("power_law", "A power law.")


@triton.jit
def largest_kernel(x, value, place, N: tl.constexpr):
    row = tl.load(x + tl.arange(0, N))
    tl.store(value, row.max())
    tl.store(place, tl.argmax(row, 0))


def test_a_kernel_with_no_slopes_and_a_pytree_of_results(mode):
    def launch(call, x):
        types = [jax.ShapeDtypeStruct((), dtype) for dtype in (x.dtype, np.int32)]
        value, place = call(x, kernel=largest_kernel, out_type=types, grid=1, N=x.size)
        return {"value": value, "place": place}

    largest = kernels.define(
        "largest",
        reference=lambda x: {"value": x.max(), "place": x.argmax().astype(np.int32)},
        launch=launch,
    )
    slope, found = jax.grad(lambda x: ((y := largest(x))["value"], y), has_aux=True)(
        jnp.array([1.0, 7, 3, 2])
    )
    assert (found, slope.tolist()) == ({"value": 7, "place": 1}, [0, 1, 0, 0])


def test_timestamps_reach_the_timeline(mode):
    function = jax.jit(jax.vmap(define(), (0, None)))
    x = np.linspace(1, 2, 20).reshape(2, 10)
    with jaxrig.timeline() as plain:
        expected = jax.block_until_ready(function(x, x[0]))
    with jaxrig.timeline(tiles=True) as timeline:
        np.testing.assert_array_equal(function(x, x[0]), expected)
    assert plain.events == []
    assert [e.items.start for e in timeline.events] == ([] if mode == "xla" else list(range(6)))
    assert all(
        0 < e.start <= e.end and e.worker.startswith("power_kernel:") for e in timeline.events
    )


def test_slopes_need_a_value_that_lines_up():
    joined = define(reference=lambda x, scale: jnp.concatenate([x, scale]))
    with pytest.raises(TypeError, match="shape begins"):
        joined(np.ones(2), np.ones(2))
    with pytest.raises(TypeError, match="slope for x, which must therefore hold floats"):
        define()(np.arange(2), np.ones(2))


@pytest.mark.parametrize(
    ("launch", "error", "words"),
    [
        (lambda call, x, scale, **_: x[1:], TypeError, r"returns float64\[1\].*float64\[2\]"),
        (
            lambda call, x, scale, **_: call(x, kernel=power_kernel, out_type=x, grid=(1, 2)),
            ValueError,
            "one positive int",
        ),
        (
            lambda call, x, scale, **_: call(x, kernel=power_kernel, out_type=[x] * 7, grid=1),
            ValueError,
            "1 to 6",
        ),
        (
            lambda call, x, scale, **_: call(x, 2, kernel=power_kernel, out_type=x, grid=1),
            TypeError,
            "by keyword",
        ),
        (
            lambda call, x, scale, **_: call(x, kernel=power_kernel, out_type=[x] * 4, grid=1, N=2),
            TypeError,
            "POWER",
        ),
    ],
)
def test_mistakes_in_a_launch(with_triton, launch, error, words):
    with jaxrig.override(kernels="interpret"), pytest.raises(error, match=words):
        define(launch=launch)(np.ones(2), np.ones(2))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"slopes": "scales"}, "Did you mean 'scale'"),
        ({"key": [kernels.Size("y")]}, "no array named 'y'"),
        ({"candidates": {"BLOCK": []}}, "no value for BLOCK"),
        ({"reference": lambda *arrays: sum(arrays)}, "must name each array"),
    ],
)
def test_mistakes_in_a_definition(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        define(**changes)
