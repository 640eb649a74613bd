"""Worker processes that execute runs sequentially, and are replaced after a timeout.

They are forked from a server that has imported the libraries and compiled nothing. So a new worker
starts in milliseconds, in the same state as a user's script after its imports.
"""

import functools
import multiprocessing
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from autorep.experiments.subprocesses import ProcessDiedError, deserialize_object, serialize_object

type _Worker = tuple[BaseProcess, Connection]


def call_in_worker[T](function: Callable[[], T], timeout: float, *, reuse_worker: bool) -> T:
    """Return ``function()``, or raise `TimeoutError` or `ProcessDiedError`.

    It runs in this thread's persistent worker if ``reuse_worker``, and otherwise in a new one.
    """
    idle_workers = _get_idle_workers(threading.get_ident()) if reuse_worker else []
    process, connection = idle_workers.pop() if idle_workers else _start_worker()
    is_reusable = False
    try:
        connection.send_bytes(serialize_object(function))
        if not connection.poll(timeout):
            raise TimeoutError(f"no result within {timeout:g} seconds")
        result = connection.recv()
        is_reusable = reuse_worker
    except EOFError, ConnectionError:
        process.join()
        raise ProcessDiedError(f"the process exited with code {process.exitcode}.") from None
    finally:
        if is_reusable:
            idle_workers.append((process, connection))
        else:
            process.kill()
            process.join()
    return result


@functools.cache
def _get_idle_workers(thread_id: int) -> list[_Worker]:
    return []


def _start_worker() -> _Worker:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nutpie", "autorep.api", __name__])
    parent_connection, child_connection = context.Pipe()
    process = context.Process(target=_serve_requests, args=(child_connection,), daemon=True)
    process.start()
    child_connection.close()
    return process, parent_connection


def _serve_requests(connection: Connection) -> None:
    warnings.simplefilter("ignore")  # the rows record errors and diagnostics
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            function = deserialize_object(connection.recv_bytes())
            connection.send(function())
