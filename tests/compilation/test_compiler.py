"""The compiled density: its errors, and its in-memory and disk caches."""

import subprocess
import sys

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch import numba_funcify

import autorep
from autorep.compilation import compiler
from tests.models import (
    SHORT_RUN_OPTIONS,
    build_schools_model,
    generate_school_data,
    sample_posterior,
)


class Shift(Op):
    def __init__(self, offset):
        self.offset = offset

    def make_node(self, x):
        x = pt.as_tensor(x)
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(inputs[0] + self.offset)

    def pullback(self, inputs, outputs, gradients):
        return [gradients[0]]


class EmptyPropsShift(Shift):
    __props__ = ()


class NumbaShift(Shift):
    pass


@numba_funcify.register(NumbaShift)
def convert_shift(op, node, **options):
    offset = op.offset
    return numba.njit(lambda x: x + offset)


def compute_shifted_mean(op):
    with pm.Model() as model:
        pm.Normal("y", op(pm.Normal("x", 0, 10, shape=1)), 1, observed=np.zeros(4))
    return float(sample_posterior(model, draws=300)["x"].mean())


@pytest.fixture
def cold_cache_environment(subprocess_environment, tmp_path):
    """Environment variables that put PyTensor's and Numba's caches in the empty ``tmp_path``."""
    return subprocess_environment | {
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }


def test_sample_completes_when_compiled_density_raises():
    source = """
import numpy as np, pymc as pm, autorep
with pm.Model():
    base, rho = pm.HalfNormal("base", 2), pm.Beta("rho", 1, 1)
    z = pm.Normal("z", shape=12)
    observed = np.random.default_rng(0).normal(1, 1, 12)
    pm.Normal("y", base + rho ** np.arange(12) * z, 1, observed=observed)
    autorep.sample(random_seed=4, cores=1, quiet=True)
"""
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_sample_recompiles_user_op_that_compares_equal():
    means = [compute_shifted_mean(EmptyPropsShift(offset)) for offset in (0.0, 5.0)]
    assert means == pytest.approx([0, -5], abs=0.1)


def test_sample_recompiles_user_op_after_its_state_changed():
    op = NumbaShift(0.0)
    assert compute_shifted_mean(op) == pytest.approx(0, abs=0.1)
    op.offset = 5.0
    assert compute_shifted_mean(op) == pytest.approx(-5, abs=0.1)


def test_sample_reuses_compiled_functions_after_set_data(schools_idata, monkeypatch):
    model = build_schools_model()
    monkeypatch.setattr(compiler, "CachedCFunc", None)
    school_index, score = generate_school_data(group_sizes=(4, 4, 9, 9, 9, 50), seed=1)
    pm.set_data(
        {"index": school_index, "score": score + 10}, coords={"pupil": range(85)}, model=model
    )
    idata = autorep.sample(model=model, **SHORT_RUN_OPTIONS)
    assert idata["posterior"]["theta"][..., -1].mean() == pytest.approx(
        score[-50:].mean() + 10, abs=0.1
    )


def test_sample_uses_disk_cache_in_script_without_main_guard(
    schools_idata, subprocess_environment, tmp_path
):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "import autorep\n"
        "from autorep.compilation import compiler\n"
        "from tests.models import build_schools_model\n"
        "assert callable(compiler._convert_to_numba)\n"
        "compiler._convert_to_numba = lambda _: sys.exit('disk cache miss')\n"
        "autorep.sample(100, model=build_schools_model(), random_seed=1)\n"
    )
    process = subprocess.run(
        [sys.executable, script], env=subprocess_environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "Pilot round 1" in process.stderr
    assert "Method 'conditional' for theta (6 groups)" in process.stderr
    assert "Progress" in process.stdout


def test_pm_sample_succeeds_after_autorep_loaded_compiled_functions(subprocess_environment):
    """Both link the same cached functions, and neither may call the other's copies."""
    code = (
        "import autorep, pymc as pm; from tests.idioms import IDIOMS;"
        "model = IDIOMS['gamma_effects']();"
        "autorep.sample(50, model=model, chains=1, quiet=True);"
        "pm.sample(50, tune=50, model=model, chains=1, quiet=True)"
    )
    for _ in ("compiling", "loading"):
        subprocess.run([sys.executable, "-c", code], env=subprocess_environment, check=True)


@pytest.mark.long
def test_sample_gives_same_draws_with_cold_and_warm_cache(cold_cache_environment):
    code = (
        "import autorep; from tests.idioms import IDIOMS;"
        "idata = autorep.sample(model=IDIOMS['beta_effects'](), random_seed=1, quiet=True);"
        "print(float(idata['sample_stats']['logp'].sum()))"
    )
    command = [sys.executable, "-c", code]
    cold, warm = (
        float(subprocess.check_output(command, env=cold_cache_environment)) for _ in range(2)
    )
    assert cold == warm


@pytest.mark.long
def test_sample_populates_shared_cold_cache_from_two_processes(cold_cache_environment, tmp_path):
    code = (
        "import autorep; from tests.models import SHORT_RUN_OPTIONS, build_schools_model;"
        "idata = autorep.sample(model=build_schools_model(), **SHORT_RUN_OPTIONS);"
        "print(idata['autorep'].attrs['method'], float(idata['sample_stats']['logp'].sum()))"
    )

    def start_process():
        command = [sys.executable, "-c", code]
        return subprocess.Popen(command, env=cold_cache_environment, stdout=subprocess.PIPE)

    def read_output(process):
        output = process.communicate()[0].split()
        assert process.returncode == 0
        return output

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    with start_process() as first_process, start_process() as second_process:
        first_output = read_output(first_process)
        second_output = read_output(second_process)
    modification_times = get_modification_times()
    assert modification_times
    assert first_output[0] == b"conditional"
    assert first_output == second_output == read_output(start_process())
    assert get_modification_times() == modification_times  # the third process compiled nothing
