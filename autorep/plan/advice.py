"""`Plan.advice`: the simplest manual parameterization that suits each effect."""

import reprlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from autorep.options import THRESHOLDS, Measure
from autorep.plan.code_templates import TEMPLATES, format_effect_code
from autorep.plan.effect_plan import EffectPlan, Form

if TYPE_CHECKING:
    from autorep.plan.plan import Plan

# A rule may give this fraction of the groups the worse form.
_MAX_ERROR_RATE = 0.1
# A rule may not non-center a group whose measure exceeds this multiple of the threshold.
_MAX_NONCENTERED_RATIO = 5
# Within this factor of the threshold, a mixed rule may give a group either form.
_INDIFFERENCE_RATIO = 2
_MAX_LISTED_LABELS = 8
_LABEL_REPR = reprlib.Repr(maxstring=40, maxother=40)
_FORM_NAMES: dict[Form, str] = {"centered": "centered", "noncentered": "non-centered"}


@dataclass(frozen=True)
class _Rule:
    """A form for an effect. For a mixed one, ``mask_code`` defines the array ``centered``."""

    form: Form
    description: str
    mask_code: str = ""


@dataclass(frozen=True, eq=False)
class _GroupMeasures:
    """The ``values`` of one ``column`` of a plan's summary. Those over ``threshold`` are high."""

    column: str
    values: np.ndarray
    threshold: float

    @property
    def is_informed(self) -> np.ndarray:
        return self.values > self.threshold

    def accepts_mask(self, is_centered: np.ndarray | bool, indifference_ratio: float = 1) -> bool:
        """Whether centering the groups in ``is_centered`` is nearly as good as the ideal choice."""
        is_error = np.where(
            is_centered,
            self.values <= self.threshold / indifference_ratio,
            self.values > self.threshold * indifference_ratio,
        )
        is_outlier = self.values > _MAX_NONCENTERED_RATIO * self.threshold
        return bool(is_error.mean() <= _MAX_ERROR_RATE and not (is_error & is_outlier).any())


def format_advice(plan: Plan, effect: EffectPlan) -> str:
    """Return one line of text, and any code for ``effect`` after a blank line."""
    measure: Measure = "counts" if np.isnan(effect.informativeness).all() else plan.measure
    column = "count" if measure == "counts" else "informativeness"
    threshold = plan.threshold if measure == plan.measure else THRESHOLDS[measure]
    measures = _GroupMeasures(column, getattr(effect, column), threshold)
    if np.isnan(measures.values).any():
        return "Not measured; make a plan with method='auto' for advice."
    rule = _select_rule(effect, measures)
    definition = effect.definition
    if definition is None:
        return f"{rule.description} This plan does not record its prior; a new one gives the code."
    if rule.form == definition.form != "mixed":
        return f"{rule.description} The model already has this form."
    if definition.family not in TEMPLATES:
        return (
            f"{rule.description} autorep has no code template for its prior; use "
            "`autorep.reparameterize`."
        )
    code = format_effect_code(effect, definition, rule.form, rule.mask_code, plan.free_variables)
    return f"{rule.description}\n\n{code}"


def _select_rule(effect: EffectPlan, measures: _GroupMeasures) -> _Rule:
    if measures.accepts_mask(True):
        return _Rule(
            "centered", "Write it centered: the data inform nearly all of its groups well."
        )
    if measures.accepts_mask(False):
        return _Rule(
            "noncentered", "Write it non-centered: the data inform nearly all of its groups weakly."
        )
    template = TEMPLATES.get(effect.definition.family) if effect.definition else None
    if effect.definition and not (template and "mixed" in template.forms):
        informed_fraction = measures.is_informed.mean()
        form: Form = "centered" if informed_fraction >= 0.5 else "noncentered"
        return _Rule(
            form,
            f"Write it {_FORM_NAMES[form]}: the data inform {informed_fraction:.0%} of its groups "
            "well, and its prior has no simple mixed form.",
        )
    for rule, is_centered in _iterate_mixed_rules(effect, measures):
        is_mixed = is_centered.any() and not is_centered.all()
        if is_mixed and measures.accepts_mask(is_centered, _INDIFFERENCE_RATIO):
            return rule
    return _create_summary_rule(effect, measures)


def _iterate_mixed_rules(
    effect: EffectPlan, measures: _GroupMeasures
) -> Iterator[tuple[_Rule, np.ndarray]]:
    """Yield candidates with their masks: by axis, starting with the shortest, and then by count."""
    is_informed = measures.is_informed
    for axis in np.argsort(is_informed.shape, kind="stable").tolist():
        other_axes = tuple(set(range(is_informed.ndim)) - {axis})
        is_centered = is_informed.mean(axis=other_axes, keepdims=True) >= 0.5
        if min(is_centered.sum(), (~is_centered).sum()) <= _MAX_LISTED_LABELS:
            yield _create_axis_rule(effect, axis, is_centered.ravel()), is_centered
    if not np.isnan(effect.count).any():
        cutoff = _find_count_cutoff(effect.count, is_informed)
        is_centered = effect.count > cutoff
        description = (
            f"Mix the forms by count: center the {is_centered.sum():,} groups with over "
            f"{cutoff:,} observation{'s' * (cutoff != 1)}, and non-center the other "
            f"{(~is_centered).sum():,}."
        )
        mask_code = (
            "# counts: the number of observations in each group, as from np.bincount\n"
            f"centered = counts > {cutoff}"
        )
        yield _Rule("mixed", description, mask_code), is_centered


def _find_count_cutoff(counts: np.ndarray, is_informed: np.ndarray) -> int:
    """Return the ``cutoff`` for which ``counts > cutoff`` differs least from ``is_informed``."""
    cutoffs, indices = np.unique(counts.ravel(), return_inverse=True)
    error_changes = np.bincount(indices, np.where(is_informed.ravel(), 1, -1))
    return int(cutoffs[error_changes.cumsum().argmin()])


def _create_axis_rule(effect: EffectPlan, axis: int, is_centered: np.ndarray) -> _Rule:
    labels = effect.labels[axis]
    dims = effect.definition.dims if effect.definition else ()
    axis_name = _LABEL_REPR.repr(dims[axis]) if dims else f"axis {axis}"
    centered_indices = np.flatnonzero(is_centered).tolist()
    other_indices = np.flatnonzero(~is_centered).tolist()
    clauses = [
        f"center {_format_labels(labels, centered_indices)}",
        f"non-center {_format_labels(labels, other_indices)}",
    ]
    if len(centered_indices) > _MAX_LISTED_LABELS:
        clauses.reverse()  # so that "the other" comes last
    description = f"Mix the forms along {axis_name}: {', and '.join(clauses)}."
    if len(labels) <= _MAX_LISTED_LABELS:
        mask = f"np.array({is_centered.tolist()})"
    elif len(centered_indices) <= len(other_indices):
        mask = f"np.isin(np.arange({len(labels)}), {centered_indices})"
    else:
        mask = f"~np.isin(np.arange({len(labels)}), {other_indices})"
    if trailing_axis_count := len(effect.labels) - 1 - axis:
        mask += f"[:{', None' * trailing_axis_count}]"
    return _Rule("mixed", description, f"centered = {mask}")


def _create_summary_rule(effect: EffectPlan, measures: _GroupMeasures) -> _Rule:
    """Return the rule that reads each group's measure from the plan."""
    description = (
        f"Mix the forms: center the {measures.is_informed.sum():,} groups whose {measures.column} "
        f"exceeds {measures.threshold:g}, and non-center the other "
        f"{(~measures.is_informed).sum():,}."
    )
    mask_code = (
        "summary = plan.summary()\n"
        f"values = summary.loc[summary['variable'] == {effect.variable!r}, {measures.column!r}]\n"
        f"centered = values.to_numpy().reshape({measures.values.shape}) > {measures.threshold:g}"
    )
    return _Rule("mixed", description, mask_code)


def _format_labels(labels: Sequence[Hashable], indices: list[int]) -> str:
    if len(indices) > _MAX_LISTED_LABELS:
        return f"the other {len(indices):,}"
    selected = [labels[index] for index in indices]
    if all(type(label) is int for label in selected) and selected == indices:
        return f"{'index' if len(indices) == 1 else 'indices'} {', '.join(map(str, indices))}"
    return ", ".join(_LABEL_REPR.repr(str(label)) for label in selected)
