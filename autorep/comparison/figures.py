"""The figures of the HTML report, as SVG images with the methods side by side."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from autorep.diagnostics.draws import format_element_label, get_draws_array, get_element_draws
from autorep.diagnostics.sample_stats import get_divergence_mask, get_statistic
from autorep.plots.functions import find_extreme_groups, plot_centering, plot_efficiency
from autorep.plots.funnel_coordinates import compute_funnel_coordinates
from autorep.plots.panels import draw_energy, draw_funnel, draw_trace

_MAX_WIDTH_INCHES = 11.0
_MAX_FUNNEL_COUNT = 3
_RASTER_DPI = 130
# Keep text as SVG text, so that the browser renders the glyphs that Matplotlib's font lacks.
_STYLE = {"svg.fonttype": "none", "font.size": 9.5, "axes.titlesize": 10.5}


@dataclass(frozen=True)
class Image:
    """An image for embedding in HTML."""

    data_url: str
    alt_text: str


def render_efficiency(table: pd.DataFrame) -> Image:
    return _render_svg("ESS by method", lambda: plot_efficiency(table).get_viz("figure"))


def render_centering(summary: pd.DataFrame) -> Image:
    return _render_svg("Centering by group", lambda: plot_centering(summary).get_viz("figure"))


def render_funnels(traces: dict[str, xr.DataTree], model: pm.Model) -> list[Image]:
    """Render the first effects in the model's coordinates and in those of each method."""
    # Keep only two groups of each effect, because all groups can need gigabytes.
    coordinates_by_effect: dict[str, dict[str, xr.Dataset]] = {}
    group_indices: dict[str, list[int]] = {}
    for method, idata in traces.items():
        if any(variable.name not in idata["posterior"] for variable in model.free_RVs):
            continue  # omitted by `var_names` or by Bambi
        effects = compute_funnel_coordinates(idata, model)
        for name, effect in list(effects.items())[:_MAX_FUNNEL_COUNT]:
            if name not in group_indices:
                group_indices[name] = find_extreme_groups(effect)
            selected = effect.isel(group=group_indices[name])
            coordinates_by_effect.setdefault(name, {})[method] = selected
        del effects  # free this method's coordinates before computing the next
    return [
        _render_svg(f"Funnel of {name}", partial(_create_funnel_figure, name, coordinates, traces))
        for name, coordinates in coordinates_by_effect.items()
    ]


def render_energies(traces: dict[str, xr.DataTree]) -> Image:
    return _render_svg("Energy by method", partial(_create_energy_figure, traces))


def render_traces(traces: dict[str, xr.DataTree], labels: dict[str, str]) -> Image:
    """Render a trace plot for each method, of the element with the label ``labels[method]``."""
    alt_text = "Trace of the element with the smallest bulk ESS, by method"
    return _render_svg(alt_text, partial(_create_trace_figure, traces, labels))


def _create_energy_figure(traces: dict[str, xr.DataTree]) -> Figure:
    figure, panels = _create_panel_grid(list(traces), max_column_count=6, row_height=1.9)
    for axes, idata in zip(panels, traces.values(), strict=True):
        if (energy := get_statistic(idata, "energy")) is not None:
            draw_energy(axes, energy)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", ncols=2)
    return figure


def _create_trace_figure(traces: dict[str, xr.DataTree], labels: dict[str, str]) -> Figure:
    figure, panels = _create_panel_grid(list(traces), max_column_count=3, row_height=2.0)
    for axes, (method, idata) in zip(panels, traces.items(), strict=True):
        draws = _find_element_draws(idata["posterior"].to_dataset(), labels[method])
        if draws is not None:
            draw_trace(axes, labels[method], draws, get_divergence_mask(idata))
    return figure


def _find_element_draws(posterior: xr.Dataset, label: str) -> np.ndarray | None:
    """Return the draws of the element ``label``. It is NaN for a run in which nothing varies."""
    for name, variable in posterior.data_vars.items():
        if label == name or str(label).startswith(f"{name}["):
            draws = get_draws_array(variable)
            for index in np.ndindex(draws.shape[2:]):
                if format_element_label(variable, index) == label:
                    return get_element_draws(draws, index)
    return None


def _create_funnel_figure(
    name: str, coordinates_by_method: dict[str, xr.Dataset], traces: dict[str, xr.DataTree]
) -> Figure:
    """Create a row for each group. Column 0 shows the first trace in the model's coordinates."""
    first_method = next(iter(coordinates_by_method))
    column_methods = [first_method, *coordinates_by_method]
    row_count = coordinates_by_method[first_method].sizes["group"]
    figsize = (min(_MAX_WIDTH_INCHES, 2.6 * len(column_methods)), 2.1 * row_count + 0.2)
    figure = Figure(figsize, layout="constrained")
    grid = figure.subplots(row_count, len(column_methods), squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        method = column_methods[column]
        is_sampler_column = column > 0
        group = coordinates_by_method[method].isel(group=row)
        divergence_mask = get_divergence_mask(traces[method])
        draw_funnel(axes, name, group, divergence_mask, use_sampler_coordinates=is_sampler_column)
        if row == 0:
            axes.set_title(method if is_sampler_column else "model coordinates")
        axes.tick_params(labelsize="small")
        if is_sampler_column:
            # A shared axis reveals a run that never reached the neck of the funnel.
            if np.allclose(group["sampled_log_scale"], group["log_scale"]):
                axes.sharey(grid[row, 0])
                axes.autoscale(axis="y")
            axes.set(xlabel="", ylabel="")
    return figure


def _create_panel_grid(
    titles: list[str], max_column_count: int, row_height: float
) -> tuple[Figure, list[Axes]]:
    column_count = min(max_column_count, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    figsize = (min(_MAX_WIDTH_INCHES, 4.5 * column_count), row_height * row_count)
    figure = Figure(figsize, layout="constrained")
    return figure, [
        figure.add_subplot(row_count, column_count, index, title=title)
        for index, title in enumerate(titles, start=1)
    ]


def _render_svg(alt_text: str, create_figure: Callable[[], Figure]) -> Image:
    """Call ``create_figure`` under the report's style, without displaying the figure."""
    buffer = io.BytesIO()
    with plt.ioff(), plt.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = create_figure()
        plt.close(figure)
        figure.savefig(buffer, format="svg", dpi=_RASTER_DPI, metadata={"Date": None})
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return Image(f"data:image/svg+xml;base64,{encoded}", alt_text)
