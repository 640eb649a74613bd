"""Wait for an executor's futures, including canceled ones.

`concurrent.futures.as_completed` reports a canceled future only after its executor has called
``set_running_or_notify_cancel``. ``shutdown(cancel_futures=True)`` omits that call, so
`as_completed` blocks forever. Done callbacks run on every cancellation.
"""

import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from queue import Empty, SimpleQueue
from typing import Any

_POLL_INTERVAL_SECONDS = 1.0


class TaskQueue[T]:
    """Tasks on one executor, each identified by an index and returned in order of completion."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        dask_module = sys.modules.get("distributed.cfexecutor")
        self._is_dask = dask_module is not None and isinstance(executor, dask_module.ClientExecutor)
        self._pending: dict[str, tuple[int, Future[T]]] = {}
        self._completed_keys: SimpleQueue[str] = SimpleQueue()

    def submit_task(self, index: int, function: Callable[..., T], *arguments: Any) -> None:
        key = f"autorep-{uuid.uuid4().hex}"
        options = {"key": key} if self._is_dask else {}
        future = self._executor.submit(function, *arguments, **options)
        self._pending[key] = index, future
        future.add_done_callback(lambda _: self._completed_keys.put(key))

    def iterate_completed(self) -> Iterator[tuple[int, Future[T]]]:
        """Yield the index and future of each task once it has finished or been canceled."""
        while self._pending:
            try:
                key = self._completed_keys.get(timeout=_POLL_INTERVAL_SECONDS)
            except Empty:
                if self._is_dask:
                    self._propagate_dask_cancellations()
            else:
                yield self._pending.pop(key)

    def cancel_pending(self) -> None:
        for _, future in self._pending.values():
            future.cancel()

    def _propagate_dask_cancellations(self) -> None:
        """Dask never resolves the future of a task that is canceled during its result transfer.

        Only the executor's private set of Dask futures shows that cancellation.
        """
        for dask_future in list(getattr(self._executor, "_futures", ())):
            if dask_future.key in self._pending and dask_future.cancelled():
                _, future = self._pending[dask_future.key]
                future.cancel()
