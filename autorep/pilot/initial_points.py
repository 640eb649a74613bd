"""Initial points with a finite density, or an error that explains why there is none."""

from collections.abc import Sequence

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant

from autorep.compilation.density import CompiledDensity
from autorep.effects.families import match_prior
from autorep.errors import InitializationError
from autorep.graph.evaluation import UNDEFINED_ERRORS, Evaluator
from autorep.graph.model_graph import FreeVariable, ModelGraph
from autorep.graph.traversal import Tensor, traverse_postorder
from autorep.transforms.parameterization import Parameterization, Values

_SHRINKING_JITTER_FACTORS = 0.2 ** np.arange(12)
# As many attempts as nutpie makes, for an initial point that has no density.
_CONSTANT_JITTER_FACTORS = np.ones(500)
# With an uncentered predictor, a jitter of 1 can lower the log density by orders of magnitude.
_MAX_ABSOLUTE_DROP = 1000
_MAX_RELATIVE_DROP = 10


def compute_prior_scales(parameterization: Parameterization, point: np.ndarray) -> np.ndarray:
    """Return each coordinate's prior scale, or 1 if it has none, as a first estimate of scale."""
    evaluator = parameterization.create_evaluator(point)
    scales = np.ones(parameterization.size)
    for block in parameterization.blocks:
        scale = _find_prior_scale(parameterization, block.variable)
        if scale is not None:
            values = np.broadcast_to(evaluator.evaluate(scale), block.variable.value_shape)
            scales[block.index_slice] = values.ravel()
    return np.where(np.isfinite(scales) & (scales > 0), scales, 1.0)


def draw_initial_points(
    density: CompiledDensity, initial_values: Sequence[Values], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return a jittered point with a finite density and gradient for each chain's values."""
    parameterization = density.parameterization
    points = []
    for chain, values in enumerate(initial_values):
        if chain == 0 or values is not initial_values[chain - 1]:
            center = parameterization.compute_point(values)
            widths = np.minimum(compute_prior_scales(parameterization, center), 1)
            center_value = density.compute_log_density(center)[0]
        point = _jitter_point(density, center, center_value, widths, rng)
        if point is None:
            raise InitializationError(_explain_failure(parameterization.graph, values))
        points.append(point)
    return points


def _find_prior_scale(parameterization: Parameterization, variable: FreeVariable) -> Tensor | None:
    effects = parameterization.hierarchy.effects
    if variable in parameterization.latent_field and variable in effects:
        return effects[variable].factor.diagonal
    if variable.transform is not None or variable in parameterization.centerings:
        return None
    prior = match_prior(variable, parameterization.graph.evaluator)
    return None if isinstance(prior, str) else prior.factor.diagonal


def _jitter_point(
    density: CompiledDensity,
    center: np.ndarray,
    center_value: float,
    widths: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray | None:
    min_value = -np.inf
    factors = _CONSTANT_JITTER_FACTORS
    if np.isfinite(center_value):
        min_value = center_value - _MAX_ABSOLUTE_DROP - _MAX_RELATIVE_DROP * abs(center_value)
        factors = np.concatenate([_SHRINKING_JITTER_FACTORS, factors])
    for factor in factors:
        point = center + factor * widths * rng.uniform(-1, 1, len(center))
        value, gradient = density.compute_log_density(point)
        if min_value < value < np.inf and np.isfinite(gradient).all():
            return point
    return None


def _explain_failure(graph: ModelGraph, values: Values) -> str:
    evaluator = graph.create_evaluator(values)
    terms = {each.name: each.log_prior for each in graph.free_variables} | graph.likelihoods
    for name, term in terms.items():
        try:
            log_density = np.asarray(evaluator.evaluate(term))
            cause = ""
        except UNDEFINED_ERRORS as error:  # a parameter check
            log_density = np.array(-np.inf)
            cause = f" ({error})"
        if np.isfinite(log_density).all():
            continue
        if source := _describe_nan_source(term, evaluator):
            return f"The log density of {name!r} is not finite: there is a NaN in {source}."
        index = np.flatnonzero(~np.isfinite(log_density))[0]
        element = f", first at element {index}" if log_density.size > 1 else ""
        return (
            f"The log density of {name!r} is {log_density.flat[index]} at the initial point"
            f"{element}{cause}. Check that its data and parameters lie in its support, or pass "
            "`initvals`."
        )
    return "The log density has no finite gradient at the initial point. Pass other `initvals`."


def _describe_nan_source(term: Tensor, evaluator: Evaluator) -> str | None:
    sources = [
        variable
        for variable in traverse_postorder([term])
        if isinstance(variable, Constant | SharedVariable)
        and _is_array_with_nan(evaluator.evaluate(variable))
    ]
    if not sources:
        return None
    return next((f"the data {each.name!r}" for each in sources if each.name), "a predictor")


def _is_array_with_nan(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind == "f"
        and value.size > 1
        and bool(np.isnan(value).any())
    )
