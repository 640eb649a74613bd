"""Run the stages of the pilot, collect their evidence, and return a `PlanResult`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from threadpoolctl import threadpool_limits

from autorep.compilation.density import CompiledDensity
from autorep.effects.detection import Hierarchy
from autorep.effects.scale_factors import is_diagonal
from autorep.errors import (
    CompilationError,
    InitializationError,
    MemoryBudgetError,
    PilotError,
    UnreachableRegionError,
)
from autorep.graph.initial_values import compute_initial_values
from autorep.graph.model_graph import FreeVariable
from autorep.graph.step_methods import find_custom_steps
from autorep.graph.traversal import GRAPH_LOCK
from autorep.options import Method, PlanOptions
from autorep.pilot.discrete import sample_discrete_values
from autorep.pilot.draft import PlanDraft, align_draft, complete_plan, create_draft
from autorep.pilot.fallback import Evidence, MethodSelection, select_initial_method, select_method
from autorep.pilot.initial_points import draw_initial_points
from autorep.pilot.initialization import build_pilot_parameterization, initialize_pilot
from autorep.pilot.nuts_defaults import choose_sampler_settings, create_nuts_defaults
from autorep.pilot.plan_result import PlanResult
from autorep.pilot.rounds import refit_without_nuts, run_rounds
from autorep.pilot.state import PilotContext, PilotState
from autorep.pilot.trials import Candidate, compare_candidates, run_trial
from autorep.plan import Plan
from autorep.plan.alignment import has_drifted, merge_effect_plans
from autorep.plan.centering import ADAPTIVE_METHODS
from autorep.transforms.parameterization import (
    Values,
    build_parameterization,
    select_discrete_values,
)

# Only an error that the model can cause leads to a fallback. Any other is a bug, and propagates.
_MODEL_ERRORS = (PilotError, CompilationError, MemoryBudgetError, UnreachableRegionError)


def create_plan(hierarchy: Hierarchy, options: PlanOptions, context: PilotContext) -> PlanResult:
    """Make a new plan, with a pilot if the method needs one."""
    initial_values = _compute_initial_values(hierarchy, context)
    with _enter_pilot_stage(context):
        draft = create_draft(hierarchy, options, initial_values)
        return _run_with_fallback(_run_full_pilot, draft, context)


def reuse_plan(hierarchy: Hierarchy, stored: Plan, context: PilotContext) -> PlanResult:
    """Apply a stored plan to the current data, without NUTS rounds unless those have drifted."""
    initial_values = _compute_initial_values(hierarchy, context)
    with _enter_pilot_stage(context):
        draft = align_draft(hierarchy, stored, initial_values)
        result = _run_with_fallback(_refit_stored_plan, draft, context)
        return result or _refresh_plan(draft, context)


def replan_after_error(
    result: PlanResult, error: UnreachableRegionError, context: PilotContext
) -> PlanResult:
    """Fall back after the final run failed. Raises unless the requested method is "auto"."""
    draft = PlanDraft(result.plan, result.hierarchy, result.initial_values)
    evidence = replace(_collect_model_evidence(draft, context), error=error)
    return _create_result(draft, select_method(evidence, context.config), None, context)


def _compute_initial_values(hierarchy: Hierarchy, context: PilotContext) -> list[Values]:
    options = context.options
    with GRAPH_LOCK:
        return list(
            compute_initial_values(hierarchy.graph, options.initvals, options.chains, context.rng)
        )


@contextmanager
def _enter_pilot_stage(context: PilotContext) -> Iterator[None]:
    # Small matrices gain nothing from threads, and results must not depend on their number.
    with context.cost.time_stage("pilot"), threadpool_limits(1, "blas"):
        yield


def _collect_model_evidence(draft: PlanDraft, context: PilotContext) -> Evidence:
    graph = draft.hierarchy.graph
    return Evidence(
        requested=draft.plan.requested,
        preferred=MethodSelection(draft.plan.method, draft.plan.reason),
        has_effects=bool(draft.plan.effects),
        has_discrete_variables=any(variable.is_discrete for variable in graph.free_variables),
        custom_steps=find_custom_steps(graph),
        uses_jax=context.options.uses_jax,
    )


def _run_with_fallback[T](
    run_stages: Callable[[PlanDraft, Evidence, PilotContext], T],
    draft: PlanDraft,
    context: PilotContext,
) -> T | PlanResult:
    """Return the result of ``run_stages``, or the fallback for an error that the model caused."""
    evidence = _collect_model_evidence(draft, context)
    try:
        return run_stages(draft, evidence, context)
    except _MODEL_ERRORS as error:
        evidence = replace(evidence, error=error)
    except InitializationError:
        _validate_original_initial_points(draft, context)
        cause = PilotError("the transformed density is not finite at the initial point")
        evidence = replace(evidence, error=cause)
    return _create_result(draft, select_method(evidence, context.config), None, context)


def _validate_original_initial_points(draft: PlanDraft, context: PilotContext) -> None:
    """Raise `InitializationError` if the original model has no valid initial point either."""
    discrete_values = select_discrete_values(draft.hierarchy.graph, draft.initial_values[0])
    original = build_parameterization(draft.hierarchy, discrete_values=discrete_values)
    draw_initial_points(CompiledDensity(original, context.cost), draft.initial_values, context.rng)


def _run_full_pilot(draft: PlanDraft, evidence: Evidence, context: PilotContext) -> PlanResult:
    config = context.config
    selection = select_method(evidence, config)
    if not _needs_pilot(draft.plan, selection.method):
        return _create_result(draft, selection, None, context)
    state, evidence = _initialize_within_budget(draft, evidence, context)
    selection = select_method(evidence, config)
    if selection.method != "conditional":
        states = [state, *run_rounds(state, context, require_reachability=False)]
        return _create_result(draft, selection, states[-1], context)

    state, evidence = _run_conditional_rounds(draft, state, evidence, context)
    selection = select_method(evidence, config)
    if selection.method != "conditional":
        return _create_restarted_result(draft, selection, state, context)
    plan = replace(draft.plan, sampler=choose_sampler_settings(state, config))
    return _create_result(replace(draft, plan=plan), selection, state, context)


def _run_conditional_rounds(
    draft: PlanDraft, state: PilotState, evidence: Evidence, context: PilotContext
) -> tuple[PilotState, Evidence]:
    """Run the rounds. Under "auto", add trials of other methods if a round exceeds a limit."""
    config = context.config
    is_auto = evidence.requested == "auto"
    rounds = run_rounds(state, context, require_reachability=True)
    for round_number, state in enumerate(rounds, start=1):
        if is_auto and state.exceeds_diagnostic_limits and round_number == config.early_trial_round:
            candidate = _create_candidate(draft, "original", state, context)
            trial = run_trial(candidate, config.early_trial_depth, context)
            evidence = replace(evidence, early_trial=trial)
            if select_method(evidence, config).method != "conditional":
                return state, evidence
    if is_auto and state.exceeds_diagnostic_limits:
        evidence = replace(evidence, trial_scores=_run_trials(draft, state, context))
    return state, evidence


def _refit_stored_plan(
    draft: PlanDraft, evidence: Evidence, context: PilotContext
) -> PlanResult | None:
    """Measure the current data without NUTS; None if they have drifted from the stored plan."""
    state = None
    selection = select_method(evidence, context.config)
    if _needs_pilot(draft.plan, selection.method):
        state, evidence = _initialize_within_budget(draft, evidence, context)
        selection = select_method(evidence, context.config)
        is_conditional = selection.method == "conditional"
        state = refit_without_nuts(state, context, require_reachability=is_conditional)
    result = _create_result(draft, selection, state, context)
    pairs = list(zip(draft.plan.effects, result.plan.effects, strict=True))
    if any(has_drifted(stored, current) for stored, current in pairs):
        return None
    effects = tuple(merge_effect_plans(stored, current) for stored, current in pairs)
    return replace(result, plan=replace(result.plan, effects=effects))


def _refresh_plan(draft: PlanDraft, context: PilotContext) -> PlanResult:
    """Run the full pilot again, with the options of a stored plan."""
    context.log_progress("The data have drifted from those of `plan`; running the pilot again.")
    method, reason = select_initial_method(draft.plan.requested)
    draft = replace(draft, plan=replace(draft.plan, method=method, reason=reason))
    result = _run_with_fallback(_run_full_pilot, draft, context)
    reason = f"refreshed because the data had drifted; {result.plan.reason}"
    return replace(result, plan=replace(result.plan, reason=reason))


def _needs_pilot(plan: Plan, method: Method) -> bool:
    if method == "conditional":
        return True
    return method in ADAPTIVE_METHODS and plan.measure == "curvature" and bool(plan.effects)


def _initialize_within_budget(
    draft: PlanDraft, evidence: Evidence, context: PilotContext
) -> tuple[PilotState, Evidence]:
    """Initialize the pilot; over the memory budget, again without effects with coupled priors."""
    hierarchy = draft.hierarchy
    overrides = draft.collect_overrides()
    discrete_values = sample_discrete_values(hierarchy.graph, context)
    context.log_progress("Compiling the model and estimating its Hessian")

    def initialize_without(excluded: list[FreeVariable]) -> PilotState:
        parameterization = build_pilot_parameterization(
            hierarchy, excluded, discrete_values, context.config
        )
        return initialize_pilot(parameterization, draft.initial_values, overrides, context)

    # The conditional transform cannot apply an override, so such an effect leaves the field.
    is_conditional = select_method(evidence, context.config).method == "conditional"
    excluded = list(overrides) if is_conditional else []
    try:
        return initialize_without(excluded), evidence
    except MemoryBudgetError as error:
        evidence = replace(evidence, memory_error=error)
    select_method(evidence, context.config)  # raises if the method needs the full latent field
    coupled = [each.variable for each in hierarchy.effects.values() if not is_diagonal(each.factor)]
    return initialize_without(excluded + coupled), evidence


def _run_trials(draft: PlanDraft, state: PilotState, context: PilotContext) -> dict[Method, float]:
    methods: tuple[Method, ...] = ("partial", "original") if draft.plan.effects else ("original",)
    context.log_progress(
        f"Pilot {' and '.join(state.exceeded_limits)}; "
        f"comparing method='conditional' with {' and '.join(map(repr, methods))}."
    )
    candidates: dict[Method, Candidate] = {
        "conditional": Candidate(state.target, state.chain_points)
    }
    for method in methods:
        candidates[method] = _create_candidate(draft, method, state, context)
    return compare_candidates(candidates, context)


def _create_candidate(
    draft: PlanDraft, method: Method, state: PilotState, context: PilotContext
) -> Candidate:
    """Return the density and initial points that the final run would have under ``method``."""
    result = _create_restarted_result(draft, MethodSelection(method, "trial"), state, context)
    return Candidate(*result.create_nutpie_inputs(context.rng, context.cost))


def _create_result(
    draft: PlanDraft, selection: MethodSelection, state: PilotState | None, context: PilotContext
) -> PlanResult:
    plan = complete_plan(draft, selection, state)
    nuts_defaults = create_nuts_defaults(plan, context.config)
    return PlanResult(plan, draft.hierarchy, draft.initial_values, state, nuts_defaults)


def _create_restarted_result(
    draft: PlanDraft, selection: MethodSelection, state: PilotState, context: PilotContext
) -> PlanResult:
    """Use the measurements of ``state``, but start the chains from the initial values."""
    return replace(_create_result(draft, selection, state, context), pilot_state=None)
