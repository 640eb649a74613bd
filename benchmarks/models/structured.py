"""Effects that depend on each other: correlated, constrained, smooth, in time and in space."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from benchmarks.models.case import (
    add_effect,
    add_factor,
    create_case,
    load_dataset,
    standardize_values,
)


def _add_coefficient_cholesky(scales: list[float]) -> pt.TensorVariable:
    add_factor("coefficient", ["intercept", "slope"])
    sd_dist = pm.HalfNormal.dist(scales)
    return pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=sd_dist)[0]


@create_case("MvNormal, LKJ", "lme4 sleepstudy")
def define_sleepstudy(form: str) -> None:
    data = load_dataset("lme4", "sleepstudy")
    subject = add_factor("subject", data["Subject"])
    dims = ("subject", "coefficient")
    chol = _add_coefficient_cholesky([50, 20])
    mu = pm.Normal("mu", [250, 0], [100, 50], dims="coefficient")
    if form == "centered":
        line = pm.MvNormal("line", mu, chol=chol, dims=dims)
    else:
        line = pm.Deterministic("line", mu + pm.Normal("line_z", dims=dims) @ chol.T, dims=dims)
    reaction = line[subject, 0] + line[subject, 1] * data["Days"].to_numpy()
    pm.Normal("y", reaction, pm.HalfNormal("sigma", 50), observed=data["Reaction"])


@create_case("MvStudentT, uncentered predictor", "nlme Orthodont")
def define_orthodont(form: str) -> None:
    data = load_dataset("nlme", "Orthodont")
    child = add_factor("child", data["Subject"])
    dims = ("child", "coefficient")
    chol = _add_coefficient_cholesky([5, 0.5])
    mu = pm.Normal("mu", [20, 0], [10, 2], dims="coefficient")
    if form == "centered":
        line = pm.MvStudentT("line", nu=5, mu=mu, chol=chol, dims=dims)
    else:
        z = pm.MvStudentT("line_z", nu=5, mu=np.zeros(2), chol=np.eye(2), dims=dims)
        line = pm.Deterministic("line", mu + z @ chol.T, dims=dims)
    distance = line[child, 0] + line[child, 1] * data["age"].to_numpy()
    pm.Normal("y", distance, pm.HalfNormal("sigma", 3), observed=data["distance"])


@create_case("ZeroSumNormal", "nlme ergoStool", is_held_out=True)
def define_stools(form: str) -> None:
    data = load_dataset("nlme", "ergoStool")

    def add_contrast(name, dim, labels):
        group = add_factor(dim, labels)
        tau = pm.HalfNormal(f"tau_{name}", 3)
        if form == "centered":
            return pm.ZeroSumNormal(name, tau, dims=dim)[group]
        z = pm.ZeroSumNormal(f"{name}_z", dims=dim)
        return pm.Deterministic(name, tau * z, dims=dim)[group]

    effort = add_contrast("a", "subject", data["Subject"])
    effort += add_contrast("b", "stool", data["Type"])
    effort += pm.Normal("mu", 10, 5)
    pm.Normal("y", effort, pm.HalfNormal("sigma", 3), observed=data["effort"])


@create_case("latent Gaussian process", "boot coal", is_held_out=True)
def define_coal(form: str) -> None:
    disasters, edges = np.histogram(load_dataset("boot", "coal")["date"], np.arange(1851, 1964, 4))
    add_factor("period", edges[:-1])
    amplitude, length = pm.HalfNormal("amplitude", 1), pm.LogNormal("length", np.log(30), 0.5)
    correlation = pm.gp.cov.Matern32(1, length)(edges[:-1, None].astype(float))
    chol = amplitude * pt.linalg.cholesky(correlation + 1e-6 * np.eye(len(disasters)))
    mu = pm.Normal("mu", 2, 1)
    if form == "centered":
        f = pm.MvNormal("f", mu * np.ones(len(disasters)), chol=chol, dims="period")
    else:
        f = pm.Deterministic("f", mu + chol @ pm.Normal("f_z", dims="period"), dims="period")
    pm.Poisson("y", pt.exp(f), observed=disasters)


@create_case("HSGP", "MASS mcycle", vip_variables=("weight",))
def define_motorcycle(form: str) -> None:
    data = load_dataset("MASS", "mcycle")
    add_factor("basis", np.arange(30))
    amplitude, length = pm.HalfNormal("amplitude", 1), pm.LogNormal("length", np.log(0.5), 0.5)
    process = pm.gp.HSGP(m=[30], c=1.5, cov_func=amplitude**2 * pm.gp.cov.Matern52(1, length))
    basis, scale = process.prior_linearized(standardize_values(data["times"].to_numpy())[:, None])
    curve = basis @ add_effect(form, "weight", 0, scale, "basis")
    pm.Normal("y", curve, pm.HalfNormal("sigma", 1), observed=standardize_values(data["accel"]))


@create_case("random walk", "datasets Nile")
def define_nile(form: str) -> None:
    data = load_dataset("datasets", "Nile")
    add_factor("year", data["time"])
    tau = pm.HalfNormal("tau", 100)
    if form == "centered":
        init_dist = pm.Normal.dist(1000, 300)
        level = pm.GaussianRandomWalk("level", sigma=tau, init_dist=init_dist, dims="year")
    else:
        steps = tau * pm.Normal("level_z", shape=len(data) - 1)
        path = pt.concatenate([pm.Normal("start", 1000, 300)[None], steps]).cumsum()
        level = pm.Deterministic("level", path, dims="year")
    pm.Normal("y", level, pm.HalfNormal("sigma", 200), observed=data["value"])


@create_case("AR(1), Poisson", "datasets discoveries", is_held_out=True)
def define_discoveries(form: str) -> None:
    data = load_dataset("datasets", "discoveries")
    add_factor("year", data["time"])
    rho, tau = pm.Beta("rho", 2, 2), pm.HalfNormal("tau", 0.5)
    stationary = tau / pt.sqrt(1 - rho**2)
    if form == "centered":
        init_dist = pm.Normal.dist(0, stationary)
        state = pm.AR("state", rho[None], tau, init_dist=init_dist, ar_order=1, dims="year")
    else:
        z = pm.Normal("state_z", dims="year")
        first = stationary * z[0]
        later_states = pytensor.scan(
            lambda shock, previous, rho: rho * previous + shock,
            sequences=tau * z[1:],
            outputs_info=first,
            non_sequences=rho,
            return_updates=False,
        )
        state = pm.Deterministic("state", pt.concatenate([first[None], later_states]), dims="year")
    pm.Poisson("y", pt.exp(pm.Normal("mu", 1, 1) + state), observed=data["value"])


@create_case("CAR", "nlme Wheat2")
def define_wheat(form: str) -> None:
    data = load_dataset("nlme", "Wheat2")
    add_factor("plot", data.index)
    cells = np.rint(data[["latitude", "longitude"]].to_numpy() / [4.3, 1.2])
    adjacency = (np.abs(cells[:, None] - cells).sum(axis=2) == 1).astype(float)
    car_kwargs = {"mu": np.zeros(len(data)), "W": adjacency, "alpha": 0.99, "dims": "plot"}
    tau = pm.HalfNormal("tau", 10)
    if form == "centered":
        soil = pm.CAR("soil", tau=tau**-2, **car_kwargs)
    else:
        soil = pm.Deterministic("soil", tau * pm.CAR("soil_z", tau=1, **car_kwargs), dims="plot")
    pm.Normal(
        "y", pm.Normal("mu", 25, 10) + soil, pm.HalfNormal("sigma", 5), observed=data["yield"]
    )


@create_case("ICAR, Poisson", "datasets quakes")
def define_quakes(form: str) -> None:
    data = load_dataset("datasets", "quakes")
    counts = np.histogram2d(data["lat"], data["long"], bins=7)[0]
    cells = np.argwhere(np.ones_like(counts))
    add_factor("cell", range(len(cells)))
    adjacency = (np.abs(cells[:, None] - cells).sum(axis=2) == 1).astype(int)
    tau = pm.HalfNormal("tau", 3)
    if form == "centered":
        # PyMC's density omits the normalizing term that depends on sigma.
        field = pm.ICAR("field", adjacency, tau, zero_sum_stdev=0.001 * tau, dims="cell")
        pm.Potential("normalizer", -(len(cells) - 1) * pt.log(tau))
    else:
        field = pm.Deterministic(
            "field", tau * pm.ICAR("field_z", adjacency, dims="cell"), dims="cell"
        )
    pm.Poisson("y", pt.exp(pm.Normal("mu", 0, 3) + field), observed=counts.ravel().astype(int))
