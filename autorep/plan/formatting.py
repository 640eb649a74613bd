"""Tables, text and HTML that describe a plan."""

import html
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from autorep import __version__
from autorep.options import Measure, Method

if TYPE_CHECKING:
    from autorep.plan.plan import Plan

_MAX_HEADLINE_EFFECTS = 4
_MAX_OVERVIEW_ROWS = 12

_METHOD_DESCRIPTIONS: dict[Method, str] = {
    "conditional": (
        "a conditional transform, which standardizes all effects jointly given their scales"
    ),
    "partial": "a partial centering of each group, set by how well the data inform it",
    "threshold": (
        "the centered form for each group whose {measure} exceeded {threshold:g}, and the "
        "non-centered form for the others"
    ),
    "centered": "the centered form of all effects",
    "noncentered": "the non-centered form of all effects",
    "original": "the parameterization in which the model was written",
}
_MEASURE_DESCRIPTIONS: dict[Measure, str] = {
    "curvature": "ratio of data precision to prior precision",
    "counts": "number of observations",
}
# The columns that the tables show, and the format of each in the overview.
_COLUMN_FORMATS = {"count": ",.0f", "informativeness": ".3g", "centering": ".2f"}


def build_summary_table(plan: Plan) -> pd.DataFrame:
    """Return a table with one row for each group."""
    groups = [group for effect in plan.effects for group in effect.groups]
    columns = {
        "variable": [effect.variable for effect in plan.effects for _ in range(effect.count.size)],
        "group": pd.Series(groups, dtype=object),
    }
    for name in _COLUMN_FORMATS:
        arrays = [getattr(effect, name).ravel() for effect in plan.effects]
        columns[name] = np.concatenate([np.zeros(0), *arrays])
    return pd.DataFrame(columns)


def format_citation(plan: Plan) -> str:
    description = _METHOD_DESCRIPTIONS[plan.method].format(
        measure=_MEASURE_DESCRIPTIONS[plan.measure], threshold=plan.threshold
    )
    is_measured = any(np.isfinite(effect.informativeness).any() for effect in plan.effects)
    if is_measured or plan.method == "conditional":
        description += ", chosen from a short pilot run whose draws were discarded"
    exceptions = []
    if any(np.isfinite(effect.pinned).any() for effect in plan.effects):
        exceptions.append("the groups whose centering was set by hand")
    if plan.skipped:
        exceptions.append(f"the variables left as written ({', '.join(plan.skipped)})")
    if exceptions and plan.method != "original":
        description += f", except for {' and '.join(exceptions)}"
    return (
        f"The model was sampled with NUTS through autorep {__version__}, using {description}; "
        "this changes the sampler's coordinates but not the posterior."
    )


def format_headline(plan: Plan) -> str:
    items = [
        f"{effect.variable} ({_format_group_count(effect.count.size)})"
        for effect in plan.effects[:_MAX_HEADLINE_EFFECTS]
    ]
    if omitted_count := len(plan.effects) - len(items):
        items.append(f"{omitted_count} more")
    effect_list = ", ".join(items) or "a model with no hierarchical effect"
    return f"Method {plan.method!r} for {effect_list}: {plan.reason}."


def format_text(plan: Plan) -> str:
    lines = [f"Plan: {plan.method} ({plan.reason})"]
    if plan.effects:
        lines.append(_build_overview_table(plan).to_string(index=False))
    return "\n".join(lines + _format_notes(plan))


def format_html(plan: Plan) -> str:
    blocks = [f"<b>Plan: {plan.method}</b> ({html.escape(plan.reason)})"]
    if plan.effects:
        blocks.append(_build_overview_table(plan).to_html(index=False, border=0))
    blocks += map(html.escape, _format_notes(plan))
    # These classes stop MathJax from typesetting a name such as "$x$".
    return "".join(f'<div class="tex2jax_ignore mathjax_ignore">{block}</div>' for block in blocks)


def _build_overview_table(plan: Plan) -> pd.DataFrame:
    """Return a table with one row for each effect, and the range of each column."""
    return pd.DataFrame(
        {"variable": effect.variable, "groups": f"{effect.count.size:,}"}
        | {
            name: _format_range(getattr(effect, name), format_spec)
            for name, format_spec in _COLUMN_FORMATS.items()
        }
        for effect in plan.effects[:_MAX_OVERVIEW_ROWS]
    )


def _format_notes(plan: Plan) -> list[str]:
    """Return a line for each skipped variable, and one that counts the omitted rows."""
    notes = [f"Left as written: {name}, since {reason}." for name, reason in plan.skipped.items()]
    omitted_count = len(plan.effects[_MAX_OVERVIEW_ROWS:]) + len(notes[_MAX_OVERVIEW_ROWS:])
    notes = notes[:_MAX_OVERVIEW_ROWS]
    if omitted_count:
        notes.append(f"{omitted_count:,} more are in summary() and skipped.")
    return notes


def _format_group_count(count: int) -> str:
    return f"{count:,} group{'' if count == 1 else 's'}"


def _format_range(values: np.ndarray, format_spec: str) -> str:
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return "-"
    minimum = format(finite_values.min(), format_spec)
    maximum = format(finite_values.max(), format_spec)
    return minimum if minimum == maximum else f"{minimum} to {maximum}"
