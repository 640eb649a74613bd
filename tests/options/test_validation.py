"""An invalid argument raises an error that names it."""

import numpy as np
import pymc as pm
import pytest

import autorep
from autorep.options import PilotConfig
from tests.idioms import IDIOMS
from tests.models import build_schools_model
from tests.pilot_hooks import forbid_pilot


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"method": "centred"}, ValueError, "'centred'.*'auto', 'conditional', 'partial'"),
        ({"measure": "rows"}, ValueError, "'rows'.*'curvature', 'counts'"),
        ({"measure": "counts"}, ValueError, "needs method='threshold'"),
        ({"threshold": 3}, ValueError, "`threshold` has no effect"),
        ({"method": "threshold", "threshold": np.nan}, ValueError, "`threshold` must be"),
        ({"tunes": 100}, TypeError, "unknown argument 'tunes'"),
        ({"draws": 0}, ValueError, "`draws` must be at least 1"),
        ({"chains": 2.5}, TypeError, "`chains` must be an integer"),
        ({"target_accept": 1.5}, ValueError, "`target_accept`"),
        ({"nuts": {"max_depth": 3}}, ValueError, "max_depth"),
        ({"nuts_sampler": "stan"}, ValueError, "'stan'.*'nutpie'"),
        ({"var_names": ["thetta"]}, ValueError, "thetta"),
        ({"initvals": {"taw": 1.0}}, ValueError, "'taw'"),
        ({"initvals": {"theta": np.zeros(3)}}, ValueError, "'theta'"),
        ({"initvals": [{}]}, ValueError, "1 entries.*4 chains"),
        ({"random_seed": "one"}, TypeError, "`random_seed`"),
        ({"step": object()}, ValueError, "`step` cannot be used"),
        ({"return_inferencedata": False}, ValueError, "`return_inferencedata`"),
        ({"init": "advi"}, ValueError, "nuts_sampler='pymc'"),
        ({"idata_kwargs": {"coords": {}}}, ValueError, "coords"),
        ({"plan": "plan.json"}, TypeError, "Plan.load"),
        ({"exclude": ["mu"]}, ValueError, r"'mu'.*\['theta'\]"),
        ({"centering": {"theta": 2}}, ValueError, "'theta' must be between 0 and 1"),
        ({"centering": {"theta": {"Eton": 1}}}, ValueError, "no group 'Eton'"),
        ({"method": "conditional", "nuts_sampler": "numpyro"}, ValueError, "JAX"),
        ({"pilot_config": {}}, TypeError, "`pilot_config` must be a PilotConfig, not dict"),
    ],
)
def test_sample_rejects_invalid_argument_before_compilation(
    arguments, error, message, forbid_compilation
):
    with pytest.raises(error, match=message):
        autorep.sample(model=build_schools_model(), **arguments)


def test_sample_and_make_plan_reject_missing_or_invalid_model():
    with pytest.raises(TypeError, match="no model"):
        autorep.sample()
    with pytest.raises(TypeError, match="`model=`"):
        autorep.sample(build_schools_model())
    with pytest.raises(TypeError, match="PyMC or Bambi model, not str"):
        autorep.make_plan("model")
    with pytest.raises(ValueError, match="no free variables"):
        autorep.sample(model=pm.Model())


def test_sample_raises_when_var_names_is_empty():
    with pytest.raises(ValueError, match="`var_names` has no name"):
        autorep.sample(model=build_schools_model(), var_names=[])


@pytest.mark.parametrize("blas_cores", ["all", 0, 1.5])
def test_sample_rejects_invalid_blas_cores_before_pilot(blas_cores, monkeypatch):
    forbid_pilot(monkeypatch)
    with pytest.raises((TypeError, ValueError), match="`blas_cores` must be"):
        autorep.sample(model=build_schools_model(), blas_cores=blas_cores)


def test_sample_rejects_nutpie_when_model_has_discrete_variable():
    with pytest.raises(ValueError, match="nuts_sampler='nutpie' cannot sample.*'active'"):
        autorep.sample(model=IDIOMS["discrete_latent"](), nuts_sampler="nutpie")


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"enabled_refinements": {"tails"}}, ValueError, "Unknown refinement 'tails'"),
        ({"round_schedule": [(20, 20, 4), (20, 0, 4)]}, ValueError, r"round_schedule\[1\].draws"),
        ({"round_schedule": [(2.5, 20, 4)]}, TypeError, r"round_schedule\[0\].tune"),
    ],
)
def test_pilot_config_rejects_invalid_field(fields, error, message):
    with pytest.raises(error, match=message):
        PilotConfig(**fields)
