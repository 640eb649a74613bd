"""The paper's numbers and tables, formatted as text. A table is a list of rows, header first."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest, gmean

from benchmarks.efficiency import LIMIT_FORM, MANUAL_FORMS
from benchmarks.models import MODELS
from benchmarks.scale import FEW_GROUPS_CHECK, MANY_GROUPS_CHECK
from benchmarks.tables import BASELINE_METHODS, compute_ratios, format_model_label
from paper.ablation import SCHEDULE_BY_LABEL
from paper.calibration import compute_p_value
from paper.stored_results import METHOD_TITLES
from paper.studies import INJECTED_FAULTS

type Findings = dict[str, Any]

CALIBRATED_METHODS = ("auto", "threshold", "partial")
# The designs in which Betancourt uses one form for all groups: centered (C) or non-centered (N).
_PUBLISHED_FORMS = {
    "weak": "N",
    "strong": "C",
    "two groups": "C",
    "multivariate, weak": "N",
    "multivariate, strong": "C",
}
# The designs in which he selects each group's form by its observation count.
_MIXED_DESIGNS = ("unbalanced", "converter, by experiment", "converter, with temperature")
# The name in the paper for each ablation whose label in the stored rows differs from it.
_ABLATION_TITLES = {
    "conditional map": "conditional transform",
    "means in the field": "locations in the latent field",
    "profile maps": "marginal transforms",
    "tail maps": "tail transforms",
    "far groups": "outlier correction",
    "ridge correction": "low-rank correction",
    "climb of the scales": "hyperparameter optimization",
}


def compute_findings(tables: dict[str, pd.DataFrame]) -> Findings:
    """Return the contents of findings.json, which paper.typ reads."""
    return {
        "cases": _summarize_cases(tables["cases"], tables["published"]),
        "informativeness": _summarize_informativeness(tables["efficiency_map"]),
        "thresholds": _summarize_thresholds(tables["thresholds"]),
        "two_groups": _summarize_two_groups(tables["two_groups"]),
        "benchmark": _summarize_benchmark(tables["efficiency"]),
        "scale": _summarize_scale(tables["scale"]),
        "ablation": _summarize_ablation(tables["parts"]),
        "calibration": _summarize_calibration(tables["calibration"]),
        "replication": _summarize_replication(tables["calibration"], tables["replication"]),
    }


def compute_p_values(rows: pd.DataFrame) -> pd.Series:
    """Return the calibration p-values, indexed by method, family and quantity."""
    ranks = rows.set_index(["method", "model"]).filter(like="rank_").stack().dropna()
    return ranks.groupby(level=[0, 1, 2], sort=False).agg(compute_p_value)


def format_number(value: float) -> str:
    """Return ``value`` with two significant digits, or as an integer if it has more."""
    if pd.isna(value):
        return "–"
    if abs(value) >= 9.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:.{1 - int(np.floor(np.log10(abs(float(f'{value:.2g}')))))}f}"


def format_median_and_range(values: pd.Series) -> str:
    """Return the median, the range if ``values`` differ, and the count of NaNs as failed runs."""
    available = values.dropna()
    text = format_number(available.median())
    if available.nunique() > 1:
        text += f" ({format_number(available.min())}–{format_number(available.max())})"
    if failure_count := len(values) - len(available):
        return f"{text}, {failure_count} failed" if len(available) else "failed"
    return text


def _format_mean_ratio(ratios: pd.Series) -> str:
    """Return the median and range, over seeds, of each seed's geometric mean."""
    return format_median_and_range(ratios.dropna().groupby("seed").agg(gmean))


def _format_count(mask: pd.Series | np.ndarray) -> str:
    return f"{mask.sum():,} of {len(mask):,}"


def _format_list(items: Iterable[str]) -> str:
    return ", ".join(items) or "none"


def _format_model_ratios(ratios: pd.Series) -> str:
    return _format_list(f"{name} ({format_number(x)})" for name, x in ratios.sort_values().items())


def _format_geometric_means(ratios: pd.DataFrame) -> dict[str, str]:
    return {measure: format_number(gmean(column.dropna())) for measure, column in ratios.items()}


def _count_divergent_runs(rows: pd.DataFrame) -> dict[str, str]:
    divergences = rows.groupby("method")["divergences"]
    return {method: _format_count(counts > 0) for method, counts in divergences}


def _pivot_efficiency(rows: pd.DataFrame, *settings: str) -> pd.DataFrame:
    """Return the efficiency, with one column per method, indexed by ``settings`` and seed."""
    return rows.pivot(index=[*settings, "seed"], columns="method", values="efficiency")


def _summarize_cases(rows: pd.DataFrame, published: pd.DataFrame) -> Findings:
    methods = [method for method in METHOD_TITLES if method in set(rows["method"])]
    efficiency_table = [["case", *(METHOD_TITLES[method] for method in methods)]]
    for name, runs in rows.groupby("model", sort=False):
        columns = [runs.loc[runs["method"] == method, "efficiency"] for method in methods]
        efficiency_table.append([name, *map(format_median_and_range, columns)])

    auto_rows = rows[rows["method"] == "auto"]
    efficiency = _pivot_efficiency(rows, "model")
    gains = efficiency["auto"] / efficiency[[*MANUAL_FORMS, "counts"]].max(axis=1)
    median_gains = gains.groupby("model").median()
    last_common_seed = rows.groupby("model")["seed"].max().min()
    errors = rows.dropna(subset="error_mcses").groupby("method")["error_mcses"]
    return {
        "efficiency": efficiency_table,
        "centering": _tabulate_centering(rows),
        "published": _tabulate_published(rows, published),
        "gain": _format_mean_ratio(gains.loc[:, :last_common_seed]),
        "min_gain": f"{format_number(median_gains.min())} ({median_gains.idxmin()})",
        "diverged": _format_count(auto_rows["divergences"] > 0),
        "max_divergence_rate": format_number(auto_rows["divergence_rate"].max()),
        "biased": {method: _format_count(z_scores.abs() > 4) for method, z_scores in errors},
        "max_error": format_number(errors.get_group("auto").abs().max()),
    }


def _tabulate_centering(rows: pd.DataFrame) -> list[list[str]]:
    table = [["case", "manual", "autorep", "agreement"]]
    for name, runs in rows.groupby("model", sort=False):
        if name not in _PUBLISHED_FORMS and name not in _MIXED_DESIGNS:
            continue
        choices = runs.groupby("method")["choices"]
        auto_mask = np.array([list(letters) for letters in choices.get_group("auto")]) == "C"
        manual_letters = _PUBLISHED_FORMS.get(name) or choices.get_group("counts").iloc[0]
        manual_mask = np.broadcast_to(np.array(list(manual_letters)) == "C", auto_mask.shape)
        centered_count = format_median_and_range(pd.Series(auto_mask.sum(axis=1)))
        agreement = f"{(auto_mask == manual_mask).mean():.0%}"
        table.append([name, _format_count(manual_mask[0]), centered_count, agreement])
    return table


def _tabulate_published(rows: pd.DataFrame, published: pd.DataFrame) -> list[list[str]]:
    table = [["case", "form", "published", "here", "published", "here"]]
    for name, references in published.groupby("model", sort=False):
        references = references.set_index("method").reindex([*references["method"], "auto"])
        for index, (method, reference) in enumerate(references.iterrows()):
            runs = rows[(rows["model"] == name) & (rows["method"] == method)]
            table.append(
                [
                    "" if index else name,
                    METHOD_TITLES[method],
                    format_number(1000 * reference["divergences"] / reference["draws"]),
                    format_median_and_range(runs["divergence_rate"]),
                    format_number(reference["step_size"]),
                    format_median_and_range(runs["step_size"]),
                ]
            )
    return table


def _summarize_informativeness(rows: pd.DataFrame) -> Findings:
    settings = ["design", "groups", "informativeness"]
    efficiency = _pivot_efficiency(rows, *settings)
    better_form = efficiency[list(MANUAL_FORMS)].max(axis=1)
    gains = {
        "threshold / better form": efficiency["threshold"] / better_form,
        "partial / better form": efficiency["partial"] / better_form,
        "partial / threshold": efficiency["partial"] / efficiency["threshold"],
        "auto / better form": efficiency["auto"] / better_form,
    }
    table = [["informativeness", *gains]]
    for level in sorted(set(rows["informativeness"])):
        level_gains = [gain.xs(level, level="informativeness") for gain in gains.values()]
        table.append([f"{level:g}", *map(_format_mean_ratio, level_gains)])
    mean_gains = list(map(_format_mean_ratio, gains.values()))
    gain_keys = ("threshold", "partial", "partial_over_threshold", "auto")
    medians = efficiency.groupby(settings).median()
    return {
        "gains": [*table, ["all", *mean_gains]],
        "gain": dict(zip(gain_keys, mean_gains, strict=True)),
        "range": {
            method: f"{format_number(column.min())} to {format_number(column.max())}"
            for method, column in medians.items()
        },
        "auto_best": _format_count(medians.idxmax(axis=1) == "auto"),
        "diverged": _count_divergent_runs(rows),
    }


def _summarize_thresholds(rows: pd.DataFrame) -> Findings:
    efficiency = _pivot_efficiency(rows, "sigma")
    fractions = efficiency.div(efficiency.max(axis=1), axis=0).groupby("sigma").median()
    best_labels = efficiency.groupby("sigma").median().filter(like="counts").idxmax(axis=1)
    return {
        "min_fraction": {method: f"{value:.0%}" for method, value in fractions.min().items()},
        "best_counts": _format_list(label.removeprefix("counts ") for label in best_labels),
    }


def _summarize_two_groups(rows: pd.DataFrame) -> Findings:
    table = [["method", "runs that diverged", "divergent", "efficiency", "error", "largest R-hat"]]
    for method, runs in rows.groupby("method", sort=False):
        metrics = runs["divergence_rate"], runs["efficiency"], runs["error_sds"].abs()
        table.append(
            [
                method.replace("noncentered", METHOD_TITLES["noncentered"]),
                _format_count(runs["divergences"] > 0),
                *map(format_median_and_range, metrics),
                f"{runs['rhat'].max():.2f}",
            ]
        )
    return {
        "table": table,
        "efficiency": rows.groupby("method")["efficiency"].agg(format_median_and_range).to_dict(),
        "diverged": _count_divergent_runs(rows),
    }


def _summarize_benchmark(rows: pd.DataFrame) -> Findings:
    ratios = compute_ratios(rows)
    untimed = rows[~rows["timed"]]
    auto_rows = untimed[untimed["method"] == "auto"]
    baselines = untimed[untimed["method"].isin(BASELINE_METHODS) & (untimed["form"] != LIMIT_FORM)]
    table = [["model", "auto", "best baseline", "limit", "per gradient", "per second", "wall time"]]
    limit_fractions = {}
    for name in [name for name in MODELS if name in ratios.index]:
        limit = untimed.query("model == @name and form == @LIMIT_FORM")["efficiency"]
        auto_worst = min(
            _split_efficiency(auto_rows[auto_rows["model"] == name]),
            key=lambda values: values.fillna(0).median(),
        )
        best_baseline = max(
            _split_efficiency(baselines.query("model == @name and status == 'ok'")),
            key=pd.Series.median,
            default=limit[:0],
        )
        limit_fractions[name] = auto_worst.median() / limit.median()
        table.append(
            [
                format_model_label(name),
                *map(format_median_and_range, (auto_worst, best_baseline, limit)),
                *map(format_number, ratios.loc[name]),
            ]
        )

    gains_by_seed = pd.DataFrame(
        {seed: compute_ratios(runs)["per_gradient"] for seed, runs in untimed.groupby("seed")}
    ).dropna()
    held_out_names = [name for name in ratios.index if MODELS[name].is_held_out]
    unconverged = auto_rows.query("rhat > 1.01 or divergence_rate > 1")
    fallbacks = auto_rows.query("status == 'ok' and method_used != 'conditional'")
    return {
        "table": table,
        "model_count": len(ratios),
        "mean": _format_geometric_means(ratios),
        "ratio_counts": {measure: int(column.count()) for measure, column in ratios.items()},
        "held_out": _format_geometric_means(ratios.loc[held_out_names]),
        "by_seed": format_median_and_range(gains_by_seed.apply(gmean)),
        "limit_fraction": f"{pd.Series(limit_fractions).median():.0%}",
        "unfinished_baselines": _format_count(baselines["status"] != "ok"),
        "small_gain": _format_model_ratios(ratios.query("per_gradient < 2")["per_gradient"]),
        "lower_ess_per_second": _format_model_ratios(ratios.query("per_second < 1")["per_second"]),
        "longer_wall_time": _format_model_ratios(ratios.query("wall_time > 1.5")["wall_time"]),
        "unconverged": _format_list(
            f"{name} ({len(runs)} of {(auto_rows['model'] == name).sum()} runs)"
            for name, runs in unconverged.groupby("model")
        ),
        "fallbacks": _format_list(fallbacks["model"].unique()),
        "unfinished": _format_list(auto_rows.query("status != 'ok'")["model"].unique()),
    }


def _split_efficiency(rows: pd.DataFrame) -> list[pd.Series]:
    """Return the efficiency over seeds, for each method and form."""
    return [values for _, values in rows.groupby(["method", "form"])["efficiency"]]


def _summarize_scale(rows: pd.DataFrame) -> Findings:
    checks = rows.dropna(subset="size").set_index("check")
    table = [["check", "size", "seconds", "gradients", "CPU ms per gradient", "ESS", "peak GiB"]]
    for name, row in checks.iterrows():
        seconds = format_number(row["seconds"]) if row["status"] == "ok" else row["status"]
        metrics = row["gradients"], 1000 * row["cpu_per_gradient"], row["ess"], row["peak_gib"]
        table.append([name, format_number(row["size"]), seconds, *map(format_number, metrics)])
    growth_factors = {
        key: format_number(checks.loc[MANY_GROUPS_CHECK, key] / checks.loc[FEW_GROUPS_CHECK, key])
        for key in ("cpu_per_gradient", "gradients")
    }
    seconds_by_check = rows.set_index(["check", "method"])["seconds"]
    return growth_factors | {
        "table": table,
        "cold_cache": seconds_by_check["radon, cold cache"].map(format_number).to_dict(),
        "warm_cache": seconds_by_check["radon, warm cache"].map(format_number).to_dict(),
    }


def _summarize_ablation(rows: pd.DataFrame) -> Findings:
    rows = rows.replace({"method": _ABLATION_TITLES})
    efficiency = _pivot_efficiency(rows, "model")
    relative_efficiency = efficiency.div(efficiency["whole"], axis=0)
    shared_header = ["relative efficiency", "on the worst model", "", "diverged"]
    component_table = [["without", "models", *shared_header]]
    schedule_table = [["pilot", "pilot gradients", *shared_header]]
    for method, runs in rows.groupby("method", sort=False):
        cells = ["–", "–", ""]
        if method != "whole":
            ratios = relative_efficiency[method].dropna()
            worst = ratios.groupby("model").median().idxmin()
            cells = [_format_mean_ratio(ratios), format_median_and_range(ratios[worst]), worst]
        cells.append(_format_count(runs["divergences"].dropna() > 0))
        if method not in SCHEDULE_BY_LABEL:
            model_count = runs.dropna(subset="efficiency")["model"].nunique()
            component_table.append([method.replace("whole", "nothing"), str(model_count), *cells])
        if method in SCHEDULE_BY_LABEL or method == "whole":
            gradients = format_median_and_range(runs.groupby("seed")["pilot_gradients"].median())
            schedule_table.append([method.replace("whole", "default"), gradients, *cells])
    defaults = rows[rows["method"] == "whole"]
    return {
        "components": component_table,
        "schedules": schedule_table,
        "relative_efficiency": {
            method: _format_mean_ratio(ratios) for method, ratios in relative_efficiency.items()
        },
        "pilot_fraction": f"{(defaults['pilot_gradients'] / defaults['gradients']).median():.0%}",
        "failed": _format_list(
            f"{model} without the {method}"
            for model, method in rows.query("status != 'ok'").groupby(["model", "method"]).groups
        ),
    }


def _summarize_replication(original_rows: pd.DataFrame, replicated_rows: pd.DataFrame) -> Findings:
    original = compute_p_values(original_rows)
    replicated = compute_p_values(replicated_rows)
    other_p_values = original["auto"].drop(("LKJ", "rank_rho"))
    rho_p_values = original.xs(("LKJ", "rank_rho"), level=[1, 2])
    return {
        "min_other_p_value": format_number(min(1, other_p_values.min() * len(original["auto"]))),
        "original_rho_p_values": (
            f"{format_number(rho_p_values.min())} to {format_number(rho_p_values.max())}"
        ),
        "dataset_count": len(replicated_rows),
        "rho_p_value": format_number(replicated["auto", "LKJ", "rank_rho"]),
        "min_p_value": format_number(min(1, replicated.min() * len(replicated))),
        "diverged": f"{(replicated_rows['divergences'] > 0).mean():.1%}",
    }


def _summarize_calibration(rows: pd.DataFrame) -> Findings:
    p_values = compute_p_values(rows)
    # Bonferroni correction, over the families and quantities of each method.
    adjusted = (p_values * p_values.groupby("method").transform("size")).clip(upper=1)
    families = list(rows["model"].unique())
    p_value_table = [["method", *families]]
    for method in (*CALIBRATED_METHODS, *INJECTED_FAULTS):
        min_p_values = adjusted[method].groupby("model").min().reindex(families)
        p_value_table.append([method, *map(format_number, min_p_values)])

    finished = rows[rows["status"] == "ok"]
    divergence_table = [["method", *families, "all", "95% interval"]]
    for method in (*CALIBRATED_METHODS, *MANUAL_FORMS):
        diverged = finished[finished["method"] == method].set_index("model")["divergences"] > 0
        low, high = binomtest(diverged.sum(), len(diverged)).proportion_ci()
        fractions = [*diverged.groupby("model").mean()[families], diverged.mean()]
        divergence_table.append(
            [METHOD_TITLES[method], *(f"{x:.1%}" for x in fractions), f"{low:.1%}–{high:.1%}"]
        )
    auto_rows = rows[rows["method"] == "auto"]
    return {
        "p_value_table": p_value_table,
        "divergence_table": divergence_table,
        "diverged": {line[0]: line[-2] for line in divergence_table[1:]},
        "min_p_value": adjusted.groupby("method").min().map(format_number).to_dict(),
        "test_count": len(p_values["auto"]),
        "dataset_count": int(auto_rows["seed"].nunique()),
        "manual_dataset_count": int(rows.loc[rows["method"] == MANUAL_FORMS[0], "seed"].nunique()),
        "failed": _format_count(rows.loc[~rows["method"].isin(INJECTED_FAULTS), "status"] != "ok"),
        "max_divergences": format_number(auto_rows["divergences"].max()),
        "max_rhat": f"{auto_rows['rhat'].max():.3f}",
    }
