"""The informativeness of each group: data precision over prior precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import lsqr

from autorep.compilation.transformed_density import ConditionalDensity
from autorep.effects.detection import Effect
from autorep.graph.evaluation import Evaluator
from autorep.graph.model_graph import FreeVariable
from autorep.transforms.blocks import pad_dropped_groups
from autorep.transforms.parameterization import Parameterization

_MAX_DIFFERENCES_PER_EFFECT = 8
_DIFFERENCE_STEP = 1e-4
_MAX_INVERSE_ENTRY_COUNT = 4_000_000
_LEAST_SQUARES_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class GroupStatistics:
    """An effect's groups at a typical point, each array shaped like its free variable."""

    scale: np.ndarray
    location: np.ndarray
    informativeness: np.ndarray


def compute_field_statistics(
    target: ConditionalDensity, point: np.ndarray
) -> dict[FreeVariable, GroupStatistics]:
    """Return ``scale^2 h`` for the effects in the latent field; ``h`` is the Hessian's diagonal."""
    parameterization = target.parameterization
    approximation = target.transform.quadratic_approximation
    term_scales = approximation.compute_term_scales(point[: parameterization.hyperparameter_count])
    hessian = target.transform.sparsity.build_matrix(term_scales @ approximation.hessians)
    evaluator = parameterization.create_evaluator(point)
    # Children come before their parents, to which they contribute only 1 / (scale^2 + 1 / h).
    effects = sorted(parameterization.field_effects, key=lambda each: each.variable.size)[::-1]
    statistics = {}
    for index, effect in enumerate(effects):
        field_slice = parameterization.get_field_slice(effect.variable)
        scale, location = _evaluate_scale_and_location(effect, parameterization, evaluator)
        block = hessian[field_slice, field_slice]
        h = np.maximum(_compute_group_diagonal(effect, block), 0).reshape(scale.shape)
        statistics[effect.variable] = GroupStatistics(scale, location, scale**2 * h)
        if effect.basis.summed_axis_count:
            continue
        couplings = _select_parent_couplings(
            parameterization, effect, effects[index + 1 :], hessian[field_slice]
        )
        if couplings.nnz:
            precision = block + sp.diags_array((h + scale**-2.0).ravel() - block.diagonal())
            hessian = hessian - couplings.T @ _invert_blocks(sp.csr_array(precision)) @ couplings
    return statistics


def estimate_elementwise_statistics(
    target: ConditionalDensity, point: np.ndarray, rng: np.random.Generator
) -> dict[FreeVariable, GroupStatistics]:
    """Return the statistics of the effects outside the latent field, which must be non-centered.

    There the Hessian's diagonal is the prior's 1 plus the informativeness, with the field
    integrated out. That matters for an effect that is the scale of another.
    """
    parameterization = target.parameterization
    evaluator = parameterization.create_evaluator(point)
    position = target.apply_inverse(point)
    gradient = target.compute_log_density(position)[1]
    statistics = {}
    for variable in parameterization.centerings:
        indices = parameterization.blocks_by_variable[variable].start + np.arange(variable.size)
        diagonal = np.zeros(variable.size)
        for first in range(min(_MAX_DIFFERENCES_PER_EFFECT, variable.size)):
            subset = slice(first, None, _MAX_DIFFERENCES_PER_EFFECT)
            members = indices[subset]
            step = np.zeros(len(position))
            step[members] = rng.choice([-_DIFFERENCE_STEP, _DIFFERENCE_STEP], len(members))
            difference = gradient - target.compute_log_density(position + step)[1]
            diagonal[subset] = difference[members] / step[members]
        informativeness = np.maximum(np.nan_to_num(diagonal) - 1, 0).reshape(variable.value_shape)
        effect = parameterization.hierarchy.effects[variable]
        statistics[variable] = GroupStatistics(
            *_evaluate_scale_and_location(effect, parameterization, evaluator),
            pad_dropped_groups(informativeness, variable),
        )
    return statistics


def _evaluate_scale_and_location(
    effect: Effect, parameterization: Parameterization, evaluator: Evaluator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's scale and location, given the elements before it."""
    factor = effect.factor
    mean = effect.mean
    if not effect.basis.summed_axis_count:
        u = parameterization.build_deviation(effect.variable)
        mean = mean + u - factor.diagonal * factor.apply_inverse(u)
    scale = np.broadcast_to(evaluator.evaluate(factor.diagonal), effect.variable.shape)
    location = np.broadcast_to(evaluator.evaluate(mean), effect.variable.shape)
    return np.where(np.isfinite(scale) & (scale > 0), scale, 1.0), np.nan_to_num(location)


def _invert_blocks(matrix: sp.csr_array) -> sp.csr_array:
    """Invert a block diagonal matrix. A block over the budget gets 0, and so is not eliminated."""
    _, labels = connected_components(matrix, directed=False)
    sizes = np.bincount(labels)[labels]
    order = np.argsort(labels, kind="stable")
    inverse = sp.csr_array(matrix.shape)
    for size in np.unique(sizes):
        members = order[sizes[order] == size].reshape(-1, size)
        if members.size * size > _MAX_INVERSE_ENTRY_COUNT:
            continue
        rows, columns = map(np.ravel, np.broadcast_arrays(members[..., None], members[:, None]))
        blocks = matrix[rows, columns].reshape(-1, size, size)
        roots = np.sqrt(np.diagonal(blocks, axis1=1, axis2=2))
        normalizers = roots[..., None] * roots[:, None]
        values = np.linalg.pinv(np.nan_to_num(blocks / normalizers), hermitian=True) / normalizers
        inverse += sp.csr_array((np.nan_to_num(values).ravel(), (rows, columns)), matrix.shape)
    return inverse


def _compute_group_diagonal(effect: Effect, hessian: sp.csr_array) -> np.ndarray:
    """Return the diagonal ``h``; in a basis ``D``, the one whose ``D' diag(h) D`` fits best."""
    if not effect.basis.summed_axis_count:
        return hessian.diagonal()
    basis = effect.basis.matrix
    return lsqr(
        (basis @ basis.T).power(2),
        (basis @ hessian @ basis.T).diagonal(),
        atol=_LEAST_SQUARES_TOLERANCE,
        btol=_LEAST_SQUARES_TOLERANCE,
    )[0]


def _select_parent_couplings(
    parameterization: Parameterization,
    child: Effect,
    candidates: Sequence[Effect],
    child_rows: sp.csr_array,
) -> sp.csr_array:
    """Return the child's rows of the Hessian, in the columns of effects that it is nested in."""
    declared_parents = parameterization.graph.find_parents(child.mean)
    column_mask = np.zeros(child_rows.shape[1])
    for candidate in candidates:
        field_slice = parameterization.get_field_slice(candidate.variable)
        if candidate.variable in declared_parents or (
            candidate.variable.size < child.variable.size
            and (child_rows[:, field_slice] != 0).sum(axis=1).max() == 1
        ):
            column_mask[field_slice] = 1
    if not column_mask.any():
        return sp.csr_array(child_rows.shape)
    return sp.csr_array(child_rows @ sp.diags_array(column_mask))
