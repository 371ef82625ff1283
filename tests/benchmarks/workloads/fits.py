"""Fits to time. Each gives the arguments of `fit_many` or `fit`. The first two need ../shared."""

import importlib
import sys

import jax.numpy as jnp
import numpy as np

from workloads.maps import SHARED


def problems():
    sys.path.insert(0, str(SHARED))
    return importlib.import_module("problems")


def spectra(count):
    shared = problems()
    given = shared.spectrum, shared.ENERGY, shared.spectra(count), shared.TRUTH
    return given, {"likelihood": "poisson"}


def spots(count):
    return (problems().spot, *problems().spots(count)), {"likelihood": "poisson"}


def peak(p, x, xp=jnp):
    return p[0] * xp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]


def bounded_peaks(count):
    """A third of them end with their background on its bound."""
    random, x = np.random.default_rng(0), np.linspace(-5, 5, 64)
    truths = random.uniform([5, -1, 0.7, -0.2], [15, 1, 1.3, 0.4], (count, 4))
    ys = random.normal(peak(truths.T[..., None], x, np), 0.3)
    bounds = [0, -3, 0.1, 0], [np.inf, 3, 5, np.inf]
    return (peak, x, ys, np.array([8, 0, 1.2, 0.5])), {"sigma": 0.3, "bounds": bounds}


def ringing(p, t, xp=jnp):
    return p[0] * xp.exp(-t / p[1]) * xp.cos(p[2] * t + p[3])


def rough_starts(count):
    """Each starts about 20% off, with its own noise, and a few take a hundred steps or more."""
    random, t = np.random.default_rng(0), np.linspace(0, 10, 48)
    truths = [1, 4, 1.5, 1] * random.lognormal(0, 0.3, (count, 4))
    noise = 10 ** random.uniform(-3, -0.5, (count, 1))
    ys = random.normal(ringing(truths.T[..., None], t, np), noise)
    return (ringing, t, ys, truths * random.lognormal(0, 0.2, truths.shape)), {"per_set": "p0"}


def decay(p, t, xp=jnp):
    return p[0] * xp.exp(-t / p[1]) + p[2]


def decays(count):
    random, t = np.random.default_rng(0), np.linspace(0, 10, 100)
    truths = random.uniform([5, 1, 0], [15, 3, 1], (count, 3))
    ys = random.normal(decay(truths.T[..., None], t, np), 0.2)
    return (decay, t, ys, np.array([8, 1.5, 0.3])), {"sigma": 0.2}


def lines(p, x, xp=jnp):
    """Peaks on a sloping background."""
    peaks = (p[i] * xp.exp(-0.5 * ((x - p[i + 1]) / p[i + 2]) ** 2) for i in range(2, len(p), 3))
    return p[0] + p[1] * x + sum(peaks)


def three_lines(count, number=3):
    random, x = np.random.default_rng(0), np.linspace(0, number, 64 * number)
    start = np.r_[2, 0.1, *(value for k in range(number) for value in (10, k + 0.5, 0.1))]
    spread = np.r_[0.3, 0.05, [2, 0.03, 0.015] * number]
    truths = start + spread * random.uniform(-1, 1, (count, len(start)))
    return (lines, x, random.normal(lines(truths.T[..., None], x, np), 0.3), start), {"sigma": 0.3}


def six_lines(count):
    return three_lines(count, 6)


def star(p, grid, xp=jnp):
    distances = ((grid[0] - p[1]) / p[3]) ** 2 + ((grid[1] - p[2]) / p[4]) ** 2
    return p[0] * xp.exp(-0.5 * distances) + p[5]


def stars(count):
    random, grid = np.random.default_rng(0), np.mgrid[:20, :20].astype(float)
    truths = random.uniform([100, 8, 8, 1.5, 1.5, 5], [300, 11, 11, 2.5, 2.5, 15], (count, 6))
    images = random.poisson(star(truths.T[..., None, None], grid, np))
    return (star, grid, images, np.array([150, 9.5, 9.5, 2, 2, 10])), {"likelihood": "poisson"}


def one_peak(points):
    x = np.linspace(-5, 5, points)
    y = np.random.default_rng(0).normal(peak([10, 0.5, 0.9, 1], x, np), 0.3)
    return (peak, x, y, np.array([8, 0, 1.2, 0.5])), {}


def linear(parameters):
    random = np.random.default_rng(0)
    design = random.normal(size=(2 * parameters, parameters))
    y = random.normal(design @ random.normal(size=parameters))
    return (lambda p, design, xp=jnp: design @ p, design, y, np.zeros(parameters)), {}
