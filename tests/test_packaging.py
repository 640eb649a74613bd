"""The built package, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[1]
SAMPLING_SCRIPT = """
import autorep, pymc as pm
with pm.Model() as model:
    theta = pm.Normal("theta", pm.Normal("mu"), pm.HalfNormal("tau"), shape=3)
    pm.Normal("y", theta, observed=[1.0, 0.0, 2.0])
print(autorep.__file__, autorep.compare(model, methods=["conditional"], progressbar=False).best)
"""


def run_python(*arguments, **kwargs):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_package(requirement, site_directory):
    flags = ["--no-deps", "--no-compile", "--target", site_directory]
    run_python("-m", "pip", "install", *flags, requirement)


def list_package_files(directory):
    return {
        path.relative_to(directory)
        for path in directory.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture
def wheel_path(tmp_path):
    source_directory = tmp_path / "source"
    shutil.copytree(PROJECT_ROOT / "autorep", source_directory / "autorep")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT_ROOT / name, source_directory)
    run_python("-m", "build", "--wheel", "--outdir", tmp_path, source_directory)
    return next(tmp_path.glob("*.whl"))


def test_wheel_contains_every_package_file(wheel_path, tmp_path):
    install_package(wheel_path, tmp_path / "site")
    installed_files = list_package_files(tmp_path / "site" / "autorep")
    assert installed_files == list_package_files(PROJECT_ROOT / "autorep")
    assert Path("py.typed") in installed_files


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_compare_in_read_only_installation_uses_user_cache(origin, wheel_path, tmp_path):
    site_directory = tmp_path / "site"
    cache_directory = tmp_path / "cache"
    requirement = wheel_path if origin == "wheel" else f"git+{PROJECT_ROOT.as_uri()}"
    install_package(requirement, site_directory)
    # Root ignores permissions, so a regular file prevents the creation of each `__pycache__`.
    for init_path in site_directory.glob("autorep/**/__init__.py"):
        init_path.with_name("__pycache__").touch()
    installed_paths = set(site_directory.rglob("*"))
    variables = {"PYTHONPATH": str(site_directory), "XDG_CACHE_HOME": str(cache_directory)}
    output = run_python("-c", SAMPLING_SCRIPT, cwd=tmp_path, env=os.environ | variables)
    assert output.split() == [str(site_directory / "autorep" / "__init__.py"), "conditional"]
    assert set(site_directory.rglob("*")) == installed_paths
    assert any(cache_directory.rglob("kernel.*"))
