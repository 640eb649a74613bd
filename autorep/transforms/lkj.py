"""An LKJ Cholesky factor as log standard deviations and atanh partial correlations.

PyMC samples the factor's own entries, whose off-diagonal ones form a funnel with their row's
scale. Here ``L[i, j] = sd[i] tanh(y[i, j]) prod(sech(y[i, :j]))``, with ``log sd`` on the diagonal.
"""

import math

import numpy as np
import pytensor.tensor as pt

from autorep.graph.traversal import Tensor


def to_packed(y: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return PyMC's packed factor, with its diagonal on the log scale, and the log Jacobian."""
    row, column = _get_triangle_indices(size)
    row_start = row * (row + 1) // 2
    is_off_diagonal = (row != column).astype(float)
    log_cosh = is_off_diagonal * (pt.softplus(2 * y) - y - math.log(2))
    prefix_sum = pt.cumsum(log_cosh) - log_cosh
    # The log norm of the row, from this entry on.
    log_norm = y[row_start + row] - (prefix_sum - prefix_sum[row_start])
    packed = pt.where(row == column, log_norm, pt.tanh(y) * pt.exp(log_norm))
    return packed, (is_off_diagonal * log_norm).sum()


def from_packed(packed: Tensor, size: int) -> Tensor:
    """Return ``y``: the inverse of `to_packed`."""
    row, column = _get_triangle_indices(size)
    entries = pt.where(row == column, pt.exp(packed), packed)
    squares = pt.zeros((row[-1] + 1, row[-1] + 2))[row, column].set(entries**2)
    suffix_sums = pt.cumsum(squares[:, ::-1], axis=1)[:, ::-1]
    off_diagonal = pt.arcsinh(entries / pt.sqrt(suffix_sums[row, column + 1]))
    return pt.where(row == column, pt.log(suffix_sums[row, 0]) / 2, off_diagonal)


def _get_triangle_indices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of a lower triangle with ``size`` entries."""
    return np.tril_indices((math.isqrt(8 * size + 1) - 1) // 2)
