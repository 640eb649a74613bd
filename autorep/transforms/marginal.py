"""A monotone transform of one hyperparameter that makes its density close to Normal.

The log density of a log scale decays linearly on the left and exponentially on the right. No step
size suits both, and the steep side causes the divergences that remain once the funnel is removed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicHermiteSpline
from scipy.special import exprel, ndtr

from autorep.transforms.kernel import KNOT_SPACING, KNOTS

type LogDensityWithSlope = Callable[[float], tuple[float, float]]

# The density along one axis is narrower than the marginal one, so its logarithm is scaled down.
TEMPERING_FACTOR = 0.5
# These are in units of the tempered log density.
_MAX_TOTAL_DROP = 10.0
_MAX_STEP_CHANGE = 6.0
_MAX_SPLINE_OVERSHOOT = 1.0
# After a change below the first value, the step grows by the second.
_STEP_GROWTH = ((1.0, 2.0), (2.5, 1.3))
_STEP_REDUCTION = 3
_MAX_EVALUATIONS_PER_SIDE = 40
_GRID_POINTS_PER_NODE = 16


@dataclass(frozen=True, eq=False)
class MarginalTransform:
    """``T``, with ``log T'`` linear between the knots and constant outside them."""

    values: np.ndarray
    log_slopes: np.ndarray

    def apply_inverse(self, phi: float) -> float:
        knot = int(np.clip(np.searchsorted(self.values, phi, side="right") - 1, 0, len(KNOTS) - 1))
        rate = 0.0
        if self.values[0] <= phi < self.values[-1]:
            rate = (self.log_slopes[knot + 1] - self.log_slopes[knot]) / KNOT_SPACING
        linear = (phi - self.values[knot]) * np.exp(-self.log_slopes[knot])
        return KNOTS[knot] + (np.log1p(rate * linear) / rate if rate else linear)


class _Node(NamedTuple):
    """A position, with the tempered log density and its slope there."""

    position: float
    value: float
    slope: float


def fit_marginal_transform(
    log_density: LogDensityWithSlope, center: float, step: float
) -> MarginalTransform | None:
    """Return the transform for ``log_density``; None if it is not finite around ``center``."""
    start = _evaluate_node(log_density, center)
    left = _collect_nodes(log_density, start, -step)
    right = _collect_nodes(log_density, start, step)
    if not (np.isfinite(start.value) and left and right):
        return None
    x, y, dy = np.array([*reversed(left), start, *right]).T
    fractional_indices = np.linspace(0, len(x) - 1, _GRID_POINTS_PER_NODE * len(x))
    grid = np.interp(fractional_indices, np.arange(len(x)), x)
    log_densities = np.minimum(CubicHermiteSpline(x, y - y.max(), dy)(grid), _MAX_SPLINE_OVERSHOOT)
    cumulative = _integrate_exponential(log_densities, np.diff(grid))
    quantiles = np.interp(ndtr(KNOTS) * cumulative[-1], cumulative, grid)
    # T'(v) = normal density(v) / density(T(v))
    log_slopes = np.log(cumulative[-1] / np.sqrt(2 * np.pi)) - KNOTS**2 / 2
    log_slopes -= np.interp(quantiles, grid, log_densities)
    values = _integrate_exponential(log_slopes, KNOT_SPACING)
    values += (quantiles - values)[len(KNOTS) // 2]
    is_increasing = np.isfinite(values).all() and (np.diff(values) > 0).all()
    return MarginalTransform(values, log_slopes) if is_increasing else None


def _integrate_exponential(exponents: np.ndarray, widths: np.ndarray | float) -> np.ndarray:
    """Return the cumulative integral of ``exp(f)``, for ``f`` linear between the ``exponents``."""
    increments = widths * np.exp(exponents[:-1]) * exprel(np.diff(exponents))
    return np.concatenate([[0.0], np.cumsum(increments)])


def _evaluate_node(log_density: LogDensityWithSlope, position: float) -> _Node:
    value, slope = log_density(position)
    return _Node(position, TEMPERING_FACTOR * value, TEMPERING_FACTOR * slope)


def _collect_nodes(log_density: LogDensityWithSlope, start: _Node, step: float) -> list[_Node]:
    """Return nodes outward from ``start``, with steps that adapt to the log density's slope."""
    nodes = []
    previous = start
    max_value = start.value
    for _ in range(_MAX_EVALUATIONS_PER_SIDE):
        node = _evaluate_node(log_density, previous.position + step)
        change = abs(node.value - previous.value)
        quadratic_change = abs((node.slope - previous.slope) * step) / 2
        is_resolved = max(change, quadratic_change) < _MAX_STEP_CHANGE
        if not is_resolved or node.position == previous.position:
            step /= _STEP_REDUCTION
            continue
        nodes.append(node)
        previous = node
        max_value = max(max_value, node.value)
        if node.value < max_value - _MAX_TOTAL_DROP:
            break
        step *= next((growth for limit, growth in _STEP_GROWTH if change < limit), 1)
    return nodes
