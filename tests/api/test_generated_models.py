"""Seeded random hierarchies, and invariance to the units and the order of the data."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import autorep
from tests.identity import assert_density_identity

FAMILIES = {
    "normal": pm.Normal,
    "student": lambda name, loc, scale, shape: pm.StudentT(
        name, nu=4, mu=loc, sigma=scale, shape=shape
    ),
    "laplace": pm.Laplace,
    "cauchy": pm.Cauchy,
    "logistic": pm.Logistic,
    "gumbel": pm.Gumbel,
    "moyal": pm.Moyal,
    "skew": lambda name, loc, scale, shape: pm.SkewNormal(
        name, alpha=2, mu=loc, sigma=scale, shape=shape
    ),
}


def generate_hierarchical_model(seed):
    rng = np.random.default_rng(seed)
    unit = 10.0 ** rng.integers(-8, 9)
    width = int(rng.integers(1, 3))
    with pm.Model() as model:
        level = unit * pm.Normal("mu", shape=(1, width))
        for depth in range(rng.integers(1, 4)):
            shape = (depth + 2, width)
            name = f"level_{depth}"
            loc = level[rng.integers(depth + 1, size=depth + 2)]
            scale = pm.HalfNormal(f"tau_{depth}", unit, shape=[(), (width,)][rng.integers(2)])
            family = FAMILIES[rng.choice(list(FAMILIES))]
            form = rng.integers(4)
            if form == 0:
                level = family(name, loc, scale, shape=shape)
            elif form == 1:
                level = loc + family(name, 0, scale, shape=shape)
            elif form == 2:
                level = loc + scale * family(name, 0, 1, shape=shape)
            else:
                level = loc + pt.cumsum(family(name, 0, 1, shape=shape) * scale, axis=0)
        eta = level[rng.integers(shape[0], size=12), rng.integers(width, size=12)]
        likelihood = rng.integers(3)
        if likelihood == 0:
            pm.Normal("y", eta, pm.HalfNormal("sigma", unit), observed=unit * rng.normal(size=12))
        elif likelihood == 1:
            pm.Poisson("y", pt.softplus(eta / unit), observed=rng.poisson(2, 12))
        else:
            pm.Bernoulli("y", logit_p=eta / unit, observed=rng.integers(2, size=12))
    return model


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 40))]
)
def test_reparameterize_keeps_density_of_random_hierarchy(seed):
    model = generate_hierarchical_model(seed)
    for method in ("conditional", "partial", "threshold"):
        plan = autorep.make_plan(model, method=method, random_seed=seed, chains=2)
        assert len(plan.effects) == sum(rv.name.startswith("level") for rv in model.free_RVs)
        assert_density_identity(model, autorep.reparameterize(model, plan), point_count=1)


def measure_plan_and_efficiency(unit=1.0, shuffle=False):
    """Return the plan's summary, and the smallest ESS per gradient."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(10), np.arange(1, 11) ** 2 // 3 + 1)
    labels = np.arange(10)
    y = rng.normal(3 + rng.normal(0, 0.5, 10)[group])
    if shuffle:
        rows = rng.permutation(len(y))
        labels = rng.permutation(10)
        group = np.argsort(labels)[group[rows]]
        y = y[rows]
    with pm.Model(coords={"group": labels}) as model:
        unit = pm.Data("unit", unit)
        theta = pm.Normal(
            "theta", pm.Normal("mu", 0, 5 * unit), pm.HalfNormal("tau", unit), dims="group"
        )
        pm.Normal(
            "y", theta[group], pm.HalfNormal("sigma", 2 * unit), observed=y * unit.get_value()
        )
    idata = autorep.sample(model=model, random_seed=1, quiet=True)
    table = autorep.Plan.from_idata(idata).summary().set_index("group").sort_index()
    ess = min(float(each.min()) for each in az.ess(idata).data_vars.values())
    return table, ess / idata["autorep"].attrs["gradient_evals"]


@pytest.mark.parametrize("change", [{"unit": 1e-8}, {"unit": 1e8}, {"shuffle": True}])
def test_sample_plan_and_efficiency_are_invariant_to_units_and_order(change):
    table, efficiency = measure_plan_and_efficiency()
    changed_table, changed_efficiency = measure_plan_and_efficiency(**change)
    assert changed_table["count"].equals(table["count"])
    np.testing.assert_allclose(changed_table["centering"], table["centering"], atol=0.08)
    assert changed_efficiency == pytest.approx(efficiency, rel=0.3)
