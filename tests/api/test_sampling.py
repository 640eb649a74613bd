"""`autorep.sample` accepts the models and arguments that ``pm.sample`` accepts."""

import logging

import numpy as np
import pytest
from pymc.model.transform.optimization import freeze_model

import autorep
from tests.models import SHORT_RUN_OPTIONS, build_schools_model


def test_sample_accepts_frozen_model():
    options = SHORT_RUN_OPTIONS | {"draws": 30, "compute_convergence_checks": False}
    idata = autorep.sample(model=freeze_model(build_schools_model()), **options)
    assert idata.posterior["theta"].std() > 0
    with freeze_model(build_schools_model()):
        assert autorep.make_plan(random_seed=1, quiet=True).method == "conditional"


def test_sample_applies_arguments_of_pm_sample():
    idata = autorep.sample(
        model=build_schools_model(),
        tune=37,
        var_names=["mu", "tau", "theta", "sigma"],
        discard_tuned_samples=False,
        nuts={"max_treedepth": 2},
        target_accept=0.95,
        initvals=[{"tau": 0.1}, {"mu": 3.0}],
        idata_kwargs={"include_transformed": True},
        **SHORT_RUN_OPTIONS,
    )
    posterior = idata["posterior"]
    assert set(posterior.data_vars) == {"mu", "tau", "theta", "sigma"}
    unconstrained = idata["unconstrained_posterior"]
    np.testing.assert_allclose(np.exp(unconstrained["tau_log__"]), posterior["tau"])
    assert dict(idata["warmup_posterior"]["theta"].sizes) == {"chain": 2, "draw": 37, "school": 6}
    assert idata["sample_stats"]["depth"].max() == 2
    assert idata["sample_stats"]["mean_tree_accept"].mean() > 0.9


def test_sample_accepts_find_map_initvals_and_log_likelihood_with_var_names():
    initvals = {"mu": 1.0, "tau_log__": 0.0, "best": 3}
    options = {"var_names": ["best"], "idata_kwargs": {"log_likelihood": True}}
    idata = autorep.sample(
        model=build_schools_model(), initvals=initvals, **options, **SHORT_RUN_OPTIONS
    )
    assert list(idata["posterior"].data_vars) == ["best"]
    assert idata["log_likelihood"]["y"].shape == (2, 200, 106)


def test_sample_rejects_include_transformed_with_pymc_sampler():
    with pytest.raises(ValueError, match="`include_transformed` needs the default sampler"):
        autorep.sample(
            model=build_schools_model(),
            nuts_sampler="pymc",
            idata_kwargs={"include_transformed": True},
        )


def test_sample_logs_warning_when_ess_is_low(caplog):
    with caplog.at_level(logging.WARNING, "autorep"):
        autorep.sample(model=build_schools_model(), **SHORT_RUN_OPTIONS | {"draws": 15})
    assert "Bulk ESS is" in caplog.text
