"""Inconsistent indices and data lengths raise an error that names the model's variable."""

import numpy as np
import pytest

import autorep
from tests.models import build_schools_model, generate_school_data


def test_sample_rejects_out_of_bounds_index_before_compilation(forbid_compilation):
    school_index, score = generate_school_data()
    with pytest.raises(ValueError, match="'y'.*'theta'.*index 6 is out of bounds"):
        autorep.sample(model=build_schools_model(data=(school_index + 1, score)))


def test_sample_raises_when_data_lengths_differ():
    model = build_schools_model()
    model["score"].set_value(np.zeros(7))
    with pytest.raises(ValueError, match="data do not fit 'y'"):
        autorep.sample(model=model)
