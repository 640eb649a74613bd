"""The informativeness that a plan reports for each group."""

import numpy as np
import pymc as pm

import autorep
from tests.idioms import IDIOMS


def test_make_plan_discounts_child_precision_in_informativeness_of_parent():
    plan = autorep.make_plan(IDIOMS["three_levels"](), random_seed=1)
    upper, theta = plan.effects
    marginal_precisions = 1 / (theta.scale**2 + 1 / theta.count)
    expected = upper.scale**2 * np.bincount([0, 0, 1, 1, 1], marginal_precisions)
    np.testing.assert_allclose(upper.informativeness, expected, rtol=1e-4)


def test_make_plan_measures_informativeness_of_each_zero_sum_group():
    (theta,) = autorep.make_plan(IDIOMS["zero_sum"](), random_seed=1).effects
    np.testing.assert_allclose(theta.informativeness, theta.scale**2 * theta.count, rtol=1e-3)


def test_make_plan_measures_intercepts_that_are_correlated_with_slopes():
    rng = np.random.default_rng(5)
    predictors = rng.uniform(0.5, 1.5, (100, 6, 4))
    observed = rng.normal(0, 1, 6) + (predictors * rng.normal(1, 0.5, (6, 4))).sum(-1)
    observed += rng.normal(0, 0.1, observed.shape)
    with pm.Model() as model:
        baseline = pm.Normal("baseline", 0, pm.HalfNormal("baseline_sd", 1), shape=6)
        slopes = pm.Normal("slopes", 1, pm.HalfNormal("slopes_sd", 1), shape=(6, 4))
        pm.Normal("y", baseline + (predictors * slopes).sum(-1), 0.1, observed=observed)
    table = autorep.make_plan(model, random_seed=1, quiet=True).summary()
    assert table.query("variable == 'baseline'")["informativeness"].between(100, 600).all()
