"""The density identity of `tests.identity` detects an incorrect reparameterization."""

import numpy as np
import pymc as pm
import pytest

import autorep
from tests.identity import ModelPair
from tests.idioms import IDIOMS


def test_compute_residual_equals_log_jacobian_that_was_omitted():
    model = IDIOMS["shape_keyword"]()
    reparameterized = autorep.reparameterize(model, autorep.make_plan(model, method="noncentered"))
    with reparameterized:
        pm.Potential("negated_log_jacobian", -5 * pm.math.log(reparameterized["tau"]))
    pair = ModelPair(model, reparameterized)
    position = np.full(pair.size, 0.5)
    assert pair.compute_residual(position) == pytest.approx(-2.5, abs=1e-5)
