"""Prints results as tables, formats their numbers, and converts them for `to_dict`."""

import abc
import html
import math
from typing import Any

import jax
import numpy as np

from jaxrig._inputs import key_order
from jaxrig._inputs.arrays import is_numeric
from jaxrig._support import display
from jaxrig._support.type_aliases import PyTree

_MAX_ROWS = 60
_MAX_DIGITS = 15


class Report(abc.ABC):
    """A result that prints as a table with notes beneath it, in terminals and in Jupyter."""

    @abc.abstractmethod
    def _report(self) -> tuple[display.Rows, list[str]]:
        """Return the rows of the table, with its header first, and the notes."""

    def _shortened(self) -> tuple[display.Rows, list[str]]:
        rows, notes = self._report()
        if (more := len(rows) - 1 - _MAX_ROWS) > 0:
            notes = [f"{more:,} more rows are not shown.", *notes]
        return rows[: _MAX_ROWS + 1], notes

    def __repr__(self) -> str:
        rows, notes = self._shortened()
        return "\n".join([display.as_text(rows), *notes])

    def _repr_html_(self) -> str:
        rows, notes = self._shortened()
        return display.as_html(rows) + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def number(value: Any, error: Any = math.nan) -> str:
    """Format a value alone, to six digits or to as many more as its `error` calls for."""
    value, error, digits = float(value), float(error), 6
    if math.isfinite(value) and value and 0 < error < math.inf:
        digits = min(17, max(digits, 3 + math.ceil(math.log10(abs(value)) - math.log10(error))))
    return f"{value:.{digits}g}"


def with_error(value: Any, error: Any) -> tuple[str, str]:
    """Format an error to two digits, and its value to the same decimal place. Return both."""
    value, error = float(value), float(error)
    if not (math.isfinite(value) and 0 < error < math.inf):
        return f"{value:.{6 if error else _MAX_DIGITS}g}", f"{error:.2g}"
    error_exponent = int(f"{error:.1e}".partition("e")[2])
    exponent = math.floor(math.log10(max(abs(value), error)))
    place = max(error_exponent - 1, exponent + 1 - _MAX_DIGITS)
    is_plain = -4 <= exponent < 6 or place < 0 <= exponent
    if abs(value) < 10.0**place and (place >= 0 or not is_plain):  # it would be printed as 0
        return f"{value:.3g}", with_error(error, error)[1]
    if not is_plain:
        digits = max(0, math.floor(math.log10(abs(value))) - place)
        return f"{value:.{digits}e}", f"{error:.1e}"
    shown = [f"{round(x, -place) + 0:.{max(0, -place)}f}" for x in (value, error)]
    return shown[0], shown[1] if error_exponent >= -5 else f"{error:.1e}"


def plain(tree: dict[str, PyTree]) -> dict[str, Any]:
    """Convert arrays to lists and numbers for any JSON reader, with `None` where not finite."""

    def convert(leaf: Any) -> Any:
        array = np.asarray(leaf)
        return np.ma.masked_array(array, ~np.isfinite(array)).tolist()

    def is_custom(node: Any) -> bool:
        return type(node) not in (dict, list, tuple, type(None))

    def visit(node: Any) -> Any:
        if is_numeric(node):
            return convert(node)
        leaves = jax.tree.leaves_with_path(node)
        return {jax.tree_util.keystr(k, simple=True, separator="."): convert(x) for k, x in leaves}

    return {name: key_order.map_leaves(visit, x, is_leaf=is_custom) for name, x in tree.items()}
