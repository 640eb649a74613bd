"""`compare`: run several methods on one model, check each run, and rank the methods."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr

from autorep.comparison.agreement import QuantileDiscrepancy, compute_discrepancies
from autorep.comparison.report import Report
from autorep.diagnostics.convergence import check_convergence
from autorep.diagnostics.diagnosis import create_diagnosis
from autorep.display import create_run_progress
from autorep.experiments.arguments import validate_list, validate_seeds, validate_shared_kwargs
from autorep.experiments.metrics import ESS_ELEMENT_COUNT, Row, compute_ess
from autorep.experiments.single_run import METHODS, Run, RunMethod, run
from autorep.options import resolve_model, validate_choice

_DEFAULT_METHODS: tuple[RunMethod, ...] = (
    "original",
    "centered",
    "noncentered",
    "threshold",
    "partial",
    "conditional",
)
_MAX_SYMPTOMS_PER_NOTE = 2


def compare(
    model: pm.Model | None = None,
    *,
    methods: Sequence[RunMethod] = _DEFAULT_METHODS,
    seeds: Sequence[int] = (0,),
    time_limit: float | None = None,
    progressbar: bool = True,
    **sample_kwargs: Any,
) -> Report:
    """Sample one model with several methods, and rank those that converge and agree.

    Methods are ranked by their median ESS per gradient evaluation, where ESS is the smaller of
    bulk and tail ESS. A method has no rank if one of its runs fails, diverges, does not converge,
    or disagrees with the converged runs. ESS per second excludes compilation.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        The model to sample. Defaults to the enclosing model context.
    methods : sequence of str, optional
        Methods of `autorep.sample`, or the baselines ``"pm.sample"`` and ``"pm.sample low-rank"``.
        Defaults to every method of `autorep.sample` except ``"auto"``.
    seeds : sequence of int, default (0,)
        Distinct non-negative integers. Each method runs once with each seed.
    time_limit : float, optional
        The timeout of each run in seconds. If given, each run uses a subprocess.
    progressbar : bool, default True
        Whether to show one progress bar for all runs.
    **sample_kwargs
        Passed to every run, for example ``draws``, ``tune``, ``chains`` and ``target_accept``.

    Returns
    -------
    Report
        The table of runs and their traces. A timeout or an exception in a sampler is recorded in
        the table, and is not raised.

    Raises
    ------
    TypeError
        If there is no model, if ``methods`` or ``seeds`` is not a list, or if ``sample_kwargs``
        contains ``method``, ``seed``, ``random_seed`` or ``plan``.
    ValueError
        If ``methods`` or ``seeds`` is empty or has an invalid or repeated item, or if
        ``time_limit`` is not positive.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    >>> report = autorep.compare(model, methods=["original", "conditional"], progressbar=False)
    >>> report.best
    'conditional'
    """
    pymc_model = resolve_model(model)
    methods = _validate_methods(methods)
    seeds = validate_seeds(seeds)
    validate_shared_kwargs("compare", sample_kwargs)
    if "plan" in sample_kwargs:
        raise TypeError("compare() takes no `plan`, because each method creates its own.")
    if model is None:
        model = pymc_model
    # `create_report` checks each run, so the sampler's own warnings would be redundant.
    run_kwargs: dict[str, Any] = {"compute_convergence_checks": False} | sample_kwargs
    combinations = [(method, seed) for method in methods for seed in seeds]
    runs = []
    with create_run_progress(enabled=progressbar, use_stderr=True) as progress:
        task_id = progress.add_task("Comparing", total=len(combinations))
        for method, seed in combinations:
            progress.update(task_id, description=f"Comparing: {method}, seed {seed}")
            runs.append(run(model, method, seed, time_limit=time_limit, **run_kwargs))
            progress.update(task_id, advance=1, description="Comparing")
    return create_report(pymc_model, runs, sample_kwargs)


def create_report(model: pm.Model, runs: Sequence[Run], settings: dict[str, Any]) -> Report:
    """Assign each run its status, and rank the methods."""
    rows = []
    completed: list[tuple[Row, xr.DataTree]] = []
    for result in runs:
        row = dict(result.row)
        row |= {"note": row.pop("error"), "disagreement": math.nan}
        rows.append(row)
        if result.idata is not None:
            row |= _create_convergence_columns(result.idata, model, settings.get("variables"))
            completed.append((row, result.idata))
    discrepancies = compute_discrepancies(
        [idata["posterior"].to_dataset() for _, idata in completed],
        [row["status"] == "ok" for row, _ in completed],
    )
    for (row, _), discrepancy in zip(completed, discrepancies, strict=True):
        if discrepancy is not None:
            row |= _create_agreement_columns(discrepancy, row["note"])
    traces = {(row["method"], row["seed"]): idata for row, idata in completed}
    table = pd.DataFrame(rows)
    # Runs share compilation caches, so including compilation would favor the later runs. It is
    # unknown for a baseline whose sampler does not report its time.
    seconds = table["seconds"] - table["seconds_compile"].fillna(0)
    table["ess_per_second"] = compute_ess(table) / seconds
    return Report(_rank_methods(table), traces, model, settings)


def _validate_methods(methods: Sequence[RunMethod]) -> list[RunMethod]:
    methods = validate_list("methods", methods)
    for method in methods:
        validate_choice("method", method, METHODS)
    if len(set(methods)) < len(methods):
        raise ValueError(f"`methods` must be distinct, not {methods!r}.")
    return methods


def _create_convergence_columns(
    idata: xr.DataTree, model: pm.Model, variables: Sequence[str] | None
) -> Row:
    """Return a completed run's ``status`` and ``note``."""
    convergence = check_convergence(idata, variables, ess_element_count=ESS_ELEMENT_COUNT)
    if convergence.status == "ok":
        # The table shows the worst R-hat and ESS, so explain any that appear to fail.
        return {"status": "ok", "note": " ".join(convergence.describe_relaxed_limits())}
    sentences = list(convergence.symptoms.values())[:_MAX_SYMPTOMS_PER_NOTE]
    sentences += [cause.evidence for cause in create_diagnosis(idata, model, convergence).causes]
    return {"status": convergence.status, "note": " ".join(sentences)}


def _create_agreement_columns(discrepancy: QuantileDiscrepancy, note: str) -> Row:
    columns: Row = {"disagreement": discrepancy.z_score}
    if discrepancy.is_significant:
        columns |= {"status": "biased", "note": f"{discrepancy} {note}".strip()}
    return columns


def _rank_methods(table: pd.DataFrame) -> pd.DataFrame:
    """Sort by median ESS per gradient, and add a ``rank`` for methods whose runs are all ok."""
    is_valid = (table["status"] == "ok").groupby(table["method"], sort=False).all()
    # ESS per second orders the methods without a gradient count, such as a baseline on JAX.
    criteria = ["ess_per_gradient", "ess_per_second"]
    methods = table.groupby("method", sort=False)[criteria].median().assign(is_valid=is_valid)
    methods = methods.sort_values(["is_valid", *criteria], ascending=False, kind="stable")
    ranks = pd.Series(range(1, len(methods) + 1), methods.index)
    table = table.sort_values("method", key=lambda names: names.map(ranks), kind="stable")
    table.insert(0, "rank", table["method"].map(ranks[methods["is_valid"]]).astype("Int64"))
    return table.reset_index(drop=True)
