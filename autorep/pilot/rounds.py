"""The second stage of the pilot: refit the transform to draws, from NUTS or an approximation."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autorep.compilation.transformed_density import ConditionalDensity
from autorep.pilot.hessian import HessianEstimator
from autorep.pilot.initialization import draw_near_mode
from autorep.pilot.low_rank import decorrelate_hyperparameters, fit_low_rank_correction
from autorep.pilot.refinements import estimate_outlier_distances, fit_preconditioner
from autorep.pilot.short_run import run_short_chains, scale_tree_depth
from autorep.pilot.state import PilotContext, PilotState
from autorep.sampling.nutpie_chains import ChainSettings
from autorep.sampling.reachability import check_reachability


def run_rounds(
    state: PilotState, context: PilotContext, *, require_reachability: bool
) -> Iterator[PilotState]:
    """Yield the state after each round of NUTS, until one is within the limits.

    ``require_reachability`` is for a transform that the final run will sample.
    """
    config = context.config
    for round_number, (tune, draws, depth) in enumerate(config.round_schedule, start=1):
        context.log_progress(
            f"Pilot round {round_number}: {context.options.chains} chains of {tune} + {draws} draws"
        )
        nutpie_options = {
            "max_step_size": config.max_step_size,
            "maxdepth": scale_tree_depth(depth, state.target.parameterization.size),
        }
        settings = ChainSettings(
            tune, draws, context.options.cores, nutpie_options, config.warmup_radius
        )
        statistics = run_short_chains(state.target, state.chain_points, settings, context.rng)
        if require_reachability:
            check_reachability(state.target, statistics.failed_steps)
        points = statistics.pooled_points
        state = replace(
            state,
            target=_refit_transform(state.target, points, context, require_reachability),
            draws=points,
            chain_points=list(statistics.points[:, -1]),
            last_round=statistics,
            exceeded_limits=statistics.list_exceeded_limits(config),
        )
        yield state
        has_few_divergences = statistics.divergence_rate < config.stopping_divergence_rate
        if has_few_divergences and not state.exceeds_diagnostic_limits:
            return


def refit_without_nuts(
    state: PilotState, context: PilotContext, *, require_reachability: bool
) -> PilotState:
    """Refit to draws from the transform's own Normal approximation, as a stored plan permits."""
    points = np.array(
        [
            draw_near_mode(state.target, state.draws[i % len(state.draws)], context.rng)
            for i in range(context.config.hessian_draw_count)
        ]
    )
    target = _refit_transform(state.target, points, context, require_reachability)
    return replace(state, target=target, draws=points)


def _refit_transform(
    target: ConditionalDensity,
    points: np.ndarray,
    context: PilotContext,
    require_reachability: bool,
) -> ConditionalDensity:
    config = context.config
    rng = context.rng
    phi = points[:, : target.parameterization.hyperparameter_count]
    phi_std = phi.std(axis=0)
    phi_scales = np.where(phi_std > 0, phi_std, target.transform.preconditioner.scale)
    field_scales = target.compute_conditional_scales(np.median(phi, axis=0))
    subsample = points[rng.permutation(len(points))[: config.hessian_draw_count]]

    estimator = _create_updated_estimator(target, subsample, context)
    target = estimator.create_target(estimator.fit_approximation(subsample, field_scales))
    target = fit_preconditioner(
        target, points, phi_scales, config, require_reachability=require_reachability
    )
    target = fit_low_rank_correction(target, target.density.compute_median(points), config, rng)
    return decorrelate_hyperparameters(target, points, config, rng)


def _create_updated_estimator(
    target: ConditionalDensity, points: np.ndarray, context: PilotContext
) -> HessianEstimator:
    """Return an estimator for the density of ``target``, with the outliers among ``points``."""
    distances = estimate_outlier_distances(target, points, context.config)
    previous_distances = target.parameterization.outlier_distances
    if not any(each.any() for each in [*distances.values(), *previous_distances.values()]):
        return HessianEstimator(
            target.density, target.transform.packer, context.config, context.rng
        )
    density = target.density.with_outlier_distances(distances)
    return HessianEstimator.from_sparsity(
        density, target.transform.sparsity, context.config, context.rng
    )
