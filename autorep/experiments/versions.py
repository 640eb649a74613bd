"""The software versions on which a stored run depends."""

import functools
import hashlib
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

_PACKAGES = ("autorep", "pymc", "pytensor", "nutpie", "numba", "numpy", "scipy", "arviz-stats")
_OPTIONAL_PACKAGES = ("bambi", "formulae", "jax", "jaxlib", "numpyro", "blackjax")

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The modules that turn a call to a sampler into a row of metrics.
_MEASUREMENT_FILES = (
    "diagnostics/convergence.py",
    "diagnostics/draws.py",
    "diagnostics/sample_stats.py",
    "diagnostics/screening.py",
    "experiments/metrics.py",
    "experiments/single_run.py",
)
# The other modules in these packages schedule runs or report on them, and cannot change a row.
_NON_SAMPLER_PACKAGES = ("comparison", "diagnostics", "experiments", "plots")


@functools.cache
def get_versions(*, is_baseline: bool = False) -> dict[str, str]:
    """Return the versions of Python and the required packages, and a hash of autorep's source.

    The hash is needed because the source in a checkout changes without a new version number.
    """
    source = b"".join(path.read_bytes() for path in list_source_files(is_baseline=is_baseline))
    return {
        "python": platform.python_version(),
        **{name: _get_package_version(name) for name in _PACKAGES},
        "autorep source": hashlib.sha256(source).hexdigest()[:16],
    }


@functools.cache
def get_optional_versions() -> dict[str, str]:
    """Return the versions of the packages that only some runs use, without importing them."""
    return {name: _get_package_version(name) for name in _OPTIONAL_PACKAGES}


def list_source_files(*, is_baseline: bool) -> list[Path]:
    """Return the files that can change a row.

    A baseline depends only on the measurement code, so it stays valid when the sampler changes.
    """
    paths = [_PACKAGE_DIRECTORY / name for name in _MEASUREMENT_FILES]
    if not is_baseline:
        paths += sorted(
            path
            for path in _PACKAGE_DIRECTORY.rglob("*.py")
            if path.relative_to(_PACKAGE_DIRECTORY).parts[0] not in _NON_SAMPLER_PACKAGES
        )
    return paths


def _get_package_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
