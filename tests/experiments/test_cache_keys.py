import sys

import pandas as pd
import pymc as pm
import pytest

from autorep.experiments.cache_keys import compute_cache_key
from tests.experiments.studies import build_schools_model
from tests.idioms import IDIOMS


@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_compute_cache_key_on_idioms_is_deterministic_and_unique():
    keys = [compute_cache_key(build_model()) for build_model in IDIOMS.values()]
    assert keys == [compute_cache_key(build_model()) for build_model in IDIOMS.values()]
    assert len(set(keys)) == len(keys)


def test_compute_cache_key_depends_on_data_priors_and_custom_densities():
    def build_custom_dist_model(exponent):
        with pm.Model() as model:
            pm.CustomDist("x", logp=lambda value: -(value**exponent))
        return model

    def build_data_model(mean):
        with pm.Model() as model:
            pm.Normal("x", pm.Data("mean", 0.0))
            pm.set_data({"mean": mean})
        return model

    models = [
        build_schools_model(),
        build_schools_model(sigma=11.0),
        build_schools_model(y=(28, 8, -3, 8)),
        build_schools_model(scale_prior=pm.HalfCauchy),
        build_custom_dist_model(2),
        build_custom_dist_model(4),
        build_data_model(1.0),
        build_data_model(2.0),
    ]
    assert len({compute_cache_key(model) for model in models}) == len(models)


def test_compute_cache_key_depends_on_callee_code_but_not_on_line_numbers():
    def compute_caller_key(callee_source):
        namespace = {"__name__": "__main__"}
        exec(f"{callee_source}\ndef compute_row(): return get_value()", namespace)
        return compute_cache_key(namespace["compute_row"])

    key = compute_caller_key("def get_value(): return 1")
    assert key == compute_caller_key("\n\ndef get_value(): return 1  # a comment")
    assert key != compute_caller_key("def get_value(): return 2")


@pytest.mark.parametrize(
    "source",
    [
        "import project.values\ndef compute_row(): return project.values.get_value()",
        "def compute_row():\n import project.values\n return project.values.get_value()",
        "def compute_row():\n from project.values import get_value\n return get_value()",
        "def compute_row():\n from . import values\n return values.get_value()",
    ],
)
def test_compute_cache_key_depends_on_imported_user_module(source, tmp_path, monkeypatch):
    def compute_importer_key(directory_name, value):
        package_directory = tmp_path / directory_name / "project"
        package_directory.mkdir(parents=True)
        (package_directory / "__init__.py").touch()
        (package_directory / "values.py").write_text(f"def get_value(): return {value}")
        monkeypatch.syspath_prepend(package_directory.parent)
        namespace = {"__name__": "project.rows", "__package__": "project"}
        exec(source, namespace)
        try:
            return compute_cache_key(namespace["compute_row"])
        finally:
            del sys.modules["project"], sys.modules["project.values"]

    key = compute_importer_key("a", 1)
    assert key == compute_importer_key("b", 1)
    assert key != compute_importer_key("c", 2)


def test_compute_cache_key_accepts_unbound_names_and_imports_no_library():
    def compute_row():
        import tabnanny

        import worker_only_module

        return tabnanny, worker_only_module, closure_value

    unbound_key = compute_cache_key(compute_row)
    closure_value = 1
    assert compute_cache_key(compute_row) != unbound_key
    assert "tabnanny" not in sys.modules


def test_compute_cache_key_depends_on_category_order():
    def compute_frame_key(categories):
        return compute_cache_key(pd.DataFrame({"g": pd.Categorical(["a", "b"], categories)}))

    key = compute_frame_key(["a", "b"])
    assert key == compute_frame_key(["a", "b"])
    assert key != compute_frame_key(["b", "a"])
