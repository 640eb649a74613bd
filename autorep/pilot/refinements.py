"""Fit the nonlinear refinements: marginal transforms, tail transforms and outlier distances."""

from dataclasses import replace
from functools import partial

import numpy as np

from autorep.compilation.transformed_density import ConditionalDensity, with_preconditioner
from autorep.graph.model_graph import FreeVariable
from autorep.options import PilotConfig
from autorep.pilot.informativeness import compute_field_statistics
from autorep.sampling.reachability import FailedStep, check_reachability
from autorep.transforms.conditional import Preconditioner
from autorep.transforms.marginal import MarginalTransform, fit_marginal_transform
from autorep.transforms.parameterization import Parameterization

_MARGINAL_INITIAL_STEP = 1.5  # in units of the hyperparameter's scale
_MIN_TAIL_WEIGHT = 1e-3
_INFORMATIVENESS_EPSILON = 1e-12


def fit_preconditioner(
    target: ConditionalDensity,
    points: np.ndarray,
    hyperparameter_scales: np.ndarray,
    config: PilotConfig,
    *,
    require_reachability: bool = False,
) -> ConditionalDensity:
    """Return ``target`` with a new preconditioner, fitted to the typical ``points``.

    A marginal transform ends where the density fails, and so would hide that boundary from NUTS.
    With ``require_reachability``, a boundary that the transform causes raises an error.
    """
    median = np.median(points, axis=0)
    preconditioner = Preconditioner(median[: len(hyperparameter_scales)], hyperparameter_scales)
    if config.is_enabled("tail_transforms"):
        preconditioner = replace(preconditioner, tail_weights=_compute_tail_weights(target, median))
    target = with_preconditioner(target, preconditioner)
    if not config.is_enabled("marginal_transforms"):
        return target
    transforms, failed_steps = _fit_marginal_transforms(target, points, config)
    if require_reachability:
        check_reachability(target, failed_steps)
    return with_preconditioner(target, replace(preconditioner, marginal_transforms=transforms))


def estimate_outlier_distances(
    target: ConditionalDensity, points: np.ndarray, config: PilotConfig
) -> dict[FreeVariable, np.ndarray]:
    """Return a lower confidence bound on each heavy-tailed group's distance from its mean."""
    parameterization = target.parameterization
    if not (parameterization.outlier_distances and config.is_enabled("outlier_distances")):
        return {}
    statistics = compute_field_statistics(target, np.median(points, axis=0))
    evaluators = [parameterization.create_evaluator(point) for point in points]
    distances = {}
    for variable in parameterization.outlier_distances:
        deviation = parameterization.build_deviation(variable)
        effect_value = parameterization.hierarchy.effects[variable].mean + deviation
        deviations = np.array([evaluator.evaluate(deviation) for evaluator in evaluators])
        values = np.array([evaluator.evaluate(effect_value) for evaluator in evaluators])
        groups = statistics[variable]
        data_variance = groups.scale**2 / (groups.informativeness + _INFORMATIVENESS_EPSILON)
        # The Hessian overstates the precision of a group that shares its data with other effects.
        variance = np.maximum(data_variance, values.var(axis=0))
        excess = np.median(deviations**2, axis=0) - config.outlier_standard_errors**2 * variance
        distances[variable] = np.sqrt(np.maximum(excess, 0))
    return distances


def _fit_marginal_transforms(
    target: ConditionalDensity, points: np.ndarray, config: PilotConfig
) -> tuple[dict[int, MarginalTransform], list[FailedStep]]:
    """Fit along each axis through the center. Also returns the first failure in each direction."""
    center = target.transform.preconditioner.center
    scale = target.transform.preconditioner.scale
    squared_distances = np.square((points[:, : len(center)] - center) / scale).sum(axis=1)
    origin = target.apply_inverse(points[squared_distances.argmin()])
    origin[: len(center)] = 0
    failed_steps: dict[tuple[int, bool], FailedStep] = {}

    def evaluate_on_axis(index: int, phi: float) -> tuple[float, float]:
        position = origin.copy()
        position[index] = (phi - center[index]) / scale[index]
        value, gradient = target.compute_log_density(position)
        if not np.isfinite(value):
            failed_steps.setdefault((index, phi > center[index]), FailedStep(origin, position))
        return value, gradient[index] / scale[index]

    transforms = {}
    for index in _select_marginal_indices(target.parameterization, config):
        step = _MARGINAL_INITIAL_STEP * scale[index]
        transform = fit_marginal_transform(partial(evaluate_on_axis, index), center[index], step)
        if transform is not None:
            transforms[index] = transform
    return transforms, list(failed_steps.values())


def _select_marginal_indices(parameterization: Parameterization, config: PilotConfig) -> list[int]:
    """Small variables come first: they hold the scales that many groups share."""
    indices: list[int] = []
    for block in sorted(
        parameterization.hyperparameter_blocks, key=lambda each: each.variable.size
    ):
        if len(indices) + block.variable.size > config.max_marginal_transform_count:
            break
        indices += range(block.start, block.index_slice.stop)
    return indices


def _compute_tail_weights(target: ConditionalDensity, point: np.ndarray) -> np.ndarray:
    """Return ``(1 - lambda)^2 / nu``: a weakly informed group keeps its prior's heavy tails."""
    parameterization = target.parameterization
    weights = np.zeros(parameterization.field_size)
    effects = [
        effect
        for effect in parameterization.field_effects
        if effect.prior.degrees_of_freedom is not None
    ]
    if not effects:
        return weights
    statistics = compute_field_statistics(target, point)
    evaluator = parameterization.create_evaluator(point)
    for effect in effects:
        nu = np.maximum(evaluator.evaluate(effect.prior.degrees_of_freedom), 1)
        prior_share = 1 / (1 + statistics[effect.variable].informativeness)
        weights[parameterization.get_field_slice(effect.variable)] = (prior_share**2 / nu).ravel()
    return np.where(weights > _MIN_TAIL_WEIGHT, weights, 0.0)
