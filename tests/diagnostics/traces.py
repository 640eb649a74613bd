"""Synthetic draws and traces with known properties."""

import arviz as az
import numpy as np
from scipy.signal import lfilter

SAMPLE_SHAPE = (4, 1000)  # (chain, draw)


def generate_draws(*shape, autocorrelation=0.0, seed=0, chains=4, draws=1000):
    """Return AR(1) chains whose stationary distribution is the standard Normal."""
    noise = np.random.default_rng(seed).normal(size=(chains, draws, *shape))
    if not autocorrelation:
        return noise
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise, axis=1)


def shift_last_chain(draws):
    return draws + np.array([0, 0, 0, 0.6])[:, None]


def create_trace(posterior, *, coords=None, dims=None, **sample_stats):
    groups = {"posterior": posterior} | ({"sample_stats": sample_stats} if sample_stats else {})
    return az.from_dict(groups, coords=coords, dims=dims)
