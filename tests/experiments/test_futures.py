"""Cancellation of a running study's tasks."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest

from autorep.experiments import load_results
from tests.experiments.studies import run_study

TIMEOUT_SECONDS = 120

pytestmark = pytest.mark.filterwarnings("error:Skipped")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition is false after {TIMEOUT_SECONDS} seconds"
        time.sleep(0.01)


def start_study(store, **options):
    """Run `study` on a daemon thread, so that a deadlock fails the test with a timeout."""
    future = Future()

    def resolve_future():
        try:
            future.set_result(run_study(store, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def block_on_seed_1(model, method, seed, signal_directory):
    if seed == 1:
        Path(signal_directory, "started").touch()
        wait_until(Path(signal_directory, "released").exists)
    return {}


def test_study_after_shutdown_with_cancel_futures_returns_lost_rows(tmp_path):
    futures = []

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, *arguments):
            futures.append(super().submit(*arguments))
            return futures[-1]

    store = tmp_path / "runs"
    options = {"seeds": [1, 2], "row": block_on_seed_1, "signal_directory": str(tmp_path)}
    with RecordingExecutor(1) as executor:
        study_future = start_study(store, executor=executor, **options)
        wait_until(lambda: len(futures) == 2 and futures[0].running())
        executor.shutdown(wait=False, cancel_futures=True)
        (tmp_path / "released").touch()
        table = study_future.result(TIMEOUT_SECONDS)
    assert table["status"].tolist() == ["ok", "lost"]
    assert table["error"][1] == "CancelledError: the task was canceled"
    assert load_results(store)["seed"].tolist() == [1]
    assert run_study(store, **options)["status"].tolist() == ["ok", "ok"]


@pytest.fixture
def dask_client():
    distributed = pytest.importorskip("distributed")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **addresses) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("action", ["cancel", "restart", "close"])
def test_study_with_canceled_dask_task_returns_lost_row(action, dask_client, tmp_path):
    store = tmp_path / "runs"
    executor = dask_client.get_executor()
    options = {"seeds": [0, 1], "row": block_on_seed_1, "signal_directory": str(tmp_path)}
    study_future = start_study(store, executor=executor, **options)
    wait_until(lambda: (tmp_path / "started").exists() and any(store.glob("*.json")))
    if action == "cancel":
        executor.shutdown(wait=False)  # calls `client.cancel` on the executor's tasks
    else:
        getattr(dask_client, action)()
    table = study_future.result(TIMEOUT_SECONDS)
    (tmp_path / "released").touch()
    assert table["status"].tolist() == ["ok", "lost"]
    assert table["error"][1] == "CancelledError: the task was canceled"
    assert load_results(store)["seed"].tolist() == [0]


def test_study_with_dask_task_canceled_during_transfer_returns_lost_row(dask_client, monkeypatch):
    gather = dask_client._gather

    async def cancel_then_gather(futures):
        await dask_client.cancel(futures, asynchronous=True)
        return await gather(futures)

    monkeypatch.setattr(dask_client, "_gather", cancel_then_gather)
    table = start_study(None, executor=dask_client.get_executor()).result(TIMEOUT_SECONDS)
    assert table["status"].tolist() == ["lost"]
