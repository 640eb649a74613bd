"""The eight schools model, with names that need escaping in HTML, Markdown and mathtext."""

import pymc as pm

EFFECT_NAME = "<b>theta|$x$"
GROUP_LABELS = ["<b>", "$x$", "<script>document.body.remove()</script>", "a|b", "東京", *"fgh"]
COMPARE_KWARGS = {"draws": 1000, "chains": 2, "progressbar": False}


def build_schools_model():
    standard_errors = [15, 10, 40, 11, 9, 11, 10, 18]
    with pm.Model(coords={"school": GROUP_LABELS}) as model:
        mu = pm.Normal("mu", 0, 5)
        theta = pm.Normal(EFFECT_NAME, mu, pm.HalfNormal("tau", 5), dims="school")
        pm.Normal("y", theta, standard_errors, observed=[28, 8, -3, 7, -1, 1, 18, 12])
    return model
