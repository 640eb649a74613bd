import numpy as np
import pytest

import autorep
from examples.case_studies import CASE_STUDIES, NORMAL_DESIGNS, simulate_normal_data
from tests.health import assert_converged, assert_mean


def compute_exact_means(counts, sigma):
    """Return E[mu], E[tau] and E[log tau], integrating theta and mu analytically."""
    group_index, y = simulate_normal_data(counts, sigma)
    counts = np.array(counts)
    has_data = counts > 0
    group_means = np.bincount(group_index, y, len(counts))[has_data] / counts[has_data]
    log_tau = np.linspace(-20, 4, 20_001)
    tau = np.exp(log_tau)
    weights = 1 / (tau[:, None] ** 2 + sigma**2 / counts[has_data])
    mu_precision = 1 / 25 + weights.sum(1)
    weighted_sum = weights @ group_means
    deviance = weights @ group_means**2 - weighted_sum**2 / mu_precision
    deviance += np.log(mu_precision) - np.log(weights).sum(1)
    log_density = -deviance / 2 - tau**2 / 50 + log_tau
    density = np.exp(log_density - log_density.max())
    quantities = (weighted_sum / mu_precision, tau, log_tau)
    return [np.average(values, weights=density) for values in quantities]


def assert_exact_means(idata, design_name):
    posterior = idata["posterior"]
    quantities = (posterior["mu"], posterior["tau"], np.log(posterior["tau"]))
    expected_means = compute_exact_means(*NORMAL_DESIGNS[design_name])
    for draws, expected in zip(quantities, expected_means, strict=True):
        assert_mean(draws, expected)


@pytest.mark.parametrize("name", CASE_STUDIES)
def test_sample_with_defaults_converges_and_matches_exact_means(name):
    idata = autorep.sample(model=CASE_STUDIES[name](), random_seed=1, quiet=True)
    assert_converged(idata)
    if name in NORMAL_DESIGNS:
        assert_exact_means(idata, name)


@pytest.mark.parametrize("method", ["partial", "threshold", "noncentered"])
def test_sample_with_elementwise_method_matches_exact_means(method):
    idata = autorep.sample(model=CASE_STUDIES["weak"](), method=method, random_seed=1, quiet=True)
    assert_exact_means(idata, "weak")


def test_make_plan_with_counts_centers_only_groups_above_threshold():
    plan = autorep.make_plan(CASE_STUDIES["unbalanced"](), method="threshold", measure="counts")
    summary = plan.summary()
    assert plan.threshold == 25
    assert summary["count"].tolist() == NORMAL_DESIGNS["unbalanced"][0]
    assert summary["centering"].tolist() == [0, 0, 1, 0, 0, 0, 1, 0, 0]


def test_make_plan_computes_informativeness_as_data_precision_over_prior_precision():
    counts, sigma = NORMAL_DESIGNS["unbalanced"]
    plan = autorep.make_plan(CASE_STUDIES["unbalanced"](), random_seed=1)
    summary = plan.summary()
    tau = plan.effects[0].scale
    np.testing.assert_allclose(summary["informativeness"], tau**2 * counts / sigma**2, rtol=1e-5)
    np.testing.assert_allclose(summary["centering"], 1 - 1 / (1 + summary["informativeness"]))
    assert np.log(tau[0]) == pytest.approx(compute_exact_means(counts, sigma)[2], abs=0.5)
