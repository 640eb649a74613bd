"""Flat unconstrained coordinates for a model's continuous variables, with their log density.

Three kinds of vector describe one state of a model:

- *values*: each free variable, on PyMC's unconstrained scale;
- a *point*: the flat coordinates of a `Parameterization`, the hyperparameters first and then the
  latent field;
- a *position*: the sampler's coordinates, which the kernel transforms to a point.

In a point, an effect in the latent field is its deviation ``u``, an effect with a `Centering` is
its ``eta``, and any other variable keeps its unconstrained value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.sparse as sp

from autorep.effects.detection import Effect, Hierarchy
from autorep.effects.scale_factors import (
    LINEAR_COLUMN,
    BroadcastGrid,
    DiagonalFactor,
    PrecisionEntries,
    ScaleFactor,
    is_diagonal,
)
from autorep.graph.evaluation import Evaluator
from autorep.graph.model_graph import FreeVariable, ModelGraph
from autorep.graph.traversal import Tensor, substitute_variables
from autorep.transforms.blocks import (
    Block,
    build_deviation,
    build_deviation_block,
    build_elementwise_block,
    build_identity_block,
    build_lkj_block,
)
from autorep.transforms.centering import Centering
from autorep.transforms.latent_field import needs_offset

type Values = Sequence[np.ndarray]  # in the order of `ModelGraph.free_variables`


@dataclass(frozen=True, eq=False)
class Parameterization:
    hierarchy: Hierarchy
    blocks: tuple[Block, ...]
    latent_field: set[FreeVariable]
    centerings: Mapping[FreeVariable, Centering]
    discrete_values: Mapping[FreeVariable, np.ndarray]  # held constant
    substitutions: dict[Tensor, Tensor]  # each variable, in terms of coordinates and its parents
    offsets: dict[FreeVariable, Tensor]  # the means that depend on the hyperparameters
    # For heavy-tailed effects: the deviation that the data impose on each group, at any scale.
    outlier_distances: Mapping[FreeVariable, np.ndarray]

    @property
    def graph(self) -> ModelGraph:
        return self.hierarchy.graph

    @property
    def size(self) -> int:
        return self.blocks[-1].index_slice.stop if self.blocks else 0

    @cached_property
    def field_size(self) -> int:
        return sum(variable.size for variable in self.latent_field)

    @property
    def hyperparameter_count(self) -> int:
        return self.size - self.field_size

    @property
    def hyperparameter_blocks(self) -> list[Block]:
        return [block for block in self.blocks if block.variable not in self.latent_field]

    @property
    def field_effects(self) -> list[Effect]:
        effects = self.hierarchy.effects.values()
        return [effect for effect in effects if effect.variable in self.latent_field]

    @cached_property
    def blocks_by_variable(self) -> dict[FreeVariable, Block]:
        return {block.variable: block for block in self.blocks}

    @property
    def log_jacobian(self) -> Tensor:
        return pt.add(pt.zeros(()), *(block.log_jacobian for block in self.blocks))

    def get_field_slice(self, variable: FreeVariable) -> slice:
        """Return the variable's indices, counted from the start of the latent field."""
        start = self.blocks_by_variable[variable].start - self.hyperparameter_count
        return slice(start, start + variable.size)

    def substitute_coordinates(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """Return expressions of the model's variables in terms of the coordinates alone."""
        return substitute_variables(expressions, self.substitutions)

    def build_deviation(self, variable: FreeVariable) -> Tensor:
        """Return the ``u`` of an effect."""
        effect = self.hierarchy.effects[variable]
        if variable not in self.latent_field:
            return build_deviation(effect, variable.value)
        return effect.basis.to_deviations(self.blocks_by_variable[variable].coordinate)

    def create_evaluator(self, point: np.ndarray | None = None) -> Evaluator:
        """Return an evaluator at ``point``, or at the origin, which suffices for shapes."""
        point = np.zeros(self.size) if point is None else point
        coordinates = {block.coordinate: block.extract_coordinate(point) for block in self.blocks}
        return Evaluator(coordinates, self.substitutions, self.graph.evaluator.shapes)

    def compute_values(self, point: np.ndarray) -> Values:
        evaluator = self.create_evaluator(point)
        return [evaluator.evaluate(variable.value) for variable in self.graph.free_variables]

    def compute_point(self, values: Values) -> np.ndarray:
        """The inverse of `compute_values`."""
        evaluator = self.graph.create_evaluator(values)
        evaluator.definitions |= {block.coordinate: block.inverse for block in self.blocks}
        coordinates = [np.ravel(evaluator.evaluate(block.coordinate)) for block in self.blocks]
        return np.concatenate([np.zeros(0), *coordinates])

    @cached_property
    def prior_precision(self) -> list[PrecisionEntries]:
        """The Normal approximation to the priors of the effects in the latent field.

        Rows and columns index the latent field, and sources the flattened `prior_outputs`.
        """
        evaluator = self.create_evaluator()
        parts = []
        for effect in self.field_effects:
            grid = BroadcastGrid(effect.variable.value_shape, evaluator)
            factor = self._build_normal_factor(effect)
            start = self.get_field_slice(effect.variable).start
            for part in factor.build_precision(effect.prior.information, grid):
                column = np.where(part.column == LINEAR_COLUMN, LINEAR_COLUMN, part.column + start)
                parts.append(part._replace(row=part.row + start, column=column))
        starts = _compute_flat_starts([part.values for part in parts], evaluator)
        return [
            part._replace(source=part.source + start)
            for part, start in zip(parts, starts[:-1], strict=True)
        ]

    @property
    def prior_outputs(self) -> list[Tensor]:
        """The kernel's ``q``: the values of the prior precision, then the offsets."""
        return [*(part.values for part in self.prior_precision), *self.offsets.values()]

    @cached_property
    def offset_matrix(self) -> sp.csr_array | None:
        """Selects each field coordinate's offset from the flattened `prior_outputs`."""
        if not self.offsets:
            return None
        evaluator = self.create_evaluator()
        output_starts = _compute_flat_starts(self.prior_outputs, evaluator)
        *starts, output_size = output_starts[len(self.prior_precision) :]
        indices = np.arange(self.field_size)
        rows = np.concatenate([indices[self.get_field_slice(each)] for each in self.offsets])
        sources = []
        for start, (variable, offset) in zip(starts, self.offsets.items(), strict=True):
            grid = BroadcastGrid(variable.value_shape, evaluator)
            sources.append(start + grid.get_source_indices(offset).ravel())
        entries = (np.ones(len(rows)), (rows, np.concatenate(sources)))
        return sp.csr_array(entries, shape=(self.field_size, output_size))

    def _build_normal_factor(self, effect: Effect) -> ScaleFactor:
        """Return the scale factor of the Normal approximation to the effect's prior.

        An outlier's variance is increased by ``distance**2 / (nu + 3)``, since the gradient of a
        heavy-tailed prior decays with the distance, and that of a Normal grows.
        """
        if effect.variable not in self.outlier_distances:
            return effect.factor
        assert effect.prior.degrees_of_freedom is not None
        distance = pytensor.shared(self.outlier_distances[effect.variable])
        extra_variance = distance**2 / (effect.prior.degrees_of_freedom + 3)
        return DiagonalFactor(pt.sqrt(effect.factor.diagonal**2 + extra_variance))


def build_parameterization(
    hierarchy: Hierarchy,
    *,
    latent_field: set[FreeVariable] | None = None,
    centerings: Mapping[FreeVariable, Centering] | None = None,
    discrete_values: Mapping[FreeVariable, np.ndarray] | None = None,
    use_lkj_coordinates: bool = False,
) -> Parameterization:
    """Build the coordinates of a model. By default they are PyMC's own."""
    graph = hierarchy.graph
    latent_field = latent_field or set()
    centerings = centerings or {}
    discrete_values = discrete_values or {}

    def build_block(variable: FreeVariable, start: int) -> Block:
        effect = hierarchy.effects.get(variable)
        if effect and variable in latent_field:
            return build_deviation_block(effect, start, graph)
        if effect and variable in centerings:
            return build_elementwise_block(effect, centerings[variable], start, graph)
        is_lkj = variable.transform == "cholesky-cov-packed" and variable.value.ndim == 1
        if use_lkj_coordinates and is_lkj:
            return build_lkj_block(variable, start)
        return build_identity_block(variable, start)

    continuous = [variable for variable in graph.free_variables if not variable.is_discrete]
    ordered = sorted(continuous, key=lambda variable: variable in latent_field)
    starts = accumulate((variable.size for variable in ordered), initial=0)
    blocks = tuple(map(build_block, ordered, starts, strict=False))
    parameterization = Parameterization(
        hierarchy=hierarchy,
        blocks=blocks,
        latent_field=latent_field,
        centerings=centerings,
        discrete_values=discrete_values,
        substitutions=_collect_substitutions(blocks, discrete_values),
        offsets={},
        outlier_distances={
            variable: np.zeros(variable.shape)
            for variable, effect in hierarchy.effects.items()
            if variable in latent_field
            if effect.prior.degrees_of_freedom is not None and is_diagonal(effect.factor)
        },
    )
    return replace(parameterization, offsets=_build_offsets(parameterization))


def select_discrete_values(graph: ModelGraph, values: Values) -> dict[FreeVariable, np.ndarray]:
    pairs = zip(graph.free_variables, values, strict=True)
    return {variable: value for variable, value in pairs if variable.is_discrete}


def _collect_substitutions(
    blocks: Sequence[Block], discrete_values: Mapping[FreeVariable, np.ndarray]
) -> dict[Tensor, Tensor]:
    substitutions = {block.variable.symbol: block.variable.constrain for block in blocks}
    for variable, value in discrete_values.items():
        substitutions[variable.value] = pytensor.shared(value, shape=variable.value.type.shape)
        substitutions[variable.symbol] = variable.value
    for block in blocks:
        for symbol, expression in block.substitutions.items():
            substitutions[symbol] = symbol.type.filter_variable(expression.astype(symbol.dtype))
    return substitutions


def _compute_flat_starts(expressions: Sequence[Tensor], evaluator: Evaluator) -> list[int]:
    """Return the start of each expression in their flat concatenation, and then the total size."""
    sizes = (math.prod(evaluator.infer_shape(expression)) for expression in expressions)
    return list(accumulate(sizes, initial=0))


def _build_offsets(parameterization: Parameterization) -> dict[FreeVariable, Tensor]:
    """Return each mean that depends on the hyperparameters, with the field's effects at 0.

    The quadratic approximation is fitted in ``u + offset``, so it stays valid when a mean moves.
    The coordinate itself is ``u``: subtracting an offset from it would cancel at tiny scales.
    """
    means = {
        effect.variable: effect.mean
        for effect in parameterization.field_effects
        if not effect.basis.summed_axis_count
        and needs_offset(effect, parameterization.hierarchy, parameterization.latent_field)
    }
    if not means:
        return {}
    substitutions = dict(parameterization.substitutions)
    for block in parameterization.blocks:
        if block.variable in parameterization.latent_field:
            deviation = pt.zeros(block.variable.value_shape) - means.get(block.variable, 0)
            substitutions[block.coordinate] = block.coordinate.type.filter_variable(deviation)
    evaluator = parameterization.create_evaluator()
    offsets = substitute_variables(list(means.values()), substitutions)
    return {
        variable: offset
        for variable, offset in zip(means, offsets, strict=True)
        if np.isfinite(evaluator.evaluate(offset)).all()
    }
