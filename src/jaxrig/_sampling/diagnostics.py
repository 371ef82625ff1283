"""NumPyro's diagnostics of the draws, and the doubts that they raise."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpyro import diagnostics

_HIGHEST_R_HAT = 1.05
_LEAST_ESS_PER_CHAIN, _ENOUGH_ESS = 100, 400
_LEAST_DRAWS = 4  # for split R-hat
_BLOCK_VALUES = 2**21  # the FFT behind an ESS takes many times the memory of its input
_ROUNDING_STEPS = 16


def describe(draws: np.ndarray, level: float) -> dict[str, Any]:
    """NumPyro's summary of an array shaped (chains, draws, ...), under the same names."""
    columns = draws.reshape(*draws.shape[:2], -1)
    blocks = np.array_split(columns, min(draws.size // _BLOCK_VALUES + 1, columns.shape[2]), axis=2)
    with np.errstate(all="ignore"):
        parts = [_describe_columns(block, level) for block in blocks]
    return {
        name: np.concatenate([part[name] for part in parts]).reshape(draws.shape[2:])[()]
        for name in parts[0]
    }


def _describe_columns(columns: np.ndarray, level: float) -> dict[str, np.ndarray]:
    noise = _ROUNDING_STEPS * np.finfo(columns.dtype).eps if columns.dtype.kind == "f" else 0
    columns = columns.astype(float)
    pooled = columns.reshape(-1, columns.shape[2])
    low, high = diagnostics.hpdi(pooled, level)
    n_eff = r_hat = np.full_like(low, np.nan)
    if columns.shape[1] >= _LEAST_DRAWS:
        # Such as the diagonal of a correlation matrix, whose diagnostics would be of its rounding.
        is_constant = np.ptp(pooled, axis=0) <= noise * np.abs(pooled[0])
        n_eff = np.where(is_constant, np.nan, diagnostics.effective_sample_size(columns))
        r_hat = np.where(is_constant, np.nan, diagnostics.split_gelman_rubin(columns))
    return {
        "mean": pooled.mean(axis=0),
        "std": pooled.std(axis=0, ddof=min(1, len(pooled) - 1)),
        "median": np.median(pooled, axis=0),
        f"{50 * (1 - level):.1f}%": low,
        f"{50 * (1 + level):.1f}%": high,
        "n_eff": n_eff,
        "r_hat": r_hat,
    }


def label(site: str, index: tuple[Any, ...]) -> str:
    return f"{site}[{','.join(map(str, index))}]" if index else site


def doubts(
    summary: Mapping[str, Mapping[str, Any]], divergences: int, chains: int, draws: int
) -> Iterator[str]:
    if divergences:
        yield (
            f"{divergences} of {chains * draws} draws ended in a divergence, so they may be "
            "biased. Reparameterise the model, or pass "
            "kernel=functools.partial(NUTS, target_accept_prob=0.99)."
        )
    if not (r_hats := _worst_of_each_site(summary, "r_hat", np.nanargmax)):
        fault = f"draws={draws} is too few" if draws < _LEAST_DRAWS else "The chains never moved"
        yield f"{fault}, so R-hat and the effective sample size are unknown."
        return
    r_hat, where = max(r_hats)
    if r_hat > _HIGHEST_R_HAT:
        yield (
            f"R-hat is {r_hat:.3f} for {where}, above {_HIGHEST_R_HAT}: the chains have not mixed. "
            "Raise warmup and draws, and look for several modes."
        )
    least = min(_LEAST_ESS_PER_CHAIN * chains, _ENOUGH_ESS)
    n_eff, where = min(_worst_of_each_site(summary, "n_eff", np.nanargmin), default=(least, ""))
    if n_eff < least:
        yield (
            f"The effective sample size is {int(n_eff)} for {where}, below {least}, so its mean "
            "and interval are uncertain. Raise draws, or reparameterise the model."
        )


def _worst_of_each_site(
    summary: Mapping[str, Mapping[str, Any]], name: str, pick: Any
) -> list[tuple[float, str]]:
    worst = []
    for site, statistics in summary.items():
        values = np.abs(statistics[name])  # an ESS is negative if draws alternate about the mean
        if not np.isnan(values).all():
            index = np.unravel_index(pick(values), values.shape)
            worst.append((float(values[index]), label(site, index)))
    return worst
