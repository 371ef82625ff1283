"""Splits the sites into real arrays and their elements, and prints statistics of them as rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrig._results import reports
from jaxrig._sampling.analysis import diagnostics
from jaxrig._sampling.analysis.diagnostics import Statistics
from jaxrig._support import display
from jaxrig._support.errors import did_you_mean
from jaxrig._support.type_aliases import PyTree

Arrays = Iterator[tuple[str, np.ndarray]]

LEVEL = 0.9
INTERVAL_NOTE = "The two ends are those of the narrowest interval, and are not percentiles."

_ROWS_PER_SITE, _SETS_PRINTED = 12, 3
_FORMATS = {"r_hat": ".2f", "ess_bulk": ".0f", "ess_tail": ".0f"}


class Summary(reports.Report, dict[str, dict[str, Any]]):
    """`summary[site][statistic]`, shaped like the site. It prints as a table."""

    def _report(self) -> tuple[display.Rows, list[str]]:
        rows = [["site", *_column_names(next(iter(self.values()), {}))]]
        for site, statistics in self.items():
            rows += _rows(site, statistics, np.shape(statistics["mean"]))
        return rows, [INTERVAL_NOTE]


def real_arrays(samples: Mapping[str, PyTree], sites: Iterable[str]) -> Arrays:
    """Yield the real arrays in some sites, with names. A deterministic site may hold a pytree."""
    for site in sites:
        if site not in samples:
            raise ValueError(
                f"The posterior has no site {site!r}.{did_you_mean(str(site), samples)} "
                f"Choose from {', '.join(map(repr, samples))}."
            )
        for path, x in jax.tree.leaves_with_path(samples[site]):
            name = site + jax.tree_util.keystr(path)
            if np.iscomplexobj(x):
                yield from ((f"{name}.real", x.real), (f"{name}.imag", x.imag))
            elif x.size:
                yield name, x


def elements(samples: Mapping[str, PyTree], names: Iterable[str], is_many: bool) -> Arrays:
    """Yield the label and the flattened draws of each element, for names of sites or elements."""
    draw_axes = 2 + is_many

    def elements_of(site: str) -> Arrays:
        for name, x in real_arrays(samples, [site]):
            for index in np.ndindex(x.shape[draw_axes:]):
                yield diagnostics.label(name, index), x[..., *index].ravel()

    for name in names:
        site = str(name).partition("[")[0]
        if name in samples or site not in samples:
            yield from elements_of(name)
        elif found := [x for x in elements_of(site) if x[0] == name.replace(", ", ",")]:
            yield from found
        else:
            raise ValueError(f"{site!r} has no element {name!r}. See summary({site!r}).")


def preview(arrays: Arrays, is_many: bool) -> display.Rows:
    """Return a posterior's table. It has only the first sets and elements, so it prints quickly."""
    rows: list[list[str]] = []
    for site, x in arrays:
        for index, draws in enumerate(x[:_SETS_PRINTED] if is_many else [x]):
            flat = draws.reshape(1, *draws.shape[:2], -1)
            statistics = diagnostics.describe(flat[..., :_ROWS_PER_SITE], LEVEL)
            rows += _rows(f"set {index}: {site}" if is_many else site, statistics, draws.shape[2:])
            if (hidden := flat.shape[3] - _ROWS_PER_SITE) > 0:
                rows.append([f"and {hidden} more", *[""] * len(_column_names(statistics))])
    return [["site", *_column_names(statistics)], *rows]


def _column_names(statistics: Statistics) -> list[str]:
    return [name for name in statistics if name != "n_eff"]


def _rows(site: str, statistics: Statistics, shape: tuple[int, ...]) -> Iterator[list[str]]:
    """Yield a row for each element of a site. The statistics may cover only the first ones."""
    columns = {name: np.ravel(statistics[name]) for name in _column_names(statistics)}
    for i, (std, index) in enumerate(zip(columns["std"], np.ndindex(shape), strict=False)):
        cells = (
            format(x[i], _FORMATS[name]) if name in _FORMATS else reports.number(x[i], std)
            for name, x in columns.items()
        )
        yield [diagnostics.label(site, index), *cells]
