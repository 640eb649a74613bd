"""Compare three methods on nine groups, with low and high observation noise.

Completed runs are stored in ``build/experiment``, so an interrupted script resumes.
"""

import numpy as np
import pymc as pm

from autorep.experiments import study


def build_hierarchy(noise, seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(rng.normal(4.5, 3.5, 9), noise)
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5), shape=9)
        pm.Normal("y", theta, noise, observed=y)
    return model


table = study(
    {"hierarchy": build_hierarchy},
    {"noise": [0.1, 10]},
    methods=["centered", "noncentered", "auto"],
    seeds=[1],
    store="build/experiment",
)
columns = ["noise", "method", "status", "divergences", "ess_bulk", "ess_tail", "ess_per_gradient"]
print(table[columns].to_string(index=False))
