"""The coloring and the Cholesky layout of a Hessian pattern, and their cost budget."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import scipy.sparse as sp

import autorep
from autorep.transforms.cholesky_layout import choose_layout
from tests.health import assert_mean
from tests.models import SHORT_RUN_OPTIONS
from tests.transforms.designs import DESIGN_KINDS, generate_problem


@pytest.mark.parametrize("kind", DESIGN_KINDS)
def test_create_sparsity_coloring_recovers_every_hessian_entry(kind):
    problem = generate_problem(kind)
    hessian = problem.likelihood_hessian
    sparsity = problem.sparsity
    products_by_color = hessian @ np.eye(sparsity.colors.max() + 1)[sparsity.colors]
    entries = products_by_color[sparsity.column, sparsity.colors[sparsity.row]]
    np.testing.assert_allclose(sparsity.build_matrix(entries).toarray(), hessian, atol=1e-12)


def test_create_sparsity_has_no_fill_in_and_three_colors_for_nested_design():
    sparsity = generate_problem("nested").sparsity
    assert sparsity.colors.max() + 1 == 3
    assert sparsity.layout.dense_count == 1
    assert len(sparsity.layout.row) <= 24


def test_choose_layout_returns_none_when_pattern_exceeds_budget():
    hessian = generate_problem("crossed").likelihood_hessian
    assert choose_layout(sp.csr_array(abs(hessian) + np.eye(len(hessian))), 100) is None


def test_sample_stays_efficient_when_crossed_pattern_is_truncated(monkeypatch):
    rng = np.random.default_rng(0)
    row = rng.integers(120, size=3000)
    column = rng.integers(80, size=3000)
    y = rng.normal(rng.normal(size=120)[row] + rng.normal(size=80)[column])
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("tau"), shape=120)
        b = pm.Normal("b", 0, pm.HalfNormal("tau_b"), shape=80)
        pm.Normal("y", a[row] + b[column], observed=y)
    truncated = autorep.sample(model=model, **SHORT_RUN_OPTIONS | {"draws": 500})
    monkeypatch.setattr("autorep.transforms.sparsity._FLAT_BUDGET", 10**7)
    complete = autorep.sample(model=model, **SHORT_RUN_OPTIONS | {"draws": 500})
    assert not truncated["posterior"]["mu"].equals(complete["posterior"]["mu"])
    assert az.ess(truncated, var_names="mu")["mu"] > 400
    assert_mean(truncated["posterior"]["mu"] - complete["posterior"]["mu"], 0)
