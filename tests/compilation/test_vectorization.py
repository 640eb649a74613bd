"""A graph that was built in a Python loop is vectorized, and keeps its values."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import autorep
from autorep.api.planning import detect_hierarchy
from autorep.compilation import compiler, vectorization
from autorep.compilation.compiler import CompiledFunction
from autorep.compilation.vectorization import is_repetitive, vectorize_repeated_nodes
from autorep.graph.evaluation import Evaluator
from autorep.graph.traversal import traverse_postorder
from autorep.transforms.parameterization import build_parameterization
from tests.identity import ModelPair, assert_transformed_density_matches, estimate_jacobian
from tests.idioms import IDIOMS
from tests.models import SHORT_RUN_OPTIONS
from tests.pilot_hooks import build_transformed_density


@pytest.fixture
def force_vectorization(monkeypatch):
    monkeypatch.setattr(vectorization, "_MIN_NODE_COUNT", 0)
    monkeypatch.setattr(vectorization, "_MIN_REPEAT_COUNT", 0)


def build_loop_model(group_count):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        mu = pm.Normal("mu")
        tau = pm.HalfNormal("tau")
        slope = pm.Normal("slope", shape=2)
        for j in range(group_count):
            theta = pm.Normal(f"theta_{j}", mu, tau)
            x = rng.normal(size=(1 + j % 4, 2))
            observed = rng.integers(2, size=len(x))
            pm.Bernoulli(f"y_{j}", logit_p=theta + (x * slope).sum(axis=1), observed=observed)
        stacked = pt.stack([model[f"theta_{j}"] for j in range(group_count)])
        pm.Deterministic("best", stacked.argmax())
        pm.Deterministic("cumulative", stacked.cumsum())
    return model


def test_sample_compiles_small_graphs_for_model_built_in_loop(monkeypatch):
    graph_sizes = []

    def vectorize_and_record_size(*arguments):
        vectors = vectorize_repeated_nodes(*arguments)
        graph_sizes.append(len(list(traverse_postorder(vectors[1:]))) if vectors else 0)
        return vectors

    monkeypatch.setattr(compiler, "vectorize_repeated_nodes", vectorize_and_record_size)
    posterior = autorep.sample(model=build_loop_model(70), **SHORT_RUN_OPTIONS)["posterior"]
    assert len(graph_sizes) == 3
    assert all(0 < size < 400 for size in graph_sizes)
    theta = np.stack([posterior[f"theta_{j}"] for j in range(70)], axis=-1)
    np.testing.assert_array_equal(posterior["best"], theta.argmax(axis=-1))
    np.testing.assert_allclose(posterior["cumulative"], theta.cumsum(axis=-1))


def test_transformed_density_keeps_value_and_gradient_when_vectorized(force_vectorization):
    model = build_loop_model(10)
    plan = autorep.make_plan(model, random_seed=1)
    pair = ModelPair(model, autorep.reparameterize(model, plan))
    assert_transformed_density_matches(build_transformed_density(model, plan), pair)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_vectorize_repeated_nodes_keeps_values_of_every_idiom(force_vectorization):
    vectorized_count = 0
    for name, build_model in IDIOMS.items():
        hierarchy = detect_hierarchy(build_model())
        graph = hierarchy.graph
        discrete_values = {
            variable: np.zeros(variable.shape, variable.value.dtype)
            for variable in graph.free_variables
            if variable.is_discrete
        }
        parameterization = build_parameterization(hierarchy, discrete_values=discrete_values)
        inputs = [block.coordinate for block in parameterization.blocks]
        log_priors = [block.log_prior for block in parameterization.blocks]
        outputs = parameterization.substitute_coordinates(
            [*graph.likelihoods.values(), *graph.deterministics.values(), *log_priors]
        )
        point = np.random.default_rng(0).uniform(0.1, 0.5, parameterization.size)
        evaluator = parameterization.create_evaluator(point)
        if vectors := vectorize_repeated_nodes(inputs, outputs, evaluator):
            input_vector, output_vector = vectors
            expected = np.concatenate([np.ravel(evaluator.evaluate(each)) for each in outputs])
            actual = Evaluator({input_vector: point}, shapes=evaluator.shapes).evaluate(
                output_vector
            )
            np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12, err_msg=name)
            vectorized_count += 1
    assert vectorized_count > 55


def test_vectorize_repeated_nodes_returns_none_for_dynamic_shape(force_vectorization):
    x = pt.dvector()
    assert vectorize_repeated_nodes([x], [x[x > 0].sum()], Evaluator({x: np.ones(3)})) is None


def test_vectorized_parameter_check_invalidates_only_its_own_term():
    def compute_expected(x):
        k = np.arange(18)  # a larger k leaves fewer trials than successes, and then fewer than 0
        return special.logsumexp(
            stats.poisson.logpmf(k, x[0]) + stats.binom.logpmf(3, 20 - k, x[1])
        )

    x = pt.dvector()
    point = np.array([4.0, 0.3])
    terms = [
        pm.logp(pm.Poisson.dist(x[0]), k) + pm.logp(pm.Binomial.dist(20 - k, x[1]), 3)
        for k in range(25)
    ]
    outputs = [pt.logsumexp(pt.stack(terms))]
    evaluator = Evaluator({x: point})
    assert is_repetitive([x], outputs)
    assert vectorize_repeated_nodes([x], outputs, evaluator)
    function = CompiledFunction([x], outputs, evaluator, differentiate=True)
    expected = [compute_expected(point), *estimate_jacobian(compute_expected, point)]
    np.testing.assert_allclose(function(np.append(point, 1)), expected, rtol=1e-6)
    assert not np.isfinite(function(np.array([4.0, 1.3, 1]))[0])
