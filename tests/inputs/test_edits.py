"""Editing an input after a call changes no result in silence, and absurd sizes are refused."""

import dask.array as da
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrig
from jaxrig._inputs import edits

pytestmark = pytest.mark.slow

X = np.arange(1.0, 6)


def line(p, x):
    return p * x


def given():
    """Of three sets, whose residuals are 0 except at a masked last point."""
    return {
        "x": np.tile(X, (3, 1)),
        "ys": np.outer([2, 3, 4], X),
        "sigma": np.ones((3, 5)),
        "mask": np.tile(X < 5, (3, 1)),
    }


def fit_many(**arguments):
    return jaxrig.fit_many(line, p0=1.0, per_set=("x", "sigma", "mask"), **arguments)


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: pd.DataFrame(x, copy=False)])
@pytest.mark.parametrize("name", given())
def test_small_data_are_copied(name, wrap):
    arguments = given()
    fits = fit_many(**arguments | {name: wrap(arguments[name])})
    x, y, sigma, mask = (rows[0] for rows in arguments.values())
    one = jaxrig.fit(line, x, y, 1.0, sigma=sigma, mask=mask)
    arguments[name][...] = 0
    for residuals in one.residuals, fits.residuals[2], fits[1].residuals:
        assert_allclose(residuals, [0, 0, 0, 0, np.nan], atol=1e-9)


@pytest.mark.parametrize("kind", ["in memory", "memory map", "dask"])
def test_large_and_lazy_data_are_checked(kind, monkeypatch, tmp_path):
    monkeypatch.setattr(edits, "_MAX_COPIED_BYTES", 0)
    monkeypatch.setattr(edits, "_BLOCK_BYTES", 1)
    ys = given()["ys"]
    if kind == "memory map":
        np.save(tmp_path / "ys.npy", ys)
        ys = np.load(tmp_path / "ys.npy", mmap_mode="r+")
    lazy = da.zeros((3, 5)).map_blocks(lambda _: ys.copy(), dtype=float)
    fits = fit_many(**given() | {"ys": lazy if kind == "dask" else ys})
    fits[1:].save(path := tmp_path / "fits")
    again = jaxrig.load(path, model=line, **{"ys": ys[1:]} if kind == "dask" else {})
    assert_allclose(again.predict(), ys[1:])
    ys[2] *= -1
    assert_allclose(fits[0].predict(), 2 * X)
    for use in (lambda: fits.residuals, lambda: fits[2], lambda: fits.save(path)):
        with pytest.raises(ValueError, match=r"ys has changed since the call.*row 2"):
            use()


def test_imap_keeps_small_items_and_checks_large_ones(monkeypatch):
    xs = X.copy()
    stream = jaxrig.imap(jnp.abs, xs, chunk_size=3)
    xs[:] = 0
    assert [y for _, ys in stream for y in ys] == list(X)

    monkeypatch.setattr(edits, "_MAX_COPIED_BYTES", 0)
    xs = X.copy()
    stream = jaxrig.imap(jnp.abs, xs, chunk_size=3)
    _, xs[:3] = next(stream)
    xs[4] = 0
    with pytest.raises(ValueError, match="xs has changed"):
        next(stream)


def test_imap_may_write_its_results_over_large_items(monkeypatch):
    monkeypatch.setattr(edits, "_MAX_COPIED_BYTES", 0)
    xs = X.copy()
    for rows, xs[rows] in jaxrig.imap(jnp.negative, xs, chunk_size=3):  # noqa: B020
        assert rows.stop <= 5
    assert_allclose(xs, -X)


def normal(y=None):
    numpyro.sample("m", dist.Normal())


@pytest.mark.parametrize(
    "call",
    [
        lambda best: best.bootstrap(4 * 10**9, key=0),
        lambda best: best.likelihood_ratio(best, 4 * 10**9, key=0),
        lambda best: best.simulate(4 * 10**9, key=0),
        lambda best: best.contour(0, 1, points=10**12),
        lambda best: jaxrig.bootstrap(lambda x: x, X, n=4 * 10**9, key=0),
        lambda best: jaxrig.sample(normal, key=0, chains=10**9),
        lambda best: jaxrig.sample(normal, key=0, draws=10**12),
        lambda best: jaxrig.sample_many(normal, X, key=0, chains=10**9),
    ],
)
def test_sizes_that_cannot_fit_are_refused(call, monkeypatch):
    monkeypatch.setattr("jaxrig._hardware.memory.host_free", lambda: 10**10)
    monkeypatch.setattr("jaxrig._hardware.memory.free", lambda device: 10**10)
    best = jaxrig.fit(lambda p, x: p[0] + p[1] * x, X, X, [0, 0], sigma=1)
    with pytest.raises(jaxrig.MemoryLimitError, match="10 GB is free"):
        call(best)
