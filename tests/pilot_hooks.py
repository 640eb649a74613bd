"""The tests' only access to the internals of `autorep.pilot`, apart from its own unit tests."""

import numpy as np
import pytest

from autorep.api import sampling
from autorep.api.planning import reuse_plan_deterministically
from autorep.cost import CostTracker
from autorep.options import PilotConfig
from autorep.pilot import planner, refinements, rounds
from autorep.pilot.hessian import HessianEstimator
from tests.identity import assert_density_identity, assert_transformed_density_matches


def build_transformed_density(model, plan):
    """Return the `TransformedDensity` that nutpie samples under ``plan``."""
    result = reuse_plan_deterministically(model, plan)
    density, _ = result.create_nutpie_inputs(np.random.default_rng(0), CostTracker())
    return density


def assert_plan_keeps_density(model, plan):
    """Assert the density identity for the exported model, and for the conditional transform."""
    result = reuse_plan_deterministically(model, plan)
    pair = assert_density_identity(model, result.export_model().model)
    if plan.method == "conditional":
        assert_transformed_density_matches(result.conditional_density, pair)


def compute_conditional_effects(model, plan, tau_values):
    """Return ``theta`` at the center of the conditional transform, for each value of ``tau``.

    The other hyperparameters are at their pilot medians.
    """
    result = reuse_plan_deterministically(model, plan)
    density = result.conditional_density
    transform = density.transform
    parameterization = density.parameterization
    graph = parameterization.graph
    symbols = {variable.name: variable.symbol for variable in graph.free_variables}
    theta = (graph.deterministics | symbols)["theta"]
    (tau_block,) = (block for block in parameterization.blocks if block.variable.name == "tau")
    phi = np.median(result.pilot_state.draws[:, : parameterization.hyperparameter_count], axis=0)
    w = np.zeros(parameterization.field_size)
    effects = []
    for tau in tau_values:
        phi[tau_block.index_slice] = np.log(tau)
        position = transform.preconditioner.apply_inverse(phi, w, transform.layout.order)
        point = density.apply_forward(position)
        effects.append(parameterization.create_evaluator(point).evaluate(theta))
    return effects


def forbid_pilot(monkeypatch):
    """Fail the test if `autorep.sample` starts to create a plan."""
    monkeypatch.setattr(sampling, "create_plan", lambda *_: pytest.fail("the pilot started"))


def forbid_pilot_rounds(monkeypatch):
    """Fail the test if the pilot runs NUTS."""
    monkeypatch.setattr(planner, "run_rounds", lambda *_, **__: pytest.fail("a pilot round ran"))


def override_pilot_defaults(monkeypatch, **fields):
    """Change defaults of `PilotConfig`. `autorep.make_plan` has no ``pilot_config`` parameter."""
    for name, value in fields.items():
        monkeypatch.setitem(PilotConfig.__init__.__kwdefaults__, name, value)


def patch_hessian_estimates(monkeypatch, modify_entries):
    """Pass the entries of every finite-difference Hessian through ``modify_entries``."""
    compute_entries = HessianEstimator._compute_finite_differences
    monkeypatch.setattr(
        HessianEstimator,
        "_compute_finite_differences",
        lambda *arguments: modify_entries(compute_entries(*arguments)),
    )


def patch_preconditioner_fit(monkeypatch, callback):
    """Call ``callback()`` instead of applying a preconditioner, a step at which no chain runs."""
    monkeypatch.setattr(refinements, "with_preconditioner", lambda *_: callback())


def disable_pilot_reachability_checks(monkeypatch):
    """Leave only the final run's check for an unreachable region."""
    for module in (rounds, refinements):
        monkeypatch.setattr(module, "check_reachability", lambda *_: None)


def substitute_trial_method(monkeypatch, method, substitute):
    """Make the trial runs compare the method ``substitute`` instead of ``method``."""
    create_candidate = planner._create_candidate
    compare_candidates = planner.compare_candidates

    def resolve_method(name):
        return substitute if name == method else name

    def create_substitute(draft, name, *arguments):
        return create_candidate(draft, resolve_method(name), *arguments)

    def compare_substitutes(candidates, context):
        renamed = {resolve_method(name): candidate for name, candidate in candidates.items()}
        return compare_candidates(renamed, context)

    monkeypatch.setattr(planner, "_create_candidate", create_substitute)
    monkeypatch.setattr(planner, "compare_candidates", compare_substitutes)
