"""The rule that `Plan.advice` selects, and the density of the code that it generates."""

import ast
import json
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

import autorep
from autorep.plan.code_templates import TEMPLATES
from tests.identity import assert_density_identity
from tests.idioms import IDIOMS

COORDS = {"group": list("abcd"), "coef": ["intercept", "slope"]}
DIMS = ("group", "coef")
WEAK, STRONG = 0.01, 100.0
INFORMATIVENESS_BY_FORM = {"centered": STRONG, "noncentered": WEAK, "mixed": [STRONG, WEAK]}

# For each keyword argument of a prior, the input of the advice that it takes.
PRIOR_ARGUMENTS = {
    "Normal": {"mu": "loc", "sigma": "scale"},
    "StudentT": {"nu": "nu", "mu": "loc", "sigma": "scale"},
    "Cauchy": {"alpha": "loc", "beta": "scale"},
    "Laplace": {"mu": "loc", "b": "scale"},
    "Logistic": {"mu": "loc", "s": "scale"},
    "Gumbel": {"mu": "loc", "beta": "scale"},
    "Moyal": {"mu": "loc", "sigma": "scale"},
    "SkewNormal": {"alpha": "skew", "mu": "loc", "sigma": "scale"},
    "HalfNormal": {"sigma": "scale"},
    "HalfCauchy": {"beta": "scale"},
    "HalfStudentT": {"nu": "nu", "sigma": "scale"},
    "Exponential": {"scale": "scale"},
    "LogNormal": {"mu": "loc", "sigma": "scale"},
    "MvNormal": {"mu": "loc", "chol": "chol"},
    "MvStudentT": {"nu": "nu", "mu": "loc", "chol": "chol"},
    "ZeroSumNormal": {"sigma": "scale"},
}


def build_model(define_effect, coords=COORDS):
    """Return a model whose effect is ``define_effect(inputs)``, for the names that advice uses."""
    with pm.Model(coords=coords) as model:
        scale = pm.HalfNormal("scale")
        inputs = {"loc": pm.Normal("loc"), "scale": scale, "nu": 5.0, "skew": 2.0}
        inputs |= {"init_loc": 1.0, "init_scale": 3.0}
        inputs["chol"] = scale * np.eye(2) + pm.Normal("lower") * np.tri(2, k=-1)
        effect = define_effect(inputs)
        pm.Normal("y", effect, observed=np.ones(effect.shape.eval()))
    return model


def create_plan(model, informativeness, count=1, **definition_fields):
    """Return a plan with the given measurements of the model's only effect."""
    plan = autorep.make_plan(model, method="centered", quiet=True)
    (effect,) = plan.effects
    effect = replace(
        effect,
        informativeness=np.full(effect.count.shape, informativeness),
        count=np.full(effect.count.shape, count, float),
        definition=replace(effect.definition, **definition_fields),
    )
    return replace(plan, effects=(effect,))


def split_advice(plan):
    (advice,) = plan.advice().values()
    sentence, _, code = advice.partition("\n\n")
    return sentence, code


def build_advised_model(plan, coords=COORDS):
    """Return the model with the advice's code, and the names that the code defined."""
    _, code = split_advice(plan)
    namespace = {"pm": pm, "np": np, "plan": plan, "counts": plan.effects[0].count}

    def execute_code(inputs):
        namespace.update(inputs)
        exec(code, namespace)
        return namespace[ast.parse(code).body[-1].targets[0].id]

    return build_model(execute_code, coords), namespace


def define_normal(inputs, name="theta", **size):
    return pm.Normal(name, inputs["loc"], inputs["scale"], **size)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        (name, form)
        for name in TEMPLATES
        if name != "GaussianRandomWalk"
        for form in TEMPLATES[name].forms
    ],
)
def test_advice_code_for_each_family_and_form_satisfies_density_identity(family, form):
    def define_effect(inputs):
        arguments = {key: inputs[name] for key, name in PRIOR_ARGUMENTS[family].items()}
        return getattr(pm, family)("theta", **arguments, dims=DIMS)

    model = build_model(define_effect)
    # Advice has no code for the current form, so the plan claims a non-centered model.
    fields = {"form": "noncentered", "raw_name": "z"} if form == "centered" else {}
    advised, _ = build_advised_model(create_plan(model, INFORMATIVENESS_BY_FORM[form], **fields))
    assert (advised["theta"] in advised.free_RVs) == (form == "centered")
    assert advised.named_vars_to_dims["theta"] == DIMS
    assert_density_identity(model, advised, point_count=1)


@pytest.mark.parametrize("form", ["centered", "noncentered"])
def test_advice_code_for_random_walk_satisfies_density_identity(form):
    def define_walk(inputs):
        init_dist = pm.Normal.dist(inputs["init_loc"], inputs["init_scale"])
        return pm.GaussianRandomWalk(
            "theta", inputs["loc"], inputs["scale"], init_dist=init_dist, dims="group"
        )

    model = build_model(define_walk)
    fields = {"form": "noncentered", "raw_name": "z"} if form == "centered" else {}
    values = [STRONG, STRONG, STRONG, WEAK] if form == "centered" else [STRONG, WEAK, WEAK, WEAK]
    plan = create_plan(model, values, **fields)
    assert split_advice(plan)[0].endswith("has no simple mixed form.")
    assert_density_identity(model, build_advised_model(plan)[0])


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "pattern", [STRONG, [STRONG, WEAK], [WEAK, STRONG], [[STRONG], [WEAK]] * 2]
)
def test_advice_code_for_manual_cholesky_product_satisfies_density_identity(pattern, is_transposed):
    def match_orientation(matrix):
        return matrix.T if is_transposed else matrix

    dims = DIMS[::-1] if is_transposed else DIMS

    def define_noncentered(inputs):
        z = pm.Normal("z", dims=DIMS[::-1])
        return pm.Deterministic(
            "theta", match_orientation(inputs["loc"] + (inputs["chol"] @ z).T), dims=dims
        )

    def define_centered(inputs):
        rows = pm.MvNormal("rows", inputs["loc"], chol=inputs["chol"], dims=DIMS)
        return match_orientation(rows)

    plan = create_plan(build_model(define_noncentered), match_orientation(np.full((4, 2), pattern)))
    advised, _ = build_advised_model(plan)
    assert advised.named_vars_to_dims["theta"] == dims
    with advised:
        pm.Deterministic("rows", match_orientation(advised["theta"]))
    assert_density_identity(build_model(define_centered), advised, point_count=1)


def test_advice_with_informed_intercepts_and_weak_slopes_names_axis_and_no_group():
    coords = COORDS | {"group": [f"id{index}" for index in range(300)]}
    model = build_model(lambda inputs: define_normal(inputs, dims=DIMS), coords)
    informativeness = np.tile([STRONG, WEAK], (300, 1))
    informativeness[:10] = [0.2, 2]  # exceptions do not change the rule
    sentence, code = split_advice(create_plan(model, informativeness))
    assert sentence == "Mix the forms along 'coef': center 'intercept', and non-center 'slope'."
    assert "centered = np.array([True, False])\n" in code


COUNTS = np.random.default_rng(0).permutation(np.arange(1, 41))


@pytest.mark.parametrize(
    ("informativeness", "count", "expected"),
    [
        (COUNTS / 12.5, COUNTS, "by count: center the 28 groups with over 12 observations, and"),
        (COUNTS**4 / 12.5**4, 1, "center the 28 groups whose informativeness exceeds 1, and"),
        (COUNTS**4 / 12.5**4, np.nan, "center the 28 groups whose informativeness exceeds 1, and"),
        (np.where(np.arange(40) == 7, STRONG, WEAK), 1, "index 7, and non-center the other 39."),
        (np.where(np.arange(40) < 5, WEAK, STRONG), 1, "3, 4, and center the other 35."),
    ],
)
def test_advice_with_many_groups_states_rule_that_its_code_applies(
    informativeness, count, expected
):
    model = build_model(lambda inputs: define_normal(inputs, shape=40))
    plan = create_plan(model, informativeness, count)
    assert expected in split_advice(plan)[0]
    advised, namespace = build_advised_model(plan)
    np.testing.assert_array_equal(namespace["centered"], informativeness > 1)
    assert_density_identity(model, advised, point_count=1)


@pytest.mark.parametrize(
    "name", ["a'b\"c\\", "x\n\nraise SystemExit", "{loc}", "lambda", "pm", "raw", "θ 効果", "1|g"]
)
def test_advice_quotes_names_dims_and_labels(name, tmp_path):
    dim = f"{name} dim"
    coords = {dim: [name, f"{name}\n\n```"]}
    model = build_model(lambda inputs: define_normal(inputs, name, dims=dim), coords)
    create_plan(model, [STRONG, WEAK]).save(tmp_path / "plan.json")
    plan = autorep.Plan.load(tmp_path / "plan.json")
    assert "\n" not in split_advice(plan)[0]
    advised, namespace = build_advised_model(plan, coords)
    assert advised.named_vars_to_dims[name] == (dim,)
    assert namespace["pm"] is pm
    assert_density_identity(model, advised, point_count=1)


def test_advice_code_avoids_used_names_and_omits_sub_model_prefix():
    with pm.Model("sub") as model:
        pm.Normal("y", pm.Normal("theta", pm.Normal("theta_raw"), pm.HalfNormal("tau")), observed=1)
    assert split_advice(create_plan(model, WEAK))[1].splitlines()[1:] == [
        "raw = pm.Normal('theta_raw_', mu=0, sigma=1)",
        "theta = pm.Deterministic('theta', loc + scale * raw)",
    ]


def test_advice_for_unnamed_noncentered_effect_keeps_it_or_names_new_variable():
    model = build_model(lambda inputs: inputs["loc"] + inputs["scale"] * pm.Normal("z", shape=3))
    sentence, code = split_advice(create_plan(model, WEAK))
    assert (sentence.endswith("The model already has this form."), code) == (True, "")
    assert "z_effect = pm.Normal('z_effect', mu=loc" in split_advice(create_plan(model, STRONG))[1]


@pytest.mark.parametrize("idiom", ["beta_effects", "autoregressive", "xtensor_centered"])
def test_advice_for_prior_without_template_has_no_code(idiom):
    sentence, code = split_advice(create_plan(IDIOMS[idiom](), WEAK))
    assert (sentence.endswith("use `autorep.reparameterize`."), code) == (True, "")


def test_advice_of_plan_without_definition_has_rule_and_no_code(stored_plan_path):
    sentence, code = split_advice(autorep.Plan.load(stored_plan_path))
    assert (sentence.startswith("Mix the forms along axis 0: center "), code) == (True, "")


def test_advice_with_unknown_family_in_file_generates_no_code(schools_plan, tmp_path):
    schools_plan.save(tmp_path / "plan.json")
    document = json.loads((tmp_path / "plan.json").read_text())
    document["effects"][0]["definition"]["family"] = "Normal(); print"
    (tmp_path / "plan.json").write_text(json.dumps(document))
    assert "print" not in autorep.Plan.load(tmp_path / "plan.json").advice()["theta"]


def test_advice_after_pilot_centers_groups_with_many_observations(schools_plan):
    centered, noncentered = split_advice(schools_plan)[0].split(", and non-center")
    assert "'Exeter', 'Hotchkiss'" in centered
    assert "'Choate'" in noncentered
