"""The kernel, compared with a dense implementation of the conditional transform."""

from functools import partial

import numpy as np
import pytest
from scipy.linalg import solve_triangular

from autorep.compilation.workspace import KernelAddressTable, Workspace
from autorep.transforms import kernel
from autorep.transforms.conditional import ConditionalTransform, PrecisionPacker, Preconditioner
from autorep.transforms.marginal import fit_marginal_transform
from tests.identity import estimate_jacobian
from tests.transforms.designs import DESIGN_KINDS, HYPERPARAMETER_COUNT, generate_problem


def generate_preconditioner(field_size, rng):
    """Return a preconditioner with a marginal transform, tail transforms and a low-rank part."""
    marginal = fit_marginal_transform(
        lambda x: (x - np.exp(2 * x) / 2, 1 - np.exp(2 * x)), 0.0, 1.0
    )
    directions = np.linalg.qr(rng.normal(size=(HYPERPARAMETER_COUNT + field_size, 2))).Q.T
    tail_weights = rng.uniform(size=field_size) * (rng.random(field_size) < 0.5)
    return Preconditioner(
        center=rng.normal(size=HYPERPARAMETER_COUNT),
        scale=rng.uniform(0.2, 0.5, HYPERPARAMETER_COUNT),
        marginal_transforms={1: marginal},
        tail_weights=tail_weights,
        directions=directions,
        direction_scales=np.array([1.5, 0.4]),
    )


def create_workspace(problem, preconditioner=None):
    preconditioner = preconditioner or Preconditioner.create_identity(HYPERPARAMETER_COUNT)
    packer = PrecisionPacker(problem.sparsity)
    transform = ConditionalTransform(packer, problem.approximation, preconditioner)
    return Workspace(KernelAddressTable(transform.pack_arrays(), transform.layout))


def compute_forward_outputs(workspace, position):
    """Return the point, followed by the log Jacobian."""
    log_jacobian = workspace.apply_forward(position)
    return np.append(workspace.point, log_jacobian)


@pytest.mark.parametrize("kind", DESIGN_KINDS)
def test_apply_forward_matches_dense_implementation(kind):
    problem = generate_problem(kind)
    approximation = problem.approximation
    order = problem.sparsity.layout.order
    phi = problem.rng.normal(size=HYPERPARAMETER_COUNT)
    w = problem.rng.normal(size=len(order))
    term_scale = np.exp(approximation.noise_slopes[0] @ (phi - approximation.reference_phi))
    precision = problem.prior_hessian + term_scale * problem.likelihood_hessian
    linear_term = approximation.linear_terms[0] + term_scale * approximation.linear_terms[1]
    lower = np.linalg.cholesky(precision[np.ix_(order, order)])
    y = solve_triangular(lower, linear_term[order], lower=True)
    x = solve_triangular(lower.T, y + w)[np.argsort(order)]

    actual = compute_forward_outputs(create_workspace(problem), np.append(phi, w))
    np.testing.assert_allclose(actual, [*phi, *x, -np.log(np.diag(lower)).sum()], rtol=1e-9)


@pytest.mark.parametrize("kind", DESIGN_KINDS)
def test_log_jacobian_and_adjoint_match_finite_differences(kind):
    problem = generate_problem(kind)
    field_size = problem.sparsity.layout.field_size
    workspace = create_workspace(problem, generate_preconditioner(field_size, problem.rng))
    position = problem.rng.normal(size=HYPERPARAMETER_COUNT + field_size)
    output_adjoint = problem.rng.normal(size=len(position) + 1)
    jacobian = estimate_jacobian(partial(compute_forward_outputs, workspace), position, step=1e-6)
    expected_log_jacobian = np.linalg.slogdet(jacobian[:-1]).logabsdet
    assert workspace.apply_forward(position) == pytest.approx(expected_log_jacobian, abs=1e-6)

    gradient = np.zeros(len(position))
    addresses = [each.ctypes.data for each in (output_adjoint, output_adjoint[-1:], gradient)]
    status = kernel.compile_kernel().apply_adjoint.ctypes(*workspace.user_data.tolist(), *addresses)
    assert status == kernel.SUCCESS
    np.testing.assert_allclose(gradient, output_adjoint @ jacobian, rtol=1e-5, atol=1e-6)


def test_apply_forward_returns_nan_when_precision_is_indefinite():
    problem = generate_problem("nested")
    problem.approximation.hessians[0] *= -1
    w = np.zeros(problem.sparsity.layout.field_size)
    position = np.append(problem.approximation.reference_phi, w)
    assert np.isnan(create_workspace(problem).apply_forward(position))
