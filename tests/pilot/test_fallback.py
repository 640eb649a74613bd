"""The fallback rules of `select_method`, as a table from evidence to method and reason."""

from dataclasses import replace

import pytest

from autorep.errors import CompilationError, MemoryBudgetError, PilotError, UnreachableRegionError
from autorep.options import PilotConfig
from autorep.pilot.fallback import Evidence, MethodSelection, select_initial_method, select_method
from autorep.pilot.trials import TrialStatistics

CONFIG = PilotConfig()
EXPLICIT_METHODS = ["conditional", "partial", "threshold", "centered", "noncentered", "original"]
PASSING_TRIAL = TrialStatistics(
    ess_per_draw=0.5, mean_step_count=7, divergence_rate=0, depth_hit_rate=0
)

# Fields of `Evidence`, which the cases combine.
JAX = {"uses_jax": True}
DISCRETE = {"has_discrete_variables": True}
CUSTOM_STEP = {"custom_steps": {"trees": "PGBART"}}
OVER_BUDGET = {"memory_error": MemoryBudgetError("over the memory budget")}
PILOT_ERROR = {"error": PilotError("NaN Hessian")}
UNREACHABLE = {"error": UnreachableRegionError("it loses precision")}
EARLY_TRIAL = {"early_trial": PASSING_TRIAL}
PARTIAL_IS_BEST = {"trial_scores": {"conditional": 1.0, "partial": 3.0, "original": 2.0}}


def create_evidence(requested, **fields):
    return Evidence(requested=requested, **{"preferred": select_initial_method(requested)} | fields)


def create_early_trial(**statistics):
    return {"early_trial": replace(PASSING_TRIAL, **statistics)}


def create_stored_selection(method):
    return {"preferred": MethodSelection(method, "stored reason")}


# Each case has the fields of the evidence, the expected method, and a part of the expected reason.
AUTO_CASES = {
    "no evidence": ({}, "conditional", "stayed within its diagnostic limits"),
    "no effects": ({"has_effects": False}, "conditional", "stayed within"),
    "stored plan": (create_stored_selection("original"), "original", "stored reason"),
    # The model and the sampler.
    "custom step": (CUSTOM_STEP, "original", "'trees' needs its own step method, PGBART"),
    "JAX": (JAX, "partial", "does not run on JAX"),
    "discrete": (DISCRETE, "partial", "depends on discrete variables"),
    "custom step before JAX": (CUSTOM_STEP | JAX | DISCRETE, "original", "PGBART"),
    "JAX before discrete": (JAX | DISCRETE, "partial", "JAX"),
    "stored plan supports JAX": (
        create_stored_selection("noncentered") | JAX | DISCRETE,
        "noncentered",
        "stored reason",
    ),
    # The memory budget.
    "over budget": (OVER_BUDGET, "partial", "over the memory budget"),
    "JAX before budget": (JAX | OVER_BUDGET, "partial", "JAX"),
    # Errors.
    "pilot error": (PILOT_ERROR, "original", "NaN Hessian"),
    "compilation error": ({"error": CompilationError("no gradient")}, "original", "no gradient"),
    "error after budget fallback": (OVER_BUDGET | PILOT_ERROR, "original", "NaN Hessian"),
    "error before trials": (PILOT_ERROR | PARTIAL_IS_BEST, "original", "NaN Hessian"),
    "unreachable": (UNREACHABLE, "noncentered", "'conditional' was rejected, since it loses"),
    "unreachable after fallback": (UNREACHABLE | JAX, "noncentered", "'partial' was rejected"),
    "unreachable without effects": (UNREACHABLE | {"has_effects": False}, "original", "rejected"),
    "unreachable when noncentered": (
        UNREACHABLE | create_stored_selection("noncentered"),
        "original",
        "'noncentered' was rejected",
    ),
    # The early trial of the original model.
    "early trial passes": (EARLY_TRIAL, "original", "mixed well in a short trial"),
    "early trial at ESS limit": (
        create_early_trial(ess_per_draw=CONFIG.early_trial_min_ess_per_draw),
        "conditional",
        "stayed within",
    ),
    "early trial diverges": (
        create_early_trial(divergence_rate=0.001),
        "conditional",
        "stayed within",
    ),
    "early trial at depth limit": (
        create_early_trial(depth_hit_rate=CONFIG.max_depth_hit_rate),
        "conditional",
        "stayed within",
    ),
    "early trial before scores": (EARLY_TRIAL | PARTIAL_IS_BEST, "original", "mixed well"),
    # The comparison of candidates.
    "partial is best": (PARTIAL_IS_BEST, "partial", "this method was better"),
    "scores after failed early trial": (
        create_early_trial(ess_per_draw=0) | PARTIAL_IS_BEST,
        "partial",
        "this method was better",
    ),
    "original is best": (
        {"trial_scores": {"conditional": 1.0, "original": 2.0}},
        "original",
        "this method was better",
    ),
    "conditional is best": (
        {"trial_scores": {"conditional": 2.0, "original": 1.0}},
        "conditional",
        "no simpler method was better",
    ),
    "all trials failed": (
        {"trial_scores": {"conditional": 0.0, "partial": 0.0, "original": 0.0}},
        "conditional",
        "no simpler method was better",
    ),
}


@pytest.mark.parametrize(("fields", "method", "reason"), AUTO_CASES.values(), ids=AUTO_CASES)
def test_select_method_applies_fallback_rule_when_auto_is_requested(fields, method, reason):
    selection = select_method(create_evidence("auto", **fields), CONFIG)
    assert selection.method == method
    assert reason in selection.reason


@pytest.mark.parametrize(
    "limits", [{"early_trial_min_ess_per_draw": 0.6}, {"max_depth_hit_rate": 0}]
)
def test_select_method_rejects_early_trial_under_stricter_config(limits):
    selection = select_method(create_evidence("auto", **EARLY_TRIAL), PilotConfig(**limits))
    assert selection.method == "conditional"


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        *((method, {}) for method in EXPLICIT_METHODS),
        ("conditional", DISCRETE),
        ("partial", JAX | DISCRETE | OVER_BUDGET),
        ("original", CUSTOM_STEP | JAX),
    ],
)
def test_select_method_keeps_explicit_method_when_supported(method, fields):
    assert select_method(create_evidence(method, **fields), CONFIG) == (method, "as requested")


@pytest.mark.parametrize(
    ("method", "fields", "error_type", "message"),
    [
        ("conditional", JAX, ValueError, "'conditional' cannot be used.*JAX.*method='partial'"),
        ("partial", CUSTOM_STEP, ValueError, "'partial' cannot be used.*PGBART.*method='original'"),
        ("conditional", OVER_BUDGET, MemoryBudgetError, "over the memory budget"),
        (
            "partial",
            PILOT_ERROR,
            PilotError,
            "'partial' cannot be used: NaN Hessian.*method='auto'",
        ),
        ("centered", UNREACHABLE, UnreachableRegionError, "'centered' cannot be used: it loses"),
    ],
)
def test_select_method_raises_when_explicit_method_fails(method, fields, error_type, message):
    with pytest.raises(error_type, match=message):
        select_method(create_evidence(method, **fields), CONFIG)
