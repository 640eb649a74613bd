"""Keep Ctrl-C from being lost while Numba compiles."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY_SECONDS = 0.01


@contextmanager
def retry_lost_interrupts() -> Iterator[None]:
    """Send SIGINT again after a delay, if it arrives where Python would discard the exception.

    That is a finalizer, or a callback from C. LLVM makes one at the end of each compilation, so
    any SIGINT until then would be handled in it, and Numba would fail without the compiled object.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield
        return
    timers = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if any(_discards_exceptions(each) for each, _ in walk_stack(frame)):
            timers.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
            timers[-1].start()
        else:
            previous_handler(signal_number, frame)

    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        for timer in timers:
            timer.join()


def _discards_exceptions(frame: FrameType) -> bool:
    module_name = frame.f_globals.get("__name__") or ""
    return frame.f_code.co_name == "__del__" or module_name.startswith("llvmlite.binding")
