"""The final run with nutpie: warm-up, reproducibility, interruption and memory."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pymc as pm
import pytest

import autorep
from tests.health import assert_mean
from tests.models import (
    SCHOOL_NAMES,
    SHORT_RUN_OPTIONS,
    build_poisson_groups_model,
    build_schools_model,
)


def test_sample_takes_short_trajectories_from_first_draw_in_large_field():
    options = {"chains": 2, "random_seed": 1, "quiet": True, "discard_tuned_samples": False}
    idata = autorep.sample(200, model=build_poisson_groups_model(3000), **options)
    assert idata["warmup_sample_stats"]["n_steps"].mean() < 25
    assert idata["sample_stats"]["n_steps"].mean() < 16
    assert not idata["sample_stats"]["diverging"].any()
    assert abs(idata["posterior"]["tau"].mean() - 0.5) < 0.05


@pytest.mark.parametrize("method", ["auto", "original"])
def test_sample_keeps_posterior_when_gradient_is_exactly_zero(method):
    with pm.Model() as model:
        pm.Laplace("y", pm.Laplace("x", -1, 0.1), 0.1, observed=1.0)  # flat between -1 and 1
    idata = autorep.sample(3000, model=model, method=method, random_seed=1, quiet=True)
    x = idata["posterior"]["x"]
    assert_mean(x, 0)
    assert_mean(1.0 * (abs(x) < 1), 2 / 2.1)


def test_sample_draws_depend_on_seed_but_not_on_cores_or_threads():
    def sample_theta(cores, seed=3):
        options = SHORT_RUN_OPTIONS | {"chains": 3, "cores": cores, "random_seed": seed}
        return autorep.sample(model=build_schools_model(), **options)["posterior"]["theta"].values

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(sample_theta, (1, 2, 3)))
    np.testing.assert_array_equal(results, [sample_theta(1)] * 3)
    assert not np.array_equal(results[0][0], results[0][1])
    rng = np.random.default_rng(0)
    assert not np.array_equal(sample_theta(1, rng), sample_theta(1, rng))


def test_sample_returns_completed_draws_on_sigint(send_sigint, monkeypatch):
    signal_sent = threading.Event()

    def interrupt_after_300_draws(_, chains):
        if chains[0].finished_draws > 300 and not signal_sent.is_set():
            signal_sent.set()
            send_sigint()

    monkeypatch.setattr(
        pm.progress_bar.NutpieProgressBarManager, "update", interrupt_after_300_draws
    )
    idata = autorep.sample(2_000_000, model=build_schools_model(), chains=3, cores=1, random_seed=1)
    posterior = idata["posterior"]
    assert posterior.sizes["chain"] == 1
    assert 100 < posterior.sizes["draw"] < 2_000_000
    assert posterior["theta"].sel(school=SCHOOL_NAMES[4]).mean() == pytest.approx(1.6, abs=0.3)


def test_sample_does_not_leak_python_memory():
    def measure_traced_bytes_after(call_count):
        options = SHORT_RUN_OPTIONS | {"draws": 20, "compute_convergence_checks": False}
        for _ in range(call_count):
            autorep.sample(model=build_schools_model(), **options)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_traced_bytes_after(1)
    tracemalloc.start()
    try:
        baseline_bytes = measure_traced_bytes_after(2)
        assert measure_traced_bytes_after(8) - baseline_bytes < 8 * 20_000
    finally:
        tracemalloc.stop()


@pytest.mark.long
def test_sample_does_not_leak_native_memory():
    def measure_resident_bytes_after(call_count):
        for seed in range(call_count):
            autorep.sample(model=build_schools_model(), random_seed=seed, quiet=True)
        gc.collect()
        return psutil.Process().memory_info().rss

    baseline_bytes = measure_resident_bytes_after(10)
    assert measure_resident_bytes_after(50) - baseline_bytes < 20 * 2**20
