"""Reuse of a plan on the same data, on changed data, and on another model."""

import pandas as pd
import pymc as pm
import pytest

import autorep
from tests.idioms import IDIOMS
from tests.models import SCHOOL_NAMES, SHORT_RUN_OPTIONS, build_schools_model, generate_school_data
from tests.pilot_hooks import forbid_pilot_rounds


def sample_with_plan(model, plan):
    """Return the plan that the run used."""
    return autorep.Plan.from_idata(autorep.sample(model=model, plan=plan, **SHORT_RUN_OPTIONS))


def get_column_by_group(plan, column="centering"):
    return plan.summary().set_index("group")[column]


def test_sample_runs_no_pilot_round_with_loaded_plan(schools_plan, tmp_path, monkeypatch):
    forbid_pilot_rounds(monkeypatch)
    schools_plan.save(tmp_path / "plan.json")
    applied_plan = sample_with_plan(
        build_schools_model(), autorep.Plan.load(tmp_path / "plan.json")
    )
    pd.testing.assert_frame_equal(applied_plan.summary(), schools_plan.summary())


def test_sample_accepts_plan_of_format_version_1(stored_plan_path, monkeypatch):
    forbid_pilot_rounds(monkeypatch)
    plan = autorep.Plan.load(stored_plan_path)
    assert get_column_by_group(plan, "count")["Exeter"] == 30
    assert sample_with_plan(build_schools_model(), plan).method == "conditional"


def test_sample_aligns_plan_to_reordered_added_and_removed_groups(schools_plan, monkeypatch):
    forbid_pilot_rounds(monkeypatch)
    school_index, score = generate_school_data()
    labels = ["Eton", *SCHOOL_NAMES[:0:-1]]  # Choate's one pupil moves to a new school
    model = build_schools_model(labels, ((6 - school_index) % 6, score))
    actual = get_column_by_group(sample_with_plan(model, schools_plan))
    expected = get_column_by_group(schools_plan)
    common_labels = SCHOOL_NAMES[1:]
    assert actual[common_labels].tolist() == expected[common_labels].tolist()
    assert actual["Eton"] == pytest.approx(expected["Choate"], abs=0.2)


def test_sample_refreshes_plan_when_data_have_drifted(schools_plan):
    model = build_schools_model()
    pm.set_data({"score": generate_school_data(effect_scale=0.0)[1] * 30}, model=model)
    applied_plan = sample_with_plan(model, schools_plan)
    assert applied_plan.method == "partial"
    assert "refreshed" in applied_plan.reason
    assert get_column_by_group(applied_plan).median() < 0.3
    assert get_column_by_group(schools_plan).median() > 0.6


def test_sample_rejects_plan_with_other_model_or_conflicting_method(schools_plan):
    with pytest.raises(ValueError, match="only the plan has the free variables sigma"):
        autorep.sample(model=IDIOMS["dims_keyword"](), plan=schools_plan)
    with pytest.raises(ValueError, match="`method` cannot be given with a plan"):
        autorep.sample(model=build_schools_model(), plan=schools_plan, method="centered")
