"""The paper's studies, statistics and build."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import halfnorm, multivariate_normal

from autorep.experiments.metrics import COST_BY_RATIO
from benchmarks.models import MODELS
from paper import experiments
from paper.ablation import REFINEMENT_BY_LABEL, run_ablation
from paper.build import build_paper
from paper.calibration import SIMULATORS, THINNED_DRAW_COUNT
from paper.findings import (
    CALIBRATED_METHODS,
    compute_p_values,
    format_median_and_range,
    format_number,
)
from paper.models import build_normal_model, compute_log_tau_moments
from paper.stored_results import BENCHMARK_DIRECTORY, STUDIES_DIRECTORY, load_tables
from paper.studies import STUDIES

# For each ablation, a benchmark model on which the pilot applies that refinement.
MODEL_BY_ABLATION = {
    "means in the field": "eight_schools",
    "noise scaling": "sleepstudy",
    "profile maps": "eight_schools",
    "tail maps": "bcg",
    "far groups": "rails",
    "LKJ coordinates": "sleepstudy",
    "ridge correction": "nile",
    "exact integrator": "eight_schools",
    "climb of the scales": "eight_schools",
}


def list_requested_runs(builders, grid=None, *, methods, seeds, row=None):
    """A stub of `study` that returns the labels of its runs and executes none."""
    levels = [list(builders), list(methods), list(seeds)]
    return pd.MultiIndex.from_product(levels, names=["model", "method", "seed"]).to_frame(False)


def test_build_paper_writes_pdf_without_warnings_or_nan(tmp_path):
    pdf_path, warnings = build_paper(tmp_path)
    assert pdf_path.read_bytes().startswith(b"%PDF")
    assert warnings == []
    assert "nan" not in (tmp_path / "findings.json").read_text(encoding="utf-8").lower().split('"')


def test_build_paper_uses_tail_ess_where_smaller_and_needs_no_stored_ratios(tmp_path):
    directories = [
        STUDIES_DIRECTORY.copy(tmp_path / "studies"),
        BENCHMARK_DIRECTORY.copy(tmp_path / "benchmark"),
    ]
    for path in tmp_path.glob("*/*.csv"):
        rows = pd.read_csv(path).drop(columns=list(COST_BY_RATIO), errors="ignore")
        rows.assign(ess_tail=rows["ess_bulk"] / 2).to_csv(path, index=False)
    for name in ("cases", "efficiency"):
        rows = load_tables(*directories)[name]
        np.testing.assert_allclose(rows["efficiency"], 500 * rows["ess_bulk"] / rows["gradients"])
    assert build_paper(tmp_path / "paper", *directories)[1] == []


@pytest.mark.long
def test_main_with_quick_flag_writes_only_to_build_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "ROOT_DIRECTORY", tmp_path)
    experiments.main(["--quick", "two_groups"])
    assert [path.name for path in tmp_path.iterdir()] == ["build"]
    assert set(pd.read_csv(tmp_path / "build/paper-quick/two_groups.csv")["status"]) == {"ok"}


@pytest.mark.parametrize("study_name", STUDIES)
def test_full_study_requests_at_least_three_seeds(study_name):
    runs = STUDIES[study_name](list_requested_runs, is_quick=False)
    assert runs.groupby(["model", "method"])["seed"].nunique().min() >= 3


def test_calibration_study_requests_200_datasets_and_replication_requests_new_ones():
    runs = STUDIES["calibration"](list_requested_runs, is_quick=False)
    run_counts = runs.value_counts(["method", "model"])
    counts = [run_counts[method, family] for method in CALIBRATED_METHODS for family in SIMULATORS]
    assert counts == [200] * 12
    replication_runs = STUDIES["replication"](list_requested_runs, is_quick=False)
    assert set(replication_runs["seed"]).isdisjoint(runs["seed"])


def test_compute_p_values_flags_only_non_uniform_ranks_and_skips_missing_ones():
    uniform_ranks = np.arange(THINNED_DRAW_COUNT + 1)
    columns = ["method", "model", "rank_tau", "rank_rho"]
    rows = pd.concat(
        pd.DataFrame(dict(zip(columns, values, strict=True)))
        for values in [
            ("auto", "Normal", uniform_ranks, np.nan),
            ("auto", "LKJ", uniform_ranks, uniform_ranks),
            ("biased", "LKJ", uniform_ranks // 2, uniform_ranks),
        ]
    )
    assert (compute_p_values(rows) < 0.05).to_dict() == {
        ("auto", "Normal", "rank_tau"): False,
        ("auto", "LKJ", "rank_tau"): False,
        ("auto", "LKJ", "rank_rho"): False,
        ("biased", "LKJ", "rank_tau"): True,
        ("biased", "LKJ", "rank_rho"): False,
    }


@pytest.mark.parametrize("label", REFINEMENT_BY_LABEL)
def test_run_ablation_without_refinement_changes_seeded_run(label):
    model = MODELS[MODEL_BY_ABLATION[label]].build_model("centered")
    rows = [
        run_ablation(model, "conditional", 1, without=without, draws=50)
        for without in (None, None, label)
    ]
    assert [row["status"] for row in rows] == ["ok"] * 3
    default, repeated, ablated = ((row["gradients"], row["step_size"]) for row in rows)
    assert repeated == default
    assert ablated != default


def test_run_ablation_with_round_schedule_changes_pilot_gradient_count():
    model = build_normal_model([1, 2, 5], 2, np.arange(8.0))
    count_without_rounds, count_with_long_round = (
        run_ablation(model, "conditional", 1, pilot=label, draws=50)["pilot_gradients"]
        for label in ("modes only", "200 + 200")
    )
    assert 0 < count_without_rounds < 4 * 400 < count_with_long_round


def test_compute_log_tau_moments_matches_dense_marginal_likelihood():
    counts = [1, 3, 2]
    y = np.array([6.0, -1.0, 0.5, 2.0, 9.0, 7.5])
    group_index = np.repeat(range(3), counts)
    log_tau = np.linspace(-12, 3.5, 400)
    is_same_group = np.equal.outer(group_index, group_index)
    covariances = 25 + np.exp(2 * log_tau)[:, None, None] * is_same_group + 4 * np.eye(6)
    likelihoods = [multivariate_normal(cov=covariance).pdf(y) for covariance in covariances]
    weights = likelihoods * halfnorm(scale=5).pdf(np.exp(log_tau)) * np.exp(log_tau)
    mean = np.average(log_tau, weights=weights)
    sd = np.average((log_tau - mean) ** 2, weights=weights) ** 0.5
    moments = compute_log_tau_moments(build_normal_model(counts, 2, y))
    assert moments == pytest.approx((mean, sd), abs=1e-4)


def test_format_number_keeps_two_significant_digits_or_integer_part():
    values = [0, 0.0123, 0.996, 3, 9.96, 1234.5, np.nan]
    assert list(map(format_number, values)) == ["0", "0.012", "1.0", "3.0", "10", "1,234", "–"]


def test_format_median_and_range_reports_nan_as_failed_run():
    assert format_median_and_range(pd.Series([30, 10, 80])) == "30 (10–80)"
    assert format_median_and_range(pd.Series([30, np.nan])) == "30, 1 failed"
