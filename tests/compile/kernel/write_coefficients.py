"""Writes `kernel/functions/coefficients.py`. It takes about a minute.

Each table is a weighted least-squares fit at Chebyshev nodes, which is close to the minimax one,
of the lowest degree that meets its tolerance.
"""

import dataclasses
import itertools
import textwrap
from collections.abc import Callable
from pathlib import Path

from mpmath import mp

TARGET = Path(__file__).parents[3] / "src/jaxrig/_compile/kernel/functions/coefficients.py"
PRECISIONS = {32: 24, 64: 53}
NUM_NODES = 120

mp.dps = 120


@dataclasses.dataclass
class Fit:
    """An approximation to `function` whose error, times `weight`, is the result's relative error."""

    doc: str
    function: Callable
    low: float
    high: float
    weight: Callable
    tolerance: float = 0.15  # in units of half the machine epsilon
    is_rational: bool = False
    spread: Callable = mp.mpf  # maps a node between `low` and `high` to the argument


def rounded(x, precision):
    with mp.workprec(precision):
        return +x


def solve_rounded(columns, target, precision):
    """Least squares, in which later unknowns make up for the rounding of earlier ones (Babai)."""
    columns = columns[::-1]
    rows = [[mp.fdot(a, b) for b in (*columns, target)] for a in columns]
    for i, pivot in enumerate(rows):
        for row in rows[i + 1 :]:
            factor = row[i] / pivot[i]
            row[i:] = [a - factor * b for a, b in zip(row[i:], pivot[i:], strict=True)]
    found = []
    for i, row in reversed(list(enumerate(rows))):
        found.append(rounded((row[-1] - mp.fdot(row[-2:i:-1], found)) / row[i], precision))
    return found


def horner(coefficients, x):
    total = 0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def fit_terms(points, num_above, num_below, precision):
    """A ratio is linearised, and weighted by the last denominator (Sanathanan and Koerner)."""
    below = [1]
    for _ in range(4 if num_below else 1):
        scaled = [(x, y, w / horner(below, x)) for x, y, w in points]
        columns = {(n, 0): [w * x**n for x, _, w in scaled] for n in range(num_above)}
        columns |= {
            (n + 1, 1): [-w * y * x ** (n + 1) for x, y, w in scaled] for n in range(num_below)
        }
        order = sorted(columns)
        found = solve_rounded([columns[k] for k in order], [w * y for _, y, w in scaled], precision)
        above = [c for (_, side), c in zip(order, found, strict=True) if not side]
        below = [1, *(c for (_, side), c in zip(order, found, strict=True) if side)]
    return above, below


def approximate(fit, precision):
    """Returns the numerator's coefficients and the denominator's."""
    middle, radius = (mp.mpf(fit.high) + fit.low) / 2, (mp.mpf(fit.high) - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(n + 0.5) / NUM_NODES) for n in range(NUM_NODES)]
    points = [(x, fit.function(x), abs(fit.weight(x))) for x in map(fit.spread, nodes)]
    for count in range(2, 60):
        num_below = count // 2 if fit.is_rational else 0
        above, below = fit_terms(points, count - num_below, num_below, precision)
        error = max(abs(horner(above, x) / horner(below, x) - y) * w for x, y, w in points)
        if error * 2**precision < fit.tolerance:
            return above, below
    raise ArithmeticError(f"No degree is enough for: {fit.doc}")


def split(number, widths):
    """Floats with these numbers of bits, whose sum is close to the number."""
    parts = []
    for width in widths:
        parts.append(rounded(number - sum(parts), width))
    return parts


def odd_series(name, function, largest, **options):
    """For a function that begins x + c x**3."""
    return Fit(
        f"({name}(x) - x) / x**3 in x**2, for |x| <= {float(largest):.4g}.",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        0,
        mp.mpf(largest) ** 2,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        **options,
    )


def bessel_series(name, function, offset):
    """For a function that falls as 1 / sqrt(x)."""
    return Fit(
        f"g(x) - 3/8 for x >= 0, where {name} = 1 / sqrt({offset} + x + x g(x)) / 2.",
        lambda x: ((2 * function(x)) ** -2 - offset) / x - 11 / 8,
        0,
        1,
        lambda x: 2 * x * function(x) ** 2,
        tolerance=0.3,
        is_rational=True,
        spread=lambda u: 5 * u / (1 - u),
    )


def log_ratio(z):
    """2 atanh(t / 2) / t, where z = t**2."""
    return 2 * mp.atanh(mp.sqrt(z) / 2) / mp.sqrt(z)


def erf_ratio(z):
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z)


def erf_inv_ratio(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def erfc_series(u):
    x = 3 * (1 + u) / (1 - u)
    return (mp.exp(-x * x) / mp.erfc(x) - 1) / x


def i0e(x):
    return mp.besseli(0, x) * mp.exp(-x)


def i1e_ratio(x):
    return mp.besseli(1, x) * mp.exp(-x) * (x + 1) / x


def lgamma_ratio(x):
    return mp.loggamma(1 + x) / (x * (x - 1))


def stirling(z):
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def fits(precision):
    half_log_2 = mp.ln2 / 2 * 1.001
    largest_s = 3 - 2 * mp.sqrt(2)
    eighth_turn = mp.pi / 4 * 1.01  # the count of quarter turns is rounded from an inexact product
    erf_is_one, erfc_is_zero = {24: (4, 10), 53: (6, 27)}[precision]
    return {
        "EXP": Fit(
            "(exp(x) - 1 - x) / x**2, for |x| <= log(2) / 2.",
            lambda x: (mp.expm1(x) - x) / x**2,
            -half_log_2,
            half_log_2,
            lambda x: x * x / mp.expm1(x),
            tolerance=0.4,
        ),
        "EXP2": Fit(
            "(2**x - 1) / x, for |x| <= 1/2.",
            lambda x: (2**x - 1) / x,
            -0.5,
            0.5,
            lambda x: x / 2**x,
            0.3,
        ),
        "LOG": Fit(
            "(2 atanh(s) - 2 s) / s**3 in s**2, for |s| <= 3 - sqrt(8).",
            lambda z: 2 * (log_ratio(4 * z) - 1) / z,
            0,
            largest_s**2,
            lambda z: z / 2,
        ),
        "LONG_LOG": Fit(
            "(2 atanh(t / 2) - t - t**3 / 12) / t**5 in t**2, for |t| <= 6 - sqrt(32).",
            lambda z: (log_ratio(z) - 1 - z / 12) / z**2,
            0,
            4 * largest_s**2,
            lambda z: z * z * {24: 89, 53: 710}[precision],  # exp magnifies the error by this
        ),
        "TANH": odd_series("tanh", mp.tanh, 0.625),
        "SIN": odd_series("sin", mp.sin, eighth_turn),
        "COS": Fit(
            "(cos(x) - 1) / x**2 in x**2, over the range of SIN.",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            0,
            eighth_turn**2,
            lambda z: z,
        ),
        "TAN": odd_series("tan", mp.tan, eighth_turn, tolerance=0.3),
        "ASIN": odd_series("asin", mp.asin, 0.5),
        "ATAN": odd_series("atan", mp.atan, 1),
        "ERF": Fit(
            "erf(x) / x - 1 in x**2, for |x| <= 1.",
            lambda z: erf_ratio(z) - 1,
            0,
            1,
            lambda z: 1 / erf_ratio(z),
            tolerance=0.3,
        ),
        "LOG_ERFC": Fit(
            "log(erfc(1 + x)), from 0 to where erf rounds to 1.",
            lambda x: mp.log(mp.erfc(1 + x)),
            0,
            erf_is_one - 1,
            lambda x: mp.erfc(1 + x) + mp.mpf(2) ** (4 - precision),
            tolerance=0.3,
        ),
        "ERFC": Fit(
            "(exp(-x**2) / erfc(x) - 1) / x in (x - 3) / (x + 3), from 0 to where erfc underflows.",
            erfc_series,
            -1,
            (erfc_is_zero - 3) / (erfc_is_zero + 3),
            lambda u: 1 / (erfc_series(u) + (1 - u) / (1 + u) / 3),
            tolerance=0.3,
        ),
        "ERF_INV": Fit(
            "(erf_inv(x) / x - sqrt(pi) / 2) / w - 3/16, in w = -log(1 - x**2).",
            lambda w: (erf_inv_ratio(w) - mp.sqrt(mp.pi) / 2) / w - 3 / 16,
            0,
            (precision - 1) * mp.ln2,
            lambda w: w / erf_inv_ratio(w),
            tolerance=0.4,
            is_rational=True,
        ),
        "LGAMMA": Fit(
            "(lgamma(1 + x) / (x (x - 1)) - (1 - euler)) / (x - 1), for 0 <= x <= 3.",
            lambda x: (lgamma_ratio(x) - (1 - mp.euler)) / (x - 1),
            0,
            3,
            lambda x: (x - 1) / lgamma_ratio(x),
            is_rational=True,
        ),
        "STIRLING": Fit(
            "x times the error of Stirling's formula for lgamma(x), in 1 / x**2, for x >= 4.",
            stirling,
            0,
            1 / 16,
            lambda z: mp.sqrt(z) / mp.loggamma(1 / mp.sqrt(z)),
        ),
        "I0E": bessel_series("i0e(x)", i0e, 0.25),
        "I1E": bessel_series("i1e(x) (x + 1) / x", i1e_ratio, 1),
    }


def constants(precision):
    return {
        "LOG_2": ("log(2)", mp.ln2, [precision] * 2),
        "LOG2_E": ("1 / log(2)", 1 / mp.ln2, [precision] * 2),
        "TWELFTH": ("1 / 12", 1 / mp.mpf(12), [precision] * 2),
        "ERF_INV_AT_ZERO": ("sqrt(pi) / 2 - 1", mp.sqrt(mp.pi) / 2 - 1, [precision]),
        "ONE_LESS_EULER": ("1 less Euler's constant", 1 - mp.euler, [precision] * 2),
        "STIRLING_CONSTANT": ("log(2 pi / e) / 2", (mp.log(2 * mp.pi) - 1) / 2, [precision]),
        "HALF_PI": ("pi / 2", mp.pi / 2, [precision] * 3),
    }


def tables():
    """Yields each table's name, docstring, width of float and numbers."""
    for bits, precision in PRECISIONS.items():
        for name, (doc, number, widths) in constants(precision).items():
            yield (
                name,
                f"{doc}, as a sum." if widths[1:] else f"{doc}.",
                bits,
                split(number, widths),
            )
        for name, fit in fits(precision).items():
            above, below = approximate(fit, precision)
            if fit.is_rational:
                # This leaves the ratio alone, and keeps both from overflowing at a large argument.
                scale = 2.0**-64 if fit.spread is not mp.mpf else 1
                above, below = ([c * scale for c in side] for side in (above, below))
                yield f"{name}_NUMERATOR", fit.doc, bits, above
                yield f"{name}_DENOMINATOR", None, bits, below
            else:
                yield name, fit.doc, bits, above
    doc = "pi / 2, as a sum. The product of a 20-bit integer with any part but the last is exact."
    yield "SHORT_HALF_PI", doc, 64, split(mp.pi / 2, [33, 20, 33, 53])


def main():
    lines = [
        '"""Written by tests/compile/kernel/write_coefficients.py. Do not edit.',
        "",
        "Each table is keyed by the float's width in bits. A polynomial's constant term comes first.",
        '"""',
        "",
        "Table = dict[int, tuple[float, ...]]",
        "",
        "# fmt: off",
    ]
    for (name, doc), rows in itertools.groupby(
        sorted(tables(), key=lambda row: row[0]), lambda row: row[:2]
    ):
        lines.append(f"{name}: Table = {{")
        for _, _, bits, numbers in rows:
            text = ", ".join(f"{float(x):.9g}" if bits == 32 else repr(float(x)) for x in numbers)
            lines += textwrap.wrap(
                f"    {bits}: ({text}{'' if numbers[1:] else ','}),",
                100,
                subsequent_indent=" " * 9,
                break_on_hyphens=False,
            )
        lines += ["}", *([f'"""{doc}"""'] if doc else []), ""]
    TARGET.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
