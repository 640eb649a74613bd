"""Split the free variables into the latent field and the hyperparameters."""

import math
from collections.abc import Collection

import numpy as np

from autorep.effects.algebra import is_defined_everywhere
from autorep.effects.detection import Effect, Hierarchy
from autorep.effects.families import get_noise_scale
from autorep.effects.scale_factors import CholeskyFactor, ComposedFactor, ScaleFactor
from autorep.graph.evaluation import UNDEFINED_ERRORS
from autorep.graph.model_graph import FreeVariable, ModelGraph
from autorep.graph.traversal import get_op, traverse_postorder

# A dense prior precision of this size costs about as much as a small model's whole gradient.
_MAX_DENSE_SIZE = 120
_MAX_NOISE_LEVEL_COUNT = 6
_LOCATION_TRANSFORMS = (None, "ordered", "zerosum")


def choose_latent_field(
    hierarchy: Hierarchy, excluded: Collection[FreeVariable] = ()
) -> set[FreeVariable]:
    """Return the effects and location-like variables on which no effect's scale depends."""
    effects = hierarchy.effects
    link_scale_means = hierarchy.graph.find_parents(
        *(effect.mean for effect in effects.values() if not effect.prior.is_additive)
    )
    ineligible = hierarchy.find_scale_ancestors() | find_noise_scales(hierarchy) | set(excluded)

    def is_eligible(variable: FreeVariable) -> bool:
        if variable in ineligible or variable.is_discrete or variable.size == 0:
            return False
        if variable in effects:
            return not _is_large_and_dense(effects[variable].factor, variable.shape)
        return variable.transform in _LOCATION_TRANSFORMS or variable in link_scale_means

    return set(filter(is_eligible, hierarchy.graph.free_variables))


def find_noise_scales(hierarchy: Hierarchy) -> set[FreeVariable]:
    """Return the variables that only set a likelihood's few noise scales, such as ``log_sigma``."""
    graph = hierarchy.graph
    variables = set()
    for name, distribution in graph.observed.items():
        if find_noise_levels(graph, name) is not None:
            scale = get_noise_scale(distribution)
            other_inputs = [each for each in distribution.owner.inputs if each is not scale]
            variables |= graph.find_parents(scale) - graph.find_parents(*other_inputs)
    return variables - set(hierarchy.effects)


def find_noise_levels(graph: ModelGraph, name: str) -> np.ndarray | None:
    """Return the index of each observation's noise scale.

    None if the scale is constant, or has more than ``_MAX_NOISE_LEVEL_COUNT`` distinct values.
    """
    distribution = graph.observed[name]
    scale = get_noise_scale(distribution)
    if scale is None or not graph.find_parents(scale):
        return None
    if math.prod(graph.evaluator.infer_shape(scale)) == 1:
        return np.zeros((), int)
    if getattr(get_op(distribution), "ndim_supp", None) != 0:
        return None
    rng = np.random.default_rng(0)  # at an arbitrary point, only the same scale has the same value
    try:
        values = graph.create_evaluator(
            rng.uniform(0.1, 0.6, variable.value_shape) for variable in graph.free_variables
        ).evaluate(scale)
    except UNDEFINED_ERRORS:
        return None
    distinct_values, levels = np.unique(values, return_inverse=True)
    return levels if len(distinct_values) <= _MAX_NOISE_LEVEL_COUNT else None


def needs_offset(effect: Effect, hierarchy: Hierarchy, latent_field: set[FreeVariable]) -> bool:
    """Whether the effect's mean depends on a hyperparameter, and is defined with the field at 0.

    An offset that is NaN for some hyperparameters would make those unreachable.
    """
    graph = hierarchy.graph
    field_effects = {
        variable: each for variable, each in hierarchy.effects.items() if variable in latent_field
    }

    def find_mean_parents(variable: FreeVariable) -> list[FreeVariable]:
        if variable not in field_effects:
            return []
        return list(graph.find_parents(field_effects[variable].mean))

    ancestors = set(traverse_postorder(graph.find_parents(effect.mean), find_mean_parents))
    involved = [effect, *(each for key, each in field_effects.items() if key in ancestors)]
    raw_mean_parents = graph.find_parents(
        *(each.scaled_raw_mean for each in involved if each.scaled_raw_mean is not None)
    )
    canceled = find_canceled_scales(hierarchy, ancestors & latent_field)
    hyperparameters = ((ancestors - canceled) | raw_mean_parents) - latent_field
    return bool(hyperparameters) and all(
        is_defined_everywhere(each.mean, latent_field, graph) for each in involved
    )


def find_canceled_scales(
    hierarchy: Hierarchy, latent_field: set[FreeVariable]
) -> set[FreeVariable]:
    """Return the scales that the model multiplies by and the field's coordinates divide by."""
    return hierarchy.graph.find_parents(
        *(
            parameter
            for variable, effect in hierarchy.effects.items()
            if variable in latent_field and effect.manual_scale is not None
            for parameter in effect.manual_scale.parameters
        )
    )


def _is_large_and_dense(factor: ScaleFactor, shape: tuple[int, ...]) -> bool:
    if isinstance(factor, ComposedFactor):
        return _is_large_and_dense(factor.outer, shape) or _is_large_and_dense(factor.inner, shape)
    return isinstance(factor, CholeskyFactor) and shape[factor.axis] > _MAX_DENSE_SIZE
