"""Random quadratic approximations with the sparsity patterns of common designs."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from autorep.transforms.cholesky_layout import choose_layout
from autorep.transforms.conditional import QuadraticApproximation
from autorep.transforms.sparsity import Sparsity, create_sparsity

HYPERPARAMETER_COUNT = 3
DESIGN_KINDS = ["nested", "crossed", "slopes", "series", "dense"]
_ROW_COUNT = 80


class Problem(NamedTuple):
    rng: np.random.Generator
    prior_hessian: np.ndarray
    likelihood_hessian: np.ndarray
    sparsity: Sparsity
    approximation: QuadraticApproximation


def generate_problem(kind):
    rng = np.random.default_rng(DESIGN_KINDS.index(kind))
    design = _generate_design_matrix(kind, rng)
    size = design.shape[1]
    hessians = [np.diag(rng.uniform(0.5, 2, size)), design.T @ design]
    pattern = sp.csr_array(abs(design.T) @ abs(design) + np.eye(size))
    sparsity = create_sparsity(choose_layout(pattern, 1e9), pattern)
    approximation = QuadraticApproximation(
        hessians=np.array([hessian[sparsity.row, sparsity.column] for hessian in hessians]),
        linear_terms=rng.normal(size=(2, size)),
        noise_slopes=0.2 * rng.normal(size=(1, HYPERPARAMETER_COUNT)),
        reference_phi=rng.normal(size=HYPERPARAMETER_COUNT),
    )
    return Problem(rng, *hessians, sparsity, approximation)


def _generate_design_matrix(kind, rng):
    """Return a row for each observation and a column for each coordinate of the latent field."""
    group = rng.integers(24, size=_ROW_COUNT)
    one_hot = np.eye(24)[group]
    blocks = {
        "nested": [one_hot, np.eye(8)[group // 3], np.ones((_ROW_COUNT, 1))],
        "crossed": [
            one_hot,
            np.eye(20)[rng.integers(20, size=_ROW_COUNT)],
            rng.normal(size=(_ROW_COUNT, 2)),
        ],
        "slopes": [one_hot, one_hot * rng.normal(size=(_ROW_COUNT, 1))],
        "series": [np.eye(30)[group] - 0.8 * np.eye(30)[group + 1]],
        "dense": [rng.normal(size=(_ROW_COUNT, 7))],
    }
    return np.hstack(blocks[kind])
