"""The logger ``autorep``."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

# Compilation is reported when its total time reaches the first, and then at every interval.
_FIRST_REPORT_SECONDS = 3
_REPORT_INTERVAL_SECONDS = 15

logger = logging.getLogger("autorep")
if not logging.root.handlers and not logger.handlers:  # as PyMC does
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())


def log_progress(message: str, *, quiet: bool) -> None:
    if not quiet:
        logger.info(message)


@contextmanager
def log_compilation_time(previous_seconds: float) -> Iterator[None]:
    """Log the total compilation time while the block runs, from a thread, if it becomes long."""
    start_time = perf_counter() - previous_seconds
    is_finished = threading.Event()

    def log_periodically() -> None:
        while True:
            seconds = perf_counter() - start_time
            delay = _FIRST_REPORT_SECONDS - seconds
            if delay <= 0:
                delay = _REPORT_INTERVAL_SECONDS - seconds % _REPORT_INTERVAL_SECONDS
            if is_finished.wait(delay):
                return
            logger.info(f"Compiling: {perf_counter() - start_time:.0f} s so far")

    thread = threading.Thread(target=log_periodically, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()
