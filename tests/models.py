"""Small models, data and options that test modules share, so that each model is compiled once."""

import numpy as np
import pymc as pm

import autorep

SCHOOL_NAMES = ["Choate", "Deerfield", "Andover", "Exeter", "Hotchkiss", "Lawrenceville"]
SHORT_RUN_OPTIONS = {"draws": 200, "chains": 2, "random_seed": 1, "quiet": True}
SIX_OBSERVATIONS = np.array([-1.5, -0.4, 0.0, 0.3, 0.9, 2.0])
TWELVE_OBSERVATIONS = np.random.default_rng(0).normal(1, 1, 12)


def generate_school_data(group_sizes=(1, 3, 10, 30, 60, 2), effect_scale=1.0, seed=0):
    """Return the school index and the score of each pupil."""
    rng = np.random.default_rng(seed)
    school_index = np.repeat(np.arange(len(group_sizes)), group_sizes)
    school_means = 1 + effect_scale * np.linspace(-1, 1, len(group_sizes))
    return school_index, rng.normal(school_means[school_index])


def build_schools_model(labels=SCHOOL_NAMES, data=None):
    """Return a centered Normal hierarchy; ``data`` is a result of `generate_school_data`."""
    school_index, score = data or generate_school_data()
    with pm.Model(coords={"school": labels, "pupil": range(len(score))}) as model:
        index = pm.Data("index", school_index, dims="pupil")
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfNormal("tau", 2)
        theta = pm.Normal("theta", mu, tau, dims="school")
        pm.Deterministic("best", theta.argmax())
        observed = pm.Data("score", score, dims="pupil")
        pm.Normal("y", theta[index], pm.HalfNormal("sigma", 2), observed=observed, dims="pupil")
    return model


def build_poisson_groups_model(group_count):
    """Return a centered hierarchy of log rates with a scale of 0.5, and one count per group."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(1, 0.5, group_count))
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 2)
        tau = pm.HalfNormal("tau", 1)
        theta = pm.Normal("theta", mu, tau, shape=group_count)
        pm.Poisson("y", pm.math.exp(theta), observed=counts)
    return model


def sample_posterior(model, seed=1, **options):
    return autorep.sample(model=model, random_seed=seed, quiet=True, **options).posterior
