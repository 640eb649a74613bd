"""The steps of `sample` one by one, for use with other samplers."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
import xarray as xr

from autorep import bambi_support
from autorep.api.interrupts import retry_lost_interrupts
from autorep.api.planning import detect_hierarchy, reuse_plan_deterministically
from autorep.cost import CostTracker
from autorep.options import (
    CenteringOverride,
    Initvals,
    Measure,
    Method,
    PilotConfig,
    PlanOptions,
    RandomSeed,
    RunOptions,
    create_generator,
    resolve_model,
)
from autorep.pilot.planner import create_plan
from autorep.pilot.state import PilotContext
from autorep.plan import Plan
from autorep.sampling.trace import select_variables


@retry_lost_interrupts()
def make_plan(
    model: Any = None,
    *,
    method: Method = "auto",
    measure: Measure | None = None,
    threshold: float | None = None,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    centering: Mapping[str, CenteringOverride] | None = None,
    random_seed: RandomSeed = None,
    initvals: Initvals = None,
    chains: int = 4,
    cores: int | None = None,
    quiet: bool = False,
) -> Plan:
    """Run the pilot without the final run, and return the selected parameterization.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default the model of the enclosing ``with`` block.
    method : str, default "auto"
        "auto", "conditional", "partial", "threshold", "centered", "noncentered" or "original".
        Only "auto" falls back to a simpler method, and ``plan.reason`` then says why.
    measure : {"curvature", "counts"}, optional
        The statistic that determines each group's centering: data precision over prior precision
        (the default), or the number of observations. "counts" needs the method "threshold" or
        "partial".
    threshold : float, optional
        With ``method="threshold"``, a group is centered if its measure exceeds this value. The
        default is 1 for "curvature" and 25 for "counts".
    include, exclude : sequence of str, optional
        The names of the effects to reparameterize, or to leave as written.
    centering : mapping, optional
        Centering overrides from 0 (non-centered) to 1 (centered), for a whole effect or by group
        label: ``{"theta": 0}`` or ``{"theta": {"Choate": 1}}``.
    random_seed : int or numpy.random.Generator, optional
        A generator advances, so two calls with it differ.
    initvals : mapping or sequence of mappings, optional
        Initial values, as in ``pm.sample``.
    chains : int, default 4
        The number of pilot chains.
    cores : int, optional
        The number of chains that run in parallel; by default one for each CPU. It does not affect
        the result.
    quiet : bool, default False
        Whether to suppress progress messages.

    Returns
    -------
    Plan
        The method and each group's centering, for `sample` or `reparameterize`.

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid, or ``method`` does not support the model.
    pymc.exceptions.SamplingError
        If no initial point has a finite density, or the pilot fails with a method other than
        "auto".

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    >>> plan = autorep.make_plan(model, random_seed=1, quiet=True)
    >>> plan.method
    'conditional'
    """
    plan_options = PlanOptions(method, measure, threshold, include, exclude, centering)
    options = RunOptions(chains=chains, cores=cores, initvals=initvals, quiet=quiet)
    cost = CostTracker(quiet=quiet)
    context = PilotContext(options, PilotConfig(), create_generator(random_seed), cost)
    plan = create_plan(detect_hierarchy(resolve_model(model)), plan_options, context).plan
    context.log_progress(plan.format_headline())
    return plan


@retry_lost_interrupts()
def reparameterize(model: Any, plan: Plan) -> pm.Model:
    """Return a new model with the same posterior, in the plan's coordinates.

    The same model, data and plan always give the same coordinates.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        The original model. It is not modified, except that a Bambi model is built.
    plan : Plan
        A plan for this model, from `make_plan`, `Plan.load` or `Plan.from_idata`.

    Returns
    -------
    pm.Model
        Every variable keeps its name; a reparameterized one becomes a Deterministic, and its prior
        cannot be sampled. The model shares the original's ``pm.Data``. Under the method
        "conditional" it has no second derivative and does not run on JAX.

    Raises
    ------
    TypeError
        If ``model`` or ``plan`` has the wrong type.
    ValueError
        If ``plan`` was made for another model, or its method does not support this one.
    pymc.exceptions.SamplingError
        If the plan's method cannot be fitted to the current data.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    >>> plan = autorep.make_plan(model, method="partial", quiet=True)
    >>> idata = pm.sample(model=autorep.reparameterize(model, plan), quiet=True)
    >>> idata = autorep.restore(idata, model)
    """
    return reuse_plan_deterministically(model, plan).export_model().model


def restore(idata: xr.DataTree, model: Any) -> xr.DataTree:
    """Remove the auxiliary variables from the trace of a reparameterized model.

    Parameters
    ----------
    idata : xarray.DataTree
        A trace of the model that `reparameterize` returned. It is not modified.
    model : pm.Model or bambi.Model
        The original model. A Bambi model is marked as fit.

    Returns
    -------
    xarray.DataTree
        A shallow copy whose posterior has only the original model's variables. For a Bambi model
        it has the form that ``model.fit`` returns.

    Raises
    ------
    TypeError
        If ``idata`` has no posterior group, or ``model`` is not a model.
    ValueError
        If the posterior has none of the model's variables.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model() as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    >>> plan = autorep.make_plan(model, method="partial", quiet=True)
    >>> idata = pm.sample(model=autorep.reparameterize(model, plan), quiet=True)
    >>> idata = autorep.restore(idata, model)
    """
    names = [variable.name for variable in resolve_model(model).unobserved_RVs]
    if "posterior" not in getattr(idata, "children", ()):
        raise TypeError(
            "`idata` must be a DataTree with a posterior group, as pm.sample returns; "
            f"this {type(idata).__name__} has none."
        )
    if not any(name in idata["posterior"] for name in names):
        raise ValueError(f"`idata` has none of the model's variables, {names}.")
    if bambi_support.needs_postprocessing(idata, model):
        names = bambi_support.exclude_response_parameters(names, model)
    return bambi_support.postprocess_trace(select_variables(idata, names), model)
