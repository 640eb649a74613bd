import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter

from autorep.diagnostics.convergence import (
    check_convergence,
    compute_worst_diagnostics,
    list_convergence_problems,
)
from tests.diagnostics.traces import SAMPLE_SHAPE, create_trace, generate_draws, shift_last_chain


def create_posterior(**variables):
    return create_trace(variables)["posterior"].to_dataset()


def scale_last_chain(draws):
    return draws * np.array([1, 1, 1, 2.5])[:, None]


def add_trend(draws):
    return draws + np.linspace(0, 1.5, draws.shape[1])


def shift_last_chain_with_heavy_tails(draws):
    return np.sinh(4 * shift_last_chain(draws))


def test_compute_worst_diagnostics_on_scalar_matches_arviz():
    x = shift_last_chain(generate_draws(autocorrelation=0.8, seed=1))
    row = compute_worst_diagnostics(create_posterior(x=x)).iloc[0]
    assert row["rhat"] == pytest.approx(az.rhat(x))
    assert row["ess_bulk"] == pytest.approx(az.ess(x))
    assert row["ess_tail"] == pytest.approx(az.ess(x, method="tail", prob=(0.05, 0.95)))


@pytest.mark.parametrize(
    "perturb_draws",
    [shift_last_chain, scale_last_chain, add_trend, shift_last_chain_with_heavy_tails],
)
def test_compute_worst_diagnostics_with_one_unconverged_element_selects_it(perturb_draws):
    theta = generate_draws(30, 20)
    theta[:, :, 17, 3] = perturb_draws(theta[:, :, 17, 3])
    table = compute_worst_diagnostics(create_posterior(theta=theta))
    assert len(table) <= 4
    assert table.nlargest(1, "rhat")["index"].item() == (17, 3)


def test_compute_worst_diagnostics_with_one_autocorrelated_element_selects_it():
    theta = generate_draws(600)
    theta[:, :, 555] = generate_draws(autocorrelation=0.9, seed=1)
    table = compute_worst_diagnostics(create_posterior(theta=theta))
    row = table.nsmallest(1, "ess_bulk").iloc[0]
    assert row["index"] == (555,)
    assert row["ess_bulk"] == pytest.approx(az.ess(theta[:, :, 555]))


def test_compute_worst_diagnostics_omits_constant_infinite_and_non_numeric_variables():
    noise = generate_draws()
    posterior = create_posterior(
        constant=np.ones((*SAMPLE_SHAPE, 3)),
        rounding_error=1 + np.finfo(float).eps * (noise > 0),
        infinite=np.where(noise > 3, np.inf, noise),
        string=np.full(SAMPLE_SHAPE, "a"),
        empty=generate_draws(0),
        boolean=noise > 0,
    )
    assert list(compute_worst_diagnostics(posterior)["variable"]) == ["boolean"]


def test_compute_worst_diagnostics_with_transposed_dims_returns_same_table():
    posterior = create_posterior(theta=generate_draws(5))
    transposed = posterior.transpose(..., "draw", "chain")
    assert compute_worst_diagnostics(transposed).equals(compute_worst_diagnostics(posterior))


def test_check_convergence_with_var_names_ignores_other_variables():
    idata = create_trace({"x": generate_draws(), "z": shift_last_chain(generate_draws(seed=1))})
    assert check_convergence(idata).status == "not converged"
    assert check_convergence(idata, ["z"]).status == "not converged"
    assert check_convergence(idata, ["x"]).status == "ok"


@pytest.mark.parametrize(("divergence_count", "status"), [(4, "ok"), (5, "diverged")])
def test_check_convergence_allows_one_divergence_per_1000_draws(divergence_count, status):
    diverging = np.zeros(SAMPLE_SHAPE, bool)
    diverging[0, :divergence_count] = True
    result = check_convergence(create_trace({"x": generate_draws()}, diverging=diverging))
    assert result.status == status
    assert list(result.symptoms) == ["divergences"]


def test_list_convergence_problems_with_many_elements_corrects_for_multiple_comparisons():
    theta = lfilter([1], [1, -0.4], generate_draws(5000, draws=300), axis=1)
    assert compute_worst_diagnostics(create_posterior(theta=theta))["rhat"].max() > 1.01
    assert list_convergence_problems(create_trace({"theta": theta})) == []


def test_list_convergence_problems_with_coords_names_element_by_label():
    theta = generate_draws(2)
    theta[:, :, 1] = shift_last_chain(generate_draws(autocorrelation=0.95, seed=1))
    diverging = np.zeros(SAMPLE_SHAPE, bool)
    diverging[2, :7] = True
    idata = create_trace(
        {"theta": theta},
        coords={"school": ["Choate", "Lowell"]},
        dims={"theta": ["school"]},
        diverging=diverging,
    )
    assert list_convergence_problems(idata) == [
        "7 of 4,000 draws diverged.",
        f"R-hat is {az.rhat(theta[..., 1]):.3f} for theta[Lowell]; it should be under 1.01.",
        f"Bulk ESS is {int(az.ess(theta[..., 1]))} for theta[Lowell]; it should be at least 400.",
    ]


def test_list_convergence_problems_without_coords_names_element_by_index():
    theta = generate_draws(3)
    theta[:, :, 2] = shift_last_chain(theta[:, :, 2])
    posterior = xr.Dataset({"theta": (("chain", "draw", "group"), theta)})
    idata = xr.DataTree.from_dict({"posterior": posterior})
    assert "for theta[2];" in list_convergence_problems(idata)[0]


def test_list_convergence_problems_with_several_nuts_steps_counts_each_draw_once():
    diverging = np.zeros((*SAMPLE_SHAPE, 2), bool)
    diverging[0, :5, 0] = True
    diverging[0, 3:7, 1] = True
    idata = create_trace({"x": generate_draws()}, diverging=diverging)
    assert list_convergence_problems(idata) == ["7 of 4,000 draws diverged."]


def test_list_convergence_problems_with_one_chain_checks_only_ess():
    assert list_convergence_problems(create_trace({"x": generate_draws(chains=1)})) == []
    x = generate_draws(autocorrelation=0.95, seed=1, chains=1)
    (message,) = list_convergence_problems(create_trace({"x": x}))
    assert message.endswith("for x; it should be at least 100.")


def test_list_convergence_problems_with_three_draws_reports_short_run():
    idata = create_trace({"x": generate_draws(chains=2, draws=3)})
    assert "fewer than 4 draws" in list_convergence_problems(idata)[0]


def test_list_convergence_problems_with_constant_draws_reports_no_variation():
    idata = create_trace({"x": np.ones((4, 100))})
    assert list_convergence_problems(idata) == ["No variable has finite draws that vary."]


def test_list_convergence_problems_with_chains_stuck_at_different_values_reports_rhat():
    idata = create_trace({"x": np.arange(4.0)[:, None] * np.ones(100)})
    assert list_convergence_problems(idata)[0].startswith("R-hat is over 100 for x")
