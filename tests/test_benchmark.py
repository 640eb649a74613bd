"""The benchmark's models, tables, workers and command line."""

import os
import time
from functools import partial

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

from autorep.experiments import run
from autorep.experiments.metrics import METRICS
from autorep.experiments.subprocesses import ProcessDiedError
from benchmarks import __main__ as cli
from benchmarks import tables
from benchmarks.efficiency import _measure_task, _select_timed_forms, _Task, add_ess_columns
from benchmarks.gradient import time_gradient
from benchmarks.models import MODELS
from benchmarks.workers import call_in_worker

SMALL_MODELS = [name for name in MODELS if name not in ("chem97", "insteval")]
COMPILE_KWARGS = {"mode": "FAST_COMPILE", "on_unused_input": "ignore", "point_fn": False}


def compile_flat_function(model, outputs):
    """Compile ``outputs`` as a function of the model's concatenated unconstrained values."""
    shapes = [value.shape for value in model.initial_point().values()]
    offsets = np.cumsum([int(np.prod(shape)) for shape in shapes])[:-1]
    function = model.compile_fn(outputs, inputs=model.value_vars, **COMPILE_KWARGS)
    return lambda point: function(*map(np.reshape, np.split(point, offsets), shapes, strict=True))


def compile_transform(model, centered_model):
    """Compile the transform from a flat point of ``model`` to one of ``centered_model``."""
    centered_values = []
    for variable in centered_model.free_RVs:
        value = model[variable.name]
        if (transform := centered_model.rvs_to_transforms[variable]) is not None:
            value = transform.forward(value, *variable.owner.inputs)
        centered_values.append(value)
    function = compile_flat_function(model, model.replace_rvs_by_values(centered_values))
    return lambda point: np.concatenate(function(point), axis=None)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_build_model_in_each_form_has_centered_density_times_jacobian(name):
    case = MODELS[name]
    centered_model = case.build_model("centered")
    compute_centered_logp = compile_flat_function(centered_model, centered_model.logp())
    for form in case.forms[1:]:
        model = case.build_model(form)
        assert set(case.variables) <= set(model.named_vars)
        compute_logp = compile_flat_function(model, model.logp())
        transform_point = compile_transform(model, centered_model)
        initial_point = np.concatenate(list(model.initial_point().values()), axis=None)
        point = initial_point + np.random.default_rng(0).normal(0, 0.3, initial_point.size)
        jacobian = [
            (transform_point(point + step) - transform_point(point - step)) / 2e-4
            for step in 1e-4 * np.eye(point.size)
        ]
        logp_difference = compute_logp(point) - compute_centered_logp(transform_point(point))
        assert logp_difference == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-4)


def test_build_model_with_unknown_form_raises():
    with pytest.raises(ValueError, match="cbpp has the forms centered, noncentered, not 'mixed'"):
        MODELS["cbpp"].build_model("mixed")


def test_held_out_models_are_one_third_and_exclude_classic_models():
    held_out_names = {name for name, case in MODELS.items() if case.is_held_out}
    assert 3 * len(held_out_names) == len(MODELS)
    assert held_out_names.isdisjoint(tables.CLASSIC_MODELS)


def test_case_variables_include_effects_and_exclude_raw_variables():
    assert MODELS["eight_schools"].variables == ["mu", "tau", "theta"]


def create_rows(*runs):
    """Each run is (model, method, form, is_timed), then a status or (ESS, gradients, seconds)."""
    rows = []
    for model, method, form, is_timed, *result in runs:
        row = {"model": model, "method": method, "form": form, "timed": is_timed}
        match result:
            case [status]:
                row["status"] = status
            case [ess, gradient_count, seconds]:
                row |= {"status": "ok", "method_used": method}
                row |= {"gradients": gradient_count, "seconds": seconds}
                # As in real runs, tail ESS limits autorep and bulk ESS limits a baseline.
                smaller, larger = ("tail", "bulk") if method == "auto" else ("bulk", "tail")
                row |= {f"ess_{smaller}": ess, f"ess_{larger}": 3 * ess}
        rows.append(dict.fromkeys(METRICS, np.nan) | row)
    return pd.DataFrame(rows)


ROWS = create_rows(
    ("radon", "auto", "centered", False, 3000, 10_000, 1),
    ("radon", "auto", "noncentered", False, 2000, 10_000, 1),
    ("radon", "pm.sample", "centered", False, 100, 10_000, 1),
    ("radon", "pm.sample", "noncentered", False, 500, 100_000, 1),
    ("radon", "pm.sample", "mixed", False, 250, 10_000, 1),
    ("radon", "pm.sample", "limit", False, 9000, 10_000, 1),
    ("radon", "pm.sample low-rank", "centered", False, "timeout"),
    ("radon", "auto", "centered", True, 3000, 10_000, 6),
    ("radon", "auto", "noncentered", True, 2000, 10_000, 5),
    ("radon", "pm.sample", "centered", True, 100, 10_000, 2),
    ("radon", "pm.sample", "noncentered", True, 500, 100_000, 4),
    ("epil", "auto", "centered", False, 200, 10_000, 1),
    ("epil", "pm.sample", "centered", False, 100, 10_000, 1),
    ("epil", "pm.sample", "noncentered", False, 50, 10_000, 1),
    ("nile", "auto", "centered", False, 200, 10_000, 1),
    ("nile", "auto", "noncentered", False, "failed"),
    ("nile", "pm.sample", "centered", False, 100, 10_000, 1),
    ("wheat", "auto", "centered", False, 200, 10_000, 1),
    ("wheat", "pm.sample", "centered", False, "timeout"),
)


def test_compute_ratios_compares_worse_form_with_best_baseline():
    ratios = tables.compute_ratios(ROWS)
    assert ratios.loc["radon"].tolist() == pytest.approx([8, 400 / 125, 6 / 4])
    assert ratios.loc[["nile", "wheat"]].isna().all(axis=None)


def test_format_efficiency_tables_shows_timeouts_and_failures():
    sections = tables.format_efficiency_tables(ROWS)
    assert "| all (2 of 4) | 4× | 2× (epil) |" in sections["targets"]
    assert "| radon | 300 | 200 | 10 | 5 | timeout | 25 | 900 | 8× |" in sections["per-gradient"]
    assert "| nile | 20 | failed | 10 |" in sections["per-gradient"]


def test_select_timed_forms_omits_only_forms_that_cannot_be_faster():
    timed_forms = set(_select_timed_forms(ROWS[~ROWS["timed"]], "pm.sample"))
    assert {("radon", "centered"), ("radon", "noncentered"), ("epil", "centered")} <= timed_forms
    assert ("epil", "noncentered") not in timed_forms


def test_measure_task_takes_minimum_ess_over_all_elements(monkeypatch):
    with pm.Model() as model:
        pm.Normal("x", shape=1000)
    result = run(model, "pm.sample", 1, draws=100, chains=2)
    monkeypatch.setattr("benchmarks.efficiency.run", lambda *_, **__: result)
    row = _measure_task(_Task("limit", model, ["x"]), "pm.sample", 1, {})
    assert row["ess_bulk"] == az.ess(result.idata)["x"].min()
    assert row["ess_tail"] == az.ess(result.idata, method="tail", prob=(0.05, 0.95))["x"].min()
    assert (row["seconds"], row["status"]) == (result.row["seconds"], "ok")


@pytest.fixture
def page_copy(tmp_path):
    return cli.PAGE_PATH.copy(tmp_path / "page.md")


def test_replace_sections_with_stored_rows_reproduces_documentation(page_copy):
    tables.replace_sections(page_copy, cli.format_stored_sections())
    assert page_copy.read_bytes() == cli.PAGE_PATH.read_bytes(), "run `python -m benchmarks tables`"


def test_call_in_worker_reuses_worker_until_timeout_and_raises_on_exit():
    worker_pid = call_in_worker(os.getpid, 60, reuse_worker=True)
    assert call_in_worker(os.getpid, 60, reuse_worker=False) != worker_pid
    assert call_in_worker(os.getpid, 60, reuse_worker=True) == worker_pid
    with pytest.raises(TimeoutError):
        call_in_worker(partial(time.sleep, 600), 0.1, reuse_worker=True)
    assert call_in_worker(os.getpid, 60, reuse_worker=True) != worker_pid
    with pytest.raises(ProcessDiedError, match="code 3"):
        call_in_worker(partial(os._exit, 3), 60, reuse_worker=True)


def test_time_gradient_returns_finite_time_for_both_densities():
    microseconds = time_gradient("eight_schools")
    assert list(microseconds) == ["gradient_us", "plain_gradient_us"]
    assert all(0 < value < np.inf for value in microseconds.values())


def test_save_rows_for_some_models_keeps_other_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "RESULTS_DIRECTORY", tmp_path)

    def save_and_reload(models, seed, method="auto"):
        rows = pd.DataFrame({"model": models, "method": method, "seed": seed})
        cli._save_rows("rows", rows, f"Run {seed}.\n")
        seeds = pd.read_csv(tmp_path / "rows.csv")["seed"].tolist()
        return seeds, (tmp_path / "rows.txt").read_text(encoding="utf-8")

    save_and_reload(["a", "b"], 1)
    save_and_reload(["b"], 2)
    assert save_and_reload(["b"], 3) == ([1, 3], "Run 1.\n\nExcept auto on b. Run 3.\n")
    assert save_and_reload(["a", "b"], 4) == ([4, 4], "Run 4.\n")
    assert save_and_reload(["a", "b"], 5, "vip")[0] == [4, 4, 5, 5]


def test_main_with_save_flag_writes_rows_and_updates_page(page_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "PAGE_PATH", page_copy)
    monkeypatch.setattr(cli, "RESULTS_DIRECTORY", tmp_path / "results")
    arguments = "--models eight_schools --methods pm.sample --seeds 1 --timed-seeds 0 --save"
    cli.main([*arguments.split(), "--time-limit", "300", "--store", str(tmp_path / "runs")])

    rows = pd.read_csv(tmp_path / "results" / "efficiency.csv").set_index("form")
    centered, noncentered, limit = add_ess_columns(rows)["ess_per_gradient"]
    assert 5 * centered < noncentered < limit
    assert rows.loc["centered", "divergences"] > rows.loc["noncentered", "divergences"]
    page_text = page_copy.read_text(encoding="utf-8")
    assert f"| {1000 * noncentered:.3g} |" in page_text
    assert str(tmp_path) not in page_text
