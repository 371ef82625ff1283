"""The values that a fit cannot take, and the error that names the first of them."""

from typing import NamedTuple

import numpy as np

from jaxrig._parallel.inputs import Array


class BadValues(NamedTuple):
    name: str
    values: Array
    is_bad: Array
    mend: str

    def refuse(self) -> None:
        """Raise if any value is bad. They must be concrete."""
        if count := np.count_nonzero(self.is_bad):
            values, is_bad = np.broadcast_arrays(self.values, self.is_bad)
            where = tuple(np.argwhere(is_bad)[0].tolist())
            own = where[len(where) - np.ndim(self.values) :]
            place = f"{self.name}{list(own) if own else ''}"
            others = f", the first of {count} bad values" if count > 1 and own else ""
            raise ValueError(f"{place} is {values[where]}{others}. {self.mend}")
