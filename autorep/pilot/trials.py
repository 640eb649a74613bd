"""Short trial runs that compare methods, for a pilot that exceeded a diagnostic limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from autorep.compilation.transformed_density import TransformedDensity
from autorep.diagnostics.convergence import compute_worst_diagnostics
from autorep.errors import PilotError
from autorep.options import Method, PilotConfig
from autorep.pilot.short_run import run_short_chains, scale_tree_depth
from autorep.pilot.state import PilotContext
from autorep.sampling.nutpie_chains import ChainSettings


class Candidate(NamedTuple):
    target: TransformedDensity
    initial_points: Sequence[np.ndarray]  # one for each chain


@dataclass(frozen=True)
class TrialStatistics:
    ess_per_draw: float  # the smallest bulk ESS, over the number of draws
    mean_step_count: float
    divergence_rate: float
    depth_hit_rate: float

    def compute_efficiency(self, config: PilotConfig) -> float:
        """Return the ESS per gradient, with a penalty for divergences."""
        penalty = 1 + config.trial_divergence_penalty * self.divergence_rate
        return self.ess_per_draw / (self.mean_step_count * penalty)


_FAILED_TRIAL = TrialStatistics(
    ess_per_draw=0.0, mean_step_count=1.0, divergence_rate=1.0, depth_hit_rate=0.0
)


def compare_candidates(
    candidates: Mapping[Method, Candidate], context: PilotContext
) -> dict[Method, float]:
    """Return each candidate's efficiency, times ``trial_margin`` for the conditional transform.

    A candidate runs again with deeper trees only if that could give it the highest score.
    """
    config = context.config
    scores: dict[Method, float] = {}
    pending = list(candidates)
    for depth in config.trial_depths:
        trials = {method: run_trial(candidates[method], depth, context) for method in pending}
        for method, trial in trials.items():
            margin = config.trial_margin if method == "conditional" else 1
            scores[method] = trial.compute_efficiency(config) * margin
        best_score = max(scores.values())
        pending = [
            method
            for method, trial in trials.items()
            if trial.depth_hit_rate > config.max_depth_hit_rate
            and trial.mean_step_count * best_score < config.attainable_ess_per_draw
        ]
    return scores


def run_trial(candidate: Candidate, depth: int, context: PilotContext) -> TrialStatistics:
    config = context.config
    target = candidate.target
    nutpie_options = {"maxdepth": scale_tree_depth(depth, target.parameterization.size)}
    settings = ChainSettings(
        config.trial_tune, config.trial_draws, context.options.cores, nutpie_options
    )
    try:
        statistics = run_short_chains(target, candidate.initial_points, settings, context.rng)
    except PilotError:
        return _FAILED_TRIAL
    return TrialStatistics(
        ess_per_draw=_compute_min_ess_per_draw(target, statistics.points),
        mean_step_count=statistics.mean_step_count,
        divergence_rate=statistics.divergence_rate,
        depth_hit_rate=statistics.depth_hit_rate,
    )


def _compute_min_ess_per_draw(target: TransformedDensity, points: np.ndarray) -> float:
    """The ESS is that of the model's own variables, so that candidates are comparable."""
    symbols = [variable.symbol for variable in target.parameterization.graph.free_variables]
    compute_variables = target.density.compile_expressions(symbols)
    values = np.array([[compute_variables(point) for point in chain] for chain in points])
    # Chains in different modes would give every candidate the same low ESS.
    values -= np.median(values, axis=1, keepdims=True)
    draws = xr.Dataset({"all": (("chain", "draw", "element"), values)})
    ess = compute_worst_diagnostics(draws)["ess_bulk"]
    return (ess.min() if ess.notna().any() else 0.0) / values[..., 0].size
