"""The initial values of a model, as PyMC computes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression
from pymc.pytensorf import find_rng_nodes
from pymc.util import get_untransformed_name, is_transformed_name

from autorep.graph.evaluation import Evaluator
from autorep.graph.model_graph import ModelGraph, lower_xtensors
from autorep.graph.traversal import Tensor
from autorep.options import Initvals


def compute_initial_values(
    graph: ModelGraph, initvals: Initvals, chains: int, rng: np.random.Generator
) -> list[list[np.ndarray]]:
    """Return the unconstrained value of each free variable for each chain, without jitter."""
    if initvals is None or isinstance(initvals, Mapping):
        return _draw_points(graph, initvals or {}, chains, rng)
    if len(initvals) != chains:
        raise ValueError(f"`initvals` has {len(initvals)} entries, but there are {chains} chains.")
    return [_draw_points(graph, chain_initvals or {}, 1, rng)[0] for chain_initvals in initvals]


def _draw_points(
    graph: ModelGraph, initvals: Mapping[Any, Any], point_count: int, rng: np.random.Generator
) -> list[list[np.ndarray]]:
    expressions = _build_initial_expressions(graph, initvals)
    rng_nodes = find_rng_nodes(expressions)
    points: list[list[np.ndarray]] = []
    for _ in range(point_count):
        evaluator = Evaluator(dict(zip(rng_nodes, rng.spawn(len(rng_nodes)), strict=True)))
        point = [np.asarray(evaluator.evaluate(expression)) for expression in expressions]
        for variable, value in zip(graph.free_variables, point, strict=True):
            if value.shape != variable.value_shape:
                raise ValueError(
                    f"The initial value of {variable.name!r} must have the shape {variable.shape}; "
                    f"its unconstrained shape is {value.shape}, expected {variable.value_shape}."
                )
        is_deterministic = points and all(map(np.array_equal, point, points[-1], strict=True))
        if is_deterministic:  # no initial value is drawn from the prior
            return points[:1] * point_count
        points.append(point)
    return points


def _build_initial_expressions(graph: ModelGraph, initvals: Mapping[Any, Any]) -> list[Tensor]:
    model = graph.model
    # The result of `pm.find_MAP` includes Deterministics, which are ignored.
    ignored_keys = {*graph.deterministics, *model.deterministics}
    initvals = {key: value for key, value in initvals.items() if key not in ignored_keys}
    free_names = {variable.name for variable in graph.free_variables}
    for key in initvals:
        name = key if isinstance(key, str) else key.name
        if (get_untransformed_name(name) if is_transformed_name(name) else name) not in free_names:
            raise ValueError(
                f"`initvals` names {name!r}, which is not a free variable of the model."
            )
    expressions = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values | convert_str_to_rv_dict(model, initvals),
        return_transformed=True,
    )
    return lower_xtensors(expressions)
