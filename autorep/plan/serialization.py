"""The plan format: versioned JSON. docs/plans.md describes it."""

import datetime
import json
import math
import os
import reprlib
import uuid
from collections.abc import Hashable
from dataclasses import asdict
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd

from autorep.options import METHODS, THRESHOLDS
from autorep.plan.effect_plan import COLUMNS, EffectDefinition, EffectPlan, Form

if TYPE_CHECKING:
    from autorep.plan.plan import Plan

FORMAT_NAME = "autorep plan"
FORMAT_VERSION = 1

_MAX_AXIS_COUNT = 32
_MAX_LABEL_DEPTH = 8
_MAX_MAGNITUDE = 1e308  # JSON integers are unbounded, and a larger one may overflow a float
_STRING_FIELDS = ("method", "requested", "reason", "measure")
_FIELD_CHOICES: dict[str, list[str]] = {
    "method": [method for method in METHODS if method != "auto"],
    "requested": list(METHODS),
    "measure": list(THRESHOLDS),
}
_SAMPLER_BOUNDS = {"tune": (1, 100_000), "target_accept": (0.01, 0.999), "near_normal": (0, 1)}
_FIELD_BOUNDS = _SAMPLER_BOUNDS | {
    "threshold": (0, math.inf),
    "count": (0, math.inf),
    "informativeness": (0, math.inf),
    "centering": (0, 1),
    "scale": (1e-300, 1e300),
    "location": (-1e300, 1e300),
    "pinned": (0, 1),
}


def serialize_plan(plan: Plan) -> str:
    """Return ``plan`` as JSON text."""
    document = {"format": FORMAT_NAME, "version": FORMAT_VERSION}
    for name in (*_STRING_FIELDS, "threshold", "free_variables", "excluded"):
        document[name] = getattr(plan, name)
    document["sampler"] = dict(plan.sampler)
    document["skipped"] = dict(plan.skipped)
    document["effects"] = [_encode_effect(effect) for effect in plan.effects]
    return json.dumps(document, allow_nan=False)


def parse_plan_fields(content: str | bytes) -> dict[str, Any]:
    """Return the keyword arguments of `Plan`. Raise ValueError if ``content`` is invalid."""
    document = _parse_document(content)
    strings = {name: _get_field(document, name, str) for name in _STRING_FIELDS}
    for name, choices in _FIELD_CHOICES.items():
        if strings[name] not in choices:
            raise ValueError(f"{name!r} is {strings[name]!r}, expected one of {choices}")
    return strings | {
        "sampler": _decode_sampler_defaults(document),
        "effects": _decode_effects(document, requires_centering=strings["method"] != "original"),
        "threshold": _decode_number("threshold", _get_field(document, "threshold", int | float)),
        "skipped": _get_field(document, "skipped", dict, str),
        "free_variables": tuple(_get_field(document, "free_variables", list, str)),
        "excluded": tuple(_get_field(document, "excluded", list, str)),
    }


def encode_label(label: Any) -> Any:
    """Return ``label`` as a JSON value. Equal Python, NumPy and pandas labels encode equally."""
    if type(label) in (str, int):
        return label
    if isinstance(label, np.datetime64 | datetime.datetime) and not pd.isna(label):
        return {"timestamp": pd.Timestamp(label).isoformat()}
    if isinstance(label, np.generic) and label.dtype.kind in "biufU":
        label = label.item()
    if isinstance(label, tuple):
        return [encode_label(item) for item in label]
    if isinstance(label, float) and math.isfinite(label):
        return int(label) if label.is_integer() else label
    return label if isinstance(label, bool | int) or label is None else str(label)


def write_file_atomically(path: Path, text: str) -> None:
    """Replace ``path`` by a file that holds ``text``. A crash leaves the old or the new file."""
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:  # report `path`, not `temporary_path`
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _encode_effect(effect: EffectPlan) -> dict[str, Any]:
    document: dict[str, Any] = {
        "variable": effect.variable,
        "labels": [[encode_label(label) for label in axis] for axis in effect.labels],
    }
    for name in COLUMNS:
        values = np.ravel(getattr(effect, name))
        is_finite = np.isfinite(values)
        is_stored = name == "count" or is_finite.any()
        document[name] = np.where(is_finite, values, np.array(None)).tolist() if is_stored else None
    if effect.definition is not None:
        document["definition"] = asdict(effect.definition)
    return document


def _parse_document(content: str | bytes) -> dict[str, Any]:
    """Parse the JSON, and validate its format name and version."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise ValueError(f"it is not an autorep plan, whose 'format' is {FORMAT_NAME!r}")
    version = _get_field(document, "version", int)
    if version != FORMAT_VERSION:
        hint = "; upgrade autorep" if version > FORMAT_VERSION else ""
        raise ValueError(f"it has format version {version}, expected {FORMAT_VERSION}{hint}")
    return document


def _get_field(
    document: dict[str, Any],
    name: str,
    expected_type: type | UnionType,
    item_type: type | UnionType = object,
) -> Any:
    """Return a required field after validating its type, and that of a container's items."""
    if name not in document:
        raise ValueError(f"the field {name!r} is missing")
    value = document[name]
    is_unexpected_bool = isinstance(value, bool) and expected_type is not bool
    if is_unexpected_bool or not isinstance(value, expected_type):
        raise ValueError(f"{name!r} is {reprlib.repr(value)}, which has the wrong type")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, item_type):
                raise ValueError(f"{name!r} has the item {reprlib.repr(item)} of the wrong type")
    return value


def _decode_numbers(name: str, values: list[float | None]) -> np.ndarray:
    """Validate the values of the field ``name`` against its bounds. None becomes NaN."""
    lower, upper = _FIELD_BOUNDS[name]
    for value in values:
        if value is not None and not (lower <= value <= upper and abs(value) < _MAX_MAGNITUDE):
            raise ValueError(
                f"{name!r} has the value {reprlib.repr(value)}, "
                f"expected a finite number in [{lower}, {upper}]"
            )
    return np.array(values, float)


def _decode_number(name: str, value: float) -> float:
    return _decode_numbers(name, [value]).item()


def _decode_sampler_defaults(document: dict[str, Any]) -> dict[str, float]:
    defaults = _get_field(document, "sampler", dict, int | float)
    if unknown_keys := defaults.keys() - _SAMPLER_BOUNDS.keys():
        raise ValueError(f"'sampler' has the unknown keys {sorted(unknown_keys)}")
    return {name: _decode_number(name, value) for name, value in defaults.items()}


def _decode_effects(
    document: dict[str, Any], *, requires_centering: bool
) -> tuple[EffectPlan, ...]:
    effects: dict[str, EffectPlan] = {}
    for entry in _get_field(document, "effects", list, dict):
        name = _get_field(entry, "variable", str)
        if name in effects:
            raise ValueError(f"'effects' lists {name!r} twice")
        try:
            effects[name] = _decode_effect(name, entry)
        except ValueError as error:
            raise ValueError(f"effect {name!r}: {error}") from None
        if requires_centering and np.isnan(effects[name].centering).any():
            raise ValueError(f"effect {name!r}: 'centering' is null for at least one group")
    return tuple(effects.values())


def _decode_effect(variable_name: str, entry: dict[str, Any]) -> EffectPlan:
    axes = _get_field(entry, "labels", list, list)
    if len(axes) > _MAX_AXIS_COUNT:
        raise ValueError(f"'labels' has {len(axes)} axes, expected at most {_MAX_AXIS_COUNT}")
    shape = tuple(map(len, axes))
    # "count" is decoded first and cannot be null, so a small file cannot allocate a huge array.
    columns = {name: _decode_column(entry, name, shape) for name in COLUMNS}
    labels = tuple(tuple(map(_decode_label, axis)) for axis in axes)
    definition = _decode_definition(entry, len(axes)) if "definition" in entry else None
    return EffectPlan(variable_name, labels, **columns, definition=definition)


def _decode_definition(entry: dict[str, Any], axis_count: int) -> EffectDefinition:
    fields = _get_field(entry, "definition", dict)
    form = _get_field(fields, "form", str)
    if form not in (forms := list(get_args(Form.__value__))):
        raise ValueError(f"'form' is {reprlib.repr(form)}, expected one of {forms}")
    dims = tuple(_get_field(fields, "dims", list, str))
    if len(dims) not in (0, axis_count):
        raise ValueError(f"'dims' has {len(dims)} items, expected 0 or {axis_count}")
    return EffectDefinition(
        family=_get_field(fields, "family", str),
        form=form,
        raw_name=_get_field(fields, "raw_name", str),
        dims=dims,
        is_transposed=_get_field(fields, "is_transposed", bool),
    )


def _decode_column(entry: dict[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = _get_field(entry, name, list if name == "count" else list | None, int | float | None)
    if values is None:
        return np.full(shape, np.nan)
    if len(values) != math.prod(shape):
        raise ValueError(
            f"{name!r} has {len(values)} values, "
            f"expected {math.prod(shape)} for labels of shape {shape}"
        )
    return _decode_numbers(name, values).reshape(shape)


def _decode_label(label: Any, depth: int = 0) -> Hashable:
    if isinstance(label, dict):
        return pd.Timestamp(_get_field(label, "timestamp", str))
    if not isinstance(label, list):
        return label
    if depth >= _MAX_LABEL_DEPTH:
        raise ValueError(f"a label is nested more than {_MAX_LABEL_DEPTH} levels deep")
    return tuple(_decode_label(item, depth + 1) for item in label)
