"""The elimination order of the latent field, and the storage of its Cholesky factor."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee

from autorep.effects.scale_factors import LINEAR_COLUMN
from autorep.transforms.symbolic import compute_fill_pattern

# The number of updates in a vectorized dense row that cost as much as one sparse update.
_VECTORIZATION_SPEEDUP = 6
# A coordinate that is coupled to this fraction of the field is stored as a dense row.
_MIN_DENSE_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class CholeskyLayout:
    """The index of each entry of the precision matrix, and of its factor, in the kernel's array."""

    order: np.ndarray  # the field coordinate that is eliminated at each position
    sparse_count: int  # the positions after these are dense rows
    row: np.ndarray  # the sparse entries below the diagonal, sorted by column and then row
    column: np.ndarray

    @classmethod
    def create_empty(cls) -> CholeskyLayout:
        return cls(np.zeros(0, int), 0, np.zeros(0, int), np.zeros(0, int))

    @cached_property
    def position(self) -> np.ndarray:
        """The inverse permutation of ``order``."""
        return np.argsort(self.order)

    @property
    def field_size(self) -> int:
        return len(self.order)

    @property
    def dense_count(self) -> int:
        return self.field_size - self.sparse_count

    @property
    def storage_size(self) -> int:
        return len(self.row) + self.sparse_count + self.field_size * (self.dense_count + 1)

    def compute_updates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each pair of entries in one column, and the index that their product updates."""
        column_starts = np.searchsorted(self.column, self.column)
        pair_counts = np.arange(len(self.row)) - column_starts + 1
        later = np.repeat(np.arange(len(self.row)), pair_counts)
        earlier = np.arange(len(later)) - np.repeat(
            np.cumsum(pair_counts) - pair_counts - column_starts, pair_counts
        )
        return later, earlier, self._find_lower_indices(self.row[later], self.row[earlier])

    def find_indices(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Return the storage indices of entries in field coordinates; `LINEAR_COLUMN` is ``b``."""
        i = self.position[row]
        j = np.where(column == LINEAR_COLUMN, self.field_size, self.position[column])
        return self._find_lower_indices(np.maximum(i, j), np.minimum(i, j))

    def is_lower(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return (column == LINEAR_COLUMN) | (self.position[row] >= self.position[column])

    def extract_upper_factor(self, storage: np.ndarray) -> sp.csr_array:
        """Return ``D L'`` from the kernel's array after the factorization."""
        indptr, indices, storage_indices = self._upper_structure
        shape = (self.field_size, self.field_size)
        return sp.csr_array((storage[storage_indices], indices, indptr), shape=shape)

    @cached_property
    def _upper_structure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n = self.sparse_count
        j, i = np.nonzero(np.arange(self.field_size)[:, None] <= np.arange(n, self.field_size))
        rows = np.concatenate([np.arange(n), self.row, i + n])
        columns = np.concatenate([np.arange(n), self.column, j])
        order = np.lexsort((rows, columns))
        indptr = np.searchsorted(columns[order], np.arange(self.field_size + 1))
        return indptr, rows[order], self._find_lower_indices(rows[order], columns[order])

    def _find_lower_indices(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Return the storage indices for the elimination positions ``i >= j``."""
        n = self.sparse_count
        g = self.dense_count
        rows_start = n + len(self.row)
        corner_start = rows_start + (g + 1) * n
        indices = np.where(
            j < n, rows_start + (i - n) * n + j, corner_start + (j - n) * (g + 1) + i - n
        )
        is_sparse = i < n
        i = i[is_sparse]
        j = j[is_sparse]
        below_diagonal = n + np.searchsorted(self.column * n + self.row, j * n + i)
        indices[is_sparse] = np.where(i == j, j, below_diagonal)
        return indices


def choose_layout(pattern: sp.csr_array, budget: float) -> CholeskyLayout | None:
    """Return the cheaper of two elimination orders; None if both exceed ``budget`` multiply-adds.

    Coordinates with many neighbors come last, as dense rows. The others are ordered by degree,
    which gives nested designs no fill, or by bandwidth, which suits series and lattices.
    """
    degree = np.diff(pattern.indptr) - 1
    is_dense = (degree >= _MIN_DENSE_FRACTION * len(degree)) & (degree > 1)
    sparse = np.flatnonzero(~is_dense)
    dense = np.flatnonzero(is_dense)
    budget -= (len(sparse) * len(dense) ** 2 / 2 + len(dense) ** 3 / 6) / _VECTORIZATION_SPEEDUP
    if budget < 0:
        return None
    subpattern = pattern[sparse][:, sparse]
    best = None
    for compute_order in (_order_by_degree, _order_by_bandwidth):
        order = compute_order(subpattern)
        permuted = subpattern[order][:, order]
        row, column, update_count = compute_fill_pattern(
            permuted.indptr.astype(np.int64), permuted.indices.astype(np.int64), int(budget)
        )
        cost = update_count + len(row) * len(dense)
        if cost <= budget:
            budget = cost - 1
            by_column = np.lexsort((row, column))
            full_order = np.concatenate([sparse[order], dense])
            best = CholeskyLayout(full_order, len(sparse), row[by_column], column[by_column])
            if 2 * len(row) + len(sparse) == subpattern.nnz:  # no fill
                break
    return best


def _order_by_degree(pattern: sp.csr_array) -> np.ndarray:
    return np.argsort(np.diff(pattern.indptr), kind="stable")


def _order_by_bandwidth(pattern: sp.csr_array) -> np.ndarray:
    return reverse_cuthill_mckee(pattern, symmetric_mode=True)
