"""Functions that each draw one panel on given axes. Figure layout is left to the caller."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from autorep.plots.labels import format_group_label, format_number, truncate_label

# Prevents Matplotlib from parsing a label such as "$x$" as mathtext.
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_SCATTER_STYLE: dict[str, Any] = {"linewidths": 0, "rasterized": True}
_DIVERGENCE_COLOR = "#d62728"
# Red is reserved for divergences.
_CHAIN_COLORS = ["#1f77b4", "#e6a817", "#2ca02c", "#9467bd", "#17becf", "#7f7f7f"]
_GRAY = "#b8bcc2"

_MAX_GROUPS_WITHOUT_HISTOGRAM = 20
_MAX_GROUPS_WITH_LARGE_MARKERS = 200
_GROUP_BIN_COUNT = 24
_GROUP_HISTOGRAM_HEIGHT = 0.4  # on the centering axis
_ENERGY_BIN_COUNT = 40
_ENERGY_RANGE_QUANTILE = 0.998
_AXIS_MARGIN_FACTOR = 1.2


def draw_centering(axes: Axes, name: str, groups: pd.DataFrame) -> None:
    """Draw the rows of a plan's summary for one variable, and label the two extreme groups."""
    x_column = "informativeness" if groups["informativeness"].notna().any() else "count"
    _hide_spines(axes)
    title = f"{truncate_label(name)}: {len(groups):,} group{'s' * (len(groups) != 1)}"
    axes.set_title(title, **_PLAIN_TEXT)
    axes.set_ylim(-0.12, 1.12)
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1], ["non-\ncentered", "0.25", "0.5", "0.75", "centered"])
    groups = groups.dropna(subset=[x_column, "centering"]).sort_values(x_column)
    if groups.empty:
        axes.set_xticks([])
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        return
    x = groups[x_column].to_numpy()
    y = groups["centering"].to_numpy()
    if len(x) <= _MAX_GROUPS_WITH_LARGE_MARKERS:
        axes.scatter(x, y, s=36, color="C0", alpha=0.6, **_SCATTER_STYLE)
    else:
        axes.scatter(x, y, s=10, color="C0", alpha=0.25, **_SCATTER_STYLE)
    _set_log_x_axis(axes, x)
    if len(x) > _MAX_GROUPS_WITHOUT_HISTOGRAM:
        _draw_group_histogram(axes, x)
    axes.set_xlabel(
        "observations" if x_column == "count" else "informativeness (data / prior precision)"
    )
    # Centering increases with x, so there are no markers below the first point or above the last.
    for index, alignment, y_offset in [(0, "left", -13), (-1, "right", 7)][: len(x)]:
        axes.annotate(
            truncate_label(format_group_label(groups["group"].iloc[index])),
            (x[index], y[index]),
            (0, y_offset),
            textcoords="offset points",
            ha=alignment,
            fontsize="small",
            in_layout=False,
            **_PLAIN_TEXT,
        )


def draw_funnel(
    axes: Axes,
    name: str,
    group: xr.Dataset,
    divergence_mask: np.ndarray,
    *,
    use_sampler_coordinates: bool,
) -> None:
    """Draw one group of an effect from `compute_funnel_coordinates` against its log scale."""
    keys = ("sampled", "sampled_log_scale") if use_sampler_coordinates else ("effect", "log_scale")
    x, y = (group[key].transpose("chain", "draw").values for key in keys)
    _hide_spines(axes)
    regular_mask = ~divergence_mask
    axes.scatter(x[regular_mask], y[regular_mask], s=5, color="C0", alpha=0.3, **_SCATTER_STYLE)
    if divergence_mask.any():
        axes.scatter(
            x[divergence_mask],
            y[divergence_mask],
            s=12,
            color=_DIVERGENCE_COLOR,
            label=f"{divergence_mask.sum():,} divergent",
            **_SCATTER_STYLE,
        )
        axes.legend(loc="upper left", fontsize="small", handletextpad=0, borderpad=0.2)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    element_label = truncate_label(f"{name}[{format_group_label(group['group'].item())}]")
    suffix = ", as sampled" if use_sampler_coordinates else ""
    axes.set_xlabel(f"{element_label}{suffix}", **_PLAIN_TEXT)
    axes.set_ylabel(f"log scale{suffix}")


def draw_efficiency(axes: Axes, table: pd.DataFrame, values: pd.Series, unit: str) -> None:
    """Draw the median of ``values`` for each method, in the order of ``table``."""
    _hide_spines(axes)
    by_method = table.assign(value=values.to_numpy(float)).groupby("method", sort=False)
    for y, (_, runs) in enumerate(by_method):
        failures = [
            str(status) if count == len(runs) else f"{count} of {len(runs)} {status}"
            for status, count in runs["status"].value_counts().items()
            if status != "ok"
        ]
        run_values = runs["value"].dropna()
        annotations = [f"({', '.join(failures)})"] if failures else []
        if len(run_values):
            axes.barh(y, run_values.median(), 0.7, color=_GRAY if failures else "C0")
            annotations.insert(0, format_number(run_values.median()))
        if len(run_values) > 1:
            axes.scatter(run_values, [y] * len(run_values), s=10, color="black", zorder=3)
        anchor = (max(run_values, default=0), y)
        text = " ".join(annotations)
        axes.annotate(text, anchor, (5, 0), textcoords="offset points", va="center")
    method_labels = [truncate_label(str(method)) for method, _ in by_method]
    axes.set_yticks(range(by_method.ngroups), method_labels, **_PLAIN_TEXT)
    axes.set_ylim(by_method.ngroups - 0.5, -0.5)
    axes.set_xlim(0, _AXIS_MARGIN_FACTOR * max(values.dropna(), default=1))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
    axes.set_xlabel(unit)


def draw_energy(axes: Axes, energy: np.ndarray) -> None:
    """Draw the marginal and transition distributions of the (chain, draw) ``energy``."""
    _hide_spines(axes)
    marginal = (energy - energy.mean(axis=1, keepdims=True)).ravel()
    transition = np.diff(energy).ravel()
    magnitudes = np.abs(np.concatenate([marginal, transition]))
    limit = np.quantile(magnitudes, _ENERGY_RANGE_QUANTILE) or 1.0
    bins = np.linspace(-limit, limit, _ENERGY_BIN_COUNT + 1).tolist()
    style: dict[str, Any] = {"histtype": "stepfilled", "alpha": 0.55}
    axes.hist(marginal, bins, color="C0", label="marginal energy", **style)
    axes.hist(transition, bins, color="C1", label="energy transition", **style)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def draw_trace(axes: Axes, label: str, draws: np.ndarray, divergence_mask: np.ndarray) -> None:
    """Draw each chain of one element, with a rug of the divergences."""
    _hide_spines(axes)
    axes.set_prop_cycle(color=_CHAIN_COLORS)
    axes.plot(draws.T, linewidth=0.5, alpha=0.75, rasterized=True)
    draw_indices = np.flatnonzero(divergence_mask.any(axis=0))
    transform = axes.get_xaxis_transform()
    axes.vlines(draw_indices, 0, 0.04, color=_DIVERGENCE_COLOR, transform=transform)
    axes.set_xlim(0, draws.shape[1])
    axes.set_ylabel(truncate_label(label), **_PLAIN_TEXT)


def _set_log_x_axis(axes: Axes, x: np.ndarray) -> None:
    """Set a log axis that includes 1, the default threshold, and 0 if a group has no data."""
    positive = x[x > 0]
    lower = 10 ** np.floor(np.log10(positive.min(initial=1) / _AXIS_MARGIN_FACTOR))
    upper = 10 ** np.ceil(np.log10(positive.max(initial=1) * _AXIS_MARGIN_FACTOR))
    if len(positive) < len(x):
        axes.set_xscale("symlog", linthresh=lower, linscale=0.5)
        axes.set_xlim(-0.3 * lower, upper)
    else:
        axes.set_xscale("log")
        axes.set_xlim(lower, upper)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _draw_group_histogram(axes: Axes, x: np.ndarray) -> None:
    """Draw the distribution of ``x``, because the markers of equal groups overlap."""
    transform = axes.xaxis.get_transform()
    left, right = transform.transform(axes.get_xlim())
    edges = transform.inverted().transform(np.linspace(left, right, _GROUP_BIN_COUNT + 1))
    counts, _ = np.histogram(x, edges)
    heights = _GROUP_HISTOGRAM_HEIGHT * counts / counts.max()
    axes.stairs(
        heights, edges, label="fraction of groups", fill=True, color=_GRAY, alpha=0.4, zorder=0
    )
    axes.legend(loc="upper left", fontsize="small", frameon=False)


def _hide_spines(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
