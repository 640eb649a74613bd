"""Betancourt's Normal hierarchy for any design, and its exact posterior."""

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike


def build_normal_model(counts: ArrayLike, sigma: float, y: np.ndarray) -> pm.Model:
    """Data and shapes are in pm.Data and dims, so that all designs share one compilation."""
    with pm.Model(coords={"group": range(len(counts))}) as model:
        group = pm.Data("index", np.repeat(np.arange(len(counts)), counts))
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5), dims="group")
        pm.Normal("y", theta[group], pm.Data("sigma", float(sigma)), observed=pm.Data("data", y))
    return model


def compute_log_tau_moments(model: pm.Model) -> tuple[float, float]:
    """Return the posterior mean and sd of log tau for a model from `build_normal_model`.

    theta and mu are integrated out analytically, and tau by quadrature.
    """
    group, y, sigma = (model[name].get_value() for name in ("index", "data", "sigma"))
    counts = np.bincount(group)
    means = np.bincount(group, y) / counts
    log_tau = np.linspace(-20, 4, 4001)
    variance = np.exp(2 * log_tau)
    weights = 1 / (variance[:, None] + sigma**2 / counts)
    precision = 1 / 25 + weights.sum(1)
    weighted_sum = weights @ means
    deviance = weights @ means**2 - weighted_sum**2 / precision
    deviance += np.log(precision) - np.log(weights).sum(1)
    log_density = -deviance / 2 - variance / 50 + log_tau
    density = np.exp(log_density - log_density.max())
    mean = np.average(log_tau, weights=density)
    return mean, np.sqrt(np.average((log_tau - mean) ** 2, weights=density))
