"""A corrupted entry of the disk cache is compiled again."""

import os
import signal
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys
import numpy as np, pytensor.tensor as pt
from autorep.compilation.compiler import CompiledFunction
from autorep.graph.evaluation import Evaluator

if "kill" in sys.argv:
    replace = os.replace
    def kill_before_data(source, destination):
        if "call_graph" in os.path.basename(destination) and destination.endswith(".nbc"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, destination)
    os.replace = kill_before_data
x = pt.dvector()
compiled = CompiledFunction([x], [(x**2).sum()], Evaluator({x: np.zeros(2)}))
print(compiled(np.array([3.0, 4.0]))[0], compiled.function.cache_hits)
"""


def start_script(cache_directory, *arguments):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache_directory}"}
    command = [sys.executable, "-c", SCRIPT, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def run_script(cache_directory):
    """Return the function's value and its number of cache hits, as strings."""
    return start_script(cache_directory).communicate()[0].split()


def zero_middle_bytes(content):
    middle = len(content) // 2
    return content[: middle - 512] + bytes(1024) + content[middle + 512 :]


def test_compiled_function_recompiles_and_replaces_corrupted_cache_entries(tmp_path):
    assert run_script(tmp_path) == ["25.0", "0"]
    for pattern, corrupt_content in [
        ("*.nbc", lambda content: content[:1000]),
        ("*.nbc", zero_middle_bytes),
        ("*.nbi", lambda content: content[:40]),
    ]:
        for path in tmp_path.rglob(pattern):
            path.write_bytes(corrupt_content(path.read_bytes()))
        assert run_script(tmp_path) == ["25.0", "0"]
    assert run_script(tmp_path) == ["25.0", "1"]


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_compiled_function_compiles_in_two_processes_after_kill_during_write(tmp_path):
    with start_script(tmp_path, "kill") as killed:
        assert killed.wait() == -signal.SIGKILL
    processes = [start_script(tmp_path) for _ in range(2)]
    assert [process.communicate()[0].split()[0] for process in processes] == ["25.0"] * 2
    assert run_script(tmp_path) == ["25.0", "1"]
