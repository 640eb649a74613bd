"""Automatic reparameterization of hierarchical PyMC models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autorep.api import make_plan, reparameterize, restore, sample
    from autorep.comparison.comparison import compare
    from autorep.diagnostics.diagnosis import diagnose
    from autorep.plan import Plan
    from autorep.plots.functions import plot_centering, plot_efficiency, plot_funnel

__version__ = "0.1.0"
__all__ = [
    "Plan",
    "compare",
    "diagnose",
    "make_plan",
    "plot_centering",
    "plot_efficiency",
    "plot_funnel",
    "reparameterize",
    "restore",
    "sample",
]
_MODULE_BY_NAME = {
    "Plan": "plan",
    "compare": "comparison.comparison",
    "diagnose": "diagnostics.diagnosis",
    **dict.fromkeys(("make_plan", "reparameterize", "restore", "sample"), "api"),
    **dict.fromkeys(("plot_centering", "plot_efficiency", "plot_funnel"), "plots.functions"),
}


def __getattr__(name: str) -> Any:
    # Import lazily, so that using one function does not load the dependencies of the others.
    if name == "experiments":
        return import_module("autorep.experiments")
    if name not in __all__:
        raise AttributeError(f"module 'autorep' has no attribute {name!r}")
    return getattr(import_module(f"autorep.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "experiments", "__version__"]
