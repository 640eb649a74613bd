"""A small version of the paper's simulation-based calibration, with a pilot for each data set."""

import numpy as np
import pandas as pd
import pytest

from paper.calibration import (
    THINNED_DRAW_COUNT,
    compute_ecdf_band,
    compute_p_value,
    compute_ranks,
    simulate_normal,
)
from paper.studies import INJECTED_FAULTS, SHORT_RUN_OPTIONS

SIGNIFICANCE_LEVEL = 0.01 / 5  # Bonferroni correction for five test quantities


def run_calibration(dataset_count, method, **options):
    """Return a row for each data set, and the p-value of each test quantity."""
    options |= {"cores": 1, "compute_convergence_checks": False}
    rows = pd.DataFrame(
        compute_ranks(simulate_normal(seed), method, seed, **options)
        for seed in range(dataset_count)
    )
    assert rows["error"].tolist() == [""] * dataset_count
    return rows, rows.filter(like="rank_").apply(compute_p_value)


def test_compute_ranks_with_auto_method_is_uniform_and_rarely_diverges():
    rows, p_values = run_calibration(
        80, "auto", chains=SHORT_RUN_OPTIONS["chains"], draws=SHORT_RUN_OPTIONS["draws"]
    )
    assert len(p_values) == 5
    assert p_values.min() > SIGNIFICANCE_LEVEL
    assert (rows["divergences"] > 0).sum() <= 2


def test_compute_ranks_without_jacobian_is_not_uniform():
    _, p_values = run_calibration(40, **INJECTED_FAULTS["no Jacobian"])
    assert p_values["rank_tau"] < SIGNIFICANCE_LEVEL


def test_compute_p_value_on_uniform_ranks_has_nominal_rejection_rate_and_matches_band():
    samples = np.random.default_rng(1).integers(THINNED_DRAW_COUNT + 1, size=(600, 50))
    is_rejected = np.array([compute_p_value(ranks) < 0.1 for ranks in samples])
    assert is_rejected.mean() == pytest.approx(0.1, abs=0.035)

    lower, upper = compute_ecdf_band(50, 0.1)
    ecdfs = (samples[..., None] <= np.arange(THINNED_DRAW_COUNT)).mean(axis=1)
    is_outside_band = ((ecdfs < lower) | (ecdfs > upper)).any(axis=1)
    assert (is_outside_band == is_rejected).mean() > 0.98


@pytest.mark.parametrize(
    ("alpha", "beta"),
    [(1.5, 1), (0.6, 0.6), (2, 2)],
    ids=["biased", "underdispersed", "overdispersed"],
)
def test_compute_p_value_with_miscalibrated_posterior_rejects(alpha, beta):
    ranks = (THINNED_DRAW_COUNT + 1) * np.random.default_rng(0).beta(alpha, beta, 200)
    assert compute_p_value(ranks) < SIGNIFICANCE_LEVEL
