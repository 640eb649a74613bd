"""Move a chain from its initial point to a mode, with far fewer gradients than NUTS would need.

Newton steps move the latent field to its conditional mode. Then the hyperparameters maximize the
transformed density at ``w = 0``, which is the Laplace approximation to their marginal density and
so has no funnel.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from autorep.compilation.density import CompiledDensity
from autorep.compilation.transformed_density import ConditionalDensity
from autorep.errors import PilotError
from autorep.pilot.hessian import HessianEstimator
from autorep.transforms.conditional import Preconditioner, QuadraticApproximation

# A gain is an increase of the log density.
_MAX_OUTER_ITERATIONS = 10
_CONVERGED_OUTER_GAIN = 2
_TRUST_RADIUS_GROWTH = 2
_LBFGS_OPTIONS = {"maxiter": 15, "maxfun": 30, "gtol": 0.2, "ftol": 1e-5}
_INFEASIBLE_LOSS = 1e3

_MAX_NEWTON_STEPS = 40
_CONVERGED_NEWTON_STEP = 0.3  # in units of each coordinate's scale
_CONVERGED_NEWTON_GAIN = 0.5
_CONVERGED_NEWTON_GAIN_PER_COORDINATE = 1e-3
_SLOW_GAIN_RATIO = 0.25  # of consecutive steps
_COLORS_PER_SKIPPED_UPDATE = 12
_TRUNCATED_UPDATE_INTERVAL = 5

_MAX_BACKTRACKING_STEPS = 30
_BACKTRACKING_FACTOR = 3
_NEGLIGIBLE_LOSS = 0.5
_MIN_EXPANSION_SLOPE = 0.25  # relative to the gain
_MAX_STEP_LENGTH = 2**10


@dataclass(frozen=True, eq=False)
class Mode:
    point: np.ndarray
    field_scales: np.ndarray
    approximation: QuadraticApproximation | None  # reused while Newton steps converge quickly
    log_marginal: float = np.nan  # the Laplace approximation, if it was maximized


def find_marginal_mode(
    estimator: HessianEstimator, initial: Mode, hyperparameter_scales: np.ndarray
) -> Mode:
    """Alternate between Newton steps in the field and a bounded search in the hyperparameters."""
    field_start = len(hyperparameter_scales)
    mode = find_conditional_mode(estimator, initial)
    best = replace(mode, log_marginal=-np.inf)
    trust_radius = 1.0
    for _ in range(_MAX_OUTER_ITERATIONS):
        # For a product of effects, a Hessian from another point would misdirect the search.
        approximation = estimator.fit_approximation(mode.point[None], mode.field_scales)
        preconditioner = Preconditioner(mode.point[:field_start], hyperparameter_scales)
        target = estimator.create_target(approximation, preconditioner)
        position, initial_value, final_value = _maximize_marginal(target, trust_radius)
        if not initial_value > best.log_marginal:
            break
        best = replace(mode, approximation=approximation, log_marginal=initial_value)
        point = target.apply_forward(position)
        if not np.isfinite(point).all():
            break
        scales = target.compute_conditional_scales(point[:field_start])
        mode = Mode(point, scales, approximation, final_value)
        if np.abs(position).max() >= trust_radius:
            trust_radius *= _TRUST_RADIUS_GROWTH
        elif final_value - initial_value < _CONVERGED_OUTER_GAIN:
            return mode
        mode = find_conditional_mode(estimator, mode)
    return best


def find_conditional_mode(estimator: HessianEstimator, initial: Mode) -> Mode:
    """Take Newton steps in the latent field, with the hyperparameters constant."""
    point = initial.point
    scales = initial.field_scales
    approximation = initial.approximation
    field_start = len(point) - len(scales)
    value = estimator.density.compute_log_density(point)[0]
    converged_gain = _CONVERGED_NEWTON_GAIN + _CONVERGED_NEWTON_GAIN_PER_COORDINATE * len(scales)
    update_interval = _choose_hessian_update_interval(estimator)
    previous_gain = np.inf
    updates_hessian = approximation is None
    for step_number in range(1, _MAX_NEWTON_STEPS + 1):
        if updates_hessian or approximation is None:
            approximation = estimator.fit_approximation(point[None], scales)
        else:
            approximation = estimator.fit_linear_terms(approximation, point[None])
        phi = point[:field_start]
        target = estimator.create_target(approximation, Preconditioner(phi, np.ones(field_start)))
        step = target.apply_forward(np.zeros(len(point))) - point
        if not np.isfinite(step).all():
            raise PilotError("the effects' prior precision is not finite at the initial point")
        scales = target.compute_conditional_scales(phi)
        if np.abs(step[field_start:] / scales).max(initial=0) < _CONVERGED_NEWTON_STEP:
            break
        length, gain = _search_line(estimator.density, point, step, value)
        point = point + length * step
        value += gain
        if gain < converged_gain and (updates_hessian or length == 1):
            break
        is_slow = length != 1 or gain > _SLOW_GAIN_RATIO * previous_gain
        updates_hessian = length == 0 or (is_slow and step_number % update_interval == 0)
        previous_gain = gain
    return Mode(point, scales, approximation)


def _choose_hessian_update_interval(estimator: HessianEstimator) -> int:
    """An update costs one gradient per color, and gains little if the pattern is truncated."""
    if estimator.sparsity.is_truncated:
        return _TRUNCATED_UPDATE_INTERVAL
    return 1 + estimator.color_count // _COLORS_PER_SKIPPED_UPDATE


def _search_line(
    density: CompiledDensity, point: np.ndarray, step: np.ndarray, initial_value: float
) -> tuple[float, float]:
    """Return a multiple of ``step`` and its gain; zeros if no multiple increases the density."""

    def compute_gain_and_slope(length: float) -> tuple[float, float]:
        value, gradient = density.compute_log_density(point + length * step)
        slope = gradient @ step
        return (value - initial_value, slope) if np.isfinite(value + slope) else (-np.inf, 0.0)

    length = 1.0
    for _ in range(_MAX_BACKTRACKING_STEPS):
        gain, slope = compute_gain_and_slope(length)
        if gain > 0:
            break
        if gain > -_NEGLIGIBLE_LOSS:  # the priors' Normal approximation has a slightly other mode
            return 0.0, 0.0
        length /= _BACKTRACKING_FACTOR
    else:
        return 0.0, 0.0
    # Far from the mode of an exponential term, a Newton step covers only one unit.
    while 1 <= length < _MAX_STEP_LENGTH and slope > _MIN_EXPANSION_SLOPE * gain:
        doubled_gain, slope = compute_gain_and_slope(2 * length)
        if doubled_gain <= gain:
            break
        length *= 2
        gain = doubled_gain
    return length, gain


def _maximize_marginal(
    target: ConditionalDensity, trust_radius: float
) -> tuple[np.ndarray, float, float]:
    """Return the best position with ``w = 0``, and the log density at the origin and there."""
    count = target.parameterization.hyperparameter_count
    origin = np.zeros(target.parameterization.size)
    initial_value, initial_gradient = target.compute_log_density(origin)
    if not np.isfinite(initial_value):
        return origin, initial_value, initial_value

    def pad_position(hyperparameters: np.ndarray) -> np.ndarray:
        return np.concatenate([hyperparameters, origin[count:]])

    def compute_loss(hyperparameters: np.ndarray) -> tuple[float, np.ndarray]:
        if not hyperparameters.any():
            return 0.0, -initial_gradient[:count]
        value, gradient = target.compute_log_density(pad_position(hyperparameters))
        if not np.isfinite(value):
            return _INFEASIBLE_LOSS + abs(initial_value), np.zeros(count)
        return initial_value - value, -gradient[:count]

    result = minimize(
        compute_loss,
        np.zeros(count),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-trust_radius, trust_radius)] * count,
        options=_LBFGS_OPTIONS,
    )
    return pad_position(result.x), initial_value, initial_value - result.fun
