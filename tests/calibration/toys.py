"""Seeded data sets of a family, and jaxrig's fits to them."""

import dataclasses
import functools
import zlib

import jax.numpy as jnp
import numpy as np
from calibration import noises
from calibration.families import Family

import jaxrig


@dataclasses.dataclass(frozen=True)
class Frame:
    """The origin and the units in which the data are given."""

    shift: float = 0
    x_unit: float = 1
    y_unit: float = 1


class Toys:
    def __init__(self, family: Family, count):
        self.family, self.count, self.names = family, count, sorted(family.parameters)
        self.truth = {name: float(p.truth) for name, p in family.parameters.items()}
        self.is_unbinned = isinstance(family.noise, noises.Unbinned)
        self.curve = self.mean(self.truth, {"y": family.x})
        seeds = [np.random.default_rng([zlib.crc32(family.name.encode()), i]) for i in range(count)]
        self.sets = [family.noise.draw(random, self.curve, self.truth) for random in seeds]
        self.starts = [self._rough_start(random) for random in seeds]
        self.model = functools.partial(family.model, xp=jnp)

    def _rough_start(self, random):
        def draw(p):
            is_positive = p.bounds[0] == 0 and p.starts[0] > 0
            ends = np.log(p.starts) if is_positive else p.starts
            return (np.exp if is_positive else float)(random.uniform(*ends))

        return {name: draw(p) for name, p in self.family.parameters.items()}

    def mean(self, p, data):
        x = (data["y"], np.ptp(self.family.x)) if self.is_unbinned else self.family.x
        return self.family.model(p, x, np)

    def deviance(self, p, data):
        return self.family.noise.deviance(data, self.mean(p, data), p).sum()

    def factors(self, frame):
        powers = {name: p.unit for name, p in self.family.parameters.items()}
        return {name: frame.x_unit**x * frame.y_unit**y for name, (x, y) in powers.items()}

    def into(self, frame, p):
        p = self.family.shift(p, frame.shift) if frame.shift else p
        return {name: p[name] * factor for name, factor in self.factors(frame).items()}

    def out_of(self, frame, p):
        p = {name: p[name] / factor for name, factor in self.factors(frame).items()}
        return self.family.shift(p, -frame.shift) if frame.shift else p

    def bounds(self, frame):
        limits = {name: p.bounds for name, p in self.family.parameters.items()}
        return {
            name: tuple(factor * end for end in limits[name])
            for name, factor in self.factors(frame).items()
            if np.isfinite(limits[name]).any()
        }

    def fit(self, starts, frame=Frame(), **changes):
        """Of the first sets, one for each start."""
        data = stacked(self.sets[: len(starts)])
        given = {
            "model": self.model,
            "p0": stacked([self.into(frame, start) for start in starts]),
            "bounds": self.bounds(frame) or None,
        } | changes
        x = (self.family.x + frame.shift) * frame.x_unit
        if self.is_unbinned:
            model, events = given.pop("model"), (data["y"] + frame.shift) * frame.x_unit
            return jaxrig.minimize_many(
                lambda p, events, span: -jnp.log(model(p, (events, span))).sum(),
                data=events,
                args=(np.ptp(x),),
                per_set="p0",
                **given,
            )
        given = self.family.noise.options(data, frame.y_unit) | given
        per_set = ["p0", *["likelihood"] * ("background" in data)]
        return jaxrig.fit_many(x=x, ys=data["y"] * frame.y_unit, per_set=per_set, **given)


def stacked(dicts):
    return {name: np.array([each[name] for each in dicts]) for name in dicts[0]}


def row(params, i):
    return {name: float(values[i]) for name, values in params.items()}
