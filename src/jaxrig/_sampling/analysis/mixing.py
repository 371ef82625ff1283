"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021, arXiv 1903.08008).

Arrays are shaped (elements, chains, draws). The figures equal ArviZ's.
"""

import functools

import numpy as np
from scipy import fft, special

NAMES = ("r_hat", "ess_bulk", "ess_tail")
MIN_DRAWS = 4

_TAILS = (0.05, 0.95)
_DIRECT_LAGS = 12  # so few take less time one by one than all lags do by FFT


def measure(draws: np.ndarray) -> dict[str, np.ndarray]:
    """Return the statistics in `NAMES` for each element, from chains that are split in half.

    R-hat is the larger of those of the rank-normalised draws and of their distances from the
    median. The tail ESS is the smaller of those of the indicators of the 5% and 95% quantiles.
    """
    halves = _split_chains(draws)
    bulk, ordered = _rank_normalise(halves)
    folded, _ = _rank_normalise(np.abs(halves - _quantile(ordered, 0.5)))
    if halves.size < draws.size:
        ordered = np.sort(draws.reshape(len(draws), -1))
    series = np.concatenate([bulk, *(halves <= _quantile(ordered, tail) for tail in _TAILS)])
    sizes = _effective_sample_size(series).reshape(3, -1)
    return {
        "r_hat": np.fmax(_r_hat(bulk), _r_hat(folded)),
        "ess_bulk": sizes[0],
        "ess_tail": sizes[1:].min(axis=0),
    }


def _split_chains(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _quantile(ordered: np.ndarray, level: float) -> np.ndarray:
    """Return a quantile of each sorted row, shaped to broadcast against the draws."""
    index, fraction = divmod(level * (ordered.shape[1] - 1), 1)
    below, above = ordered[:, int(index) : int(index) + 2].T[..., None, None]
    return (below + above) / 2 if fraction == 0.5 else below + fraction * (above - below)  # type: ignore[no-any-return]


def _rank_normalise(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normal scores of the draws' ranks, and each element's draws in sorted order.

    Ties share their mean rank. `scipy.stats` takes longer to import than this takes to run.
    """
    pooled = draws.reshape(len(draws), -1)
    count = pooled.shape[1]
    order = (np.argsort(pooled) + count * np.arange(len(pooled))[:, None]).ravel()
    ordered = pooled.take(order).reshape(pooled.shape)
    is_first = np.ones(pooled.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=pooled.size)
    half_ranks = 2 * (firsts - firsts // count * count) + lengths - 1
    scores = np.empty(pooled.size)
    scores[order] = _scores_by_half_rank(count).take(half_ranks).repeat(lengths)
    return scores.reshape(draws.shape), ordered


@functools.lru_cache(1)
def _scores_by_half_rank(count: int) -> np.ndarray:
    """Return the normal score of each rank 1, 1.5, 2, ..., with Blom's offset of 3/8."""
    return special.ndtri((np.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4))  # type: ignore[no-any-return]


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean variance within a chain, and the estimate of the posterior's variance."""
    length = draws.shape[2]
    within = (draws - draws[..., :1]).var(axis=2, ddof=1).mean(axis=1)
    return within, within * (length - 1) / length + draws.mean(axis=2).var(axis=1, ddof=1)


def _r_hat(draws: np.ndarray) -> np.ndarray:
    within, overall = _variances(draws)
    return np.sqrt(overall / within)  # type: ignore[no-any-return]


def _effective_sample_size(draws: np.ndarray, max_lags: int = _DIRECT_LAGS) -> np.ndarray:
    """Estimate the ESS by Geyer's initial monotone sequence of sums of adjacent autocorrelations.

    Most sequences end within `max_lags`. The others are computed again, with all lags.
    """
    length, count = draws.shape[2], draws[0].size
    within, overall = (x[:, None] for x in _variances(draws))
    all_lags = 2 * max(1, (length - 1) // 2)
    correlation = 1 - (within - _autocovariances(draws, min(all_lags, max_lags))) / overall
    correlation[:, 0] = 1
    even, pairs = correlation[:, ::2], correlation[:, ::2] + correlation[:, 1::2]
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1)
    needs_more = is_summed[:, -1] & (max_lags < all_lags)
    is_summed[:, -1] = False
    last = np.arange(len(pairs)), is_summed.sum(axis=1)
    monotone = np.minimum.accumulate(pairs, axis=1)
    autocorrelation_time = 2 * np.sum(monotone, axis=1, where=is_summed) - 1
    autocorrelation_time += np.where(pairs[last] >= 0, even[last], even[last].clip(0))
    size: np.ndarray = count / autocorrelation_time.clip(1 / np.log10(count))
    size[overall[:, 0] == 0] = count
    if needs_more.any():
        size[needs_more] = _effective_sample_size(draws[needs_more], all_lags)
    return size


def _autocovariances(draws: np.ndarray, lags: int) -> np.ndarray:
    """Return the autocovariances, averaged over the chains and shaped (elements, lags)."""
    centred, (_, chains, length) = draws - draws.mean(axis=2, keepdims=True), draws.shape
    if lags <= _DIRECT_LAGS:
        sums = [np.vecdot(centred[..., k:], centred[..., : length - k]) for k in range(lags)]
        return np.sum(sums, axis=2).T / (chains * length)  # type: ignore[no-any-return]
    spectrum = fft.rfft(centred, padded := fft.next_fast_len(2 * length, real=True))
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    return fft.irfft(power, padded)[:, :lags] / length  # type: ignore[no-any-return]
