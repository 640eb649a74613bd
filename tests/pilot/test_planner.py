"""When the pilot fails, ``method="auto"`` falls back and records the reason. A bug propagates."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from pymc.exceptions import SamplingError

import autorep
from autorep.options import REFINEMENTS, PilotConfig
from tests.health import assert_mean
from tests.idioms import IDIOMS
from tests.models import (
    SHORT_RUN_OPTIONS,
    build_schools_model,
    generate_school_data,
    sample_posterior,
)
from tests.pilot_hooks import patch_hessian_estimates, substitute_trial_method


def compute_ess_per_gradient(idata):
    return az.ess(idata, var_names="tau")["tau"] / idata["autorep"].attrs["gradient_evals"]


def set_memory_budget_to_zero(monkeypatch):
    for name in ("_FLAT_BUDGET", "_BUDGET_PER_ELEMENT", "_MEMORY_BUDGET"):
        monkeypatch.setattr(f"autorep.transforms.sparsity.{name}", 0)


def test_sample_falls_back_to_original_when_hessian_is_nan(monkeypatch):
    model = build_schools_model()
    expected_means = sample_posterior(model, draws=5000)["theta"].mean(("chain", "draw"))
    patch_hessian_estimates(monkeypatch, lambda entries: np.full_like(entries, np.nan))
    idata = autorep.sample(model=model, random_seed=1, quiet=True)
    plan = autorep.Plan.from_idata(idata)
    assert plan.method == "original"
    assert plan.reason == "the pilot computed a Hessian that is not finite"
    assert_mean(idata["posterior"]["theta"], expected_means)


@pytest.mark.parametrize("method", ["conditional", "partial"])
def test_sample_raises_for_explicit_method_when_hessian_is_nan(method, monkeypatch):
    patch_hessian_estimates(monkeypatch, lambda entries: np.full_like(entries, np.nan))
    with pytest.raises(SamplingError, match=f"'{method}' cannot be used.*not finite"):
        sample_posterior(build_schools_model(), method=method)


def test_sample_falls_back_after_trial_when_hessian_is_underestimated(monkeypatch):
    model = build_schools_model(data=generate_school_data(group_sizes=[1000] * 6))

    def sample_five_seeds(**options):
        return [
            autorep.sample(model=model, random_seed=seed, quiet=True, **options)
            for seed in range(5)
        ]

    baselines = sample_five_seeds(method="original")
    # The transform then treats these strongly informed groups as uninformed.
    patch_hessian_estimates(monkeypatch, lambda entries: 1e-4 * entries)
    results = sample_five_seeds(pilot_config=PilotConfig(max_decorrelated_hyperparameter_count=0))
    plan = autorep.Plan.from_idata(results[0])
    assert plan.method != "conditional"
    assert "short trial" in plan.reason
    assert_mean(results[0]["posterior"]["theta"] - baselines[1]["posterior"]["theta"], 0)
    efficiency = np.median([compute_ess_per_gradient(each) for each in results])
    baseline_efficiency = np.median([compute_ess_per_gradient(each) for each in baselines])
    assert efficiency > baseline_efficiency / 2


def test_sample_selects_most_efficient_candidate_when_hessian_is_overestimated(monkeypatch):
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=12)
        pm.Normal("y", theta, 100, observed=np.zeros(12))
    # The transform then centers these weakly informed groups, as the original model does.
    patch_hessian_estimates(monkeypatch, lambda entries: 1e10 * entries)
    substitute_trial_method(monkeypatch, "partial", "noncentered")
    config = PilotConfig(
        enabled_refinements=REFINEMENTS - {"low_rank_correction"}, early_trial_round=0
    )
    idata = autorep.sample(200, model=model, pilot_config=config, random_seed=1, quiet=True)
    plan = autorep.Plan.from_idata(idata)
    assert plan.method == "noncentered", plan.reason
    assert "was better in a short trial" in plan.reason


def test_sample_propagates_error_that_model_did_not_cause(monkeypatch):
    def raise_index_error(_):
        raise IndexError("simulated bug")

    patch_hessian_estimates(monkeypatch, raise_index_error)
    with pytest.raises(IndexError, match="simulated bug"):
        sample_posterior(build_schools_model())


def test_make_plan_falls_back_to_partial_when_transform_exceeds_memory_budget(monkeypatch):
    set_memory_budget_to_zero(monkeypatch)
    model = IDIOMS["random_walk"]()
    plan = autorep.make_plan(model, random_seed=1)
    assert plan.method == "partial"
    assert "memory" in plan.reason
    with pytest.raises(ValueError, match="'conditional' cannot be used.*memory"):
        autorep.make_plan(model, method="conditional")


def test_sample_drops_sampler_settings_when_stored_plan_exceeds_memory_budget(monkeypatch):
    model = IDIOMS["random_walk"]()
    stored_plan = autorep.make_plan(model, random_seed=1, quiet=True)
    assert stored_plan.method == "conditional"
    assert stored_plan.sampler
    set_memory_budget_to_zero(monkeypatch)
    plan = autorep.Plan.from_idata(
        autorep.sample(model=model, plan=stored_plan, **SHORT_RUN_OPTIONS)
    )
    assert plan.method == "partial"
    assert not plan.sampler
