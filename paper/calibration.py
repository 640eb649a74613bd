"""Simulation-based calibration: the rank of a prior draw among its posterior draws is uniform.

Each data set is drawn from the prior of the model that is fitted to it, and has its own pilot.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numba
import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable
from scipy.special import expit
from scipy.stats import binom

from autorep.experiments import run
from autorep.experiments.metrics import Row
from autorep.transforms import kernel
from paper.models import build_normal_model

THINNED_DRAW_COUNT = 99  # so a rank has 100 possible values
# The CDF of a uniform rank, at every value except the largest.
UNIFORM_CDF = np.arange(1, THINNED_DRAW_COUNT + 1) / (THINNED_DRAW_COUNT + 1)
# Unbalanced, so that most data sets have groups on both sides of the threshold.
GROUP_SIZES = np.array([1, 1, 2, 3, 5, 8, 20, 40])
_GROUP_INDICES = np.repeat(np.arange(len(GROUP_SIZES)), GROUP_SIZES)
_NULL_SAMPLE_COUNT = 20_000


@dataclass(frozen=True)
class Simulation:
    model: pm.Model
    true_values: dict[str, np.ndarray]


def simulate_normal(seed: int) -> Simulation:
    rng = _create_generator(seed, "Normal")
    true_values = _draw_parameters(rng, 5)
    y = rng.normal(true_values["theta"][_GROUP_INDICES], 5)
    return Simulation(build_normal_model(GROUP_SIZES, 5, y), true_values)


def simulate_poisson(seed: int) -> Simulation:
    rng = _create_generator(seed, "Poisson")
    true_values = _draw_parameters(rng, 1)
    y = rng.poisson(np.exp(true_values["theta"][_GROUP_INDICES]))
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(_add_effects(1)), observed=pm.Data("data", y))
    return Simulation(model, true_values)


def simulate_bernoulli(seed: int) -> Simulation:
    rng = _create_generator(seed, "Bernoulli")
    true_values = _draw_parameters(rng, 1.5)
    y = rng.binomial(1, expit(true_values["theta"][_GROUP_INDICES]))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=_add_effects(1.5), observed=pm.Data("data", y))
    return Simulation(model, true_values)


def simulate_lkj(seed: int) -> Simulation:
    """Simulate two correlated effects per group."""
    rng = _create_generator(seed, "LKJ")
    mu = rng.normal(size=2)
    tau = np.abs(rng.normal(size=2))
    rho = 2 * rng.beta(2, 2) - 1  # LKJ(2) in two dimensions
    factor = tau[:, None] * np.array([[1, 0], [rho, np.sqrt(1 - rho**2)]])
    theta = mu + rng.normal(size=(len(GROUP_SIZES), 2)) @ factor.T
    y = rng.normal(theta[_GROUP_INDICES], 1)
    with pm.Model() as model:
        chol, corr, sds = pm.LKJCholeskyCov(
            "chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(1), store_in_trace=False
        )
        pm.Deterministic("tau", sds)
        pm.Deterministic("rho", corr[0, 1])
        effects = pm.MvNormal("theta", pm.Normal("mu", shape=2), chol=chol, shape=theta.shape)
        pm.Normal("y", effects[_GROUP_INDICES], 1, observed=pm.Data("data", y))
    return Simulation(model, {"mu": mu, "tau": tau, "theta": theta, "rho": rho})


SIMULATORS = {
    "Normal": simulate_normal,
    "Poisson": simulate_poisson,
    "Bernoulli": simulate_bernoulli,
    "LKJ": simulate_lkj,
}


def compute_ranks(
    simulation: Simulation, method: str, seed: int, *, jacobian_weight: float = 1.0, **options: Any
) -> Row:
    """Return the metrics of `run`, and a column ``rank_<name>`` for each test quantity.

    ``jacobian_weight`` multiplies the log Jacobian of the conditional transform, to inject a fault.
    """
    with nullcontext() if jacobian_weight == 1 else _inject_jacobian_fault(jacobian_weight):
        result = run(simulation.model, method, seed, **options)
    if result.idata is None:
        return result.row
    indices = np.linspace(0, result.row["draws"] - 1, THINNED_DRAW_COUNT).astype(int)
    posterior = result.idata["posterior"]
    draws = _compute_quantities(
        {name: np.concatenate(posterior[name].values)[indices] for name in simulation.true_values}
    )
    true_values = _compute_quantities(
        {name: np.array([value]) for name, value in simulation.true_values.items()}
    )
    return result.row | {f"rank_{name}": (draws[name] < true_values[name]).sum() for name in draws}


def compute_p_value(ranks: ArrayLike) -> float:
    """Return the p-value of the simultaneous ECDF test that ``ranks`` are uniform."""
    counts = np.bincount(np.asarray(ranks, int), minlength=THINNED_DRAW_COUNT + 1)
    null_statistics = _simulate_null_statistics(len(ranks))
    extreme_count = np.count_nonzero(null_statistics <= _compute_min_tail_probability(counts))
    return (1 + extreme_count) / (1 + len(null_statistics))


def compute_ecdf_band(rank_count: int, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds that the ECDF of uniform ranks crosses with probability ``level``."""
    tail_probability = np.quantile(_simulate_null_statistics(rank_count), level)
    lower = binom.ppf(tail_probability, rank_count, UNIFORM_CDF)
    upper = binom.isf(tail_probability, rank_count, UNIFORM_CDF)
    return lower / rank_count, upper / rank_count


def _create_generator(seed: int, family: str) -> np.random.Generator:
    """Return a stream that is independent of the sampler's, which is given the same ``seed``."""
    return np.random.default_rng([seed, *family.encode()])


def _draw_parameters(rng: np.random.Generator, prior_scale: float) -> dict[str, np.ndarray]:
    mu = rng.normal(0, prior_scale)
    tau = abs(rng.normal(0, prior_scale))
    return {"mu": mu, "tau": tau, "theta": rng.normal(mu, tau, len(GROUP_SIZES))}


def _add_effects(prior_scale: float) -> TensorVariable:
    """Add the prior of `_draw_parameters`, and return the effect for each observation."""
    mu, tau = pm.Normal("mu", 0, prior_scale), pm.HalfNormal("tau", prior_scale)
    return pm.Normal("theta", mu, tau, shape=len(GROUP_SIZES))[_GROUP_INDICES]


def _compute_quantities(values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the test quantities, from ``values`` whose first axis is the draw.

    For a bivariate variable, the second component is used.
    """

    def get_last_component(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1)[:, -1]

    mu = get_last_component(values["mu"])
    tau = get_last_component(values["tau"])
    small = get_last_component(values["theta"][:, 0])  # the effect of the smallest group
    large = get_last_component(values["theta"][:, -1])
    quantities = {"mu": mu, "tau": tau, "small": small, "large": large, "z": (small - mu) / tau}
    return quantities | ({"rho": values["rho"]} if "rho" in values else {})


@contextmanager
def _inject_jacobian_fault(jacobian_weight: float) -> Iterator[None]:
    faulty_kernel = _compile_faulty_kernel(jacobian_weight)
    with (
        mock.patch.object(kernel, "compile_kernel", lambda: faulty_kernel),
        # Without the Jacobian the scale tends to 0, where the reachability check would raise.
        mock.patch("autorep.sampling.reachability._locate_boundary", lambda *_: None),
    ):
        yield


@functools.cache
def _compile_faulty_kernel(jacobian_weight: float) -> kernel.Kernel:
    """Return the kernel with its log Jacobian, and that term's gradient, multiplied by a weight."""
    original = kernel.compile_kernel()
    forward_address = original.apply_forward.address
    adjoint_address = original.apply_adjoint.address
    compile_function = numba.cfunc(numba.int64(*[numba.int64] * 5))

    @compile_function
    def apply_forward(table: int, work: int, v: int, log_jacobian: int, unused: int) -> int:
        status = kernel.call_address(forward_address, table, work, v, log_jacobian, unused)
        numba.carray(kernel.as_pointer(log_jacobian), 1, numba.float64)[0] *= jacobian_weight
        return status

    @compile_function
    def apply_adjoint(table: int, work: int, point_bar: int, jacobian_bar: int, v_bar: int) -> int:
        adjoint = numba.carray(kernel.as_pointer(jacobian_bar), 1, numba.float64)
        saved_adjoint = adjoint[0]
        adjoint[0] = jacobian_weight * saved_adjoint
        status = kernel.call_address(adjoint_address, table, work, point_bar, jacobian_bar, v_bar)
        adjoint[0] = saved_adjoint
        return status

    return original._replace(apply_forward=apply_forward, apply_adjoint=apply_adjoint)


def _compute_min_tail_probability(counts: np.ndarray) -> np.ndarray:
    """Return the test statistic: the smallest binomial tail probability of a cumulative count."""
    cumulative_counts = counts.cumsum(axis=-1)
    rank_count = cumulative_counts.max()
    support = np.arange(rank_count + 1)[:, None]
    tail_probabilities = np.minimum(
        binom.cdf(support, rank_count, UNIFORM_CDF), binom.sf(support - 1, rank_count, UNIFORM_CDF)
    )
    ranks = np.arange(THINNED_DRAW_COUNT)
    return tail_probabilities[cumulative_counts[..., :-1], ranks].min(axis=-1)


@functools.cache
def _simulate_null_statistics(rank_count: int) -> np.ndarray:
    probabilities = np.full(THINNED_DRAW_COUNT + 1, 1 / (THINNED_DRAW_COUNT + 1))
    counts = np.random.default_rng(0).multinomial(rank_count, probabilities, _NULL_SAMPLE_COUNT)
    return _compute_min_tail_probability(counts)
