"""Cumulative sums as the coordinates of an effect whose sum is constrained."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

import pytensor.tensor as pt
import scipy.sparse as sp

from autorep.graph.traversal import Tensor


@dataclass(frozen=True, eq=False)
class Basis:
    """``u = D s``, where ``s`` is the cumulative sum of ``u`` over its last axes.

    A constraint on the sum of ``u`` couples every pair of groups. In ``s`` it involves only the
    last coordinate, so sparse matrices stay sparse. If ``is_zero_sum``, that coordinate is exactly
    zero and is dropped. With ``summed_axis_count=0``, ``D`` is the identity.
    """

    shape: tuple[int, ...]
    summed_axis_count: int = 0
    is_zero_sum: bool = False

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        """The shape of ``s``."""
        return self._batch_shape + tuple(length - self.is_zero_sum for length in self._core_shape)

    @cached_property
    def core_matrix(self) -> sp.csr_array:
        """``D`` for the summed axes only."""
        shapes = [(length, length - self.is_zero_sum) for length in self._core_shape]
        differences = [sp.eye_array(*shape) - sp.eye_array(*shape, k=-1) for shape in shapes]
        return sp.csr_array(reduce(sp.kron, differences, sp.eye_array(1)))

    @cached_property
    def matrix(self) -> sp.csr_array:
        """``D`` for the flattened ``u`` and ``s``."""
        return sp.csr_array(sp.kron(sp.eye_array(math.prod(self._batch_shape)), self.core_matrix))

    @property
    def log_volume(self) -> float:
        """``log det(D'D) / 2``: the log Jacobian from ``s`` to orthonormal coordinates."""
        if not self.is_zero_sum:
            return 0.0
        size = math.prod(self.coordinate_shape)
        return sum(size / max(length - 1, 1) * math.log(length) / 2 for length in self._core_shape)

    def to_deviations(self, s: Tensor) -> Tensor:
        """Return ``u``."""
        for axis in range(s.ndim - self.summed_axis_count, s.ndim):
            series = pt.moveaxis(s, axis, 0)
            zero = pt.zeros((1, *tuple(series.shape)[1:]))
            padded = pt.concatenate([zero, series, zero] if self.is_zero_sum else [zero, series])
            s = pt.moveaxis(padded[1:] - padded[:-1], 0, axis)
        return s

    def to_coordinates(self, u: Tensor) -> Tensor:
        """Return ``s``."""
        for axis in range(u.ndim - self.summed_axis_count, u.ndim):
            u = pt.cumsum(u, axis=axis)
        return u[tuple(map(slice, self.coordinate_shape))] if self.is_zero_sum else u

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.summed_axis_count]

    @property
    def _core_shape(self) -> tuple[int, ...]:
        return self.shape[len(self._batch_shape) :]
