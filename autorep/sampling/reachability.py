"""Detect a region of the posterior that the transform cannot reach in floating point.

A failed evaluation is harmless if the density is negligible before it, or if the original model
fails there too. Any other failure is a boundary that the transform has added.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from autorep.compilation.density import CompiledDensity
from autorep.compilation.transformed_density import TransformedDensity
from autorep.errors import UnreachableRegionError
from autorep.transforms.conditional import IdentityTransform
from autorep.transforms.parameterization import build_parameterization

_NEGLIGIBLE_LOG_DENSITY_DROP = 9.0
_BISECTION_COUNT = 12
_EXTRAPOLATION_INTERVALS = 4


class FailedStep(NamedTuple):
    """Two positions in the sampler's coordinates: a typical one, and one without a density."""

    origin: np.ndarray
    failure: np.ndarray


def check_reachability(target: TransformedDensity, failed_steps: Iterable[FailedStep]) -> None:
    """Raise `UnreachableRegionError` if any step crosses a boundary that the model lacks."""
    parameterization = target.parameterization
    if isinstance(target.transform, IdentityTransform) and not parameterization.centerings:
        return

    @cache
    def compile_original() -> CompiledDensity:
        original = build_parameterization(
            parameterization.hierarchy, discrete_values=parameterization.discrete_values
        )
        return CompiledDensity(original, target.density.cost)

    def compute_original_point(position: np.ndarray) -> np.ndarray:
        values = parameterization.compute_values(target.apply_forward(position))
        return compile_original().parameterization.compute_point(values)

    for failed_step in failed_steps:
        step, index = _isolate_coordinate(target, failed_step)
        positions = _locate_boundary(target, step)
        if positions is None:
            continue
        inner_point, boundary_point = map(compute_original_point, positions)
        value, gradient = compile_original().compute_log_density(2 * boundary_point - inner_point)
        if np.isfinite(value) and np.isfinite(gradient).all():
            raise UnreachableRegionError(
                "its transform fails or loses precision where the model's own density is finite, "
                f"near {_describe_position(target, positions[1], index)}"
            )


def _isolate_coordinate(target: TransformedDensity, step: FailedStep) -> tuple[FailedStep, int]:
    """Find the coordinate that causes the failure, and move only that one if it suffices.

    In high dimensions the other coordinates would dominate the density along the step.
    """
    low = 0
    high = len(step.origin)
    while high - low > 1:
        middle = (low + high) // 2
        if target.is_finite_at(np.concatenate([step.failure[:middle], step.origin[middle:]])):
            low = middle
        else:
            high = middle
    isolated = step.origin.copy()
    isolated[low] = step.failure[low]
    return (step if target.is_finite_at(isolated) else FailedStep(step.origin, isolated)), low


def _locate_boundary(
    target: TransformedDensity, step: FailedStep
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return positions shortly before and at the boundary; None if its density is negligible."""
    minimum = target.compute_log_density(step.origin)[0] - _NEGLIGIBLE_LOG_DENSITY_DROP
    direction = step.failure - step.origin
    if not np.isfinite(minimum + direction.sum()):
        return None
    inside = 0.0
    outside = 1.0
    for _ in range(_BISECTION_COUNT):
        middle = (inside + outside) / 2
        value = target.compute_log_density(step.origin + middle * direction)[0]
        if not np.isfinite(value):
            outside = middle
        elif value < minimum:
            return None
        else:
            inside = middle
    inner_fraction = inside - _EXTRAPOLATION_INTERVALS * (outside - inside)
    inner_position = step.origin + inner_fraction * direction
    if inner_fraction >= 0 and target.is_finite_at(inner_position):
        return inner_position, step.origin + inside * direction
    return None


def _describe_position(target: TransformedDensity, position: np.ndarray, index: int) -> str:
    """Return ``name=value`` for the variable that holds the sampler's coordinate ``index``."""
    parameterization = target.parameterization
    field_start = parameterization.hyperparameter_count
    if index >= field_start:
        index = field_start + target.transform.layout.order[index - field_start]
    block = next(block for block in parameterization.blocks if index < block.index_slice.stop)
    evaluator = parameterization.create_evaluator(target.apply_forward(position))
    values = np.ravel(evaluator.evaluate(block.variable.symbol))
    return f"{block.variable.name}={values[min(index - block.start, len(values) - 1)]:.3g}"
