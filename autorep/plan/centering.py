"""The centering weight of each group, from its measure and the user's overrides."""

from dataclasses import replace

import numpy as np

from autorep.options import Measure, Method
from autorep.plan.effect_plan import EffectPlan

ADAPTIVE_METHODS = ("conditional", "partial", "threshold")  # their weights depend on a measure
_CONSTANT_WEIGHTS = {"centered": 1.0, "noncentered": 0.0, "original": np.nan}


def compute_centering_weight(measure_values: np.ndarray, midpoint: float = 1.0) -> np.ndarray:
    """Return ``I / (I + midpoint)``. For informativeness, it is the data's share of precision."""
    return measure_values / (measure_values + midpoint)


def apply_overrides(weights: np.ndarray, overrides: np.ndarray | float) -> np.ndarray:
    """Replace the weights where ``overrides`` is not NaN."""
    return np.where(np.isnan(overrides), weights, overrides)


def assign_centering(
    effect_plan: EffectPlan, method: Method, measure: Measure, threshold: float
) -> EffectPlan:
    values = effect_plan.count if measure == "counts" else effect_plan.informativeness
    if method not in ADAPTIVE_METHODS:
        weights = np.full(values.shape, _CONSTANT_WEIGHTS[method])
    elif measure == "counts" and np.isnan(values).any():
        raise ValueError(
            "measure='counts' cannot be used: the observations of each group of "
            f"{effect_plan.variable!r} cannot be counted, because it passes through an operation "
            "that mixes groups. Use measure='curvature'."
        )
    elif method == "threshold":
        weights = values > threshold
    else:
        weights = compute_centering_weight(values, threshold if measure == "counts" else 1.0)
    return replace(effect_plan, centering=apply_overrides(weights, effect_plan.pinned))
