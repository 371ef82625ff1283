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

    def refuse(self) -> None:
        """Raise an error that names the first bad value, if any. The arrays must be concrete."""
        if count := np.count_nonzero(self.is_bad):
            values, is_bad = np.broadcast_arrays(self.values, self.is_bad)
            where = tuple(np.argwhere(is_bad)[0].tolist())
            own = where[len(where) - np.ndim(self.values) :]
            place = f"{self.name}{list(own) if own else ''}"
            others = f", the first of {count} bad values" if count > 1 and own else ""
            raise ValueError(f"{place} is {values[where]}{others}. {self.advice}")


def as_mask(array: Array, name: str) -> Array:
    """Return a mask as booleans. A value other than 0 or 1 is an error."""
    if array.dtype != bool and not arrays.is_traced(array):
        rule = "A mask is true where a point counts, and false elsewhere."
        BadValues(name, array, (array != 0) & (array != 1), rule).refuse()
    return array.astype(bool, copy=False)
