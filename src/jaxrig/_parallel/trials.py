"""Looks for a better batch size by timing real items, in a job long enough to repay it."""

from collections.abc import Callable

from jaxrig._parallel.scheduling import TICK_SECONDS

_STEP = 4
_LEAST_GAIN = 1.1  # less could be noise
_MOST_TRIALS = 4
# A trial may cost this part of the time that is left.
_BUDGET = 0.1


def is_worthwhile(items_left: int, speed: float, compile_seconds: float) -> bool:
    return speed > 0 and compile_seconds + TICK_SECONDS < _BUDGET * items_left / speed


def search(
    batch_size: int, measure: Callable[[int], float], may_try: Callable[[int, float], bool]
) -> int:
    """Climb from `batch_size`, wider first.

    Args:
        batch_size: the one in use.
        measure: works at a batch size for a moment, and returns the items done per second.
        may_try: whether a batch size is allowed and worth its cost, at the given speed.
    """
    best, speed, trials = batch_size, measure(batch_size), 0
    for factor in (_STEP, 1 / _STEP):
        while trials < _MOST_TRIALS:
            candidate = max(1, int(best * factor))
            if candidate == best or not may_try(candidate, speed):
                break
            trials += 1
            # Items can grow cheaper or dearer along the way, so it must beat both neighbours.
            found, after = measure(candidate), measure(best)
            if not after or found < _LEAST_GAIN * max(speed, after):
                speed = after
                break
            best, speed = candidate, found
        if best != batch_size:
            break
    return best
