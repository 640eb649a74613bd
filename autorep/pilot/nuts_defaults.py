"""The final run's NUTS defaults, from the pilot's last round."""

from dataclasses import replace

import numpy as np

from autorep.compilation.transformed_density import ConditionalDensity
from autorep.options import PilotConfig
from autorep.pilot.short_run import MIN_DENOMINATOR, predict_step_count
from autorep.pilot.state import PilotState
from autorep.plan import Plan
from autorep.sampling.nutpie_backend import NutsDefaults

# The draws for the normality test.
_MIN_DRAW_COUNT = 32
_THINNED_DRAW_COUNT = 80


def choose_sampler_settings(state: PilotState, config: PilotConfig) -> dict[str, float]:
    """Return `Plan.sampler` for the conditional transform, which usually leaves little to adapt."""
    last_round = state.last_round
    if last_round is None:
        return config.default_warmup._asdict()
    if last_round.divergence_rate > 0 or state.exceeds_diagnostic_limits:
        return config.divergent_warmup._asdict()
    target = state.target
    expected_step_count = predict_step_count(target.parameterization.size)
    is_long = last_round.mean_step_count > config.long_trajectory_ratio * expected_step_count
    # In a large field the pilot's leapfrog steps are short, however close to Normal it is.
    if (target.has_large_field or not is_long) and _is_near_normal(
        target, last_round.pooled_points, config
    ):
        return config.near_normal_warmup._asdict() | {"near_normal": 1}
    return (config.long_trajectory_warmup if is_long else config.default_warmup)._asdict()


def create_nuts_defaults(plan: Plan, config: PilotConfig) -> NutsDefaults:
    defaults = NutsDefaults(
        tune=int(plan.sampler.get("tune", NutsDefaults.tune)),
        target_accept=plan.sampler.get("target_accept"),
    )
    if plan.method != "conditional":
        return defaults
    is_near_normal = bool(plan.sampler.get("near_normal"))
    return replace(
        defaults,
        max_step_size=config.near_normal_max_step_size if is_near_normal else config.max_step_size,
        # This integrator is exact for a Normal, so only the deviations from one limit its steps.
        # Far from a Normal it gains nothing, and diverges more.
        use_exact_normal_integrator=is_near_normal and config.is_enabled("exact_normal_integrator"),
        warmup_radius=config.warmup_radius,
    )


def _is_near_normal(target: ConditionalDensity, points: np.ndarray, config: PilotConfig) -> bool:
    thinned = points[:: max(1, len(points) // _THINNED_DRAW_COUNT)]
    if len(thinned) < _MIN_DRAW_COUNT:
        return False
    positions = np.array([target.apply_inverse(point) for point in thinned])
    if not _compute_nonlinear_fraction(target, positions) < config.max_nonlinear_fraction:
        return False
    # So few draws can miss a curved tail, where long steps would diverge. Test again with each
    # hyperparameter twice as far from its mean.
    hyperparameters = positions[:, : target.parameterization.hyperparameter_count]
    hyperparameters += hyperparameters - hyperparameters.mean(axis=0)
    return _compute_nonlinear_fraction(target, positions) < config.max_tail_nonlinear_fraction


def _compute_nonlinear_fraction(target: ConditionalDensity, positions: np.ndarray) -> float:
    """Return ``1 - R^2`` of the regression of each gradient component on its own coordinate."""
    gradients = np.array([target.compute_log_density(position)[1] for position in positions])
    x = positions - positions.mean(axis=0)
    y = gradients - gradients.mean(axis=0)
    denominators = np.square(x).sum(axis=0) * np.square(y).sum(axis=0)
    fractions = 1 - (x * y).sum(axis=0) ** 2 / np.maximum(denominators, MIN_DENOMINATOR)
    # In a large field the sum of many small errors limits the step size, not the largest one.
    return float(fractions.mean() if target.has_large_field else fractions.max())
