"""Access to the NUTS statistics of a trace, independent of the sampler that wrote them."""

from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

type Statistic = Literal[
    "diverging", "energy", "step_size", "tree_depth", "leapfrog_steps", "at_max_depth"
]

_STORED_NAMES: dict[Statistic, tuple[str, ...]] = {
    "diverging": ("diverging",),
    "energy": ("energy",),
    "step_size": ("step_size",),
    "tree_depth": ("depth", "tree_depth"),
    "leapfrog_steps": ("n_steps",),
    "at_max_depth": ("maxdepth_reached", "reached_max_treedepth"),
}
_DEFAULT_MAX_TREE_DEPTH = 10


def get_statistic(idata: xr.DataTree, name: Statistic) -> np.ndarray | None:
    """Return the (chain, draw) values of a statistic, or None if the sampler recorded none."""
    stored = _find_stored_statistic(idata, "sample_stats", name)
    if stored is None or stored.size == 0:
        return _infer_at_max_depth(idata) if name == "at_max_depth" else None
    values = np.asarray(stored.transpose("chain", "draw", ...))
    # A compound step has a trailing axis with one entry per NUTS step.
    return values.max(axis=tuple(range(2, values.ndim)))


def get_divergence_mask(idata: xr.DataTree) -> np.ndarray:
    """Return a (chain, draw) mask of the divergences; all False if the sampler records none."""
    diverging = get_statistic(idata, "diverging")
    if diverging is None:
        sizes = idata["posterior"].sizes
        return np.zeros((sizes["chain"], sizes["draw"]), bool)
    return diverging > 0


def count_leapfrog_steps(idata: xr.DataTree) -> int | None:
    """Return the total over warm-up and draws, or None if either was not recorded."""
    step_count = 0
    for group in ("warmup_sample_stats", "sample_stats"):
        steps = _find_stored_statistic(idata, group, "leapfrog_steps")
        if steps is None:
            return None
        step_count += int(steps.sum())
    return step_count


def summarize_chains(idata: xr.DataTree) -> pd.DataFrame:
    """Return a row for each chain, with a column for each statistic that the sampler recorded."""
    from arviz_stats.base import array_stats  # slow to import

    columns = {}
    if (diverging := get_statistic(idata, "diverging")) is not None:
        columns["divergences"] = np.count_nonzero(diverging, axis=1)
    if (energy := get_statistic(idata, "energy")) is not None and energy.shape[1] > 1:
        with np.errstate(all="ignore"):  # the energy of a stuck chain can have zero variance
            columns["e_bfmi"] = array_stats.bfmi(energy)
    for name in ("step_size", "tree_depth", "leapfrog_steps", "at_max_depth"):
        if (values := get_statistic(idata, name)) is not None:
            columns[name] = values.mean(axis=1)
    # Unlike a DataTree, a Dataset gives default labels for a dimension without coordinates.
    chain_labels = idata["posterior"].to_dataset()["chain"].values
    return pd.DataFrame(columns, index=pd.Index(chain_labels, name="chain"))


def _find_stored_statistic(idata: xr.DataTree, group: str, name: Statistic) -> xr.DataArray | None:
    if group not in idata.children:
        return None
    variables = idata[group].data_vars
    return next((variables[key] for key in _STORED_NAMES[name] if key in variables), None)


def _infer_at_max_depth(idata: xr.DataTree) -> np.ndarray | None:
    """Infer the flag for NumPyro and BlackJAX, which do not record their maximum tree depth.

    The maximum is taken as their default, or as the largest recorded depth if that is larger.
    """
    tree_depth = get_statistic(idata, "tree_depth")
    leapfrog_steps = get_statistic(idata, "leapfrog_steps")
    if tree_depth is None or leapfrog_steps is None:
        return None
    return leapfrog_steps >= 2 ** max(_DEFAULT_MAX_TREE_DEPTH, int(tree_depth.max())) - 1
