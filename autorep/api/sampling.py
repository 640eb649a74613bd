"""`sample`: validate the arguments, plan, run a backend, and assemble the result."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pymc as pm
import xarray as xr
from rich.theme import Theme

from autorep import bambi_support
from autorep.api.interrupts import retry_lost_interrupts
from autorep.api.planning import detect_hierarchy, validate_plan_type
from autorep.cost import CostTracker
from autorep.diagnostics.convergence import list_convergence_problems
from autorep.errors import CompilationError, UnreachableRegionError
from autorep.graph.model_builder import find_unused_name
from autorep.graph.model_graph import ModelGraph
from autorep.graph.step_methods import find_custom_steps
from autorep.graph.traversal import Tensor
from autorep.log import logger
from autorep.options import (
    CenteringOverride,
    Initvals,
    Measure,
    Method,
    NutsSampler,
    PilotConfig,
    PlanOptions,
    RandomSeed,
    RunOptions,
    create_generator,
    merge_nuts_options,
    parse_idata_kwargs,
    resolve_model,
    select_pymc_kwargs,
    validate_type,
)
from autorep.pilot.plan_result import PlanResult
from autorep.pilot.planner import create_plan, replan_after_error, reuse_plan
from autorep.pilot.state import PilotContext
from autorep.plan import Plan
from autorep.sampling.nutpie_backend import sample_with_nutpie
from autorep.sampling.nutpie_chains import translate_nuts_options
from autorep.sampling.pymc_backend import sample_with_pymc
from autorep.sampling.trace import resolve_var_names, select_variables

type _Backend = Literal["nutpie", "pymc"]

_MAX_LOGGED_SKIP_COUNT = 3
_INCLUDE_TRANSFORMED_MESSAGE = (
    "`include_transformed` needs the default sampler, and a model that it can run."
)


@retry_lost_interrupts()
def sample(
    draws: int = 1000,
    *,
    model: Any = None,
    method: Method = "auto",
    plan: Plan | None = None,
    measure: Measure | None = None,
    threshold: float | None = None,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    centering: Mapping[str, CenteringOverride] | None = None,
    tune: int | None = None,
    chains: int | None = 4,
    cores: int | None = None,
    random_seed: RandomSeed = None,
    target_accept: float | None = None,
    initvals: Initvals = None,
    var_names: Sequence[str] | None = None,
    nuts_sampler: NutsSampler | None = None,
    nuts: Mapping[str, Any] | None = None,
    progressbar: bool | str = True,
    progressbar_theme: Theme | None = None,
    quiet: bool = False,
    discard_tuned_samples: bool = True,
    compute_convergence_checks: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    blas_cores: int | Literal["auto"] | None = "auto",
    pilot_config: PilotConfig | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Sample a model in a parameterization that suits its data. A replacement for ``pm.sample``.

    Parameters
    ----------
    draws : int, default 1000
        The number of draws of each chain.
    model : pm.Model or bambi.Model, optional
        By default the model of the enclosing ``with`` block. It is not modified, except that a
        Bambi model is built and marked as fit.
    method : str, default "auto"
        "auto", "conditional", "partial", "threshold", "centered", "noncentered" or "original".
        Only "auto" falls back to a simpler method, and ``plan.reason`` then says why.
    plan : Plan, optional
        From `make_plan`, `Plan.load` or `Plan.from_idata`. It replaces the pilot's sampling, and
        the arguments ``measure``, ``threshold``, ``include``, ``exclude`` and ``centering``.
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
    tune : int, optional
        The warm-up length of the final run. By default the pilot sets it under the conditional
        transform, and the sampler otherwise.
    chains : int, default 4
        The number of chains, in the pilot and the final run.
    cores : int, optional
        The number of chains that run in parallel; by default one for each CPU. It does not affect
        the draws.
    random_seed : int or numpy.random.Generator, optional
        A generator advances, so two calls with it differ.
    target_accept : float, optional
        The target acceptance rate of the final run. Its default is set like that of ``tune``.
    initvals : mapping or sequence of mappings, optional
        Initial values, as in ``pm.sample``.
    var_names : sequence of str, optional
        The free variables and Deterministics to store; all by default.
    nuts_sampler : {"nutpie", "pymc", "numpyro", "blackjax"}, optional
        By default nutpie, or PyMC's step methods for a model that nutpie cannot run.
    nuts : mapping, optional
        Options of that sampler, such as ``{"max_treedepth": 12}``.
    progressbar : bool or str, default True
        As in ``pm.sample``.
    progressbar_theme : rich.theme.Theme, optional
        As in ``pm.sample``.
    quiet : bool, default False
        Whether to suppress progress bars and messages. Convergence warnings remain.
    discard_tuned_samples : bool, default True
        Whether to discard the warm-up of the final run. Pilot draws are never returned.
    compute_convergence_checks : bool, default True
        Whether to log a warning for each failed convergence check.
    idata_kwargs : mapping, optional
        ``log_likelihood``, and with the default sampler ``include_transformed``.
    blas_cores : int, "auto" or None, default "auto"
        The total number of BLAS threads, as in ``pm.sample``.
    pilot_config : autorep.options.PilotConfig, optional
        The pilot's tuning constants, for research use. The plan does not store them.
    **kwargs
        ``backend`` and ``compile_kwargs``, as in ``pm.sample``. With ``nuts_sampler="pymc"`` also
        ``init``, ``n_init``, ``jitter_max_retries``, ``callback``, ``mp_ctx`` and
        ``keep_warning_stat``.

    Returns
    -------
    xarray.DataTree
        What ``pm.sample`` returns, with one more group, ``autorep``, for the plan and the costs.

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid or unsupported, such as ``step``, or if ``method`` does not
        support the model or the sampler.
    pymc.exceptions.SamplingError
        If no initial point has a finite density, or a method other than "auto" fails in the pilot
        or cannot reach a part of the posterior.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model():
    ...     theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5), shape=3)
    ...     y = pm.Normal("y", theta, [15, 10, 16], observed=[28, 8, -3])
    ...     idata = autorep.sample(random_seed=1, quiet=True)
    >>> idata["autorep"].attrs["method"]
    'conditional'
    """
    log_likelihood, include_transformed = parse_idata_kwargs(idata_kwargs)
    options = RunOptions(
        draws=draws,
        tune=tune,
        chains=RunOptions.chains if chains is None else chains,
        cores=cores,
        blas_cores=blas_cores,
        initvals=initvals,
        nuts_sampler=nuts_sampler,
        nuts_options=merge_nuts_options(nuts, target_accept),
        pymc_kwargs=select_pymc_kwargs(kwargs),
        discard_tuned_samples=discard_tuned_samples,
        include_transformed=include_transformed,
        log_likelihood=log_likelihood,
        progressbar=False if quiet else progressbar,
        progressbar_theme=progressbar_theme,
        quiet=quiet,
    )
    plan_options = PlanOptions(method, measure, threshold, include, exclude, centering)
    if plan is not None:
        validate_plan_type(plan)
        plan_options.validate_against_plan(plan.method, plan.measure, plan.threshold)
    config = PilotConfig() if pilot_config is None else pilot_config
    validate_type("pilot_config", config, PilotConfig)
    cost = CostTracker(quiet=quiet)
    context = PilotContext(options, config, create_generator(random_seed), cost)

    with cost.time_stage("compile"):
        hierarchy = detect_hierarchy(resolve_model(model))
    graph = hierarchy.graph
    requested_names, variables = _select_stored_variables(graph, var_names, model, options)
    backend = _select_backend(graph, options)

    if plan is None:
        result = create_plan(hierarchy, plan_options, context)
    else:
        result = reuse_plan(hierarchy, plan, context)
    _log_plan(result.plan, context)

    with cost.time_stage("result"):
        idata, final_plan = _run_backend(backend, result, variables, context)
        if log_likelihood:
            names = None if log_likelihood is True else log_likelihood
            pm.compute_log_likelihood(idata, var_names=names, model=graph.model, progressbar=False)
        idata = bambi_support.postprocess_trace(idata, model)
        if var_names is not None:
            idata = select_variables(idata, requested_names)
        for problem in list_convergence_problems(idata) if compute_convergence_checks else ():
            logger.warning(f"{problem} Call autorep.diagnose(idata) for details.")
        plan_dataset = final_plan.to_dataset()
    attrs = {"method": final_plan.method, **cost.to_attrs()}
    idata["autorep"] = xr.DataTree(plan_dataset.assign_attrs(attrs))
    return idata


def _select_stored_variables(
    graph: ModelGraph, var_names: Sequence[str] | None, model: Any, options: RunOptions
) -> tuple[list[str], dict[str, Tensor]]:
    """Return the names for the result, and the variables that the backend must store for it."""
    requested = resolve_var_names(graph, var_names)
    names = bambi_support.exclude_response_parameters(requested, model)
    variables = {}
    # The log likelihood and Bambi's postprocessing need every free variable.
    if options.log_likelihood or bambi_support.is_bambi_model(model):
        variables = {variable.name: variable.symbol for variable in graph.free_variables}
    return names, variables | {name: requested[name] for name in names}


def _select_backend(graph: ModelGraph, options: RunOptions) -> _Backend:
    """Raises ValueError, before the pilot runs, for options that the backend does not support."""
    non_nuts_names = [variable.name for variable in graph.free_variables if variable.is_discrete]
    non_nuts_names += find_custom_steps(graph)
    if non_nuts_names and options.nuts_sampler not in (None, "pymc"):
        raise ValueError(
            f"nuts_sampler={options.nuts_sampler!r} cannot sample the variables {non_nuts_names}, "
            "which are discrete or have their own step method; omit `nuts_sampler`."
        )
    if options.nuts_sampler in (None, "nutpie") and not non_nuts_names and not options.pymc_kwargs:
        translate_nuts_options(options.nuts_options)
        return "nutpie"
    if options.include_transformed:
        raise ValueError(_INCLUDE_TRANSFORMED_MESSAGE)
    return "pymc"


def _log_plan(plan: Plan, context: PilotContext) -> None:
    context.log_progress(plan.format_headline())
    for name, reason in list(plan.skipped.items())[:_MAX_LOGGED_SKIP_COUNT]:
        context.log_progress(f"Left as written: {name}, since {reason}.")


def _run_backend(
    backend: _Backend, result: PlanResult, variables: Mapping[str, Tensor], context: PilotContext
) -> tuple[xr.DataTree, Plan]:
    """Return the draws, and the plan that produced them, which differs after a fallback."""
    options = context.options
    while backend == "nutpie":
        try:
            target, points = result.create_nutpie_inputs(context.rng, context.cost)
            idata = sample_with_nutpie(
                target, points, result.nuts_defaults, variables, options, context.rng
            )
            return idata, result.plan
        except UnreachableRegionError as error:
            result = replan_after_error(result, error, context)
            context.log_progress(f"Sampling again. {result.plan.format_headline()}")
        except CompilationError as error:
            if options.include_transformed:
                raise ValueError(_INCLUDE_TRANSFORMED_MESSAGE) from error
            backend = "pymc"
    jacobian_name = find_unused_name(result.hierarchy.graph.model, "autorep_log_jacobian")
    model, initvals = result.create_pymc_inputs(options.initvals, jacobian_name)
    idata = sample_with_pymc(
        model, initvals, jacobian_name, list(variables), options, context.rng, context.cost
    )
    return idata, result.plan
