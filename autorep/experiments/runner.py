"""`study`: execute a grid of runs on an executor, and store each result when it completes."""

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd
import pymc as pm

from autorep.display import create_run_progress
from autorep.experiments.arguments import (
    validate_list,
    validate_seeds,
    validate_shared_kwargs,
    validate_time_limit,
)
from autorep.experiments.futures import TaskQueue
from autorep.experiments.jobs import (
    Job,
    RowFunction,
    compute_job_keys,
    create_error_row,
    create_jobs,
    execute_job,
)
from autorep.experiments.metrics import METRICS, Row
from autorep.experiments.result_store import ResultStore
from autorep.experiments.single_run import METHODS, RunMethod, run
from autorep.experiments.subprocesses import serialize_object
from autorep.experiments.table import STANDARD_COLUMNS, build_table
from autorep.options import validate_choice

type Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
type Methods = Iterable[str] | Mapping[str, Mapping[str, Any]]

_CORES_PER_RUN = 4  # one for each chain


def study(
    builders: Mapping[str, Callable[..., Any]],
    grid: Grid | None = None,
    *,
    methods: Methods = ("auto",),
    seeds: Iterable[int] = (0,),
    store: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    row: RowFunction | None = None,
    time_limit: float | None = None,
    retry: bool = False,
    progressbar: bool = True,
    **sample_kwargs: Any,
) -> pd.DataFrame:
    """Run every combination of builder, settings, method and seed, and return a row for each.

    Parameters
    ----------
    builders : mapping of str to callable
        Model-building functions by name, called as ``builder(**settings)``. A builder with a
        parameter named ``seed`` also receives the run's seed, for simulating data.
    grid : mapping of str to iterable, or iterable of mappings, optional
        The settings: lists of values by name, whose Cartesian product is used, or a list of dicts.
    methods : iterable of str, or mapping of str to mapping, default ("auto",)
        Methods of `run`, or keyword arguments of `run` by label, such as
        ``{"strict": {"method": "threshold", "threshold": 5}}``.
    seeds : iterable of int, default (0,)
        Distinct non-negative integers.
    store : str or path-like, optional
        The directory for results, created if necessary. A stored run is reused unless its model,
        data, settings, options, row function or software changed. See `load_results`.
    executor : concurrent.futures.Executor, optional
        By default each run uses a new local process, with one concurrent run per four cores.
    row : callable, optional
        ``row(model, method, seed, **sample_kwargs)`` returns a dict of columns that replace the
        metrics of `run`. ``model`` is the builder's return value, of any type.
    time_limit : float, optional
        The timeout of each run in seconds, including the call to its builder.
    retry : bool, default False
        Whether to repeat stored runs that failed or timed out.
    progressbar : bool, default True
        Whether to show the number of completed runs.
    **sample_kwargs
        Passed to every call of `run` or ``row``.

    Returns
    -------
    pandas.DataFrame
        The columns are ``model``, the settings, ``method``, ``seed``, ``status``, ``error`` and
        the metrics. ``status`` is as in `run`, or ``"lost"`` if the worker died or the task was
        canceled. A lost run is not stored, so the next call repeats it.

    Raises
    ------
    TypeError
        If an argument has the wrong type, if a builder does not accept its settings, or if
        ``sample_kwargs`` contains ``method``, ``seed`` or ``random_seed``.
    ValueError
        If a list is empty, a method is unknown, a seed is invalid or repeated, a setting has the
        name of a column, ``time_limit`` is not positive, or a stored run has a newer format.

    Warns
    -----
    UserWarning
        If a stored run is corrupt. The run is repeated.

    Examples
    --------
    >>> import pymc as pm
    >>> from autorep.experiments import study
    >>> def build_model(sigma):
    ...     with pm.Model() as model:
    ...         theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...         pm.Normal("y", theta, sigma, observed=[28, 8, -3, 7])
    ...     return model
    >>> table = study({"schools": build_model}, {"sigma": [1, 10]}, progressbar=False)
    >>> table[["model", "sigma", "method", "seed", "status"]]
         model  sigma method  seed status
    0  schools      1   auto     0     ok
    1  schools     10   auto     0     ok
    """
    validate_time_limit(time_limit)
    validate_shared_kwargs("study", sample_kwargs)
    if not isinstance(executor, Executor | None):
        raise TypeError(
            f"`executor` must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    options_by_label = _expand_methods(methods, sample_kwargs)
    if row is None:
        for options in options_by_label.values():
            validate_choice("method", options["method"], METHODS)
    metric_columns = METRICS if row is None else ()
    grid_points = _expand_grid(grid, reserved_names=(*STANDARD_COLUMNS, *metric_columns))
    seeds = validate_seeds(seeds)
    row_function = _compute_default_row if row is None else row
    jobs = list(
        create_jobs(builders, grid_points, options_by_label, seeds, row_function, time_limit)
    )
    result_store = None if store is None else ResultStore(Path(store))
    rows = _collect_rows(jobs, result_store, executor, metric_columns, retry, progressbar)
    return build_table([job.labels for job in jobs], rows)


def _compute_default_row(
    model: pm.Model, method: RunMethod, seed: int, **sample_kwargs: Any
) -> Row:
    return run(model, method, seed, **sample_kwargs).row


def _expand_grid(grid: Grid | None, reserved_names: tuple[str, ...]) -> list[Row]:
    """Return the settings of each grid point."""
    if grid is None or isinstance(grid, Mapping):
        axes = {name: validate_list(f"grid[{name!r}]", axis) for name, axis in (grid or {}).items()}
        grid = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    grid_points = validate_list("grid", grid)
    for settings in grid_points:
        if not isinstance(settings, Mapping):
            raise TypeError(f"Each item of `grid` must be a dict of settings, not {settings!r}.")
        for name in settings.keys() & reserved_names:
            raise ValueError(f"`grid`: the setting {name!r} has the name of a column. Rename it.")
    return [dict(settings) for settings in grid_points]


def _expand_methods(methods: Methods, sample_kwargs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return ``method`` and the row function's keyword arguments for each label."""
    options_by_label = {}
    for label in validate_list("methods", methods):
        overrides = methods[label] if isinstance(methods, Mapping) else {}
        if not isinstance(overrides, Mapping):
            raise TypeError(
                f"`methods[{label!r}]` must be a dict, such as {{'method': {overrides!r}}}, "
                f"not {overrides!r}."
            )
        options_by_label[label] = {"method": label, **sample_kwargs, **overrides}
    return options_by_label


def _collect_rows(
    jobs: Sequence[Job],
    store: ResultStore | None,
    executor: Executor | None,
    metric_columns: Sequence[str],
    retry: bool,
    progressbar: bool,
) -> list[Row]:
    """Return the row of each job, from the store if possible and otherwise by executing it."""
    keys: Sequence[str | None] = [None] * len(jobs)
    rows: dict[int, Row] = {}
    if store:
        store.directory.mkdir(parents=True, exist_ok=True)
        keys = compute_job_keys(jobs)
        for index, key in enumerate(keys):
            if key and (row := store.load_row(key)) and (row["status"] == "ok" or not retry):
                rows[index] = row

    pending_jobs = {index: job for index, job in enumerate(jobs) if index not in rows}
    with (
        create_run_progress(enabled=progressbar) as progress,
        closing(_execute_jobs(pending_jobs, executor)) as results,
    ):
        task_id = progress.add_task("Runs", total=len(jobs), completed=len(rows))
        for index, row in results:
            # Store the missing metrics as NaN, so that a store of failed runs has their columns.
            row |= {name: math.nan for name in metric_columns if name not in row}
            rows[index] = row
            if store and (key := keys[index]) and row["status"] != "lost":
                store.save_row(key, jobs[index], row)
            failure_count = sum(other["status"] != "ok" for other in rows.values())
            description = f"Runs ({failure_count} not ok)" if failure_count else "Runs"
            progress.update(task_id, advance=1, description=description)
    return [rows[index] for index in range(len(jobs))]


def _execute_jobs(jobs: Mapping[int, Job], executor: Executor | None) -> Generator[tuple[int, Row]]:
    """Yield the index and row of each job in order of completion."""
    # By default each thread waits on its own subprocess, so that a crash affects only one job.
    use_subprocess = executor is None
    pool = executor or ThreadPoolExecutor(max(1, (os.process_cpu_count() or 1) // _CORES_PER_RUN))
    tasks = TaskQueue[Row](pool)
    try:
        for index, job in jobs.items():
            try:
                # Serialized here, because some executors cannot pickle lambdas or functions that
                # were defined in a notebook.
                tasks.submit_task(index, execute_job, serialize_object(job), use_subprocess)
            except BrokenExecutor as submit_error:
                yield index, create_error_row("lost", submit_error)
        for index, future in tasks.iterate_completed():
            if future.cancelled():
                yield index, create_error_row("lost", CancelledError("the task was canceled"))
            elif error := future.exception():
                yield index, create_error_row("lost", error)
            else:
                yield index, future.result()
    finally:
        tasks.cancel_pending()
        if executor is None:
            pool.shutdown(wait=False)
