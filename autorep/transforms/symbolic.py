"""Symbolic analysis of a symmetric CSR pattern: Cholesky fill and column coloring."""

import numpy as np
from numba import int64

from autorep.numba_cache import jit_with_cache


@jit_with_cache
def compute_fill_pattern(
    indptr: np.ndarray, indices: np.ndarray, max_update_count: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the rows and columns below the diagonal of the Cholesky factor, and its update count.

    It traverses the elimination tree, and stops once the count exceeds ``max_update_count``.
    """
    size = len(indptr) - 1
    parent = np.full(size, -1)
    last_visitor = np.full(size, -1)
    column_counts = np.zeros(size, np.int64)
    rows = [0][:0]  # an empty list whose type Numba can infer
    columns = [0][:0]
    update_count = 0
    for i in range(size):
        for e in range(indptr[i], indptr[i + 1]):
            j = int64(indices[e])
            while j < i and last_visitor[j] != i:
                last_visitor[j] = i
                rows.append(i)
                columns.append(j)
                column_counts[j] += 1
                update_count += column_counts[j]
                if parent[j] < 0:
                    parent[j] = i
                j = parent[j]
        if update_count > max_update_count:
            break
    return np.array(rows), np.array(columns), update_count


@jit_with_cache
def color_columns(indptr: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a color for each column, so that one finite difference can serve a whole color.

    Entry ``(i, j)``, ``i >= j``, is row ``j`` of the finite difference for the color of ``i``.
    Reading each entry from one triangle only keeps an intercept from putting every column in
    conflict. The pattern must have its diagonal, and sorted indices.
    """
    size = len(indptr) - 1
    colors = np.zeros(size, np.int64)
    forbidden_for = np.full(size + 1, -1)  # by color: the last column that could not take it
    for i in range(size - 1, -1, -1):
        for e in range(indptr[i], indptr[i + 1]):
            j = indices[e]
            for f in range(indptr[j + 1] - 1, indptr[j] - 1, -1):
                if indices[f] <= i or indices[f] < j:
                    break
                forbidden_for[colors[indices[f]]] = i
        while forbidden_for[colors[i]] == i:
            colors[i] += 1
    return colors
