"""The contents of a plan, and the options that determine them."""

import numpy as np
import pytest
import xarray as xr

import autorep
from tests.idioms import IDIOMS
from tests.models import SCHOOL_NAMES, SHORT_RUN_OPTIONS, build_schools_model


def test_summary_has_row_for_each_labeled_group(schools_plan):
    table = schools_plan.summary()
    assert list(table) == ["variable", "group", "count", "informativeness", "centering"]
    assert table["group"].tolist() == SCHOOL_NAMES
    assert table["count"].tolist() == [1, 3, 10, 30, 60, 2]
    ratio = table["informativeness"] / table["count"]
    np.testing.assert_allclose(ratio, ratio[0], rtol=1e-4)


@pytest.mark.parametrize("selection", [{"include": ["theta"]}, {"exclude": "z"}])
def test_make_plan_skips_effect_that_is_not_selected(selection):
    model = IDIOMS["crossed_effects"]()
    plan = autorep.make_plan(model, method="threshold", measure="counts", **selection)
    assert set(plan.summary()["variable"]) == {"theta"}
    assert plan.skipped == {"z": "it is excluded by `include` or `exclude`"}
    assert "z" in [rv.name for rv in autorep.reparameterize(model, plan).free_RVs]


def test_sample_applies_centering_override_to_named_group_only():
    overrides = {"theta": {"Hotchkiss": 0}}
    idata = autorep.sample(model=build_schools_model(), centering=overrides, **SHORT_RUN_OPTIONS)
    centering = autorep.Plan.from_idata(idata).summary().set_index("group")["centering"]
    assert centering["Hotchkiss"] == 0
    assert centering["Exeter"] > 0.5


@pytest.mark.parametrize(("writer", "engine"), [("to_netcdf", "h5netcdf"), ("to_zarr", "zarr")])
def test_from_idata_returns_same_plan_for_stored_trace(schools_idata, writer, engine, tmp_path):
    getattr(schools_idata, writer)(tmp_path / "trace")
    loaded = xr.open_datatree(tmp_path / "trace", engine=engine)
    expected_summary = autorep.Plan.from_idata(schools_idata).summary()
    assert autorep.Plan.from_idata(loaded).summary().equals(expected_summary)
    expected_gradient_count = schools_idata["autorep"].attrs["gradient_evals"]
    assert loaded["autorep"].attrs["gradient_evals"] == expected_gradient_count
    np.testing.assert_array_equal(loaded["posterior"]["theta"], schools_idata["posterior"]["theta"])
