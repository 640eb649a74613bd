"""The citation and printed forms of a plan."""

import numpy as np
import pymc as pm

import autorep


def test_citation_names_method_and_version(schools_plan):
    assert "partial centering" in schools_plan.citation()
    assert autorep.__version__ in schools_plan.citation()


def test_centering_override_applies_to_duplicate_labels_and_appears_in_citation():
    with pm.Model(coords={"group": ["a", "a", "b"]}) as model:
        tau = pm.HalfNormal("tau")
        theta = pm.Normal("theta", 0, tau, dims="group") + pm.Normal("other", 0, tau, shape=3)
        pm.Normal("y", theta, observed=[1, 2, 3])
    assert "except" not in autorep.make_plan(model, method="centered").citation()
    overrides = {"theta": {"a": 0}}
    plan = autorep.make_plan(model, method="centered", centering=overrides, exclude="other")
    assert plan.summary()["centering"].tolist() == [0, 0, 1]
    assert "set by hand and the variables left as written (other);" in plan.citation()


def test_repr_is_short_for_large_plan_and_html_escapes_names():
    with pm.Model() as model:
        theta = pm.Normal("<b>x", 0, pm.HalfNormal("tau"), shape=10_000)
        pm.Normal("y", theta, observed=np.zeros(10_000))
    plan = autorep.make_plan(model, method="centered")
    assert len(repr(plan).splitlines()) == 3
    assert "10,000" in repr(plan)
    assert "&lt;b&gt;x" in plan._repr_html_()
    assert "<b>x" not in plan._repr_html_()
