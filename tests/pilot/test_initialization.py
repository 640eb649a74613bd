"""The initial points and modes of the pilot's chains."""

import logging

import numpy as np
import pymc as pm
import pytest
from pymc.exceptions import SamplingError

import autorep
from tests.models import SHORT_RUN_OPTIONS


def build_poisson_regression(x, y):
    with pm.Model() as model:
        slope = pm.Normal("slope", 0, pm.HalfNormal("tau"))
        pm.Poisson("events", pm.math.exp(slope * pm.Data("dose", x)), observed=pm.Data("counts", y))
    return model


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([0.1, 0.2, 0.3], [1, -2, 0], "'events' is -inf at the initial point, first at element 1"),
        ([0.1, 0.2, 0.3], None, "'events'.*NaN in the data 'dose'"),
    ],
)
def test_sample_names_variable_when_initial_density_is_not_finite(x, y, message):
    model = build_poisson_regression(np.array(x), np.array(y or [1, 2, 0]))
    if y is None:
        model["dose"].set_value(np.array([0.1, np.nan, 0.3]))
    with pytest.raises(SamplingError, match=message):
        autorep.sample(model=model, **SHORT_RUN_OPTIONS)


def test_sample_keeps_chains_in_both_modes_and_warns_about_rhat(caplog):
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 0.3), shape=4)
        pm.Normal("y", theta**2, 0.2, observed=[9.0, 8, 10, 9])
    with caplog.at_level(logging.WARNING, "autorep"):
        idata = autorep.sample(
            model=model, method="conditional", **SHORT_RUN_OPTIONS | {"chains": 8}
        )
    chain_means = idata["posterior"]["mu"].mean("draw").values
    np.testing.assert_allclose(abs(chain_means), 3, atol=0.1)
    assert chain_means.min() < 0 < chain_means.max()
    assert "R-hat is" in caplog.text
