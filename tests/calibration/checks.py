"""What the study measures of one family, and the targets that it holds those figures to."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from calibration import peers
from calibration.families import JULIAN_DATE
from calibration.toys import Frame, Toys, row, stacked
from scipy import stats

LEVEL = 0.9
REFITS = 256
# The study makes some 450 comparisons of coverage, so chance alone would break a laxer limit.
SAMPLING_ERRORS = 3.5
SAME_MINIMUM = 0.01  # in deviance
MOST_CHANGE = 0.01  # in standard errors
TOYS_IN_OTHER_FRAMES = 100
FRAMES = {
    "with x far from 0": Frame(shift=JULIAN_DATE),
    "in small units": Frame(x_unit=1e-9, y_unit=1e-15),
    "in large units": Frame(x_unit=1e6, y_unit=1e20),
}


class Sizes(NamedTuple):
    toys: int
    bootstraps: int
    starts: int


class Coverage(NamedTuple):
    shares: np.ndarray
    """Of the toys whose interval holds the truth, for each parameter or point."""
    count: int
    claim: float

    @classmethod
    def of(cls, low, truth, high, claim=LEVEL):
        """A failed fit has no interval, and so counts as a miss."""
        return cls(np.mean((low <= truth) & (truth <= high), axis=0), len(low), claim)

    @property
    def is_as_claimed(self):
        error = np.sqrt(self.claim * (1 - self.claim) / self.count)
        return np.all(abs(self.shares - self.claim) <= SAMPLING_ERRORS * error)


@dataclasses.dataclass
class Findings:
    pull_widths: np.ndarray
    coverages: dict
    changes: dict
    minima: tuple
    """How often jaxrig, SciPy and Minuit each went as low as the better of the last two."""
    false: int
    """How many fits had converged where a peer that started nearby went lower."""

    def misses(self):
        if not np.all(abs(self.pull_widths - 1) <= 0.1):
            yield f"the pulls have widths {self.pull_widths.round(2)}"
        for name, coverage in self.coverages.items():
            if coverage and not coverage.is_as_claimed:
                yield f"{name} cover {coverage.shares.round(3)} of the time"
        for name, change in self.changes.items():
            if not change <= MOST_CHANGE:
                yield f"{name}, an answer changes by {change:.2g} standard errors"
        if self.minima[0] < max(self.minima):
            yield "jaxrig, SciPy and Minuit find the minimum {}, {} and {} times".format(
                *self.minima
            )
        if self.false:
            yield f"{self.false} fits have converged where a peer goes lower"


def everything(family, sizes):
    toys = Toys(family, sizes.toys)
    fits = toys.fit([toys.truth] * sizes.toys)
    truth = columns(toys.truth)
    low, high = np.moveaxis([fits.profile(name, LEVEL) for name in toys.names], 0, -1)
    coverages = {
        "profiles": Coverage.of(low, truth, high),
        "bands": None if toys.is_unbinned else bands(toys, fits),
        "bootstraps": None if toys.is_unbinned else bootstraps(fits, truth, sizes.bootstraps),
    }
    return Findings(
        pull_widths(toys, fits), coverages, changes(toys), *from_rough_starts(toys, sizes.starts)
    )


def columns(tree):
    return np.stack([tree[name] for name in sorted(tree)], axis=-1)


def pull_widths(toys, fits):
    """Where sigma is estimated, pulls follow Student's t, and are first mapped to a normal."""
    pulls = (columns(fits.params) - columns(toys.truth)) / columns(fits.stderr)
    if not getattr(toys.family.noise, "is_known", True):
        pulls = stats.norm.ppf(stats.t.cdf(pulls, int(fits.dof[0])))
    return np.sqrt(np.mean(pulls**2, axis=0))


def bands(toys, fits):
    """At three points, where the curve has gone a quarter, a half and three quarters of its way."""
    order = np.argsort(toys.curve.real)
    ascending = toys.curve.real[order]
    points = order[np.searchsorted(ascending, np.linspace(*ascending[[0, -1]], 5)[1:-1])]
    low, high = (np.asarray(edge).real[:, points] for edge in fits.band(level=LEVEL))
    return Coverage.of(low, toys.curve.real[points], high)


def bootstraps(fits, truth, count):
    ends = np.full((2, count, len(truth)), np.nan)
    for i in np.flatnonzero(fits.converged[:count]):
        ends[:, i] = list(map(columns, fits[i].bootstrap(REFITS, key=i).interval(LEVEL)))
    # Interpolated percentiles of n draws hold, on average, (n - 1) / (n + 1) of their level.
    return Coverage.of(ends[0], truth, ends[1], LEVEL * (REFITS - 1) / (REFITS + 1))


def changes(toys):
    """The most that each other way of posing the same fits changes any answer."""
    starts = toys.starts[:TOYS_IN_OTHER_FRAMES]
    plain = toys.fit(starts)
    # A rough start may end in another minimum, or in a twin of this one.
    is_lost = np.asarray(plain.deviance > toys.fit([toys.truth] * len(starts)).deviance + 1e-6)
    starts = [toys.truth if lost else row(plain.params, i) for i, lost in enumerate(is_lost)]
    starts = [{name: 0.97 * start[name] for name in start} for start in starts]
    plain, found = toys.fit(starts), {}
    expected = _answers(toys, plain, lambda p: p)
    for name, frame in FRAMES.items():
        if frame.shift and not toys.family.shift:
            continue
        frame = frame if toys.family.noise.has_unit else dataclasses.replace(frame, y_unit=1)
        answers = _answers(toys, toys.fit(starts, frame), lambda p, f=frame: toys.out_of(f, p))
        found[name] = _change(expected, answers, frame.y_unit)
    found["in other parameters"] = _change(expected, _answers(toys, *_reparametrised(toys, starts)))
    return found


def _answers(toys, fits, to_plain):
    """Pairs of a value and its error: of the plain parameters, and of the curve."""
    found = [tuple(map(columns, fits.derive(to_plain)))]
    if not toys.is_unbinned:
        low, high = (np.asarray(edge).real for edge in fits.band())
        found.append(((low + high) / 2, (high - low) / 2))
    return found


def _change(expected, answers, y_unit=1):
    changes = []
    for (value, error), other, unit in zip(expected, answers, (1, y_unit), strict=False):
        counts = error > 1e-6 * error.max(axis=1, keepdims=True) if changes else True
        changes += [
            np.max(abs(b / unit - a)[counts] / error[counts])
            for a, b in zip((value, error), other, strict=True)
        ]
    return np.max(changes)


def _reparametrised(toys, starts):
    """Positive parameters by their logarithms, and the rest as running sums, which are collinear."""
    positive = [n for n, p in toys.family.parameters.items() if p.bounds == (0, np.inf)]
    summed = [name for name in toys.names if name not in toys.bounds(Frame())]
    sizes = {name: abs(toys.truth[name]) or 1 for name in summed}

    def to_plain(q):
        earlier = dict(zip(summed, [0, *(q[name] for name in summed)], strict=False))
        steps = {name: (q[name] - earlier[name]) * sizes[name] for name in summed}
        return q | steps | {name: jnp.exp(q[name]) for name in positive}

    p = stacked(starts)
    sums = np.cumsum([p[name] / sizes[name] for name in summed], axis=0)
    given = {
        "model": lambda q, x: toys.model(to_plain(q), x),
        "p0": p | dict(zip(summed, sums, strict=True)) | {n: np.log(p[n]) for n in positive},
        "bounds": {n: ends for n, ends in toys.bounds(Frame()).items() if n not in positive}
        or None,
    }
    if distribution := getattr(toys.family.noise, "numpyro", None):
        given["likelihood"] = lambda mean, q: distribution(mean, to_plain(q))
    return toys.fit(starts, **given), to_plain


def from_rough_starts(toys, count):
    """Every deviance is the peers' own, so a slip in jaxrig's would show too."""
    fits = toys.fit(toys.starts[:count])
    params, errors = ({k: np.asarray(x[k]) for k in x} for x in (fits.params, fits.stderr))
    random, minima, false = np.random.default_rng(0), np.zeros(3, int), 0
    for i, (data, start) in enumerate(zip(toys.sets[:count], toys.starts, strict=False)):
        with np.errstate(all="ignore"):
            ours = toys.deviance(row(params, i), data)
        theirs = peers.lowest_deviances(toys, data, start)
        minima += np.array([ours, *theirs]) <= min(theirs) + SAME_MINIMUM
        if fits.converged[i]:
            nearby = _nearby(toys, row(params, i), row(errors, i), random)
            false += not ours <= min(peers.lowest_deviances(toys, data, nearby)) + SAME_MINIMUM
    return tuple(minima.tolist()), false


def _nearby(toys, best, errors, random):
    """About a tenth of a standard error away, but within a hundredth of the range of starts."""

    def move(name, p):
        step = np.fmin(errors[name] / 10, np.ptp(p.starts) / 100) * random.normal()
        is_inside = p.bounds[0] < best[name] + step < p.bounds[1]
        return np.clip(best[name] + (step if is_inside else -step), *p.bounds)

    return {name: move(name, p) for name, p in toys.family.parameters.items()}
