"""Model builders, and a `study` of a cheap row function, for the experiment tests."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm

from autorep.experiments import study


def build_schools_model(sigma=10.0, y=(28, 8, -3, 7), scale_prior=pm.HalfNormal):
    with pm.Model(coords={"school": list("ABCD")}) as model:
        theta = pm.Normal("theta", 0, scale_prior("tau", 5), dims="school")
        pm.Normal("y", theta, sigma, observed=np.array(y, float))
    return model


def build_settings(**settings):
    return settings


def compute_row(model, method, seed):
    if seed == 13:
        raise ArithmeticError("seed 13 is invalid")
    return {"count": seed, "ratio": np.float64(0.5), "ranks": np.arange(2), "passed": True}


def run_study(store, grid=None, builder=build_settings, **options):
    with ThreadPoolExecutor(1) as executor:
        defaults = {"methods": ["pm.sample"], "row": compute_row, "executor": executor}
        return study({"größe": builder}, grid, store=store, progressbar=False, **defaults | options)
