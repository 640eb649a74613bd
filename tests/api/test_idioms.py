"""Every modeling idiom samples, and keeps its density exactly under every method."""

import numpy as np
import pytensor
import pytest

import autorep
from tests.identity import assert_density_identity
from tests.idioms import IDIOMS
from tests.pilot_hooks import assert_plan_keeps_density

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
RUN_OPTIONS = {"draws": 100, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
ELEMENTWISE_METHODS = ["partial", "threshold", "centered", "noncentered", "original"]


def create_snapshot(model):
    graphs = model.basic_RVs + model.deterministics + model.potentials
    printed = pytensor.dprint(graphs, file="str", print_type=True)
    return printed, list(model.named_vars), dict(model.coords), list(model.rvs_to_initial_values)


def assert_valid_draws(model, idata):
    assert set(idata["posterior"].data_vars) == {each.name for each in model.unobserved_RVs}
    for rv in model.free_RVs:
        draws = idata["posterior"][rv.name].values
        assert np.isfinite(draws).all()
        assert draws.std() > 0


@pytest.mark.parametrize("name", IDIOMS)
def test_sample_keeps_density_and_model_of_idiom_with_auto_method(name):
    model = IDIOMS[name]()
    snapshot = create_snapshot(model)
    idata = autorep.sample(model=model, **RUN_OPTIONS)
    assert_valid_draws(model, idata)
    plan = autorep.Plan.from_idata(idata)
    assert plan.method == ("partial" if name == "discrete_latent" else "conditional")
    assert_plan_keeps_density(model, plan)
    assert create_snapshot(model) == snapshot


@pytest.mark.parametrize("name", list(IDIOMS)[::6])
def test_reparameterize_keeps_density_and_model_of_idiom_with_elementwise_methods(name):
    model = IDIOMS[name]()
    snapshot = create_snapshot(model)
    for method in ELEMENTWISE_METHODS:
        plan = autorep.make_plan(model, method=method, chains=1, random_seed=1, quiet=True)
        assert_density_identity(model, autorep.reparameterize(model, plan), point_count=1)
    assert create_snapshot(model) == snapshot


@pytest.mark.long
@pytest.mark.parametrize("name", IDIOMS)
def test_sample_keeps_density_and_model_of_idiom_with_every_method(name):
    model = IDIOMS[name]()
    snapshot = create_snapshot(model)
    for method in ("conditional", *ELEMENTWISE_METHODS):
        idata = autorep.sample(model=model, method=method, **RUN_OPTIONS)
        assert idata["autorep"].attrs["method"] == method
        assert_valid_draws(model, idata)
        reparameterized = autorep.reparameterize(model, autorep.Plan.from_idata(idata))
        assert_density_identity(model, reparameterized, point_count=1)
    assert create_snapshot(model) == snapshot
