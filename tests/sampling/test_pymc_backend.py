"""Other samplers and optimizers, through `autorep.sample` and on the reparameterized model."""

import subprocess
import sys
from typing import NamedTuple

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.compile.ops import wrap_py

import autorep
from tests.health import assert_mean
from tests.idioms import IDIOMS

SERIAL_RUN_OPTIONS = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}


class ReferenceRun(NamedTuple):
    model: pm.Model
    plan: autorep.Plan
    means: xr.Dataset


@pytest.fixture(scope="module")
def reference():
    model = IDIOMS["dims_keyword"]()
    idata = autorep.sample(5000, model=model, random_seed=1, quiet=True)
    means = idata["posterior"].to_dataset().mean(("chain", "draw"))
    return ReferenceRun(model, autorep.Plan.from_idata(idata), means)


def assert_posterior_matches(idata, means):
    assert set(idata["posterior"].data_vars) == {"mu", "tau", "theta"}
    assert idata["posterior"]["theta"].coords["group"].values.tolist() == list("abcde")
    for name in means:
        assert_mean(idata["posterior"][name], means[name])


@pytest.mark.parametrize(
    ("sampler", "method"),
    [("pymc", "conditional"), ("numpyro", "partial"), ("blackjax", "partial")],
)
def test_sample_matches_reference_with_other_nuts_sampler(reference, sampler, method):
    model, _, means = reference
    idata = autorep.sample(400, tune=300, model=model, nuts_sampler=sampler, **SERIAL_RUN_OPTIONS)
    plan = autorep.Plan.from_idata(idata)
    assert plan.method == method
    assert ("JAX" in plan.reason) == (method == "partial")
    assert "warmup_posterior" not in idata.children
    assert_posterior_matches(idata, means)


def test_sample_uses_original_method_when_model_has_no_gradient():
    black_box = wrap_py([pt.dvector], [pt.dscalar], lambda *_: [()])(lambda x: np.asarray(-x @ x))
    with pm.Model() as model:
        pm.Potential("fit", black_box(pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=2) - 1))
    with pytest.raises(ValueError, match="'conditional' cannot be used.*no gradient"):
        autorep.sample(model=model, method="conditional")
    idata = autorep.sample(100, tune=100, model=model, **SERIAL_RUN_OPTIONS)
    plan = autorep.Plan.from_idata(idata)
    assert plan.method == "original"
    assert "no gradient" in plan.reason
    assert 0.2 < idata["posterior"]["theta"].mean() < 1


def test_reparameterized_model_supports_pm_sample_find_map_and_fit(reference):
    model, plan, means = reference
    reparameterized = autorep.reparameterize(model, plan)
    assert set(model.named_vars) <= set(reparameterized.named_vars)
    idata = pm.sample(400, model=reparameterized, **SERIAL_RUN_OPTIONS)
    assert_posterior_matches(autorep.restore(idata, model), means)
    mode = pm.find_MAP(model=reparameterized, progressbar=False)
    np.testing.assert_allclose(mode["theta"], means["theta"], atol=0.2)
    approximation = pm.fit(3000, model=reparameterized, random_seed=1, progressbar=False)
    fitted = autorep.restore(approximation.sample(500, random_seed=1), model)["posterior"]
    np.testing.assert_allclose(fitted["theta"].mean(("chain", "draw")), means["theta"], atol=0.2)
    with pytest.raises(NotImplementedError):
        pm.sample_prior_predictive(model=reparameterized)


@pytest.mark.long
def test_reparameterized_model_samples_in_spawned_processes(reference):
    model, plan, means = reference
    options = SERIAL_RUN_OPTIONS | {"cores": 2, "nuts_sampler": "pymc", "mp_ctx": "spawn"}
    idata = pm.sample(400, tune=300, model=autorep.reparameterize(model, plan), **options)
    assert_posterior_matches(autorep.restore(idata, model), means)


def test_reparameterized_model_keeps_density_when_unpickled_in_new_process(reference):
    reparameterized = autorep.reparameterize(reference.model, reference.plan)
    point = {name: value + 0.3 for name, value in reparameterized.initial_point().items()}
    code = (
        "import pickle, sys; model, point = pickle.load(sys.stdin.buffer);"
        "print(model.compile_logp(mode='FAST_COMPILE')(point))"
    )
    payload = cloudpickle.dumps((reparameterized, point))
    process = subprocess.run(
        [sys.executable, "-c", code], input=payload, capture_output=True, check=True
    )
    assert float(process.stdout) == pytest.approx(
        reparameterized.compile_logp(mode="FAST_COMPILE")(point)
    )


def test_reparameterized_model_reflects_set_data_on_original_model():
    model = IDIOMS["data_containers"]()
    reparameterized = autorep.reparameterize(model, autorep.make_plan(model, method="noncentered"))
    compute_logp = reparameterized.compile_logp(reparameterized["y"], mode="FAST_COMPILE")
    pm.set_data({"y_data": np.zeros(20)}, model=model)
    assert compute_logp(reparameterized.initial_point()) == pytest.approx(-10 * np.log(2 * np.pi))
