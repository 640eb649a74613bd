"""Which variables are detected as effects."""

import numpy as np
import pymc as pm
import pytest

import autorep
from autorep.api.planning import detect_hierarchy
from tests.identity import assert_density_identity
from tests.idioms import IDIOMS
from tests.models import SIX_OBSERVATIONS

SKIP_REASONS_BY_IDIOM = {
    "z_with_two_scales": ("z", "different scales"),
    "signed_loading": ("z", "zero or negative"),
    "ordered_effects": ("theta", "'ordered'"),
    "parent_dependent_bounds": ("jittered", "no rule"),
    "missing_observations": ("y_unobserved", "imputed"),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_detect_hierarchy_finds_effect_or_skip_reason_for_each_idiom():
    hierarchies = {name: detect_hierarchy(build()) for name, build in IDIOMS.items()}
    without_effects = {name for name, hierarchy in hierarchies.items() if not hierarchy.effects}
    assert without_effects == {
        "z_with_two_scales",
        "signed_loading",
        "ordered_effects",
        "no_hierarchy",
    }
    assert {name for name, each in hierarchies.items() if each.skip_reasons} == set(
        SKIP_REASONS_BY_IDIOM
    )
    for name, (variable, phrase) in SKIP_REASONS_BY_IDIOM.items():
        assert phrase in hierarchies[name].skip_reasons[variable]


@pytest.mark.parametrize("form", ["noncentered", pytest.param("centered", marks=pytest.mark.long)])
def test_make_plan_detects_hsgp_coefficients_and_keeps_density(form):
    with pm.Model() as model:
        kernel = pm.HalfNormal("amplitude") ** 2 * pm.gp.cov.Matern52(1, pm.LogNormal("length"))
        process = pm.gp.HSGP(m=[5], c=2, cov_func=kernel, parametrization=form)
        pm.Normal(
            "y", process.prior("f", np.linspace(-1, 1, 6)[:, None]), 0.3, observed=SIX_OBSERVATIONS
        )
    plan = autorep.make_plan(model, method="conditional", random_seed=1)
    assert plan.summary()["variable"].tolist() == ["f_hsgp_coeffs"] * 5
    assert_density_identity(model, autorep.reparameterize(model, plan))
