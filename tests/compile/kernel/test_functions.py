"""The elementary and special functions of the kernel program: their accuracy and edge values."""

import itertools

import jax
import numpy as np
import pytest
from mpmath import mp

import jaxrig
from jaxrig._compile.kernel.functions import FUNCTIONS

pytestmark = [pytest.mark.cpu, pytest.mark.parametrize("dtype", [np.float32, np.float64])]


def evaluate(name, *arrays):
    return np.asarray(jaxrig.map(lambda xs: getattr(jax.lax, name)(*xs), arrays, lowering="lanes"))


IN_THIS_JAX = [name for name in FUNCTIONS if hasattr(jax.lax, name)]
NUM_DRAWS = 150
BINARY = ("atan2", "pow")
REFERENCES = {
    "exp2": lambda x: 2**x,
    "log2": lambda x: mp.log(x, 2),
    "pow": mp.power,
    "erf_inv": mp.erfinv,
    "lgamma": lambda x: mp.loggamma(x).real,
    "bessel_i0e": lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
    "bessel_i1e": lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
}
MOST_ULPS = {"erfc": 3, "exp": 1, "log": 1, "pow": 1}  # and otherwise 2


def domain(name, info):
    """Where the function is real and does not overflow."""
    log_max = np.log(float(info.max))
    for names, bounds in {
        "exp expm1 sinh cosh": (-log_max - 1, log_max + 1),
        "exp2": (info.minexp, info.maxexp),
        "log log2 lgamma": (0, np.inf),
        "log1p": (-1, np.inf),
        "acosh": (1, np.inf),
        "asin acos atanh erf_inv": (-1, 1),
        "erfc": (-30, 30),
    }.items():
        if name in names.split():
            return bounds
    return -np.inf, np.inf


def draws(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    log_max = np.log(float(info.max))

    def uniform(low, high):
        return random.uniform(low, high, NUM_DRAWS)

    def magnitudes(low, high):
        return random.choice([-1, 1], NUM_DRAWS) * 2 ** uniform(low, high)

    anywhere = magnitudes(info.minexp, info.maxexp)
    if name == "pow":  # up to overflow, where the error of the logarithm is magnified most
        x = np.concatenate([uniform(0, 10), uniform(0.7, 1.42), abs(anywhere)]).astype(dtype)
        return x, (random.uniform(-log_max, log_max, len(x)) / np.log(x)).astype(dtype)
    if name == "atan2":
        x = np.concatenate([uniform(-1, 1), uniform(-1, 1), anywhere]).astype(dtype)
        return x, random.permutation(x)
    parts = [uniform(-1, 1), uniform(-4, 4), uniform(-30, 30), uniform(-log_max, log_max), anywhere]
    parts += [magnitudes(-20, 0), 1 + magnitudes(-info.nmant, -2), 2 + magnitudes(-info.nmant, -2)]
    if name in ("sin", "cos", "tan"):  # where reducing the angle cancels most, and huge angles
        parts += [np.rint(magnitudes(0, info.nmant)) * (np.pi / 2), magnitudes(10, 60)]
    x = np.concatenate(parts).astype(dtype)
    low, high = domain(name, info)
    return (x[(low < x) & (x < high)],)


@pytest.mark.parametrize("name", IN_THIS_JAX)
@pytest.mark.slow
def test_accuracy(name, dtype):
    arrays, info = draws(name, dtype), np.finfo(dtype)
    reference = REFERENCES.get(name) or getattr(mp, name)
    rows = np.column_stack([*arrays, evaluate(name, *arrays)]).tolist()
    with mp.workprec(80):
        for *arguments, found in rows:
            exact = reference(*map(mp.mpf, arguments))
            if float(info.tiny) < abs(exact) < float(info.max):
                ulp = mp.ldexp(1, mp.frexp(exact)[1] - info.nmant - 1)
                assert abs(found - exact) / ulp < MOST_ULPS.get(name, 2), arguments


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        1.5 * info.tiny,
        4 * info.tiny,
        info.eps,
        0.5,
        1,
        2,
        2.5,
        3,
        200,
        2000,
        1 / info.eps + 1,
        1e30,
    ]
    limits = np.array([1, -np.log(float(info.tiny)), np.log(float(info.max)), info.maxexp], dtype)
    sizes += [*limits, *np.nextafter(limits, dtype(0)), *np.nextafter(limits, info.max)]
    sizes = np.array([*sizes, -info.minexp, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older JAX is inexact at some edges")
@pytest.mark.parametrize("name", IN_THIS_JAX)
@pytest.mark.slow
def test_edge_values_are_those_of_lax(name, dtype):
    arrays = np.array([*itertools.product(edges(dtype), repeat=1 + (name in BINARY))]).T
    found, expected = evaluate(name, *arrays), np.asarray(getattr(jax.lax, name)(*arrays))
    is_close = np.isclose(found, expected, 1000 * np.finfo(dtype).eps, 0, equal_nan=True)
    is_same = is_close & (np.isnan(expected) | (np.signbit(found) == np.signbit(expected)))
    assert is_same.all(), np.column_stack([*arrays, found, expected])[~is_same]


@pytest.mark.slow
def test_exact_results_are_exact(dtype):
    def exactly(name, expected, *arrays):
        found = evaluate(name, *(np.asarray(x, dtype) for x in arrays))
        np.testing.assert_array_equal(found, np.asarray(expected, dtype), name)

    for name in ("exp", "cos", "cosh", "erfc", "bessel_i0e"):
        exactly(name, [1], [0])
    exactly("lgamma", [0, 0], [1, 2])
    twos = np.arange(np.finfo(dtype).minexp, np.finfo(dtype).maxexp)
    exactly("exp2", 2.0**twos, twos)
    if "log2" in IN_THIS_JAX:
        exactly("log2", twos, 2.0**twos)
    exactly("pow", 2.0**twos, np.full(len(twos), 2), twos)
    x, y = np.mgrid[-25:26, 0:6].reshape(2, -1)
    exactly("pow", x**y, x, y)
    exactly("pow", abs(x), x * x, np.full(len(x), 0.5))
