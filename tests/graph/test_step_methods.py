"""Variables that need their own step method."""

import numpy as np
import pymc as pm
import pytest

import autorep
from tests.models import SHORT_RUN_OPTIONS


def test_sample_uses_custom_step_method_for_bart_variable():
    import pymc_bart

    rng = np.random.default_rng(4)
    predictors = rng.uniform(-2, 2, (120, 2))
    group = rng.integers(8, size=120)
    observed = 2 * np.sin(2 * predictors[:, 0]) + rng.normal(0, 0.5, 8)[group]
    observed += rng.normal(0, 0.3, 120)
    with pm.Model() as model:
        trees = pymc_bart.BART("trees", predictors, observed, m=20)
        effect = pm.Normal("effect", 0, pm.HalfNormal("effect_sd", 1), shape=8)
        pm.Normal("y", trees + effect[group], pm.HalfNormal("sigma", 1), observed=observed)
    idata = autorep.sample(model=model, tune=200, cores=1, **SHORT_RUN_OPTIONS)
    assert idata.posterior["sigma"].std() < 0.15
    assert "PGBART" in autorep.Plan.from_idata(idata).reason
    with pytest.raises(ValueError, match="'trees' needs its own step method"):
        autorep.sample(model=model, method="partial")
