"""Elementary and special functions in a graph's own operations, with no branches or look-ups.

They take float32 or float64, and assume that "fma" rounds once and that subnormals count as zero.
`is_needed.then("library_sin", value, x)` is the value, except where `is_needed` holds: there it is
the C library's `sin(x)`.
"""

from collections.abc import Callable

from jaxrig._compile.kernel.functions import exponential, logarithmic, special, trigonometric
from jaxrig._compile.kernel.graph import Node

FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithmic.log,
    "log2": logarithmic.log2,
    "log1p": logarithmic.log1p,
    "pow": logarithmic.power,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": special.erf_inv,
    "lgamma": special.lgamma,
    "bessel_i0e": special.bessel_i0e,
    "bessel_i1e": special.bessel_i1e,
}
"""By the name of JAX's primitive."""
