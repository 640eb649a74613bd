"""Saving and loading plans."""

import copy
import json
import os

import numpy as np
import pandas as pd
import pytest

import autorep
from autorep.plan.serialization import parse_plan_fields, serialize_plan
from tests.idioms import IDIOMS

INVALID_VALUES = [
    None,
    True,
    -1,
    0.5,
    10**400,
    1e999,
    np.nan,
    "",
    "x",
    [],
    [[]],
    [None],
    {},
    {"timestamp": "x"},
]


@pytest.mark.parametrize(
    ("idiom", "variable", "group"),
    [
        ("xtensor_noncentered", "theta", ("intercept", "b")),
        ("multiindex_coords", "theta", ("north", 2)),
        ("datetime_coords", "theta", pd.Timestamp("2020-01-02")),
        ("non_ascii_names", "θ 効果", "東京"),
        ("noncentered_anonymous", "z", 1),
    ],
)
def test_save_and_load_preserve_labels(idiom, variable, group, tmp_path):
    plan = autorep.make_plan(IDIOMS[idiom](), method="threshold", measure="counts", threshold=2)
    plan.save(tmp_path / "plan.json")
    table = autorep.Plan.load(tmp_path / "plan.json").summary()
    pd.testing.assert_frame_equal(table, plan.summary())
    assert (table["variable"][1], table["group"][1]) == (variable, group)


def test_save_keeps_existing_file_when_write_fails(schools_plan, tmp_path, monkeypatch):
    path = tmp_path / "plan.json"
    schools_plan.save(path)
    original_content = path.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        schools_plan.save(path)
    assert path.read_bytes() == original_content
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_byte_order_mark_and_crlf(encoding, stored_plan_path, tmp_path):
    text = json.dumps(json.loads(stored_plan_path.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    expected = autorep.Plan.load(stored_plan_path).summary()
    assert autorep.Plan.load(tmp_path / "plan.json").summary().equals(expected)


@pytest.mark.parametrize(
    ("modify_text", "message"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "[1]", "not an autorep plan"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*upgrade autorep"),
        (lambda text: text.replace('"Choate", ', ""), "'theta': 'count' has 6 values, expected 5"),
    ],
)
def test_load_rejects_corrupted_or_newer_file(modify_text, message, stored_plan_path, tmp_path):
    (tmp_path / "plan.json").write_text(modify_text(stored_plan_path.read_text()))
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        autorep.Plan.load(tmp_path / "plan.json")


def mutate_document(original, rng):
    """Return a copy of ``original`` with one random node deleted or replaced."""
    document = node = copy.deepcopy(original)
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        selects_effects = node is document and rng.random() < 0.6
        key = "effects" if selects_effects else keys[rng.integers(len(keys))]
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
    return document


def test_parse_plan_fields_returns_valid_plan_or_raises_value_error_when_fuzzed(stored_plan_path):
    rng = np.random.default_rng(0)
    original = json.loads(stored_plan_path.read_text())
    rejected_count = 0
    for _ in range(3000):
        text = json.dumps(mutate_document(original, rng))
        try:
            plan = autorep.Plan(**parse_plan_fields(text))
        except ValueError:
            rejected_count += 1
            continue
        assert all(((each.centering >= 0) & (each.centering <= 1)).all() for each in plan.effects)
        assert np.isfinite([plan.threshold, *plan.sampler.values()]).all()
        serialize_plan(plan)
    assert 1500 < rejected_count < 3000
