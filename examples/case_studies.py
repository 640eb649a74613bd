"""The models of two tutorials that choose a parameterization manually, on simulated data.

The designs are from Michael Betancourt's case study "Hierarchical Modeling" and Ben Goodrich's
StanCon 2018 tutorial "(Moderately) Advanced Hierarchical Models".
"""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import autorep

# The observation count of each group, and the known noise sd.
NORMAL_DESIGNS = {
    "funnel, one group": ([0], 1.0),
    "funnel": ([0] * 9, 1.0),
    "weak": ([1] * 9, 10.0),
    "strong": ([1] * 9, 0.1),
    "unbalanced": ([10, 5, 1000, 10, 1, 5, 100, 10, 5], 10.0),
    "two groups": ([1, 1], 0.1),
}


def simulate_normal_data(counts, sigma, seed=0):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(len(counts)), counts)
    return group, rng.normal(rng.normal(4.5, 3.5, len(counts))[group], sigma)


def build_normal_model(counts, sigma, seed=0):
    group, y = simulate_normal_data(counts, sigma, seed)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5)
        theta = pm.Normal("theta", mu, tau, shape=len(counts))
        if len(y):
            pm.Normal("y", theta[group], pm.Data("sigma", sigma), observed=y)
    return model


def build_multivariate_model(sigma, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.normal(rng.normal([-2.2, 1.8, 2.3], [1.1, 0.7, 0.3], (9, 3)), sigma)
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=4, sd_dist=pm.HalfNormal.dist(5))
        theta = pm.MvNormal("theta", pm.Normal("mu", 0, 5, shape=3), chol=chol, shape=(9, 3))
        pm.Normal("y", theta, pm.Data("sigma", sigma), observed=y)
    return model


def simulate_converter_data(seed=0):
    """Simulate 1,100 counts from 21 experiments of 5 to 109 observations each."""
    rng = np.random.default_rng(seed)
    sizes = np.linspace(5, 109, 21)
    sizes[1:-1] *= (1100 - 5 - 109) / sizes[1:-1].sum()
    experiment = np.repeat(np.arange(21), np.diff(np.round(sizes.cumsum()), prepend=0).astype(int))
    log_temperature, log_input = rng.normal(0, 0.25, 21), rng.normal(1, 0.5, 1100)
    log_psi = rng.normal(0.2, 0.1, 21) + 1.3 * log_temperature
    return (
        experiment,
        log_input,
        log_temperature,
        rng.poisson(np.exp(log_psi[experiment] + log_input)),
    )


def build_converter_model(step, seed=0):
    """Step 1 has one gain, step 2 a gain for each experiment, and step 3 adds temperature."""
    experiment, log_input, log_temperature, counts = simulate_converter_data(seed)
    prior_scale = np.log(2 if step == 3 else 10)
    with pm.Model() as model:
        log_psi = pm.Normal("mu", 0, prior_scale) * np.ones(21)
        if step > 1:
            log_psi = pm.Normal("log_psi", log_psi, pm.HalfNormal("tau", prior_scale / 2))
        if step > 2:
            log_psi = log_psi + pm.Normal("gamma", 1.25, 0.25) * log_temperature
        pm.Poisson("count", pt.exp(log_psi[experiment] + log_input), observed=counts)
    return model


def build_group_noise_model(seed=0):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(12), 8)
    y = rng.normal(rng.normal(1, 0.7, 12)[group], rng.exponential(1, 12)[group])
    with pm.Model() as model:
        alpha = pm.Normal("alpha_j", pm.Normal("alpha", 0, 5), pm.HalfNormal("tau", 2), shape=12)
        sigma = pm.Exponential("sigma_j", 1 / pm.Exponential("sigma", 1), shape=12)
        pm.Normal("y", alpha[group], sigma[group], observed=y)
    return model


def build_noisy_coefficient_model(seed=0):
    """A logistic regression whose coefficient on age is a noisy linear function of income."""
    rng = np.random.default_rng(seed)
    age, income = rng.normal(size=(2, 300))
    y = rng.random(300) < 1 / (1 + np.exp(-0.3 - rng.normal(0.5 + 0.4 * income, 0.3) * age))
    with pm.Model() as model:
        beta_mean = pm.Normal("gamma") + pm.Normal("delta") * income
        beta = pm.Normal("beta", beta_mean, pm.HalfNormal("tau", 0.5))
        pm.Bernoulli("y", logit_p=pm.Normal("alpha") + beta * age, observed=y)
    return model


def build_correlated_model(split_variance, seed=0):
    """Intercepts and slopes as ``mu + sigma * L @ u``.

    With ``split_variance``, ``sigma**2`` is a total variance times Dirichlet proportions.
    """
    rng = np.random.default_rng(seed)
    subject, day = np.repeat(np.arange(18), 10), np.tile(np.arange(10), 18)
    true_coefficients = rng.normal([2.5, 0.1], [0.25, 0.06], (18, 2))
    y = rng.normal(true_coefficients[subject, 0] + true_coefficients[subject, 1] * day, 0.25)
    with pm.Model() as model:
        if split_variance:
            sigma = pm.Exponential("total", 2) * pt.sqrt(2 * pm.Dirichlet("split", np.ones(2)))
        else:
            sigma = pm.Exponential("sigma", 2, shape=2)
        deviations = sigma[:, None] * (pm.LKJCorr("L", n=2, eta=2) @ pm.Normal("u", shape=(2, 18)))
        line = pm.Deterministic("line", pm.Normal("mu", 0, 5, shape=(2, 1)) + deviations)
        mean = line[0, subject] + line[1, subject] * day
        pm.Normal("y", mean, pm.Exponential("noise", 1), observed=y)
    return model


CASE_STUDIES = {
    name: partial(build_normal_model, *design) for name, design in NORMAL_DESIGNS.items()
} | {
    "multivariate, weak": partial(build_multivariate_model, 10.0),
    "multivariate, strong": partial(build_multivariate_model, 0.1),
    "converter, one gain": partial(build_converter_model, 1),
    "converter, by experiment": partial(build_converter_model, 2),
    "converter, with temperature": partial(build_converter_model, 3),
    "group noise": build_group_noise_model,
    "noisy coefficient": build_noisy_coefficient_model,
    "correlated effects": partial(build_correlated_model, False),
    "covariance from parts": partial(build_correlated_model, True),
}

if __name__ == "__main__":
    for name, build_model in CASE_STUDIES.items():
        idata = autorep.sample(model=build_model(), random_seed=1, quiet=True)
        print(f"{name}: {autorep.diagnose(idata)}")
