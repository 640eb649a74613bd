"""Folding the data into constants keeps PyTensor's numerical stabilization."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import autorep
from tests.models import sample_posterior


def test_sample_stabilizes_saturated_sigmoid_of_data():
    with pm.Model() as model:
        score = pm.Data("score", np.array([38.0, 40, 45, 50, 1, -1]))
        weight = pm.Beta("weight", 1, 1)
        shift = pm.Normal("shift", 0, 0.3)
        components = [pm.Bernoulli.dist(logit_p=score), pm.Bernoulli.dist(logit_p=score + shift)]
        pm.Mixture("y", [weight, 1 - weight], components, observed=[0, 0, 0, 0, 1, 0])
    expected = 0.43  # from quadrature
    assert sample_posterior(model)["weight"].mean() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda score, shift: pt.log(1 + pt.exp(score)) + shift,
        lambda score, shift: pt.log(pt.exp(score) + pt.exp(shift)) + shift,
        lambda score, shift: score + pt.sqrt(pt.exp(score) * pt.exp(2 * shift - score)) - 1,
    ],
    ids=["softplus", "logaddexp", "product"],
)
def test_sample_stabilizes_overflowing_exponential_of_data(compute_mean):
    with pm.Model() as model:
        score = pm.Data("score", np.array([800.0, 900, 1000]))
        mean = pm.Deterministic("mean", compute_mean(score, pm.Normal("shift")))
        pm.Normal("y", mean, 0.01, observed=score.get_value() + 0.5)
    means = sample_posterior(model, draws=200)["mean"].mean(("chain", "draw"))
    np.testing.assert_allclose(means, score.get_value() + 0.5, atol=0.002)


def test_sample_stabilizes_graph_that_was_built_in_loop():
    values = np.append(np.random.default_rng(0).normal(0, 1, 29), 60.0)
    with pm.Model() as model:
        first = pm.Normal("first", 0, 1)
        second = pm.Normal("second", 3, 1)
        for index, value in enumerate(values):
            terms = pt.stack([-0.5 * (value - first) ** 2, -0.5 * (value - second) ** 2])
            pm.Potential(f"term_{index}", pt.log(pt.exp(terms).sum()))
    idata = autorep.sample(50, model=model, chains=1, random_seed=1, quiet=True)
    means = np.stack([idata.posterior[name][0] for name in ("first", "second")], axis=-1)
    terms = special.logsumexp(-0.5 * (values[:, None, None] - means) ** 2, axis=-1)
    expected = terms.sum(axis=0) + stats.norm.logpdf(means, [0, 3]).sum(axis=-1)
    np.testing.assert_allclose(idata.sample_stats["logp"][0], expected)
