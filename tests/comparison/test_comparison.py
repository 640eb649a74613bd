import arviz as az
import numpy as np
import pandas as pd
import pytest

import autorep.api
from autorep.comparison.comparison import compare, create_report
from autorep.diagnostics.convergence import compute_worst_diagnostics
from autorep.experiments import Run
from tests.comparison.models import COMPARE_KWARGS, build_schools_model
from tests.comparison.parsed_html import ParsedHtml


def get_row(report, method):
    return report.table.query("method == @method").iloc[0]


def copy_run(report, method, modify_posterior=None, **row_overrides):
    """Reconstruct the `Run` of ``method``, with a modified posterior or row."""
    row = get_row(report, method).drop(["rank", "note", "disagreement"]).to_dict()
    idata = report.traces[method, 0].copy()
    if modify_posterior is not None:
        idata["posterior"] = modify_posterior(idata["posterior"].to_dataset())
    return Run(row | {"status": "ok", "error": ""} | row_overrides, idata)


def shift_mu(posterior):
    return posterior.assign(mu=posterior["mu"] + 1.5)


def separate_chains_of_mu(posterior):
    return posterior.assign(mu=posterior["mu"] + 2 * (posterior["chain"] - 0.5))


def test_compare_on_funnel_flags_centered_methods_and_ranks_valid_ones(report):
    table = report.table.set_index("method")
    assert len(table) == 6
    for method in ("original", "centered"):
        assert table.loc[method, "status"] in ("diverged", "biased", "not converged")
        assert "`tau`" in table.loc[method, "note"]
    assert table["rank"].isna().equals(table["status"] != "ok")
    assert table.loc["conditional", "status"] == "ok"
    assert report.best == table.loc[table["status"] == "ok", "ess_per_gradient"].idxmax()
    assert report.verdict.startswith(f"`{report.best}` is best")
    assert "agree within Monte Carlo error" in report.verdict


def test_compare_divides_minimum_ess_by_total_gradient_count(report):
    row = get_row(report, "conditional")
    idata = report.traces["conditional", 0]
    gradient_count = idata["autorep"].attrs["gradient_evals"]
    assert gradient_count > idata["sample_stats"]["n_steps"].sum()
    assert row["ess_per_gradient"] == min(row["ess_bulk"], row["ess_tail"]) / gradient_count
    min_ess = min(float(ess.min()) for ess in az.ess(idata).data_vars.values())
    assert row["ess_bulk"] == pytest.approx(min_ess)


@pytest.mark.parametrize(
    ("variables", "status"), [(None, "not converged"), (["mu"], "not converged"), (["tau"], "ok")]
)
def test_compare_with_variables_checks_convergence_of_only_those(
    variables, status, report, monkeypatch
):
    idata = copy_run(report, "conditional", separate_chains_of_mu).idata
    monkeypatch.setattr(autorep.api, "sample", lambda **_: idata)
    result = compare(report.model, methods=["conditional"], variables=variables, **COMPARE_KWARGS)
    assert list(result.table["status"]) == [status]


def test_compare_with_bambi_model_and_baseline_returns_same_variables():
    bambi = pytest.importorskip("bambi")
    data = pd.DataFrame({"y": np.random.default_rng(0).normal(size=30), "g": list("abc") * 10})
    model = bambi.Model("y ~ (1 | g)", data)
    result = compare(model, methods=["pm.sample", "original"], **COMPARE_KWARGS | {"draws": 100})
    baseline_posterior = result.traces["pm.sample", 0]["posterior"]
    autorep_posterior = result.traces["original", 0]["posterior"]
    assert set(baseline_posterior.data_vars) == set(autorep_posterior.data_vars)
    assert (result.table["gradients"] > 0).all()
    assert "pm.sample" in ParsedHtml(result.to_html()).texts


def test_compare_with_failing_method_records_error_and_continues(report, monkeypatch):
    def sample_or_raise(method, **_):
        if method == "partial":
            raise FloatingPointError("<i>no</i> gradient")
        return report.traces[method, 0]

    monkeypatch.setattr(autorep.api, "sample", sample_or_raise)
    with report.model:
        result = compare(methods=["partial", "conditional"], seeds=[3, 4], **COMPARE_KWARGS)
    assert result.table[["method", "seed", "status"]].values.tolist() == [
        ["conditional", 3, "ok"],
        ["conditional", 4, "ok"],
        ["partial", 3, "failed"],
        ["partial", 4, "failed"],
    ]
    assert "(seed 4): FloatingPointError: <i>no</i> gradient" in ParsedHtml(result.to_html()).texts


def test_compare_with_exceeded_time_limit_records_timeout():
    result = compare(build_schools_model(), methods=["original"], time_limit=0.01, **COMPARE_KWARGS)
    assert list(result.table["status"]) == ["timeout"]
    assert result.verdict == "No method passed every check. `original` timed out."
    assert "timeout" in ParsedHtml(result.to_html()).texts
    assert "| timeout |" in result.to_markdown()


@pytest.mark.parametrize(
    ("kwargs", "error_type", "message"),
    [
        ({"methods": ["centred"]}, ValueError, "Unknown method 'centred'"),
        ({"methods": "partial"}, TypeError, "`methods` must be a list"),
        ({"methods": []}, ValueError, "one or more"),
        ({"seeds": 3}, TypeError, "`seeds` must be a list"),
        ({"seeds": [1, 1]}, ValueError, "distinct non-negative integers"),
        ({"methods": ["auto", "auto"]}, ValueError, "`methods` must be distinct"),
        ({"seeds": [0.5]}, ValueError, "distinct non-negative integers"),
        ({"random_seed": 1}, TypeError, "list of `seeds`"),
        ({"plan": None}, TypeError, "no `plan`"),
        ({"time_limit": -1}, ValueError, "time_limit"),
    ],
)
def test_compare_with_invalid_argument_raises(kwargs, error_type, message):
    with pytest.raises(error_type, match=message):
        compare(build_schools_model(), progressbar=False, **kwargs)


def test_create_report_with_efficient_biased_run_sorts_it_last(report):
    runs = [
        copy_run(report, "partial", shift_mu, ess_per_gradient=99.0),
        copy_run(report, "conditional"),
        copy_run(report, "noncentered"),
    ]
    result = create_report(report.model, runs, {})
    assert list(result.table["status"]) == ["ok", "ok", "biased"]
    assert "of the draws of `mu` are below" in get_row(result, "partial")["note"]
    assert "`partial` disagreed" in result.verdict


def test_create_report_with_one_unconverged_seed_does_not_rank_method(report):
    runs = [
        copy_run(report, "conditional", ess_per_gradient=99.0),
        copy_run(report, "conditional", separate_chains_of_mu, seed=1),
        copy_run(report, "noncentered"),
    ]
    result = create_report(report.model, runs, {})
    assert list(result.table["status"]) == ["ok", "ok", "not converged"]
    assert result.best == "noncentered"
    assert create_report(report.model, runs[:2], {}).best is None
    assert result.verdict.endswith("`conditional` (1 of 2 runs) did not converge.")
    assert "`conditional` (seed 1): R-hat is" in str(result)


def test_create_report_takes_status_from_trace_and_ignores_row(report):
    run = copy_run(report, "conditional", rhat=2.0, ess_bulk=1.0, divergences=500)
    row = create_report(report.model, [run], {}).table.iloc[0]
    assert (row["status"], row["note"]) == ("ok", "")


def test_create_report_with_many_elements_notes_multiple_comparisons_and_ranks_run(report):
    def add_large_variable(posterior):
        draws = np.random.default_rng(0).normal(size=(2, 500, 2000)).repeat(2, axis=1)
        return posterior[["mu"]].assign(large=(("chain", "draw", "group"), draws))

    run = copy_run(report, "conditional", add_large_variable)
    assert compute_worst_diagnostics(run.idata["posterior"].to_dataset())["rhat"].max() > 1.01
    row = create_report(report.model, [run], {}).table.iloc[0]
    assert (row["rank"], row["status"]) == (1, "ok")
    assert "chance" in row["note"]


def test_create_report_excludes_compile_time_from_ess_per_second(report):
    ess = {"ess_bulk": 5000, "ess_tail": 1000}
    slow_row = ess | {"ess_per_gradient": 0.2, "seconds": 4, "seconds_compile": 0}
    fast_row = ess | {"ess_per_gradient": 0.1, "seconds": 9, "seconds_compile": 7}
    runs = [
        copy_run(report, "conditional", **slow_row),
        copy_run(report, "noncentered", **fast_row),
    ]
    result = create_report(report.model, runs, {})
    assert result.table["ess_per_second"].tolist() == [250, 500]
    assert result.verdict.startswith(
        "`conditional` is best, with 200 ESS per 1,000 gradients. "
        "Excluding compilation, `noncentered` is fastest, with 500 ESS per second versus 250."
    )


def test_create_report_without_gradient_counts_ranks_by_ess_per_second(report):
    runs = [
        copy_run(report, "noncentered", ess_per_gradient=np.nan, seconds=100.0, seconds_compile=0),
        copy_run(report, "conditional", ess_per_gradient=np.nan, seconds=1.0, seconds_compile=0),
    ]
    verdict = create_report(report.model, runs, {}).verdict
    assert verdict.startswith("`conditional` is best by ESS per second;")
