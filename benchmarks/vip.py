"""One run of pymc-extras' VIP. It requires an older PyMC, so it does not import autorep."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

# A different Numba version would overwrite the cache that the timed runs use.
os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={Path(sys.prefix, 'pytensor')}"

import pymc as pm
from pymc_extras.model.transforms.autoreparam import vip_reparametrize

from benchmarks.models import MODELS

ADVI_STEPS = 10_000  # the default of pm.fit; each costs one gradient


def main(model_name: str, seed: str, sample_kwargs_json: str, output_path: str) -> None:
    case = MODELS[model_name]
    centered = case.build_model("centered")
    start_time = time.perf_counter()
    model, vip = vip_reparametrize(centered, case.vip_variables)
    with model:
        vip.fit(ADVI_STEPS, random_seed=int(seed), progressbar=False)
        idata = pm.sample(
            chains=4,
            random_seed=int(seed),
            discard_tuned_samples=False,
            quiet=True,
            **json.loads(sample_kwargs_json),
        )
    step_count = sum(
        int(idata[g]["n_steps"].sum()) for g in ("warmup_sample_stats", "sample_stats")
    )
    costs = {"seconds": time.perf_counter() - start_time, "gradients": ADVI_STEPS + step_count}
    groups = {
        group: {name: values.to_numpy() for name, values in idata[group].data_vars.items()}
        for group in ("posterior", "sample_stats")
    }
    Path(output_path).write_bytes(pickle.dumps((groups, costs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
