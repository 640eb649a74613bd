"""The first stage of the pilot: fit the transform around each chain's mode, without sampling."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from autorep.compilation.density import CompiledDensity
from autorep.compilation.transformed_density import ConditionalDensity
from autorep.effects.dependencies import trace_dependencies
from autorep.effects.detection import Hierarchy
from autorep.graph.model_graph import FreeVariable
from autorep.options import PilotConfig
from autorep.pilot.hessian import HessianEstimator, detect_sparsity
from autorep.pilot.informativeness import GroupStatistics, estimate_elementwise_statistics
from autorep.pilot.initial_points import compute_prior_scales, draw_initial_points
from autorep.pilot.low_rank import fit_low_rank_correction
from autorep.pilot.modes import Mode, find_conditional_mode, find_marginal_mode
from autorep.pilot.refinements import fit_preconditioner
from autorep.pilot.state import PilotContext, PilotState
from autorep.plan.centering import apply_overrides, compute_centering_weight
from autorep.transforms.centering import Centering
from autorep.transforms.latent_field import choose_latent_field
from autorep.transforms.parameterization import Parameterization, Values, build_parameterization
from autorep.transforms.sparsity import select_tracked_variables

_HYPERPARAMETER_NOISE_SCALE = 0.5
_NOISE_SHRINK_FACTORS = 0.4 ** np.arange(12)
# A draw's log density may be below the mode's by this, plus 1 for each coordinate.
_MAX_LOG_DENSITY_DROP = 10


def build_pilot_parameterization(
    hierarchy: Hierarchy,
    excluded: Collection[FreeVariable],
    discrete_values: Mapping[FreeVariable, np.ndarray],
    config: PilotConfig,
) -> Parameterization:
    """Choose a latent field without ``excluded``, and make the other effects non-centered."""
    latent_field = choose_latent_field(hierarchy, excluded)
    if not config.is_enabled("locations_in_field"):
        latent_field &= set(hierarchy.effects)
    return build_parameterization(
        hierarchy,
        latent_field=latent_field,
        centerings={
            variable: Centering.create_noncentered(variable.shape)
            for variable in hierarchy.effects
            if variable not in latent_field
        },
        discrete_values=discrete_values,
        use_lkj_coordinates=config.is_enabled("lkj_coordinates"),
    )


def initialize_pilot(
    parameterization: Parameterization,
    initial_values: Sequence[Values],
    overrides: Mapping[FreeVariable, np.ndarray],
    context: PilotContext,
) -> PilotState:
    """Compile the density, find each chain's mode, and fit the transform to those modes.

    ``overrides`` holds the user's centering for effects outside the field, NaN where it is free.
    """
    config = context.config
    rng = context.rng
    hierarchy = parameterization.hierarchy
    field_start = parameterization.hyperparameter_count
    density = CompiledDensity(parameterization, context.cost)
    dependencies = trace_dependencies(hierarchy, select_tracked_variables(parameterization))
    initial_points = draw_initial_points(density, initial_values, rng)
    prior_scales = compute_prior_scales(parameterization, initial_points[0])
    sparsity = detect_sparsity(density, dependencies, initial_points[0], prior_scales[field_start:])
    estimator = HessianEstimator.from_sparsity(density, sparsity, config, rng)

    modes = _find_chain_modes(estimator, initial_points, initial_values, prior_scales, context)
    points = np.array([mode.point for mode in modes])
    field_scales = modes[-1].field_scales
    target = estimator.create_target(estimator.fit_approximation(points, field_scales))

    statistics = {}
    if parameterization.centerings:
        statistics = estimate_elementwise_statistics(target, points[0], rng)
        updated = _update_centerings(parameterization, statistics, overrides, config)
        points = np.array(
            [updated.compute_point(parameterization.compute_values(point)) for point in points]
        )
        density = CompiledDensity(updated, context.cost)
        estimator = HessianEstimator.from_sparsity(density, sparsity, config, rng)
        target = estimator.create_target(estimator.fit_approximation(points, field_scales))

    hyperparameter_scales = config.initial_scale_fraction * prior_scales[:field_start]
    target = fit_preconditioner(target, points, hyperparameter_scales, config)
    target = fit_low_rank_correction(target, points[0], config, rng)
    return PilotState(
        target=target,
        draws=points,
        chain_points=[draw_near_mode(target, point, rng) for point in points],
        observation_counts=dependencies.observation_counts,
        elementwise_statistics=statistics,
    )


def draw_near_mode(
    target: ConditionalDensity, mode: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw a point from the transform's Normal approximation, shrunk if that is far too wide."""
    center = target.apply_inverse(mode)
    noise = rng.normal(size=len(center))
    noise[: target.parameterization.hyperparameter_count] *= _HYPERPARAMETER_NOISE_SCALE
    min_value = target.compute_log_density(center)[0] - len(center) - _MAX_LOG_DENSITY_DROP
    for factor in _NOISE_SHRINK_FACTORS:
        position = center + factor * noise
        if target.compute_log_density(position)[0] > min_value:
            return target.apply_forward(position)
    return mode


def _find_chain_modes(
    estimator: HessianEstimator,
    initial_points: Sequence[np.ndarray],
    initial_values: Sequence[Values],
    prior_scales: np.ndarray,
    context: PilotContext,
) -> list[Mode]:
    config = context.config
    parameterization = estimator.density.parameterization
    field_start = parameterization.hyperparameter_count
    maximizes_marginal = config.is_enabled("hyperparameter_optimization") and _has_marginal_mode(
        parameterization
    )

    def find_mode(point: np.ndarray, warm_start: Mode) -> Mode:
        initial = replace(warm_start, point=point)
        if maximizes_marginal:
            return find_marginal_mode(estimator, initial, prior_scales[:field_start])
        return find_conditional_mode(estimator, initial)

    modes = []
    mode = Mode(initial_points[0], prior_scales[field_start:], None)
    for point in initial_points:
        mode = find_mode(point, mode)
        modes.append(mode)
    if not maximizes_marginal:
        return modes

    # For a product of effects, Newton steps can converge to a narrow mode with negligible mass,
    # which NUTS would not have entered. Only such a chain restarts: a mode with mass is kept.
    best = max(modes, key=lambda each: each.log_marginal)
    dimension_margin = config.restart_margin_slope * math.sqrt(parameterization.size)
    min_log_marginal = best.log_marginal - config.restart_margin - dimension_margin
    for _ in range(config.restart_count):
        for chain, values in enumerate(initial_values):
            if modes[chain].log_marginal < min_log_marginal:
                (point,) = draw_initial_points(estimator.density, [values], context.rng)
                candidate = find_mode(point, best)
                if candidate.log_marginal > modes[chain].log_marginal:
                    modes[chain] = candidate
    return modes


def _has_marginal_mode(parameterization: Parameterization) -> bool:
    """False without hyperparameters, or if one is centered: the maximum would be in its funnel."""
    return parameterization.hyperparameter_count > 0 and not any(
        block.variable.size > 1 and parameterization.graph.find_parents(block.variable.distribution)
        for block in parameterization.hyperparameter_blocks
        if block.variable not in parameterization.centerings
    )


def _update_centerings(
    parameterization: Parameterization,
    statistics: Mapping[FreeVariable, GroupStatistics],
    overrides: Mapping[FreeVariable, np.ndarray],
    config: PilotConfig,
) -> Parameterization:
    """Center each effect outside the latent field according to its informativeness."""
    centerings = {}
    for variable, groups in statistics.items():
        weights = compute_centering_weight(groups.informativeness)
        weights = apply_overrides(weights, overrides.get(variable, np.nan))
        centerings[variable] = Centering(weights, groups.scale, groups.location)
    return build_parameterization(
        parameterization.hierarchy,
        latent_field=parameterization.latent_field,
        centerings=centerings,
        discrete_values=parameterization.discrete_values,
        use_lkj_coordinates=config.is_enabled("lkj_coordinates"),
    )
