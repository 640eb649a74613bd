"""The convergence checks and their limits, shared by sample, diagnose, compare and experiments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtri

from autorep.diagnostics.draws import (
    format_element_label,
    get_element_draws,
    is_varying,
    iterate_numeric_draws,
    select_spaced_indices,
)
from autorep.diagnostics.sample_stats import summarize_chains
from autorep.diagnostics.screening import select_worst_indices

type ConvergenceStatus = Literal["ok", "diverged", "not converged"]

MAX_RHAT = 1.01
MIN_ESS_PER_CHAIN = 100
MIN_BFMI = 0.3
MAX_DEPTH_HIT_RATE = 0.05  # as in PyMC
MAX_DIVERGENCE_RATE = 0.001  # for the status; a single divergence is already a symptom

_MAX_DISPLAYED_RHAT = 100
_MIN_DRAW_COUNT = 4  # ArviZ's minimum per chain
_TAIL_PROBABILITIES = (0.05, 0.95)
# The limits of a variable with more elements than this are corrected for multiple comparisons.
_MAX_UNCORRECTED_SIZE = 10
_RHAT_FALSE_POSITIVE_RATE = 0.01
# Draws per effective draw that a converged NUTS run stays below, also for squared deviations.
_MAX_AUTOCORRELATION_TIME = 3.0
# The variance of the log of an ESS estimate is about this constant divided by the ESS.
_LOG_ESS_VARIANCE_FACTOR = 20

_NONCONVERGENCE_CHECKS = frozenset({"short", "stuck", "rhat", "ess_bulk", "ess_tail", "e_bfmi"})
_CHECKS_LOGGED_BY_SAMPLE = frozenset({"divergences", "short", "stuck", "rhat", "ess_bulk"})


@dataclass(frozen=True, eq=False)
class ConvergenceResult:
    """The outcome of `check_convergence`.

    Attributes
    ----------
    elements
        The table of `compute_worst_diagnostics`, with each element's ``label``, the ``size`` of
        its variable, its ``rhat_limit`` and ``ess_limit``, and the flags ``has_high_rhat``,
        ``has_low_ess_bulk`` and ``has_low_ess_tail``.
    chains
        The table of `summarize_chains`.
    draw_count
        The number of draws per chain.
    symptoms
        A message for each failed check, by the name of the check.
    """

    elements: pd.DataFrame
    chains: pd.DataFrame
    draw_count: int
    symptoms: dict[str, str]

    @property
    def status(self) -> ConvergenceStatus:
        """The verdict. Reaching the maximum tree depth affects only efficiency, and is ignored."""
        divergence_count = self.chains["divergences"].sum() if "divergences" in self.chains else 0
        if divergence_count > MAX_DIVERGENCE_RATE * (len(self.chains) * self.draw_count):
            return "diverged"
        return "ok" if _NONCONVERGENCE_CHECKS.isdisjoint(self.symptoms) else "not converged"

    def describe_relaxed_limits(self) -> list[str]:
        """Return a sentence for each check that passed only because its limit was relaxed."""
        if self.elements.empty:
            return []
        sentences = []
        worst = self.elements.nlargest(1, "rhat").iloc[0]
        if "rhat" not in self.symptoms and worst["rhat"] > MAX_RHAT:
            sentences.append(
                f"R-hat is {format_rhat(worst['rhat'])} for {worst['label']}, which chance "
                f"explains among {worst['size']:,} elements: their limit is raised from "
                f"{MAX_RHAT} to {format_rhat(worst['rhat_limit'])}."
            )
        required_ess = MIN_ESS_PER_CHAIN * len(self.chains)
        for kind in ("bulk", "tail"):
            column = f"ess_{kind}"
            worst = self.elements.nsmallest(1, column).iloc[0]
            if column not in self.symptoms and worst[column] < required_ess:
                sentences.append(
                    f"{kind.capitalize()} ESS is {math.floor(worst[column]):,} for "
                    f"{worst['label']}, which chance explains among {worst['size']:,} elements: "
                    f"their limit is lowered from {required_ess:,} to "
                    f"{math.floor(worst['ess_limit']):,}."
                )
        return sentences


def check_convergence(
    idata: xr.DataTree, var_names: Sequence[str] | None = None, *, ess_element_count: float = 0
) -> ConvergenceResult:
    """Run every check. R-hat and ESS cover ``var_names``, by default the whole posterior.

    ``ess_element_count`` is passed to `compute_worst_diagnostics`.
    """
    posterior = idata["posterior"].to_dataset()
    if var_names is not None:
        posterior = posterior[list(var_names)]
    draw_count = posterior.sizes["draw"]
    elements = _flag_elements(compute_worst_diagnostics(posterior, ess_element_count), posterior)
    chains = summarize_chains(idata)
    messages = {
        "divergences": _check_divergences(chains, draw_count),
        "short": _check_draw_count(draw_count),
        "stuck": _check_variation(posterior, elements),
        "rhat": _check_rhat(elements),
        "ess_bulk": _check_ess(elements, "bulk", len(chains)),
        "ess_tail": _check_ess(elements, "tail", len(chains)),
        "e_bfmi": _check_bfmi(chains),
        "tree_depth": _check_tree_depth(chains),
    }
    symptoms = {name: message for name, message in messages.items() if message}
    return ConvergenceResult(elements, chains, draw_count, symptoms)


def list_convergence_problems(idata: xr.DataTree) -> list[str]:
    """Return the messages that `sample` logs: those on divergences, R-hat and bulk ESS."""
    symptoms = check_convergence(idata).symptoms
    return [message for name, message in symptoms.items() if name in _CHECKS_LOGGED_BY_SAMPLE]


def compute_worst_diagnostics(posterior: xr.Dataset, ess_element_count: float = 0) -> pd.DataFrame:
    """Compute ArviZ's R-hat, bulk ESS and tail ESS for the worst few elements of each variable.

    The columns are ``variable``, ``index`` (a tuple of integers), ``rhat``, ``ess_bulk`` and
    ``ess_tail`` (at the 5% and 95% quantiles). Constant and non-finite elements have no row, and
    the table is empty with fewer than four draws per chain. R-hat is NaN for a single chain.

    The screening can miss the smallest ESS of well-mixed elements by a fifth. So up to
    ``ess_element_count`` evenly spaced elements of each variable also get a row, without R-hat.
    """
    from arviz_stats.base import array_stats  # slow to import

    rows = []
    for name, variable_draws in iterate_numeric_draws(posterior):
        if variable_draws.shape[1] < _MIN_DRAW_COUNT:
            continue
        worst_indices = set(select_worst_indices(variable_draws))
        spaced_indices = select_spaced_indices(variable_draws, ess_element_count)
        for index in sorted(worst_indices | spaced_indices):
            draws = get_element_draws(variable_draws, index)
            if not is_varying(draws):
                continue
            draws = draws.astype(float)
            has_rhat = len(draws) > 1 and index in worst_indices
            with np.errstate(all="ignore"):  # a stuck chain has zero variance
                rhat = array_stats.rhat(draws) if has_rhat else np.nan
                ess_bulk = array_stats.ess(draws, method="bulk")
                ess_tail = array_stats.ess(draws, method="tail", prob=_TAIL_PROBABILITIES)
            rows.append((name, index, float(rhat), float(ess_bulk), float(ess_tail)))
    table = pd.DataFrame(rows, columns=["variable", "index", "rhat", "ess_bulk", "ess_tail"])
    return table.astype({"rhat": float, "ess_bulk": float, "ess_tail": float})


def format_rhat(rhat: float) -> str:
    """Format R-hat with three decimals. Stuck chains give arbitrarily large values."""
    return f"{rhat:.3f}" if rhat < _MAX_DISPLAYED_RHAT else f"over {_MAX_DISPLAYED_RHAT}"


def _flag_elements(table: pd.DataFrame, posterior: xr.Dataset) -> pd.DataFrame:
    """Add labels, limits and flags to the table of `compute_worst_diagnostics`.

    The worst of thousands of converged elements fails the usual limits by chance, so the limits
    are relaxed as the size of the variable increases.
    """
    chain_count = posterior.sizes["chain"]
    draw_count = posterior.sizes["draw"]
    sizes = [posterior[name].size // (chain_count * draw_count) for name in table["variable"]]
    rhat_limits = np.array([_compute_rhat_limit(size, chain_count, draw_count) for size in sizes])
    ess_limits = np.array([_compute_ess_limit(size, chain_count) for size in sizes])
    return table.assign(
        label=[
            format_element_label(posterior[name], index)
            for name, index in zip(table["variable"], table["index"], strict=True)
        ],
        size=sizes,
        rhat_limit=rhat_limits,
        ess_limit=ess_limits,
        has_high_rhat=table["rhat"] > rhat_limits,
        has_low_ess_bulk=table["ess_bulk"] < ess_limits,
        has_low_ess_tail=table["ess_tail"] < ess_limits,
    )


def _compute_rhat_limit(element_count: int, chain_count: int, draw_count: int) -> float:
    """Return `MAX_RHAT`, or the 99% quantile of the largest R-hat of converged elements."""
    if element_count <= _MAX_UNCORRECTED_SIZE:
        return MAX_RHAT
    # between-chain / within-chain variance = autocorrelation time * chi-square / degrees of freedom
    degrees_of_freedom = 2 * chain_count - 1
    chi_square = chdtri(degrees_of_freedom, _RHAT_FALSE_POSITIVE_RATE / element_count)
    variance_ratio = _MAX_AUTOCORRELATION_TIME * chi_square / degrees_of_freedom
    return max(MAX_RHAT, math.sqrt(1 + (variance_ratio - 1) / (draw_count // 2)))


def _compute_ess_limit(element_count: int, chain_count: int) -> float:
    """Return the required ESS, reduced by the error of the minimum of many ESS estimates."""
    required_ess = MIN_ESS_PER_CHAIN * chain_count
    log_ess_sd = math.sqrt(_LOG_ESS_VARIANCE_FACTOR / required_ess)
    expected_max_z_score = math.sqrt(2 * math.log(max(1, element_count / _MAX_UNCORRECTED_SIZE)))
    return required_ess * math.exp(-log_ess_sd * expected_max_z_score)


def _check_divergences(chains: pd.DataFrame, draw_count: int) -> str | None:
    if "divergences" not in chains or not chains["divergences"].any():
        return None
    return f"{chains['divergences'].sum():,} of {len(chains) * draw_count:,} draws diverged."


def _check_draw_count(draw_count: int) -> str | None:
    if draw_count >= _MIN_DRAW_COUNT:
        return None
    return f"Convergence cannot be checked on fewer than {_MIN_DRAW_COUNT} draws per chain."


def _check_variation(posterior: xr.Dataset, elements: pd.DataFrame) -> str | None:
    if elements.empty and posterior.data_vars and posterior.sizes["draw"] >= _MIN_DRAW_COUNT:
        return "No variable has finite draws that vary."
    return None


def _check_rhat(elements: pd.DataFrame) -> str | None:
    flagged = elements[elements["has_high_rhat"]]
    if flagged.empty:
        return None
    worst = flagged.nlargest(1, "rhat").iloc[0]
    rhat = format_rhat(worst["rhat"])
    return f"R-hat is {rhat} for {worst['label']}; it should be under {MAX_RHAT}."


def _check_ess(
    elements: pd.DataFrame, kind: Literal["bulk", "tail"], chain_count: int
) -> str | None:
    column = f"ess_{kind}"
    flagged = elements[elements[f"has_low_{column}"]]
    if flagged.empty:
        return None
    worst = flagged.nsmallest(1, column).iloc[0]
    return (
        f"{kind.capitalize()} ESS is {math.floor(worst[column]):,} for {worst['label']}; "
        f"it should be at least {MIN_ESS_PER_CHAIN * chain_count:,}."
    )


def _check_bfmi(chains: pd.DataFrame) -> str | None:
    if "e_bfmi" in chains and (bfmi := chains["e_bfmi"].min()) < MIN_BFMI:
        chain = chains["e_bfmi"].idxmin()
        return f"E-BFMI is {bfmi:.2f} in chain {chain}; it should be over {MIN_BFMI}."
    return None


def _check_tree_depth(chains: pd.DataFrame) -> str | None:
    if "at_max_depth" in chains and (rate := chains["at_max_depth"].mean()) > MAX_DEPTH_HIT_RATE:
        return f"{rate:.0%} of the draws reached the maximum tree depth."
    return None
