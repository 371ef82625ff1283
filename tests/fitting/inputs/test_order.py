"""Parameters keep the order in which they were written."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrig

pytestmark = pytest.mark.slow

X = np.arange(10.0)
Y, START = 2 * X + 7, {"slope": 1, "intercept": 0}
NAMES = list(START)
COVARIANCE = np.polyfit(X, Y, 1, w=np.full(10, 10), cov="unscaled")[1]


def line(p, x):
    slope, intercept = p.values()
    return slope * x + intercept


def fit(y=Y, **options):
    return jaxrig.fit(line, X, y, START, sigma=0.1, **options)


def reloaded(best, path, **given):
    best.save(path)
    return jaxrig.load(path, **given)


WAYS = {
    "fit": lambda path: fit(),
    "a jitted model": lambda path: jaxrig.fit(jax.jit(line), X, Y, START, sigma=0.1),
    "fit_many": lambda path: jaxrig.fit_many(line, X, [Y, Y], START, sigma=0.1)[1],
    "own starts": lambda path: jaxrig.fit_many(line, X, [Y, Y], START, sigma=0.1, per_set="p0")[1],
    "minimize": lambda path: jaxrig.minimize(lambda p: 50 * sum((line(p, X) - Y) ** 2), START),
    "map": lambda path: jaxrig.map(fit, Y[None])[0],
    "tree.map": lambda path: jax.tree.map(np.asarray, fit()),
    "pickle": lambda path: pickle.loads(pickle.dumps(fit())),
    "load": lambda path: reloaded(fit(), path),
    "load with the model": lambda path: reloaded(fit(), path, model=line),
}


@pytest.mark.parametrize("way", WAYS)
def test_results_follow_p0(way, tmp_path):
    best = WAYS[way](tmp_path / "fit")
    record = best.to_dict()
    for named in best.names, best.params, best.stderr, best.at_bound, record["params"]:
        assert list(named) == NAMES
    assert list(best.to_pandas())[:2] == record["names"] == NAMES
    assert [row.split()[0] for row in repr(best).splitlines()[1:3]] == NAMES
    assert_allclose([*best.params.values()], [2, 7], rtol=1e-6)
    root = best.covariance_root
    for covariance in best.covariance, record["covariance"], root @ root.T:
        assert_allclose(covariance, COVARIANCE, rtol=1e-6)
    assert_allclose(best.derive(lambda p: line(p, 0))[1], COVARIANCE[1, 1] ** 0.5, rtol=1e-6)


def test_an_index_counts_in_the_written_order():
    assert_allclose(fit().profile(0), 2 + np.array([-1, 1]) * COVARIANCE[0, 0] ** 0.5)
    assert fit(fixed=0).to_dict()["fixed"] == ["slope"]


def test_bootstraps_and_derived_values_follow_too(tmp_path):
    spread = fit().bootstrap(20, key=0)
    for found in spread, spread.apply(dict), reloaded(spread, tmp_path / "spread"):
        for named in found.estimate, found.replicates, found.stderr, found.interval()[0]:
            assert list(named) == NAMES
        assert repr(found).splitlines()[1].startswith("slope")
    assert spread.apply(lambda p: line(p, 0)).estimate == pytest.approx(7)
    assert [list(part) for part in fit().derive(dict)] == [NAMES] * 2
    assert list(jaxrig.map(lambda x: {"z": x, "a": x}, X)) == ["z", "a"]


def test_a_new_x_goes_by_the_names_of_the_fitted_one():
    columns = {"z": X, "a": X**2}
    best = jaxrig.fit(
        lambda p, x: sum(a * b for a, b in zip(p, x.values(), strict=True)), columns, 2 * X, [1, 1]
    )
    assert_allclose(best.predict({"a": X**2, "z": X}), 2 * X, atol=1e-6)
    frame = pd.DataFrame(columns)
    with pytest.raises(ValueError, match=r"columns \['a', 'z'\]"):
        jaxrig.fit(lambda p, x: x @ p, frame, 2 * X, [1, 1]).predict(frame[["a", "z"]])


def test_nested_dicts_and_a_joint_fit():
    def model(p, x):
        return {"z": line(p["line"], x), "a": p["b"] + 0 * x}

    ys, start = {"z": Y, "a": X}, {"line": START, "b": 1.0}
    best = jaxrig.fit(model, X, ys, start, sigma=0.1)
    assert best.names == ["line.slope", "line.intercept", "b"]
    assert_allclose(best.covariance[:2, :2], COVARIANCE, rtol=1e-6)
    assert list(best.predict()) == list(best.residuals) == list(best.deviances) == ["z", "a"]


def test_a_file_of_the_release_has_every_number_under_its_name():
    path = Path(__file__).parents[1] / "storage" / "result_format_1" / "unsorted.npz"
    for model in None, lambda p, x: p["slope"] * x + p["intercept"]:
        found = jaxrig.load(path, model=model)
        assert found.names == ["intercept", "slope"]  # it did not keep the written order
        assert_allclose([found.params[name] for name in NAMES], [2, 7])
        assert_allclose(found.covariance[::-1, ::-1], COVARIANCE, rtol=1e-6)
