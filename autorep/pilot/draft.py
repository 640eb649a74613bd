"""A plan before the pilot's measurements: from the user's options, or from a stored plan."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autorep.effects.dependencies import trace_dependencies
from autorep.effects.detection import Effect, Hierarchy
from autorep.graph.model_graph import FreeVariable
from autorep.options import THRESHOLDS, PlanOptions
from autorep.pilot.fallback import MethodSelection, select_initial_method
from autorep.pilot.state import PilotState
from autorep.plan import Plan
from autorep.plan.alignment import (
    align_effect_plan,
    create_effect_plan,
    set_centering_override,
    to_label_order,
    to_variable_order,
    validate_plan_matches_model,
)
from autorep.plan.centering import assign_centering
from autorep.plan.effect_plan import EffectPlan
from autorep.transforms.parameterization import Values


@dataclass(frozen=True, eq=False)
class PlanDraft:
    plan: Plan  # it has an `EffectPlan` for each effect of `hierarchy`, in the same order
    hierarchy: Hierarchy  # without the excluded effects
    initial_values: Sequence[Values]  # for each chain, without jitter

    def list_effects(self) -> list[tuple[Effect, EffectPlan]]:
        return list(zip(self.hierarchy.effects.values(), self.plan.effects, strict=True))

    def collect_overrides(self) -> dict[FreeVariable, np.ndarray]:
        """Return the weights of each effect that has a centering override; NaN for a free group."""
        return {
            effect.variable: to_variable_order(effect, effect_plan.pinned)
            for effect, effect_plan in self.list_effects()
            if np.isfinite(effect_plan.pinned).any()
        }


def create_draft(
    hierarchy: Hierarchy, options: PlanOptions, initial_values: Sequence[Values]
) -> PlanDraft:
    excluded_names = _resolve_excluded_names(hierarchy, options)
    hierarchy = _exclude_effects(hierarchy, excluded_names)
    effect_plans = {
        variable: create_effect_plan(effect, hierarchy)
        for variable, effect in hierarchy.effects.items()
    }
    for name, override in (options.centering or {}).items():
        for variable in _resolve_effect_names(hierarchy, "centering", name):
            effect_plans[variable] = set_centering_override(effect_plans[variable], override)
    measure = options.measure or "curvature"
    selection = select_initial_method(options.method)
    plan = Plan(
        method=selection.method,
        requested=options.method,
        reason=selection.reason,
        measure=measure,
        threshold=THRESHOLDS[measure] if options.threshold is None else float(options.threshold),
        effects=tuple(effect_plans.values()),
        skipped=hierarchy.skip_reasons,
        free_variables=tuple(variable.name for variable in hierarchy.graph.free_variables),
        excluded=excluded_names,
    )
    return PlanDraft(plan, hierarchy, initial_values)


def align_draft(hierarchy: Hierarchy, stored: Plan, initial_values: Sequence[Values]) -> PlanDraft:
    """Return the stored plan under the model's current labels."""
    hierarchy = _exclude_effects(hierarchy, stored.excluded)
    templates = [create_effect_plan(effect, hierarchy) for effect in hierarchy.effects.values()]
    free_variable_names = [variable.name for variable in hierarchy.graph.free_variables]
    validate_plan_matches_model(stored, free_variable_names, templates)
    stored_by_name = {effect_plan.variable: effect_plan for effect_plan in stored.effects}
    effects = tuple(align_effect_plan(stored_by_name[each.variable], each) for each in templates)
    plan = replace(stored, effects=effects, skipped=hierarchy.skip_reasons)
    return PlanDraft(plan, hierarchy, initial_values)


def complete_plan(draft: PlanDraft, selection: MethodSelection, state: PilotState | None) -> Plan:
    """Return the plan for ``selection``, with the measurements of ``state`` and its centerings."""
    plan = draft.plan
    if state is None:
        dependencies = trace_dependencies(draft.hierarchy, list(draft.hierarchy.effects))
        counts = dependencies.observation_counts
        statistics = {}
    else:
        counts = dict(state.observation_counts)
        statistics = state.compute_group_statistics()
    effect_plans = []
    for effect, effect_plan in draft.list_effects():
        columns = {"count": counts[effect.variable]}
        if effect.variable in statistics:
            columns |= vars(statistics[effect.variable])
        measured = effect_plan.with_columns(
            {name: to_label_order(effect, values) for name, values in columns.items()}
        )
        effect_plans.append(
            assign_centering(measured, selection.method, plan.measure, plan.threshold)
        )
    return replace(
        plan,
        method=selection.method,
        reason=selection.reason,
        effects=tuple(effect_plans),
        sampler=plan.sampler if selection.method == plan.method else {},
    )


def _resolve_excluded_names(hierarchy: Hierarchy, options: PlanOptions) -> tuple[str, ...]:
    included = set(hierarchy.effects)
    if options.include is not None:
        included = _resolve_effect_names(hierarchy, "include", options.include)
    included -= _resolve_effect_names(hierarchy, "exclude", options.exclude or ())
    return tuple(each.name for each in hierarchy.effects.values() if each.variable not in included)


def _exclude_effects(hierarchy: Hierarchy, names: Collection[str]) -> Hierarchy:
    return hierarchy.exclude_effects(
        {
            variable: "it is excluded by `include` or `exclude`"
            for variable, effect in hierarchy.effects.items()
            if effect.name in names
        }
    )


def _resolve_effect_names(
    hierarchy: Hierarchy, argument: str, names: Sequence[str] | str
) -> set[FreeVariable]:
    """Return the effects with these names, or whose free variables have them."""
    variables_by_name = {
        name: variable
        for variable, effect in hierarchy.effects.items()
        for name in (variable.name, effect.name)
    }
    variables = set()
    for name in [names] if isinstance(names, str) else names:
        if name in variables_by_name:
            variables.add(variables_by_name[name])
        elif name not in hierarchy.skip_reasons:
            effect_names = [effect.name for effect in hierarchy.effects.values()]
            raise ValueError(
                f"`{argument}` names {name!r}, but the model's effects are {effect_names}."
            )
        elif argument != "exclude":
            raise ValueError(
                f"`{argument}` names {name!r}, but it is left as written, since "
                f"{hierarchy.skip_reasons[name]}."
            )
    return variables
