"""Observation counts and the Hessian pattern."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import autorep
from autorep.api.planning import detect_hierarchy
from autorep.effects.dependencies import trace_dependencies


def test_trace_dependencies_keeps_pattern_sparse_for_sum_over_many_groups():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=3000)
        pm.Normal("total", theta.sum(), 3, observed=0)
        pm.Poisson("y", pt.exp(theta), observed=np.ones(3000, int))
    hierarchy = detect_hierarchy(model)
    (variable,) = hierarchy.effects
    dependencies = trace_dependencies(hierarchy, [variable])
    assert dependencies.hessian_pattern.nnz == 3000
    assert dependencies.untraced_variables == {variable}
    np.testing.assert_array_equal(dependencies.observation_counts[variable], 2)


def test_make_plan_rejects_counts_measure_when_effect_is_untraced():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=4)
        pm.Normal("y", theta.sort(), observed=np.arange(4.0))
    with pytest.raises(ValueError, match="'theta' cannot be counted"):
        autorep.make_plan(model, method="threshold", measure="counts")
