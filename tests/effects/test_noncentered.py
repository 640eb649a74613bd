"""Manually non-centered effects, on graphs that `tests.idioms` does not cover."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

import autorep
from autorep.api.planning import detect_hierarchy
from tests.identity import assert_density_identity
from tests.models import SHORT_RUN_OPTIONS, SIX_OBSERVATIONS, sample_posterior
from tests.pilot_hooks import assert_plan_keeps_density, compute_conditional_effects

# The step function, and its coefficients of the state x and the innovation z at r=0.6 and s=2.
RECURRENCES = {
    "stationary": (lambda z, x, r, s: r * x + s * pt.sqrt(1 - r**2) * z, 0.6, 2 * 0.8),
    "reverting": (lambda z, x, r, s: x - pt.exp(-r) * x + s * z, 1 - np.exp(-0.6), 2),
    "smoothing": (lambda z, x, r, s: (1 - r) * x + r * s * z, 0.4, 0.6 * 2),
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_detect_hierarchy_extracts_coefficients_that_scan_step_computes(name):
    step, state_coefficient, innovation_coefficient = RECURRENCES[name]
    with pm.Model() as model:
        constants = [pm.Beta("r", 2, 2), pm.HalfNormal("s")]
        z = pm.Normal("z", shape=6)
        states = pytensor.scan(step, [z], [np.zeros(())], constants, return_updates=False)
        pm.Normal("y", states, observed=SIX_OBSERVATIONS)
    hierarchy = detect_hierarchy(model)
    (effect,) = hierarchy.effects.values()
    values = {"r": np.log(0.6 / 0.4), "s": np.log(2), "z": np.zeros(6)}
    evaluator = hierarchy.graph.create_evaluator(
        values[variable.name] for variable in hierarchy.graph.free_variables
    )
    innovations = evaluator.evaluate(effect.factor.apply_inverse(pt.constant(SIX_OBSERVATIONS)))
    previous_states = np.append(0, SIX_OBSERVATIONS[:-1])
    expected = (SIX_OBSERVATIONS - state_coefficient * previous_states) / innovation_coefficient
    np.testing.assert_allclose(innovations, expected)
    if name == "stationary":
        plan = autorep.make_plan(model, random_seed=1)
        assert plan.method == "conditional"
        assert_density_identity(model, autorep.reparameterize(model, plan))


@pytest.mark.parametrize(
    "build_diagonal",
    [
        lambda: pm.HalfNormal("s", shape=(2, 2))[pm.Categorical("k", [0.5, 0.5])],
        lambda: Assert()(s := pm.Normal("s", 3, 0.1, shape=2), (s > 0).all()),
    ],
    ids=["discrete index", "assertion"],
)
def test_detect_hierarchy_skips_matrix_that_cannot_be_evaluated_at_arbitrary_point(build_diagonal):
    with pm.Model() as model:
        pm.Normal(
            "y",
            (pt.diag(build_diagonal()) @ pm.Normal("z", shape=(2, 3))).ravel(),
            observed=SIX_OBSERVATIONS,
        )
    assert not detect_hierarchy(model).effects


@pytest.mark.parametrize(
    "build_deviation",
    [
        lambda tau: tau * pm.Gumbel("z", 0, 1, shape=6),
        lambda tau: tau * pm.Normal("z", 1, 1, shape=6),
        lambda tau: tau * pm.SkewNormal("z", alpha=pm.Normal("alpha", 3), shape=6),
        lambda tau: tau * (pm.Gumbel("z", 0, 1, shape=6) - np.euler_gamma),
        lambda tau: tau * (pm.Normal("z", shape=6) + 1),
        lambda tau: tau * pm.Gumbel("z", 0, 1, shape=6) - tau * np.euler_gamma,
        lambda tau: pt.cumsum(tau * pm.Normal("z", 1, 1, shape=6)),
    ],
    ids=["skewed", "shifted", "unknown skew", "minus its mean", "plus 1", "corrected", "walk"],
)
def test_sample_keeps_density_and_tracks_data_when_raw_mean_is_nonzero(build_deviation):
    with pm.Model() as model:
        theta = pm.Deterministic("theta", pm.Normal("mu") + build_deviation(pm.HalfNormal("tau")))
        pm.Normal("y", theta, 0.01, observed=SIX_OBSERVATIONS)
    idata = autorep.sample(model=model, method="conditional", **SHORT_RUN_OPTIONS)
    plan = autorep.Plan.from_idata(idata)
    assert_plan_keeps_density(model, plan)
    assert_density_identity(
        model, autorep.reparameterize(model, autorep.make_plan(model, method="partial"))
    )
    effects = compute_conditional_effects(model, plan, tau_values=(0.2, 2))
    np.testing.assert_allclose(effects, [SIX_OBSERVATIONS] * 2, atol=0.03)


@pytest.mark.parametrize("method", ["conditional", "partial"])
@pytest.mark.parametrize("diagonal", [-2.0, 0.0, 1.5])
def test_reparameterize_keeps_density_for_any_sign_of_cholesky_diagonal(method, diagonal):
    with pm.Model() as model:
        s = pm.Normal("s", diagonal - 1, 0.1, shape=2)
        matrix = pt.diag(1 + s)
        pm.Normal("y", (matrix @ pm.Normal("z", shape=(2, 3))).ravel(), observed=SIX_OBSERVATIONS)
    plan = autorep.make_plan(model, method=method, random_seed=1, quiet=True)
    assert len(plan.effects) == 1
    assert_density_identity(model, autorep.reparameterize(model, plan))


def test_detect_hierarchy_matches_multivariate_raw_variable_times_cholesky_factor():
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
        z = pm.MvStudentT("z", nu=5, scale=np.diag([1.0, 4.0]), shape=(3, 2))
        pm.Normal("y", pm.Deterministic("line", z @ chol.T).ravel(), observed=SIX_OBSERVATIONS)
    assert [effect.name for effect in detect_hierarchy(model).effects.values()] == ["line"]
    plan = autorep.make_plan(model, method="centered")
    assert_density_identity(model, autorep.reparameterize(model, plan))


def test_sample_keeps_region_where_triangular_diagonal_is_negative():
    with pm.Model() as model:
        pm.Normal("unused", shape=3)  # determines the value of `angle` that detection evaluates
        angle = pm.Normal("angle", 0, 1.5)
        z = pm.Normal("z", shape=(2, 3))
        lower = pt.stack([pt.stack([1.0, 0.0]), pt.stack([pt.sin(angle), pt.cos(angle)])])
        pm.Normal("y", lower @ z, 1, observed=[[0.1, -0.3, 0.5], [0.2, 1, -1]])
    fraction = (np.cos(sample_posterior(model, seed=8)["angle"]) < 0).mean()
    assert fraction == pytest.approx(0.30, abs=0.05)  # from quadrature
