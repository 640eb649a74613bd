"""The parameters of the conditional transform, and their packing for the kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from autorep.effects.scale_factors import LINEAR_COLUMN, PrecisionEntries
from autorep.transforms.cholesky_layout import CholeskyLayout
from autorep.transforms.kernel import KernelArrays
from autorep.transforms.marginal import MarginalTransform
from autorep.transforms.sparsity import Sparsity

type PackedArrays = dict[str, np.ndarray]  # some of the fields of `KernelArrays`


@dataclass(frozen=True, eq=False)
class QuadraticApproximation:
    """The log density without the effects' priors, as ``sum_k s_k (b_k'y - y'H_k y / 2)``.

    ``y = x + offset(phi)`` is constant when a hyperparameter moves an effect's mean. ``s_0 = 1``,
    and ``log s_k = noise_slopes[k - 1] @ (phi - reference_phi)`` follows a noise scale.
    """

    hessians: np.ndarray  # H: a row for each k, a column for each entry of the sparsity
    linear_terms: np.ndarray  # b: a row for each k
    noise_slopes: np.ndarray
    reference_phi: np.ndarray
    diagonal_shift: np.ndarray | float = 0.0  # added to make the Hessians positive definite

    def compute_term_scales(self, phi: np.ndarray) -> np.ndarray:
        """Return ``s``."""
        return np.exp(np.concatenate([[0.0], self.noise_slopes @ (phi - self.reference_phi)]))


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """The transform from the sampler's position ``v`` to ``phi`` and ``w``."""

    center: np.ndarray
    scale: np.ndarray
    marginal_transforms: Mapping[int, MarginalTransform] = field(default_factory=dict)
    tail_weights: np.ndarray = field(default_factory=lambda: np.zeros(0))  # by field coordinate
    # The low-rank correction scales each of these orthonormal rows.
    directions: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    direction_scales: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def create_identity(cls, hyperparameter_count: int) -> Preconditioner:
        return cls(np.zeros(hyperparameter_count), np.ones(hyperparameter_count))

    def apply_inverse(self, phi: np.ndarray, w: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Return ``v``. ``w`` is in the elimination order ``order``."""
        t = np.concatenate([(phi - self.center) / self.scale, w])
        for index, transform in self.marginal_transforms.items():
            t[index] = transform.apply_inverse(phi[index])
        # The one real root of k t^3 + (k + 4) t = 4 w.
        indices, k = self._select_tails(order)
        radius = 2 * np.sqrt((k + 4) / (3 * k))
        t[len(phi) + indices] = radius * np.sinh(np.arcsinh(16 * w[indices] / (k * radius**3)) / 3)
        if len(self.direction_scales):
            t += ((1 / self.direction_scales - 1) * (self.directions @ t)) @ self.directions
        return t

    def pack_arrays(self, order: np.ndarray) -> PackedArrays:
        tail_indices, tail_weights = self._select_tails(order)
        scale = self.scale.copy()
        scale[list(self.marginal_transforms)] = 1
        return _convert_arrays(
            center=self.center,
            scale=scale,
            marginal_indices=list(self.marginal_transforms),
            knot_values=[each.values for each in self.marginal_transforms.values()],
            knot_log_slopes=[each.log_slopes for each in self.marginal_transforms.values()],
            tail_indices=tail_indices,
            tail_weights=tail_weights,
            directions=self.directions,
            direction_gains=self.direction_scales - 1,
            linear_log_jacobian=np.log(scale).sum() + np.log(self.direction_scales).sum(),
        )

    def _select_tails(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the elimination positions that have a tail transform, and their weights."""
        weights = self.tail_weights[order] if self.tail_weights.any() else np.zeros(0)
        indices = np.flatnonzero(weights)
        return indices, weights[indices]


class PrecisionPacker:
    """Packs the terms of ``P`` and ``b``. It computes the indices once for many transforms."""

    def __init__(
        self,
        sparsity: Sparsity,
        prior_precision: Sequence[PrecisionEntries] = (),
        offset_matrix: sp.csr_array | None = None,
    ) -> None:
        self.sparsity = sparsity
        self._offset_matrix = offset_matrix
        layout = sparsity.layout
        self._layout_arrays = _pack_layout(layout)
        self._prior_arrays = _pack_prior_precision(prior_precision, layout)
        self._hessian_indices = layout.find_indices(sparsity.row, sparsity.column)
        coordinates = np.arange(layout.field_size)
        self._linear_indices = layout.find_indices(
            coordinates, np.full_like(coordinates, LINEAR_COLUMN)
        )

    def pack_likelihood(self, approximation: QuadraticApproximation) -> PackedArrays:
        """Return the layout and the terms that do not involve the effects' priors."""
        hessians = np.zeros((len(approximation.hessians), self.sparsity.layout.storage_size))
        hessians[:, self._hessian_indices] = approximation.hessians
        hessians[:, self._linear_indices] = approximation.linear_terms
        return self._layout_arrays | _convert_arrays(
            hessians=hessians,
            noise_slopes=approximation.noise_slopes,
            reference_phi=approximation.reference_phi,
        )

    def pack_prior(self, approximation: QuadraticApproximation) -> PackedArrays:
        """Return ``Q`` and each ``-H_k offset``, as linear functions of the prior's outputs."""
        if self._offset_matrix is None:
            return self._prior_arrays
        products = [
            sp.coo_array(self.sparsity.build_matrix(-hessian) @ self._offset_matrix)
            for hessian in approximation.hessians
        ]
        return self._prior_arrays | _convert_arrays(
            offset_target=np.concatenate([self._linear_indices[each.row] for each in products]),
            offset_source=np.concatenate([each.col for each in products]),
            offset_weight=np.concatenate([each.data for each in products]),
            offset_ends=np.cumsum([each.nnz for each in products]),
        )


@dataclass(frozen=True, eq=False)
class ConditionalTransform:
    """Standardizes the latent field given the hyperparameters; see `autorep.transforms.kernel`."""

    packer: PrecisionPacker
    quadratic_approximation: QuadraticApproximation
    preconditioner: Preconditioner

    @property
    def sparsity(self) -> Sparsity:
        return self.packer.sparsity

    @property
    def layout(self) -> CholeskyLayout:
        return self.sparsity.layout

    def pack_arrays(self) -> KernelArrays:
        return KernelArrays(
            **self.packer.pack_likelihood(self.quadratic_approximation),
            **self.packer.pack_prior(self.quadratic_approximation),
            **self.preconditioner.pack_arrays(self.layout.order),
        )


@dataclass(frozen=True, eq=False)
class IdentityTransform:
    """The sampler moves in the coordinates of a parameterization without a latent field."""

    size: int

    @cached_property
    def layout(self) -> CholeskyLayout:
        return CholeskyLayout.create_empty()

    @cached_property
    def preconditioner(self) -> Preconditioner:
        return Preconditioner.create_identity(self.size)

    def pack_arrays(self) -> KernelArrays:
        return KernelArrays(**self.preconditioner.pack_arrays(self.layout.order))


def _pack_layout(layout: CholeskyLayout) -> PackedArrays:
    later, earlier, target = layout.compute_updates()
    return _convert_arrays(
        order=layout.order,
        row=layout.row,
        column=layout.column,
        update_later=later,
        update_earlier=earlier,
        update_target=target,
    )


def _pack_prior_precision(
    parts: Sequence[PrecisionEntries], layout: CholeskyLayout
) -> PackedArrays:
    if not parts:
        return {}
    targets = []
    sources = []
    weights = []
    for part in parts:
        lower = np.flatnonzero(layout.is_lower(part.row, part.column))
        # The kernel's adjoint sums consecutive entries with the same source in a register.
        lower = lower[np.argsort(part.source[lower], kind="stable")]
        targets.append(layout.find_indices(part.row[lower], part.column[lower]))
        sources.append(part.source[lower])
        weights.append(part.weight[lower])
    return _convert_arrays(
        prior_target=np.concatenate(targets),
        prior_source=np.concatenate(sources),
        prior_weight=np.concatenate(weights),
    )


def _convert_arrays(**arrays: ArrayLike) -> PackedArrays:
    """Make each array flat and contiguous, with the dtype of its field in `KernelArrays`."""
    return {
        name: np.ascontiguousarray(values, KernelArrays._field_defaults[name].dtype).ravel()
        for name, values in arrays.items()
    }
