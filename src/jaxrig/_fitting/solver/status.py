"""`FitStatus`, which says how a fit ended, and the arrays of it that print as names."""

import enum
from typing import Any

import numpy as np

_NUMBER_FORMATS = frozenset("bdefgnoxEFGX%")


class FitStatus(enum.IntEnum):
    """How a fit ended: the integers in `Fit.status`. Every one but `CONVERGED` is a failure.

    Examples:
        >>> best = jaxrig.fit(lambda p, x: p, None, [1.0, 2.0, 3.0], 0)
        >>> print(best.status, best.status == jaxrig.FitStatus.SINGULAR)
        CONVERGED False
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    SINGULAR = 3
    NOT_A_MINIMUM = 4
    BAD_START = 5
    OUT_OF_BOUNDS = 6
    BAD_DATA = 7
    TOO_FEW_POINTS = 8
    UNDERFLOW = 9

    @classmethod
    def _missing_(cls, value: Any) -> "FitStatus | None":
        """Look up an array by its value, as `FitStatus(fit.status)` needs."""
        return next((status for status in cls if value == status.value), None)

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec[-1:] in _NUMBER_FORMATS else format(self.name, spec)

    @property
    def message(self) -> str:
        """The cause, and what to change."""
        return _MESSAGES[self]


class Statuses(np.ndarray[Any, Any]):
    """The integers of `Fit.status`, which print as their names.

    An array that is computed from them has no `_original`, and prints as numbers.
    """

    _original: Any = None

    @classmethod
    def of(cls, codes: Any) -> "Statuses":
        statuses = np.asarray(codes).view(cls)
        statuses._original = codes
        return statuses

    def __getattr__(self, name: str) -> Any:
        """Forward the other attributes of a JAX array, such as `block_until_ready`."""
        return getattr(np.asarray(self) if name[0] == "_" else self._original, name)

    def __getitem__(self, rows: Any) -> Any:
        found = np.asarray(self)[rows]
        return found if self._original is None else self.of(found)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()

    def __repr__(self) -> str:
        if self._original is None:
            return repr(np.asarray(self))
        names: Any = {"int": lambda code: FitStatus(code).name}
        return np.array2string(np.asarray(self), formatter=names)

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        is_one = self._original is not None and not self.ndim
        return format(FitStatus(int(self)), spec) if is_one else format(str(self), spec)


_MESSAGES = {
    FitStatus.CONVERGED: "Converged.",
    FitStatus.MAX_STEPS: "No minimum was reached in max_steps. Raise it, or start nearer.",
    FitStatus.STALLED: (
        "The deviance stopped falling short of a minimum: the function is NaN, noisy or not smooth "
        "nearby, or the data drive a parameter to infinity. Set bounds, or start elsewhere."
    ),
    FitStatus.SINGULAR: (
        "The covariance is singular: a parameter has no effect here, repeats others, or is "
        "running off to infinity. Fix it, bound it, or start elsewhere."
    ),
    FitStatus.NOT_A_MINIMUM: (
        "The slope is zero at a saddle or a maximum, which the search could not leave. Start "
        "elsewhere."
    ),
    FitStatus.BAD_START: (
        "The likelihood or its derivative is not finite at p0. Start where the model is valid: a "
        "rate must be positive, a probability between 0 and 1, and no square may overflow."
    ),
    FitStatus.OUT_OF_BOUNDS: "p0 is not finite or is outside its bounds, or they are reversed.",
    FitStatus.BAD_DATA: (
        "The data hold a NaN, an infinity, a sigma that is not positive, or a y that the "
        "likelihood cannot give. Mask those points."
    ),
    FitStatus.TOO_FEW_POINTS: (
        "There are fewer points than free parameters. Check the mask, or fix some parameters."
    ),
    FitStatus.UNDERFLOW: "The residuals are too small to square. Rescale y, or use float64.",
}
