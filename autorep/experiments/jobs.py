"""One run of a study: its definition, its key in the store, and its execution on a worker."""

import inspect
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from autorep.experiments.cache_keys import compute_cache_key
from autorep.experiments.metrics import Row
from autorep.experiments.single_run import BASELINES, format_exception
from autorep.experiments.subprocesses import call_in_new_process, deserialize_object
from autorep.experiments.versions import get_optional_versions, get_versions

type RowFunction = Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class Job:
    """One combination of builder, settings, method and seed.

    ``labels`` holds those four as table columns. ``options`` holds ``method`` and the keyword
    arguments of ``row_function``.
    """

    labels: Row
    build_model: Callable[[], Any]
    row_function: RowFunction
    options: dict[str, Any]
    time_limit: float | None
    versions: dict[str, str]


def create_jobs(
    builders: Mapping[str, Callable[..., Any]],
    grid_points: Sequence[Row],
    options_by_label: Mapping[str, dict[str, Any]],
    seeds: Sequence[int],
    row_function: RowFunction,
    time_limit: float | None,
) -> Iterator[Job]:
    """Yield a job for each builder, grid point, method and seed."""
    if not (isinstance(builders, Mapping) and builders and all(map(callable, builders.values()))):
        raise TypeError(
            '`builders` must be a dict of functions by name, such as {"radon": build_radon}, '
            f"not {builders!r}."
        )
    for (name, builder), settings in itertools.product(builders.items(), grid_points):
        builders_by_seed = _bind_builder(name, builder, settings, seeds)
        for (label, options), seed in itertools.product(options_by_label.items(), seeds):
            labels = {"model": name, **settings, "method": label, "seed": seed}
            versions = _get_required_versions(options) | get_optional_versions()
            yield Job(labels, builders_by_seed[seed], row_function, options, time_limit, versions)


def compute_job_keys(jobs: Sequence[Job]) -> list[str | None]:
    """Return each job's key in the store, or None if its builder raises an exception.

    The key covers the built model and not the builder's code, because a builder can read files.
    """
    model_keys: dict[Callable[[], Any], str | None] = {}
    for build_model in dict.fromkeys(job.build_model for job in jobs):
        try:
            model = build_model()
        except Exception:  # the job raises the same exception, and records it in its row
            model_keys[build_model] = None
        else:
            model_keys[build_model] = compute_cache_key(model)
    keys = []
    for job in jobs:
        model_key = model_keys[job.build_model]
        inputs = [job.labels, job.row_function, job.options, job.time_limit, job.versions]
        keys.append(None if model_key is None else compute_cache_key([model_key, *inputs]))
    return keys


def execute_job(serialized_job: bytes, use_subprocess: bool) -> Row:
    """Return a job's row. This is the task that an executor runs."""
    job = deserialize_object(serialized_job)
    if not use_subprocess and job.time_limit is None:
        return _execute_in_process(job)
    try:
        return call_in_new_process(partial(_execute_in_process, job), job.time_limit)
    except TimeoutError as error:
        return {"status": "timeout", "error": str(error)}


def create_error_row(status: Literal["failed", "lost"], error: BaseException) -> Row:
    return {"status": status, "error": format_exception(error)}


def _bind_builder(
    name: str, builder: Callable[..., Any], settings: Row, seeds: Sequence[int]
) -> dict[int, partial[Any]]:
    """Bind the arguments for each seed. Without a ``seed`` parameter, all share one partial."""
    signature = inspect.signature(builder)
    if "seed" in signature.parameters:
        builders_by_seed = {seed: partial(builder, **settings, seed=seed) for seed in seeds}
    else:
        builders_by_seed = dict.fromkeys(seeds, partial(builder, **settings))
    try:
        signature.bind(**builders_by_seed[seeds[0]].keywords)
    except TypeError as error:
        raise TypeError(f"The builder {name!r} cannot take {settings}: {error}.") from None
    return builders_by_seed


def _get_required_versions(options: Mapping[str, Any]) -> dict[str, str]:
    return get_versions(is_baseline=options["method"] in BASELINES)


def _execute_in_process(job: Job) -> Row:
    _check_worker_versions(job)
    row = _compute_row(job)
    _check_worker_versions(job)  # the run may have imported an optional package
    return row


def _check_worker_versions(job: Job) -> None:
    """Compare optional packages only once imported: a worker need not have those it never uses."""
    imported_versions = {
        name: version for name, version in get_optional_versions().items() if name in sys.modules
    }
    for name, version in (_get_required_versions(job.options) | imported_versions).items():
        if version != job.versions[name]:
            raise RuntimeError(
                f"The worker has {name} {version}; the study has {job.versions[name]}."
            )


def _compute_row(job: Job) -> Row:
    kwargs = dict(job.options)
    method = kwargs.pop("method")
    try:
        columns = job.row_function(job.build_model(), method, job.labels["seed"], **kwargs)
        if not isinstance(columns, Mapping):
            raise TypeError(f"The `row` function must return a dict, not {type(columns).__name__}.")
        for name in columns.keys() & (job.labels.keys() - {"method", "seed"}):
            raise ValueError(f"The `row` function's column {name!r} has the name of a setting.")
        # The JSON round trip makes a new row equal to the same row read from the store.
        row = {"status": "ok", "error": "", **columns}
        return json.loads(json.dumps(row, default=_convert_array))
    except Exception as error:
        return create_error_row("failed", error)


def _convert_array(value: object) -> object:
    """Convert a NumPy array or scalar to the Python types that JSON supports."""
    if not hasattr(value, "tolist"):
        raise TypeError(
            "The `row` function's values must be numbers, strings, lists or arrays, "
            f"not {type(value).__name__}."
        )
    return value.tolist()
