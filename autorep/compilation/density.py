"""The log density of a parameterization, compiled once for the pilot and the final run."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from autorep.compilation.compiler import CompiledFunction
from autorep.cost import CostTracker
from autorep.effects.families import get_noise_scale
from autorep.graph.model_graph import FreeVariable
from autorep.graph.traversal import Tensor
from autorep.transforms.kernel import compile_kernel
from autorep.transforms.latent_field import (
    find_canceled_scales,
    find_noise_levels,
    find_noise_scales,
)
from autorep.transforms.parameterization import Parameterization

FIRST_SCALED_TERM = 2
_MAX_FIELD_TERM_COUNT = 8  # any further groups are merged into one more term


class CompiledDensity:
    """The log density as a few terms, which a mask selects so that each can get its own Hessian.

    Term 0 holds the priors of the effects in the latent field, and whatever does not involve the
    field. The Hessian of term 1 does not depend on the hyperparameters. That of each later term
    depends on a different set of them.
    """

    def __init__(self, parameterization: Parameterization, cost: CostTracker) -> None:
        self.parameterization = parameterization
        self.cost = cost
        groups = _group_terms(parameterization)
        self.term_count = len(groups)
        self.field_terms = [term for term, group in enumerate(groups) if term and group]
        terms = [pt.add(pt.zeros(()), *group) for group in groups]
        self.density_function = self.compile_expressions(terms, differentiate=True)
        self.prior_function = self._compile_prior()

    def with_outlier_distances(
        self, distances: Mapping[FreeVariable, np.ndarray]
    ) -> CompiledDensity:
        """Return the same density, with another Normal approximation to heavy-tailed priors."""
        density = copy.copy(self)
        density.parameterization = replace(self.parameterization, outlier_distances=distances)
        density.prior_function = density._compile_prior()
        return density

    def compile_expressions(
        self,
        expressions: list[Tensor],
        inputs: list[Tensor] | None = None,
        *,
        differentiate: bool = False,
    ) -> CompiledFunction:
        """Compile expressions of the model's variables as a function of the point or ``inputs``."""
        parameterization = self.parameterization
        outputs = parameterization.substitute_coordinates(expressions)
        with self.cost.time_stage("compile"):
            compile_kernel()  # or its first use would count as pilot or sampling time
            return CompiledFunction(
                [each.coordinate for each in parameterization.blocks] if inputs is None else inputs,
                outputs,
                parameterization.create_evaluator(),
                differentiate=differentiate,
                check_bounds=parameterization.graph.model.check_bounds,
            )

    def compute_log_density(
        self, point: np.ndarray, term_mask: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the sum of all terms, or of those in ``term_mask``, and its gradient."""
        mask = np.ones(self.term_count, bool) if term_mask is None else term_mask
        self.cost.gradient_count += 1
        result = self.density_function(np.concatenate([point, mask]))
        return float(result[: self.term_count][mask].sum()), result[self.term_count :]

    def compute_offsets(self, point: np.ndarray) -> np.ndarray:
        """Return each coordinate's offset at the point's hyperparameters; 0 where it has none."""
        matrix = self.parameterization.offset_matrix
        if matrix is None or self.prior_function is None:
            return np.zeros(len(point))
        phi = point[: self.parameterization.hyperparameter_count]
        output_size = matrix.shape[1]
        outputs = self.prior_function(np.pad(phi, (0, output_size)))[:output_size]
        return np.pad(matrix @ outputs, (len(phi), 0))

    def compute_offset_adjoint(self, point: np.ndarray, adjoint: np.ndarray) -> np.ndarray:
        """Return the adjoint of the hyperparameters, given that of the field's offsets."""
        matrix = self.parameterization.offset_matrix
        phi = point[: self.parameterization.hyperparameter_count]
        if matrix is None or self.prior_function is None:
            return np.zeros(len(phi))
        return self.prior_function(np.concatenate([phi, adjoint @ matrix]))[matrix.shape[1] :]

    def compute_median(self, points: np.ndarray) -> np.ndarray:
        """Return the point at the median of ``points + offsets``, which a mean does not shift."""
        median = np.median([point + self.compute_offsets(point) for point in points], axis=0)
        return median - self.compute_offsets(median)

    def _compile_prior(self) -> CompiledFunction | None:
        outputs = self.parameterization.prior_outputs
        inputs = [block.coordinate for block in self.parameterization.hyperparameter_blocks]
        return self.compile_expressions(outputs, inputs, differentiate=True) if outputs else None


def _group_terms(parameterization: Parameterization) -> list[list[Tensor]]:
    """Return the summands of each term of a `CompiledDensity`."""
    hierarchy = parameterization.hierarchy
    graph = parameterization.graph
    latent_field = parameterization.latent_field
    noise_levels = {
        summand: level
        for name in graph.likelihoods
        for summand, level in _split_by_noise_level(parameterization, name)
    }
    summands = [*noise_levels, *(each.log_prior.sum() for each in parameterization.discrete_values)]
    if not latent_field:
        return [[*(block.log_prior for block in parameterization.blocks), *summands], []]

    base_group: list[Tensor] = []
    for block in parameterization.blocks:
        (base_group if block.variable in hierarchy.effects else summands).append(block.log_prior)
    canceled_scales = find_canceled_scales(hierarchy, latent_field) - find_noise_scales(hierarchy)
    ignored_parents = latent_field | canceled_scales | set(parameterization.discrete_values)
    groups_by_key: dict[tuple[frozenset[FreeVariable], int], list[Tensor]] = {(frozenset(), 0): []}
    for summand in summands:
        parents = graph.find_parents(summand)
        if latent_field.isdisjoint(parents):
            base_group.append(summand)
        else:
            key = (frozenset(parents - ignored_parents), noise_levels.get(summand, 0))
            groups_by_key.setdefault(key, []).append(summand)
    groups = list(groups_by_key.values())
    merged = [summand for group in groups[_MAX_FIELD_TERM_COUNT:] for summand in group]
    return [base_group, *groups[:_MAX_FIELD_TERM_COUNT], *([merged] if merged else [])]


def _split_by_noise_level(
    parameterization: Parameterization, name: str
) -> list[tuple[Tensor, int]]:
    """Split a likelihood by noise scale, so that each part's Hessian can follow its own scale."""
    graph = parameterization.graph
    latent_field = parameterization.latent_field
    likelihood = graph.likelihoods[name]
    levels = find_noise_levels(graph, name) if latent_field and name in graph.observed else None
    if (
        levels is None
        or not levels.any()
        or latent_field & graph.find_parents(get_noise_scale(graph.observed[name]))
    ):
        return [(likelihood.sum(), 0)]
    levels = np.broadcast_to(levels, graph.evaluator.infer_shape(likelihood)).ravel()
    return [
        (likelihood.ravel()[np.flatnonzero(levels == level)].sum(), level)
        for level in range(levels.max() + 1)
    ]
