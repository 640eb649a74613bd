"""Selection of the elements of a variable that mix worst.

ArviZ takes about 2 ms per element for R-hat and ESS, which is minutes on a large model. A score on
coarse ranks selects the few elements that are passed to ArviZ.
"""

import numpy as np

from autorep.diagnostics.draws import (
    ElementIndex,
    is_varying,
    iterate_element_blocks,
    unravel_element_index,
)

_QUANTILE_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_QUANTILE_SAMPLE_SIZE = 200
_MAX_BATCH_COUNT = 8  # per half-chain
_MIN_BATCH_LENGTH = 10
_MIN_VARIANCE = 1e-9


def select_worst_indices(draws: np.ndarray) -> list[ElementIndex]:
    """Return the index of the worst varying element under each mixing score, without duplicates."""
    if draws.ndim == 2:
        return [()] if is_varying(draws) else []
    if draws.size == 0:
        return []
    blocks = iterate_element_blocks(draws)
    scores = np.concatenate([_compute_mixing_scores(block) for block in blocks], axis=1)
    flat_indices = {int(score.argmax()) for score in scores if score.max() >= 0}
    return [unravel_element_index(draws, flat_index) for flat_index in sorted(flat_indices)]


def _compute_mixing_scores(block: np.ndarray) -> np.ndarray:
    """Return (score, element) values that increase as mixing worsens; -1 if it does not vary.

    A score is the fraction of variance between half-chains (as in R-hat) or between batches (as
    in ESS). It is computed on coarse ranks, which are robust to heavy tails, and on their absolute
    values, which detect a difference in scale.
    """
    ranks = _compute_coarse_ranks(block)
    batch_length = ranks.shape[2]
    mean_square = (ranks * ranks).sum(axis=2, dtype=np.int32).mean(axis=(0, 1)) / batch_length
    scores = []
    for series in (ranks, np.abs(ranks)):
        batch_means = series.sum(axis=2, dtype=np.int32) / batch_length
        variance = np.maximum(mean_square - batch_means.mean(axis=(0, 1)) ** 2, _MIN_VARIANCE)
        scores.append(batch_means.mean(axis=1).var(axis=0) / variance)
        scores.append(batch_means.var(axis=(0, 1)) / variance)
    return np.where(is_varying(block), scores, -1.0)


def _compute_coarse_ranks(block: np.ndarray) -> np.ndarray:
    """Return integer ranks from -3 to 3, with shape (half-chain, batch, draw, element)."""
    chain_count, draw_count, element_count = block.shape
    stride = max(1, chain_count * draw_count // _QUANTILE_SAMPLE_SIZE)
    thinned = block[:, ::stride].reshape(-1, element_count)
    quantile_indices = (_QUANTILE_LEVELS * len(thinned)).astype(int)
    quantiles = np.ascontiguousarray(np.sort(thinned.T, axis=1)[:, quantile_indices].T)

    batch_count = max(1, min(_MAX_BATCH_COUNT, draw_count // (2 * _MIN_BATCH_LENGTH)))
    batch_length = draw_count // (2 * batch_count)
    half_length = batch_count * batch_length
    # Drop the remainder from the middle of the chain, because a trend is largest at its ends.
    halves = (block[:, :half_length], block[:, -half_length:])
    ranks = np.zeros((chain_count, 2, half_length, element_count), np.int8)
    for half_index, half in enumerate(halves):
        for lower, upper in zip(quantiles[:3], quantiles[2:], strict=True):
            ranks[:, half_index] += half > upper
            ranks[:, half_index] -= half < lower
    return ranks.reshape(2 * chain_count, batch_count, batch_length, element_count)
