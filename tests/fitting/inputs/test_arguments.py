"""Bad arguments are refused before anything is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrig

X = np.arange(5.0)
GOOD = {"model": lambda p, x: p["a"] * x + p["b"], "x": X, "y": X, "p0": {"a": 1, "b": 0}}


def with_value(value, index=3):
    return np.where(index == X, value, X + 1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y": with_value(np.nan)}, r"y\[3\] is nan.*mask"),
        ({"y": [1, None, 3, None, 5]}, r"y\[1\] is nan, the first of 2"),
        ({"y": pd.Series([1, 2, pd.NA, 4, 5], dtype="Int64")}, r"y\[2\] is nan"),
        ({"y": with_value(np.inf), "mask": X != 2}, r"y\[3\] is inf"),
        ({"x": {"t": with_value(np.nan)}}, r"x\['t'\]\[3\] is nan"),
        ({"x": np.outer(with_value(np.nan), [1, 1]), "mask": X > 0}, r"x\[3, 0\] is nan"),
        ({"sigma": with_value(0)}, r"sigma\[3\] is 0.0.*positive"),
        ({"sigma": -1}, "sigma is -1"),
        ({"y": with_value(-1), "likelihood": "poisson"}, r"y\[3\] is -1.0.*not negative"),
        ({"likelihood": "bernoulli"}, r"y\[2\] is 2.0.*0 or 1"),
        ({"likelihood": "poison"}, "Did you mean 'poisson'"),
        ({"likelihood": "poisson", "sigma": 1}, "Leave sigma out"),
        ({"x": X[:4]}, r"model returned shape \(4,\), but y has shape \(5,\)"),
        ({"y": X[:, None]}, r"model returned shape \(5,\), but y has shape \(5, 1\)"),
        ({"x": X[:, None]}, r"model returned shape \(5, 1\)"),
        ({"sigma": np.eye(4)}, r"sigma has shape \(4, 4\)"),
        ({"mask": [True] * 4}, r"mask has shape \(4,\)"),
        ({"mask": [0, 1, 2, 3, 4]}, r"mask\[2\] is 2.*true where a point counts"),
        ({"x": np.ma.masked_less(np.arange(3), 1)}, "does not line up"),
        ({"y": 3.0}, r"needs \(points,\)"),
        ({"y": [[1, 2], [3]]}, "Pad them"),
        ({"p0": {"a": np.nan, "b": 0}}, "p0 gives a the value nan"),
        ({"bounds": {"a": (2, 3)}}, r"starts a at 1.0, outside its bounds \(2.0, 3.0\)"),
        ({"bounds": {"a": (1, 1)}}, "name it in fixed"),
        ({"bounds": {"aa": (0, 3)}}, "Did you mean 'a'"),
        ({"bounds": {"a": 3}}, "not a pair"),
        ({"bounds": ([0, 0], [2, 2])}, "must name the parameters"),
        ({"p0": [0.5, 5], "bounds": [(0, 1), (2, 9)]}, "could be a pair for each parameter"),
        ({"p0": [1, 0], "bounds": (0, [1, 2, 3])}, r"bounds has shape \(3,\)"),
        ({"fixed": "c"}, "not a parameter"),
        ({"fixed": [2]}, "index below 2"),
        ({"fixed": [True, False]}, "not a parameter"),
        ({"fixed": ("a", "b")}, "No parameter is free"),
        ({"max_steps": 0}, "at least 1"),
    ],
)
def test_bad_values(changes, words):
    with pytest.raises(ValueError, match=words):
        jaxrig.fit(**GOOD | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": X}, "not callable"),
        ({"sigma": X + 1j}, "real numbers"),
        ({"y": list("abcde")}, "not an array of numbers"),
        ({"model": lambda p, x: p["a"] * x * 1j}, "complex"),
        ({"p0": {"a": "1", "b": 0}}, "p0 holds '1'"),
        ({"p0": None}, "p0 holds None"),
        ({"fixed": {"a": 2}}, "values belong in p0"),
    ],
)
def test_bad_types(changes, words):
    with pytest.raises(TypeError, match=words):
        jaxrig.fit(**GOOD | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ys": X}, r"needs \(sets, points\)"),
        ({"sigma": np.ones((3, 5))}, "add 'sigma' to per_set"),
        ({"per_set": "x"}, "x needs a leading axis of 3"),
        ({"per_set": "x", "x": [X, X, X[:2]]}, "Pad them"),
        ({"per_set": "p0", "p0": {"a": [1, 2], "b": 0}}, "leading axis of 3"),
        ({"per_set": "sigmas"}, "Did you mean 'sigma'"),
        ({"sigma": 0}, "sigma is 0"),
        ({"bounds": (2, 3)}, "outside its bounds"),
    ],
)
def test_what_would_fail_every_set_is_an_error(changes, words):
    arguments = {name: GOOD[name] for name in ("model", "x", "p0")} | {"ys": np.ones((3, 5))}
    with pytest.raises(ValueError, match=words):
        jaxrig.fit_many(**arguments | changes)


def test_an_unknown_option():
    with pytest.raises(TypeError, match="Did you mean 'devices'"):
        jaxrig.bootstrap(jnp.mean, X, n=9, key=0, device=1)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ((X, X[:4]), r"data\[0\] has shape \(5,\), data\[1\] has shape \(4,\)"),
        ({"x": X, "scale": 2.0}, "move what is not resampled to args"),
        ({"x": with_value(np.nan)}, r"data\['x'\]\[3\] is nan"),
        ([1.0], "at least 2"),
    ],
)
def test_bad_data_for_a_bootstrap(data, words):
    with pytest.raises(ValueError, match=words):
        jaxrig.bootstrap(jnp.mean, data, n=9, key=0)


def test_bad_arguments_of_minimize():
    with pytest.raises(ValueError, match=r"nll returned shape \(5,\)"):
        jaxrig.minimize(lambda p: p * X, 1.0)
    with pytest.raises(ValueError, match=r"args\[0\] has 1 masked values"):
        jaxrig.minimize(lambda p, x: p, 1.0, args=(np.ma.masked_less(X, 1),))


def test_a_bootstrap_cannot_be_traced():
    with pytest.raises(ValueError, match="needs concrete values"):
        jax.jit(lambda x: jaxrig.bootstrap(jnp.mean, x, n=9, key=0))(X)
