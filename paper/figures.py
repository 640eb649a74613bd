"""The paper's figures. Lines are medians over seeds, and shading is their range."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paper.calibration import THINNED_DRAW_COUNT, UNIFORM_CDF, compute_ecdf_band
from paper.findings import CALIBRATED_METHODS
from paper.stored_results import METHOD_TITLES
from paper.studies import INJECTED_FAULTS

STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_FIGURE_WIDTH = 6.3  # the text width, in inches
_COLORS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#000000", "#E69F00")
_MARKERS = "osv^D"
_EFFICIENCY_LABEL = "ESS per 1,000 gradients"
_QUANTITY_LABELS = {
    "rank_mu": r"$\mu$",
    "rank_tau": r"$\tau$",
    "rank_small": r"$\theta$, smallest group",
    "rank_large": r"$\theta$, largest group",
    "rank_z": r"$z$, smallest group",
    "rank_rho": r"$\rho$",
}


def create_figures(tables: dict[str, pd.DataFrame]) -> dict[str, Figure]:
    return {
        "informativeness": _plot_informativeness(tables["efficiency_map"]),
        "thresholds": _plot_thresholds(tables["thresholds"]),
        "ranks": _plot_ranks(tables["calibration"]),
    }


def _draw_efficiency_lines(
    axes: Axes,
    rows: pd.DataFrame,
    x_column: str,
    line_column: str,
    format_label: Callable[[Any], str],
) -> None:
    for i, (name, runs) in enumerate(rows.groupby(line_column, sort=False)):
        values = runs.groupby(x_column)["efficiency"].agg(["min", "median", "max"])
        style = {"color": _COLORS[i], "marker": _MARKERS[i], "markersize": 3, "linewidth": 1}
        axes.loglog(values["median"], label=format_label(name), **style)
        axes.fill_between(values.index, values["min"], values["max"], fc=_COLORS[i], alpha=0.15)


def _add_legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels))


def _plot_informativeness(rows: pd.DataFrame) -> Figure:
    figure = Figure((_FIGURE_WIDTH, 3.9), layout="constrained")
    grid = figure.subplots(2, rows["groups"].nunique(), sharex=True, sharey=True, squeeze=False)
    for axes, (key, runs) in zip(grid.flat, rows.groupby(["design", "groups"]), strict=True):
        _draw_efficiency_lines(axes, runs, "informativeness", "method", METHOD_TITLES.get)
        axes.set_title("{}, {} groups".format(*key))
    figure.supxlabel("informativeness of the median group", size="medium")
    figure.supylabel(_EFFICIENCY_LABEL, size="medium")
    _add_legend(figure, grid[0, 0])
    return figure


def _plot_thresholds(rows: pd.DataFrame) -> Figure:
    label_parts = rows["method"].str.split()
    rows = rows.assign(measure=label_parts.str[0], threshold=label_parts.str[1].astype(float))
    figure = Figure((_FIGURE_WIDTH, 2.3), layout="constrained")
    grid = figure.subplots(1, 2, sharey=True)
    for axes, (measure, runs) in zip(grid, rows.groupby("measure", sort=False), strict=True):
        _draw_efficiency_lines(axes, runs, "threshold", "sigma", r"$\sigma$ = {}".format)
        axes.set_xlabel(f"threshold on {measure}")
    grid[0].set_ylabel(_EFFICIENCY_LABEL)
    _add_legend(figure, grid[0])
    return figure


def _plot_ranks(rows: pd.DataFrame) -> Figure:
    families = list(rows["model"].unique())
    panels = [(method, family) for method in CALIBRATED_METHODS for family in families]
    panels += [(fault, families[0]) for fault in INJECTED_FAULTS]
    figure = Figure((_FIGURE_WIDTH, 4.8), layout="constrained")
    grid = figure.subplots(len(CALIBRATED_METHODS) + 1, len(families), sharey="row")
    for axes, (method, family) in zip(grid.flat, panels, strict=False):
        runs = rows.query("method == @method and model == @family and status == 'ok'")
        low, high = compute_ecdf_band(len(runs), 0.01)
        axes.fill_between(UNIFORM_CDF, low - UNIFORM_CDF, high - UNIFORM_CDF, fc="0.88")
        for color, (column, label) in zip(_COLORS, _QUANTITY_LABELS.items(), strict=True):
            if runs[column].notna().all():
                ranks = runs[column].to_numpy()
                ecdf = (ranks[:, None] <= np.arange(THINNED_DRAW_COUNT)).mean(axis=0)
                axes.plot(UNIFORM_CDF, ecdf - UNIFORM_CDF, color=color, linewidth=0.7, label=label)
        axes.set(title=f"{family}, {method}", xticks=[0, 0.5, 1])
    for axes in grid.flat[len(panels) :]:
        axes.set_axis_off()
    figure.supxlabel("fractional rank", size="medium")
    figure.supylabel("ECDF difference", size="medium")
    _add_legend(figure, grid[0, -1])
    return figure
