"""Draws the README's chart from the tables of performance.md, so that each figure stands once."""

import re

import matplotlib.pyplot as plt
import numpy as np


def _columns(row, peer):
    return (row, f"{peer}, first call"), (row, f"{peer}, warm")


def _rows(first, warm):
    return (first, "the peers"), (warm, "the peers")


# For each comparison, the cells of its first call and its warm one: a row's start, and a column.
BARS = {
    "one fit of 160 points, against lmfit": _rows("a first fit", "a warm fit"),
    "its whole analysis, against lmfit, iminuit and SciPy": _rows("a whole", "that analysis"),
    "one fit of a million points, against curve_fit": _columns("one peak of", "curve_fit"),
    "10,000 groups, against groupby and curve_fit": _columns("a long table", "the peer"),
    "65,536 fits, against curve_fit": _columns("65,536 damped", "curve_fit"),
    "65,536 Poisson fits, against optimistix": _columns("65,536 spectra", "optimistix"),
    "map, on 13 workloads, against jit(vmap)": _columns("geometric mean", "jit(vmap)"),
    "the same, against tuning by hand": _columns("geometric mean", "by hand"),
    "the posterior of a regression, against nutpie": _columns("kidiq", "nutpie"),
}


def read_figure(page, row, column):
    tables = (
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        for table in re.findall(r"(?:^\|.*\n)+", page, re.M)
    )
    (figure,) = (
        cells[header.index(column)]
        for header, *rows in tables
        for cells in rows
        if column in header and cells[0].startswith(row)
    )
    return float(figure.replace(",", ""))


def draw(page):
    _, ax = plt.subplots(figsize=(8.5, 4.4), layout="constrained")
    for k, label in enumerate(["first call, with compiling", "warm"]):
        ratios = np.array([read_figure(page, *cells[k]) for cells in BARS.values()])
        places = np.arange(len(BARS)) + 0.4 * k - 0.2
        bars = ax.barh(places, ratios - 1, 0.38, left=1, color=f"C{1 - k}", label=label)
        ax.bar_label(bars, [f"{ratio:g}" for ratio in ratios], padding=3, fontsize=9)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(0.001, 400), xlabel="jaxrig's speed over the peer's: slower below 1")
    ax.set_yticks(range(len(BARS)), list(BARS))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.invert_yaxis()
    ax.legend(loc="lower left", frameon=False, fontsize=9)
    ax.spines[["top", "right"]].set_visible(False)
