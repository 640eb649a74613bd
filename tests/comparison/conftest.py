import pytest

from autorep import compare
from tests.comparison.models import COMPARE_KWARGS, build_schools_model


@pytest.fixture(scope="session")
def report():
    return compare(build_schools_model(), **COMPARE_KWARGS)
