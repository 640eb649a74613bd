"""The gradient counts that a run reports."""

import numpy as np
import pytest

import autorep
from autorep.compilation.density import CompiledDensity
from autorep.compilation.transformed_density import TransformedDensity
from autorep.experiments import run
from autorep.sampling import nutpie_chains
from tests.models import SHORT_RUN_OPTIONS, build_schools_model


def test_sample_counts_gradients_of_pilot_and_all_chains(monkeypatch):
    direct_calls = []
    step_counts = []
    collect_chain = nutpie_chains._collect_chain

    def record_calls(function):
        def call_and_record(*arguments, **options):
            direct_calls.append(function)
            return function(*arguments, **options)

        return call_and_record

    def collect_and_count_steps(*arguments):
        chain = collect_chain(*arguments)
        step_counts.append(int(chain.statistics.arrays["n_steps"].sum()))
        return chain

    for cls in (CompiledDensity, TransformedDensity):
        monkeypatch.setattr(cls, "compute_log_density", record_calls(cls.compute_log_density))
    monkeypatch.setattr(nutpie_chains, "_collect_chain", collect_and_count_steps)
    idata = autorep.sample(model=build_schools_model(), **SHORT_RUN_OPTIONS)
    recorded_count = len(direct_calls) + sum(step_counts)
    # nutpie also evaluates a few gradients per chain, to initialize it and to find a step size.
    unrecorded_count = idata["autorep"].attrs["gradient_evals"] - recorded_count
    assert 0 < unrecorded_count < 30 * len(step_counts)


def test_run_has_no_gradient_count_for_jax_sampler():
    result = run(
        build_schools_model(), "partial", 1, nuts_sampler="numpyro", draws=30, tune=30, chains=2
    )
    assert result.idata["autorep"].attrs["gradient_evals_complete"] == 0
    assert np.isnan(result.row["gradients"])
    assert np.isnan(result.row["ess_per_gradient"])
    assert run(build_schools_model(), "partial", 1, draws=30).row["gradients"] > 0


def test_sample_with_pymc_sampler_counts_its_compilation_as_compile_time():
    options = SHORT_RUN_OPTIONS | {"nuts_sampler": "pymc", "draws": 20, "tune": 20, "cores": 1}
    idata = autorep.sample(model=build_schools_model(), method="centered", **options)
    sampling_seconds = idata["posterior"].attrs["sampling_time"]
    assert idata["autorep"].attrs["seconds_sampling"] == pytest.approx(sampling_seconds, abs=0.05)
