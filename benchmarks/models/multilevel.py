"""Normal effects: one factor, nested and crossed, with common likelihoods."""

import numpy as np
import pymc as pm

from benchmarks.models.case import (
    add_effect,
    add_factor,
    build_design_matrix,
    create_case,
    get_group_values,
    load_dataset,
)


@create_case("one observation per group", "Rubin (1981)", vip_variables=("theta",))
def define_eight_schools(form: str) -> None:
    add_factor("school", list("ABCDEFGH"))
    theta = add_effect(form, "theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), "school")
    errors = [15, 10, 16, 11, 9, 11, 10, 18]
    pm.Normal("y", theta, errors, observed=[28, 8, -3, 7, -1, 1, 18, 12])


@create_case("unbalanced groups", "HLMdiag radon", has_mixed_form=True, vip_variables=("alpha",))
def define_radon(form: str) -> None:
    data = load_dataset("HLMdiag", "radon")
    county = add_factor("county", data["county.name"])
    uranium = get_group_values(county, data["uranium"])
    mean = pm.Normal("mu", 0, 5) + pm.Normal("gamma", 0, 5) * uranium
    alpha = add_effect(form, "alpha", mean, pm.HalfNormal("tau", 1), "county", group_indices=county)
    level = alpha[county] + pm.Normal("beta", 0, 5) * data["basement"].to_numpy()
    pm.Normal("y", level, pm.HalfNormal("sigma", 1), observed=data["log.radon"])


@create_case("binomial", "lme4 cbpp", vip_variables=("alpha",))
def define_cbpp(form: str) -> None:
    data = load_dataset("lme4", "cbpp")
    herd = add_factor("herd", data["herd"])
    x = build_design_matrix("term", data[["period"]].astype(str))
    alpha = add_effect(form, "alpha", pm.Normal("mu", 0, 2.5), pm.HalfNormal("tau", 1), "herd")
    logit = alpha[herd] + x @ pm.Normal("beta", 0, 2.5, dims="term")
    pm.Binomial("y", data["size"].to_numpy(), logit_p=logit, observed=data["incidence"])


@create_case("crossed", "lme4 Penicillin", vip_variables=("a", "b"))
def define_penicillin(form: str) -> None:
    data = load_dataset("lme4", "Penicillin")
    plate = add_factor("plate", data["plate"])
    sample = add_factor("preparation", data["sample"])
    a = add_effect(form, "a", 0, pm.HalfNormal("tau_a", 3), "plate")
    b = add_effect(form, "b", pm.Normal("mu", 20, 10), pm.HalfNormal("tau_b", 3), "preparation")
    pm.Normal("y", a[plate] + b[sample], pm.HalfNormal("sigma", 3), observed=data["diameter"])


@create_case("nested", "lme4 Pastes", vip_variables=("a", "b"))
def define_pastes(form: str) -> None:
    data = load_dataset("lme4", "Pastes")
    batch = add_factor("batch", data["batch"])
    cask = add_factor("cask", data["sample"])
    a = add_effect(form, "a", pm.Normal("mu", 60, 20), pm.HalfNormal("tau_a", 5), "batch")
    b = add_effect(form, "b", a[get_group_values(cask, batch)], pm.HalfNormal("tau_b", 5), "cask")
    pm.Normal("y", b[cask], pm.HalfNormal("sigma", 5), observed=data["strength"])


def _define_dye_yield_model(form: str, item: str, mean: float, prior_scale: float) -> None:
    data = load_dataset("lme4", item)
    batch = add_factor("batch", data["Batch"])
    mu, tau = pm.Normal("mu", mean, 5 * prior_scale), pm.HalfNormal("tau", prior_scale)
    theta = add_effect(form, "theta", mu, tau, "batch")
    pm.Normal("y", theta[batch], pm.HalfNormal("sigma", prior_scale), observed=data["Yield"])


@create_case("few groups", "lme4 Dyestuff", vip_variables=("theta",))
def define_dyestuff(form: str) -> None:
    _define_dye_yield_model(form, "Dyestuff", 1500, 100)


@create_case(
    "few groups, scale near zero", "lme4 Dyestuff2", is_held_out=True, vip_variables=("theta",)
)
def define_dyestuff2(form: str) -> None:
    _define_dye_yield_model(form, "Dyestuff2", 0, 5)


@create_case("two observations per group", "datasets sleep", vip_variables=("alpha",))
def define_sleep(form: str) -> None:
    data = load_dataset("datasets", "sleep")
    patient = add_factor("patient", data["ID"])
    alpha = add_effect(form, "alpha", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 3), "patient")
    extra = alpha[patient] + pm.Normal("beta", 0, 5) * (data["group"].to_numpy() - 1.5)
    pm.Normal("y", extra, pm.HalfNormal("sigma", 3), observed=data["extra"])


@create_case(
    "unbalanced groups, Bernoulli",
    "mlmRev Contraception",
    has_mixed_form=True,
    vip_variables=("alpha",),
)
def define_contraception(form: str) -> None:
    data = load_dataset("mlmRev", "Contraception")
    data = data.assign(age=data["age"] / 10, age2=(data["age"] / 10) ** 2)
    district = add_factor("district", data["district"])
    x = build_design_matrix("term", data[["age", "age2", "urban", "livch"]])
    mu, tau = pm.Normal("mu", 0, 2.5), pm.HalfNormal("tau", 1)
    alpha = add_effect(form, "alpha", mu, tau, "district", group_indices=district)
    logit = alpha[district] + (x - x.mean(axis=0)) @ pm.Normal("beta", 0, 2.5, dims="term")
    pm.Bernoulli("y", logit_p=logit, observed=(data["use"] == "Y").to_numpy(int))


@create_case("nested, Poisson", "lme4 grouseticks", vip_variables=("a", "b", "c"))
def define_grouseticks(form: str) -> None:
    data = load_dataset("lme4", "grouseticks")
    location = add_factor("location", data["LOCATION"])
    brood = add_factor("brood", data["BROOD"])
    add_factor("chick", data["INDEX"])
    data = data.assign(year=data["YEAR"].astype(str), height=data["cHEIGHT"] / 50)
    x = build_design_matrix("term", data[["height", "year"]])
    beta = pm.Normal("beta", 0, 2.5, dims="term")
    a = add_effect(form, "a", pm.Normal("mu", 0, 2.5), pm.HalfNormal("tau_a", 1), "location")
    mean = a[get_group_values(brood, location)] + get_group_values(brood, x) @ beta
    b = add_effect(form, "b", mean, pm.HalfNormal("tau_b", 1), "brood")
    c = add_effect(form, "c", b[brood], pm.HalfNormal("tau_c", 1), "chick")
    pm.Poisson("y", pm.math.exp(c), observed=data["TICKS"])


@create_case("Poisson, one effect per row", "MASS epil", is_held_out=True, vip_variables=("a", "b"))
def define_epil(form: str) -> None:
    data = load_dataset("MASS", "epil")
    patient = add_factor("patient", data["subject"])
    add_factor("visit", data.index)
    treated = (data["trt"] != "placebo") - 0.5
    data = data.assign(treated=treated, interaction=treated * data["lbase"])
    x = get_group_values(
        patient, build_design_matrix("term", data[["lbase", "treated", "interaction", "lage"]])
    )
    mean = pm.Normal("mu", 0, 5) + x @ pm.Normal("beta", 0, 2.5, dims="term")
    a = add_effect(form, "a", mean, pm.HalfNormal("tau_a", 1), "patient")
    mean = a[patient] + pm.Normal("last_visit", 0, 2.5) * data["V4"].to_numpy()
    b = add_effect(form, "b", mean, pm.HalfNormal("tau_b", 1), "visit")
    pm.Poisson("y", pm.math.exp(b), observed=data["y"])


@create_case(
    "nested, 2,410 groups",
    "mlmRev Chem97",
    is_held_out=True,
    is_large=True,
    vip_variables=("a", "b"),
)
def define_chem97(form: str) -> None:
    data = load_dataset("mlmRev", "Chem97")
    authority = add_factor("authority", data["lea"])
    school = add_factor("school", data["school"])
    a = add_effect(form, "a", pm.Normal("mu", 5, 5), pm.HalfNormal("tau_a", 2), "authority")
    b = add_effect(
        form, "b", a[get_group_values(school, authority)], pm.HalfNormal("tau_b", 2), "school"
    )
    score = b[school] + pm.Normal("beta", 0, 5) * data["gcsecnt"].to_numpy()
    pm.Normal("y", score, pm.HalfNormal("sigma", 3), observed=data["score"])


@create_case("crossed, 4,100 groups", "lme4 InstEval", is_large=True, vip_variables=("a", "b"))
def define_insteval(form: str) -> None:
    data = load_dataset("lme4", "InstEval")
    student = add_factor("student", data["s"])
    lecturer = add_factor("lecturer", data["d"])
    a = add_effect(form, "a", 0, pm.HalfNormal("tau_a", 1), "student")
    b = add_effect(form, "b", pm.Normal("mu", 3, 2), pm.HalfNormal("tau_b", 1), "lecturer")
    service = data["service"].to_numpy()
    rating = a[student] + b[lecturer] + pm.Normal("beta", 0, 1) * (service - service.mean())
    pm.Normal("y", rating, pm.HalfNormal("sigma", 2), observed=data["y"])


@create_case("nonlinear growth", "datasets Orange", is_held_out=True, vip_variables=("asymptote",))
def define_orange(form: str) -> None:
    data = load_dataset("datasets", "Orange")
    tree = add_factor("tree", data["Tree"])
    mu, tau = pm.Normal("mu", 200, 100), pm.HalfNormal("tau", 50)
    asymptote = add_effect(form, "asymptote", mu, tau, "tree")
    midpoint = pm.Normal("midpoint", 700, 300)
    time_scale = pm.LogNormal("pace", np.log(350), 0.5)
    girth = asymptote[tree] * pm.math.sigmoid((data["age"].to_numpy() - midpoint) / time_scale)
    pm.Normal("y", girth, pm.HalfNormal("sigma", 20), observed=data["circumference"])


@create_case("ordinal", "ordinal wine", is_held_out=True, vip_variables=("alpha",))
def define_wine(form: str) -> None:
    data = load_dataset("ordinal", "wine")
    judge = add_factor("judge", data["judge"])
    x = build_design_matrix("term", data[["temp", "contact"]])
    alpha = add_effect(form, "alpha", 0, pm.HalfNormal("tau", 2), "judge")
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", np.array([-3, -1, 1, 3]), 3, transform=ordered)
    eta = alpha[judge] + (x - 0.5) @ pm.Normal("beta", 0, 2.5, dims="term")
    pm.OrderedLogistic("y", eta, cuts, compute_p=False, observed=data["rating"] - 1)
