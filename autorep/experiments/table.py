"""The table of results, from a running study or from a store."""

import os
import re
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from autorep.experiments.metrics import Row
from autorep.experiments.result_store import Record, ResultStore

STANDARD_COLUMNS = ("model", "method", "seed", "status", "error")


def load_results(store: str | os.PathLike[str]) -> pd.DataFrame:
    """Read every run in a store, whichever release wrote it. The store is never modified.

    Parameters
    ----------
    store : str or path-like
        The directory that was passed to `study` as ``store``.

    Returns
    -------
    pandas.DataFrame
        One row per stored run, including failed runs and timeouts. The columns of `study` come
        first, then ``version_python``, ``version_autorep`` and one for each other recorded
        version. If a setting or a result already has such a name, the version column gets a
        trailing underscore. Values that a run did not record are NaN. Rows are sorted by model,
        settings, method, seed and versions. An empty directory gives a table without rows.
        The ESS ratios of autorep 0.1, which used bulk ESS, are recomputed from the smaller of
        bulk and tail ESS.

    Raises
    ------
    FileNotFoundError
        If ``store`` does not exist.
    NotADirectoryError
        If ``store`` is a file.
    ValueError
        If a run has a newer format than this release reads.

    Warns
    -----
    UserWarning
        For each JSON file that is skipped because it is corrupt or is not a stored run, and for
        an ESS ratio in a custom row of autorep 0.1 that cannot be recomputed.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from autorep.experiments import load_results, study
    >>> def compute_square(model, method, seed):
    ...     return {"square": model**2}
    >>> builders = {"number": lambda x: x}
    >>> with TemporaryDirectory() as store:
    ...     _ = study(builders, {"x": [3, 2]}, row=compute_square, store=store, progressbar=False)
    ...     table = load_results(store)
    >>> table[["model", "x", "status", "square"]]
        model  x status  square
    0  number  2     ok       4
    1  number  3     ok       9
    """
    records = sorted(ResultStore(Path(store)).load_records(), key=_compute_record_sort_key)
    table = build_table([record.labels for record in records], [record.row for record in records])
    versions = pd.DataFrame([record.versions for record in records])
    for name in versions:
        column = f"version_{name}".replace(" ", "_").replace("-", "_")
        while column in table:
            column += "_"
        table[column] = versions[name]
    return table


def build_table(labels: Sequence[Row], rows: Sequence[Row]) -> pd.DataFrame:
    """Join each run's ``labels`` (model, settings, method and seed) with its result in ``rows``."""
    if not rows:
        return pd.DataFrame(columns=STANDARD_COLUMNS, dtype="str").astype({"seed": "int64"})
    table = pd.DataFrame([row | run_labels for run_labels, row in zip(labels, rows, strict=True)])
    settings = [name for run_labels in labels for name in _select_settings(run_labels)]
    return table.reindex(columns=[*dict.fromkeys(["model", *settings, *STANDARD_COLUMNS, *table])])


def _select_settings(labels: Row) -> Row:
    return {name: value for name, value in labels.items() if name not in STANDARD_COLUMNS}


def _compute_record_sort_key(record: Record) -> tuple[Any, ...]:
    labels = record.labels
    settings = tuple(sorted(_select_settings(labels).items()))
    versions = tuple(
        tuple(int(number) for number in re.findall(r"\d+", record.versions.get(name, "")))
        for name in dict.fromkeys(["autorep", *record.versions])
    )
    return _compute_sort_key(
        (labels["model"], settings, labels["method"], labels["seed"], versions)
    )


def _compute_sort_key(value: Any) -> tuple[Any, ...]:
    """Define a total order over mixed types: numbers, strings, tuples, then the rest by repr."""
    if isinstance(value, Real) and value == value:  # NaN is unordered
        return 0, value
    if isinstance(value, str):
        return 1, value
    if isinstance(value, tuple):
        return 2, [_compute_sort_key(item) for item in value]
    return 3, repr(value)
