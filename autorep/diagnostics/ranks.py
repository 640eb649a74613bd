"""Rank-transformed draws, which are comparable across variables of any scale and tail weight."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from scipy.stats import iqr, rankdata

from autorep.diagnostics.draws import (
    ElementIndex,
    format_element_label,
    get_element_draws,
    is_varying,
    iterate_numeric_draws,
    select_spaced_indices,
)

# Sampling problems show in the hyperparameters, so a subset of each large variable is sufficient.
_MAX_ELEMENT_COUNT = 200
_MIN_NORM = 1e-12
_TAIL_FRACTION = 0.2


@dataclass(frozen=True)
class RankedVariable:
    """A subset of the ``size`` elements of one variable, with one of ``labels`` each.

    ``draws`` and ``ranks`` have shape (chain, draw, element), and ranks lie in (0, 1).
    """

    name: str
    size: int
    labels: list[str]
    draws: np.ndarray
    ranks: np.ndarray

    @cached_property
    def dispersion_ranks(self) -> np.ndarray:
        """Ranks of the elements' standard deviation, or of a scalar's distance from its median."""
        if len(self.labels) > 1:
            return _compute_ranks(self.draws.std(axis=2, keepdims=True))[..., 0]
        return _compute_ranks(np.abs(self.ranks - 0.5))[..., 0]

    @cached_property
    def mean_ranks(self) -> np.ndarray:
        """Ranks of the mean of the elements, with shape (chain, draw, 1)."""
        return _compute_ranks(self.draws.mean(axis=2, keepdims=True))

    def compute_spread_ratio(self, series: np.ndarray) -> float:
        """Return the factor by which the elements' spread differs between the tails of ``series``.

        ``series`` has shape (chain, draw). The factor is near 1 for a location parameter, which
        shifts elements without widening them. It is the upper quartile over the elements, because
        a scale may apply to only some, as in a mixture.
        """
        residuals = self.draws
        if len(self.labels) > 2:  # remove the variation of a common location
            residuals = residuals - np.median(residuals, axis=2, keepdims=True)
        # Within each chain, because chains in different modes would inflate the spread.
        tail_length = max(1, round(_TAIL_FRACTION * series.shape[1]))
        ordered = np.take_along_axis(residuals, series.argsort(axis=1)[..., None], axis=1)
        lower_spread, upper_spread = (
            iqr(tail, axis=1).mean(axis=0) + _MIN_NORM
            for tail in (ordered[:, :tail_length], ordered[:, -tail_length:])
        )
        ratios = upper_spread / lower_spread
        return float(np.quantile([ratios, 1 / ratios], 0.75, axis=1).max())


def rank_variables(
    posterior: xr.Dataset, required_indices: Mapping[str, Sequence[ElementIndex]]
) -> dict[str, RankedVariable]:
    """Rank evenly spaced elements of each variable and ``required_indices``, omitting constants."""
    variables = {}
    for name, all_draws in iterate_numeric_draws(posterior):
        size = math.prod(all_draws.shape[2:])
        spaced_indices = select_spaced_indices(all_draws, _MAX_ELEMENT_COUNT)
        indices = sorted(spaced_indices.union(required_indices.get(name, [])))
        if not indices:
            continue
        draws = np.stack([get_element_draws(all_draws, index) for index in indices], axis=2)
        varying = np.flatnonzero(is_varying(draws))
        if varying.size:
            labels = [format_element_label(posterior[name], indices[i]) for i in varying]
            draws = draws[:, :, varying].astype(float)
            variables[name] = RankedVariable(name, size, labels, draws, _compute_ranks(draws))
    return variables


def compute_correlations(ranks: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return the within-chain correlation of each element with the (chain, draw) ``series``.

    Without centering each chain, chains that disagree would correlate every pair of variables.
    """
    ranks = ranks - ranks.mean(axis=1, keepdims=True)
    series = series - series.mean(axis=1, keepdims=True)
    norms = np.sqrt((ranks**2).sum(axis=(0, 1)) * (series**2).sum())
    return np.tensordot(series, ranks, 2) / np.maximum(norms, _MIN_NORM)


def _compute_ranks(draws: np.ndarray) -> np.ndarray:
    chain_count, draw_count, element_count = draws.shape
    ranks = rankdata(draws.reshape(-1, element_count), axis=0)
    return ((ranks - 0.5) / (chain_count * draw_count)).reshape(draws.shape)
