"""The coordinates keep the posterior where an effect's scale or mean is degenerate."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import autorep
from tests.health import assert_mean
from tests.models import TWELVE_OBSERVATIONS, sample_posterior


def test_sample_keeps_prior_of_group_with_tiny_scale_and_random_mean():
    with pm.Model() as model:
        base = pm.HalfNormal("base", 2)
        length = pm.Gamma("length", 20, 20)
        scale = pt.exp(-0.5 * (np.arange(12) / length) ** 2)
        pm.Normal("y", base + scale * pm.Normal("z", shape=12), 1, observed=TWELVE_OBSERVATIONS)
    assert_mean(sample_posterior(model, method="conditional")["z"][..., -1] ** 2, 1)


@pytest.mark.parametrize("seed", [3, 4, 5])
def test_sample_bounds_raw_variable_where_scale_is_zero(seed):
    with pm.Model() as model:
        base = pm.HalfNormal("base", 2)
        v = pm.Normal("v", 1.1, 1)
        mean = base + pt.sqr(pt.maximum(v, 0)) * pm.Normal("z", shape=6)
        pm.Normal("y", mean, 1, observed=[1, 0.5, 2, 1.5, 0, 1.2])
    assert abs(sample_posterior(model, seed)["z"]).max() < 6


def test_sample_keeps_prior_when_mean_is_undefined_at_zero_latent_field():
    with pm.Model() as model:
        mean = pt.log(pm.Normal("a", 10, 1) + 3 * pm.Beta("p", 2, 2) - 1)
        pm.Normal("theta", mean, pm.HalfNormal("tau"), shape=3)
    draws = autorep.sample(model=model, random_seed=1, quiet=True)["posterior"]
    assert_mean(1.0 * (draws["p"] < 1 / 3), 7 / 27)
