"""SIGINT before the final run."""

import signal
import threading

import numpy as np
import nutpie
import pytest
from llvmlite.binding import ExecutionEngine

import autorep
from autorep.compilation import compiler
from autorep.compilation.lru_cache import LRUCache
from autorep.options import RoundSettings
from autorep.sampling import nutpie_chains
from tests.models import SHORT_RUN_OPTIONS, build_schools_model
from tests.pilot_hooks import override_pilot_defaults, patch_preconditioner_fit


@pytest.mark.parametrize("function", [autorep.sample, autorep.make_plan])
def test_sigint_stops_pilot_chains_and_their_threads(function, send_sigint, monkeypatch):
    samplers = []
    start_sampler = nutpie.sample
    wait_for_futures = nutpie_chains.wait

    def start_and_record_sampler(*arguments, **options):
        samplers.append(start_sampler(*arguments, **options))
        return samplers[-1]

    def interrupt_and_wait(*arguments):
        if samplers:
            send_sigint()
        return wait_for_futures(*arguments)

    monkeypatch.setattr(nutpie, "sample", start_and_record_sampler)
    monkeypatch.setattr(nutpie_chains, "wait", interrupt_and_wait)
    long_round = RoundSettings(tune=10**6, draws=30, max_depth=5)
    override_pilot_defaults(monkeypatch, round_schedule=[long_round])
    initial_threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        function(model=build_schools_model(), cores=1, random_seed=1)
    assert len(samplers) == 1  # neither another chain nor a fallback started
    assert set(threading.enumerate()) <= initial_threads


def test_sigint_between_pilot_rounds_does_not_affect_later_call(send_sigint, monkeypatch):
    expected = autorep.sample(model=build_schools_model(), **SHORT_RUN_OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_preconditioner_fit(patch, send_sigint)
        autorep.sample(model=build_schools_model(), **SHORT_RUN_OPTIONS)
    actual = autorep.sample(model=build_schools_model(), **SHORT_RUN_OPTIONS)
    np.testing.assert_array_equal(actual["posterior"]["theta"], expected["posterior"]["theta"])


def test_sigint_in_llvm_callback_raises_keyboard_interrupt(send_sigint, monkeypatch):
    signal_sent = threading.Event()
    find_module = ExecutionEngine._find_module_ptr  # called by the object cache's callbacks

    def interrupt_and_find_module(*arguments):
        if not signal_sent.is_set():
            signal_sent.set()
            send_sigint()
        return find_module(*arguments)

    monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", interrupt_and_find_module)
    monkeypatch.setattr(compiler, "_function_cache", LRUCache(max_size=64))
    with pytest.raises(KeyboardInterrupt):
        autorep.make_plan(build_schools_model(), random_seed=1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
