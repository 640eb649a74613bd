"""Fixtures that several test packages share."""

import os
import signal
import threading
from functools import partial
from pathlib import Path

import pytest

import autorep
from tests.models import build_schools_model

pytest.register_assert_rewrite("tests.health", "tests.identity", "tests.pilot_hooks")


@pytest.fixture(scope="module")
def schools_idata():
    """A default run of the schools model.

    The scope is one module, so the in-memory cache still has the model's compiled functions.
    """
    return autorep.sample(model=build_schools_model(), random_seed=1, quiet=True)


@pytest.fixture(scope="module")
def schools_plan():
    return autorep.make_plan(build_schools_model(), method="partial", random_seed=1)


@pytest.fixture
def stored_plan_path():
    """A plan of format version 1 for the schools model."""
    return Path(__file__).parent / "data" / "plan_v1.json"


@pytest.fixture
def forbid_compilation(monkeypatch):
    """Fail the test if a function is compiled, or loaded from either cache."""
    monkeypatch.setattr(
        "autorep.compilation.compiler._get_or_compile_function",
        lambda *_: pytest.fail("a function was compiled"),
    )


@pytest.fixture
def send_sigint():
    """A function that simulates Ctrl-C from any thread."""
    # A shell starts its background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield partial(signal.pthread_kill, threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def subprocess_environment(pytestconfig):
    """Environment variables under which a subprocess imports this checkout and its tests."""
    return os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
