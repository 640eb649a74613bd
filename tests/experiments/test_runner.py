import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

from autorep.experiments import jobs, study
from tests.experiments.studies import build_schools_model

PROJECT_ROOT = Path(__file__).parents[2]
# With KILL set, the process exits during seed 1, after the record of seed 0 is written.
RESUMABLE_SCRIPT = """
import os, pathlib, time
from concurrent.futures import ThreadPoolExecutor
from autorep.experiments import study
from tests.idioms import IDIOMS

def compute_row(model, method, seed):
    print(seed, flush=True)
    if seed and "KILL" in os.environ:
        while not any(pathlib.Path("runs").glob("*.json")):
            time.sleep(0.01)
        os._exit(9)
    return {}

study({"m": IDIOMS["custom_dist_logp"]}, methods=["pm.sample"], seeds=range(3), row=compute_row,
      store="runs", executor=ThreadPoolExecutor(1), progressbar=False)
"""


def build_number(x=1):
    return x


def compute_logged_row(model, method, seed, *, log_path, failure_mode=None):
    """Log the call to ``log_path``. With a ``failure_mode``, the first call with seed 1 fails."""
    with Path(log_path).open("a") as log_file:
        print(model, seed, file=log_file)
    marker_path = Path(f"{log_path}.failed")
    if failure_mode and seed == 1 and not marker_path.exists():
        marker_path.touch()
        if failure_mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ArithmeticError("injected failure")
    return {"product": np.float64(model * seed), "ranks": np.arange(2), "pid": os.getpid()}


def read_calls(log_path):
    """Return ``"<model> <seed>"`` for each call of `compute_logged_row`."""
    return log_path.read_text().splitlines()


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def run_logged_study(log_path, store):
    """A function that calls `study` with a number as the model, so that nothing is sampled."""
    with ThreadPoolExecutor(1) as executor:
        defaults = {
            "methods": ["pm.sample"],
            "store": store,
            "executor": executor,
            "row": compute_logged_row,
            "log_path": str(log_path),
        }

        def run_study(builder=build_number, grid=None, **options):
            return study({"n": builder}, grid, **defaults | options)

        yield run_study


def test_study_returns_row_for_each_run_and_reuses_stored_runs(run_logged_study, log_path):
    table = run_logged_study(grid={"x": [2, 3]}, seeds=[1, 2])
    assert list(table)[:7] == ["model", "x", "method", "seed", "status", "error", "product"]
    assert table["product"].tolist() == [2, 4, 3, 6]
    assert table["ranks"][0] == [0, 1]
    pd.testing.assert_frame_equal(run_logged_study(grid=[{"x": 2}, {"x": 3}], seeds=[1, 2]), table)
    assert run_logged_study(grid={"x": [3, 5]}, seeds=[2])["product"].tolist() == [6, 10]
    assert read_calls(log_path) == ["2 1", "2 2", "3 1", "3 2", "5 2"]


def test_study_passes_seed_to_builder_and_method_options_to_row_function(run_logged_study):
    def record_arguments(model, method, seed, log_path, threshold):
        return {"arguments": f"{model} {method} {threshold}"}

    methods = {"low": {"method": "pm.sample", "threshold": 1}, "custom": {"threshold": 9}}
    table = run_logged_study(
        lambda seed: 10 * seed, methods=methods, seeds=[4], row=record_arguments
    )
    assert table["method"].tolist() == ["low", "custom"]
    assert table["arguments"].tolist() == ["40 pm.sample 1", "40 custom 9"]


def test_study_with_changed_data_options_or_versions_repeats_run(
    run_logged_study, log_path, tmp_path, monkeypatch
):
    data_path = tmp_path / "data"
    for value in 2, 3, 2:
        data_path.write_text(str(value))
        table = run_logged_study(lambda: int(data_path.read_text()), seeds=[5])
        assert table["product"][0] == 5 * value
    assert len(read_calls(log_path)) == 2
    run_logged_study(lambda: 2, seeds=[5], failure_mode="raise")
    monkeypatch.setattr(jobs, "get_versions", lambda is_baseline: {"pymc": "99"})
    run_logged_study(lambda: 2, seeds=[5])
    assert len(read_calls(log_path)) == 4


def test_study_with_non_string_keys_in_options_stores_run(run_logged_study, store):
    centering = {"theta": {("north", 2): 0, pd.Timestamp("2020"): 1}}
    table = run_logged_study(row=lambda *_, **__: {}, centering=centering)
    (record_path,) = store.iterdir()
    assert table["status"].tolist() == ["ok"]
    assert "('north', 2)" in record_path.read_text()


def test_study_with_other_version_on_worker_returns_lost_row(run_logged_study, store, monkeypatch):
    versions = iter([{"pymc": "6"}, {"pymc": "7"}])
    monkeypatch.setattr(jobs, "get_versions", lambda is_baseline: next(versions))
    (row,) = run_logged_study().to_dict("records")
    assert row["status"] == "lost"
    assert "worker has pymc 7" in row["error"]
    assert not any(store.iterdir())


def test_study_with_progressbar_prints_completed_and_failed_counts(run_logged_study, capsys):
    run_logged_study(seeds=[1, 2], failure_mode="raise")
    output = capsys.readouterr().out
    assert "1 not ok" in output
    assert "2/2" in output
    run_logged_study(seeds=[1, 2, 3], failure_mode="raise", progressbar=False)
    assert not capsys.readouterr().out.strip()


def test_study_with_stored_failure_repeats_it_only_on_retry(run_logged_study, log_path):
    for _ in range(2):
        table = run_logged_study(seeds=[1, 2], failure_mode="raise")
        assert table["error"].tolist() == ["ArithmeticError: injected failure", ""]
    table = run_logged_study(seeds=[1, 2], failure_mode="raise", retry=True)
    assert table["status"].tolist() == ["ok", "ok"]
    assert read_calls(log_path) == ["1 1", "1 2", "1 1"]


def test_study_with_raising_builder_returns_failed_row(run_logged_study):
    assert run_logged_study(lambda x: 1 / x, {"x": [0, 1]})["status"].tolist() == ["failed", "ok"]


@pytest.mark.parametrize(
    ("row_function", "message"),
    [
        (lambda *_, **__: 1, "must return a dict"),
        (lambda *_, **__: {"a": object()}, "not object"),
        (lambda *_, **__: {"x": 2}, "name of a setting"),
    ],
)
def test_study_with_invalid_row_records_error(row_function, message, run_logged_study):
    assert message in run_logged_study(grid={"x": [1]}, row=row_function)["error"][0]


def test_study_writes_versioned_record_and_repeats_run_if_it_is_corrupt(run_logged_study, store):
    run_logged_study(grid={"x": [2]}, seeds=[3])
    (record_path,) = store.iterdir()
    record = json.loads(record_path.read_text())
    assert record["run"] == {"model": "n", "x": 2, "method": "pm.sample", "seed": 3}
    assert record["versions"]["pymc"] == pm.__version__

    record_path.write_text(record_path.read_text()[:40])
    with pytest.warns(UserWarning, match="corrupt"):
        assert run_logged_study(grid={"x": [2]}, seeds=[3])["product"][0] == 6
    record_path.write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(ValueError, match="has format 2"):
        run_logged_study(grid={"x": [2]}, seeds=[3])


def test_study_with_default_executor_loses_only_killed_run(run_logged_study, log_path):
    table = run_logged_study(seeds=[1, 2], failure_mode="kill", executor=None)
    assert table["status"].tolist() == ["lost", "ok"]
    assert table["pid"][1] != os.getpid()
    assert run_logged_study(seeds=[1, 2], failure_mode="kill")["product"].tolist() == [1, 2]
    assert sorted(read_calls(log_path)) == ["1 1", "1 1", "1 2"]


def test_study_after_broken_process_pool_repeats_only_lost_runs(run_logged_study, log_path):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        table = run_logged_study(seeds=[0, 1, 2], failure_mode="kill", executor=executor)
    assert table["status"].tolist() == ["ok", "lost", "lost"]
    assert run_logged_study(seeds=[0, 1, 2], failure_mode="kill")["product"].tolist() == [0, 1, 2]
    assert read_calls(log_path) == ["1 0", "1 1", "1 1", "1 2"]


def test_study_after_process_exit_resumes_in_new_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(RESUMABLE_SCRIPT)
    for variables, expected_seeds in [({"KILL": "1"}, b"0\n1\n"), ({}, b"1\n2\n")]:
        environment = os.environ | {"PYTHONPATH": str(PROJECT_ROOT)} | variables
        command = [sys.executable, script]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert result.stdout == expected_seeds


def test_study_on_dask_restarts_killed_run_enforces_time_limit_and_samples(
    run_logged_study, baseline_run
):
    distributed = pytest.importorskip("distributed")
    cluster_kwargs = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "threads_per_worker": 1,
    }
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **cluster_kwargs) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        executor = client.get_executor()
        restart_table = run_logged_study(seeds=[0, 1, 2], failure_mode="kill", executor=executor)
        timeout_table = run_logged_study(
            row=lambda *_, **__: time.sleep(600), time_limit=0.1, executor=executor
        )
        sampling_table = study(
            {"s": build_schools_model},
            methods=["pm.sample"],
            seeds=[1],
            draws=300,
            executor=executor,
        )
    assert restart_table["product"].tolist() == [0, 1, 2]
    assert os.getpid() not in set(restart_table["pid"])
    assert timeout_table["status"].tolist() == ["timeout"]
    assert sampling_table["gradients"][0] == pytest.approx(baseline_run.row["gradients"], rel=0.7)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"builders": [build_schools_model]}, "functions by name"),
        ({"grid": {"error": [1]}}, "'error' has the name of a column"),
        ({"grid": {"noise": [1]}}, "builder 's' cannot take.*noise"),
        ({"grid": {"y": 3}}, r"`grid\['y'\]` must be a list"),
        ({"methods": "auto"}, "`methods` must be a list"),
        ({"methods": ["fast"]}, "Unknown method 'fast'"),
        ({"method": "centered"}, "list of `methods`, not method='centered'"),
        ({"random_seed": 1}, "list of `seeds`"),
        ({"methods": {"custom": "auto"}}, r"`methods\['custom'\]` must be a dict"),
        ({"seeds": []}, "`seeds` is empty"),
        ({"seeds": [1, 1]}, "distinct non-negative integers"),
        ({"executor": 4}, "concurrent.futures.Executor"),
    ],
)
def test_study_with_invalid_argument_raises(kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        study(**{"builders": {"s": build_schools_model}} | kwargs)
