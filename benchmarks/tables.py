"""Format the benchmark's rows as the Markdown tables of docs/benchmarks.md."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from autorep.experiments.metrics import METRICS
from autorep.experiments.single_run import BASELINES
from benchmarks.efficiency import LIMIT_FORM, MANUAL_FORMS, VIP, add_ess_columns
from benchmarks.gradient import NESTED_MODELS
from benchmarks.models import MODELS
from benchmarks.scale import FEW_GROUPS_CHECK, MANY_GROUPS_CHECK

type _Columns = dict[str, list[str]]  # the cells under each title
type _ColumnTitles = dict[tuple[str, str], str]  # by method and form

CLASSIC_MODELS = ("eight_schools", "radon", "sleepstudy", "cbpp", "penicillin", "pastes")
BASELINE_METHODS = (*BASELINES, VIP)
_BASELINE_TITLES: _ColumnTitles = {
    ("pm.sample", "centered"): "C",
    ("pm.sample", "noncentered"): "NC",
    ("pm.sample low-rank", "centered"): "C, low-rank",
    ("pm.sample low-rank", "noncentered"): "NC, low-rank",
    ("pm.sample", "mixed"): "mixed",
    (VIP, "centered"): "VIP",
}
_STATUS_LABELS = {"timeout": "timeout", "failed": "failed", "lost": "failed"}


def compute_ratios(rows: pd.DataFrame, method: str = "auto") -> pd.DataFrame:
    """Return, for each model, the ratios of ``method`` on its worse form to the best baseline.

    A ratio is NaN if any run of ``method`` did not finish, or if no baseline did.
    """
    rows = add_ess_columns(rows)
    ratios = {}
    for name, model_rows in rows[rows["form"] != LIMIT_FORM].groupby("model", sort=False):
        method_rows = model_rows[model_rows["method"] == method]
        if not (method_rows["status"] == "ok").all():
            method_rows = method_rows[:0]
        untimed = _compute_medians(method_rows[~method_rows["timed"]])
        timed = _compute_medians(method_rows[method_rows["timed"]])
        baselines = model_rows.query("status == 'ok' and method in @BASELINE_METHODS")
        best = _compute_medians(baselines[~baselines["timed"]])["ess_per_gradient"].max()
        timed_baselines = _compute_medians(baselines[baselines["timed"]])
        fastest = timed_baselines.nlargest(1, "ess_per_second").max()
        ratios[name] = {
            "per_gradient": untimed["ess_per_gradient"].min(skipna=False) / best,
            "per_second": timed["ess_per_second"].min(skipna=False) / fastest["ess_per_second"],
            "wall_time": timed["seconds"].max() / fastest["seconds"],
        }
    return pd.DataFrame.from_dict(ratios, orient="index", dtype=float)


def format_efficiency_tables(rows: pd.DataFrame) -> dict[str, str]:
    """Return the tables by section name."""
    rows = add_ess_columns(rows)
    names = [name for name in MODELS if name in set(rows["model"])]
    methods = [method for method in rows["method"].unique() if method not in BASELINE_METHODS]
    ratios_by_method = {method: compute_ratios(rows, method) for method in methods}
    untimed_rows = rows[~rows["timed"]]
    timed_rows = rows[rows["timed"]]

    def format_metric_columns(
        source: pd.DataFrame, titles: _ColumnTitles, metric: str, multiplier: int = 1
    ) -> _Columns:
        return {
            title: [_format_cell(source, name, *key, metric, multiplier) for name in names]
            for key, title in titles.items()
        }

    def format_ratio_columns(measure: str) -> _Columns:
        return {
            f"{method} / best baseline": list(map(_format_ratio, ratios[measure].reindex(names)))
            for method, ratios in ratios_by_method.items()
        }

    form_titles = {
        ("pm.sample", form): _BASELINE_TITLES["pm.sample", form] for form in MANUAL_FORMS
    }
    method_titles = {
        (method, form): f"{method} from {title}"
        for method in methods
        for (_, form), title in form_titles.items()
    }
    untimed_titles = method_titles | _BASELINE_TITLES | {("pm.sample", LIMIT_FORM): "limit"}
    timed_titles = method_titles | form_titles
    labels = {"model": list(map(format_model_label, names))}
    per_gradient = format_metric_columns(untimed_rows, untimed_titles, "ess_per_gradient", 1000)
    per_second = format_metric_columns(timed_rows, timed_titles, "ess_per_second")
    wall_time = format_metric_columns(timed_rows, timed_titles, "seconds")
    convergence = _summarize_convergence(untimed_rows[untimed_rows["method"].isin(methods)], names)
    return {
        "targets": _format_table(_summarize_targets(ratios_by_method)),
        "per-gradient": _format_table(labels | per_gradient | format_ratio_columns("per_gradient")),
        "per-second": _format_table(labels | per_second | format_ratio_columns("per_second")),
        "wall-time": _format_table(labels | wall_time | format_ratio_columns("wall_time")),
        "convergence": _format_table(convergence),
    }


def format_gradient_table(rows: pd.DataFrame) -> str:
    rows = rows[rows["check"].isin(NESTED_MODELS)].reindex(
        columns=["check", "gradient_us", "plain_gradient_us"]
    )
    return _format_table(
        {
            "model": rows["check"],
            "µs, conditional": rows["gradient_us"].map(_format_number),
            "µs, original": rows["plain_gradient_us"].map(_format_number),
            "ratio": (rows["gradient_us"] / rows["plain_gradient_us"]).map(_format_ratio),
        }
    )


def format_scale_table(rows: pd.DataFrame) -> str:
    rows = rows[~rows["check"].isin(NESTED_MODELS)]
    # The metrics have no columns if every fit timed out.
    rows = add_ess_columns(rows.reindex(columns=rows.columns.union(METRICS)))

    def format_column(name: str, multiplier: int = 1) -> list[str]:
        values = rows.get(name, [math.nan] * len(rows))
        return [_format_number(multiplier * value) for value in values]

    seconds = [
        _STATUS_LABELS.get(status, text)
        for status, text in zip(rows["status"], format_column("seconds"), strict=True)
    ]
    table = _format_table(
        {
            "check": rows["check"],
            "size": format_column("size"),
            "method": rows["method"],
            "seconds": seconds,
            "compilation": format_column("seconds_compile"),
            "pilot": format_column("seconds_pilot"),
            "gradients": format_column("gradients"),
            "CPU ms per gradient": format_column("cpu_per_gradient", 1000),
            "cores busy": format_column("cores_busy"),
            "ESS": format_column("ess"),
            "peak GiB": format_column("peak_gib"),
        }
    )
    finished = rows[rows["status"] == "ok"].set_index("check")
    if not {FEW_GROUPS_CHECK, MANY_GROUPS_CHECK} <= set(finished.index):
        return table
    cpu_ratio, gradient_ratio = (
        _format_number(finished.loc[MANY_GROUPS_CHECK, key] / finished.loc[FEW_GROUPS_CHECK, key])
        for key in ("cpu_per_gradient", "gradients")
    )
    return (
        f"{table}\n\nWith ten times the groups, CPU time per gradient grows {cpu_ratio} times "
        f"(target: under 13),\nand the number of gradients {gradient_ratio} times "
        "(target: under 2.5)."
    )


def format_models_table() -> str:
    return _format_table(
        {
            "model": list(map(format_model_label, MODELS)),
            "description": [case.description for case in MODELS.values()],
            "data": [case.data_source for case in MODELS.values()],
        }
    )


def format_model_label(name: str) -> str:
    return f"{name} †" if MODELS[name].is_held_out else name


def replace_sections(page_path: Path, sections: dict[str, str]) -> None:
    """Replace the text between ``<!-- name -->`` and ``<!-- end -->`` for each of ``sections``."""
    text = page_path.read_text(encoding="utf-8")
    for name, content in sections.items():
        match = re.search(f"<!-- {name} -->\n(.*?)<!-- end -->", text, flags=re.DOTALL)
        if not match:
            raise ValueError(f"{page_path} has no section marked <!-- {name} -->.")
        text = f"{text[: match.start(1)]}{content}\n{text[match.end(1) :]}"
    page_path.write_text(text, encoding="utf-8")


def _compute_medians(rows: pd.DataFrame) -> pd.DataFrame:
    metrics = ["ess_per_gradient", "ess_per_second", "seconds"]
    return rows.groupby(["method", "form"])[metrics].median().astype(float)


def _format_cell(
    rows: pd.DataFrame, name: str, method: str, form: str, metric: str, multiplier: int
) -> str:
    """Return the median of the finished runs, followed by the statuses of the others."""
    runs = rows[(rows["model"] == name) & (rows["method"] == method) & (rows["form"] == form)]
    is_ok = runs["status"] == "ok"
    median = [_format_number(multiplier * runs.loc[is_ok, metric].median())] if is_ok.any() else []
    statuses = dict.fromkeys(_STATUS_LABELS[status] for status in runs.loc[~is_ok, "status"])
    return ", ".join([*median, *statuses])


def _summarize_targets(ratios_by_method: dict[str, pd.DataFrame]) -> pd.DataFrame:
    default_sets = {
        "all": list(MODELS),
        "held out": [name for name, case in MODELS.items() if case.is_held_out],
    }
    classic_set = {"classic six": CLASSIC_MODELS}
    targets = [
        ("ESS per gradient", "per_gradient", "8×, none below 1×", default_sets),
        ("ESS per gradient", "per_gradient", "4×, none below 1.2×", classic_set),
        ("ESS per second", "per_second", "3×, none below 0.8×", default_sets),
        ("wall time", "wall_time", "1.5× at most", default_sets),
    ]
    records = []
    for method, ratios in ratios_by_method.items():
        for title, measure, target, model_sets in targets:
            for set_name, names in model_sets.items():
                requested = ratios.loc[ratios.index.intersection(names), measure]
                available = requested.dropna()
                if available.empty:
                    continue
                worst_model = available.idxmax() if measure == "wall_time" else available.idxmin()
                records.append(
                    {
                        "method": method,
                        "measure": title,
                        "models": f"{set_name} ({len(available)} of {len(requested)})",
                        "geometric mean": _format_ratio(np.exp(np.log(available).mean())),
                        "worst": f"{_format_ratio(available[worst_model])} ({worst_model})",
                        "target": target,
                    }
                )
    return pd.DataFrame(records)


def _summarize_convergence(rows: pd.DataFrame, model_names: list[str]) -> pd.DataFrame:
    finished = rows[rows["status"] == "ok"].dropna(subset="ess_bulk")
    records = []
    for name in model_names:
        for method, runs in finished[finished["model"] == name].groupby("method"):
            low, high = 1000 * runs["ess_per_gradient"].agg(["min", "max"])
            records.append(
                {
                    "model": format_model_label(name),
                    "method": f"{method}: {', '.join(sorted(set(runs['method_used'])))}",
                    "ESS per 1,000 gradients": f"{_format_number(low)} to {_format_number(high)}",
                    "bulk ESS": _format_number(runs["ess_bulk"].min()),
                    "slowest element": f"`{runs.loc[runs['ess_bulk'].idxmin(), 'slowest']}`",
                    "tail ESS": _format_number(runs["ess_tail"].min()),
                    "R-hat": f"{runs['rhat'].max():.3f}",
                    "divergences": f"{runs['divergences'].max():.0f} of {runs['draws'].max():,.0f}",
                }
            )
    return pd.DataFrame(records)


def _format_number(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_ratio(value: float) -> str:
    return "" if math.isnan(value) else f"{_format_number(value)}×"


def _format_table(columns: dict[str, Iterable[str]] | pd.DataFrame) -> str:
    """Return a Markdown table, without the columns that are empty."""
    nonempty = {title: list(cells) for title, cells in columns.items() if any(cells)}
    if not nonempty:
        return "No runs."
    lines = [list(nonempty), ["---"] * len(nonempty), *zip(*nonempty.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
