"""The common causes of a NaN or an infinity, and their remedies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._nans import dataflow, flattening, replay
from jaxrig._nans.replay import Lineage, Step

UNTAKEN_BRANCH = (
    "A `where` masks this value, but the gradient still runs through the branch that it does not "
    "take. Mask the input too, as in where(ok, f(where(ok, x, 1.0)), 0.0)."
)
SINGULAR = (
    "The derivative of a sqrt, a norm or a fractional power is infinite at 0. Use the square "
    "itself, or keep the argument above 0, as in sqrt(x + tiny)."
)
REPEATED = (
    "The matrix has repeated eigenvalues or singular values, and there its vectors have no "
    "derivative. If you need only the values, use eigvalsh or svdvals. Otherwise separate them, "
    "by adding a diagonal of small, unequal numbers."
)
INPUT = "Drop or fill in that value before the call, or mask it with `where` before it is used."
CONSTANT = (
    "This line holds such a constant, or calls a function that returns one for an argument "
    "outside its domain."
)
OUTSIDE = (
    "It came from outside JAX: from NumPy or Python, or as a constant. To follow such a step, "
    "write it with jax.numpy."
)
NUMPY = (
    "It came from outside JAX, and this is the one line at which NumPy met an invalid value, as it "
    "does in log(-1), 0 / 0 or inf - inf."
)
SUPPORT = "The value lies outside the support of the site's distribution."
SUM = "The sum holds it, though no item's result does: it overflows, or adds inf to -inf."
NOT_REPRODUCED = (
    "A replay did not reproduce it, so no line is blamed. It may depend on the rounding of fused "
    "or batched operations, on a host callback, or on state that changes between calls."
)

_POSITIVE = "Bound it, or work with its logarithm so that it stays positive."
_BY_PRIMITIVE = {
    "log": f"The log of a negative number is NaN. {_POSITIVE}",
    "log1p": "The log1p of a number below -1 is NaN. Bound it.",
    "sqrt": "The sqrt of a negative number is NaN. If rounding put it below 0, use maximum(x, 0).",
    "rsqrt": f"The rsqrt of a negative number is NaN. {_POSITIVE}",
    "pow": f"A negative number has no real fractional power. {_POSITIVE}",
    "cholesky": (
        "The matrix is not positive definite. If rounding is the cause, add a small multiple of "
        "the identity, as in K + 1e-9 * eye(n), and use float64."
    ),
    "gather": "An index is out of bounds, and JAX fills such places with NaN.",
    "triangular_solve": "The matrix is singular. Regularise it, or use lstsq or pinv.",
    **dict.fromkeys(
        ("asin", "acos", "atanh"), "The argument lies outside [-1, 1]. If by rounding, clip it."
    ),
}
_VALUES_AT = {"eigh": 1, "svd": 0}  # which result holds the sorted eigenvalues or singular values
_UNDERFLOW = "The zero is an exp that underflowed. Work with logarithms, as logsumexp does."


def for_step(step: Step, operands: tuple[Any, ...]) -> str | None:
    """Return the hint for a bad value that this step made from operands that held none."""
    name, is_nan = step.primitive, dataflow.is_nan(step.place.value)
    if divides_by_zero(step, operands):
        if degenerate_decomposition(step):
            return REPEATED
        zero = step.source(dataflow.is_zero, latest=True)
        lineage = zero and replay.follow(zero, dataflow.is_zero)
        if lineage and lineage.steps and lineage.steps[-1].primitive == "exp":
            return _UNDERFLOW
        what = "The log of 0 is -inf" if name.startswith("log") else "This divides by zero"
        return f"{what}. Keep the argument away from it, or guard it with `where`."
    if is_nan or name == "triangular_solve":
        return _BY_PRIMITIVE.get(name)
    if _fits_float64(step):
        return (
            f"This overflows {step.place.value.dtype}, and float64 would hold it. Call "
            "jaxrig.configure() before making arrays, and keep them in float64."
        )
    if name in ("exp", "exp2", "expm1", "cosh", "sinh", "mul", "pow", "integer_pow", "square"):
        return "This overflows. Rescale it, or work with logarithms, as logsumexp and softplus do."
    return None


def divides_by_zero(step: Step, operands: tuple[Any, ...]) -> bool:
    position = {"div": 1, "rem": 1, "log": 0, "rsqrt": 0, "pow": 0, "integer_pow": 0}
    return step.primitive in position and bool(operands[position[step.primitive]] == 0)


def degenerate_decomposition(step: Step) -> Step | None:
    """Return the `eigh` or `svd` whose derivative this step is in, if it has repeated values."""
    if not step.origin.is_differentiated:
        return None
    frame = step.place.frame
    for eqn in frame.ancestors(step.eqn.invars[-1]):
        if eqn.primitive.name in _VALUES_AT and frame.flat.origin(eqn).line == step.origin.line:
            values = eqn.outvars[_VALUES_AT[eqn.primitive.name]]
            if (np.diff(np.asarray(frame.read(values))) == 0).any():
                return Step(step.place._replace(atom=values), eqn)
    return None


def _fits_float64(step: Step) -> bool:
    """Return whether a step that overflowed would give a finite result in float64."""
    dtype = step.place.value.dtype
    if not jnp.issubdtype(dtype, jnp.floating) or dtype == np.float64:
        return False
    if step.primitive == "convert_element_type":
        return True
    if step.primitive not in (
        *dataflow.ELEMENTWISE,
        "reduce_sum",
        "reduce_prod",
        "cumprod",
        "cumsum",
    ):
        return False
    wide = [np.asarray(x, np.float64) if dataflow.is_float(x) else x for x in step.operands]
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        (result,) = flattening.bind(step.eqn, wide)
    return bool(np.isfinite(np.asarray(result)[step.place.element]))


def is_from_untaken_branch(lineage: Lineage) -> bool:
    """Return whether the bad value met a zero cotangent that a `where` had put there."""
    for step in reversed(lineage.steps):
        if step.origin.is_backward and step.primitive in ("mul", "div", "dot_general"):
            zero = step.source(dataflow.is_zero, latest=True)
            zeros = zero and replay.follow(zero, dataflow.is_zero, latest=True)
            if zeros and any(
                s.primitive == "select_n" and s.origin.is_backward for s in zeros.steps
            ):
                return True
    return False
