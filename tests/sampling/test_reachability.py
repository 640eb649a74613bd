"""Regions of the posterior in which the conditional transform loses precision."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import autorep
from autorep.errors import UnreachableRegionError
from autorep.options import REFINEMENTS, PilotConfig
from tests.health import assert_mean
from tests.models import TWELVE_OBSERVATIONS, sample_posterior
from tests.pilot_hooks import disable_pilot_reachability_checks


def build_random_walk_model(form):
    with pm.Model() as model:
        tau = pt.exp(pm.Normal("log_tau", -8, 7))
        scales = pt.concatenate([pt.ones(1), tau * pt.ones(9)])
        if form == "noncentered":
            states = pt.cumsum(pm.Normal("z", shape=10) * scales)
        elif form == "increments":
            states = pt.cumsum(pm.Normal("steps", 0, scales))
        else:
            states = pm.GaussianRandomWalk("x", 0, tau, init_dist=pm.Normal.dist(), shape=10)
        pm.Normal("y", states, 1, observed=TWELVE_OBSERVATIONS[:10])
    return model


def compute_walk_tail_probability():
    """Return P(log_tau < -18), by quadrature."""
    grid = np.linspace(-50, 10, 601)
    steps = np.minimum.outer(np.arange(10), np.arange(10))
    density = stats.norm.pdf(grid, -8, 7) * [
        stats.multivariate_normal(cov=1 + np.exp(2 * each) * steps + np.eye(10)).pdf(
            TWELVE_OBSERVATIONS[:10]
        )
        for each in np.minimum(grid, 5)
    ]
    return density[grid < -18].sum() / density.sum()


@pytest.mark.parametrize("form", ["noncentered", "increments", "centered"])
def test_sample_reaches_lower_tail_of_walk_scale(form):
    idata = autorep.sample(model=build_random_walk_model(form), random_seed=0, quiet=True)
    assert idata["autorep"].attrs["method"] == "noncentered"
    assert_mean(1.0 * (idata.posterior["log_tau"] < -18), compute_walk_tail_probability())


def test_sample_raises_when_explicit_method_cannot_reach_region():
    with pytest.raises(UnreachableRegionError, match="'conditional' cannot be used.*log_tau=-"):
        sample_posterior(build_random_walk_model("centered"), method="conditional")


def test_sample_falls_back_when_only_final_run_detects_unreachable_region(monkeypatch):
    disable_pilot_reachability_checks(monkeypatch)
    config = PilotConfig(
        enabled_refinements=REFINEMENTS - {"marginal_transforms"},
        max_divergence_rate=np.inf,
        max_depth_hit_rate=np.inf,
        max_autocorrelation=np.inf,
    )
    model = build_random_walk_model("centered")
    idata = autorep.sample(model=model, pilot_config=config, random_seed=0, quiet=True)
    plan = autorep.Plan.from_idata(idata)
    assert plan.method == "noncentered"
    assert "loses precision" in plan.reason
    assert_mean(1.0 * (idata.posterior["log_tau"] < -18), compute_walk_tail_probability())


def test_sample_keeps_method_when_boundary_belongs_to_model():
    with pm.Model() as model:
        tau = pm.HalfNormal("tau")
        pm.Potential("bound", pt.switch(tau < 1, 0, -np.inf))
        pm.Normal("y", pm.Normal("theta", 0, tau, shape=12), 1, observed=TWELVE_OBSERVATIONS)
    assert 0.99 < sample_posterior(model, method="conditional")["tau"].max() < 1
