"""Summary statistics of the draws, and the warnings that they give about convergence."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpyro import diagnostics
from scipy import special

from jaxrig._config import state
from jaxrig._sampling.analysis import mixing

_MAX_R_HAT = 1.01
# That limit suits this many elements, each of which exceeds it by chance this often.
_FEW_ELEMENTS, _FALSE_ALARM_RATE = 20, 0.005
_MIN_ESS_PER_CHAIN, _ENOUGH_ESS = 100, 400
_BLOCK_VALUES = 2**17  # the sorts and FFTs are fastest within the processor's cache
_ROUNDING_ULPS = 16
_SETS_NAMED = 5

Statistics = dict[str, Any]


def describe(draws: np.ndarray, level: float) -> Statistics:
    """Return all statistics of draws shaped (sets, chains, draws, ...), each shaped (sets, ...)."""
    return _by_blocks(
        draws, lambda block: _numpyro_statistics(block, level) | _mixing_statistics(block)
    )


def measure_mixing(draws: np.ndarray) -> Statistics:
    """Return only R-hat and the effective sample sizes, shaped as by `describe`."""
    return _by_blocks(draws, _mixing_statistics)


def _by_blocks(draws: np.ndarray, statistics: Callable[[np.ndarray], Statistics]) -> Statistics:
    """Apply `statistics` to blocks shaped (elements, chains, draws), on several threads."""
    elements = np.moveaxis(draws, (1, 2), (-2, -1))
    rows = elements.reshape(-1, *draws.shape[1:3])
    blocks = np.array_split(rows, min(draws.size // _BLOCK_VALUES + 1, len(rows)))

    def of_block(block: np.ndarray) -> Statistics:
        with np.errstate(all="ignore"):
            return statistics(np.ascontiguousarray(block))

    with ThreadPoolExecutor(state.current("cores"), thread_name_prefix="jaxrig") as pool:
        parts = list((pool.map if len(blocks) > 1 else map)(of_block, blocks))
    return {
        name: np.concatenate([part[name] for part in parts]).reshape(elements.shape[:-2])
        for name in parts[0]
    }


def _numpyro_statistics(block: np.ndarray, level: float) -> Statistics:
    """Return the statistics of NumPyro's summary, except R-hat, under the same names."""
    columns = np.moveaxis(block, 0, -1).astype(float)
    pooled = columns.reshape(-1, len(block))
    low, high = diagnostics.hpdi(pooled, level)
    n_eff = np.full(len(block), np.nan)
    if (is_measured := _is_measurable(block)).any():
        n_eff[is_measured] = diagnostics.effective_sample_size(columns[..., is_measured])
    return {
        "mean": pooled.mean(axis=0),
        "std": pooled.std(axis=0, ddof=min(1, len(pooled) - 1)),
        "median": np.median(pooled, axis=0),
        f"{50 * (1 - level):.1f}%": low,
        f"{50 * (1 + level):.1f}%": high,
        "n_eff": n_eff,
    }


def _mixing_statistics(block: np.ndarray) -> Statistics:
    found = {name: np.full(len(block), np.nan) for name in mixing.NAMES}
    if (is_measured := _is_measurable(block)).any():
        for name, values in mixing.measure(block[is_measured].astype(float)).items():
            found[name][is_measured] = values
    return found


def _is_measurable(block: np.ndarray) -> np.ndarray:
    """Return whether each element has enough draws, and varies by more than rounding.

    For example, a correlation matrix's diagonal varies only by rounding.
    """
    noise = _ROUNDING_ULPS * np.finfo(block.dtype).eps if block.dtype.kind == "f" else 0
    least, most = (end(block, axis=(1, 2)).astype(float) for end in (np.min, np.max))
    varies = most - least > noise * np.abs(least)
    return varies & (block.shape[2] >= mixing.MIN_DRAWS)  # type: ignore[no-any-return]


def label(site: str, index: tuple[Any, ...]) -> str:
    """Return the name of a site's element, such as `theta[1,2]`."""
    return f"{site}[{','.join(map(str, index))}]" if index else site


def _r_hat_limit(elements: int, chains: int) -> float:
    """Return the limit on the largest R-hat, with a Bonferroni correction for many elements.

    In chains that have mixed, R-hat less 1 is about in proportion to a chi-squared variable.
    """
    rates = _FALSE_ALARM_RATE * min(1, _FEW_ELEMENTS / max(elements, 1)), _FALSE_ALARM_RATE
    corrected, plain = special.chdtri(2 * chains - 1, rates)
    return round(1 + (_MAX_R_HAT - 1) * float(corrected / plain), 3)


def min_ess(measured: Mapping[str, Statistics]) -> float:
    """Return the smallest bulk or tail ESS of all elements that vary, or 0 if none does."""
    sizes = [x[name].ravel() for x in measured.values() for name in ("ess_bulk", "ess_tail")]
    return float(np.nan_to_num(np.fmin.reduce(np.concatenate(sizes))))


def convergence_warnings(
    measured: Mapping[str, Statistics],
    shape: tuple[int, int],
    divergences: np.ndarray,
    started: np.ndarray,
    is_many: bool,
) -> Iterator[str]:
    """Yield a warning for each sign that the draws cannot be trusted.

    `measured` has `measure_mixing` of each site, and `shape` is (chains, draws). Each array has a
    leading axis over the sets, even if there is only one.
    """
    sets, (chains, draws) = len(started), shape

    def name_sets(is_affected: np.ndarray) -> str:
        if not is_many:
            return ""
        named = ", ".join(map(str, np.flatnonzero(is_affected)[:_SETS_NAMED]))
        count = int(is_affected.sum())
        return f"In {count} of {sets} sets ({named}{', ...' * (count > _SETS_NAMED)}): "

    def worst(name: str, sign: int) -> tuple[np.ndarray, str]:
        """Return each set's highest statistic, or lowest if `sign` is -1, and the worst's name."""
        signed = {site: np.fmax(sign * x[name], -np.inf) for site, x in measured.items()}
        site = max(signed, key=lambda site: signed[site].max())
        index, *element = np.unravel_index(signed[site].argmax(), signed[site].shape)
        where = label(site, tuple(element)) + f" of set {index}" * is_many
        return sign * np.max([x.reshape(sets, -1).max(axis=1) for x in signed.values()], 0), where

    if not started.all():
        yield (
            f"{name_sets(~started)}A chain could not start, so the draws are NaN. To see why, pass "
            "such a set to jaxrig.sample."
        )
    if divergences.any():
        yield (
            f"{name_sets(divergences > 0)}{divergences.sum()} of "
            f"{np.count_nonzero(divergences) * chains * draws} draws ended in a divergence, so "
            "they may be biased. Reparameterise the model, or pass "
            "kernel=functools.partial(NUTS, target_accept_prob=0.99)."
        )
    r_hat, where = worst("r_hat", 1)
    if (is_unknown := started & np.isneginf(r_hat)).any():
        is_short = draws < mixing.MIN_DRAWS
        fault = f"draws={draws} is too few" if is_short else "The chains never moved"
        yield f"{name_sets(is_unknown)}{fault}, so R-hat and the effective sample size are unknown."
    elements = sum(int(np.sum(~np.isnan(x["r_hat"]))) for x in measured.values())
    if (is_high := r_hat > (limit := _r_hat_limit(elements, chains))).any():
        yield (
            f"{name_sets(is_high)}R-hat is {r_hat.max():.3f} for {where}, above {limit}: the "
            "chains have not mixed. Raise warmup and draws, and look for several modes."
        )
    least = min(_MIN_ESS_PER_CHAIN * chains, _ENOUGH_ESS)
    is_reported = np.zeros(sets, bool)
    for part, harm in (("bulk", "mean and interval are"), ("tail", "interval is")):
        size, where = worst(f"ess_{part}", -1)
        if ((is_low := size < least) & ~is_reported).any():
            yield (
                f"{name_sets(is_low)}The {part} effective sample size is {int(size.min())} for "
                f"{where}, below {least}, so its {harm} uncertain. Raise draws, or reparameterise "
                "the model."
            )
        is_reported = is_low
