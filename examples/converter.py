"""Betancourt's converter analysis in three steps, each with a posterior predictive check.

The test statistic is the sd of the gain between experiments, which one shared gain cannot explain.
"""

import numpy as np
import pymc as pm
from case_studies import build_converter_model, simulate_converter_data

import autorep

experiment, log_input, _, counts = simulate_converter_data()
membership = np.equal.outer(experiment, np.arange(21))


def compute_gain_sd(counts):
    return np.std(counts @ membership / (np.exp(log_input) @ membership), axis=-1)


for step in (1, 2, 3):
    with build_converter_model(step):
        idata = autorep.sample(random_seed=step, quiet=True)
        predicted = pm.sample_posterior_predictive(idata, random_seed=step, progressbar=False)
    predicted_sds = compute_gain_sd(predicted["posterior_predictive"]["count"].values)
    p_value = np.mean(predicted_sds > compute_gain_sd(counts))
    tau = f", tau = {float(idata['posterior']['tau'].mean()):.2f}" if step > 1 else ""
    print(f"Step {step}: {p_value:.0%} of predictions have a larger sd than the data{tau}")
