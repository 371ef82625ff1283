"""Many fits and large ones, which try the normal equations first, must end as small ones do."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import jaxrig
from jaxrig import FitStatus
from jaxrig._fitting import solve
from jaxrig._fitting.problems import batch, blocks
from jaxrig._parallel.planning import lowerings

from helpers import allows_failed_fits

pytestmark = pytest.mark.slow

T = np.linspace(0, 10, 32)


def decay(p, t, xp=jnp):
    return p[0] * xp.exp(-t / p[1]) + p[2]


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
@allows_failed_fits
def test_the_normal_equations_change_no_answer(likelihood, monkeypatch, tmp_path):
    random = np.random.default_rng(0)
    ys = random.poisson([decay([10**h, 2, 3], T, np) for h in random.uniform(0, 4, 300)]) * 1.0
    ys[7, 3], ys[8] = np.nan, 3

    def fit(**options):
        bounds = [0, 0.1, 2.9], [np.inf, 50, np.inf]
        given = {"likelihood": likelihood, "bounds": bounds}
        return jaxrig.fit_many(decay, T, ys, [30, 1, 4], **given, **options)

    found = [fit(), fit(checkpoint=tmp_path)]
    monkeypatch.setattr(solve, "MIN_FITS_FOR_NORMAL_EQUATIONS", np.inf)
    by_qr = fit()
    is_clear = np.array(by_qr.converged & (by_qr.stderr < np.inf).all(1))
    is_clear[8] = False
    assert is_clear.mean() > 0.9
    for normal in found:
        assert_array_equal(normal.status, by_qr.status)
        assert_array_equal(normal.at_bound[is_clear], by_qr.at_bound[is_clear])
        assert (abs(normal.params - by_qr.params) < 1e-4 * by_qr.stderr)[is_clear].all()
        assert_allclose(normal.stderr[is_clear], by_qr.stderr[is_clear], rtol=1e-4)


@allows_failed_fits
def test_secants_spare_steps_where_residuals_are_large_and_cost_no_digits(monkeypatch):
    ys = np.random.default_rng(0).poisson(decay([40, 2, 1], T, np), (300, 32))
    normal = jaxrig.fit_many(decay, T, ys, [40, 2, 1], likelihood="poisson")
    monkeypatch.setattr(solve, "MIN_FITS_FOR_NORMAL_EQUATIONS", np.inf)
    by_qr = jaxrig.fit_many(decay, T, ys, [40, 2, 1], likelihood="poisson")
    assert np.percentile(normal.steps, 98) < 0.7 * np.percentile(by_qr.steps, 98)
    is_close = (abs(normal.params - by_qr.params) < 1e-6 * by_qr.stderr).all(1)
    assert_array_equal(is_close, by_qr.converged)


def lines_of(count):
    return lambda p, t: sum(decay(p[i : i + 3], t) for i in range(0, count, 3))


FUSED = {
    "nine parameters": lambda: jaxrig.fit_many(lines_of(9), T, np.ones((4096, 32)), np.ones(9)),
    "twenty-one": lambda: jaxrig.fit_many(lines_of(21), T, np.ones((4096, 32)), np.ones(21)),
    "an image": lambda: jaxrig.fit_many(
        decay, T[:20] + T[:20, None], np.ones((4096, 20, 20)), np.ones(3), likelihood="poisson"
    ),
    "minimize": lambda: jaxrig.minimize_many(
        lambda p, y: jnp.sum(abs(decay(p, T) - y) ** 3), np.ones(3), np.ones((4096, 32))
    ),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", FUSED)
def test_many_fits_of_ordinary_sizes_are_one_native_kernel(name, monkeypatch):
    def report(*args, choose=lowerings.choose):
        raise LookupError(choose(*args).lowering)

    monkeypatch.setattr(lowerings, "choose", report)
    with pytest.raises(LookupError, match="lanes"):
        FUSED[name]()


def test_ill_conditioned_sets_among_easy_ones_keep_their_digits():
    random = np.random.default_rng(0)
    offsets = np.where(np.arange(300) % 50, 0, 1e7)
    ys = random.normal(T, 1, (300, 32))
    fits = jaxrig.fit_many(
        lambda p, t: p[0] * t + p[1], T + offsets[:, None], ys, [0, 0], sigma=1, per_set="x"
    )
    assert fits.converged.all()
    assert_allclose(fits.params[:, 0], np.polyfit(T, ys.T, 1)[0], rtol=1e-6)
    assert_allclose(fits.stderr[:, 0], (32 * T.var()) ** -0.5, rtol=1e-6)


@pytest.mark.parametrize("offset", [0, 1e7], ids=["normal", "qr"])
def test_a_line_through_many_points(offset):
    x = np.linspace(-1, 1, 2**17 + 77)
    y, mask = x + np.random.default_rng(0).normal(size=len(x)), np.arange(len(x)) % 7 > 0
    params, covariance = np.polyfit(x[mask], y[mask], 1, cov=True)
    design, y = np.vander(x + offset, 2), np.where(mask, y, np.nan)
    found = jaxrig.fit(lambda p, design: design @ p, design, y, [0, 0], mask=mask)
    assert (found.converged, found.dof) == (True, mask.sum() - 2)
    assert_allclose(found.params[0], params[0], rtol=1e-6)
    assert_allclose(found.covariance[0, 0], covariance[0, 0], rtol=1e-6)


KERNEL = np.array([0.25, 0.5, 0.25])
COUPLED = {
    "normalised": lambda p, t: 1e3 * decay(p, t) / jnp.exp(-t / p[1]).sum(),
    "cumulative": lambda p, t: jnp.cumsum(decay(p, t)) / 30 + p[2],
    "blurred": lambda p, t: jnp.convolve(decay(p, t), KERNEL, "same"),
    "reversed": lambda p, t: decay(p, t) + decay(p, t)[::-1] / 3,
    "indexed": lambda p, t: decay(p, jnp.arange(len(t)) / 20),
    "an image": lambda p, t: jnp.outer(KERNEL, decay(p, t)),
    "square": lambda p, t: decay(p, t[:, None] + 2 * t) / 9,
}


@pytest.mark.parametrize("name", COUPLED)
def test_blocks_give_what_the_whole_does_even_where_points_are_coupled(name, monkeypatch):
    model, t = COUPLED[name], np.linspace(0, 10, 203)
    y = np.random.default_rng(0).poisson(model(np.array([90.0, 2, 5]), t))
    whole = jaxrig.fit(model, t, y, [70, 1.5, 6], likelihood="poisson")
    monkeypatch.setattr(blocks, "_MIN_POINTS", 0)
    monkeypatch.setattr(blocks, "_BLOCK_POINTS", 64)
    found = jaxrig.fit(model, t, y, [70, 1.5, 6], likelihood="poisson")
    assert found.converged
    assert_allclose(found.params, whole.params, rtol=1e-7)
    assert_allclose(found.covariance, whole.covariance, rtol=1e-6)
    assert_allclose(found.deviance, 2 * special.kl_div(y, model(found.params, t)).sum())


def test_blocks_that_overlap_count_a_resampled_point_as_often_as_it_was_drawn(monkeypatch):
    t = np.linspace(0, 10, 203)
    y = np.random.default_rng(0).normal(decay([90, 2, 5], t, np))
    best = jaxrig.fit(decay, t, y, [70, 1.5, 6])
    whole = best.bootstrap(8, key=0, method="pairs")
    monkeypatch.setattr(blocks, "_MIN_POINTS", 0)
    monkeypatch.setattr(blocks, "_BLOCK_POINTS", 64)
    assert_allclose(best.bootstrap(8, key=0, method="pairs").replicates, whole.replicates, 1e-7)


@allows_failed_fits
def test_a_large_fit_reports_bad_starts_and_bounds():
    t = np.linspace(0, 10, 2**17)
    y = np.random.default_rng(0).normal(decay([9, 2, 1], t, np))
    bounds = [0, -1, 0], [np.inf, 1.9, np.inf]
    found = jaxrig.fit(decay, t, y, [5, 1, 0], bounds=bounds)
    best = optimize.lsq_linear(np.column_stack([np.exp(-t / 1.9), np.ones_like(t)]), y).x
    assert_allclose(found.params, [best[0], 1.9, best[1]], rtol=1e-7)
    assert jaxrig.fit(decay, t, y, [5, -1e-9, 0], bounds=bounds).status == FitStatus.BAD_START


@pytest.mark.parametrize(
    "model",
    [
        "lambda p, x: jax.lax.while_loop(lambda s: s[0] < 1e4 * x, wait, (0, valley(p)))[1]",
        "lambda p, x: jax.debug.callback(lambda x: time.sleep(float(x) / 1e3), x) or valley(p)",
    ],
    ids=["in XLA", "in a callback"],
)
def test_ctrl_c_stops_a_fit_that_would_outlast_the_test(fresh, model):
    fresh(
        f"""
        import os, signal, threading, time
        import jax, jax.numpy as jnp, pytest, jaxrig
        jaxrig.configure(cache_dir="off")
        valley = lambda p: jnp.array([1e5 * (p[1] - p[0] ** 2), p[0]])
        wait = lambda s: (s[0] + 1, s[1] * jnp.cos(s[0] * 1e-30))
        fit = lambda delay: jaxrig.fit({model}, delay, [0, 1], [-1.2, 1], sigma=1, max_steps=10**5)
        assert fit(0.0).steps > 3000
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            fit(300.0)
        """
    )


@pytest.mark.parametrize("method", ["fit_many", "parametric", "pairs"])
def test_the_whole_fit_can_be_one_kernel(method, with_triton, monkeypatch, request):
    monkeypatch.setattr(solve, "MIN_FITS_FOR_NORMAL_EQUATIONS", 0)
    ys = np.random.default_rng(0).poisson(decay([90, 2, 5], T, np), (8, 32))

    def run(lowering):
        given = {"likelihood": "poisson", "bounds": (0, None)}
        if method == "fit_many":
            return jaxrig.fit_many(decay, T, ys, [70, 1, 6], **given, lowering=lowering).params
        best = jaxrig.fit(decay, T, ys[0], [70, 1, 6], **given)
        return best.bootstrap(8, key=0, method=method, lowering=lowering).replicates

    with jaxrig.override(kernels="auto" if request.config.getoption("gpu") else "interpret"):
        assert_allclose(run("triton"), run("vmap"), rtol=1e-6)


@pytest.mark.parametrize("method", ["parametric", "pairs"])
def test_replicates_are_the_same_in_slices_and_in_one_map(method, monkeypatch):
    best = jaxrig.fit(lambda p, t: p * t, T, np.random.default_rng(0).normal(T), 1.0)
    monkeypatch.setattr(solve, "_MIN_FUSED_REFITS", 0)
    monkeypatch.setattr(batch, "SLICE_BYTES", 256 * T.nbytes)
    sliced = best.bootstrap(520, key=0, method=method)
    whole = best.bootstrap(520, key=0, method=method, max_memory="1GB")
    assert_allclose(sliced.replicates, whole.replicates, rtol=1e-9)
    monkeypatch.undo()
    on_host = best.bootstrap(520, key=0, method=method)
    assert_allclose(on_host.replicates, whole.replicates, rtol=1e-9)


@pytest.mark.parametrize("number", [3, 6])
def test_sets_with_many_parameters_end_as_scipys_fits_do(number):
    def lines(p, x, xp=jnp):
        starts = range(2, len(p), 3)
        peaks = (p[i] * xp.exp(-0.5 * ((x - p[i + 1]) / p[i + 2]) ** 2) for i in starts)
        return p[0] + p[1] * x + sum(peaks)

    x = np.linspace(0, number, 40 * number)
    start = np.r_[2, 0.1, *(value for k in range(number) for value in (10, k + 0.5, 0.1))]
    ys = np.random.default_rng(0).normal(lines(start, x, np), 0.3, (300, len(x)))
    fits = jaxrig.fit_many(lines, x, ys, start, bounds=(-1, None))
    for i in 0, 299:
        params, covariance = optimize.curve_fit(lambda x, *p: lines(p, x, np), x, ys[i], start)
        assert (abs(fits.params[i] - params) < 1e-3 * fits.stderr[i]).all()
        assert_allclose(fits.stderr[i], np.sqrt(np.diag(covariance)), rtol=1e-3)
