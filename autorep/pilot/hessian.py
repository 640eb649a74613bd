"""The Hessian of the log density in the latent field, from finite differences of its gradient.

Here "Hessian" is that of the negative log density, and ``scales`` holds a typical conditional
scale for each field coordinate.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from autorep.compilation.density import FIRST_SCALED_TERM, CompiledDensity
from autorep.compilation.transformed_density import ConditionalDensity, TransformedDensity
from autorep.compilation.workspace import KernelAddressTable, Workspace
from autorep.effects.dependencies import Dependencies
from autorep.errors import PilotError
from autorep.options import PilotConfig
from autorep.transforms.conditional import (
    ConditionalTransform,
    PrecisionPacker,
    Preconditioner,
    QuadraticApproximation,
)
from autorep.transforms.kernel import KernelArrays
from autorep.transforms.sparsity import Sparsity, build_traced_pattern, choose_sparsity

# These are in units of each coordinate's scale.
_DIFFERENCE_STEP = 1e-4
_PATTERN_DETECTION_STEP = 0.1
_NEGLIGIBLE_ENTRY = 1e-7
_CONSTANT_HESSIAN_TOLERANCE = 1e-3

_MIN_RELATIVE_STEP = 1e-10  # to the coordinate's magnitude, so that it survives rounding
# One term's Hessian is averaged over as many points as the gradient budget allows.
_GRADIENT_BUDGET = 100
_MIN_POINT_COUNT = 3
_MAX_POINT_COUNT = 12
_NOISE_SLOPE_POINT_COUNT = 3
_MAX_DETECTED_COLUMN_COUNT = 2000  # each costs one gradient
_RELATIVE_DIAGONAL_SHIFTS = 1e-8 * 4.0 ** np.arange(30)


def detect_sparsity(
    density: CompiledDensity, dependencies: Dependencies, point: np.ndarray, scales: np.ndarray
) -> Sparsity:
    """Complete the traced pattern with one finite difference for each untraced column."""
    parameterization = density.parameterization
    pattern = build_traced_pattern(parameterization, dependencies)
    untraced = dependencies.untraced_variables & parameterization.latent_field
    if untraced and sum(variable.size for variable in untraced) <= _MAX_DETECTED_COLUMN_COUNT:
        is_untraced = np.zeros(len(scales), bool)
        for variable in untraced:
            is_untraced[parameterization.get_field_slice(variable)] = True
        detected = _detect_nonzeros(density, np.flatnonzero(is_untraced), point, scales)
        pattern = sp.csr_array(pattern + detected + detected.T)
        untraced = set()
    return choose_sparsity(parameterization, pattern, untraced, dependencies.evaluation_cost)


class HessianEstimator:
    """Fits quadratic approximations to one density, with one sparsity pattern."""

    def __init__(
        self,
        density: CompiledDensity,
        packer: PrecisionPacker,
        config: PilotConfig,
        rng: np.random.Generator,
    ) -> None:
        self.density = density
        self.sparsity = sparsity = packer.sparsity
        self.color_count = int(sparsity.colors.max(initial=-1)) + 1
        self._packer = packer
        self._config = config
        self._rng = rng
        self._field_start = density.parameterization.hyperparameter_count
        diagonal_entries = np.flatnonzero(sparsity.row == sparsity.column)
        self._diagonal_entries = diagonal_entries[np.argsort(sparsity.row[diagonal_entries])]
        self._columns_by_color = _group_indices(sparsity.colors, self.color_count)
        self._entries_by_color = _group_indices(sparsity.colors[sparsity.row], self.color_count)

    @classmethod
    def from_sparsity(
        cls,
        density: CompiledDensity,
        sparsity: Sparsity,
        config: PilotConfig,
        rng: np.random.Generator,
    ) -> HessianEstimator:
        parameterization = density.parameterization
        packer = PrecisionPacker(
            sparsity, parameterization.prior_precision, parameterization.offset_matrix
        )
        return cls(density, packer, config, rng)

    def create_target(
        self, approximation: QuadraticApproximation, preconditioner: Preconditioner | None = None
    ) -> ConditionalDensity:
        preconditioner = preconditioner or Preconditioner.create_identity(self._field_start)
        transform = ConditionalTransform(self._packer, approximation, preconditioner)
        return TransformedDensity(self.density, transform)

    def fit_approximation(self, points: np.ndarray, scales: np.ndarray) -> QuadraticApproximation:
        """Return the quadratic that fits the density on average over ``points``."""
        row_count = self.density.term_count - 1  # row k belongs to term k + 1
        approximation = QuadraticApproximation(
            hessians=np.zeros((row_count, len(self.sparsity.row))),
            linear_terms=np.zeros((row_count, len(scales))),
            noise_slopes=self._estimate_noise_slopes(points[:_NOISE_SLOPE_POINT_COUNT], scales),
            reference_phi=np.median(points[:, : self._field_start], axis=0),
        )
        diagonal = self._diagonal_entries
        hessians = approximation.hessians.copy()
        diagonal_shift = np.zeros(len(scales))
        for term in self.density.field_terms:
            mean = self._estimate_mean_hessian(points, scales, term, approximation)
            mean = self._flip_negative_eigenvalues(mean, scales)
            hessians[term - 1] = self._make_positive_definite(mean, scales)
            diagonal_shift += hessians[term - 1, diagonal] - np.abs(mean[diagonal])
        # A coordinate with neither a Hessian nor an effect's prior would make P singular.
        is_flat = ~hessians[:, diagonal].any(axis=0)
        parameterization = self.density.parameterization
        for effect in parameterization.field_effects:
            is_flat[parameterization.get_field_slice(effect.variable)] = False
        hessians[0, diagonal[is_flat]] = 1 / scales[is_flat] ** 2
        return self.fit_linear_terms(
            replace(approximation, hessians=hessians, diagonal_shift=diagonal_shift), points
        )

    def fit_linear_terms(
        self, approximation: QuadraticApproximation, points: np.ndarray
    ) -> QuadraticApproximation:
        """Return ``approximation`` with ``b = mean(gradient / s) + H mean(x + offset)``."""
        offsets = [self.density.compute_offsets(point) for point in points]
        mean = (points + offsets)[:, self._field_start :].mean(axis=0)
        linear_terms = np.array(
            [self.sparsity.multiply_vector(hessian, mean) for hessian in approximation.hessians]
        )
        for point in points:
            term_scales = approximation.compute_term_scales(point[: self._field_start])
            for term in self.density.field_terms:
                gradient = self._compute_field_gradient(point, term)
                linear_terms[term - 1] += gradient / (term_scales[term - 1] * len(points))
        if not np.isfinite(linear_terms).all():
            raise PilotError("the pilot computed a gradient that is not finite")
        return replace(approximation, linear_terms=linear_terms)

    def _evaluate_term(self, point: np.ndarray, term: int) -> tuple[float, np.ndarray]:
        return self.density.compute_log_density(point, np.arange(self.density.term_count) == term)

    def _compute_field_gradient(self, point: np.ndarray, term: int) -> np.ndarray:
        return self._evaluate_term(point, term)[1][self._field_start :]

    def _draw_signs(self, size: int) -> np.ndarray:
        return self._rng.integers(0, 2, size) * 2.0 - 1

    def _estimate_noise_slopes(self, points: np.ndarray, scales: np.ndarray) -> np.ndarray:
        terms = range(FIRST_SCALED_TERM, self.density.term_count)
        slopes = np.zeros((len(terms), self._field_start))
        if self._config.is_enabled("noise_scaling"):
            for row, term in enumerate(terms):
                slopes[row] = self._estimate_term_slopes(points, scales, term)
        return slopes

    def _estimate_term_slopes(
        self, points: np.ndarray, scales: np.ndarray, term: int
    ) -> np.ndarray:
        """Return ``grad(D) / D`` in ``phi``; ``D`` is the term's second difference in the field."""
        difference = 0.0
        gradient = np.zeros(self._field_start)
        for point in points:
            step = np.pad(self._draw_signs(len(scales)) * scales, (self._field_start, 0))
            for weight, stencil_point in ((1, point + step), (-2, point), (1, point - step)):
                value, term_gradient = self._evaluate_term(stencil_point, term)
                phi_gradient, x_gradient = np.split(term_gradient, [self._field_start])
                difference += weight * value
                # The derivative at a constant x + offset.
                gradient += weight * phi_gradient
                gradient -= weight * self.density.compute_offset_adjoint(stencil_point, x_gradient)
        is_concave = difference < -_NEGLIGIBLE_ENTRY and np.isfinite([difference, *gradient]).all()
        return gradient / difference if is_concave else np.zeros(self._field_start)

    def _estimate_mean_hessian(
        self,
        points: np.ndarray,
        scales: np.ndarray,
        term: int,
        approximation: QuadraticApproximation,
    ) -> np.ndarray:
        """Average the term's Hessian over ``s``, and stop early if it is constant."""
        entry_scales = scales[self.sparsity.row] * scales[self.sparsity.column]
        max_count = np.clip(
            _GRADIENT_BUDGET // (self.color_count + 1), _MIN_POINT_COUNT, _MAX_POINT_COUNT
        )
        total = np.zeros(len(entry_scales))
        point_count = 0
        for point in points:
            hessian = self._compute_finite_differences(point, scales, term)
            hessian /= approximation.compute_term_scales(point[: self._field_start])[term - 1]
            if not np.isfinite(hessian).all():
                continue
            is_constant = point_count == 1 and np.all(
                np.abs(hessian - total) * entry_scales < _CONSTANT_HESSIAN_TOLERANCE
            )
            total += hessian
            point_count += 1
            if is_constant or point_count == max_count:
                break
        if point_count == 0:
            raise PilotError("the pilot computed a Hessian that is not finite")
        return total / point_count

    def _compute_finite_differences(
        self, point: np.ndarray, scales: np.ndarray, term: int
    ) -> np.ndarray:
        """Return the entries of the term's Hessian at ``point``, with one gradient per color."""
        x = point[self._field_start :]
        magnitude = np.abs(x) + np.abs(self.density.compute_offsets(point)[self._field_start :])
        step_sizes = np.maximum(_DIFFERENCE_STEP * scales, _MIN_RELATIVE_STEP * magnitude)
        steps = (x + self._draw_signs(len(x)) * step_sizes) - x  # exactly representable
        gradient = self._compute_field_gradient(point, term)
        values = np.empty(len(self.sparsity.row))
        for columns, entries in zip(self._columns_by_color, self._entries_by_color, strict=True):
            perturbed = point.copy()
            perturbed[self._field_start + columns] += steps[columns]
            difference = gradient - self._compute_field_gradient(perturbed, term)
            values[entries] = (
                difference[self.sparsity.column[entries]] / steps[self.sparsity.row[entries]]
            )
        return values

    def _flip_negative_eigenvalues(self, values: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Applies to a dense matrix only. Unlike a diagonal shift, it keeps small eigenvalues."""
        if 2 * len(values) != len(scales) * (len(scales) + 1):
            return values
        entry_scales = np.outer(scales, scales)
        matrix = self.sparsity.build_matrix(values).toarray() * entry_scales
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        if eigenvalues[0] >= 0:
            return values
        flipped = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T / entry_scales
        return flipped[self.sparsity.row, self.sparsity.column]

    def _make_positive_definite(self, values: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Increase the diagonal until the matrix is positive definite, except for its zero rows.

        It must be so by itself, since the prior precision vanishes as the effects' scales grow.
        """
        diagonal = np.abs(values[self._diagonal_entries])
        is_zero = diagonal * scales**2 < _NEGLIGIBLE_ENTRY
        values = np.where(is_zero[self.sparsity.row] | is_zero[self.sparsity.column], 0.0, values)
        for shift in _RELATIVE_DIAGONAL_SHIFTS:
            values[self._diagonal_entries] = np.where(is_zero, 1.0, diagonal * (1 + shift))
            if self._is_positive_definite(values):
                values[self._diagonal_entries] = np.where(is_zero, 0.0, diagonal * (1 + 2 * shift))
                return values
        raise PilotError("the pilot computed a Hessian that cannot be made positive definite")

    def _is_positive_definite(self, values: np.ndarray) -> bool:
        """Whether the kernel can factor the matrix, without priors or hyperparameters."""
        layout = self.sparsity.layout
        zeros = np.zeros(layout.field_size)
        quadratic = QuadraticApproximation(values[None], zeros[None], np.zeros((0, 0)), np.zeros(0))
        arrays = KernelArrays(
            **self._packer.pack_likelihood(quadratic),
            **Preconditioner.create_identity(0).pack_arrays(layout.order),
        )
        return bool(np.isfinite(Workspace(KernelAddressTable(arrays, layout)).apply_forward(zeros)))


def _detect_nonzeros(
    density: CompiledDensity, columns: np.ndarray, point: np.ndarray, scales: np.ndarray
) -> sp.sparray:
    """Return a square pattern whose rows ``columns`` mark the Hessian's nonzeros."""
    field_start = density.parameterization.hyperparameter_count
    term_mask = np.arange(density.term_count) > 0
    gradient = density.compute_log_density(point, term_mask)[1]
    rows = []
    for column in columns:
        perturbed = point.copy()
        perturbed[field_start + column] += _PATTERN_DETECTION_STEP * scales[column]
        difference = density.compute_log_density(perturbed, term_mask)[1] - gradient
        magnitude = np.abs(difference[field_start:]) * scales
        is_zero = magnitude <= _NEGLIGIBLE_ENTRY * magnitude.max()  # False for NaN
        rows.append(sp.csr_array(~is_zero[None]))
    return sp.eye_array(len(scales), format="csr")[columns].T @ sp.vstack(rows)


def _group_indices(labels: np.ndarray, label_count: int) -> list[np.ndarray]:
    """Return the indices that have each label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, label_count)))[:label_count]
