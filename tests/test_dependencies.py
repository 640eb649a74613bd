"""The behavior of the private APIs that autorep uses, and the order of its own imports."""

import ast
import dataclasses
import inspect
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import numba
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from bambi.backend.pymc import PyMCModel
from llvmlite.binding import Linkage
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from nutpie.compile_pymc import CompiledPyMCModel
from pymc.progress_bar import NutpieProgressBarManager
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key

import autorep
from autorep.options import RunOptions
from autorep.sampling.nutpie_backend import NutsDefaults

PACKAGE_DIRECTORY = Path(autorep.__file__).parent
# Each top-level module or package imports only those before it.
IMPORT_ORDER = [
    "errors", "log", "display", "cost", "numba_cache", "bambi_support", "options", "graph",
    "effects", "plan", "diagnostics", "transforms", "compilation", "sampling", "pilot", "api",
    "experiments", "plots", "comparison",
]  # fmt: skip


def get_parameter_names(function):
    return list(inspect.signature(function).parameters)


def add_one(x):
    return x + 1


def test_numba_cfunc_with_cache_hit_skips_compile_uncached(tmp_path, monkeypatch):
    class CountingCFunc(CFunc):
        compile_count = 0

        def _compile_uncached(self):
            self.compile_count += 1
            return super()._compile_uncached()

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    for expected_compile_count in (1, 0):
        function = CountingCFunc(add_one, ((numba.int64,), numba.int64), {}, {})
        function.enable_caching()
        function.compile()
        assert function.compile_count == expected_compile_count
        assert function.ctypes(2) == 3


def test_numba_library_links_callee_as_linkonce_odr_before_optimization(monkeypatch):
    callee = numba.njit("int64(int64)")(add_one)
    callee_symbol = callee.overloads[numba.int64,].fndesc.mangled_name
    optimize_final_module = JITCodeLibrary._optimize_final_module
    linkage_by_symbol = {}

    def record_linkage_and_optimize(library):
        for function in library._final_module.functions:
            linkage_by_symbol[function.name] = function.linkage
        optimize_final_module(library)

    monkeypatch.setattr(JITCodeLibrary, "_optimize_final_module", record_linkage_and_optimize)
    caller = numba.cfunc("int64(int64)")(lambda x: 2 * callee(x))
    assert caller.ctypes(2) == 6
    assert linkage_by_symbol[callee_symbol] == Linkage.linkonce_odr


def test_pytensor_numba_function_has_source_that_computes_graph():
    x = pt.dvector()
    function, _ = numba_funcify_and_cache_key(pytensor.graph.FunctionGraph([x], [x[0]]))
    source = function.py_func.__source__
    # `generate_buffer_function` requires a single definition that returns a tuple literal.
    (definition,) = ast.parse(source).body
    assert len(definition.args.args) == len(definition.body[-1].value.elts) == 1
    namespace = dict(function.py_func.__globals__)
    exec(source, namespace)
    assert numba.njit(namespace[definition.name])(np.array([3.0, 4.0])) == (3.0,)


def test_nutpie_compiled_model_requires_only_known_fields():
    required_fields = {
        field.name
        for field in dataclasses.fields(CompiledPyMCModel)
        if field.default is dataclasses.MISSING
    }
    assert required_fields == {
        "dims", "compiled_logp_func", "compiled_expand_func", "initial_point_func", "shared_data",
        "shared_var_keys", "user_data", "n_expanded", "shape_info", "logp_func", "expand_func",
        "_n_dim", "_shapes", "_coords",
    }  # fmt: skip


def test_nutpie_background_sampler_exposes_its_settings():
    with pm.Model() as model:
        pm.Normal("x")
    sampler = nutpie.sample(
        nutpie.compile_pymc_model(model),
        draws=7,
        tune=5,
        chains=1,
        seed=1,
        blocking=False,
        progress_bar=False,
    )
    sampler.wait()
    settings = sampler._settings.as_dict()["settings"]
    assert (settings["num_draws"], settings["num_tune"]) == (7, 5)


@pytest.mark.parametrize("adaptation", ["Diag", "LowRank"])
def test_nutpie_settings_accept_autorep_defaults(adaptation):
    defaults = NutsDefaults(max_step_size=1.2, use_exact_normal_integrator=True)
    settings = getattr(nutpie._lib.PyNutsSettings, adaptation)(0)
    settings.update(defaults.create_settings(RunOptions()).nutpie_options | {"maxdepth": 3})
    assert settings.as_dict()["settings"]["maxdepth"] == 3


@pytest.mark.parametrize(
    ("module_name", "dispatcher_name"),
    [
        ("pymc.logprob.abstract", "_logprob"),
        ("pymc.logprob.abstract", "_logcdf"),
        ("pymc.distributions.distribution", "_support_point"),
        ("pymc.distributions.transforms", "_default_transform"),
    ],
)
def test_pymc_dispatcher_has_registered_op_types(module_name, dispatcher_name):
    assert len(getattr(import_module(module_name), dispatcher_name).registry) > 1


def test_pymc_progress_bar_manager_has_expected_parameters():
    expected = ["chains", "draws", "progressbar", "progressbar_theme"]
    assert get_parameter_names(NutpieProgressBarManager)[:4] == expected


def test_bambi_clean_results_has_expected_parameters():
    expected = ["idata", "omit_offsets", "include_response_params"]
    assert get_parameter_names(PyMCModel._clean_results)[1:4] == expected


def list_imported_names(path):
    """Return the absolute name of each import in a file, including those inside functions."""
    package = ".".join(path.parent.relative_to(PACKAGE_DIRECTORY.parent).parts)
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def group_source_files():
    """Return the source files of each top-level module or package, by its name."""
    paths_by_name = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        name = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        if name != "__init__":
            paths_by_name.setdefault(name, []).append(path)
    return paths_by_name


def test_import_order_lists_every_top_level_module():
    assert sorted(IMPORT_ORDER) == sorted(group_source_files())


@pytest.mark.parametrize("module_name", IMPORT_ORDER)
def test_module_imports_only_earlier_modules(module_name):
    allowed_names = {"__version__", *IMPORT_ORDER[: IMPORT_ORDER.index(module_name) + 1]}
    violations = []
    for path in group_source_files()[module_name]:
        for imported_name in list_imported_names(path):
            package, _, submodule = imported_name.partition(".")
            if package == "autorep" and submodule.partition(".")[0] not in allowed_names:
                violations.append(f"{path.name} imports {imported_name}")
    assert violations == []
