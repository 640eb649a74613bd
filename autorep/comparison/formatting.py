"""The sentences and tables of a report, shared by the terminal, HTML and Markdown output.

All results are plain text in which backticks mark a name. Each output format escapes them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from autorep.diagnostics.convergence import format_rhat
from autorep.plots.labels import format_group_label, format_number


class Column(NamedTuple):
    """How one column of a table is displayed."""

    heading: str
    format_value: Callable[[Any], str]


_MAX_LISTED_GROUPS = 200
_FAILURE_PHRASES = {
    "biased": "disagreed with the converged runs",
    "diverged": "diverged",
    "not converged": "did not converge",
    "timeout": "timed out",
    "failed": "failed",
}

_format_integer = "{:,.0f}".format
_format_one_decimal = "{:,.1f}".format
_format_seconds = "{:,.2f}".format

RESULT_COLUMNS = {
    "rank": Column("rank", str),
    "method": Column("method", str),
    "seed": Column("seed", str),
    "status": Column("status", str),
    "ess_per_gradient": Column("ESS per 1,000 gradients", lambda ess: format_number(1000 * ess)),
    "ess_per_second": Column("ESS per second", format_number),
    "divergences": Column("divergences", _format_integer),
    "ess_bulk": Column("bulk ESS", lambda ess: _format_integer(ess // 1)),
    "ess_tail": Column("tail ESS", lambda ess: _format_integer(ess // 1)),
    "rhat": Column("R-hat", format_rhat),
    "bfmi": Column("E-BFMI", "{:.2f}".format),
}
COST_COLUMNS = {
    "method": Column("method", str),
    "seed": Column("seed", str),
    "step_size": Column("step size", "{:#.2g}".format),
    "tree_depth": Column("tree depth", _format_one_decimal),
    "gradients": Column("gradients", _format_integer),
    "seconds_compile": Column("compile (s)", _format_seconds),
    "seconds_pilot": Column("pilot (s)", _format_seconds),
    "seconds_sampling": Column("sampling (s)", _format_seconds),
    "seconds_result": Column("result (s)", _format_seconds),
    "seconds": Column("total (s)", _format_seconds),
}
_GROUP_COLUMNS = {
    "variable": Column("variable", str),
    "group": Column("group", format_group_label),
    "count": Column("count", _format_integer),
    "informativeness": Column("informativeness", format_number),
    "centering": Column("centering", "{:.2f}".format),
}


def format_verdict(table: pd.DataFrame) -> list[str]:
    """Return sentences on the best method, the agreement of the runs, and the failures."""
    sentences = _describe_best_method(table)
    valid_runs = table[table["status"] == "ok"]
    if len(valid_runs) > 1 and valid_runs["disagreement"].notna().all():
        sentences.append(f"The {len(valid_runs)} valid runs agree within Monte Carlo error.")
    elif len(valid_runs) == 1:
        sentences.append("There is no second valid run to confirm the posterior.")
    run_counts = table["method"].value_counts()
    for status, phrase in _FAILURE_PHRASES.items():
        failure_counts = table.loc[table["status"] == status, "method"].value_counts(sort=False)
        names = [
            f"`{method}`"
            if count == run_counts[method]
            else f"`{method}` ({count} of {run_counts[method]} runs)"
            for method, count in failure_counts.items()
        ]
        if names:
            sentences.append(f"{_join_names(names)} {phrase}.")
    return sentences


def format_notes(table: pd.DataFrame) -> list[str]:
    """Return a line for each distinct note, with the runs that have it."""
    has_multiple_seeds = table["seed"].nunique() > 1
    lines = []
    for note, runs in table[table["note"] != ""].groupby("note", sort=False):
        names = [
            f"`{method}` (seed {seed})" if has_multiple_seeds else f"`{method}`"
            for method, seed in zip(runs["method"], runs["seed"], strict=True)
        ]
        lines.append(f"{_join_names(names)}: {note}")
    return lines


def format_run_table(table: pd.DataFrame, columns: dict[str, Column]) -> pd.DataFrame:
    """Format ``columns`` of the table of runs, omitting the seed if there is only one."""
    cells = _format_cells(table, columns)
    return cells if table["seed"].nunique() > 1 else cells.drop(columns="seed")


def format_variable_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Format a row for each variable of a plan's summary, with the range of each column."""
    rows = []
    for name, groups in summary.groupby("variable", sort=False):
        row = {"variable": name, "groups": _format_integer(len(groups))}
        for column in ("count", "informativeness", "centering"):
            values = groups[column].dropna()
            bounds = map(_GROUP_COLUMNS[column].format_value, (values.min(), values.max()))
            row[column] = " to ".join(dict.fromkeys(bounds)) if len(values) else "-"
        rows.append(row)
    return pd.DataFrame(rows)


def format_group_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Format a plan's summary. A long one is reduced to the extremes of informativeness."""
    if len(summary) > _MAX_LISTED_GROUPS:
        ordered = summary.sort_values(["informativeness", "count"])
        half_count = _MAX_LISTED_GROUPS // 2
        summary = pd.concat([ordered.head(half_count), ordered.tail(half_count)])
    return _format_cells(summary, _GROUP_COLUMNS)


def _describe_best_method(table: pd.DataFrame) -> list[str]:
    medians = table.groupby("method", sort=False)[["ess_per_gradient", "ess_per_second"]].median()
    ranked = medians.loc[table.loc[table["rank"].notna(), "method"].unique()]
    if ranked.empty:
        return ["No method passed every check."]
    best = ranked.index[0]
    ess_per_gradient, speed = ranked.iloc[0]
    if pd.isna(ess_per_gradient):
        return [f"`{best}` is best by ESS per second; its gradients were not counted."]
    sentence = (
        f"`{best}` is best, with {format_number(1000 * ess_per_gradient)} ESS per 1,000 gradients"
    )
    original_ess_per_gradient = medians["ess_per_gradient"].get("original", 0)
    if best != "original" and original_ess_per_gradient > 0:
        ratio = ess_per_gradient / original_ess_per_gradient
        decimal_count = 1 if ratio < 10 else 0
        sentence += f": {ratio:,.{decimal_count}f} times that of the original parameterization"
    sentences = [f"{sentence}."]
    speeds = ranked["ess_per_second"]
    if (fastest := speeds.idxmax()) != best:
        sentences.append(
            f"Excluding compilation, `{fastest}` is fastest, with "
            f"{format_number(speeds.max())} ESS per second versus {format_number(speed)}."
        )
    return sentences


def _format_cells(table: pd.DataFrame, columns: dict[str, Column]) -> pd.DataFrame:
    # `is True`, because `pd.isna` returns an array for a label that is a sequence.
    return pd.DataFrame(
        {
            column.heading: [
                "-" if pd.isna(value) is True else column.format_value(value)
                for value in table[name]
            ]
            for name, column in columns.items()
        }
    )


def _join_names(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
