"""`run`: sample one model with one method and seed, and measure the result."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import pymc as pm
import xarray as xr
from pymc.model.core import BaseModel

from autorep.experiments.arguments import validate_list, validate_time_limit
from autorep.experiments.metrics import (
    METRICS,
    Row,
    compute_baseline_costs,
    compute_metrics,
    get_autorep_costs,
)
from autorep.experiments.subprocesses import ProcessDiedError, call_in_new_process
from autorep.options import METHODS as AUTOREP_METHODS
from autorep.options import Method, resolve_model, validate_choice

type Baseline = Literal["pm.sample", "pm.sample low-rank"]
type RunMethod = Method | Baseline

# The nutpie options of each baseline.
BASELINES: dict[str, dict[str, str]] = {
    "pm.sample": {},
    "pm.sample low-rank": {"adaptation": "low_rank"},
}
METHODS = (*AUTOREP_METHODS, *BASELINES)
_DEFAULT_SAMPLE_KWARGS = {"draws": 1000, "chains": 4, "progressbar": False, "quiet": True}


@dataclass(frozen=True)
class Run:
    """The result of `run`.

    Attributes
    ----------
    row : dict
        ``method``, ``seed``, ``status``, ``error`` and the metrics, such as ``ess_bulk``,
        ``rhat``, ``divergences``, ``gradients`` and ``seconds``. The keys are the same for every
        run. ``status`` is ``"ok"``, ``"failed"`` or ``"timeout"``; for the last two, ``error``
        gives the reason and the metrics are NaN. ``"ok"`` does not imply convergence.
        ``ess_per_gradient`` and ``ess_per_second`` use the smaller of bulk and tail ESS.
    idata : xarray.DataTree or None
        The trace, or None if ``status`` is not ``"ok"``.

    Examples
    --------
    >>> import pymc as pm
    >>> from autorep.experiments import run
    >>> with pm.Model() as model:
    ...     x = pm.Normal("x")
    >>> result = run(model, "pm.sample", seed=1, draws=100)
    >>> result.row["slowest"], result.idata["posterior"]["x"].shape
    ('x', (4, 100))
    """

    row: Row
    idata: xr.DataTree | None


def run(
    model: pm.Model,
    method: RunMethod,
    seed: int,
    *,
    variables: Sequence[str] | None = None,
    time_limit: float | None = None,
    **sample_kwargs: Any,
) -> Run:
    """Sample ``model`` once, and measure convergence and cost.

    Parameters
    ----------
    model : pymc.Model or bambi.Model
        The model to sample.
    method : str
        A method of `autorep.sample`, or a baseline: ``"pm.sample"`` or ``"pm.sample low-rank"``.
    seed : int
        The sampler's ``random_seed``.
    variables : sequence of str, optional
        The variables over which ESS and R-hat are computed. Defaults to the whole posterior.
    time_limit : float, optional
        The timeout in seconds. If given, sampling runs in a subprocess, whose startup time counts
        neither toward the timeout nor in the metrics.
    **sample_kwargs
        Passed to the sampler. The defaults for every method are ``draws=1000``, ``chains=4``,
        ``progressbar=False`` and ``quiet=True``.

    Returns
    -------
    Run
        The row of metrics and the trace. A timeout or an exception in the sampler is recorded in
        the row, and is not raised.

    Raises
    ------
    TypeError
        If ``variables`` is not a list, or ``sample_kwargs`` contains ``random_seed``.
    ValueError
        If ``method`` or a name in ``variables`` is unknown, or ``time_limit`` is not positive.

    Examples
    --------
    >>> import pymc as pm
    >>> from autorep.experiments import run
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    >>> result = run(model, "auto", seed=1, draws=500)
    >>> result.row["status"], result.row["draws"]
    ('ok', 2000)
    """
    validate_choice("method", method, METHODS)
    validate_time_limit(time_limit)
    if "random_seed" in sample_kwargs:
        raise TypeError(
            f"Pass the seed as `seed`, not as random_seed={sample_kwargs['random_seed']!r}."
        )
    if variables is not None:
        variables = _validate_variables(variables, model)
    task = partial(_sample_and_measure, model, method, seed, variables, sample_kwargs)
    if time_limit is None:
        return task()
    try:
        return call_in_new_process(task, time_limit)
    except TimeoutError as error:
        return _create_failed_run(method, seed, "timeout", str(error))
    except ProcessDiedError as error:
        return _create_failed_run(method, seed, "failed", str(error))


def format_exception(error: BaseException) -> str:
    """Return the text for a row's ``error`` column."""
    return f"{type(error).__name__}: {error}"


def _validate_variables(variables: Sequence[str], model: pm.Model) -> list[str]:
    names = validate_list("variables", variables)
    if isinstance(model, BaseModel):  # a Bambi model has no PyMC variables until it is built
        posterior_names = {variable.name for variable in model.unobserved_RVs}
        for name in names:
            if name not in posterior_names:
                raise ValueError(f"`variables`: the posterior has no variable named {name!r}.")
    return names


def _create_failed_run(
    method: RunMethod, seed: int, status: Literal["failed", "timeout"], error: str
) -> Run:
    row = {"method": method, "seed": seed, "status": status, "error": error}
    return Run(row | dict.fromkeys(METRICS, math.nan), None)


def _sample_and_measure(
    model: pm.Model,
    method: RunMethod,
    seed: int,
    variables: Sequence[str] | None,
    sample_kwargs: dict[str, Any],
) -> Run:
    sample_kwargs = _DEFAULT_SAMPLE_KWARGS | sample_kwargs
    sample = _get_sample_function(method)
    start_time = time.perf_counter()
    try:
        idata = sample(model=model, random_seed=seed, **sample_kwargs)
    except Exception as error:
        return _create_failed_run(method, seed, "failed", format_exception(error))
    seconds = time.perf_counter() - start_time
    # After Ctrl-C the samplers return a partial trace, which must not be recorded as complete.
    if idata["posterior"].sizes.get("draw", 0) < sample_kwargs["draws"]:
        raise KeyboardInterrupt
    for name in variables or ():
        if name not in idata["posterior"]:
            message = f"`variables`: the trace has no variable named {name!r}."
            return _create_failed_run(method, seed, "failed", message)

    if method in BASELINES:
        costs = compute_baseline_costs(idata, seconds) | {"method_used": method}
        idata = idata.drop_nodes(["warmup_posterior", "warmup_sample_stats"], errors="ignore")
    else:
        method_used = str(idata["autorep"].attrs["method"])
        costs = get_autorep_costs(idata, seconds) | {"method_used": method_used}
    row = {"method": method, "seed": seed, "status": "ok", "error": ""}
    return Run(row | compute_metrics(idata, costs, variables), idata)


def _get_sample_function(method: RunMethod) -> Callable[..., xr.DataTree]:
    if method in BASELINES:
        return partial(_sample_baseline, BASELINES[method])
    from autorep.api import sample  # slow to import, and a baseline does not need it

    return partial(sample, method=cast(Method, method))


def _sample_baseline(
    nutpie_options: dict[str, str], model: pm.Model, **sample_kwargs: Any
) -> xr.DataTree:
    if nutpie_options:
        sample_kwargs["nuts_sampler"] = "nutpie"
        sample_kwargs["nuts"] = nutpie_options | sample_kwargs.get("nuts", {})
    # The warm-up is kept only to count its leapfrog steps.
    sample_kwargs["discard_tuned_samples"] = False
    if isinstance(model, BaseModel):
        return pm.sample(model=model, **sample_kwargs)
    from autorep.api import restore  # slow to import, and needed only for a Bambi model

    return restore(pm.sample(model=resolve_model(model), **sample_kwargs), model)
