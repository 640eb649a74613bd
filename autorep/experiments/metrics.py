"""The metrics of one trace: convergence, NUTS statistics and cost."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from autorep.diagnostics.convergence import ConvergenceResult, check_convergence
from autorep.diagnostics.sample_stats import count_leapfrog_steps, get_statistic

type Row = dict[str, Any]

# ESS is computed for this many elements of each variable, at 2 ms each, and for the worst few.
ESS_ELEMENT_COUNT = 200
# The denominator of each ratio.
COST_BY_RATIO = {"ess_per_gradient": "gradients", "ess_per_second": "seconds"}

_STAGE_COLUMNS = ("seconds_compile", "seconds_pilot", "seconds_sampling", "seconds_result")
METRICS = (
    *("method_used", "draws", "divergences", "ess_bulk", "slowest", "ess_tail", "rhat", "bfmi"),
    *("step_size", "tree_depth", "max_tree_depth", "gradients", "ess_per_gradient"),
    *("seconds", "ess_per_second", *_STAGE_COLUMNS),
)


def compute_metrics(
    idata: xr.DataTree,
    costs: Mapping[str, Any],
    variables: Sequence[str] | None,
    *,
    ess_element_count: float = ESS_ELEMENT_COUNT,
) -> Row:
    """Return the `METRICS` of a trace, with NaN for those that are not available.

    ``costs`` must contain ``seconds`` and ``gradients``. R-hat and ESS cover ``variables``.
    """
    convergence = check_convergence(idata, variables, ess_element_count=ess_element_count)
    metrics = dict.fromkeys(METRICS, math.nan) | dict(costs)
    metrics |= _summarize_elements(convergence) | _summarize_nuts(idata, convergence)
    metrics["draws"] = len(convergence.chains) * convergence.draw_count
    for ratio, cost in COST_BY_RATIO.items():
        metrics[ratio] = float(compute_ess(metrics)) / (metrics[cost] or math.nan)
    return {name: metrics[name] for name in METRICS}


def compute_ess(rows: Row | pd.DataFrame) -> Any:
    """Return the smaller of bulk and tail ESS, of one row or of each row of a table.

    Bulk ESS alone overstates antithetic draws, which improve a mean but not an interval.
    """
    return np.fmin(rows["ess_bulk"], rows["ess_tail"])


def get_autorep_costs(idata: xr.DataTree, seconds: float) -> Row:
    """Return the cost columns of a call to `autorep.sample` that took ``seconds``."""
    attrs = idata["autorep"].attrs
    return {
        "gradients": int(attrs["gradient_evals"]) if attrs["gradient_evals_complete"] else math.nan,
        "seconds": seconds,
        **{column: float(attrs[column]) for column in _STAGE_COLUMNS},
    }


def compute_baseline_costs(idata: xr.DataTree, seconds: float) -> Row:
    """Return the cost columns of a call to `pm.sample` that took ``seconds``.

    `pm.sample` records only its sampling time, and nearly all of the remainder is compilation.
    """
    sampling_seconds = float(idata["posterior"].attrs.get("sampling_time", math.nan))
    # The JAX samplers do not record their warm-up, and a partial count would overstate efficiency.
    step_count = count_leapfrog_steps(idata)
    return {
        "gradients": math.nan if step_count is None else step_count,
        "seconds": seconds,
        "seconds_compile": seconds - sampling_seconds,
        "seconds_pilot": 0.0,
        "seconds_sampling": sampling_seconds,
        "seconds_result": 0.0,
    }


def _summarize_elements(convergence: ConvergenceResult) -> Row:
    elements = convergence.elements.dropna(subset="ess_bulk")
    if elements.empty:
        return {}
    slowest = elements.nsmallest(1, "ess_bulk").iloc[0]
    return {
        "ess_bulk": float(slowest["ess_bulk"]),
        "slowest": slowest["label"],
        "ess_tail": float(elements["ess_tail"].min()),
        "rhat": float(elements["rhat"].max()),
    }


def _summarize_nuts(idata: xr.DataTree, convergence: ConvergenceResult) -> Row:
    chains = convergence.chains
    metrics: Row = {}
    if "divergences" in chains:
        metrics["divergences"] = int(chains["divergences"].sum())
    if "e_bfmi" in chains:
        metrics["bfmi"] = float(chains["e_bfmi"].min(skipna=False))
    if (step_size := get_statistic(idata, "step_size")) is not None:
        metrics["step_size"] = float(step_size.mean())
    if (tree_depth := get_statistic(idata, "tree_depth")) is not None:
        metrics["tree_depth"] = float(tree_depth.mean())
        metrics["max_tree_depth"] = int(tree_depth.max())
    return metrics
