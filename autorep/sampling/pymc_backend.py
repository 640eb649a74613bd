"""The final run with ``pm.sample``, for other samplers and for models that nutpie cannot run."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from autorep.cost import CostTracker
from autorep.options import Initvals, RunOptions
from autorep.sampling.trace import select_variables


def sample_with_pymc(
    model: pm.Model,
    initvals: Initvals,
    jacobian_name: str,
    variable_names: Sequence[str],
    options: RunOptions,
    rng: np.random.Generator,
    cost: CostTracker,
) -> xr.DataTree:
    """Sample ``model``, and return the variables ``variable_names``.

    A reparameterized model must have its log Jacobian as the Deterministic ``jacobian_name``.
    """
    if isinstance(initvals, Sequence) and _may_use_nutpie(options):
        initvals = initvals[0]  # PyMC passes nutpie one initial point for all chains
    start_time = perf_counter()
    with cost.time_stage("sampling"):
        idata = pm.sample(
            options.draws,
            model=model,
            chains=options.chains,
            cores=options.cores,
            blas_cores=options.blas_cores,
            random_seed=int(rng.integers(2**31)),
            initvals=initvals,
            var_names=[name for name in [*variable_names, jacobian_name] if name in model],
            nuts_sampler=options.nuts_sampler,
            progressbar=options.progressbar,
            quiet=options.quiet,
            discard_tuned_samples=False,  # the warm-up's gradients are counted
            compute_convergence_checks=False,
            **_collect_optional_kwargs(options),
        )
    # As for a baseline, the time that `pm.sample` does not report as sampling is compilation.
    seconds = perf_counter() - start_time
    compile_seconds = seconds - idata["posterior"].attrs.get("sampling_time", seconds)
    cost.seconds_by_stage["sampling"] -= compile_seconds
    cost.seconds_by_stage["compile"] += compile_seconds
    cost.add_leapfrog_steps(idata)
    # PyMC stores NumPyro's potential energy, which is minus the log density, as `lp`.
    _subtract_log_jacobian(idata, jacobian_name, -1 if options.nuts_sampler == "numpyro" else 1)
    if options.discard_tuned_samples:
        idata = idata.drop_nodes(["warmup_posterior", "warmup_sample_stats"], errors="ignore")
    return select_variables(idata, variable_names)


def _may_use_nutpie(options: RunOptions) -> bool:
    if options.nuts_sampler is None:
        return "backend" in options.pymc_kwargs or "compile_kwargs" in options.pymc_kwargs
    return options.nuts_sampler == "nutpie"


def _collect_optional_kwargs(options: RunOptions) -> dict[str, Any]:
    """Return the arguments that are omitted unless the user gave them."""
    kwargs = dict(options.pymc_kwargs)
    if options.tune is not None:
        kwargs["tune"] = options.tune
    if options.nuts_options:
        kwargs["nuts"] = dict(options.nuts_options)
    if options.progressbar_theme:
        kwargs["progressbar_theme"] = options.progressbar_theme
    return kwargs


def _subtract_log_jacobian(idata: xr.DataTree, jacobian_name: str, sign: int) -> None:
    """Convert the log density in the statistics to that of the original model."""
    for prefix in ("", "warmup_"):
        draws = idata.children.get(prefix + "posterior")
        statistics = idata.children.get(prefix + "sample_stats")
        if draws is not None and statistics is not None and jacobian_name in draws:
            for name in {"lp", "logp"}.intersection(statistics.data_vars):
                statistics[name] = statistics[name] - sign * draws[jacobian_name]
