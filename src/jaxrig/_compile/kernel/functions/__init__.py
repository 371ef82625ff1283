"""A vectorisable maths library, written in the IR with no branches and no lookup tables.

A function reduces its argument to a small range, evaluates a near-minimax polynomial or rational
function from `coefficients` there, and selects the special cases at the end. `arithmetic` has the
building blocks. All take float32 or float64, and assume that "fma" rounds once and that subnormals
are flushed to zero. A name that ends in `_tail` holds the low part of a double-word number.

Rare arguments go to the C library: `is_needed.then("library_sin", value, x)` is the library's
`sin(x)` where `is_needed` holds, and `value` elsewhere.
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
"""The functions, by the names of JAX's primitives."""
