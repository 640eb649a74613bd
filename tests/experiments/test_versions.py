"""The software versions in the key of a stored run."""

import shutil
import sys
import threading
from pathlib import Path
from types import ModuleType

import pytest

import autorep
from autorep.experiments import jobs, load_results, versions
from autorep.experiments.versions import get_optional_versions, get_versions
from tests.experiments.studies import run_study

pytestmark = pytest.mark.filterwarnings("error:Skipped")


@pytest.mark.parametrize(
    ("file_name", "affects_baseline", "affects_autorep_methods"),
    [
        ("diagnostics/convergence.py", True, True),
        ("diagnostics/sample_stats.py", True, True),
        ("experiments/metrics.py", True, True),
        ("cost.py", False, True),
        ("pilot/planner.py", False, True),
        ("transforms/kernel.py", False, True),
        ("comparison/agreement.py", False, False),
        ("diagnostics/causes.py", False, False),
        ("experiments/runner.py", False, False),
        ("plots/panels.py", False, False),
    ],
)
def test_get_versions_after_source_edit_changes_only_for_affected_methods(
    file_name, affects_baseline, affects_autorep_methods, tmp_path, monkeypatch
):
    package_copy = shutil.copytree(
        Path(autorep.__file__).parent,
        tmp_path / "autorep",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.setattr(versions, "_PACKAGE_DIRECTORY", package_copy)
    get_uncached_versions = get_versions.__wrapped__
    baseline_versions = get_uncached_versions(is_baseline=True)
    autorep_versions = get_uncached_versions(is_baseline=False)
    source_path = package_copy / file_name
    source_path.write_bytes(source_path.read_bytes() + b"x = 1\n")
    assert (get_uncached_versions(is_baseline=True) != baseline_versions) == affects_baseline
    assert (get_uncached_versions(is_baseline=False) != autorep_versions) == affects_autorep_methods


@pytest.mark.parametrize("package", ["bambi", "jax", "numpyro", "blackjax"])
def test_study_after_optional_package_upgrade_repeats_run(package, tmp_path, monkeypatch):
    original_version = get_optional_versions()[package]
    run_study(tmp_path)
    monkeypatch.setitem(get_optional_versions(), package, "999")
    run_study(tmp_path)
    assert load_results(tmp_path)[f"version_{package}"].tolist() == [original_version, "999"]


@pytest.mark.parametrize(("is_imported", "status"), [(False, "ok"), (True, "lost")])
def test_study_with_other_optional_version_on_worker_loses_run_only_if_imported(
    is_imported, status, monkeypatch
):
    def import_extra_package(model, method, seed):
        if is_imported:
            sys.modules["extra_package"] = ModuleType("extra_package")
        return {}

    def get_versions_by_thread():
        is_caller = threading.current_thread() is threading.main_thread()
        return {"extra_package": "1" if is_caller else "2"}

    monkeypatch.setattr(jobs, "get_optional_versions", get_versions_by_thread)
    try:
        (row,) = run_study(None, row=import_extra_package).to_dict("records")
    finally:
        sys.modules.pop("extra_package", None)
    assert row["status"] == status
    assert ("worker has extra_package 2" in row["error"]) == is_imported
