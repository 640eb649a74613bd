"""`diagnose`: the failed convergence checks of a trace, their causes, and advice."""

import math
import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from autorep.diagnostics.causes import Cause, describe_high_cost, find_causes
from autorep.diagnostics.convergence import ConvergenceResult, check_convergence
from autorep.diagnostics.draws import get_posterior
from autorep.diagnostics.evidence import collect_evidence
from autorep.options import resolve_model

_LINE_WIDTH = 96


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """The result of `autorep.diagnose`. Printing it gives a summary.

    Attributes
    ----------
    symptoms : dict of str to str
        A message for each failed check, by the name of the check: ``"divergences"``, ``"short"``,
        ``"stuck"``, ``"rhat"``, ``"ess_bulk"``, ``"ess_tail"``, ``"e_bfmi"`` or ``"tree_depth"``.
    causes : list of Cause
        The likely causes, starting with those that no reparameterization fixes.
    variables : pandas.DataFrame
        A row for each variable, with its largest ``rhat`` and its smallest ``ess_bulk`` and
        ``ess_tail``.
    chains : pandas.DataFrame
        A row for each chain, with ``divergences``, ``e_bfmi``, and the means of ``step_size``,
        ``tree_depth``, ``leapfrog_steps`` and ``at_max_depth``. A statistic that the sampler did
        not record has no column.
    notes : list of str
        A sentence for each check that passed only because its limit was relaxed for a large
        variable, and one if another sampler's run was slow for no reason in ``causes``.
    healthy : bool
        Whether every check passed.

    Examples
    --------
    >>> import arviz as az
    >>> import numpy as np
    >>> import autorep
    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> diagnosis = autorep.diagnose(az.from_dict({"posterior": {"x": draws}}))
    >>> diagnosis.healthy
    True
    >>> list(diagnosis.variables.columns)
    ['rhat', 'ess_bulk', 'ess_tail']
    """

    symptoms: dict[str, str]
    causes: list[Cause]
    variables: pd.DataFrame
    chains: pd.DataFrame
    notes: list[str]

    @property
    def healthy(self) -> bool:
        """Whether every check passed."""
        return not self.symptoms

    def __repr__(self) -> str:
        statistics = self._format_statistics()
        notes = ["Notes", *map(_format_bullet, self.notes)] if self.notes else []
        if self.healthy:
            return "\n".join([f"No problems found: {statistics}.", *notes])
        lines = ["Problems", *map(_format_bullet, self.symptoms.values())]
        for cause in self.causes:
            lines += ["Cause", _format_bullet(cause.evidence)]
            lines += ["Advice", _format_bullet(cause.advice)]
        return "\n".join([*lines, "Statistics", _format_bullet(f"{statistics}."), *notes])

    def _format_statistics(self) -> str:
        chains = self.chains.reindex(
            columns=["e_bfmi", "step_size", "tree_depth", "leapfrog_steps"]
        )
        values_by_template = {
            "R-hat {:.3f}": self.variables["rhat"].max(),
            "bulk ESS {:,.0f}": np.floor(self.variables["ess_bulk"].min()),
            "tail ESS {:,.0f}": np.floor(self.variables["ess_tail"].min()),
            "E-BFMI {:.2f}": chains["e_bfmi"].min(),
        }
        if not self.healthy:
            values_by_template |= {
                "step size {:.2g}": chains["step_size"].mean(),
                "tree depth {:.1f}": chains["tree_depth"].mean(),
                "{:,.0f} leapfrog steps per draw": chains["leapfrog_steps"].mean(),
            }
        parts = [
            template.format(value)
            for template, value in values_by_template.items()
            if math.isfinite(value)
        ]
        if "divergences" in self.chains and "divergences" not in self.symptoms:
            parts.insert(0, "no divergences")
        if len(chains) == 1:
            parts.append("no R-hat from one chain")
        return ", ".join(parts) or "none could be computed"


def diagnose(idata: xr.DataTree, model: pm.Model | None = None) -> Diagnosis:
    """Run convergence checks on a trace, and infer the cause of any that fail.

    The checks cover divergences, R-hat, bulk and tail ESS, E-BFMI and tree depth.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `autorep.sample`, or of `pymc.sample` with any sampler.
    model : pymc.Model or bambi.Model, optional
        The model that was sampled. It identifies the scale parameter of each effect, and flat or
        heavy-tailed priors. Without it, scale parameters are inferred from the draws; the
        enclosing model context is not used.

    Returns
    -------
    Diagnosis
        The failed checks, their likely causes with advice, and statistics by variable and chain.

    Raises
    ------
    TypeError
        If ``idata`` is not a DataTree, or ``model`` is not a PyMC or Bambi model.
    ValueError
        If ``idata`` has no posterior draws, or none of the variables of ``model``.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    ...     idata = pm.sample(random_seed=1, quiet=True)
    >>> diagnosis = autorep.diagnose(idata, model)
    >>> [(cause.kind, cause.variable) for cause in diagnosis.causes]
    [('funnel', 'tau')]
    """
    posterior = get_posterior(idata)
    if model is not None:
        model = resolve_model(model)
        if not any(name in posterior for name in model.named_vars):
            raise ValueError(
                "The posterior of `idata` has none of the variables of `model`. "
                f"Its variables are: {', '.join(map(str, posterior.data_vars))}."
            )
    return create_diagnosis(idata, model, check_convergence(idata))


def create_diagnosis(
    idata: xr.DataTree, model: pm.Model | None, convergence: ConvergenceResult
) -> Diagnosis:
    """Infer the causes of the checks that failed in ``convergence``."""
    causes = []
    if convergence.symptoms and "short" not in convergence.symptoms:
        causes = find_causes(collect_evidence(idata, model, convergence))
    variables = convergence.elements.groupby("variable", sort=False).agg(
        {"rhat": "max", "ess_bulk": "min", "ess_tail": "min"}
    )
    notes = convergence.describe_relaxed_limits()
    # Other causes have their own advice on autorep, or need a change of model first.
    is_unexplained = all(cause.kind in ("short", "step_size", "boundary") for cause in causes)
    is_other_sampler = "autorep" not in idata.children
    if is_unexplained and is_other_sampler and (note := describe_high_cost(convergence)):
        notes.append(note)
    return Diagnosis(convergence.symptoms, causes, variables, convergence.chains, notes)


def _format_bullet(text: str) -> str:
    return textwrap.fill(
        text, _LINE_WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
    )
