"""Models as people in several fields write them. `xp` is NumPy's namespace or JAX's."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import scipy
from calibration import noises
from calibration.noises import Bernoulli, Gaussian, Poisson

JULIAN_DATE = 2460000.5


class Parameter(NamedTuple):
    truth: float
    starts: tuple
    """The range of rough starts. They are even in the logarithm if the parameter is positive."""
    unit: tuple = (0, 0)
    """Its powers of the units of `x` and of `y`."""
    bounds: tuple = (-np.inf, np.inf)
    is_a_place: bool = False
    """Whether it moves with the origin of `x`."""


def positive(truth, x=0, y=0, off_by=3, most=np.inf):
    return Parameter(truth, (truth / off_by, min(truth * off_by, most)), (x, y), (0, most))


def free(truth, x=0, y=0, within=None):
    """With no bounds, as most people leave it."""
    starts = (truth - within, truth + within) if within else sorted([truth / 3, truth * 3])
    return Parameter(truth, starts, (x, y))


def place(truth, within):
    return free(truth, 1, within=within)._replace(is_a_place=True)


@dataclasses.dataclass
class Family:
    name: str
    model: callable
    x: np.ndarray
    noise: noises.Noise
    parameters: dict
    shift: callable
    """From the parameters and a shift of `x` to those that give the same curve, if any do."""


FAMILIES = {}


def family(x, noise, shift=None, **parameters):
    def move_places(p, by):
        return {name: p[name] + by * each.is_a_place for name, each in parameters.items()}

    def register(model):
        moves = shift or (move_places if any(p.is_a_place for p in parameters.values()) else None)
        FAMILIES[model.__name__] = Family(model.__name__, model, x, noise, parameters, moves)
        return model

    return register


def move_intercept(p, by):
    return p | {"a": p["a"] - p["b"] * by}


def special(xp):
    return scipy.special if xp is np else jax.scipy.special


def bell(x, centre, width, xp):
    return xp.exp(-0.5 * ((x - centre) / width) ** 2)


def uneven(start, stop, count):
    return np.sort(np.random.default_rng(count).uniform(start, stop, count))


# Binned spectra and lifetimes


@family(np.linspace(0, 100, 101), Poisson(), n=free(2000), life=free(2, 1, within=1))
def lifetime_with_empty_tail(p, edges, xp):
    return p["n"] * xp.diff(1 - xp.exp(-edges / p["life"]))


@family(
    np.linspace(0, 2.5, 51),
    Poisson(),
    n=free(1000),
    mean=place(1, 0.1),
    sd=Parameter(0.1, (0.1, 0.4), (1, 0)),
)
def normal_histogram(p, edges, xp):
    return p["n"] * xp.diff(special(xp).ndtr((edges - p["mean"]) / p["sd"]))


@family(
    np.linspace(0, 2, 21),
    Poisson(),
    signal=Parameter(1000, (100, 1500), bounds=(0, np.inf)),
    background=positive(865, off_by=2),
    mass=place(1, 1),
    width=Parameter(0.1, (0.05, 0.5), (1, 0), (0, np.inf)),
    slope=positive(1, 1),
)
def peak_over_exponential(p, edges, xp):
    peak = xp.diff(special(xp).ndtr((edges - p["mass"]) / p["width"]))
    rest = -xp.diff(xp.exp(-(edges - edges[0]) / p["slope"]))
    return p["signal"] * peak / peak.sum() + p["background"] * rest / rest.sum()


@family(
    np.linspace(70, 110, 60),
    Poisson(),
    height=positive(150),
    mass=place(91.2, 8),
    width=positive(2.5, 1),
    flat=positive(6),
)
def breit_wigner(p, m, xp):
    return p["height"] / (1 + (2 * (m - p["mass"]) / p["width"]) ** 2) + p["flat"]


@family(
    np.linspace(0, 25, 128),
    Poisson(),
    height=positive(400),
    onset=place(3, 1.5),
    life=positive(2.5, 1),
    jitter=positive(0.3, 1, off_by=2),
    dark=positive(2),
)
def fluorescence_decay(p, t, xp):
    late, blur = (t - p["onset"]) / p["jitter"], p["jitter"] / p["life"]
    rise = special(xp).ndtr(late - blur)
    return p["height"] * xp.exp(blur**2 / 2 - late * blur) * rise + p["dark"]


@family(
    np.linspace(0, 10, 100),
    Poisson(),
    rate=free(900),
    life=free(2.2, 1),
    asymmetry=Parameter(0.25, (0.05, 0.5), bounds=(-1, 1)),
    frequency=free(4, -1, within=0.6),
    phase=free(0.5, within=1),
)
def muon_precession(p, t, xp):
    wiggle = 1 + p["asymmetry"] * xp.cos(p["frequency"] * t + p["phase"])
    return p["rate"] * xp.exp(-t / p["life"]) * wiggle


@family(
    np.geomspace(0.3, 10, 60),
    noises.CountedBackground(rate=30, ratio=0.2),
    norm=positive(150, off_by=10),
    index=free(1.8, within=1),
    column=positive(0.2, 3),
)
def absorbed_power_law(p, energy, xp):
    return p["norm"] * (energy / energy[20]) ** (1 - p["index"]) * xp.exp(-p["column"] / energy**3)


@family(
    np.geomspace(10, 1000, 50),
    noises.ModelledBackground(rate=80, ratio=1, error=4),
    norm=positive(600, off_by=10),
    index=free(0.8, within=0.8),
    cut=positive(200, 1),
)
def cut_off_power_law(p, energy, xp):
    return p["norm"] * (energy / energy[20]) ** (1 - p["index"]) * xp.exp(-energy / p["cut"])


@family(
    np.linspace(-6, 6, 60),
    Gaussian(0.015),
    flux=free(1, y=1),
    centre=place(0.3, 1.5),
    width=Parameter(0.8, (0, 4), (1, 0), (0, np.inf)),
)
def line_widened_in_quadrature(p, x, xp):
    resolution = (x[-1] - x[0]) / 12
    blur = xp.sqrt(1 + (p["width"] / resolution) ** 2)
    return p["flux"] / blur * bell(x, p["centre"], blur * resolution, xp)


@family(
    np.linspace(0, 10, 100),
    Gaussian(0.03),
    first=positive(1, y=1),
    second=positive(0.6, y=1),
    centre=place(4, 0.7),
    split=free(1.8, 1, within=0.7),
    width=positive(0.5, 1, off_by=2),
)
def doublet(p, x, xp):
    red = p["second"] * bell(x, p["centre"] + p["split"], p["width"], xp)
    return p["first"] * bell(x, p["centre"], p["width"], xp) + red


@family(
    np.linspace(0.02, 8, 800),
    noises.Whittle(),
    power=positive(40, y=1),
    knee=positive(1, 1),
    white=positive(1, y=1),
)
def periodogram(p, frequency, xp):
    return p["power"] / (1 + (frequency / p["knee"]) ** 4) + p["white"]


@family(
    np.linspace(0, 1, 2001),
    noises.Unbinned(600, np.linspace(0, 1, 2001)),
    share=positive(0.4, most=1, off_by=2),
    mass=place(0.5, 0.15),
    width=positive(0.05, 1),
)
def unbinned_peak(p, x, xp):
    events, span = x
    peak = bell(events, p["mass"], p["width"], xp) / (p["width"] * (2 * np.pi) ** 0.5)
    return p["share"] * peak + (1 - p["share"]) / span


# Efficiencies and dose responses


@family(
    uneven(0, 60, 1500),
    Bernoulli(),
    plateau=Parameter(0.9, (0.5, 0.99), bounds=(0, 1)),
    threshold=place(25, 10),
    width=Parameter(4, (3, 12), (1, 0), (0, np.inf)),
)
def trigger_efficiency(p, momentum, xp):
    return (
        p["plateau"] * (1 + special(xp).erf((momentum - p["threshold"]) / p["width"] / 2**0.5)) / 2
    )


@family(uneven(0, 20, 1200), Bernoulli(), median=place(5, 2), sd=Parameter(1.2, (1.2, 5), (1, 0)))
def probit_that_saturates(p, dose, xp):
    return special(xp).ndtr((dose - p["median"]) / p["sd"])


@family(
    np.repeat(np.geomspace(0.2, 5, 12), 100),
    Bernoulli(),
    threshold=Parameter(1, (0.9, 3), (1, 0), (0, np.inf)),
    steepness=Parameter(2.5, (0.8, 2.5), bounds=(0, np.inf)),
)
def psychometric_weibull(p, contrast, xp):
    return 1 - 0.5 * xp.exp(-((contrast / p["threshold"]) ** p["steepness"]))


@family(
    np.linspace(0, 14, 15),
    noises.BINOMIAL,
    move_intercept,
    a=free(-4, within=4),
    b=free(0.9, -1, within=0.8),
)
def logistic_mortality(p, dose, xp):
    return special(xp).expit(p["a"] + p["b"] * dose)


@family(
    np.repeat(np.geomspace(1e-9, 1e-4, 11), 3),
    Gaussian(3, is_known=False),
    top=free(100, y=1),
    bottom=free(8, y=1, within=20),
    ec50=positive(3e-7, 1, off_by=30),
    hill=free(1.2),
)
def four_parameter_logistic(p, dose, xp):
    return p["bottom"] + (p["top"] - p["bottom"]) / (1 + (dose / p["ec50"]) ** p["hill"])


# Light curves


@family(
    uneven(-0.2, 0.2, 120),
    Gaussian(4e-4),
    level=free(1, y=1, within=0.01),
    depth=positive(0.01),
    middle=place(0, 0.04),
    duration=positive(0.12, 1, off_by=2),
    ingress=positive(0.01, 1),
)
def transit(p, t, xp):
    since, half = t - p["middle"], p["duration"] / 2
    dip = xp.tanh((since + half) / p["ingress"]) - xp.tanh((since - half) / p["ingress"])
    return p["level"] * (1 - p["depth"] * dip / 2)


@family(
    uneven(-60, 60, 90),
    Gaussian(0.03),
    flux=free(1, y=1),
    peak=place(2, 10),
    crossing=positive(20, 1),
    impact=positive(0.3),
)
def microlensing(p, t, xp):
    square = p["impact"] ** 2 + ((t - p["peak"]) / p["crossing"]) ** 2
    return p["flux"] * (square + 2) / xp.sqrt(square * (square + 4))


@family(
    uneven(-30, 100, 70),
    Gaussian(1.5),
    height=free(100, y=1),
    onset=place(0, 15),
    rise=positive(4, 1),
    fall=positive(25, 1),
)
def supernova(p, t, xp):
    since = t - p["onset"]
    return p["height"] * xp.exp(-since / p["fall"]) * special(xp).expit(since / p["rise"])


@family(
    uneven(0, 40, 50),
    Gaussian(2),
    amplitude=free(20, y=1),
    period=free(9, 1, within=1),
    conjunction=place(20, 2),
    systemic=free(-3e4, y=1, within=100),
)
def radial_velocity(p, t, xp):
    return p["systemic"] + p["amplitude"] * xp.sin(2 * np.pi * (t - p["conjunction"]) / p["period"])


# Kinetics


@family(
    np.repeat([0.5, 1, 2, 4, 8, 16, 32], 3),
    Gaussian(0.25, is_known=False),
    vmax=free(10, y=1),
    km=free(3, 1),
)
def michaelis_menten(p, substrate, xp):
    return p["vmax"] * substrate / (p["km"] + substrate)


@family(
    np.repeat([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 18, 24], 40),
    noises.LOG_NORMAL,
    dose=positive(10, y=1),
    absorption=positive(1.5, -1),
    elimination=positive(0.15, -1),
    cv=positive(0.15),
)
def oral_dose(p, t, xp):
    left = xp.exp(-p["elimination"] * t) - xp.exp(-p["absorption"] * t)
    return p["dose"] * p["absorption"] / (p["absorption"] - p["elimination"]) * left


@family(
    np.linspace(0, 15, 80),
    Gaussian(0.01),
    fast=free(1, y=1),
    slow=free(0.5, y=1),
    short=free(0.6, 1),
    long=free(5, 1),
)
def two_exponentials(p, t, xp):
    return p["fast"] * xp.exp(-t / p["short"]) + p["slow"] * xp.exp(-t / p["long"])


@family(
    np.linspace(300, 360, 25),
    Gaussian(2e-4),
    factor=positive(1e7, y=1, off_by=100),
    barrier=free(7000, 1, within=1500),
)
def arrhenius(p, kelvin, xp):
    return p["factor"] * xp.exp(-p["barrier"] / kelvin)


@family(
    np.linspace(0, 24, 49),
    Gaussian(0.02, is_known=False),
    capacity=free(1.2, y=1),
    rate=free(0.5, -1),
    lag=place(8, 6),
)
def gompertz_growth(p, t, xp):
    return p["capacity"] * xp.exp(-xp.exp(-p["rate"] * (t - p["lag"])))


@family(
    np.repeat(np.arange(120.0), 2),
    noises.NEGATIVE_BINOMIAL,
    move_intercept,
    a=free(2, within=2),
    b=free(0.04, -1, within=0.03),
    spread=positive(0.15),
)
def epidemic_growth(p, day, xp):
    return xp.exp(p["a"] + p["b"] * day)


@family(
    np.geomspace(1, 1e5, 40),
    Gaussian(1),
    series=free(20, y=1),
    transfer=free(100, y=1),
    time=positive(2e-3, -1, off_by=30),
    roughness=Parameter(0.85, (0.5, 1), bounds=(0, 1)),
)
def impedance(p, frequency, xp):
    return p["series"] + p["transfer"] / (1 + (1j * frequency * p["time"]) ** p["roughness"])


@family(
    np.linspace(0, 10, 80),
    Gaussian(0.04),
    height=free(1, y=1),
    life=free(4, 1),
    frequency=free(2.5, -1, within=0.8),
    phase=free(0.7, within=1.5),
)
def ring_down(p, t, xp):
    return p["height"] * xp.exp(-t / p["life"]) * xp.cos(p["frequency"] * t + p["phase"])


# Spots


@family(
    np.mgrid[:9, :9].reshape(2, -1) * 1.0,
    Poisson(),
    photons=positive(120),
    row=place(4.2, 2),
    column=place(3.7, 2),
    width=positive(1.2, 1, off_by=2),
    sky=positive(3),
)
def point_source(p, pixels, xp):
    across = bell(pixels[0], p["row"], p["width"], xp)
    return p["photons"] * across * bell(pixels[1], p["column"], p["width"], xp) + p["sky"]


@family(
    np.mgrid[:11, :11].reshape(2, -1) * 1.0,
    Gaussian(0.02),
    height=free(1, y=1),
    row=place(5.2, 1.5),
    column=place(4.8, 1.5),
    major=positive(2.4, 1, off_by=2),
    minor=positive(1.2, 1, off_by=2),
    angle=free(0.6, within=0.7),
)
def elliptical_spot(p, pixels, xp):
    down, right = pixels[0] - p["row"], pixels[1] - p["column"]
    cos, sin = xp.cos(p["angle"]), xp.sin(p["angle"])
    along = bell(down * cos + right * sin, 0, p["major"], xp)
    return p["height"] * along * bell(right * cos - down * sin, 0, p["minor"], xp)


# Lines and polynomials


@family(
    np.linspace(0, 0.02, 40),
    noises.Correlated(0.01 * 0.6 ** abs(np.subtract.outer(range(40), range(40)))),
    move_intercept,
    a=free(2, y=1, within=10),
    b=free(50, -1, 1, within=100),
)
def line_with_correlated_errors(p, t, xp):
    return p["a"] + p["b"] * t


@family(
    uneven(0, 0.2, 150),
    noises.STUDENT,
    move_intercept,
    a=free(2, y=1, within=2),
    b=free(5, -1, 1, within=10),
    scale=positive(0.05, y=1, off_by=10),
)
def robust_line(p, t, xp):
    return p["a"] + p["b"] * t


@family(
    np.linspace(0, 1, 60),
    Poisson(),
    move_intercept,
    a=Parameter(20, (5, 100)),
    b=Parameter(40, (0, 100), (-1, 0)),
)
def rising_count_rate(p, t, xp):
    return p["a"] + p["b"] * t


def move_cubic(p, by):
    a, b, c, d = (p[name] for name in "abcd")
    return {
        "a": a - b * by + c * by**2 - d * by**3,
        "b": b - 2 * c * by + 3 * d * by**2,
        "c": c - 3 * d * by,
        "d": d,
    }


@family(
    np.linspace(0, 4000, 30),
    Gaussian(0.5, is_known=False),
    move_cubic,
    a=free(4000, y=1),
    b=free(0.9, -1, 1),
    c=free(2e-5, -2, 1),
    d=free(-3e-9, -3, 1),
)
def wavelength_solution(p, pixel, xp):
    return p["a"] + p["b"] * pixel + p["c"] * pixel**2 + p["d"] * pixel**3
