"""A beginner's slips get a message that points to the mend."""

import numpy as np
import pandas as pd
import pytest

import jaxrig

T = np.arange(5.0)
CUBE = np.ones((3, 4, 5))


def line(p, t):
    return p["slope"] * t


@pytest.mark.parametrize(
    ("ys", "options", "mend"),
    [
        (np.moveaxis(CUBE, -1, 0), {}, r"np\.moveaxis"),
        (CUBE, {"sigma": CUBE[..., 0]}, "add 'sigma' to per_set"),
        (CUBE, {"mask": CUBE > 0}, "add 'mask' to per_set"),
    ],
)
def test_in_a_cube(ys, options, mend):
    with pytest.raises(ValueError, match=mend):
        jaxrig.fit_many(line, T, ys, {"slope": 1}, set_axes=2, **options)


@pytest.mark.parametrize(
    ("model", "y", "mend"),
    [
        (lambda p, t: None, T, "lack its `return`"),
        (lambda t, p: p["slope"] * t, T, r"parameters first, and then x"),
        (line, pd.Series(["0", "1", "n.d.", "3", "4"]), r"'n\.d\.'.* Replace any text"),
    ],
)
def test_in_one_fit(model, y, mend):
    with pytest.raises((TypeError, ValueError), match=mend):
        jaxrig.fit(model, T, y, {"slope": 1})


def test_a_frame_whose_columns_are_read_by_name():
    with pytest.raises(TypeError, match=r"dict\(table\)"):
        jaxrig.fit(lambda p, x: p * x["t"], pd.DataFrame({"t": T}), T, 1)


@pytest.mark.filterwarnings("ignore:.*fits failed")
def test_in_a_long_table():
    table = pd.DataFrame({"well": [*"aabbb"], "t": T + 1, "y": T + 1, "sem": [1, 1, 1, np.nan, 1]})
    given = line, table.t, table.y, {"slope": 2}
    with pytest.raises(ValueError, match="pass groups"):
        jaxrig.fit_many(*given)
    with pytest.raises(TypeError, match=r"write table\['sem'\]"):
        jaxrig.fit_many(*given, groups=table.well, sigma=table.sem)
    fits = jaxrig.fit_many(*given, groups=table.well, sigma=table["sem"], bounds=(1.5, None))
    assert fits.loc["b"].message.endswith("In this set, sigma[1] is nan.")
    assert fits.to_pandas()["at_bound"].tolist() == [True, False]
    with pytest.raises(TypeError, match=r"use \.loc\['a'\]"):
        fits["a"]
