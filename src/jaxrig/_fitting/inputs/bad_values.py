"""The values that a fit cannot take, and the error that names the first of them."""

from typing import NamedTuple

import numpy as np

from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array


class BadValues(NamedTuple):
    """An input array, a mask of its invalid values, and the advice to give in the error."""

    name: str
    values: Array
    is_bad: Array
    advice: str

    def describe(self) -> str:
        """Return a sentence on the first bad value, or "". The arrays must be concrete."""
        if not (count := np.count_nonzero(self.is_bad)):
            return ""
        values, is_bad = np.broadcast_arrays(self.values, self.is_bad)
        where = tuple(np.argwhere(is_bad)[0].tolist())
        own = where[len(where) - np.ndim(self.values) :]
        others = f", the first of {count} bad values" if count > 1 and own else ""
        return f"{self.name}{list(own) if own else ''} is {values[where]}{others}."

    def refuse(self) -> None:
        if sentence := self.describe():
            raise ValueError(f"{sentence} {self.advice}")


def as_mask(array: Array, name: str) -> Array:
    """Return a mask as booleans. A value other than 0 or 1 is an error."""
    if array.dtype != bool and not arrays.is_traced(array):
        rule = "A mask is true where a point counts, and false elsewhere."
        BadValues(name, array, (array != 0) & (array != 1), rule).refuse()
    return array.astype(bool, copy=False)
