"""A constant low-rank correction of the correlations that the conditional transform leaves."""

import warnings
from dataclasses import replace

import numpy as np
from scipy.linalg import orth
from scipy.sparse.linalg import lobpcg

from autorep.compilation.transformed_density import ConditionalDensity, with_preconditioner
from autorep.options import PilotConfig

_DIFFERENCE_STEP = 1e-3
_LOBPCG_ITERATIONS = 20
_LOBPCG_TOLERANCE = 1e-4

_MIN_DRAWS_PER_HYPERPARAMETER = 5
_MAX_COVARIANCE_DRAWS = 64
_COUPLING_DRAW_COUNT = 4
# A coupling is strong if its squared norm exceeds this fraction of the Hessian's diagonal entry.
_MIN_COUPLING_FRACTION = 0.1
_COVARIANCE_JITTER = 1e-9
_MIN_EIGENVALUE = 1e-18


def fit_low_rank_correction(
    target: ConditionalDensity, point: np.ndarray, config: PilotConfig, rng: np.random.Generator
) -> ConditionalDensity:
    """Rescale the directions in the latent field whose Hessian eigenvalue at ``point`` is small."""
    if not (config.is_enabled("low_rank_correction") and _is_inexact(target, point, config)):
        return target
    position = target.apply_inverse(point)
    value, gradient = target.compute_log_density(position)
    if not np.isfinite(value):  # the median of the draws need not be in the support
        return target
    field_start = target.parameterization.hyperparameter_count
    field_size = target.parameterization.field_size
    padding = ((0, 0), (field_start, 0))

    def multiply_field_hessian(columns: np.ndarray) -> np.ndarray:
        directions = np.pad(columns.T, padding)
        return _multiply_hessian(target, position, gradient, directions).T[field_start:]

    rank = config.max_field_correction_rank
    if field_size <= rank * _LOBPCG_ITERATIONS / 2:
        hessian = multiply_field_hessian(np.eye(field_size))
        eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
    else:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it need not converge
            eigenvalues, eigenvectors = lobpcg(
                multiply_field_hessian,
                rng.normal(size=(field_size, rank)),
                largest=False,
                maxiter=_LOBPCG_ITERATIONS,
                tol=_LOBPCG_TOLERANCE,
            )
    is_small = (eigenvalues > 0) & (eigenvalues < config.max_corrected_eigenvalue)
    directions = np.pad(np.linalg.qr(eigenvectors[:, is_small]).Q.T, padding)
    return _append_directions(target, directions, eigenvalues[is_small] ** -0.5)


def decorrelate_hyperparameters(
    target: ConditionalDensity, points: np.ndarray, config: PilotConfig, rng: np.random.Generator
) -> ConditionalDensity:
    """Whiten the span of the hyperparameters and of the field directions coupled to them."""
    count = target.parameterization.hyperparameter_count
    if (
        not config.is_enabled("low_rank_correction")
        or not 0 < count <= config.max_decorrelated_hyperparameter_count
        or len(points) < _MIN_DRAWS_PER_HYPERPARAMETER * count
    ):
        return target
    subsample = points[rng.permutation(len(points))[:_MAX_COVARIANCE_DRAWS]]
    positions = np.array([target.apply_inverse(point) for point in subsample])
    values, gradients = map(np.array, zip(*map(target.compute_log_density, positions), strict=True))
    if not np.isfinite(values).all():
        return target
    basis = _find_coupled_subspace(target, positions, gradients)
    if len(basis) < 2:
        return target
    covariance = _estimate_covariance(basis @ positions.T, basis @ gradients.T)
    scales = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(scales, scales)
    if np.linalg.eigvalsh(correlation)[0] > config.min_correlation_eigenvalue:
        return target
    variances, eigenvectors = np.linalg.eigh(covariance)
    return _append_directions(target, eigenvectors.T @ basis, np.sqrt(variances))


def _is_inexact(target: ConditionalDensity, point: np.ndarray, config: PilotConfig) -> bool:
    """Whether couplings were dropped from the Hessian, or its diagonal was shifted noticeably."""
    parameterization = target.parameterization
    if parameterization.field_size == 0:
        return False
    if target.transform.sparsity.is_truncated:
        return True
    scales = target.compute_conditional_scales(point[: parameterization.hyperparameter_count])
    relative_shift = target.transform.quadratic_approximation.diagonal_shift * scales**2
    return np.max(relative_shift) > config.max_relative_diagonal_shift


def _find_coupled_subspace(
    target: ConditionalDensity, positions: np.ndarray, gradients: np.ndarray
) -> np.ndarray:
    """Return orthonormal rows: the hyperparameters' axes, and strongly coupled field directions."""
    size = target.parameterization.size
    count = target.parameterization.hyperparameter_count
    axes = np.eye(count, size)
    hessian_rows = np.mean(
        [
            _multiply_hessian(target, positions[i], gradients[i], axes)
            for i in range(_COUPLING_DRAW_COUNT)
        ],
        axis=0,
    )
    couplings = hessian_rows * (np.arange(size) >= count)
    if len(existing := target.transform.preconditioner.directions):
        couplings -= couplings @ existing.T @ existing
    diagonal = np.abs(np.diag(hessian_rows))
    strong = couplings[np.square(couplings).sum(axis=1) > _MIN_COUPLING_FRACTION * diagonal]
    return np.vstack([axes, orth(strong.T).T]) if len(strong) else axes


def _estimate_covariance(positions: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return the geometric mean of the positions' covariance and the inverse of the gradients'.

    This is nutpie's estimator, which is exact for a Normal. The draws are the columns.
    """
    jitter = _COVARIANCE_JITTER * np.eye(len(positions))
    position_covariance = np.cov(positions) + jitter
    gradient_covariance = np.cov(gradients) + jitter
    root = _compute_matrix_power(gradient_covariance, 0.5)
    inverse_root = _compute_matrix_power(gradient_covariance, -0.5)
    middle = _compute_matrix_power(root @ position_covariance @ root, 0.5)
    return inverse_root @ middle @ inverse_root


def _multiply_hessian(
    target: ConditionalDensity, position: np.ndarray, gradient: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return the Hessian at ``position`` times each row; zeros where the density is not finite."""
    products = np.zeros(directions.shape)
    for product, direction in zip(products, directions, strict=True):
        value, perturbed = target.compute_log_density(position + _DIFFERENCE_STEP * direction)
        if np.isfinite(value):
            product[:] = (gradient - perturbed) / _DIFFERENCE_STEP
    return products


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * np.maximum(eigenvalues, _MIN_EIGENVALUE) ** exponent) @ eigenvectors.T


def _append_directions(
    target: ConditionalDensity, directions: np.ndarray, scales: np.ndarray
) -> ConditionalDensity:
    """``directions`` must be orthogonal to those that ``target`` has."""
    previous = target.transform.preconditioner
    preconditioner = replace(
        previous,
        directions=np.vstack([*previous.directions, directions]),
        direction_scales=np.append(previous.direction_scales, scales),
    )
    return with_preconditioner(target, preconditioner)
