"""A method gives the same values from the host as it does traced, and as a plain loop does."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrig
from jaxrig._compile import routines, runners
from jaxrig._compile.routines import Batched


def halve(state, factors):
    values, steps, _ = state
    return values * factors, steps + 1, jnp.abs(values * factors).max() > 1


def by_fft(values):
    return jnp.fft.fft(values).real


def shrink(run, values, factors, measure=jnp.cumsum):
    state = run.new_state((values, np.int32(0), np.True_))
    state = run.loop(lambda s: s[2], lambda s: run.update(halve, s, factors), state)
    return run(measure, state[0]), state[1]


def in_python(values, factors):
    steps = 0
    while not steps or abs(values).max() > 1:
        values, steps = values * factors, steps + 1
    return values, steps


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("count", [1, 7, 3000])
@pytest.mark.parametrize("measure", [jnp.cumsum, by_fft])
@pytest.mark.slow
def test_each_row_takes_its_own_steps(size, count, measure, monkeypatch):
    monkeypatch.setattr(routines, "_MIN_SECONDS_FOR_THREADS", 1e-5)
    random = np.random.default_rng(0)
    values, factors = random.lognormal(0, 3, (count, size)), random.uniform(0.3, 0.7, size)
    found, steps = shrink(runners.OnHost(count), values.view(Batched), factors, measure)
    ends, counts = zip(*(in_python(row, factors) for row in values), strict=True)
    assert_array_equal(steps, counts)
    assert_allclose(found, jax.vmap(measure)(np.array(ends)), atol=1e-13)
    traced = jax.jit(lambda x: shrink(runners.TRACED, x, factors, measure))(values[-1])
    assert_allclose(traced[0], found[-1], atol=1e-13)


def test_a_recording_serves_new_values_and_threads_and_leaves_old_results_alone():
    def run(seed):
        values = np.random.default_rng(seed).lognormal(0, 3, 5)
        return values, runners.run_repeatedly(shrink, values, 0.5 + seed / 1000)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(jaxrig.override(x64=True)(run), range(200)))
    for seed, (values, (sums, steps)) in enumerate(found):
        end, count = in_python(values, 0.5 + seed / 1000)
        assert_allclose(sums, end.cumsum())
        assert steps == count


def quick_root(x):
    return jnp.sqrt(x), x < 0


def signed_root(x):
    return jnp.sign(x) * jnp.sqrt(abs(x))


def test_a_fallback_is_compiled_only_for_a_row_that_needs_it(compilations):
    def roots(*values):
        rows = np.array(values).view(Batched)
        return runners.OnHost(len(rows)).with_fallback(quick_root, signed_root, rows).tolist()

    assert roots(4.0, 9.0) == [2, 3]
    before = len(compilations)
    assert roots(4.0, -9.0) == [2, -3]
    assert len(compilations) == before + 1


def test_optimising_a_routine_that_is_much_used_changes_no_bit(compilations):
    @routines.compact
    def fn(x):
        return jnp.sum(x[:, None] * x + jnp.exp(x), axis=0) / jnp.linalg.norm(x)

    rows = np.random.default_rng(0).normal(size=(400_000, 5)).view(Batched)
    first = runners.OnHost(9)(fn, rows[:9])
    assert_array_equal(runners.OnHost(len(rows))(fn, rows)[:9], first)
    assert compilations.count("kernel") == 2
