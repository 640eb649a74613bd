"""Call a function in a new interpreter, which can be killed at any time.

Compiled code does not handle signals, so a timeout requires a separate process. `multiprocessing`
is unsuitable: it executes a script without a ``__main__`` guard again, and Dask's daemonic workers
are not allowed to use it.
"""

import io
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import cloudpickle
from pymc.distributions.distribution import _support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logcdf, _logprob

# The parent keeps the child's stdin open, and the child exits on EOF. So the child never outlives
# the parent, even if the parent is killed.
_CHILD_SCRIPT = """
import os, pickle, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
ready_descriptor = os.dup(1)
os.dup2(2, 1)
with open(sys.argv[1], "rb") as file:
    sys.path[:] = pickle.load(file)
    from autorep.experiments.subprocesses import deserialize_object, serialize_object
    function = deserialize_object(file.read())
os.write(ready_descriptor, b".")
with open(sys.argv[2], "wb") as file:
    file.write(serialize_object(function()))
os._exit(0)
"""
_PYMC_DISPATCHERS = (_logprob, _logcdf, _support_point, _default_transform)


class ProcessDiedError(BrokenExecutor):
    """The process exited without a result, because it crashed or was killed."""


def call_in_new_process[T](function: Callable[[], T], time_limit: float | None = None) -> T:
    """Return ``function()``, or raise `TimeoutError` or `ProcessDiedError`.

    ``time_limit`` is in seconds, and starts after the child has deserialized ``function``.
    """
    with tempfile.TemporaryDirectory(prefix="autorep-") as directory:
        request_path = Path(directory, "request")
        result_path = Path(directory, "result")
        log_path = Path(directory, "log")
        request_path.write_bytes(pickle.dumps(sys.path) + serialize_object(function))
        command = [sys.executable, "-P", "-c", _CHILD_SCRIPT, str(request_path), str(result_path)]
        with (
            log_path.open("wb") as log_file,
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file
            ) as child,
        ):
            try:
                if child.stdout:
                    child.stdout.read(1)  # blocks until the child is ready
                child.wait(time_limit)
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"no result within {time_limit:g} seconds") from None
            finally:
                child.kill()
        if child.returncode:
            last_log_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ProcessDiedError(
                f"the process exited with code {child.returncode}. {last_log_line}".strip()
            )
        return deserialize_object(result_path.read_bytes())


def serialize_object(value: object) -> bytes:
    """Pickle ``value`` with cloudpickle, followed by PyMC's registrations for its dynamic classes.

    PyMC registers the density of a CustomDist in dispatch tables, which cloudpickle omits.
    """
    buffer = io.BytesIO()
    pickler = _ClassRecordingPickler(buffer)
    pickler.dump(value)
    registrations = [
        (dispatcher, op_class, dispatcher.registry[op_class])
        for dispatcher in _PYMC_DISPATCHERS
        for op_class in pickler.dynamic_classes
        if op_class in dispatcher.registry
    ]
    pickler.dump(registrations)
    return buffer.getvalue()


def deserialize_object(data: bytes) -> Any:
    """Invert `serialize_object`, and repeat the registrations in this process."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for dispatcher, op_class, implementation in unpickler.load():
        dispatcher.register(op_class, implementation)
    return value


class _ClassRecordingPickler(cloudpickle.Pickler):
    """A pickler that records the classes that it pickles by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.dynamic_classes: list[type] = []

    def reducer_override(self, value: object) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.dynamic_classes.append(value)
        return reduced
