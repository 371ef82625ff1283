"""Sweeps that are written item by item give what a plain loop over them does."""

import collections
import datetime
import itertools
import pickle

import astropy.units
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrig

Point = collections.namedtuple("Point", "b a")
PAIRS = [(1, 0.5), (2.5, 3), (4, -1.0)]
TABLE = np.array([(*pair, "text") for pair in PAIRS], [("b", ">f8"), ("a", "f4"), ("who", "U4")])


def unpacked(pair):
    b, a = pair
    return 10 * b + a


@pytest.mark.parametrize(
    ("make", "fn"),
    [
        (lambda: PAIRS, unpacked),
        (lambda: PAIRS[:1], unpacked),
        (lambda: [Point(*pair) for pair in PAIRS], lambda p: 10 * p.b + p.a),
        (lambda: [{"b": b, "a": a} for b, a in PAIRS], lambda d: unpacked(d.values())),
        (lambda: [{"a": 1, "b": 2}, {"b": 3, "a": 4}], lambda d: 10 * d["b"] + d["a"]),
        (lambda: [{"who": "me", "on": on} for on in (True, False)], lambda d: 2.0 * d["on"]),
        (lambda: [{"n": n, "v": [n, 2 * n]} for n in range(3)], lambda d: d["n"] + d["v"][1]),
        (lambda: itertools.product(range(3), np.linspace(0, 1, 4)), unpacked),
        (lambda: itertools.product(np.eye(2), jnp.arange(3.0)), unpacked),
        (lambda: itertools.combinations([1.0, 2.0, 4.0], 2), unpacked),
        (lambda: zip([1, 2], [3, 4], strict=True), unpacked),
        (lambda: [(datetime.date.min, b"id", 2.0)], lambda row: row[2]),
        (lambda: [{"layers": [{"w": w}, {"w": 2}]} for w in (1, 3)], lambda d: d["layers"][0]["w"]),
        (
            lambda: zip(jax.random.split(jax.random.key(0)), [1.0, 2.0], strict=True),
            lambda pair: pair[1] * jax.random.normal(pair[0]),
        ),
        (lambda: TABLE, lambda row: 10 * row["b"] + row[1]),
        (lambda: TABLE[["b", "a"]], unpacked),
        (lambda: TABLE.view(np.recarray), lambda row: 10 * row.b + row.a),
        (lambda: np.ones(2, [("p", [("v", "f8", 3)])]), lambda row: row["p"]["v"].sum()),
    ],
)
@pytest.mark.slow
def test_each_entry_is_one_item(make, fn):
    expected = np.array([fn(x) for x in make()])
    np.testing.assert_allclose(jaxrig.map(fn, make()), expected)
    np.testing.assert_allclose(jaxrig.map_sum(fn, make()), expected.sum(axis=0))
    pieces = [piece for _, piece in jaxrig.imap(fn, make(), chunk_size=2)]
    np.testing.assert_allclose(np.concatenate(pieces), expected)


def test_entries_may_be_traced():
    total = jax.grad(lambda a: jaxrig.map_sum(unpacked, [(a, 1.0), (2.0, a)]))
    assert total(1.0) == 11


def test_a_returned_row_has_columns():
    found = pickle.loads(pickle.dumps(jaxrig.map(lambda row: row, TABLE[["b", "a"]])))
    assert found.a.tolist() == found["a"].tolist() == [0.5, 3, -1]


def used_up():
    list(sweep := itertools.product([1], [2]))
    return sweep


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [{"a": 1}, {"b": 1}], r"xs\[1\]=\{'b': 1\} is not laid out"),
        (lambda: [(1, 2), (1, 2), (3,)], r"xs\[2\]"),
        (lambda: [(1, None), (1, 2)], r"xs\[1\]"),
        (lambda: [(1, 2), (1, None)], r"xs\[:\]\[1\] is None"),
        (lambda: [(1, 2), (1, [2, 3])], "unequal length"),
        (lambda: [(1, 2), (1, np.ma.masked)], "masked"),
        (lambda: np.ma.array(TABLE[["b", "a"]], mask=[(0, 1), (0, 0), (0, 0)]), "masked"),
        (lambda: [(1, "low"), (2, "high")], r"xs\[:\]\[1\] holds text"),
        (lambda: itertools.product(range(1000), repeat=4), "meshgrid"),
        (lambda: [(1, "l2"), (1, None)], "is None"),
        (lambda: [(1, 2.0), (1, "auto")], "a number in some items, and 'auto'"),
        (lambda: [(1, [1, 2] * unit) for unit in (astropy.units.km, astropy.units.m)], "units"),
        (lambda: TABLE[None], "2 axes"),
        (used_up, "used up"),
    ],
)
def test_what_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrig.map(unpacked, make())


def test_a_label_cannot_be_formatted():
    with pytest.raises(TypeError, match="holds text"):
        jaxrig.map(lambda row: row[0] * (f"{row[1]}" == "low"), [(1, "low")])


def test_in_a_fresh_process(fresh):
    fresh("""
        import itertools
        sweep = itertools.product([1, 2], [10, 20])
        assert jaxrig.map(sum, sweep).tolist() == [11, 21, 12, 22]
    """)
