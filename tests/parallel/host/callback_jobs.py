"""The jobs whose checkpoints are in checkpoint_callbacks. Never write those folders anew.

Release 0fce20a wrote them with Python 3.13 and JAX 0.12.2, and saved the first half of each. Their
digests cover the code of the callbacks, so leave that as it is too.
"""

import functools

import jax
import numpy as np
from jax.experimental import io_callback

XS = np.arange(40) / 4
OFFSET = 0.5
TABLE = np.arange(200_000) / 8  # so large that the release took a sample of it
CALLS = []


def pure(call):
    return lambda x: jax.pure_callback(call, jax.typeof(x), x, vmap_method="sequential")


def impure(call):
    return lambda x: io_callback(call, jax.typeof(x), x)


def closure(gain=2.0):
    return pure(lambda x: gain * np.asarray(x) + OFFSET)


def keywords(**limit):
    return impure(functools.partial(np.clip, **limit or {"min": 5}))


class Reader:
    def __init__(self, gain):
        self.gain = gain

    def read(self, x):
        CALLS.append(float(x))
        return self.gain * np.asarray(x) + TABLE[8]


def method(gain=3.0):
    return impure(Reader(gain).read)


JOBS = {closure: 2 * XS + 0.5, keywords: np.maximum(XS, 5), method: 3 * XS + 1}
