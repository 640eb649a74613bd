from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

from autorep import diagnose, make_plan, sample
from tests.diagnostics.traces import SAMPLE_SHAPE, create_trace, generate_draws

SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
STANDARD_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SAMPLE_KWARGS = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False, "quiet": True}


def build_schools_model(group_count=8, create_scale=lambda: pm.HalfNormal("tau", 5)):
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), create_scale(), shape=group_count)
        pm.Normal("y", theta, STANDARD_ERRORS[:group_count], observed=SCHOOL_EFFECTS[:group_count])
    return model


def generate_hierarchical_draws(tau, group_count=8):
    mu = generate_draws(seed=1)
    theta = mu[..., None] + tau[..., None] * generate_draws(group_count, seed=2)
    return {"mu": mu, "tau": tau, "theta": theta}


def attach_plan(idata, model, centering=None, **plan_fields):
    """Make ``idata`` look like a result of `autorep.sample`, without running a pilot."""
    plan = make_plan(model, method="centered", centering=centering, quiet=True)
    idata["autorep"] = xr.DataTree(replace(plan, **plan_fields).to_dataset())
    return idata


def list_causes(idata, model=None):
    return [(cause.kind, cause.variable) for cause in diagnose(idata, model).causes]


@pytest.mark.parametrize("sampler", ["nutpie", "pymc", "numpyro"])
def test_diagnose_on_centered_model_reports_funnel_and_chain_statistics(sampler):
    model = build_schools_model()
    idata = pm.sample(1000, tune=400, model=model, nuts_sampler=sampler, **SAMPLE_KWARGS)
    for model_argument in (None, model):
        diagnosis = diagnose(idata, model_argument)
        (cause,) = diagnosis.causes
        assert cause.evidence == (
            "Divergences concentrate at small `tau`, which sets the scale of `theta`: a funnel."
        )
        assert "autorep.sample()" in cause.advice
    sample_stats = idata["sample_stats"]
    tree_depth = sample_stats["depth" if sampler == "nutpie" else "tree_depth"]
    chains = diagnosis.chains
    np.testing.assert_allclose(chains["divergences"], sample_stats["diverging"].sum("draw"))
    np.testing.assert_allclose(chains["e_bfmi"], az.bfmi(idata)["energy"])
    np.testing.assert_allclose(chains["step_size"], sample_stats["step_size"].mean("draw"))
    np.testing.assert_allclose(chains["leapfrog_steps"], sample_stats["n_steps"].mean("draw"))
    np.testing.assert_allclose(chains["tree_depth"], tree_depth.mean("draw"))
    assert list(chains["at_max_depth"]) == [0, 0]
    assert diagnosis.variables.loc["tau", "rhat"] == pytest.approx(az.rhat(idata)["tau"].item())


def test_diagnose_on_centered_autorep_run_advises_conditional_method():
    model = build_schools_model()
    idata = sample(model=model, method="centered", **SAMPLE_KWARGS)
    (cause,) = diagnose(idata, model).causes
    assert cause.advice.startswith('This run used method="centered"; try method="conditional".')


def test_diagnose_on_healthy_trace_prints_one_line():
    x = generate_draws()
    energy = generate_draws(seed=1)
    idata = create_trace({"x": x}, diverging=np.zeros(SAMPLE_SHAPE, bool), energy=energy)
    diagnosis = diagnose(idata)
    ess_tail = az.ess(x, method="tail", prob=(0.05, 0.95))
    assert diagnosis.healthy
    assert str(diagnosis) == (
        f"No problems found: no divergences, R-hat {az.rhat(x):.3f}, bulk ESS {int(az.ess(x)):,}, "
        f"tail ESS {int(ess_tail):,}, E-BFMI {az.bfmi(energy).min():.2f}."
    )


@pytest.mark.parametrize(("tail", "sign"), [("small", -1), ("large", 1)])
def test_diagnose_with_divergences_in_one_tail_of_scale_prints_that_tail(tail, sign):
    log_tau = 0.5 * generate_draws()
    posterior = generate_hierarchical_draws(np.exp(log_tau))
    text = str(diagnose(create_trace(posterior, diverging=sign * log_tau > 1.2)))
    assert f"Divergences concentrate at {tail} `tau`" in text
    headings = [line for line in text.splitlines() if not line.startswith(" ")]
    assert headings == ["Problems", "Cause", "Advice", "Statistics"]


def test_diagnose_with_scale_on_log_axis_reports_funnel():
    log_variance = 3 * generate_draws()
    posterior = {"v": log_variance, "x": np.exp(log_variance / 2) * generate_draws(seed=1)}
    assert list_causes(create_trace(posterior, diverging=log_variance < -7)) == [("funnel", "v")]


def test_diagnose_with_divergences_independent_of_scale_reports_no_funnel():
    slope = generate_draws(seed=4)
    posterior = generate_hierarchical_draws(np.exp(0.5 * generate_draws())) | {"slope": slope}
    random_mask = np.random.default_rng(3).random(SAMPLE_SHAPE) < 0.005
    for model in (None, build_schools_model()):
        idata = create_trace(posterior, diverging=slope > 2.5)
        assert list_causes(idata, model) == [("boundary", "slope")]
        idata = create_trace(posterior, diverging=random_mask)
        assert list_causes(idata, model) == [("step_size", None)]


def test_diagnose_without_divergences_detects_funnel_from_energy_or_ess():
    log_tau = 0.5 * generate_draws(autocorrelation=0.98)
    posterior = generate_hierarchical_draws(np.exp(log_tau))
    diagnosis = diagnose(create_trace(posterior, energy=20 * log_tau + generate_draws(seed=5)))
    assert "e_bfmi" in diagnosis.symptoms
    assert diagnosis.causes[0].evidence.startswith("The energy is correlated with `tau`")
    (cause,) = diagnose(create_trace(posterior)).causes
    assert cause.evidence.startswith("The chains mix slowly in `tau`")


def test_diagnose_with_separated_stationary_chains_reports_modes():
    x = 0.1 * generate_draws() + np.array([3, 3, -3, 3])[:, None]
    (cause,) = diagnose(create_trace({"x": x})).causes
    assert (cause.kind, cause.variable) == ("modes", "x")
    assert "near -3.01 in chain 2" in cause.evidence
    assert cause.advice.startswith("Neither a reparameterization nor more draws will fix this")


def test_diagnose_with_separated_random_walks_reports_slow_mixing():
    x = generate_draws().cumsum(axis=1) + 200 * np.arange(4)[:, None]
    assert list_causes(create_trace({"x": x})) == [("slow", "x")]


def test_diagnose_with_heavy_tailed_scale_reports_unbounded_only_for_few_groups():
    tau = np.abs(generate_draws(seed=6) / generate_draws(seed=7))
    idata = create_trace(generate_hierarchical_draws(tau, group_count=3), diverging=tau > 50)
    assert list_causes(idata) == [("unbounded", "tau")]
    assert "With 3 groups in `theta`" in diagnose(idata, build_schools_model(3)).causes[0].evidence
    idata = create_trace(generate_hierarchical_draws(tau, group_count=50), diverging=tau > 50)
    assert list_causes(idata) == [("funnel", "tau")]


@pytest.mark.parametrize(
    ("group_count", "create_scale", "is_unbounded"),
    [
        (4, lambda: pm.HalfFlat("tau"), True),
        (5, lambda: pm.HalfFlat("tau"), False),
        (2, lambda: pm.HalfCauchy("tau", 25), True),
        (3, lambda: pm.HalfCauchy("tau", 25), False),
        (2, lambda: pm.HalfNormal("tau", 25), False),
    ],
)
def test_diagnose_without_tail_draws_infers_unbounded_scale_from_prior(
    group_count, create_scale, is_unbounded
):
    tau = np.exp(0.5 * generate_draws())
    idata = create_trace(generate_hierarchical_draws(tau, group_count), diverging=tau > 3)
    expected = [("unbounded", "tau")] * is_unbounded + [("funnel", "tau")]
    assert list_causes(idata, build_schools_model(group_count, create_scale)) == expected


def test_diagnose_with_correlated_variables_reports_ridge_and_ignores_monotonic_copy():
    a = generate_draws(autocorrelation=0.98)
    posterior = {"a": a, "copy": np.exp(a), "b": -a + 0.2 * generate_draws(seed=1)}
    (cause,) = diagnose(create_trace(posterior)).causes
    assert cause.evidence == "`a` mixes slowly and is highly correlated with `b`: a ridge."


def test_diagnose_with_intercept_and_many_effects_reports_ridge_with_their_mean():
    intercept = generate_draws(autocorrelation=0.98)
    effects = generate_draws(50, seed=1) - 0.6 * intercept[..., None]
    (cause,) = diagnose(create_trace({"a": intercept, "b": effects})).causes
    assert cause.evidence.endswith("correlated with the mean of `b`: a ridge.")
    assert cause.advice.startswith("Try `autorep.sample()`")


def test_diagnose_with_boundary_and_ridge_reports_both():
    a = generate_draws(autocorrelation=0.98)
    c = generate_draws(seed=2)
    idata = create_trace({"a": a, "b": a + 0.2 * generate_draws(seed=1), "c": c}, diverging=c > 2.5)
    assert [kind for kind, _ in list_causes(idata)] == ["boundary", "ridge"]


@pytest.mark.parametrize(
    ("plan_fields", "expected_start"),
    [
        (None, "Try `autorep.sample()` instead of `pm.sample()`"),
        ({}, 'This run used method="centered"; try method="conditional".'),
        ({"requested": "auto", "reason": "faster"}, 'autorep used method="centered" (faster). Inc'),
        ({"method": "conditional"}, "Increase `draws`"),
    ],
)
def test_diagnose_on_slow_chains_recommends_transform_unless_tried(plan_fields, expected_start):
    idata = create_trace({"x": generate_draws(autocorrelation=0.98)})
    if plan_fields is not None:
        attach_plan(idata, build_schools_model(), **plan_fields)
    (cause,) = diagnose(idata).causes
    assert cause.kind == "slow"
    assert cause.advice.startswith(expected_start)


@pytest.mark.parametrize(("step_count", "note_count"), [(7, 0), (255, 1)])
def test_diagnose_on_converged_run_recommends_autorep_only_if_costly(step_count, note_count):
    idata = create_trace({"x": generate_draws()}, n_steps=np.full(SAMPLE_SHAPE, step_count))
    diagnosis = diagnose(idata)
    assert diagnosis.healthy
    assert str(diagnosis).count("Try `autorep.sample()`") == note_count
    assert diagnose(attach_plan(idata, build_schools_model())).notes == []


def test_diagnose_with_many_elements_states_relaxed_limits():
    theta = generate_draws(2000, autocorrelation=0.45, draws=300)
    diagnosis = diagnose(create_trace({"theta": theta}))
    assert diagnosis.healthy
    rhat_note, ess_note, *_ = diagnosis.notes
    assert rhat_note.startswith(f"R-hat is {diagnosis.variables['rhat'].max():.3f} for theta[")
    assert "among 2,000 elements: their limit is raised from 1.01 to 1.0" in rhat_note
    assert "their limit is lowered from 400 to " in ess_note
    assert "raised from 1.01" in " ".join(str(diagnosis).split())


def build_mixture_model():
    with pm.Model() as model:
        means = pm.Normal("means", [-1, 1], 0.2)
        sds = pm.LogNormal("sds", -2, 0.6, shape=2)
        pm.NormalMixture("slope", w=[0.5, 0.5], mu=means, sigma=sds, shape=40)
    return model


def generate_mixture_draws():
    means = [-1, 1] + 0.2 * generate_draws(2, seed=1)
    sds = np.exp(-2 + 0.6 * generate_draws(2, seed=2))
    component = np.arange(40) % 2
    slope = means[..., component] + sds[..., component] * generate_draws(40, seed=3)
    return {"means": means, "sds": sds, "slope": slope}


def test_diagnose_with_divergences_at_mixture_location_reports_no_funnel():
    posterior = generate_mixture_draws()
    idata = create_trace(posterior, diverging=posterior["means"][..., 1] < 0.6)
    for model in (None, build_mixture_model()):
        assert list_causes(idata, model) == [("boundary", "means")]


def test_diagnose_with_divergences_at_mixture_scale_says_it_is_left_as_written():
    posterior = generate_mixture_draws()
    idata = create_trace(posterior, diverging=posterior["sds"][..., 0] < 0.04)
    model = build_mixture_model()
    (cause,) = diagnose(idata, model).causes
    assert (cause.kind, cause.variable) == ("funnel", "sds")
    assert cause.advice.startswith("autorep would leave `slope` as written.")
    (cause,) = diagnose(attach_plan(idata, model, method="conditional"), model).causes
    assert cause.advice.startswith("`slope` was left as written, since autorep has no rule")


def test_diagnose_with_divergences_at_mean_of_beta_effect_reports_no_funnel():
    with pm.Model() as model:
        mean = pm.Beta("mean", 100, 100)
        pm.Beta("rate", 20 * mean, 20 * (1 - mean), shape=8)
    rng = np.random.default_rng(0)
    mean = rng.beta(100, 100, (*SAMPLE_SHAPE, 1))
    rate = rng.beta(20 * mean, 20 * (1 - mean), (*SAMPLE_SHAPE, 8))
    idata = create_trace({"mean": mean[..., 0], "rate": rate}, diverging=mean[..., 0] < 0.43)
    assert list_causes(idata, model) == [("boundary", "mean")]


@pytest.mark.parametrize(
    ("plan_fields", "expected_start"),
    [
        ({}, "The conditional transform removed only part"),
        ({"effects": ()}, "autorep detected no effect in `theta`."),
        ({"centering": {"theta": 1}}, "Remove the `centering` override of `theta`"),
    ],
)
def test_diagnose_on_funnel_blames_transform_only_if_applied(plan_fields, expected_start):
    tau = np.exp(0.5 * generate_draws())
    idata = create_trace(generate_hierarchical_draws(tau), diverging=tau < 0.3)
    attach_plan(idata, build_schools_model(), method="conditional", **plan_fields)
    (cause,) = diagnose(idata).causes
    assert cause.advice.startswith(expected_start)


def test_diagnose_on_short_run_advises_only_more_draws():
    posterior = generate_hierarchical_draws(np.exp(0.5 * generate_draws()))
    idata = create_trace({name: draws[:, :50] for name, draws in posterior.items()})
    assert [cause.advice for cause in diagnose(idata).causes] == ["Increase `draws`."]


def test_diagnose_with_constant_chain_reports_stuck_chain():
    x = generate_draws()
    x[1] = 5.0
    (cause,) = diagnose(create_trace({"x": x})).causes
    assert cause.evidence == "All draws are identical in chain 1."
    assert list_causes(create_trace({"x": np.ones(SAMPLE_SHAPE)})) == [("stuck", None)]


@pytest.mark.parametrize("flag_name", ["maxdepth_reached", "reached_max_treedepth", None])
def test_diagnose_with_any_samplers_statistics_reports_maximum_tree_depth(flag_name):
    is_at_max_depth = np.broadcast_to(np.arange(1000) < 300, SAMPLE_SHAPE)
    if flag_name:
        sample_stats = {flag_name: is_at_max_depth}
    else:  # BlackJAX records neither its maximum tree depth nor its step size.
        sample_stats = {
            "tree_depth": np.where(is_at_max_depth, 10, 9),
            "n_steps": np.where(is_at_max_depth, 1023, 511),
        }
    diagnosis = diagnose(create_trace({"x": generate_draws()}, **sample_stats))
    assert diagnosis.symptoms == {"tree_depth": "30% of the draws reached the maximum tree depth."}
    assert diagnosis.causes[0].kind == "depth"


def test_diagnose_with_one_chain_and_no_sample_stats_omits_unavailable_statistics():
    text = str(diagnose(create_trace({"x": generate_draws(chains=1)})))
    assert "no R-hat from one chain" in text
    assert "divergences" not in text


def test_diagnose_with_three_draws_is_not_healthy():
    assert not diagnose(create_trace({"x": generate_draws()[:2, :3]})).healthy


def test_diagnose_without_chain_coords_labels_chains_by_index():
    x = generate_draws()
    x[1] = 5.0
    posterior = xr.Dataset({"x": (("chain", "draw"), x)})
    diagnosis = diagnose(xr.DataTree.from_dict({"posterior": posterior}))
    assert list(diagnosis.chains.index) == [0, 1, 2, 3]
    assert [cause.evidence for cause in diagnosis.causes] == ["All draws are identical in chain 1."]


def test_diagnose_with_invalid_argument_raises():
    idata = create_trace({"x": generate_draws()})
    with pytest.raises(TypeError, match="`idata` must be a DataTree, not Model"):
        diagnose(build_schools_model())
    with pytest.raises(ValueError, match="no posterior group. Its groups are: prior"):
        diagnose(xr.DataTree.from_dict({"prior": idata["posterior"].to_dataset()}))
    with pytest.raises(ValueError, match="no draws"):
        diagnose(idata.isel(draw=slice(0)))
    with pytest.raises(TypeError, match="must be a PyMC or Bambi model"):
        diagnose(idata, "schools")
    with pytest.raises(ValueError, match="has none of the variables of `model`"):
        diagnose(idata, build_schools_model())
