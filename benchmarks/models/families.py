"""Independent effects that are not Normal."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from benchmarks.models.case import (
    add_effect,
    add_factor,
    add_lognormal_effect,
    build_design_matrix,
    create_case,
    load_dataset,
    standardize_values,
)


@create_case("StudentT, uncentered predictor", "HSAUR BCG")
def define_bcg(form: str) -> None:
    data = load_dataset("HSAUR", "BCG")
    add_factor("study", data["Study"])
    cases, sizes = data[["BCGTB", "NoVaccTB"]].to_numpy(), data[["BCGVacc", "NoVacc"]].to_numpy()
    log_risk_ratio = np.log(cases / sizes) @ [1, -1]
    errors = np.sqrt((1 / cases - 1 / sizes).sum(axis=1))
    nu = pm.Gamma("nu", 2, 0.1)

    def add_student_t(name, loc, scale, dims):
        return pm.StudentT(name, nu=nu, mu=loc, sigma=scale, dims=dims)

    mean = pm.Normal("mu", 0, 2) + pm.Normal("beta", 0, 0.1) * data["Latitude"].to_numpy()
    theta = add_effect(form, "theta", mean, pm.HalfNormal("tau", 1), "study", add_student_t)
    pm.Normal("y", theta, errors, observed=log_risk_ratio)


@create_case("Laplace", "boot nuclear", is_held_out=True)
def define_nuclear(form: str) -> None:
    data = load_dataset("boot", "nuclear")
    x = build_design_matrix("term", standardize_values(data.drop(columns=["rownames", "cost"])))
    beta = add_effect(form, "beta", 0, pm.HalfNormal("tau", 0.5), "term", pm.Laplace)
    mean = pm.Normal("mu", 6, 2) + x @ beta
    pm.Normal("y", mean, pm.HalfNormal("sigma", 0.5), observed=np.log(data["cost"]))


@create_case("Logistic", "aod orob2", is_held_out=True)
def define_seeds(form: str) -> None:
    data = load_dataset("aod", "orob2")
    add_factor("plate", data.index)
    x = build_design_matrix("term", data[["seed", "root"]]) - 0.5
    mean = pm.Normal("mu", 0, 2.5) + x @ pm.Normal("beta", 0, 2.5, dims="term")
    logit = add_effect(form, "logit", mean, pm.HalfNormal("tau", 0.5), "plate", pm.Logistic)
    pm.Binomial("y", data["n"].to_numpy(), logit_p=logit, observed=data["y"])


@create_case("LogNormal, pharmacokinetics", "datasets Theoph")
def define_theophylline(form: str) -> None:
    data = load_dataset("datasets", "Theoph").query("Time > 0")
    subject = add_factor("subject", data["Subject"])

    def add_subject_effect(name, median):
        mu, tau = pm.Normal(f"mu_{name}", np.log(median), 0.5), pm.HalfNormal(f"tau_{name}", 0.5)
        return add_lognormal_effect(form, name, mu, tau, "subject")[subject]

    # Absorption is elimination plus a positive excess: swapping the two gives the same curve.
    excess = add_subject_effect("excess", 1.5)
    elimination = add_subject_effect("elimination", 0.1)
    volume = add_subject_effect("volume", 0.5)
    hours = data["Time"].to_numpy()
    peak = data["Dose"].to_numpy() / volume * (1 + elimination / excess)
    curve = peak * pt.exp(-elimination * hours) * -pt.expm1(-excess * hours)
    pm.Normal("y", curve, pm.HalfNormal("sigma", 1), observed=data["conc"])


@create_case(
    "item response, two parameters", "lme4 VerbAgg", is_large=True, vip_variables=("difficulty",)
)
def define_verbagg(form: str) -> None:
    data = load_dataset("lme4", "VerbAgg")
    person = add_factor("person", data["id"])
    item = add_factor("item", data["item"])
    trait = add_effect(form, "trait", 0, pm.HalfNormal("tau_trait", 2), "person")
    mu, tau = pm.Normal("mu", 0, 2.5), pm.HalfNormal("tau_difficulty", 2)
    difficulty = add_effect(form, "difficulty", mu, tau, "item")
    slope = add_lognormal_effect(form, "slope", 0, pm.HalfNormal("tau_slope", 0.5), "item")
    logit = slope[item] * trait[person] - difficulty[item]
    pm.Bernoulli("y", logit_p=logit, observed=(data["r2"] == "Y").to_numpy(int))


@create_case("Exponential, noise by group", "datasets morley", vip_variables=("theta", "sigma"))
def define_morley(form: str) -> None:
    data = load_dataset("datasets", "morley")
    run = add_factor("experiment", data["Expt"])
    theta = add_effect(
        form, "theta", pm.Normal("mu", 800, 200), pm.HalfNormal("tau", 50), "experiment"
    )
    noise = pm.HalfNormal("noise", 100)
    if form == "centered":
        sigma = pm.Exponential("sigma", scale=noise, dims="experiment")
    else:
        unit = pm.Exponential("sigma_z", 1, dims="experiment")
        sigma = pm.Deterministic("sigma", noise * unit, dims="experiment")
    pm.Normal("y", theta[run], sigma[run], observed=data["Speed"])


@create_case("Gamma", "MASS ships", is_held_out=True)
def define_ships(form: str) -> None:
    data = load_dataset("MASS", "ships").query("service > 0")
    add_factor("fleet", data.index)
    mean, shape = pm.LogNormal("mean", 1, 1), pm.LogNormal("shape", 1, 1)
    if form == "centered":
        rate = pm.Gamma("rate", shape, shape / mean, dims="fleet")
    else:
        relative = pm.Gamma("rate_z", shape, shape, dims="fleet")
        rate = pm.Deterministic("rate", mean * relative, dims="fleet")
    pm.Poisson("y", rate * data["service"].to_numpy() / 1000, observed=data["incidents"])


@create_case("Beta", "pscl EfronMorris")
def define_batting(form: str) -> None:
    data = load_dataset("pscl", "EfronMorris").sort_values("name")
    add_factor("player", data["name"])
    mean, weight = pm.Beta("mean", 2, 2), pm.LogNormal("weight", 4, 1.5)
    a, b = mean * weight, (1 - mean) * weight
    if form == "centered":
        skill = pm.Beta("skill", a, b, dims="player")
    else:
        # Beta has no location and scale, so its logit is standardized, with the Jacobian.
        logit_sd = pt.sqrt(1 / a + 1 / b)
        logit = pt.log(a / b) + logit_sd * pm.Flat("skill_z", dims="player")
        skill = pm.Deterministic("skill", pt.sigmoid(logit), dims="player")
        jacobian = pt.log(logit_sd * skill * (1 - skill))
        pm.Potential("skill_prior", pm.logp(pm.Beta.dist(a, b), skill) + jacobian)
    pm.Binomial("y", 45, skill, observed=data["r"])


@create_case("truncated Normal", "datasets InsectSprays")
def define_insects(form: str) -> None:
    data = load_dataset("datasets", "InsectSprays")
    spray = add_factor("spray", data["spray"])
    mu, tau = pm.Normal("mu", 10, 10), pm.HalfNormal("tau", 10)
    lower = 0 if form == "centered" else -mu / tau
    rate = add_effect(form, "rate", mu, tau, "spray", partial(pm.TruncatedNormal, lower=lower))
    pm.Poisson("y", rate[spray], observed=data["count"])


@create_case("horseshoe", "MASS UScrime", vip_variables=("beta",))
def define_crime(form: str) -> None:
    data = load_dataset("MASS", "UScrime")
    x = build_design_matrix("term", standardize_values(data.drop(columns=["rownames", "y"])))
    # The regularized horseshoe of Piironen and Vehtari, with a slab of scale 1.
    scale = pm.HalfCauchy("tau", 0.05) * pm.HalfCauchy("local", 1, dims="term")
    beta = add_effect(form, "beta", 0, scale / pt.sqrt(1 + scale**2), "term")
    mean = pm.Normal("mu", 7, 2) + x @ beta
    pm.Normal("y", mean, pm.HalfNormal("sigma", 0.5), observed=np.log(data["y"]))


def _define_one_way_model(
    form: str, groups: pd.Series, values: np.ndarray, family: Callable
) -> None:
    """Add group effects from ``family``, with priors on the scale of ``values``."""
    group = add_factor("group", groups)
    data_sd = float(np.std(values))
    mu, tau = pm.Normal("mu", np.mean(values), 3 * data_sd), pm.HalfNormal("tau", data_sd)
    theta = add_effect(form, "theta", mu, tau, "group", family)
    pm.Normal("y", theta[group], pm.HalfNormal("sigma", data_sd), observed=values)


@create_case("Cauchy", "nlme Rail")
def define_rails(form: str) -> None:
    data = load_dataset("nlme", "Rail")
    _define_one_way_model(form, data["Rail"], data["travel"].to_numpy(float), pm.Cauchy)


@create_case("Gumbel", "datasets chickwts", is_held_out=True)
def define_chicks(form: str) -> None:
    data = load_dataset("datasets", "chickwts")
    _define_one_way_model(form, data["feed"], data["weight"].to_numpy(float), pm.Gumbel)


@create_case("SkewNormal", "nlme IGF")
def define_igf(form: str) -> None:
    def add_skew_normal(name, loc, scale, dims):
        return pm.SkewNormal(name, alpha=3, mu=loc, sigma=scale, dims=dims)

    data = load_dataset("nlme", "IGF")
    _define_one_way_model(form, data["Lot"], data["conc"].to_numpy(), add_skew_normal)


@create_case("HalfNormal", "datasets warpbreaks", is_held_out=True)
def define_looms(form: str) -> None:
    data = load_dataset("datasets", "warpbreaks")
    setting = add_factor("setting", data["wool"] + data["tension"])
    scale = pm.HalfNormal("scale", 50)
    if form == "centered":
        rate = pm.HalfNormal("rate", scale, dims="setting")
    else:
        unit = pm.HalfNormal("rate_z", 1, dims="setting")
        rate = pm.Deterministic("rate", scale * unit, dims="setting")
    pm.Poisson("y", rate[setting], observed=data["breaks"])


@create_case("R2D2", "datasets mtcars")
def define_cars(form: str) -> None:
    data = standardize_values(load_dataset("datasets", "mtcars").drop(columns="rownames"))
    x = build_design_matrix("term", data.drop(columns="mpg"))
    sigma, r2 = pm.HalfNormal("sigma", 1), pm.Beta("r2", 2, 2)
    share = pm.Dirichlet("share", np.ones(x.shape[1]), dims="term")
    beta = add_effect(form, "beta", 0, sigma * pt.sqrt(share * r2 / (1 - r2)), "term")
    pm.Normal("y", pm.Normal("mu", 0, 1) + x @ beta, sigma, observed=data["mpg"])
