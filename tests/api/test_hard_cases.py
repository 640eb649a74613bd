"""Convergence on models with reported sampling problems, and on degenerate data."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import autorep
from tests.hard_cases import HARD_CASES
from tests.health import assert_converged, assert_mean

MEAN_LOG_HALF_NORMAL = -(np.euler_gamma + np.log(2)) / 2  # E[log |z|]


def compute_ar1_posterior_means(model):
    """Return E[rho], E[log sigma_x] and E[log sigma_y], by a Kalman filter and quadrature."""
    y = model.rvs_to_values[model["y"]].data
    axes = (np.linspace(0.2, 0.9, 36), np.linspace(-0.7, 0.4, 45), np.linspace(-9, 0.2, 70))
    rho, log_sigma_x, log_sigma_y = np.meshgrid(*axes, indexing="ij", sparse=True)
    state_variance = np.exp(2 * log_sigma_x)
    noise_variance = np.exp(2 * log_sigma_y)
    # The filter runs on y and on a column of ones, so that alpha integrates out in closed form.
    variance = state_variance / (1 - rho**2)
    mean_y = mean_1 = 0.0
    log_det = sum_yy = sum_y1 = sum_11 = 0.0
    for value in y:
        total_variance = variance + noise_variance
        residual_y = value - mean_y
        residual_1 = 1 - mean_1
        log_det = log_det + np.log(total_variance)
        sum_yy = sum_yy + residual_y**2 / total_variance
        sum_y1 = sum_y1 + residual_y * residual_1 / total_variance
        sum_11 = sum_11 + residual_1**2 / total_variance
        gain = variance / total_variance
        mean_y = rho * (mean_y + gain * residual_y)
        mean_1 = rho * (mean_1 + gain * residual_1)
        variance = rho**2 * variance * (1 - gain) + state_variance
    alpha_precision = sum_11 + 1 / 4
    log_likelihood = -(log_det + sum_yy - sum_y1**2 / alpha_precision + np.log(alpha_precision)) / 2
    log_prior = np.log(rho * (1 - rho)) - (state_variance + noise_variance) / 8
    log_density = log_likelihood + log_prior + log_sigma_x + log_sigma_y
    weights = np.exp(log_density - log_density.max())
    return [(weights * each).sum() / weights.sum() for each in (rho, log_sigma_x, log_sigma_y)]


def list_exact_means(name, model, draws):
    """Return pairs of a statistic's draws and its exact posterior mean, where that is known."""
    if name == "ar1_state_with_noise":
        statistics = (draws["rho"], np.log(draws["sigma_x"]), np.log(draws["sigma_y"]))
        return zip(statistics, compute_ar1_posterior_means(model), strict=True)
    if name == "lognormal_funnel":
        return [(np.log(draws["scale"]), 0), (np.log(draws["x"]), -10)]
    if name.startswith("funnel_tiny_initial_scale"):
        z = (draws["x"] - 1000 * name.endswith("mean")) / draws["scale"]
        return [(np.log(draws["scale"]), MEAN_LOG_HALF_NORMAL), (z**2, 1)]
    if name == "nested_priors_named_dims":
        return [(np.log(draws["sigma"] / 0.1), MEAN_LOG_HALF_NORMAL), (draws["beta"] ** 2, 0.02)]
    return []


@pytest.mark.parametrize("name", HARD_CASES)
def test_sample_converges_to_exact_means_on_reported_case(name):
    model = HARD_CASES[name]()
    idata = autorep.sample(model=model, random_seed=1, quiet=True)
    assert_converged(idata)
    for draws, expected in list_exact_means(name, model, idata["posterior"]):
        assert_mean(draws, expected)


def build_grouped_model(group_sizes, effects, likelihood="normal"):
    """``effects`` has the true effect of each group, or is the scale at which to draw them."""
    group_count = len(group_sizes)
    rng = np.random.default_rng(group_count)
    group = np.repeat(np.arange(group_count), group_sizes)
    true_effects = np.array(effects) if np.ndim(effects) else rng.normal(0, effects, group_count)
    true_eta = true_effects[group]
    with pm.Model(coords={"group": range(group_count)}) as model:
        mu = pm.Normal("mu", 0, 3)
        tau = pm.HalfNormal("tau", 2)
        eta = pm.Normal("theta", mu, tau, dims="group")[pm.Data("index", group)]
        if likelihood == "normal":
            observed = pm.Data("observed", rng.normal(true_eta))
            pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=observed)
        elif likelihood == "poisson":
            observed = pm.Data("observed", rng.poisson(np.exp(true_eta)))
            pm.Poisson("y", pt.exp(eta), observed=observed)
        else:
            observed = pm.Data("observed", 1 * (rng.logistic(true_eta) > 0))
            pm.Bernoulli("y", logit_p=eta, observed=observed)
    return model


def build_several_noise_scales():
    rng = np.random.default_rng(1)
    group = np.tile(np.arange(30), 3)
    instrument = np.repeat(np.arange(3), 30)
    y = rng.normal(rng.normal(size=30)[group], np.array([0.3, 0.6, 2])[instrument])
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu"), pm.HalfNormal("tau"), shape=30)
        pm.Normal("y", theta[group], pm.HalfNormal("sigma", 2, shape=3)[instrument], observed=y)
    return model


def build_collinear_lines():
    rng = np.random.default_rng(2)
    group = np.repeat(np.arange(12), 6)
    year = np.tile(np.arange(2015.0, 2021), 12)
    y = rng.normal(rng.normal(size=12)[group] + 0.3 * (year - 2018))
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu_a", 0, 1000), pm.HalfNormal("tau_a", 2), shape=12)
        b = pm.Normal("b", pm.Normal("mu_b"), pm.HalfNormal("tau_b", 0.001), shape=12)
        pm.Normal("y", a[group] + b[group] * year, pm.HalfNormal("sigma"), observed=y)
    return model


def build_saturating_curves():
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(8), 6)
    dose = np.tile([0.3, 1, 2, 4, 8, 16], 8)
    emax = rng.normal(10, 1, 8)
    ec50 = rng.lognormal(1, 0.3, 8)
    y = rng.normal(emax[group] * dose / (ec50[group] + dose), 0.4)
    with pm.Model() as model:
        emax = pm.Normal("emax", pm.Normal("mu_emax", 10, 5), pm.HalfNormal("tau_emax", 2), shape=8)
        ec50 = pm.LogNormal("ec50", pm.Normal("mu_ec50"), pm.HalfNormal("tau_ec50", 0.5), shape=8)
        pm.Normal(
            "y", emax[group] * dose / (ec50[group] + dose), pm.HalfNormal("sigma"), observed=y
        )
    return model


SYNTHETIC_CASES = {
    "three groups": lambda: build_grouped_model([4, 30, 9], 2.0),
    "four groups": lambda: build_grouped_model([2, 2, 50, 3], 1.0),
    "zero scale": lambda: build_grouped_model([20] * 15, 0.0),
    "one observation per group": lambda: build_grouped_model([1] * 30, 1.0),
    "all-zero counts": lambda: build_grouped_model(
        [5] * 8, [-9, -9, -9, 0, 1, 1, 2, 0.5], "poisson"
    ),
    "perfect separation": lambda: build_grouped_model(
        [12] * 8, [-9, 9, 9, 0, 1, -1, 0, 0.5], "bernoulli"
    ),
    "several noise scales": build_several_noise_scales,
    "collinear lines": build_collinear_lines,
    "saturating curves": build_saturating_curves,
}


@pytest.mark.parametrize("name", SYNTHETIC_CASES)
def test_sample_converges_on_synthetic_case(name):
    assert_converged(autorep.sample(model=SYNTHETIC_CASES[name](), random_seed=1, quiet=True))
