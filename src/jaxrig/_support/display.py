"""Tables for terminals and for Jupyter, and matplotlib figures."""

import html
from collections.abc import Sequence
from typing import Any

Rows = Sequence[Sequence[object]]


def as_text(rows: Rows) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_html(rows: Rows) -> str:
    """Return the rows as an HTML table, with the first row as its header."""

    def line(row: Sequence[object], tag: str) -> str:
        cells = (f'<{tag} style="text-align: left">{html.escape(str(c))}</{tag}>' for c in row)
        return f"<tr>{''.join(cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"


def subplots(*shape: int, **options: Any) -> Any:
    """Return the axes of a new figure, or raise an error that says to install matplotlib."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(*shape, layout="constrained", **options)[1]
