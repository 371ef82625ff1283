"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021, arXiv 1903.08008).

Arrays are shaped (elements, chains, draws). The figures equal ArviZ's.
"""

import numpy as np
from scipy import fft, special

NAMES = ("r_hat", "ess_bulk", "ess_tail")
LEAST_DRAWS = 4

_TAILS = (0.05, 0.95)


def measure(draws: np.ndarray) -> dict[str, np.ndarray]:
    halves = _split(draws)
    bulk = _normal_scores(halves)
    folded = _normal_scores(np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
    ends = np.quantile(draws, _TAILS, axis=(1, 2), keepdims=True)
    return {
        "r_hat": np.fmax(_r_hat(bulk), _r_hat(folded)),
        "ess_bulk": _effective_size(bulk),
        "ess_tail": np.minimum(*(_effective_size(halves <= end) for end in ends)),
    }


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Ties share their mean rank. `scipy.stats` takes longer to import than this to run."""
    pooled = draws.reshape(len(draws), -1)
    count, order = pooled.shape[1], np.argsort(pooled)
    is_first = np.ones(pooled.shape, bool)
    is_first[:, 1:] = np.diff(np.take_along_axis(pooled, order, axis=1)) != 0
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=pooled.size)
    by_half_rank = special.ndtri((np.arange(2 * count) / 2 + 5 / 8) / (count + 1 / 4))
    ordered = np.repeat(by_half_rank[2 * (firsts % count) + lengths - 1], lengths)
    scores = np.empty(pooled.shape)
    np.put_along_axis(scores, order, ordered.reshape(pooled.shape), axis=1)
    return scores.reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within a chain, and the estimate over all chains."""
    length = draws.shape[2]
    within = (draws - draws[..., :1]).var(axis=2, ddof=1).mean(axis=1)
    return within, within * (length - 1) / length + draws.mean(axis=2).var(axis=1, ddof=1)


def _r_hat(draws: np.ndarray) -> np.ndarray:
    within, overall = _variances(draws)
    return np.sqrt(overall / within)  # type: ignore[no-any-return]


def _effective_size(draws: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence of the sums of autocorrelations at adjacent lags."""
    draws = draws.astype(float, copy=False)
    length, count = draws.shape[2], draws[0].size
    within, overall = (x[:, None] for x in _variances(draws))
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(draws - draws.mean(axis=2, keepdims=True), padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    lags = 2 * max(1, (length - 1) // 2)
    correlation = 1 - (within - fft.irfft(power, padded)[:, :lags] / length) / overall
    correlation[:, 0] = 1
    even, pairs = correlation[:, ::2], correlation[:, ::2] + correlation[:, 1::2]
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1)
    is_summed[:, -1] = False
    last = np.arange(len(pairs)), is_summed.sum(axis=1)
    time = 2 * np.sum(np.minimum.accumulate(pairs, axis=1), axis=1, where=is_summed) - 1
    time += np.where(pairs[last] >= 0, even[last], even[last].clip(0))
    size: np.ndarray = count / time.clip(1 / np.log10(count))
    size[overall[:, 0] == 0] = count
    return size
