"""Reading a store with `load_results`."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

from autorep.experiments import load_results
from autorep.experiments.metrics import METRICS
from tests.experiments.studies import run_study

# Written by two calls of `study` at commit c1f8607. Do not regenerate.
STORE_V1 = Path(__file__).parents[1] / "data" / "store_v1"
STANDARD_COLUMNS = ["model", "method", "seed", "status", "error"]

pytestmark = pytest.mark.filterwarnings("error:Skipped")


def build_normal_model(size=2):
    with pm.Model() as model:
        pm.Normal("x", shape=size)
    return model


def drop_versions(table):
    return table.loc[:, :"version_python"].iloc[:, :-1]


def read_directory_state(directory):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [directory, *directory.rglob("*")]
    }


@pytest.fixture
def store_v1(tmp_path):
    return shutil.copytree(STORE_V1, tmp_path / "résultats [1]")


@pytest.fixture
def record():
    return json.loads(min(STORE_V1.iterdir()).read_text())


def test_load_results_on_format_1_store_returns_all_runs():
    table = load_results(str(STORE_V1))
    assert list(drop_versions(table)) == [
        *("model", "σ", "size", "method", "seed", "status", "error", "ranks", "version_pymc"),
        *METRICS,
    ]
    assert table["model"].tolist() == ["größe"] * 3 + ["normal"] * 2
    assert table["status"].tolist() == ["ok", "failed", "timeout", "ok", "ok"]
    assert table["error"][1] == "ArithmeticError: seed 1 is invalid"
    assert table["size"][3:].tolist() == [2, 10]
    assert table["gradients"][3:].tolist() == [6200, 10278]
    assert table["gradients"][:3].isna().all()
    assert (table["ranks"][0], table["version_pymc"][0]) == ([0, 1], "custom")
    assert set(table["version_pymc_"]) == {"6.5.2"}
    assert set(table["version_arviz_stats"]) == {"1.4.0"}
    assert set(table["version_autorep_source"]) == {"c6b84202dadf25df"}


def test_load_results_on_bulk_ess_ratios_converts_them_and_keeps_other_columns():
    stored = json.loads((STORE_V1 / "bb18cdda22601fffd3624e861ca02fa0.json").read_text())["row"]
    assert stored["ess_per_gradient"] == stored["ess_bulk"] / stored["gradients"]
    expected = stored | {
        "ess_per_gradient": stored["ess_tail"] / stored["gradients"],
        "ess_per_second": stored["ess_tail"] / stored["seconds"],
    }
    assert load_results(STORE_V1).iloc[-1][list(stored)].to_dict() == expected


@pytest.mark.parametrize(
    "columns",
    [{}, {"ess_bulk": 50, "gradients": 100}, {"ess_bulk": 9, "ess_tail": 5, "gradients": 100}],
)
def test_load_results_with_unconvertible_ratio_keeps_it_and_warns(columns, record, tmp_path):
    record["row"] = {"status": "ok", "error": "", "ess_per_gradient": 0.5, **columns}
    (tmp_path / f"{0:032x}.json").write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="keeps its stored `ess_per_gradient`") as caught:
        assert load_results(tmp_path)["ess_per_gradient"].tolist() == [0.5]
    assert [warning.filename for warning in caught] == [__file__]


def test_load_results_with_custom_ratio_of_this_release_keeps_it(tmp_path):
    columns = {"ess_bulk": 50, "ess_tail": 10, "gradients": 100, "ess_per_gradient": 0.5}
    run_study(tmp_path, row=lambda *_: columns)
    assert load_results(tmp_path)["ess_per_gradient"].tolist() == [0.5]


def test_load_results_on_mixed_releases_has_nan_for_unrecorded_versions(store_v1):
    run_study(store_v1, {"σ": [0.5]})
    table = load_results(store_v1)
    assert len(table) == 6
    assert table["version_jax"].notna().tolist() == table["count"].notna().tolist()
    assert table["version_jax"].count() == 1


@pytest.mark.parametrize(
    "values",
    [
        [2, 10],
        [0.5, float("inf"), float("nan")],
        ["a", "σ", "北"],
        [False, True],
        [1, "a", None],
        [(1, 2), (1, 10)],
        np.array([-1, 2, 10]),
        np.array([1, 2], "uint8"),
        np.array([0.1, np.inf], "float32"),
        np.array([False, True]),
        ["np.int64(text)", "np.uint8(999)"],
    ],
    ids=repr,
)
def test_load_results_with_custom_rows_equals_study_table(values, tmp_path):
    expected = run_study(tmp_path, {"z": values, "a": [1]}, seeds=[2, 13])
    assert set(expected["status"]) == {"ok", "failed"}
    pd.testing.assert_frame_equal(drop_versions(load_results(tmp_path)), expected, check_exact=True)


@pytest.mark.parametrize(
    ("options", "status"),
    [({}, "ok"), ({"target_accept": 2}, "failed"), ({"time_limit": 0.001}, "timeout")],
)
def test_load_results_with_default_metrics_equals_study_table(options, status, tmp_path):
    expected = run_study(tmp_path, builder=build_normal_model, row=None, draws=50, **options)
    assert list(expected) == [*STANDARD_COLUMNS, *METRICS]
    assert expected["status"].tolist() == [status]
    pd.testing.assert_frame_equal(drop_versions(load_results(tmp_path)), expected, check_exact=True)


def test_load_results_with_colliding_names_renames_version_column(tmp_path):
    run_study(tmp_path, {"version_numpy": ["setting"]}, row=lambda *_: {"version_numpy_": "result"})
    columns = load_results(tmp_path).filter(like="version_numpy_").iloc[0].to_dict()
    assert columns == {"version_numpy_": "result", "version_numpy__": version("numpy")}
    assert load_results(tmp_path)["version_numpy"].tolist() == ["setting"]


def test_load_results_with_equal_labels_sorts_versions_numerically(record, tmp_path):
    for index, release in enumerate(["0.10.0", "1.0.0", "0.9.0"]):
        record["versions"]["autorep"] = release
        (tmp_path / f"{index:032x}.json").write_text(json.dumps(record))
    assert load_results(tmp_path)["version_autorep"].tolist() == ["0.9.0", "0.10.0", "1.0.0"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"format": 1, "ru',
        b"\xff\xfe",
        b"[]",
        pytest.param(b"[" * 1_000_000, id="nested"),
        {"run": {"model": "m"}},
        {"row": []},
        {"row": {}},
        {"versions": {"python": 3}},
    ],
    ids=str,
)
def test_load_results_with_corrupt_file_warns_and_skips_it(content, record, store_v1):
    path = store_v1 / f"{0:032x}.json"
    path.write_bytes(json.dumps(record | content).encode() if type(content) is dict else content)
    with pytest.warns(UserWarning, match=f"corrupt file .*{path.name}") as caught:
        table = load_results(store_v1)
    assert [warning.filename for warning in caught] == [__file__]
    pd.testing.assert_frame_equal(table, load_results(STORE_V1))


def test_load_results_with_unrelated_files_skips_them_and_writes_nothing(record, store_v1):
    for name in f".{0:032x}.json.{1:032x}", f"._{0:032x}.json", "notes.txt":
        (store_v1 / name).write_text(json.dumps(record))
    (store_v1 / f"{2:032x}.json").mkdir()
    (store_v1 / "config.json").write_text('{"format": 7}')
    state_before = read_directory_state(store_v1)
    with pytest.warns(UserWarning, match="config.json: its name is not") as caught:
        table = load_results(store_v1)
    assert len(caught) == 1
    assert read_directory_state(store_v1) == state_before
    pd.testing.assert_frame_equal(table, load_results(STORE_V1))


@pytest.mark.parametrize("read_store", [load_results, run_study])
def test_reading_store_with_newer_format_raises_and_keeps_file(read_store, tmp_path):
    run_study(tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_text('{"format": 2}')
    with pytest.raises(ValueError, match=f"{path.name} has format 2.*Upgrade"):
        read_store(tmp_path)
    assert path.read_text() == '{"format": 2}'


def test_load_results_without_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        load_results(tmp_path / "missing")
    assert not any(tmp_path.iterdir())
    with pytest.raises(NotADirectoryError):
        load_results(min(STORE_V1.iterdir()))


def test_load_results_on_empty_directory_returns_standard_columns(tmp_path):
    expected = run_study(None)[STANDARD_COLUMNS].iloc[:0]
    pd.testing.assert_frame_equal(load_results(tmp_path), expected)
