"""Match a plan to a model: labels, centering overrides and drift detection."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from autorep.effects.detection import Effect, Hierarchy
from autorep.options import CenteringOverride
from autorep.plan.centering import compute_centering_weight
from autorep.plan.code_templates import describe_effect
from autorep.plan.effect_plan import COLUMNS, EffectPlan
from autorep.plan.plan import Plan
from autorep.plan.serialization import encode_label

# A plan is stale if the mean change over an effect's groups exceeds one of these.
_MAX_CENTERING_DRIFT = 0.3
_MAX_LOCATION_DRIFT = 5.0  # in units of the effect's scale
_EXAMPLE_LABEL_COUNT = 5


def create_effect_plan(effect: Effect, hierarchy: Hierarchy) -> EffectPlan:
    """Return an `EffectPlan` with the effect's labels, and NaN in every column."""
    graph = hierarchy.graph
    shape = effect.element_indices.shape
    # A Deterministic without dims takes the labels of a raw variable with the same layout.
    has_raw_layout = (
        shape == effect.variable.shape and (np.diff(effect.element_indices.ravel()) == 1).all()
    )
    has_dims = effect.name in graph.model.named_vars_to_dims
    label_source = effect.variable.name if has_raw_layout and not has_dims else effect.name
    columns = {name: np.full(shape, np.nan) for name in COLUMNS}
    labels = graph.get_axis_labels(label_source, shape)
    dims = graph.model.named_vars_to_dims.get(label_source, ())
    definition = describe_effect(effect, hierarchy, dims)
    return EffectPlan(effect.name, labels, **columns, definition=definition)


def to_variable_order(effect: Effect, values: np.ndarray) -> np.ndarray:
    """Rearrange a column of an `EffectPlan` like the effect's free variable."""
    reordered = np.empty(effect.element_indices.size)
    reordered[effect.element_indices.ravel()] = values.ravel()
    return reordered.reshape(effect.variable.shape)


def to_label_order(effect: Effect, values: np.ndarray) -> np.ndarray:
    """The inverse of `to_variable_order`."""
    return np.asarray(np.ravel(values)[effect.element_indices], float)


def set_centering_override(effect_plan: EffectPlan, override: CenteringOverride) -> EffectPlan:
    """Validate ``override``, and return a copy that has it in the column ``pinned``."""
    name = effect_plan.variable
    for weight in override.values() if isinstance(override, Mapping) else [override]:
        if not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
            raise ValueError(f"`centering` for {name!r} must be between 0 and 1, not {weight!r}.")
    if not isinstance(override, Mapping):
        return replace(effect_plan, pinned=np.full(effect_plan.count.shape, override, float))
    keys = [_compute_label_key(group) for group in effect_plan.groups]
    known_keys = set(keys)
    for group in override:
        if _compute_label_key(group) not in known_keys:
            raise ValueError(
                f"`centering` is invalid: {name!r} has no group {group!r}; its first groups are "
                f"{effect_plan.groups[:_EXAMPLE_LABEL_COUNT]}."
            )
    weights_by_key = {_compute_label_key(group): weight for group, weight in override.items()}
    weights = np.array([weights_by_key.get(key, np.nan) for key in keys], float)
    return replace(effect_plan, pinned=weights.reshape(effect_plan.count.shape))


def align_effect_plan(stored: EffectPlan, template: EffectPlan) -> EffectPlan:
    """Return the columns of ``stored`` under the labels of ``template``; NaN for new groups."""
    indices = list(map(_match_labels, stored.labels, template.labels, strict=True))
    columns = {}
    for name in COLUMNS:
        values = getattr(stored, name)
        if indices:  # the index -1 selects the padding
            values = np.pad(values, (0, 1), constant_values=np.nan)[np.ix_(*indices)]
        columns[name] = values
    overrides = np.unique(stored.pinned)
    if len(overrides) == 1:  # an override of the whole effect covers its new groups too
        columns["pinned"] = np.full(template.count.shape, overrides[0])
    return template.with_columns(columns)


def merge_effect_plans(stored: EffectPlan, current: EffectPlan) -> EffectPlan:
    """Return ``stored``, with the counts of ``current`` and its columns for new groups."""
    is_stored = ~np.isnan(stored.centering)
    columns = {
        name: np.where(is_stored, getattr(stored, name), getattr(current, name)) for name in COLUMNS
    }
    return stored.with_columns(columns | {"count": current.count})


def has_drifted(stored: EffectPlan, current: EffectPlan) -> bool:
    """Whether the groups' ideal centerings or their locations have changed substantially."""
    is_measured = np.isfinite(stored.informativeness) & np.isfinite(current.informativeness)
    if not is_measured.any():
        return False
    stored_weights = compute_centering_weight(stored.informativeness[is_measured])
    current_weights = compute_centering_weight(current.informativeness[is_measured])
    shifts = np.abs(stored.location - current.location) / np.maximum(stored.scale, current.scale)
    return bool(
        np.abs(stored_weights - current_weights).mean() > _MAX_CENTERING_DRIFT
        or shifts[is_measured].mean() > _MAX_LOCATION_DRIFT
    )


def validate_plan_matches_model(
    plan: Plan, free_variable_names: Collection[str], effect_plans: Collection[EffectPlan]
) -> None:
    """Raise ValueError if ``plan`` was made for a model with other variables or effects."""
    differences = [
        *_list_differences("free variables", set(plan.free_variables), set(free_variable_names)),
        *_list_differences("effects", _format_ranks(plan.effects), _format_ranks(effect_plans)),
    ]
    if differences:
        raise ValueError(f"`plan` was made for another model: {'; '.join(differences)}.")


def _format_ranks(effect_plans: Collection[EffectPlan]) -> set[str]:
    return {f"{each.variable} ({len(each.labels)}-d)" for each in effect_plans}


def _list_differences(category: str, plan_names: set[str], model_names: set[str]) -> list[str]:
    exclusive_names = {"plan": plan_names - model_names, "model": model_names - plan_names}
    return [
        f"only the {owner} has the {category} {', '.join(sorted(names))}"
        for owner, names in exclusive_names.items()
        if names
    ]


def _match_labels(stored: Sequence[Hashable], current: Sequence[Hashable]) -> np.ndarray:
    """Return the index in ``stored`` of each label in ``current``; -1 for a new label."""
    stored_keys = [_compute_label_key(label) for label in stored]
    current_keys = [_compute_label_key(label) for label in current]
    if stored_keys == current_keys:  # correct also for duplicate labels
        return np.arange(len(current))
    indices_by_key = {key: index for index, key in enumerate(stored_keys)}
    return np.array([indices_by_key.get(key, -1) for key in current_keys])


def _compute_label_key(label: Hashable) -> Hashable:
    """Return a key that is equal for labels with the same JSON encoding."""
    encoded = encode_label(label)
    return ("encoded", repr(encoded)) if isinstance(encoded, list | dict) else encoded
