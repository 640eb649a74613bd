"""The public plot functions: argument validation and figure layout."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_plots import PlotCollection

from autorep.diagnostics.draws import get_posterior
from autorep.diagnostics.sample_stats import get_divergence_mask
from autorep.plan import Plan
from autorep.plots.funnel_coordinates import compute_funnel_coordinates
from autorep.plots.panels import draw_centering, draw_efficiency, draw_funnel

_DEFAULT_VARIABLE_COUNT = 6
_MAX_COLUMN_COUNT = 3
_EXAMPLE_LABEL_COUNT = 3


def plot_centering(
    plan: Plan | xr.DataTree | pd.DataFrame,
    *,
    var_names: str | Sequence[str] | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot each group's centering against its informativeness, with a panel for each variable.

    If the plan has no informativeness, the x-axis shows the number of observations.

    Parameters
    ----------
    plan : Plan, xarray.DataTree or pandas.DataFrame
        A plan, the result of `autorep.sample`, or the result of `Plan.summary`.
    var_names : str or sequence of str, optional
        The effects to plot. Defaults to the first six.
    figure_kwargs : mapping, optional
        Passed to `matplotlib.pyplot.subplots`.

    Returns
    -------
    arviz_plots.PlotCollection
        Matplotlib axes along the dimension ``variable``.

    Raises
    ------
    TypeError
        If ``plan`` has another type.
    ValueError
        If ``plan`` is a trace without a plan, lacks a column of `Plan.summary` or has no effects,
        or if ``var_names`` contains a name that is not an effect.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model():
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, [1, 3, 10, 30], observed=[2, 8, -3, 7])
    ...     plan = autorep.make_plan(random_seed=1, quiet=True)
    >>> plots = autorep.plot_centering(plan, var_names="theta")
    """
    if isinstance(plan, xr.DataTree):
        plan = Plan.from_idata(plan)
    summary = plan.summary() if isinstance(plan, Plan) else plan
    if not isinstance(summary, pd.DataFrame):
        raise TypeError(f"`plan` must be a Plan, DataTree or DataFrame, not {type(plan).__name__}.")
    _validate_columns(
        "plan", summary, ["variable", "group", "count", "informativeness", "centering"]
    )
    names = _select_effect_names("var_names", var_names, list(summary["variable"].unique()))
    column_count = min(len(names), _MAX_COLUMN_COUNT)
    figsize = (max(5.5, 3.8 * column_count), 3.4 * math.ceil(len(names) / column_count))
    plots = _create_plot_collection({"variable": names}, column_count, figsize, figure_kwargs)
    for name, axes in zip(names, plots.viz["plot"].values, strict=True):
        draw_centering(axes, name, summary[summary["variable"] == name])
    return plots


def plot_funnel(
    idata: xr.DataTree,
    model: pm.Model | None = None,
    *,
    var_name: str | None = None,
    groups: Sequence[Hashable] | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Plot an effect against its log scale, in the model's coordinates and in the sampler's.

    Divergences are red. NUTS is efficient if the scatter in the sampler's coordinates resembles
    an uncorrelated normal distribution.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of `autorep.sample` or `pymc.sample`. It must contain every free variable.
    model : pymc.Model or bambi.Model, optional
        The model that was sampled. Defaults to the enclosing model context.
    var_name : str, optional
        The effect to plot. Defaults to the first.
    groups : sequence of labels, optional
        The groups to plot, one per row. Defaults to the two groups with the largest and the
        smallest posterior standard deviation relative to their prior scale.
    figure_kwargs : mapping, optional
        Passed to `matplotlib.pyplot.subplots`.

    Returns
    -------
    arviz_plots.PlotCollection
        Matplotlib axes along the dimensions ``group`` and ``coordinates``.

    Raises
    ------
    TypeError
        If ``idata`` is not a DataTree, or there is no model.
    ValueError
        If ``idata`` lacks a free variable, if the model's data changed after sampling, if the
        model has no effects, or if ``var_name`` or a label in ``groups`` is unknown.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> with pm.Model(coords={"school": list("ABCD")}) as model:
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), dims="school")
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    ...     idata = autorep.sample(random_seed=1, quiet=True)
    >>> plots = autorep.plot_funnel(idata, model, groups=["A"])
    """
    get_posterior(idata)  # validates `idata`
    effects = compute_funnel_coordinates(idata, model)
    name = _select_effect_names("var_name", var_name, list(effects))[0]
    effect = effects[name]
    if groups is None:
        group_indices = find_extreme_groups(effect)
    else:
        group_indices = _find_group_indices(effect, name, groups)
    coords: dict[str, list] = {"group": group_indices, "coordinates": ["model", "sampler"]}
    plots = _create_plot_collection(coords, 2, (8, 3.2 * len(group_indices)), figure_kwargs)
    grid = plots.viz["plot"].values
    divergence_mask = get_divergence_mask(idata)
    for index, (model_axes, sampler_axes) in zip(group_indices, grid, strict=True):
        group = effect.isel(group=index)
        draw_funnel(model_axes, name, group, divergence_mask, use_sampler_coordinates=False)
        draw_funnel(sampler_axes, name, group, divergence_mask, use_sampler_coordinates=True)
    grid[0, 0].set_title("The model's coordinates")
    grid[0, 1].set_title("The sampler's coordinates")
    return plots


def plot_efficiency(
    table: pd.DataFrame, *, figure_kwargs: Mapping[str, Any] | None = None
) -> PlotCollection:
    """Plot ESS per gradient and per second by method, with medians as bars and runs as points.

    In the tables of `compare` and `study`, ESS is the smaller of bulk and tail ESS. A method is
    gray and annotated if the ``status`` of one of its runs is not ``"ok"``.

    Parameters
    ----------
    table : pandas.DataFrame
        A row for each run of one model, such as `Report.table`, with the columns ``method``,
        ``status``, ``ess_per_gradient`` and ``ess_per_second``.
    figure_kwargs : mapping, optional
        Passed to `matplotlib.pyplot.subplots`.

    Returns
    -------
    arviz_plots.PlotCollection
        Two Matplotlib axes along the dimension ``measure``.

    Raises
    ------
    TypeError
        If ``table`` is not a DataFrame.
    ValueError
        If ``table`` has no rows, or lacks a required column.

    Examples
    --------
    >>> import pandas as pd
    >>> import autorep
    >>> table = pd.DataFrame(
    ...     {
    ...         "method": ["conditional", "original"],
    ...         "status": ["ok", "diverged"],
    ...         "ess_per_gradient": [0.2, 0.005],
    ...         "ess_per_second": [3000, 200],
    ...     }
    ... )
    >>> plots = autorep.plot_efficiency(table)
    """
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"`table` must be a DataFrame, not {type(table).__name__}.")
    metrics = ["ess_per_gradient", "ess_per_second"]
    _validate_columns("table", table, ["method", "status", *metrics])
    if table.empty:
        raise ValueError("`table` has no rows to plot.")
    figsize = (10, 1.1 + 0.36 * table["method"].nunique())
    figure_kwargs = {"sharey": True, **(figure_kwargs or {})}
    plots = _create_plot_collection({"measure": metrics}, 2, figsize, figure_kwargs)
    left_axes, right_axes = plots.viz["plot"].values
    draw_efficiency(left_axes, table, 1000 * table["ess_per_gradient"], "ESS per 1,000 gradients")
    draw_efficiency(right_axes, table, table["ess_per_second"], "ESS per second")
    return plots


def find_extreme_groups(effect: xr.Dataset) -> list[int]:
    """Return the indices of the groups with the largest and smallest posterior sd / prior scale."""
    prior_scale = np.exp(effect["log_scale"].mean(("chain", "draw")))
    relative_sd = (effect["effect"].std(("chain", "draw")) / prior_scale).values
    return list(dict.fromkeys([int(np.nanargmax(relative_sd)), int(np.nanargmin(relative_sd))]))


def _create_plot_collection(
    coords: Mapping[str, Sequence[Hashable]],
    column_count: int,
    figsize: tuple[float, float],
    figure_kwargs: Mapping[str, Any] | None,
) -> PlotCollection:
    return PlotCollection.wrap(
        xr.Dataset(coords={dim: list(labels) for dim, labels in coords.items()}),
        cols=list(coords),
        col_wrap=column_count,
        backend="matplotlib",
        figure_kwargs={"figsize": figsize, "layout": "constrained", **(figure_kwargs or {})},
    )


def _validate_columns(argument_name: str, table: pd.DataFrame, required: list[str]) -> None:
    if missing := [column for column in required if column not in table]:
        raise ValueError(f"`{argument_name}` lacks the columns {', '.join(missing)}.")


def _select_effect_names(
    argument_name: str, requested: str | Sequence[str] | None, available: list[str]
) -> list[str]:
    if not available:
        raise ValueError("There is no hierarchical effect to plot.")
    if requested is None:
        return available[:_DEFAULT_VARIABLE_COUNT]
    names = [requested] if isinstance(requested, str) else list(dict.fromkeys(requested))
    if not names or any(name not in available for name in names):
        raise ValueError(
            f"Cannot plot {argument_name}={requested!r}. The effects are: {', '.join(available)}."
        )
    return names


def _find_group_indices(effect: xr.Dataset, name: str, groups: Sequence[Hashable]) -> list[int]:
    if isinstance(groups, str) or not len(groups):
        raise ValueError(f"`groups` must be a list of one or more labels, not {groups!r}.")
    labels = list(effect.get_index("group"))
    for group in groups:
        if group not in labels:
            examples = ", ".join(map(repr, labels[:_EXAMPLE_LABEL_COUNT]))
            raise ValueError(
                f"`groups`: {name} has no group {group!r}. Its first labels are {examples}."
            )
    return list(dict.fromkeys(labels.index(group) for group in groups))
