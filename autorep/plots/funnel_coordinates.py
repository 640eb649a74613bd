"""A trace's effects and scales, in the model's coordinates and in the sampler's."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from autorep.api.planning import detect_hierarchy, reuse_plan_deterministically
from autorep.compilation.compiler import CompiledFunction
from autorep.compilation.transformed_density import ConditionalDensity
from autorep.diagnostics.draws import get_draws_array
from autorep.effects.detection import Effect
from autorep.graph.traversal import Tensor, substitute_variables
from autorep.options import resolve_model
from autorep.plan import Plan
from autorep.plan.alignment import create_effect_plan
from autorep.sampling.trace import find_changed_data
from autorep.transforms.blocks import build_full_deviation, pad_dropped_groups
from autorep.transforms.parameterization import Parameterization, build_parameterization


def compute_funnel_coordinates(idata: xr.DataTree, model: Any) -> dict[str, xr.Dataset]:
    """Return ``effect``, ``log_scale``, ``sampled`` and ``sampled_log_scale`` for each effect.

    The sampler's coordinates are not stored, so they are recomputed from the trace's plan.
    """
    if changed_names := find_changed_data(idata, resolve_model(model)):
        raise ValueError(
            f"The model's data {changed_names} differ from the trace's. "
            "Restore them with pm.set_data."
        )
    parameterization, target = _rebuild_coordinates(idata, model)
    effects = list(parameterization.hierarchy.effects.values())
    expressions = [block.inverse for block in parameterization.blocks]
    for effect in effects:
        expressions += _build_value_and_log_scale(effect)
    results = _evaluate_at_draws(expressions, parameterization, idata["posterior"].to_dataset())
    block_count = len(parameterization.blocks)
    positions = np.concatenate(results[:block_count], axis=-1)
    if target is not None:
        positions = _compute_positions(target, positions)

    datasets = {}
    effect_results = batched(results[block_count:], 2, strict=True)
    for effect, (values, log_scales) in zip(effects, effect_results, strict=True):
        label_order = effect.element_indices.ravel()
        columns = {
            "effect": values[..., label_order],
            "log_scale": log_scales[..., label_order],
            "sampled": _select_effect(positions, effect, parameterization)[..., label_order],
            "sampled_log_scale": log_scales[..., label_order],
        }
        if target is not None and (index := _find_scale_index(effect, parameterization)):
            columns["sampled_log_scale"] = np.broadcast_to(positions[..., index], values.shape)
        groups = np.fromiter(create_effect_plan(effect, parameterization.hierarchy).groups, object)
        datasets[effect.name] = xr.Dataset(
            {name: (("chain", "draw", "group"), column) for name, column in columns.items()},
            {"group": groups},
        )
    return datasets


def _rebuild_coordinates(
    idata: xr.DataTree, model: Any
) -> tuple[Parameterization, ConditionalDensity | None]:
    if "autorep" not in idata.children:
        return build_parameterization(detect_hierarchy(resolve_model(model))), None
    result = reuse_plan_deterministically(model, Plan.from_idata(idata))
    return result.build_parameterization(), result.conditional_density


def _build_value_and_log_scale(effect: Effect) -> tuple[Tensor, Tensor]:
    value = effect.mean + build_full_deviation(effect)
    return value, pt.broadcast_to(pt.log(effect.factor.diagonal), value.shape)


def _compute_positions(target: ConditionalDensity, points: np.ndarray) -> np.ndarray:
    """Return the sampler's positions, with the field in the order of the points."""
    positions = np.apply_along_axis(target.apply_inverse, -1, points)
    field = positions[..., target.parameterization.hyperparameter_count :]
    field[:] = field[..., target.transform.layout.position]
    return positions


def _select_effect(
    positions: np.ndarray, effect: Effect, parameterization: Parameterization
) -> np.ndarray:
    """Return the effect's coordinates, by chain, draw and element of its free variable."""
    variable = effect.variable
    sample_shape = positions.shape[:2]
    coordinates = positions[..., parameterization.blocks_by_variable[variable].index_slice]
    padded = pad_dropped_groups(coordinates.reshape(*sample_shape, *variable.value_shape), variable)
    return padded.reshape(*sample_shape, -1)


def _find_scale_index(effect: Effect, parameterization: Parameterization) -> slice | None:
    """Return the index of the one coordinate that sets the effect's scale, if there is one."""
    blocks = parameterization.blocks_by_variable
    parents = parameterization.graph.find_parents(effect.factor.diagonal) & blocks.keys()
    if len(parents) != 1:
        return None
    (parent,) = parents
    return blocks[parent].index_slice if parent.size == 1 else None


def _evaluate_at_draws(
    expressions: Sequence[Tensor], parameterization: Parameterization, posterior: xr.Dataset
) -> list[np.ndarray]:
    """Return each expression at each draw, by chain, draw and element."""
    graph = parameterization.graph
    variables = graph.free_variables
    if missing_names := [each.name for each in variables if each.name not in posterior]:
        raise ValueError(f"`idata` lacks the free variables {missing_names}.")
    inputs = [pt.tensor(dtype="float64", shape=each.symbol.type.shape) for each in variables]
    substitutions = {block.coordinate: block.inverse for block in parameterization.blocks}
    for variable, symbol in zip(variables, inputs, strict=True):
        substitutions[variable.symbol] = symbol.astype(variable.symbol.dtype)
        substitutions[variable.value] = variable.unconstrain
    draws = [get_draws_array(posterior[each.name]) for each in variables]
    evaluator = graph.create_evaluator(np.zeros(each.value_shape) for each in variables)
    evaluator.values |= {symbol: values[0, 0] for symbol, values in zip(inputs, draws, strict=True)}
    function = CompiledFunction(inputs, substitute_variables(expressions, substitutions), evaluator)
    flat_draws = np.concatenate([each.reshape(*each.shape[:2], -1) for each in draws], axis=-1)
    ends = np.cumsum([math.prod(shape) for shape in function.output_shapes])
    return np.split(np.apply_along_axis(function, -1, flat_draws), ends[:-1], axis=-1)
