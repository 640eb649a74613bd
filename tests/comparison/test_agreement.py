import arviz as az
import numpy as np
import pytest

from autorep.comparison.agreement import compute_discrepancies


def generate_posteriors(*perturbations):
    """Return a posterior of Cauchy draws for each function or None, applied to theta[123]."""
    rng = np.random.default_rng(0)
    posteriors = []
    for perturb_draws in perturbations:
        theta = rng.standard_cauchy((4, 1000, 300))
        if perturb_draws:
            theta[..., 123] = perturb_draws(theta[..., 123])
        posteriors.append(az.from_dict({"posterior": {"theta": theta}})["posterior"].to_dataset())
    return posteriors


def remove_lower_tail(draws):
    return np.where(draws < -5, -draws, draws)


def repeat_every_50th_draw(draws):
    return np.repeat(draws[:, ::50], 50, axis=1)


def test_compute_discrepancies_with_missing_tail_flags_only_that_run():
    posteriors = generate_posteriors(None, remove_lower_tail, None)
    discrepancies = compute_discrepancies(posteriors, [True] * 3)
    assert [discrepancy.is_significant for discrepancy in discrepancies] == [False, True, False]
    assert discrepancies[1].label == "theta[123]"
    assert discrepancies[1].cdf == pytest.approx(0, abs=0.03)


def test_compute_discrepancies_uses_only_converged_runs_as_reference():
    posteriors = generate_posteriors(None, remove_lower_tail)
    discrepancies = compute_discrepancies(posteriors, [True, True])
    assert [discrepancy.is_significant for discrepancy in discrepancies] == [True, True]
    converged, unconverged = compute_discrepancies(posteriors, [True, False])
    assert converged is None
    assert unconverged.is_significant
    assert compute_discrepancies(posteriors, [False, False]) == [None, None]


def test_compute_discrepancies_with_autocorrelated_run_flags_none():
    posteriors = generate_posteriors(None, repeat_every_50th_draw, None)
    discrepancies = compute_discrepancies(posteriors, [True] * 3)
    assert not any(discrepancy.is_significant for discrepancy in discrepancies)
