"""The result of `autorep.sample` has the groups, variables and statistics of ``pm.sample``."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp
from pytensor.compile.mode import get_mode

import autorep
from tests.health import assert_mean
from tests.models import SHORT_RUN_OPTIONS, SIX_OBSERVATIONS, build_schools_model
from tests.pilot_hooks import assert_plan_keeps_density

MINIMAL_RUN_OPTIONS = SHORT_RUN_OPTIONS | {"draws": 30, "compute_convergence_checks": False}


def compute_log_density(model, posterior):
    compute_logp = model.compile_logp()
    return [
        compute_logp(
            {"mu": mu, "tau_log__": np.log(tau), "theta": theta, "sigma_log__": np.log(sigma)}
        )
        for mu, tau, theta, sigma in zip(
            *(posterior[name].values[0] for name in ("mu", "tau", "theta", "sigma")), strict=True
        )
    ]


@pytest.mark.parametrize(
    ("options", "statistic", "sign"),
    [
        ({}, "logp", 1),
        ({"method": "partial"}, "logp", 1),
        ({"nuts_sampler": "pymc", "tune": 50, "cores": 1}, "lp", 1),
        ({"nuts_sampler": "numpyro", "tune": 50}, "lp", -1),
        ({"compile_kwargs": {"mode": get_mode("JAX")}, "tune": 50}, "logp", 1),
    ],
    ids=["conditional", "partial", "pymc", "numpyro", "JAX mode"],
)
def test_sample_reports_log_density_of_original_model(options, statistic, sign):
    model = build_schools_model()
    idata = autorep.sample(model=model, **MINIMAL_RUN_OPTIONS | options)
    expected = compute_log_density(model, idata.posterior)
    np.testing.assert_allclose(sign * idata.sample_stats[statistic][0], expected, atol=1e-6)
    assert set(idata.posterior.data_vars) == {each.name for each in model.unobserved_RVs}


@pytest.mark.parametrize(
    "options",
    [
        {"idata_kwargs": {"include_transformed": True}},
        {"nuts": {"store_divergences": True, "store_mass_matrix": True, "store_gradient": True}},
        {"discard_tuned_samples": False, "nuts": {"adaptation": "low_rank"}},
    ],
    ids=["transformed", "sparse statistics", "warm-up"],
)
def test_sample_returns_groups_variables_and_shapes_of_pm_sample(options):
    expected, actual = (
        sample(model=build_schools_model(), tune=60, **MINIMAL_RUN_OPTIONS | options)
        for sample in (pm.sample, autorep.sample)
    )
    assert set(actual.children) == {*expected.children, "autorep"}
    for name, group in expected.children.items():
        assert group.attrs["sample_dims"] == actual[name].attrs["sample_dims"]
        sizes, expected_sizes = (
            {key: dict(values.sizes) for key, values in each.data_vars.items()}
            for each in (actual[name], group)
        )
        assert sizes == expected_sizes


def test_sample_returns_coords_attrs_and_means_of_pm_sample(schools_idata):
    idata = schools_idata
    expected = pm.sample(model=build_schools_model(), chains=4, random_seed=1, quiet=True)
    assert set(idata.children) == set(expected.children) | {"autorep"}
    for group in ("posterior", "observed_data", "constant_data"):
        assert set(idata[group].data_vars) == set(expected[group].data_vars)
        assert set(idata[group].attrs) >= set(expected[group].attrs)
        for name, values in idata[group].data_vars.items():
            assert values.dims == expected[group][name].dims
            assert values.coords.equals(expected[group][name].coords)
    assert set(idata["sample_stats"].data_vars) >= {"diverging", "energy", "depth", "n_steps"}
    assert idata["posterior"]["best"].dtype == np.int64
    np.testing.assert_array_equal(
        idata["posterior"]["best"], idata["posterior"]["theta"].argmax("school")
    )
    assert_mean(expected["posterior"]["theta"], idata["posterior"]["theta"].mean(("chain", "draw")))


def test_sample_result_supports_loo_and_prediction_with_original_model(schools_idata):
    model = build_schools_model()
    idata = schools_idata.copy()
    posterior = idata["posterior"]
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    assert 4 < az.loo(idata).p < 9
    with model:
        new_school = pm.Normal("new_school", model["mu"], model["tau"])
        predictive_idata = pm.sample_posterior_predictive(
            idata, var_names=["y", new_school.name], random_seed=1, progressbar=False
        )
    predicted = predictive_idata["posterior_predictive"]
    assert_mean(predicted["y"].isel(pupil=-1), posterior["theta"].isel(school=-1).mean())
    assert_mean((predicted["new_school"] - posterior["mu"]) ** 2 / posterior["tau"] ** 2, 1.0)


@pytest.mark.filterwarnings("ignore:Duplicate dimension names")
def test_sample_supports_sparse_data_and_duplicate_dims():
    design = pytensor.sparse.as_sparse_variable(sp.csr_matrix(np.eye(6) + np.eye(6, k=2)))
    with pm.Model(coords={"k": list("abcdef")}) as model:
        theta = pm.Normal("theta", pm.Normal("mu"), pm.HalfNormal("tau"), shape=6, dims="k")
        pm.Deterministic("outer", pt.outer(theta, theta), dims=("k", "k"))
        pm.Normal(
            "y",
            pytensor.sparse.structured_dot(design, theta[:, None])[:, 0],
            observed=SIX_OBSERVATIONS,
        )
    idata = autorep.sample(model=model, **SHORT_RUN_OPTIONS | {"draws": 30})
    assert idata["posterior"]["outer"].shape == (2, 30, 6, 6)
    assert "Bulk ESS" in str(autorep.diagnose(idata, model))
    assert_plan_keeps_density(model, autorep.Plan.from_idata(idata))
