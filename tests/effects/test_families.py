"""Each distribution family keeps its density under reparameterization, and samples efficiently."""

import numpy as np
import pymc as pm
import pytest

import autorep
from tests.health import assert_converged
from tests.identity import assert_density_identity
from tests.models import TWELVE_OBSERVATIONS

ADJACENCY = np.eye(6, k=1) + np.eye(6, k=-1) + np.eye(6, k=3) + np.eye(6, k=-3)
# Each function takes a scale, and returns six effects.
QUICK_PRIORS = {
    "scaled car": lambda tau: tau * pm.CAR("x", np.zeros(6), ADJACENCY, 0.9, 1),
    "icar": lambda tau: tau * pm.ICAR("x", ADJACENCY),
    "ar2": lambda tau: pm.AR(
        "x",
        pm.Normal("rho", 0, 0.3, shape=3),
        tau,
        constant=True,
        init_dist=pm.Normal.dist(shape=2),
        shape=6,
    ),
}
LONG_PRIORS = {
    "car": lambda tau: pm.CAR("x", np.zeros(6), ADJACENCY, pm.Beta("alpha", 2, 2), 1 / tau**2),
    "zero sum, two axes": lambda tau: pm.ZeroSumNormal(
        "x", tau, n_zerosum_axes=2, shape=(2, 3)
    ).ravel(),
    "scaled truncated": lambda tau: tau * pm.TruncatedNormal("x", lower=-1 / tau, shape=6),
    "scaled walk": lambda tau: (
        tau * pm.GaussianRandomWalk("x", 0.1, init_dist=pm.Normal.dist(), shape=6)
    ),
    "gp": lambda tau: pm.gp.Latent(cov_func=tau**2 * pm.gp.cov.Matern32(1, 2)).prior(
        "x", np.arange(6.0)[:, None]
    ),
    "mv student": lambda tau: pm.MvStudentT("x", nu=5, scale=tau**2 * (np.eye(6) + 0.3)),
    "scaled exponential": lambda tau: tau * pm.Exponential("x", 1, shape=6),
    "weibull": lambda tau: pm.Weibull("x", 2, tau, shape=6),
    "inverse gamma": lambda tau: pm.InverseGamma("x", 2 + tau, 3, shape=6),
    "half student": lambda tau: pm.HalfStudentT("x", 4, tau, shape=6),
    "two bounds": lambda tau: pm.TruncatedNormal("x", 0.5, tau, lower=-1, upper=2, shape=6),
}


@pytest.mark.parametrize(
    "name", [*QUICK_PRIORS, *(pytest.param(name, marks=pytest.mark.long) for name in LONG_PRIORS)]
)
def test_sample_converges_and_keeps_density_for_prior_family(name):
    build_effects = (QUICK_PRIORS | LONG_PRIORS)[name]
    with pm.Model() as model:
        mean = pm.Normal("mu") + build_effects(pm.HalfNormal("tau"))
        pm.Normal("y", mean, 0.5, observed=[0.1, 0.9, 1.4, 0.3, 1.1, 1.9])
    idata = autorep.sample(model=model, random_seed=1, quiet=True)
    plan = autorep.Plan.from_idata(idata)
    assert plan.method == "conditional"
    assert len(plan.effects) == 1
    assert not plan.skipped
    assert_converged(idata)
    assert_density_identity(model, autorep.reparameterize(model, plan))
    assert_density_identity(
        model,
        autorep.reparameterize(model, autorep.make_plan(model, method="partial")),
        jitter_scale=0.01,
    )


def build_batched_series(kind):
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", shape=2)
        mu = pm.Normal("mu", shape=2)
        if kind == "walk":
            init_dist = pm.Normal.dist(mu**2, [1, 3])
            x = pm.GaussianRandomWalk("x", mu, sigma, init_dist=init_dist, shape=(2, 6))
        else:
            init_dist = pm.Normal.dist(mu, [1, 3])
            rho = pm.Normal("rho", 0, 0.3, shape=(2, 3))
            x = pm.AR("x", rho, sigma, constant=True, init_dist=init_dist, shape=(2, 6))
        pm.Normal("y", x.ravel(), observed=TWELVE_OBSERVATIONS)
    return model


@pytest.mark.parametrize("kind", ["walk", "autoregression"])
def test_reparameterize_keeps_density_of_batched_series(kind):
    model = build_batched_series(kind)
    plan = autorep.make_plan(model, method="partial", measure="counts", quiet=True)
    assert_density_identity(model, autorep.reparameterize(model, plan), jitter_scale=0.1)
