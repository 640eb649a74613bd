"""Scale factors, which map independent standardized variables ``z`` to a deviation ``u``.

A factor is triangular. Given the preceding elements, an element of ``u`` has the conditional mean
``u - diagonal * z`` and the scale ``diagonal``. Every tensor here has as many axes as ``u`` and
broadcasts against it.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.sparse as sp

from autorep.graph.evaluation import Evaluator
from autorep.graph.indexing import broadcast_indices, enumerate_indices
from autorep.graph.traversal import Tensor

LINEAR_COLUMN = -1  # the column index of an entry of the linear term b


class PrecisionEntries(NamedTuple):
    """Sparse entries of the log prior ``b'u - u'Qu / 2``.

    Each entry means ``Q[row, column] += weight * values.flat[source]``.
    """

    values: Tensor
    row: np.ndarray
    column: np.ndarray
    source: np.ndarray
    weight: np.ndarray


class BroadcastGrid(NamedTuple):
    """The shape of ``u``, and an evaluator for the shapes of tensors that broadcast to it."""

    shape: tuple[int, ...]
    evaluator: Evaluator

    def get_source_indices(self, values: Tensor, *trailing_shape: int) -> np.ndarray:
        """Return the flat index in ``values`` of each element of ``shape + trailing_shape``."""
        return broadcast_indices(values, self.shape + trailing_shape, self.evaluator)


class ScaleFactor(Protocol):
    """The triangular map from ``z`` to ``u``."""

    @property
    def diagonal(self) -> Tensor: ...

    @property
    def parameters(self) -> list[Tensor]:
        """Every expression that the factor depends on."""

    def apply_inverse(self, u: Tensor) -> Tensor:
        """Return ``z``."""

    def solve_recurrence(self, gain: Tensor, forcing: Tensor) -> Tensor:
        """Solve ``u = gain * conditional_mean(u) + forcing`` for ``u``."""

    def build_precision(self, information: Tensor, grid: BroadcastGrid) -> list[PrecisionEntries]:
        """Return the entries of ``-sum(information * z^2) / 2``, with both triangles of ``Q``."""


def _create_entries(
    values: Tensor,
    row: np.ndarray,
    column: np.ndarray | int,
    source: np.ndarray,
    weight: np.ndarray | float = 1.0,
) -> PrecisionEntries:
    """Broadcast the arrays against each other and flatten them."""
    arrays = np.broadcast_arrays(row, column, source, weight)
    return PrecisionEntries(values, *(array.ravel() for array in arrays))


def _multiply_entries(
    entries: PrecisionEntries, multipliers: list[tuple[Tensor, np.ndarray]], evaluator: Evaluator
) -> PrecisionEntries:
    """Multiply entry ``i`` by ``values.flat[indices[i]]`` for each ``(values, indices)`` pair.

    Each distinct product is computed once.
    """
    operands = [(entries.values, entries.source), *multipliers]
    sizes = [max(1, evaluator.infer_size(values)) for values, _ in operands]
    keys = np.ravel_multi_index([indices for _, indices in operands], sizes)
    _, first_entries, source = np.unique(keys, return_index=True, return_inverse=True)
    products = pt.mul(*(values.ravel()[indices[first_entries]] for values, indices in operands))
    return entries._replace(values=products, source=source)


@dataclass(frozen=True, eq=False)
class DiagonalFactor:
    """``u = diagonal * z``."""

    diagonal: Tensor

    @property
    def parameters(self) -> list[Tensor]:
        return [self.diagonal]

    def apply_inverse(self, u: Tensor) -> Tensor:
        return u / self.diagonal

    def solve_recurrence(self, gain: Tensor, forcing: Tensor) -> Tensor:
        return forcing

    def build_precision(self, information: Tensor, grid: BroadcastGrid) -> list[PrecisionEntries]:
        values = information / self.diagonal**2
        indices = enumerate_indices(grid.shape)
        return [_create_entries(values, indices, indices, grid.get_source_indices(values))]


@dataclass(frozen=True, eq=False)
class SparseFactor(DiagonalFactor):
    """A precision ``sum(values * matrix)`` over the last axes, without a triangular factor.

    The elementwise transform treats it as a diagonal factor with its overall scale.
    """

    terms: tuple[tuple[Tensor, sp.coo_array], ...]

    @property
    def parameters(self) -> list[Tensor]:
        return [self.diagonal, *(values for values, _ in self.terms)]

    def build_precision(self, information: Tensor, grid: BroadcastGrid) -> list[PrecisionEntries]:
        entries = []
        for coefficient, matrix in self.terms:
            values = information * coefficient
            indices = enumerate_indices(grid.shape).reshape(-1, matrix.shape[0])
            source = grid.get_source_indices(values).reshape(indices.shape)[:, matrix.row]
            row = indices[:, matrix.row]
            column = indices[:, matrix.col]
            entries.append(_create_entries(values, row, column, source, matrix.data))
        return entries


@dataclass(frozen=True, eq=False)
class CholeskyFactor:
    """``u = L z`` along ``axis``. For the last axis, ``lower`` may be a batch of matrices."""

    lower: Tensor
    axis: int
    ndim: int

    @property
    def diagonal(self) -> Tensor:
        diagonal = pt.diagonal(self.lower, axis1=-2, axis2=-1)
        return pt.moveaxis(pt.atleast_Nd(diagonal, n=self.ndim), -1, self.axis)

    @property
    def parameters(self) -> list[Tensor]:
        return [self.lower]

    def apply_inverse(self, u: Tensor) -> Tensor:
        vectors = pt.moveaxis(u, self.axis, -1)
        if self.lower.ndim == 2 and u.ndim > 1:
            # One small inverse and a matrix product are faster than a solve for each group.
            return pt.moveaxis(vectors @ self._build_inverse().T, -1, self.axis)
        return pt.moveaxis(_solve_lower_triangular(self.lower, vectors, b_ndim=1), -1, self.axis)

    def solve_recurrence(self, gain: Tensor, forcing: Tensor) -> Tensor:
        gain = pt.moveaxis(gain, self.axis, -1)
        forcing = pt.moveaxis(forcing, self.axis, -1)
        matrix = self.lower - gain[..., None] * pt.tril(self.lower, -1)
        z = _solve_lower_triangular(matrix, forcing, b_ndim=1)
        return pt.moveaxis((pt.tril(self.lower) * z[..., None, :]).sum(-1), -1, self.axis)

    def build_precision(self, information: Tensor, grid: BroadcastGrid) -> list[PrecisionEntries]:
        inverse = self._build_inverse()
        weights = pt.moveaxis(information, self.axis, -1)[..., None]
        if all(weights.type.broadcastable[:-2]):
            weights = weights.squeeze(tuple(range(weights.ndim - 2)))
        values = inverse.mT @ (weights * inverse)
        indices = np.moveaxis(enumerate_indices(grid.shape), self.axis, -1)
        source = broadcast_indices(values, (*indices.shape, indices.shape[-1]), grid.evaluator)
        return [_create_entries(values, indices[..., None], indices[..., None, :], source)]

    def _build_inverse(self) -> Tensor:
        return _solve_lower_triangular(self.lower, pt.eye(self.lower.shape[-1]), b_ndim=2)


def _solve_lower_triangular(lower: Tensor, b: Tensor, b_ndim: int) -> Tensor:
    return pt.linalg.solve_triangular(lower, b, lower=True, b_ndim=b_ndim)


@dataclass(frozen=True, eq=False)
class BandedFactor:
    """``u[t] = drift[t] + sum_k lags[k][t] * u[t - 1 - k] + diagonal[t] * z[t]`` along ``axis``.

    Without ``lags`` it is a cumulative sum. ``u[t]`` is zero for ``t < 0``.
    """

    diagonal: Tensor
    axis: int
    lags: tuple[Tensor, ...] = ()
    drift: Tensor | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [self.diagonal, *self.lags, *([] if self.drift is None else [self.drift])]

    def apply_inverse(self, u: Tensor) -> Tensor:
        series = pt.moveaxis(u, self.axis, 0)
        for k, lag in enumerate(self._get_lag_coefficients(), start=1):
            lagged = pt.moveaxis(pt.zeros_like(series)[k:].set(series[:-k]), 0, self.axis)
            u = u - lag * lagged
        return (u if self.drift is None else u - self.drift) / self.diagonal

    def solve_recurrence(self, gain: Tensor, forcing: Tensor) -> Tensor:
        forcing = forcing if self.drift is None else forcing + gain * self.drift
        lags = [pt.broadcast_to(gain * lag, forcing.shape) for lag in self._get_lag_coefficients()]
        sequences = [pt.moveaxis(tensor, self.axis, 0) for tensor in (forcing, *lags)]
        order = len(lags)

        def compute_step(step_forcing: Tensor, *arguments: Tensor) -> Tensor:
            # Scan passes the lag coefficients, and then the previous states, oldest first.
            pairs = zip(arguments[:order], reversed(arguments[order:]), strict=True)
            return step_forcing + pt.add(*(lag * state for lag, state in pairs))

        zero = pt.zeros_like(sequences[0][0])
        if order == 1:
            initial_state = zero
        else:
            initial_state = {"initial": pt.stack([zero] * order), "taps": list(range(-order, 0))}
        u = pytensor.scan(compute_step, sequences, [initial_state], return_updates=False)
        return pt.moveaxis(u, 0, self.axis)

    def build_precision(self, information: Tensor, grid: BroadcastGrid) -> list[PrecisionEntries]:
        # diagonal[t] * z[t] = sum_k coefficients[k][t] * u[t - k] - drift[t]
        weight = information / self.diagonal**2
        coefficients = [pt.ones(()), *(-lag for lag in self._get_lag_coefficients())]
        indices = np.moveaxis(enumerate_indices(grid.shape), self.axis, 0)
        step_count = len(indices)

        def create_band(values: Tensor, row_lag: int, column_lag: int | None) -> PrecisionEntries:
            first_step = min(step_count, max(row_lag, column_lag or 0))
            source = np.moveaxis(grid.get_source_indices(values), self.axis, 0)[first_step:]
            steps = np.arange(first_step, step_count)
            column = LINEAR_COLUMN if column_lag is None else indices[steps - column_lag]
            return _create_entries(values, indices[steps - row_lag], column, source)

        lag_pairs = list(product(range(len(coefficients)), repeat=2))
        # The two triangles share their tensors.
        products = {
            (i, j): weight * coefficients[i] * coefficients[j] for i, j in lag_pairs if i <= j
        }
        entries = [create_band(products[min(i, j), max(i, j)], i, j) for i, j in lag_pairs]
        if self.drift is not None:
            entries += [
                create_band(weight * coefficient * self.drift, lag, None)
                for lag, coefficient in enumerate(coefficients)
            ]
        return entries

    def _get_lag_coefficients(self) -> tuple[Tensor, ...]:
        return self.lags or (pt.ones(()),)


@dataclass(frozen=True, eq=False)
class ComposedFactor:
    """``u = outer(inner(z))``, where at least one of the two is a `DiagonalFactor`."""

    outer: ScaleFactor
    inner: ScaleFactor

    @property
    def diagonal(self) -> Tensor:
        return self.outer.diagonal * self.inner.diagonal

    @property
    def parameters(self) -> list[Tensor]:
        return self.outer.parameters + self.inner.parameters

    def apply_inverse(self, u: Tensor) -> Tensor:
        return self.inner.apply_inverse(self.outer.apply_inverse(u))

    def solve_recurrence(self, gain: Tensor, forcing: Tensor) -> Tensor:
        if is_diagonal(self.inner):
            return self.outer.solve_recurrence(gain, forcing)
        scale = self.outer.diagonal
        return scale * self.inner.solve_recurrence(gain, forcing / scale)

    def build_precision(self, information: Tensor, grid: BroadcastGrid) -> list[PrecisionEntries]:
        if is_diagonal(self.inner):
            return self.outer.build_precision(information / self.inner.diagonal**2, grid)
        inverse = 1 / self.outer.diagonal
        source = grid.get_source_indices(inverse).ravel()
        scaled_entries = []
        for entries in self.inner.build_precision(information, grid):
            multipliers = [(inverse, source[entries.row])]
            if (entries.column != LINEAR_COLUMN).any():
                multipliers.append((inverse, source[entries.column]))
            scaled_entries.append(_multiply_entries(entries, multipliers, grid.evaluator))
        return scaled_entries


def apply_factor(factor: ScaleFactor, z: Tensor) -> Tensor:
    """Return ``u``. ``z`` must have the full shape of ``u`` unless ``factor`` is diagonal."""
    return factor.solve_recurrence(pt.ones_like(z), factor.diagonal * z)


def is_diagonal(factor: ScaleFactor) -> bool:
    return type(factor) is DiagonalFactor


def compose_factors(outer: ScaleFactor | None, inner: ScaleFactor) -> ScaleFactor:
    """Return the factor that applies ``inner`` and then ``outer``, if there is one."""
    if outer is None:
        return inner
    if is_diagonal(outer) and is_diagonal(inner):
        return DiagonalFactor(outer.diagonal * inner.diagonal)
    return ComposedFactor(outer, inner)
