"""Assertions on the convergence and the moments of posterior draws."""

import arviz as az
import numpy as np
import xarray as xr

from autorep.diagnostics.convergence import compute_worst_diagnostics


def assert_converged(idata):
    worst = compute_worst_diagnostics(idata["posterior"].to_dataset())
    assert worst["rhat"].max() < 1.01
    assert worst["ess_bulk"].min() > 400
    assert idata["sample_stats"]["diverging"].mean() <= 1 / 1000


def assert_mean(draws, expected):
    """Assert that the mean of ``draws`` is within 4 Monte Carlo standard errors of ``expected``."""
    standard_error = az.mcse(xr.Dataset({"x": draws}), method="mean")["x"]
    np.testing.assert_array_less(abs(draws.mean(("chain", "draw")) - expected), 4 * standard_error)
