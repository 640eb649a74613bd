"""The entries of the likelihood's Hessian that the conditional transform keeps, with a coloring."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from autorep.effects.dependencies import Dependencies
from autorep.effects.scale_factors import LINEAR_COLUMN
from autorep.errors import MemoryBudgetError
from autorep.graph.model_graph import FreeVariable
from autorep.transforms.cholesky_layout import CholeskyLayout, choose_layout
from autorep.transforms.parameterization import Parameterization
from autorep.transforms.symbolic import color_columns

# Budgets, in multiply-adds of one factorization. The transform may cost a few gradients of the
# model, or some tens of microseconds. A prior's own structure may cost up to the memory budget.
_FLAT_BUDGET = 30_000
_BUDGET_PER_ELEMENT = 2
_MEMORY_BUDGET = 20_000_000
_MAX_UNTRACKED_SIZE = 32
_DIAGONAL_COLOR_COUNT = 6
# Labels of blocks, other than a variable's size.
_MAIN_BLOCK = 0
_UNKNOWN_BLOCK = -1


@dataclass(frozen=True, eq=False)
class Sparsity:
    layout: CholeskyLayout
    row: np.ndarray  # the kept entries, in field coordinates: one triangle with its diagonal
    column: np.ndarray
    # Entry (row, column) is element `column` of the finite difference for the color of `row`.
    colors: np.ndarray
    is_truncated: bool  # whether couplings were dropped

    def multiply_vector(self, values: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the product of the symmetric matrix with the entries ``values`` and ``x``."""
        off_diagonal = np.where(self.row == self.column, 0.0, values)
        lower = np.bincount(self.row, values * x[self.column], len(x))
        return lower + np.bincount(self.column, off_diagonal * x[self.row], len(x))

    def build_matrix(self, values: np.ndarray) -> sp.csr_array:
        size = self.layout.field_size
        lower = sp.csr_array((values, (self.row, self.column)), shape=(size, size))
        return sp.csr_array(lower + lower.T - sp.diags_array(lower.diagonal()))


def select_tracked_variables(parameterization: Parameterization) -> list[FreeVariable]:
    """Return the effects and the rest of the latent field, less a few coordinates kept dense."""
    effects = parameterization.hierarchy.effects
    others = [
        block.variable
        for block in parameterization.blocks
        if block.variable in parameterization.latent_field and block.variable not in effects
    ]
    others.sort(key=lambda variable: variable.size)
    cumulative_sizes = np.cumsum([variable.size for variable in others])
    return [*effects, *others[np.count_nonzero(cumulative_sizes <= _MAX_UNTRACKED_SIZE) :]]


def build_traced_pattern(
    parameterization: Parameterization, dependencies: Dependencies
) -> sp.csr_array:
    """Return the pairs of field coordinates that are known to share a term of the density."""
    size = parameterization.field_size
    effects = parameterization.hierarchy.effects
    rows = [np.zeros(0, int)]
    columns = [np.zeros(0, int)]
    is_untracked = np.ones(size)
    for variable, traced_slice in dependencies.column_slices.items():
        if variable in parameterization.latent_field:
            field_slice = parameterization.get_field_slice(variable)
            has_basis = variable in effects and effects[variable].basis.summed_axis_count
            basis = sp.coo_array(
                effects[variable].basis.matrix if has_basis else sp.eye_array(variable.size)
            )
            rows.append(basis.row + traced_slice.start)
            columns.append(basis.col + field_slice.start)
            is_untracked[field_slice] = 0
    traced = dependencies.hessian_pattern
    shape = (traced.shape[0], size)
    projection = _create_pattern(np.concatenate(rows), np.concatenate(columns), shape)
    dense = sp.csr_array(is_untracked[:, None]) @ sp.csr_array(np.ones((1, size)))
    return sp.csr_array(projection.T @ traced @ projection + dense + dense.T)


def choose_sparsity(
    parameterization: Parameterization,
    pattern: sp.csr_array,
    unknown_variables: set[FreeVariable],
    evaluation_cost: int,
) -> Sparsity:
    """Keep as much of ``pattern`` as the budget allows, and the diagonal of ``unknown_variables``.

    Over the budget, the largest variables are decoupled from the rest in turn, and one that is too
    dense by itself keeps only its diagonal. Both preserve positive definiteness.
    """
    size = parameterization.field_size
    budget = min(_FLAT_BUDGET + _BUDGET_PER_ELEMENT * evaluation_cost, _MEMORY_BUDGET)
    prior = _build_prior_pattern(parameterization)
    block_labels = np.full(size, _MAIN_BLOCK)
    for variable in unknown_variables:
        block_labels[parameterization.get_field_slice(variable)] = _UNKNOWN_BLOCK
    is_diagonal = block_labels == _UNKNOWN_BLOCK
    if pattern.nnz > size**2 / 2:  # it would be factored as dense anyway
        pattern = sp.csr_array(np.ones((size, size), np.float32))
    row, column = sp.coo_array(pattern + sp.eye_array(size)).coords
    # Variables of one size are assumed to belong to one grouping factor.
    known_variables = parameterization.latent_field - unknown_variables
    group_counts = sorted({variable.size for variable in known_variables}, reverse=True)
    for group_count in [*group_counts, None]:
        is_kept = (row == column) | (
            (block_labels[row] == block_labels[column]) & ~is_diagonal[row]
        )
        kept = _create_pattern(row[is_kept], column[is_kept], (size, size))
        layout = choose_layout(kept + prior, _MEMORY_BUDGET if group_count is None else budget)
        if layout is not None:
            sparsity = create_sparsity(layout, kept)
            if unknown_variables or not is_kept.all():
                return _recolor_truncated(sparsity, block_labels, is_diagonal)
            return sparsity
        for variable in known_variables:
            if variable.size == group_count:
                block_labels[parameterization.get_field_slice(variable)] = group_count
        block = np.flatnonzero(block_labels == group_count)
        block_prior = prior[block][:, block]
        block_pattern = block_prior + kept[block][:, block]
        if choose_layout(block_pattern, budget) is not None:
            continue
        if choose_layout(block_prior, budget) is None:  # the prior dominates, and is always kept
            budget = _MEMORY_BUDGET
            if choose_layout(block_pattern, budget) is not None:
                block_labels[block] = _MAIN_BLOCK
                continue
        is_diagonal[block] = True
    raise MemoryBudgetError(
        "the Cholesky factor of the effects' prior precision exceeds the memory budget of "
        f"{_MEMORY_BUDGET:,} multiply-adds"
    )


def create_sparsity(layout: CholeskyLayout, pattern: sp.csr_array) -> Sparsity:
    """Keep all of a symmetric ``pattern``, which must have its diagonal."""
    permuted = pattern[layout.order][:, layout.order]
    permuted.sort_indices()
    colors = color_columns(permuted.indptr.astype(np.int64), permuted.indices.astype(np.int64))
    lower = sp.coo_array(sp.tril(permuted))
    return Sparsity(
        layout=layout,
        row=layout.order[lower.row],
        column=layout.order[lower.col],
        colors=colors[layout.position],
        is_truncated=False,
    )


def _build_prior_pattern(parameterization: Parameterization) -> sp.csr_array:
    pattern = sp.eye_array(parameterization.field_size, format="csr")
    for part in parameterization.prior_precision:
        is_quadratic = part.column != LINEAR_COLUMN
        pattern = pattern + _create_pattern(
            part.row[is_quadratic], part.column[is_quadratic], pattern.shape
        )
    return pattern


def _create_pattern(row: np.ndarray, column: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    return sp.csr_array((np.ones(len(row), np.float32), (row, column)), shape=shape)


def _recolor_truncated(
    sparsity: Sparsity, block_labels: np.ndarray, is_diagonal: np.ndarray
) -> Sparsity:
    """Give each block its own colors. A diagonal block's dropped entries get random signs."""
    size = len(block_labels)
    colors = np.where(is_diagonal, np.arange(size) % _DIAGONAL_COLOR_COUNT, sparsity.colors)
    keys = block_labels * (size + _DIAGONAL_COLOR_COUNT) + colors
    return replace(sparsity, colors=np.unique_inverse(keys).inverse_indices, is_truncated=True)
