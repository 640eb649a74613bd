import subprocess
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

from autorep.experiments import run
from tests.experiments.studies import build_schools_model

UNGUARDED_SCRIPT = """
import pymc as pm
from autorep.experiments import run

with pm.Model() as model:
    pm.CustomDist("x", logp=lambda value: -value**2)
print(run(model, "pm.sample", 1, time_limit=0.01).row["status"])
print(run(model, "pm.sample", 1, time_limit=600, draws=50).idata.posterior.x.shape)
"""


def test_run_with_baseline_returns_metrics_that_match_arviz(baseline_run):
    row = baseline_run.row
    idata = baseline_run.idata
    assert (row["status"], row["error"], row["draws"]) == ("ok", "", 1200)
    summary = az.summary(idata, round_to="none")
    assert row["slowest"] == summary["ess_bulk"].idxmin()
    assert row["ess_bulk"] == pytest.approx(summary["ess_bulk"].min())
    max_rhat = az.rhat(idata).to_dataset().max().to_dataarray().max()
    assert row["rhat"] == pytest.approx(float(max_rhat))
    assert row["bfmi"] == pytest.approx(float(az.bfmi(idata)["energy"].min()))
    assert row["divergences"] == idata["sample_stats"]["diverging"].sum()
    assert row["ess_per_gradient"] == min(row["ess_bulk"], row["ess_tail"]) / row["gradients"]
    assert "warmup_posterior" not in idata.children


def test_run_with_baseline_counts_warmup_gradients(monkeypatch):
    original_sample = pm.sample
    traces = []

    def sample_and_record(**kwargs):
        traces.append(original_sample(**kwargs))
        return traces[-1]

    monkeypatch.setattr(pm, "sample", sample_and_record)
    row = run(build_schools_model(), "pm.sample", 1, draws=100).row
    (idata,) = traces
    warmup_steps = idata["warmup_sample_stats"]["n_steps"]
    assert warmup_steps.shape == (4, 400)
    assert row["gradients"] == warmup_steps.sum() + idata["sample_stats"]["n_steps"].sum()


def test_run_with_low_rank_baseline_and_variables_applies_both():
    result = run(build_schools_model(), "pm.sample low-rank", 1, draws=100, variables=["theta"])
    assert "low_rank" in result.idata["sample_stats"].attrs["inference_library_settings"]
    assert result.row["slowest"] in {f"theta[{school}]" for school in "ABCD"}


def test_run_with_autorep_method_reports_costs_from_trace(baseline_run):
    result = run(build_schools_model(), "auto", 1, draws=300)
    attrs = result.idata["autorep"].attrs
    assert result.row["gradients"] == attrs["gradient_evals"]
    assert result.row["method_used"] == attrs["method"]
    assert result.row["ess_per_gradient"] > 2 * baseline_run.row["ess_per_gradient"]
    assert list(result.row) == list(baseline_run.row)
    assert not pd.Series(result.row).isna().any()


def test_run_with_sampler_error_returns_failed_row_with_same_keys(baseline_run):
    result = run(build_schools_model(), "pm.sample", 1, target_accept=2)
    assert (result.row["status"], result.idata) == ("failed", None)
    assert "target_accept" in result.row["error"]
    assert list(result.row) == list(baseline_run.row)
    assert np.isnan(result.row["ess_per_gradient"])


def test_run_with_incomplete_trace_raises_keyboard_interrupt(baseline_run, monkeypatch):
    monkeypatch.setattr(pm, "sample", lambda **_: baseline_run.idata)
    with pytest.raises(KeyboardInterrupt):
        run(build_schools_model(), "pm.sample", 1, draws=1000)


def test_run_with_variable_missing_from_trace_returns_failed_row(baseline_run, monkeypatch):
    monkeypatch.setattr(pm, "sample", lambda **_: baseline_run.idata)
    with build_schools_model() as model:
        pm.Deterministic("total", model["theta"].sum())
    row = run(model, "pm.sample", 1, draws=300, variables=["total"]).row
    assert row["status"] == "failed"
    assert row["error"] == "`variables`: the trace has no variable named 'total'."


def test_run_in_script_without_main_guard_enforces_time_limit(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["timeout", "(4, 50)"]


@pytest.mark.parametrize(
    ("method", "kwargs", "message"),
    [
        ("centred", {}, "Unknown method 'centred'.*'centered'"),
        ("auto", {"time_limit": 0}, "`time_limit` must be a positive"),
        ("auto", {"variables": ["mu"]}, "no variable named 'mu'"),
        ("auto", {"variables": ["y"]}, "no variable named 'y'"),
        ("auto", {"variables": "theta"}, "`variables` must be a list"),
        ("auto", {"random_seed": 1}, "as `seed`"),
    ],
)
def test_run_with_invalid_argument_raises(method, kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(build_schools_model(), method, 1, **kwargs)
