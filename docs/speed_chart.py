"""Draws the README's chart from the tables of performance.md, so that each figure stands once."""

import re

import matplotlib.pyplot as plt

# For each kind of work, the start of its row, and the column of each peer.
BARS = {
    "map, 13 workloads": (
        "geometric mean",
        {"jit(vmap)": "jit(vmap)", "tuning by hand": "by hand"},
    ),
    "65,536 fits": ("65,536 damped", {"curve_fit": "curve_fit", "lmfit": "lmfit"}),
    "65,536 Poisson fits": ("65,536 spectra", {"optimistix": "optimistix", "iminuit": "iminuit"}),
    "one fit of a million points": ("one peak of 10^6", {"curve_fit": "curve_fit"}),
    "one fit of 160 points": ("a warm fit", {"lmfit": "the peers"}),
    "effective draws of a regression": ("kidiq", {"nutpie": "nutpie, warm"}),
    "a first small analysis": ("a whole analysis", {"lmfit, iminuit and SciPy": "the peers"}),
    "a first posterior": ("geometric mean", {"NumPyro": "NumPyro, first call"}),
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
    ratios = {
        f"{work}, against {peer}": read_figure(page, row, column)
        for work, (row, peers) in BARS.items()
        for peer, column in peers.items()
    }
    _, ax = plt.subplots(figsize=(8.5, 3.6), layout="constrained")
    colours = ["C0" if ratio > 1 else "C1" for ratio in ratios.values()]
    bars = ax.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    ax.bar_label(bars, [f"{ratio:g}" for ratio in ratios.values()], padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(0.2, 800), xlabel="jaxrig's speed over the peer's")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
