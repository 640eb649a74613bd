"""Completed runs on disk: one JSON file each, named by a hash of the run's inputs."""

import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autorep.experiments.jobs import Job
from autorep.experiments.metrics import COST_BY_RATIO, Row, compute_ess
from autorep.plan.serialization import write_file_atomically

_FORMAT_VERSION = 1
# The numerator of a row's ratios. autorep 0.1 used bulk ESS, and did not write this field.
_ESS_DEFINITION = "min(bulk, tail)"
_RECORD_FILE_NAME = re.compile(r"[0-9a-f]{32}\.json")
_NUMPY_SCALAR_REPR = re.compile(r"np\.(u?int(?:8|16|32|64)|float(?:16|32))\(([^()]+)\)")


@dataclass(frozen=True)
class Record:
    """A stored run. ``labels`` holds its model name, settings, method and seed."""

    labels: Row
    row: Row
    versions: dict[str, str]


class CorruptRecordError(Exception):
    """The file's content is not a valid record."""


@dataclass(frozen=True)
class ResultStore:
    """A directory of records."""

    directory: Path

    def load_row(self, key: str) -> Row | None:
        """Return the stored row, or None if its record is missing or corrupt."""
        path = self.directory / f"{key}.json"
        try:
            return _read_record(path).row
        except FileNotFoundError:
            return None
        except CorruptRecordError:
            warnings.warn(f"{path} is corrupt, so its run is repeated.", stacklevel=2)
            return None

    def load_records(self) -> list[Record]:
        """Read all valid records, sorted by file name. Hidden files are incomplete writes."""
        records = []
        for path in sorted(self.directory.iterdir()):
            if path.suffix != ".json" or path.name.startswith(".") or not path.is_file():
                continue
            if not _RECORD_FILE_NAME.fullmatch(path.name):
                warnings.warn(f"Skipped {path}: its name is not the key of a run.", stacklevel=3)
                continue
            try:
                records.append(_read_record(path))
            except CorruptRecordError as error:
                warnings.warn(f"Skipped the corrupt file {path}: {error}.", stacklevel=3)
        return records

    def save_row(self, key: str, job: Job, row: Row) -> None:
        """Write the record of ``job`` atomically."""
        document = {
            "format": _FORMAT_VERSION,
            "run": job.labels,
            "options": job.options,
            "versions": job.versions,
            "time_limit": job.time_limit,
            "ess": _ESS_DEFINITION,
            "row": row,
        }
        text = json.dumps(_stringify_keys(document), default=repr)
        write_file_atomically(self.directory / f"{key}.json", text)


def _read_record(path: Path) -> Record:
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise CorruptRecordError(f"invalid JSON ({error})") from None
    match document:
        # Checked first, because another format may have other fields and must not be overwritten.
        case {"format": file_format} if file_format != _FORMAT_VERSION:
            raise ValueError(
                f"{path} has format {file_format!r}; this release reads format {_FORMAT_VERSION}. "
                "Upgrade autorep to read it."
            )
        case {
            "format": _,
            "run": {"model": _, "method": _, "seed": int()} as labels,
            "row": {"status": _, "error": _} as row,
            "versions": dict(recorded_versions),
        } if all(isinstance(value, str) for value in recorded_versions.values()):
            decoded = {name: _decode_label(value) for name, value in labels.items()}
            current_row = dict(row) if "ess" in document else _convert_ratios(dict(row), path)
            return Record(decoded, current_row, recorded_versions)
    raise CorruptRecordError("one of 'format', 'run', 'row' and 'versions' is missing or invalid")


def _convert_ratios(row: Row, path: Path) -> Row:
    """Convert the ratios of bulk ESS in a row of autorep 0.1 to the current definition of ESS.

    A custom row can lack the columns for that, or define a ratio differently, and is then kept.
    """
    converted = {}
    for ratio, cost in COST_BY_RATIO.items():
        if not _is_finite_number(row.get(ratio)):
            continue
        has_operands = all(
            _is_finite_number(row.get(key)) for key in ("ess_bulk", "ess_tail", cost)
        )
        if has_operands and row[cost] and math.isclose(row[ratio], row["ess_bulk"] / row[cost]):
            converted[ratio] = float(compute_ess(row)) / row[cost]
        else:
            warnings.warn(
                f"A custom row of autorep 0.1 in {path.parent} keeps its stored `{ratio}`, "
                f"which cannot be recomputed from `ess_bulk`, `ess_tail` and `{cost}`. "
                "It may not be comparable with other rows.",
                stacklevel=5,
            )
    return row | converted


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _decode_label(value: Any) -> Any:
    """Restore NumPy scalars, which are stored as their repr, and make sequences hashable."""
    if isinstance(value, list):
        return tuple(_decode_label(item) for item in value)
    if value in ("np.True_", "np.False_"):
        return np.bool_(value == "np.True_")
    if isinstance(value, str) and (match := _NUMPY_SCALAR_REPR.fullmatch(value)):
        with suppress(ValueError, OverflowError):
            return np.dtype(match[1]).type(match[2])
    return value


def _stringify_keys(value: Any) -> Any:
    """Convert mapping keys to strings, because JSON rejects labels such as tuples and dates."""
    if isinstance(value, Mapping):
        return {str(key): _stringify_keys(item) for key, item in value.items()}
    return [_stringify_keys(item) for item in value] if isinstance(value, list | tuple) else value
