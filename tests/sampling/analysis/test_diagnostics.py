"""Summaries, doubts and exports, on draws that are made up."""

import dataclasses
import json
import pickle
import sys

import hypothesis
import jax
import numpy as np
import numpyro.diagnostics
import pytest
import scipy.signal
from hypothesis import strategies as st

import jaxrig
from jaxrig._results.settings import provenance
from jaxrig._sampling.analysis import diagnostics


def noise(*shape, chains=4, draws=500):
    return np.random.default_rng(0).normal(size=(chains, draws, *shape))


def posterior(stats=None, deterministic=None, **latent):
    samples = latent | (deterministic or {})
    return jaxrig.Posterior(samples, stats or {}, tuple(latent), "NUTS", 100, provenance())


@hypothesis.given(
    shape=st.lists(st.integers(1, 4), max_size=2),
    chains=st.integers(1, 5),
    draws=st.integers(4, 60),
    level=st.sampled_from([0.5, 0.68, 0.95]),
    block=st.sampled_from([1, 200, 10**6]),
)
@hypothesis.example(shape=[4, 4], chains=1, draws=4, level=0.5, block=1)
def test_the_summary_is_numpyros(shape, chains, draws, level, block):
    x = noise(*shape, chains=chains, draws=draws)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnostics, "_BLOCK_VALUES", block)
        found = posterior(x=x).summary(level=level)["x"]
    with np.errstate(divide="ignore"):  # its autocorrelation time of four draws can be exactly 0
        expected = numpyro.diagnostics.summary({"x": x}, level)["x"]
    assert list(found) == [*expected, "ess_bulk", "ess_tail"]
    del expected["r_hat"]
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-9, strict=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
@pytest.mark.parametrize("seed", range(40))
def test_r_hat_and_effective_sizes_are_arvizs(seed):
    import arviz

    rng = np.random.default_rng(seed)
    chains, draws = rng.integers(2, 5), rng.choice([4, 5, 9, 12, 51, 400])
    x = scipy.signal.lfilter(
        [1], [1, -rng.choice([-0.9, 0, 0.7, 1])], rng.standard_t(3, (chains, draws))
    )
    x[0] *= rng.choice([0.1, 1])
    x = x.round() if seed % 3 == 0 else x
    found, data = posterior(x=x).summary()["x"], posterior(x=x).to_arviz()
    with np.errstate(all="ignore"):
        expected = (
            arviz.rhat(data),
            arviz.ess(data, method="bulk"),
            arviz.ess(data, method="tail", prob=(0.05, 0.95)),
        )
    for name, value in zip(("r_hat", "ess_bulk", "ess_tail"), expected, strict=True):
        assert found[name] == pytest.approx(float(value["x"]), rel=1e-9), name


def test_a_tail_that_is_seldom_left_is_doubted():
    x = noise(draws=4000)
    order = np.argsort(x, axis=1)
    x = np.take_along_axis(x, order, axis=1)
    for half in (x[:, 0::2], x[:, 1::2]):  # the lowest draws of each half stay together
        np.random.default_rng(0).permuted(half[:, 100:], axis=1, out=half[:, 100:])
    found = posterior(x=np.concatenate([x[:, 0::2], x[:, 1::2]], axis=1))
    assert any("tail effective" in doubt for doubt in found.warnings)


def test_tiny_float32_values_keep_their_diagnostics():
    found = posterior(x=(1e-30 * noise()).astype(np.float32)).summary("x")["x"]
    assert found["std"] == pytest.approx(1e-30, rel=0.05, abs=0)
    assert found["r_hat"] == pytest.approx(1, abs=0.01)


def with_an_odd_chain():
    x = noise(2, 3)
    x[0, :, 1, 2] += 2
    return x


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (noise(300), []),
        (np.stack([noise(), 1 + 2e-16 * noise().cumsum(1).clip(-2, 2)], -1), []),
        (with_an_odd_chain(), ["for x[1,2], above 1.01", "for x[1,2], below 400"]),
        (noise(draws=100).repeat(3, axis=1)[:1], ["for x, below 100"]),
        (noise(draws=1) + 1e-9 * noise(), ["have not mixed", "size is 4 for x"]),
        (noise() * [[1], [1], [1], [0.1]], ["have not mixed"]),
        (np.ones((4, 100)), ["never moved"]),
        (noise(draws=3), ["draws=3 is too few"]),
    ],
    ids=[
        "clean",
        "constant",
        "unmixed",
        "correlated",
        "far apart",
        "narrow",
        "stuck together",
        "short",
    ],
)
def test_doubts(x, expected):
    found = posterior(x=x).warnings
    assert len(found) == len(expected)
    assert all(words in doubt for words, doubt in zip(expected, found, strict=True))


def test_divergences_are_counted_and_shown():
    found = posterior({"diverging": np.arange(2000).reshape(4, 500) < 3}, x=noise())
    assert found.divergences == 3
    assert "3 of 2000 draws ended in a divergence" in repr(found)


def test_tables_show_the_spread_and_keep_names_as_text():
    found = posterior(deterministic={"<b>": noise(5, 5)}, date=2459000.5 + 1e-4 * noise())
    header, date, *rest, legend, title = repr(found).splitlines()
    assert "not percentiles" in legend
    assert title == "NUTS: 4 chains of 500 draws, after 100 of warm-up."
    assert header.split() == [
        "site",
        "mean",
        "std",
        "median",
        "5.0%",
        "95.0%",
        "r_hat",
        "ess_bulk",
        "ess_tail",
    ]
    assert float(date.split()[1]) == pytest.approx(found.samples["date"].mean(), abs=1e-6)
    assert (rest[-2].split()[0], rest[-1]) == ("<b>[2,1]", "and 13 more")
    assert len(repr(found.summary()).splitlines()) == 28
    for page in (found._repr_html_(), found.summary()._repr_html_()):
        assert "&lt;b&gt;[0,0]" in page
        assert "<b>" not in page


def test_deterministic_sites_of_any_kind_are_summarised():
    parts = {"z": 1j * noise(), "none": noise(0), "flag": noise() > 0}
    summary = posterior(deterministic={"d": parts}, x=noise()).summary()
    assert list(summary) == ["x", "d['flag']", "d['z'].real", "d['z'].imag"]
    assert summary["d['flag']"]["mean"] == (noise() > 0).mean()


def test_bad_arguments():
    with pytest.raises(ValueError, match="Did you mean 'sigma'"):
        posterior(sigma=noise()).summary("sgima")
    with pytest.raises(ValueError, match="between 0 and 1"):
        posterior(sigma=noise()).summary(level=95)


def test_it_survives_json_and_pickle():
    found = posterior(deterministic={"one": np.ones((4, 500))}, x=noise(2))
    record = json.loads(json.dumps(pickle.loads(pickle.dumps(found)).to_dict(), allow_nan=False))
    assert record["summary"]["x"]["mean"] == pytest.approx(noise(2).mean((0, 1)))
    assert record["summary"]["one"]["r_hat"] is None
    assert (record["kernel"], record["chains"], record["draws"]) == ("NUTS", 4, 500)
    assert (record["versions"]["jax"], record["settings"]["x64"]) == (jax.__version__, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
def test_arviz_gets_the_draws_and_their_stats():
    import arviz

    stats = {"diverging": noise() > 3, "potential_energy": noise(), "energy": noise()}
    data = posterior(stats, x=noise(3)).to_arviz()
    assert data.posterior["x"].dims[:2] == ("chain", "draw")
    np.testing.assert_array_equal(data.sample_stats["lp"], -noise())
    np.testing.assert_allclose(arviz.rhat(data)["x"], 1, atol=0.01)
    np.testing.assert_array_equal(posterior(x=noise()).to_arviz().posterior["x"], noise())


def test_a_missing_arviz_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match="pip install arviz"):
        posterior(x=noise()).to_arviz()


def test_chains_that_are_stuck_apart_have_not_mixed():
    assert "R-hat is inf" in posterior(x=np.arange(4.0)[:, None].repeat(64, 1)).warnings[0]


@pytest.mark.slow
def test_r_hat_is_not_high_by_chance_among_thousands_of_elements():
    mixed = scipy.signal.lfilter([1], [1, -0.58], noise(3000, draws=1000), axis=1)
    assert posterior(x=mixed).summary()["x"]["r_hat"].max() > 1.01
    assert not posterior(x=mixed).warnings
    mixed[0, :, 7] += 0.6
    assert "R-hat is 1.0" in posterior(x=mixed).warnings[0]
    assert "x[7], above 1.016" in posterior(x=mixed).warnings[0]


def test_a_table_has_each_element_of_each_draw():
    x = noise(2, 3)
    found = posterior(deterministic={"flag": noise() > 0}, x=x)
    table = found.to_pandas()
    assert list(table) == [*(f"x[{i},{j}]" for i in range(2) for j in range(3)), "flag"]
    assert (table.loc[(3, 17), "x[1,2]"], table["flag"].dtype) == (x[3, 17, 1, 2], bool)
    assert list(found.to_pandas(["flag", "x[0, 1]"])) == ["flag", "x[0,1]"]
    with pytest.raises(ValueError, match="no element"):
        found.to_pandas("x[2,0]")
    many = dataclasses.replace(posterior(x=np.stack([x, -x])), ok=np.ones(2, bool)).to_pandas()
    assert many.index.names == ["set", "chain", "draw"]
    assert many.loc[(1, 3, 17), "x[1,2]"] == -x[3, 17, 1, 2]


def test_a_corner_plots_contours_hold_their_share_of_the_draws():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    x = noise(2, draws=2000) @ [[1, 8e-9], [0, 6e-9]] + [2.45e6, 0]
    found = posterior({"diverging": x[..., 1] > 3e-8}, {"one": np.ones((4, 2000))}, x=x)
    grid = found.plot()
    assert (grid[1, 0].get_xlabel(), grid[1, 0].get_ylabel()) == ("x[0]", "x[1]")
    assert len(grid[1, 0].lines[1].get_xdata()) == found.divergences > 0
    for contour, share in zip(grid[1, 0].collections[0].get_paths(), (0.95, 0.68), strict=True):
        assert contour.contains_points(x.reshape(-1, 2)).mean() == pytest.approx(share, abs=0.02)
    assert found.plot(["x[1]", "one"]).shape == (2, 2)
    assert found.plot("one", axes=plt.figure().gca()).shape == (1, 1)
    with pytest.raises(ValueError, match="2 by 2"):
        found.plot(axes=grid[0])
    with pytest.raises(ValueError, match="x are not finite"):
        posterior(x=noise() * np.nan).plot()
    plt.close("all")
