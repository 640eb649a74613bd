"""A parameterization or a transformed density as a plain ``pm.Model``."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from autorep.compilation.transformed_density import ConditionalDensity
from autorep.compilation.workspace import KernelAddressTable
from autorep.graph.model_builder import find_unused_name, rebuild_model
from autorep.graph.traversal import Tensor
from autorep.transforms.parameterization import Parameterization, Values, select_discrete_values


class ExportedModel(NamedTuple):
    model: pm.Model
    # From the values of the original model's variables to this model's `initvals`.
    convert_values: Callable[[Values], dict[str, np.ndarray]]


def export_parameterization(
    parameterization: Parameterization, initial_values: Values, jacobian_name: str | None
) -> ExportedModel:
    """Give each effect with a centering a Flat variable, and a Potential for its prior.

    With ``jacobian_name``, the model has its log Jacobian as a Deterministic of that name.
    """
    graph = parameterization.graph
    flat_variables = {
        block: _create_flat(graph.model, f"{block.variable.name}_eta", block.variable.value_shape)
        for block in parameterization.blocks
        if block.variable in parameterization.centerings
    }

    def convert_values(values: Values) -> dict[str, np.ndarray]:
        point = parameterization.compute_point(values)
        evaluator = graph.create_evaluator(values)
        unchanged = {
            variable.name: evaluator.evaluate(variable.symbol)
            for variable in graph.free_variables
            if variable not in parameterization.centerings
        }
        return unchanged | {
            flat.name: block.extract_coordinate(point) for block, flat in flat_variables.items()
        }

    # pm.do and similar functions reject a model with an initial value, so the default 0 is not set.
    initvals = convert_values(initial_values)
    new_variables = {
        flat: initvals[flat.name] if initvals[flat.name].any() else None
        for flat in flat_variables.values()
    }
    coordinates = {
        block.coordinate: flat.astype("float64") for block, flat in flat_variables.items()
    }
    model = rebuild_model(
        graph,
        parameterization.centerings,
        parameterization.substitutions | coordinates,
        new_variables,
        pt.add(pt.zeros(()), *(block.log_prior for block in flat_variables)),
        {jacobian_name: parameterization.log_jacobian} if jacobian_name else {},
    )
    return ExportedModel(model, convert_values)


def export_conditional_density(
    target: ConditionalDensity, jacobian_name: str | None
) -> ExportedModel:
    """Compute all continuous variables from one Flat vector, which is near standard Normal.

    With ``jacobian_name``, the model has its log Jacobian as a Deterministic of that name.
    """
    from autorep.compilation.transform_op import TransformOp  # loads PyTensor's Numba backend

    parameterization = target.parameterization
    graph = parameterization.graph
    position = _create_flat(graph.model, "autorep_coordinates", (parameterization.size,))
    table = KernelAddressTable(
        target.arrays, target.transform.layout, target.density.prior_function
    )
    output = TransformOp(table)(position)
    log_jacobian = output[-1]
    coordinates = {
        block.coordinate: block.extract_coordinate(output) for block in parameterization.blocks
    }

    def convert_values(values: Values) -> dict[str, np.ndarray]:
        discrete_values = select_discrete_values(graph, values)
        initvals = {variable.name: value for variable, value in discrete_values.items()}
        initvals[position.name] = target.apply_inverse(parameterization.compute_point(values))
        return initvals

    model = rebuild_model(
        graph,
        parameterization.blocks_by_variable,
        parameterization.substitutions | coordinates,
        {position: None},
        pt.add(log_jacobian, *(block.log_prior for block in parameterization.blocks)),
        {jacobian_name: log_jacobian + parameterization.log_jacobian} if jacobian_name else {},
    )
    return ExportedModel(model, convert_values)


def _create_flat(model: pm.Model, name: str, shape: tuple[int, ...]) -> Tensor:
    variable = pm.Flat.dist(shape=shape)
    variable.name = find_unused_name(model, name)
    return variable
