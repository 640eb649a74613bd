"""Outlier distances of heavy-tailed effects, and the choice of the final run's integrator."""

import numpy as np
import pymc as pm
import pytest

import autorep
from tests.hard_cases import HARD_CASES
from tests.health import assert_converged
from tests.models import SHORT_RUN_OPTIONS, SIX_OBSERVATIONS
from tests.pilot_hooks import (
    assert_plan_keeps_density,
    build_transformed_density,
    compute_conditional_effects,
)


def test_conditional_transform_does_not_shrink_outlier_of_heavy_tailed_effect():
    y = np.array([-0.1, 0.0, 0.1, 0.05, -0.05, 8.0])
    with pm.Model() as model:
        theta = pm.StudentT("theta", nu=3, mu=pm.Normal("mu"), sigma=pm.HalfNormal("tau"), shape=6)
        pm.Normal("y", theta, 0.5, observed=y)
    idata = autorep.sample(model=model, method="conditional", **SHORT_RUN_OPTIONS)
    plan = autorep.Plan.from_idata(idata)
    assert_plan_keeps_density(model, plan)
    at_small_tau, at_large_tau = compute_conditional_effects(model, plan, tau_values=(0.2, 2))
    np.testing.assert_allclose([at_small_tau[-1], at_large_tau[-1]], 8, atol=0.3)
    assert np.ptp(at_small_tau[:-1]) < np.ptp(at_large_tau[:-1]) / 2


def test_outlier_distances_are_zero_when_groups_share_data_with_other_effect():
    with pm.Model() as model:
        a = pm.StudentT("a", nu=4, sigma=pm.HalfNormal("tau"), shape=6)
        b = pm.Normal("b", 0, pm.HalfNormal("s"), shape=6)
        pm.Normal("y", a + b, 0.01, observed=SIX_OBSERVATIONS)
    density = build_transformed_density(model, autorep.make_plan(model, random_seed=1, quiet=True))
    (distances,) = density.parameterization.outlier_distances.values()
    np.testing.assert_array_equal(distances, np.zeros(6))


@pytest.mark.parametrize(
    ("name", "is_near_normal"),
    [("three_separated_groups", True), ("truncated_groups_near_bound", False)],
)
def test_sample_uses_exact_normal_integrator_only_when_density_is_near_normal(name, is_near_normal):
    idata = autorep.sample(10, model=HARD_CASES[name](), random_seed=1, quiet=True)
    settings = idata["sample_stats"].attrs["inference_library_settings"]
    assert ("ExactNormal" in settings) == is_near_normal


@pytest.mark.parametrize("seed", [5, 8])
def test_sample_converges_when_pilot_draws_miss_curved_tail(seed):
    assert_converged(
        autorep.sample(model=HARD_CASES["slopes_with_nonzero_mean"](), random_seed=seed, quiet=True)
    )
