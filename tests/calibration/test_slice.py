"""A small slice of `make calibration`, and a check that its targets can be missed."""

import dataclasses

import numpy as np
import pytest
from calibration import checks, noises
from calibration.families import FAMILIES
from calibration.toys import Toys

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxrig.JaxrigWarning")]


def test_a_family_meets_every_target():
    sizes = checks.Sizes(toys=500, bootstraps=20, starts=20)
    found = checks.everything(FAMILIES["normal_histogram"], sizes)
    assert not list(found.misses())


def test_a_peak_is_found_as_often_as_the_peers_find_it():
    toys = Toys(FAMILIES["peak_over_exponential"], 200)
    (ours, *theirs), false = checks.from_rough_starts(toys, 200)
    assert ours >= max(theirs)
    assert not false


def test_errors_that_are_too_small_are_noticed():
    class Overdispersed(noises.Poisson):
        def draw(self, random, mean, p):
            return {"y": 2.0 * random.poisson(mean / 2)}

    toys = Toys(dataclasses.replace(FAMILIES["normal_histogram"], noise=Overdispersed()), 500)
    fits = toys.fit([toys.truth] * 500)
    assert np.all(checks.pull_widths(toys, fits) > 1.3)
    assert not checks.bands(toys, fits).is_as_claimed
