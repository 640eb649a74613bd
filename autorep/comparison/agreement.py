"""A test of whether runs of one model agree within Monte Carlo error.

Runs are compared by their empirical CDFs at the pooled 5%, 50% and 95% quantiles. Unlike a mean,
an empirical CDF has a finite standard error under any tail. The bias from a funnel also shows in
a tail quantile long before it shows in the mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median_low
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import ndtri

from autorep.diagnostics.draws import (
    ElementIndex,
    format_element_label,
    get_element_draws,
    is_varying,
    iterate_element_blocks,
    iterate_numeric_draws,
    unravel_element_index,
)

_QUANTILE_LEVELS = np.array([0.05, 0.5, 0.95])
_QUANTILE_SAMPLE_SIZE = 500
_TEST_POINTS_PER_RUN = 8  # ArviZ's ESS is slow, so it is computed only at these points
_FALSE_POSITIVE_RATE = 0.001  # family-wise, over a whole comparison
_MIN_CRITICAL_VALUE = 4.0


@dataclass(frozen=True)
class QuantileDiscrepancy:
    """The difference between one run's empirical CDF and that of the converged runs.

    ``cdf`` and ``reference_cdf`` are evaluated at ``quantile`` for the element ``label``.
    ``z_score`` is their absolute difference in Monte Carlo standard errors.
    """

    z_score: float
    critical_value: float
    label: str
    quantile: float
    cdf: float
    reference_cdf: float

    @property
    def is_significant(self) -> bool:
        return self.z_score > self.critical_value

    def __str__(self) -> str:
        return (
            f"{self.cdf:.1%} of the draws of `{self.label}` are below {self.quantile:.3g}, "
            f"versus {self.reference_cdf:.1%} in the converged runs: a difference of "
            f"{self.z_score:.1f} Monte Carlo standard errors."
        )


class _TestPoint(NamedTuple):
    """One pooled quantile of one element."""

    variable: str
    element_index: ElementIndex
    quantile: float


class _CdfEstimate(NamedTuple):
    value: float
    ess: float


def compute_discrepancies(
    posteriors: Sequence[xr.Dataset], is_converged: Sequence[bool]
) -> list[QuantileDiscrepancy | None]:
    """Return each run's largest discrepancy from the other converged runs, or None if none exist.

    The z-score at a point is the lower median over those runs, so that one biased run does not
    cause the others to be flagged. If there are only two runs and they disagree, both are flagged.
    """
    from arviz_stats.base import array_stats  # slow to import

    reference_runs = [run for run, converged in enumerate(is_converged) if converged]
    if not reference_runs:
        return [None] * len(posteriors)
    draws_by_run = [dict(iterate_numeric_draws(posterior)) for posterior in posteriors]
    points_by_run, test_count = _select_test_points(draws_by_run, reference_runs)
    bonferroni_value = -ndtri(_FALSE_POSITIVE_RATE / (2 * max(1, test_count)))
    critical_value = max(_MIN_CRITICAL_VALUE, bonferroni_value)

    @cache
    def estimate_cdf(run: int, point: _TestPoint) -> _CdfEstimate:
        draws = get_element_draws(draws_by_run[run][point.variable], point.element_index)
        is_below = draws <= point.quantile
        ess = array_stats.ess(is_below.astype(float), method="mean")
        return _CdfEstimate(is_below.mean(), float(ess))

    def compare_at_point(run: int, other_runs: list[int], point: _TestPoint) -> QuantileDiscrepancy:
        estimate = estimate_cdf(run, point)
        references = [estimate_cdf(other, point) for other in other_runs]
        return QuantileDiscrepancy(
            z_score=median_low(_compute_z_score(estimate, reference) for reference in references),
            critical_value=critical_value,
            label=format_element_label(posteriors[run][point.variable], point.element_index),
            quantile=point.quantile,
            cdf=estimate.value,
            reference_cdf=float(np.median([reference.value for reference in references])),
        )

    discrepancies = []
    for run, points in enumerate(points_by_run):
        other_runs = [other for other in reference_runs if other != run]
        candidates = [compare_at_point(run, other_runs, point) for point in points if other_runs]
        discrepancies.append(max(candidates, key=lambda candidate: candidate.z_score, default=None))
    return discrepancies


def _compute_z_score(first: _CdfEstimate, second: _CdfEstimate) -> float:
    """Return the two-proportion z statistic, with each ESS as the sample size."""
    pooled = (first.value + second.value) / 2
    variance = pooled * (1 - pooled) * (1 / first.ess + 1 / second.ess)
    return float(abs(first.value - second.value) / np.sqrt(variance)) if variance > 0 else 0.0


def _select_test_points(
    draws_by_run: list[dict[str, np.ndarray]], reference_runs: list[int]
) -> tuple[list[list[_TestPoint]], int]:
    """Return the points where each run's CDF differs most, and the number of points screened."""
    scores_by_run: list[list[tuple[float, _TestPoint]]] = [[] for _ in draws_by_run]
    test_count = 0
    for name, draws in draws_by_run[0].items():
        if not draws.size:
            continue
        block_iterators = [iterate_element_blocks(run_draws[name]) for run_draws in draws_by_run]
        block_results = [
            _score_block(blocks, reference_runs) for blocks in zip(*block_iterators, strict=True)
        ]
        quantiles = np.concatenate([quantiles for quantiles, _ in block_results], axis=-1)
        scores = np.concatenate([scores for _, scores in block_results], axis=-1)
        test_count += scores.size
        for run, level in np.ndindex(scores.shape[:2]):
            flat_index = scores[run, level].argmax()
            if (score := scores[run, level, flat_index]) >= 0:
                index = unravel_element_index(draws, flat_index)
                point = _TestPoint(name, index, float(quantiles[level, flat_index]))
                scores_by_run[run].append((score, point))
    points_by_run = []
    for scored_points in scores_by_run:
        scored_points.sort(key=lambda pair: -pair[0])
        points_by_run.append([point for _, point in scored_points[:_TEST_POINTS_PER_RUN]])
    return points_by_run, test_count


def _score_block(
    blocks: Sequence[np.ndarray], reference_runs: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return quantiles (level, element) and scores (run, level, element), given each run's block.

    The score of an element that does not vary is -1.
    """
    pooled = np.concatenate([blocks[run] for run in reference_runs])
    stride = max(1, pooled[:, :, 0].size // _QUANTILE_SAMPLE_SIZE)
    thinned = np.sort(pooled.reshape(-1, pooled.shape[2])[::stride], axis=0)
    quantiles = thinned[(_QUANTILE_LEVELS * len(thinned)).astype(int)]
    cdfs = np.array(
        [[(block <= quantile).mean(axis=(0, 1)) for quantile in quantiles] for block in blocks]
    )
    distances = np.abs(cdfs - np.median(cdfs[reference_runs], axis=0))
    scores = distances / np.sqrt(_QUANTILE_LEVELS * (1 - _QUANTILE_LEVELS))[:, None]
    return quantiles, np.where(is_varying(pooled), scores, -1.0)
