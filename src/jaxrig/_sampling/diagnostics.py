"""The statistics of the draws, and the doubts that they raise."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpyro import diagnostics
from scipy import special

from jaxrig._config import state
from jaxrig._sampling import mixing

_HIGHEST_R_HAT = 1.01
# That limit suits this many elements, each of which passes it by chance this often.
_FEW_ELEMENTS, _CHANCE = 20, 0.005
_LEAST_ESS_PER_CHAIN, _ENOUGH_ESS = 100, 400
_BLOCK_VALUES = 2**17  # the sorts and FFTs are fastest within the processor's cache
_ROUNDING_STEPS = 16
_SETS_NAMED = 5

Statistics = dict[str, Any]


def describe(draws: np.ndarray, level: float) -> Statistics:
    """Of an array shaped (sets, chains, draws, ...), each shaped (sets, ...)."""
    return _by_blocks(draws, lambda block: _numpyros(block, level) | _mixing(block))


def measure_mixing(draws: np.ndarray) -> Statistics:
    """The part of `describe` that doubts depend on."""
    return _by_blocks(draws, _mixing)


def _by_blocks(draws: np.ndarray, statistics: Callable[[np.ndarray], Statistics]) -> Statistics:
    """A block is shaped (elements, chains, draws)."""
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


def _numpyros(block: np.ndarray, level: float) -> Statistics:
    """Those of NumPyro's summary, under the same names."""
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


def _mixing(block: np.ndarray) -> Statistics:
    found = {name: np.full(len(block), np.nan) for name in mixing.NAMES}
    if (is_measured := _is_measurable(block)).any():
        for name, values in mixing.measure(block[is_measured].astype(float)).items():
            found[name][is_measured] = values
    return found


def _is_measurable(block: np.ndarray) -> np.ndarray:
    """The diagonal of a correlation matrix is not: its diagnostics would be of its rounding."""
    noise = _ROUNDING_STEPS * np.finfo(block.dtype).eps if block.dtype.kind == "f" else 0
    least, most = (end(block, axis=(1, 2)).astype(float) for end in (np.min, np.max))
    varies = most - least > noise * np.abs(least)
    return varies & (block.shape[2] >= mixing.LEAST_DRAWS)  # type: ignore[no-any-return]


def label(site: str, index: tuple[Any, ...]) -> str:
    return f"{site}[{','.join(map(str, index))}]" if index else site


def _r_hat_limit(elements: int, chains: int) -> float:
    """The limit on the largest R-hat, with a Bonferroni correction for many elements.

    In chains that have mixed, R-hat less 1 is about in proportion to a chi-squared variable.
    """
    chances = _CHANCE * min(1, _FEW_ELEMENTS / max(elements, 1)), _CHANCE
    corrected, plain = special.chdtri(2 * chains - 1, chances)
    return round(1 + (_HIGHEST_R_HAT - 1) * float(corrected / plain), 3)


def least_ess(measured: Mapping[str, Statistics]) -> float:
    """Over the bulks and the tails of all elements that vary, or 0 if none does."""
    sizes = [x[name].ravel() for x in measured.values() for name in ("ess_bulk", "ess_tail")]
    return float(np.nan_to_num(np.fmin.reduce(np.concatenate(sizes))))


def doubts(
    measured: Mapping[str, Statistics],
    shape: tuple[int, int],
    divergences: np.ndarray,
    started: np.ndarray,
    is_many: bool,
) -> Iterator[str]:
    """From `measure_mixing` of each site, and the numbers of chains and of draws.

    Each array has a leading axis over the sets, even if there is one.
    """
    sets, (chains, draws) = len(started), shape

    def among(is_doubted: np.ndarray) -> str:
        if not is_many:
            return ""
        named = ", ".join(map(str, np.flatnonzero(is_doubted)[:_SETS_NAMED]))
        count = int(is_doubted.sum())
        return f"In {count} of {sets} sets ({named}{', ...' * (count > _SETS_NAMED)}): "

    def worst(name: str, sign: int) -> tuple[np.ndarray, str]:
        """The greatest `sign * statistic` of each set, and the element with the greatest of all."""
        signed = {site: np.fmax(sign * x[name], -np.inf) for site, x in measured.items()}
        site = max(signed, key=lambda site: signed[site].max())
        index, *element = np.unravel_index(signed[site].argmax(), signed[site].shape)
        where = label(site, tuple(element)) + f" of set {index}" * is_many
        return sign * np.max([x.reshape(sets, -1).max(axis=1) for x in signed.values()], 0), where

    if not started.all():
        yield (
            f"{among(~started)}A chain could not start, so the draws are NaN. To see why, pass "
            "such a set to jaxrig.sample."
        )
    if divergences.any():
        yield (
            f"{among(divergences > 0)}{divergences.sum()} of "
            f"{np.count_nonzero(divergences) * chains * draws} draws ended in a divergence, so "
            "they may be biased. Reparameterise the model, or pass "
            "kernel=functools.partial(NUTS, target_accept_prob=0.99)."
        )
    r_hat, where = worst("r_hat", 1)
    if (is_unknown := started & np.isneginf(r_hat)).any():
        is_short = draws < mixing.LEAST_DRAWS
        fault = f"draws={draws} is too few" if is_short else "The chains never moved"
        yield f"{among(is_unknown)}{fault}, so R-hat and the effective sample size are unknown."
    elements = sum(int(np.sum(~np.isnan(x["r_hat"]))) for x in measured.values())
    if (is_high := r_hat > (limit := _r_hat_limit(elements, chains))).any():
        yield (
            f"{among(is_high)}R-hat is {r_hat.max():.3f} for {where}, above {limit}: the "
            "chains have not mixed. Raise warmup and draws, and look for several modes."
        )
    least = min(_LEAST_ESS_PER_CHAIN * chains, _ENOUGH_ESS)
    is_told = np.zeros(sets, bool)
    for part, harm in (("bulk", "mean and interval are"), ("tail", "interval is")):
        size, where = worst(f"ess_{part}", -1)
        if ((is_low := size < least) & ~is_told).any():
            yield (
                f"{among(is_low)}The {part} effective sample size is {int(size.min())} for "
                f"{where}, below {least}, so its {harm} uncertain. Raise draws, or reparameterise "
                "the model."
            )
        is_told = is_low
