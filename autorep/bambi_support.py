"""Every special case for Bambi models. Bambi is optional, and is never imported here."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    import pymc as pm


def is_bambi_model(model: object) -> bool:
    return any(base.__module__.partition(".")[0] == "bambi" for base in type(model).__mro__)


def build_pymc_model(model: Any) -> pm.Model:
    """Return the PyMC model behind a Bambi model, which is built first if necessary."""
    if not model.built:
        model.build()
    return model.backend.model


def exclude_response_parameters(names: Iterable[str], model: Any) -> list[str]:
    """Remove the Deterministics with a value for each observation, which Bambi's ``fit`` omits."""
    if not is_bambi_model(model):
        return list(names)
    deterministics = {variable.name for variable in model.backend.model.deterministics}
    omitted = deterministics & set(model.family.likelihood.params)
    return [name for name in names if name not in omitted]


def needs_postprocessing(idata: xr.DataTree, model: object) -> bool:
    return is_bambi_model(model) and idata["posterior"].attrs.get("modeling_interface") != "bambi"


def postprocess_trace(idata: xr.DataTree, model: Any) -> xr.DataTree:
    """Convert a trace to that of Bambi's ``fit``, and mark the model as fit.

    Bambi centers predictors, and its predictions are wrong until it has corrected the intercept.
    That needs every free variable in ``idata``, which may be modified.
    """
    if not needs_postprocessing(idata, model):
        return idata
    idata = model.backend._clean_results(idata, omit_offsets=True, include_response_params=False)
    model.backend.fit = True
    return idata
