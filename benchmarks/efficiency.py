"""The efficiency benchmark: ESS per gradient and per second, for each model, form and method.

ESS and gradient counts do not depend on machine load, so they are measured first, with one run per
core in persistent workers. That fills the disk cache. The runs to be timed are then repeated
sequentially, each in a new process.
"""

import functools
import json
import math
import os
import pickle
import subprocess
import tempfile
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from autorep.experiments import run, study
from autorep.experiments.metrics import COST_BY_RATIO, METRICS, Row, compute_ess, compute_metrics
from benchmarks.models import MODELS
from benchmarks.workers import call_in_worker

type ModelForm = tuple[str, str]  # the name of a model, and one of its forms

MANUAL_FORMS = ("centered", "noncentered")
LIMIT_FORM = "limit"  # independent standard Normals, with the dimension of the model
VIP = "vip"
# Passed to every method, because pm.sample uses only half of the cores by default.
CORE_COUNT = min(4, os.process_cpu_count() or 1)

# `Settings.time_limit` applies to low-rank runs, which reuse the code that pm.sample compiled.
# Any other run may have to compile, so its timeout is longer by this factor.
_TIMEOUT_FACTOR = 10


@dataclass(frozen=True)
class Settings:
    """The command-line options of the same names."""

    store: Path
    seeds: int
    timed_seeds: int
    draws: int
    time_limit: float
    retry: bool
    vip: str | None  # the interpreter that has pymc-extras


@dataclass(frozen=True)
class _Task:
    name: str
    model: pm.Model
    variables: list[str]


def run_efficiency_benchmark(
    model_names: list[str], methods: list[str], settings: Settings
) -> pd.DataFrame:
    """Return one row per run. Only rows with ``timed=True`` have representative ``seconds``."""
    # Large models start first, to balance the load between the workers.
    model_names = sorted(model_names, key=lambda name: not MODELS[name].is_large)
    forms_by_method = {method: _list_model_forms(model_names, method) for method in methods}
    tables = []
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        for seed in range(1, settings.seeds + 1):
            for method in methods:
                forms = forms_by_method[method]
                table = _run_batch(forms, method, seed, executor, settings, timed=False)
                tables.append(table)
                timeouts = table[table["status"] == "timeout"]
                timed_out_forms = set(zip(timeouts["model"], timeouts["form"], strict=True))
                forms_by_method[method] = [form for form in forms if form not in timed_out_forms]
    untimed_rows = pd.concat(tables, ignore_index=True)
    with ThreadPoolExecutor(1) as executor:
        for seed in range(1, settings.timed_seeds + 1):
            for method in methods:
                forms = _select_timed_forms(untimed_rows, method)
                tables.append(_run_batch(forms, method, seed, executor, settings, timed=True))
    return pd.concat(tables, ignore_index=True).infer_objects()


def add_ess_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Return ``rows`` with ``ess`` and its ratios, which are derived on reading and not stored."""
    ess = compute_ess(rows)
    return rows.assign(ess=ess, **{name: ess / rows[cost] for name, cost in COST_BY_RATIO.items()})


def _list_model_forms(model_names: list[str], method: str) -> list[ModelForm]:
    if method == VIP:
        return [(name, "centered") for name in model_names if MODELS[name].vip_variables]
    if method == "pm.sample":
        return [(name, form) for name in model_names for form in (*MODELS[name].forms, LIMIT_FORM)]
    return [(name, form) for name in model_names for form in MANUAL_FORMS]


def _select_timed_forms(untimed_rows: pd.DataFrame, method: str) -> list[ModelForm]:
    """Return both forms for autorep, and for `pm.sample` each form that could be the faster."""
    if method in (VIP, "pm.sample low-rank"):
        return []
    rows = untimed_rows.query("method == @method and status == 'ok' and form in @MANUAL_FORMS")
    by_form = add_ess_columns(rows).groupby(["model", "form"], sort=False)
    medians = by_form[["ess", "ess_per_gradient"]].median()
    if method == "pm.sample":
        # A form with lower ESS and lower ESS per gradient is slower for any compilation time.
        medians = medians[(medians == medians.groupby("model").transform("max")).any(axis=1)]
    return list(medians.index)


def _run_batch(
    model_forms: list[ModelForm],
    method: str,
    seed: int,
    executor: Executor,
    settings: Settings,
    *,
    timed: bool,
) -> pd.DataFrame:
    columns = ["model", "form", "method", "seed", "timed", "status", "error", *METRICS]
    if not model_forms:
        return pd.DataFrame(columns=columns)
    print(f"{'Timing' if timed else 'Counting gradients of'} {method}, seed {seed}", flush=True)
    table = study(
        {"benchmark": _build_task},
        [{"name": name, "form": form} for name, form in model_forms],
        methods={method: {"method": "pm.sample" if method == VIP else method}},
        seeds=[seed],
        store=settings.store,
        executor=executor,
        row=partial(_measure_vip, settings.vip) if method == VIP else _measure_in_worker,
        retry=settings.retry,
        draws=settings.draws,
        timeout=settings.time_limit,
        timed=timed,
    )
    return table.assign(model=table["name"], timed=timed).reindex(columns=columns)


@functools.cache
def _build_task(name: str, form: str) -> _Task:
    case = MODELS[name]
    if form != LIMIT_FORM:
        return _Task(name, case.build_model(form), case.variables)
    centered = _build_task(name, "centered").model
    shapes = centered.eval_rv_shapes()
    with pm.Model() as model:
        pm.Normal("x", shape=sum(int(np.prod(shapes[v.name])) for v in centered.value_vars))
    return _Task(name, model, ["x"])


def _create_sample_kwargs(draws: int, timed: bool) -> dict[str, int]:
    return {"draws": draws, "cores": CORE_COUNT if timed else 1}


def _measure_in_worker(
    task: _Task, method: str, seed: int, *, draws: int, timeout: float, timed: bool
) -> Row:
    if method != "pm.sample low-rank":
        timeout *= _TIMEOUT_FACTOR
    function = partial(_measure_task, task, method, seed, _create_sample_kwargs(draws, timed))
    try:
        return call_in_worker(function, timeout, reuse_worker=not timed)
    except TimeoutError as error:
        return {"status": "timeout", "error": str(error)}


def _measure_task(task: _Task, method: str, seed: int, sample_kwargs: dict[str, int]) -> Row:
    result = run(task.model, method, seed, variables=task.variables, **sample_kwargs)
    if result.idata is None:
        return result.row
    return result.row | _measure_all_elements(result.idata, result.row, task)


def _measure_all_elements(idata: xr.DataTree, costs: Row, task: _Task) -> Row:
    """Return the metrics without `run`'s screening, whose error differs between the methods."""
    return compute_metrics(idata, costs, task.variables, ess_element_count=math.inf)


def _measure_vip(
    python: str, task: _Task, method: str, seed: int, *, draws: int, timeout: float, timed: bool
) -> Row:
    timeout *= _TIMEOUT_FACTOR
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "draws.pickle")
        options = json.dumps(_create_sample_kwargs(draws, timed))
        command = [python, "-m", "benchmarks.vip", task.name, str(seed), options, str(output_path)]
        try:
            process = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"status": "timeout", "error": f"no result within {timeout:g} seconds"}
        if process.returncode:
            return {"status": "failed", "error": process.stderr.strip().rpartition("\n")[2]}
        groups, costs = pickle.loads(output_path.read_bytes())
    return _measure_all_elements(az.from_dict(groups), costs, task)
