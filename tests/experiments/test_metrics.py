import arviz as az
import numpy as np
import pytest

from autorep import diagnose
from autorep.experiments.metrics import compute_metrics
from tests.diagnostics.traces import SAMPLE_SHAPE, create_trace, generate_draws

COSTS = {"seconds": 1.0, "gradients": 1000}


def test_compute_metrics_on_short_chains_has_arviz_bfmi():
    # With 10 draws, an energy variance with ddof=0 would change E-BFMI by 11%.
    energy = generate_draws(autocorrelation=0.5, seed=1, draws=10)
    idata = create_trace({"x": generate_draws(draws=10)}, energy=energy)
    assert compute_metrics(idata, COSTS, None)["bfmi"] == pytest.approx(az.bfmi(energy).min())


def test_compute_metrics_with_several_nuts_steps_takes_maximum_for_each_draw():
    diverging = np.zeros((*SAMPLE_SHAPE, 2), bool)
    diverging[0, :5, 0] = True
    diverging[0, 3:7, 1] = True
    idata = create_trace(
        {"x": generate_draws()},
        diverging=diverging,
        tree_depth=np.resize([2, 5, 3, 1], diverging.shape),
        step_size=np.resize([0.25, 0.5], diverging.shape),
    )
    row = compute_metrics(idata, COSTS, None)
    assert row["divergences"] == 7
    assert (row["tree_depth"], row["max_tree_depth"], row["step_size"]) == (4, 5, 0.5)
    chains = diagnose(idata).chains
    assert row["divergences"] == chains["divergences"].sum()
    assert row["tree_depth"] == chains["tree_depth"].mean()


@pytest.mark.parametrize(("autocorrelation", "column"), [(-0.7, "ess_tail"), (0.7, "ess_bulk")])
def test_compute_metrics_divides_smaller_of_bulk_and_tail_ess(autocorrelation, column):
    idata = create_trace({"x": generate_draws(autocorrelation=autocorrelation)})
    row = compute_metrics(idata, COSTS, None)
    assert 1.5 * row[column] < max(row["ess_bulk"], row["ess_tail"])
    assert (row["ess_per_second"], row["ess_per_gradient"]) == (row[column], row[column] / 1000)


def test_compute_metrics_on_well_mixed_elements_has_exact_minimum_ess():
    theta = generate_draws(60, autocorrelation=-0.5)
    theta[..., 0] = 1  # a constant has no ESS
    row = compute_metrics(create_trace({"theta": theta}), COSTS, None)
    elements = np.moveaxis(theta, 2, 0)[1:]
    assert row["ess_bulk"] == min(az.ess(each) for each in elements)
    assert row["ess_tail"] == min(az.ess(x, method="tail", prob=(0.05, 0.95)) for x in elements)
