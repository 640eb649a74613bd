import pytest

from autorep.experiments import run
from tests.experiments.studies import build_schools_model


@pytest.fixture(scope="session")
def baseline_run():
    return run(build_schools_model(), "pm.sample", 1, draws=300)
