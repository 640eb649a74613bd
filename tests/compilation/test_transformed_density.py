"""The density that nutpie samples, compared with PyMC's on seeded models at extreme scales."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import autorep
from autorep.graph.evaluation import Evaluator
from tests.identity import estimate_jacobian
from tests.models import build_poisson_groups_model
from tests.pilot_hooks import build_transformed_density

EFFECT_SIZE = 4
# Each takes a Normal control variable. Together they span 1e-30 to 1e30, zero and both signs.
MULTIPLIERS = {
    "wide": lambda control: pt.exp(control),
    "zero": lambda control: pt.sqr(pt.maximum(control, 0)),
    "power": lambda control: pt.sigmoid(control / 4) ** (1 + np.arange(EFFECT_SIZE)),
    "uneven": lambda control: pt.exp(control * np.linspace(0, 1, EFFECT_SIZE)),
    "signed": lambda control: control,
}


def multiply_triangular(steps, control):
    lower = pt.stack([pt.stack([1.0, 0.0]), pt.stack([pt.sin(control), pt.cos(control)])])
    return (lower @ steps.reshape((2, 2))).ravel()


def scan_autoregression(steps, control):
    states = pytensor.scan(
        lambda step, state, lag: lag * state + step,
        sequences=[steps],
        outputs_info=[pt.zeros(())],
        non_sequences=[pt.tanh(control)],
        return_updates=False,
    )
    return pt.specify_shape(states, EFFECT_SIZE)


MIXINGS = {
    "none": lambda steps, control: steps,
    "walk": lambda steps, control: pt.cumsum(steps),
    "triangular": multiply_triangular,
    "scan": scan_autoregression,
}


def select_multiplier(seed):
    return list(MULTIPLIERS.values())[seed % len(MULTIPLIERS)]


def generate_model(seed):
    rng = np.random.default_rng(seed)
    multiplier = select_multiplier(seed)
    mixing = list(MIXINGS.values())[seed % len(MIXINGS)]
    with pm.Model() as model:
        control = pm.Normal("control", 1, 1)
        angle = pm.Normal("angle", 0, 0.5)
        mean = pm.HalfNormal("mean") if rng.random() < 0.7 else pm.Normal("mean")
        effect = mean + mixing(multiplier(control) * pm.Normal("z", shape=EFFECT_SIZE), angle)
        score = pm.Data("score", rng.permutation([-800.0, -45, 45, 800]))
        if seed % 3 == 0:
            pm.Normal(
                "y", effect + pt.log(1 + pt.exp(score)) / 800, observed=rng.normal(size=EFFECT_SIZE)
            )
        elif seed % 3 == 1:
            components = [pm.Bernoulli.dist(logit_p=score), pm.Bernoulli.dist(logit_p=effect)]
            pm.Mixture("y", [0.5, 0.5], components, observed=rng.integers(2, size=EFFECT_SIZE))
        else:
            for index, value in enumerate([*rng.normal(size=23), 60.0]):
                terms = -0.5 * pt.stack([value - effect[index % EFFECT_SIZE], value + mean]) ** 2
                pm.Potential(f"term_{index}", pt.log(pt.exp(terms).sum()))
    return model


@pytest.mark.parametrize("method", ["conditional", "noncentered"])
@pytest.mark.parametrize(
    "seed", [*range(1, 6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 61))]
)
def test_transformed_density_matches_pymc_at_extreme_scales(seed, method):
    model = generate_model(seed)
    rng = np.random.default_rng(seed)
    compute_logp = model.compile_logp(mode="NUMBA")
    names = [variable.name for variable in model.value_vars]
    plan = autorep.make_plan(model, method=method, chains=2, random_seed=1, quiet=True)
    density = build_transformed_density(model, plan)
    parameterization = density.parameterization

    def compute_values(position):
        return np.hstack(parameterization.compute_values(density.apply_forward(position)))

    def assert_same_density(position, values):
        expected = compute_logp(dict(zip(names, [*values[:3], values[3:]], strict=True)))
        log_jacobian = np.linalg.slogdet(estimate_jacobian(compute_values, position)).logabsdet
        assert np.isfinite(expected)
        actual = density.compute_log_density(position)[0] - log_jacobian
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-2)

    for control in (-69.0, -20.0, -1.0, 0.5, 2.0, 69.0):  # exp(69) is 1e30
        scales = abs(
            Evaluator().evaluate(select_multiplier(seed)(pt.constant(control, dtype=float)))
        )
        # At a large scale the mass lies where the raw variable is correspondingly small.
        z = rng.normal(size=EFFECT_SIZE) / np.maximum(1, scales)
        values = np.hstack([control, rng.uniform(-4, 4), rng.normal(), z])
        position = density.apply_inverse(parameterization.compute_point([*values[:3], values[3:]]))
        # Sums of very unequal terms can cancel. The kernel must then report a failure, which
        # makes `auto` sample the non-centered form.
        can_cancel = seed % len(MIXINGS) > 0 and np.min(scales) < 1e-5 * np.max(scales)
        has_failed = density.compute_log_density(position)[0] == -np.inf
        if method == "conditional" and can_cancel and has_failed:
            continue
        assert_same_density(position, values)
        field_size = parameterization.field_size
        position[parameterization.hyperparameter_count :] += 0.1 * rng.normal(size=field_size)
        assert_same_density(position, compute_values(position))


def test_compute_initial_position_resets_only_small_coordinates_of_large_field():
    model = build_poisson_groups_model(600)
    density = build_transformed_density(model, autorep.make_plan(model, random_seed=1, quiet=True))
    point = density.apply_forward(np.resize([0.3, -0.2, 5.0, -2.0], 602))
    # The hyperparameter is kept, and so is 5.0, which may be in another mode.
    expected = np.r_[0.3, np.resize([-1, 5.0, -1, 1], 601)]
    np.testing.assert_allclose(density.compute_initial_position(point), expected, atol=1e-6)
