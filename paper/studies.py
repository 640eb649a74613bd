"""The paper's studies. Each takes `study` with its executor bound, and returns one row per run.

Efficiency is per gradient throughout, so that no result depends on the machine or its load.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

from autorep import Plan
from autorep.experiments import Run, run
from autorep.experiments.metrics import Row
from benchmarks.efficiency import MANUAL_FORMS
from benchmarks.models import MODELS
from examples.case_studies import CASE_STUDIES, NORMAL_DESIGNS, simulate_normal_data
from paper.ablation import REFINEMENT_BY_LABEL, SCHEDULE_BY_LABEL, run_ablation
from paper.calibration import SIMULATORS, compute_ranks
from paper.models import build_normal_model, compute_log_tau_moments

type StudyFunction = Callable[..., pd.DataFrame]

SHORT_RUN_OPTIONS = {"chains": 2, "draws": 300, "tune": 200}
# Without its Jacobian the density is improper, and every tree would reach the maximum depth.
_FAULTY_RUN_OPTIONS = SHORT_RUN_OPTIONS | {"method": "conditional", "nuts": {"max_treedepth": 5}}
INJECTED_FAULTS = {
    "no Jacobian": _FAULTY_RUN_OPTIONS | {"jacobian_weight": 0.0},
    "90% of the Jacobian": _FAULTY_RUN_OPTIONS | {"jacobian_weight": 0.9},
}
_TRUE_TAU = 3.5  # as in `simulate_normal_data`
_GROUP_SIZE_RANGES = {"balanced": (1, 1), "unbalanced": (1, 30)}
_ABLATION_MODELS = (
    "eight_schools",
    "radon",
    "cbpp",
    "pastes",
    "sleep",
    "sleepstudy",
    "bcg",
    "nile",
    "rails",
)
# These refinements have no effect on the other models.
_MODELS_BY_ABLATION = {
    "noise scaling": ("radon", "pastes", "sleep", "sleepstudy", "nile", "rails"),
    "tail maps": ("bcg", "rails"),
    "far groups": ("bcg", "rails"),
    "LKJ coordinates": ("sleepstudy",),
}


def run_calibration_study(study: StudyFunction, is_quick: bool) -> pd.DataFrame:
    dataset_count = 10 if is_quick else 200
    normal_only = {"Normal": SIMULATORS["Normal"]}
    simulators = normal_only if is_quick else SIMULATORS
    adaptive_methods = {"auto": {}, "threshold": SHORT_RUN_OPTIONS, "partial": SHORT_RUN_OPTIONS}
    return pd.concat(
        study(builders, methods=methods, seeds=range(seed_count), row=compute_ranks)
        for builders, methods, seed_count in [
            (simulators, adaptive_methods, dataset_count),
            (normal_only, INJECTED_FAULTS, dataset_count),
            (simulators, dict.fromkeys(MANUAL_FORMS, SHORT_RUN_OPTIONS), dataset_count // 2),
        ]
    )


def run_replication_study(study: StudyFunction, is_quick: bool) -> pd.DataFrame:
    """Repeat the calibration on new data sets, for the one family with a significant p-value."""
    seeds = range(200, 203 if is_quick else 600)
    family = "Normal" if is_quick else "LKJ"  # the quick calibration has compiled only "Normal"
    return study({family: SIMULATORS[family]}, methods=["auto"], seeds=seeds, row=compute_ranks)


def run_case_studies(study: StudyFunction, is_quick: bool) -> pd.DataFrame:
    default_methods = {method: {} for method in (*MANUAL_FORMS, "threshold", "auto")}

    def add_counts_method(threshold: int) -> dict[str, dict[str, Any]]:
        options = {"method": "threshold", "measure": "counts", "threshold": threshold}
        return default_methods | {"counts": options}

    normal_builders = {name: partial(_build_normal_design, name) for name in NORMAL_DESIGNS}
    seeds = range(1 if is_quick else 5)
    table = study(normal_builders, methods=add_counts_method(25), seeds=seeds, row=_measure_bias)
    if is_quick:
        return table
    # The converter's first step has no hierarchy.
    converter_names = ["converter, by experiment", "converter, with temperature"]
    other_names = [
        name for name in CASE_STUDIES if name not in NORMAL_DESIGNS and "converter" not in name
    ]
    tables = [table]
    for names, methods in [
        (converter_names, add_counts_method(40)),
        (other_names, default_methods),
    ]:
        builders = {name: partial(_build_case_study, name) for name in names}
        tables.append(study(builders, methods=methods, seeds=range(3), row=_measure_centering))
    return pd.concat(tables)


def run_informativeness_study(study: StudyFunction, is_quick: bool) -> pd.DataFrame:
    grid = {
        "design": list(_GROUP_SIZE_RANGES),
        "groups": [10] if is_quick else [3, 10, 100],
        "informativeness": [0.1, 10] if is_quick else [0.01, 0.1, 1, 10, 100],
    }
    methods = (*MANUAL_FORMS, "threshold", "partial", "auto")
    seeds = range(1 if is_quick else 3)
    return study({"normal": _build_informativeness_model}, grid, methods=methods, seeds=seeds)


def run_threshold_study(study: StudyFunction, is_quick: bool) -> pd.DataFrame:
    thresholds_by_measure = {
        "curvature": [1] if is_quick else [0.01, 0.1, 0.3, 1, 3, 10, 100],
        "counts": [25] if is_quick else [1, 3, 10, 25, 100, 300],
    }
    methods = {
        f"{measure} {value}": {"method": "threshold", "measure": measure, "threshold": value}
        for measure, thresholds in thresholds_by_measure.items()
        for value in thresholds
    }
    grid = {"sigma": [10] if is_quick else [3, 10, 30]}
    seeds = range(1 if is_quick else 3)
    return study({"normal": _build_unbalanced_model}, grid, methods=methods, seeds=seeds)


def run_two_groups_study(study: StudyFunction, is_quick: bool) -> pd.DataFrame:
    methods = {method: {} for method in (*MANUAL_FORMS, "partial", "auto")}
    methods |= {f"{form}, 0.99": {"method": form, "target_accept": 0.99} for form in MANUAL_FORMS}
    builders = {"two groups": partial(_build_normal_design, "two groups")}
    return study(builders, methods=methods, seeds=range(1 if is_quick else 10), row=_measure_bias)


def run_ablation_study(study: StudyFunction, is_quick: bool) -> pd.DataFrame:
    options_by_label = {"whole": {}, "conditional map": {"method": "partial"}}
    options_by_label |= {label: {"without": label} for label in REFINEMENT_BY_LABEL}
    options_by_label |= {label: {"pilot": label} for label in SCHEDULE_BY_LABEL}
    # Under "auto", a fallback could mask the effect of an ablation. The depth is limited because
    # a stuck chain would use 1,023 gradients per draw.
    shared_options = {"method": "conditional", "nuts": {"max_treedepth": 7}}
    seeds = range(1 if is_quick else 3)
    tables = []
    for label, options in options_by_label.items():
        builders = {
            name: partial(MODELS[name].build_model, "centered")
            for name in _MODELS_BY_ABLATION.get(label, _ABLATION_MODELS)
            if name == _ABLATION_MODELS[0] or not is_quick
        }
        if builders:
            methods = {label: shared_options | options}
            tables.append(study(builders, methods=methods, seeds=seeds, row=run_ablation))
    return pd.concat(tables)


# Each key is the name of a CSV file in paper/results.
STUDIES = {
    "calibration": run_calibration_study,
    "replication": run_replication_study,
    "cases": run_case_studies,
    "efficiency_map": run_informativeness_study,
    "thresholds": run_threshold_study,
    "two_groups": run_two_groups_study,
    "parts": run_ablation_study,
}


def _build_simulated_model(counts: np.ndarray, sigma: float, seed: int) -> pm.Model:
    _, y = simulate_normal_data(counts, sigma, seed)
    return build_normal_model(counts, sigma, y)


def _build_normal_design(name: str, seed: int) -> pm.Model:
    return _build_simulated_model(*NORMAL_DESIGNS[name], seed)


def _build_case_study(name: str, seed: int) -> pm.Model:
    return CASE_STUDIES[name](seed=seed)


def _build_informativeness_model(
    design: str, groups: int, informativeness: float, seed: int
) -> pm.Model:
    """``informativeness`` is that of the group of median size, at the true tau."""
    counts = np.geomspace(*_GROUP_SIZE_RANGES[design], groups).round().astype(int)
    sigma = _TRUE_TAU * np.sqrt(np.median(counts) / informativeness)
    return _build_simulated_model(counts, sigma, seed)


def _build_unbalanced_model(sigma: float, seed: int) -> pm.Model:
    return _build_simulated_model(np.geomspace(1, 500, 16).round().astype(int), sigma, seed)


def _add_centering_column(result: Run) -> Row:
    """Return the row with ``choices``: "C" for each group with centering above 0.5, else "N"."""
    if result.idata is None:
        return result.row
    centering = Plan.from_idata(result.idata).summary()["centering"]
    return result.row | {"choices": "".join(np.where(centering > 0.5, "C", "N"))}


def _measure_centering(model: pm.Model, method: str, seed: int, **options: Any) -> Row:
    return _add_centering_column(run(model, method, seed, **options))


def _measure_bias(model: pm.Model, method: str, seed: int, **options: Any) -> Row:
    """As `_measure_centering`, with the error of the mean of log tau in posterior sds and MCSEs."""
    result = run(model, method, seed, **options)
    if result.idata is None:
        return result.row
    log_tau = np.log(result.idata["posterior"]["tau"].values)
    exact_mean, exact_sd = compute_log_tau_moments(model)
    error = log_tau.mean() - exact_mean
    errors = {"error_sds": error / exact_sd, "error_mcses": error / az.mcse(log_tau, method="mean")}
    return _add_centering_column(result) | errors
