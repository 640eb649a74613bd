"""Shapes that depend on the values of the parameters."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan import until

import autorep
from autorep.graph.dynamic_shapes import DynamicShape, mark_dynamic_shapes
from autorep.graph.traversal import get_op, traverse_postorder
from tests.models import SHORT_RUN_OPTIONS, SIX_OBSERVATIONS
from tests.pilot_hooks import assert_plan_keeps_density


def scan_from_first_element(step, x):
    return pytensor.scan(step, outputs_info=x[0], n_steps=x.shape[0], return_updates=False)


@pytest.mark.parametrize(
    ("build_graph", "is_dynamic"),
    [
        (lambda x: pt.exp(x[x > 0]), True),
        (lambda x: pt.nonzero(x)[0], True),
        (lambda x: pt.unique(x.round()), True),
        (lambda x: x[: x.argmax()], True),
        (lambda x: pt.arange(x[x > 0].shape[0]), True),
        (lambda x: pt.zeros(x.argmax()), True),
        (partial(scan_from_first_element, lambda x: (2 * x, until(x > 9))), True),
        (partial(scan_from_first_element, lambda x: 2 * x), False),
        (lambda x: x[x.argsort()], False),
        (lambda x: pt.concatenate([x, x[: x.shape[0] // 2]]).cumsum(), False),
        (lambda x: x[pytensor.shared(SIX_OBSERVATIONS) > 0], False),
    ],
)
def test_mark_dynamic_shapes_marks_only_shapes_that_depend_on_input_values(build_graph, is_dynamic):
    x = pt.dvector()
    variables = traverse_postorder(mark_dynamic_shapes([build_graph(x).shape], [x]))
    assert any(isinstance(get_op(each), DynamicShape) for each in variables) == is_dynamic


def test_sample_keeps_density_when_shape_depends_on_parameters():
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu"), pm.HalfNormal("tau"), shape=6)
        pm.Normal("y", theta, 0.5, observed=SIX_OBSERVATIONS)
        pm.Potential("penalty", -0.1 * pm.Deterministic("high", theta[theta > -0.5].mean()) ** 2)
    idata = autorep.sample(model=model, method="conditional", **SHORT_RUN_OPTIONS)
    theta = idata["posterior"]["theta"]
    np.testing.assert_allclose(idata["posterior"]["high"], theta.where(theta > -0.5).mean(axis=-1))
    assert_plan_keeps_density(model, autorep.Plan.from_idata(idata))
