"""Startup time, and scaling with the problem size on simulated data.

Each check runs in a new interpreter. The disk caches start empty and are shared, so later checks
load autorep's kernel from them, but compile their own model.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm

import autorep
from autorep.experiments import run
from autorep.experiments.metrics import Row
from autorep.experiments.subprocesses import ProcessDiedError, call_in_new_process
from benchmarks.efficiency import CORE_COUNT
from benchmarks.gradient import NESTED_MODELS, time_gradient
from benchmarks.models import MODELS

FEW_GROUPS_CHECK = "Poisson groups, fewer"
MANY_GROUPS_CHECK = "Poisson groups, ten times as many"


class _Check(NamedTuple):
    name: str
    method: str
    size: int | None
    timeout: float  # in seconds
    measure: Callable[[], Row]


def run_scale_checks(timeout_minutes: float, size_divisor: float) -> pd.DataFrame:
    """Return one row per check. ``timeout_minutes`` is for all checks together."""
    deadline = time.monotonic() + 60 * timeout_minutes
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, method, size, timeout, measure in _iterate_checks(size_divisor):
            cache = Path(directory, method)
            flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}".lstrip(",")
            environment = {"PYTENSOR_FLAGS": flags, "NUMBA_CACHE_DIR": str(cache / "numba")}
            row = {"check": name, "method": method, "size": size, "status": "ok", "error": ""}
            timeout = max(0.1, round(min(timeout, deadline - time.monotonic()), 1))
            try:
                with mock.patch.dict(os.environ, environment):
                    row |= call_in_new_process(measure, timeout)
            except TimeoutError as error:
                row |= {"status": "timeout", "error": str(error)}
            except ProcessDiedError as error:
                row |= {"status": "failed", "error": str(error)}
            print(f"{name}, {method}: {row['status']} {row['error']}", flush=True)
            rows.append(row | {"method": method})
    return pd.DataFrame(rows)


def _iterate_checks(size_divisor: float) -> Iterator[_Check]:
    for method, module in [("pm.sample", "pymc"), ("auto", "autorep")]:
        for name in ("radon, cold cache", "radon, warm cache"):
            yield _Check(name, method, None, 90, partial(_measure_radon, method))
        yield _Check("import", method, None, 30, partial(_time_import, module))
    yield _Check("radon, make_plan", "auto", None, 30, _time_make_plan)
    yield _Check("radon, reparameterize after that", "auto", None, 30, _time_reparameterize)
    if size_divisor == 1:
        for name in NESTED_MODELS:
            yield _Check(name, "auto", None, 60, partial(time_gradient, name))
    for name, full_size, timeout, measure in [
        ("refit after set_data, groups", 1000, 40, _measure_refit),
        ("random walk, steps", 10_000, 40, _measure_random_walk),
        ("scalar effects from a loop", 200, 60, _measure_scalar_effects),
        (FEW_GROUPS_CHECK, 10_000, 60, _measure_groups),
        (MANY_GROUPS_CHECK, 100_000, 200, _measure_groups),
        ("observations in 1,000 groups", 1_000_000, 200, _measure_observations),
    ]:
        size = max(2, round(full_size / size_divisor))
        yield _Check(name, "auto", size, timeout, partial(measure, size))


def _time_call(function: Callable[[], object]) -> Row:
    start_time = time.perf_counter()
    function()
    return {"seconds": time.perf_counter() - start_time}


def _time_import(module: str) -> Row:
    # autorep imports lazily, so `import autorep` alone would measure nothing.
    command = [sys.executable, "-c", f"from {module} import sample"]
    return _time_call(partial(subprocess.run, command, check=True))


def _time_make_plan() -> Row:
    model = MODELS["radon"].build_model("centered")
    return _time_call(partial(autorep.make_plan, model, random_seed=1))


def _time_reparameterize() -> Row:
    model = MODELS["radon"].build_model("centered")
    plan = autorep.make_plan(model, random_seed=1)
    return _time_call(partial(autorep.reparameterize, model, plan))


def _measure_radon(method: str) -> Row:
    model = MODELS["radon"].build_model("centered")
    start_time = time.perf_counter()
    if method == "auto":
        import_module("autorep.api")  # the row's own `seconds` exclude this import
    import_seconds = time.perf_counter() - start_time
    row = run(model, method, 1, cores=CORE_COUNT).row
    return row | {"seconds": import_seconds + row["seconds"]}


def _measure_fit(model: pm.Model, draws: int) -> Row:
    """Return the row of a two-chain run, with peak memory and CPU time in pilot and sampling."""
    start_cpu_time = time.process_time()
    start_time = time.perf_counter()
    row = run(model, "auto", 1, variables=["tau", "mu"], draws=draws, chains=2, cores=2).row
    parallel_seconds = row["seconds_pilot"] + row["seconds_sampling"]
    # The other stages use one core, so their wall time equals their CPU time.
    serial_seconds = time.perf_counter() - start_time - parallel_seconds
    cpu_seconds = time.process_time() - start_cpu_time - serial_seconds
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return row | {
        "cpu_per_gradient": cpu_seconds / row["gradients"],
        "cores_busy": cpu_seconds / parallel_seconds,
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30,
    }


def _build_poisson_model(group_count: int, mean_group_size: float) -> pm.Model:
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(group_count), rng.geometric(1 / mean_group_size, group_count))
    counts = rng.poisson(np.exp(rng.normal(1, 0.5, group_count))[group])
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1)
        theta = pm.Normal("theta", mu, tau, shape=group_count)
        pm.Poisson("y", pm.math.exp(theta)[group], observed=pm.Data("counts", counts))
    return model


def _measure_groups(size: int) -> Row:
    return _measure_fit(_build_poisson_model(size, 2), draws=300)


def _measure_observations(size: int) -> Row:
    return _measure_fit(_build_poisson_model(1000, max(1, size / 1000)), draws=100)


def _measure_refit(size: int) -> Row:
    model = _build_poisson_model(size, 2)
    _measure_fit(model, draws=300)
    pm.set_data({"counts": model["counts"].get_value() + 1}, model=model)
    return _measure_fit(model, draws=300)


def _measure_random_walk(size: int) -> Row:
    rng = np.random.default_rng(0)
    series = rng.normal(rng.normal(0, 0.3, size).cumsum(), 1)
    with pm.Model() as model:
        drift, tau = pm.Normal("mu", 0, 1), pm.HalfNormal("tau", 1)
        init_dist = pm.Normal.dist(0, 5)
        level = pm.GaussianRandomWalk("level", drift, tau, init_dist=init_dist, shape=size)
        pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=series)
    return _measure_fit(model, draws=100)


def _measure_scalar_effects(size: int) -> Row:
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1)
        effects = pm.math.stack([pm.Normal(f"theta_{j}", mu, tau) for j in range(size)])
        pm.Normal("y", effects, 1, observed=rng.normal(rng.normal(1, 0.5, size), 1, (3, size)))
    return _measure_fit(model, draws=100)
